//! Lists hosts, their apps and their recipes, and drains and removes hosts.

pub(super) mod apm;
pub(super) mod catalogs;
mod checks;
mod enroll;
mod orphans;
mod overdue_events;
mod overview;
pub(super) mod select;

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use fleetcap_protocol::{
    api::{
        ApmState, Host, HostAction, HostApps, HostChange, HostFilter, QueueConfig, Recipe, Role,
    },
    model::{App, AppGlob, Catalog, Digest, DurationMs, HostName, RESTORE_APM, Timestamp},
    text::format_count,
    wire::{QueryKind, QueryResult},
};
use moka::future::Cache;

use self::catalogs::{Catalogs, compute_query_timeout};
use super::{
    dependencies::Dependencies, operation::Operation, text::format_truncated_list,
    validation::validate_single_line,
};
use crate::{
    auth::{AuditLog, Principal, Requirement},
    clock::Clock,
    error::{Result, bail_with},
    messaging::ChangeNotifier,
    outbox::EventPublisher,
    store::{
        Connection, GroupCommit, Store,
        audit::AuditEvent,
        hosts::{self, HostRow, ObligationRow},
    },
};

pub struct HostService {
    store: Store,
    publisher: Arc<EventPublisher>,
    group_commit: GroupCommit,
    clock: Clock,
    notifier: ChangeNotifier,
    queue_config: QueueConfig,
    catalog_cache: Cache<Digest, Arc<Catalog>>,
    audit_log: Arc<AuditLog>,
}

impl HostService {
    pub(super) fn new(dependencies: &Dependencies, audit_log: Arc<AuditLog>) -> Self {
        Self {
            store: dependencies.store.clone(),
            publisher: dependencies.publisher.clone(),
            group_commit: dependencies.group_commit.clone(),
            clock: dependencies.clock.clone(),
            notifier: dependencies.notifier.clone(),
            queue_config: dependencies.queue_config.clone(),
            catalog_cache: Cache::new(catalogs::MAX_CACHED_CATALOGS),
            audit_log,
        }
    }

    pub async fn list_hosts(&self, principal: &Principal, filter: HostFilter) -> Result<Vec<Host>> {
        self.build_host_responses(principal, self.select_host_page(principal, &filter).await?).await
    }

    pub(super) async fn build_host_responses(
        &self,
        principal: &Principal,
        hosts: Vec<HostRow>,
    ) -> Result<Vec<Host>> {
        let catalogs = self.get_catalogs(&hosts.iter().collect::<Vec<_>>()).await?;
        let most_common_digests = find_most_common_digests(&catalogs);
        let to_response = |host: HostRow| {
            let recipes = catalogs.get(&host.name).into_iter().flat_map(|catalog| &catalog.recipes);
            let differing = recipes.filter(|(name, recipe)| {
                most_common_digests[name.as_str()] != recipe.digest
                    && *name != RESTORE_APM
                    && principal.can_run_recipe(name)
            });
            let failed_undos =
                host.info.iter().flat_map(|host_info| host_info.failed_undos.clone()).collect();
            let (version, os) =
                host.info.map(|host_info| (host_info.version, host_info.os)).unzip();
            Host {
                differing_recipes: differing.map(|(name, _)| name.clone()).collect(),
                failed_undos,
                name: host.name,
                online: host.is_online,
                labels: host.labels,
                draining: host.is_draining,
                conflict: host.has_conflict,
                version,
                os,
                last_seen: host.last_seen,
            }
        };
        Ok(hosts.into_iter().map(to_response).collect())
    }

    pub async fn list_apps(
        &self,
        principal: &Principal,
        filter: HostFilter,
    ) -> Result<Vec<HostApps>> {
        let hosts = self.select_host_page(principal, &filter).await?;
        let queried_hosts: Vec<&HostRow> =
            hosts.iter().filter(|host| is_queryable(host, self.clock.now())).collect();
        let query = QueryKind::Apps { matching: filter.app, roots_only: false, with_usage: true };
        let mut apps_by_host = self.send_apps_query(&queried_hosts, query).await;
        let to_response = |host: &HostRow| {
            let (mut apps, error) = match apps_by_host.remove(&host.name) {
                Some((apps, 0)) => (apps, None),
                Some((apps, omitted_count)) => {
                    let omitted_count = format_count(omitted_count, "more app");
                    (
                        apps,
                        Some(format!("the host has {omitted_count}; narrow the list with `app`")),
                    )
                }
                None => (Vec::new(), Some(self.describe_unreachable(host))),
            };
            apps.retain(|app| principal.can_access_app(app));
            HostApps { host: host.name.clone(), apps, error }
        };
        Ok(hosts.iter().map(to_response).collect())
    }

