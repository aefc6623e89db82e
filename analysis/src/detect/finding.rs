//! A finding, as reports and their consumers see it.

use serde::Serialize;

use crate::{format::format_variant, model::Metric};

#[derive(Debug, Clone, Serialize)]
pub struct Finding {
    pub kind: FindingKind,
    pub severity: Severity,
    /// The affected hosts, sorted by name.
    pub hosts: Vec<String>,
    /// The responsible application frame.
    pub function: Option<String>,
    /// A dependency's `host:port`, an exception type, a GC root, a route or a process name.
    pub subject: Option<String>,
    /// Names the hosts, the function and the subject, and gives the measurements.
    pub text: String,
    /// `text` without an exception's message or a request's path, if it has one.
    #[serde(skip)]
    pub(crate) redacted_text: Option<String>,
    pub next_step: Option<String>,
    pub evidence: Option<Evidence>,
    /// The share of request time, CPU time or memory growth that the finding explains, from 0 to 1.
    pub impact: f64,
}

/// Where a finding's measurements are in the report.
#[derive(Debug, Clone, Serialize)]
pub struct Evidence {
    /// The host on which the impact is highest.
    pub host: String,
    pub pid: Option<u32>,
    /// The metric whose stacks show the finding.
    pub metric: Option<Metric>,
    /// The recorded time range, in Unix milliseconds.
    pub from_ms: Option<i64>,
    pub to_ms: Option<i64>,
    /// The stack that contributes most, with the leaf first.
    pub stack: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum FindingKind {
    Cpu,
    Allocation,
    Gc,
    LockContention,
    Deadlock,
    Blocking,
    Dependency,
    Latency,
    Exceptions,
    MemoryLeak,
    NativeMemory,
    Crash,
    /// The size or growth of memory, without evidence of a leak.
    Memory,
    Handles,
    /// The result of comparing hosts with each other, or with a baseline.
    Comparison,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    Info,
    Warning,
    Critical,
}

impl Finding {
    /// Returns the finding without exception messages and request paths, which can contain users'
    /// data. Returns `None` if nothing else would remain.
    pub fn to_redacted(&self) -> Option<Self> {
        let is_about_route = self.kind == FindingKind::Latency;
        let text = self.redacted_text.clone().or((!is_about_route).then(|| self.text.clone()))?;
        let subject = self.subject.clone().filter(|_| !is_about_route);
        Some(Self { text, subject, ..self.clone() })
    }

    /// Creates an `info` finding about no particular host or function.
    pub(crate) fn from_text(kind: FindingKind, text: String) -> Self {
        Self {
            kind,
            severity: Severity::Info,
            hosts: Vec::new(),
            function: None,
            subject: None,
            text,
            redacted_text: None,
            next_step: None,
            evidence: None,
            impact: 0.0,
        }
    }
}

impl std::fmt::Display for Finding {
    /// Writes the text, preceded by the severity unless it is `info`.
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self.severity {
            Severity::Info => out.write_str(&self.text),
            severity => write!(out, "[{}] {}", format_variant(severity), self.text),
        }
    }
}
