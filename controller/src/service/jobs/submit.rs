//! Plans and submits jobs. Every job is created by [`JobService::submit_job`].

use std::collections::BTreeMap;

use fleetcap_protocol::{
    api::{CaptureCounts, Job, JobPlan, JobRequest, PlannedCapture, Role},
    model::{App, DurationMs, JobId, RecipeSpec, Timestamp},
    text::{format_count, truncate_text},
    wire::{RingBufferSpec, START_BARRIER_TIMEOUT},
};

use super::{
    JobService,
    targets::{Target, iter_eligible_hosts, retain_due_targets},
    to_capture_response, to_job_response,
};
use crate::{
    auth::{Principal, Requirement},
    error::{Error, Result, bail_with},
    model::{AlertRef, CaptureStatus, JobKind, JobRef, JobSpec},
    outbox::JobEvent,
    service::{
        coverage::{RECORDER_JOB_DURATION, load_coverage},
        operation::Operation,
        text::format_truncated_list,
        validation::validate_single_line,
    },
    store::{
        hosts::{self, HostRow},
        jobs::{self, CaptureRow, JobRow, JobScope},
        recorders, to_json,
    },
};

const DEFAULT_DURATION: DurationMs = DurationMs::from_secs(30);
const DEFAULT_START_TIMEOUT: DurationMs = DurationMs::from_secs(30);
const MAX_DURATION_OPTION: DurationMs = DurationMs::from_secs(86_400);
const MAX_CAPTURES_PER_JOB: usize = 100_000;

/// The inputs of a submission that are not part of the API's request.
#[derive(Clone, Copy, Default)]
pub struct SubmitOptions<'a> {
    /// Also seeds the host sample, so a plan and a job with the same key have the same hosts.
    pub idempotency_key: Option<&'a str>,
    /// Set only by a flight recorder.
    pub ring: Option<&'a RingBufferSpec>,
}

impl<'a> SubmitOptions<'a> {
    pub fn from_key(idempotency_key: Option<&'a str>) -> Self {
        Self { idempotency_key, ring: None }
    }
}

/// A validated job that has not been stored yet.
struct PlannedJob {
    request: JobRequest,
    spec: JobSpec,
    plan: JobPlan,
    job_scope: JobScope,
    capture_rows: Vec<CaptureRow>,
}

impl JobService {
    pub async fn plan_job(
        &self,
        principal: &Principal,
        request: JobRequest,
        options: SubmitOptions<'_>,
    ) -> Result<JobPlan> {
        let audit_event = principal.new_audit_event("job.plan", format_audit_detail(&request));
        Operation::new(principal, Requirement::Role(Role::Operator), audit_event)
            .run(&self.store, &self.audit_log, |_| async move {
                Ok(self.build_planned_job(principal, request, options).await?.plan)
            })
            .await
    }

    pub async fn submit_job(
        &self,
        principal: &Principal,
        request: JobRequest,
        options: SubmitOptions<'_>,
    ) -> Result<Job> {
        let audit_event = principal.new_audit_event("job.start", format_audit_detail(&request));

        let operation = Operation::new(principal, Requirement::Role(Role::Operator), audit_event)
            .with_idempotency_key(options.idempotency_key, &request);
        let get_existing_job =
            async move |id: JobId| self.get_job(principal, &JobRef::Id(id)).await;
        operation
            .run(&self.store, &self.audit_log, |operation| async move {
                if let Some(id) = operation.load_response(self.store.reader_pool()).await? {
                    return get_existing_job(id).await;
                }
                let planned_job = self.build_planned_job(principal, request, options).await?;
                if planned_job.plan.needs_consent() && !planned_job.request.consent {
                    return Err(Error::NeedsConsent(Box::new(planned_job.plan)));
                }
                // Planning may have waited for host queries, during which the token may have expired.
                self.authenticator.revalidate_principal(principal).await?;
                let (job, scope, captures) = planned_job.into_rows(principal, self.clock.now());
                let operation = operation
                    .with_audit_detail(&format_count(captures.len(), "capture"))
                    .with_audit_job(job.id);

                let mut transaction = operation.begin_write().await?;
                if let Some(id) = operation.load_response(&mut *transaction).await? {
                    drop(transaction);
                    return get_existing_job(id).await;
                }
                jobs::insert_job(&mut transaction, &job, &scope, &captures).await?;
                self.publisher
                    .publish_job_event(&mut transaction, job.id, JobEvent::Started)
                    .await?;
                operation.commit(transaction, &job.id).await?;
                self.notifier.notify_job_changed(job.id);
                tracing::info!(
                    job = %job.id,
                    recipe = %job.spec.recipe,
                    by = %job.created_by,
                    captures = captures.len(),
                    "job accepted"
                );

                let to_capture = |capture| to_capture_response(job.id, capture, Vec::new());
                let captures = Some(captures.into_iter().map(to_capture).collect());
                Ok(Job { captures, ..to_job_response(job, Vec::new()) })
            })
            .await
    }

