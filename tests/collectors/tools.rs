//! Tests the perf, JFR, py-spy, pprof and tcpdump recipes.

use std::{
    env, fs,
    net::UdpSocket,
    os::unix::fs::{PermissionsExt, chown},
};

use crate::*;

fn start_go_app(sandbox: &Sandbox) -> Option<Service> {
    Some(start_app(sandbox, sandbox.build_command(build_go_program(sandbox, "gate")?)))
}

pub fn build_go_program(sandbox: &Sandbox, name: &str) -> Option<PathBuf> {
    let build = sandbox
        .build_program_cli(find_program("go")?, &format!("build -o {name}"))
        .arg(get_app_source_path(&format!("{name}/{name}.go")));
    let cache = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join("go");
    build.env("GOCACHE", cache).env("CGO_ENABLED", "0").assert_success();
    Some(sandbox.path(name))
}

fn start_python_app(sandbox: &Sandbox) -> Option<(Service, String)> {
    let tools = find_cached_path("py-spy/bin")?;
    let mut python = sandbox.build_command(tools.join("python3"));
    python.arg(get_app_source_path("web/web.py"));
    Some((start_app(sandbox, python), format!("{}:{}", tools.display(), env::var("PATH").unwrap())))
}

/// Starts a JVM as another user, who owns the sandbox's `java` directory, mounted as `/tmp`.
fn start_java_app(sandbox: &Sandbox, options: &str) -> Option<Service> {
    const NOBODY: u32 = 65534;
    let ((), javac) = (require_privileges()?, find_program("javac")?);
    sandbox
        .build_program_cli(javac, "-d java")
        .arg(get_app_source_path("cart/Cart.java"))
        .assert_success();
    chown(sandbox.path("java"), Some(NOBODY), Some(NOBODY)).unwrap();
    fs::set_permissions(sandbox.path("java/Cart.class"), PermissionsExt::from_mode(0o644)).unwrap();
    let mut java = sandbox.build_command("unshare");
    java.args(["--mount", "sh", "-c"]).env("TMPDIR", "/tmp").env("API_KEY", "hunter2").arg(
        format!(
            "mount --bind java /tmp && cd /tmp && exec setpriv --reuid {NOBODY} --regid {NOBODY} \
             --clear-groups java {options} Cart"
        ),
    );
    Some(start_app(sandbox, java))
}

#[test]
fn perf_reports_hottest_native_function() {
    let Some(fleet) = require_perf_access().and_then(|()| Fleet::start()) else { return };
    let Some(app) = start_go_app(&fleet) else { return };
    let _host = build_host_for_pid(&fleet, app.pid()).start();

    assert_hottest_function(
        &capture_cpu_time(&fleet, "perf --app gate", app.pid()),
        "main.burnCPU",
    );

    assert!(download_last_job(&fleet).iter().any(|file| file.ends_with("cpu-001.perf.data")));
    fleet
        .build_cli("capture perf --on all --app gate --for 0s --set call_graph=dwarf")
        .assert_success();
    let [text] = &download_last_job(&fleet)[..] else {
        panic!("expected only the text file; raw copies of the app's stacks must not be uploaded")
    };
    assert!(text.ends_with("cpu-001.perf.txt"));
}

#[test]
fn py_spy_reports_hottest_function_or_install_hint() {
    let (Some(()), Some(fleet)) = (require_root(), Fleet::start()) else { return };
    let Some((app, path)) = start_python_app(&fleet) else { return };
    let _host = build_host_for_pid(&fleet, app.pid()).env("PATH", path).start();

    assert_hottest_function(
        &capture_cpu_time(&fleet, "py-spy --app web.py", app.pid()),
        "burn_cpu",
    );
    fleet.build_cli("capture py-spy --on all --app web.py --for 0s").assert_success();

    let py_spy_collector = build_collector_command(
        &fleet,
        "py-spy --rate 1 --idle false --subprocesses false",
        app.pid(),
    );
    py_spy_collector
        .env("PATH", "/usr/bin")
        .assert_exit_code(1)
        .assert_output_contains(&["pip install py-spy"]);
}

