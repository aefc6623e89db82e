//! Chooses the events of a recording.

use anyhow::Result;

use crate::os::inspect::{StagingDirectory, Task};

/// These events contain only secrets. Events that a supported JVM version lacks are redacted
/// instead, because disabling an unknown event prints a warning in the app's log.
const DISABLED_EVENTS: [&str; 5] = [
    "InitialEnvironmentVariable",
    "InitialSystemProperty",
    "JVMInformation",
    "ProcessStart",
    "SystemProcess",
];

const MIN_CPU_TIME_SAMPLER_VERSION: u32 = 25;
const MIN_EXCEPTION_THROTTLE_VERSION: u32 = 25;

type EventSettings = (&'static str, &'static [(&'static str, &'static str)]);

const STACK_TRACE: (&str, &str) = ("stackTrace", "true");
const WAIT_THRESHOLD: (&str, &str) = ("threshold", "1 ms");

/// A JVM ignores the events and settings of a settings file that its version lacks.
const DIAGNOSE_EVENTS: &[EventSettings] = &[
    ("ActiveSetting", &[]),
    ("DataLoss", &[]),
    ("ThreadStart", &[("stackTrace", "false")]),
    ("ExecutionSample", &[("period", "10 ms")]),
    ("NativeMethodSample", &[("period", "10 ms")]),
    ("CPUTimeSample", &[("throttle", "10 ms"), STACK_TRACE]),
    ("CPUTimeSamplesLost", &[]),
    ("ObjectAllocationSample", &[("throttle", "300/s"), STACK_TRACE]),
    ("GarbageCollection", &[("threshold", "0 ms")]),
    ("YoungGarbageCollection", &[("threshold", "0 ms")]),
    ("OldGarbageCollection", &[("threshold", "0 ms")]),
    ("ZYoungGarbageCollection", &[("threshold", "0 ms")]),
    ("ZOldGarbageCollection", &[("threshold", "0 ms")]),
    ("GCPhasePause", &[("threshold", "0 ms")]),
    ("GCHeapSummary", &[]),
    ("GCHeapMemoryUsage", &[("period", "1 s")]),
    ("ExceptionStatistics", &[("period", "200 ms")]),
    ("JavaMonitorEnter", &[WAIT_THRESHOLD, STACK_TRACE]),
    ("ThreadPark", &[WAIT_THRESHOLD, STACK_TRACE]),
    ("ThreadSleep", &[WAIT_THRESHOLD, STACK_TRACE]),
    ("SocketRead", &[WAIT_THRESHOLD, ("throttle", "off"), STACK_TRACE]),
];

const THROW_EVENTS: &[EventSettings] = &[
    ("JavaExceptionThrow", &[("throttle", "300/s"), STACK_TRACE]),
    ("JavaErrorThrow", &[STACK_TRACE]),
];

const SLOW_SOCKET_WRITES: EventSettings = ("SocketWrite", &[WAIT_THRESHOLD, STACK_TRACE]);
/// `java.net.http` never blocks on a socket, so only the write of a request names its server.
const ALL_SOCKET_WRITES: EventSettings =
    ("SocketWrite", &[("threshold", "0 ms"), ("throttle", "off"), STACK_TRACE]);

/// Returns the arguments of `JFR.start` for one of the JVM's presets. `help` is the command's help,
/// and `version` is the output of `VM.version`.
pub fn format_preset_arguments(preset: &str, help: &str, version: &str) -> String {
    let mut arguments = format!("settings={preset}");
    // Event settings require Java 17 or later.
    if help.contains("event-setting") {
        arguments.extend(DISABLED_EVENTS.map(|event| format!(" jdk.{event}#enabled=false")));
        // Exceptions before the first sample and after the last one are not counted.
        arguments += " jdk.ExceptionStatistics#period=200ms";
        if preset == "profile" {
            // Each period samples only one of the threads that are in native code.
            arguments += " jdk.NativeMethodSample#period=10ms";
        }
        if parse_major_version(version) >= Some(MIN_CPU_TIME_SAMPLER_VERSION) {
            arguments += " jdk.CPUTimeSample#enabled=true";
        }
    }
    arguments
}

fn parse_major_version(version: &str) -> Option<u32> {
    version.rsplit_once("JDK ")?.1.split('.').next()?.parse().ok()
}

/// Writes the settings files for the JVM `pid`. Returns the `settings` argument of the main
/// recording, and that of a recording of throws if `version` cannot rate-limit them.
pub fn write_diagnose_settings(
    directory: &StagingDirectory,
    pid: u32,
    version: &str,
) -> Result<(String, Option<String>)> {
    let has_http_client =
        Task::list_all(pid)?.iter().any(|thread| thread.name.starts_with("HttpClient-"));
    let writes = if has_http_client { ALL_SOCKET_WRITES } else { SLOW_SOCKET_WRITES };
    let mut events = [DIAGNOSE_EVENTS, &[writes]].concat();
    let exception_settings = if parse_major_version(version) >= Some(MIN_EXCEPTION_THROTTLE_VERSION)
    {
        events.extend(THROW_EVENTS);
        None
    } else {
        Some(write_settings_file(directory, "exceptions.jfc", THROW_EVENTS)?)
    };
    Ok((write_settings_file(directory, "diagnose.jfc", &events)?, exception_settings))
}

/// Returns the argument of `JFR.start` that names the file.
fn write_settings_file(
    directory: &StagingDirectory,
    file_name: &str,
    events: &[EventSettings],
) -> Result<String> {
    let format_event = |(name, settings): &EventSettings| {
        let settings = settings.iter().chain(&[("enabled", "true")]);
        let settings: String = settings
            .map(|(key, value)| format!(r#"<setting name="{key}">{value}</setting>"#))
            .collect();
        format!(r#"<event name="jdk.{name}">{settings}</event>"#)
    };
    let events: String = events.iter().map(format_event).collect();
    let contents =
        format!(r#"<configuration version="2.0" label="fleetcap">{events}</configuration>"#);
    directory.write_file(file_name, &contents)?;
    Ok(format!("settings=\"{}\"", directory.get_file_path(file_name)))
}