    async fn build_planned_job(
        &self,
        principal: &Principal,
        request: JobRequest,
        options: SubmitOptions<'_>,
    ) -> Result<PlannedJob> {
        let mut request = validate_request(self.apply_alert_defaults(principal, request).await?)?;
        principal.restrict_job(&request.recipe, &mut request.app, &mut request.params)?;
        let fleet = hosts::list_hosts(self.store.reader_pool()).await?;
        let apm_off_cap = self.engine_settings.compute_apm_off_cap(fleet.len()) as u32;
        let seed =
            options.idempotency_key.map_or_else(|| JobId::random().to_string(), str::to_owned);
        let kind = JobKind::new(&request.recipe, options.ring);
        let mut warnings = Vec::new();
        let mut targets =
            self.resolve_targets(principal, &request, kind, fleet, &seed, &mut warnings).await?;
        if let Some(ring) = options.ring {
            self.retain_due_recorder_targets(&ring.recorder, &mut targets).await?;
            if targets.is_empty() {
                bail_with!(Conflict, "the recorder {} has nothing more to start", ring.recorder);
            }
        }

        let spec = build_job_spec(&request, options.ring, &targets);
        let host_count = iter_eligible_hosts(&targets).count() as u32;
        validate_synchronized_start(&spec, host_count, apm_off_cap)?;
        let default_duration =
            if kind == JobKind::Recorder { RECORDER_JOB_DURATION } else { DEFAULT_DURATION };
        let duration = request.duration.unwrap_or(default_duration.min(spec.max_duration));
        let (capture_rows, planned_captures) = build_captures(&targets)?;
        let recipes =
            || iter_eligible_hosts(&targets).map(|(_, eligible_host)| eligible_host.recipe());
        warnings.extend(recipes().find_map(|recipe| recipe.caveat.clone()));
        if recipes().zip(recipes().skip(1)).any(|(previous, next)| previous.digest != next.digest) {
            let recipe = &spec.recipe;
            warnings.push(format!(
                "the recipe {recipe} differs between hosts; `fleetcap hosts` shows where"
            ));
        }
        let has_hold =
            |host: &&hosts::HostRow| host.apm.as_ref().is_some_and(|apm| apm.hold.is_some());
        let held_host_names = format_truncated_list(
            iter_eligible_hosts(&targets)
                .map(|(host, _)| host)
                .filter(has_hold)
                .map(|host| &host.name),
        );
        if spec.suspends_apm && !held_host_names.is_empty() {
            warnings.push(format!(
                "the capture is rejected on {held_host_names} if APM is on, because of a hold; \
                 run `fleetcap worker release` on the host to end it"
            ));
        }
        if spec.suspends_apm && host_count > apm_off_cap {
            warnings.push(format!(
                "at most {apm_off_cap} hosts may have APM off concurrently, so the rest are queued"
            ));
        }
        let plan = JobPlan {
            recipe: spec.recipe.clone(),
            duration,
            stop_timeout: spec.stop_timeout,
            suspends_apm: spec.suspends_apm,
            restarts_app: spec.max_concurrent_restarts.is_some(),
            pauses_app: spec.pauses_app,
            overhead: recipes().map(|recipe| recipe.overhead).max().unwrap_or_default(),
            max_apm_off_duration: spec
                .suspends_apm
                .then(|| compute_max_apm_off_duration(&spec, duration, host_count)),
            apm_off_cap: spec.suspends_apm.then_some(apm_off_cap),
            restart_at_once: spec.get_rolling_limit().or(spec.pauses_app.then_some(host_count)),
            captures: planned_captures,
            warnings,
        };
        // The captures already list the hosts, and a long list would slow every read of the job.
        request.hosts = Vec::new();
        let job_scope = build_job_scope(&request, targets);
        Ok(PlannedJob { request, spec, plan, job_scope, capture_rows })
    }

