//! The checks of `doctor` on hosts and their APM. They read stored state, and query no host.

use std::collections::BTreeSet;

use fleetcap_protocol::{
    api::{ApmState, CheckResult, CheckResults, Host, HostApm, HostFilter, Severity},
    model::HostName,
    text::format_count,
};

use super::HostService;
use crate::{auth::Principal, error::Result, service::text::format_truncated_list};

impl HostService {
    /// Checks the hosts in the scope of `principal`.
    pub async fn run_host_checks(&self, principal: &Principal) -> Result<Vec<CheckResult>> {
        let hosts = self.list_hosts(principal, HostFilter::default()).await?;
        let apm_states = self.list_apm_states(principal, HostFilter::default()).await?;
        let mut results = CheckResults::default();
        check_hosts(&mut results, &hosts);
        check_apm(&mut results, &apm_states);
        Ok(results.0)
    }
}

fn check_hosts(results: &mut CheckResults, hosts: &[Host]) {
    if hosts.is_empty() {
        let remedy = "no host has enrolled; run `fleetcap join-token create`";
        return results.add("hosts", Severity::Warning, remedy);
    }
    let online_count = hosts.iter().filter(|host| host.online).count();
    let severity = if online_count == 0 { Severity::Problem } else { Severity::Ok };
    results.add("hosts", severity, format!("{online_count} of {} online", hosts.len()));
    let select_hosts = |predicate: fn(&Host) -> bool| {
        hosts.iter().filter(move |host| predicate(host)).map(|host| &host.name)
    };
    let offline_message = "offline; check the worker there, or run `fleetcap hosts remove`";
    add_for_hosts(
        results,
        "hosts",
        Severity::Warning,
        select_hosts(|host| !host.online),
        offline_message,
    );
    let conflict_message = "two live workers share the name; enroll the clone under a new name";
    add_for_hosts(
        results,
        "hosts",
        Severity::Problem,
        select_hosts(|host| host.conflict),
        conflict_message,
    );
    let undo_failed_message =
        "an undo step fails and is being retried; `fleetcap hosts` names the capture";
    add_for_hosts(
        results,
        "hosts",
        Severity::Problem,
        select_hosts(|host| !host.failed_undos.is_empty()),
        undo_failed_message,
    );
    let recipes_differ_message =
        "recipes differ from the other hosts'; `fleetcap hosts` names them";
    add_for_hosts(
        results,
        "hosts",
        Severity::Warning,
        select_hosts(|host| !host.differing_recipes.is_empty()),
        recipes_differ_message,
    );
    let versions: BTreeSet<_> = hosts.iter().filter_map(|host| host.version.as_ref()).collect();
    if versions.len() > 1 {
        let message =
            format!("workers run {}; finish the upgrade", format_truncated_list(versions));
        results.add("hosts", Severity::Warning, message);
    }
}

fn check_apm(results: &mut CheckResults, hosts: &[HostApm]) {
    let select_hosts = |predicate: fn(&HostApm) -> bool| {
        hosts.iter().filter(move |host| predicate(host)).map(|host| &host.host)
    };
    fn is_overdue(host: &HostApm) -> bool {
        host.obligations.iter().any(|obligation| obligation.overdue)
    }
    let apm_on_count = select_hosts(|host| host.state == ApmState::On).count();
    let switch_count = select_hosts(|host| host.state != ApmState::NotConfigured).count();
    if switch_count == 0 {
        results.add("apm", Severity::Ok, "no host has a switch, so no job can turn APM off");
    } else if apm_on_count == switch_count {
        results.add(
            "apm",
            Severity::Ok,
            format!("on for the {} with a switch", format_count(apm_on_count, "host")),
        );
    }
    let overdue_message = "the APM restore is overdue; run `fleetcap apm restore HOST`";
    add_for_hosts(results, "apm", Severity::Problem, select_hosts(is_overdue), overdue_message);
    let hold_message =
        "a hold blocks captures that suspend APM; `fleetcap worker release` there ends it";
    add_for_hosts(
        results,
        "apm",
        Severity::Warning,
        select_hosts(|host| host.hold.is_some()),
        hold_message,
    );
    let not_on_message = "APM is off or unknown; run `fleetcap apm status --check` for details";
    add_for_hosts(
        results,
        "apm",
        Severity::Warning,
        select_hosts(|host| {
            matches!(host.state, ApmState::Off | ApmState::Unknown) && !is_overdue(host)
        }),
        not_on_message,
    );
}

/// Adds one result that lists `hosts`, unless `hosts` is empty.
fn add_for_hosts<'a>(
    results: &mut CheckResults,
    check: &str,
    severity: Severity,
    hosts: impl Iterator<Item = &'a HostName>,
    message: &str,
) {
    let host_names = format_truncated_list(hosts);
    if !host_names.is_empty() {
        results.add(check, severity, format!("{host_names}: {message}"));
    }
}
