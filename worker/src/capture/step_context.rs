//! The context that the runner passes to every recipe step in environment variables.

use std::{
    env, fmt,
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow};
use fleetcap_protocol::model::{App, AppGlob, ProcessId};

use super::{app_policy::AppPolicy, lifecycle::WARNING_PREFIX};
use crate::os;

pub struct StepContext {
    pub work_directory: PathBuf,
    pub output_directory: PathBuf,
    /// The name prefix of every resource that the capture creates outside its own directories.
    pub resource_prefix: String,
    pub target: Option<Target>,
    /// The job's `--app`, if the recipe is `multi_process`.
    pub app_filter: Option<AppGlob>,
    pub app_policy: AppPolicy,
    deadline: Instant,
}

impl StepContext {
    pub fn from_env(limit_seconds: u32) -> Result<Self> {
        let read_path_variable =
            |name| env::var_os(name).with_context(|| format!("{name} is not set"));
        let read_variable = |name| env::var(name).with_context(|| format!("{name} is not set"));
        let parse_target = |pid| -> Result<Target> {
            let started = read_variable("FLEETCAP_PID_STARTED")?.parse()?;
            Ok(Target { name: read_variable("FLEETCAP_APP")?, process: ProcessId { pid, started } })
        };
        Ok(Self {
            work_directory: read_path_variable("FLEETCAP_WORK")?.into(),
            output_directory: read_path_variable("FLEETCAP_OUT")?.into(),
            resource_prefix: format!("fleetcap-{}", read_variable("FLEETCAP_CAPTURE")?),
            target: read_variable("FLEETCAP_PID")?.parse().ok().map(parse_target).transpose()?,
            app_filter: read_variable("FLEETCAP_APP_FILTER")
                .ok()
                .filter(|text| !text.is_empty())
                .map(|text| text.parse())
                .transpose()?,
            app_policy: AppPolicy::from_env().context("cannot parse the `apps` policy")?,
            deadline: Instant::now() + Duration::from_secs(limit_seconds.into()),
        })
    }

    pub fn get_remaining_time(&self) -> Duration {
        self.deadline.saturating_duration_since(Instant::now())
    }

    /// Returns a timeout for work that must end even if this process is killed. The timeout expires
    /// shortly after `deadline`, so it has no effect otherwise.
    #[cfg(target_os = "linux")]
    pub fn get_fallback_timeout_seconds(&self) -> u64 {
        self.get_remaining_time().as_secs() + 3
    }

    pub fn target(&self) -> Result<&Target> {
        self.target.as_ref().context("this recipe needs an app; add --app NAME")
    }

    /// Returns the target if it is alive. Call this before using its pid, which may have been
    /// reused.
    pub fn require_live_target(&self) -> Result<&Target> {
        self.check_target_alive()?;
        self.target()
    }

    /// Fails if there is a target, and it has exited.
    pub fn check_target_alive(&self) -> Result<()> {
        match &self.target {
            Some(target) if !os::is_alive(target.process) => Err(target.to_exited_error()),
            _ => Ok(()),
        }
    }
}

#[derive(Clone)]
pub struct Target {
    pub name: String,
    pub process: ProcessId,
}

impl Target {
    pub fn to_exited_error(&self) -> anyhow::Error {
        anyhow!("the target {self} exited")
    }

    /// Returns the "target exited" error if the target has exited, and otherwise `error`.
    pub fn prefer_exited_error(&self, error: anyhow::Error) -> anyhow::Error {
        if os::is_alive(self.process) { error } else { self.to_exited_error() }
    }
}

impl From<&App> for Target {
    fn from(app: &App) -> Self {
        Self { name: app.name.clone(), process: app.process }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (pid {})", self.name, self.process.pid)
    }
}

/// Prints a warning. The runner scans only a step's last output lines, so call this last.
pub fn print_warning(warning: &str) {
    println!("{WARNING_PREFIX}{warning}");
}
