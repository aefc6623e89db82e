//! The state of one host: its incarnations, their clocks, and its self-reported metadata.
//!
//! Invariant: an incarnation becomes live only through a new and recent heartbeat. It stops being
//! live only through a heartbeat timeout while the queue works, or through a shutdown heartbeat.

use fleetcap_protocol::{
    model::{BootTime, DurationMs, SwitchStatus, Timestamp, validate_labels},
    text::truncate_text,
    wire::{ApmReport, HEARTBEAT_TIMEOUT, Heartbeat, HostInfo, HostKey, Incarnation},
};

use super::time::{ClockBound, Now, Tick};
use crate::model::engine::{DispatchState, HostChange, HostRow, HostStatus, KnownIncarnation};

const MAX_INCARNATIONS: usize = 8;
/// Two incarnations that were both live for longer than this are not one machine rebooting.
const CONFLICT_OVERLAP_THRESHOLD: DurationMs = DurationMs::from_secs(1);
/// Delayed reports can cause a false short overlap, so only a long one sets `is_duplicate`.
const DUPLICATE_OVERLAP_THRESHOLD: DurationMs = DurationMs::from_secs(60);
const MAX_ADDRESSES: usize = 64;
const MAX_FAILED_UNDOS: usize = 64;
const MAX_SWITCHES: usize = 1000;
const MAX_TEXT_BYTES: usize = 256;

pub(super) struct Host {
    pub key: HostKey,
    pub enrolled_at: Timestamp,
    remove_after: Option<DurationMs>,
    incarnations: Vec<IncarnationState>,
    conflict: bool,
    /// Creation time of the heartbeat that set the next three fields, or else the enrollment time.
    last_seen_tick: Tick,
    last_seen: Option<Timestamp>,
    host_info: Option<HostInfo>,
    apm: Option<ApmReport>,
    pub saved_at: Tick,
}

struct IncarnationState {
    known: KnownIncarnation,
    /// `None` until this engine has had a new report.
    clock_bound: Option<ClockBound>,
    last_heartbeat: BootTime,
    live_since: Tick,
    /// Creation time of the latest report. On engine start, it is `now` for each incarnation that
    /// is stored as live.
    last_report_at: Tick,
}

/// Whether a start can be sent to a host.
pub(super) enum Reachability {
    Reachable(Incarnation, ClockBound),
    /// No recent report: the engine has just started, or cannot read the queue.
    Unknown,
    Offline,
    Conflict,
}

/// Whether an incarnation has reported recently.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Liveness {
    Confirmed,
    /// Stored as live, but without a report since this engine started.
    Presumed,
    Unresponsive,
}

impl Host {
    pub fn new(row: HostRow, now: Now) -> Self {
        let HostStatus { conflict, last_seen, host_info, apm, incarnations, .. } = row.status;
        let last_seen_tick = now.to_past_tick(last_seen.unwrap_or(row.enrolled_at));
        let to_state = |known: KnownIncarnation| {
            IncarnationState::new(known, if known.live { now.tick } else { last_seen_tick })
        };
        Self {
            key: HostKey::new(row.name, row.secret),
            enrolled_at: row.enrolled_at,
            remove_after: row.remove_after,
            incarnations: incarnations.into_iter().map(to_state).collect(),
            conflict,
            last_seen_tick,
            last_seen,
            host_info,
            apm,
            saved_at: now.tick,
        }
    }

    /// Updates the clock bound with a report's `clock`, and returns an upper bound on the report's
    /// creation time, or `None` if there is no estimate.
    pub fn estimate_report_time(
        &mut self,
        incarnation: Incarnation,
        clock: BootTime,
        now: Tick,
    ) -> Option<Tick> {
        if self.find_incarnation(incarnation).is_none() {
            if self.incarnations.len() >= MAX_INCARNATIONS {
                let oldest_dead_index =
                    self.incarnations.iter().position(|state| !state.known.live)?;
                self.incarnations.remove(oldest_dead_index);
            }
            let known = KnownIncarnation {
                incarnation,
                clock: BootTime(0),
                live: false,
                is_duplicate: false,
            };
            self.incarnations.push(IncarnationState::new(known, self.last_seen_tick));
        }
        let state = self.find_incarnation_mut(incarnation)?;
        if clock > state.known.clock {
            state.known.clock = clock;
            state.clock_bound.get_or_insert(ClockBound::new(clock, now)).advance(clock, now);
            state.last_report_at = state.last_report_at.max(state.clock_bound?.to_tick(clock));
        }
        Some(state.clock_bound?.to_tick(clock).min(now))
    }

