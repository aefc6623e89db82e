//! Lists the processes and their busiest threads, and states how their CPU time was measured.

use std::{cmp::Reverse, collections::BTreeMap};

use fleetcap_protocol::model::Runtime;
use serde::Serialize;

use crate::{
    format::{format_millis, format_percent, format_truncated_list},
    merge::{MergedProfile, ProcessProfile},
    model::{CpuMethod, Metric, add_saturating},
};

const MAX_THREAD_COUNT: usize = 20;

#[derive(Debug, Clone, Serialize)]
pub struct ProcessSummary {
    pub host: String,
    pub name: Option<String>,
    pub pid: Option<u32>,
    pub runtime: Option<Runtime>,
    /// The process's part of `ranked_samples`, if functions are ranked by samples.
    pub samples: u64,
    /// CPU usage in cores, according to the operating system.
    pub cpu_cores: Option<f64>,
    pub cpu_method: Option<CpuMethod>,
    /// The share of the process's CPU time that its samples represent. Sampling noise can make it
    /// exceed 1.
    pub explained_cpu_share: Option<f64>,
    /// Up to 20 threads, the busiest first.
    pub threads: Vec<ThreadSummary>,
}

#[derive(Debug, Clone, Serialize)]
pub struct ThreadSummary {
    /// The id in the process's own pid namespace.
    pub id: u64,
    pub name: Option<String>,
    pub samples: u64,
}

impl super::Report {
    /// Returns the total of which each process's `samples` is a share.
    pub(crate) fn count_process_samples(&self) -> u64 {
        self.processes.iter().map(|process| process.samples).fold(0, u64::saturating_add)
    }
}

pub(super) fn summarize_processes(merged: &MergedProfile) -> Vec<ProcessSummary> {
    let ranking = merged.get_ranking_metric();
    let processes = merged.processes.iter().map(|process| ProcessSummary {
        host: process.host.clone(),
        name: process.info.name.clone(),
        pid: process.info.pid.or(process.info.namespace_pid),
        runtime: process.info.runtime,
        samples: process.totals[ranking],
        cpu_cores: process
            .compute_usage(|row| row.cpu_seconds)
            .map(|(used, elapsed)| used / elapsed),
        cpu_method: process.cpu.map(|cpu| cpu.method),
        explained_cpu_share: get_explained_time(process)
            .map(|(sampled, measured)| sampled / measured),
        threads: summarize_threads(process, ranking),
    });
    let mut processes: Vec<_> = processes.collect();
    let get_cores = |process: &ProcessSummary| process.cpu_cores.unwrap_or(0.0);
    processes.sort_by(|a, b| b.samples.cmp(&a.samples).then(get_cores(b).total_cmp(&get_cores(a))));
    processes
}

/// Returns the sampled and the measured CPU time in nanoseconds.
fn get_explained_time(process: &ProcessProfile) -> Option<(f64, f64)> {
    let cpu = process.cpu?;
    cpu.sampled_ns.zip(cpu.measured_ns.filter(|&measured_ns| measured_ns > 0.0))
}

fn summarize_threads(process: &ProcessProfile, ranking: Metric) -> Vec<ThreadSummary> {
    let mut sample_counts = BTreeMap::new();
    for samples in process.threads.iter().filter(|samples| samples.thread != 0) {
        let count = if ranking == Metric::Cpu { samples.cpu } else { samples.thread_time };
        add_saturating(sample_counts.entry(samples.thread).or_default(), count);
    }
    let mut threads: Vec<_> = sample_counts.into_iter().filter(|&(_, count)| count > 0).collect();
    threads.sort_by_key(|&(_, count)| Reverse(count));
    let threads = threads.into_iter().take(MAX_THREAD_COUNT);
    threads
        .map(|(id, samples)| ThreadSummary {
            id,
            name: process.thread_names.get(&id).cloned(),
            samples,
        })
        .collect()
}

/// Returns one note for each method, with the share of CPU time that its samples explain.
pub(super) fn describe_cpu_methods<'a>(merged: &'a MergedProfile) -> Vec<String> {
    let mut processes_by_method: BTreeMap<_, Vec<_>> = BTreeMap::new();
    let get_app = |process: &'a ProcessProfile| (&process.host, &process.info.name);
    let methods_by_app: BTreeMap<_, _> = (merged.processes.iter())
        .filter_map(|process| Some((get_app(process), process.cpu?.method)))
        .collect();
    for process in &merged.processes {
        let time = match process.cpu {
            Some(cpu) => Some(cpu.method).zip(get_explained_time(process)),
            // In a process tree, many processes can use too little CPU time to have a sample.
            None => methods_by_app.get(&get_app(process)).copied().zip(
                process.compute_usage(|row| row.cpu_seconds).map(|(used, _)| (0.0, used * 1e9)),
            ),
        };
        if let Some((method, time)) = time {
            processes_by_method.entry(method).or_default().push((process.host.as_str(), time));
        }
    }
    let has_one_method = processes_by_method.len() == 1;
    let notes = processes_by_method.into_iter().map(|(method, processes)| {
        let description = match method {
            CpuMethod::Kernel => "comes from kernel samples",
            CpuMethod::RuntimeCpuTimer => "comes from the runtime's CPU-time sampler",
            CpuMethod::ThreadCpuWeighted => {
                "is estimated from the runtime's samples, weighted by each thread's CPU time"
            }
            CpuMethod::RuntimeEstimate => {
                "is estimated from the thread state in the runtime's samples"
            }
        };
        let (sampled_ns, measured_ns) =
            processes.iter().fold((0.0, 0.0), |sum, (_, time)| (sum.0 + time.0, sum.1 + time.1));
        let mut hosts: Vec<_> = processes.iter().map(|&(host, _)| host).collect();
        hosts.dedup();
        format!(
            "CPU time {description}{}. The samples explain {} of the {} that those processes used.",
            if has_one_method {
                String::new()
            } else {
                format!(", on {}", format_truncated_list(hosts))
            },
            format_percent(sampled_ns / measured_ns),
            format_millis(measured_ns / 1e6),
        )
    });
    notes.collect()
}
