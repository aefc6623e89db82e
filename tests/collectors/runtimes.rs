//! Tests what `threads`, `diagnose` and `jfr` read from Java, Go, Python and native apps, whose
//! threads have known states, and which measure their own CPU time.

use std::path::Path;

use fleetcap_protocol::observations::{Observation, ThreadStack, ThreadState};

use crate::*;

fn list_java_programs() -> Vec<PathBuf> {
    [find_program("java"), find_cached_path("jdk25/lib/jvm/bin/java")]
        .into_iter()
        .flatten()
        .collect()
}

/// The JVM's temporary directory is the sandbox's `java-tmp`.
fn start_java_app(sandbox: &Sandbox, java: &Path, source: &str, arguments: &[&str]) -> Service {
    let class_name = source.rsplit('/').next().unwrap().trim_end_matches(".java");
    if !sandbox.path(format!("{class_name}.class")).exists() {
        sandbox
            .build_program_cli("javac", "-d .")
            .arg(get_app_source_path(source))
            .assert_success();
    }
    let temp_directory = sandbox.path("java-tmp");
    std::fs::create_dir_all(&temp_directory).unwrap();
    let mut command = sandbox.build_command(java);
    command
        .arg(format!("-Djava.io.tmpdir={}", temp_directory.display()))
        .env("TMPDIR", temp_directory);
    command.args(["-Xmx64m", class_name]).args(arguments);
    start_app(sandbox, command)
}

fn start_go_app(sandbox: &Sandbox, extra_goroutine_count: usize) -> Option<Service> {
    let build = sandbox.build_program_cli(find_program("go")?, "build -ldflags=-s -o waits");
    let cache = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join("go");
    build
        .arg(get_app_source_path("waits/waits.go"))
        .env("GOCACHE", cache)
        .env("CGO_ENABLED", "0")
        .assert_success();
    let mut command = sandbox.build_command(sandbox.path("waits"));
    command.env("EXTRA_GOROUTINES", extra_goroutine_count.to_string());
    Some(start_app(sandbox, command))
}

fn start_python_app(sandbox: &Sandbox, python: PathBuf) -> Service {
    let mut command = sandbox.build_command(python);
    command.arg(get_app_source_path("waits/waits.py"));
    start_app(sandbox, command)
}

/// Returns the ports that the app prints after `ready`.
fn list_ports(app: &Service) -> Vec<String> {
    let line = wait_for_value("the app's ports", || {
        Some(app.log().split_once("ready ")?.1.split_once('\n')?.0.to_owned())
    });
    line.split(' ').map(str::to_owned).collect()
}

fn start_host<'a>(fleet: &'a Fleet, apps: &[Service]) -> Host<'a> {
    let pids: Vec<_> = apps.iter().map(|app| app.pid().to_string()).collect();
    fleet.build_host("web-1").with_config(&format!("apps = {pids:?}")).start()
}

fn list_observations(fleet: &Fleet) -> Vec<Observation> {
    let files = download_last_job(fleet)
        .into_iter()
        .filter(|file| file.extension() == Some("jsonl".as_ref()));
    let text: String = files.map(read_text).collect();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn find_thread<'a>(threads: &'a [ThreadStack], name: &str) -> Option<&'a ThreadStack> {
    let is_match = |thread: &&ThreadStack| {
        thread.name == name || thread.frames.iter().any(|frame| frame.function == name)
    };
    threads.iter().find(is_match)
}

