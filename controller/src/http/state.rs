//! The router's state, from which each handler extracts only the service that it calls.

use std::sync::Arc;

use axum::extract::FromRef;
use utoipa_axum::router::OpenApiRouter;

use crate::{
    auth::Authenticator,
    service::{
        AlertService, ArtifactService, DoctorService, HostService, JobService, MetricsService,
        RecorderService, ReportService, Services, SessionService, SingleSignOnService,
        TokenService, WorkItemService,
    },
};

pub type Routes = OpenApiRouter<AppState>;

#[derive(Clone)]
pub struct AppState(Arc<Services>);

impl AppState {
    pub fn new(services: Arc<Services>) -> Self {
        Self(services)
    }
}

macro_rules! impl_from_ref {
    ($($field:ident: $service:ty,)*) => {$(
        impl FromRef<AppState> for Arc<$service> {
            fn from_ref(state: &AppState) -> Self {
                state.0.$field.clone()
            }
        }
    )*};
}

impl_from_ref! {
    authenticator: Authenticator,
    sessions: SessionService,
    single_sign_on: SingleSignOnService,
    tokens: TokenService,
    hosts: HostService,
    jobs: JobService,
    artifacts: ArtifactService,
    reports: ReportService,
    work_items: WorkItemService,
    alerts: AlertService,
    recorders: RecorderService,
    doctor: DoctorService,
    metrics: MetricsService,
}
