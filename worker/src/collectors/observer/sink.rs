//! The handle through which other collectors add records to the observations file.

use std::{fmt::Display, sync::mpsc::Sender};

use fleetcap_protocol::observations::{Observation, ThreadDump, Unavailable};

/// An `unavailable` record that is added before the first segment is repeated in every segment.
#[derive(Clone)]
pub struct ObservationSink(pub(super) Sender<Observation>);

impl ObservationSink {
    pub fn add(&self, observation: Observation) {
        // Sending fails only after the observer has closed its last file.
        let _ = self.0.send(observation);
    }

    pub fn add_thread_dump(&self, dump: ThreadDump) {
        self.add(Observation::ThreadDump(dump));
    }

    pub fn add_unavailable(&self, pid: Option<u32>, measurement: &str, reason: impl Display) {
        let (measurement, reason) = (measurement.to_owned(), format!("{reason:#}"));
        self.add(Observation::Unavailable(Unavailable { pid, measurement, reason }));
    }
}
