//! Tests single sign-on against Glewlwyd, a real OIDC provider. `scenarios.py` has the steps.

#![cfg(target_os = "linux")]

use fleetcap_test_support::*;

const SCRIPT_PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/sso/scenarios.py");
const CLIENT_SECRET: &str = "secret-of-the-client";

/// The highest role is neither the first nor the last.
const GROUP_MAPPINGS: &str = "
groups = [
  { name = 'staff', role = 'viewer' },
  { name = 'sre', role = 'admin' },
  { name = 'web-team', role = 'operator', on = 'role=web', apps = ['sso-shop*'] },
]";

const NOTE_RECIPE: &str = r#"
start.run = ["true"]
snapshot.run = ["sh", "-c", 'echo note >"$FLEETCAP_OUT/note.txt"']
"#;

/// A controller that has not yet contacted its provider, which the scenario starts.
struct Fixture {
    fleet: Fleet,
    command: Cli,
    _ports: [Port; 2],
}

impl Fixture {
    /// `None` means that the test was skipped.
    fn start() -> Option<Self> {
        let (glewlwyd, python) =
            (find_program("glewlwyd")?, find_cached_path("playwright/bin/python")?);
        find_program("openssl")?;
        let ports = [(); 2].map(|()| Port::reserve());
        let [proxy_port, provider_port] = ports.each_ref().map(|port| port.number.to_string());
        let config = format!(
            "[oidc]\nissuer = 'http://localhost:{proxy_port}/api/oidc'\nclient_id = \
             'fleetcap'\nclient_secret = '{CLIENT_SECRET}'{GROUP_MAPPINGS}"
        );
        let fleet = Fleet::builder()?.with_config(&config).start();
        write_file(fleet.path("ca.pem"), fleet.read_context().ca.unwrap());
        let command = (fleet.build_program_cli(python, "-B").arg(SCRIPT_PATH))
            .env("GLEWLWYD", glewlwyd)
            .env("PROXY_PORT", proxy_port)
            .env("PROVIDER_PORT", provider_port)
            .env("CLIENT_SECRET", CLIENT_SECRET)
            .env("CONTROLLER_URL", fleet.read_context().url)
            .env("FLEETCAP", get_cli_path())
            .env("ADMIN_CONTEXT", fleet.get_context_file());
        Some(Self { fleet, command, _ports: ports })
    }
}

fn run_scenario(scenario: &str) {
    let Some(Fixture { fleet: _fleet, command, _ports }) = Fixture::start() else { return };
    command.arg(scenario).assert_success();
}

#[test]
fn console_signs_in_through_provider_and_returns_to_requested_page() {
    let Some(chromium) = find_program("chromium") else { return };
    let Some(Fixture { fleet: _fleet, command, _ports }) = Fixture::start() else { return };
    command.arg("sign_in_to_console").env("CHROMIUM", chromium).assert_success();
}

#[test]
fn groups_determine_role_hosts_and_apps_and_audit_trail_names_user() {
    let Some(Fixture { fleet, command, _ports }) = Fixture::start() else { return };
    let apps = ["sso-shop", "sso-billing"].map(|name| fleet.start_idle_app(name));
    let pids = apps.each_ref().map(|app| app.pid().to_string());
    let _hosts = [("web-1", "web"), ("db-1", "db")].map(|(name, role)| {
        let config = format!("labels.role = '{role}'\napps = {pids:?}");
        fleet.build_host(name).with_config(&config).with_recipe("note", NOTE_RECIPE).start()
    });
    command.arg("map_groups").assert_success();
}

#[test]
fn user_without_mapped_group_gets_no_token() {
    run_scenario("reject_unmapped_users");
}

#[test]
fn provider_rejects_code_without_its_pkce_verifier() {
    run_scenario("enforce_pkce");
}

#[test]
fn key_rotation_needs_no_restart_and_retires_old_key() {
    run_scenario("rotate_key");
}

#[test]
fn id_token_with_invalid_claim_or_signature_is_rejected() {
    run_scenario("reject_invalid_tokens");
}

#[test]
fn replayed_callback_and_id_token_are_rejected() {
    run_scenario("reject_replays");
}

#[test]
fn login_code_works_once_and_only_with_its_verifier() {
    run_scenario("exchange_login_code");
}

#[test]
fn revoking_user_ends_all_sign_ins_of_that_user_only() {
    run_scenario("revoke_user");
}
