//! `demo`, `up` and the other commands that need no Redis.

use fleetcap_test_support::*;

#[test]
fn demo_restores_apm_finds_outlier_and_cleans_up() {
    let sandbox = Sandbox::new();
    std::fs::create_dir(sandbox.path("tmp")).unwrap();

    let output =
        sandbox.build_fleetcap_cli("demo").env("TMPDIR", sandbox.path("tmp")).assert_success();

    output.assert_output_contains(&["is a mock", "Failed on web-2", "APM on at 5 of 5 hosts"]);
    let findings = output.stdout.split_once("Findings").unwrap().1;
    assert_contains_all(findings, &["web-4", "load_prices_without_cache"]);
    let report = sandbox.build_fleetcap_cli("report fleetcap-demo").run_json();
    assert_eq!(report["outliers"][0]["host"], "web-4");
    assert_contains_all(read_text(sandbox.path("fleetcap-demo/report.html")), &["<html", "web-4"]);
    wait_until("the demo's processes have exited", || sandbox.list_processes().is_empty());
    for directory in ["tmp", "home"] {
        assert_eq!(
            sandbox.path(directory).read_dir().unwrap().count(),
            0,
            "{directory} is not empty"
        );
    }
}

#[test]
fn up_is_discovered_restores_apm_on_exit_and_persists_jobs() {
    let sandbox = Sandbox::new();
    let switch_file = sandbox.path("apm.on");
    write_file(&switch_file, "");
    write_file(sandbox.path("recipes/quiet.toml"), "suspends_apm = true\nstart.run = ['true']");
    write_file(
        sandbox.path("worker.toml"),
        "name = 'laptop'\n[apm]\nis_on = ['test', '-e', 'apm.on']\noff = ['rm', '-f', \
         'apm.on']\non = ['touch', 'apm.on']",
    );
    let start_up = || {
        let mut up =
            sandbox.build_fleetcap_cli("up --listen 127.0.0.1:0 --config worker.toml").spawn();
        up.wait_for_output("is up at");
        up
    };

    let mut first = start_up();
    assert_eq!(sandbox.build_fleetcap_cli("hosts").run_json()[0]["name"], "laptop");
    let join_token = sandbox.build_fleetcap_cli("join-token create spare").run_json();
    (sandbox
        .build_fleetcap_cli("worker")
        .env("FLEETCAP_JOIN_TOKEN", as_text(&join_token["token"])))
    .env("FLEETCAP_NAME", "other")
    .env("FLEETCAP_DATA_DIR", "other-data")
    .run()
    .assert_output_contains(&["has no Redis"]);
    assert_eq!(as_array(&sandbox.build_fleetcap_cli("hosts").run_json()).len(), 1);
    sandbox.build_fleetcap_cli("doctor").assert_success().assert_output_contains(&["0 problems"]);
    sandbox
        .build_fleetcap_cli("up --listen 127.0.0.1:0")
        .assert_exit_code(2)
        .assert_output_contains(&["another controller"]);
    sandbox.build_fleetcap_cli("capture quiet --on all --for 10m --yes --detach").assert_success();
    sandbox.build_fleetcap_cli("wait last --until recording").assert_success();
    assert!(!switch_file.exists());
    first.send_signal(Signal::INT);
    first.assert_exit_code(0);
    assert!(switch_file.exists(), "`up` exited with APM off");
    sandbox
        .build_fleetcap_cli("hosts")
        .assert_exit_code(2)
        .assert_output_contains(&["fleetcap up"]);

    let _second = start_up();
    assert_eq!(
        sandbox.build_fleetcap_cli("wait last --json").run().parse_json()["captures"][0]["apm"],
        "restored"
    );
}

#[test]
fn completions_and_man_pages_cover_commands() {
    let sandbox = Sandbox::new();

    write_file(
        sandbox.path("fleetcap.bash"),
        sandbox.build_fleetcap_cli("completions bash").assert_success().stdout,
    );
    let completion_script = ". ./fleetcap.bash; COMP_WORDS=(fleetcap capture --snap); COMP_CWORD=2
        _fleetcap fleetcap --snap capture; echo \"${COMPREPLY[@]}\"";
    let completions =
        sandbox.build_program_cli("bash", "-c").arg(completion_script).assert_success();
    assert_eq!(completions.stdout, "--snapshot-every\n");

    sandbox.build_fleetcap_cli("man-pages man1").assert_success();
    assert_contains_all(
        read_text(sandbox.path("man1/fleetcap-apm-status.1")),
        &[".TH", "exit with code 3"],
    );
    assert!(!sandbox.path("man1/fleetcap-demo-part.1").exists());
}
