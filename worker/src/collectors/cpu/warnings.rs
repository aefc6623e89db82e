//! Reports what the recordings lack: in full as observations, and in summary as the step's warnings.

use std::{cell::RefCell, collections::BTreeMap, rc::Rc};

use fleetcap_sampler::Recording;

use crate::collectors::observer::ObservationSink;

/// Clones share their contents.
#[derive(Clone, Default)]
pub struct Warnings(Rc<RefCell<Summary>>);

#[derive(Default)]
struct Summary {
    lost_sample_count: u64,
    /// For each measurement, one reason, and the most gaps that a recording had.
    gaps: BTreeMap<&'static str, (String, usize)>,
}

impl Warnings {
    pub(super) fn add_recording(&self, recording: &Recording, sink: Option<&ObservationSink>) {
        let mut summary = self.0.borrow_mut();
        summary.lost_sample_count += recording.get_lost_sample_count();
        let gaps = recording.list_gaps();
        for gap in &gaps {
            let gap_count =
                gaps.iter().filter(|other| other.measurement == gap.measurement).count();
            let entry = summary.gaps.entry(gap.measurement).or_insert((gap.reason.clone(), 0));
            entry.1 = entry.1.max(gap_count);
        }
        let Some(sink) = sink else { return };
        gaps.iter().for_each(|gap| sink.add_unavailable(gap.pid, gap.measurement, &gap.reason));
        if !recording.has_kernel_frames() {
            let reason =
                "sampling it requires CAP_PERFMON, or kernel.perf_event_paranoid of at most 1";
            sink.add_unavailable(None, "CPU time in the kernel", reason);
        }
    }

    pub fn list(&self) -> Vec<String> {
        let Summary { lost_sample_count, gaps } = &*self.0.borrow();
        let lost_samples = (*lost_sample_count > 0).then(|| {
            format!(
                "{lost_sample_count} samples were lost, because the collector did not read them in \
                 time; lower `rate`, or give the worker more CPU"
            )
        });
        let gaps = gaps.values().map(|(reason, gap_count)| match gap_count - 1 {
            0 => reason.clone(),
            other_count => format!("{reason} (and {other_count} more; see the report)"),
        });
        lost_samples.into_iter().chain(gaps).collect()
    }
}
