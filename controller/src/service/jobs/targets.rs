//! Resolves the targets of a job: its hosts, their version of the recipe, and the matching apps.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
    time::{Duration, Instant},
};

use fleetcap_common::backoff::Backoff;
use fleetcap_protocol::{
    api::JobRequest,
    invalid,
    model::{
        App, AppGlob, AppRequirement, Catalog, Digest, DurationMs, HostName, RecipeSpec, Selector,
        Timestamp, ValidationError,
    },
    text::{format_count, sanitize_text},
};

use super::JobService;
use crate::{
    auth::Principal,
    error::{Result, bail_with},
    model::JobKind,
    service::{
        coverage::{Coverage, list_recorded_apps},
        hosts::{
            catalogs::{OPTIONAL_QUERY_TIMEOUT, compute_query_timeout},
            is_queryable, select,
        },
        text::format_truncated_list,
    },
    store::hosts::{self, HostRow},
};

/// Bounds the load on a host, where each capture is a separate process.
const MAX_APPS_PER_HOST: usize = 64;
/// The request fields that the reason for a host's ineligibility may name.
const ELIGIBILITY_FIELDS: [&str; 4] = ["app", "for", "params", "snapshot_every"];

/// A selected host, and whether the job can run there.
pub struct Target {
    pub host: HostRow,
    pub eligibility: std::result::Result<EligibleHost, String>,
}

pub struct EligibleHost {
    catalog: Arc<Catalog>,
    recipe: String,
    /// Empty if the capture is of the host itself.
    pub apps: Vec<App>,
}

impl EligibleHost {
    pub fn recipe(&self) -> &RecipeSpec {
        &self.catalog.recipes[&self.recipe]
    }

    pub fn max_duration(&self) -> DurationMs {
        self.catalog.max_duration
    }

    fn can_trace(&self, app: &App) -> bool {
        self.recipe().runtime.is_none_or(|runtime| app.runtime == Some(runtime))
    }
}

impl JobService {
    /// Returns the targets, of which at least one is eligible. `seed` determines the sample.
    pub(in crate::service) async fn resolve_targets(
        &self,
        principal: &Principal,
        request: &JobRequest,
        kind: JobKind,
        fleet: Vec<HostRow>,
        seed: &str,
        warnings: &mut Vec<String>,
    ) -> Result<Vec<Target>> {
        let hosts = select_job_hosts(principal, request, fleet, warnings)?;
        let mut targets = self.check_eligibility(request, kind, hosts).await?;
        self.require_eligible_host(&targets)?;
        match &request.app {
            Some(glob) => {
                let recorded_apps = match kind {
                    JobKind::SaveRing => {
                        list_recorded_apps(&self.store, glob, self.clock.now()).await?
                    }
                    _ => BTreeMap::new(),
                };
                self.resolve_apps(principal, glob, recorded_apps, &mut targets, warnings).await?
            }
            None => self.reject_if_app_required(principal, &mut targets).await?,
        }
        self.require_eligible_host(&targets)?;
        for eligible_host in targets.iter_mut().flat_map(|target| &mut target.eligibility) {
            if eligible_host.recipe().multi_process {
                eligible_host.apps.clear();
            }
        }
        if let Some(sample_size) = request.sample.map(|size| size as usize) {
            targets.retain(|target| target.eligibility.is_ok());
            if targets.len() < sample_size {
                let eligible_count = format_count(targets.len(), "host");
                warnings.push(format!(
                    "the sample has only {eligible_count}, since no more can run the job"
                ));
            }
            let compute_sample_key =
                |host: &HostRow| Digest::from_content(format!("{seed} {}", host.name).as_bytes());
            targets.sort_by_cached_key(|target| compute_sample_key(&target.host));
            targets.truncate(sample_size);
            targets.sort_by(|a, b| a.host.name.cmp(&b.host.name));
        }
        Ok(targets)
    }