    /// Applies a heartbeat. Returns `None` if it is stale, or else whether the status changed.
    pub fn apply_heartbeat(
        &mut self,
        incarnation: Incarnation,
        clock: BootTime,
        created_at: Tick,
        heartbeat: &Heartbeat,
        now: Now,
    ) -> Option<bool> {
        let state = self.find_incarnation_mut(incarnation)?;
        let is_new = clock > state.last_heartbeat
            || clock == state.last_heartbeat && heartbeat.is_shutting_down;
        if !is_new || now.tick.since(created_at) >= HEARTBEAT_TIMEOUT {
            return None;
        }
        state.last_heartbeat = clock;
        let was_live = std::mem::replace(&mut state.known.live, !heartbeat.is_shutting_down);
        if !was_live {
            state.live_since = created_at;
        }
        let mut has_changed = (was_live == heartbeat.is_shutting_down) | self.update_conflict();
        if self.get_current_incarnation().is_none_or(|state| state.known.incarnation == incarnation)
        {
            (self.last_seen_tick, self.last_seen) =
                (created_at, Some(now.to_wall_time(created_at)));
            has_changed |=
                self.set_host_info(&heartbeat.host_info) | self.set_apm(heartbeat.apm.as_ref());
        }
        Some(has_changed)
    }

    /// Marks every expired incarnation as not live. Returns whether there was one.
    pub fn expire_incarnations(&mut self, get_expiry: impl Fn(Tick) -> Tick, now: Tick) -> bool {
        let previous_live_count = self.iter_live_incarnations().count();
        for state in &mut self.incarnations {
            state.known.live &= now < get_expiry(state.last_report_at);
        }
        self.update_conflict();
        self.iter_live_incarnations().count() < previous_live_count
    }

    /// Returns the oldest `last_report_at` among the live incarnations.
    pub fn get_oldest_report_time(&self) -> Option<Tick> {
        self.iter_live_incarnations().map(|state| state.last_report_at).min()
    }

    pub fn get_removal_time(&self) -> Tick {
        self.remove_after.map_or(Tick::NEVER, |delay| self.last_seen_tick + delay)
    }

    pub fn get_reachability(&self, now: Tick) -> Reachability {
        match self.get_current_incarnation() {
            _ if self.conflict => Reachability::Conflict,
            None => Reachability::Offline,
            Some(state) => match state.clock_bound {
                Some(bound) if state.get_liveness(now) == Liveness::Confirmed => {
                    Reachability::Reachable(state.known.incarnation, bound)
                }
                _ => Reachability::Unknown,
            },
        }
    }

    /// Returns the incarnation's liveness and the time of its latest report.
    pub fn get_liveness(&self, incarnation: Incarnation, now: Tick) -> Option<(Liveness, Tick)> {
        self.find_incarnation(incarnation)
            .map(|state| (state.get_liveness(now), state.last_report_at))
    }

    /// A capture accepts reports from one incarnation at a time: its own, or its successor after a
    /// reboot.
    pub fn can_report_for(
        &self,
        incarnation: Incarnation,
        dispatch_state: &DispatchState<Tick>,
    ) -> bool {
        let is_live = || self.find_incarnation(incarnation).is_some_and(|state| state.known.live);
        incarnation == dispatch_state.get_reporting_incarnation()
            || incarnation == dispatch_state.incarnation && is_live()
            || self.is_successor(incarnation, dispatch_state.get_reporting_incarnation())
    }

    /// Whether `later` can be the machine of `earlier` after a reboot.
    fn is_successor(&self, later: Incarnation, earlier: Incarnation) -> bool {
        // A worker that cannot persist its new number reuses the same one.
        later.number >= earlier.number
            && self.iter_live_incarnations().map(|state| state.known.incarnation).eq([later])
    }

    /// Whether the capture list and the probes of `later` are valid evidence about `earlier`.
    pub fn can_confirm_absence(&self, later: Incarnation, earlier: Incarnation) -> bool {
        let is_duplicate = |incarnation| {
            self.find_incarnation(incarnation).is_some_and(|state| state.known.is_duplicate)
        };
        self.is_successor(later, earlier) && !(is_duplicate(later) && is_duplicate(earlier))
    }

    pub fn get_clock_bound(&self, incarnation: Incarnation) -> Option<ClockBound> {
        self.find_incarnation(incarnation)?.clock_bound
    }

