//! Reads what one thread does from `/proc/PID/task/TID`, without stopping it.

use std::{fs, io};

use super::{program::read_executable_name, usage::read_thread_identity};
use crate::os::sanitize_name;

#[derive(Clone)]
pub struct Task {
    pub pid: u32,
    /// The id on the host.
    pub tid: u32,
    /// The id in the process's own PID namespace.
    pub namespace_tid: u64,
    /// The executable's name if the thread has the name of the main thread.
    pub name: String,
}

#[derive(PartialEq, Eq)]
pub enum TaskActivity {
    /// The thread runs, or is runnable.
    Running,
    Blocked(BlockedCall),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlockedCall {
    /// `None` if the thread is blocked outside a system call, as in a page fault.
    pub number: Option<libc::c_long>,
    pub arguments: [u64; 6],
    pub stack_pointer: u64,
    pub program_counter: u64,
}

/// While both values are unchanged, the thread has not run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct SchedulerStats {
    pub cpu_ns: u64,
    pub timeslice_count: u64,
}

impl Task {
    pub fn list_ids(pid: u32) -> io::Result<Vec<u32>> {
        let entries = fs::read_dir(format!("/proc/{pid}/task"))?.flatten();
        Ok(entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect())
    }

    pub fn list_all(pid: u32) -> io::Result<Vec<Self>> {
        Ok(Self::list_ids(pid)?.into_iter().filter_map(|tid| Self::read(pid, tid)).collect())
    }

    /// Returns `None` if the thread has exited.
    pub fn read(pid: u32, tid: u32) -> Option<Self> {
        let (namespace_tid, name) = read_thread_identity(pid, tid);
        // A thread inherits the process's title, which may contain secrets.
        let is_inherited = tid == pid || name == read_thread_identity(pid, pid).1;
        let name = if is_inherited {
            read_executable_name(pid).map(|name| sanitize_name(&name))
        } else {
            name
        };
        let task = Self { pid, tid, namespace_tid, name: name.unwrap_or_default() };
        task.read_state().map(|_| task)
    }

    /// Requires the permission to read the process's memory.
    pub fn read_activity(&self) -> io::Result<TaskActivity> {
        parse_activity(&self.read_file("syscall")?).ok_or(io::ErrorKind::InvalidData.into())
    }

    /// Returns the state's letter in proc(5), such as `R`, `S` or `D`.
    pub fn read_state(&self) -> Option<char> {
        self.read_file("stat").ok()?.rsplit_once(") ")?.1.chars().next()
    }

    pub fn read_scheduler_stats(&self) -> Option<SchedulerStats> {
        let text = self.read_file("schedstat").ok()?;
        let mut numbers = text.split_whitespace().map_while(|number| number.parse().ok());
        Some(SchedulerStats { cpu_ns: numbers.next()?, timeslice_count: numbers.nth(1)? })
    }

    /// Returns the kernel function in which the thread sleeps.
    pub fn read_wait_channel(&self) -> Option<String> {
        self.read_file("wchan").ok().filter(|name| !matches!(name.as_str(), "" | "0"))
    }

    /// Returns the kernel's functions, the leaf first. It is empty without `CAP_SYS_ADMIN`.
    pub fn read_kernel_stack(&self) -> Vec<String> {
        let text = self.read_file("stack").unwrap_or_default();
        let names = text.lines().filter_map(|line| line.split_once("] ")?.1.split_once('+'));
        names.map(|(name, _offset)| name.to_owned()).collect()
    }

    fn read_file(&self, name: &str) -> io::Result<String> {
        let bytes = fs::read(format!("/proc/{}/task/{}/{name}", self.pid, self.tid))?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }
}

/// Parses `running`, `-1 SP PC`, or `NUMBER ARGUMENT{6} SP PC`.
fn parse_activity(text: &str) -> Option<TaskActivity> {
    let Some((number, registers)) = text.split_once(' ') else {
        return (text.trim() == "running").then_some(TaskActivity::Running);
    };
    let parse_register = |text: &str| u64::from_str_radix(text.strip_prefix("0x")?, 16).ok();
    let registers: Vec<_> =
        registers.split_whitespace().map(parse_register).collect::<Option<_>>()?;
    let (arguments, &[stack_pointer, program_counter]) = registers.split_last_chunk()?;
    Some(TaskActivity::Blocked(BlockedCall {
        number: number.parse().ok().filter(|&number| number >= 0),
        arguments: arguments.try_into().unwrap_or_default(),
        stack_pointer,
        program_counter,
    }))
}

#[cfg(test)]
mod tests {
    use std::{
        io::{Read, Write},
        process::{Command, Stdio},
    };

    use super::*;

    #[test]
    fn a_process_title_is_replaced_by_the_executable_name() {
        let mut child = Command::new("bash")
            .args(["-c", "printf hunter2 > /proc/self/comm && echo && read"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();

        let task = Task::read(child.id(), child.id());

        writeln!(child.stdin.as_mut().unwrap()).unwrap();
        child.wait().unwrap();
        assert_eq!(task.unwrap().name, "bash");
    }
}
