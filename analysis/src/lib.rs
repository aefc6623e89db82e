//! Reads, merges and renders the traces that fleetcap captures.
//!
//! Each module imports only those before it: `format` formats values, `model` defines the shared
//! types, `read` parses files into a `Recording` for each process, `frames` classifies functions,
//! `merge` merges recordings, `detect` finds faults, `report` computes the results, and `render` writes them.
//!
//! Invariant: this crate uses no network or async runtime, and so only plain types of `fleetcap_protocol`.
//! Invariant: files are untrusted input, so no content may cause a panic or unbounded memory use.

mod detect;
mod format;
mod frames;
mod merge;
mod model;
mod read;
mod render;
mod report;
mod selection;

use std::{collections::BTreeSet, path::Path};

pub use detect::{Evidence, Finding, FindingKind, Severity};
pub use merge::outliers::Outlier;
pub use model::{
    Category, CpuMethod, CustomMetric, Error, Input, Mark, Metric, Options, OutboundKind,
    RequestRecord, RequestStage, Scope, TimeBound,
};
pub use render::{ExportFormat, build_content_security_policy};
pub use report::*;
pub use selection::Selection;

/// Reads all `inputs` and builds one merged report.
pub fn analyse(inputs: &[Input]) -> Result<Report, Error> {
    analyse_with_options(inputs, &Options::default())
}

/// Like [`analyse`], but `options` can restrict the hosts and the time range.
pub fn analyse_with_options(inputs: &[Input], options: &Options) -> Result<Report, Error> {
    let merged = merge::MergedProfile::read_inputs(inputs, options)?;
    Ok(Report::new(merged))
}

/// Returns the host names that a report on `inputs` would use.
pub fn list_hosts(inputs: &[Input]) -> Result<BTreeSet<String>, Error> {
    read::list_hosts(inputs)
}

/// Returns whether [`analyse`] supports the format that the file name in `path` indicates.
pub fn is_supported_file(path: &Path) -> bool {
    read::is_supported_file(path)
}

/// Returns the usual file name suffix of each format that [`analyse`] supports.
pub fn list_format_names() -> Vec<&'static str> {
    read::list_format_names()
}

/// Returns whether [`analyse`] can read `input` or name an external viewer. May open the file.
pub fn is_trace(input: &Input) -> bool {
    read::is_trace(input)
}

/// Returns the external viewer for a format that fleetcap captures but cannot parse.
/// An artifact in such a format can be an [`Input`] without existing on this machine.
pub fn get_external_viewer(path: &Path) -> Option<&'static str> {
    read::get_external_viewer(path)
}
