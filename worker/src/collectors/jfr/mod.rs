//! Collects Java Flight Recorder recordings, one per segment.
//!
//! Invariant: a recording runs inside the JVM and outlives this process. Each recording therefore
//! has a duration and is named after the capture, and no other recording is modified.

mod exception_limit;
mod recovery;
mod redaction;
mod settings;
mod state_directory;

use std::{
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use fleetcap_jfr::Redactor;
use fleetcap_protocol::model::{ByteSize, ProcessId};
use tokio::task::spawn_blocking;

pub use self::state_directory::JvmStateDirectory;
use self::{exception_limit::GrowthLimit, recovery::Repository, redaction::redact_recording};
use super::{StepContext, Target, composite::run_observed, segments::SegmentCollector};
use crate::os::{
    inspect::{StagingDirectory, check_not_stopped, remove_attach_trigger, send_jvm_command},
    is_alive,
};

/// Created after the JVM's first response. If it is absent, there is no recording to discard.
const ATTACHED_MARKER_FILE: &str = "attached";
const EXIT_POLL_INTERVAL: Duration = Duration::from_millis(100);
const DIAGNOSE_MAX_SIZE: ByteSize = ByteSize::from_mib(100);

#[derive(clap::Args)]
pub struct Options {
    #[arg(long, value_parser = ["profile", "default"])]
    settings: String,
    #[arg(long)]
    max_bytes: u64,
}

pub async fn collect_recording(step: &StepContext, options: Options) -> Result<()> {
    let target = step.require_live_target()?;
    check_not_stopped(target.process.pid)?;
    let help = run_jvm_command(target, "help JFR.start")?;
    let version = run_jvm_command(target, "VM.version")?;
    let settings = settings::format_preset_arguments(&options.settings, &help, &version);
    fs::write(step.work_directory.join(ATTACHED_MARKER_FILE), "")?;
    let recorder = Recorder {
        target: target.clone(),
        staging_directory: StagingDirectory::create(target.process, &step.work_directory)?,
        start_arguments: format!("{settings} maxsize={}", options.max_bytes),
        exception_settings: None,
        redactor: Redactor::default(),
        name_prefix: step.resource_prefix.clone(),
        file_prefix: String::new(),
        work_directory: step.work_directory.clone(),
    };
    run_observed(step, JfrCollector { step, recorder: Arc::new(recorder) }).await?;
    step.check_target_alive()
}

pub struct JfrCollector<'a> {
    step: &'a StepContext,
    recorder: Arc<Recorder>,
}

/// Its methods block until the JVM responds.
struct Recorder {
    target: Target,
    staging_directory: StagingDirectory,
    start_arguments: String,
    /// The `settings` argument of the auxiliary recording in [`exception_limit`], if one is needed.
    exception_settings: Option<String>,
    redactor: Redactor,
    name_prefix: String,
    file_prefix: String,
    work_directory: PathBuf,
}

pub struct JfrSegment {
    number: u32,
    /// The JVM's directory of chunks, and the files that it had before the segment.
    repository: Option<(Repository, Vec<OsString>)>,
    /// `Some` while the auxiliary recording runs.
    growth_limit: Option<GrowthLimit>,
}

impl<'a> JfrCollector<'a> {
    /// Prepares to record the events that the detectors need, from one of a capture's processes.
    pub async fn for_diagnose(step: &'a StepContext, target: &Target) -> Result<Self> {
        let (target, process) = (target.clone(), target.process);
        let (name_prefix, work_directory) =
            (step.resource_prefix.clone(), step.work_directory.clone());
        let state_directory = JvmStateDirectory::new(step, process, "jfr");
        let recorder = spawn_blocking(move || {
            check_not_stopped(process.pid)?;
            let state_path = state_directory.record_process()?;
            run_jvm_command(&target, "help JFR.start")?;
            let version = run_jvm_command(&target, "VM.version")?;
            fs::write(state_path.join(ATTACHED_MARKER_FILE), "")?;
            let staging_directory = state_directory.create_staging_directory()?;
            let (settings, exception_settings) =
                settings::write_diagnose_settings(&staging_directory, process.pid, &version)?;
            anyhow::Ok(Recorder {
                target,
                staging_directory,
                start_arguments: format!("{settings} maxsize={}", DIAGNOSE_MAX_SIZE.0),
                exception_settings,
                redactor: Redactor::with_exception_messages(),
                name_prefix,
                file_prefix: format!("pid-{}.", process.pid),
                work_directory,
            })
        });
        Ok(Self { step, recorder: Arc::new(recorder.await??) })
    }
}

impl SegmentCollector for JfrCollector<'_> {
    type Segment = JfrSegment;

    async fn start_segment(&mut self, segment_number: u32) -> Result<JfrSegment> {
        let (recorder, seconds) = (self.recorder.clone(), self.step.get_fallback_timeout_seconds());
        spawn_blocking(move || recorder.start_recording(segment_number, seconds)).await?
    }

    async fn run_segment(&mut self, _segment: &mut JfrSegment) -> Result<()> {
        while is_alive(self.recorder.target.process) {
            tokio::time::sleep(EXIT_POLL_INTERVAL).await;
        }
        Ok(())
    }

    async fn finish_segment(&mut self, segment: JfrSegment) -> Result<Vec<PathBuf>> {
        let recorder = self.recorder.clone();
        spawn_blocking(move || recorder.stop_recording(segment)).await?
    }
}

