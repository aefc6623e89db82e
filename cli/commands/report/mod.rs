//! `fleetcap report`: analyzes a job's artifacts, a download directory, or local trace files.

mod remote;

use std::{
    collections::BTreeSet,
    fs::{self, File},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use fleetcap_analysis::{
    self as analysis, ExportFormat, Input, Mark, Metric, Options, Selection, get_external_viewer,
    is_supported_file, is_trace,
};
use fleetcap_protocol::{
    api::{HostFilter, Job},
    model::Selector,
};
use tempfile::TempDir;
use tokio::task::spawn_blocking;

pub use self::remote::{fetch_report, print_remote_summary};
use super::{GlobalOptions, parse_name_or_selector};
use crate::{
    client::{ApiError, JobRef},
    download::{Download, get_artifact_path, read_manifest, verify_files, warn_of_missing_files},
    exit::Exit,
    output,
};

/// Number of functions in the summary that `capture` prints.
pub const SUMMARY_ROW_COUNT: usize = 10;

#[derive(Args)]
pub struct ReportArgs {
    /// A job, a download directory, or trace files; local files need no controller
    #[arg(required = true, value_name = "JOB|DIR|FILE")]
    sources: Vec<PathBuf>,
    /// Maximum number of rows in each table
    #[arg(long, value_name = "N", default_value_t = 20)]
    top: usize,
    /// Only these hosts: a name, or a selector such as zone=b or name=web-*
    #[arg(long, value_name = "SELECTOR", value_parser = parse_name_or_selector)]
    on: Option<Selector>,
    /// Start of the time range: a mark's text, an offset such as 30s, or a time such as
    /// 2027-01-04T03:15:00Z
    #[arg(long, value_name = "WHEN")]
    from: Option<String>,
    /// End of the time range
    #[arg(long, value_name = "WHEN")]
    to: Option<String>,
    /// The metric to rank functions by and to export: cpu, thread-time, off-cpu, exceptions,
    /// allocations, retained, page-faults, contention, lock-holders, or custom for a file's own
    /// [default: the capture's primary metric]
    #[arg(long, value_name = "NAME")]
    metric: Option<Metric>,
    /// The application's code, as a glob over function and module names; repeat for several, and
    /// start with ! to exclude
    #[arg(long, value_name = "GLOB", value_delimiter = ',', value_parser = clap::builder::NonEmptyStringValueParser::new())]
    app_code: Vec<String>,
    /// A directory of PDB files, or a symbol cache, that names the functions in ETL traces
    #[arg(long, value_name = "DIR", value_parser = parse_directory)]
    symbols: Option<PathBuf>,

    /// The baseline to compare with; repeat for several files
    #[arg(long, value_name = "JOB|DIR|FILE", help_heading = "Comparing")]
    baseline: Vec<PathBuf>,
    /// Baseline hosts, selected from --baseline or, without it, from the same sources
    #[arg(long, value_name = "SELECTOR", value_parser = parse_name_or_selector, help_heading = "Comparing")]
    baseline_on: Option<Selector>,
    /// Start of the baseline time range
    #[arg(long, value_name = "WHEN", help_heading = "Comparing")]
    baseline_from: Option<String>,
    /// End of the baseline time range
    #[arg(long, value_name = "WHEN", help_heading = "Comparing")]
    baseline_to: Option<String>,

    /// Also write a self-contained HTML report, with flame graphs and plots
    #[arg(long, value_name = "FILE", help_heading = "Saving")]
    html: Option<PathBuf>,
    /// Also write the merged stacks: NAME.pprof, NAME.speedscope.json or NAME.folded
    #[arg(long, value_name = "FILE", value_parser = parse_export_path, help_heading = "Saving")]
    export: Vec<(PathBuf, ExportFormat)>,
}

impl ReportArgs {
    pub async fn run(self, options: &GlobalOptions) -> Result<Exit> {
        match self.build_remote_query() {
            Some((job, query)) => self.analyse_remotely(options, &job, &query).await?,
            None => self.analyse_locally(options).await?,
        }
        self.iter_output_paths()
            .for_each(|path| output::print_stderr(format!("Wrote {}", path.display())));
        Ok(Exit::Success)
    }

    fn build_options(&self) -> Options {
        Options {
            app_code: self.app_code.clone(),
            symbol_directory: self.symbols.clone(),
            ..Options::default()
        }
    }

    fn get_selection(&self) -> Selection<'_> {
        Selection { on: self.on.as_ref(), from: self.from.as_deref(), to: self.to.as_deref() }
    }

    async fn analyse_locally(&self, options: &GlobalOptions) -> Result<()> {
        let sources = ReportSources::collect(options, &self.sources, self.on.as_ref()).await?;
        self.validate_output_paths(&sources)?;
        let mut report = sources.analyse(self.get_selection(), self.build_options())?;
        if let Some(metric) = self.metric {
            report.select_metric(metric)?;
        }
        if let Some(baseline) = self.analyse_baseline(options).await.context("in the baseline")? {
            report = report.compare_with_baseline(&baseline);
        }
        self.write_output_files(&report)?;
        options.print_result(&report, |report| {
            output::print_stdout(
                report.render_text(self.top, output::get_stdout_width()).trim_end(),
            );
        });
        Ok(())
    }

    async fn analyse_baseline(&self, options: &GlobalOptions) -> Result<Option<analysis::Report>> {
        let selection = Selection {
            on: self.baseline_on.as_ref(),
            from: self.baseline_from.as_deref(),
            to: self.baseline_to.as_deref(),
        };
        let has_own_input = !self.baseline.is_empty();
        let Some(selection) = self.get_selection().resolve_baseline(selection, has_own_input)
        else {
            return Ok(None);
        };
        let paths = if has_own_input { &self.baseline } else { &self.sources };
        let sources = ReportSources::collect(options, paths, selection.on).await?;
        self.validate_output_paths(&sources)?;
        sources.analyse(selection, self.build_options()).map(Some)
    }

    fn iter_output_paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.html.iter().chain(self.export.iter().map(|(path, _)| path))
    }

    fn validate_output_paths(&self, sources: &ReportSources) -> Result<()> {
        for output in self.iter_output_paths().filter_map(|path| path.canonicalize().ok()) {
            let mut inputs =
                sources.inputs.iter().filter_map(|input| input.path.canonicalize().ok());
            let is_input = inputs.any(|input| input == output);
            ensure!(
                !is_input,
                "{} is one of the inputs; choose another output path",
                output.display()
            );
        }
        Ok(())
    }

    fn write_output_files(&self, report: &analysis::Report) -> Result<()> {
        for (path, format) in &self.export {
            let metric = report.resolve_export_metric(self.metric)?;
            let write_result =
                File::create(path).and_then(|file| report.export(*format, metric, file));
            write_result.with_context(|| format_write_error(path))?;
        }
        if let Some(path) = &self.html {
            fs::write(path, report.render_html()).with_context(|| format_write_error(path))?;
        }
        Ok(())
    }
}

