//! Collectors for .NET Core 3.0 and later. They use the runtime's diagnostics protocol, so the host
//! needs no external tool.

mod connection;
mod decoder;
#[cfg(target_os = "linux")]
pub mod dump;
pub mod events;
mod format;
mod group_runner;
mod groups;
pub mod heap;
mod ipc;
mod memory_check;
mod methods;
mod os_threads;
mod providers;
mod rate_limit;
mod redaction;
mod routes;
mod session;
mod sink;
mod stream;
mod thread_state;
pub mod threads;
pub mod trace;
mod trace_file;
