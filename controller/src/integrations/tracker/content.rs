//! The content of a work item for a job or an alert, as sections that are each sent once.
//!
//! Invariant: a heading contains only fixed text and IDs. All other content is plain text.

use fleetcap_analysis::Selection;
use fleetcap_protocol::{
    api::{Action, Alert, Attachment, Job},
    text::{format_count, sanitize_text, truncate_text},
};

use super::AttachmentSource;
use crate::{
    error::{
        Error,
        ErrorKind::{Conflict, Corrupt, Gone, Internal, Invalid},
        Result,
    },
    model::{AlertRef, JobRef},
    store::work_items::{Subject, WorkItemRow},
};

/// Equals the maximum number of attachments of an Azure DevOps work item.
const MAX_FILES: usize = 100;
const MAX_ERRORS: usize = 10;
const MAX_TEXT_BYTES: usize = 10_000;
const FILE_KEY_PREFIX: &str = "file ";

pub struct WorkItemContent {
    pub title: String,
    /// The sections that the tracker does not have yet.
    pub sections: Vec<Section>,
}

pub struct Section {
    pub key: String,
    pub heading: String,
    pub body: SectionBody,
}

pub enum SectionBody {
    Text(String),
    File(Attachment),
}

impl WorkItemContent {
    pub(super) async fn load_unsynced(
        source: AttachmentSource<'_>,
        row: &WorkItemRow,
    ) -> Result<Self> {
        let AttachmentSource { services, principal } = source;
        let (assigned, mut sections) = (format!("Assigned by {}", row.item.created_by), Vec::new());
        let note = row.assignment.note.iter().cloned();
        sections.push(build_text_section(
            "note".into(),
            "From fleetcap".into(),
            note.chain([assigned]),
        ));
        let (title, jobs) = match row.subject {
            Subject::Job(id) => {
                let job = services.jobs.get_job(principal, &JobRef::Id(id)).await?;
                if let Some(alert) = job.alert {
                    sections.push(build_alert_section(
                        &services.alerts.get_alert(principal, &AlertRef::Id(alert)).await?,
                    ));
                }
                let description = job.reason.clone().or(job.reference.clone());
                (
                    description
                        .unwrap_or_else(|| format!("{} on {}", job.recipe, format_hosts(&job))),
                    vec![id],
                )
            }
            Subject::Alert(id) => {
                let alert = services.alerts.get_alert(principal, &AlertRef::Id(id)).await?;
                sections.push(build_alert_section(&alert));
                let summary = alert.annotations.get("summary").map(|text| format!(": {text}"));
                let jobs = alert.jobs.iter().map(|job| job.id).collect();
                (alert.name + &summary.unwrap_or_default(), jobs)
            }
        };

        let mut files = Vec::new();
        for id in jobs {
            let job = services.jobs.get_job(principal, &JobRef::Id(id)).await?;
            let job_sections = build_job_sections(&job);
            if !row.synced_keys.contains(&job_sections[0].key) {
                // Exempt the job from retention, so that the item's links stay valid.
                match services
                    .jobs
                    .apply_action(principal, &JobRef::Id(id), Action::Keep { kept: true }, None)
                    .await
                {
                    Ok(_) | Err(Error::Rejected(Gone, _)) => {}
                    Err(error) => return Err(error),
                }
            }
            sections.extend(job_sections);
            let key = format!("findings {id}");
            if job.ended_at.is_some() && !row.synced_keys.contains(&key) {
                match services.reports.analyze_job(id, Selection::default()).await {
                    Ok(report) if !report.findings.is_empty() => {
                        let findings = report.findings.iter().map(ToString::to_string);
                        let lines = findings.chain(report.notes.iter().cloned());
                        sections.push(build_text_section(
                            key,
                            format!("Findings of job {id}"),
                            lines,
                        ));
                    }
                    Err(Error::Rejected(Corrupt | Internal, problem)) => {
                        sections.push(build_text_section(
                            key,
                            format!("No findings for job {id}"),
                            [problem.error],
                        ));
                    }
                    // The job has no files, or only files that require an external viewer.
                    Ok(_) | Err(Error::Rejected(Conflict | Gone | Invalid, _)) => {}
                    Err(error) => return Err(error),
                }
            }
            files.extend(services.artifacts.list_job_attachments(&job));
        }

        let to_section = |file: Attachment| Section {
            key: format!("{FILE_KEY_PREFIX}{}/{}/{}", file.job, file.host, file.artifact.name),
            heading: format!("Files of job {}", file.job),
            body: SectionBody::File(file),
        };
        let mut files: Vec<Section> = files.into_iter().map(to_section).collect();
        files.retain(|section| !row.synced_keys.contains(&section.key));
        let remaining_file_count = MAX_FILES.saturating_sub(
            row.synced_keys.iter().filter(|key| key.starts_with(FILE_KEY_PREFIX)).count(),
        );
        if files.len() > remaining_file_count {
            let truncation_notice =
                format!("Only {MAX_FILES} files are listed. Run `fleetcap download` to get all.");
            sections.push(build_text_section(
                "more".into(),
                "More files".into(),
                [truncation_notice],
            ));
        }
        sections.retain(|section| !row.synced_keys.contains(&section.key));
        sections.extend(files.into_iter().take(remaining_file_count));

        let title = sanitize_text(row.assignment.title.as_ref().unwrap_or(&title));
        Ok(Self { title: truncate_text(&title.replace(['\n', '\t'], " "), 200), sections })
    }
}

