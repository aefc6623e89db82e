//! Builds and runs the programs in `tests/programs`, and samples them.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, BufRead, BufReader, Write},
    path::{Path, PathBuf},
    process::{Child, ChildStdout, Command, Stdio},
    sync::Arc,
};

use fleetcap_sampler::{Config, ProcessInspector, ProcessOrigin, Sampler};
use tempfile::TempDir;

use crate::profile::Profile;

pub const DEFAULT_CONFIG: Config =
    Config { rate_hz: std::num::NonZeroU32::new(99).unwrap(), off_cpu: false, page_faults: false };

/// The inspector denies a program with this name.
pub const DENIED_NAME: &str = "denied";

pub struct Program {
    pub directory: TempDir,
    pub path: PathBuf,
}

impl Program {
    /// Builds `workloads.c`, without frame pointers unless `flags` enables them.
    pub fn build_c(flags: &[&str]) -> Self {
        Self::build(|path| {
            let mut command = Command::new("cc");
            command.args(["-O2", "-fomit-frame-pointer", "-Wl,--build-id", "-o"]).arg(path);
            command.args(flags).args(["workloads.c", "-lz", "-lcrypto", "-pthread"]);
            command
        })
    }

    pub fn build_stripped_go() -> Self {
        Self::build(|path| {
            let mut command = Command::new("go");
            command.args(["build", "-ldflags=-s -w", "-o"]).arg(path).arg("workload.go");
            command
        })
    }

    fn build(create_command: impl FnOnce(&Path) -> Command) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("workload");
        let sources = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/programs");
        run_command(create_command(&path).current_dir(sources));
        Self { directory, path }
    }

    /// Runs `script` in the program's directory. Files that will be executed are written by another
    /// process, because a concurrent fork would inherit a descriptor of this one.
    pub fn run_script(&self, script: &str) -> String {
        run_command(Command::new("sh").args(["-ec", script]).current_dir(&self.directory))
    }

    /// Returns when the workload is waiting for `Workload::run`.
    pub fn start(&self, arguments: &str) -> Workload {
        let mut command = Command::new(&self.path);
        command.args(arguments.split(' ')).current_dir(&self.directory);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let output = BufReader::new(child.stdout.take().unwrap());
        let mut workload = Workload { child, output };
        assert_eq!(workload.read_line(), "ready");
        workload
    }
}

fn run_command(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// The value that the workload measured for each function.
pub type Measurements = BTreeMap<String, f64>;

pub struct Workload {
    pub child: Child,
    output: BufReader<ChildStdout>,
}

impl Workload {
    pub fn start_sampler(&self, config: Config) -> Sampler {
        Sampler::start(config, Arc::new(Inspector { pid: self.child.id() }), open_file).unwrap()
    }

    /// Runs the workload, and a program that it executes, until the first `done`.
    pub fn run(&mut self) -> Measurements {
        let mut measurements = Measurements::new();
        let mut line = "ready".to_owned();
        while line != "done" {
            match line.split_once(' ') {
                Some((name, value)) => _ = measurements.insert(name.into(), value.parse().unwrap()),
                None => self.child.stdin.as_ref().unwrap().write_all(b"\n").unwrap(),
            }
            line = self.read_line();
        }
        measurements
    }

    pub fn record_profile(&mut self, config: Config) -> (Profile, Measurements) {
        let sampler = self.start_sampler(config);
        let measurements = self.run();
        (Profile::from_recording(sampler.take_recording().unwrap()), measurements)
    }

    fn read_line(&mut self) -> String {
        let mut line = String::new();
        assert_ne!(self.output.read_line(&mut line).unwrap(), 0, "the workload has exited");
        line.trim_end().to_owned()
    }
}

impl Drop for Workload {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Allows one process and its descendants.
struct Inspector {
    pid: u32,
}

impl ProcessInspector for Inspector {
    fn list_processes(&self) -> Vec<(u32, String)> {
        let name = fs::read_to_string(format!("/proc/{}/comm", self.pid)).ok();
        let name = name.map(|name| name.trim_end().to_owned()).filter(|name| name != DENIED_NAME);
        name.map(|name| (self.pid, name)).into_iter().collect()
    }

    fn identify_process(&self, _: u32, origin: &ProcessOrigin, _: u32) -> Option<String> {
        let (ProcessOrigin::Fork(name) | ProcessOrigin::Exec(name)) = origin;
        (name != DENIED_NAME).then(|| name.clone())
    }
}

/// Overlays the root file system with the working directory of `pid`.
pub fn open_file(pid: u32, path: &Path) -> io::Result<File> {
    File::open(format!("/proc/{pid}/cwd{}", path.display())).or_else(|_| File::open(path))
}