    /// If `request` references an alert and names no hosts, targets it at the alert's host.
    async fn apply_alert_defaults(
        &self,
        principal: &Principal,
        mut request: JobRequest,
    ) -> Result<JobRequest> {
        if let Some(id) = request.alert {
            self.authorizer
                .authorize_alert(principal, &AlertRef::Id(id))
                .await?
                .0
                .payload
                .set_default_host(&mut request)?;
        }
        Ok(request)
    }

    /// Narrows a recorder's job to the apps that are due for a capture.
    async fn retain_due_recorder_targets(
        &self,
        name: &str,
        targets: &mut Vec<Target>,
    ) -> Result<()> {
        let recorder_rows = recorders::list_recorders(self.store.reader_pool()).await?;
        match recorder_rows.iter().find(|recorder| recorder.rule.name == name) {
            Some(recorder) => {
                let coverage = load_coverage(&self.store, recorder, self.clock.now()).await?;
                retain_due_targets(targets, &coverage, self.clock.now());
            }
            None => targets.clear(),
        }
        Ok(())
    }
}

impl PlannedJob {
    fn into_rows(
        self,
        principal: &Principal,
        now: Timestamp,
    ) -> (JobRow, JobScope, Vec<CaptureRow>) {
        let capture_count = self.capture_rows.len() as u32;
        let failed =
            self.capture_rows.iter().filter(|capture| capture.status.state.has_ended()).count()
                as u32;
        let counts =
            CaptureCounts { pending: capture_count - failed, failed, ..CaptureCounts::default() };
        let (id, duration) = (JobId::random(), self.plan.duration);
        let job = JobRow::new(
            id,
            now,
            &principal.actor.to_string(),
            self.request,
            self.spec,
            duration,
            counts,
        );
        let job =
            JobRow { warnings: self.plan.warnings, owner_id: principal.owner_id.clone(), ..job };
        (job, self.job_scope, self.capture_rows)
    }
}

/// Normalizes `request`, and runs the checks that do not depend on the fleet.
pub(in crate::service) fn validate_request(mut request: JobRequest) -> Result<JobRequest> {
    let Some(recipe) = validate_single_line("a recipe's name", Some(&request.recipe), 200)? else {
        bail_with!(Invalid, code = RecipeRequired, "a job needs a recipe");
    };
    request.recipe = recipe;
    request.reference = validate_single_line("`ref`", request.reference.as_deref(), 500)
        .map_err(|error| error.with_fields(&["ref"]))?;
    request.run_as = validate_single_line("`run_as`", request.run_as.as_deref(), 200)
        .map_err(|error| error.with_fields(&["run_as"]))?;
    request.reason = validate_single_line("a reason", request.reason.as_deref(), 1000)?;
    request.hosts.retain(|entry| !entry.trim().is_empty());
    if request.on.is_none() && request.hosts.is_empty() {
        bail_with!(
            Invalid,
            code = HostsRequired,
            fields = ["on", "hosts"],
            "a job needs hosts, from `on` or `hosts`"
        );
    }
    if to_json(&request.params).len() > 64 << 10 {
        bail_with!(Invalid, "a job's parameters must total at most 64 KiB");
    }
    for (field, value) in [("sample", request.sample), ("restart_at_once", request.restart_at_once)]
    {
        if value == Some(0) {
            bail_with!(Invalid, fields = [field], "`{field}` must be 1 or more");
        }
    }
    for (field, duration, min_duration) in [
        ("stop_timeout", request.stop_timeout, DurationMs::from_millis(1)),
        ("start_within", request.start_within, DurationMs::from_millis(100)),
        ("snapshot_every", request.snapshot_every, DurationMs::from_millis(100)),
    ] {
        if duration
            .is_some_and(|duration| !(min_duration..=MAX_DURATION_OPTION).contains(&duration))
        {
            bail_with!(
                Invalid,
                fields = [field],
                "`{field}` must be from {min_duration} to {MAX_DURATION_OPTION}"
            );
        }
    }
    if JobKind::new(&request.recipe, None) == JobKind::RestoreApm {
        request.duration = Some(DurationMs::ZERO);
    }
    Ok(request)
}

