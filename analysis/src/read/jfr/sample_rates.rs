//! Estimates the thread time that one sample of HotSpot's sampler represents.
//!
//! In each period, the sampler continues round-robin through the threads until it has sampled 5
//! that run Java code, and 1 that is in native code. A sample therefore represents one round, which
//! takes longer than the period when more threads qualify. The period itself grows under load.

use super::settings::Settings;

/// Near this many Java samples in each period, the sampler skips threads.
const SATURATED_SAMPLES_PER_PERIOD: f64 = 3.0;
const MIN_SAMPLE_COUNT: usize = 10;

/// The thread's key, the time in nanoseconds, and the stack's key.
pub(super) type SampleEvent = (u64, i64, u64);

#[derive(Default)]
pub(super) struct SampleRates {
    pub java_period_ns: f64,
    pub native_period_ns: f64,
}

impl SampleRates {
    /// The samples are those of one chunk. `is_blocking` tests the key of a stack.
    pub fn estimate(
        settings: &Settings,
        mut java: Vec<SampleEvent>,
        mut native: Vec<SampleEvent>,
        is_blocking: impl Fn(u64) -> bool,
    ) -> Self {
        let java_period_ns = settings.get_period_ns("jdk.ExecutionSample");
        let native_period_ns = settings.get_period_ns("jdk.NativeMethodSample");
        if !settings.is_hotspot_sampler() {
            return Self { java_period_ns, native_period_ns };
        }
        java.sort_unstable();
        native.sort_unstable();
        let delay_ns = measure_native_period_ns(&native, is_blocking)
            .map_or(0.0, |period_ns| (period_ns - native_period_ns).max(0.0));
        let java_period_ns = java_period_ns + delay_ns;
        // A thread that is always in native code has one sample in each round.
        let round_count = iter_threads(&native).map(<[_]>::len).max().unwrap_or(1);
        let periods_per_round = native.len().max(1) as f64 / round_count as f64;
        Self {
            java_period_ns: measure_java_round_ns(&java, java_period_ns)
                .unwrap_or(0.0)
                .max(java_period_ns),
            native_period_ns: (native_period_ns + delay_ns) * periods_per_round,
        }
    }
}

/// If some thread stays in one blocking call, each period has a sample, which reveals the period.
fn measure_native_period_ns(
    samples: &[SampleEvent],
    is_blocking: impl Fn(u64) -> bool,
) -> Option<f64> {
    let round_count = iter_threads(samples).map(<[_]>::len).max()?;
    let mut constant_threads = iter_threads(samples).filter(|thread| {
        thread.len() + 1 >= round_count && thread.iter().all(|sample| sample.2 == thread[0].2)
    });
    let is_measurable = samples.len() >= MIN_SAMPLE_COUNT
        && constant_threads.any(|thread| is_blocking(thread[0].2));
    is_measurable.then(|| compute_span_ns(samples) / (samples.len() - 1) as f64)
}

/// Returns `None` unless the sampler was saturated. A longer gap between a thread's samples means
/// that the thread was blocked, so the lower quartile is the duration of a round.
fn measure_java_round_ns(samples: &[SampleEvent], period_ns: f64) -> Option<f64> {
    let period_count = compute_span_ns(samples) / period_ns;
    if (samples.len() as f64) < period_count * SATURATED_SAMPLES_PER_PERIOD {
        return None;
    }
    let mut gaps_ns: Vec<_> = iter_threads(samples).flat_map(iter_gaps_ns).collect();
    gaps_ns.sort_unstable();
    gaps_ns.get(gaps_ns.len() / 4).map(|&gap_ns| gap_ns as f64)
}

fn iter_threads(samples: &[SampleEvent]) -> impl Iterator<Item = &[SampleEvent]> {
    samples.chunk_by(|a, b| a.0 == b.0)
}

fn iter_gaps_ns(thread: &[SampleEvent]) -> impl Iterator<Item = u64> {
    thread.array_windows().map(|[a, b]| b.1.abs_diff(a.1))
}

fn compute_span_ns(samples: &[SampleEvent]) -> f64 {
    let times = samples.iter().map(|sample| sample.1);
    times.clone().max().zip(times.min()).map_or(0.0, |(last, first)| last.abs_diff(first) as f64)
}
