//! `fleetcap demo`: one real job on sample processes, with a tool that hangs on one host.
//!
//! The controller, the workers, the runners and the report are real, and so is the CPU sampler where
//! the kernel permits it. [`stubs`] contains the fakes.

mod shop;
pub mod stubs;

use std::{
    fs,
    path::{Path, PathBuf},
    process::Stdio,
};

use anyhow::{Context, Result};
use clap::Args;
use fleetcap_common::setup::init_logging;
use fleetcap_protocol::{
    api::{ApmState, HostFilter, JobRequest},
    model::{ApmStatus, CaptureState, DurationMs},
};
use fleetcap_worker::Settings;
use tokio::process::{Child, Command};

use super::{GlobalOptions, report};
use crate::{
    download::validate_output_directory,
    exit::Exit,
    interrupts::Interrupts,
    local::{LocalFleet, create_temporary_directory, with_temporary_fleet},
    output::{self, TextStyle},
};

const HOST_NAMES: [&str; 5] = ["web-1", "web-2", "web-3", "web-4", "web-5"];
const HANGING_HOST: &str = "web-2";
const OUTLIER_HOST: &str = "web-4";
const CAPTURE_DURATION: DurationMs = DurationMs::from_secs(4);
const STOP_TIMEOUT: DurationMs = DurationMs::from_secs(6);
const REPORT_FILE_NAME: &str = "report.html";

const SAMPLER_RECIPE_TOML: &str = r#"
description = "Profiles the demo's sample app"
suspends_apm = true
app = "required"
start.run = ["{fleetcap}", "internal", "collect", "cpu", "--limit", "{limit}", "--rate", "499"]
start.keeps_running = true
start.ready_when = "the collector is ready"
snapshot.run = ["{fleetcap}", "internal", "collect", "ask", "snapshot"]
stop.run = ["{fleetcap}", "demo-part", "stop-profiler"]
stop.signal = "interrupt"
"#;

const MOCK_RECIPE_TOML: &str = r#"
description = "Profiles the demo's sample app"
suspends_apm = true
app = "required"
start.run = ["{fleetcap}", "demo-part", "start-profiler"]
snapshot.run = ["{fleetcap}", "demo-part", "save-profile", "{out}/cpu.folded"]
stop.run = ["{fleetcap}", "demo-part", "stop-profiler"]
"#;

const WORKER_TOML: &str = r#"
labels.role = "web"
apm.is_on = ["{fleetcap}", "demo-part", "probe-apm"]
apm.off = ["{fleetcap}", "demo-part", "disable-apm"]
apm.on = ["{fleetcap}", "demo-part", "enable-apm"]
"#;

