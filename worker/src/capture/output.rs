//! Drains a step's output of any length, and logs only its head and its tail.

use std::sync::Arc;

use fleetcap_protocol::text::sanitize_text;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::log::CaptureLog;
use crate::os;

/// This many bytes of the head are logged immediately, and as many of the tail when the step ends.
const RETAINED_BYTES: usize = 4 << 10;
const MAX_OUTPUT_TAIL_BYTES: usize = 600;

pub struct StepOutput {
    pipe: os::OutputPipe,
    log: Arc<CaptureLog>,
    ready_when: Option<String>,
    ready: Notify,
    buffer: Mutex<OutputBuffer>,
}

#[derive(Default)]
struct OutputBuffer {
    total_bytes: usize,
    tail: Vec<u8>,
    is_ready: bool,
    has_ended: bool,
    is_pipe_closed: bool,
}

impl StepOutput {
    /// Drains `pipe` in the background, until every writer has closed it.
    pub fn drain(
        pipe: os::OutputPipe,
        log: Arc<CaptureLog>,
        ready_when: Option<String>,
    ) -> Arc<Self> {
        let output = Arc::new(Self {
            pipe,
            log,
            ready_when,
            ready: Notify::new(),
            buffer: Mutex::default(),
        });
        let task_output = output.clone();
        tokio::spawn(async move {
            while task_output.pipe.read(|bytes| task_output.append(bytes)).await {
                tokio::task::yield_now().await;
            }
        });
        output
    }

    /// Returns once `ready_when` has been printed.
    pub async fn wait_until_ready(&self) {
        self.ready.notified().await;
    }

    /// Reads the remaining output of a step that has ended, and returns its last lines.
    pub fn finish(&self) -> String {
        let is_open = self.pipe.read_available(|bytes| self.append(bytes));
        let mut buffer = self.buffer.lock();
        (buffer.has_ended, buffer.is_pipe_closed) = (true, !is_open);
        let unlogged_bytes = buffer.total_bytes.saturating_sub(RETAINED_BYTES);
        if unlogged_bytes > RETAINED_BYTES {
            self.log.write(
                format!(
                    "\n[… {} bytes of output were omitted …]\n",
                    unlogged_bytes - RETAINED_BYTES
                )
                .as_bytes(),
            );
        }
        self.log.write(&buffer.tail[buffer.tail.len() - unlogged_bytes.min(RETAINED_BYTES)..]);
        if buffer.tail.last().is_some_and(|&byte| byte != b'\n') {
            self.log.write(b"\n");
        }
        let tail_text = String::from_utf8_lossy(
            &buffer.tail[buffer.tail.len().saturating_sub(MAX_OUTPUT_TAIL_BYTES)..],
        );
        let mut lines: Vec<&str> =
            tail_text.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
        lines.drain(..lines.len().saturating_sub(4));
        sanitize_text(&lines.join(" | "))
    }

    /// Keeps the pipe open for an app that the step started, which would otherwise get `SIGPIPE`
    /// after the runner has exited.
    pub fn detach_pipe(&self) {
        if !self.buffer.lock().is_pipe_closed {
            self.pipe.discard_remaining_output();
        }
    }

    fn append(&self, bytes: &[u8]) {
        let mut buffer = self.buffer.lock();
        if buffer.has_ended {
            return;
        }
        self.log
            .write(&bytes[..bytes.len().min(RETAINED_BYTES.saturating_sub(buffer.total_bytes))]);
        buffer.total_bytes += bytes.len();
        buffer.tail.extend_from_slice(bytes);
        if let Some(text) = self.ready_when.as_ref().filter(|_| !buffer.is_ready) {
            buffer.is_ready = String::from_utf8_lossy(&buffer.tail).contains(text);
            if buffer.is_ready {
                self.ready.notify_one();
            }
        }
        let excess = buffer.tail.len().saturating_sub(RETAINED_BYTES);
        buffer.tail.drain(..excess);
    }
}
