//! Resolves the bounds of a time range. A start time or a mark is known only after parsing a file,
//! so a bound that needs one costs an additional pass.

use super::MergedProfile;
use crate::{
    format::{format_truncated_list, sanitize_line},
    model::{Error, Mark, Options, TimeBound},
    read::{FileGroup, TimeRange},
};

pub(super) fn resolve_time_range(
    groups: &[FileGroup],
    options: &Options,
) -> Result<TimeRange, Error> {
    let bounds = [&options.scope.from, &options.scope.to];
    let needs_start = bounds.iter().any(|bound| matches!(bound, Some(TimeBound::AfterStart(_))));
    let needs_marks = bounds.iter().any(|bound| matches!(bound, Some(TimeBound::Mark(_))));
    let groups = groups.iter().filter(|group| needs_start || needs_marks && group.can_have_marks());
    let merged = MergedProfile::merge_groups(groups, &TimeRange::ALL, options);
    let start_ms = merged.get_span_ms().map_or(0, |(start_ms, _)| start_ms);
    let resolve_bound = |bound: &Option<TimeBound>, default_ms| match bound {
        None => Ok(default_ms),
        Some(TimeBound::UnixMs(ms)) => Ok(*ms),
        Some(TimeBound::AfterStart(offset)) => {
            Ok(start_ms.saturating_add(offset.as_millis().try_into().unwrap_or(i64::MAX)))
        }
        Some(TimeBound::Mark(text)) => find_mark_time(&merged.marks, text),
    };
    let from_ms = resolve_bound(&options.scope.from, i64::MIN)?;
    let to_ms = resolve_bound(&options.scope.to, i64::MAX)?;
    (from_ms <= to_ms).then_some(TimeRange { from_ms, to_ms }).ok_or(Error::InvertedRange)
}

fn find_mark_time(marks: &[Mark], text: &str) -> Result<i64, Error> {
    marks.iter().find(|mark| mark.text == text).map(|mark| mark.time_ms).ok_or_else(|| {
        let names = sanitize_line(&format_truncated_list(marks.iter().map(|mark| &mark.text)));
        let marks = if names.is_empty() { "none".to_owned() } else { names };
        Error::InvalidTimeBound { when: sanitize_line(text), marks }
    })
}
