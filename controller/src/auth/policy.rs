//! The authorization rules: roles, token scopes, and the visibility of jobs and alerts.
//!
//! Invariant: a scoped token can access only a job that it could have started: one with an allowed
//! recipe and app, all of whose hosts matched the token's selector at submission.
//! Invariant: a scoped token sees only the alerts that it sent, or that have a job in its scope.

use std::{fmt::Display, sync::Arc};

use fleetcap_protocol::{
    api::{ErrorCode, Role},
    model::{
        App, AppGlob, HostName, JobId, Labels, PERFVIEW_PARAM, ParamValue, Params, RESTORE_APM,
    },
    text::format_list,
};

use super::{audit_log::AuditLog, principal::Principal};
use crate::{
    error::{Error, ErrorKind, Result, bail_with},
    model::{Actor, AlertRef, IdPrefix, JobRef, Permissions},
    store::{
        Store,
        alerts::{self, AlertRow},
        audit::AuditEvent,
        jobs::{self, JobRow, JobScope},
    },
};

/// These record more than their `app`, so a token that is limited to apps must list them.
const WHOLE_HOST_RECIPES: [&str; 3] = ["intellitrace-launch", "perfview", "tcpdump"];

/// The permission that an operation requires of its principal.
#[derive(Debug, Clone, Copy)]
pub enum Requirement {
    /// The sender role, or at least the operator role.
    Sender,
    Role(Role),
    UnscopedAdmin,
}

impl Principal {
    pub fn require(&self, requirement: Requirement) -> Result<()> {
        match requirement {
            Requirement::Sender if self.permissions.role == Role::Sender => Ok(()),
            Requirement::Sender => self.require_role(Role::Operator),
            Requirement::Role(role) => self.require_role(role),
            Requirement::UnscopedAdmin => self.require_unscoped_admin(),
        }
    }

    pub fn require_role(&self, role: Role) -> Result<()> {
        let (actor, token_role) = (&self.actor, self.permissions.role);
        if token_role >= role {
            return Ok(());
        }
        let message = format!(
            "this operation needs the role {role}, but the token `{actor}` has the role \
             {token_role}; ask an admin for another token"
        );
        let error = Error::new(ErrorKind::Forbidden, message);
        Err(if role == Role::Viewer { error.with_code(ErrorCode::SenderOnly) } else { error })
    }

    /// Guards fleet-wide operations, which a scoped token could use to widen or bypass its scope.
    pub fn require_unscoped_admin(&self) -> Result<()> {
        self.require_role(Role::Admin)?;
        if self.is_scoped() {
            bail_with!(
                Forbidden,
                "this operation requires an unscoped admin token, but {}",
                self.describe_restrictions()
            );
        }
        Ok(())
    }

    pub fn is_scoped(&self) -> bool {
        self.permissions.is_scoped()
    }

    pub fn can_access_host(&self, host: &HostName, labels: &Labels) -> bool {
        self.permissions.on.as_ref().is_none_or(|selector| selector.matches_host(host, labels))
    }

    pub fn can_run_recipe(&self, recipe: &str) -> bool {
        let Permissions { recipes, apps, .. } = &self.permissions;
        match recipes.is_empty() {
            true => apps.is_empty() || !WHOLE_HOST_RECIPES.contains(&recipe),
            false => recipes.iter().any(|name| name == recipe),
        }
    }

    pub fn can_access_app(&self, app: &App) -> bool {
        let apps = &self.permissions.apps;
        apps.is_empty() || apps.iter().any(|allowed| allowed.matches(app))
    }

    /// A job without `app` may record any process. Restoring APM records none.
    pub fn can_target_app(&self, recipe: &str, app: Option<&AppGlob>) -> bool {
        let apps = &self.permissions.apps;
        apps.is_empty()
            || (recipe == RESTORE_APM && app.is_none())
            || app.is_some_and(|app| apps.iter().any(|allowed| allowed.contains_glob(app)))
    }

    /// Guards an action that affects every app on a host.
    pub fn require_all_apps(&self) -> Result<()> {
        if !self.permissions.apps.is_empty() {
            bail_with!(
                Forbidden,
                code = OutOfScope,
                "whole hosts are out of scope: {}",
                self.describe_restrictions()
            );
        }
        Ok(())
    }

