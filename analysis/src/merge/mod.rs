//! Merges the recordings of many processes into one profile, and keeps a summary of each.
//!
//! Invariant: each capture is merged and freed as soon as it is read, so memory use depends on
//! the number of distinct stacks, not on file sizes. Merging stops at `max_merged_bytes`.

mod marks;
pub(crate) mod outliers;
mod process;
mod time_range;

use std::{collections::BTreeMap, mem::take, path::Path, sync::Mutex};

use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

pub(crate) use self::process::{HostCpuUsage, ProcessProfile};
use crate::{
    format::format_path,
    frames::{ClassifiedFrame, FrameClassifier},
    model::{
        CustomMetric, Error, FunctionCost, Input, Mark, Metric, NameId, Options, Profile, Weights,
    },
    read::{
        self, Caveat, CpuAccounting, FileDiagnostic, FileGroup, ReadError, Recording, RuntimeStats,
        ThreadSamples, TimeRange,
    },
};

/// The rows of timed weights of all captures together, beyond one for each stack of a process.
const MAX_EXTRA_TIMED_ROW_COUNT: usize = 2_000_000;

#[derive(Debug, Default)]
pub(crate) struct MergedProfile {
    pub profile: Profile,
    pub hosts: BTreeMap<String, HostProfile>,
    /// Sorted by host.
    pub processes: Vec<ProcessProfile>,
    /// Weights by Unix second.
    pub timeline: BTreeMap<i64, Weights>,
    /// The marks of the job and of the files, sorted by time.
    pub marks: Vec<Mark>,
    pub files_read: usize,
    /// What every weight of `Metric::Custom` measures.
    pub custom_metric: Option<CustomMetric>,
    pub diagnostics: Vec<FileDiagnostic>,
    /// The approximate memory size of `hosts` and `processes`.
    process_bytes: usize,
}

#[derive(Debug, Default)]
pub(crate) struct HostProfile {
    pub totals: Weights,
    pub stats: RuntimeStats,
    cpu: FxHashMap<NameId, FunctionCost>,
    thread_time: FxHashMap<NameId, FunctionCost>,
}

impl MergedProfile {
    pub fn read_inputs(inputs: &[Input], options: &Options) -> Result<MergedProfile, Error> {
        let (groups, diagnostics) = read::group_inputs(inputs, &options.scope.hosts)?;
        let time_range = time_range::resolve_time_range(&groups, options)?;
        let mut merged = Self::merge_groups(&groups, &time_range, options);
        merged.diagnostics.extend(diagnostics);
        let hosts: FxHashSet<_> = inputs.iter().filter_map(|input| input.host.as_deref()).collect();
        for diagnostic in &mut merged.diagnostics {
            diagnostic.path = strip_path_above_host_directory(&diagnostic.path, &hosts).to_owned();
        }
        merged.diagnostics.sort_by(|a, b| a.path.cmp(&b.path));
        // A reader often detects the truncation that `Input::truncated` also reports.
        merged.diagnostics.dedup_by(|later, first| {
            later.path == first.path && matches!(later.error, ReadError::Truncated)
        });
        let all_require_external_viewer =
            merged.diagnostics.iter().all(FileDiagnostic::requires_external_viewer);
        if merged.files_read == 0 && !all_require_external_viewer {
            let mut diagnostics = merged.diagnostics.iter();
            if let Some(first) =
                diagnostics.find(|diagnostic| !diagnostic.requires_external_viewer())
            {
                return Err(Error::Unreadable {
                    path: format_path(&first.path),
                    cause: first.error.to_string(),
                    others: merged.diagnostics.len() - 1,
                });
            }
        }
        Ok(merged)
    }

