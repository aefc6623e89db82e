//! Writes the samples of Python threads as a pprof file, aggregated by second.
//!
//! Invariant: a sample with the label `endpoint` is one wait for a server, with its whole duration.

use std::{
    collections::HashMap,
    fs::File,
    io::{self, BufWriter},
    path::Path,
    sync::Arc,
    time::Duration,
};

use flate2::{Compression, write::GzEncoder};
use fleetcap_pprof::{Frame, Label, ProfileHeader, ProfileWriter};
use fleetcap_protocol::{model::Timestamp, observations::ThreadState};

use super::threads::{GIL_WAIT_REASON, ThreadSample};

const SAMPLE_TYPES: [(&str, &str); 4] = [
    ("samples", "count"),
    ("cpu", "nanoseconds"),
    ("lock-wait", "nanoseconds"),
    ("off-cpu", "nanoseconds"),
];

type Values = [u64; SAMPLE_TYPES.len()];

pub struct ProfileBuilder {
    writer: ProfileWriter<BufWriter<GzEncoder<File>>>,
    start_ms: i64,
    /// The start of the second whose samples are in `rows`.
    bucket_ms: i64,
    /// By thread id, thread name and location ids.
    rows: HashMap<(u64, String, Vec<u64>), Values>,
    /// The waits for a server that are in progress, with their nanoseconds so far, by thread id.
    calls: HashMap<u64, (Arc<ThreadSample>, u64)>,
}

impl ProfileBuilder {
    pub fn create(path: &Path, period: Duration) -> io::Result<Self> {
        let start_ms = Timestamp::now().0;
        let header = ProfileHeader {
            sample_types: &SAMPLE_TYPES,
            default_sample_type: "cpu",
            period_type: Some(SAMPLE_TYPES[1]),
            period: period.as_nanos() as i64,
            time_ns: start_ms * 1_000_000,
            comments: &["sampler=python"],
            ..ProfileHeader::default()
        };
        let file = BufWriter::new(GzEncoder::new(File::create(path)?, Compression::fast()));
        let writer = ProfileWriter::new(file, &header);
        Ok(Self { writer, start_ms, bucket_ms: 0, rows: HashMap::new(), calls: HashMap::new() })
    }

    /// Each of `samples` represents `period` of its thread's time.
    pub fn add_samples(
        &mut self,
        samples: Vec<Arc<ThreadSample>>,
        period: Duration,
    ) -> io::Result<()> {
        let (period_ns, bucket_ms) = (period.as_nanos() as u64, Timestamp::now().0 / 1000 * 1000);
        if bucket_ms != self.bucket_ms {
            self.write_rows()?;
            self.bucket_ms = bucket_ms;
        }
        let mut previous_calls = std::mem::take(&mut self.calls);
        for sample in samples {
            let values = match sample.state {
                _ if sample.server.is_some() => {
                    let is_same_call = previous_calls
                        .get(&sample.tid)
                        .is_some_and(|(previous, _)| Arc::ptr_eq(previous, &sample));
                    let previous =
                        is_same_call.then(|| previous_calls.remove(&sample.tid)).flatten();
                    let waited_ns = previous.map_or(0, |(_, waited_ns)| waited_ns) + period_ns;
                    self.calls.insert(sample.tid, (sample, waited_ns));
                    continue;
                }
                _ if sample.wait_reason.as_deref() == Some(GIL_WAIT_REASON) => continue,
                ThreadState::Running => [1, period_ns, 0, 0],
                ThreadState::Lock => [0, 0, period_ns, 0],
                ThreadState::Join | ThreadState::Io | ThreadState::Sleep => [0, 0, 0, period_ns],
                ThreadState::Wait | ThreadState::Unknown => continue,
            };
            let key = (sample.tid, sample.name.clone(), self.intern_stack(&sample));
            let sums = self.rows.entry(key).or_default();
            sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += value);
        }
        previous_calls.into_values().try_for_each(|call| self.write_call(call, "finished"))
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.write_rows()?;
        std::mem::take(&mut self.calls)
            .into_values()
            .try_for_each(|call| self.write_call(call, "unfinished"))?;
        let duration_ns = (Timestamp::now().0 - self.start_ms) * 1_000_000;
        self.writer.set_duration_ns(duration_ns);
        self.writer.finish()?.into_inner()?.finish().map(drop)
    }

    fn intern_stack(&mut self, sample: &ThreadSample) -> Vec<u64> {
        let frames = sample.frames.iter().map(|frame| Frame {
            function: &frame.function,
            source_file: &frame.module,
            module: "",
        });
        frames.map(|frame| self.writer.intern_frame(frame)).collect()
    }

    fn write_rows(&mut self) -> io::Result<()> {
        for ((tid, name, location_ids), values) in self.rows.drain() {
            self.writer.write_sample(
                location_ids,
                &values,
                &build_labels(tid, &name, self.bucket_ms),
            )?;
        }
        Ok(())
    }

    fn write_call(
        &mut self,
        (sample, waited_ns): (Arc<ThreadSample>, u64),
        state: &str,
    ) -> io::Result<()> {
        let endpoint = sample.server.map(|server| server.to_string()).unwrap_or_default();
        let mut labels = build_labels(sample.tid, &sample.name, self.bucket_ms).to_vec();
        labels.push(Label::Text { key: "endpoint", value: &endpoint });
        labels.push(Label::Text { key: "call", value: state });
        let location_ids = self.intern_stack(&sample);
        self.writer.write_sample(location_ids, &[0, 0, 0, waited_ns], &labels)
    }
}

fn build_labels(tid: u64, thread_name: &str, time_ms: i64) -> [Label<'_>; 3] {
    [
        Label::Number { key: "tid", value: tid as i64, unit: "" },
        Label::Text { key: "thread", value: thread_name },
        Label::Number { key: "time", value: time_ms, unit: "milliseconds" },
    ]
}
