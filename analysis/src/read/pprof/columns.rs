//! Decides what each value column of a profile measures.

use super::message::Tables;
use crate::{
    model::{CustomMetric, Metric},
    read::{ReadError, caveats::truncate_name, invalid_data_error, samples::SampleState},
};

const COUNT_COLUMNS: &[&str] = &["samples", "sample", "cpu-samples"];
const CPU_COLUMNS: &[&str] = &["cpu", "cpu-time"];
const WALL_CLOCK_COLUMNS: &[&str] = &["wall", "wall-time", "wallclock", "time"];
const METRIC_COLUMNS: [(&str, Metric); 4] = [
    ("lock-wait", Metric::Contention),
    ("lock-holders", Metric::LockHolders),
    ("off-cpu", Metric::OffCpu),
    ("page-faults", Metric::PageFaults),
];
/// The columns that only restate the columns above, `alloc_space` or `delay`.
const DERIVED_COLUMNS: &[&str] = &["alloc_objects", "contentions"];

/// The indexes of a file's value columns.
pub(super) struct Columns {
    pub samples: Option<SampleColumns>,
    pub allocated_bytes: Option<usize>,
    pub live_bytes: Option<usize>,
    pub live_objects: Option<usize>,
    /// The column index, and the nanoseconds per unit.
    pub delay: Option<(usize, f64)>,
    /// The columns whose values are weights of a metric.
    pub metrics: Vec<(usize, Metric)>,
    /// What `Metric::Custom` measures, if no column has a known type.
    pub custom_metric: Option<CustomMetric>,
}

pub(super) struct SampleColumns {
    pub state: SampleState,
    count: Option<usize>,
    /// The column index, and the nanoseconds per unit.
    time: Option<(usize, f64)>,
    pub period_ns: Option<f64>,
}

impl Columns {
    pub fn from_tables(tables: &Tables) -> Result<Self, ReadError> {
        let find_time = |names| {
            let column = tables.find_column(names)?;
            Some((column, tables.get_unit_ns(tables.value_types[column].1)?))
        };
        let (period_type, period_unit) = tables.period_type;
        let period_type = tables.get_string(period_type);
        let has_period_type =
            |names: &[&str]| names.iter().any(|name| name.as_bytes() == period_type);
        let count = tables.find_column(COUNT_COLUMNS);
        let is_count_alone = count.is_some() && tables.value_types.len() == 1;
        let state_and_time = if let Some(time) = find_time(CPU_COLUMNS) {
            Some((SampleState::Running, Some(time)))
        } else if let Some(time) = find_time(WALL_CLOCK_COLUMNS)
            // Without either, the values are durations of any length, not samples.
            && (count.is_some() || tables.period > 0)
        {
            let is_cpu = has_period_type(CPU_COLUMNS);
            Some((if is_cpu { SampleState::Running } else { SampleState::Blocked }, Some(time)))
        } else if count.is_some() && has_period_type(WALL_CLOCK_COLUMNS) {
            Some((SampleState::Blocked, None))
        } else {
            let is_cpu = has_period_type(CPU_COLUMNS) || is_count_alone && period_type.is_empty();
            (count.is_some() && is_cpu).then_some((SampleState::Running, None))
        };
        let period_ns = tables.get_unit_ns(period_unit).filter(|_| tables.period > 0);
        let period_ns = period_ns.map(|unit_ns| unit_ns * tables.period as f64);
        let mut columns = Self {
            custom_metric: None,
            samples: state_and_time.map(|(state, time)| SampleColumns {
                state,
                count,
                time,
                period_ns,
            }),
            allocated_bytes: tables.find_column(&["alloc_space"]),
            live_bytes: tables.find_column(&["inuse_space"]),
            live_objects: tables.find_column(&["inuse_objects"]),
            delay: find_time(&["delay"]),
            metrics: (METRIC_COLUMNS.iter())
                .filter_map(|&(name, metric)| Some((tables.find_column(&[name])?, metric)))
                // Other tools write these columns as counts of events.
                .filter(|&(column, _)| {
                    matches!(
                        tables.get_string(tables.value_types[column].1),
                        b"nanoseconds" | b"bytes"
                    )
                })
                .collect(),
        };
        if columns.samples.is_none()
            && columns.delay.is_none()
            && !columns.has_heap()
            && columns.metrics.is_empty()
        {
            let types = &tables.value_types;
            let default_column =
                types.iter().position(|&(name, _)| name == tables.default_value_type);
            let column = (default_column.or(types.len().checked_sub(1)))
                .ok_or_else(|| invalid_data_error("the pprof profile has no sample types"))?;
            // A count of samples is named after the event that was sampled.
            let name = if count == Some(column) && !period_type.is_empty() {
                tables.period_type.0
            } else {
                types[column].0
            };
            let [name, unit] = [name, types[column].1].map(|id| get_label(tables, id));
            columns.custom_metric = Some(CustomMetric { name, unit });
            columns.metrics.push((column, Metric::Custom));
        }
        Ok(columns)
    }

    pub fn has_heap(&self) -> bool {
        self.allocated_bytes.or(self.live_bytes).is_some()
    }

    /// Returns the names of the columns that no metric uses.
    pub fn list_unused(&self, tables: &Tables) -> Vec<String> {
        let samples = self.samples.as_ref();
        let used = [
            samples.and_then(|samples| samples.count),
            samples.and_then(|samples| Some(samples.time?.0)),
            self.allocated_bytes,
            self.live_bytes,
            self.live_objects,
            self.delay.map(|(column, _)| column),
        ];
        let metric_columns = self.metrics.iter().map(|&(column, _)| Some(column));
        let used: Vec<_> = used.into_iter().chain(metric_columns).collect();
        let columns = tables.value_types.iter().enumerate();
        let names = columns
            .filter(|(index, _)| !used.contains(&Some(*index)))
            .map(|(_, (name, _))| get_label(tables, *name));
        names.filter(|name| !DERIVED_COLUMNS.contains(&name.as_str())).collect()
    }
}

fn get_label(tables: &Tables, id: u64) -> String {
    let bytes = tables.get_string(id);
    truncate_name(&String::from_utf8_lossy(&bytes[..bytes.len().min(400)]))
}

impl SampleColumns {
    /// Returns the number of samples in one record, and their time in nanoseconds if it is known.
    pub fn measure(&self, get_value: impl Fn(Option<usize>) -> u64) -> (u64, Option<f64>) {
        let time_ns = self.time.map(|(column, unit_ns)| get_value(Some(column)) as f64 * unit_ns);
        let time_ns = time_ns.filter(|&time_ns| time_ns > 0.0);
        let sample_count = match (self.count, time_ns) {
            (Some(_), _) => get_value(self.count),
            (None, Some(time_ns)) => {
                self.period_ns.map_or(1, |period_ns| (time_ns / period_ns).round().max(1.0) as u64)
            }
            (None, None) => 0,
        };
        (sample_count, time_ns.or(self.period_ns.map(|period_ns| period_ns * sample_count as f64)))
    }
}
