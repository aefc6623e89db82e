//! A job's report.

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::model::{Selector, string_enum};

#[derive(Debug, Clone, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct ReportQuery {
    /// Default: `json`.
    #[param(inline)]
    pub format: Option<ReportFormat>,
    /// Only these hosts, by the labels that they had when the job began.
    pub on: Option<Selector>,
    /// The start of the time range: a mark's text, an offset from the start of the first
    /// recording, or a timestamp.
    pub from: Option<String>,
    /// The end of the time range, in the same format as `from`.
    pub to: Option<String>,
    /// The job to compare with. Default: the same job, if another `baseline_*` parameter is set.
    pub baseline: Option<String>,
    pub baseline_on: Option<Selector>,
    pub baseline_from: Option<String>,
    pub baseline_to: Option<String>,
    /// The metric to rank functions by and to export, such as `cpu` or `allocations`. Default: the
    /// job's primary metric.
    pub metric: Option<String>,
    /// Comma-separated globs over function and module names, which select the application's code.
    /// A glob that starts with `!` excludes code.
    pub app_code: Option<String>,
    /// The number of rows per table in the `text` format. Default: 20.
    pub top: Option<u32>,
    /// The line width of the `text` format, in columns. Default: 120.
    pub width: Option<u32>,
}

string_enum! {
    ReportFormat {
        Json = "json",
        /// A `ReportSummary`.
        Summary = "summary",
        /// Only `findings`, `notes` and the first 20 `thread_groups` of the JSON format.
        Findings = "findings",
        Text = "text",
        Html = "html",
        Pprof = "pprof",
        Speedscope = "speedscope",
        Folded = "folded",
    }
}

/// A summary of a report. Its size does not depend on the number of hosts.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct ReportSummary {
    pub findings: Vec<String>,
    /// The limitations of the report.
    pub notes: Vec<String>,
    /// Up to 20 hosts, the largest deviation first.
    pub outliers: Vec<String>,
    /// Whether the report has stacks to export.
    pub has_stacks: bool,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct CallTreeQuery {
    /// A function's name, or a part that only one name has. Default: the outermost frames.
    #[param(example = "ApplyDiscount")]
    pub function: Option<String>,
    /// Default: `callees`.
    #[param(inline)]
    pub direction: Option<CallDirection>,
    /// Only these hosts, by the labels that they had when the job began.
    pub on: Option<Selector>,
    /// Such as `cpu` or `allocations`. Default: the job's primary metric.
    pub metric: Option<String>,
    /// The maximum number of levels. Default: 8.
    pub depth: Option<u32>,
    /// The maximum number of nodes, of which the heaviest are kept. Default: 25. Maximum: 1,000.
    pub limit: Option<u32>,
}

string_enum! {
    CallDirection { Callers = "callers", Callees = "callees" }
}

/// The callers or the callees of one function.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct CallTree {
    pub metric: String,
    pub unit: String,
    /// The metric's sum over the selected hosts.
    pub total: u64,
    /// In depth-first order: a node's parent is the nearest earlier node of a lower depth.
    pub nodes: Vec<CallTreeNode>,
    /// The number of nodes that `limit` excluded.
    pub omitted: usize,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct CallTreeNode {
    pub depth: u32,
    pub function: String,
    /// `application`, `library`, `runtime` or `kernel`.
    pub category: String,
    /// The weight of the stacks that contain the path from the root to this node.
    pub total: u64,
    /// The part of `total` in which that path ends the stack.
    #[serde(rename = "self")]
    pub self_weight: u64,
}