fn format_write_error(path: &Path) -> String {
    format!("cannot write {}", path.display())
}

fn parse_directory(text: &str) -> Result<PathBuf, &'static str> {
    Some(PathBuf::from(text)).filter(|path| path.is_dir()).ok_or("it is not a directory")
}

fn parse_export_path(path: &str) -> Result<(PathBuf, ExportFormat), &'static str> {
    let format = ExportFormat::from_path(Path::new(path));
    Ok((
        path.into(),
        format.ok_or("the file name must end in .pprof, .speedscope.json or .folded")?,
    ))
}

/// Prints the hottest functions of a job that was downloaded to `directory`. Returns `false` if
/// the job has no files that can be analyzed.
pub async fn print_download_summary(directory: &Path, job: &Job) -> bool {
    analyse_download(directory, job).await.inspect(print_summary).is_some()
}

pub fn print_summary(report: &analysis::Report) {
    print_summary_text(&report.render_text(SUMMARY_ROW_COUNT, output::get_stdout_width()));
}

fn print_summary_text(text: &str) {
    output::print_stdout(format!("\n{}\n", text.trim_end()));
}

/// Returns `None` if the job has no supported files, or after a warning if the analysis fails.
pub async fn analyse_download(directory: &Path, job: &Job) -> Option<analysis::Report> {
    let inputs = list_job_inputs(directory, job);
    if inputs.is_empty() {
        return None;
    }
    let analysis_result = async { Ok(spawn_blocking(move || analysis::analyse(&inputs)).await??) };
    analysis_result
        .await
        .map_err(|error: anyhow::Error| output::print_warning(format!("no summary: {error}")))
        .ok()
}

