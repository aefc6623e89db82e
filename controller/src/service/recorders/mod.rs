//! Flight recorders: persistent rules, implemented by ordinary jobs whose files stay on the hosts.
//!
//! Invariant: a recorder's jobs lack consent, so neither the controller nor the worker lets them
//! suspend APM or restart an app.
//! Invariant: a recorder's jobs have the scope of the token that set it, also on later hosts.

mod reconciler;

use std::sync::Arc;

use fleetcap_protocol::{
    api::{Recorder, RecorderRule, Role},
    model::DurationMs,
    text::{format_suggestion, truncate_text},
};
use tokio_util::sync::CancellationToken;

use super::{
    coverage::{MAX_RETENTION, build_job_request, load_coverage},
    dependencies::Dependencies,
    hosts::{is_queryable, select},
    jobs::{JobService, submit::validate_request},
    operation::Operation,
};
use crate::{
    auth::{AuditLog, Principal, Requirement},
    clock::Clock,
    error::{Result, bail_with},
    model::{Alphabet, JobKind, is_valid_name},
    store::{
        Store, hosts,
        recorders::{self, RecorderRow},
        to_json,
    },
};

const MIN_RETENTION: DurationMs = DurationMs::from_secs(1);
const MAX_RECORDERS: usize = 32;

pub struct RecorderService {
    store: Store,
    clock: Clock,
    shutdown: CancellationToken,
    audit_log: Arc<AuditLog>,
    jobs: Arc<JobService>,
}

impl RecorderService {
    pub(super) fn new(
        dependencies: &Dependencies,
        audit_log: Arc<AuditLog>,
        jobs: Arc<JobService>,
    ) -> Self {
        Self {
            store: dependencies.store.clone(),
            clock: dependencies.clock.clone(),
            shutdown: dependencies.shutdown.clone(),
            audit_log,
            jobs,
        }
    }

    pub async fn list_recorders(&self, principal: &Principal) -> Result<Vec<Recorder>> {
        self.audit_log.require_viewer(principal).await?;
        self.list_matching_recorders(|recorder| is_visible(principal, recorder)).await
    }

    pub(super) async fn list_all_recorders(&self) -> Result<Vec<Recorder>> {
        self.list_matching_recorders(|_| true).await
    }

    async fn list_matching_recorders(
        &self,
        is_match: impl Fn(&RecorderRow) -> bool,
    ) -> Result<Vec<Recorder>> {
        let mut recorder_rows = recorders::list_recorders(self.store.reader_pool()).await?;
        recorder_rows.retain(is_match);
        let mut results = Vec::new();
        for recorder in recorder_rows {
            results.push(
                load_coverage(&self.store, &recorder, self.clock.now())
                    .await?
                    .into_response(recorder, self.clock.now()),
            );
        }
        Ok(results)
    }

    /// Stores `rule`, and returns after a job is submitted for the hosts that currently match.
    pub async fn set_recorder(
        &self,
        principal: &Principal,
        mut rule: RecorderRule,
    ) -> Result<Recorder> {
        let audit_event =
            principal.new_audit_event("recorder.set", truncate_text(&to_json(&rule), 1000));
        let operation = Operation::new(principal, Requirement::Role(Role::Operator), audit_event);
        let mut recorder = operation
            .run(&self.store, &self.audit_log, |operation| async move {
                (rule.name, rule.recipe) =
                    (rule.name.trim().to_lowercase(), rule.recipe.trim().into());
                principal.restrict_job(&rule.recipe, &mut rule.app, &mut rule.params)?;
                rule.on = select::resolve_stored_selector(&self.store, &rule.on).await?;
                self.validate_rule(principal, &rule).await?;
                let (set_by, set_at) = (principal.actor.to_string(), self.clock.now());
                let (permissions, error) = (principal.permissions.clone(), String::new());
                let recorder = RecorderRow { rule, set_by, permissions, set_at, error };
                let mut transaction = operation.begin_write().await?;
                let existing = recorders::list_recorders(&mut *transaction).await?;
                require_control(principal, &existing, &recorder.rule.name)?;
                recorders::upsert_recorder(&mut *transaction, &recorder).await?;
                if recorders::list_recorders(&mut *transaction).await?.len() > MAX_RECORDERS {
                    bail_with!(
                        Conflict,
                        "the limit is {MAX_RECORDERS} recorders; remove one first"
                    );
                }
                operation.commit(transaction, &()).await?;
                Ok(recorder)
            })
            .await?;
        self.stop_outdated_recorder_jobs().await?;
        self.reconcile_recorder(&mut recorder).await?;
        Ok(load_coverage(&self.store, &recorder, self.clock.now())
            .await?
            .into_response(recorder, self.clock.now()))
    }

