//! Runs a session on a background thread.
//!
//! Invariant: a sampled thread never waits for this one. If it is stopped, the kernel drops samples.
//! Invariant: the caller's thread never handles records. That opens and parses the processes' files,
//! which can block indefinitely or panic.

use std::{
    io,
    os::fd::OwnedFd,
    sync::{
        Arc, Mutex, Weak,
        mpsc::{self, RecvTimeoutError},
    },
    thread,
    time::Duration,
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    process::setpriority_process,
    thread::gettid,
};

use crate::{
    access::{AccessError, check_access},
    config::Config,
    inspector::{OpenFile, ProcessInspector},
    recording::Recording,
    ring_buffers::RingBuffers,
    session::Session,
};

const POLL_TIMEOUT: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };
const SESSION_NICE_VALUE: i32 = -15;
const START_TIMEOUT: Duration = Duration::from_secs(30);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub enum SessionError {
    #[error(
        "the sampler did not respond within {0:?}; a sampled process may map a file on an \
         unresponsive file system"
    )]
    Timeout(Duration),
    #[error("the sampler has panicked; see the capture's log")]
    Panicked,
    #[error("cannot start a thread for the sampler: {0}")]
    Spawn(io::Error),
}

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error(transparent)]
    Access(#[from] AccessError),
    #[error(
        "cannot create the sampler's ring buffers: {0}; check the worker's limits on locked memory \
         and open files, and kernel.perf_event_mlock_kb"
    )]
    RingBuffers(io::Error),
    /// Processes were listed, and no thread of any can be sampled.
    #[error("{0}")]
    NoThreads(String),
    #[error(transparent)]
    Session(#[from] SessionError),
    #[error("cannot start the sampler: {0}")]
    Io(#[from] io::Error),
}

/// Dropping the sampler removes all events from the sampled processes.
pub struct Sampler {
    session: Arc<Mutex<Session>>,
}

impl Sampler {
    /// Returns when the listed processes are being sampled. The soft limit on open files bounds the
    /// number of threads, so raise it first.
    pub fn start(
        config: Config,
        inspector: Arc<dyn ProcessInspector>,
        open_file: OpenFile,
    ) -> Result<Self, StartError> {
        let access = check_access()?;
        let ring_buffers = RingBuffers::open().map_err(StartError::RingBuffers)?;
        let descriptors = ring_buffers.clone_descriptors()?;
        let session = Session::new(config, access, inspector, open_file, ring_buffers)?;
        let session = Arc::new(Mutex::new(session));
        let failure_reason = run_with_lock(&session, START_TIMEOUT, |session| {
            session.scan_processes();
            let reason = session.get_recording().get_first_process_gap();
            reason.filter(|_| !session.has_processes()).map(str::to_owned)
        })?;
        if let Some(reason) = failure_reason {
            return Err(StartError::NoThreads(reason));
        }
        let weak_session = Arc::downgrade(&session);
        thread::Builder::new()
            .name("sampler".into())
            .spawn(move || run_session(&weak_session, &descriptors))?;
        Ok(Self { session })
    }

    /// Returns the samples since the start or the previous call. Sampling continues without a gap.
    pub fn take_recording(&self) -> Result<Recording, SessionError> {
        run_with_lock(&self.session, REQUEST_TIMEOUT, Session::take_recording)
    }

    /// Returns whether any process that may be sampled is alive.
    pub fn has_processes(&self) -> Result<bool, SessionError> {
        run_with_lock(&self.session, REQUEST_TIMEOUT, |session| session.has_processes())
    }
}

fn run_session(session: &Weak<Mutex<Session>>, ring_descriptors: &[OwnedFd]) {
    // Among hundreds of runnable threads, this one would not run before a ring buffer is full. The
    // sampling rate bounds its CPU time. Without CAP_SYS_NICE, it keeps the default priority.
    let _ = setpriority_process(Some(gettid()), SESSION_NICE_VALUE);
    let mut poll_set: Vec<_> =
        ring_descriptors.iter().map(|descriptor| PollFd::new(descriptor, PollFlags::IN)).collect();
    loop {
        // An interrupted call only makes the next read earlier.
        let _ = poll(&mut poll_set, Some(&POLL_TIMEOUT));
        let Some(session) = session.upgrade() else { return };
        // The mutex is unfair, so under overload a request would never get it. A pending request
        // holds a reference, beside this thread's and the sampler's.
        if Arc::strong_count(&session) > 2 {
            drop(session);
            thread::sleep(Duration::from_millis(1));
            continue;
        }
        let Ok(mut session) = session.lock() else { return };
        session.poll_records();
    }
}

/// Locks `mutex` and calls `operation` on a new thread, which is detached after `timeout`.
fn run_with_lock<S: Send + 'static, T: Send + 'static>(
    mutex: &Arc<Mutex<S>>,
    timeout: Duration,
    operation: impl FnOnce(&mut S) -> T + Send + 'static,
) -> Result<T, SessionError> {
    let (mutex, (sender, receiver)) = (Arc::clone(mutex), mpsc::channel());
    let run_operation = move || {
        let output = mutex.lock().ok().map(|mut state| operation(&mut state));
        // This reference must not keep the events open after the caller drops the sampler.
        drop(mutex);
        let _ = sender.send(output);
    };
    let builder = thread::Builder::new().name("sampler-request".into());
    builder.spawn(run_operation).map_err(SessionError::Spawn)?;
    match receiver.recv_timeout(timeout) {
        Ok(Some(output)) => Ok(output),
        Ok(None) | Err(RecvTimeoutError::Disconnected) => Err(SessionError::Panicked),
        Err(RecvTimeoutError::Timeout) => Err(SessionError::Timeout(timeout)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn held_lock_is_a_timeout_error() {
        let mutex = Arc::new(Mutex::new(0_u32));
        let _guard = mutex.lock().unwrap();
        let result = run_with_lock(&mutex, Duration::from_millis(10), |value| *value);
        assert!(matches!(result, Err(SessionError::Timeout(_))));
    }

    #[test]
    fn panic_is_an_error_for_current_and_later_requests() {
        let mutex = Arc::new(Mutex::new(0_u32));
        let result = run_with_lock::<u32, ()>(&mutex, START_TIMEOUT, |_| panic!("parser bug"));
        assert!(matches!(result, Err(SessionError::Panicked)));
        let result = run_with_lock(&mutex, START_TIMEOUT, |value| *value);
        assert!(matches!(result, Err(SessionError::Panicked)));
    }
}