#[derive(Default)]
struct ReportSources {
    inputs: Vec<Input>,
    marks: Vec<Mark>,
    /// The selected hosts. An empty list selects all hosts.
    hosts: Vec<String>,
    /// Temporary directories with downloaded artifacts, which are deleted on drop.
    downloads: Vec<TempDir>,
}

impl ReportSources {
    async fn collect(
        options: &GlobalOptions,
        paths: &[PathBuf],
        on: Option<&Selector>,
    ) -> Result<Self> {
        let on = match on {
            Some(selector) => Some(HostMatcher::new(options, selector).await?),
            None => None,
        };
        let mut sources = Self::default();
        for path in paths {
            sources.add_source(options, path, on.as_ref()).await?;
        }
        if let Some(on) = on {
            sources.hosts = on.select_hosts(analysis::list_hosts(&sources.inputs)?)?;
        }
        let is_selected = |host: &String| sources.hosts.is_empty() || sources.hosts.contains(host);
        let selected =
            sources.inputs.iter().filter(|input| input.host.as_ref().is_none_or(is_selected));
        verify_files(
            selected
                .map(|input| &*input.path)
                .filter(|path| get_external_viewer(path).is_none() && path.exists()),
        )?;
        Ok(sources)
    }

    fn analyse(self, selection: Selection<'_>, options: Options) -> Result<analysis::Report> {
        let scope = selection.build_scope(self.hosts, &self.marks);
        let analysis_options = Options { scope, marks: self.marks, ..options };
        Ok(analysis::analyse_with_options(&self.inputs, &analysis_options)?)
    }

    async fn add_source(
        &mut self,
        options: &GlobalOptions,
        source: &Path,
        host_matcher: Option<&HostMatcher<'_>>,
    ) -> Result<()> {
        let job = source.to_str().and_then(|text| text.parse::<JobRef>().ok());
        match job {
            _ if source.is_dir() => self.add_directory(source),
            Some(job) if !source.exists() => self
                .add_job(options, &job, host_matcher)
                .await
                .map_err(|error| add_missing_file_context(error, &job)),
            _ => {
                self.inputs.push(Input {
                    path: source.to_owned(),
                    host: None,
                    capture: None,
                    truncated: false,
                });
                Ok(())
            }
        }
    }

    fn add_directory(&mut self, directory: &Path) -> Result<()> {
        let initial_count = self.inputs.len();
        if let Some(manifest) = read_manifest(directory)? {
            warn_of_missing_files(directory, &manifest.job, is_supported_file);
            self.add_downloaded_job(directory, &manifest.job);
        }
        // An interrupted download has files that its manifest does not list yet.
        if self.inputs.len() == initial_count {
            for entry in walkdir::WalkDir::new(directory).sort_by_file_name() {
                let path = entry?.into_path();
                // Include unsupported files, so that the report lists them in a note.
                if path.is_file() && !path.ends_with("manifest.json") {
                    self.inputs.push(Input { path, host: None, capture: None, truncated: false });
                }
            }
        }
        let has_trace = self.inputs[initial_count..].iter().any(is_trace);
        ensure!(has_trace, "{} has no supported trace files", directory.display());
        Ok(())
    }