    /// Returns the apps of each host that responds, and the number of apps that it omitted.
    pub(super) async fn query_apps(
        &self,
        hosts: &[&HostRow],
        app_glob: Option<AppGlob>,
        roots_only: bool,
    ) -> HashMap<HostName, (Vec<App>, usize)> {
        let query = QueryKind::Apps { matching: app_glob, roots_only, with_usage: false };
        self.send_apps_query(hosts, query).await
    }

    async fn send_apps_query(
        &self,
        hosts: &[&HostRow],
        query: QueryKind,
    ) -> HashMap<HostName, (Vec<App>, usize)> {
        /// A Windows host runs `appcmd` three times to list its IIS pools.
        const IIS_QUERY_TIMEOUT: Duration = Duration::from_secs(15);
        let is_windows =
            |host: &&HostRow| host.info.as_ref().is_some_and(|info| info.os == "windows");
        let (windows_hosts, other_hosts): (Vec<_>, Vec<_>) =
            hosts.iter().copied().partition(is_windows);
        let query_hosts = |group: Vec<&HostRow>, extra_timeout| {
            let keys = group.iter().map(|host| host.key.clone()).collect();
            let timeout = compute_query_timeout(hosts.len()) + extra_timeout;
            self.notifier.query_hosts(keys, query.clone(), timeout)
        };
        let (windows_responses, other_responses) = tokio::join!(
            query_hosts(windows_hosts, IIS_QUERY_TIMEOUT),
            query_hosts(other_hosts, Duration::ZERO)
        );
        let extract_apps = |(host, response)| match response {
            QueryResult::Apps { apps, omitted } => Some((host, (apps, omitted))),
            _ => None,
        };
        windows_responses.into_iter().chain(other_responses).filter_map(extract_apps).collect()
    }

    /// Explains why `host` did not respond to a query, or was not queried.
    pub(super) fn describe_unreachable(&self, host: &HostRow) -> String {
        let reason = if host.has_conflict {
            "two live workers share this host's identity; on the copy, delete the worker's data \
             directory and enroll it under another name"
        } else if !self.notifier.is_queue_up() {
            "the controller cannot reach the queue; check Redis, or run `fleetcap doctor`"
        } else if host.is_online {
            "the host did not answer; check that its worker is running and can reach Redis"
        } else {
            "the host is offline; check that its worker is running and can reach Redis"
        };
        reason.to_owned()
    }

    pub async fn list_recipes(
        &self,
        principal: &Principal,
        filter: HostFilter,
    ) -> Result<Vec<Recipe>> {
        let hosts = self.select_host_page(principal, &filter).await?;
        let mut catalogs = self.get_catalogs(&hosts.iter().collect::<Vec<_>>()).await?;
        // A heartbeat reports a changed catalog within seconds, so only a small fleet is queried.
        const MAX_QUERIED_HOSTS: usize = 100;
        let may_be_outdated = |host: &&HostRow| {
            hosts.len() <= MAX_QUERIED_HOSTS || !catalogs.contains_key(&host.name)
        };
        let queryable_hosts = hosts.iter().filter(|host| is_queryable(host, self.clock.now()));
        let queried_hosts: Vec<&HostRow> = queryable_hosts.filter(may_be_outdated).collect();
        catalogs.extend(
            self.refresh_catalogs(&queried_hosts, compute_query_timeout(queried_hosts.len()))
                .await?,
        );
        let mut versions = BTreeMap::new();
        for host in &hosts {
            let specs =
                catalogs.get(&host.name).into_iter().flat_map(|catalog| catalog.recipes.values());
            for spec in specs
                .filter(|spec| spec.name != RESTORE_APM && principal.can_run_recipe(&spec.name))
            {
                let version = (&spec.name, spec.digest, spec.suspends_apm, spec.restarts_app);
                let new_recipe = || Recipe { spec: spec.clone(), hosts: Vec::new() };
                versions.entry(version).or_insert_with(new_recipe).hosts.push(host.name.clone());
            }
        }
        Ok(versions.into_values().collect())
    }

    /// Applies the action, and returns the hosts that changed.
    pub async fn apply_host_action(
        &self,
        principal: &Principal,
        request: HostAction,
        idempotency_key: Option<&str>,
    ) -> Result<Vec<HostName>> {
        let audit_event = principal.new_audit_event(format!("host.{}", request.action), "");
        let request_audit_event = audit_event.with_detail(&request.on.to_string());
        let operation =
            Operation::new(principal, Requirement::Role(Role::Admin), request_audit_event)
                .with_idempotency_key(idempotency_key, &request);
        operation
            .run(&self.store, &self.audit_log, |operation| async move {
                let mut transaction = operation.begin_write().await?;
                if let Some(changed_hosts) = operation.load_response(&mut *transaction).await? {
                    return Ok(changed_hosts);
                }
                let (changed_hosts, audit_events) =
                    update_hosts(&mut transaction, principal, &request, &audit_event, &self.clock)
                        .await?;
                operation.commit_with_events(transaction, &changed_hosts, &audit_events).await?;
                changed_hosts
                    .iter()
                    .for_each(|host| self.notifier.notify_host_changed(host.clone()));
                Ok(changed_hosts)
            })
            .await
    }
}

