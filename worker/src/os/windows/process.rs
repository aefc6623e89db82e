//! Starts programs, and terminates processes without risk from pid reuse.

use std::{
    collections::BTreeMap,
    env, io,
    os::windows::{io::AsRawHandle, process::CommandExt},
    path::Path,
    process::{Command, ExitStatus},
};

use fleetcap_protocol::model::ProcessId;
use tokio::sync::mpsc;
use windows_sys::Win32::{
    Foundation::{HANDLE_FLAG_INHERIT, STATUS_CONTROL_C_EXIT, SetHandleInformation, WAIT_OBJECT_0},
    Security::SECURITY_ATTRIBUTES,
    System::Threading::{
        CreateEventW, DETACHED_PROCESS, EVENT_MODIFY_STATE, INFINITE, OpenEventW,
        PROCESS_TERMINATE, SetEvent, TerminateProcess, WaitForSingleObject,
    },
};

use super::{
    ffi::{encode_wide, into_owned_handle, size_of_u32},
    find_process_id, get_system_path,
    security::create_private_descriptor,
    stat::ProcessHandle,
};
use crate::os::{Exit, shared::build_command};

/// Returns the worker's environment variables that steps inherit. The others may contain secrets.
pub fn get_inherited_environment() -> BTreeMap<String, String> {
    const NAMES: &str = "PATH PATHEXT SystemRoot SystemDrive windir ComSpec TEMP TMP USERNAME \
                         USERDOMAIN USERPROFILE APPDATA LOCALAPPDATA ProgramData ProgramFiles \
                         ProgramFiles(x86) ProgramW6432 PSModulePath COMPUTERNAME \
                         PROCESSOR_ARCHITECTURE";
    let inherit = |name: &str| Some((name.to_owned(), env::var(name).ok()?));
    NAMES.split(' ').filter_map(inherit).collect()
}

/// Builds a command for this executable's path. A running executable can be renamed but not
/// overwritten, so after an upgrade the command runs the new version.
pub fn build_self_command() -> Command {
    let mut command = Command::new(env::current_exe().unwrap_or_default());
    command.env_clear().envs(get_inherited_environment()).current_dir(get_system_path(""));
    command.creation_flags(DETACHED_PROCESS);
    command
}

/// Makes the standard handles non-inheritable. Every child would otherwise inherit them, and a
/// runner's standard handles are the journal's lock and its IPC stream.
pub fn initialize_process() {
    let (input, output) = (io::stdin().as_raw_handle(), io::stdout().as_raw_handle());
    for handle in [input, output, io::stderr().as_raw_handle()] {
        unsafe { SetHandleInformation(handle, HANDLE_FLAG_INHERIT, 0) };
    }
}

/// Builds a step's command. The standard library quotes each argument, for `.cmd` files too.
pub fn build_step_command(
    arguments: &[String],
    environment: &BTreeMap<String, String>,
    working_directory: &Path,
) -> Command {
    build_command(arguments, environment, working_directory, &get_system_path(""))
}

pub(super) fn classify_exit(status: ExitStatus) -> Exit {
    match status.code().unwrap_or(-1) {
        STATUS_CONTROL_C_EXIT => Exit::Interrupted,
        code => Exit::Code(code),
    }
}

/// Kills `process`, and returns whether it was alive.
pub fn kill(process: ProcessId) -> bool {
    /// The wait for the exit, because the process keeps its files open until then.
    const EXIT_TIMEOUT_MS: u32 = 250;
    ProcessHandle::open(process, PROCESS_TERMINATE).is_ok_and(|process| {
        let killed = unsafe { TerminateProcess(process.handle.as_raw_handle(), 1) } != 0;
        process.wait_for_exit(EXIT_TIMEOUT_MS);
        killed
    })
}

/// Sets a runner's termination event, which makes it start its undo immediately.
pub fn terminate(process: ProcessId) -> bool {
    let event = unsafe {
        into_owned_handle(OpenEventW(
            EVENT_MODIFY_STATE,
            0,
            format_termination_event_name(process).as_ptr(),
        ))
    };
    event.is_ok_and(|event| unsafe { SetEvent(event.as_raw_handle()) } != 0)
}

fn format_termination_event_name(ProcessId { pid, started }: ProcessId) -> Vec<u16> {
    encode_wide(format!(r"Global\fleetcap-end-{pid}-{started}"))
}

/// Receives termination requests through a named event, because a runner has no console.
pub struct TerminationSignals(mpsc::Receiver<()>);

impl TerminationSignals {
    pub fn listen() -> io::Result<Self> {
        let current_process = find_process_id(std::process::id()).ok_or(io::ErrorKind::NotFound)?;
        let descriptor = create_private_descriptor()?;
        let attributes = SECURITY_ATTRIBUTES {
            nLength: size_of_u32::<SECURITY_ATTRIBUTES>(),
            lpSecurityDescriptor: descriptor.0,
            bInheritHandle: 0,
        };
        let event = unsafe {
            into_owned_handle(CreateEventW(
                &attributes,
                0,
                0,
                format_termination_event_name(current_process).as_ptr(),
            ))
        }?;
        let (sender, signals) = mpsc::channel(1);
        std::thread::Builder::new().spawn(move || {
            while unsafe { WaitForSingleObject(event.as_raw_handle(), INFINITE) } == WAIT_OBJECT_0 {
                let _ = sender.try_send(());
            }
        })?;
        Ok(Self(signals))
    }

    pub async fn recv(&mut self) {
        if self.0.recv().await.is_none() {
            std::future::pending().await
        }
    }
}
