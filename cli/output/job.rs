//! Formats a job's state, its APM status, and its failures.

use std::collections::{BTreeSet, HashMap};

use fleetcap_protocol::{
    api::{Capture, Job},
    model::{
        ApmStatus, Artifact, ByteSize, CaptureState, DurationMs, HostName, JobState, Phase,
        RESTORE_APM, Timestamp,
    },
    text::format_count,
};

use super::{StyledText, Table, TextStyle, format_time, format_truncated_list};

const MAX_CAUSES: usize = 10;

/// Prints the summary line of `job` to stdout, and its APM status if the job involves APM.
pub fn print_outcome(job: &Job, now: Timestamp) {
    format_summary_line(job, now).print_stdout();
    if involves_apm(job) {
        format_apm_status(job, now).print_stdout();
    }
}

/// Returns whether `job` may change APM, or a host has reported that it did.
pub(super) fn involves_apm(job: &Job) -> bool {
    job.suspends_apm
        || job.recipe == RESTORE_APM
        || job.captures().iter().any(|capture| capture.apm != ApmStatus::Untouched)
}

/// Formats a line such as "Job 3f…: running, 7s left, until 12:00:07 (perf on 3 hosts)".
pub fn format_summary_line(job: &Job, now: Timestamp) -> StyledText {
    let hosts = format_count(collect_hosts(job, |_| true).len(), "host");
    let stage = match find_latest_deadline(job) {
        _ if job.state.has_ended() => {
            format!("{}, {}", job.state, format_file_summary(job.captures()))
        }
        _ if job.stopped => "stopping".to_owned(),
        Some(deadline) if deadline > now => {
            let activity = if job.paused { "paused" } else { "running" };
            format!(
                "{activity}, {} left, until {}",
                compute_time_left(deadline, now),
                format_time(deadline)
            )
        }
        Some(deadline) => format!("ending, deadline was {}", format_time(deadline)),
        None => format!("{}, duration {}", job.state, job.duration),
    };
    let text = format!("Job {}: {stage} ({} on {hosts})", job.id, job.recipe);
    if job.state.has_ended() { get_job_state_style(job.state) } else { TextStyle::Bold }
        .apply_to(text)
}

/// Formats the APM line. The worst status is first, to survive truncation.
pub fn format_apm_status(job: &Job, now: Timestamp) -> StyledText {
    let [unknown, off, restored] = [ApmStatus::Unknown, ApmStatus::Off, ApmStatus::Restored]
        .map(|status| collect_hosts(job, |capture| capture.apm == status));
    let mut parts = Vec::new();
    for (label, hosts) in [("UNKNOWN", &unknown), ("OFF", &off)] {
        if !hosts.is_empty() {
            parts.push(format!("{label} on {}", format_count(hosts.len(), "host")));
        }
    }
    if parts.is_empty() {
        return match restored.len() {
            0 if job.recipe == RESTORE_APM && job.state == JobState::Succeeded => {
                TextStyle::Success.apply_to("APM is on")
            }
            0 => TextStyle::Dim.apply_to("APM is untouched"),
            host_count => TextStyle::Success
                .apply_to(format!("APM is back on: seen on {}", format_count(host_count, "host"))),
        };
    }
    let text = format!("APM is {}", parts.join(" and "));
    if job.state.has_ended() {
        let host_names = format_truncated_list(unknown.union(&off));
        return TextStyle::Error
            .apply_to(format!("{text}: {host_names}. `fleetcap apm status --check` probes again"));
    }
    let restore_deadline = find_latest_deadline(job)
        .map(|deadline| deadline + job.stop_timeout + DurationMs::from_secs(1));
    let style = if unknown.is_empty() { TextStyle::Warning } else { TextStyle::Error };
    match restore_deadline {
        Some(deadline) if deadline < now => TextStyle::Error
            .apply_to(format!("{text}; restore was due at {}", format_time(deadline))),
        Some(deadline) => {
            style.apply_to(format!("{text}; restore starts by {}", format_time(deadline)))
        }
        None => style.apply_to(text),
    }
}

/// Returns the lines of [`format_causes`], and the `fleetcap logs` command if a capture failed.
pub fn format_failures(job: &Job) -> Vec<StyledText> {
    let mut lines = format_causes(job);
    if job.captures().iter().any(|capture| capture.state == CaptureState::Failed) {
        lines.push(
            TextStyle::Dim.apply_to(format!("For each step's output: fleetcap logs {}", job.id)),
        );
    }
    lines
}

/// Formats each distinct error and warning once, with the affected hosts.
pub fn format_causes(job: &Job) -> Vec<StyledText> {
    let captures = job.captures().iter();
    let errors = captures.clone().filter_map(|capture| Some((capture, capture.error.as_deref()?)));
    let warnings = captures
        .flat_map(|capture| capture.warnings.iter().map(move |text| (capture, text.as_str())));
    let mut lines = format_grouped_causes("Failed on", TextStyle::Error, errors);
    lines.extend(format_grouped_causes("Warning from", TextStyle::Warning, warnings));
    lines
}