#[test]
fn pprof_discovers_port_and_accepts_only_loopback_profiles() {
    let Some(fleet) = Fleet::start() else { return };
    let Some(app) = start_go_app(&fleet) else { return };
    let _host = build_host_for_pid(&fleet, app.pid()).start();

    let report = capture_cpu_time(&fleet, "pprof --app gate", app.pid());
    assert_hottest_function(&report, "main.burnCPU");
    assert!(report["heap_snapshots"].as_u64() >= Some(2), "{report:#}");

    let capture_from_address = |address: &str| {
        fleet.build_cli(&format!("capture pprof --on all --for 0s --set address={address}"))
    };
    capture_from_address(app.log().trim().strip_prefix("ready ").unwrap()).assert_success();
    let unrelated_address = fleet.metrics_port.to_string();
    assert_contains_all(
        get_capture_error(capture_from_address(&unrelated_address)),
        &["no profile"],
    );
    assert_contains_all(
        get_capture_error(capture_from_address(&unrelated_address).arg("--app=gate")),
        &["does not listen"],
    );
    let wildcard_address = format!("0.0.0.0:{}", fleet.metrics_port.number);
    assert_contains_all(
        get_capture_error(capture_from_address(&wildcard_address)),
        &["not a loopback address"],
    );
}

#[test]
fn jfr_records_other_users_jvm_without_secrets() {
    let Some(fleet) = Fleet::start() else { return };
    let Some(app) = start_java_app(&fleet, "-Dkey=hunter2") else { return };
    let _host = build_host_for_pid(&fleet, app.pid()).start();

    assert_hottest_function(&capture_cpu_time(&fleet, "jfr --app java", app.pid()), "Cart.burnCpu");

    assert!(download_last_job(&fleet).iter().all(|file| !read_text(file).contains("hunter2")));
    assert_eq!(count_staging_directories(fleet.path("java")), 0);
}

#[test]
fn crash_recovery_stops_only_fleetcap_jfr_recording() {
    let Some(fleet) = Fleet::start() else { return };
    let Some(app) = start_java_app(&fleet, "-XX:StartFlightRecording=name=own") else { return };
    let host = build_host_for_pid(&fleet, app.pid()).start();
    let check = format!("--mount --target {0} jcmd {0} JFR.check", app.pid());
    let list_recordings = || fleet.build_program_cli("nsenter", &check).assert_success().stdout;
    let job = start_long_capture(&fleet, "jfr --app java");
    assert_contains_all(list_recordings(), &["name=own", "name=fleetcap-", "duration="]);

    kill_runner_and_collectors(&host);

    assert_eq!(fleet.wait_for_job_end(&job)["state"], "failed");
    let left = list_recordings();
    assert!(left.contains("name=own") && !left.contains("fleetcap-"), "{left}");
    assert_eq!(count_staging_directories(fleet.path("java")), 0);
}

#[test]
fn non_jvm_named_java_is_not_signaled() {
    let sandbox = Sandbox::new();
    let app = sandbox.start_idle_app("java");

    let jfr_collector =
        build_collector_command(&sandbox, "jfr --settings default --max-bytes 1", app.pid());

    jfr_collector.assert_exit_code(1).assert_output_contains(&["not a HotSpot JVM"]);
    assert!(app.is_running());
}

const JAVA_WITH_SECRETS: &str = r#"
public class App {
    public static void premain(String options) {}
    public static void main(String[] arguments) throws Exception {
        System.out.println("ready");
        while (true) { new ProcessBuilder("true", "--password=hunter2-of-a-child").start().waitFor(); Thread.sleep(50); }
    }
}"#;

