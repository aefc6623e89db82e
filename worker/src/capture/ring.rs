//! The host's ring buffer: the recent files of flight recorders, retained until a job saves them.
//!
//! ```text
//! ring/ENDED-CAPTURE-STEP/label.json, files/
//! ```
//!
//! The buffer outlives captures, so it spans their renewal, and retains data after an app crashes.
//!
//! Invariant: a segment is created atomically, by one rename, and is immutable. So any process may
//! add, read or trim at any time, with no lock.

use std::{
    collections::HashMap,
    fs, io,
    path::{Path, PathBuf},
};

use fleetcap_protocol::model::{ByteSize, DurationMs, Timestamp};
use serde::{Deserialize, Serialize};

use super::directory::{CaptureDirectory, compute_directory_size};

const METADATA_FILE: &str = "label.json";
const FILES_DIRECTORY: &str = "files";
/// The recorder of a segment with invalid metadata. No real recorder has a `.` in its name.
pub const UNKNOWN_RECORDER: &str = "unknown.recorder";
/// The maximum `--keep`, which is also the retention of a segment with invalid metadata.
const MAX_RETENTION: DurationMs = DurationMs::from_secs(3600);

/// Part of a recorder's plan: the capture's files go to the ring buffer instead of the spool.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RingBufferTarget {
    pub source: SegmentSource,
    #[serde(rename = "keep")]
    pub retention: DurationMs,
    /// The size limit of the entire ring buffer.
    pub max_size: ByteSize,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct SegmentSource {
    pub recorder: String,
    /// The app's name and pid. A `multi_process` recipe has its `--app`, and the pid 0.
    pub app: Option<(String, u32)>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SegmentMetadata {
    pub source: SegmentSource,
    pub step: String,
    #[serde(rename = "ended")]
    pub ended_at: Timestamp,
    #[serde(rename = "expires")]
    pub expires_at: Timestamp,
    #[serde(rename = "whole")]
    pub is_complete: bool,
    size: u64,
    /// The step's files did not fit in the ring buffer, so the segment is empty.
    #[serde(default)]
    #[serde(rename = "dropped")]
    pub is_dropped: bool,
}

/// The result of [`RingBuffer::add_segment`].
#[derive(Debug, PartialEq)]
pub enum InsertOutcome {
    Stored,
    /// The files were stored, and segments that had not expired were evicted.
    Evicted,
    /// The files, of this size, did not fit.
    Dropped(ByteSize),
}

pub struct Segment {
    pub metadata: SegmentMetadata,
    path: PathBuf,
}

pub struct RingBuffer(PathBuf);

impl RingBuffer {
    pub fn new(data_dir: &Path) -> Self {
        Self(data_dir.join("ring"))
    }

    /// Moves a step's `files` into the ring buffer, and trims the buffer.
    pub fn add_segment(
        target: &RingBufferTarget,
        capture_directory: &CaptureDirectory,
        files: &Path,
        step: &str,
        is_complete: bool,
    ) -> io::Result<InsertOutcome> {
        let (ring, ended_at, source) =
            (Self::new(capture_directory.data_dir()), Timestamp::now(), target.source.clone());
        let (expires_at, size) = (ended_at + target.retention, compute_directory_size(files).0);
        let metadata = SegmentMetadata {
            source,
            step: step.to_owned(),
            ended_at,
            expires_at,
            is_complete,
            size,
            is_dropped: false,
        };
        let id = capture_directory.path().file_name().unwrap_or_default().display();
        let name = format!("{}-{id}-{step}", ended_at.0);
        let path = ring.insert(&name, &metadata, files)?;
        let has_evicted = ring.trim(target.max_size);
        if path.join(FILES_DIRECTORY).exists() {
            return Ok(if has_evicted { InsertOutcome::Evicted } else { InsertOutcome::Stored });
        }
        // An empty segment marks the gap, so that a save can report it.
        fs::create_dir(files)?;
        ring.insert(
            &format!("{name}-dropped"),
            &SegmentMetadata { size: 0, is_dropped: true, ..metadata },
            files,
        )?;
        Ok(InsertOutcome::Dropped(ByteSize(size)))
    }

    fn insert(&self, name: &str, metadata: &SegmentMetadata, files: &Path) -> io::Result<PathBuf> {
        let (staging_path, path) = (files.with_file_name(name), self.0.join(name));
        fs::create_dir(&staging_path)?;
        fs::rename(files, staging_path.join(FILES_DIRECTORY))?;
        fs::write(staging_path.join(METADATA_FILE), serde_json::to_vec(metadata)?)?;
        fleetcap_common::setup::create_private_dir(&self.0)?;
        fs::rename(staging_path, &path).map(|()| path)
    }

    /// Returns the unexpired segments, newest first, and deletes the expired ones.
    pub fn list_segments(&self) -> Vec<Segment> {
        let (now, mut segments) = (Timestamp::now(), Vec::new());
        for path in fs::read_dir(&self.0).into_iter().flatten().flatten().map(|entry| entry.path())
        {
            match read_metadata(&path) {
                Ok(metadata) if now < metadata.expires_at => {
                    segments.push(Segment { metadata, path })
                }
                // Running out of file descriptors or memory does not mean that it is invalid.
                Err(error) if error.kind() != io::ErrorKind::NotFound => {}
                _ => delete_segment(&path),
            }
        }
        segments.sort_by_key(|segment| std::cmp::Reverse(segment.metadata.ended_at));
        segments
    }

    /// Deletes expired segments, and evicts others until the rest fits. Returns whether it evicted.
    ///
    /// Each recorder and app name gets a max-min fair share of `max_size`, and keeps its newest
    /// segments that fit. A segment that does not fit evicts no other.
    pub fn trim(&self, max_size: ByteSize) -> bool {
        let (mut segments, mut usage) = (Vec::new(), HashMap::<_, u64>::new());
        for segment in self.list_segments() {
            let SegmentSource { recorder, app } = segment.metadata.source.clone();
            let used_size = usage.entry((recorder, app.map(|(name, _)| name))).or_default();
            let cumulative_size = used_size.saturating_add(segment.metadata.size);
            if segment.metadata.size <= max_size.0 {
                *used_size = cumulative_size;
            }
            segments.push((cumulative_size, segment));
        }
        segments.sort_by_key(|(cumulative_size, _)| *cumulative_size);
        let (mut remaining_size, mut has_evicted) = (max_size.0, false);
        for (_, segment) in segments {
            if segment.metadata.size <= remaining_size {
                remaining_size -= segment.metadata.size;
            } else {
                delete_segment(&segment.path);
                has_evicted = true;
            }
        }
        has_evicted
    }

    pub fn compute_size(&self) -> ByteSize {
        ByteSize(self.list_segments().iter().map(|segment| segment.metadata.size).sum())
    }
}

impl Segment {
    pub fn files_directory(&self) -> PathBuf {
        self.path.join(FILES_DIRECTORY)
    }
}

/// Synthesizes the metadata if it is missing or invalid, as after a power loss or a downgrade.
fn read_metadata(segment: &Path) -> io::Result<SegmentMetadata> {
    match fs::read(segment.join(METADATA_FILE)).map(|bytes| serde_json::from_slice(&bytes)) {
        Ok(Ok(metadata)) => return Ok(metadata),
        Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
        Ok(Err(_)) | Err(_) => {}
    }
    let files = segment.join(FILES_DIRECTORY);
    let modified = fs::metadata(&files)?.modified()?.duration_since(std::time::UNIX_EPOCH);
    let ended_at = Timestamp(modified.unwrap_or_default().as_millis() as i64);
    Ok(SegmentMetadata {
        source: SegmentSource { recorder: UNKNOWN_RECORDER.to_owned(), app: None },
        step: segment.file_name().unwrap_or_default().to_string_lossy().into_owned(),
        ended_at,
        expires_at: ended_at + MAX_RETENTION,
        is_complete: false,
        size: compute_directory_size(&files).0,
        is_dropped: false,
    })
}

/// Deletes the metadata last, so that a concurrent reader never sees files without it.
fn delete_segment(segment: &Path) {
    let _ = fs::remove_dir_all(segment.join(FILES_DIRECTORY));
    let _ = fs::remove_dir_all(segment);
}

#[cfg(test)]
mod tests {
    use super::*;

    const MEGABYTE: u64 = 1_000_000;

    /// `size` is in MB, so that the size of a directory is negligible.
    fn add_test_segment(data_dir: &Path, recorder: &str, size: u64) -> InsertOutcome {
        // Segments are ordered by their time in milliseconds.
        std::thread::sleep(std::time::Duration::from_millis(2));
        let capture_directory =
            CaptureDirectory::from_path(data_dir.join("captures").join(recorder));
        let files = capture_directory.path().join("out");
        fs::create_dir_all(&files).unwrap();
        fs::File::create(files.join("trace")).unwrap().set_len(size * MEGABYTE).unwrap();
        let source = SegmentSource { recorder: recorder.to_owned(), app: None };
        let target = RingBufferTarget {
            source,
            retention: MAX_RETENTION,
            max_size: ByteSize(1000 * MEGABYTE),
        };
        RingBuffer::add_segment(&target, &capture_directory, &files, "snapshot", true).unwrap()
    }

    /// The sizes of the files on disk, oldest first.
    fn list_file_sizes(data_dir: &Path) -> Vec<u64> {
        let entries = walkdir::WalkDir::new(data_dir.join("ring")).sort_by_file_name();
        let files = entries.into_iter().flatten().filter(|entry| entry.file_name() == "trace");
        files.map(|file| file.metadata().unwrap().len() / MEGABYTE).collect()
    }

    #[test]
    fn a_large_segment_evicts_no_history_of_a_smaller_recorder() {
        let directory = tempfile::tempdir().unwrap();
        let data_dir = directory.path();
        for (recorder, size) in [("small", 10), ("large", 100), ("small", 11)] {
            assert_eq!(add_test_segment(data_dir, recorder, size), InsertOutcome::Stored);
        }

        for size in [1001, 990] {
            assert!(
                matches!(add_test_segment(data_dir, "large", size), InsertOutcome::Dropped(_)),
                "{size}"
            );
        }
        assert_eq!(list_file_sizes(data_dir), [10, 100, 11]);

        assert_eq!(add_test_segment(data_dir, "large", 900), InsertOutcome::Evicted);
        assert_eq!(list_file_sizes(data_dir), [10, 11, 900]);
    }
}
