//! Reports the GC root that retains the most memory in a heap snapshot.

use super::{FindingKind::*, Severity, context::Context, instance::Instance, ranking::Signal};
use crate::format::{format_bytes, format_count, format_percent};

/// A root is suspicious if it retains this much, and either grows or exceeds the reference.
const MIN_RETAINED_BYTES: f64 = 2e6;
const MIN_FACTOR: f64 = 4.0;
const MIN_GROWTH_SHARE: f64 = 0.1;
/// From one snapshot without a reference, only a root that holds most of a large heap is.
const MIN_ABSOLUTE_BYTES: f64 = 50e6;
const MIN_ABSOLUTE_SHARE: f64 = 0.7;
const MAX_EXAMINED_PATH_COUNT: usize = 10;

pub(super) fn detect_retained_memory<'a>(context: &Context<'a>) -> Vec<Signal<'a>> {
    let instance = context.instance;
    let paths = || instance.processes.iter().flat_map(|process| &process.stats.retention);
    let total_bytes: f64 = paths().map(|path| path.retained_bytes as f64).sum();
    let signals = paths().take(MAX_EXAMINED_PATH_COUNT).map(|path| {
        let measure = |peer: &Instance| {
            let mut paths =
                peer.processes.iter().flat_map(|process| &process.stats.retention).peekable();
            paths.peek()?;
            Some(
                paths
                    .filter(|other| other.root == path.root)
                    .map(|other| other.retained_bytes as f64)
                    .sum(),
            )
        };
        let (bytes, growth_bytes) =
            (path.retained_bytes as f64, path.growth_bytes.unwrap_or(0) as f64);
        let reference = context.compute_reference(("retention", &path.root), measure);
        let is_relative = reference.is_some_and(|reference| bytes >= MIN_FACTOR * reference);
        let is_growing = growth_bytes >= (MIN_GROWTH_SHARE * bytes).max(MIN_RETAINED_BYTES / 2.0);
        let is_dominant = bytes >= MIN_ABSOLUTE_BYTES.max(MIN_ABSOLUTE_SHARE * total_bytes)
            && reference.is_none();
        let is_leak = bytes >= MIN_RETAINED_BYTES && (is_relative || is_growing || is_dominant);
        let growth = (growth_bytes > 0.0)
            .then(|| format!(" It grew by {} between snapshots.", format_bytes(growth_bytes)));
        let text = format!(
            "{} retains {} ({} of the heap){}, with {} of {}. The path is {}.{}",
            path.root,
            format_bytes(bytes),
            format_percent(bytes / total_bytes.max(1.0)),
            context.format_reference(reference.filter(|_| is_relative), format_bytes),
            format_count(path.object_count, "object"),
            path.type_name,
            std::iter::once(&path.root)
                .chain(&path.path)
                .map(String::as_str)
                .collect::<Vec<_>>()
                .join(" -> "),
            growth.unwrap_or_default(),
        );
        let impact =
            if is_growing && !is_relative { growth_bytes } else { bytes } / total_bytes.max(1.0);
        Signal {
            severity: if is_leak { Severity::Warning } else { Severity::Info },
            is_relative,
            subject: Some(path.root.clone()),
            next_step: if is_leak {
                format!("Remove objects from {} when they are no longer needed.", path.root)
            } else {
                String::new()
            },
            ..Signal::new_warning(if is_leak { MemoryLeak } else { Memory }, instance, impact, text)
        }
    });
    signals
        .max_by(|a, b| a.severity.cmp(&b.severity).then(a.impact.total_cmp(&b.impact)))
        .into_iter()
        .collect()
}