#[test]
fn jfr_redacts_secrets_enabled_by_app_recording() {
    let (Some(jdk25_java), Some(jdk17_java)) =
        (find_cached_path("jdk25/lib/jvm/bin/java"), find_program("java"))
    else {
        return;
    };
    let Some(fleet) = Fleet::start() else { return };
    write_file(fleet.path("App.java"), JAVA_WITH_SECRETS);
    write_file(fleet.path("manifest.txt"), "Premain-Class: App\n");
    fleet.build_program_cli("javac", "App.java").assert_success();
    fleet.build_program_cli("jar", "cfm agent.jar manifest.txt App.class").assert_success();
    let apps = [&jdk17_java, &jdk25_java].map(|java| {
        let mut command = fleet.build_command(java);
        command.args(["-XX:StartFlightRecording", "-XX:OnError=hunter2", "-Dkey=hunter2"]);
        command.args(["-javaagent:agent.jar=key=hunter2", "App", "hunter2"]).env("KEY", "hunter2");
        start_app(&fleet, command)
    });
    let _host = fleet
        .build_host("web-1")
        .with_config(&format!("apps = ['{}', '{}']", apps[0].pid(), apps[1].pid()))
        .start();

    fleet.build_cli("capture jfr --on all --app java --for 2s").assert_success();

    let mut files = download_last_job(&fleet);
    assert!(files.iter().all(|file| !read_text(file).contains("hunter2")));
    files.retain(|file| file.extension() == Some("jfr".as_ref()));
    assert_eq!(files.len(), 2);
    for file in files {
        let print = "print --events \
                     ProcessStart,JVMInformation,InitialEnvironmentVariable,StringFlag,JavaAgent";
        let events = fleet
            .build_program_cli(jdk25_java.with_file_name("jfr"), print)
            .arg(file)
            .assert_success()
            .stdout;
        assert_contains_all(
            &events,
            &["command = \"****", "javaArguments = \"****", "key = \"KEY\""],
        );
        assert!(!events.contains("hunter2"));
    }
}

#[test]
fn unattachable_jvm_is_not_signaled_and_error_names_cause() {
    for (options, cause) in [
        ("-XX:+DisableAttachMechanism", "runs with -XX:+DisableAttachMechanism"),
        ("-XX:+DisableAttachMechanism -XX:-UsePerfData", "runs with -XX:+DisableAttachMechanism"),
        ("-XX:+DisableAttachMechanism -Xrs", "runs with -XX:+DisableAttachMechanism"),
        ("", "kill -CONT"),
    ] {
        let sandbox = Sandbox::new();
        let Some(app) = start_java_app(&sandbox, options) else { return };
        if options.is_empty() {
            app.freeze();
        }

        let jfr_collector =
            build_collector_command(&sandbox, "jfr --settings default --max-bytes 1", app.pid());

        jfr_collector.assert_exit_code(1).assert_output_contains(&[cause]);
        let status = read_text(format!("/proc/{}/status", app.pid()));
        assert!(status.contains("ShdPnd:\t0000000000000000"), "{status}");
        assert!(app.is_running() && !app.log().contains("Full thread dump"));
    }
}

const C_WITH_TITLE: &str = r#"
#include <stdio.h>
#include <sys/prctl.h>
#include <unistd.h>
volatile long sink;
void HOT(void) { for (long i = 0; i < 10000000; i++) sink += i; }
int main(void) {
    prctl(PR_SET_NAME, "app -p hunter2");
    puts("ready");
    fflush(stdout);
    for (;;) { HOT(); usleep(20000); }
}"#;

#[test]
fn perf_symbolizes_replaced_binary_and_omits_process_title() {
    let (Some(()), Some(gcc)) = (require_perf_access(), find_program("gcc")) else { return };
    let Some(fleet) = Fleet::start() else { return };
    write_file(fleet.path("app.c"), C_WITH_TITLE);
    fleet.build_program_cli(&gcc, "-DHOT=old_function -o app app.c").assert_success();
    fleet.build_program_cli(&gcc, "-DHOT=new_function -o app.new app.c").assert_success();
    let app = start_app(&fleet, fleet.build_command(fleet.path("app")));
    let _host = build_host_for_pid(&fleet, app.pid()).start();
    let arguments = format!("perf --app {} --set rate=999", app.pid());
    let job = start_long_capture(&fleet, &arguments);
    let get_cpu_ns = || {
        read_text(format!("/proc/{}/schedstat", app.pid()))
            .split(' ')
            .next()
            .unwrap()
            .parse::<u64>()
            .unwrap()
    };
    let start_ns = get_cpu_ns();
    wait_until("the app has run for 100 ms", || get_cpu_ns() > start_ns + 100_000_000);

    fs::rename(fleet.path("app.new"), fleet.path("app")).unwrap();

    fleet.build_cli(&format!("stop {job}")).assert_success();
    assert_eq!(fleet.wait_for_job_end(&job)["state"], "succeeded");
    assert_eq!(fleet.build_cli("report last").run_json()["functions"][0]["name"], "old_function");
    assert_hottest_function(&capture_cpu_time(&fleet, &arguments, app.pid()), "old_function");
    for file in download_last_job(&fleet) {
        let content = read_text(&file);
        assert!(content.contains("/app (deleted)") && !content.contains("hunter2"), "{file:?}");
        if file.ends_with("cpu-001.perf.data") {
            fleet
                .build_program_cli("perf", "report --stdio -i")
                .arg(file)
                .assert_success()
                .assert_output_contains(&["cpu-clock"]);
        }
    }
}

