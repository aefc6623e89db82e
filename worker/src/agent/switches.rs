//! The latest observed state of each APM switch, from the worker's own probes and from runners.

use std::collections::BTreeMap;

use fleetcap_protocol::model::{BootTime, JobId, SwitchState, SwitchStatus};

use crate::host::apm::Probe;

/// Bounds the size of a report on a host with many short-lived apps.
const MAX_SWITCH_COUNT: usize = 256;

#[derive(Debug, Clone, Default)]
pub struct SwitchTracker {
    probes: BTreeMap<Option<String>, Probe>,
    /// When each switch was first seen in its current state.
    changed_at: BTreeMap<Option<String>, BootTime>,
}

impl SwitchTracker {
    /// Returns whether a switch's state has changed.
    pub fn record_probe(&mut self, probe: Probe) -> bool {
        let previous = self.probes.get(&probe.app);
        if previous.is_some_and(|previous| previous.started_at > probe.started_at) {
            return false;
        }
        let has_changed = previous.is_none_or(|previous| previous.state != probe.state);
        if has_changed {
            self.changed_at.insert(probe.app.clone(), probe.started_at);
        }
        self.probes.insert(probe.app.clone(), probe);
        if self.probes.len() > MAX_SWITCH_COUNT {
            let enabled = self.probes.values().filter(|probe| probe.state == SwitchState::On);
            let oldest =
                enabled.min_by_key(|probe| probe.started_at).map(|probe| probe.app.clone());
            self.retain(|app| Some(app) != oldest.as_ref());
        }
        has_changed
    }

    /// Returns when the switch entered the state of `probe`, unless a newer probe is known.
    pub fn get_changed_at(&self, probe: &Probe) -> Option<BootTime> {
        self.probes.get(&probe.app).filter(|&newest| newest == probe)?;
        self.changed_at.get(&probe.app).copied()
    }

    pub fn retain(&mut self, is_watched: impl Fn(&Option<String>) -> bool) {
        self.probes.retain(|app, _| is_watched(app));
        self.changed_at.retain(|app, _| is_watched(app));
    }

    pub fn list_statuses(
        &self,
        now: BootTime,
        find_holder: impl Fn(&Option<String>) -> Option<JobId>,
    ) -> Vec<SwitchStatus> {
        let to_status = |probe: &Probe| SwitchStatus {
            app: probe.app.clone(),
            state: probe.state,
            age: now.since(probe.started_at),
            job: find_holder(&probe.app),
            detail: probe.detail.clone(),
        };
        self.probes.values().map(to_status).collect()
    }
}
