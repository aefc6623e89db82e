//! Completes the OpenAPI document that the routes' annotations generate.

use fleetcap_protocol::api::Problem;
use utoipa::{
    OpenApi,
    openapi::{
        Content, Ref, ResponseBuilder,
        security::{Http, HttpAuthScheme, SecurityScheme},
    },
};

use super::state::Routes;

#[derive(OpenApi)]
#[openapi(
    info(title = "fleetcap", description = "Runs diagnostic captures on many servers concurrently."),
    security(("token" = [])),
    components(schemas(Problem)),
    tags(
        (name = "Jobs", description = "Start, control and follow jobs, and read their files and reports."),
        (name = "Hosts", description = "Hosts, and their apps, recipes and APM state."),
        (name = "Recorders", description = "Flight recorders."),
        (name = "Alerts", description = "Alerts and work items."),
        (name = "Access", description = "Tokens, sign-in, the audit trail and the controller's checks."),
        (name = "Workers", description = "The routes that workers call."),
    )
)]
pub struct ApiDocument;

pub fn add_tag(tag: &str, mut routes: Routes) -> Routes {
    for operation in iter_operations(routes.get_openapi_mut()) {
        operation.tags = Some(vec![tag.to_owned()]);
    }
    routes
}

fn iter_operations(
    document: &mut utoipa::openapi::OpenApi,
) -> impl Iterator<Item = &mut utoipa::openapi::path::Operation> {
    let paths = document.paths.paths.values_mut();
    paths
        .flat_map(|path| [&mut path.get, &mut path.post, &mut path.put, &mut path.delete])
        .flatten()
}

/// Adds what all operations share, the bearer scheme and the error response, and returns the JSON.
pub fn finalize_openapi_document(mut document: utoipa::openapi::OpenApi) -> String {
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    document.components.get_or_insert_default().add_security_scheme("token", bearer);
    let problem_content = Content::new(Some(Ref::from_schema_name("Problem")));
    let error_response =
        ResponseBuilder::new().description("An error").content("application/json", problem_content);
    let error_response = error_response.build();
    for operation in iter_operations(&mut document) {
        operation.responses.responses.insert("default".into(), error_response.clone().into());
    }
    // axum writes a wildcard parameter as `{*name}`, which OpenAPI does not support.
    let paths = std::mem::take(&mut document.paths.paths).into_iter();
    document.paths.paths = paths.map(|(path, item)| (path.replace("{*", "{"), item)).collect();
    document.to_json().expect("the OpenAPI document serializes to JSON")
}
