//! Tests the `cpu` recipe. `go tool pprof` reads its files. The sampler's own tests check accuracy.

use std::path::Path;

use crate::*;

const BUSY_LOOP: &str = "while :; do :; done";
/// Runs a command as this user, but without capabilities.
const WITHOUT_CAPABILITIES: &str = "--bounding-set=-all --inh-caps=-all";

/// Returns `role` with a suffix, so that no other process on this machine has the name.
fn create_shell_alias(sandbox: &Sandbox, role: &str) -> String {
    let name = format!("{role}{:06x}", fastrand::u32(..1 << 24));
    std::os::unix::fs::symlink("/bin/sh", sandbox.path(&name)).unwrap();
    name
}

fn start_script(sandbox: &Sandbox, shell: &str, script: &str) -> Service {
    let mut command = sandbox.build_command(sandbox.path(shell));
    command.arg("-c").arg(format!("echo ready; {script}"));
    start_app(sandbox, command)
}

/// Waits until `pid` has used 0.3 s more of CPU time, which includes that of its reaped children.
fn wait_for_cpu_time(pid: u32) {
    let read_ticks = || -> u64 {
        let stat = read_text(format!("/proc/{pid}/stat"));
        let fields = stat.rsplit_once(") ").unwrap().1.split(' ');
        fields.skip(11).take(4).map(|ticks| ticks.parse::<u64>().unwrap()).sum()
    };
    let start_ticks = read_ticks();
    wait_until("the app has used CPU time", || read_ticks() >= start_ticks + 30);
}

fn read_profile(sandbox: &Sandbox, path: &Path) -> Option<String> {
    let pprof = sandbox.build_program_cli(find_program("go")?, "tool pprof -raw -symbolize=none");
    Some(pprof.arg(path).assert_success().stdout)
}

fn read_downloaded_profiles(fleet: &Fleet) -> Option<Vec<String>> {
    let files = download_last_job(fleet);
    let profiles = files.iter().filter(|path| path.extension() == Some("pprof".as_ref()));
    profiles.map(|path| read_profile(fleet, path)).collect()
}

/// Starts the collector through the command `wrapper`, and waits until it samples `pid`.
fn start_collector(sandbox: &Sandbox, wrapper: &str, options: &str, pid: u32) -> RunningCommand {
    let start_time = fleetcap_worker::os::find_process_id(pid).unwrap().started;
    let variables = format!(
        "FLEETCAP_WORK=home FLEETCAP_OUT=out FLEETCAP_CAPTURE=1 FLEETCAP_APP=app FLEETCAP_PID={pid} \
         FLEETCAP_PID_STARTED={start_time} {wrapper}"
    );
    let command = sandbox.build_program_cli("env", &variables).arg(get_cli_path());
    let arguments = format!("internal collect cpu {options}");
    let mut collector = arguments.split_whitespace().fold(command, Cli::arg).spawn();
    collector.wait_for_output("the collector is ready");
    collector
}

/// Returns the collector's output and its profile.
fn stop_collector(sandbox: &Sandbox, mut collector: RunningCommand) -> Option<(Output, String)> {
    collector.send_signal(Signal::INT);
    let output = collector.assert_exit_code(0);
    Some((output, read_profile(sandbox, &sandbox.path("home/profile-001.pprof"))?))
}

#[test]
fn process_tree_is_one_capture_without_children_outside_policy() {
    let (Some(()), Some(fleet)) = (require_perf_access(), Fleet::start()) else { return };
    let [server, child, denied] =
        ["server", "child", "denied"].map(|role| create_shell_alias(&fleet, role));
    let work = "-c 'i=0; while [ $i -lt 30000 ]; do i=$((i + 1)); done'";
    let script = format!(
        "for i in $(seq 70); do ./{server} -c 'read line' <&3 & done 3<&0
         while :; do ./{child} {work}; ./{denied} {work}; done"
    );
    let app = start_script(&fleet, &server, &script);
    wait_for_cpu_time(app.pid());
    let policy = format!("apps = ['{server}', '{child}']");
    let _host = fleet.build_host("web-1").with_config(&policy).start();
    let job = start_long_capture(&fleet, &format!("cpu --app {server}"));

    for commands in [&["snapshot"][..], &["pause", "resume"], &["stop", "wait"]] {
        (0..2).for_each(|_| wait_for_cpu_time(app.pid()));
        commands.iter().for_each(|command| _ = fleet.build_cli(command).arg(&job).assert_success());
    }

    let captures = &fleet.get_job(&job)["captures"];
    assert_eq!(as_array(captures).len(), 1);
    let Some(profiles) = read_downloaded_profiles(&fleet) else { return };
    assert_eq!(profiles.len(), 3);
    for profile in profiles {
        assert_contains_all(&profile, &["cpu/nanoseconds", &format!("process:[{child}]")]);
        assert!(!profile.contains(&denied), "{profile}");
    }
}

