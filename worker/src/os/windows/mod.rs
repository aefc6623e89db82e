//! The 64-bit Windows implementation of `os`.

// Each call is sound as Microsoft documents it: handles are owned, and buffers outlive the call.
#![allow(unsafe_code)]

mod account;
mod console;
mod delegate;
mod ffi;
pub mod inspect;
mod ipc;
mod pipe;
mod process;
mod process_tree;
mod security;
mod stat;
mod system;

pub use account::{restore_ownership, run_as_account};
pub use console::{ignore_interrupts, redirect_stderr, send_console_event};
pub use delegate::{run_delegated_step, run_with_timeout};
pub use ipc::{
    IpcListener, IpcStream, LaunchedRunner, connect, create_locked_journal, initialize_runner,
    launch_runner, open_locked_journal,
};
pub use pipe::OutputPipe;
pub use process::{
    TerminationSignals, build_self_command, build_step_command, get_inherited_environment,
    initialize_process, kill, terminate,
};
pub use process_tree::{ProcessGroup, ProcessTree};
pub use security::{grant_access, is_private, is_root, lookup_account_sid, make_private};
pub use stat::{ProcessStat, find_process_id, is_alive};
pub use system::{
    DiskSpace, decode_system_code_page, flush_registry, get_boot_id, get_directory_identity,
    get_disk_space, get_host_name, get_system_path, now, raise_open_file_limit,
};
