//! Derives a request's route template from its path and its route values.
//!
//! Invariant: a template contains no value of a route parameter, except the names of an MVC area,
//! controller and action, which the application defines.

use std::collections::{HashMap, HashSet};

use super::format::Cursor;

/// The limit for the pending requests, and for the known literal routes.
const MAX_ENTRY_COUNT: usize = 10_000;

/// The endpoints that reject a request's method or content type have no route values, like those of
/// a literal route, although their paths can contain values. A path without route values is
/// therefore a template only after the application has handled a request for it.
#[derive(Default)]
pub struct RouteResolver {
    literal_routes: HashSet<String>,
    /// Keyed by the request's activity id.
    pending_routes: HashMap<[u8; 16], String>,
}

impl RouteResolver {
    /// Returns the request's template, if the event in `payload` reveals it. The event is one of
    /// those that `groups::CALL_SUBSCRIPTIONS` selects.
    pub fn resolve_template(&mut self, activity_id: [u8; 16], payload: &[u8]) -> Option<String> {
        let mut cursor = Cursor::new(payload);
        let (_source, event_name) = (cursor.read_string()?, cursor.read_string()?);
        let arguments =
            (0..cursor.read_u16()?).map(|_| cursor.read_string().zip(cursor.read_string()));
        let arguments: HashMap<_, _> = arguments.collect::<Option<_>>()?;
        if !event_name.ends_with(".EndpointMatched") {
            let template = self.pending_routes.remove(&activity_id)?;
            // An unhandled exception has no status.
            arguments
                .get("Status")
                .is_none_or(|status| status.starts_with(['2', '5']))
                .then_some(())?;
            if self.literal_routes.len() < MAX_ENTRY_COUNT {
                self.literal_routes.insert(template.clone());
            }
            return Some(template);
        }
        let values = arguments.get("Values")?;
        let template = build_route_template(arguments.get("Path")?, values);
        if !values.is_empty() || self.literal_routes.contains(&template) {
            return Some(template);
        }
        // A session can end before its requests do.
        if self.pending_routes.len() >= MAX_ENTRY_COUNT {
            self.pending_routes.clear();
        }
        // CORS middleware answers a preflight request for any endpoint.
        if arguments.get("Method")? != "OPTIONS" {
            self.pending_routes.insert(activity_id, template);
        }
        None
    }
}

/// `values` has the form `[name, value],[name, value]`.
fn build_route_template(path: &str, values: &str) -> String {
    let values = values.strip_prefix('[').and_then(|text| text.strip_suffix(']')).unwrap_or("");
    let values: Vec<_> = values.split("],[").filter_map(|pair| pair.split_once(", ")).collect();
    let is_mvc = ["controller", "action"].iter().all(|name| values.iter().any(|v| v.0 == *name));
    let parameters = values.iter().filter(|&&(name, value)| match name {
        "area" | "controller" | "action" => !is_mvc,
        // The page of a Razor Pages endpoint is its file's path.
        "page" => !value.starts_with('/'),
        _ => true,
    });
    let mut segments: Vec<_> = path.trim_matches('/').split('/').map(|text| (text, None)).collect();
    let mut partial_parameters = Vec::new();
    for &(name, value) in parameters {
        let value_segments: Vec<_> = value.trim_matches('/').split('/').collect();
        let is_match = |window: &[(&str, Option<&str>)]| {
            window.iter().zip(&value_segments).all(|(segment, value)| *segment == (*value, None))
        };
        match segments.windows(value_segments.len()).rposition(is_match) {
            Some(index) => {
                segments.splice(index..index + value_segments.len(), [("", Some(name))]);
            }
            None if !value.is_empty() => partial_parameters.push((name, value_segments[0])),
            None => {}
        }
    }
    let format_segment = |(text, name): (&str, Option<&str>)| {
        let partial_parameter = partial_parameters.iter().find(|(_, value)| text.contains(value));
        match name.or(partial_parameter.map(|&(name, _)| name)) {
            Some(name) => format!("/{{{name}}}"),
            // Routing ignores the case of literal segments.
            None => format!("/{}", text.to_lowercase()),
        }
    };
    segments.into_iter().map(format_segment).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn template_has_no_parameter_value() {
        for (path, values, expected) in [
            ("/", "", "/"),
            ("/Health/", "", "/health"),
            ("/v1/users/alice/orders/1", "[user, alice],[id, 1]", "/v1/users/{user}/orders/{id}"),
            ("/users/users", "[name, users]", "/users/{name}"),
            ("/Cart/Add/7", "[controller, Cart],[action, Add],[id, 7]", "/cart/add/{id}"),
            ("/run/alice", "[action, alice]", "/run/{action}"),
            ("/About", "[page, /About]", "/about"),
            ("/files/alice/tax.pdf", "[path, alice/tax.pdf]", "/files/{path}"),
            ("/files/alice.pdf", "[name, alice],[extension, pdf]", "/files/{name}"),
            ("/users/a, b],[c", "[name, a, b],[c]", "/users/{name}"),
        ] {
            assert_eq!(build_route_template(path, values), expected, "{path}");
        }
    }
}
