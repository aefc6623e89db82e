//! `fleetcap worker`, which is also the program `fleetcap-worker`.

mod doctor;
mod install;
mod internal;
mod recover;
mod serve;

use std::{
    io::Write,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::Context;
use fleetcap_common::setup::{init_logging, shutdown_on_signal};
use fleetcap_protocol::{
    model::{CaptureId, DurationMs},
    text::sanitize_text,
};

use self::recover::{RecoveryOutcome, recover_captures};
pub use self::{doctor::run_doctor, internal::run_internal, recover::has_open_journal};
use crate::{
    capture::{directory::CaptureDirectory, hold, journal::Journal, overrides, switch_store},
    host::apm,
    settings::Settings,
};

const EXIT_ERROR: u8 = 2;
const EXIT_APM_NOT_RESTORED: u8 = 3;
const MISSING_CONFIG_ERROR: &str = "the service needs a config file; pass --config FILE";

/// Run captures on this host
#[derive(Debug, clap::Args)]
pub struct Cli {
    /// The config file. Each setting can also be a FLEETCAP_<SETTING> environment variable
    #[arg(long, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Debug, clap::Subcommand)]
enum Command {
    /// Undo every abandoned capture. Needs no network, and works with an invalid config file
    Recover {
        /// End healthy captures too
        #[arg(long)]
        all: bool,
        /// How long to wait for the undo, which continues in the background afterwards
        #[arg(long, default_value = "60s", value_name = "DURATION")]
        wait: DurationMs,
        /// The worker's data directory, if it cannot be read from the config file
        #[arg(long, value_name = "DIR")]
        data_dir: Option<PathBuf>,
    },
    /// Prevent fleetcap from switching APM on or off on this host
    Hold {
        /// Shown by `fleetcap apm status`
        #[arg(long)]
        reason: String,
    },
    /// Release a hold
    Release,
    /// Stop retrying a capture's failed undo steps, after you have cleaned up manually
    Abandon {
        /// The capture's id, as `fleetcap hosts` shows it
        capture: CaptureId,
    },
    /// Stop probing the APM switch of an app that was removed from this host
    Forget {
        /// The app's name, as `fleetcap apm status` shows it
        app: String,
    },
    /// Install systemd units that run this worker, and undo its captures at boot and shutdown
    #[cfg(target_os = "linux")]
    Install(install::systemd::InstallOptions),
    /// Install this worker as a Windows service, which is restarted if it fails
    #[cfg(windows)]
    Install,
    /// The entry point of the Windows service
    #[cfg(windows)]
    #[command(hide = true)]
    Service,
}

impl Cli {
    pub fn run(self) -> ExitCode {
        init_logging(tracing::Level::INFO);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let result = runtime.map_err(Into::into).and_then(|runtime| {
            let result = runtime.block_on(self.execute());
            // A blocking read may be stuck on a dying disk or process.
            runtime.shutdown_background();
            result
        });
        result.unwrap_or_else(|error| {
            match fleetcap_common::setup::is_json_logging() {
                true => tracing::error!("{error:#}"),
                false => {
                    let line = sanitize_text(&format!("error: {error:#}"));
                    let _ = writeln!(std::io::stderr(), "{line}");
                }
            }
            EXIT_ERROR.into()
        })
    }

    async fn execute(self) -> anyhow::Result<ExitCode> {
        let config = self.config.as_deref();
        match self.command {
            None => serve::run_worker(config, shutdown_on_signal()?).await?,
            #[cfg(windows)]
            Some(Command::Install) => {
                install::windows_service::install(config.context(MISSING_CONFIG_ERROR)?)?
            }
            #[cfg(windows)]
            Some(Command::Service) => {
                install::windows_service::run(config.context(MISSING_CONFIG_ERROR)?)?
            }
            Some(Command::Recover { all, wait, data_dir }) => {
                if data_dir.is_none()
                    && let Ok(settings) = Settings::load(config)
                    && let Err(error) = apm::publish_corrected_switches(&settings)
                {
                    tracing::warn!("cannot pass the current `[apm]` to the runners: {error}");
                }
                let data_dir = data_dir.map_or_else(
                    || Settings::find_data_dir(config),
                    |dir| Ok(std::path::absolute(dir)?),
                )?;
                return report_recovery(&data_dir, all, wait).await;
            }
            #[cfg(target_os = "linux")]
            Some(Command::Install(options)) => {
                let config = config.context(MISSING_CONFIG_ERROR)?;
                install::systemd::install(config, &options)?;
            }
            Some(Command::Hold { reason }) => {
                let data_dir = Settings::find_data_dir(config)?;
                hold::create(&data_dir, &reason)
                    .with_context(|| format!("cannot write to {}", data_dir.display()))?;
                print_line(
                    "fleetcap will not switch APM on or off here until `fleetcap worker release`.",
                );
            }
            Some(Command::Abandon { capture }) => {
                let capture_directory =
                    CaptureDirectory::new(&Settings::find_data_dir(config)?, capture);
                let journal = Journal::read_unlocked(&capture_directory)?;
                anyhow::ensure!(
                    journal.is_some_and(|journal| !journal
                        .last_entry
                        .runner_state
                        .failed_undos
                        .is_empty()),
                    "capture {capture} has no failed undo step on this host; `fleetcap hosts` \
                     lists them"
                );
                overrides::abandon_undo(&capture_directory)?;
                print_line(&format!(
                    "The failed undo steps of capture {capture} will not be retried."
                ));
            }
            Some(Command::Forget { app }) => {
                let data_dir = Settings::find_data_dir(config)?;
                let apps = switch_store::list_apps(&data_dir);
                anyhow::ensure!(
                    apps.contains(&app),
                    "this host has no stored APM switch for `{app}`; stored switches: {}",
                    if apps.is_empty() { "none".to_owned() } else { apps.join(", ") }
                );
                switch_store::remove_app(&data_dir, &app)?;
                print_line(&format!(
                    "The APM switch of {app} is no longer probed, unless `apm.apps` lists it."
                ));
            }
            Some(Command::Release) => {
                print_line(match hold::release(&Settings::find_data_dir(config)?)? {
                    true => {
                        "The hold has ended. If APM is off, switch it on, or run `fleetcap apm \
                         restore HOST`."
                    }
                    false => "There was no hold.",
                })
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

async fn report_recovery(
    data_dir: &Path,
    include_healthy: bool,
    timeout: DurationMs,
) -> anyhow::Result<ExitCode> {
    let recoveries = recover_captures(data_dir, include_healthy, timeout).await;
    let recoveries = recoveries
        .with_context(|| format!("cannot list the journals in {}", data_dir.display()))?;
    if recoveries.is_empty() {
        print_line(&format!("There is nothing to undo in {}.", data_dir.display()));
    }
    let mut exit_code = 0;
    for (capture, recovery) in recoveries {
        let (message, capture_exit_code) = match recovery {
            RecoveryOutcome::LeftRunning => ("is running, and was left alone".to_owned(), 0),
            RecoveryOutcome::Undone(runner_state) => {
                let warnings: String =
                    runner_state.warnings.iter().map(|warning| format!("\n  {warning}")).collect();
                (
                    format!("was undone; APM is {}{warnings}", runner_state.apm),
                    if runner_state.apm.may_be_off() { EXIT_APM_NOT_RESTORED } else { 0 },
                )
            }
            RecoveryOutcome::Unfinished(runner_state) if runner_state.is_closed() => (
                format!(
                    "has an undo step that fails, and its runner retries it; APM is {}\n  {}",
                    runner_state.apm,
                    runner_state.error.as_deref().unwrap_or_default()
                ),
                if runner_state.apm.may_be_off() { EXIT_APM_NOT_RESTORED } else { 1 },
            ),
            RecoveryOutcome::Unfinished(runner_state) => (
                format!(
                    "is still {}, and its runner continues; APM is {}",
                    runner_state.phase, runner_state.apm
                ),
                if runner_state.apm.may_be_off() {
                    EXIT_APM_NOT_RESTORED
                } else {
                    u8::from(runner_state.holds_resources())
                },
            ),
            RecoveryOutcome::Unreadable(error) => {
                (format!("has a journal that cannot be read: {error}"), EXIT_APM_NOT_RESTORED)
            }
        };
        print_line(&format!("Capture {capture} {message}"));
        exit_code = exit_code.max(capture_exit_code);
    }
    Ok(exit_code.into())
}

fn print_line(line: &str) {
    let _ = writeln!(std::io::stdout(), "{}", sanitize_text(line));
}
