//! Runs PerfView. Each segment is a separate trace, and each is merged after the capture ends.
//!
//! Invariant: ETW sessions outlive every process, so they are named after the capture, and no other
//! session is ever stopped. PerfView's own `abort` would stop sessions of other users.

use std::{
    env, fs,
    path::PathBuf,
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use clap::ArgAction;
use fleetcap_protocol::model::{ByteSize, DurationMs};
use serde::{Deserialize, Serialize};

use super::{StepContext, windows_tool};
use crate::{capture::step_context::print_warning, os};

const IIS_PROVIDER: &str = "/Providers:Microsoft-Windows-IIS";
/// The part of the stop timeout that is reserved for PerfView's startup and for flushing its
/// buffers.
const STOP_OVERHEAD: DurationMs = DurationMs::from_secs(15);
/// The part of the stop timeout that `diagnose` reserves for its other collectors.
const DIAGNOSE_STOP_OVERHEAD: DurationMs = DurationMs::from_secs(25);
const MIN_RUNDOWN_MS: u64 = 1000;

#[derive(clap::Subcommand)]
pub enum Subcommand {
    Check(Options),
    Start,
    Mark,
    Snapshot,
    Stop,
    Abort,
    Merge,
    /// Merge the traces of `diagnose`, if it has any. A failure is only a warning.
    MergeOptional,
}

#[derive(clap::Args, Serialize, Deserialize)]
pub struct Options {
    #[arg(long)]
    circular_mb: u64,
    #[arg(long, action = ArgAction::Set)]
    thread_time: bool,
    #[arg(long, action = ArgAction::Set)]
    iis: bool,
    #[arg(long, action = ArgAction::Set)]
    merge: bool,
    #[arg(long, action = ArgAction::Set)]
    zip: bool,
    #[arg(long)]
    rundown_ms: u64,
}

#[derive(Serialize, Deserialize)]
struct PerfViewState {
    options: Options,
    #[serde(rename = "pieces")]
    segment_count: u32,
    /// Whether the last segment has been started and not stopped.
    #[serde(rename = "open")]
    is_recording: bool,
}

pub struct PerfView<'a> {
    step: &'a StepContext,
    state: PerfViewState,
}

impl Subcommand {
    pub fn run(self, step: &StepContext) -> Result<()> {
        let perfview = || {
            let state =
                windows_tool::load_tool_state(step)?.context("the capture's check has not run")?;
            anyhow::Ok(PerfView { step, state })
        };
        match self {
            Self::Check(options) => {
                if PerfView::prepare(step, options)?.state.options.iis
                    && let Err(error) = check_iis_tracing()
                {
                    print_warning(&error.to_string());
                }
                Ok(())
            }
            Self::Start => perfview()?.start_trace(),
            // Text that begins with a dash or a slash would be read as a flag.
            Self::Mark => perfview()?.run_perfview(&[
                "mark".into(),
                format!("fleetcap: {}", windows_tool::get_command_argument()),
            ]),
            Self::Snapshot => perfview()?.take_snapshot(),
            Self::Stop => perfview()?.stop_trace(),
            Self::Abort => stop_etw_sessions(step),
            Self::Merge => perfview()?.merge_segments(),
            Self::MergeOptional => {
                if let Some(state) = windows_tool::load_tool_state(step)?
                    && let Err(error) = (PerfView { step, state }).merge_segments()
                {
                    print_warning(&format!("PerfView's trace is not merged: {error:#}"));
                }
                Ok(())
            }
        }
    }
}

impl<'a> PerfView<'a> {
    /// Checks the preconditions, and saves the state for the later steps.
    fn prepare(step: &'a StepContext, options: Options) -> Result<Self> {
        let state = PerfViewState { options, segment_count: 0, is_recording: false };
        let perfview = Self { step, state };
        // Without elevation, PerfView would start an elevated copy and exit with code 0.
        windows_tool::check_elevated("PerfView")?;
        find_program()?;
        perfview.check_rundown()?;
        perfview.check_disk_space()?;
        windows_tool::save_tool_state(step, &perfview.state)?;
        Ok(perfview)
    }

    /// The rundown gets the rest of the stop timeout.
    pub fn for_diagnose(step: &'a StepContext, circular_mb: u64) -> Result<Self> {
        let overhead_ms = (STOP_OVERHEAD + DIAGNOSE_STOP_OVERHEAD).as_millis();
        let rundown_ms = read_stop_timeout()?.as_millis().saturating_sub(overhead_ms);
        let options = Options {
            circular_mb,
            thread_time: true,
            iis: true,
            merge: true,
            zip: true,
            rundown_ms: rundown_ms.max(MIN_RUNDOWN_MS),
        };
        Self::prepare(step, options)
    }

