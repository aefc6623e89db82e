//! Ranks the detectors' signals, with each cause above its symptoms, and merges them across hosts.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    Evidence, Finding,
    FindingKind::{self, *},
    Severity,
    instance::Instance,
};
use crate::model::{Metric, StackId};

/// Signals are compared in pairs, so only this many of one host are.
pub(super) const MAX_SIGNAL_COUNT: usize = 100;
const MAX_LISTED_HOST_COUNT: usize = 12;
const MAX_EVIDENCE_FRAME_COUNT: usize = 40;
/// What every host of a fleet does is more often normal than what one host does.
const FLEET_WIDE_IMPACT_FACTOR: f64 = 0.4;

const SYMPTOM_NEXT_STEP: &str = "Start with the finding above it, which is the likely cause.";

/// One detector's result for one instance.
pub(super) struct Signal<'a> {
    pub kind: FindingKind,
    pub severity: Severity,
    pub instance: &'a Instance<'a>,
    pub impact: f64,
    /// Whether the signal comes from a comparison with other hosts or a baseline.
    pub is_relative: bool,
    pub function: Option<&'a str>,
    pub subject: Option<String>,
    /// A sentence that follows the host names.
    pub text: String,
    /// `text` without an exception's message or a request's path, if it has one.
    pub redacted_text: Option<String>,
    pub next_step: String,
    pub pid: Option<u32>,
    pub metric: Option<Metric>,
    pub stack: Option<StackId>,
    /// Whether any other warning on the same instance can cause this one.
    pub is_symptom: bool,
    /// The kinds of signal on the same instance that this one can cause.
    pub symptoms: Vec<FindingKind>,
    /// Further kinds, which it causes only if both signals have the same function.
    pub local_symptoms: Vec<FindingKind>,
}

impl<'a> Signal<'a> {
    pub fn new_warning(
        kind: FindingKind,
        instance: &'a Instance<'a>,
        impact: f64,
        text: String,
    ) -> Self {
        Self {
            kind,
            severity: Severity::Warning,
            instance,
            impact: if impact.is_nan() { 0.0 } else { impact.clamp(0.0, 1.0) },
            is_relative: true,
            function: None,
            subject: None,
            text,
            redacted_text: None,
            next_step: String::new(),
            pid: instance.processes[0].info.pid,
            metric: None,
            stack: None,
            is_symptom: kind == Latency,
            symptoms: Vec::new(),
            local_symptoms: Vec::new(),
        }
    }

    /// Returns whether this is a slow call to `server`, as from a proxy on the same host.
    fn is_call_to(&self, server: &Instance) -> bool {
        self.kind == Dependency
            && self.subject.as_deref().is_some_and(|endpoint| server.is_own_endpoint(endpoint))
    }

    /// Returns whether this is a slow call that `origin` causes through one of `signals`, as when
    /// exceptions take the CPU time of a client. The call is then not the cause of `origin`.
    fn is_call_delayed_by(&self, origin: &Signal, signals: &[Signal]) -> bool {
        self.kind == Dependency
            && signals.iter().any(|signal| origin.explains(signal) && signal.explains(self))
    }

    fn explains(&self, effect: &Signal) -> bool {
        self.get_cause_priority(effect) > effect.get_cause_priority(self)
    }

    /// Returns 0 if `self` cannot cause `effect`. If each can cause the other, the higher value wins.
    fn get_cause_priority(&self, effect: &Signal) -> u8 {
        let is_same_instance = std::ptr::eq(self.instance, effect.instance);
        if self.severity == Severity::Info || self.kind == Latency {
            0
        } else if is_same_instance && effect.is_symptom {
            (effect.kind == Latency || !self.is_symptom).into()
        } else if !is_same_instance && effect.is_call_to(self.instance) {
            (!self.is_symptom).into()
        } else if self.kind == effect.kind || self.is_symptom {
            0
        } else if !is_same_instance {
            // Otherwise only a process that takes the host's CPU, which is its subject, slows another.
            let is_delay =
                matches!(effect.kind, Latency | Dependency | LockContention | Blocking | Gc);
            (self.kind == Cpu && self.subject.is_some() && is_delay).into()
        } else if !self.is_relative && effect.is_relative && matches!(self.kind, Cpu | Allocation) {
            // What every host does cannot explain why one host differs.
            0
        } else if self.function == effect.function && self.local_symptoms.contains(&effect.kind) {
            3
        } else if self.symptoms.contains(&effect.kind) {
            // A client that is slow itself also measures its calls as slow.
            if self.kind == Dependency { 1 } else { 2 }
        } else {
            0
        }
    }
}

