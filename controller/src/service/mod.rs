//! The service layer: one struct for each area, which authorizes its operations and performs them.
//!
//! Invariant: every method that is called for a user takes a `Principal` and authorizes it.
//! Invariant: a requested write is an `Operation`, and notifications are sent after its commit.
//! Invariant: this layer never sends a capture to a host. The engine reads jobs from the database.
//! Invariant: a service uses only the services that [`Services::new`] constructs before it.

mod alerts;
mod artifacts;
mod coverage;
mod dependencies;
mod doctor;
mod hosts;
mod idempotency;
mod jobs;
mod maintenance;
mod metrics;
mod operation;
mod recorders;
mod reports;
mod sessions;
mod single_sign_on;
#[cfg(test)]
mod tests;
mod text;
mod tokens;
mod triggers;
mod validation;
mod work_items;

use std::sync::Arc;

pub use self::{
    alerts::AlertService,
    artifacts::ArtifactService,
    dependencies::{Dependencies, PublicEndpoint},
    doctor::DoctorService,
    hosts::HostService,
    jobs::{JobService, submit::SubmitOptions},
    maintenance::MaintenanceService,
    metrics::{Gauge, MetricsService},
    recorders::RecorderService,
    reports::{ReportBody, ReportService},
    sessions::{SESSION_TTL, SessionService, SignInCredential},
    single_sign_on::{PendingSignIn, ProviderResponse, SingleSignOnService},
    text::format_truncated_list,
    tokens::TokenService,
    triggers::TriggerService,
    work_items::{SubjectRef, WorkItemService},
};
use crate::auth::{AuditLog, Authenticator, Authorizer};

/// All services, for the HTTP state and the integrations. No service holds this struct.
pub struct Services {
    pub authenticator: Arc<Authenticator>,
    pub sessions: Arc<SessionService>,
    pub single_sign_on: Arc<SingleSignOnService>,
    pub tokens: Arc<TokenService>,
    pub hosts: Arc<HostService>,
    pub jobs: Arc<JobService>,
    pub artifacts: Arc<ArtifactService>,
    pub reports: Arc<ReportService>,
    pub work_items: Arc<WorkItemService>,
    pub alerts: Arc<AlertService>,
    pub triggers: Arc<TriggerService>,
    pub recorders: Arc<RecorderService>,
    pub maintenance: Arc<MaintenanceService>,
    pub doctor: Arc<DoctorService>,
    pub metrics: Arc<MetricsService>,
}

impl Services {
    pub fn new(dependencies: &Dependencies) -> Self {
        let Dependencies { settings, store, group_commit, clock, .. } = dependencies;
        let audit_log = Arc::new(AuditLog::new(group_commit.clone(), clock.clone()));
        let requests_per_second = settings.requests_per_second.get().into();
        let authenticator = Arc::new(Authenticator::new(
            store.clone(),
            audit_log.clone(),
            clock.clone(),
            requests_per_second,
        ));
        let authorizer = Arc::new(Authorizer::new(store.clone(), audit_log.clone()));
        let sessions =
            Arc::new(SessionService::new(dependencies, audit_log.clone(), authenticator.clone()));
        let single_sign_on = Arc::new(SingleSignOnService::new(
            dependencies,
            audit_log.clone(),
            authenticator.clone(),
            sessions.clone(),
        ));
        let tokens = Arc::new(TokenService::new(dependencies, audit_log.clone()));
        let hosts = Arc::new(HostService::new(dependencies, audit_log.clone()));
        let jobs = Arc::new(JobService::new(
            dependencies,
            audit_log.clone(),
            authenticator.clone(),
            authorizer.clone(),
            hosts.clone(),
        ));
        let artifacts = Arc::new(ArtifactService::new(
            dependencies,
            audit_log.clone(),
            authorizer.clone(),
            jobs.clone(),
        ));
        let reports =
            Arc::new(ReportService::new(dependencies, audit_log.clone(), authorizer.clone()));
        let work_items =
            Arc::new(WorkItemService::new(dependencies, audit_log.clone(), authorizer.clone()));
        let alerts = Arc::new(AlertService::new(
            dependencies,
            audit_log.clone(),
            authorizer.clone(),
            jobs.clone(),
            artifacts.clone(),
        ));
        let triggers = Arc::new(TriggerService::new(
            dependencies,
            authenticator.clone(),
            authorizer.clone(),
            jobs.clone(),
            work_items.clone(),
        ));
        let recorders =
            Arc::new(RecorderService::new(dependencies, audit_log.clone(), jobs.clone()));
        let maintenance =
            Arc::new(MaintenanceService::new(dependencies, artifacts.clone(), alerts.clone()));
        let doctor = Arc::new(DoctorService::new(dependencies, audit_log.clone()));
        let metrics =
            Arc::new(MetricsService::new(dependencies, recorders.clone(), doctor.clone()));
        Self {
            authenticator,
            sessions,
            single_sign_on,
            tokens,
            hosts,
            jobs,
            artifacts,
            reports,
            work_items,
            alerts,
            triggers,
            recorders,
            maintenance,
            doctor,
            metrics,
        }
    }
}
