//! Tests the exit status and the fatal error of real processes that crash during a capture.

use crate::{
    containers::Container,
    diagnose::{filter_records, generate_name, read_observations},
    dotnet_programs::DotnetProgram,
    *,
};

const SIGABRT: i32 = 6;
const MESSAGE: &str = "the invoice is closed";

/// Runs `diagnose` on `pid`, calls `crash`, and returns the records once the collector has ended.
fn observe_crash(sandbox: &Sandbox, pid: u32, crash: impl FnOnce()) -> Vec<Value> {
    let mut collector = build_multi_process_command(sandbox, "diagnose", pid).spawn();
    collector.wait_for_output("the collector is ready");
    crash();
    collector.assert_exit_code(0);
    let records = read_observations(&list_files_recursively(sandbox.path("home")));
    assert!(!json!(records).to_string().contains("hunter2"), "other log text was copied");
    records
}

/// Starts a program from `tests/apps`, makes it crash, and returns its exit record.
fn observe_exit(sandbox: &Sandbox, command: Command) -> Value {
    let _ = std::fs::remove_file(sandbox.path("trigger"));
    let app = start_app(sandbox, command);
    let records = observe_crash(sandbox, app.pid(), || write_file(sandbox.path("trigger"), ""));
    let [exit] = filter_records(&records, "exit")[..] else { panic!("{records:?}") };
    exit.clone()
}

#[track_caller]
fn assert_fatal_error(exit: &Value, [type_name, message, function]: [&str; 3]) {
    let error = &exit["fatal_error"];
    assert_eq!([&error["type_name"], &error["message"]], [type_name, message], "{exit:#}");
    let mut leaf_frames = as_array(&error["frames"]).iter().take(6);
    assert!(leaf_frames.any(|frame| frame["function"] == function), "{exit:#}");
}

fn build_python_command(sandbox: &Sandbox, mode: &str) -> Option<Command> {
    let mut command = sandbox.build_command(find_program("python3")?);
    command.arg(get_app_source_path("crash/crash.py")).arg(mode);
    Some(command)
}

#[test]
fn dotnet_fatal_errors_are_recorded() {
    let Some(program) = DotnetProgram::compile("Crash", &[]) else { return };
    let sandbox = Sandbox::new();
    for (mode, expected) in [
        ("throw", ["System.InvalidOperationException", MESSAGE, "Crash.PostInvoice"]),
        ("wrap", ["System.InvalidOperationException", MESSAGE, "Crash.PostInvoice"]),
        ("overflow", ["System.StackOverflowException", "", "Crash.Recurse"]),
        ("fail-fast", ["FailFast", "the invoice is corrupt", "Crash.Main"]),
    ] {
        let mut command = program.build_command(&sandbox);
        command.arg(mode);

        let exit = observe_exit(&sandbox, command);

        assert_eq!(exit["signal"], SIGABRT, "{exit:#}");
        assert_fatal_error(&exit, expected);
    }
}

#[test]
fn java_fatal_errors_are_recorded() {
    let Some(javac) = find_program("javac") else { return };
    let sandbox = Sandbox::new();
    let source = get_app_source_path("crash/Crash.java");
    sandbox.build_program_cli(javac, "-d .").arg(source).assert_success();
    for (mode, expected) in [
        ("throw", ["java.lang.IllegalStateException", MESSAGE, "Crash.postInvoice"]),
        ("wrap", ["java.lang.IllegalStateException", MESSAGE, "Crash.postInvoice"]),
        ("segfault", ["SIGSEGV", "", "Crash.writeToNull"]),
    ] {
        let mut command = sandbox.build_command("java");
        command
            .args(["-XX:-CreateCoredumpOnCrash", "Crash", mode])
            .env("TMPDIR", sandbox.path("home"));

        let exit = observe_exit(&sandbox, command);

        assert_eq!(exit["code"], 1, "{exit:#}");
        assert_fatal_error(&exit, expected);
    }
}

#[test]
fn go_fatal_errors_are_recorded() {
    let sandbox = Sandbox::new();
    let Some(program) = tools::build_go_program(&sandbox, "crash") else { return };
    for (mode, type_name, message) in
        [("panic", "panic", MESSAGE), ("mutex", "fatal error", "sync: unlock of unlocked mutex")]
    {
        let mut command = sandbox.build_command(&program);
        command.arg(mode);

        let exit = observe_exit(&sandbox, command);

        assert_eq!(exit["code"], 2, "{exit:#}");
        assert_fatal_error(&exit, [type_name, message, "main.(*Billing).PostInvoice"]);
    }
}

#[test]
fn python_fatal_errors_are_recorded_but_handled_errors_are_not() {
    let sandbox = Sandbox::new();
    let observe = |mode| Some(observe_exit(&sandbox, build_python_command(&sandbox, mode)?));

    let [Some(raised), Some(segfault), Some(exited)] = ["raise", "segfault", "exit"].map(observe)
    else {
        return;
    };

    assert_fatal_error(&raised, ["LookupError", MESSAGE, "post_invoice"]);
    assert_fatal_error(&segfault, ["Fatal Python error", "Segmentation fault", "post_invoice"]);
    assert_eq!([&raised["code"], &segfault["signal"], &exited["code"]], [1, 11, 7]);
    assert_eq!(exited["fatal_error"], Value::Null);
}

#[test]
fn environment_values_are_masked_in_the_message() {
    let sandbox = Sandbox::new();
    let Some(mut command) = build_python_command(&sandbox, "leak") else { return };
    command.env("DATABASE", "pw=hunter2");

    let exit = observe_exit(&sandbox, command);

    assert_fatal_error(
        &exit,
        ["ConnectionError", "cannot connect with **********", "post_invoice"],
    );
}