/// Returns findings by descending severity and impact. `signals` must be sorted by host.
pub(super) fn rank_signals(mut signals: Vec<Signal>) -> Vec<Finding> {
    for signal in signals.iter_mut().filter(|signal| !signal.is_relative) {
        signal.impact *= FLEET_WIDE_IMPACT_FACTOR;
    }
    signals.chunk_by_mut(|a, b| a.instance.host == b.instance.host).for_each(rank_causes_first);
    signals.sort_by(|a, b| b.severity.cmp(&a.severity).then(b.impact.total_cmp(&a.impact)));
    let (mut groups, mut group_indexes) = (Vec::<Vec<&Signal>>::new(), BTreeMap::new());
    for signal in &signals {
        let key = (
            signal.severity,
            signal.kind,
            signal.function,
            signal.subject.as_deref(),
            matches!(signal.kind, Dependency | Cpu | Allocation | Exceptions) && signal.is_relative,
        );
        let index = *group_indexes.entry(key).or_insert(groups.len());
        groups.resize_with(groups.len().max(index + 1), Vec::new);
        groups[index].push(signal);
    }
    groups.iter().map(|group| build_finding(group)).collect()
}

/// Gives each cause the impact of its largest symptom, and lowers the symptom below it.
fn rank_causes_first(signals: &mut [Signal]) {
    const MAX_CHAIN_LENGTH: usize = 3;
    const SYMPTOM_FACTOR: f64 = 0.9;
    signals.sort_by(|a, b| b.impact.total_cmp(&a.impact));
    let compared_count = signals.len().min(MAX_SIGNAL_COUNT);
    let signals = &mut signals[..compared_count];
    for _ in 0..MAX_CHAIN_LENGTH {
        for cause in 0..signals.len() {
            for effect in 0..signals.len() {
                if signals[cause].explains(&signals[effect])
                    && !signals[cause].is_call_delayed_by(&signals[effect], signals)
                {
                    let impact = signals[cause].impact.max(signals[effect].impact);
                    signals[cause].impact = impact;
                    signals[effect].next_step = SYMPTOM_NEXT_STEP.to_owned();
                    signals[effect].impact = signals[effect].impact.min(impact * SYMPTOM_FACTOR);
                }
            }
        }
    }
}

/// `signals` have the same kind, function and subject, and the first has the highest impact.
fn build_finding(signals: &[&Signal]) -> Finding {
    let first = signals[0];
    let instance = first.instance;
    let hosts: BTreeSet<_> = signals.iter().map(|signal| signal.instance.host).collect();
    let host_list = fleetcap_protocol::text::format_list(&hosts, MAX_LISTED_HOST_COUNT);
    let host_count = hosts.len();
    let add_hosts = |text: &str| match host_count {
        1 => format!("{host_list}: {text}"),
        _ => format!("{host_list}: {text} These figures are from {}.", instance.host),
    };
    let (from_ms, to_ms) = instance.processes[0].stats.span_ms.unzip();
    let frames = first.stack.into_iter().flat_map(|stack| instance.stacks.iter_names(stack));
    Finding {
        kind: first.kind,
        severity: first.severity,
        hosts: hosts.into_iter().map(str::to_owned).collect(),
        function: first.function.map(str::to_owned),
        subject: first.subject.clone(),
        text: add_hosts(&first.text),
        redacted_text: first.redacted_text.as_deref().map(add_hosts),
        next_step: Some(first.next_step.clone()).filter(|next_step| !next_step.is_empty()),
        evidence: Some(Evidence {
            host: instance.host.to_owned(),
            pid: first.pid,
            metric: first.metric,
            from_ms,
            to_ms,
            stack: frames.take(MAX_EVIDENCE_FRAME_COUNT).map(str::to_owned).collect(),
        }),
        impact: first.impact,
    }
}
