//! Starts programs, and signals processes without risk from pid reuse.

use std::{
    collections::BTreeMap,
    io,
    os::unix::process::{CommandExt, ExitStatusExt},
    path::Path,
    process::{Command, ExitStatus},
    time::Duration,
};

use fleetcap_protocol::model::ProcessId;
use rustix::{
    io::Errno,
    process::{
        Pid, PidfdFlags, Signal, kill_process, kill_process_group, pidfd_open, pidfd_send_signal,
    },
};
use tokio::signal::unix::{SignalKind, signal};

use super::{is_alive, pipe::OutputPipe};
use crate::os::{Exit, StepOutcome, shared::build_command};

/// Returns the worker's environment variables that steps inherit. The others may contain secrets.
pub fn get_inherited_environment() -> BTreeMap<String, String> {
    const NAMES: &[&str] = &["PATH", "HOME", "USER", "LOGNAME", "LANG", "LC_ALL", "TZ", "TMPDIR"];
    let inherited =
        NAMES.iter().filter_map(|&name| Some((name.to_owned(), std::env::var(name).ok()?)));
    let mut environment: BTreeMap<_, _> = inherited.collect();
    let default_path = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
    environment.entry("PATH".to_owned()).or_insert_with(|| default_path.to_owned());
    environment
}

/// Builds a command for the running executable, even if its file has been replaced or deleted.
pub fn build_self_command() -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("fleetcap").env_clear().current_dir("/");
    command
}

/// Sets the process name, which `ps` would show as "exe" after [`build_self_command`].
pub fn initialize_process() {
    let _ = rustix::thread::set_name(c"fleetcap");
}

/// Builds a step's command, which runs in its own process group.
pub fn build_step_command(
    arguments: &[String],
    environment: &BTreeMap<String, String>,
    working_directory: &Path,
) -> Command {
    let mut command = build_command(arguments, environment, working_directory, Path::new("/"));
    command.process_group(0);
    command
}

pub fn classify_exit(status: ExitStatus) -> Exit {
    match (status.code(), status.signal()) {
        (Some(code), _) => Exit::Code(code),
        (_, Some(libc::SIGINT | libc::SIGTERM)) => Exit::Interrupted,
        (_, signal) => Exit::Crashed(signal.unwrap_or_default()),
    }
}

/// Runs a [`build_step_command`] without side effects, such as a probe, outside any capture.
pub async fn run_with_timeout(mut command: Command, timeout: Duration) -> io::Result<StepOutcome> {
    /// Kills the process group on drop, unless the leader, whose pid is the group id, was reaped.
    struct GroupKillGuard(tokio::process::Child);

    impl Drop for GroupKillGuard {
        fn drop(&mut self) {
            if let Some(group) = self.0.id().and_then(to_pid) {
                let _ = kill_process_group(group, Signal::KILL);
            }
        }
    }

    let pipe = OutputPipe::attach_to_command(&mut command)?;
    let mut leader = GroupKillGuard(tokio::process::Command::from(command).spawn()?);
    let exit = async { leader.0.wait().await.map(classify_exit) };
    crate::os::wait_with_output(exit, &pipe, timeout).await
}

/// Sends SIGKILL, and returns whether `process` was alive.
pub fn kill(process: ProcessId) -> bool {
    send_signal(process, Signal::KILL)
}

/// Sends SIGTERM, which makes a runner start its undo immediately.
pub fn terminate(process: ProcessId) -> bool {
    send_signal(process, Signal::TERM)
}

/// Sends SIGINT, which asks a tool to finish.
pub fn interrupt(process: ProcessId) -> bool {
    send_signal(process, Signal::INT)
}

pub(super) fn send_signal(process: ProcessId, signal: Signal) -> bool {
    let Some(pid) = to_pid(process.pid) else { return false };
    // The pidfd is opened before the liveness check, so it cannot refer to a reused pid.
    match pidfd_open(pid, PidfdFlags::empty()) {
        Ok(pidfd) => is_alive(process) && pidfd_send_signal(pidfd, signal).is_ok(),
        Err(Errno::SRCH) => false,
        // Linux before 5.3, and some sandboxes, do not support pidfds.
        Err(_) => is_alive(process) && kill_process(pid, signal).is_ok(),
    }
}

pub(super) fn to_pid(pid: u32) -> Option<Pid> {
    Pid::from_raw(pid.try_into().ok()?)
}

/// Handles SIGTERM, SIGINT and SIGHUP. Installing the handlers also resets the disposition for
/// children, which would otherwise inherit a shell's ignored SIGINT and never stop.
pub struct TerminationSignals([tokio::signal::unix::Signal; 3]);

impl TerminationSignals {
    pub fn listen() -> io::Result<Self> {
        Ok(Self([
            signal(SignalKind::terminate())?,
            signal(SignalKind::interrupt())?,
            signal(SignalKind::hangup())?,
        ]))
    }

    pub async fn recv(&mut self) {
        let [terminate, interrupt, hangup] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
            _ = hangup.recv() => {}
        }
    }
}