#[test]
fn stderr_pipe_is_left_to_its_reader() {
    let Some(python) = find_program("python3") else { return };
    let sandbox = Sandbox::new();
    let mut command = sandbox.build_command("bash");
    command.args(["-c", r#"exec "$0" "$1" raise 2> >(cat)"#]);
    command.arg(python).arg(get_app_source_path("crash/crash.py"));
    let app = start_app(&sandbox, command);

    let records = observe_crash(&sandbox, app.pid(), || write_file(sandbox.path("trigger"), ""));

    assert_eq!(filter_records(&records, "exit")[0]["fatal_error"], Value::Null);
    assert_contains_all(json!(records).to_string(), &["the fatal error", "stderr is not a file"]);
    wait_until("the reader has the whole traceback", || app.log().contains("LookupError: the"));
}

#[test]
fn container_log_and_oom_kill_are_recorded() {
    let sandbox = Sandbox::new();
    let script = get_app_source_path("crash/crash.py");
    let options = format!(
        "--memory=48m --memory-swap=48m --tmpfs=/work:mode=777 --workdir=/work --volume={}:/crash.py:ro",
        script.display()
    );
    let observe = |mode: &str| {
        let command = ["/usr/bin/python3", "/crash.py", mode];
        let container = Container::start_program(&sandbox, &options, &command)?;
        let pid = container.get_pid();
        let crash = || write_file(format!("/proc/{pid}/root/work/trigger"), "");
        Some(filter_records(&observe_crash(&sandbox, pid, crash), "exit")[0].clone())
    };

    let [Some(raised), Some(killed)] = ["raise", "allocate"].map(observe) else { return };

    assert_fatal_error(&raised, ["LookupError", MESSAGE, "post_invoice"]);
    assert_eq!([&raised["is_oom_kill"], &killed["is_oom_kill"]], [false, true]);
}

#[test]
fn diagnose_prints_the_crash() {
    let Some(fleet) = Fleet::start() else { return };
    let Some(command) = build_python_command(&fleet, "raise") else { return };
    let app = start_app(&fleet, command);
    let _host = build_host_for_pid(&fleet, app.pid()).start();
    let diagnose = fleet.build_cli("diagnose --on all --app crash.py --for 10m").spawn();
    wait_until("the job exists", || !as_array(&fleet.get("/jobs")).is_empty());
    fleet.build_cli("wait last --until recording").assert_success();

    write_file(fleet.path("trigger"), "");

    let output = diagnose.assert_exit_code(0);
    assert_contains_all(&output.stdout, &["web-1", "LookupError", "post_invoice"]);
    let finding = &fleet.build_cli("report last").run_json()["findings"][0];
    assert_eq!([&finding["kind"], &finding["subject"]], ["crash", "LookupError"], "{finding:#}");
}

#[test]
fn exit_alert_saves_the_ring_buffer_with_the_exit_record() {
    let Some(builder) = Fleet::builder() else { return };
    let trigger = "[[triggers]]\nname = 'save'\nmatch = 'alertname=AppExited,cause!=stop'\n\
                   recipe = 'flight-recorder'\napp = '{app}'";
    let fleet = builder.with_config(trigger).start();
    let (name, stopped_name) = (generate_name("killed"), generate_name("stopped"));
    let (app, stopped_app) = (fleet.start_idle_app(&name), fleet.start_idle_app(&stopped_name));
    let config = format!(
        "apps = ['{name}', '{stopped_name}']\n[[thresholds]]\nname = 'exits'\napp = '*'\non_exit = true"
    );
    let host = fleet.build_host("web-1").with_config(&config).start();
    fleet.build_cli(&format!("recorder set apps diagnose --on all --app {name}")).assert_success();
    wait_until("the recorder is recording", || fleet.get("/recorders")[0]["recording"] == 1);
    wait_until("the worker watches both apps", || count_pidfds(host.worker.pid()) >= 2);

    stopped_app.send_signal(Signal::TERM);
    app.send_signal(Signal::KILL);

    let alerts = wait_for_value("the save has started", || {
        let alerts = as_array(&fleet.get("/alerts")).to_vec();
        let has_job = alerts.iter().any(|alert| !as_array(&alert["jobs"]).is_empty());
        (alerts.len() == 2 && has_job).then_some(alerts)
    });
    let find_alert =
        |name: &str| alerts.iter().find(|alert| alert["labels"]["app"] == name).unwrap();
    let (alert, stop_alert) = (find_alert(&name), find_alert(&stopped_name));
    assert_eq!([&alert["labels"]["cause"], &stop_alert["labels"]["cause"]], ["failure", "stop"]);
    assert_eq!(alert["annotations"]["summary"], format!("{name} was terminated by signal 9"));
    let job = as_text(&alert["jobs"][0]["id"]);
    assert_eq!(fleet.wait_for_job_end(job)["state"], "succeeded");
    fleet.build_cli(&format!("download {job} --out saved")).assert_success();
    let records = read_observations(&list_files_recursively(fleet.path("saved")));
    assert_eq!(filter_records(&records, "exit")[0]["signal"], 9);
}

fn count_pidfds(pid: u32) -> usize {
    let files = std::fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten();
    let links = files.flat_map(|file| std::fs::read_link(file.path()));
    links.filter(|link| link.to_string_lossy().contains("pidfd")).count()
}
