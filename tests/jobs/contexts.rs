//! Named contexts, and `fleetcap login` with a token.

use std::os::unix::fs::PermissionsExt;

use fleetcap_test_support::*;

fn list_host_names(cli: Cli) -> Vec<String> {
    as_array(&cli.run_json()).iter().map(|host| as_text(&host["name"]).to_owned()).collect()
}

#[test]
fn named_contexts_select_the_fleet() {
    let Some((first, second)) = Fleet::start().zip(Fleet::start()) else { return };
    let _hosts = (first.build_host("first-1").start(), second.build_host("second-1").start());
    let user = Sandbox::new();
    let build_cli = |arguments| user.build_fleetcap_cli(arguments);

    build_cli("context add prod").arg(first.get_context_file()).assert_success();
    build_cli("context add staging").arg(second.get_context_file()).assert_success();
    assert_eq!(list_host_names(build_cli("hosts")), ["first-1"]);
    assert_eq!(list_host_names(build_cli("hosts --context staging")), ["second-1"]);
    assert_eq!(
        list_host_names(build_cli("hosts").env("FLEETCAP_CONTEXT", "staging")),
        ["second-1"]
    );

    build_cli("context use staging").assert_success();
    assert_eq!(list_host_names(build_cli("hosts")), ["second-1"]);
    let contexts = build_cli("context list").run_json();
    assert_eq!(
        contexts[1],
        json!({ "name": "staging", "url": second.read_context().url, "current": true })
    );
    assert_eq!(build_cli("version").run_json()["controller"], env!("CARGO_PKG_VERSION"));

    build_cli("context add prod").arg(second.get_context_file()).assert_exit_code(2);
    build_cli("context use prdo")
        .assert_exit_code(2)
        .assert_output_contains(&["did you mean `prod`"]);
    write_file(user.path("prod"), read_text(second.get_context_file()));
    build_cli("hosts --context prod")
        .assert_exit_code(2)
        .assert_output_contains(&["both a context and a file"]);
    assert_eq!(list_host_names(build_cli("hosts --context ./prod")), ["second-1"]);

    build_cli("context remove staging --yes").assert_success();
    build_cli("hosts")
        .assert_exit_code(2)
        .assert_output_contains(&["there is no context `staging`"]);
}

#[test]
fn login_verifies_private_ca_with_the_token() {
    let Some(fleet) = Fleet::start() else { return };
    let (user, context) = (Sandbox::new(), fleet.read_context());
    let issued = fleet.build_cli("token create on-call --role viewer").run_json();
    let build_login =
        |stdin: &str| user.build_fleetcap_cli("login --name prod").arg(&context.url).stdin(stdin);

    build_login("not-a-token").assert_exit_code(2).assert_output_contains(&["cannot verify"]);
    build_login("").assert_exit_code(2).assert_output_contains(&["--ca", "stdin"]);
    assert_eq!(user.build_fleetcap_cli("context list").run_json(), json!([]));

    let result = build_login(&format!("\u{feff}{}\r\n", as_text(&issued["token"]))).run_json();

    assert_eq!((&result["name"], &result["role"]), (&json!("on-call"), &json!("viewer")));
    user.build_fleetcap_cli("hosts").assert_success();
    let files = list_files_recursively(user.path(""));
    let file = files.iter().find(|file| file.ends_with("contexts/prod.toml")).unwrap();
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o077, 0);
    assert_contains_all(read_text(file), &[context.ca.unwrap().trim()]);
}
