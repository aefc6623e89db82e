//! Compiles and runs the C# programs in `tests/apps/dotnet`.

use std::{
    cell::Cell,
    fs::{self, File},
    path::Path,
};

use fleetcap_protocol::model::Digest;

use crate::*;

pub struct DotnetProgram {
    pub dotnet_root: PathBuf,
    pub assembly: PathBuf,
}

/// A running `Scenarios.cs`, or a program that takes requests in the same way.
pub struct ScenarioApp<'a> {
    pub service: Service,
    sandbox: &'a Sandbox,
    request_count: Cell<u32>,
}

/// A running collector, with a work directory of its own.
pub struct Collector<'a> {
    pub process: RunningCommand,
    pub directory: PathBuf,
    sandbox: &'a Sandbox,
}

impl DotnetProgram {
    /// Compiles `NAME.cs` once for each version of its source. `None` means that the test was skipped.
    pub fn compile(name: &str, libraries: &[PathBuf]) -> Option<Self> {
        Self::compile_for_runtime(name, libraries, 10)
    }

    /// Like `compile`, for .NET `major_version`, which is 8 or 10.
    pub fn compile_for_runtime(
        name: &str,
        libraries: &[PathBuf],
        major_version: u32,
    ) -> Option<Self> {
        let tool = if major_version == 8 { "dotnet8" } else { "dotnet" };
        let dotnet_root = find_cached_path(&format!("{tool}/lib/dotnet"))?;
        let source_path = get_app_source_path(&format!("dotnet/{name}.cs"));
        let source = read_text(&source_path);
        let version = Digest::from_content(source.as_bytes());
        let directory =
            Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{name}-{tool}-{version:.12}"));
        fs::create_dir_all(&directory).unwrap();
        let lock = File::create(directory.join("lock")).unwrap();
        lock.lock().unwrap();
        let assembly = directory.join(format!("{name}.dll"));
        let config_path = assembly.with_extension("runtimeconfig.json");
        if !config_path.exists() {
            let mut frameworks = vec!["Microsoft.NETCore.App"];
            frameworks.extend(source.contains("AspNetCore").then_some("Microsoft.AspNetCore.App"));
            let list_pack =
                |name| list_files_recursively(dotnet_root.join(format!("packs/{name}.Ref")));
            let framework: Vec<_> = frameworks.iter().flat_map(list_pack).collect();
            let is_reference = |path: &&PathBuf| {
                path.extension() == Some("dll".as_ref()) && path.iter().any(|part| part == "ref")
            };
            let references = framework.iter().filter(is_reference).chain(libraries);
            let output = Command::new(dotnet_root.join("dotnet"))
                .env("DOTNET_SYSTEM_GLOBALIZATION_INVARIANT", "1")
                .arg(find_file(&dotnet_root.join("sdk"), "Roslyn/bincore/csc.dll"))
                .arg(format!("-out:{}", assembly.display()))
                .args(references.map(|path| format!("-reference:{}", path.display())))
                .arg(source_path)
                .output()
                .unwrap();
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
            for library in libraries {
                fs::copy(library, directory.join(library.file_name().unwrap())).unwrap();
            }
            let framework =
                json!({"name": frameworks.last(), "version": format!("{major_version}.0.0")});
            write_file(
                config_path,
                json!({"runtimeOptions": {"framework": framework}}).to_string(),
            );
        }
        Some(Self { dotnet_root, assembly })
    }

    pub fn build_command(&self, sandbox: &Sandbox) -> Command {
        let mut command = build_dotnet_command(sandbox, self.dotnet_root.join("dotnet"));
        command.arg(&self.assembly);
        command
    }

    /// Runs the program to its end, and returns its stdout.
    #[track_caller]
    pub fn run_with_arguments(&self, sandbox: &Sandbox, arguments: &[&Path]) -> String {
        let output = self.build_command(sandbox).args(arguments).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }
}

