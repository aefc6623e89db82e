//! Built-in collectors. A recipe runs them like any external tool, so the same timeouts,
//! termination and recovery apply.
//!
//! Invariant: a collector accesses only processes that the host's `apps` policy allows, and exits
//! after `--limit` seconds if it is not stopped.
//!
//! To add a collector, write its module, register it in this file, and add its recipe to
//! `worker/recipes`.

mod composite;
mod counters;
#[cfg(target_os = "linux")]
mod cpu;
mod diagnose;
mod dotnet;
#[cfg(windows)]
mod intellitrace;
pub mod intellitrace_plan;
#[cfg(target_os = "linux")]
mod jfr;
mod observer;
#[cfg(windows)]
mod perfview;
#[cfg(target_os = "linux")]
mod pprof;
mod processes;
#[cfg(target_os = "linux")]
mod python;
mod registry;
#[cfg(target_os = "linux")]
mod runtimes;
mod save_ring;
mod segments;
#[cfg(target_os = "linux")]
mod staging;
#[cfg(target_os = "linux")]
mod tcp_calls;
#[cfg(target_os = "linux")]
mod thread_dump;
#[cfg(target_os = "linux")]
mod tools;
#[cfg(windows)]
mod vsperf;
#[cfg(windows)]
mod windows_tool;

use self::registry::Collector;
pub(crate) use self::registry::Registry;
use crate::capture::step_context::{StepContext, Target};

/// Returns the subcommands of `internal collect`.
pub(crate) fn build_registry() -> Registry {
    Registry::new([
        Collector::new(
            "counters",
            "Record the counters of the app, or of the host",
            counters::collect_counters,
        ),
        #[cfg(target_os = "linux")]
        Collector::new("cpu", "Sample CPU stacks with the kernel's timer", cpu::collect_profile),
        Collector::new(
            "diagnose",
            "Run the collectors for each selected process's runtime",
            diagnose::collect_diagnosis,
        ),
        Collector::new(
            "diagnose-discard",
            "Remove what a killed `diagnose` or `threads` collector has left",
            diagnose::discard_recordings,
        ),
        Collector::new(
            "threads",
            "Dump the threads of each selected process, then exit",
            diagnose::threads::collect_threads,
        ),
        Collector::new("dotnet", "Trace a .NET app", dotnet::trace::collect_trace),
        Collector::new(
            "dotnet-heap",
            "Walk a .NET app's heap at the start, at each snapshot and at the stop",
            dotnet::heap::collect_heap,
        ),
        #[cfg(target_os = "linux")]
        Collector::new(
            "dotnet-dump",
            "Dump a .NET app through the staging directory, then exit",
            dotnet::dump::collect_dump,
        ),
        #[cfg(target_os = "linux")]
        Collector::new(
            "jfr",
            "Run Java Flight Recorder, writing to the staging directory",
            jfr::collect_recording,
        ),
        #[cfg(target_os = "linux")]
        Collector::new(
            "jfr-discard",
            "Stop the JFR recordings that this capture left running",
            async |step, ()| jfr::discard_recordings(step),
        ),
        #[cfg(target_os = "linux")]
        Collector::new("pprof", "Fetch a Go app's profiles", pprof::collect_profiles),
        #[cfg(target_os = "linux")]
        Collector::new("perf", "Run perf and symbolize the frames", tools::run_tool::<tools::Perf>),
        #[cfg(target_os = "linux")]
        Collector::new("py-spy", "Run py-spy", tools::run_tool::<tools::PySpy>),
        #[cfg(target_os = "linux")]
        Collector::new("tcpdump", "Run tcpdump", tools::run_tool::<tools::Tcpdump>),
        Collector::new(
            "save-ring",
            "Hard-link the flight recorders' segments into the step's output directory, then exit",
            save_ring::save_ring_buffer,
        ),
        #[cfg(target_os = "linux")]
        Collector::new(
            "plan-dropbox",
            "Choose a staging directory in the app's file system, for files that the app writes",
            staging::plan_directory,
        ),
        #[cfg(target_os = "linux")]
        Collector::new("remove-dropbox", "Remove the staging directory", async |step, ()| {
            staging::remove_directory(step)
        }),
        Collector::new(
            "ask",
            "Send a request to this capture's running collector",
            segments::send_request,
        ),
    ])
}

/// Returns the collectors that are subcommands of `internal windows`.
#[cfg(windows)]
pub(crate) fn build_windows_registry() -> Registry {
    Registry::new([
        Collector::with_subcommands("intellitrace", |subcommand, step| {
            intellitrace::Subcommand::run(subcommand, step).map(|()| 0)
        }),
        Collector::with_subcommands("perfview", |subcommand, step| {
            perfview::Subcommand::run(subcommand, step).map(|()| 0)
        }),
        Collector::with_subcommands("vsperf", vsperf::Subcommand::run),
    ])
}
