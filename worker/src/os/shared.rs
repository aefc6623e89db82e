//! Types and functions that are common to all operating systems.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    net::IpAddr,
    path::Path,
    process::{Command, Stdio},
    time::Duration,
};

use fleetcap_protocol::text::{sanitize_text, truncate_text};

use super::{Exit, OutputPipe, StepOutcome, build_self_command};

/// Represents this executable in a plan, which must remain valid when the binary is replaced.
pub const SELF_PROGRAM_PLACEHOLDER: &str = "{fleetcap}";

/// Resource usage. CPU time and I/O are cumulative since process start, or since boot for a host.
#[derive(Default)]
pub struct ResourceCounters {
    pub cpu: Option<Duration>,
    pub resident_bytes: Option<u64>,
    pub threads: Option<u64>,
    pub handles: Option<u64>,
    pub read_bytes: Option<u64>,
    pub written_bytes: Option<u64>,
}

/// The cumulative times of a thread.
pub struct ThreadTimes {
    /// The id on the host.
    pub thread_id: u32,
    pub cpu_ns: u64,
    /// The time in which the thread was runnable but not running.
    pub run_queue_ns: Option<u64>,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Container {
    pub id: String,
    pub name: Option<String>,
    pub pod: Option<String>,
    pub namespace: Option<String>,
}

/// Returns the host's IP addresses, except loopback and link-local ones.
pub fn list_host_addresses() -> BTreeSet<IpAddr> {
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default().into_iter();
    interfaces
        .filter(|interface| !interface.is_loopback() && !interface.is_link_local())
        .map(|interface| interface.ip())
        .collect()
}

/// Builds a command with exactly `environment`. It runs in `fallback_directory` if
/// `working_directory` is missing, because that must not prevent an undo.
pub(super) fn build_command(
    arguments: &[String],
    environment: &BTreeMap<String, String>,
    working_directory: &Path,
    fallback_directory: &Path,
) -> Command {
    let mut command = match arguments[0].as_str() {
        SELF_PROGRAM_PLACEHOLDER => build_self_command(),
        program => Command::new(program),
    };
    command.args(&arguments[1..]).env_clear().envs(environment).stdin(Stdio::null());
    command.current_dir(if working_directory.is_dir() {
        working_directory
    } else {
        fallback_directory
    });
    command
}

/// Waits up to `timeout` for `exit`, and retains the first `MAX_OUTPUT_BYTES` of the output.
pub(super) async fn wait_with_output(
    exit: impl Future<Output = io::Result<Exit>>,
    pipe: &OutputPipe,
    timeout: Duration,
) -> io::Result<StepOutcome> {
    const MAX_OUTPUT_BYTES: usize = 300;
    let mut output = Vec::new();
    let mut append_output =
        |bytes: &[u8]| output.extend(bytes.iter().take(MAX_OUTPUT_BYTES - output.len()));
    let exit = tokio::select! {
        exit = exit => exit?,
        () = tokio::time::sleep(timeout) => Exit::Killed,
        never = async {
            while pipe.read(&mut append_output).await {
                tokio::task::yield_now().await;
            }
            std::future::pending().await
        } => never,
    };
    pipe.read_available(append_output);
    Ok(StepOutcome { exit, output_tail: sanitize_text(String::from_utf8_lossy(&output).trim()) })
}

/// Removes control characters and limits the length, because a process chooses its own names.
pub fn sanitize_name(name: &str) -> String {
    truncate_text(&sanitize_text(name).replace(['\n', '\t'], " "), 255)
}
