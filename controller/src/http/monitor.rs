//! Metrics and health endpoints for Prometheus and load balancers. They require no token.

use std::{collections::HashMap, fmt::Write, sync::Arc, time::Instant};

use axum::{
    Router,
    extract::{MatchedPath, Request, State},
    http::{Method, header::CONTENT_TYPE},
    middleware::{Next, map_response},
    response::Response,
    routing::get,
};
use fleetcap_common::setup::Metrics;
use metrics::{Histogram, counter, describe_counter, describe_histogram, histogram};
use utoipa::openapi::{OpenApi, PathItem};

use super::{problem, state::AppState};
use crate::{
    error::Result,
    service::{DoctorService, Gauge, MetricsService},
};

const LATENCY_METRIC: &str = "fleetcap_http_request_seconds";

pub fn build_monitoring_router(state: AppState, metrics: Metrics) -> Router {
    // A series must exist before a rule can match it.
    for (name, help) in [
        ("fleetcap_artifacts_received_total", "Artifacts that this controller has verified."),
        ("fleetcap_artifacts_received_bytes_total", "Total bytes of verified artifacts."),
    ] {
        describe_counter!(name, help);
        counter!(name).increment(0);
    }
    describe_counter!("fleetcap_http_requests_total", "HTTP responses, by status class.");
    for class in ["2xx", "4xx", "5xx"] {
        counter!("fleetcap_http_requests_total", "class" => class).increment(0);
    }
    let scrape = async move |State(service): State<Arc<MetricsService>>| {
        let gauges = render_gauges(service.collect_gauges().await);
        ([(CONTENT_TYPE, Metrics::CONTENT_TYPE)], gauges + &metrics.render())
    };
    build_health_routes()
        .route("/metrics", get(scrape))
        .layer(map_response(problem::finalize_response))
        .with_state(state)
}

/// One histogram for each route and method of the API, so that every series exists from startup.
#[derive(Clone)]
pub struct LatencyHistograms(Arc<HashMap<String, Vec<(Method, Histogram)>>>);

impl LatencyHistograms {
    pub fn new(document: &OpenApi) -> Self {
        describe_histogram!(
            LATENCY_METRIC,
            "Time until the response's headers, without long polls."
        );
        let register_route = |(route, item): (&String, &PathItem)| {
            let operations = [
                (Method::GET, &item.get),
                (Method::POST, &item.post),
                (Method::PUT, &item.put),
                (Method::DELETE, &item.delete),
            ];
            let register_method = |(method, operation): (Method, &Option<_>)| {
                operation.as_ref()?;
                let labels = [("method", method.to_string()), ("route", route.clone())];
                Some((method, histogram!(LATENCY_METRIC, &labels)))
            };
            (route.clone(), operations.into_iter().filter_map(register_method).collect())
        };
        Self(Arc::new(document.paths.paths.iter().map(register_route).collect()))
    }

    fn find_histogram(&self, request: &Request) -> Option<&Histogram> {
        let methods = self.0.get(request.extensions().get::<MatchedPath>()?.as_str())?;
        let (_, histogram) = methods.iter().find(|(method, _)| method == request.method())?;
        let is_long_poll = request.uri().query().is_some_and(|query| query.contains("since="));
        (!is_long_poll).then_some(histogram)
    }
}

/// Middleware.
pub async fn record_latency(
    State(histograms): State<LatencyHistograms>,
    request: Request,
    next: Next,
) -> Response {
    let (histogram, started_at) = (histograms.find_histogram(&request), Instant::now());
    let response = next.run(request).await;
    histogram.inspect(|histogram| histogram.record(started_at.elapsed()));
    response
}

pub fn build_health_routes() -> Router<AppState> {
    Router::new().route("/healthz", get("ok\n")).route("/readyz", get(check_readiness))
}

async fn check_readiness(State(service): State<Arc<DoctorService>>) -> Result<&'static str> {
    service.check_readiness().await.map(|()| "ok\n")
}

/// Bypasses the metrics recorder, which would report stale values while the database is down.
fn render_gauges(gauges: Vec<Gauge>) -> String {
    let mut text = String::new();
    for Gauge { name, help, value } in gauges {
        let name = format!("fleetcap_{name}");
        let _ = writeln!(text, "# HELP {name} {help}\n# TYPE {name} gauge\n{name} {value}\n");
    }
    text
}