    pub fn to_change(&self) -> HostChange {
        let status = HostStatus {
            online: self.get_current_incarnation().is_some(),
            conflict: self.conflict,
            last_seen: self.last_seen,
            host_info: self.host_info.clone(),
            apm: self.apm.clone(),
            incarnations: self.incarnations.iter().map(|state| state.known).collect(),
        };
        HostChange { name: self.key.host().clone(), enrolled_at: self.enrolled_at, status }
    }

    fn find_incarnation(&self, incarnation: Incarnation) -> Option<&IncarnationState> {
        self.incarnations.iter().find(|state| state.known.incarnation == incarnation)
    }

    fn find_incarnation_mut(&mut self, incarnation: Incarnation) -> Option<&mut IncarnationState> {
        self.incarnations.iter_mut().find(|state| state.known.incarnation == incarnation)
    }

    fn iter_live_incarnations(&self) -> impl Iterator<Item = &IncarnationState> {
        self.incarnations.iter().filter(|state| state.known.live)
    }

    /// Returns the newest live incarnation. Just after a reboot, its predecessor is still live too.
    fn get_current_incarnation(&self) -> Option<&IncarnationState> {
        self.iter_live_incarnations()
            .max_by_key(|state| (state.known.incarnation.number, state.live_since))
    }

    /// Recomputes `conflict`, and returns whether it changed.
    fn update_conflict(&mut self) -> bool {
        let pairs = self.iter_live_incarnations().enumerate().flat_map(|(index, first)| {
            self.iter_live_incarnations().take(index).map(move |second| (first, second))
        });
        let overlap = pairs
            .map(|(first, second)| {
                first
                    .last_report_at
                    .min(second.last_report_at)
                    .since(first.live_since.max(second.live_since))
            })
            .max();
        if overlap > Some(DUPLICATE_OVERLAP_THRESHOLD) {
            self.incarnations
                .iter_mut()
                .for_each(|state| state.known.is_duplicate |= state.known.live);
        }
        let conflict =
            overlap.is_some_and(|overlap| self.conflict || overlap > CONFLICT_OVERLAP_THRESHOLD);
        std::mem::replace(&mut self.conflict, conflict) != conflict
    }

    fn set_host_info(&mut self, host_info: &HostInfo) -> bool {
        if self.host_info.as_ref() == Some(host_info) {
            return false;
        }
        let truncated = HostInfo {
            version: truncate_field(&host_info.version),
            os: truncate_field(&host_info.os),
            labels: validate_labels(&host_info.labels)
                .map(|()| host_info.labels.clone())
                .unwrap_or_default(),
            addresses: host_info
                .addresses
                .iter()
                .take(MAX_ADDRESSES)
                .map(|address| truncate_field(address))
                .collect(),
            catalog: host_info.catalog,
            failed_undos: host_info.failed_undos.iter().take(MAX_FAILED_UNDOS).copied().collect(),
        };
        self.host_info.replace(truncated) != self.host_info
    }

    /// Stores `apm`, and returns whether anything other than the probe ages changed.
    fn set_apm(&mut self, apm: Option<&ApmReport>) -> bool {
        let truncate_switch = |switch: &SwitchStatus| SwitchStatus {
            app: switch.app.as_deref().map(truncate_field),
            detail: switch.detail.as_deref().map(truncate_field),
            ..*switch
        };
        let apm = apm.map(|apm| ApmReport {
            per_app: apm.per_app,
            switches: apm.switches.iter().take(MAX_SWITCHES).map(truncate_switch).collect(),
            hold: apm.hold.as_deref().map(truncate_field),
        });
        let mut before = std::mem::replace(&mut self.apm, apm);
        if let Some((before, after)) = before.as_mut().zip(self.apm.as_ref()) {
            before
                .switches
                .iter_mut()
                .zip(&after.switches)
                .for_each(|(old, new)| old.age = new.age);
        }
        before != self.apm
    }
}

impl IncarnationState {
    fn new(known: KnownIncarnation, last_report_at: Tick) -> Self {
        Self {
            known,
            clock_bound: None,
            last_heartbeat: known.clock,
            live_since: last_report_at,
            last_report_at,
        }
    }

    fn get_liveness(&self, now: Tick) -> Liveness {
        match self.clock_bound {
            _ if !self.known.live || now.since(self.last_report_at) >= HEARTBEAT_TIMEOUT => {
                Liveness::Unresponsive
            }
            Some(_) => Liveness::Confirmed,
            None => Liveness::Presumed,
        }
    }
}

fn truncate_field(text: &str) -> String {
    truncate_text(text, MAX_TEXT_BYTES)
}
