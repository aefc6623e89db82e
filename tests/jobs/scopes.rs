//! Tokens that are limited to apps, and the flight recorders of scoped operators.

use fleetcap_test_support::*;

fn create_token(fleet: &Fleet, arguments: &str) -> String {
    as_text(&fleet.build_cli(&format!("token create {arguments}")).run_json()["token"]).to_owned()
}

#[test]
fn app_scope_limits_jobs_their_files_and_the_app_list() {
    let Some(fleet) = Fleet::start() else { return };
    let [cart, payroll] = ["cart", "payroll"].map(|name| format!("{name}{}", fastrand::u16(..)));
    let apps = [&cart, &payroll].map(|name| fleet.start_idle_app(name));
    let _host =
        fleet.build_host("web-1").with_config(&format!("apps = ['{cart}', '{payroll}']")).start();
    let token = create_token(&fleet, "cart-team --role admin --app cart*");
    let build_scoped_cli =
        |arguments: &str| fleet.build_cli(arguments).env("FLEETCAP_TOKEN", &token);
    let capture = "capture process --on all --for 0s";
    let other_jobs = [format!("{capture} --app {payroll}"), capture.to_owned()]
        .map(|command| fleet.build_cli(&command).run_json());

    let own_job = build_scoped_cli(capture).run_json();

    let captured_apps =
        Vec::from_iter(as_array(&own_job["captures"]).iter().map(|capture| &capture["app"]));
    assert_eq!(captured_apps, [&json!(cart)]);
    for app in [payroll.clone(), "*".to_owned(), "c*".to_owned(), apps[1].pid().to_string()] {
        let output = build_scoped_cli(&format!("{capture} --app {app}")).assert_exit_code(2);
        output.assert_output_contains(&["limited to the apps cart*"]);
    }
    build_scoped_cli("capture tcpdump --on all")
        .assert_exit_code(2)
        .assert_output_contains(&["out of scope"]);
    let error = build_scoped_cli("hosts drain web-1").run_json_with_exit_code(2);
    assert_eq!(error["code"], "out_of_scope");
    for job in &other_jobs {
        let command = format!("download {} --out files", as_text(&job["id"]));
        build_scoped_cli(&command).assert_exit_code(2).assert_output_contains(&["out of scope"]);
    }
    assert_eq!(build_scoped_cli("jobs").run_json().as_array().map(Vec::len), Some(1));
    let listed_apps = build_scoped_cli("apps").assert_success().stdout;
    assert!(listed_apps.contains(&cart) && !listed_apps.contains(&payroll), "{listed_apps}");
    let hint =
        build_scoped_cli(&format!("{capture} --app cart-missing")).assert_exit_code(2).stderr;
    assert!(hint.contains(&cart) && !hint.contains(&payroll), "{hint}");
}

#[test]
fn operator_records_only_hosts_in_scope_including_later_ones() {
    let Some(fleet) = Fleet::start() else { return };
    let start_host = |name, role| {
        let config = format!("labels = {{ role = '{role}' }}\napps = ['none']");
        fleet.build_host(name).with_config(&config).start()
    };
    let _first_hosts = [start_host("web-1", "web"), start_host("db-1", "db")];
    let [web_token, db_token, unscoped_token] = ["web --on role=web", "db --on role=db", "all"]
        .map(|arguments| create_token(&fleet, &format!("{arguments} --role operator")));
    let build_cli =
        |token: &str, arguments| fleet.build_cli(arguments).env("FLEETCAP_TOKEN", token);

    build_cli(&web_token, "recorder set load process --on all").assert_success();
    let _later_hosts = [start_host("db-2", "db"), start_host("web-2", "web")];

    let recorder = wait_for_value("both web hosts are recording", || {
        let recorder = build_cli(&web_token, "recorder list").run_json()[0].clone();
        as_array(&recorder["hosts"]).contains(&json!("web-2")).then_some(recorder)
    });
    assert_eq!(recorder["hosts"], json!(["web-1", "web-2"]));
    build_cli(&web_token, "recorder snapshot load").assert_success();
    assert_eq!(build_cli(&db_token, "recorder list").run_json(), json!([]));
    fleet.build_cli("recorder set by-admin process --on role=none").assert_success();
    for (token, command) in [
        (&db_token, "recorder remove load --yes"),
        (&db_token, "recorder set load process --on all"),
        (&web_token, "recorder set other process --on role=db"),
        (&unscoped_token, "recorder remove by-admin --yes"),
    ] {
        build_cli(token, command).assert_exit_code(2).assert_output_contains(&["the token"]);
    }
    build_cli(&web_token, "recorder remove load --yes").assert_success();
}

#[test]
fn app_scoped_diagnose_recorder_keeps_its_job() {
    let Some(fleet) = Fleet::start() else { return };
    let name = format!("cart{}", fastrand::u16(..));
    let _app = fleet.start_idle_app(&name);
    let _host = fleet.build_host("web-1").with_config(&format!("apps = ['{name}']")).start();
    let token = create_token(&fleet, &format!("cart-team --role operator --app {name}"));
    let set_recorder = || {
        let command = fleet.build_cli("recorder set cart diagnose --on all");
        command.env("FLEETCAP_TOKEN", &token).run_json()["jobs"].clone()
    };

    // Setting a rule stops each job that differs from it.
    let (first_jobs, second_jobs) = (set_recorder(), set_recorder());

    assert_eq!(second_jobs, first_jobs);
    assert_eq!(fleet.get_job(as_text(&first_jobs[0]))["stopped"], false);
}
