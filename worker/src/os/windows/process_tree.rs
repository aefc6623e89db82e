//! Tracks the processes of one capture, so that all of them, and no others, can be killed.
//!
//! Each step runs in a job object, which its descendants cannot leave. The runner holds the only
//! handle, so Windows kills them all if the runner dies. The job object of a step that restarts an
//! app is released without killing when the step exits.

use std::{
    io,
    os::windows::{
        io::{AsRawHandle, OwnedHandle},
        process::CommandExt,
    },
    process::{Command, Stdio},
    ptr::{null, null_mut},
    time::{Duration, Instant},
};

use fleetcap_protocol::model::ProcessId;
use futures_util::{StreamExt, stream::FuturesUnordered};
use serde::{Deserialize, Serialize};
use tokio::process::Child;
use windows_sys::Win32::{
    Foundation::{HANDLE, NTSTATUS},
    System::{
        JobObjects::{
            AssignProcessToJobObject, CreateJobObjectW,
            JOB_OBJECT_LIMIT_DIE_ON_UNHANDLED_EXCEPTION, JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE,
            JOBOBJECT_BASIC_ACCOUNTING_INFORMATION, JOBOBJECT_EXTENDED_LIMIT_INFORMATION,
            JobObjectBasicAccountingInformation, JobObjectExtendedLimitInformation,
            QueryInformationJobObject, SetInformationJobObject, TerminateJobObject,
        },
        Threading::{CREATE_NO_WINDOW, CREATE_SUSPENDED},
    },
};

use super::{
    OutputPipe, build_self_command,
    ffi::{check_bool, into_owned_handle, size_of_u32},
    find_process_id, kill,
    process::classify_exit,
};
use crate::os::{Exit, Signal};

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct ProcessGroup {
    pub leader: ProcessId,
    #[serde(rename = "restarts")]
    restarts_app: bool,
}

pub struct ProcessTree {
    jobs: Vec<(ProcessGroup, JobObject)>,
    /// The step processes whose exit has not been observed.
    leaders: Vec<(u32, Child)>,
    /// The steps of a previous runner, which may still be terminating.
    inherited_groups: Vec<ProcessGroup>,
}

impl ProcessTree {
    /// `previous_runner` is the preceding runner's process id, with the groups in its journal.
    pub fn new(
        _owner_tag: String,
        _runner: ProcessId,
        previous_runner: Option<(ProcessId, Vec<ProcessGroup>)>,
    ) -> io::Result<Self> {
        let inherited_groups = previous_runner.map(|(_, groups)| groups).unwrap_or_default();
        Ok(Self { jobs: Vec::new(), leaders: Vec::new(), inherited_groups })
    }

    pub fn groups(&self) -> Vec<ProcessGroup> {
        self.jobs.iter().map(|(group, _)| *group).collect()
    }

    pub fn spawn(
        &mut self,
        command: Command,
        restarts_app: bool,
    ) -> io::Result<(ProcessGroup, OutputPipe)> {
        let (job, child, pipe) = JobObject::spawn(command)?;
        let pid = child.id().unwrap_or_default();
        let group = ProcessGroup {
            leader: find_process_id(pid).unwrap_or(ProcessId { pid, started: 0 }),
            restarts_app,
        };
        self.jobs.push((group, job));
        self.leaders.push((pid, child));
        Ok((group, pipe))
    }

    /// Waits for the next step to exit. This method is cancel safe.
    pub async fn wait_for_exit(&mut self) -> (u32, Exit) {
        let wait = async |(pid, child): &mut (u32, Child)| (*pid, child.wait().await);
        let mut exits: FuturesUnordered<_> = self.leaders.iter_mut().map(wait).collect();
        let Some((pid, status)) = exits.next().await else { return std::future::pending().await };
        drop(exits);
        self.leaders.retain(|(leader, _)| *leader != pid);
        (pid, status.map_or(Exit::Killed, classify_exit))
    }

    /// Signals `group`. Its leader's exit must not have been observed, or the pid could be reused.
    pub fn signal_group(&self, group: ProcessGroup, signal: Signal) {
        let mut helper = build_self_command();
        helper.args(["internal", "windows", "press", &group.leader.pid.to_string()]);
        let _ = helper
            .args((signal == Signal::Terminate).then_some("--break"))
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .spawn();
    }

