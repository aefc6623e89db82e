//! Builds a report's tables as rows of text, for the terminal.

use crate::{
    format::{
        format_bytes, format_count, format_millis, format_number, format_percent, format_signed,
        format_truncated_list, format_utc, format_variant, sanitize_line,
    },
    model::{Metric, compute_ratio},
    report::{CallSite, Gauge, HostRetentionPath, ProcessSummary, Report, SlowRequest},
};

pub(super) const EMPTY_REPORT_MESSAGE: &str =
    "Nothing to rank: no samples, exceptions, allocations or counters.";

pub(super) struct Table {
    pub title: String,
    /// Numeric columns come first, and the remaining columns contain text.
    pub numeric_column_count: usize,
    pub columns: Vec<&'static str>,
    pub rows: Vec<Vec<String>>,
    pub omitted_row_count: usize,
}

/// Returns the non-empty tables, each with at most `max_rows` rows.
pub(super) fn build_tables(report: &Report, max_rows: usize) -> Vec<Table> {
    let builder = TableBuilder { report, max_rows };
    let all_tables = [
        builder.build_changes_table(),
        builder.build_rates_table(),
        builder.build_outliers_table(),
        builder.build_functions_table(),
        builder.build_sampled_processes_table(),
        builder.build_sampled_threads_table(),
        builder.build_call_sites_table("Exceptions", Metric::Exceptions, &report.exception_sites),
        builder.build_requests_table(),
        builder.build_slowest_requests_table(),
        builder.build_request_stages_table(),
        builder.build_status_codes_table(),
        builder.build_dependencies_table(),
        builder.build_waiting_threads_table(),
        builder.build_call_sites_table(
            "Lock contention",
            Metric::Contention,
            &report.contention_sites,
        ),
        builder.build_gc_table(),
        builder
            .build_retention_table("Growth of retained memory, by path from a GC root", |path| {
                path.bytes_growth?.try_into().ok()
            }),
        builder.build_retention_table("Retained memory, by path from a GC root", |path| {
            Some(path.retained_bytes)
        }),
        builder.build_heap_table(),
        builder.build_heap_growth_table(),
        builder.build_call_sites_table(
            "Allocations",
            Metric::Allocations,
            &report.allocation_sites,
        ),
        builder.build_call_sites_table(
            "Still alive at the end",
            Metric::Retained,
            &report.retained_sites,
        ),
        builder.build_lifetimes_table(),
        builder.build_counters_table(),
        builder.build_hosts_table(),
        builder.build_marks_table(),
    ];
    let has_rows = |table: &Table| !table.rows.is_empty();
    all_tables.into_iter().filter(has_rows).collect()
}

/// Summarizes the inputs in one line.
pub(super) fn format_summary(report: &Report) -> String {
    if report.hosts.is_empty() {
        return "No input file has a supported format.".to_owned();
    }
    let mut parts =
        vec![format_count(report.hosts.len() as u64, "host"), format_count(report.events, "event")];
    parts.extend((report.samples > 0).then(|| format_count(report.samples, "sample")));
    if let Some((start, end)) = report.timeline.start_ms.zip(report.timeline.end_ms) {
        let duration = format_millis(end.abs_diff(start) as f64);
        parts.push(format!("{duration} from {}", format_utc(start)));
    }
    parts.extend(report.truncated.then(|| "truncated".to_owned()));
    parts.join(", ")
}

struct TableBuilder<'a> {
    report: &'a Report,
    max_rows: usize,
}

