//! Measures the current CPU and memory usage of a process.

use std::time::{Duration, Instant};

use fleetcap_protocol::{
    model::{App, ProcessId},
    observations::ProcessUsage,
};

use crate::os::inspect::read_process_usage;

pub struct UsageSampler {
    process: ProcessId,
    started_at: Instant,
    initial_usage: ProcessUsage,
}

impl UsageSampler {
    /// The time that a caller waits between [`Self::start`] and [`Self::measure_cpu_cores`].
    pub const INTERVAL: Duration = Duration::from_millis(200);

    /// Returns `None` if `process` has exited.
    pub fn start(process: ProcessId) -> Option<Self> {
        let initial_usage = read_process_usage(process)?;
        Some(Self { process, started_at: Instant::now(), initial_usage })
    }

    pub fn get_resident_bytes(&self) -> Option<u64> {
        self.initial_usage.rss_bytes
    }

    /// Returns the average number of cores used since the start, or `None` after an exit.
    pub fn measure_cpu_cores(&self) -> Option<f64> {
        let cpu_ns = read_process_usage(self.process)?.cpu_ns?;
        let used = Duration::from_nanos(cpu_ns.saturating_sub(self.initial_usage.cpu_ns?));
        Some(used.div_duration_f64(self.started_at.elapsed()))
    }
}

/// Sets the CPU and memory usage of `apps`. It blocks for [`UsageSampler::INTERVAL`].
pub fn measure_usage(apps: &mut [App]) {
    let samplers: Vec<_> = apps.iter().map(|app| UsageSampler::start(app.process)).collect();
    std::thread::sleep(UsageSampler::INTERVAL);
    for (app, sampler) in apps.iter_mut().zip(samplers) {
        let Some(sampler) = sampler else { continue };
        app.cpu_percent = sampler.measure_cpu_cores().map(|cores| (100.0 * cores).round() as u32);
        app.memory_bytes = sampler.get_resident_bytes();
    }
}