    pub(in crate::service) async fn check_eligibility(
        &self,
        request: &JobRequest,
        kind: JobKind,
        hosts: Vec<HostRow>,
    ) -> Result<Vec<Target>> {
        let mut queryable_hosts: Vec<&HostRow> =
            hosts.iter().filter(|host| is_queryable(host, self.clock.now())).collect();
        let mut catalogs = self.hosts.get_catalogs(&queryable_hosts).await?;
        queryable_hosts.retain(|host| {
            catalogs
                .get(&host.name)
                .is_none_or(|catalog| validate_against_catalog(request, kind, catalog).is_err())
        });
        catalogs.extend(
            self.hosts
                .refresh_catalogs(&queryable_hosts, compute_query_timeout(queryable_hosts.len()))
                .await?,
        );
        if !hosts.iter().any(|host| is_queryable(host, self.clock.now())) {
            // The job would be rejected anyway, so check whether a worker has just reconnected.
            let offline: Vec<&HostRow> = hosts.iter().filter(|host| !host.has_conflict).collect();
            catalogs = self.hosts.refresh_catalogs(&offline, OPTIONAL_QUERY_TIMEOUT).await?;
        }
        let connecting_hosts =
            hosts.iter().filter(|host| !host.is_online && catalogs.contains_key(&host.name));
        for offline_host in
            self.wait_until_online(connecting_hosts.map(|host| &host.name).collect()).await?
        {
            catalogs.remove(offline_host);
        }
        let to_target = |host: HostRow| {
            let eligibility = match catalogs.remove(&host.name) {
                None => Err(self.hosts.describe_unreachable(&host)),
                Some(catalog) => validate_against_catalog(request, kind, &catalog)
                    .map_err(|error| error.0)
                    .map(|()| EligibleHost {
                        catalog,
                        recipe: request.recipe.clone(),
                        apps: Vec::new(),
                    }),
            };
            Target { host, eligibility }
        };
        Ok(hosts.into_iter().map(to_target).collect())
    }

