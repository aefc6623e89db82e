//! Formats a job plan for dry runs and for the confirmation prompt.

use std::collections::{BTreeMap, BTreeSet};

use fleetcap_protocol::{
    api::{JobPlan, PlannedCapture},
    text::format_count,
};

use super::{StyledText, TextStyle, format_truncated_list};

pub fn format_plan(plan: &JobPlan) -> Vec<StyledText> {
    let (runnable, failing): (Vec<_>, Vec<_>) =
        plan.captures.iter().partition(|capture| capture.error.is_none());
    let host_count = runnable.iter().map(|capture| &capture.host).collect::<BTreeSet<_>>().len();
    let (recipe, duration) = (&plan.recipe, plan.duration);
    let mut lines = vec![
        TextStyle::Bold.apply_to(format!(
            "Plan: {recipe} for {duration} on {}",
            format_count(host_count, "host")
        )),
        format!(
            "  Captures: {}",
            format_truncated_list(runnable.iter().map(|capture| format_planned_target(capture)))
        )
        .into(),
        format!("  Overhead: {}", plan.overhead).into(),
    ];
    let mut add_warning =
        |text: String| lines.push(TextStyle::Warning.apply_to(format!("  {text}")));

    if let Some(max_apm_off) = plan.max_apm_off_duration.filter(|_| plan.suspends_apm) {
        let (max_apm_off, stop_timeout) = (max_apm_off.round_to_seconds(), plan.stop_timeout);
        add_warning(format!("APM is DISABLED on each host for about {duration}."));
        add_warning(format!(
            "The restore starts after {max_apm_off} at most, including the {stop_timeout} stop \
             timeout."
        ));
        if let Some(cap) = plan.apm_off_cap.filter(|&cap| host_count > cap as usize) {
            add_warning(format!(
                "At most {cap} hosts have APM off concurrently. The rest are queued."
            ));
        }
    }
    let mut affected_apps: BTreeMap<&str, BTreeSet<_>> = BTreeMap::new();
    for capture in &runnable {
        for app in &capture.also_loses_apm {
            let app = if app == "*" { "every app" } else { app };
            affected_apps.entry(app).or_default().insert(&capture.host);
        }
    }
    for (app, hosts) in affected_apps {
        add_warning(format!("APM is disabled for {app} on {}.", format_truncated_list(hosts)));
    }
    let restarts: Vec<_> = runnable
        .iter()
        .filter(|capture| capture.restarts_app)
        .map(|capture| format_planned_target(capture))
        .collect();
    let max_concurrent = plan.restart_at_once.map(|limit| format_count(limit as usize, "host"));
    let concurrency_text =
        max_concurrent.map(|limit| format!(", {limit} at a time")).unwrap_or_default();
    if !restarts.is_empty() {
        add_warning(format!(
            "Apps RESTART{concurrency_text}: {}.",
            format_truncated_list(restarts)
        ));
    }
    let pauses: Vec<_> = runnable
        .iter()
        .filter(|capture| capture.pauses_app)
        .map(|capture| format_planned_target(capture))
        .collect();
    if !pauses.is_empty() {
        add_warning(format!("Apps PAUSE{concurrency_text}: {}.", format_truncated_list(pauses)));
        add_warning("  A paused app serves no requests. The pause grows with its heap.".to_owned());
    }
    let mut causes: BTreeMap<String, Vec<_>> = BTreeMap::new();
    for capture in failing {
        let cause = capture.error.as_deref().unwrap_or_default();
        let cause = cause.replace(capture.host.as_str(), "the host");
        causes.entry(cause).or_default().push(format_planned_target(capture));
    }
    for (cause, targets) in causes {
        add_warning(format!("Will fail on {}: {cause}", format_truncated_list(targets)));
    }
    for warning in &plan.warnings {
        add_warning(format!("Warning: {warning}"));
    }
    if !plan.needs_consent() {
        lines.push("  APM is not changed, and no app restarts.".into());
    }
    lines
}

fn format_planned_target(capture: &PlannedCapture) -> String {
    super::job::format_target(&capture.host, capture.app.as_deref())
}
