//! Inspects other processes: their identity, resource usage and diagnostics endpoints.
//!
//! Invariant: a process's environment and files are untrusted, and the worker may be root. Every
//! path from a process is opened through [`ProcessRoot`], which cannot escape the process's root.

mod container;
mod counters;
mod dotnet;
mod environment;
mod exit_monitor;
mod foreign_directory;
mod jvm;
mod jvm_crash_log;
mod memory;
mod network;
mod peer;
mod process_memory;
mod program;
mod root;
mod run_state;
mod staging_directory;
mod status;
mod stderr_log;
mod symbols;
mod task;
mod tcp_info;
mod usage;
mod user;
mod user_stack;
mod wait;

pub use container::ContainerResolver;
pub use counters::{read_host_counters, read_process_counters};
pub use dotnet::{connect_dotnet, is_dotnet_suspended_at_startup, supports_only_full_dumps};
pub use environment::read_environment;
pub use exit_monitor::ExitMonitor;
pub use foreign_directory::ForeignDirectory;
pub use jvm::{remove_attach_trigger, send_jvm_command};
pub use jvm_crash_log::JvmCrashLog;
pub use memory::MemoryUsage;
pub use network::{
    enter_network_namespace, is_listening, list_listen_addresses, list_socket_inodes,
};
pub use process_memory::ProcessMemory;
pub use program::ProgramInfo;
pub use root::open_process_file;
pub use run_state::check_not_stopped;
pub use staging_directory::{StagingDirectory, Volume};
pub use stderr_log::StderrLog;
pub use symbols::find_exported_symbols;
pub use task::{BlockedCall, SchedulerStats, Task, TaskActivity};
pub use tcp_info::{TcpInfo, TcpInfoReader};
pub use usage::{
    count_handles, read_host_usage, read_process_identity, read_process_usage,
    read_thread_identity, read_thread_times,
};
pub(super) use user::User;
pub use user::UserDatabase;
pub use user_stack::{copy_stack, name_stacks};
pub use wait::WaitClassifier;
