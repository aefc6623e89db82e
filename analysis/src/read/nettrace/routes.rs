//! Infers routes from request paths, for a trace that has no route templates.

use std::collections::{BTreeMap, BTreeSet};

use crate::model::CallStats;

/// A path prefix that is followed by more distinct segments than this ends before a parameter.
const MAX_LITERAL_SEGMENT_COUNT: usize = 12;
const MAX_DEPTH: usize = 16;

/// Replaces each segment that is a number, a GUID, a hash or an email address with `{id}`.
pub(in crate::read) fn replace_ids(path: &str) -> String {
    let is_id = |segment: &str| {
        let digit_count = segment.bytes().filter(u8::is_ascii_digit).count();
        let is_hex = segment.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-');
        segment.contains('@')
            || digit_count > 0 && (digit_count == segment.len() || (is_hex && segment.len() >= 8))
    };
    let segments = path.split('/').map(|segment| if is_id(segment) { "{id}" } else { segment });
    segments.collect::<Vec<_>>().join("/")
}

/// Merges the routes that differ in a segment with many values, other than the first segment. Each
/// key is an HTTP method and a path.
pub(in crate::read) fn collapse_routes(
    mut routes: BTreeMap<String, CallStats>,
) -> BTreeMap<String, CallStats> {
    for depth in 2..MAX_DEPTH {
        let mut values: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
        let split_routes: Vec<Vec<_>> = routes.keys().map(|key| key.split('/').collect()).collect();
        for segments in split_routes.iter().filter(|segments| segments.len() > depth) {
            values.entry(&segments[..depth]).or_default().insert(segments[depth]);
        }
        let mut collapsed: BTreeMap<_, CallStats> = BTreeMap::new();
        for (segments, calls) in split_routes.iter().zip(routes.values()) {
            let mut segments = segments.clone();
            if segments.len() > depth
                && values[&segments[..depth]].len() > MAX_LITERAL_SEGMENT_COUNT
            {
                segments[depth] = "{id}";
            }
            collapsed.entry(segments.join("/")).or_default().merge(calls);
        }
        routes = collapsed;
    }
    routes
}
