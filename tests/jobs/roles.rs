//! What the CLI and the API tell a token whose role is too low.

use fleetcap_test_support::*;
use reqwest::Method;

const SENDER_TOKEN_COMMAND: &str = "token create alerts --role sender";

#[test]
fn sender_is_told_the_role_that_each_command_needs() {
    let Some(fleet) = Fleet::start() else { return };
    let issued = fleet.build_cli(SENDER_TOKEN_COMMAND).run_json();
    for (command, role) in [
        ("hosts", "viewer"),
        ("status last", "viewer"),
        ("capture process --on all", "operator"),
        ("mark last deployed", "operator"),
        ("download last --out files", "operator"),
        ("assign last", "operator"),
        ("apm restore all", "operator"),
        ("hosts remove all --yes", "admin"),
        ("token list", "admin"),
    ] {
        fleet
            .build_cli(command)
            .env("FLEETCAP_TOKEN", as_text(&issued["token"]))
            .assert_exit_code(2)
            .assert_output_contains(&[&format!("needs the role {role}")]);
    }
}

#[test]
fn sender_can_read_no_route() {
    let Some(fleet) = Fleet::start() else { return };
    let issued = fleet.build_cli(SENDER_TOKEN_COMMAND).run_json();
    let document = fleet.get("/openapi.json");
    let paths = document["paths"].as_object().unwrap().iter();
    let routes_without_api_token = ["/ca", "/ca/{token_id}", "/sign-in-methods", "/worker/welcome"];
    let paths = paths.filter(|(path, item)| {
        item.get("get").is_some()
            && !routes_without_api_token.contains(&path.trim_start_matches("/api/v1"))
    });
    let paths: Vec<_> = paths.map(|(path, _)| path.replace(['{', '}'], "")).collect();
    assert!(paths.len() > 20, "{paths:?}");
    for path in paths {
        let (status, body) =
            fleet.send_request(as_text(&issued["token"]), Method::GET, &path, |request| request);
        assert_eq!(status, 403, "{path}: {body}");
    }
}