#[derive(Args)]
pub struct DemoArgs {
    /// Output directory [default: a new directory, fleetcap-demo]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

impl DemoArgs {
    pub async fn run(self, options: &GlobalOptions) -> Result<Exit> {
        init_logging(tracing::Level::ERROR);
        let output_directory = self.out.unwrap_or_else(find_unused_directory);
        validate_output_directory(&output_directory, None)?;
        let (interrupts, directory) =
            (Interrupts::install_handlers()?, create_temporary_directory()?);
        let print_message = |text: &str| {
            if options.json { output::print_stderr(text) } else { output::print_stdout(text) }
        };
        let uses_mock = !can_sample_cpu();
        let (recipe, profiler) = match uses_mock {
            false => (SAMPLER_RECIPE_TOML, "The kernel samples their CPU stacks."),
            true => {
                (MOCK_RECIPE_TOML, "CPU sampling is unavailable here, so the profiler is a mock.")
            }
        };
        print_message(&format!(
            "A real controller and {} real workers run in this process, each with a sample \
             app.\n{profiler} The APM switch is a mock: a file on each host.\nOn \
             {HANGING_HOST} the profiler will hang when it is stopped. APM is restored \
             regardless.\n\n$ fleetcap capture profile --on role=web --app shop --for \
             {CAPTURE_DURATION} --stop-timeout {STOP_TIMEOUT}\n",
            HOST_NAMES.len()
        ));

        fs::write(directory.path().join("profile.toml"), recipe)?;
        let app_path =
            create_app_executable(directory.path()).context("cannot prepare the sample app")?;
        let hosts = HOST_NAMES
            .iter()
            .map(|name| prepare_host(directory.path(), name, &app_path, uses_mock));
        let (settings, apps): (Vec<_>, Vec<_>) = hosts.collect::<Result<_>>()?;
        let run_demo = async |fleet: &LocalFleet| {
            let result = run_demo_job(options, fleet, &output_directory, &interrupts).await;
            for mut app in apps {
                let _ = app.kill().await;
            }
            result
        };
        let exit = with_temporary_fleet(directory, settings, &interrupts, run_demo).await?;
        print_message(&format!(
            "The files are in {}. For flame graphs, open {}.\nTo capture your own processes, run \
             `fleetcap up`.",
            output_directory.display(),
            output_directory.join(REPORT_FILE_NAME).display()
        ));
        Ok(exit)
    }
}

fn can_sample_cpu() -> bool {
    cfg_select! {
        target_os = "linux" => { fleetcap_sampler::check_access().is_ok() }
        _ => { false }
    }
}

async fn run_demo_job(
    options: &GlobalOptions,
    fleet: &LocalFleet,
    output_directory: &Path,
    interrupts: &Interrupts,
) -> Result<Exit> {
    let request = JobRequest {
        recipe: "profile".to_owned(),
        on: Some("role=web".parse()?),
        app: Some("shop".parse()?),
        duration: Some(CAPTURE_DURATION),
        stop_timeout: Some(STOP_TIMEOUT),
        consent: true,
        ..JobRequest::default()
    };
    let job = fleet.run_job(request, output_directory, interrupts).await?;
    let probe_filter = HostFilter { fresh: true, ..HostFilter::default() };
    let probed_hosts = fleet.client.get_apm(&probe_filter).await?;
    let apm_on_count = probed_hosts.iter().filter(|host| host.state == ApmState::On).count();
    options.print_result(&job, |job| {
        output::print_stdout("");
        output::job::build_capture_table(job, job.captures(), fleet.client.now()).print_or("");
        let style =
            if apm_on_count == HOST_NAMES.len() { TextStyle::Success } else { TextStyle::Error };
        style
            .apply_to(format!(
                "\nA fresh probe sees APM on at {apm_on_count} of {} hosts.",
                HOST_NAMES.len()
            ))
            .print_stdout();
    });
    if let Some(report) = report::analyse_download(output_directory, &job).await {
        let report_path = output_directory.join(REPORT_FILE_NAME);
        fs::write(&report_path, report.render_html())
            .with_context(|| format!("cannot write {}", report_path.display()))?;
        if !options.json {
            report::print_summary(&report);
        }
    }
    let is_expected_outcome = job.captures().iter().all(|capture| {
        let is_hanging_host = capture.host.as_str() == HANGING_HOST;
        capture.apm == ApmStatus::Restored
            && (capture.state == CaptureState::Failed) == is_hanging_host
    });
    Ok(match apm_on_count < HOST_NAMES.len() {
        true => Exit::ApmNotRestored,
        false if interrupts.is_interrupted() => Exit::Interrupted,
        false => Exit::Success.fail_if(!is_expected_outcome),
    })
}

/// Creates an executable named `shop`, because a process takes its name from its executable's path.
fn create_app_executable(directory: &Path) -> std::io::Result<PathBuf> {
    let app_path = directory.join("shop").with_extension(std::env::consts::EXE_EXTENSION);
    // Use a symlink, because a copy cannot run from a temporary directory mounted `noexec`.
    #[cfg(unix)]
    std::os::unix::fs::symlink(std::env::current_exe()?, &app_path)?;
    #[cfg(windows)]
    fs::copy(std::env::current_exe()?, &app_path)?;
    Ok(app_path)
}

/// Starts a host's sample app, and returns it with the settings of a worker restricted to that app.
fn prepare_host(
    directory: &Path,
    name: &str,
    app_path: &Path,
    uses_mock: bool,
) -> Result<(Settings, Child)> {
    let host_directory = directory.join(name);
    fs::create_dir(&host_directory)?;
    fs::write(host_directory.join(stubs::APM_ENABLED_MARKER_FILE), "")?;
    if name == HANGING_HOST {
        fs::write(host_directory.join(stubs::HANG_ON_STOP_MARKER_FILE), "")?;
    }
    let mut app = Command::new(app_path);
    app.args(["demo-part", "run-app"]).args((name == OUTLIER_HOST).then_some("--no-cache"));
    app.args(uses_mock.then_some("--mock-samples"));
    // A separate process group prevents Ctrl-C from terminating the app before its capture ends.
    #[cfg(unix)]
    app.process_group(0);
    let app = app
        .env(stubs::HOST_DIRECTORY_ENV_VAR, &host_directory)
        .stdin(Stdio::piped())
        .stdout(Stdio::null());
    let app = app.kill_on_drop(true).spawn().context("cannot start the sample app")?;

    let mut settings = Settings {
        name: name.parse()?,
        recipes_dir: directory.to_owned(),
        apps: vec![app.id().context("the sample app has exited")?.to_string().parse()?],
        env: [(stubs::HOST_DIRECTORY_ENV_VAR.to_owned(), host_directory.display().to_string())]
            .into(),
        ..toml::from_str(WORKER_TOML)?
    };
    settings.apm.iter_mut().for_each(|apm| apm.working_directory = host_directory.clone());
    Ok((settings, app))
}

fn find_unused_directory() -> PathBuf {
    let numbered_names = (2..).map(|number| format!("fleetcap-demo-{number}"));
    let mut names = std::iter::once("fleetcap-demo".to_owned()).chain(numbered_names);
    names.find(|name| fs::symlink_metadata(name).is_err()).unwrap_or_default().into()
}
