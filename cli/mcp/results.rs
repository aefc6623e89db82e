//! Reduces the API's responses to results that fit an agent's context.
//!
//! Invariant: a result has at most `MAX_RESULT_BYTES`, and says how many entries it omits.

use std::{cmp::Reverse, collections::BTreeMap};

use anyhow::Result;
use fleetcap_protocol::{
    api::{Alert, CallTree, Host, HostApps, Job, Recipe},
    text::{sanitize_text, truncate_text},
};
use rmcp::model::CallToolResult;
use serde::Deserialize;
use serde_json::{Value, json};

pub const MAX_LIST_LENGTH: usize = 20;
const MAX_RESULT_BYTES: usize = 6000;
const MAX_STRING_BYTES: usize = 600;
const MAX_NESTED_LIST_LENGTH: usize = 12;

/// Runs a tool. An error is a result too, so that the agent can read it and correct its call.
pub async fn run_tool(tool: impl Future<Output = Result<Value>>) -> CallToolResult {
    match tool.await {
        Ok(result) => CallToolResult::structured(limit_size(result)),
        Err(error) => {
            let message = truncate_text(&sanitize_text(&format!("{error:#}")), 2000);
            CallToolResult::structured_error(json!({ "error": message }))
        }
    }
}

/// Removes entries from the end of the largest top-level list until `result` fits.
fn limit_size(mut result: Value) -> Value {
    let mut omitted_counts = BTreeMap::<String, usize>::new();
    let Value::Object(fields) = &mut result else { return result };
    for field in fields.values_mut() {
        match field {
            Value::Array(entries) => entries.iter_mut().for_each(truncate_value),
            _ => truncate_value(field),
        }
    }
    let get_size = |value: &Value| value.to_string().len() + 1;
    let mut sizes: BTreeMap<_, _> =
        fields.iter().map(|(name, field)| (name.clone(), get_size(field))).collect();
    // The keys and the counts of omitted entries take the remainder.
    while sizes.values().sum::<usize>() > MAX_RESULT_BYTES - 300 {
        let has_entries = |name: &str| fields[name].as_array().is_some_and(|list| !list.is_empty());
        let lists = sizes.iter_mut().filter(|(name, _)| has_entries(name));
        let Some((name, size)) = lists.max_by_key(|(_, size)| **size) else { break };
        *size -= fields[name].as_array_mut().and_then(Vec::pop).as_ref().map_or(0, get_size);
        *omitted_counts.entry(name.clone()).or_default() += 1;
    }
    fields.extend(
        omitted_counts.into_iter().map(|(name, count)| (format!("omitted_{name}"), count.into())),
    );
    result
}

/// Bounds the strings and the nested collections of `value`, and removes its null fields.
fn truncate_value(value: &mut Value) {
    match value {
        Value::String(text) => *text = truncate_text(&sanitize_text(text), MAX_STRING_BYTES),
        Value::Array(entries) => {
            if entries.len() > MAX_NESTED_LIST_LENGTH {
                let omitted_count = entries.split_off(MAX_NESTED_LIST_LENGTH).len();
                entries.push(format!("and {omitted_count} more").into());
            }
            entries.iter_mut().for_each(truncate_value);
        }
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(truncate_value);
        }
        _ => {}
    }
}

/// Lists the hosts that need attention first, because the end of a long list is omitted.
pub fn summarize_hosts(hosts: &[Host]) -> Value {
    let get_state = |host: &Host| match host {
        Host { conflict: true, .. } => "conflict",
        Host { online: false, .. } => "offline",
        Host { draining: true, .. } => "draining",
        _ => "online",
    };
    let mut hosts = Vec::from_iter(hosts);
    hosts.sort_by_key(|host| get_state(host) == "online");
    let mut label_counts = BTreeMap::<_, usize>::new();
    for (key, value) in hosts.iter().flat_map(|host| &host.labels) {
        *label_counts.entry(format!("{key}={value}")).or_default() += 1;
    }
    let mut label_counts = Vec::from_iter(label_counts);
    label_counts.sort_by_key(|&(_, host_count)| Reverse(host_count));
    let summarize = |host: &&Host| json!({ "name": host.name, "state": get_state(host), "labels": host.labels });
    json!({
        "host_count": hosts.len(),
        "hosts": hosts.iter().map(summarize).collect::<Vec<_>>(),
        "hosts_per_label": label_counts,
    })
}

pub fn summarize_apps(hosts: &[HostApps]) -> Value {
    let mut apps: Vec<_> =
        hosts.iter().flat_map(|host| host.apps.iter().map(move |app| (&host.host, app))).collect();
    apps.sort_by_key(|(_, app)| Reverse((app.cpu_percent, app.runtime.is_some())));
    let apps = apps.into_iter().map(|(host, app)| {
        json!({
            "host": host, "name": app.name, "pid": app.process.pid, "runtime": app.runtime,
            "cpu_percent": app.cpu_percent, "memory_bytes": app.memory_bytes,
        })
    });
    let errors =
        hosts.iter().filter_map(|host| Some(format!("{}: {}", host.host, host.error.as_ref()?)));
    json!({ "apps": apps.collect::<Vec<_>>(), "errors": errors.collect::<Vec<_>>() })
}

