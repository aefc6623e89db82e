//! Execution of each part of the recipe format on a host.

use fleetcap_test_support::*;

/// Returns a recipe whose start step writes each argument, in brackets, to the file `arguments`.
fn build_echo_recipe(params: &str, arguments: &str) -> String {
    let save_command = r#"'sh', '-c', 'printf "[%s]" "$@" >@HOST@/arguments', 'tool'"#;
    format!("start.run = [{save_command}, {arguments}]\n{params}")
}

fn list_artifact_names(job: &Value) -> Vec<&str> {
    let artifacts = as_array(&job["captures"][0]["artifacts"]).iter();
    let mut names: Vec<_> =
        artifacts.map(|artifact| as_text(&artifact["name"]).rsplit('/').next().unwrap()).collect();
    names.sort();
    names
}

#[test]
fn parameter_value_stays_in_one_argument() {
    let Some(fleet) = Fleet::start() else { return };
    let recipe =
        build_echo_recipe("params.note.type = 'string'", "'{note}', 'a={note}=z', '{{note}'");
    let host = fleet.build_host("web-1").with_recipe("echo", &recipe).start();

    for value in ["two words", "$(touch ran); `touch ran` | '\"", "{host} {{ *", "a\nb", "", "é=ü"]
    {
        fleet
            .build_cli("capture echo --on all --for 0s --set")
            .arg(format!("note={value}"))
            .assert_success();
        assert_eq!(read_text(host.path("arguments")), format!("[{value}][a={value}=z][{{note}}]"));
    }
    assert!(list_files_recursively(fleet.path("")).iter().all(|file| !file.ends_with("ran")));
}

#[test]
fn parameter_value_cannot_inject_option() {
    let Some(fleet) = Fleet::start() else { return };
    let params = "params.a = { type = 'string', default = '' }\nparams.b = { type = 'string', \
                  default = 'b' }\nparams.items = { type = 'list', default = ['x'] \
                  }\nparams.inner = { type = 'string', default = 'c' }";
    let recipe = build_echo_recipe(params, "'{a}{b}', '{items}', '--name={inner}'");
    let host = fleet.build_host("web-1").with_recipe("echo", &recipe).start();

    for setting in ["a=--output=elsewhere", "b=-f", "items=-f,x"] {
        let output = fleet.build_cli("capture echo --on all --for 0s --set").arg(setting).run();
        assert_ne!(output.assert_output_contains(&["option"]).code, 0, "{setting}");
        assert!(!host.path("arguments").exists(), "the tool ran with {setting}");
    }
    fleet.build_cli("capture echo --on all --for 0s --set inner=-f").assert_success();
    assert_eq!(read_text(host.path("arguments")), "[b][x][--name=-f]");
}

#[test]
fn parameter_values_are_normalized() {
    let Some(fleet) = Fleet::start() else { return };
    let params = "[params]\nrate = { type = 'integer', default = 99 }\nstacks = { type = \
                  'boolean', default = false }\nevery = { type = 'duration', default = '1s' \
                  }\nbuffer = { type = 'size', default = '1KiB' }\nmode = { type = 'choice', \
                  choices = ['cpu', 'wall'], default = 'cpu' }\nevents = { type = 'list', default \
                  = ['gc'] }";
    let arguments = "'{rate}', '{stacks}', '{every}', '{buffer}', '{mode}', '--events={events}'";
    let host = fleet
        .build_host("web-1")
        .with_recipe("echo", &build_echo_recipe(params, arguments))
        .start();

    fleet.build_cli("capture echo --on all --for 0s").assert_success();
    assert_eq!(read_text(host.path("arguments")), "[99][false][1][1024][cpu][--events=gc]");
    let values = "--set rate=7 --set stacks=yes --set every=2m --set buffer=2MiB --set mode=WALL \
                  --set events=gc,jit";
    fleet.build_cli(&format!("capture echo --on all --for 0s {values}")).assert_success();
    assert_eq!(read_text(host.path("arguments")), "[7][true][120][2097152][wall][--events=gc,jit]");
}

