//! Flight recorders, through the built binaries.

use std::path::PathBuf;

use reqwest::Method;

use fleetcap_test_support::*;

/// A recipe whose snapshot step copies the current content of the host's file `news`.
const COPY_FILE_RECIPE: &str = r#"
start.run = ["true"]
snapshot.run = ["cp", "@HOST@/news", "{out}/news"]
"#;

fn get_first_recorder(fleet: &Fleet) -> Value {
    fleet.get("/recorders")[0].clone()
}

#[track_caller]
fn wait_until_recording(fleet: &Fleet, expected_count: u32) {
    wait_until(&format!("{expected_count} captures are recording"), || {
        get_first_recorder(fleet)["recording"] == expected_count
    });
}

/// Lists the files named `name` in the host's ring buffer.
fn list_ring_files(host: &Host, name: &str) -> Vec<PathBuf> {
    list_files_recursively(host.path("data/ring"))
        .into_iter()
        .filter(|file| file.ends_with(name))
        .collect()
}

fn ring_contains(host: &Host, content: &str) -> bool {
    list_ring_files(host, "news").iter().any(|file| read_text(file) == content)
}

#[test]
fn snapshot_saves_earlier_dotnet_events() {
    let Some((shop, fleet)) = Shop::build().zip(Fleet::start()) else { return };
    let app = shop.start(&fleet, "");
    let host = fleet.build_host("web-1").with_config(&format!("apps = ['{}']", app.pid())).start();
    let set_command = "recorder set crashes dotnet-exceptions --on all --app shop --keep 1h";
    let recording_job = fleet.build_cli(set_command).run_json()["jobs"][0].clone();
    wait_until_recording(&fleet, 1);

    // Each snapshot ends a segment, and the next snapshot also includes that segment.
    let saved = wait_for_value("an exception has been saved", || {
        let saved = fleet.build_cli(&format!("snapshot {}", as_text(&recording_job))).run_json();
        let report = fleet.build_cli(&format!("report {}", as_text(&saved["id"]))).run_json();
        assert_eq!(report["truncated"], false);
        (report["exceptions"].as_u64() > Some(0)).then_some(saved)
    });
    let second_snapshot = fleet.build_cli("recorder snapshot crashes --out saved").run_json();

    let files = assert_downloaded(&second_snapshot["captures"][0], &fleet.path("saved"));
    // A segment has a trace and an observations file.
    assert_eq!(files.len(), as_array(&saved["captures"][0]["artifacts"]).len() + 2);
    let recording_job = &fleet.get_job(as_text(&recording_job))["captures"][0];
    assert_eq!(
        (as_text(&recording_job["phase"]), as_array(&recording_job["artifacts"]).len()),
        ("recording", 0)
    );
    assert!(host.list_step_names().is_empty(), "the APM switch was used");
}

#[test]
fn new_hosts_and_restarted_apps_are_recorded_once_and_crash_data_is_kept() {
    let Some(fleet) = Fleet::start() else { return };
    let name = format!("till{}", fastrand::u32(..));
    let set_command =
        fleet.build_cli(&format!("recorder set tills process --on role=web --app {name}"));
    set_command.assert_success().assert_output_contains(&["no host matches"]);
    let (steady, crashing) = (fleet.start_idle_app(&name), fleet.start_idle_app(&name));
    let _hosts = [("web-1", "web"), ("db-1", "db")].map(|(name, role)| {
        fleet.build_host(name).with_config(&format!("labels.role = '{role}'")).start()
    });
    wait_until_recording(&fleet, 2);
    let (first_job, crashed_pid) = (get_first_recorder(&fleet)["jobs"][0].clone(), crashing.pid());

    crashing.kill();
    crashing.start();

    let second_job = wait_for_value("the new process has a job", || {
        as_array(&get_first_recorder(&fleet)["jobs"]).iter().find(|job| **job != first_job).cloned()
    });
    let added = fleet.wait_for_job(as_text(&second_job), "the recorder is recording", |job| {
        job["captures"][0]["recorded"] == true
    });
    assert_eq!(as_array(&added["captures"]).len(), 1);
    assert_eq!(added["captures"][0]["pid"], crashing.pid());
    fleet.wait_for_job(as_text(&first_job), "the crash is detected", |job| {
        job["counts"]["failed"] == 1
    });
    let saved = fleet.build_cli("recorder snapshot tills").run_json();
    assert_eq!(as_array(&saved["captures"]).len(), 1, "{saved:#}");
    let is_truncated = |pid: u32| {
        let mut files = as_array(&get_host_capture(&saved, "web-1")["artifacts"]).iter();
        let last = files.rfind(|file| as_text(&file["name"]).contains(&format!("/{name}-{pid}/")));
        last.unwrap_or_else(|| panic!("nothing of {pid} in {saved:#}"))["truncated"] == true
    };
    assert_eq!([steady.pid(), crashed_pid, crashing.pid()].map(is_truncated), [false, true, false]);
}