    /// Called when a step exits. Its job object is retained while it has members that must be
    /// killed.
    pub fn release_group(&mut self, group: ProcessGroup) {
        self.jobs.retain(|(tracked, job)| match *tracked == group {
            true if group.restarts_app => job.set_limit_flags(0).is_err(),
            true => job.count_processes() > 0,
            false => true,
        });
    }

    pub fn kill_group(&self, group: ProcessGroup) {
        self.jobs.iter().filter(|(tracked, _)| *tracked == group).for_each(|(_, job)| job.kill());
    }

    /// Kills every member, and returns their count.
    pub fn kill_all(&mut self) -> usize {
        let inherited_count =
            self.inherited_groups.drain(..).filter(|group| kill(group.leader)).count();
        let member_count = self.jobs.iter().map(|(_, job)| job.count_processes()).sum::<usize>();
        self.jobs.drain(..).for_each(|(_, job)| job.kill());
        inherited_count + member_count
    }
}

/// A Windows job object. Dropping it kills its processes.
pub(super) struct JobObject(OwnedHandle);

#[link(name = "ntdll")]
unsafe extern "system" {
    /// The standard library keeps no handle to the first thread, which `ResumeThread` needs.
    fn NtResumeProcess(process: HANDLE) -> NTSTATUS;
}

impl JobObject {
    pub fn create() -> io::Result<Self> {
        let job = Self(unsafe { into_owned_handle(CreateJobObjectW(null(), null())) }?);
        // A crashed tool would otherwise wait at a dialog that nobody can see.
        job.set_limit_flags(
            JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE | JOB_OBJECT_LIMIT_DIE_ON_UNHANDLED_EXCEPTION,
        )?;
        Ok(job)
    }

    pub fn as_raw_handle(&self) -> HANDLE {
        self.0.as_raw_handle()
    }

    /// Spawns `command` suspended and resumes it inside the job object, so no child can escape.
    /// Unlike a probe, a step is not delegated: an undo must work without fleetcap's executable.
    fn spawn(mut command: Command) -> io::Result<(Self, Child, OutputPipe)> {
        let job = Self::create()?;
        let pipe = OutputPipe::attach_to_command(&mut command)?;
        command.creation_flags(CREATE_NO_WINDOW | CREATE_SUSPENDED);
        let child = tokio::process::Command::from(command).kill_on_drop(true).spawn()?;
        let process = child.raw_handle().ok_or(io::ErrorKind::NotFound)?;
        check_bool(unsafe { AssignProcessToJobObject(job.0.as_raw_handle(), process) })?;
        match unsafe { NtResumeProcess(process) } {
            0.. => Ok((job, child, pipe)),
            status => {
                Err(io::Error::other(format!("cannot resume the process: status {status:#X}")))
            }
        }
    }

    fn set_limit_flags(&self, flags: u32) -> io::Result<()> {
        let mut limits = JOBOBJECT_EXTENDED_LIMIT_INFORMATION::default();
        limits.BasicLimitInformation.LimitFlags = flags;
        check_bool(unsafe {
            SetInformationJobObject(
                self.0.as_raw_handle(),
                JobObjectExtendedLimitInformation,
                (&raw const limits).cast(),
                size_of_u32::<JOBOBJECT_EXTENDED_LIMIT_INFORMATION>(),
            )
        })
    }

    fn count_processes(&self) -> usize {
        let mut counts = JOBOBJECT_BASIC_ACCOUNTING_INFORMATION::default();
        unsafe {
            QueryInformationJobObject(
                self.0.as_raw_handle(),
                JobObjectBasicAccountingInformation,
                (&raw mut counts).cast(),
                size_of_u32::<JOBOBJECT_BASIC_ACCOUNTING_INFORMATION>(),
                null_mut(),
            )
        };
        counts.ActiveProcesses as usize
    }

    /// Kills the members and waits for their exit, because their files cannot be moved until then.
    fn kill(&self) {
        /// A process that is blocked in the kernel cannot be killed, and must not delay the undo.
        const KILL_TIMEOUT: Duration = Duration::from_millis(500);
        unsafe { TerminateJobObject(self.0.as_raw_handle(), 1) };
        let started_at = Instant::now();
        while self.count_processes() > 0 && started_at.elapsed() < KILL_TIMEOUT {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}