/// Dumps `app` once its threads have blocked, and checks the state of each thread that has one of
/// the names or functions in `expected`.
#[track_caller]
fn assert_thread_states(
    fleet: &Fleet,
    app: &Service,
    expected: &[(&'static str, ThreadState)],
) -> Vec<ThreadStack> {
    let threads = wait_for_value("each expected thread has blocked", || {
        fleet.build_cli(&format!("capture threads --on all --app {}", app.pid())).assert_success();
        let observations = list_observations(fleet);
        let dump = observations.iter().find_map(|observation| match observation {
            Observation::ThreadDump(dump) => Some(dump.threads.clone()),
            Observation::Unavailable(unavailable) => panic!("{unavailable:?}"),
            _ => None,
        })?;
        let is_blocked = |(name, _): &(&str, _)| {
            find_thread(&dump, name).is_some_and(|thread| thread.state != ThreadState::Running)
        };
        expected.iter().all(is_blocked).then_some(dump)
    });
    let get_state =
        |&(name, _): &(&'static str, _)| (name, find_thread(&threads, name).unwrap().state);
    assert_eq!(expected.iter().map(get_state).collect::<Vec<_>>(), expected, "{threads:#?}");
    threads
}

#[track_caller]
fn assert_blocked_by(threads: &[ThreadStack], pairs: &[(&str, &str)]) {
    for &(waiter, holder) in pairs {
        let [waiter, holder] = [waiter, holder].map(|name| find_thread(threads, name).unwrap());
        assert_eq!(waiter.blocked_by, Some(holder.id), "{waiter:#?}");
    }
}

#[track_caller]
fn assert_waits_for_port(threads: &[ThreadStack], name: &str, port: &str) {
    let reason = find_thread(threads, name).unwrap().wait_reason.clone().unwrap();
    assert!(reason.ends_with(&format!(" 127.0.0.1:{port}")), "{reason}");
}

/// Returns the folded stacks of `metric`, which are empty if the job has none.
fn export_stacks(fleet: &Fleet, job: &str, metric: &str) -> String {
    let file_name = format!("{}.folded", fastrand::u32(..));
    fleet.build_cli(&format!("report {job} --metric {metric} --export {file_name}")).run();
    read_text(fleet.path(file_name))
}

#[test]
fn java_dump_has_states_and_lock_holders() {
    use ThreadState::*;
    let Some(fleet) = require_root().and_then(|()| Fleet::start()) else { return };
    let start_app = |java: &PathBuf| start_java_app(&fleet, java, "waits/Waits.java", &[]);
    let apps: Vec<_> = list_java_programs().iter().map(start_app).collect();
    let _host = start_host(&fleet, &apps);

    for (index, app) in apps.iter().enumerate() {
        let mut expected = vec![
            ("holder", Sleep),
            ("contender", Lock),
            ("listener", Wait),
            ("left", Lock),
            ("right", Lock),
            ("permit", Lock),
            ("future", Join),
            ("idle", Wait),
            ("client", Io),
            ("server", Wait),
            ("accept", Wait),
            ("main", Wait),
        ];
        let has_virtual_threads = index == 1;
        expected.extend(has_virtual_threads.then_some(("Waits.acquirePermitVirtually", Lock)));

        let threads = assert_thread_states(&fleet, app, &expected);

        assert_blocked_by(
            &threads,
            &[("contender", "holder"), ("left", "right"), ("right", "left")],
        );
        assert_waits_for_port(&threads, "client", &list_ports(app)[0]);
        assert_eq!(
            find_thread(&threads, "contender").unwrap().frames[0].function,
            "Waits.enterMonitor"
        );
    }
    assert_eq!(count_staging_directories(fleet.path("java-tmp")), 0);
}

#[test]
fn go_dump_has_states_with_few_or_many_goroutines() {
    use ThreadState::*;
    let Some(fleet) = Fleet::start() else { return };
    let apps: Vec<_> =
        [0, 3000].into_iter().filter_map(|count| start_go_app(&fleet, count)).collect();
    let _host = start_host(&fleet, &apps);
    let expected = [
        ("main.lockMutex", Lock),
        ("main.waitForGroup", Join),
        ("main.waitForJob", Wait),
        ("main.sleepForever", Sleep),
        ("net/http.(*persistConn).roundTrip", Io),
        ("net/http.(*persistConn).readLoop", Wait),
        ("net/http.(*Server).Serve", Wait),
    ];

    for (app, idle_count) in apps.iter().zip([1, 3001]) {
        let threads = assert_thread_states(&fleet, app, &expected);

        let frames = || threads.iter().flat_map(|thread| &thread.frames);
        assert_eq!(
            frames().filter(|frame| frame.function == "main.waitForJob").count(),
            idle_count
        );
        assert!(frames().any(|frame| frame.module.ends_with("/waits.go")));
        assert!(!frames().any(|frame| frame.function.contains("pprof")));
    }
}

#[test]
fn python_dump_has_states_in_each_installed_version() {
    use ThreadState::*;
    let Some(fleet) = require_root().and_then(|()| Fleet::start()) else { return };
    let programs = ["python310/bin/python3", "py-spy/bin/python3", "python315/bin/python3"];
    let apps: Vec<_> = programs
        .into_iter()
        .filter_map(find_cached_path)
        .map(|python| start_python_app(&fleet, python))
        .collect();
    let _host = start_host(&fleet, &apps);
    let expected = [
        ("acquire_lock (waits.py)", Lock),
        ("acquire_permit (waits.py)", Lock),
        ("get_result (waits.py)", Join),
        ("wait_for_job (waits.py)", Wait),
        ("wait_for_simple_job (waits.py)", Wait),
        ("_worker (thread.py)", Wait),
        ("sleep_forever (waits.py)", Sleep),
        ("read_response (waits.py)", Io),
        ("read_request (waits.py)", Wait),
    ];

    for app in &apps {
        let threads = assert_thread_states(&fleet, app, &expected);

        assert_waits_for_port(&threads, "read_response (waits.py)", &list_ports(app)[0]);
    }
}

#[test]
fn native_dump_has_user_stacks_and_mutex_owners() {
    use ThreadState::*;
    let (Some(()), Some(gcc), Some(fleet)) = (require_root(), find_program("gcc"), Fleet::start())
    else {
        return;
    };
    let build = fleet.build_program_cli(gcc, "-O1 -fomit-frame-pointer -pthread -o waits");
    build.arg(get_app_source_path("waits/waits.c")).assert_success();
    let app = start_app(&fleet, fleet.build_command(fleet.path("waits")));
    let _host = build_host_for_pid(&fleet, app.pid()).start();
    let expected = [
        ("left", Lock),
        ("right", Lock),
        ("wait_for_job", Wait),
        ("read_table", Lock),
        ("join_thread", Join),
        ("sleep_forever", Sleep),
        ("main", Wait),
    ];

    let threads = assert_thread_states(&fleet, &app, &expected);

    assert_blocked_by(&threads, &[("left", "right"), ("right", "left")]);
    assert_eq!(find_thread(&threads, "lock_both").unwrap().state, Lock);
}

#[test]
fn diagnose_measures_java_locks_and_outbound_calls() {
    let (Some(java), Some(fleet)) = (find_program("java"), Fleet::start()) else { return };
    let app = start_java_app(&fleet, &java, "waits/Waits.java", &[]);
    let _host = build_host_for_pid(&fleet, app.pid()).start();
    let list_endpoints = |report: &Value| {
        let calls = as_array(&report["dependencies"])
            .iter()
            .filter(|calls| calls["finished"].as_u64() >= Some(10));
        let mut ports: Vec<_> = calls
            .map(|calls| as_text(&calls["endpoint"]).rsplit(':').next().unwrap().to_owned())
            .collect();
        ports.sort();
        ports
    };
    let mut server_ports = list_ports(&app).split_off(1);
    server_ports.sort();

    let report = capture_events(&fleet, &format!("diagnose --app {}", app.pid()), |report| {
        list_endpoints(report).len() >= 2
    });

    assert_eq!(list_endpoints(&report), server_ports, "{report:#}");
    let lock_waits = export_stacks(&fleet, "last", "contention");
    assert!(
        lock_waits.contains("Waits.updateLedger")
            && !lock_waits.contains("awaitNanos;java.util.concurrent.locks.LockSupport"),
        "{lock_waits}"
    );
    let waits = export_stacks(&fleet, "last", "off-cpu");
    assert!(waits.contains("HttpClientImpl.send") && !waits.contains("readLine"), "{waits}");
    assert_eq!(count_staging_directories(fleet.path("java-tmp")), 0);
}

#[test]
fn diagnose_measures_go_locks_allocations_and_calls() {
    let Some(fleet) = Fleet::start() else { return };
    let Some(app) = start_go_app(&fleet, 0) else { return };
    let _host = build_host_for_pid(&fleet, app.pid()).start();

    let endpoints: Vec<_> =
        list_ports(&app).iter().map(|port| format!("127.0.0.1:{port}")).collect();
    let find_dependency = |report: &Value, index: usize| {
        find_item(&report["dependencies"], "endpoint", &endpoints[index]).cloned()
    };

    let report = capture_events(&fleet, "diagnose --app waits", |report| {
        find_dependency(report, 1).is_some_and(|slow| slow["finished"].as_u64() >= Some(5))
            && report["gc"]["pauses"].as_u64() >= Some(1)
            && report["hosts"][0]["allocated_bytes"].as_u64() >= Some(10 << 20)
    });

    assert_eq!(report["allocation_sites"][0]["function"], "main.updateLedger");
    assert!(report["gc"]["paused_share"].as_f64().unwrap() < 1.0, "{report:#}");
    assert_contains_all(
        export_stacks(&fleet, "last", "contention"),
        &["main.updateLedger;sync.(*Mutex).Lock"],
    );
    assert_contains_all(
        export_stacks(&fleet, "last", "lock-holders"),
        &["main.updateLedger;sync.(*Mutex).Unlock"],
    );
    let dependencies = as_array(&report["dependencies"]);
    assert_eq!(dependencies.len(), 2, "{dependencies:#?}");
    let [silent, slow] = [0, 1].map(|index| find_dependency(&report, index).unwrap());
    assert!(silent["finished"] == 0 && silent["unfinished"].as_u64() >= Some(1), "{silent:#}");
    assert!(slow["median_ms"].as_f64() >= Some(180.0), "the server takes 200 ms: {slow:#}");
    assert!(!export_stacks(&fleet, "last", "allocations").contains("runtime/pprof"));
}

#[test]
fn diagnose_samples_python_without_a_tool() {
    let (Some(()), Some(python), Some(fleet)) =
        (require_root(), find_cached_path("py-spy/bin/python3"), Fleet::start())
    else {
        return;
    };
    let app = start_python_app(&fleet, python);
    let _host = build_host_for_pid(&fleet, app.pid()).start();

    let report = capture_cpu_time(&fleet, "diagnose --app waits.py", app.pid());

    assert_hottest_function(&report, "计算 (waits.py)");
    let lock_waits = export_stacks(&fleet, "last", "contention");
    assert!(
        lock_waits.contains("acquire_lock") && !lock_waits.contains("wait_for_"),
        "{lock_waits}"
    );
}

#[test]
fn jfr_shares_match_thread_cpu_time() {
    // The standard error of a share is 0.8 points with 4,000 samples, and 1.8 with 800.
    let (cpu_seconds, tolerance, modes): (_, _, &[&[&str]]) =
        match std::env::var_os("SAMPLER_ACCURACY") {
            Some(_) => (40, 0.03, &[&[], &["alternate"]]),
            None => (8, 0.08, &[&[]]),
        };
    let Some(fleet) = Fleet::start() else { return };
    let programs = list_java_programs();
    let runs = programs.iter().flat_map(|java| modes.iter().map(move |mode| (java, mode)));
    for (index, (java, mode)) in runs.enumerate() {
        let app = start_java_app(&fleet, java, "shares/Shares.java", mode);
        let name = format!("web-{index}");
        let _host =
            fleet.build_host(&name).with_config(&format!("apps = ['{}']", app.pid())).start();
        let read_cpu_times = || {
            let log = app.log();
            let (managed, zlib) = log.rsplit('\n').nth(1)?.split_once(' ')?;
            Some([managed.parse::<u64>().ok()?, zlib.parse().ok()?])
        };
        let job = fleet.start_recording(&format!("jfr --on name={name} --app java --for 10m"));
        let start = wait_for_value("the app's CPU times", read_cpu_times);
        let wait_for_cpu_time = |seconds: u64| {
            wait_for_value("the app has used another second of CPU time", || {
                let times = read_cpu_times().map(|end| [end[0] - start[0], end[1] - start[1]]);
                times.filter(|times| times[0] + times[1] >= seconds * 1_000_000_000)
            })
        };
        (1..cpu_seconds).for_each(|seconds| _ = wait_for_cpu_time(seconds));
        let [managed_ns, zlib_ns] = wait_for_cpu_time(cpu_seconds);

        let report = stop_and_report(&fleet, &job);

        let get_total = |name| {
            find_item(&report["functions"], "name", name)
                .map_or(0.0, |function| function["total"].as_f64().unwrap())
        };
        let [managed, zlib, accept] =
            ["Shares.price", "Shares.compress", "Net.accept"].map(get_total);
        let expected_share = zlib_ns as f64 / (managed_ns + zlib_ns) as f64;
        let error = zlib / (managed + zlib) - expected_share;
        println!("{java:?} {mode:?}: {managed} and {zlib} samples, error {error:+.3}");
        assert!(error.abs() < tolerance, "{java:?}: expected a share of {expected_share}");
        assert_eq!(accept, 0.0);
    }
}

#[test]
fn recording_of_killed_jvm_is_recovered() {
    let (Some(java), Some(fleet)) = (find_program("java"), Fleet::start()) else { return };
    let app = start_java_app(&fleet, &java, "cart/Cart.java", &[]);
    let _host = build_host_for_pid(&fleet, app.pid()).start();
    let job = start_long_capture(&fleet, "jfr --app java");
    wait_until("the JVM has flushed a sample", || {
        list_files_recursively(fleet.path("java-tmp")).iter().any(|chunk| {
            fleet.build_fleetcap_cli("report").arg(chunk).run().stdout.contains("Cart.burnCpu")
        })
    });

    app.kill();

    assert_eq!(fleet.wait_for_job_end(&job)["state"], "failed");
    let report = fleet.build_cli("report last").run_json();
    assert!(find_item(&report["functions"], "name", "Cart.burnCpu").is_some(), "{report:#}");
    let recording =
        download_last_job(&fleet).into_iter().find(|file| file.ends_with("recording-001.jfr"));
    fleet.build_program_cli("jfr", "summary").arg(recording.unwrap()).assert_success();
    assert_eq!(std::fs::read_dir(fleet.path("java-tmp")).unwrap().count(), 0);
}