    pub fn is_recording(&self) -> bool {
        self.state.is_recording
    }

    /// After a failure, the segment is not merged, and its sessions are stopped.
    pub fn start_optional_trace(&mut self) -> Result<()> {
        let result = self.start_trace();
        if result.is_err() {
            self.state.segment_count -= 1;
            self.abort_segment()?;
        }
        result
    }

    /// After a failure, the segment's sessions are stopped, and its files are still merged.
    pub fn stop_optional_trace(&mut self) -> Result<()> {
        let result = self.stop_trace();
        if result.is_err() {
            self.abort_segment()?;
        }
        result
    }

    fn abort_segment(&mut self) -> Result<()> {
        self.state.is_recording = false;
        stop_etw_sessions(self.step).and(windows_tool::save_tool_state(self.step, &self.state))
    }

    /// A stop that is killed during the rundown loses the names of managed methods.
    fn check_rundown(&self) -> Result<()> {
        let stop_timeout = read_stop_timeout()?;
        let rundown = DurationMs::from_millis(self.state.options.rundown_ms);
        let required = rundown + STOP_OVERHEAD;
        ensure!(
            required <= stop_timeout,
            "rundown={rundown} does not fit in the stop timeout of {stop_timeout}; pass \
             --stop-timeout {required} or more, or lower rundown"
        );
        Ok(())
    }

    /// Checks for enough disk space for the kernel and user files, their merged file, and its zip.
    fn check_disk_space(&self) -> Result<()> {
        let Options { circular_mb, merge, zip, .. } = self.state.options;
        let copy_count = if zip { 3 } else { 1 + u64::from(merge) };
        let (required, free) = (
            ByteSize(copy_count * (2 * circular_mb + 300) * 1_000_000),
            os::get_disk_space(&self.step.work_directory)?.free,
        );
        ensure!(
            required <= free,
            "a trace may take {} of disk space, and {} is free; free disk space, or lower \
             circular_mb",
            required.to_rounded_string(),
            free.to_rounded_string()
        );
        Ok(())
    }

    fn start_trace(&mut self) -> Result<()> {
        (self.state.segment_count, self.state.is_recording) = (self.state.segment_count + 1, true);
        windows_tool::save_tool_state(self.step, &self.state)?;
        let Options { circular_mb, thread_time, .. } = self.state.options;
        let mut flags = vec![format!("/CircularMB:{circular_mb}")];
        flags.extend(thread_time.then(|| "/ThreadTime".into()));
        self.run_trace_command(flags, "start")?;
        ensure!(
            run_logman("query", &self.step.resource_prefix)?,
            "PerfView exited with code 0, but started no trace"
        );
        Ok(())
    }

    fn take_snapshot(&mut self) -> Result<()> {
        self.check_disk_space()?;
        self.stop_trace()?;
        self.start_trace()
    }

    fn stop_trace(&mut self) -> Result<()> {
        if !self.state.is_recording {
            return Ok(());
        }
        ensure!(
            run_logman("query", &self.step.resource_prefix)?,
            "the trace had ended before its stop, so it lacks the names of managed methods"
        );
        let rundown = format!("/RundownTimeout:{}", self.state.options.rundown_ms.div_ceil(1000));
        self.run_trace_command(vec!["/Merge:false".into(), "/Zip:false".into(), rundown], "stop")?;
        // `PerfView stop` always exits with code 0, so verify that the sessions have stopped.
        stop_etw_sessions(self.step)?;
        ensure!(
            self.get_segment_path(self.state.segment_count).exists(),
            "PerfView stopped, but left no trace file"
        );
        self.state.is_recording = false;
        windows_tool::save_tool_state(self.step, &self.state)
    }

