//! The read end of a step's output pipe. Anonymous pipes are blocking, so a thread reads it.

use std::{
    io::{self, Read},
    process::Command,
    sync::{
        Arc, Mutex,
        mpsc::{self, Receiver, RecvTimeoutError, TryRecvError},
    },
    time::{Duration, Instant},
};

use tokio::sync::Notify;

pub struct OutputPipe {
    chunks: Mutex<Receiver<Vec<u8>>>,
    output_ready: Arc<Notify>,
}

impl OutputPipe {
    /// Redirects stdout and stderr to a new pipe. Drop `command` after spawning it, or the pipe
    /// never reaches EOF.
    pub(super) fn attach_to_command(command: &mut Command) -> io::Result<Self> {
        let (pipe, writer) = Self::create()?;
        command.stdout(writer.try_clone()?).stderr(writer);
        Ok(pipe)
    }

    /// Returns a new pipe and its write end.
    pub(super) fn create() -> io::Result<(Self, io::PipeWriter)> {
        let (mut reader, writer) = io::pipe()?;
        let (sender, chunks) = mpsc::sync_channel(4);
        let output_ready = Arc::new(Notify::new());
        let notifier = output_ready.clone();
        std::thread::Builder::new().spawn(move || {
            let mut bytes = vec![0; 64 << 10];
            while let Ok(size @ 1..) = reader.read(&mut bytes) {
                let _ = sender.send(bytes[..size].to_vec());
                notifier.notify_one();
            }
            drop(sender);
            notifier.notify_one();
        })?;
        Ok((Self { chunks: Mutex::new(chunks), output_ready }, writer))
    }

    /// Waits for output, and returns whether there may be more.
    pub async fn read(&self, mut on_output: impl FnMut(&[u8])) -> bool {
        let chunk = self.chunks.lock().unwrap().try_recv();
        match chunk {
            Ok(chunk) => on_output(&chunk),
            Err(TryRecvError::Empty) => self.output_ready.notified().await,
            Err(TryRecvError::Disconnected) => return false,
        }
        true
    }

    /// Reads the available output, and returns whether any process still has the write end open.
    pub fn read_available(&self, mut on_output: impl FnMut(&[u8])) -> bool {
        /// The wait for the reader thread. It expires only if a descendant of the step is running.
        const DRAIN_TIMEOUT: Duration = Duration::from_millis(200);
        let (chunks, started_at) = (self.chunks.lock().unwrap(), Instant::now());
        while let Some(remaining) = DRAIN_TIMEOUT.checked_sub(started_at.elapsed()) {
            match chunks.recv_timeout(remaining) {
                Ok(chunk) => on_output(&chunk),
                Err(error) => return error == RecvTimeoutError::Timeout,
            }
        }
        true
    }

    /// Does nothing: Windows has no SIGPIPE, so writing to a closed pipe does not kill the writer.
    pub fn discard_remaining_output(&self) {}
}
