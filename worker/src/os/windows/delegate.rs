//! Starts a step with a logon token, or atomically inside a job object.
//!
//! The stable standard library can do neither. This module starts fleetcap that way and passes the
//! step in `STEP_VARIABLE`, so the standard library still does all quoting.

use std::{
    collections::BTreeMap,
    env,
    ffi::OsStr,
    io,
    os::windows::{
        io::{AsHandle, AsRawHandle, BorrowedHandle, OwnedHandle},
        process::{CommandExt, ExitStatusExt},
    },
    path::Path,
    process::{self, Command, ExitStatus},
    ptr::{null, null_mut},
    time::Duration,
};

use anyhow::{Context, Result};
use windows_sys::Win32::{
    Foundation::{HANDLE, HANDLE_FLAG_INHERIT, SetHandleInformation},
    System::Threading::{
        CREATE_NO_WINDOW, CREATE_UNICODE_ENVIRONMENT, CreateProcessAsUserW,
        DeleteProcThreadAttributeList, EXTENDED_STARTUPINFO_PRESENT, GetExitCodeProcess, INFINITE,
        InitializeProcThreadAttributeList, LPPROC_THREAD_ATTRIBUTE_LIST,
        PROC_THREAD_ATTRIBUTE_JOB_LIST, PROCESS_INFORMATION, STARTF_USESTDHANDLES, STARTUPINFOEXW,
        UpdateProcThreadAttribute, WaitForSingleObject,
    },
};

use super::{
    OutputPipe,
    ffi::{check_bool, encode_wide, into_owned_handle, size_of_u32},
    ignore_interrupts,
    process::classify_exit,
    process_tree::JobObject,
};
use crate::os::StepOutcome;

const STEP_VARIABLE: &str = "FLEETCAP_STEP";

pub(super) struct DelegatedStep<'a> {
    pub arguments: &'a [String],
    /// The names must be uppercase, because Windows expects them sorted that way.
    pub variables: BTreeMap<String, String>,
    pub directory: &'a Path,
    /// Receives stdout and stderr.
    pub output: BorrowedHandle<'a>,
}

pub(super) enum Isolation<'a> {
    /// Runs with this logon token, in the caller's job object and console.
    Account(&'a OwnedHandle),
    /// Runs in this job object from its creation, so it ends with the caller at any moment.
    Job(&'a JobObject),
}

/// Runs a `build_step_command` without side effects, such as a probe, outside any capture.
pub async fn run_with_timeout(command: Command, timeout: Duration) -> io::Result<StepOutcome> {
    let to_string = |text: &OsStr| text.to_string_lossy().into_owned();
    let arguments = [command.get_program()].into_iter().chain(command.get_args());
    let variables = (command.get_envs())
        .filter_map(|(name, value)| Some((to_string(name).to_uppercase(), to_string(value?))));
    let (job, (pipe, writer)) = (JobObject::create()?, OutputPipe::create()?);
    let process = DelegatedStep {
        arguments: &Vec::from_iter(arguments.map(to_string)),
        variables: variables.collect(),
        directory: command.get_current_dir().unwrap_or(Path::new(".")),
        output: writer.as_handle(),
    }
    .spawn(Isolation::Job(&job))?;
    drop(writer);
    // After a timeout, dropping `job` kills the process, which ends this wait.
    let exit_code = tokio::task::spawn_blocking(move || wait_for_exit_code(&process));
    let exit = async { Ok(classify_exit(ExitStatus::from_raw(exit_code.await??))) };
    crate::os::wait_with_output(exit, &pipe, timeout).await
}

impl DelegatedStep<'_> {
    /// Returns the handle of a process that exits with the step's exit code.
    pub fn spawn(mut self, isolation: Isolation<'_>) -> io::Result<OwnedHandle> {
        self.variables.insert(STEP_VARIABLE.to_owned(), serde_json::to_string(self.arguments)?);
        let encode_variable = |(name, value)| encode_wide(format!("{name}={value}"));
        let block: Vec<u16> = self.variables.iter().flat_map(encode_variable).chain([0]).collect();

        let output = self.output.try_clone_to_owned()?;
        let output = output.as_raw_handle();
        let inherit = HANDLE_FLAG_INHERIT;
        check_bool(unsafe { SetHandleInformation(output, inherit, inherit) })?;
        let mut startup = STARTUPINFOEXW::default();
        let info = &mut startup.StartupInfo;
        (info.cb, info.dwFlags) = (size_of_u32::<STARTUPINFOEXW>(), STARTF_USESTDHANDLES);
        (info.hStdOutput, info.hStdError) = (output, output);
        let mut flags = CREATE_UNICODE_ENVIRONMENT | EXTENDED_STARTUPINFO_PRESENT;
        let (mut token, mut desktop, mut attributes) = (null_mut(), encode_wide(""), None);
        match isolation {
            Isolation::Account(account_token) => {
                // With an empty name, the account gets a desktop of its own.
                (token, info.lpDesktop) = (account_token.as_raw_handle(), desktop.as_mut_ptr());
            }
            Isolation::Job(job) => {
                startup.lpAttributeList = attributes.insert(JobAttribute::new(job)?).as_mut_ptr();
                flags |= CREATE_NO_WINDOW;
            }
        }
        let (program, directory) = (encode_wide(env::current_exe()?), encode_wide(self.directory));
        let mut command_line = encode_wide("fleetcap internal windows step");
        let mut process_info = PROCESS_INFORMATION::default();
        unsafe {
            check_bool(CreateProcessAsUserW(
                token,
                program.as_ptr(),
                command_line.as_mut_ptr(),
                null(),
                null(),
                1,
                flags,
                block.as_ptr().cast(),
                directory.as_ptr(),
                (&raw const startup).cast(),
                &mut process_info,
            ))?;
            drop(into_owned_handle(process_info.hThread));
            into_owned_handle(process_info.hProcess)
        }
    }
}

