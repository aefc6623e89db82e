//! The results of `fleetcap doctor`'s checks, which the controller, the worker and the CLI run.

use std::fmt::Display;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::model::string_enum;

string_enum! {
    Severity { Ok = "ok", Warning = "warning", Problem = "problem" }
}

/// The result of one of `fleetcap doctor`'s checks.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct CheckResult {
    pub check: String,
    pub severity: Severity,
    /// The result of the check, with the remedy if it did not pass.
    pub message: String,
}

/// Collects results in the order of their checks.
#[derive(Debug, Default)]
pub struct CheckResults(pub Vec<CheckResult>);

impl CheckResults {
    /// Formats `message` with the alternate flag, so that an error includes its causes.
    pub fn add(&mut self, check: &str, severity: Severity, message: impl Display) {
        self.0.push(CheckResult {
            check: check.to_owned(),
            severity,
            message: format!("{message:#}"),
        });
    }

    /// Returns the value of `result`, or adds its error as a problem and returns `None`.
    pub fn add_if_error<T>(&mut self, check: &str, result: Result<T, impl Display>) -> Option<T> {
        result.map_err(|error| self.add(check, Severity::Problem, error)).ok()
    }

    pub fn count_severity(&self, severity: Severity) -> usize {
        self.0.iter().filter(|result| result.severity == severity).count()
    }
}
