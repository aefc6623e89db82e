//! Reads the annotations that state when each rate-limited event group was enabled.
//!
//! fleetcap's collector records a costly group only in windows. An event in a window represents
//! `weight` events, and the window represents `weight` times its own length.

use super::events::{EventType, Provider};
use crate::read::{
    EventKind,
    bytes::{ByteCursor, decode_utf16},
};

pub(super) const WINDOW_START: u32 = 1;
pub(super) const WINDOW_END: u32 = 2;
/// A larger weight in a file is corrupt.
const MAX_WEIGHT: f64 = 1e6;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Group {
    Allocations,
    Exceptions,
    Waits,
    Calls,
    Tasks,
    Samples,
}

#[derive(Default)]
pub(super) struct WindowTracker {
    groups: [GroupState; Group::ALL.len()],
}

#[derive(Default)]
struct GroupState {
    /// The start in Unix milliseconds and the weight of the latest window.
    latest: Option<(i64, f64)>,
    end_ticks: Option<i64>,
    is_open: bool,
    /// The periods that the windows represent, in Unix milliseconds.
    periods: Vec<(i64, i64)>,
    is_scaled: bool,
}

impl Group {
    const ALL: [(Self, &str); 6] = [
        (Self::Allocations, "allocations"),
        (Self::Exceptions, "exceptions"),
        (Self::Waits, "waits"),
        (Self::Calls, "calls"),
        (Self::Tasks, "tasks"),
        (Self::Samples, "samples"),
    ];

    fn parse(payload: &mut ByteCursor) -> Option<Self> {
        let name = decode_utf16(payload.read_utf16z()?);
        Self::ALL.iter().find(|entry| entry.1 == name).map(|entry| entry.0)
    }

    fn from_event_kind(kind: EventKind) -> Option<Self> {
        match kind {
            EventKind::Samples => Some(Self::Samples),
            EventKind::Exceptions => Some(Self::Exceptions),
            EventKind::Allocations => Some(Self::Allocations),
            EventKind::Contention => Some(Self::Waits),
            EventKind::Requests => Some(Self::Calls),
            EventKind::Gc => None,
        }
    }

    fn describe(self) -> &'static str {
        match self {
            Self::Allocations => "allocations",
            Self::Exceptions => "exceptions",
            Self::Waits => "lock waits",
            Self::Calls => "requests and outbound calls",
            Self::Tasks => "task and semaphore waits",
            Self::Samples => "CPU samples",
        }
    }
}

impl WindowTracker {
    pub fn is_annotation(kind: EventType) -> bool {
        kind.provider == Provider::Fleetcap && matches!(kind.id, WINDOW_START | WINDOW_END)
    }

    /// Returns the group, and the end of its previous window, unless this window continues it.
    pub fn start_window(
        &mut self,
        mut payload: ByteCursor,
        (ticks, unix_ms): (i64, i64),
    ) -> Option<(Group, Option<i64>)> {
        let group = Group::parse(&mut payload)?;
        let weight = f64::from_bits(payload.read_u64()?);
        let weight = if (1.0..=MAX_WEIGHT).contains(&weight) { weight } else { 1.0 };
        let state = &mut self.groups[group as usize];
        (state.latest, state.is_open) = (Some((unix_ms, weight)), true);
        state.is_scaled |= weight > 1.0;
        let end_ticks = state.end_ticks.take();
        (end_ticks != Some(ticks)).then_some((group, end_ticks))
    }

    pub fn end_window(&mut self, mut payload: ByteCursor, (ticks, unix_ms): (i64, i64)) {
        if let Some(group) = Group::parse(&mut payload) {
            self.groups[group as usize].close(ticks, unix_ms);
        }
    }

    /// Ends the windows of a truncated file.
    pub fn finish_file(&mut self, ticks: i64, unix_ms: i64) {
        self.groups.iter_mut().for_each(|state| state.close(ticks, unix_ms));
    }

    #[inline]
    pub fn get_weight(&self, group: Group) -> f64 {
        self.groups[group as usize].latest.map_or(1.0, |(_, weight)| weight)
    }

    pub fn get_end_ticks(&self, group: Group) -> Option<i64> {
        self.groups[group as usize].end_ticks
    }

    /// Returns `None` unless `kind` was recorded by a rate-limited group.
    pub fn get_periods(&self, kind: EventKind) -> Option<&[(i64, i64)]> {
        let state = &self.groups[Group::from_event_kind(kind)? as usize];
        state.latest.map(|_| &state.periods[..])
    }

    /// Describes each group whose totals are estimates.
    pub fn list_scaled_groups(&self) -> impl Iterator<Item = &'static str> {
        let groups = Group::ALL.into_iter().map(|(group, _)| group);
        groups.filter(|&group| self.groups[group as usize].is_scaled).map(Group::describe)
    }

    pub fn get_memory_size(&self) -> usize {
        self.groups.iter().map(|state| size_of_val(&state.periods[..])).sum()
    }
}

impl GroupState {
    fn close(&mut self, ticks: i64, end_ms: i64) {
        if let Some((start_ms, weight)) = self.latest.filter(|_| self.is_open) {
            let length_ms = end_ms.saturating_sub(start_ms).max(0) as f64 * weight;
            self.periods.push((end_ms.saturating_sub(length_ms as i64), end_ms));
            (self.end_ticks, self.is_open) = (Some(ticks), false);
        }
    }
}
