//! The Linux implementation of `os`.

mod account;
mod ffi;
pub mod inspect;
mod ipc;
mod pipe;
mod process;
mod process_tree;
mod stat;
mod system;

pub use account::{restore_ownership, run_as_account};
pub use ipc::{
    IpcListener, IpcStream, LaunchedRunner, connect, create_locked_journal, initialize_runner,
    launch_runner, open_locked_journal,
};
pub use pipe::OutputPipe;
pub use process::{
    TerminationSignals, build_self_command, build_step_command, classify_exit,
    get_inherited_environment, initialize_process, interrupt, kill, run_with_timeout, terminate,
};
pub use process_tree::{ProcessGroup, ProcessTree};
pub use stat::{ProcessStat, find_process_id, is_alive, list_pids};
pub use system::{
    DiskSpace, get_boot_id, get_directory_identity, get_disk_space, get_host_name, is_private,
    is_root, now, raise_open_file_limit, read_thread_cpu_time,
};