const PYTHON_WITH_CHILD: &str = r#"
import os, time
def wait_in_child(): print("ready", os.getpid(), flush=True); time.sleep(600)
def wait_in_parent(): os.wait()
wait_in_parent() if os.fork() else wait_in_child()
"#;

#[test]
fn py_spy_counts_child_once_omits_command_lines_and_ranks_idle_as_thread_time() {
    let (Some(()), Some(tools)) = (require_root(), find_cached_path("py-spy/bin")) else { return };
    let Some(fleet) = Fleet::start() else { return };
    write_file(fleet.path("prefork.py"), PYTHON_WITH_CHILD);
    let mut python = fleet.build_command(tools.join("python3"));
    python.args(["prefork.py", "--password=a\";hunter2 1\nhunter2 2\n"]);
    let app = start_app(&fleet, python);
    let child_pid = wait_for_value("the child's pid", || {
        app.log().strip_prefix("ready ")?.strip_suffix('\n').map(String::from)
    });
    let path = format!("{}:{}", tools.display(), env::var("PATH").unwrap());
    let _host = fleet
        .build_host("web-1")
        .with_config(&format!("apps = ['{}', '{child_pid}']", app.pid()))
        .env("PATH", path)
        .start();

    for (app_name, capture_count) in [(app.pid().to_string(), 1), ("prefork.py".to_owned(), 2)] {
        let options = "--for 1s --set subprocesses=true --set idle=true";
        fleet
            .build_cli(&format!("capture py-spy --on all --app {app_name} {options}"))
            .assert_success();

        let files: Vec<_> = download_last_job(&fleet).into_iter().map(read_text).collect();
        let count_files =
            |substring: &str| files.iter().filter(|file| file.contains(substring)).count();
        let counts =
            ["\n", "wait_in_parent", "wait_in_child", "hunter2", "process "].map(count_files);
        assert_eq!(counts, [capture_count, 1, 1, 0, 0], "{files:?}");
        assert_eq!(fleet.build_cli("report last").run_json()["ranked_by"], "thread-time");
    }
}

#[test]
fn pprof_duration_stays_below_server_write_timeout() {
    let Some(fleet) = Fleet::start() else { return };
    let Some(gate) = build_go_program(&fleet, "gate") else { return };
    let mut command = fleet.build_command(gate);
    command.env("WRITE_TIMEOUT", "2s");
    let app = start_app(&fleet, command);
    let _host = build_host_for_pid(&fleet, app.pid()).start();

    // The first request for a 2 s profile is sent after 8 s.
    fleet.build_cli("capture pprof --on all --app gate --for 11s").assert_success();

    app.freeze();
    assert_contains_all(
        get_capture_error(fleet.build_cli("capture pprof --on all --app gate --for 0s")),
        &["kill -CONT"],
    );
}