pub fn summarize_alerts(alerts: &[Alert]) -> Value {
    let summarize = |alert: &Alert| {
        json!({
            "id": alert.id, "name": alert.name, "state": alert.state, "started_at": alert.started_at,
            "labels": alert.labels, "summary": alert.annotations.get("summary"),
            "jobs": alert.jobs.iter().map(|job| job.id).collect::<Vec<_>>(),
        })
    };
    json!({ "alerts": alerts.iter().map(summarize).collect::<Vec<_>>() })
}

pub fn summarize_recipes(recipes: &[Recipe], allowed_recipes: &[String]) -> Value {
    let summarize = |versions: &[Recipe]| {
        let needs_consent = versions
            .iter()
            .any(|Recipe { spec, .. }| spec.suspends_apm || spec.restarts_app || spec.pauses_app);
        let spec = &versions[0].spec;
        json!({
            "name": spec.name, "description": spec.description,
            "allowed": !needs_consent || allowed_recipes.contains(&spec.name),
        })
    };
    let recipes = recipes.chunk_by(|a, b| a.spec.name == b.spec.name).map(summarize);
    json!({ "recipes": recipes.collect::<Vec<_>>() })
}

pub fn summarize_job(job: &Job) -> Value {
    json!({
        "job": job.id, "state": job.state, "recipe": job.recipe, "on": job.on, "app": job.app,
        "by": job.created_by, "created_at": job.created_at, "alert": job.alert,
    })
}

/// Describes the job's state and its first failure, for an error message.
pub fn summarize_outcome(job: &Job) -> String {
    let failure = list_failures(job).next().map(|failure| format!("; {failure}"));
    format!("job {} ({}{})", job.id, job.state, failure.unwrap_or_default())
}

fn list_failures(job: &Job) -> impl Iterator<Item = String> {
    let captures = job.captures().iter();
    captures.filter_map(|capture| Some(format!("{}: {}", capture.host, capture.error.as_ref()?)))
}

#[derive(Deserialize)]
pub struct Findings {
    findings: Vec<Value>,
    notes: Vec<String>,
    #[serde(default)]
    thread_groups: Vec<Value>,
}

pub fn summarize_report(job: &Job, report: Findings) -> Value {
    let Findings { mut findings, notes, thread_groups } = report;
    for finding in findings.iter_mut().filter_map(Value::as_object_mut) {
        let evidence = finding.remove("evidence").unwrap_or_default();
        finding.remove("impact");
        finding.insert("metric".to_owned(), evidence["metric"].clone());
    }
    let mut summary = json!({
        "job": job.id,
        "state": job.state,
        "apm_not_restored": job.counts.apm_unrestored_count,
        "findings": findings,
        "notes": job.warnings.iter().chain(&notes).collect::<Vec<_>>(),
        "failures": list_failures(job).collect::<Vec<_>>(),
    });
    if job.recipe == "threads" {
        summary["thread_groups"] = thread_groups.into();
    }
    summary
}

pub fn summarize_missing_report(job: &Job, error: &anyhow::Error) -> Value {
    json!({
        "job": job.id,
        "state": job.state,
        "apm_not_restored": job.counts.apm_unrestored_count,
        "notes": job.warnings,
        "report_error": format!("{error:#}"),
    })
}

pub fn summarize_call_tree(tree: CallTree) -> Value {
    let to_percent =
        |weight: u64| (1000.0 * weight as f64 / tree.total.max(1) as f64).round() / 10.0;
    let nodes = tree.nodes.iter().map(|node| {
        json!({
            "depth": node.depth, "function": truncate_text(&node.function, 200),
            "category": node.category, "percent": to_percent(node.total),
            "self_percent": to_percent(node.self_weight),
        })
    });
    json!({
        "metric": tree.metric, "unit": tree.unit, "total": tree.total,
        "nodes": nodes.collect::<Vec<_>>(), "lighter_node_count": tree.omitted,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_result_keeps_first_entries_and_counts_the_rest() {
        let hosts: Vec<_> =
            (0..10_000).map(|index| json!({ "name": format!("web-{index}") })).collect();

        let result = limit_size(json!({ "hosts": hosts, "notes": ["x".repeat(100_000)] }));

        let listed_hosts = result["hosts"].as_array().unwrap();
        assert!(result.to_string().len() <= MAX_RESULT_BYTES);
        assert_eq!(listed_hosts[0]["name"], "web-0");
        assert_eq!(result["omitted_hosts"], 10_000 - listed_hosts.len());
        assert_eq!(result["notes"][0].as_str().unwrap().len(), MAX_STRING_BYTES);
    }
}
