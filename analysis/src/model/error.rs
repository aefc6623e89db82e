//! The errors of the public API.

use super::Metric;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot open {path}: {cause}")]
    Open { path: String, cause: std::io::Error },
    #[error("cannot read {path}: {cause}{}", format_other_failures(*.others))]
    Unreadable { path: String, cause: String, others: usize },
    #[error("no input files to analyze")]
    NoInput,
    #[error("no host matches `{pattern}`; the files are from {known}")]
    NoSuchHost { pattern: String, known: String },
    #[error("invalid time range: `from` is later than `to`")]
    InvertedRange,
    #[error(
        "`{when}` is not a duration like 30s, a time like 2027-01-04T03:15:00Z, or a mark (the \
         marks are: {marks})"
    )]
    InvalidTimeBound { when: String, marks: String },
    #[error("there is nothing to export or rank: the files have no stacks for {}", .0.display_name())]
    NothingToExport(Metric),
}

fn format_other_failures(other_count: usize) -> String {
    match other_count {
        0 => String::new(),
        _ => format!(" (none of the {} input files is readable)", other_count + 1),
    }
}
