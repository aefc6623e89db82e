//! A compact duration histogram that merges losslessly. Percentiles are accurate to 2%.

use std::collections::BTreeMap;

const BUCKET_RATIO: f64 = 1.02;

#[derive(Debug, Clone, Default)]
pub(crate) struct DurationHistogram {
    pub count: u64,
    pub total_ms: f64,
    pub max_ms: f64,
    buckets: BTreeMap<i16, u64>,
}

impl DurationHistogram {
    pub fn record(&mut self, ms: f64) {
        self.record_many(ms, 1);
    }

    pub fn record_many(&mut self, ms: f64, count: u64) {
        let ms = ms.clamp(0.001, 1e9);
        self.count += count;
        self.total_ms += ms * count as f64;
        self.max_ms = self.max_ms.max(ms);
        let bucket = ms.log(BUCKET_RATIO).ceil() as i16;
        *self.buckets.entry(bucket).or_default() += count;
    }

    pub fn merge(&mut self, other: &DurationHistogram) {
        self.count += other.count;
        self.total_ms += other.total_ms;
        self.max_ms = self.max_ms.max(other.max_ms);
        for (&bucket, count) in &other.buckets {
            *self.buckets.entry(bucket).or_default() += count;
        }
    }

    pub fn compute_quantile_ms(&self, quantile: f64) -> f64 {
        let rank = (self.count as f64 * quantile).ceil() as u64;
        let mut cumulative_count = 0;
        let bucket = self.buckets.iter().find(|&(_, count)| {
            cumulative_count += count;
            cumulative_count >= rank
        });
        bucket.map_or(0.0, |(&bucket, _)| BUCKET_RATIO.powi(bucket.into()).min(self.max_ms))
    }
}
