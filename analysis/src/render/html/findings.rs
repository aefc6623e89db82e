//! Renders the findings and the notes as static HTML, which is visible before the script runs.

use super::Escaped;
use crate::{
    detect::{Finding, FindingKind},
    format::{format_count, format_variant},
    report::Report,
};

const MAX_ITEM_COUNT: usize = 200;

pub(super) fn render_findings_and_notes(report: &Report) -> String {
    let findings = report.findings.iter().enumerate();
    let findings = findings.map(|(index, finding)| render_finding(index, finding));
    let notes = report.notes.iter().map(|note| format!("<li>{}</li>", render_sentence(note)));
    let findings = match render_items(findings, "more finding") {
        items if items.is_empty() => "<p>No findings.</p>".to_owned(),
        items => format!("<ol>{items}</ol>"),
    };
    format!(
        r#"<section class="findings"><h2>Findings</h2>{findings}</section>
<section class="notes"><h2>Limits of this report</h2><ul>{}</ul></section>"#,
        render_items(notes, "more note")
    )
}

fn render_items(items: impl ExactSizeIterator<Item = String>, noun: &str) -> String {
    let omitted_count = items.len().saturating_sub(MAX_ITEM_COUNT) as u64;
    let remainder = (omitted_count > 0)
        .then(|| format!("<li>The JSON report has {}.</li>", format_count(omitted_count, noun)));
    items.take(MAX_ITEM_COUNT).chain(remainder).collect()
}

fn render_finding(index: usize, finding: &Finding) -> String {
    let severity = format_variant(finding.severity);
    let title = match finding.kind {
        FindingKind::Cpu => "CPU".to_owned(),
        FindingKind::Gc => "garbage collection".to_owned(),
        kind => format_variant(kind).replace('_', " "),
    };
    let next_step = (finding.next_step.as_ref()).map(|text| {
        format!(r#"<p class="next-step"><strong>Next step:</strong> {}</p>"#, render_sentence(text))
    });
    let frames = finding.evidence.iter().flat_map(|evidence| &evidence.stack);
    let frames: String = frames.map(|name| format!("<li>{}</li>", Escaped(name))).collect();
    let stack = (!frames.is_empty())
        .then(|| format!("<details><summary>Stack</summary><ol>{frames}</ol></details>"));
    format!(
        r##"<li class="finding {severity}"><a href="#finding={index}"><strong>{title}</strong> <span class="badge">{severity}</span></a><p>{}</p>{}{}</li>"##,
        render_sentence(&finding.text),
        next_step.unwrap_or_default(),
        stack.unwrap_or_default(),
    )
}

/// Renders the text between backticks as code. A backtick in a name, as in ``List`1``, is text.
fn render_sentence(text: &str) -> String {
    let (mut html, mut rest) = (String::new(), format!(" {text}"));
    while let Some((before, after)) = rest.split_once(" `")
        && let Some((code, after)) = after.split_once('`')
    {
        html += &format!("{} <code>{}</code>", Escaped(before), Escaped(code));
        rest = after.to_owned();
    }
    format!("{html}{}", Escaped(&rest)).trim_start().to_owned()
}