fn build_alert_section(alert: &Alert) -> Section {
    let pairs = alert.annotations.iter().chain(&alert.labels);
    let lines = [format!("{} started at {}", alert.name, alert.started_at)].into_iter();
    let lines = lines.chain(alert.link.clone());
    let lines =
        lines.chain(pairs.map(|(key, value)| format!("{key}: {}", truncate_text(value, 1000))));
    build_text_section("alert".into(), format!("Alert {}", alert.id), lines)
}

fn build_job_sections(job: &Job) -> Vec<Section> {
    let Job { id, recipe, created_by, created_at, duration, .. } = job;
    let start_lines = [
        Some(format!("{recipe} on {} for {duration}", format_hosts(job))),
        Some(format!("Started at {created_at} by {created_by}")),
        job.reference.as_ref().map(|reference| format!("Ref: {reference}")),
        job.reason.as_ref().map(|reason| format!("Reason: {reason}")),
        Some(format!("To get every file: fleetcap download {id}")),
    ];
    let mut sections = vec![build_text_section(
        format!("job {id}"),
        format!("Job {id}"),
        start_lines.into_iter().flatten(),
    )];
    if let Some(ended_at) = job.ended_at {
        let captures = job.captures.as_deref().unwrap_or_default();
        let (succeeded, capture_count) =
            (job.counts.succeeded, format_count(captures.len(), "capture"));
        let end_line = format!("Ended at {ended_at}: {succeeded} of {capture_count} succeeded");
        let errors = captures.iter().filter_map(|capture| {
            Some(format!("{}: {}", capture.host, truncate_text(capture.error.as_ref()?, 500)))
        });
        let lines = [end_line].into_iter().chain(errors.take(MAX_ERRORS));
        sections.push(build_text_section(format!("end {id}"), format!("Job {id}"), lines));
    }
    sections.extend(job.marks.iter().enumerate().map(|(index, mark)| {
        let line = format!("{} {} ({})", mark.at, mark.text, mark.created_by);
        build_text_section(format!("mark {id} {index}"), format!("Marks of job {id}"), [line])
    }));
    sections
}

fn format_hosts(job: &Job) -> String {
    let mut hosts: Vec<_> = job.captures.iter().flatten().map(|capture| &capture.host).collect();
    hosts.dedup();
    crate::service::format_truncated_list(hosts)
}

fn build_text_section(
    key: String,
    heading: String,
    lines: impl IntoIterator<Item = String>,
) -> Section {
    let lines: Vec<String> = lines.into_iter().collect();
    Section {
        key,
        heading,
        body: SectionBody::Text(truncate_text(&sanitize_text(&lines.join("\n")), MAX_TEXT_BYTES)),
    }
}

/// Groups consecutive sections by heading. Returns each group's heading, text and files.
pub fn group_by_heading(sections: &[Section]) -> Vec<(&str, String, Vec<&Attachment>)> {
    let mut groups = Vec::new();
    for group in sections.chunk_by(|previous, next| previous.heading == next.heading) {
        let (mut texts, mut files) = (Vec::new(), Vec::new());
        for section in group {
            match &section.body {
                SectionBody::Text(text) => texts.push(text.as_str()),
                SectionBody::File(file) => files.push(file),
            }
        }
        groups.push((group[0].heading.as_str(), texts.join("\n"), files));
    }
    groups
}