    /// Checks a job's recipe and app. A missing `app` defaults to the only one in scope.
    pub fn restrict_job(
        &self,
        recipe: &str,
        app: &mut Option<AppGlob>,
        params: &mut Params,
    ) -> Result<()> {
        if recipe == "diagnose" && !self.can_run_recipe(PERFVIEW_PARAM) {
            params.insert(PERFVIEW_PARAM.to_owned(), ParamValue::Boolean(false));
        }
        let restrictions = self.describe_restrictions();
        if !self.can_run_recipe(recipe) {
            bail_with!(
                Forbidden,
                code = OutOfScope,
                "the recipe {recipe} is out of scope: {restrictions}"
            );
        }
        match (&app, &self.permissions.apps[..]) {
            _ if self.can_target_app(recipe, app.as_ref()) => {}
            (None, [only_app]) => *app = Some(only_app.clone()),
            (None, _) => bail_with!(
                Forbidden,
                code = OutOfScope,
                fields = ["app"],
                "add `app`: {restrictions}"
            ),
            (Some(app), _) if app.is_pid() => {
                bail_with!(
                    Forbidden,
                    code = OutOfScope,
                    "give the app's name instead of {app}: {restrictions}"
                )
            }
            (Some(app), _) => {
                bail_with!(
                    Forbidden,
                    code = OutOfScope,
                    "the app `{app}` is out of scope: {restrictions}"
                )
            }
        }
        Ok(())
    }

    /// Returns whether this token could have started a job with the recipe and hosts in `scope`.
    pub fn can_access_job(&self, scope: &JobScope) -> bool {
        let mut host_groups = scope.hosts.iter();
        self.can_run_recipe(&scope.recipe)
            && self.can_target_app(&scope.recipe, scope.app.as_ref())
            && !(scope.has_unenrolled_hosts && self.permissions.on.is_some())
            && host_groups
                .all(|(labels, hosts)| hosts.iter().all(|host| self.can_access_host(host, labels)))
    }

    /// Appends a scoped token's `owner_id`, so that it cannot resolve or rewrite others' alerts.
    pub fn qualify_alert_identity(&self, identity: String) -> String {
        if self.is_scoped() { format!("{identity} {}", self.owner_id) } else { identity }
    }

    /// Describes the token's scope, as the last clause of a `Forbidden` error.
    pub fn describe_restrictions(&self) -> String {
        let Permissions { on, recipes, apps, .. } = &self.permissions;
        let hosts = on.as_ref().map(|selector| format!("hosts that match `{selector}`"));
        let recipes = (!recipes.is_empty()).then(|| format!("the recipes {}", recipes.join(", ")));
        let apps = (!apps.is_empty()).then(|| format!("the apps {}", format_list(apps, 20)));
        let restrictions: Vec<String> = hosts.into_iter().chain(recipes).chain(apps).collect();
        format!("the token `{}` is limited to {}", self.actor, restrictions.join(" and "))
    }
}

/// Resolves job and alert references for a principal, and audits each denial.
pub struct Authorizer {
    store: Store,
    audit_log: Arc<AuditLog>,
}

impl Authorizer {
    pub fn new(store: Store, audit_log: Arc<AuditLog>) -> Self {
        Self { store, audit_log }
    }

    /// Checks `role` and the token's scope. Returns the job, and `audit_event` with the job's id.
    pub async fn authorize_job(
        &self,
        principal: &Principal,
        reference: &JobRef,
        role: Role,
        audit_event: AuditEvent,
    ) -> Result<(JobRow, AuditEvent)> {
        let job = self.find_job(principal, reference).await;
        let audit_event = AuditEvent { job: job.as_ref().ok().map(|job| job.id), ..audit_event };
        self.audit_log.audit_if_denied(&audit_event, principal.require_role(role)).await?;
        let job = job?;
        let scope_check = async {
            if principal.is_scoped()
                && !principal
                    .can_access_job(&jobs::get_scope(self.store.reader_pool(), job.id).await?)
            {
                bail_with!(
                    Forbidden,
                    code = OutOfScope,
                    "the job {} is out of scope: {}",
                    job.id,
                    principal.describe_restrictions()
                );
            }
            Ok(())
        };
        self.audit_log.audit_if_denied(&audit_event, scope_check.await).await?;
        Ok((job, audit_event))
    }

