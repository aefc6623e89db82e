//! TLS, routes and status codes. The routes and their types are listed in `fleetcap_protocol::api`.
//!
//! Invariant: this module has no business logic, and reads the database only through the service.

mod access;
mod admission;
mod alerts;
mod body_budget;
mod connections;
mod console;
mod download;
mod events;
mod extract;
mod file_limit;
mod hooks;
mod hosts;
mod jobs;
mod monitor;
mod oidc;
mod openapi;
mod problem;
mod recorders;
mod report;
mod revalidation;
mod serve;
mod session;
mod state;
mod upload_frames;
mod worker;

use axum::{
    Router,
    extract::DefaultBodyLimit,
    http::header::CONTENT_TYPE,
    middleware::{from_fn, from_fn_with_state, map_response},
    routing::get,
};
use bytes::Bytes;
use fleetcap_protocol::api::PREFIX;
use utoipa::OpenApi;

pub use self::{
    admission::AdmissionControl,
    monitor::build_monitoring_router,
    serve::{bind_listener, serve},
    state::AppState,
};
use self::{
    openapi::{ApiDocument, add_tag, finalize_openapi_document},
    state::Routes,
};

pub fn build_api_router(state: AppState) -> Router {
    let routes = add_tag("Jobs", jobs::build_routes())
        .merge(add_tag("Hosts", hosts::build_routes()))
        .merge(add_tag("Recorders", recorders::build_routes()))
        .merge(add_tag("Alerts", alerts::build_routes()))
        .merge(add_tag("Access", access::build_routes().merge(oidc::build_routes())))
        .merge(add_tag("Workers", worker::build_routes()));
    let (router, document) =
        Routes::with_openapi(ApiDocument::openapi()).nest(PREFIX, routes).split_for_parts();
    let latency_histograms = monitor::LatencyHistograms::new(&document);
    let document = Bytes::from(finalize_openapi_document(document));
    let get_document = async move || ([(CONTENT_TYPE, "application/json")], document);
    router
        .merge(hooks::build_otlp_routes())
        .route(&format!("{PREFIX}/openapi.json"), get(get_document))
        .merge(monitor::build_health_routes())
        .merge(session::build_routes())
        .merge(oidc::build_browser_routes())
        .merge(console::build_routes())
        .layer(from_fn(revalidation::revalidate_response))
        .layer(from_fn(body_budget::hold_reservation))
        .layer(DefaultBodyLimit::max(body_budget::MAX_BODY_BYTES))
        .layer(map_response(problem::finalize_response))
        .layer(from_fn_with_state(latency_histograms, monitor::record_latency))
        .with_state(state)
}
