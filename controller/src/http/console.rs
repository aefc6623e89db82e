//! Serves the console: one page and its modules, all embedded in the binary. They contain no fleet
//! data, so they require no token.

use axum::{
    Router,
    http::header::{CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY},
    routing::get,
};
use include_dir::{Dir, include_dir};

use super::state::AppState;

/// The Content Security Policy. Trusted Types make any conversion of text to markup an error.
const CONSOLE_SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
     frame-src 'self'; frame-ancestors 'none'; form-action 'none'; base-uri 'none'; \
     require-trusted-types-for 'script'; trusted-types 'none'";

/// The first path segment of each route that `main.js` handles.
const SECTIONS: [&str; 10] = [
    "alerts",
    "apps",
    "audit",
    "capture",
    "doctor",
    "hosts",
    "jobs",
    "recorders",
    "tokens",
    "traces",
];

static CONSOLE_DIRECTORY: Dir = include_dir!("$CARGO_MANIFEST_DIR/console");

pub fn build_routes() -> Router<AppState> {
    let headers = [
        (CONTENT_TYPE, "text/html; charset=utf-8"),
        (CONTENT_SECURITY_POLICY, CONSOLE_SECURITY_POLICY),
        (REFERRER_POLICY, "no-referrer"),
    ];
    let page = get((headers, include_str!("../../console/index.html")));
    let mut router = Router::new().route("/", page.clone());
    for section in SECTIONS {
        router = router.route(&format!("/{section}"), page.clone());
        router = router.route(&format!("/{section}/{{*rest}}"), page.clone());
    }
    add_file_routes(router, &CONSOLE_DIRECTORY)
}

fn add_file_routes(mut router: Router<AppState>, directory: &'static Dir) -> Router<AppState> {
    for file in directory.files() {
        let content_type = match file.path().extension().and_then(|extension| extension.to_str()) {
            Some("js") => "text/javascript; charset=utf-8",
            Some("css") => "text/css; charset=utf-8",
            Some("svg") => "image/svg+xml",
            _ => continue,
        };
        let path = format!("/console/{}", file.path().display());
        router = router.route(&path, get(([(CONTENT_TYPE, content_type)], file.contents())));
    }
    directory.dirs().fold(router, add_file_routes)
}