#[test]
fn ring_survives_max_duration_and_restart_until_retention_expires() {
    let Some(fleet) = Fleet::start() else { return };
    let host = fleet
        .build_host("web-1")
        .with_recipe("news", COPY_FILE_RECIPE)
        .with_config("max_duration = '2s'")
        .start();
    write_file(host.path("news"), "early");
    let first =
        fleet.build_cli("recorder set long news --on all --keep 1h").run_json()["jobs"][0].clone();
    let first = fleet.wait_for_job_end(as_text(&first));
    assert_eq!((as_text(&first["state"]), as_text(&first["for"])), ("succeeded", "2s"));

    fleet.controller.kill();
    fleet.start_controller();
    write_file(host.path("news"), "late");
    wait_until("a later job records", || ring_contains(&host, "late"));
    fleet.build_cli("recorder snapshot long --out saved").assert_success();
    let saved: Vec<_> =
        list_files_recursively(fleet.path("saved/web-1")).iter().map(read_text).collect();
    assert_eq!((saved[0].as_str(), saved.last().unwrap().as_str()), ("early", "late"));

    fleet.build_cli("recorder remove long --yes").assert_success();
    wait_until("the recorder's jobs have ended", || {
        as_array(&fleet.get("/jobs?active=true")).is_empty()
    });
    write_file(host.path("news"), "brief");
    fleet.build_cli("recorder set short news --on all --keep 3s").assert_success();
    wait_until("the recorder is recording", || ring_contains(&host, "brief"));
    write_file(host.path("news"), "newest");
    wait_until("the old snapshot has expired", || !ring_contains(&host, "brief"));
    assert!(ring_contains(&host, "early"));
}

#[test]
fn oldest_files_are_evicted_at_max_ring() {
    let Some(fleet) = Fleet::start() else { return };
    let host = fleet
        .build_host("web-1")
        .with_recipe("news", COPY_FILE_RECIPE)
        .with_config("max_ring = '250kB'")
        .start();
    fleet.build_cli("recorder set large news --on all --keep 1h").assert_success();
    wait_until_recording(&fleet, 1);

    let snapshots = ["a", "b", "c"].map(|character| {
        write_file(host.path("news"), character.repeat(100_000));
        fleet.build_cli(&format!("recorder snapshot large --out {character}")).assert_success();
        let files = list_files_recursively(fleet.path(character).join("web-1"));
        files.iter().map(|file| read_text(file).remove(0)).collect::<String>()
    });

    assert_eq!(snapshots, ["a", "ab", "bc"]);
    assert_eq!(list_ring_files(&host, "news").len(), 2);
}

#[test]
fn recorder_never_suspends_apm_after_recipe_change() {
    let Some(fleet) = Fleet::start() else { return };
    let host = fleet
        .build_host("web-1")
        .with_recipe("news", COPY_FILE_RECIPE)
        .with_config("max_duration = '1s'")
        .start();
    write_file(host.path("news"), "");
    fleet
        .build_cli("recorder set greedy trace --on all")
        .assert_exit_code(2)
        .assert_output_contains(&["suspends APM"]);
    fleet.build_cli("recorder set quiet news --on all").assert_success();
    wait_until("the recorder is recording", || ring_contains(&host, ""));

    host.write_recipe("news", TRACE_RECIPE);

    wait_until("the recorder reports the error", || {
        get_first_recorder(&fleet)["troubles"].to_string().contains("a recorder never does")
    });
    assert!(host.list_step_names().is_empty(), "{:?}", host.list_step_names());
}

