//! A simulated Windows server: `stand_ins/machine.py`, with the real worker installed on it.

use std::{
    collections::BTreeMap,
    fs,
    io::{BufRead, BufReader, Write},
    net::TcpStream,
    ops::Deref,
    path::{Path, PathBuf},
};

use fleetcap_test_support::*;

const WINDOWS_BUILD_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/target/windows");
/// The path contains a space, as `Program Files` does.
const INSTALL_DIRECTORY: &str = r"C:\fleet cap";
const BASE_WORKER_CONFIG: &str = r#"
name = "win-1"
join_token_file = "join.token"
env.INTELLITRACE_DIR = 'C:\tools\intellitrace'
env.INTELLITRACE_PROGRAM_ORDERS = 'C:\tools\orders.exe'
env.PERFVIEW_DIR = 'C:\tools\perfview'
env.VSPERF_DIR = 'C:\tools\vsperf'
"#;
pub const DATADOG_CLSID: &str = "{846F5F1C-F9AE-4B07-969E-05C26BC060D8}";
pub const MACHINE_VARIABLES_KEY: &str =
    r"HKLM\SYSTEM\CurrentControlSet\Control\Session Manager\Environment";
pub const DATADOG_PRESET_CONFIG: &str = "[apm]\npreset = 'datadog'\nsettle = '1s'";

pub struct WindowsServer {
    _machine: Service,
    port: u16,
    fleet: Fleet,
}

impl Deref for WindowsServer {
    type Target = Fleet;

    fn deref(&self) -> &Fleet {
        &self.fleet
    }
}

impl WindowsServer {
    /// Starts a server with Datadog enabled for all of IIS. Pool Shop has a process; Idle has none.
    pub fn start() -> Self {
        let server = Self::start_without_worker();
        server.install_worker(DATADOG_PRESET_CONFIG);
        server
    }

    pub fn start_without_worker() -> Self {
        let fleet = Fleet::start().unwrap();
        let mut machine = fleet.build_command("python3");
        machine
            .arg("-B")
            .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/windows/stand_ins/machine.py"));
        machine.arg(format!("{WINDOWS_BUILD_DIRECTORY}/machine")).arg(fleet.path("wine"));
        machine
            .arg(find_cached_path("powershell/bin/pwsh").unwrap())
            .envs(get_wine_variables(&fleet));
        let machine = fleet.start_service("machine", machine);
        let port = wait_for_value("the simulated machine writes its port", || {
            read_text(fleet.path("wine/drive_c/machine.port")).parse().ok()
        });
        let server = Self { _machine: machine, port, fleet };
        server.call_machine(json!(["boot"]));
        let profiler_variable = format!("COR_PROFILER={}", DATADOG_CLSID.to_lowercase());
        server.call_machine(json!([
            "install_agent",
            ["COR_ENABLE_PROFILING=1", profiler_variable, r"COR_PROFILER_PATH_64=C:\dd.dll"]
        ]));
        server.call_machine(json!(["add_pool", "Shop", {"apps": ["Store/", "Store/api"]}]));
        server.call_machine(json!(["add_pool", "Idle", {"busy": false}]));
        let program =
            format!("{WINDOWS_BUILD_DIRECTORY}/x86_64-pc-windows-gnu/debug/fleetcap-worker.exe");
        write_file(
            server.get_install_path("join.token"),
            read_text(server.path("controller-data/join.token")),
        );
        std::os::unix::fs::symlink(program, server.get_install_path("fleetcap-worker.exe"))
            .unwrap();
        write_file(server.get_install_path("worker-data/worker.log"), "");
        fs::hard_link(
            server.get_install_path("worker-data/worker.log"),
            server.path("logs/worker.log"),
        )
        .unwrap();
        server
    }

    /// Installs the worker with `settings` appended to the base config, and restarts the service.
    pub fn install_worker(&self, settings: &str) {
        write_file(self.get_install_path("worker.toml"), format!("{BASE_WORKER_CONFIG}{settings}"));
        self.build_worker_command("install").assert_success();
        wait_until("the host is online", || self.get_listed_host("win-1")["online"] == true);
    }

    /// Restarts the worker after a crash. Wine's service manager does not detect a dead service.
    #[must_use]
    pub fn start_console_worker(&self) -> RunningCommand {
        self.build_worker_command("").spawn()
    }

    pub fn get_install_path(&self, name: &str) -> PathBuf {
        self.path("wine/drive_c/fleet cap").join(name)
    }

    pub fn build_wine_command(&self, arguments: &str) -> Cli {
        let variables = get_wine_variables(self).into_iter();
        variables.fold(self.build_program_cli("wine", arguments), |cli, (name, value)| {
            cli.env(name, value)
        })
    }

    pub fn build_worker_command(&self, arguments: &str) -> Cli {
        let program =
            self.build_wine_command("").arg(format!(r"{INSTALL_DIRECTORY}\fleetcap-worker.exe"));
        let command = arguments.split_whitespace().fold(program, Cli::arg);
        command.arg("--config").arg(format!(r"{INSTALL_DIRECTORY}\worker.toml"))
    }

    /// Calls a method of `machine.py`. `call` is an array of the method name and its arguments.
    #[track_caller]
    pub fn call_machine(&self, call: Value) -> Value {
        let mut stream = TcpStream::connect(("127.0.0.1", self.port)).unwrap();
        stream.set_read_timeout(Some(WAIT_TIMEOUT)).unwrap();
        stream.write_all(format!("{call}\n").as_bytes()).unwrap();
        let reply = BufReader::new(stream).lines().next().unwrap().unwrap();
        let mut reply: Value = serde_json::from_str(&reply).unwrap();
        assert!(reply["error"].is_null(), "{call}: {}", reply["error"]);
        reply["value"].take()
    }