impl Recorder {
    fn start_recording(&self, number: u32, duration_seconds: u64) -> Result<JfrSegment> {
        let Self { target, name_prefix, start_arguments, .. } = self;
        let path = self.staging_directory.get_file_path(&self.format_file_name(number));
        ensure!(
            !path.contains(['"', '%', '\n']),
            "Java cannot write to {path}; use --set folder=PATH"
        );
        let older_chunks = Repository::find(target).map(|repository| repository.list_chunks());
        let growth_limit = self.start_exception_recording(duration_seconds)?;
        let arguments = format!("name={name_prefix}-{number} {start_arguments} dumponexit=true");
        self.send_start_command(&arguments, duration_seconds, &path)?;
        // The JVM's first recording creates the repository.
        let repository = Repository::find(target);
        let repository = repository.map(|found| (found, older_chunks.unwrap_or_default()));
        Ok(JfrSegment { number, repository, growth_limit })
    }

    fn send_start_command(&self, arguments: &str, duration_seconds: u64, path: &str) -> Result<()> {
        let command =
            format!("JFR.start {arguments} duration={duration_seconds}s filename=\"{path}\"");
        let output = run_jvm_command(&self.target, &command)?;
        ensure!(output.contains("Started recording"), "the JVM started no recording: {output}");
        Ok(())
    }

    /// If the JVM has exited, returns what it wrote until then.
    fn stop_recording(
        &self,
        JfrSegment { number, repository, growth_limit }: JfrSegment,
    ) -> Result<Vec<PathBuf>> {
        let stop_command = format!("JFR.stop name={}-{number}", self.name_prefix);
        let stop_result = run_jvm_command(&self.target, &stop_command).and_then(|output| {
            let is_stopped = output.contains("Stopped recording");
            ensure!(is_stopped, "the JVM did not stop recording: {output}");
            Ok(())
        });
        if growth_limit.is_some() && stop_result.is_ok() {
            self.stop_exception_recording();
        }
        // A JVM that exited normally has also written the file, so copy it even if the stop failed.
        let file_name = self.format_file_name(number);
        let copy_result = self.staging_directory.move_file_out(&file_name, &self.work_directory);
        if stop_result.is_ok() || is_alive(self.target.process) {
            let redact_result =
                copy_result.and_then(|path| redact_recording(&path, self.redactor.clone()));
            return stop_result.and(redact_result).map(|path| vec![path]);
        }
        let path = self.work_directory.join(file_name);
        let is_written = || fs::metadata(&path).is_ok_and(|metadata| metadata.len() > 0);
        if let (false, Some((repository, older_chunks))) = (is_written(), repository) {
            repository.recover_chunks(&older_chunks, &path).context("cannot recover the chunks")?;
        }
        is_written().then(|| redact_recording(&path, self.redactor.clone())).into_iter().collect()
    }

    fn format_file_name(&self, segment_number: u32) -> String {
        format!("{}recording-{segment_number:03}.private", self.file_prefix)
    }
}

/// Stops the capture's recordings in its target, and in each JVM that has a state directory. A
/// failure in one JVM is returned after all others are cleaned up.
pub fn discard_recordings(step: &StepContext) -> Result<()> {
    let target = step.target.as_ref();
    let mut result =
        target.map_or(Ok(()), |target| clean_up_jvm(step, target.process, &step.work_directory));
    for entry in fs::read_dir(&step.work_directory)? {
        result = result.and(clean_up_state_directory(step, &entry?.path()));
    }
    result
}

fn clean_up_state_directory(step: &StepContext, directory: &Path) -> Result<()> {
    let Some(process) = JvmStateDirectory::read_process(directory) else { return Ok(()) };
    let jvm_result = clean_up_jvm(step, process, directory);
    let remove_result = StagingDirectory::remove(process, directory);
    jvm_result.and(remove_result)
}

/// Sends commands only if `directory` has the marker file. They fail at once in a stopped JVM.
fn clean_up_jvm(step: &StepContext, process: ProcessId, directory: &Path) -> Result<()> {
    remove_attach_trigger(process);
    if !fs::exists(directory.join(ATTACHED_MARKER_FILE))? {
        return Ok(());
    }
    stop_own_recordings(step, process)
        .with_context(|| format!("a recording may remain in process {}", process.pid))
}

fn stop_own_recordings(step: &StepContext, process: ProcessId) -> Result<()> {
    if !is_alive(process) {
        return Ok(());
    }
    let name_prefix = format!("{}-", step.resource_prefix);
    let recordings = send_jvm_command(process, "JFR.check")?;
    let names = recordings.split_whitespace().filter_map(|token| token.strip_prefix("name="));
    for name in
        names.map(|name| name.trim_matches('"')).filter(|name| name.starts_with(&name_prefix))
    {
        // The rest of the reply is the file's path, which contains the app's TMPDIR.
        let reply = send_jvm_command(process, &format!("JFR.stop name={name}"))?;
        println!("{}", reply.split(" written to").next().unwrap_or_default());
    }
    Ok(())
}

fn run_jvm_command(target: &Target, command_line: &str) -> Result<String> {
    send_jvm_command(target.process, command_line)
        .map_err(|error| target.prefer_exited_error(error))
}