pub(super) fn wait_for_exit_code(process: &OwnedHandle) -> io::Result<u32> {
    let mut exit_code = 0;
    unsafe { WaitForSingleObject(process.as_raw_handle(), INFINITE) };
    check_bool(unsafe { GetExitCodeProcess(process.as_raw_handle(), &mut exit_code) })?;
    Ok(exit_code)
}

/// An attribute list with only `PROC_THREAD_ATTRIBUTE_JOB_LIST`.
struct JobAttribute {
    /// The item type gives the opaque list its alignment.
    buffer: Vec<usize>,
    /// The list points to this value, so it is boxed.
    job_handle: Box<HANDLE>,
}

impl JobAttribute {
    fn new(job: &JobObject) -> io::Result<Self> {
        let mut size = 0;
        // This call only returns the size, and always fails.
        unsafe { InitializeProcThreadAttributeList(null_mut(), 1, 0, &mut size) };
        let mut buffer = vec![0_usize; size.div_ceil(size_of::<usize>())];
        check_bool(unsafe {
            InitializeProcThreadAttributeList(buffer.as_mut_ptr().cast(), 1, 0, &mut size)
        })?;
        let mut list = Self { buffer, job_handle: Box::new(job.as_raw_handle()) };
        check_bool(unsafe {
            UpdateProcThreadAttribute(
                list.as_mut_ptr(),
                0,
                PROC_THREAD_ATTRIBUTE_JOB_LIST as usize,
                (&raw const *list.job_handle).cast(),
                size_of::<HANDLE>(),
                null_mut(),
                null(),
            )
        })?;
        Ok(list)
    }

    fn as_mut_ptr(&mut self) -> LPPROC_THREAD_ATTRIBUTE_LIST {
        self.buffer.as_mut_ptr().cast()
    }
}

impl Drop for JobAttribute {
    fn drop(&mut self) {
        unsafe { DeleteProcThreadAttributeList(self.as_mut_ptr()) };
    }
}

/// Runs the step in `STEP_VARIABLE`. Called in the process that [`DelegatedStep::spawn`] starts.
pub fn run_delegated_step() -> Result<!> {
    let arguments: Vec<String> = serde_json::from_str(&env::var(STEP_VARIABLE)?)?;
    let variables = env::vars().filter(|(name, _)| name != STEP_VARIABLE).collect();
    ignore_interrupts()?;
    let status = super::build_step_command(&arguments, &variables, &env::current_dir()?)
        .creation_flags(0)
        .status();
    process::exit(
        status.with_context(|| format!("cannot run {}", arguments[0]))?.code().unwrap_or(1),
    )
}