#[test]
fn stopped_or_failing_recorder_is_not_restarted_immediately() {
    let Some(fleet) = Fleet::start() else { return };
    let host = fleet.build_host("web-1").with_recipe("news", COPY_FILE_RECIPE).start();
    write_file(host.path("news"), "");
    let _disabled_host = fleet
        .build_host("web-2")
        .with_recipe("news", COPY_FILE_RECIPE)
        .with_config("max_ring = '0'")
        .start();
    let set_recorder =
        || fleet.build_cli("recorder set steady news --on name=web-1").run_json()["jobs"].clone();
    let jobs = set_recorder();
    wait_until_recording(&fleet, 1);
    assert_eq!(set_recorder(), jobs, "setting an identical rule changed the recorder's jobs");

    fleet.build_cli("stop --all").assert_success();
    fleet.build_cli("recorder set zealous news --on name=web-2").assert_success();

    // The second attempt proves that the reconciler has run again.
    let attempts = wait_for_value("web-2 is retried", || {
        let mut recorder_jobs = as_array(&fleet.get("/jobs")).to_vec();
        recorder_jobs.retain(|job| job["by"] == "recorder:zealous");
        (recorder_jobs.len() > 1).then_some(recorder_jobs)
    });
    let get_created_at = |job: &Value| {
        as_text(&job["created_at"]).parse::<fleetcap_protocol::model::Timestamp>().unwrap()
    };
    assert!(get_created_at(&attempts[0]).since(get_created_at(&attempts[1])).as_millis() >= 10_000);
    wait_until("`recorder list` reports both errors", || {
        let output = fleet.build_cli("recorder list").assert_success().get_combined_output();
        output.contains("was stopped")
            && output.contains("web-2: this host allows no flight recorder")
    });
    assert_eq!(get_first_recorder(&fleet)["jobs"], json!([]));
    wait_until("the metric counts both recorders", || {
        fleet.get_metric("fleetcap_recorders_troubled") == Some(2.0)
    });
    set_recorder();
    wait_until_recording(&fleet, 1);
}

#[test]
fn invalid_rules_and_viewer_tokens_are_rejected() {
    let Some(fleet) = Fleet::start() else { return };
    let _host = fleet.build_host("web-1").start();
    for (line, expected_message) in [
        ("recorder set a/b process --on all", "letters, digits"),
        ("recorder set a proces --on all", "process"),
        ("recorder set a process --on all --keep 2h", "1s to 1h"),
        ("recorder set a process --on all --set interval=soon", "not a duration"),
        ("recorder set a dotnet-cpu --on all", "--app"),
        ("recorder set a flight-recorder --on all", "no snapshots"),
        ("recorder snapshot a", "no recorder"),
        ("recorder remove a --yes", "no recorder"),
    ] {
        fleet.build_cli(line).assert_exit_code(2).assert_output_contains(&[expected_message]);
    }
    let token = fleet.build_cli("token create dashboard --role viewer").run_json()["token"].clone();
    let as_viewer = fleet.build_cli("recorder set a process --on all");
    as_viewer
        .env("FLEETCAP_TOKEN", as_text(&token))
        .assert_exit_code(2)
        .assert_output_contains(&["needs the role operator"]);
    let body =
        json!({ "recipe": "process", "on": "all", "ring": { "recorder": "a", "keep": "1s" } });
    assert_eq!(
        fleet.send_admin_request(Method::POST, "/jobs", |request| request.json(&body)).0,
        400
    );
    assert_eq!(fleet.get("/recorders"), json!([]));

    fleet
        .build_cli("capture flight-recorder --on all")
        .assert_exit_code(1)
        .assert_output_contains(&["no flight recorder has matching data"]);
}

#[test]
fn oversized_snapshot_is_dropped_and_reported() {
    let Some(fleet) = Fleet::start() else { return };
    let host = fleet
        .build_host("web-1")
        .with_recipe("news", COPY_FILE_RECIPE)
        .with_config("max_ring = '250kB'")
        .start();
    write_file(host.path("news"), "history");
    fleet.build_cli("recorder set main news --on all --keep 1h").assert_success();
    wait_until_recording(&fleet, 1);
    fleet.build_cli("recorder snapshot main").assert_success();

    write_file(host.path("news"), "x".repeat(250_001));
    let saved = fleet.build_cli("recorder snapshot main --out saved").run_json();

    let contents: Vec<_> =
        list_files_recursively(fleet.path("saved/web-1")).iter().map(read_text).collect();
    assert_eq!(contents, ["history"]);
    assert_contains_all(saved["captures"][0]["warnings"].to_string(), &["1 snapshot did not fit"]);
    wait_until("the recorder reports the dropped snapshot", || {
        get_first_recorder(&fleet)["troubles"].to_string().contains("web-1: a snapshot was dropped")
    });
    assert_eq!(get_first_recorder(&fleet)["recording"], 1);
}

