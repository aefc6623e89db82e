//! The runtime's diagnostics protocol. A connection carries one command.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::providers::Provider;
use crate::{
    collectors::Target,
    os::{IpcStream, inspect::connect_dotnet},
};

const MAGIC: &[u8] = b"DOTNET_IPC_V1\0";
const HEADER_SIZE: usize = 20;

#[derive(Debug, thiserror::Error)]
#[error(
    "the runtime rejected the command with error {0:#010X}: its version is too old; use .NET Core \
     3.1 or later"
)]
pub struct UnsupportedCommandError(u32);

pub struct IpcCommand {
    set_and_id: [u8; 2],
    payload: Vec<u8>,
}

impl IpcCommand {
    /// Builds the command that starts a session. The reply is the session id, then the trace.
    pub fn start_tracing(buffer_mib: u32, rundown: bool, providers: &[Provider]) -> Self {
        Self::build_start_command(3, buffer_mib, &[rundown.into()], providers)
    }

    /// Like `start_tracing` without a rundown, for events without stacks. It needs .NET 8.
    pub fn start_tracing_without_stacks(buffer_mib: u32, providers: &[Provider]) -> Self {
        Self::build_start_command(4, buffer_mib, &[0, 0], providers)
    }

    /// Like `start_tracing`, with a rundown of only methods and modules. It needs .NET 9.
    pub fn start_tracing_with_name_rundown(buffer_mib: u32, providers: &[Provider]) -> Self {
        /// End of enumeration, precompiled code, JIT and loader.
        const RUNDOWN_KEYWORDS: u64 = 0x138;
        let options = [&RUNDOWN_KEYWORDS.to_le_bytes()[..], &[0]].concat();
        Self::build_start_command(5, buffer_mib, &options, providers)
    }

    fn build_start_command(
        id: u8,
        buffer_mib: u32,
        options: &[u8],
        providers: &[Provider],
    ) -> Self {
        const NETTRACE_FORMAT: u32 = 1;
        let command = Self::new(2, id)
            .append_u32(buffer_mib)
            .append_u32(NETTRACE_FORMAT)
            .append_bytes(options);
        providers.iter().fold(command.append_u32(providers.len() as u32), |command, provider| {
            let command =
                command.append_bytes(&provider.keywords.to_le_bytes()).append_u32(provider.level);
            command.append_string(provider.name).append_string(provider.arguments)
        })
    }

    pub fn stop_tracing(session_id: &[u8]) -> Self {
        Self::new(2, 1).append_bytes(session_id)
    }

    /// The runtime replies after it has written the dump to `path`, in the app's mount namespace.
    #[cfg(target_os = "linux")]
    pub fn create_dump(path: &str, kind: u32) -> Self {
        Self::new(1, 1).append_string(path).append_u32(kind).append_u32(0)
    }

    fn new(set: u8, id: u8) -> Self {
        Self { set_and_id: [set, id], payload: Vec::new() }
    }

    fn append_bytes(mut self, bytes: &[u8]) -> Self {
        self.payload.extend(bytes);
        self
    }

    fn append_u32(self, number: u32) -> Self {
        self.append_bytes(&number.to_le_bytes())
    }

    fn append_string(self, text: &str) -> Self {
        if text.is_empty() {
            return self.append_u32(0);
        }
        let units: Vec<u8> = text.encode_utf16().chain([0]).flat_map(u16::to_le_bytes).collect();
        self.append_u32(units.len() as u32 / 2).append_bytes(&units)
    }

    /// Returns the reply's payload, and the connection.
    pub async fn send(&self, target: &Target) -> Result<(Vec<u8>, IpcStream)> {
        let exchange = async {
            let mut stream = connect_dotnet(target.process).await?;
            let size = u16::try_from(HEADER_SIZE + self.payload.len())?.to_le_bytes();
            let message = [MAGIC, &size, &self.set_and_id, &[0, 0], &self.payload].concat();
            stream.write_all(&message).await?;
            Ok((read_reply(&mut stream).await?, stream))
        };
        exchange.await.map_err(|error| target.prefer_exited_error(error))
    }

    /// Like `send`, with a timeout. Use it for commands that a healthy runtime answers immediately.
    pub async fn send_with_timeout(&self, target: &Target) -> Result<(Vec<u8>, IpcStream)> {
        const TIMEOUT_SECONDS: u64 = 30;
        let result =
            tokio::time::timeout(Duration::from_secs(TIMEOUT_SECONDS), self.send(target)).await;
        result.ok().with_context(|| {
            format!(
                "{target} did not respond within {TIMEOUT_SECONDS}s. It is frozen, or busy with \
                 another tool's trace or dump; resume it, or stop that tool"
            )
        })?
    }
}

async fn read_reply(stream: &mut IpcStream) -> Result<Vec<u8>> {
    const CONNECTION_CLOSED_ERROR: &str =
        "the runtime closed the diagnostics connection without a response";
    let mut header = [0; HEADER_SIZE];
    stream.read_exact(&mut header).await.context(CONNECTION_CLOSED_ERROR)?;
    let [.., low, high, set, id, _, _] = header;
    ensure!(header.starts_with(MAGIC) && set == 0xFF, "the response is not from a .NET runtime");
    let size = usize::from(u16::from_le_bytes([low, high]));
    let mut payload = vec![0; size.saturating_sub(HEADER_SIZE)];
    stream.read_exact(&mut payload).await.context(CONNECTION_CLOSED_ERROR)?;
    if id == 0 {
        return Ok(payload);
    }
    let code = payload.first_chunk().map_or(0, |&bytes| u32::from_le_bytes(bytes));
    let reason = match code {
        0x8013_1385 | 0x8013_1515 => bail!(UnsupportedCommandError(code)),
        0x8013_135B | 0x8013_1371 => "it has not finished starting; retry the capture",
        _ => "check the app's output for the cause",
    };
    bail!("the runtime rejected the command with error {code:#010X}: {reason}")
}
