//! Detects that a running capture is about to fill the disk, or has exceeded its size limit.

use std::time::Duration;

use fleetcap_protocol::model::ByteSize;

use super::{directory::CaptureDirectory, plan::Limits};
use crate::os;

/// A sudden decrease in free space is checked by two more samples, each after this interval.
const RESAMPLE_INTERVAL: Duration = Duration::from_millis(20);
/// How many times [`RESAMPLE_INTERVAL`] fits in the interval between a runner's samples.
const RESAMPLE_SCALE: u64 = 10;

pub struct DiskPressure {
    pub reason: String,
    /// The tool cannot be given time to stop.
    pub is_urgent: bool,
}

/// Monitors free space and the directory size for one running capture.
pub struct DiskMonitor {
    directory: CaptureDirectory,
    min_free_bytes: u64,
    max_size: u64,
    forecast: FreeSpaceForecast,
    /// The reason for the first disk pressure, which later reports repeat.
    reason: Option<String>,
    sample_count: u32,
}

impl DiskMonitor {
    pub fn new(directory: &CaptureDirectory, limits: &Limits) -> Self {
        let (min_free_bytes, max_size) = (limits.min_free.0, limits.max_size.0);
        let last_free = os::get_disk_space(directory.path()).ok().map(|space| space.free.0);
        let forecast = FreeSpaceForecast { last_free, decreases: [0; 3] };
        Self {
            directory: directory.clone(),
            min_free_bytes,
            max_size,
            forecast,
            reason: None,
            sample_count: 0,
        }
    }

    pub fn check_pressure(&mut self) -> Option<DiskPressure> {
        let read_free_bytes =
            || os::get_disk_space(self.directory.path()).ok().map(|space| space.free.0);
        let free = read_free_bytes()?;
        let predicted_free = self.forecast.predict_free(free, self.min_free_bytes, || {
            std::thread::sleep(RESAMPLE_INTERVAL);
            read_free_bytes()
        });
        self.sample_count += 1;
        // Walking the directory costs more than querying the file system.
        let size =
            if self.sample_count.is_multiple_of(5) { self.directory.compute_size().0 } else { 0 };
        let reason = if predicted_free < self.min_free_bytes {
            format!(
                "the capture was ended because the disk was nearly full: {} was free{}, and {} \
                 must stay free (min_free)",
                ByteSize(free).to_rounded_string(),
                if free < self.min_free_bytes { "" } else { " and falling fast" },
                ByteSize(self.min_free_bytes).to_rounded_string()
            )
        } else if size > self.max_size {
            format!(
                "the capture was ended because its files passed {}, all the disk space that this \
                 host allows (max_spool)",
                ByteSize(self.max_size).to_rounded_string()
            )
        } else {
            return None;
        };
        let is_urgent = predicted_free < self.min_free_bytes / 2 || size / 2 > self.max_size;
        Some(DiskPressure { reason: self.reason.get_or_insert(reason).clone(), is_urgent })
    }
}

/// Extrapolates free space. A single allocation is a step and not a rate, so it is not extrapolated.
struct FreeSpaceForecast {
    last_free: Option<u64>,
    /// The decreases between the latest samples. One allocation can span two of them.
    decreases: [u64; 3],
}

impl FreeSpaceForecast {
    /// Takes the sample `free`, and returns the bytes expected to be free at the next one.
    /// `resample` is called only if a repeat of the latest decrease would go below `min_free`.
    fn predict_free(
        &mut self,
        free: u64,
        min_free: u64,
        mut resample: impl FnMut() -> Option<u64>,
    ) -> u64 {
        let decrease = self.last_free.replace(free).unwrap_or(free).saturating_sub(free);
        self.decreases = [self.decreases[1], self.decreases[2], decrease];
        let sustained_decrease = self.decreases.into_iter().min().unwrap_or_default();
        if free < min_free || free.saturating_sub(decrease) >= min_free {
            return free.saturating_sub(decrease);
        }
        let first = resample().unwrap_or(free);
        let second = resample().unwrap_or(first);
        let current_decrease = free.saturating_sub(first).min(first.saturating_sub(second));
        second
            .saturating_sub(sustained_decrease.max(current_decrease.saturating_mul(RESAMPLE_SCALE)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether the last of `samples` predicts less than 20 bytes free, starting from 200.
    fn predicts_shortage(samples: &[u64], resamples: [u64; 2]) -> bool {
        let mut forecast = FreeSpaceForecast { last_free: Some(200), decreases: [0; 3] };
        let predictions = samples.iter().map(|&free| {
            let mut resamples = resamples.into_iter();
            forecast.predict_free(free, 20, || resamples.next())
        });
        predictions.fold(u64::MAX, |_, latest| latest) < 20
    }

    #[test]
    fn one_allocation_is_not_extrapolated_but_a_continuing_write_is() {
        assert!(!predicts_shortage(&[95], [95, 95]), "one allocation");
        assert!(!predicts_shortage(&[120, 40], [40, 40]), "an allocation across two samples");
        assert!(!predicts_shortage(&[100], [80, 80]), "an allocation that is about to end");
        assert!(predicts_shortage(&[100], [90, 80]), "a fast writer");
        assert!(predicts_shortage(&[150, 100, 50], [50, 50]), "a writer with bursts");
        assert!(predicts_shortage(&[19], [19, 19]), "an allocation that leaves less than min_free");
    }
}