#[test]
fn segment_with_invalid_metadata_is_kept_and_saved() {
    let Some(fleet) = Fleet::start() else { return };
    let host = fleet.build_host("web-1").with_recipe("news", COPY_FILE_RECIPE).start();
    write_file(host.path("news"), "before");
    fleet.build_cli("recorder set main news --on all --keep 1h").assert_success();
    wait_until_recording(&fleet, 1);
    fleet.build_cli("recorder snapshot main").assert_success();

    write_file(&list_ring_files(&host, "label.json")[0], "");
    write_file(host.path("news"), "after");
    let saved = fleet.build_cli("recorder snapshot main --out saved").run_json();

    let contents: Vec<_> =
        list_files_recursively(fleet.path("saved/web-1")).iter().map(read_text).collect();
    assert_eq!(contents, ["after", "before"]);
    assert_contains_all(saved["captures"][0]["warnings"].to_string(), &["invalid label"]);
    assert!(ring_contains(&host, "before"));
}

#[test]
fn crashed_app_ring_is_saved_by_name_or_pid() {
    let Some(fleet) = Fleet::start() else { return };
    let prefix = format!("till{}", fastrand::u32(..));
    let [crashed, alive] =
        ["a", "b"].map(|suffix| fleet.start_idle_app(&format!("{prefix}{suffix}")));
    let (crashed_pid, alive_pid) = (crashed.pid(), alive.pid());
    let _host = fleet.build_host("web-1").start();
    let job =
        fleet.build_cli(&format!("recorder set tills process --on all --app {prefix}*")).run_json();
    wait_until_recording(&fleet, 2);

    crashed.kill();
    fleet.wait_for_job(as_text(&job["jobs"][0]), "the crash is detected", |job| {
        job["counts"]["failed"] == 1
    });

    for (glob, mut expected_pids) in [
        (format!("{prefix}a"), vec![crashed_pid]),
        (crashed_pid.to_string(), vec![crashed_pid]),
        (format!("{prefix}*"), vec![crashed_pid, alive_pid]),
    ] {
        let saved =
            fleet.build_cli(&format!("capture flight-recorder --on all --app {glob}")).run_json();
        expected_pids.sort_unstable();
        assert_eq!(as_array(&saved["captures"]).len(), expected_pids.len(), "{saved:#}");
        for (capture, pid) in as_array(&saved["captures"]).iter().zip(expected_pids) {
            let name = as_text(&capture["artifacts"][0]["name"]);
            assert_contains_all(name, &[&format!("/tills/{}-{pid}/", as_text(&capture["app"]))]);
        }
    }
    fleet
        .build_cli("capture flight-recorder --on all --app unrecorded")
        .assert_exit_code(2)
        .assert_output_contains(&["no app matches"]);
}

#[test]
fn renewal_waits_for_exclusive_tool_of_previous_job() {
    let Some(fleet) = Fleet::start() else { return };
    let recipe = format!("exclusive = 'tool'\nstop.run = ['sleep', '2']\n{COPY_FILE_RECIPE}");
    let host = fleet
        .build_host("web-1")
        .with_recipe("news", &recipe)
        .with_config("max_duration = '1s'")
        .start();
    write_file(host.path("news"), "");

    fleet.build_cli("recorder set main news --on all --keep 1h").assert_success();

    let states = wait_for_value("three jobs have ended", || {
        let jobs = fleet.get("/jobs");
        let ended = as_array(&jobs).iter().filter(|job| !job["ended_at"].is_null());
        let states: Vec<_> = ended.map(|job| job["state"].clone()).collect();
        (states.len() >= 3).then_some(states)
    });
    assert!(states.iter().all(|state| state == "succeeded"), "{states:?}");
}
