//! Determines how an app's process ended: its exit status, and the fatal error that it printed.

mod fatal_error;

use std::time::Duration;

use fleetcap_protocol::{
    model::{App, Runtime},
    observations::{FatalError, ProcessExit},
};

use self::fatal_error::{find_fatal_error, parse_crash_log};
use super::secrets::SecretValues;
use crate::os::{
    inspect::{ExitMonitor, JvmCrashLog, StderrLog},
    sanitize_name,
};

/// The waits before each read of a log that another process writes, such as the journal.
const LOG_DELAYS: [Duration; 2] = [Duration::from_millis(100), Duration::from_millis(700)];
const SIGKILL: i32 = 9;

pub struct ExitWatcher {
    monitor: ExitMonitor,
    runtime: Option<Runtime>,
    /// `None` for a native program.
    stderr_log: Option<anyhow::Result<StderrLog>>,
    jvm_crash_log: Option<JvmCrashLog>,
    /// Without these values, a fatal error's message is omitted.
    secrets: Option<SecretValues>,
}

pub struct ExitReport {
    pub exit: ProcessExit,
    /// The reason that a fatal error, if the process printed one, could not be read.
    pub log_error: Option<anyhow::Error>,
}

impl ExitWatcher {
    /// Opens the handles that must outlive the process. Requires a tokio runtime.
    pub fn new(app: &App) -> Self {
        let (pid, runtime) = (app.process.pid, app.runtime);
        Self {
            stderr_log: runtime.map(|_| StderrLog::open(pid)),
            jvm_crash_log: (runtime == Some(Runtime::Java)).then(|| JvmCrashLog::locate(pid)),
            secrets: runtime.and_then(|_| SecretValues::read(app.process).ok()),
            monitor: ExitMonitor::new(app.process),
            runtime,
        }
    }

    pub async fn wait_for_exit(self) -> ExitReport {
        let mut exit = self.monitor.wait_for_exit().await;
        let was_killed = exit.is_oom_kill || exit.signal == Some(SIGKILL);
        if was_killed || exit.code == Some(0) || exit.is_termination_request() {
            return ExitReport { exit, log_error: None };
        }
        exit.fatal_error = self.jvm_crash_log.and_then(|log| parse_crash_log(&log.read()?));
        let has_failed = exit.code.or(exit.signal).is_some();
        let log_error = match self.runtime.zip(self.stderr_log) {
            Some((runtime, log)) if exit.fatal_error.is_none() => {
                let result = read_fatal_error(runtime, log, has_failed).await;
                result.map(|error| exit.fatal_error = error).err()
            }
            _ => None,
        };
        if let Some(error) = &mut exit.fatal_error {
            let message = self.secrets.map(|secrets| secrets.mask_text(&error.message));
            // `sanitize_name` also truncates, which must not precede the masking.
            error.message = sanitize_name(&message.unwrap_or_default());
        }
        ExitReport { exit, log_error }
    }
}

async fn read_fatal_error(
    runtime: Runtime,
    log: anyhow::Result<StderrLog>,
    has_failed: bool,
) -> anyhow::Result<Option<FatalError>> {
    let log = log?;
    for delay in if log.is_written_directly() { &[Duration::ZERO][..] } else { &LOG_DELAYS } {
        tokio::time::sleep(*delay).await;
        if let Some(error) = find_fatal_error(runtime, &log.read_tail().await?, has_failed) {
            return Ok(Some(error));
        }
    }
    Ok(None)
}

/// Returns whether `exit` is a fault, as opposed to an exit code or a termination request.
pub fn is_crash(exit: &ProcessExit) -> bool {
    /// SIGILL, SIGTRAP, SIGABRT, SIGBUS, SIGFPE, SIGSEGV and SIGSYS.
    const FAULT_SIGNALS: [i32; 7] = [4, 5, 6, 7, 8, 11, 31];
    // Windows reports an unhandled exception as an exit code with both severity bits set.
    let is_exception_code = |code: i32| code != -1 && code.cast_unsigned() >> 30 == 0b11;
    exit.is_oom_kill
        || exit.fatal_error.is_some()
        || exit.signal.is_some_and(|signal| FAULT_SIGNALS.contains(&signal))
        || exit.code.is_some_and(is_exception_code)
}

/// Returns whether `exit` is a failure for a worker process, which its parent replaces routinely.
pub fn is_worker_failure(exit: &ProcessExit) -> bool {
    is_crash(exit) || exit.signal == Some(SIGKILL)
}