#[test]
fn steps_get_target_and_directories_but_no_worker_secrets() {
    let Some(fleet) = Fleet::start() else { return };
    let recipe = r#"
        start.run = ["sh", "-c", 'echo kept >"$FLEETCAP_WORK/note"; echo 1 >"$FLEETCAP_OUT/first"']
        snapshot.run = ["sh", "-c", '''
            test -z "$(ls -A "$1")" && test "$1 $2" = "$FLEETCAP_OUT $FLEETCAP_WORK" &&
            (cat "$2/note"; echo "$3"; env) >"$1/seen"''', "tool", "{out}", "{work}", "{host} {app} {pid}"]
    "#;
    let app = fleet.start_idle_app("ledger");
    let host = fleet.build_host("web-1").with_config(&format!("apps = ['{}']", app.pid()));
    let _host = host.env("CLOUD_PASSWORD", "hunter2").with_recipe("look", recipe).start();

    let job = fleet.build_cli("capture look --on all --app ledger --for 0s --out got").run_json();

    assert_eq!(list_artifact_names(&job), ["first", "seen"]);
    let files = assert_downloaded(&job["captures"][0], &fleet.path("got"));
    let step_output = read_text(files.iter().find(|file| file.ends_with("seen")).unwrap());
    assert!(
        step_output.starts_with(&format!("kept\nweb-1 ledger {}\n", app.pid())),
        "{step_output}"
    );
    let pid = format!("FLEETCAP_PID={}", app.pid());
    assert_contains_all(&step_output, &["FLEETCAP_HOST=web-1", "FLEETCAP_APP=ledger", &pid]);
    assert!(!step_output.contains("hunter2"));
}

#[test]
fn setup_is_undone_in_reverse_from_failed_step() {
    let Some(fleet) = Fleet::start() else { return };
    let format_command = |name: &str| format!("['sh', '@HOST@/step.sh', '{name}']");
    let format_setup_step = |index| {
        format!(
            "[[setup]]\nrun = {}\nundo = {}\n",
            format_command(&format!("do{index}")),
            format_command(&format!("undo{index}"))
        )
    };
    let recipe = format!(
        "start.run = {}\n{}",
        format_command("start"),
        [1, 2, 3].map(format_setup_step).concat()
    );
    let hosts = ["fine", "failing"]
        .map(|name| fleet.build_host(name).with_recipe("layers", &recipe).start());
    hosts[1].override_step("do2", "exit 1");
    // Fails the first run, both immediate retries, and the first retry after the capture has ended.
    hosts[1].override_step("undo2", "test $(grep -c ' undo2$' steps.log) -gt 4");

    fleet.build_cli("capture layers --on all --for 0s").assert_exit_code(1);

    assert_eq!(
        hosts[0].list_step_names(),
        ["do1", "do2", "do3", "start", "undo3", "undo2", "undo1"]
    );
    wait_until("the retries have ended", || hosts[1].list_runner_pids().is_empty());
    assert_eq!(
        hosts[1].list_step_names(),
        ["do1", "do2", "undo2", "undo2", "undo2", "undo1", "undo2", "undo2"]
    );
}

#[test]
fn foreground_tool_is_stopped_by_signal_and_files_are_collected() {
    let Some(fleet) = Fleet::start() else { return };
    let recipe = r#"
        [start]
        run = ["sh", "@HOST@/step.sh", "tool"]
        keeps_running = true

        [stop]
        signal = "interrupt"
        collect = ["perf.data*"]
    "#;
    let host = fleet.build_host("web-1").with_recipe("foreground", recipe).start();
    let tool = r#"save() { cd "$FLEETCAP_WORK"; echo x | tee perf.data perf.data.1 scratch; exit; }
        trap save INT; sleep 600 & note listening; wait"#;
    host.override_step("tool", tool);
    let id = fleet.start_detached_job("foreground --on all --for 10m");
    host.wait_for_step("listening");
    fleet.build_cli(&format!("wait {id} --until recording")).assert_success();

    fleet.build_cli(&format!("stop {id}")).assert_success();

    assert_eq!(
        list_artifact_names(&fleet.build_cli(&format!("wait {id}")).run_json()),
        ["perf.data", "perf.data.1"]
    );
    host.assert_host_restored();
}

