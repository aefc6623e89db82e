//! A test host: a worker with its own directory, whose APM switch and tracer are `step.sh`.

use std::{
    ffi::OsString,
    fs::{self, File},
    path::{Path, PathBuf},
};

use fleetcap_common::setup::JoinToken;

use super::{
    Cli, Fleet, Proxy, Service, Signal, TIMING_TOLERANCE_SECS, TrackedProcess, get_worker_path,
    merge_toml, read_text, wait_for_value, wait_until, write_file,
};

/// The recipe `trace`, which every test host has. It uses every kind of step and suspends APM.
/// In a host's recipes and config, `@HOST@` expands to the host's directory.
pub const TRACE_RECIPE: &str = r#"
suspends_apm = true

[[check]]
run = ["sh", "@HOST@/step.sh", "check"]

[[setup]]
run = ["sh", "@HOST@/step.sh", "setup"]
undo = ["sh", "@HOST@/step.sh", "undo"]

[start]
run = ["sh", "@HOST@/step.sh", "start"]
undo = ["sh", "@HOST@/step.sh", "start_undo"]

[snapshot]
run = ["sh", "@HOST@/step.sh", "snapshot"]

[pause]
run = ["sh", "@HOST@/step.sh", "pause"]

[resume]
run = ["sh", "@HOST@/step.sh", "resume"]

[stop]
run = ["sh", "@HOST@/step.sh", "stop"]

[[finish]]
run = ["sh", "@HOST@/step.sh", "finish"]
"#;

const DEFAULT_WORKER_CONFIG: &str = r#"
join_token_file = "../../controller-data/join.token"
data_dir = "data"
recipes_dir = "recipes"

[apm]
is_on = ["sh", "@HOST@/step.sh", "is_on"]
off = ["sh", "@HOST@/step.sh", "off"]
on = ["sh", "@HOST@/step.sh", "on"]
"#;

#[must_use]
pub struct HostBuilder<'a> {
    fleet: &'a Fleet,
    name: String,
    directory: PathBuf,
    settings: toml::Table,
    /// The program and the arguments that precede `--config`.
    command: Vec<OsString>,
    env_vars: Vec<(String, OsString)>,
}

impl<'a> HostBuilder<'a> {
    pub(super) fn new(fleet: &'a Fleet, name: &str) -> Self {
        let directory = fleet.path("hosts").join(name);
        write_file(directory.join("step.sh"), include_str!("step.sh"));
        write_file(directory.join("apm.on"), "");
        let log = fleet.path(format!("logs/{name}-steps.log"));
        write_file(&log, "");
        fs::hard_link(log, directory.join("steps.log")).unwrap();
        let builder = Self {
            fleet,
            name: name.to_owned(),
            directory,
            settings: DEFAULT_WORKER_CONFIG.parse().unwrap(),
            command: vec![get_worker_path().into()],
            env_vars: Vec::new(),
        };
        builder.with_config(&format!("name = '{name}'")).with_recipe("trace", TRACE_RECIPE)
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Merges the TOML in `settings` into the worker's config.
    pub fn with_config(mut self, settings: &str) -> Self {
        merge_toml(&mut self.settings, settings);
        self
    }

    /// Removes a top-level key or table, such as `apm`, from the worker's config.
    pub fn without_config(mut self, key: &str) -> Self {
        self.settings.remove(key);
        self
    }

    pub fn with_recipe(self, name: &str, text: &str) -> Self {
        write_file(
            self.directory.join(format!("recipes/{name}.toml")),
            expand_host_placeholder(text, &self.directory),
        );
        self
    }

    pub fn env(mut self, name: &str, value: impl Into<OsString>) -> Self {
        self.env_vars.push((name.to_owned(), value.into()));
        self
    }

    /// Routes the worker's connections to the controller, but not to Redis, through `proxy`.
    pub fn with_proxy(self, proxy: &Proxy) -> Self {
        let token = read_text(self.fleet.path("controller-data/join.token"));
        let token =
            JoinToken { url: format!("https://{}", proxy.address), ..token.parse().unwrap() };
        write_file(self.directory.join("join.token"), token.encode().expose());
        self.with_config("join_token_file = 'join.token'")
    }

    /// Replaces the worker command, for example with `ip netns exec … fleetcap worker`.
    pub fn command<T: Into<OsString>>(mut self, arguments: impl IntoIterator<Item = T>) -> Self {
        self.command = arguments.into_iter().map(Into::into).collect();
        self
    }

    /// Starts the worker, and waits until the controller lists it as online.
    #[track_caller]
    pub fn start(self) -> Host<'a> {
        let host = self.prepare();
        host.start();
        host
    }

