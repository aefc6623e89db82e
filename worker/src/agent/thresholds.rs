//! Samples the CPU and memory usage of apps, and reports threshold violations and exits to the
//! controller.
//!
//! Invariant: each request lists every violation, so a lost one or a restart leaves no stale alert.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use fleetcap_common::backoff::Backoff;
use fleetcap_protocol::{
    api::{AlertReceipt, MAX_VIOLATIONS_PER_HOST, ThresholdViolation},
    model::{App, BootTime, ProcessId, Timestamp},
};
use tokio::{
    sync::watch,
    task::spawn_blocking,
    time::{Instant, sleep_until},
};

use super::{
    Identity,
    controller_client::{RequestError, read_json},
    exit_alerts::ExitAlerts,
};
use crate::{
    host::apps,
    os::{self, ResourceCounters, inspect::read_process_counters},
    settings::{Settings, Threshold},
};

/// The state of one threshold for one process.
#[derive(Default)]
struct ThresholdMonitor {
    last_cpu: Option<(BootTime, Duration)>,
    /// The time of the first of the consecutive samples that contradict `violation`.
    transition_started_at: Option<BootTime>,
    violation: Option<ThresholdViolation>,
}

impl ThresholdMonitor {
    /// A violation takes `threshold.duration` to end as well as to start, which prevents flapping.
    fn record_sample(
        &mut self,
        threshold: &Threshold,
        app: &App,
        counters: ResourceCounters,
        now: BootTime,
    ) {
        let previous = std::mem::replace(&mut self.last_cpu, counters.cpu.map(|cpu| (now, cpu)));
        let cpu_percent = previous.zip(counters.cpu).map(|((sampled_at, previous), cpu)| {
            100.0 * cpu.saturating_sub(previous).div_duration_f64(now.since(sampled_at).into())
        });
        let description = threshold.describe_violation(cpu_percent, counters.resident_bytes);
        if description.is_some() == self.violation.is_some() {
            self.transition_started_at = None;
        } else if now.since(*self.transition_started_at.get_or_insert(now)) >= threshold.duration {
            self.transition_started_at = None;
            self.violation = description.map(|description| ThresholdViolation {
                threshold: threshold.name.clone(),
                app: app.name.clone(),
                pid: app.process.pid,
                since: Timestamp::now() - threshold.duration,
                summary: format!("{} uses {description}", app.name),
                exit_cause: None,
            });
        }
    }
}

type MonitorMap = BTreeMap<(usize, ProcessId), ThresholdMonitor>;

pub async fn monitor_thresholds(
    settings: Arc<Settings>,
    identity_receiver: watch::Receiver<Option<Identity>>,
) {
    let Some(sample_interval) = settings.thresholds.iter().map(compute_sample_interval).min()
    else {
        return clear_violations(identity_receiver).await;
    };
    let (mut monitors, mut last_reported) = (MonitorMap::new(), None);
    let (mut exit_alerts, mut next_sample_at) = (ExitAlerts::default(), Instant::now());
    loop {
        tokio::select! {
            () = exit_alerts.wait_for_exit() => {}
            () = sleep_until(next_sample_at) => {
                let task_settings = settings.clone();
                let sample = spawn_blocking(move || sample_apps(&task_settings, monitors));
                let apps;
                (apps, monitors) = sample.await.unwrap_or_default();
                exit_alerts.watch_apps(&settings.thresholds, &apps);
                next_sample_at = Instant::now() + sample_interval;
            }
        }
        let mut violations: Vec<ThresholdViolation> =
            monitors.values().flat_map(|monitor| monitor.violation.clone()).collect();
        violations.sort_by_key(|violation| (violation.since, violation.pid));
        violations.splice(..0, exit_alerts.list_violations());
        violations.truncate(MAX_VIOLATIONS_PER_HOST);
        let identity = identity_receiver.borrow().clone();
        if let Some(identity) = identity.filter(|_| last_reported.as_ref() != Some(&violations)) {
            match report_violations(&identity, &violations).await {
                Ok(()) => {
                    exit_alerts.mark_reported();
                    last_reported = Some(violations);
                }
                Err(error) => {
                    tracing::warn!("cannot report threshold violations, retrying: {error:#}")
                }
            }
        }
    }
}

fn compute_sample_interval(threshold: &Threshold) -> Duration {
    let max_interval = Duration::from_secs(if threshold.on_exit { 2 } else { 5 });
    match threshold.has_limit() {
        true => max_interval.min(Duration::from(threshold.duration) / 4),
        false => max_interval,
    }
}

/// Resolves the alerts of thresholds that an earlier run of the worker had.
async fn clear_violations(mut identity_receiver: watch::Receiver<Option<Identity>>) {
    let mut backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(60));
    while let Ok(Some(identity)) =
        identity_receiver.wait_for(Option::is_some).await.map(|current| current.clone())
    {
        match report_violations(&identity, &[]).await {
            Ok(()) => return,
            Err(error) => tracing::debug!("cannot clear the alerts of thresholds yet: {error:#}"),
        }
        backoff.wait().await;
    }
}

/// Returns the allowed apps, and their monitors. The monitors of processes that have exited are
/// dropped, which ends their violations.
fn sample_apps(settings: &Settings, mut previous_monitors: MonitorMap) -> (Vec<App>, MonitorMap) {
    let (mut apps, mut monitors) = (apps::list_apps(), MonitorMap::new());
    apps.retain(|app| settings.is_app_allowed(app));
    for app in &apps {
        for (index, threshold) in settings.thresholds.iter().enumerate() {
            if threshold.has_limit()
                && threshold.app.matches(app)
                && let Some(counters) = read_process_counters(app.process)
                && !monitors.contains_key(&(index, app.process))
            {
                let mut monitor =
                    previous_monitors.remove(&(index, app.process)).unwrap_or_default();
                monitor.record_sample(threshold, app, counters, os::now());
                monitors.insert((index, app.process), monitor);
            }
        }
    }
    (apps, monitors)
}

async fn report_violations(
    identity: &Identity,
    violations: &[ThresholdViolation],
) -> anyhow::Result<()> {
    let request = identity.build_client()?.put(identity.build_url("/worker/breaches"));
    let request = request.bearer_auth(identity.key().derive_bearer_token().expose());
    match read_json::<AlertReceipt>(request.timeout(Duration::from_secs(15)).json(violations)).await
    {
        Ok(_) => Ok(()),
        Err(RequestError::Rejected(_, reason)) => anyhow::bail!(reason),
        Err(RequestError::Unreachable(error)) => Err(error),
    }
}

#[cfg(test)]
mod tests {
    use fleetcap_protocol::model::DurationMs;

    use super::*;

    #[test]
    fn a_violation_starts_or_ends_only_after_the_threshold_duration() {
        let settings = "name = 'hot'\napp = '*'\ncpu_percent = 50\nfor = '2s'";
        let threshold: Threshold = toml::from_str(settings).unwrap();
        let app = apps::list_apps().remove(0);
        let (mut monitor, mut cpu, mut timeline) =
            (ThresholdMonitor::default(), Duration::ZERO, String::new());
        for (second, load) in (0..).zip("..##.####.##....".chars()) {
            cpu += Duration::from_millis(if load == '#' { 900 } else { 100 });
            let counters = ResourceCounters { cpu: Some(cpu), ..ResourceCounters::default() };
            monitor.record_sample(
                &threshold,
                &app,
                counters,
                BootTime(0) + DurationMs::from_secs(second),
            );
            timeline.push(if monitor.violation.is_some() { '!' } else { ' ' });
        }
        assert_eq!(timeline, "       !!!!!!!  ");
    }
}