    pub async fn find_job(&self, principal: &Principal, reference: &JobRef) -> Result<JobRow> {
        let db = self.store.reader_pool();
        let not_found_error = |reference: &dyn Display| {
            Error::new(ErrorKind::NotFound, format!("there is no job `{reference}`"))
                .with_code(ErrorCode::JobNotFound)
        };
        match reference {
            JobRef::Id(id) => jobs::find_job(db, *id).await?.ok_or_else(|| not_found_error(id)),
            JobRef::Prefix(prefix) => {
                let Some(normalized) = prefix.normalize() else {
                    return Err(not_found_error(prefix));
                };
                select_unique_match(jobs::find_by_prefix(db, &normalized).await?, "jobs", prefix)?
                    .ok_or_else(|| not_found_error(prefix))
            }
            JobRef::Last => {
                let creator = principal.actor.to_string();
                match jobs::find_latest_by_creator(db, &creator, &principal.owner_id).await? {
                    Some(job) => Ok(job),
                    None => bail_with!(
                        NotFound,
                        code = JobNotFound,
                        "the token `{creator}` has started no job"
                    ),
                }
            }
        }
    }

    /// Returns the alert and its jobs that `principal` may see. Fails if the alert is out of scope.
    pub async fn authorize_alert(
        &self,
        principal: &Principal,
        reference: &AlertRef,
    ) -> Result<(AlertRow, Vec<JobId>)> {
        self.audit_log.require_viewer(principal).await?;
        let alert = self.find_alert(reference).await?;
        let format_message = || {
            format!("the alert {} is out of scope: {}", alert.id, principal.describe_restrictions())
        };
        let jobs = self.list_visible_jobs(principal, &alert).await?;
        let jobs = jobs.ok_or_else(|| Error::new(ErrorKind::Forbidden, format_message()));
        let jobs = self
            .audit_log
            .audit_if_denied(&principal.new_audit_event("alert.read", alert.id.to_string()), jobs)
            .await?;
        Ok((alert, jobs))
    }

    pub async fn find_alert(&self, reference: &AlertRef) -> Result<AlertRow> {
        let db = self.store.reader_pool();
        let not_found_error = |reference: &dyn Display| {
            Error::new(ErrorKind::NotFound, format!("there is no alert `{reference}`"))
                .with_code(ErrorCode::AlertNotFound)
        };
        match reference {
            AlertRef::Id(id) => {
                alerts::find_alert(db, *id).await?.ok_or_else(|| not_found_error(id))
            }
            AlertRef::Prefix(prefix) => {
                let Some(normalized) = prefix.normalize() else {
                    return Err(not_found_error(prefix));
                };
                select_unique_match(
                    alerts::find_by_prefix(db, &normalized).await?,
                    "alerts",
                    prefix,
                )?
                .ok_or_else(|| not_found_error(prefix))
            }
        }
    }

    /// Returns `None` if `principal` may not see the alert itself.
    pub async fn list_visible_jobs(
        &self,
        principal: &Principal,
        alert: &AlertRow,
    ) -> Result<Option<Vec<JobId>>> {
        let (db, mut visible_jobs) = (self.store.reader_pool(), Vec::new());
        for job in alerts::list_job_ids(db, alert.id).await? {
            if !principal.is_scoped() || principal.can_access_job(&jobs::get_scope(db, job).await?)
            {
                visible_jobs.push(job);
            }
        }
        let owner_id = alert.payload.owner_id.as_ref().unwrap_or(&alert.payload.sender);
        let is_owner_or_trigger =
            *owner_id == principal.owner_id || matches!(principal.actor, Actor::Trigger(_));
        Ok((!principal.is_scoped() || is_owner_or_trigger || !visible_jobs.is_empty())
            .then_some(visible_jobs))
    }
}

fn select_unique_match<T>(
    mut matches: Vec<T>,
    plural_noun: &str,
    prefix: &IdPrefix,
) -> Result<Option<T>> {
    if matches.len() > 1 {
        bail_with!(Invalid, "several {plural_noun} begin with `{prefix}`; give more of the id");
    }
    Ok(matches.pop())
}