    async fn add_job(
        &mut self,
        options: &GlobalOptions,
        job_ref: &JobRef,
        host_matcher: Option<&HostMatcher<'_>>,
    ) -> Result<()> {
        let client = options.create_client()?;
        let mut job = client.get_job(job_ref).await?;
        if let (Some(host_matcher), Some(captures)) = (host_matcher, &mut job.captures) {
            let hosts = host_matcher
                .select_hosts(captures.iter().map(|capture| capture.host.to_string()).collect())?;
            captures.retain(|capture| hosts.iter().any(|host| host == capture.host.as_str()));
        }
        let directory = tempfile::tempdir().context("cannot create a temporary directory")?;
        Download::start(&client, &job, directory.path(), is_supported_file)?.finish(&job).await?;
        if self.add_downloaded_job(directory.path(), &job) == 0 {
            let (id, files) = (job.id, output::job::format_file_summary(job.captures()));
            bail!("job {id} ({}) has no supported trace files: {files}", job.state);
        }
        self.downloads.push(directory);
        Ok(())
    }

    /// Returns the number of files added.
    fn add_downloaded_job(&mut self, directory: &Path, job: &Job) -> usize {
        let marks =
            job.marks.iter().map(|mark| Mark { time_ms: mark.at.0, text: mark.text.clone() });
        self.marks.extend(marks);
        let initial_count = self.inputs.len();
        self.inputs.extend(list_job_inputs(directory, job));
        self.inputs.len() - initial_count
    }
}

/// Applies a selector to input files. Files record only their host's name, so the controller
/// resolves selectors that use other labels.
struct HostMatcher<'a> {
    selector: &'a Selector,
    matching_hosts: Option<BTreeSet<String>>,
}

impl<'a> HostMatcher<'a> {
    async fn new(options: &GlobalOptions, selector: &'a Selector) -> Result<Self> {
        if selector.keys().all(|key| key == "name") {
            return Ok(Self { selector, matching_hosts: None });
        }
        let filter = HostFilter { on: Some(selector.clone()), ..HostFilter::default() };
        let client =
            options.create_client().context("labels other than `name` need a controller")?;
        let hosts = client.list_hosts(&filter).await?;
        let matching_hosts = Some(hosts.iter().map(|host| host.name.to_string()).collect());
        Ok(Self { selector, matching_hosts })
    }

    fn select_hosts(&self, hosts: BTreeSet<String>) -> Result<Vec<String>> {
        let is_match = |host: &str| {
            let name = host.to_lowercase();
            match &self.matching_hosts {
                Some(matching_hosts) => matching_hosts.contains(&name),
                None => self.selector.matches(|_| Some(&name)),
            }
        };
        Ok(Selection { on: Some(self.selector), ..Selection::default() }
            .select_hosts(hosts, is_match)?)
    }
}

/// Lists the job's artifacts, except supported files that are missing from `directory`. Returns an
/// empty list if none is a trace.
fn list_job_inputs(directory: &Path, job: &Job) -> Vec<Input> {
    let inputs = job.captures().iter().flat_map(|capture| {
        capture.artifacts.iter().map(|artifact| Input {
            path: get_artifact_path(directory, &capture.host, &artifact.name),
            host: Some(capture.host.to_string()),
            capture: Some(capture.id.to_string()),
            truncated: artifact.truncated,
        })
    });
    let inputs: Vec<_> =
        inputs.filter(|input| !is_supported_file(&input.path) || input.path.exists()).collect();
    if inputs.iter().any(is_trace) { inputs } else { Vec::new() }
}

/// Adds context for a user who may have meant a file. API errors other than 404 are unchanged.
fn add_missing_file_context(error: anyhow::Error, job: &JobRef) -> anyhow::Error {
    match error.downcast_ref::<ApiError>() {
        Some(api_error) if api_error.status != reqwest::StatusCode::NOT_FOUND => error,
        _ => error.context(format!(
            "no file or directory named `{}`, and the job lookup failed",
            job.as_str()
        )),
    }
}