#[test]
fn tcpdump_captures_only_filtered_packets() {
    let (Some(()), Some(tcpdump)) = (require_root(), find_program("tcpdump")) else { return };
    let Some(fleet) = Fleet::start() else { return };
    let host = build_host_for_pid(&fleet, fleet.redis.pid()).start();
    let [matching_socket, unrelated_socket] =
        [(); 2].map(|()| UdpSocket::bind("127.0.0.1:0").unwrap());
    let build_capture_command = |filter: &str| {
        fleet
            .build_cli("capture tcpdump --on all --for 10m --set interface=lo --set")
            .arg(format!("filter={filter}"))
    };
    let port = matching_socket.local_addr().unwrap().port();
    assert_contains_all(
        get_capture_error(build_capture_command(&format!("udp prot {port}"))),
        &["syntax error"],
    );
    build_capture_command(&format!("udp port {port}")).arg("--detach").assert_success();
    fleet.build_cli("wait last --until recording").assert_success();

    unrelated_socket.send_to(b"unwanted", unrelated_socket.local_addr().unwrap()).unwrap();
    matching_socket.send_to(b"one receipt", matching_socket.local_addr().unwrap()).unwrap();
    let read_host_files =
        || list_files_recursively(host.path("data/captures")).into_iter().map(read_text);
    wait_until("tcpdump has the packet", || {
        read_host_files().any(|file| file.contains("one receipt"))
    });
    for command in ["snapshot", "stop", "wait"] {
        fleet.build_cli(command).arg("last").assert_success();
    }

    let first_pcap = fs::read(&download_last_job(&fleet)[0]).unwrap();
    write_file(fleet.path("first.pcap"), first_pcap);
    let packets =
        fleet.build_program_cli(tcpdump, "-nA -Z root -r first.pcap").assert_success().stdout;
    assert!(packets.contains("one receipt") && !packets.contains("unwanted"), "{packets}");
    fleet.build_cli("report last").run().assert_output_contains(&["Wireshark"]);
}

#[test]
fn pprof_and_tcpdump_enter_app_network_namespace() {
    let (Some(()), Some(_), Some(ip)) =
        (require_privileges(), find_program("tcpdump"), find_program("ip"))
    else {
        return;
    };
    let Some(fleet) = Fleet::start() else { return };
    let Some(gate) = build_go_program(&fleet, "gate") else { return };
    let mut isolated = fleet.build_command("unshare");
    isolated.args(["--net", "sh", "-c", r#""$0" link set lo up && exec "$1""#]).args([ip, gate]);
    let app = start_app(&fleet, isolated);
    let host = build_host_for_pid(&fleet, app.pid()).start();
    let port = app.log().trim().rsplit(':').next().unwrap().to_owned();
    let filter = format!("--set interface=lo --set filter=tcp[2:2]={port}");
    start_long_capture(&fleet, &format!("tcpdump --app gate {filter}"));

    fleet
        .build_cli("capture pprof --on all --app gate --for 0s --set profiles=heap")
        .assert_success();

    let read_host_files =
        || list_files_recursively(host.path("data/captures")).into_iter().map(read_text);
    wait_until("tcpdump has the request", || {
        read_host_files().any(|content| content.contains("GET /debug/pprof"))
    });
}

#[test]
fn unsupervised_tool_exits_at_its_time_limit() {
    let (Some(()), Some(()), Some(_)) =
        (require_root(), require_perf_access(), find_program("tcpdump"))
    else {
        return;
    };
    let port = Port::reserve();
    let tools = [
        "perf --rate 9 --call-graph fp --max-bytes 1000000".to_owned(),
        "py-spy --rate 9 --idle false --subprocesses false".to_owned(),
        format!(
            "tcpdump --interface lo --filter=tcp[2:2]={} --packet-bytes 64 --max-bytes 1",
            port.number
        ),
    ];
    let start_unsupervised_tool = |tool: &String| {
        let sandbox = Sandbox::new();
        let (app, path) = start_python_app(&sandbox)?;
        let mut tool_collector =
            build_collector_command(&sandbox, &format!("{tool} --limit 3"), app.pid())
                .env("PATH", path)
                .spawn();
        tool_collector.wait_for_output("the collector is ready");
        // Suspend the collector instead of killing it, so that a broken pipe cannot end the tool.
        sandbox.send_signal(tool_collector.pid(), Signal::STOP);
        Some((tool_collector, app, sandbox))
    };
    for (tool_collector, app, sandbox) in
        tools.iter().filter_map(start_unsupervised_tool).collect::<Vec<_>>()
    {
        let is_tool =
            |process: &TrackedProcess| ![tool_collector.pid(), app.pid()].contains(&process.pid);
        wait_until("the tool has ended", || !sandbox.list_processes().iter().any(is_tool));
    }
}