    /// Merges each segment. If a merge fails, that segment's unmerged files are delivered instead.
    fn merge_segments(&self) -> Result<()> {
        let Options { merge, zip, .. } = self.state.options;
        let deliver_segment = |segment_number: u32| {
            let (file, stem) =
                (self.get_segment_path(segment_number), format!("trace-{segment_number:03}."));
            let move_to_output = |suffix: &str| {
                let name = format!("{stem}{suffix}");
                windows_tool::move_files(
                    &self.step.work_directory,
                    &self.step.output_directory,
                    |file_name| {
                        if suffix.is_empty() {
                            file_name.starts_with(&name)
                        } else {
                            file_name == name
                        }
                    },
                )
            };
            if !(merge || zip) {
                return move_to_output("").map(drop);
            }
            let flags = [
                format_data_file_flag(file),
                format!("/Zip:{zip}"),
                "/LowPriority".into(),
                "merge".into(),
            ];
            let merged = self
                .run_perfview(&flags)
                .and_then(|()| move_to_output(if zip { "etl.zip" } else { "etl" }));
            let merged = merged.and_then(|file_count| {
                (file_count > 0).then_some(()).context("PerfView merged nothing")
            });
            let parts_directory = if merged.is_ok() {
                self.step.work_directory.join("scratch")
            } else {
                self.step.output_directory.clone()
            };
            windows_tool::move_files(&self.step.work_directory, &parts_directory, |file_name| {
                file_name.starts_with(&stem)
            })
            .and(merged)
        };
        // `try_for_each` is not used, because a failure must not skip the later segments.
        (1..=self.state.segment_count).map(deliver_segment).fold(Ok(()), Result::and)
    }

    fn run_trace_command(&self, mut flags: Vec<String>, verb: &str) -> Result<()> {
        flags.push(format_data_file_flag(self.get_segment_path(self.state.segment_count)));
        // Without this flag, `stop` opens an ETW session whose fixed name all PerfView instances
        // share. `start` also gets the flag, so a release that lacks it fails before recording.
        flags.push("/DisableDotNetVersionLogging".into());
        flags.extend(self.state.options.iis.then(|| IIS_PROVIDER.into()));
        self.run_perfview(&[flags, vec![verb.into()]].concat())
    }

    fn get_segment_path(&self, segment_number: u32) -> PathBuf {
        self.step.work_directory.join(format!("trace-{segment_number:03}.etl"))
    }

    fn run_perfview(&self, arguments: &[String]) -> Result<()> {
        let (log, scratch) = (
            self.step.work_directory.join("perfview.log"),
            self.step.work_directory.join("scratch"),
        );
        let _ = (fs::remove_file(&log), fs::create_dir(&scratch));
        let mut perfview = Command::new(find_program()?);
        // PerfView may open a window unless `/LogFile` is the first argument.
        perfview.arg(format!("/LogFile={}", log.display())).arg("/AcceptEula");
        perfview.arg(format!("/SessionName:{}", self.step.resource_prefix)).args(arguments);
        // PerfView unpacks itself into these directories, and retains merged files there for days.
        perfview.envs(["TEMP", "TMP", "PerfView_APPDATA"].map(|name| (name, &scratch)));
        let result = windows_tool::run_checked(&mut perfview);
        println!("{}", String::from_utf8_lossy(&fs::read(log).unwrap_or_default()).trim());
        result
    }
}

pub fn check_iis_tracing() -> Result<()> {
    ensure!(
        os::get_system_path(r"inetsrv\iisetw.dll").exists(),
        "IIS's Tracing role service is missing, so the trace has only HTTP.sys's events of each \
         request; add it with `dism /online /enable-feature /featurename:IIS-HttpTracing`"
    );
    Ok(())
}

/// Stops the capture's ETW sessions, if it has prepared a trace.
pub fn abort_optional_trace(step: &StepContext) -> Result<()> {
    let state = windows_tool::load_tool_state::<PerfViewState>(step)?;
    state.map_or(Ok(()), |_| stop_etw_sessions(step))
}

fn read_stop_timeout() -> Result<DurationMs> {
    Ok(DurationMs::from_millis(env::var("FLEETCAP_STOP_TIMEOUT_MS")?.parse()?))
}

fn find_program() -> Result<PathBuf> {
    windows_tool::find_installed_file("PERFVIEW_DIR", "PerfView.exe")
}

fn format_data_file_flag(path: PathBuf) -> String {
    format!("/DataFile:{}", path.display())
}

/// Stops the capture's ETW sessions with `logman`, so PerfView is not required.
pub fn stop_etw_sessions(step: &StepContext) -> Result<()> {
    let stop_session = |suffix: &str| {
        let session = format!("{}{suffix}", step.resource_prefix);
        let is_still_running = !run_logman("stop", &session)? && run_logman("query", &session)?;
        ensure!(
            !is_still_running,
            "an ETW session is still running; end it with `logman stop {session} -ets`"
        );
        Ok(())
    };
    ["", "Kernel", "Heap", "Rundown"].map(stop_session).into_iter().collect()
}

fn run_logman(verb: &str, session: &str) -> Result<bool> {
    let mut logman = Command::new(os::get_system_path("logman.exe"));
    Ok(windows_tool::run_for_exit_code(logman.args([verb, session, "-ets"]).stdout(Stdio::null()))?
        == 0)
}