#[test]
fn yields_data_skips_final_snapshot_and_finish_runs_after_apm_restore() {
    let Some(fleet) = Fleet::start() else { return };
    let recipe = TRACE_RECIPE.replace("[stop]", "[stop]\nyields_data = true");
    let host = fleet.build_host("web-1").with_recipe("trace", &recipe).start();
    host.override_step("stop", r#"act; echo raw >"$FLEETCAP_WORK/raw""#);
    host.override_step(
        "finish",
        r#"test -e apm.on && cp "$FLEETCAP_WORK/raw" "$FLEETCAP_OUT/merged""#,
    );

    let job = fleet.build_cli("capture trace --on all --for 0s --yes").run_json();

    assert_eq!(list_artifact_names(&job), ["merged"]);
    assert!(host.list_step_runs("snapshot").is_empty());
}

#[test]
fn symlinks_in_output_are_not_followed() {
    let Some(fleet) = Fleet::start() else { return };
    let host = fleet.build_host("web-1").start();
    host.override_step(
        "snapshot",
        r#"act; ln -s "$PWD/worker.toml" "$PWD" "$FLEETCAP_OUT"; mkfifo "$FLEETCAP_OUT/pipe""#,
    );

    let job = fleet.build_cli("capture trace --on all --for 0s --yes").run_json();

    assert_eq!(list_artifact_names(&job), ["trace.bin"]);
}

#[test]
fn host_runs_only_allowed_recipes() {
    let Some(fleet) = Fleet::start() else { return };
    let host = fleet.build_host("web-1").with_config("recipes = ['process']").start();

    fleet
        .build_cli("capture trace --on all --for 0s --yes")
        .assert_exit_code(2)
        .assert_output_contains(&["trace", "recipes"]);

    assert_eq!(host.list_step_names(), [""; 0]);
}

#[test]
fn mark_is_passed_to_tool_as_literal_text() {
    let Some(fleet) = Fleet::start() else { return };
    let recipe = r#"start.run = ["true"]
        mark.run = ["sh", "-c", 'echo "$FLEETCAP_CUE" >>@HOST@/marks']"#;
    let host = fleet.build_host("web-1").with_recipe("marked", recipe).start();
    fleet.start_recording("marked --on all --for 10m");

    for mark in ["deployed", "$(touch ran)"] {
        fleet.build_cli("mark last").arg(mark).assert_success();
    }

    wait_until("both marks are delivered", || {
        read_text(host.path("marks")) == "deployed\n$(touch ran)\n"
    });
}

#[test]
fn finish_step_files_are_collected_after_runner_crash() {
    let Some(fleet) = Fleet::start() else { return };
    let recipe = r#"start.run = ["touch", "raw.bin"]
        finish = [{ run = ["sh", "@HOST@/step.sh", "finish"] }, { run = ["true"], collect = ["*.bin"] }]"#;
    let host = fleet.build_host("web-1").with_recipe("merged", recipe).start();
    let _gate = host.gate_step("finish", "gate");
    let id = fleet.start_detached_job("merged --on all --for 0s");
    host.wait_for_step("finish-waits");

    fleet.send_signal(host.wait_for_runner(), Signal::KILL);

    let job = fleet.wait_for_job_end(&id);
    assert_eq!(list_artifact_names(&job), ["raw.bin"]);
    assert_eq!(job["captures"][0]["artifacts"][0]["truncated"], true);
}

#[test]
fn common_recipe_errors_are_diagnosed() {
    let Some(fleet) = Fleet::start() else { return };
    let host = fleet.build_host("web-1").start();
    write_file(host.path("recipes/tool.sh"), "");
    let slow_recipe = "start.run = ['sh', '-c', 'echo listening; sleep 600']\nstart.timeout = '1s'";
    let never_ready_recipe =
        format!("{slow_recipe}\nstart.keeps_running = true\nstart.ready_when = 'Listening'");
    for (recipe, expected_message) in [
        ("start.run = ['tool.sh']", "write `./tool.sh`"),
        ("start.run = ['./tool.sh']", "is not executable"),
        (slow_recipe, "keeps_running"),
        (&never_ready_recipe, "never printed `Listening`"),
    ] {
        host.write_recipe("mine", recipe);
        fleet
            .build_cli("capture mine --on all --for 0s")
            .assert_exit_code(1)
            .assert_output_contains(&[expected_message]);
    }

    host.write_recipe("mine", "start = { run = ['touch', 'trace.txt'], collect = ['*.log'] }");
    fleet.build_cli("capture mine --on all --for 0s").assert_success();
    fleet
        .build_cli("logs last")
        .assert_success()
        .assert_output_contains(&["found no *.log", "trace.txt"]);
}