impl TableBuilder<'_> {
    fn build_table<T>(
        &self,
        title: &str,
        [numeric_columns, text_columns]: [&[&'static str]; 2],
        items: &[T],
        format_row: impl Fn(&T) -> Vec<String>,
    ) -> Table {
        Table {
            title: sanitize_line(title),
            numeric_column_count: numeric_columns.len(),
            columns: [numeric_columns, text_columns].concat(),
            rows: items.iter().take(self.max_rows).map(format_row).collect(),
            omitted_row_count: items.len().saturating_sub(self.max_rows),
        }
    }

    fn build_changes_table(&self) -> Table {
        let comparison = self.report.baseline.as_ref();
        let changes = comparison.map_or(&[][..], |comparison| &comparison.functions);
        let title =
            format!("Shares of {} that changed", self.report.get_main_metric().display_name());
        let columns: [&[_]; 2] = [&["self", "baseline", "total", "baseline"], &["function"]];
        self.build_table(&title, columns, changes, |change| {
            let self_shares = [change.self_share, change.baseline_self_share].map(format_percent);
            let total = [change.total_share, change.baseline_total_share].map(format_percent);
            [&self_shares[..], &total, std::slice::from_ref(&change.name)].concat()
        })
    }

    fn build_rates_table(&self) -> Table {
        let comparison = self.report.baseline.as_ref();
        let rates = comparison.map_or(&[][..], |comparison| &comparison.rates);
        let columns: [&[_]; 2] = [&["current", "baseline"], &["metric"]];
        self.build_table("Against the baseline, per process", columns, rates, |rate| {
            vec![
                rate.unit.format_value(rate.value),
                rate.unit.format_value(rate.baseline),
                rate.name.clone(),
            ]
        })
    }

    fn build_outliers_table(&self) -> Table {
        let columns: [&[_]; 2] = [&["host %", "fleet median"], &["host", "function"]];
        self.build_table("Outlier hosts", columns, &self.report.outliers, |outlier| {
            let shares = [outlier.share, outlier.typical_share].map(format_percent);
            [shares, [outlier.host.clone(), outlier.function.clone()]].concat()
        })
    }

    fn build_functions_table(&self) -> Table {
        let report = self.report;
        let title = format!("Hottest functions, by {}", report.get_metric_name(report.ranked_by));
        let weight_column = if report.ranked_unit == "samples" { "samples" } else { "amount" };
        let columns: [&[_]; 2] = [&["self", "total", weight_column], &["function"]];
        self.build_table(&title, columns, &report.functions, |function| {
            vec![
                format_percent(compute_ratio(function.self_weight, report.ranked_samples)),
                format_percent(compute_ratio(function.total, report.ranked_samples)),
                report.format_ranked_weight(function.self_weight),
                function.name.clone(),
            ]
        })
    }

    fn build_call_sites_table(&self, title: &str, metric: Metric, sites: &[CallSite]) -> Table {
        let columns: [&[_]; 2] = match metric {
            Metric::Exceptions => [&["share", "throws"], &["type", "thrown in", "sample message"]],
            Metric::Contention => [&["share", "wait time"], &["function"]],
            _ => [&["share", "size"], &["type", "allocated in"]],
        };
        let total = self.report.get_total(metric);
        self.build_table(title, columns, sites, |site| {
            let mut row = vec![
                format_percent(compute_ratio(site.amount, total)),
                metric.format_weight(site.amount),
            ];
            let type_name = site.type_name.as_deref().unwrap_or("-");
            row.extend(metric.is_typed().then(|| type_name.to_owned()));
            row.push(site.function.clone());
            let message = site.message.clone().unwrap_or_default();
            row.extend((metric == Metric::Exceptions).then_some(message));
            row
        })
    }

    fn build_requests_table(&self) -> Table {
        let numeric_columns = &["median", "p99", "slowest", "finished", "open"];
        let columns: [&[_]; 2] = [numeric_columns, &["route", "slowest host"]];
        self.build_table("Requests", columns, &self.report.runtime.requests, |route| {
            let times = [route.median_ms, route.p99_ms, route.slowest_ms];
            let mut row = Vec::from(
                times.map(|ms| unwrap_or_dash((route.finished > 0).then(|| format_millis(ms)))),
            );
            row.extend([route.finished, route.unfinished].map(format_number));
            row.extend([route.route.clone(), route.slowest_host.clone()]);
            row
        })
    }

    fn build_dependencies_table(&self) -> Table {
        let numeric_columns = &["median", "p99", "finished", "open", "failed"];
        let columns: [&[_]; 2] = [numeric_columns, &["kind", "endpoint", "slowest host"]];
        self.build_table("Outbound calls", columns, &self.report.runtime.dependencies, |calls| {
            let format_time = |ms| unwrap_or_dash((calls.finished > 0).then(|| format_millis(ms)));
            let mut row = Vec::from([calls.median_ms, calls.p99_ms].map(format_time));
            row.extend([calls.finished, calls.unfinished, calls.failed].map(format_number));
            row.extend([
                format_variant(calls.kind),
                calls.endpoint.clone(),
                calls.slowest_host.clone(),
            ]);
            row
        })
    }

    /// Unlike `ranked_samples`, this does not depend on the selected metric.
    fn build_sampled_processes_table(&self) -> Table {
        let (report, sample_count) = (self.report, self.report.count_process_samples());
        let is_listed = |process: &&ProcessSummary| process.samples > 0 && process.name.is_some();
        let processes: Vec<_> = report.processes.iter().filter(is_listed).collect();
        let columns: [&[_]; 2] = [&["share", "explained", "pid"], &["host", "process"]];
        self.build_table("Samples by process", columns, &processes, |process| {
            vec![
                format_percent(compute_ratio(process.samples, sample_count)),
                unwrap_or_dash(process.explained_cpu_share.map(format_percent)),
                unwrap_or_dash(process.pid.map(|pid| pid.to_string())),
                process.host.clone(),
                unwrap_or_dash(process.name.clone()),
            ]
        })
    }

    fn build_sampled_threads_table(&self) -> Table {
        let (report, sample_count) = (self.report, self.report.count_process_samples());
        let processes = report.processes.iter();
        let threads = processes
            .flat_map(|process| process.threads.iter().map(move |thread| (process, thread)));
        let mut threads: Vec<_> = threads.collect();
        threads.sort_by_key(|(_, thread)| std::cmp::Reverse(thread.samples));
        let columns: [&[_]; 2] = [&["share", "id"], &["host", "process", "thread"]];
        self.build_table("Samples by thread", columns, &threads, |(process, thread)| {
            vec![
                format_percent(compute_ratio(thread.samples, sample_count)),
                thread.id.to_string(),
                process.host.clone(),
                unwrap_or_dash(process.name.clone()),
                unwrap_or_dash(thread.name.clone()),
            ]
        })
    }

    fn build_waiting_threads_table(&self) -> Table {
        let groups: Vec<_> =
            self.report.thread_groups.iter().filter(|group| group.function.is_some()).collect();
        let columns: [&[_]; 2] = [&["threads"], &["state", "function", "hosts"]];
        self.build_table("Threads in application code", columns, &groups, |group| {
            vec![
                format_number(group.thread_count),
                format_variant(group.state),
                unwrap_or_dash(group.function.clone()),
                format_truncated_list(&group.hosts),
            ]
        })
    }

    fn build_slowest_requests_table(&self) -> Table {
        let columns: [&[_]; 2] =
            [&["duration", "in stage", "status"], &["host", "request", "slowest stage"]];
        let requests = &self.report.request_details.slowest_requests;
        self.build_table(
            "Slowest requests",
            columns,
            requests,
            |SlowRequest { host, request, .. }| {
                let stage = request.slowest_stage.as_ref();
                vec![
                    format_millis(request.duration_ms),
                    unwrap_or_dash(stage.map(|stage| format_millis(stage.duration_ms))),
                    match request.is_finished {
                        true => unwrap_or_dash(request.status.map(|status| status.to_string())),
                        false => "open".to_owned(),
                    },
                    host.clone(),
                    format!("{} {}", request.method, request.path),
                    unwrap_or_dash(stage.map(|stage| stage.name.clone())),
                ]
            },
        )
    }

    fn build_request_stages_table(&self) -> Table {
        let stages = &self.report.request_details.request_stages;
        let total_ms =
            stages.iter().map(|stage| stage.duration_ms).sum::<f64>().max(f64::MIN_POSITIVE);
        let columns: [&[_]; 2] = [&["share", "time"], &["stage"]];
        self.build_table("Request time, by module or stage", columns, stages, |stage| {
            vec![
                format_percent(stage.duration_ms / total_ms),
                format_millis(stage.duration_ms),
                stage.name.clone(),
            ]
        })
    }

    fn build_status_codes_table(&self) -> Table {
        let counts: Vec<_> = self.report.request_details.status_codes.iter().collect();
        self.build_table(
            "Status codes",
            [&["requests"], &["status"]],
            &counts,
            |&(status, &count)| vec![format_number(count), status.to_string()],
        )
    }

    fn build_gc_table(&self) -> Table {
        let numeric_columns = &["gen 0", "gen 1", "gen 2", "paused", "median", "p99", "longest"];
        let gc = self.report.runtime.gc.as_slice();
        self.build_table("Garbage collection", [numeric_columns, &["host"]], gc, |gc| {
            let mut row = Vec::from(gc.collections.map(format_number));
            row.push(format_percent(gc.paused_share));
            row.extend(
                [gc.median_pause_ms, gc.p99_pause_ms, gc.longest_pause_ms].map(format_millis),
            );
            row.push(gc.longest_pause_host.clone());
            row
        })
    }

    /// Lists the paths for which `get_bytes` is positive, sorted by it.
    fn build_retention_table(
        &self,
        title: &str,
        get_bytes: fn(&HostRetentionPath) -> Option<u64>,
    ) -> Table {
        let paths = self.report.retention.retention.iter();
        let mut paths: Vec<_> = paths.filter(|path| get_bytes(path) > Some(0)).collect();
        paths.sort_by_key(|path| std::cmp::Reverse(get_bytes(path)));
        let columns: [&[_]; 2] = [&["retained", "growth", "objects"], &["host", "root", "path"]];
        self.build_table(title, columns, &paths, |path| {
            let format_growth = |bytes| format_signed(bytes, |size| format_bytes(size as f64));
            vec![
                format_bytes(path.retained_bytes as f64),
                unwrap_or_dash(path.bytes_growth.map(format_growth)),
                format_number(path.objects),
                path.host.clone(),
                match &path.other_root {
                    Some(other_root) => format!("{} and {other_root}", path.root),
                    None => path.root.clone(),
                },
                path.format_path(),
            ]
        })
    }

    fn build_heap_table(&self) -> Table {
        let columns: [&[_]; 2] = [&["size", "retained", "objects"], &["type"]];
        self.build_table("Heap", columns, &self.report.runtime.heap, |heap| {
            vec![
                format_bytes(heap.bytes as f64),
                unwrap_or_dash(heap.retained_bytes.map(|bytes| format_bytes(bytes as f64))),
                format_number(heap.objects),
                heap.type_name.clone(),
            ]
        })
    }

    fn build_heap_growth_table(&self) -> Table {
        let heap = self.report.runtime.heap.iter();
        let mut grown: Vec<_> = heap.filter(|heap| heap.bytes_growth > 0).collect();
        grown.sort_by_key(|heap| -heap.bytes_growth);
        let title = "Heap growth, from the first snapshot to the last";
        self.build_table(title, [&["size", "objects"], &["type"]], &grown, |heap| {
            vec![
                format_signed(heap.bytes_growth, |size| format_bytes(size as f64)),
                format_signed(heap.objects_growth, format_number),
                heap.type_name.clone(),
            ]
        })
    }

    fn build_lifetimes_table(&self) -> Table {
        let numeric_columns = &["died young", "died later", "alive", "mean lifetime"];
        let types = &self.report.runtime.lifetimes;
        self.build_table(
            "Lifetimes of sampled objects",
            [numeric_columns, &["type"]],
            types,
            |counts| {
                let mut row = Vec::from(
                    [counts.died_young, counts.died_later, counts.alive].map(format_number),
                );
                row.extend([
                    unwrap_or_dash(counts.mean_life_ms.map(format_millis)),
                    counts.type_name.clone(),
                ]);
                row
            },
        )
    }

    fn build_counters_table(&self) -> Table {
        let numeric_columns =
            &["cores", "peak", "memory", "threads", "handles", "read/s", "written/s"];
        let format_cell = |gauge: &Option<Gauge>, text: fn(&Gauge) -> String| {
            unwrap_or_dash(gauge.as_ref().map(text))
        };
        self.build_table(
            "Processes",
            [numeric_columns, &["process"]],
            &self.report.counters,
            |process| {
                vec![
                    format_cell(&process.cpu_cores, |cpu| format!("{:.2}", cpu.mean)),
                    format_cell(&process.cpu_cores, |cpu| format!("{:.2}", cpu.peak)),
                    format_cell(&process.rss_bytes, |memory| format_bytes(memory.peak)),
                    format_cell(&process.threads, |threads| format_number(threads.peak as u64)),
                    format_cell(&process.handles, |handles| format_number(handles.peak as u64)),
                    format_cell(&process.read_bytes_per_second, |rate| format_bytes(rate.mean)),
                    format_cell(&process.written_bytes_per_second, |rate| format_bytes(rate.mean)),
                    process.format_label(),
                ]
            },
        )
    }

    fn build_hosts_table(&self) -> Table {
        let report = self.report;
        let is_comparable =
            report.hosts.len() > 1 && (report.samples > 0 || report.exceptions > Some(0));
        let mut hosts: Vec<_> = report.hosts.iter().filter(|_| is_comparable).collect();
        hosts.sort_by_key(|host| std::cmp::Reverse((host.ranked_samples, host.exceptions)));
        let columns: [&[_]; 2] = [&["samples", "exceptions"], &["host", "hottest function"]];
        self.build_table("Hosts, the busiest first", columns, &hosts, |host| {
            let samples = (host.samples > 0).then_some(host.ranked_samples);
            let counts =
                [samples, host.exceptions].map(|value| unwrap_or_dash(value.map(format_number)));
            [counts, [host.name.clone(), unwrap_or_dash(host.hottest.clone())]].concat()
        })
    }

    fn build_marks_table(&self) -> Table {
        let timeline = &self.report.timeline;
        self.build_table("Marks", [&["at"], &["time", "mark"]], &timeline.marks, |mark| {
            let offset = timeline.start_ms.map(|start| mark.time_ms.saturating_sub(start));
            let offset = offset.map(|ms| format_signed(ms, |ms| format_millis(ms as f64)));
            vec![unwrap_or_dash(offset), format_utc(mark.time_ms), mark.text.clone()]
        })
    }
}

fn unwrap_or_dash(cell: Option<String>) -> String {
    cell.unwrap_or_else(|| "-".to_owned())
}

impl Metric {
    pub fn display_name(self) -> &'static str {
        match self {
            Metric::Cpu => "CPU time",
            Metric::ThreadTime => "thread time",
            Metric::Exceptions => "exceptions",
            Metric::Allocations => "allocations",
            Metric::Retained => "retained memory",
            Metric::Contention => "lock waits",
            Metric::LockHolders => "lock waits caused",
            Metric::OffCpu => "blocked time",
            Metric::PageFaults => "newly touched memory",
            Metric::Custom => "the file's own metric",
        }
    }

    pub(crate) fn format_weight(self, weight: u64) -> String {
        match self {
            Metric::Cpu | Metric::ThreadTime | Metric::Exceptions | Metric::Custom => {
                format_number(weight)
            }
            Metric::Allocations | Metric::Retained | Metric::PageFaults => {
                format_bytes(weight as f64)
            }
            Metric::Contention | Metric::LockHolders | Metric::OffCpu => {
                format_millis(weight as f64 / 1e6)
            }
        }
    }
}