    /// Writes the host's files, and does not start its worker.
    pub fn prepare(self) -> Host<'a> {
        let Self { fleet, name, directory, settings, command: arguments, env_vars } = self;
        write_file(
            directory.join("worker.toml"),
            expand_host_placeholder(&settings.to_string(), &directory),
        );
        let mut command = fleet.build_command(&arguments[0]);
        command
            .args(&arguments[1..])
            .arg("--config")
            .arg(directory.join("worker.toml"))
            .envs(env_vars);
        let worker = Service::new(command, fleet.path(format!("logs/{name}.log")));
        Host { worker, name, fleet, directory }
    }
}

fn expand_host_placeholder(text: &str, directory: &Path) -> String {
    text.replace("@HOST@", directory.to_str().unwrap())
}

pub struct Host<'a> {
    pub worker: Service,
    pub name: String,
    pub fleet: &'a Fleet,
    directory: PathBuf,
}

/// One line of `steps.log`: a run of `step.sh`, or an event that the script logged.
#[derive(Debug, Clone)]
pub struct StepRun {
    /// Seconds on the boot clock, as returned by [`read_uptime`](super::read_uptime).
    pub at: f64,
    pub pid: u32,
    pub name: String,
}

impl Host<'_> {
    /// Starts the worker, and waits until the controller lists it as online. After a quick restart
    /// the host is still listed as online, so this returns immediately.
    #[track_caller]
    pub fn start(&self) {
        self.worker.start();
        let is_online = || self.fleet.get_listed_host(&self.name)["online"] == true;
        self.worker.wait_until(&format!("{} is online", self.name), is_online);
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.directory.join(name)
    }

    /// Builds the command `fleetcap-worker ARGUMENTS --config FILE` for this host.
    pub fn build_cli(&self, arguments: &str) -> Cli {
        self.fleet
            .build_program_cli(get_worker_path(), &format!("{arguments} --config"))
            .arg(self.path("worker.toml"))
    }

    pub fn write_recipe(&self, name: &str, text: &str) {
        write_file(
            self.path(format!("recipes/{name}.toml")),
            expand_host_placeholder(text, &self.directory),
        );
    }

    pub fn is_apm_on(&self) -> bool {
        self.path("apm.on").exists()
    }

    /// Makes `step.sh` run the shell `commands` instead of the default behaviour of `step`.
    pub fn override_step(&self, step: &str, commands: &str) {
        write_file(self.path(format!("{step}.sh")), commands);
    }

    /// Restores the default behaviour of `step`.
    pub fn reset_step(&self, step: &str) {
        fs::remove_file(self.path(format!("{step}.sh"))).unwrap();
    }

    /// Overrides `step` with `commands`, in which `gate` blocks until the returned file is dropped.
    pub fn gate_step(&self, step: &str, commands: &str) -> File {
        let gate = File::create(self.path(format!("{step}.gate"))).unwrap();
        gate.lock().unwrap();
        self.override_step(step, commands);
        gate
    }

    pub fn list_steps(&self) -> Vec<StepRun> {
        let parse_line = |line: &str| {
            let mut fields = line.strip_suffix('\n')?.splitn(3, ' ');
            let (at, pid) = (fields.next()?.parse().ok()?, fields.next()?.parse().ok()?);
            Some(StepRun { at, pid, name: fields.next()?.to_owned() })
        };
        read_text(self.path("steps.log")).split_inclusive('\n').filter_map(parse_line).collect()
    }

    /// Returns the names of the steps that have run, excluding probes.
    pub fn list_step_names(&self) -> Vec<String> {
        self.list_steps().into_iter().map(|step| step.name).filter(|name| name != "is_on").collect()
    }

    pub fn list_step_runs(&self, name: &str) -> Vec<StepRun> {
        self.list_steps().into_iter().filter(|step| step.name == name).collect()
    }

    /// Waits for the first run of step `name`. A step that reaches its gate logs `STEP-waits`.
    #[track_caller]
    pub fn wait_for_step(&self, name: &str) -> StepRun {
        wait_for_value(&format!("{} runs step {name}", self.name), || {
            self.list_step_runs(name).into_iter().next()
        })
    }

    /// Returns the capture directories that the worker has not removed yet.
    pub fn list_capture_directories(&self) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.path("data/captures")).into_iter().flatten().flatten();
        entries.map(|entry| entry.path()).collect()
    }

    /// Returns the PIDs of this host's live runners.
    pub fn list_runner_pids(&self) -> Vec<u32> {
        let pattern = format!(" internal run {}/", self.directory.display());
        let processes = self.fleet.list_processes().into_iter();
        processes
            .filter(|process| process.command_line.contains(&pattern))
            .map(|process| process.pid)
            .collect()
    }

    /// Waits until the host has exactly one runner, and returns its PID.
    #[track_caller]
    pub fn wait_for_runner(&self) -> u32 {
        wait_for_value("there is one runner", || <[u32; 1]>::try_from(self.list_runner_pids()).ok())
            [0]
    }

    /// Checks guarantee 1: the `on` step ran within `limit_secs` (the duration plus the stop
    /// timeout) after the `start` step. Returns the elapsed seconds.
    #[track_caller]
    pub fn assert_restored_within(&self, limit_secs: f64) -> f64 {
        let elapsed_secs = self.wait_for_step("on").at - self.wait_for_step("start").at;
        assert!(
            elapsed_secs < limit_secs + 1.0 + TIMING_TOLERANCE_SECS,
            "{} ran `on` after {elapsed_secs} s; the limit is {limit_secs} s",
            self.name
        );
        elapsed_secs
    }

    /// Waits until APM is on, and asserts that no trace, setup, step or runner remains.
    #[track_caller]
    pub fn assert_host_restored(&self) {
        wait_until("APM is on", || self.is_apm_on());
        wait_until("no runner is left", || self.list_runner_pids().is_empty());
        assert!(self.is_apm_on(), "APM went off again");
        for leftover in ["armed", "tracing"] {
            assert!(!self.path(leftover).exists(), "{} is still {leftover}", self.name);
        }
        let worker = format!("--config {}", self.path("worker.toml").display());
        wait_until("no process of the capture is left", || {
            self.list_processes().iter().all(|process| process.command_line.ends_with(&worker))
        });
    }

    /// Returns the host's worker, runners and steps, with their descendants.
    pub fn list_processes(&self) -> Vec<TrackedProcess> {
        let path_prefix = format!("{}/", self.directory.display());
        let belongs_to_host = |process: &TrackedProcess| {
            let directory = fs::read_link(format!("/proc/{}/cwd", process.pid)).unwrap_or_default();
            process.command_line.contains(&path_prefix) || directory.starts_with(&self.directory)
        };
        self.fleet.list_processes().into_iter().filter(belongs_to_host).collect()
    }

    /// Kills the worker and its runners. The worker is frozen first, so that it cannot react.
    pub fn kill_fleetcap(&self) {
        self.worker.freeze();
        self.list_runner_pids()
            .into_iter()
            .for_each(|runner| self.fleet.send_signal(runner, Signal::KILL));
        self.worker.kill();
        wait_until("the runners have exited", || self.list_runner_pids().is_empty());
    }

    /// Simulates a reboot, without starting the worker: kills every process and changes the boot ID
    /// in the files on disk. Unlike a real reboot, this does not reset the boot clock.
    pub fn simulate_reboot(&self) {
        self.kill_fleetcap();
        wait_until("every process of the host has exited", || {
            let remaining = self.list_processes();
            remaining.iter().for_each(|process| self.fleet.send_signal(process.pid, Signal::KILL));
            remaining.is_empty()
        });
        let boot_id = read_text("/proc/sys/kernel/random/boot_id");
        let journals =
            self.list_capture_directories().into_iter().map(|directory| directory.join("journal"));
        let journals =
            journals.chain(super::list_files_recursively(self.path("data/journal-backups")));
        for file in journals.chain([self.path("data/incarnation")]).filter(|file| file.exists()) {
            // Write in place, because a worker treats a replaced file as evidence of a clone.
            fs::write(&file, read_text(&file).replace(boot_id.trim(), "an-earlier-boot")).unwrap();
        }
    }
}
