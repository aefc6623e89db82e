//! Sends diagnostic commands to a HotSpot JVM as `jcmd` does, so the host needs no JDK.
//!
//! Invariant: SIGQUIT, which starts a JVM's attach listener and kills most other programs, is sent
//! only to a running HotSpot JVM that handles it and has the attach mechanism enabled.

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    os::{fd::OwnedFd, unix::net::UnixStream},
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use fleetcap_protocol::model::ProcessId;
use rustix::{
    event::{PollFd, PollFlags, poll},
    fs::inotify,
    net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, connect, socket_with},
    process::Signal,
};

use super::{
    peer::check_peer,
    program::find_library,
    root::{
        ProcessRoot, format_access_error, format_handle_path, open_child_handle, open_regular_file,
    },
    run_state::check_not_stopped,
    status::ProcTable,
    user::User,
};
use crate::os::{is_alive, linux::process::send_signal};

/// The interval at which a wait for a reply checks that the JVM has not been stopped.
const READ_TIMEOUT: Duration = Duration::from_secs(1);
const WRITE_TIMEOUT: Duration = Duration::from_secs(5);
const REPLY_TIMEOUT: Duration = Duration::from_secs(25);

/// Runs `command` and returns its output. Most commands report a failure only in that output.
pub fn send_jvm_command(process: ProcessId, command: &str) -> Result<String> {
    let jvm = Jvm::from_process(process).with_context(|| format_access_error(process.pid))?;
    check_not_stopped(process.pid)?;
    let mut stream = match jvm.connect() {
        Ok(stream) => stream,
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
            bail!("the JVM accepted no attach connection within {WRITE_TIMEOUT:?}")
        }
        Err(_) => jvm.start_attach_listener()?,
    };
    // The request is the protocol version, the operation, and exactly three arguments.
    stream.write_all(["1", "jcmd", command, "", "", ""].join("\0").as_bytes())?;
    let reply = read_reply(stream, process.pid, REPLY_TIMEOUT)?;
    match String::from_utf8_lossy(&reply).split_once('\n') {
        Some(("0", output)) => Ok(output.trim().to_owned()),
        Some((_, output)) => bail!("the JVM rejected the command: {}", output.trim()),
        None => bail!("the JVM closed the attach connection without a response"),
    }
}

/// Removes the `.attach_pid` file that remains if a collector is killed while it attaches.
pub fn remove_attach_trigger(process: ProcessId) {
    if let Some(jvm) = Jvm::from_process(process).ok().filter(|_| is_alive(process)) {
        jvm.remove_trigger();
    }
}

/// Fails after `timeout`, or earlier if the process `pid` is stopped.
fn read_reply(stream: UnixStream, pid: u32, timeout: Duration) -> Result<Vec<u8>> {
    /// A dump of 10,000 threads has about 50 MB.
    const MAX_REPLY_BYTES: u64 = 64 << 20;
    stream.set_read_timeout(Some(READ_TIMEOUT.min(timeout)))?;
    let (mut stream, mut reply) = (stream.take(MAX_REPLY_BYTES), Vec::new());
    let started_at = Instant::now();
    while let Err(error) = stream.read_to_end(&mut reply) {
        ensure!(error.kind() == io::ErrorKind::WouldBlock, error);
        check_not_stopped(pid)?;
        ensure!(started_at.elapsed() < timeout, "the JVM did not respond within {timeout:?}");
    }
    Ok(reply)
}

struct Jvm {
    process: ProcessId,
    namespace_pid: u64,
    /// HotSpot ignores `TMPDIR`.
    temp_directory: OwnedFd,
    user: User,
}

impl Jvm {
    fn from_process(process: ProcessId) -> io::Result<Self> {
        let pid = process.pid;
        Ok(Self {
            process,
            namespace_pid: ProcTable::read_status(pid)?
                .get_namespace_pid()
                .ok_or(io::ErrorKind::InvalidData)?,
            temp_directory: ProcessRoot::from_pid(pid)?.resolve_path("/tmp".as_ref())?,
            user: User::from_pid(pid)?,
        })
    }

