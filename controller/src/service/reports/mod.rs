//! Analyzes a job's artifacts and renders the report, for the API, the console and the CLI.

mod executor;
mod export;
mod scratch_directory;

use std::{borrow::Cow, collections::BTreeSet, io, sync::Arc, time::Duration};

use bytes::Bytes;
use fleetcap_analysis::{CallTreeOptions, ExportFormat, Mark, Metric, Report, Selection};
use fleetcap_protocol::{
    api::{CallDirection, CallTree, CallTreeQuery, ReportFormat, ReportQuery, ReportSummary, Role},
    model::{HostName, JobId, Labels, Selector},
};
use futures_util::stream::BoxStream;

use self::executor::{AnalysisExecutor, AnalysisTask};
use super::{artifacts::files_deleted_error, dependencies::Dependencies};
use crate::{
    auth::{AuditLog, Authorizer, Principal},
    blob_store::FileStore,
    error::{Error, ErrorKind, Result, bail_with},
    model::JobRef,
    store::{Store, artifacts, jobs, to_json},
};

pub enum ReportBody {
    Complete(Vec<u8>),
    Stream(BoxStream<'static, io::Result<Bytes>>),
}

pub struct ReportService {
    store: Store,
    files: FileStore,
    analysis_executor: AnalysisExecutor,
    audit_log: Arc<AuditLog>,
    authorizer: Arc<Authorizer>,
}

impl ReportService {
    pub(super) fn new(
        dependencies: &Dependencies,
        audit_log: Arc<AuditLog>,
        authorizer: Arc<Authorizer>,
    ) -> Self {
        Self {
            store: dependencies.store.clone(),
            files: dependencies.files.clone(),
            analysis_executor: AnalysisExecutor::new(&dependencies.settings.data_dir),
            audit_log,
            authorizer,
        }
    }

    /// Returns the job's id and its report in the query's format. Returns `None` after `timeout`:
    /// the analysis continues, and the next call waits for the same analysis.
    pub async fn get_report(
        &self,
        principal: &Principal,
        reference: &JobRef,
        baseline_reference: Option<&JobRef>,
        query: &ReportQuery,
        timeout: Duration,
    ) -> Result<Option<(JobId, ReportBody)>> {
        let format = query.format.unwrap_or(ReportFormat::Json);
        let new_audit_event = || principal.new_audit_event("job.report", format.as_str());
        let (job, audit_event) = self
            .authorizer
            .authorize_job(principal, reference, Role::Operator, new_audit_event())
            .await?;
        let mut audit_events = vec![audit_event];
        let metric = parse_metric(query.metric.as_deref())?;
        let selection = Selection {
            on: query.on.as_ref(),
            from: query.from.as_deref(),
            to: query.to.as_deref(),
        };
        let baseline = Selection {
            on: query.baseline_on.as_ref(),
            from: query.baseline_from.as_deref(),
            to: query.baseline_to.as_deref(),
        };
        let baseline = selection.resolve_baseline(baseline, baseline_reference.is_some());
        let mut baseline_job = job.id;
        if let Some(reference) = baseline_reference {
            let audit_event = new_audit_event().with_detail("as a baseline");
            let (row, audit_event) = self
                .authorizer
                .authorize_job(principal, reference, Role::Operator, audit_event)
                .await?;
            audit_events.push(audit_event);
            baseline_job = row.id;
        }

        let app_code = query.app_code.as_deref().unwrap_or_default();
        let analyses = async {
            let report = self.analyze_job_with_app_code(job.id, selection, app_code).await?;
            let Some(selection) = baseline else { return Ok((report, None)) };
            match self.analyze_job_with_app_code(baseline_job, selection, app_code).await {
                Err(Error::Rejected(kind, mut problem)) => {
                    problem.error.insert_str(0, "in the baseline: ");
                    Err(Error::Rejected(kind, problem))
                }
                baseline => Ok((report, Some(baseline?))),
            }
        };
        let Ok(analyses) = tokio::time::timeout(timeout, analyses).await else { return Ok(None) };
        let (report, baseline): (Arc<Report>, Option<Arc<Report>>) = analyses?;
        let dimensions =
            [query.top.unwrap_or(20), query.width.unwrap_or(120)].map(|value| value as usize);
        let export = match format {
            ReportFormat::Pprof => Some(ExportFormat::Pprof),
            ReportFormat::Speedscope => Some(ExportFormat::Speedscope),
            ReportFormat::Folded => Some(ExportFormat::Folded),
            _ => None,
        };
        let body = if let Some(export) = export {
            let metric = report.resolve_export_metric(metric)?;
            ReportBody::Stream(
                self.analysis_executor.exporter.start_export(report, export, metric)?,
            )
        } else {
            let body = self.analysis_executor.render_report(move || {
                let mut report = Cow::Borrowed(&*report);
                if let Some(metric) = metric {
                    report.to_mut().select_metric(metric)?;
                }
                if let Some(baseline) = baseline {
                    report = Cow::Owned(report.into_owned().compare_with_baseline(&baseline));
                }
                Ok(render_report(&report, format, dimensions))
            });
            ReportBody::Complete(body.await?)
        };
        for event in audit_events {
            self.audit_log.write_audit_event(event).await?;
        }
        Ok(Some((job.id, body)))
    }

