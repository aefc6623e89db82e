//! Requests a report from the controller, which caches the analysis. No artifact is downloaded.

use std::{
    fs::File,
    io::Write,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use fleetcap_analysis::ExportFormat;
use fleetcap_protocol::{
    api::{ReportFormat, ReportQuery},
    model::JobId,
};
use reqwest::StatusCode;

use super::{GlobalOptions, ReportArgs};
use crate::{
    client::{Client, JobRef, has_status},
    output,
};

impl ReportArgs {
    /// Returns the job and the query, or `None` if any source, or a symbol, is a local file.
    pub(super) fn build_remote_query(&self) -> Option<(JobRef, ReportQuery)> {
        let parse_job_ref = |paths: &[PathBuf]| match paths {
            [path] if !path.exists() && self.symbols.is_none() => {
                path.to_str()?.parse::<JobRef>().ok()
            }
            _ => None,
        };
        let baseline =
            if self.baseline.is_empty() { None } else { Some(parse_job_ref(&self.baseline)?) };
        let query = ReportQuery {
            format: None,
            on: self.on.clone(),
            from: self.from.clone(),
            to: self.to.clone(),
            baseline: baseline.map(|job| job.as_str().to_owned()),
            baseline_on: self.baseline_on.clone(),
            baseline_from: self.baseline_from.clone(),
            baseline_to: self.baseline_to.clone(),
            metric: self.metric.map(|metric| metric.name()),
            app_code: (!self.app_code.is_empty()).then(|| self.app_code.join(",")),
            top: Some(self.top.try_into().unwrap_or(u32::MAX)),
            width: output::get_stdout_width().try_into().ok(),
        };
        Some((parse_job_ref(&self.sources)?, query))
    }

    pub(super) async fn analyse_remotely(
        &self,
        options: &GlobalOptions,
        job: &JobRef,
        query: &ReportQuery,
    ) -> Result<()> {
        let add_context = |error| super::add_missing_file_context(error, job);
        let client = options.create_client().map_err(add_context)?;
        let format = if options.json { ReportFormat::Json } else { ReportFormat::Text };
        let report = fetch_report(&client, job, query, format).await.map_err(add_context)?;
        let exports = self.export.iter().map(|(path, export)| match export {
            ExportFormat::Pprof => (path, ReportFormat::Pprof),
            ExportFormat::Speedscope => (path, ReportFormat::Speedscope),
            ExportFormat::Folded => (path, ReportFormat::Folded),
        });
        for (path, format) in exports.chain(self.html.iter().map(|path| (path, ReportFormat::Html)))
        {
            download_report(&client, job, query, format, path).await?;
        }
        match options.json {
            true => output::print_json(&serde_json::from_slice::<serde_json::Value>(&report)?),
            false => output::print_stdout(String::from_utf8_lossy(&report).trim_end()),
        }
        Ok(())
    }
}

/// Prints the controller's summary of `job`. Returns `false` if the job has no files that can be
/// analyzed, or after a warning if the analysis fails.
pub async fn print_remote_summary(client: &Client, job: JobId) -> bool {
    let query = ReportQuery {
        top: Some(super::SUMMARY_ROW_COUNT as u32),
        width: output::get_stdout_width().try_into().ok(),
        ..ReportQuery::default()
    };
    let result = fetch_report(client, &JobRef::from_id(job), &query, ReportFormat::Text).await;
    match &result {
        Ok(text) => super::print_summary_text(&String::from_utf8_lossy(text)),
        Err(error) if has_status(error, StatusCode::CONFLICT) => {}
        Err(error) => output::print_warning(format!("no summary: {error:#}")),
    }
    result.is_ok()
}

/// Writes the response as it arrives, because an export can be larger than memory.
async fn download_report(
    client: &Client,
    job: &JobRef,
    query: &ReportQuery,
    format: ReportFormat,
    path: &Path,
) -> Result<()> {
    let query = ReportQuery { format: Some(format), ..query.clone() };
    let mut retry = client.new_retry_state();
    loop {
        let mut response = client.open_report(job, &query, &mut retry).await?;
        let mut file = File::create(path).with_context(|| super::format_write_error(path))?;
        let error = loop {
            match response.chunk().await {
                Ok(Some(chunk)) => {
                    file.write_all(&chunk).with_context(|| super::format_write_error(path))?
                }
                Ok(None) => return Ok(()),
                Err(error) => break error,
            }
        };
        retry
            .wait_after_error(error)
            .await
            .with_context(|| format!("{} is incomplete", path.display()))?;
    }
}

pub async fn fetch_report(
    client: &Client,
    job: &JobRef,
    query: &ReportQuery,
    format: ReportFormat,
) -> Result<Vec<u8>> {
    let query = ReportQuery { format: Some(format), ..query.clone() };
    loop {
        if let Some(report) = client.get_report(job, &query).await? {
            return Ok(report);
        }
        output::print_stderr("The controller is still analyzing the files.");
    }
}