    /// Connects as the JVM's user, because Java 8 rejects other users, including root.
    fn connect(&self) -> io::Result<UnixStream> {
        let socket = open_child_handle(
            &self.temp_directory,
            format!(".java_pid{}", self.namespace_pid).as_ref(),
        )?;
        let address = SocketAddrUnix::new(format_handle_path(&socket))?;
        let stream = self.user.impersonate(|| {
            let (family, flags) = (AddressFamily::UNIX, SocketFlags::CLOEXEC);
            let stream = UnixStream::from(socket_with(family, SocketType::STREAM, flags, None)?);
            // The timeout also applies to `connect`, which blocks while the backlog is full.
            stream.set_write_timeout(Some(WRITE_TIMEOUT))?;
            connect(&stream, &address)?;
            Ok(stream)
        })?;
        check_peer(&stream, self.process).map(|()| stream)
    }

    fn get_trigger_path(&self) -> PathBuf {
        format_handle_path(&self.temp_directory).join(format!(".attach_pid{}", self.namespace_pid))
    }

    fn remove_trigger(&self) {
        let _ = self.user.impersonate(|| fs::remove_file(self.get_trigger_path()));
    }

    /// A JVM starts its attach listener when it receives SIGQUIT and finds an `.attach_pid` file.
    fn start_attach_listener(&self) -> Result<UnixStream> {
        const ATTACH_TIMEOUT: Duration = Duration::from_secs(30);
        const EXIT_POLL_INTERVAL: Duration = Duration::from_millis(100);
        let pid = self.process.pid;
        self.check_sigquit_is_safe()?;
        let inotify_fd =
            inotify::init(inotify::CreateFlags::CLOEXEC | inotify::CreateFlags::NONBLOCK)?;
        inotify::add_watch(
            &inotify_fd,
            format_handle_path(&self.temp_directory),
            inotify::WatchFlags::MOVED_TO,
        )?;
        self.remove_trigger();
        let create_result = self.user.impersonate(|| File::create_new(self.get_trigger_path()));
        create_result.with_context(|| {
            format!(
                "the app's user cannot write to /proc/{pid}/root/tmp, which Java needs for \
                 diagnostics"
            )
        })?;
        let signal_and_connect = || {
            ensure!(send_signal(self.process, Signal::QUIT), "the JVM exited");
            let started_at = Instant::now();
            while let Some(remaining) = ATTACH_TIMEOUT.checked_sub(started_at.elapsed()) {
                let _ = poll(
                    &mut [PollFd::new(&inotify_fd, PollFlags::IN)],
                    Some(&remaining.min(EXIT_POLL_INTERVAL).try_into()?),
                );
                let _ = rustix::io::read(&inotify_fd, &mut [0; 4096]);
                if let Ok(stream) = self.connect() {
                    return Ok(stream);
                }
                // A JVM that is shutting down has removed its socket, and will not open another.
                ensure!(is_alive(self.process), "the JVM exited");
            }
            bail!(
                "the JVM did not open /proc/{pid}/root/tmp/.java_pid{}. It is unresponsive, or a \
                 flags file has -XX:+DisableAttachMechanism, or that file was deleted; restart it",
                self.namespace_pid
            )
        };
        let result = signal_and_connect();
        self.remove_trigger();
        result
    }