/// Merges the hosts' recipes, which may differ, using each field's most conservative value.
fn build_job_spec(
    request: &JobRequest,
    ring: Option<&RingBufferSpec>,
    targets: &[Target],
) -> JobSpec {
    let recipes = || iter_eligible_hosts(targets).map(|(_, eligible_host)| eligible_host.recipe());
    let get_max_duration = |get_duration: fn(&RecipeSpec) -> DurationMs| {
        recipes().map(get_duration).max().unwrap_or_default()
    };
    let host_count = recipes().count() as u32;
    let restart_at_once = request.restart_at_once.unwrap_or(host_count / 4).clamp(1, host_count);
    let pauses_app = recipes().any(|recipe| recipe.pauses_app);
    JobSpec {
        recipe: request.recipe.clone(),
        params: request.params.clone(),
        app_filter: request.app.clone().filter(|_| recipes().any(|recipe| recipe.multi_process)),
        run_as: request.run_as.clone(),
        stop_timeout: request
            .stop_timeout
            .unwrap_or_else(|| get_max_duration(|recipe| recipe.stop_timeout)),
        snapshot_interval: request.snapshot_every,
        ring: ring.cloned(),
        start_timeout: request.start_within.unwrap_or(DEFAULT_START_TIMEOUT),
        has_start_barrier: request.together,
        suspends_apm: recipes().any(|recipe| recipe.suspends_apm),
        max_concurrent_restarts: recipes()
            .any(|recipe| recipe.restarts_app)
            .then_some(restart_at_once),
        pauses_app,
        max_concurrent_pauses: (pauses_app && restart_at_once < host_count)
            .then_some(restart_at_once),
        can_snapshot: recipes().all(|recipe| recipe.can_snapshot),
        can_pause: recipes().all(|recipe| recipe.can_pause),
        start_limit: get_max_duration(|recipe| recipe.start_timeout),
        end_limit: get_max_duration(|recipe| recipe.cleanup_timeout),
        max_duration: iter_eligible_hosts(targets)
            .map(|(_, eligible_host)| eligible_host.max_duration())
            .min()
            .unwrap_or_default(),
    }
}

fn validate_synchronized_start(spec: &JobSpec, host_count: u32, apm_off_cap: u32) -> Result<()> {
    if spec.has_start_barrier && spec.suspends_apm && host_count > apm_off_cap {
        bail_with!(
            Invalid,
            fields = ["together", "sample"],
            "`together` would switch APM off on {host_count} hosts concurrently, and the fleet's \
             cap is {apm_off_cap}; add `sample` {apm_off_cap}, or omit `together`"
        );
    }
    if let Some(max_concurrent) = spec
        .get_rolling_limit()
        .filter(|&max_concurrent| spec.has_start_barrier && host_count > max_concurrent)
    {
        let verb = spec.get_impact_verb();
        bail_with!(
            Invalid,
            fields = ["together", "restart_at_once"],
            "`together` would {verb} apps on {host_count} hosts concurrently, and the limit is \
             {max_concurrent}; omit `together`, or raise the limit with `restart_at_once` \
             {host_count}"
        );
    }
    Ok(())
}