#[test]
fn capture_without_app_samples_allowed_processes_including_new_ones() {
    let (Some(()), Some(fleet)) = (require_perf_access(), Fleet::start()) else { return };
    let [early, late, denied] =
        ["early", "late", "denied"].map(|role| create_shell_alias(&fleet, role));
    let apps = [&early, &denied].map(|name| start_script(&fleet, name, BUSY_LOOP));
    let policy = format!("apps = ['{early}', '{late}']");
    let _host = fleet.build_host("web-1").with_config(&policy).start();
    let job = start_long_capture(&fleet, "cpu");
    wait_for_cpu_time(apps[0].pid());
    let late_app = start_script(&fleet, &late, BUSY_LOOP);

    let mut text = String::new();
    wait_until("the new process has been sampled", || {
        wait_for_cpu_time(late_app.pid());
        fleet.build_cli("snapshot").arg(&job).assert_success();
        let Some(profiles) = read_downloaded_profiles(&fleet) else { return true };
        text = profiles.concat();
        text.contains(&late)
    });

    assert!(text.contains(&early) && !text.contains(&denied), "{text}");
}

#[test]
fn excluded_program_with_same_command_name_is_not_sampled_after_pause() {
    let (Some(()), Some(fleet)) = (require_perf_access(), Fleet::start()) else { return };
    // The kernel truncates both names to the same 15 bytes.
    let [allowed, denied] = ["allowed", "denied"]
        .map(|role| create_shell_alias(&fleet, &format!("long-shell-name-{role}")));
    let script = format!(
        "until [ -e trigger ]; do :; done; exec ./{denied} -c 'echo replaced; {BUSY_LOOP}'"
    );
    let app = start_script(&fleet, &allowed, &script);
    let _host = fleet.build_host("web-1").with_config(&format!("apps = ['{allowed}']")).start();
    let job = start_long_capture(&fleet, &format!("cpu --app {allowed}"));
    wait_for_cpu_time(app.pid());
    fleet.build_cli("pause").arg(&job).assert_success();

    write_file(fleet.path("trigger"), "");
    wait_until("the app has executed the other program", || app.log().contains("replaced"));
    fleet.build_cli("resume").arg(&job).run();
    wait_for_cpu_time(app.pid());
    fleet.build_cli("stop").arg(&job).run();

    fleet.wait_for_job_end(&job);
    let Some(profiles) = read_downloaded_profiles(&fleet) else { return };
    assert!(profiles[0].contains(&allowed), "{profiles:?}");
    assert!(!profiles[1..].concat().contains("process:["), "{profiles:?}");
}

#[test]
fn flight_recorder_saves_samples_that_report_ranks() {
    let (Some(()), Some(fleet)) = (require_perf_access(), Fleet::start()) else { return };
    let name = create_shell_alias(&fleet, "app");
    let app = start_script(&fleet, &name, BUSY_LOOP);
    let _host = build_host_for_pid(&fleet, app.pid()).start();
    let arguments =
        format!("recorder set always cpu --on all --app {name} --keep 1h --set rate=19");
    fleet.build_cli(&arguments).assert_success();
    wait_until("the recorder is recording", || fleet.get("/recorders")[0]["recording"] == 1);
    wait_for_cpu_time(app.pid());

    let saved = fleet.build_cli("recorder snapshot always").run_json();

    let report = fleet.build_cli(&format!("report {}", as_text(&saved["id"]))).run_json();
    assert_eq!(report["processes"][0]["pid"], app.pid(), "{report:#}");
    assert!(report["samples"].as_u64() > Some(0), "{report:#}");
}

#[test]
fn program_in_other_namespaces_is_read_from_its_own_root() {
    let (Some(()), Some(())) = (require_perf_access(), require_privileges()) else { return };
    let sandbox = Sandbox::new();
    write_file(sandbox.path("private/empty"), "");
    let mut command = sandbox.build_command("unshare");
    command.args(["--mount", "--pid", "--kill-child", "sh", "-ec"]).arg(format!(
        "mount -t tmpfs none private; cp $(ldd /bin/sh | grep -o '/[^ ]*/libc[.][^ ]*') private
         LD_LIBRARY_PATH=$PWD/private exec sh -c 'echo ready; {BUSY_LOOP}'"
    ));
    let app = start_app(&sandbox, command);
    let processes = sandbox.list_processes();
    let pid = processes.iter().find(|process| process.parent_pid == app.pid()).unwrap().pid;

    // Without `CAP_SYS_ADMIN`, as in the worker's container, `map_files` cannot be opened.
    let capabilities = "setpriv --bounding-set=-sys_admin,-checkpoint_restore --inh-caps=-all";
    let collector = start_collector(&sandbox, capabilities, "", pid);
    wait_for_cpu_time(pid);

    let Some((_, profile)) = stop_collector(&sandbox, collector) else { return };
    assert_contains_all(profile, &["/private/libc.", "__libc_start_main", "tid:[1]"]);
}