    /// Waits for the heartbeats of hosts that respond but are not online yet, since the engine can
    /// send them nothing before that. Returns those that stay offline. `hosts` is usually empty,
    /// so this polls the database instead of subscribing to notifications.
    async fn wait_until_online<'a>(
        &self,
        mut hosts: Vec<&'a HostName>,
    ) -> Result<Vec<&'a HostName>> {
        let mut backoff = Backoff::new(Duration::from_millis(5), Duration::from_millis(200));
        let deadline = Instant::now() + compute_query_timeout(hosts.len());
        while !hosts.is_empty() && Instant::now() < deadline {
            backoff.wait().await;
            let offline = hosts::list_offline_hosts(self.store.reader_pool()).await?;
            hosts.retain(|host| offline.contains(host));
        }
        Ok(hosts)
    }

    /// An app in `recorded_apps` is added to its host's matches unless one of them has its name.
    async fn resolve_apps(
        &self,
        principal: &Principal,
        glob: &AppGlob,
        mut recorded_apps: BTreeMap<HostName, Vec<App>>,
        targets: &mut Vec<Target>,
        warnings: &mut Vec<String>,
    ) -> Result<()> {
        let mut apps_by_host = HashMap::new();
        // Hosts can have different versions of the recipe.
        for roots_only in [false, true] {
            let hosts: Vec<&HostRow> = iter_eligible_hosts(targets)
                .filter(|(_, eligible_host)| eligible_host.recipe().process_tree == roots_only)
                .map(|(host, _)| host)
                .collect();
            if !hosts.is_empty() {
                apps_by_host
                    .extend(self.hosts.query_apps(&hosts, Some(glob.clone()), roots_only).await);
            }
        }
        for Target { host, eligibility } in targets.iter_mut() {
            let Ok(eligible_host) = eligibility else { continue };
            let Some((mut apps, omitted_count)) = apps_by_host.remove(&host.name) else {
                *eligibility = Err(self.hosts.describe_unreachable(host));
                continue;
            };
            for app in recorded_apps.remove(&host.name).into_iter().flatten() {
                if !apps.iter().any(|existing_app| existing_app.name == app.name) {
                    apps.push(app);
                }
            }
            apps.retain(|app| eligible_host.can_trace(app));
            // Apps with no process all have the pid 0.
            let get_sort_key =
                |app: &App| (app.process.pid, (app.process.pid == 0).then(|| app.name.clone()));
            apps.sort_by_key(get_sort_key);
            apps.dedup_by_key(|app| get_sort_key(app));
            if !eligible_host.recipe().multi_process
                && (apps.len() > MAX_APPS_PER_HOST || omitted_count > 0)
            {
                *eligibility = Err(format!(
                    "`{glob}` matches more than {MAX_APPS_PER_HOST} apps; narrow `app`, or give a \
                     pid"
                ));
            } else {
                eligible_host.apps = apps;
            }
        }
        let iter_hosts_without_apps = || {
            iter_eligible_hosts(targets).filter(|(_, eligible_host)| eligible_host.apps.is_empty())
        };
        let Some((_, first)) = iter_hosts_without_apps().next() else { return Ok(()) };
        let runtime_prefix =
            first.recipe().runtime.map(|runtime| format!("{runtime} ")).unwrap_or_default();
        let no_match_message = format!(
            "no {runtime_prefix}app matches `{glob}` on {}",
            format_truncated_list(iter_hosts_without_apps().map(|(host, _)| &host.name))
        );
        if iter_eligible_hosts(targets).all(|(_, eligible_host)| eligible_host.apps.is_empty()) {
            let other_failures =
                format_failures(targets).map(|reason| format!(". Elsewhere: {reason}"));
            bail_with!(
                Invalid,
                code = NoMatchingApp,
                "{no_match_message}; {}{}",
                self.describe_traceable_apps(principal, targets).await,
                other_failures.unwrap_or_default()
            );
        }
        warnings.push(no_match_message);
        targets.retain(|target| {
            !target.eligibility.as_ref().is_ok_and(|eligible_host| eligible_host.apps.is_empty())
        });
        Ok(())
    }

    async fn reject_if_app_required(
        &self,
        principal: &Principal,
        targets: &mut [Target],
    ) -> Result<()> {
        let requires_app =
            |eligible_host: &EligibleHost| eligible_host.recipe().app == AppRequirement::Required;
        let format_reason = |eligible_host: &EligibleHost| {
            format!("the recipe {} needs an app: add `app`", eligible_host.recipe)
        };
        if iter_eligible_hosts(targets).all(|(_, eligible_host)| requires_app(eligible_host))
            && let Some((_, eligible_host)) = iter_eligible_hosts(targets).next()
        {
            bail_with!(
                Invalid,
                code = NoMatchingApp,
                fields = ["app"],
                "the recipe {} needs an app: add `app`; {}",
                eligible_host.recipe,
                self.describe_traceable_apps(principal, targets).await
            );
        }
        for Target { eligibility, .. } in targets {
            if let Some(eligible_host) =
                eligibility.as_ref().ok().filter(|eligible_host| requires_app(eligible_host))
            {
                *eligibility = Err(format_reason(eligible_host));
            }
        }
        Ok(())
    }

    /// Lists the apps that the recipe could trace on up to 20 hosts, for an error message.
    async fn describe_traceable_apps(&self, principal: &Principal, targets: &[Target]) -> String {
        let iter_sampled_hosts = || iter_eligible_hosts(targets).take(20);
        let apps_by_host = self
            .hosts
            .query_apps(
                &iter_sampled_hosts().map(|(host, _)| host).collect::<Vec<_>>(),
                None,
                false,
            )
            .await;
        let mut names = BTreeSet::new();
        for (host, eligible_host) in iter_sampled_hosts() {
            let apps = apps_by_host.get(&host.name).into_iter().flat_map(|(apps, _)| apps);
            // Apps with a runtime come first: they are the likely ones among a host's processes.
            let get_rank = |app: &App| (app.runtime.is_none(), sanitize_text(&app.name));
            let is_listed =
                |app: &&App| eligible_host.can_trace(app) && principal.can_access_app(app);
            names.extend(apps.filter(is_listed).map(get_rank));
        }
        if names.is_empty() {
            return "no app that the recipe can trace was found".into();
        }
        let names = format_truncated_list(names.into_iter().map(|(_, name)| name));
        format!("the recipe can trace {names}")
    }

    pub(in crate::service) fn require_eligible_host(&self, targets: &[Target]) -> Result<()> {
        if iter_eligible_hosts(targets).next().is_some() {
            return Ok(());
        }
        let reason = format_failures(targets).unwrap_or_default();
        if !self.notifier.is_queue_up() {
            bail_with!(Unavailable, "{reason}");
        }
        let fields: Vec<&str> = ELIGIBILITY_FIELDS
            .into_iter()
            .filter(|field| reason.contains(&format!("`{field}`")))
            .collect();
        bail_with!(Invalid, fields = fields, "{reason}")
    }
}

pub fn iter_eligible_hosts(targets: &[Target]) -> impl Iterator<Item = (&HostRow, &EligibleHost)> {
    targets.iter().filter_map(|target| Some((&target.host, target.eligibility.as_ref().ok()?)))
}