    fn check_sigquit_is_safe(&self) -> Result<()> {
        let has_library = |library| find_library(self.process.pid, &[(library, ())]).is_some();
        ensure!(
            has_library("/libjvm.so") && !has_library("/libj9vm"),
            "the app is not a HotSpot JVM; try the recipe perf"
        );
        // Such a JVM would answer SIGQUIT with a thread dump in the app's output.
        ensure!(
            self.read_attach_capability().unwrap_or_else(|| !self.has_disable_attach_option()),
            "the JVM runs with -XX:+DisableAttachMechanism; restart it without that option, or \
             use the recipe perf"
        );
        // With -Xrs, a handler belongs to a program that embeds the JVM, and may exit.
        let thread_names = self.list_thread_names();
        let has_thread = |name: &str| thread_names.iter().any(|thread| thread.starts_with(name));
        let has_dispatcher = has_thread("Signal Dispatch") || !has_thread("VM Thread");
        let status = ProcTable::read_status(self.process.pid)?;
        let caught_signals =
            status.get_tokens("SigCgt").next().and_then(|mask| u64::from_str_radix(mask, 16).ok());
        ensure!(
            has_dispatcher && caught_signals.unwrap_or(0) & 1 << (Signal::QUIT.as_raw() - 1) != 0,
            "the JVM accepts no commands: it is still starting, or runs with -Xrs and no attach \
             socket"
        );
        Ok(())
    }

    /// Reads the performance counter that `jcmd` checks. `None` if the JVM does not publish it.
    fn read_attach_capability(&self) -> Option<bool> {
        const COUNTER_NAME: &[u8] = b"sun.rt.jvmCapabilities\0";
        const MAX_PERF_DATA_BYTES: u64 = 2 << 20;
        let maps = fs::read(format!("/proc/{}/maps", self.process.pid)).ok()?;
        let (maps, file_suffix) =
            (String::from_utf8_lossy(&maps), format!("/{}", self.namespace_pid));
        let mut lines = maps.lines().filter(|line| line.ends_with(&file_suffix));
        let path = lines.find_map(|line| Some(&line[line.find("/tmp/hsperfdata_")?..]))?;
        let file = open_regular_file(
            &ProcessRoot::from_pid(self.process.pid).ok()?.resolve_path(path.as_ref()).ok()?,
        )
        .ok()?;
        let mut counters = Vec::new();
        file.take(MAX_PERF_DATA_BYTES).read_to_end(&mut counters).ok()?;
        let start = counters.windows(COUNTER_NAME.len()).position(|name| name == COUNTER_NAME)?;
        let value = counters[start + COUNTER_NAME.len()..].iter().find(|&&byte| byte != 0)?;
        Some(*value == b'1')
    }

    /// The last occurrence of the flag decides, in the order in which the JVM reads its options.
    fn has_disable_attach_option(&self) -> bool {
        let read_proc_file = |name: &str| {
            let bytes = fs::read(format!("/proc/{}/{name}", self.process.pid)).unwrap_or_default();
            String::from_utf8_lossy(&bytes).into_owned()
        };
        let (environment, command_line) = (read_proc_file("environ"), read_proc_file("cmdline"));
        let get_variable = |prefix: &str| {
            environment.split('\0').find_map(|entry| entry.strip_prefix(prefix)).unwrap_or_default()
        };
        let sources = [
            get_variable("JAVA_TOOL_OPTIONS="),
            get_variable("JDK_JAVA_OPTIONS="),
            &command_line,
            get_variable("_JAVA_OPTIONS="),
        ];
        let options = sources.into_iter().flat_map(|source| source.split(&['\0', ' '][..]));
        let mut prefixes =
            options.filter_map(|option| option.strip_suffix("DisableAttachMechanism"));
        prefixes.next_back() == Some("-XX:+")
    }

    /// Java 8 does not name its threads.
    fn list_thread_names(&self) -> Vec<String> {
        let tasks = fs::read_dir(format!("/proc/{}/task", self.process.pid)).into_iter().flatten();
        tasks.flatten().flat_map(|task| fs::read_to_string(task.path().join("comm"))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_incomplete_reply_times_out() {
        let (stream, mut peer) = UnixStream::pair().unwrap();
        peer.write_all(b"0\n").unwrap();

        let error = read_reply(stream, std::process::id(), Duration::from_millis(10)).unwrap_err();

        assert_eq!(error.to_string(), "the JVM did not respond within 10ms");
    }
}
