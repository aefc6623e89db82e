//! Bundles the viewer's modules and style sheets, and builds the policy that allows only them.
//!
//! Invariant: the modules share one scope after bundling, so their top-level names are unique. Each
//! `import` takes one line, and no string spans lines.

use std::sync::LazyLock;

use aws_lc_rs::digest::{SHA256, digest};
use base64::{Engine, prelude::BASE64_STANDARD};

/// Each module follows those whose values it uses while loading.
const MODULES: &[&str] = &[
    include_str!("viewer/format.js"),
    include_str!("viewer/memoize.js"),
    include_str!("viewer/sorting.js"),
    include_str!("viewer/dom.js"),
    include_str!("viewer/state.js"),
    include_str!("viewer/tree.js"),
    include_str!("viewer/payload.js"),
    include_str!("viewer/weights.js"),
    include_str!("viewer/graph.js"),
    include_str!("viewer/search.js"),
    include_str!("viewer/filters.js"),
    include_str!("viewer/model.js"),
    include_str!("viewer/canvas.js"),
    include_str!("viewer/table.js"),
    include_str!("viewer/series.js"),
    include_str!("viewer/timeline.js"),
    include_str!("viewer/tracks.js"),
    include_str!("viewer/timeline-view.js"),
    include_str!("viewer/flame-graph.js"),
    include_str!("viewer/function-table.js"),
    include_str!("viewer/share-table.js"),
    include_str!("viewer/search-box.js"),
    include_str!("viewer/profile-view.js"),
    include_str!("viewer/matrix.js"),
    include_str!("viewer/matrix-view.js"),
    include_str!("viewer/threads-view.js"),
    include_str!("viewer/memory-view.js"),
    include_str!("viewer/calls-view.js"),
    include_str!("viewer/details-view.js"),
    include_str!("viewer/views.js"),
    include_str!("viewer/filter-bar.js"),
    include_str!("viewer/findings.js"),
    include_str!("viewer/shortcuts.js"),
    include_str!("viewer/main.js"),
];
const STYLE_SHEETS: &[&str] =
    &[include_str!("viewer/layout.css"), include_str!("viewer/components.css")];

pub(super) static SCRIPT: LazyLock<String> = LazyLock::new(|| bundle_sources(MODULES));
pub(super) static STYLE: LazyLock<String> = LazyLock::new(|| bundle_sources(STYLE_SHEETS));

/// Returns the Content-Security-Policy, which allows only the page's style and script, by hash.
pub fn build_content_security_policy() -> String {
    let compute_hash = |text: &str| BASE64_STANDARD.encode(digest(&SHA256, text.as_bytes()));
    format!(
        "default-src 'none'; base-uri 'none'; form-action 'none'; style-src 'sha256-{}'; \
         script-src 'sha256-{}'; require-trusted-types-for 'script'",
        compute_hash(&STYLE),
        compute_hash(&SCRIPT)
    )
}

/// Concatenates `sources` without their imports, `export` keywords, comment lines and indentation.
fn bundle_sources(sources: &[&str]) -> String {
    let is_omitted = |line: &str| {
        let is_comment = line.starts_with("//") || line.starts_with("/*") && line.ends_with("*/");
        line.is_empty() || line.starts_with("import ") || is_comment
    };
    let mut is_in_comment = false;
    let mut bundle = String::new();
    for line in sources.iter().flat_map(|source| source.lines()).map(str::trim) {
        is_in_comment |= line == "/**";
        if !is_in_comment && !is_omitted(line) {
            bundle.extend([line.strip_prefix("export ").unwrap_or(line), "\n"]);
        }
        is_in_comment &= line != "*/";
    }
    bundle
}
