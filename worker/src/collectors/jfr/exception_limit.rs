//! Bounds the throw events of a JVM that cannot rate-limit them, as before Java 25.
//!
//! A JVM writes an event to every recording if any recording enables it. An auxiliary recording
//! enables the throw events, and is stopped early if the JVM's repository grows too fast.

use std::time::Duration;

use anyhow::Result;
use tokio::task::spawn_blocking;

use super::{JfrCollector, JfrSegment, Recorder, run_jvm_command};

/// The JVM flushes its events at this interval.
const POLL_INTERVAL: Duration = Duration::from_secs(1);
const ALLOWED_BYTES_PER_POLL: u64 = 256 << 10;
const MAX_EXCESS_BYTES: u64 = 32 << 20;
/// The auxiliary recording's own data is discarded.
const AUXILIARY_MAX_BYTES: u64 = 1 << 20;
const AUXILIARY_FILE_NAME: &str = "exceptions.private";

/// A leaky bucket of the bytes that the JVM writes to its repository.
#[derive(Default)]
pub struct GrowthLimit {
    previous_size: u64,
    excess_bytes: u64,
}

impl GrowthLimit {
    /// Returns whether the limit is exceeded.
    fn record_size(&mut self, size: u64) -> bool {
        let growth = size.saturating_sub(std::mem::replace(&mut self.previous_size, size));
        self.excess_bytes =
            self.excess_bytes.saturating_add(growth).saturating_sub(ALLOWED_BYTES_PER_POLL);
        self.excess_bytes > MAX_EXCESS_BYTES
    }
}

impl JfrCollector<'_> {
    /// Returns when the auxiliary recording no longer runs. This method is cancel safe.
    pub async fn limit_throw_events(&self, segment: &mut JfrSegment) -> Result<()> {
        while let (Some(limit), Some((repository, older_chunks))) =
            (&mut segment.growth_limit, &segment.repository)
        {
            tokio::time::sleep(POLL_INTERVAL).await;
            if limit.record_size(repository.measure_chunks(older_chunks)) {
                let (recorder, pid) = (self.recorder.clone(), self.recorder.target.process.pid);
                println!("the recording of process {pid} grows too fast; throws are only counted");
                spawn_blocking(move || recorder.stop_exception_recording()).await?;
                segment.growth_limit = None;
            }
        }
        Ok(())
    }
}

impl Recorder {
    /// Returns `None` if the JVM needs no auxiliary recording.
    pub(super) fn start_exception_recording(
        &self,
        duration_seconds: u64,
    ) -> Result<Option<GrowthLimit>> {
        let Some(settings) = &self.exception_settings else { return Ok(None) };
        let arguments = format!(
            "name={}-exceptions {settings} maxsize={AUXILIARY_MAX_BYTES}",
            self.name_prefix
        );
        let path = self.staging_directory.get_file_path(AUXILIARY_FILE_NAME);
        self.send_start_command(&arguments, duration_seconds, &path)?;
        Ok(Some(GrowthLimit::default()))
    }

    /// The recipe's undo retries the stop, and reports a failure.
    pub(super) fn stop_exception_recording(&self) {
        let command = format!("JFR.stop name={}-exceptions", self.name_prefix);
        let _ = run_jvm_command(&self.target, &command);
        let _ = self.staging_directory.take_file(AUXILIARY_FILE_NAME);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_fast_growth_exceeds_the_limit() {
        let find_exceeding_poll = |bytes_per_poll: u64| {
            let mut limit = GrowthLimit::default();
            (1..1000).find(|poll_count| limit.record_size(poll_count * bytes_per_poll))
        };
        assert_eq!(find_exceeding_poll(200 << 10), None);
        assert_eq!(find_exceeding_poll(10 << 20), Some(4));
    }
}