fn format_grouped_causes<'a>(
    heading: &str,
    style: TextStyle,
    causes: impl Iterator<Item = (&'a Capture, &'a str)>,
) -> Vec<StyledText> {
    let mut groups: HashMap<String, (&str, Vec<String>)> = HashMap::new();
    for (capture, cause) in causes {
        // Messages that differ only in capture id, host name or pid belong to one group.
        let identifiers =
            [capture.id.to_string(), capture.host.to_string(), super::format_or_dash(capture.pid)];
        let key = identifiers
            .iter()
            .fold(cause.to_owned(), |key, identifier| key.replace(identifier, ""));
        groups.entry(key).or_insert((cause, Vec::new())).1.push(format_capture_target(capture));
    }
    let mut groups: Vec<_> = groups.into_values().collect();
    groups.sort_by(|a, b| b.1.len().cmp(&a.1.len()).then(a.cmp(b)));
    let mut lines = Vec::new();
    for (cause, targets) in groups.iter().take(MAX_CAUSES) {
        lines.push(style.apply_to(format!("{heading} {}:", format_truncated_list(targets))));
        lines.extend(cause.lines().map(|line| StyledText::from(format!("    {line}"))));
    }
    if groups.len() > MAX_CAUSES {
        let omitted_count = format_count(groups.len() - MAX_CAUSES, "more cause");
        lines.push(
            style.apply_to(format!("And {omitted_count}, which `fleetcap status --json` lists")),
        );
    }
    lines
}

/// Builds the table of `captures`, which belong to `job`.
pub fn build_capture_table<'a>(
    job: &Job,
    captures: impl IntoIterator<Item = &'a Capture>,
    now: Timestamp,
) -> Table<6> {
    let mut table = Table::new(["HOST", "STATE", "APM", "LEFT", "APP", "FILES"]);
    let has_apm_column = involves_apm(job);
    for capture in captures {
        let has_countdown = matches!(capture.phase, Phase::Recording | Phase::Paused);
        let deadline = capture.deadline.filter(|_| has_countdown && !capture.state.has_ended());
        let has_files = !capture.artifacts.is_empty();
        table.add_row([
            (&capture.host).into(),
            get_capture_style(capture).apply_to(get_stage(capture)),
            get_apm_style(capture.apm).apply_to(if has_apm_column {
                capture.apm.as_str()
            } else {
                ""
            }),
            deadline
                .map(|deadline| compute_time_left(deadline, now).to_string())
                .unwrap_or_default()
                .into(),
            capture.app.as_deref().unwrap_or_default().into(),
            if has_files { format_file_summary([capture]) } else { String::new() }.into(),
        ]);
    }
    table
}

/// Returns the phase of an active capture, or the final state of one that has ended.
pub fn get_stage(capture: &Capture) -> &'static str {
    if capture.state.has_ended() { capture.state.as_str() } else { capture.phase.as_str() }
}

/// Formats the host and the app, such as "web-1" or "web-1/shop".
pub fn format_capture_target(capture: &Capture) -> String {
    format_target(&capture.host, capture.app.as_deref())
}

pub fn format_target(host: &HostName, app: Option<&str>) -> String {
    app.map_or_else(|| host.to_string(), |app| format!("{host}/{app}"))
}

/// Formats the artifact totals, such as "3 files, 1.2 MiB, 1 truncated".
pub fn format_file_summary<'a>(captures: impl IntoIterator<Item = &'a Capture>) -> String {
    let files: Vec<&Artifact> =
        captures.into_iter().flat_map(|capture| &capture.artifacts).collect();
    let size = ByteSize(files.iter().map(|file| file.size).sum()).to_rounded_string();
    match (files.len(), files.iter().filter(|file| file.truncated).count()) {
        (0, _) => "no files".to_owned(),
        (file_count, 0) => format!("{}, {size}", format_count(file_count, "file")),
        (file_count, truncated_count) => {
            format!("{}, {size}, {truncated_count} truncated", format_count(file_count, "file"))
        }
    }
}

pub fn get_job_state_style(state: JobState) -> TextStyle {
    match state {
        JobState::Pending | JobState::Running => TextStyle::Plain,
        JobState::Succeeded => TextStyle::Success,
        JobState::Partial | JobState::Cancelled => TextStyle::Warning,
        JobState::Failed => TextStyle::Error,
    }
}

pub(super) fn get_capture_style(capture: &Capture) -> TextStyle {
    match (capture.state, capture.apm) {
        (CaptureState::Failed, _) | (_, ApmStatus::Unknown) => TextStyle::Error,
        (CaptureState::Succeeded, _) => TextStyle::Success,
        _ => TextStyle::Plain,
    }
}

fn get_apm_style(apm: ApmStatus) -> TextStyle {
    match apm {
        ApmStatus::Untouched => TextStyle::Dim,
        ApmStatus::Off => TextStyle::Warning,
        ApmStatus::Restored => TextStyle::Success,
        ApmStatus::Unknown => TextStyle::Error,
    }
}

fn collect_hosts(job: &Job, predicate: impl Fn(&Capture) -> bool) -> BTreeSet<&HostName> {
    job.captures()
        .iter()
        .filter(|capture| predicate(capture))
        .map(|capture| &capture.host)
        .collect()
}

pub(super) fn find_latest_deadline(job: &Job) -> Option<Timestamp> {
    let active_captures = job.captures().iter().filter(|capture| !capture.state.has_ended());
    active_captures.filter_map(|capture| capture.deadline).max()
}

fn compute_time_left(deadline: Timestamp, now: Timestamp) -> DurationMs {
    DurationMs::from_secs(deadline.since(now).as_millis().div_ceil(1000))
}
