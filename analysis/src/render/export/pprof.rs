//! Writes a gzipped pprof profile, whose samples have labels for the host, process and thread.

use std::io::{self, BufWriter, Write};

use flate2::{Compression, write::GzEncoder};
use fleetcap_pprof::{Frame, Label, ProfileHeader, ProfileWriter};

use super::stacks::{ExportedStacks, ThreadStacks};
use crate::model::{Metric, NameId};

pub(super) fn write_profile(stacks: &ExportedStacks, writer: impl Write) -> io::Result<()> {
    let (value_type, period_ns) = (stacks.get_value_type(), stacks.get_period_ns());
    let time_name = if stacks.metric == Metric::Cpu { "cpu" } else { "wall" };
    let time_type = period_ns.map(|_| (time_name, "nanoseconds"));
    let sample_types: Vec<_> = [value_type].into_iter().chain(time_type).collect();
    let timeline = &stacks.report.timeline;
    let (start_ms, end_ms) = timeline.start_ms.zip(timeline.end_ms).unwrap_or_default();
    let header = ProfileHeader {
        sample_types: &sample_types,
        // The type alone distinguishes wall-clock samples of an unknown period from CPU samples.
        period_type: time_type
            .or((stacks.metric == Metric::ThreadTime).then_some((time_name, "count"))),
        period: period_ns.unwrap_or(0.0).round() as i64,
        time_ns: start_ms.saturating_mul(1_000_000),
        duration_ns: end_ms.saturating_sub(start_ms).saturating_mul(1_000_000),
        ..ProfileHeader::default()
    };
    let encoder = BufWriter::new(GzEncoder::new(writer, Compression::default()));
    let mut writer = ProfileWriter::new(encoder, &header);
    let location_ids: Vec<_> =
        stacks.names.iter().map(|&name| writer.intern_frame(build_frame(stacks, name))).collect();
    for thread in stacks.iter_threads() {
        let labels = build_labels(&thread);
        for &(stack, weight) in &thread.stacks {
            let locations =
                stacks.list_frames(stack).into_iter().rev().map(|index| location_ids[index]);
            let values = [weight, thread.to_nanoseconds(weight)];
            writer.write_sample(locations, &values[..sample_types.len()], &labels)?;
        }
    }
    writer.finish()?.into_inner()?.finish().map(drop)
}

fn build_frame<'a>(stacks: &ExportedStacks<'a>, name: NameId) -> Frame<'a> {
    let profile = &stacks.report.profile;
    let (function, module) = (profile.get_name(name), profile.get_module(name));
    match [".go", ".s", ".py"].iter().any(|suffix| module.ends_with(suffix)) {
        true => Frame { function, source_file: module, module: "" },
        false => Frame { function, source_file: "", module },
    }
}

fn build_labels<'a>(thread: &'a ThreadStacks) -> Vec<Label<'a>> {
    let texts = [
        ("host", Some(thread.process.host.as_str())),
        ("process", thread.process.info.name.as_deref()),
        ("thread", thread.get_thread_name()),
    ];
    let numbers =
        [("pid", thread.get_pid().unwrap_or(0).into()), ("tid", thread.tid.cast_signed())];
    let texts =
        texts.into_iter().filter_map(|(key, value)| Some(Label::Text { key, value: value? }));
    let numbers = numbers.into_iter().filter(|&(_, value)| value != 0);
    texts.chain(numbers.map(|(key, value)| Label::Number { key, value, unit: "" })).collect()
}
