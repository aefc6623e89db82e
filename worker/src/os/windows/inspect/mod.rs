//! Inspects other processes: their identity, resource usage and diagnostics endpoints.

mod counters;
mod crash_logs;
mod dotnet;
mod exit_monitor;
mod program;
mod usage;

pub use counters::{MemoryUsage, read_host_counters, read_process_counters};
pub use crash_logs::{JvmCrashLog, StderrLog};
pub use dotnet::connect_dotnet;
pub use exit_monitor::ExitMonitor;
pub use program::{ContainerResolver, ProgramInfo, UserDatabase, is_listening, read_environment};
pub use usage::{
    count_handles, read_host_usage, read_process_identity, read_process_usage,
    read_thread_identity, read_thread_times,
};