    pub async fn remove_recorder(&self, principal: &Principal, name: &str) -> Result<()> {
        let name = truncate_text(&name.trim().to_lowercase(), 100);
        let audit_event = principal.new_audit_event("recorder.remove", &name);
        let operation = Operation::new(principal, Requirement::Role(Role::Operator), audit_event);
        operation
            .run(&self.store, &self.audit_log, |operation| async move {
                let mut transaction = operation.begin_write().await?;
                let existing = recorders::list_recorders(&mut *transaction).await?;
                require_control(principal, &existing, &name)?;
                let iter_names = || {
                    let visible =
                        existing.iter().filter(|recorder| is_visible(principal, recorder));
                    visible.map(|recorder| recorder.rule.name.as_str())
                };
                if !iter_names().any(|existing| existing == name) {
                    bail_with!(
                        NotFound,
                        "there is no recorder `{name}`; {}",
                        format_suggestion(&name, iter_names())
                    );
                }
                recorders::delete_recorder(&mut *transaction, &name).await?;
                operation.commit(transaction, &()).await
            })
            .await?;
        self.stop_outdated_recorder_jobs().await
    }

    /// Accepts a rule that matches no host, since hosts may enroll later. Rejects a rule that none
    /// of its matching hosts can run.
    async fn validate_rule(&self, principal: &Principal, rule: &RecorderRule) -> Result<()> {
        if !is_valid_name(&rule.name, Alphabet::RECORDER) {
            bail_with!(Invalid, "a recorder's name is 1 to 64 ASCII letters, digits, `-` and `_`");
        }
        if !(MIN_RETENTION..=MAX_RETENTION).contains(&rule.keep()) {
            bail_with!(
                Invalid,
                fields = ["keep"],
                "`keep` must be from {MIN_RETENTION} to {MAX_RETENTION}"
            );
        }
        let request = validate_request(build_job_request(rule))?;
        let mut hosts = hosts::list_hosts(self.store.reader_pool()).await?;
        hosts.retain(|host| rule.on.matches_host(&host.name, &host.labels));
        let matches_any_host = !hosts.is_empty();
        let mut hosts = select::filter_accessible_hosts(principal, hosts);
        if matches_any_host && hosts.is_empty() {
            return Err(select::out_of_scope_error(principal, &rule.on.to_string()));
        }
        hosts.retain(|host| is_queryable(host, self.clock.now()));
        if hosts.is_empty() {
            return Ok(());
        }
        self.jobs.require_eligible_host(
            &self.jobs.check_eligibility(&request, JobKind::Recorder, hosts).await?,
        )
    }
}

/// Scopes cannot be compared in general, so a scoped token sees only the recorders of its own scope.
fn is_visible(principal: &Principal, recorder: &RecorderRow) -> bool {
    !principal.is_scoped() || principal.permissions.has_scope_of(&recorder.permissions)
}

/// Fails if the recorder `name` exists, and was set with a higher role or with another scope.
fn require_control(principal: &Principal, existing: &[RecorderRow], name: &str) -> Result<()> {
    match existing.iter().find(|recorder| recorder.rule.name == name) {
        Some(recorder) if !is_visible(principal, recorder) => bail_with!(
            Forbidden,
            code = OutOfScope,
            "the recorder {name} was set with another scope, so it is out of scope: {}",
            principal.describe_restrictions()
        ),
        Some(recorder) => principal.require_role(recorder.permissions.role),
        None => Ok(()),
    }
}