#[test]
fn frozen_or_killed_collector_does_not_stall_app() {
    let (Some(()), sandbox) = (require_perf_access(), Sandbox::new()) else { return };
    let app = start_script(&sandbox, &create_shell_alias(&sandbox, "app"), BUSY_LOOP);
    let options = "--rate 1000 --off-cpu true --page-faults true";

    let mut collector = start_collector(&sandbox, "", options, app.pid());
    collector.send_signal(Signal::STOP);
    wait_for_cpu_time(app.pid());
    collector.send_signal(Signal::CONT);
    wait_for_cpu_time(app.pid());
    let Some((output, profile)) = stop_collector(&sandbox, collector) else { return };
    output.assert_output_contains(&["samples were lost"]);
    assert!(profile.contains("lost_samples=") && !profile.contains("lost_samples=0"), "{profile}");

    start_collector(&sandbox, "", options, app.pid()).send_signal(Signal::KILL);
    wait_for_cpu_time(app.pid());
}

#[test]
fn too_few_descriptors_give_partial_profile_with_warning() {
    let (Some(()), sandbox) = (require_perf_access(), Sandbox::new()) else { return };
    let mut python = sandbox.build_command("python3");
    python.arg("-c").arg(
        "import threading\n\
         for _ in range(199): threading.Thread(target=threading.Event().wait).start()\n\
         print('ready', flush=True)\n\
         while True: pass",
    );
    let app = start_app(&sandbox, python);
    let limit = 100 + 10 * read_text("/proc/cpuinfo").matches("processor\t").count();

    let collector = start_collector(&sandbox, &format!("prlimit --nofile={limit}"), "", app.pid());
    wait_for_cpu_time(app.pid());

    let Some((output, profile)) = stop_collector(&sandbox, collector) else { return };
    output.assert_output_contains(&["of 200 threads", "LimitNOFILE"]);
    assert_contains_all(profile, &["of 200 threads", "PyEval_EvalCode"]);
}

#[test]
fn unprivileged_collector_samples_user_space_and_reports_what_is_missing() {
    let (Some(()), Some(())) = (require_perf_access(), require_root()) else { return };
    if read_text("/proc/sys/kernel/perf_event_paranoid").trim() != "2" {
        return skip_test("kernel.perf_event_paranoid = 2").unwrap_or(());
    }
    let sandbox = Sandbox::new();
    let mut command = sandbox.build_command("setpriv");
    command.args(WITHOUT_CAPABILITIES.split(' '));
    command.args(["sh", "-c", &format!("echo ready; {BUSY_LOOP}")]);
    let app = start_app(&sandbox, command);

    let wrapper = format!("setpriv {WITHOUT_CAPABILITIES}");
    let collector = start_collector(&sandbox, &wrapper, "--off-cpu true", app.pid());
    wait_for_cpu_time(app.pid());

    let Some((output, profile)) = stop_collector(&sandbox, collector) else { return };
    output.assert_output_contains(&["off-CPU stacks require CAP_PERFMON"]);
    assert_contains_all(profile, &["__libc_start_main", "kernel_frames=false"]);
    assert_contains_all(
        read_text(sandbox.path("home/observations-001.jsonl")),
        &["CPU time in the kernel"],
    );
}

#[test]
fn doctor_names_seccomp_filter_that_denies_sampler() {
    let (Some(()), Some(fleet)) = (require_perf_access(), Fleet::start()) else { return };
    let host = fleet.build_host("web-1").prepare();
    let source = get_app_source_path("seccomp/deny_perf_events.c");
    fleet.build_program_cli("cc", "-o deny").arg(source).assert_success();
    let check_sampler = |wrapper: PathBuf| {
        let doctor = fleet.build_program_cli(wrapper, "").arg(get_cli_path());
        let doctor =
            doctor.arg("doctor").arg("--json").arg("--config").arg(host.path("worker.toml"));
        find_item(&doctor.run().parse_json(), "check", "CPU sampler").unwrap().clone()
    };

    assert_eq!(check_sampler("env".into())["severity"], "ok");
    let result = check_sampler(fleet.path("deny"));
    assert_eq!(result["severity"], "warning");
    assert_contains_all(as_text(&result["message"]), &["seccomp", "PERFMON"]);
}
