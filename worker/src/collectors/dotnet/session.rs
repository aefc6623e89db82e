//! One EventPipe session, streamed to one `.nettrace` file.
//!
//! Invariant: the stream is read for as long as it is open. The runtime writes method names before
//! it replies to a stop command, and serves no other client while that write is blocked.
//! Invariant: closing the stream is the only cleanup. The runtime reuses session ids, so stopping a
//! session by a stale id could stop another tool's session.

use std::{
    fs::File,
    io::Write,
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use tokio::{
    io::AsyncReadExt,
    task::JoinHandle,
    time::{sleep, timeout},
};

use super::{
    format::Completeness,
    ipc::IpcCommand,
    providers::{Provider, build_runtime_provider},
    redaction::Redactor,
    stream::TraceWriter,
};
use crate::{
    collectors::Target,
    os::{
        self, IpcStream, ProcessStat,
        inspect::{ProgramInfo, read_environment},
    },
};

/// A runtime that is shutting down accepts no commands, and ends its sessions before it exits.
pub const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5);
const RESUME_REMEDY: &str = "Start the tool that listens on its DOTNET_DiagnosticPorts, or \
                             restart the app with `,nosuspend` after that port and without \
                             DOTNET_DefaultDiagnosticPortSuspend";

pub struct Session {
    id: Vec<u8>,
    path: PathBuf,
    /// `None` once the stream has ended.
    writer_task: Option<JoinHandle<Result<Completeness>>>,
    completeness: Completeness,
}

/// The parameters that all sessions of one collector share.
pub struct SessionConfig {
    pub start_command: IpcCommand,
    providers: Vec<Provider>,
    redactor: Redactor,
}

impl SessionConfig {
    /// Fails if `target` cannot stream a session. Does not connect to it.
    pub fn new(target: &Target, buffer_mib: u32, providers: Vec<Provider>) -> Result<Self> {
        check_not_suspended(target)?;
        let start_command = IpcCommand::start_tracing(buffer_mib, true, &providers);
        Ok(Self { start_command, providers, redactor: create_redactor(target)? })
    }
}

impl Session {
    /// Starts a task that writes the trace to `path`. The tuple is the reply to
    /// `config.start_command`.
    pub fn spawn_writer(
        (id, stream): (Vec<u8>, IpcStream),
        config: &SessionConfig,
        path: PathBuf,
    ) -> Result<Self> {
        let file = File::create(&path)?;
        let writer = TraceWriter::new(file, config.redactor.clone(), config.providers.clone());
        let writer_task = Some(tokio::spawn(copy_stream(stream, writer)));
        Ok(Self { id, path, writer_task, completeness: Completeness::Truncated })
    }

    /// Waits until the stream has ended and is written. This method is cancel safe.
    pub async fn wait_for_end(&mut self) -> Result<()> {
        let Some(writer_task) = &mut self.writer_task else { return Ok(()) };
        let result = writer_task.await;
        self.writer_task = None;
        self.completeness =
            result?.with_context(|| format!("cannot write {}", self.path.display()))?;
        Ok(())
    }

    pub async fn stop(mut self, target: &Target) -> Result<PathBuf> {
        let stop = IpcCommand::stop_tracing(&self.id);
        tokio::select! {
            biased;
            result = self.wait_for_end() => result?,
            Err(error) = stop.send(target) => timeout(SHUTDOWN_TIMEOUT, self.wait_for_end()).await.map_err(|_| error)??,
        }
        match self.completeness {
            Completeness::Complete => Ok(self.path.clone()),
            _ if wait_for_exit(target).await => {
                bail!(
                    "{} during the trace. The truncated trace is retained",
                    target.to_exited_error()
                )
            }
            Completeness::Empty => bail!(
                "{target} is running, but its runtime sent no trace data, as when it is suspended \
                 at startup. {RESUME_REMEDY}"
            ),
            Completeness::Truncated => bail!(
                "{target} is running, but its runtime closed the trace stream before the end \
                 marker. The truncated trace is kept; capture again"
            ),
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.writer_task.iter().for_each(JoinHandle::abort);
    }
}

/// Returns a redactor for the arguments and the environment of `target`.
pub fn create_redactor(target: &Target) -> Result<Redactor> {
    let stat = ProcessStat::read(target.process.pid).ok_or_else(|| target.to_exited_error())?;
    let variables = read_environment(target.process)
        .with_context(|| {
            format!(
                "cannot read the environment of {target}, whose values must be masked in the \
                     trace; run the worker as root, as an administrator or as the app's user"
            )
        })
        .map_err(|error| target.prefer_exited_error(error))?;
    Ok(Redactor::new(&ProgramInfo::from_stat(&stat).arguments, &variables))
}

#[cfg(target_os = "linux")]
pub fn check_not_suspended(target: &Target) -> Result<()> {
    anyhow::ensure!(
        !os::inspect::is_dotnet_suspended_at_startup(target.process),
        "the .NET runtime of {target} is suspended at startup until a diagnostics tool resumes it, \
         so it cannot be traced. {RESUME_REMEDY}"
    );
    Ok(())
}

/// Windows has no check. A suspended runtime then sends no trace data.
#[cfg(windows)]
pub fn check_not_suspended(_target: &Target) -> Result<()> {
    Ok(())
}

/// Returns whether `target` exits within `SHUTDOWN_TIMEOUT`. Its streams close before it exits.
pub async fn wait_for_exit(target: &Target) -> bool {
    let deadline = Instant::now() + SHUTDOWN_TIMEOUT;
    while os::is_alive(target.process) {
        if Instant::now() >= deadline {
            return false;
        }
        sleep(Duration::from_millis(20)).await;
    }
    true
}

async fn copy_stream(
    mut stream: IpcStream,
    mut writer: TraceWriter<impl Write>,
) -> Result<Completeness> {
    let mut buffer = vec![0; 256 << 10];
    // A read error is treated as end of stream: the end marker determines completeness.
    while let Ok(size @ 1..) = stream.read(&mut buffer).await {
        writer.push_bytes(&buffer[..size])?;
    }
    writer.finish()
}

/// Makes the runtime write the names of all types again in the next heap walk.
///
/// The runtime writes each type once, and clears that cache only when it observes the type keyword
/// as disabled. While another session has the runtime provider, only the start of a session
/// without the keyword does that.
pub async fn reset_type_cache(target: &Target) -> Result<()> {
    let command = IpcCommand::start_tracing(1, false, &[build_runtime_provider(0)]);
    let (id, mut stream) = command.send(target).await?;
    let (stop, mut sink) = (IpcCommand::stop_tracing(&id), tokio::io::sink());
    let discard_events = async { Ok(tokio::io::copy(&mut stream, &mut sink).await.ok()) };
    tokio::try_join!(stop.send(target), discard_events).map(drop)
}
