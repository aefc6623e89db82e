//! Saves the current contents of the flight recorders' ring buffer as the artifacts of a job.

use std::{fs, io, path::Path, time::Duration};

use anyhow::{Result, bail};
use fleetcap_common::setup::ignore_not_found;
use fleetcap_protocol::model::{ArtifactName, BootTime, Phase, Timestamp};
use futures_util::future::join_all;
use tokio::time::timeout;
use walkdir::WalkDir;

use super::StepContext;
use crate::{
    capture::{
        channel::JsonChannel,
        directory::{CaptureDirectory, TRUNCATED_SUFFIX},
        journal::{Journal, JournalEntry},
        lifecycle::WARNING_PREFIX,
        plan::StepId,
        ring::{RingBuffer, Segment, SegmentMetadata, SegmentSource, UNKNOWN_RECORDER},
        runner::SNAPSHOT_NOW,
    },
    os,
};

/// A frozen app cannot finish its current segment, and the earlier segments must still be saved.
const FINAL_SEGMENT_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(clap::Args)]
pub struct Options {
    /// Name of the flight recorder to save; empty selects all
    #[arg(long)]
    recorder: String,
}

pub async fn save_ring_buffer(step: &StepContext, Options { recorder }: Options) -> Result<()> {
    let capture_directory = CaptureDirectory::from_path(
        step.work_directory.parent().unwrap_or(&step.work_directory).to_owned(),
    );
    let (recorder, target) = (recorder.trim().to_lowercase(), step.target.as_ref());
    let active_recorders = list_active_recorders(capture_directory.data_dir())?;
    let is_selected = |source: &SegmentSource| {
        // A segment matches the target by name and pid, or by name alone if its process has exited.
        let matches_target = target.is_none_or(|target| {
            source.app.as_ref().is_some_and(|(name, pid)| {
                let has_exited = !active_recorders.iter().any(|(_, other)| other == source);
                *name == target.name && ([target.process.pid, 0].contains(pid) || has_exited)
            })
        });
        matches_target && (recorder.is_empty() || recorder == source.recorder)
    };

    let selected = active_recorders.iter().filter(|(_, source)| is_selected(source));
    let flushes = join_all(
        selected.map(|(directory, _)| timeout(FINAL_SEGMENT_TIMEOUT, flush_segment(directory))),
    );
    if flushes.await.iter().any(Result::is_err) {
        println!(
            "{WARNING_PREFIX}the newest files are missing: a recorder did not finish its segment \
             within {FINAL_SEGMENT_TIMEOUT:?}; its app may be frozen"
        );
    }
    let mut segments = RingBuffer::new(capture_directory.data_dir()).list_segments();
    let is_unlabelled = |segment: &Segment| segment.metadata.source.recorder == UNKNOWN_RECORDER;
    // A token may be limited to the target, so it must not get segments of an unknown app.
    let omitted_count =
        segments.extract_if(.., |segment| target.is_some() && is_unlabelled(segment)).count();
    if omitted_count > 0 {
        println!(
            "{WARNING_PREFIX}some files in the ring have an invalid label; save without --app to \
             include them"
        );
    }
    segments.retain(|segment| is_selected(&segment.metadata.source) || is_unlabelled(segment));
    if segments.iter().any(is_unlabelled) {
        println!(
            "{WARNING_PREFIX}the files in {UNKNOWN_RECORDER}/ have an invalid label in the ring, \
             so they may be from any recorder or app"
        );
    }
    let dropped_count = segments.extract_if(.., |segment| segment.metadata.is_dropped).count();
    if dropped_count > 0 {
        let snapshots = fleetcap_protocol::text::format_count(dropped_count, "snapshot");
        println!("{WARNING_PREFIX}the recording has gaps: {snapshots} did not fit in max_ring");
    }
    if segments.is_empty() {
        bail!(
            "no flight recorder has matching data on this host; run `fleetcap recorder list` to \
             list the recorders, and check that `max_ring` in worker.toml can hold a snapshot"
        );
    }
    for segment in &segments {
        // The segment may have been evicted after it was listed.
        ignore_not_found(link_segment(segment, &step.output_directory))?;
    }
    Ok(())
}

fn list_active_recorders(data_dir: &Path) -> io::Result<Vec<(CaptureDirectory, SegmentSource)>> {
    let get_active_source = |(_, directory): (_, CaptureDirectory)| {
        let contents = Journal::read_unlocked(&directory).ok()??;
        let ring_target =
            contents.header.plan.ring.filter(|_| !contents.last_entry.runner_state.is_closed())?;
        Some((directory, ring_target.source))
    };
    Ok(CaptureDirectory::list(data_dir)?.into_iter().filter_map(get_active_source).collect())
}

/// Requests a snapshot, and waits until the data recorded so far is in the ring buffer. Also
/// returns if the runner exits, because no more data can follow.
async fn flush_segment(capture: &CaptureDirectory) -> io::Result<()> {
    let target = Journal::read_unlocked(capture)?.and_then(|contents| contents.header.plan.target);
    let mut channel = JsonChannel::new(os::connect(capture.path()).await?);
    let mut initial_state = None;
    while let Some(JournalEntry { runner_state: state, .. }) = channel.read_message().await? {
        let completed_count =
            state.snapshot_count - u32::from(state.running_step == Some(StepId::Snapshot));
        // After a crash, the last files and the exit record arrive when the capture has stopped.
        let is_ending = state.phase > Phase::Paused || !target.is_none_or(os::is_alive);
        match &initial_state {
            _ if state.phase < Phase::Recording || state.phase == Phase::Paused => break,
            Some((count, error))
                if completed_count > *count && state.error == *error && !is_ending =>
            {
                break;
            }
            Some(_) => {}
            None => {
                initial_state = Some((completed_count, state.error));
                channel.write_line(SNAPSHOT_NOW).await?;
            }
        }
    }
    Ok(())
}

/// Hard-links the segment's files, which copies no data and survives the segment's eviction.
fn link_segment(segment: &Segment, output_directory: &Path) -> io::Result<()> {
    let SegmentMetadata { source, step, ended_at, is_complete, .. } = &segment.metadata;
    // The ring buffer is not fsynced, so a power failure may have truncated an earlier boot's
    // files.
    let is_from_this_boot = *ended_at >= Timestamp::now() - os::now().since(BootTime(0));
    let mut directory =
        output_directory.join(ArtifactName::sanitize_component(source.recorder.as_bytes()));
    if let Some((name, pid)) = &source.app {
        directory.push(ArtifactName::sanitize_component(format!("{name}-{pid}").as_bytes()));
    }
    let suffix = if *is_complete && is_from_this_boot { "" } else { TRUNCATED_SUFFIX };
    directory.push(format!("{}-{step}{suffix}", ended_at.to_string().replace([':', '-'], "")));
    let files = segment.files_directory();
    for entry in WalkDir::new(&files).follow_root_links(false) {
        let entry = entry?;
        if entry.file_type().is_file() {
            let link_path =
                directory.join(entry.path().strip_prefix(&files).unwrap_or(entry.path()));
            fs::create_dir_all(link_path.parent().unwrap_or(&directory))?;
            fs::hard_link(entry.path(), link_path)?;
        }
    }
    Ok(())
}
