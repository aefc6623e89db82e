//! Turns a capture's repeated upload failures into a warning, and clears it on progress.

use std::time::Duration;

use fleetcap_protocol::{api::UPLOAD_BLOCKED, text::truncate_text, wire::MAX_ERROR_BYTES};
use parking_lot::Mutex;
use tokio::time::Instant;

/// Failures that end within this period, as during a controller's restart, cause no warning.
pub const FAILURE_GRACE_PERIOD: Duration = Duration::from_secs(5);

pub struct UploadStatus<'a> {
    on_change: &'a (dyn Fn(Option<String>) + Sync),
    outage: Mutex<Option<Outage>>,
}

struct Outage {
    start_time: Instant,
    is_reported: bool,
}

impl<'a> UploadStatus<'a> {
    pub fn new(on_change: &'a (dyn Fn(Option<String>) + Sync)) -> Self {
        Self { on_change, outage: Mutex::default() }
    }

    pub fn record_failure(&self, error: &anyhow::Error) {
        let mut outage = self.outage.lock();
        let outage =
            outage.get_or_insert(Outage { start_time: Instant::now(), is_reported: false });
        if outage.start_time.elapsed() >= FAILURE_GRACE_PERIOD {
            outage.is_reported = true;
            (self.on_change)(Some(truncate_text(
                &format!("{UPLOAD_BLOCKED}: {error:#}"),
                MAX_ERROR_BYTES,
            )));
        }
    }

    pub fn record_progress(&self) {
        let outage = self.outage.lock().take();
        if outage.is_some_and(|outage| outage.is_reported) {
            (self.on_change)(None);
        }
    }
}
