//! Starts, reads and stops the EventPipe sessions whose events the collector decodes.
//!
//! Invariant: a session is stopped only while its stream is open and being read. The runtime reuses
//! session ids, and does not reply to a stop command while its write is blocked.
//! Invariant: dropping a session closes its stream, which ends it at the runtime's next write.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tokio::{
    io::AsyncReadExt,
    sync::{Mutex, MutexGuard},
    time::timeout,
};

use super::{
    decoder::{Item, StreamDecoder},
    format::Completeness,
    groups::EventGroup,
    ipc::{IpcCommand, UnsupportedCommandError},
    providers::build_runtime_provider,
    session::SHUTDOWN_TIMEOUT,
};
use crate::{collectors::Target, os::IpcStream};

pub struct Connection {
    pub target: Target,
    buffer_mib: u32,
    command_lock: Mutex<()>,
}

/// The exclusive right to send commands. The runtime handles one command at a time, and a stop
/// takes up to 100 ms, so only the holder knows when its command takes effect.
pub struct CommandPermit<'a> {
    connection: &'a Connection,
    _guard: MutexGuard<'a, ()>,
}

pub struct LiveSession {
    /// The runtime took the start time in the trace header just after this instant.
    pub requested_at: Instant,
    /// All providers were enabled before this instant.
    pub started_at: Instant,
    id: Vec<u8>,
    stream: IpcStream,
    decoder: StreamDecoder,
    buffer: Vec<u8>,
}

impl Connection {
    pub fn new(target: Target, buffer_mib: u32) -> Self {
        Self { target, buffer_mib, command_lock: Mutex::new(()) }
    }

    pub async fn acquire_permit(&self) -> CommandPermit<'_> {
        CommandPermit { connection: self, _guard: self.command_lock.lock().await }
    }
}

impl CommandPermit<'_> {
    pub async fn start_session(&self, group: &EventGroup) -> Result<LiveSession> {
        let (buffer_mib, providers) = (self.connection.buffer_mib, &group.providers);
        let command = IpcCommand::start_tracing(buffer_mib, false, providers);
        if group.has_stacks {
            return self.send_start_command(command).await;
        }
        let preferred_command = IpcCommand::start_tracing_without_stacks(buffer_mib, providers);
        self.send_supported_command(preferred_command, command).await
    }

    /// Starts a session that has no events, and lists all methods and modules when it stops.
    pub async fn start_rundown_session(&self) -> Result<LiveSession> {
        let (buffer_mib, providers) = (self.connection.buffer_mib, [build_runtime_provider(0)]);
        self.send_supported_command(
            IpcCommand::start_tracing_with_name_rundown(buffer_mib, &providers),
            IpcCommand::start_tracing(buffer_mib, true, &providers),
        )
        .await
    }

    /// Stops `session`, and visits its remaining items.
    pub async fn stop_session(
        &self,
        mut session: LiveSession,
        visit: &mut impl FnMut(Item) -> Result<()>,
    ) -> Result<Completeness> {
        let command = IpcCommand::stop_tracing(&session.id);
        tokio::select! {
            biased;
            result = session.read_to_end(visit) => result,
            Err(error) = command.send(&self.connection.target) => {
                timeout(SHUTDOWN_TIMEOUT, session.read_to_end(visit)).await.map_err(|_| error)?
            }
        }
    }

    async fn send_supported_command(
        &self,
        preferred_command: IpcCommand,
        older_command: IpcCommand,
    ) -> Result<LiveSession> {
        match self.send_start_command(preferred_command).await {
            Err(error) if error.is::<UnsupportedCommandError>() => {
                self.send_start_command(older_command).await
            }
            result => result,
        }
    }

    async fn send_start_command(&self, command: IpcCommand) -> Result<LiveSession> {
        let requested_at = Instant::now();
        let (id, stream) = command.send_with_timeout(&self.connection.target).await?;
        let (decoder, buffer) = (StreamDecoder::default(), vec![0; 64 << 10]);
        Ok(LiveSession { requested_at, started_at: Instant::now(), id, stream, decoder, buffer })
    }
}

impl LiveSession {
    /// Visits the items of the next bytes. Returns `false` at the end of the stream. This method is
    /// cancel safe.
    pub async fn read_items(&mut self, visit: &mut impl FnMut(Item) -> Result<()>) -> Result<bool> {
        // A read error is treated as end of stream: the end marker determines completeness.
        let Ok(size @ 1..) = self.stream.read(&mut self.buffer).await else { return Ok(false) };
        let result = self.decoder.push_bytes(&self.buffer[..size], visit);
        result.context("cannot record the runtime's events").map(|()| true)
    }

    /// Visits items for `duration`. Returns `false` if the stream ends earlier.
    pub async fn read_for(
        &mut self,
        duration: Duration,
        visit: &mut impl FnMut(Item) -> Result<()>,
    ) -> Result<bool> {
        match timeout(duration, self.read_to_end(visit)).await {
            Ok(result) => result.map(|_| false),
            Err(_) => Ok(true),
        }
    }

    pub fn get_completeness(&self) -> Completeness {
        self.decoder.get_completeness()
    }

    async fn read_to_end(
        &mut self,
        visit: &mut impl FnMut(Item) -> Result<()>,
    ) -> Result<Completeness> {
        while self.read_items(visit).await? {}
        Ok(self.get_completeness())
    }
}