    fn merge_groups<'a>(
        groups: impl IntoIterator<Item = &'a FileGroup>,
        time_range: &TimeRange,
        options: &Options,
    ) -> Self {
        let classifier = FrameClassifier::new(&options.app_code);
        let mut captures: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for group in groups {
            captures.entry((&group.host, &group.capture)).or_default().push(group);
        }
        let captures: Vec<_> = captures.into_iter().collect();
        let merged = Mutex::new(MergedProfile::default());
        captures.par_iter().enumerate().for_each(|(capture_index, ((host, _), groups))| {
            let recordings =
                groups.par_iter().flat_map_iter(|group| group.read(time_range, options));
            let mut processes = read::join_by_process(recordings.collect());
            let prepare = |recording: &mut Recording| {
                (recording.weigh_samples(), classifier.classify_frames(recording))
            };
            let prepared: Vec<_> = processes.iter_mut().map(prepare).collect();
            limit_timed_weights(&mut processes, MAX_EXTRA_TIMED_ROW_COUNT / captures.len());
            let mut merged = merged.lock().expect("a merge panicked");
            if merged.profile.get_memory_size() + merged.process_bytes >= options.max_merged_bytes {
                let diagnostics =
                    groups.iter().flat_map(|group| group.list_merge_limit_diagnostics());
                return merged.diagnostics.extend(diagnostics);
            }
            let is_readable = processes.iter().any(|recording| recording.files_read > 0);
            for (mut recording, (samples, frames)) in processes.into_iter().zip(prepared) {
                merged.diagnostics.append(&mut recording.diagnostics);
                if is_readable {
                    merged.add_recording(host, capture_index, recording, samples, &frames);
                }
            }
        });
        let mut merged = merged.into_inner().expect("a merge panicked");
        // The sort is stable, and the processes of one capture are added together.
        merged.processes.sort_by_key(|process| process.capture_index);
        process::equalize_sample_periods(&mut merged.processes);
        merged.marks = marks::combine_marks(&options.marks, take(&mut merged.marks));
        merged.select_custom_metric();
        merged.sum_processes();
        merged
    }

    fn add_recording(
        &mut self,
        host: &str,
        capture_index: usize,
        mut recording: Recording,
        samples: (Vec<ThreadSamples>, Option<CpuAccounting>),
        frames: &[ClassifiedFrame],
    ) {
        self.files_read += recording.files_read;
        marks::add_file_marks(&mut self.marks, take(&mut recording.marks));
        let import_frame = |(id, frame): (NameId, &ClassifiedFrame)| {
            let name = frame.source_name.as_deref().unwrap_or(recording.profile.get_name(id));
            let name = self.profile.intern_frame(name, recording.profile.get_module(id));
            self.profile.add_category(name, frame.category);
            name
        };
        let names: Vec<_> = frames.iter().enumerate().map(import_frame).collect();
        let stack_ids = self.profile.import_renamed_stacks(&recording.profile, &names);
        for (second, weights) in take(&mut recording.timeline).into_seconds() {
            *self.timeline.entry(second).or_default() += weights;
        }
        // These tables are large, and only their sums by host are reported.
        let stats = &mut recording.stats;
        let (counters, heap, lifetimes) =
            (take(&mut stats.counters), take(&mut stats.heap), take(&mut stats.lifetimes));
        self.process_bytes += counters.values().map(BTreeMap::len).sum::<usize>() * 320;
        let host_stats = RuntimeStats { counters, heap, lifetimes, ..stats.clone() };
        self.hosts.entry(host.to_owned()).or_default().stats.merge(host_stats);
        let process = ProcessProfile::new(host, capture_index, recording, samples, &stack_ids);
        if !process.is_empty() {
            // A host's function costs take about as much memory as its stacks.
            self.process_bytes +=
                2 * process.get_memory_size() - process.timed_weights.get_memory_size();
            self.processes.push(process);
        }
    }

    /// Quantities with different names or units cannot be summed, so only the first is kept.
    fn select_custom_metric(&mut self) {
        for process in &mut self.processes {
            let Some(metric) = process.stats.custom_metric.clone() else { continue };
            if *self.custom_metric.get_or_insert_with(|| metric.clone()) != metric {
                let caveats =
                    &mut self.hosts.entry(process.host.clone()).or_default().stats.caveats;
                caveats.add(
                    Caveat::skipped_samples(&metric.name),
                    process.discard_weights(Metric::Custom),
                );
            }
        }
    }

    /// Adds the weights of all processes to `profile` and `hosts`.
    fn sum_processes(&mut self) {
        for process in &mut self.processes {
            let host_stats = &self.hosts[&process.host].stats;
            let usage = process.info.pid.and_then(|pid| host_stats.counters.get(&pid));
            process.usage = usage.cloned().unwrap_or_default();
            process.host_usage = HostCpuUsage::from_records(&host_stats.host_usage);
            for metric in Metric::ALL {
                for (stack, weight) in process.iter_weighted_stacks(metric) {
                    self.profile.add_weights(stack, Weights::from_metric(metric, weight));
                }
            }
        }
        let (profile, processes) = (&self.profile, &self.processes);
        self.hosts.par_iter_mut().for_each(|(name, host)| {
            let start = processes.partition_point(|process| process.host < *name);
            let processes =
                || processes[start..].iter().take_while(|process| process.host == *name);
            processes().for_each(|process| host.totals += process.totals);
            [host.cpu, host.thread_time] = [Metric::Cpu, Metric::ThreadTime].map(|metric| {
                let stacks = processes().flat_map(|process| process.iter_weighted_stacks(metric));
                profile.compute_costs_of_stacks(stacks)
            });
        });
    }

    pub fn sum_over_hosts(&self, get_value: impl Fn(&HostProfile) -> u64) -> u64 {
        self.hosts.values().map(get_value).fold(0, u64::saturating_add)
    }

    /// Returns `Cpu`, or `ThreadTime` if most samples have no usable thread state.
    pub fn get_ranking_metric(&self) -> Metric {
        let unclassified_count = self.sum_over_hosts(|host| {
            let wall_clock_count = host.stats.caveats.get_count(&Caveat::WallClockSamples);
            host.stats.unclassified_sample_count.saturating_add(wall_clock_count)
        });
        if unclassified_count > self.sum_over_hosts(|host| host.totals[Metric::ThreadTime]) / 2 {
            Metric::ThreadTime
        } else {
            Metric::Cpu
        }
    }

    pub fn get_span_ms(&self) -> Option<(i64, i64)> {
        let spans = self.hosts.values().filter_map(|host| host.stats.span_ms);
        spans.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)))
    }
}

