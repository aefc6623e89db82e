//! Renders a report as one self-contained page: static findings, the data, and the viewer's script.
//!
//! Invariant: all report text passes through [`Escaped`], or reaches the script in the payload.

mod assets;
mod findings;
mod payload;

use std::fmt::{self, Display, Write};

use base64::{Engine, prelude::BASE64_STANDARD};

pub use self::assets::build_content_security_policy;
use self::assets::{SCRIPT, STYLE};
use super::tables;
use crate::{
    format::{format_truncated_list, sanitize_line},
    report::Report,
};

/// The payload is pruned until the page is smaller than this.
const MAX_PAGE_BYTES: usize = 9_900_000;

impl Report {
    pub fn render_html(&self) -> String {
        let summary = format_summary(self);
        let start = format!(
            r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<title>fleetcap report: {summary}</title>
<style>{style}</style>
<header><h1>fleetcap</h1><p>{summary}</p></header>
<aside aria-label="Findings">{findings}</aside>
<main aria-busy="true"><noscript><p class="empty">The graphs and tables require JavaScript.</p></noscript></main>
"#,
            policy = build_content_security_policy(),
            summary = Escaped(&summary),
            style = *STYLE,
            findings = findings::render_findings_and_notes(self),
        );
        let end = format!("<script type=\"module\">{}</script>\n</html>\n", *SCRIPT);
        let max_bytes = MAX_PAGE_BYTES.saturating_sub(start.len() + end.len()) / 4 * 3;
        let payload = BASE64_STANDARD.encode(payload::build_payload(self, max_bytes));
        format!("{start}<script type=\"text/plain\" id=\"payload\">{payload}</script>\n{end}")
    }
}

/// Adds the names of the busiest processes and the presence of a baseline to the text summary.
fn format_summary(report: &Report) -> String {
    let mut seen_names = rustc_hash::FxHashSet::default();
    let names = report.processes.iter().filter_map(|process| process.name.as_deref());
    let names = format_truncated_list(names.filter(|&name| seen_names.insert(name)));
    format!(
        "{names}{}{}{}",
        if names.is_empty() { "" } else { " · " },
        tables::format_summary(report),
        if report.baseline.is_some() { ", against the baseline" } else { "" },
    )
}

/// Displays a string with HTML escaping, for element content or a quoted attribute.
struct Escaped<'a>(&'a str);

impl Display for Escaped<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        sanitize_line(self.0).chars().try_for_each(|c| match c {
            '&' => out.write_str("&amp;"),
            '<' => out.write_str("&lt;"),
            '>' => out.write_str("&gt;"),
            '"' => out.write_str("&quot;"),
            _ => out.write_char(c),
        })
    }
}
