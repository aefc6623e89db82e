//! Waits for the exit of a process that is not a child of this one, and reads its exit code.

use std::{os::windows::io::AsRawHandle, time::Duration};

use fleetcap_protocol::{
    model::{ProcessId, Timestamp},
    observations::ProcessExit,
};
use windows_sys::Win32::System::Threading::GetExitCodeProcess;

use crate::os::windows::{ffi::check_bool, stat::ProcessHandle};

const POLL_INTERVAL: Duration = Duration::from_millis(100);

pub struct ExitMonitor {
    pid: u32,
    /// The open handle preserves the exit code. `None` if the process had already exited.
    process: Option<ProcessHandle>,
}

impl ExitMonitor {
    pub fn new(process: ProcessId) -> Self {
        Self { pid: process.pid, process: ProcessHandle::open(process, 0).ok() }
    }

    pub async fn wait_for_exit(self) -> ProcessExit {
        while self.process.as_ref().is_some_and(|process| !process.wait_for_exit(0)) {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        let read_exit_code = |process: ProcessHandle| {
            let mut code = 0;
            let result = unsafe { GetExitCodeProcess(process.handle.as_raw_handle(), &mut code) };
            check_bool(result).ok().map(|()| code.cast_signed())
        };
        ProcessExit {
            time_ms: Timestamp::now().0,
            pid: self.pid,
            code: self.process.and_then(read_exit_code),
            ..ProcessExit::default()
        }
    }
}
