//! Accounts for the CPU time of the processes that are not observed in detail.
//!
//! Invariant: an excluded process contributes only to `excluded_ns`.

use std::{collections::BTreeMap, io, time::Duration};

use fleetcap_protocol::{
    model::{ProcessId, Timestamp},
    observations::{Observation, ProcessUsage},
};

use super::writer::ObservationWriter;
use crate::{
    collectors::processes::{ProcessAccess, ProcessTable},
    os::inspect::{read_process_identity, read_process_usage},
};

/// A process is recorded once it has used this share of a core since the segment began.
const MIN_CORE_SHARE: f64 = 0.02;
/// The operating system counts CPU time in ticks, so a smaller amount is not significant.
const MIN_CPU_TIME: Duration = Duration::from_millis(40);

/// The state for one segment.
#[derive(Default)]
pub struct OtherProcesses {
    entries: BTreeMap<ProcessId, ProcessEntry>,
    previous_scan_at: Option<Timestamp>,
    pub excluded_ns: u64,
}

struct ProcessEntry {
    baseline_at: Timestamp,
    baseline_cpu: Duration,
    latest_cpu: Duration,
    is_recorded: bool,
}

impl OtherProcesses {
    pub fn write_usage(
        &mut self,
        table: &ProcessTable,
        is_observed: impl Fn(ProcessId) -> bool,
        writer: &mut ObservationWriter,
    ) -> io::Result<()> {
        let now = Timestamp::now();
        let previous_scan_at = self.previous_scan_at.replace(now);
        let mut previous_entries = std::mem::take(&mut self.entries);
        for (stat, access) in table.iter().filter(|(stat, _)| !is_observed(stat.id)) {
            let cpu = stat.get_cpu_time();
            let mut entry = previous_entries.remove(&stat.id).unwrap_or_else(|| {
                // A process that the previous scan did not list has started since then.
                let (baseline_at, baseline_cpu) =
                    previous_scan_at.map_or((now, cpu), |scanned_at| (scanned_at, Duration::ZERO));
                ProcessEntry {
                    baseline_at,
                    baseline_cpu,
                    latest_cpu: baseline_cpu,
                    is_recorded: false,
                }
            });
            let increment = cpu.saturating_sub(std::mem::replace(&mut entry.latest_cpu, cpu));
            match access {
                ProcessAccess::Excluded => self.excluded_ns += increment.as_nanos() as u64,
                ProcessAccess::Allowed(app)
                    if (entry.is_recorded || entry.is_significant(now))
                        && let Some(usage) = read_process_usage(stat.id) =>
                {
                    if !std::mem::replace(&mut entry.is_recorded, true) {
                        writer.write_identity(&read_process_identity(app))?;
                        writer.write_record(&entry.to_baseline_record(stat.id.pid))?;
                    }
                    writer.write_record(&Observation::Usage(usage))?;
                }
                ProcessAccess::Allowed(_) | ProcessAccess::Own => {}
            }
            self.entries.insert(stat.id, entry);
        }
        Ok(())
    }
}

impl ProcessEntry {
    fn is_significant(&self, now: Timestamp) -> bool {
        let min_cpu = Duration::from(now.since(self.baseline_at)).mul_f64(MIN_CORE_SHARE);
        self.latest_cpu.saturating_sub(self.baseline_cpu) >= min_cpu.max(MIN_CPU_TIME)
    }

    fn to_baseline_record(&self, pid: u32) -> Observation {
        Observation::Usage(ProcessUsage {
            time_ms: self.baseline_at.0,
            pid,
            cpu_ns: Some(self.baseline_cpu.as_nanos() as u64),
            ..ProcessUsage::default()
        })
    }
}
