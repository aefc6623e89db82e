//! Collects the marks of PerfView, and those that xperf and WPR write through the kernel.

use fleetcap_etl::Event;

use super::{Trace, processes::truncate_name};
use crate::{
    model::{MAX_MARK_COUNT, Mark},
    read::bytes::{ByteCursor, decode_utf16},
};

const PERFVIEW_MARK: u16 = 1;
/// The recipe `perfview` puts this before the text of a job's mark.
const JOB_MARK_PREFIX: &str = "fleetcap: ";

impl Trace {
    pub(super) fn add_perfview_mark(
        &mut self,
        event: &Event,
        mut payload: ByteCursor,
    ) -> Option<()> {
        (event.id == PERFVIEW_MARK).then_some(())?;
        let text = decode_utf16(payload.read_utf16z()?);
        self.add_mark(event.ticks, text.strip_prefix(JOB_MARK_PREFIX).unwrap_or(&text))
    }

    pub(super) fn add_kernel_mark(&mut self, event: &Event, mut payload: ByteCursor) -> Option<()> {
        self.add_mark(event.ticks, &String::from_utf8_lossy(payload.read_null_terminated()?))
    }

    fn add_mark(&mut self, ticks: i64, text: &str) -> Option<()> {
        let mark =
            Mark { time_ms: self.clock.to_unix_ms(ticks), text: truncate_name(text.trim())? };
        (self.marks.len() < MAX_MARK_COUNT).then(|| self.marks.push(mark))
    }
}