/// Returns whether `host` is likely to respond: it is online, or has just enrolled.
pub fn is_queryable(host: &HostRow, now: Timestamp) -> bool {
    const ENROLLMENT_GRACE_PERIOD: DurationMs = DurationMs::from_secs(10);
    let is_new = host.info.is_none() && now.since(host.enrolled_at) < ENROLLMENT_GRACE_PERIOD;
    !host.has_conflict && (host.is_online || is_new)
}

/// Maps each recipe name to the digest of the version that most hosts have.
pub(super) fn find_most_common_digests(catalogs: &Catalogs) -> HashMap<&str, Digest> {
    let mut counts: HashMap<(&str, Digest), usize> = HashMap::new();
    for (name, recipe) in catalogs.values().flat_map(|catalog| &catalog.recipes) {
        *counts.entry((name, recipe.digest)).or_default() += 1;
    }
    let mut rarest_first: Vec<_> = counts.into_iter().collect();
    rarest_first.sort_unstable_by_key(|&(version, host_count)| (host_count, version));
    rarest_first.into_iter().map(|(version, _)| version).collect()
}

/// Returns the hosts that changed, and an audit event for each.
async fn update_hosts(
    db: &mut Connection,
    principal: &Principal,
    request: &HostAction,
    audit_event: &AuditEvent,
    clock: &Clock,
) -> Result<(Vec<HostName>, Vec<AuditEvent>)> {
    principal.require_all_apps()?;
    let reason = validate_single_line("a reason", request.reason.as_deref(), 1000)?;
    let selected =
        select::filter_matching_hosts(principal, &request.on, hosts::list_hosts(&mut *db).await?)?;
    let obligations = apm::group_by_host(hosts::list_obligations(&mut *db).await?);
    let get_obligations =
        |host: &HostRow| obligations.get(&host.name).map_or(&[][..], Vec::as_slice);
    let may_have_apm_off = |host: &&HostRow| {
        let state = apm::compute_stored_apm_state(host, get_obligations(host));
        // A host that never sent a heartbeat was never sent a capture.
        let is_unconfirmed =
            matches!(state, ApmState::Off | ApmState::Unknown) && host.info.is_some();
        is_unconfirmed || !get_obligations(host).is_empty()
    };
    match request.action {
        HostChange::ClearObligations if reason.is_none() => {
            bail_with!(
                Invalid,
                fields = ["reason"],
                "clearing obligations requires `reason`: state how you know that APM is on, or \
                 who will restore it"
            );
        }
        HostChange::Remove
            if reason.is_none() && selected.iter().any(|host| may_have_apm_off(&host)) =>
        {
            bail_with!(
                Conflict,
                fields = ["reason"],
                "APM may be off on {}, and removing a host ends its overdue APM alerts; give a \
                 `reason` for the audit trail",
                format_truncated_list(
                    selected.iter().filter(may_have_apm_off).map(|host| &host.name)
                )
            );
        }
        _ => {}
    }

    let (mut changed_hosts, mut audit_events) = (Vec::new(), Vec::new());
    for host in &selected {
        // A healthy running capture keeps its obligation, or a later fault would go undetected.
        let should_waive = |obligation: &&ObligationRow| match request.action {
            HostChange::Remove => true,
            HostChange::ClearObligations => apm::is_obligation_uncertain(obligation, clock.now()),
            HostChange::Drain | HostChange::Undrain => false,
        };
        let mut jobs = HashSet::new();
        for obligation in get_obligations(host).iter().filter(should_waive) {
            hosts::waive_obligation(db, obligation).await?;
            jobs.insert(obligation.job);
        }
        let is_changed = match request.action {
            HostChange::Drain => hosts::set_draining(&mut *db, &host.name, true).await?,
            HostChange::Undrain => hosts::set_draining(&mut *db, &host.name, false).await?,
            HostChange::Remove => hosts::delete_host(&mut *db, &host.name).await.map(|()| true)?,
            HostChange::ClearObligations => !jobs.is_empty(),
        };
        if is_changed {
            let mut audit_event = audit_event.with_detail(host.name.as_str());
            if !jobs.is_empty() {
                audit_event = audit_event
                    .with_detail(&format!("excused from {}", format_truncated_list(jobs)));
            }
            let event_with_reason =
                reason.as_ref().map(|reason| audit_event.with_detail(&format!("reason: {reason}")));
            audit_events.push(event_with_reason.unwrap_or(audit_event));
            changed_hosts.push(host.name.clone());
        }
    }
    Ok((changed_hosts, audit_events))
}