/// Computes the worst case, which is the last wave: each earlier wave adds one stop timeout.
fn compute_max_apm_off_duration(
    spec: &JobSpec,
    duration: DurationMs,
    host_count: u32,
) -> DurationMs {
    let wave_count = host_count.div_ceil(spec.get_rolling_limit().unwrap_or(host_count));
    let barrier_timeout =
        if spec.has_start_barrier { START_BARRIER_TIMEOUT } else { DurationMs::ZERO };
    spec.start_limit
        + barrier_timeout
        + duration
        + spec.stop_timeout * wave_count.into()
        + DurationMs::from_secs(1)
}

fn build_captures(targets: &[Target]) -> Result<(Vec<CaptureRow>, Vec<PlannedCapture>)> {
    let (mut rows, mut planned_captures) = (Vec::new(), Vec::new());
    for Target { host, eligibility } in targets {
        let (eligible_host, error) = (eligibility.as_ref().ok(), eligibility.as_ref().err());
        let apps = eligible_host.map_or(&[][..], |eligible_host| &eligible_host.apps);
        let recipe = eligible_host.map(|eligible_host| eligible_host.recipe());
        for app in apps.iter().map(Some).chain(apps.is_empty().then_some(None)) {
            let suspends_apm = recipe.is_some_and(|recipe| recipe.suspends_apm);
            planned_captures.push(PlannedCapture {
                host: host.name.clone(),
                app: app.map(|app| app.name.clone()),
                pid: app.map(|app| app.process.pid),
                also_loses_apm: if suspends_apm {
                    list_affected_apps(host, app)
                } else {
                    Vec::new()
                },
                restarts_app: recipe.is_some_and(|recipe| recipe.restarts_app),
                pauses_app: recipe.is_some_and(|recipe| recipe.pauses_app),
                error: error.cloned(),
            });
            rows.push(CaptureRow {
                number: rows.len() as u32,
                host: host.name.clone(),
                app: app.cloned(),
                status: error
                    .cloned()
                    .map_or_else(CaptureStatus::new_waiting, CaptureStatus::new_rejected),
            });
        }
    }
    if rows.len() > MAX_CAPTURES_PER_JOB {
        bail_with!(
            Invalid,
            fields = ["on", "app"],
            "a job has at most {MAX_CAPTURES_PER_JOB} captures; narrow `on` or `app`"
        );
    }
    Ok((rows, planned_captures))
}

/// Lists the apps that lose APM without being traced. `*` means every app on the host.
fn list_affected_apps(host: &HostRow, traced_app: Option<&App>) -> Vec<String> {
    match &host.apm {
        Some(apm) if apm.per_app && traced_app.is_some() => Vec::new(),
        None if host.info.is_some() => Vec::new(),
        _ => vec!["*".to_owned()],
    }
}

fn build_job_scope(request: &JobRequest, targets: Vec<Target>) -> JobScope {
    let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for Target { host, .. } in targets {
        groups.entry(host.labels).or_default().push(host.name);
    }
    JobScope {
        recipe: request.recipe.clone(),
        app: request.app.clone(),
        hosts: groups.into_iter().collect(),
        has_unenrolled_hosts: false,
    }
}

/// Summarizes `request` for the audit trail.
fn format_audit_detail(request: &JobRequest) -> String {
    let format_option = |name: &str, value: Option<String>| {
        Some(format!("{name} {}", truncate_text(&value?, 1000)))
    };
    let host_list = (!request.hosts.is_empty()).then(|| format_truncated_list(&request.hosts));
    let parts = [
        Some(truncate_text(&request.recipe, 200)),
        format_option("on", request.on.as_ref().map(ToString::to_string)),
        format_option("hosts", host_list),
        format_option("app", request.app.as_ref().map(ToString::to_string)),
        format_option("for", request.duration.map(|duration| duration.to_string())),
        format_option("with", (!request.params.is_empty()).then(|| to_json(&request.params))),
        format_option("as", request.run_as.clone()),
        format_option("ref", request.reference.clone()),
        format_option("alert", request.alert.map(|alert| alert.to_string())),
        format_option("reason:", request.reason.clone()),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}