    /// Returns `None` after `timeout`, like [`Self::get_report`].
    pub async fn get_call_tree(
        &self,
        principal: &Principal,
        reference: &JobRef,
        query: CallTreeQuery,
        timeout: Duration,
    ) -> Result<Option<CallTree>> {
        let audit_event = principal.new_audit_event("job.report", "call tree");
        let (job, audit_event) = self
            .authorizer
            .authorize_job(principal, reference, Role::Operator, audit_event)
            .await?;
        let metric = parse_metric(query.metric.as_deref())?;
        let (max_depth, max_node_count) = (query.depth.unwrap_or(8), query.limit.unwrap_or(25));
        if max_depth == 0 || !(1..=1000).contains(&max_node_count) {
            bail_with!(Invalid, "`depth` must be 1 or more, and `limit` from 1 to 1000");
        }
        let analysis =
            self.analyze_job(job.id, Selection { on: query.on.as_ref(), ..Selection::default() });
        let Ok(report) = tokio::time::timeout(timeout, analysis).await else { return Ok(None) };
        let report = report?;
        let tree = self.analysis_executor.render_report(move || {
            Ok(report.build_call_tree(CallTreeOptions {
                function: query.function.as_deref().filter(|name| !name.trim().is_empty()),
                direction: query.direction.unwrap_or(CallDirection::Callees),
                metric: report.resolve_export_metric(metric)?,
                max_depth: max_depth as usize,
                max_node_count: max_node_count as usize,
            })?)
        });
        let tree = tree.await?;
        self.audit_log.write_audit_event(audit_event).await?;
        Ok(Some(tree))
    }

    /// Analyzes the job's current files, and caches the result. The caller must authorize access.
    pub(crate) async fn analyze_job(
        &self,
        job: JobId,
        selection: Selection<'_>,
    ) -> Result<Arc<Report>> {
        self.analyze_job_with_app_code(job, selection, "").await
    }

    /// `app_code` has comma-separated globs.
    async fn analyze_job_with_app_code(
        &self,
        job: JobId,
        selection: Selection<'_>,
        app_code: &str,
    ) -> Result<Arc<Report>> {
        let db = self.store.reader_pool();
        // Files and marks are only appended or all deleted, so their counts are a valid cache key.
        let (file_count, _) = artifacts::get_count_and_size(db, job).await?;
        if file_count == 0 {
            let row = jobs::get_job(db, job).await?;
            if row.is_purged {
                return Err(files_deleted_error(job));
            }
            bail_with!(
                Conflict,
                "job {job} is {} and has nothing that report reads (no files)",
                row.state
            );
        }
        let marks = jobs::list_marks(db, job).await?.into_iter();
        let marks: Vec<_> =
            marks.map(|mark| Mark { time_ms: mark.at.0, text: mark.text }).collect();
        let key = (
            job,
            to_json(&(
                file_count,
                marks.len(),
                selection.on,
                selection.from,
                selection.to,
                app_code,
            )),
        );
        if let Some(report) = self.analysis_executor.get_cached_report(&key).await {
            return Ok(report);
        }

        let scope = selection.build_scope(Vec::new(), &marks);
        let mut files = artifacts::list_first_artifacts(db, job, u32::MAX).await?;
        if let Some(on) = selection.on {
            let host_groups = jobs::get_scope(db, job).await?.hosts;
            let matching_hosts = list_matching_hosts(on, &host_groups);
            let input_hosts = files.iter().map(|(_, host, _)| host.to_string()).collect();
            selection.select_hosts(input_hosts, |host| matching_hosts.contains(host))?;
            files.retain(|(_, host, _)| matching_hosts.contains(host.as_str()));
        }
        let app_code =
            app_code.split(',').filter(|glob| !glob.is_empty()).map(str::to_owned).collect();
        let task = AnalysisTask { job, files, scope, marks, app_code, store: self.files.clone() };
        self.analysis_executor.run_analysis(key, task).await
    }
}

fn list_matching_hosts<'a>(
    selector: &Selector,
    host_groups: &'a [(Labels, Vec<HostName>)],
) -> BTreeSet<&'a str> {
    let hosts =
        host_groups.iter().flat_map(|(labels, hosts)| hosts.iter().map(move |host| (host, labels)));
    let selector = selector.resolve_among(hosts.clone());
    let matching_hosts = hosts.filter(|(host, labels)| selector.matches_host(host, labels));
    matching_hosts.map(|(host, _)| host.as_str()).collect()
}

fn parse_metric(name: Option<&str>) -> Result<Option<Metric>> {
    let metric = name.map(str::parse::<Metric>).transpose();
    metric.map_err(|message| invalid_request_error(format!("`metric`: {message}")))
}

/// Renders the formats that are not streamed exports.
fn render_report(report: &Report, format: ReportFormat, [rows, width]: [usize; 2]) -> Vec<u8> {
    match format {
        ReportFormat::Summary => to_json(&build_report_summary(report)).into(),
        ReportFormat::Findings => serde_json::json!({
            "findings": report.findings,
            "notes": report.notes,
            "thread_groups": report.thread_groups.iter().take(20).collect::<Vec<_>>(),
        })
        .to_string()
        .into(),
        ReportFormat::Text => report.render_text(rows, width).into(),
        ReportFormat::Html => report.render_html().into(),
        _ => to_json(report).into(),
    }
}

fn build_report_summary(report: &Report) -> ReportSummary {
    ReportSummary {
        findings: report.findings.iter().map(ToString::to_string).collect(),
        notes: report.notes.clone(),
        outliers: report.outliers.iter().take(20).map(|outlier| outlier.host.clone()).collect(),
        has_stacks: report.resolve_export_metric(None).is_ok(),
    }
}

fn invalid_request_error(message: String) -> Error {
    Error::new(ErrorKind::Invalid, message)
}

impl From<fleetcap_analysis::Error> for Error {
    fn from(error: fleetcap_analysis::Error) -> Self {
        match error {
            fleetcap_analysis::Error::Open { .. } => {
                crate::blob_store::FileError::Failed(error.to_string()).into()
            }
            _ => invalid_request_error(error.to_string()),
        }
    }
}