/// The diagnostics socket outlives the process, so `TMPDIR` is in the sandbox.
pub fn build_dotnet_command(sandbox: &Sandbox, program: PathBuf) -> Command {
    let mut command = sandbox.build_command(program);
    command.env("TMPDIR", sandbox.path("home")).env("DOTNET_SYSTEM_GLOBALIZATION_INVARIANT", "1");
    command
}

#[track_caller]
pub fn find_file(directory: &Path, suffix: &str) -> PathBuf {
    let found = list_files_recursively(directory).into_iter().find(|path| path.ends_with(suffix));
    found.unwrap_or_else(|| panic!("{} has no {suffix}", directory.display()))
}

impl<'a> ScenarioApp<'a> {
    /// `None` means that the test was skipped.
    pub fn start(sandbox: &'a Sandbox) -> Option<Self> {
        let command = DotnetProgram::compile("Scenarios", &[])?.build_command(sandbox);
        Some(Self::from_command(sandbox, command))
    }

    /// Starts the program `name` on .NET `major_version`. `None` means that the test was skipped.
    pub fn start_program(sandbox: &'a Sandbox, name: &str, major_version: u32) -> Option<Self> {
        let program = DotnetProgram::compile_for_runtime(name, &[], major_version)?;
        Some(Self::from_command(sandbox, program.build_command(sandbox)))
    }

    /// Returns the number on the last line of the app's output that starts with `key`.
    #[track_caller]
    pub fn read_number(&self, key: &str) -> f64 {
        let log = self.service.log();
        let value = log.lines().rev().find_map(|line| line.strip_prefix(key)?.strip_prefix(' '));
        value.unwrap_or_else(|| panic!("the app did not print `{key}`: {log}")).parse().unwrap()
    }

    pub fn from_command(sandbox: &'a Sandbox, command: Command) -> Self {
        Self { service: start_app(sandbox, command), sandbox, request_count: Cell::new(0) }
    }

    pub fn run_workload(&self, name: &str) {
        let expected = format!("done {}\n", self.start_workload(name));
        self.service.wait_until(&expected, || self.service.log().contains(&expected));
    }

    /// Returns the index of the request, without waiting for the workload.
    pub fn start_workload(&self, name: &str) -> u32 {
        self.request_count.update(|count| count + 1);
        let index = self.request_count.get();
        write_file(self.sandbox.path(format!("request-{index}")), name);
        index
    }

    /// `events` is the value of `--events`, and can be followed by other options.
    pub fn start_trace(&self, events: &str) -> Collector<'a> {
        self.start_collector(&format!("dotnet --buffer-mib 64 --events {events}"))
    }

    /// Returns after the first walk.
    pub fn start_heap_walk(&self) -> Collector<'a> {
        self.start_collector("dotnet-heap --buffer-mib 256 --check-memory false")
    }

    fn start_collector(&self, arguments: &str) -> Collector<'a> {
        let directory = self.sandbox.path(format!("work-{}", fastrand::u32(..)));
        fs::create_dir(&directory).unwrap();
        let command = build_collector_command(self.sandbox, arguments, self.service.pid());
        let mut process = command.env("FLEETCAP_WORK", &directory).spawn();
        process.wait_for_output("ready");
        Collector { process, directory, sandbox: self.sandbox }
    }
}

impl Collector<'_> {
    /// `action` is `pause` or `resume`.
    pub fn request_action(&self, action: &str) {
        let command =
            build_collector_command(self.sandbox, &format!("ask {action}"), self.process.pid());
        command.env("FLEETCAP_WORK", &self.directory).assert_success();
    }

    pub fn stop_and_list_traces(mut self) -> Vec<PathBuf> {
        self.process.send_signal(Signal::INT);
        self.process.assert_exit_code(0);
        let mut traces = list_files_recursively(&self.directory);
        traces.retain(|path| path.extension() == Some("nettrace".as_ref()));
        traces
    }

    pub fn stop_and_report(self) -> Value {
        let command = self.sandbox.build_fleetcap_cli("report");
        let directory = self.directory.clone();
        self.stop_and_list_traces();
        command.arg(directory).run_json()
    }
}
