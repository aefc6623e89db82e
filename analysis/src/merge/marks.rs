//! Combines a job's marks with those in its files, which repeat a mark once for each host.

use crate::model::{MAX_MARK_COUNT, Mark};

/// Marks of the same text within this time are one mark that reached several hosts.
const MAX_DELIVERY_MS: u64 = 5000;
/// A file has only the start of a job's long mark.
const COMPARED_CHARACTER_COUNT: usize = 50;

/// Keeps the earliest marks, sorted by time.
pub(super) fn add_file_marks(marks: &mut Vec<Mark>, new_marks: Vec<Mark>) {
    if !new_marks.is_empty() {
        marks.extend(new_marks);
        marks.sort();
        marks.truncate(MAX_MARK_COUNT);
    }
}

/// `file_marks` and the result are sorted by time.
pub(super) fn combine_marks(job_marks: &[Mark], file_marks: Vec<Mark>) -> Vec<Mark> {
    let mut marks: Vec<Mark> = Vec::new();
    for mark in file_marks {
        let is_from_job = job_marks.iter().any(|job_mark| {
            let [a, b] =
                [job_mark, &mark].map(|mark| mark.text.chars().take(COMPARED_CHARACTER_COUNT));
            a.eq(b)
        });
        let is_repeated = marks.iter().any(|earlier| {
            earlier.text == mark.text && earlier.time_ms.abs_diff(mark.time_ms) <= MAX_DELIVERY_MS
        });
        if !is_from_job && !is_repeated {
            marks.push(mark);
        }
    }
    marks.extend_from_slice(job_marks);
    marks.sort_by_key(|mark| mark.time_ms);
    marks
}