    pub fn get_machine_state(&self) -> Value {
        self.call_machine(json!(["state"]))
    }

    pub fn get_machine_events(&self) -> Value {
        self.call_machine(json!(["events"]))
    }

    /// Makes `call` fail or hang, according to `kind`, and clears the recorded calls and recycles.
    pub fn inject_fault(&self, call: &str, kind: &str) {
        self.call_machine(json!(["fault", call, kind]));
    }

    #[track_caller]
    pub fn assert_state_restored(&self, initial_state: &Value) {
        assert_eq!(initial_state["bugs"], json!([]));
        // The machine removes exited processes from its list asynchronously.
        wait_until("no process is left", || {
            self.get_machine_state()["processes"] == initial_state["processes"]
        });
        let current_state = self.get_machine_state();
        assert!(
            current_state == *initial_state,
            "expected {initial_state:#}\nactual {current_state:#}\nevents {}",
            self.get_machine_events()
        );
    }

    /// Returns the pids of worker processes whose command line contains `command_fragment`.
    pub fn find_worker_pids(&self, command_fragment: &str) -> Vec<u32> {
        let is_match = |process: &TrackedProcess| {
            process.command_line.contains("fleetcap-worker.exe")
                && process.command_line.contains(command_fragment)
        };
        self.list_processes().into_iter().filter(is_match).map(|process| process.pid).collect()
    }

    /// Kills the worker and its runners, so that none of them can react to another's exit.
    pub fn kill_fleetcap(&self) {
        let (worker, runners) =
            (self.find_worker_pids(" --config "), self.find_worker_pids(" internal run "));
        assert_eq!(worker.len(), 1);
        self.send_signal(worker[0], Signal::STOP);
        runners.into_iter().chain(worker).for_each(|pid| self.send_signal(pid, Signal::KILL));
        wait_until("every step has died with its runner", || self.find_worker_pids("").is_empty());
    }

    pub fn reboot(&self) {
        self.call_machine(json!(["power_off"]));
        self.call_machine(json!(["boot"]));
    }

    /// Runs `fleetcap capture` on this server to its end, and returns the job.
    #[track_caller]
    pub fn run_capture(&self, arguments: &str, expected_exit_code: i32) -> Value {
        let job = self.wait_for_job_end(&self.start_detached_job(&format!("{arguments} --on all")));
        self.assert_job_state(job, if expected_exit_code == 0 { "succeeded" } else { "failed" })
    }

    /// Stops a job, which must then succeed.
    #[track_caller]
    pub fn stop_and_assert_success(&self, id: &str) -> Value {
        self.build_cli(&format!("stop {id}")).run();
        self.assert_job_state(self.wait_for_job_end(id), "succeeded")
    }

    #[track_caller]
    pub fn assert_job_state(&self, job: Value, expected_state: &str) -> Value {
        let fetch_log =
            || self.build_cli(&format!("logs {}", as_text(&job["id"]))).run().get_combined_output();
        assert_eq!(job["state"], expected_state, "{job:#}\n{}", fetch_log());
        job
    }

    /// Downloads the files of `job`, and returns their text keyed by `STEP_DIRECTORY/FILE_NAME`.
    pub fn download_files(&self, job: &Value) -> BTreeMap<String, String> {
        let id = as_text(&job["id"]);
        self.build_cli(&format!("download {id} --out {id}")).assert_success();
        let format_file_key = |file: &Path| {
            format!(
                "{}/{}",
                file.parent().unwrap().file_name().unwrap().display(),
                file.file_name().unwrap().display()
            )
        };
        let files = assert_downloaded(&job["captures"][0], &self.path(id));
        files.iter().map(|file| (format_file_key(file), read_text(file))).collect()
    }

    /// For each call that a capture makes, kills all fleetcap processes just after the call takes
    /// effect, and asserts that recovery restores the initial state.
    pub fn assert_recovery_after_each_call(&self, arguments: &str) {
        let initial_state = self.get_machine_state();
        self.inject_fault("", "");
        self.run_capture(arguments, 0);
        let call_count = as_array(&self.get_machine_events()["calls"]).len();
        assert!(call_count >= 4);
        let mut workers = Vec::new();
        for call_index in 0..call_count {
            self.inject_fault(&call_index.to_string(), "hang");
            let id = self.start_detached_job(&format!("{arguments} --on all"));
            let blocked_call = wait_for_value("the call is reached", || {
                self.get_machine_events()["stuck"].as_str().map(String::from)
            });
            println!("crashing in call {call_index}, {blocked_call}");
            self.kill_fleetcap();
            self.build_worker_command("recover --wait 100s").assert_success();
            self.assert_state_restored(&initial_state);
            workers.push(self.start_console_worker());
            let apm = self.wait_for_job_end(&id)["captures"][0]["apm"].clone();
            assert!(apm == "restored" || apm == "untouched", "{apm}");
        }
    }
}

/// Returns the JSON text of the only capture of `job`.
pub fn format_capture_json(job: &Value) -> String {
    job["captures"][0].to_string()
}

pub fn get_wine_variables(sandbox: &Sandbox) -> [(&'static str, String); 3] {
    let dll_overrides = "mscoree=;mshtml=;powershell.exe,icacls.exe,shutdown.exe=n";
    [
        ("WINEPREFIX", sandbox.path("wine").display().to_string()),
        ("WINEDEBUG", "-all".into()),
        ("WINEDLLOVERRIDES", dll_overrides.into()),
    ]
}
