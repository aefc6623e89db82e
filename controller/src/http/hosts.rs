//! Routes for hosts and their apps, recipes and APM state.

use std::sync::Arc;

use axum::{
    Json,
    extract::{Query, State},
};
use fleetcap_protocol::{
    api::{
        CheckResult, FleetFilter, FleetPage, Host, HostAction, HostApm, HostApps, HostFilter,
        KnownRecipe, Orphans, Recipe, StopOrphansRequest,
    },
    model::HostName,
};
use utoipa_axum::routes;

use super::{
    extract::{IdempotencyKey, JsonBody},
    state::Routes,
};
use crate::{auth::Principal, error::Result, service::HostService};

type HostFilterQuery = Query<HostFilter>;
type JsonList<T> = Result<Json<Vec<T>>>;

pub fn build_routes() -> Routes {
    Routes::new()
        .routes(routes!(list_hosts))
        .routes(routes!(apply_host_action))
        .routes(routes!(stop_orphans))
        .routes(routes!(run_host_checks))
        .routes(routes!(list_apps))
        .routes(routes!(list_recipes))
        .routes(routes!(get_apm))
        .routes(routes!(get_fleet))
        .routes(routes!(list_known_recipes))
}

/// Lists hosts.
#[utoipa::path(get, path = "/hosts", params(HostFilter),
    responses((status = 200, description = "The hosts, sorted by name", body = Vec<Host>)))]
async fn list_hosts(
    State(service): State<Arc<HostService>>,
    principal: Principal,
    Query(filter): HostFilterQuery,
) -> JsonList<Host> {
    service.list_hosts(&principal, filter).await.map(Json)
}

/// Drains or removes hosts, or clears their obligations.
#[utoipa::path(post, path = "/hosts/actions", params(IdempotencyKey), request_body = HostAction,
    responses((status = 200, description = "The hosts that changed", body = Vec<HostName>)))]
async fn apply_host_action(
    State(service): State<Arc<HostService>>,
    principal: Principal,
    idempotency_key: IdempotencyKey,
    JsonBody(action): JsonBody<HostAction>,
) -> JsonList<HostName> {
    service.apply_host_action(&principal, action, idempotency_key.as_deref()).await.map(Json)
}

/// Stops the captures whose jobs are not in the database.
#[utoipa::path(post, path = "/hosts/stop-orphans", request_body = StopOrphansRequest,
    responses((status = 200, description = "The captures that were told to stop", body = Orphans)))]
async fn stop_orphans(
    State(service): State<Arc<HostService>>,
    principal: Principal,
    JsonBody(request): JsonBody<StopOrphansRequest>,
) -> Result<Json<Orphans>> {
    service.stop_orphans(&principal, request).await.map(Json)
}

/// Checks the state of the hosts in the token's scope, and of their APM.
#[utoipa::path(get, path = "/hosts/checks",
    responses((status = 200, description = "One result for each check", body = Vec<CheckResult>)))]
async fn run_host_checks(
    State(service): State<Arc<HostService>>,
    principal: Principal,
) -> JsonList<CheckResult> {
    service.run_host_checks(&principal).await.map(Json)
}

/// Queries hosts for their apps.
#[utoipa::path(get, path = "/apps", params(HostFilter),
    responses((status = 200, description = "One entry for each host", body = Vec<HostApps>)))]
async fn list_apps(
    State(service): State<Arc<HostService>>,
    principal: Principal,
    Query(filter): HostFilterQuery,
) -> JsonList<HostApps> {
    service.list_apps(&principal, filter).await.map(Json)
}

/// Lists the recipes that hosts can run.
#[utoipa::path(get, path = "/recipes", params(HostFilter),
    responses((status = 200, description = "One entry for each version", body = Vec<Recipe>)))]
async fn list_recipes(
    State(service): State<Arc<HostService>>,
    principal: Principal,
    Query(filter): HostFilterQuery,
) -> JsonList<Recipe> {
    service.list_recipes(&principal, filter).await.map(Json)
}

/// Gets the state of APM on hosts.
#[utoipa::path(get, path = "/apm", params(HostFilter),
    responses((status = 200, description = "One entry for each host", body = Vec<HostApm>)))]
async fn get_apm(
    State(service): State<Arc<HostService>>,
    principal: Principal,
    Query(filter): HostFilterQuery,
) -> JsonList<HostApm> {
    service.list_apm_states(&principal, filter).await.map(Json)
}

/// Gets host counts, the hosts where APM is not on, and one page of hosts.
#[utoipa::path(get, path = "/fleet", params(FleetFilter),
    responses((status = 200, description = "One page", body = FleetPage)))]
async fn get_fleet(
    State(service): State<Arc<HostService>>,
    principal: Principal,
    Query(filter): Query<FleetFilter>,
) -> Result<Json<FleetPage>> {
    service.get_fleet_page(&principal, filter).await.map(Json)
}

/// Lists the recipes that hosts last reported.
#[utoipa::path(get, path = "/fleet/recipes", params(HostFilter),
    responses((status = 200, description = "The recipes, sorted by name", body = Vec<KnownRecipe>)))]
async fn list_known_recipes(
    State(service): State<Arc<HostService>>,
    principal: Principal,
    Query(filter): Query<HostFilter>,
) -> Result<Json<Vec<KnownRecipe>>> {
    service.list_known_recipes(&principal, filter).await.map(Json)
}
