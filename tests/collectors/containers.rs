//! Tests a .NET app in a Docker container with its own user, pids, filesystem and memory limit.

use crate::*;

/// A container with an empty image. The programs are mounted read-only from this machine.
pub struct Container<'a> {
    sandbox: &'a Sandbox,
    name: String,
    _client: Service,
}

impl<'a> Container<'a> {
    fn start(sandbox: &'a Sandbox, options: &str) -> Option<Self> {
        let (sdk, executable) = (find_cached_path("dotnet")?, Shop::build()?.get_executable());
        let options = format!(
            "--env=DOTNET_ROOT=/sdk/lib/dotnet --volume={}:/sdk:ro --volume={}:/app:ro {options}",
            sdk.display(),
            executable.parent()?.display()
        );
        Self::start_program(sandbox, &options, &["/app/shop"])
    }

    pub fn start_program(sandbox: &'a Sandbox, options: &str, command: &[&str]) -> Option<Self> {
        let ((), docker) = (require_root()?, find_program("docker")?);
        if sandbox.build_program_cli(&docker, "version").run().code != 0 {
            return skip_test("a Docker engine");
        }
        let name = format!("fleetcap-test-{}", fastrand::u32(..));
        write_file(sandbox.path("empty.tar"), [0; 1024]);
        sandbox.build_program_cli(&docker, &format!("import empty.tar {name}")).assert_success();
        let mut run_command = sandbox.build_command(docker);
        run_command.args(["run", "--rm", "-i", "--network=none", "--read-only", "--tmpfs=/tmp"]);
        run_command.args(["--user=65534:65534", "--name", &name]);
        for directory in ["/usr", "/lib", "/lib64"] {
            if std::path::Path::new(directory).exists() {
                run_command.arg(format!("--volume={directory}:{directory}:ro"));
            }
        }
        run_command.args(options.split_whitespace()).arg(&name).args(command);
        Some(Self { sandbox, _client: start_app(sandbox, run_command), name })
    }

    pub fn get_pid(&self) -> u32 {
        let inspect = format!("container inspect --format {{{{.State.Pid}}}} {}", self.name);
        self.sandbox
            .build_program_cli("docker", &inspect)
            .assert_success()
            .stdout
            .trim()
            .parse()
            .unwrap()
    }
}

impl Drop for Container<'_> {
    fn drop(&mut self) {
        for kind in ["container", "image"] {
            self.sandbox
                .build_program_cli("docker", &format!("{kind} rm --force {}", self.name))
                .run();
        }
    }
}

#[test]
fn unmodified_container_app_is_traced_and_dumped_by_container_name() {
    let Some(fleet) = Fleet::start() else { return };
    let Some(container) = Container::start(&fleet, "") else { return };
    let (name, pid) = (&container.name, container.get_pid());
    let _host = build_host_for_pid(&fleet, pid).start();

    let app = &fleet.get("/apps")[0]["apps"][0];
    assert_eq!((&app["name"], &app["details"]["container"]), (&json!("shop"), &json!(name)));
    let report = capture_cpu_time(&fleet, &format!("dotnet-cpu --app {name}"), pid);
    assert_hottest_function(&report, "BurnCpu");
    fleet
        .build_cli(&format!("capture dotnet-dump --on all --app {name} --set kind=mini --yes"))
        .assert_success();

    dotnet::assert_is_core_dump(&download_last_job(&fleet)[0]);
    assert_eq!(count_staging_directories(format!("/proc/{pid}/root/tmp")), 0);
}

#[test]
fn dump_and_heap_walk_are_rejected_near_memory_limit() {
    let Some(fleet) = Fleet::start() else { return };
    let Some(container) = Container::start(&fleet, "--memory=48m") else { return };
    let _host = build_host_for_pid(&fleet, container.get_pid()).start();

    for recipe in ["dotnet-dump", "dotnet-heap"] {
        let error = get_capture_error(
            fleet.build_cli(&format!("capture {recipe} --on all --app shop --for 0s --yes")),
        );
        assert_contains_all(error, &["headroom", "check_memory=false"]);
    }
    assert_eq!(count_staging_directories(format!("/proc/{}/root/tmp", container.get_pid())), 0);
}
