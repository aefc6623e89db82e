//! Writes speedscope's JSON, with one profile for each thread of each process and host.

use std::io::{self, Write};

use serde_json::json;

use super::stacks::{ExportedStacks, ThreadStacks};

const SCHEMA_URL: &str = "https://www.speedscope.app/file-format-schema.json";

pub(super) fn write_profiles(stacks: &ExportedStacks, writer: &mut impl Write) -> io::Result<()> {
    let (profile, title) =
        (&stacks.report.profile, json!(stacks.report.get_metric_name(stacks.metric)));
    write!(
        writer,
        r#"{{"$schema":"{SCHEMA_URL}","exporter":"fleetcap","name":{title},"shared":{{"frames":["#
    )?;
    for (index, &name) in stacks.names.iter().enumerate() {
        let mut frame = json!({"name": profile.get_name(name)});
        if !profile.get_module(name).is_empty() {
            frame["file"] = profile.get_module(name).into();
        }
        write!(writer, "{}{frame}", get_separator(index))?;
    }
    write!(writer, r#"]}},"profiles":["#)?;
    let has_period = stacks.get_period_ns().is_some();
    let unit = match stacks.get_value_type().1 {
        _ if has_period => "nanoseconds",
        unit @ ("bytes" | "nanoseconds" | "microseconds" | "milliseconds" | "seconds") => unit,
        _ => "none",
    };
    // The viewer opens the profile with the largest total.
    let mut largest = (0, 0);
    for (profile_index, thread) in stacks.iter_threads().enumerate() {
        let (separator, name) = (get_separator(profile_index), json!(format_title(&thread)));
        write!(
            writer,
            r#"{separator}{{"type":"sampled","name":{name},"unit":"{unit}","samples":["#
        )?;
        for (index, &(stack, _)) in thread.stacks.iter().enumerate() {
            writer.write_all(get_separator(index).as_bytes())?;
            serde_json::to_writer(&mut *writer, &stacks.list_frames(stack))?;
        }
        let convert = |&(_, weight): &(_, u64)| {
            if has_period { thread.to_nanoseconds(weight) } else { weight }
        };
        let weights: Vec<_> = thread.stacks.iter().map(convert).collect();
        let total = weights.iter().copied().fold(0, u64::saturating_add);
        largest = largest.max((total, profile_index));
        write!(writer, r#"],"startValue":0,"endValue":{total},"weights":"#)?;
        serde_json::to_writer(&mut *writer, &weights)?;
        write!(writer, "}}")?;
    }
    write!(writer, r#"],"activeProfileIndex":{}}}"#, largest.1)
}

/// Returns the known parts of `web-1 / shop (pid 12) / worker-3 (tid 15)`.
fn format_title(thread: &ThreadStacks) -> String {
    let format_part = |name: Option<&str>, label: &str, id: u64| match (name, id) {
        (name, 0) => name.map(str::to_owned),
        (Some(name), id) => Some(format!("{name} ({label} {id})")),
        (None, id) => Some(format!("{label} {id}")),
    };
    let parts = [
        Some(thread.process.host.clone()),
        format_part(
            thread.process.info.name.as_deref(),
            "pid",
            thread.get_pid().unwrap_or(0).into(),
        ),
        format_part(thread.get_thread_name(), "tid", thread.tid),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(" / ")
}

fn get_separator(index: usize) -> &'static str {
    if index == 0 { "" } else { "," }
}