/// Divides `extra_row_limit` between `recordings`, in proportion to their row counts.
fn limit_timed_weights(recordings: &mut [Recording], extra_row_limit: usize) {
    let count_rows = |recording: &Recording| recording.timed_weights.count_rows();
    let row_count: usize = recordings.iter().map(count_rows).sum();
    let factor = extra_row_limit as f64 / row_count.max(1) as f64;
    for recording in recordings {
        let limit = (count_rows(recording) as f64 * factor).ceil() as usize;
        recording.timed_weights.compact(limit);
    }
}

/// Makes `path` start at the host's directory, since the prefix is often a temporary directory.
fn strip_path_above_host_directory<'a>(path: &'a Path, hosts: &FxHashSet<&str>) -> &'a Path {
    let is_host = |directory: &&Path| {
        directory
            .file_name()
            .and_then(|name| name.to_str())
            .is_some_and(|name| hosts.contains(name))
    };
    let prefix = path.ancestors().find(is_host).and_then(Path::parent);
    prefix.and_then(|prefix| path.strip_prefix(prefix).ok()).unwrap_or(path)
}

impl HostProfile {
    /// Returns costs by merged `NameId`. `ranking` is from [`MergedProfile::get_ranking_metric`].
    pub fn get_costs(&self, ranking: Metric) -> &FxHashMap<NameId, FunctionCost> {
        match ranking {
            Metric::ThreadTime => &self.thread_time,
            _ => &self.cpu,
        }
    }
}
