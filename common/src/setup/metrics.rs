//! The metrics recorder, and the metrics that every process has.

use std::{sync::OnceLock, time::Duration};

use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};

/// The process's one metrics recorder, which a controller and a worker in one process share.
#[derive(Clone)]
pub struct Metrics(PrometheusHandle);

impl Metrics {
    pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

    /// Must be called inside a tokio runtime.
    pub fn install() -> Self {
        const BUCKETS_SECONDS: &[f64] = &[0.005, 0.025, 0.1, 0.5, 2.0, 10.0, 60.0, 300.0, 1800.0];
        static INSTALLED: OnceLock<Metrics> = OnceLock::new();
        let install = || {
            let builder =
                PrometheusBuilder::new().set_buckets(BUCKETS_SECONDS).expect("there are buckets");
            let handle = builder.install_recorder().expect("this is the only recorder");
            metrics::describe_gauge!("fleetcap_build_info", "Always 1. The label is the version.");
            metrics::gauge!("fleetcap_build_info", "version" => super::VERSION).set(1);
            let upkeep = handle.clone();
            // Histogram samples accumulate until a scrape or `run_upkeep` drains them.
            tokio::spawn(async move {
                loop {
                    tokio::time::sleep(Duration::from_secs(5)).await;
                    upkeep.run_upkeep();
                }
            });
            Self(handle)
        };
        INSTALLED.get_or_init(install).clone()
    }

    pub fn render(&self) -> String {
        render_process_metrics() + &self.0.render()
    }
}

/// Bypasses the recorder, whose counters cannot hold a fraction of a second.
#[cfg(not(target_os = "macos"))]
fn render_process_metrics() -> String {
    let usage = metrics_process::collector::collect();
    let to_f64 = |value: Option<u64>| value.map(|value| value as f64);
    let series = [
        ("cpu_seconds_total", "User and system CPU time.", usage.cpu_seconds_total),
        ("resident_memory_bytes", "Resident memory size.", to_f64(usage.resident_memory_bytes)),
        ("virtual_memory_bytes", "Virtual memory size.", to_f64(usage.virtual_memory_bytes)),
        ("open_fds", "Open file descriptors.", to_f64(usage.open_fds)),
        ("max_fds", "The limit of open file descriptors.", to_f64(usage.max_fds)),
        ("threads", "Operating system threads.", to_f64(usage.threads)),
        ("start_time_seconds", "Start time, in Unix seconds.", to_f64(usage.start_time_seconds)),
    ];
    let render_series = |(name, help, value): (&str, &str, Option<f64>)| {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let name = format!("process_{name}");
        Some(format!("# HELP {name} {help}\n# TYPE {name} {kind}\n{name} {}\n\n", value?))
    };
    series.into_iter().filter_map(render_series).collect()
}

#[cfg(target_os = "macos")]
fn render_process_metrics() -> String {
    String::new()
}