/// Formats the most common reasons why hosts cannot run the job, each with its hosts.
pub fn format_failures(targets: &[Target]) -> Option<String> {
    let mut reasons: BTreeMap<&str, Vec<_>> = BTreeMap::new();
    for Target { host, eligibility } in targets {
        if let Err(reason) = eligibility {
            reasons.entry(reason).or_default().push(&host.name);
        }
    }
    let mut reasons: Vec<_> = reasons.into_iter().collect();
    reasons.sort_by_key(|(_, hosts)| std::cmp::Reverse(hosts.len()));
    let format_reason = |(reason, hosts)| format!("{}: {reason}", format_truncated_list(hosts));
    let lines: Vec<String> = reasons.into_iter().take(5).map(format_reason).collect();
    (!lines.is_empty()).then(|| lines.join("\n"))
}

pub fn select_job_hosts(
    principal: &Principal,
    request: &JobRequest,
    fleet: Vec<HostRow>,
    warnings: &mut Vec<String>,
) -> Result<Vec<HostRow>> {
    let selector = request.on.clone().unwrap_or_else(Selector::all);
    let selector = select::resolve_host_names(&selector, &fleet);
    let mut hosts = if request.hosts.is_empty() {
        select::filter_matching_hosts(principal, &selector, fleet)?
    } else {
        let (named_hosts, unmatched) = select::resolve_host_list(
            &request.hosts,
            select::filter_accessible_hosts(principal, fleet),
        );
        if named_hosts.is_empty() {
            let reason = unmatched[..unmatched.len().min(5)].join("; ");
            bail_with!(Invalid, "the list names no host: {reason}. `fleetcap hosts` lists them");
        }
        warnings.extend(unmatched);
        select::filter_matching_hosts(principal, &selector, named_hosts)?
    };
    let mut exclude_hosts = |condition: &str, is_excluded: fn(&HostRow) -> bool| {
        let names = format_truncated_list(
            hosts.iter().filter(|host| is_excluded(host)).map(|host| &host.name),
        );
        hosts.retain(|host| !is_excluded(host));
        if hosts.is_empty() {
            bail_with!(Invalid, "every selected host {condition}: {names}");
        }
        if !names.is_empty() {
            warnings.push(format!("skipped each host that {condition}: {names}"));
        }
        Ok(())
    };
    // A draining host still accepts a job that restores APM.
    match JobKind::new(&request.recipe, None) {
        JobKind::RestoreApm => {
            exclude_hosts("has no APM switch (`[apm]` in worker.toml)", |host| {
                host.info.is_some() && host.apm.is_none()
            })?
        }
        _ => exclude_hosts("is draining (`fleetcap hosts undrain` ends that)", |host| {
            host.is_draining
        })?,
    }
    Ok(hosts)
}

/// Runs the host's own admission checks in advance, as far as its `catalog` allows.
fn validate_against_catalog(
    request: &JobRequest,
    kind: JobKind,
    catalog: &Catalog,
) -> std::result::Result<(), ValidationError> {
    let recipe = catalog.get_recipe(&request.recipe)?;
    recipe.resolve_params(&request.params)?;
    if let Some(duration) = request.duration.filter(|&duration| duration > catalog.max_duration) {
        invalid!(
            "{duration} is longer than the host's max_duration of {}; shorten `for`, or raise \
             that in worker.toml",
            catalog.max_duration
        );
    }
    if kind == JobKind::Recorder {
        let name = &recipe.name;
        if recipe.suspends_apm || recipe.restarts_app {
            invalid!(
                "{name} suspends APM or restarts apps, which a recorder never does; choose \
                 another recipe"
            );
        } else if recipe.pauses_app {
            invalid!("{name} pauses apps, which a recorder never does; choose another recipe");
        } else if !recipe.can_snapshot {
            invalid!("{name} takes no snapshots, which a recorder needs; choose another recipe");
        } else if recipe.app == AppRequirement::Required && request.app.is_none() {
            invalid!("the recipe {name} needs an app: add `app`");
        }
    }
    if request.snapshot_every.is_some() && !recipe.can_snapshot {
        invalid!("the recipe {} takes no snapshots; omit `snapshot_every`", recipe.name);
    }
    Ok(())
}

/// Removes the targets that are not due at `now`, and the hosts that cannot run the job.
pub fn retain_due_targets(targets: &mut Vec<Target>, coverage: &Coverage, now: Timestamp) {
    targets.retain_mut(|Target { host, eligibility }| {
        let Ok(eligible_host) = eligibility else { return false };
        if eligible_host.apps.is_empty() {
            return coverage.is_due(&host.name, None, now);
        }
        eligible_host.apps.retain(|app| coverage.is_due(&host.name, Some(app), now));
        !eligible_host.apps.is_empty()
    });
}
