//! Classifies the system call in which a thread is blocked.
//!
//! Invariant: a thread that waits for work, such as for a client's next request, is `Wait`.

use std::{fs, net::SocketAddr};

use fleetcap_protocol::observations::ThreadState;
use libc::c_long;

use super::{
    network::{Connection, ConnectionTable, parse_socket_inode},
    process_memory::ProcessMemory,
    task::BlockedCall,
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Wait {
    pub state: ThreadState,
    /// The system call's name.
    pub call_name: &'static str,
    pub futex_address: Option<u64>,
    /// The thread id in the owner field, if the futex is a contended `pthread_mutex_t`.
    pub mutex_owner: Option<u64>,
    /// The server at the other end of the connection on which the thread waits.
    pub server: Option<SocketAddr>,
    /// Whether the thread waits for input from a client, or on its standard input.
    pub is_idle_read: bool,
}

#[derive(Clone, Copy)]
enum CallKind {
    Fixed(ThreadState),
    /// The first argument is a descriptor.
    Read,
    Write,
    /// The arguments are an array of `pollfd` and its length.
    Poll,
    Futex,
}

const CALLS: &[(c_long, &str, CallKind)] = {
    use CallKind::{Fixed, Futex, Poll, Read, Write};
    use ThreadState::{Io, Join, Lock, Sleep, Wait};
    &[
        (libc::SYS_futex, "futex", Futex),
        (libc::SYS_read, "read", Read),
        (libc::SYS_readv, "readv", Read),
        (libc::SYS_recvfrom, "recvfrom", Read),
        (libc::SYS_recvmsg, "recvmsg", Read),
        (libc::SYS_write, "write", Write),
        (libc::SYS_writev, "writev", Write),
        (libc::SYS_sendto, "sendto", Write),
        (libc::SYS_sendmsg, "sendmsg", Write),
        (libc::SYS_connect, "connect", Write),
        (libc::SYS_ppoll, "ppoll", Poll),
        (libc::SYS_openat, "openat", Fixed(Io)),
        (libc::SYS_pread64, "pread", Fixed(Io)),
        (libc::SYS_pwrite64, "pwrite", Fixed(Io)),
        (libc::SYS_fsync, "fsync", Fixed(Io)),
        (libc::SYS_fdatasync, "fdatasync", Fixed(Io)),
        (libc::SYS_flock, "flock", Fixed(Lock)),
        (libc::SYS_fcntl, "fcntl", Fixed(Lock)),
        (libc::SYS_wait4, "wait4", Fixed(Join)),
        (libc::SYS_waitid, "waitid", Fixed(Join)),
        (libc::SYS_nanosleep, "nanosleep", Fixed(Sleep)),
        (libc::SYS_clock_nanosleep, "clock_nanosleep", Fixed(Sleep)),
        (libc::SYS_accept, "accept", Fixed(Wait)),
        (libc::SYS_accept4, "accept4", Fixed(Wait)),
        (libc::SYS_epoll_pwait, "epoll_pwait", Fixed(Wait)),
        (libc::SYS_epoll_pwait2, "epoll_pwait2", Fixed(Wait)),
        (libc::SYS_pselect6, "pselect", Fixed(Wait)),
        (libc::SYS_io_uring_enter, "io_uring_enter", Fixed(Wait)),
        (libc::SYS_rt_sigtimedwait, "sigtimedwait", Fixed(Wait)),
        (libc::SYS_rt_sigsuspend, "sigsuspend", Fixed(Wait)),
        (libc::SYS_semtimedop, "semtimedop", Fixed(Wait)),
        (libc::SYS_restart_syscall, "restart_syscall", Fixed(Wait)),
        #[cfg(target_arch = "x86_64")]
        (libc::SYS_poll, "poll", Poll),
        #[cfg(target_arch = "x86_64")]
        (libc::SYS_select, "select", Fixed(Wait)),
        #[cfg(target_arch = "x86_64")]
        (libc::SYS_epoll_wait, "epoll_wait", Fixed(Wait)),
        #[cfg(target_arch = "x86_64")]
        (libc::SYS_pause, "pause", Fixed(Wait)),
    ]
};

pub struct WaitClassifier {
    pid: u32,
    pub memory: ProcessMemory,
    connections: ConnectionTable,
}

impl WaitClassifier {
    pub fn new(pid: u32) -> anyhow::Result<Self> {
        Ok(Self { pid, memory: ProcessMemory::open(pid)?, connections: ConnectionTable::new(pid) })
    }

    pub fn classify_call(&mut self, call: &BlockedCall) -> Wait {
        let entry = CALLS.iter().find(|entry| Some(entry.0) == call.number);
        let unknown = (0, "", CallKind::Fixed(ThreadState::Unknown));
        let &(_, call_name, kind) = entry.unwrap_or(&unknown);
        let mut wait = Wait {
            state: ThreadState::Wait,
            call_name,
            futex_address: None,
            mutex_owner: None,
            server: None,
            is_idle_read: false,
        };
        let [first_argument, second_argument, ..] = call.arguments;
        match kind {
            // Before 3.11, Python sleeps in a `select` that has no descriptors.
            _ if call_name.ends_with("select") && first_argument == 0 => {
                wait.state = ThreadState::Sleep;
            }
            CallKind::Fixed(state) => wait.state = state,
            CallKind::Read => self.classify_descriptor(first_argument, &mut wait),
            CallKind::Write => {
                self.classify_descriptor(first_argument, &mut wait);
                (wait.state, wait.is_idle_read) = (ThreadState::Io, false);
            }
            // A socket with a timeout polls its one descriptor.
            CallKind::Poll if second_argument == 1 => {
                if let Some(descriptor) = self.memory.read_u32(first_argument) {
                    self.classify_descriptor(descriptor.into(), &mut wait);
                }
            }
            CallKind::Poll => {}
            CallKind::Futex => self.classify_futex(call, &mut wait),
        }
        wait
    }

    fn classify_descriptor(&mut self, descriptor: u64, wait: &mut Wait) {
        let Ok(link) = fs::read_link(format!("/proc/{}/fd/{descriptor}", self.pid)) else { return };
        let link = link.to_string_lossy();
        if let Some(inode) = parse_socket_inode(&link) {
            match self.connections.find_connection(inode) {
                Some(Connection::Outbound(server)) => {
                    (wait.state, wait.server) = (ThreadState::Io, Some(server));
                }
                Some(Connection::Inbound) => wait.is_idle_read = true,
                None => {}
            }
        } else if descriptor == 0 {
            wait.is_idle_read = true;
        } else if link.starts_with('/') && !link.starts_with("/dev/") {
            wait.state = ThreadState::Io;
        }
    }

    /// glibc's mutex is the futex word, a recursion count and the owner. It waits for the value 2.
    fn classify_futex(&self, call: &BlockedCall, wait: &mut Wait) {
        const CONTENDED_VALUE: u32 = 2;
        const OWNER_OFFSET: u64 = 8;
        const OWNER_MASK: u32 = 0x3fff_ffff;
        let [address, operation, expected_value, timeout, ..] = call.arguments;
        wait.futex_address = Some(address);
        let owner = match operation as i32 & libc::FUTEX_CMD_MASK {
            libc::FUTEX_LOCK_PI => self.memory.read_u32(address).map(|word| word & OWNER_MASK),
            // Condition variables and semaphores use `FUTEX_WAIT_BITSET`.
            libc::FUTEX_WAIT if expected_value as u32 == CONTENDED_VALUE && timeout == 0 => {
                self.memory.read_u32(address.wrapping_add(OWNER_OFFSET))
            }
            _ => return,
        };
        wait.state = ThreadState::Lock;
        wait.mutex_owner = owner.filter(|&owner| owner != 0).map(u64::from);
    }
}

impl Wait {
    /// Returns the call with its object, as in `recvfrom 10.0.0.5:5432` or `futex 0x7f3c2a40`.
    pub fn format_reason(&self) -> Option<String> {
        let name = self.call_name;
        match (self.server, self.futex_address) {
            (Some(server), _) => Some(format!("{name} {server}")),
            (_, Some(address)) if self.state == ThreadState::Lock => {
                Some(format!("{name} {address:#x}"))
            }
            _ => (!name.is_empty()).then(|| name.to_owned()),
        }
    }
}
