//! The `jdk.ActiveSetting` values that qualify other events.

use fleetcap_jfr::{Chunk, Value};

use crate::read::{EventKind, caveats::truncate_name};

/// The period of HotSpot's samplers in the `default` preset.
const DEFAULT_PERIOD_NS: f64 = 20e6;
/// What async-profiler uses for an interval of 0.
const ASYNC_PROFILER_PERIOD_NS: f64 = 10e6;
/// The values of async-profiler's `event` for which `jdk.ExecutionSample` measures time.
const TIME_EVENTS: [&str; 7] = ["", "cpu", "cpu-clock", "ctimer", "itimer", "wall", "cycles"];

#[derive(Default)]
pub(super) struct Settings {
    execution_period_ns: Option<f64>,
    native_period_ns: Option<f64>,
    wall_clock_period_ns: Option<f64>,
    /// async-profiler's event, if it does not measure time.
    pub non_time_event: Option<String>,
    is_async_profiler: bool,
    pub exception_rate_limit: Option<String>,
    pub lock_wait_threshold: Option<String>,
    pub socket_threshold: Option<String>,
    /// The kinds whose events were enabled at some time, so that having none is a measurement.
    pub enabled_kinds: Vec<EventKind>,
}

impl Settings {
    pub fn update<'a>(&mut self, chunk: &Chunk<'a>, event: Value<'a>) -> Option<()> {
        let event_type = chunk.get_type_name(chunk.get_integer(event, "id")?);
        let value = truncate_name(&chunk.get_string(event, "value")?);
        let duration_ns = parse_duration_ns(&value);
        match (event_type, chunk.get_string(event, "name")?.as_str()) {
            ("jdk.ExecutionSample", "period") => self.execution_period_ns = duration_ns,
            ("jdk.ExecutionSample", "interval") => {
                self.is_async_profiler = true;
                self.execution_period_ns = duration_ns.or(Some(ASYNC_PROFILER_PERIOD_NS));
            }
            ("jdk.ExecutionSample", "wall") => self.wall_clock_period_ns = duration_ns,
            ("jdk.NativeMethodSample", "period") => self.native_period_ns = duration_ns,
            ("jdk.ActiveRecording", "event") => {
                self.non_time_event =
                    Some(value).filter(|name| !TIME_EVENTS.contains(&name.as_str()));
            }
            ("jdk.JavaExceptionThrow", "throttle") => {
                self.exception_rate_limit = Some(value).filter(|limit| limit != "off");
            }
            ("jdk.JavaMonitorEnter", "threshold") => {
                self.lock_wait_threshold = duration_ns.and(Some(value))
            }
            ("jdk.SocketRead", "threshold") => self.socket_threshold = duration_ns.and(Some(value)),
            (_, "enabled") if value == "true" => {
                let kind = match event_type {
                    "jdk.JavaExceptionThrow" => EventKind::Exceptions,
                    "jdk.JavaMonitorEnter" => EventKind::Contention,
                    "jdk.GCPhasePause" => EventKind::Gc,
                    "jdk.ObjectAllocationSample" => EventKind::Allocations,
                    _ => return None,
                };
                if !self.enabled_kinds.contains(&kind) {
                    self.enabled_kinds.push(kind);
                }
            }
            _ => {}
        }
        Some(())
    }

    pub fn get_period_ns(&self, event_type: &str) -> f64 {
        let specific_period_ns = match event_type {
            "jdk.NativeMethodSample" => self.native_period_ns,
            "profiler.WallClockSample" => self.wall_clock_period_ns,
            _ => None,
        };
        specific_period_ns.or(self.execution_period_ns).unwrap_or(DEFAULT_PERIOD_NS)
    }

    pub fn has_period(&self) -> bool {
        self.execution_period_ns.is_some()
    }

    /// async-profiler samples every thread at its nominal period.
    pub fn is_hotspot_sampler(&self) -> bool {
        !self.is_async_profiler
    }
}

/// Parses a positive duration such as `20 ms`. A number alone is in nanoseconds.
fn parse_duration_ns(text: &str) -> Option<f64> {
    let (number, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let unit_ns = match unit.trim() {
        "" | "ns" => 1.0,
        "us" => 1e3,
        "ms" => 1e6,
        "s" => 1e9,
        _ => return None,
    };
    Some(number.parse::<std::num::NonZeroU64>().ok()?.get() as f64 * unit_ns)
}
