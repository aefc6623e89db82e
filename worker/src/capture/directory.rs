//! The layout of a capture's directory, inside the worker's data directory.
//!
//! ```text
//! captures/ID/journal, log
//!             work/              {work}
//!             out/STEP/          {out}, while the step runs
//!             spool/NAME[.cut]/  files that wait for upload; `.cut` marks them truncated
//! journal-backups/ID
//! late-offs/ID
//! ```

use std::{
    ffi::OsString,
    fs, io,
    path::{MAIN_SEPARATOR, Path, PathBuf},
};

use fleetcap_protocol::model::{ByteSize, CaptureId};
use walkdir::WalkDir;
use wildmatch::WildMatch;

use super::plan::StepId;
use crate::os;

pub const TRUNCATED_SUFFIX: &str = ".cut";
pub(super) const BACKUP_DIRECTORY: &str = "journal-backups";
pub(super) const LATE_OFF_DIRECTORY: &str = "late-offs";

#[derive(Debug, Clone)]
pub struct CaptureDirectory(PathBuf);

impl CaptureDirectory {
    pub fn new(data_dir: &Path, capture: CaptureId) -> Self {
        Self(data_dir.join("captures").join(capture.to_string()))
    }

    pub fn from_path(path: PathBuf) -> Self {
        Self(path)
    }

    pub fn list(data_dir: &Path) -> io::Result<Vec<(CaptureId, Self)>> {
        let entries = match fs::read_dir(data_dir.join("captures")) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries?.collect::<io::Result<Vec<_>>>()?,
        };
        let parse_entry = |entry: fs::DirEntry| {
            Some((entry.file_name().to_str()?.parse().ok()?, Self(entry.path())))
        };
        Ok(entries.into_iter().filter_map(parse_entry).collect())
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn data_dir(&self) -> &Path {
        self.0.ancestors().nth(2).unwrap_or(&self.0)
    }

    pub fn journal_path(&self) -> PathBuf {
        self.0.join("journal")
    }

    pub(super) fn backup_path(&self) -> PathBuf {
        self.build_external_path(BACKUP_DIRECTORY)
    }

    pub(super) fn late_off_path(&self) -> PathBuf {
        self.build_external_path(LATE_OFF_DIRECTORY)
    }

    /// Returns the path of a file that must survive the deletion of this directory.
    fn build_external_path(&self, parent_name: &str) -> PathBuf {
        self.data_dir().join(parent_name).join(self.0.file_name().unwrap_or_default())
    }

    pub fn log_path(&self) -> PathBuf {
        self.0.join("log")
    }

    pub fn work_directory(&self) -> PathBuf {
        self.0.join("work")
    }

    pub fn output_directory(&self, step: StepId) -> PathBuf {
        self.0.join("out").join(step.format_name())
    }

    pub fn spool_directory(&self) -> PathBuf {
        self.0.join("spool")
    }

    /// Returns whether the spool no longer exists. Call it only after the runner has exited.
    pub fn remove_spool_if_empty(&self) -> bool {
        !fs::remove_dir(self.spool_directory())
            .is_err_and(|error| error.kind() != io::ErrorKind::NotFound)
    }

    pub fn compute_size(&self) -> ByteSize {
        compute_directory_size(&self.0)
    }

    /// Moves the files in `{work}` that match `patterns` to the step's `{out}`, and returns that
    /// directory unless it is empty. It is idempotent.
    pub fn collect_step_files(
        &self,
        step: StepId,
        patterns: &[String],
    ) -> io::Result<Option<PathBuf>> {
        let (work_directory, output_directory) =
            (self.work_directory(), self.output_directory(step));
        os::restore_ownership(&work_directory, &output_directory, || {
            move_matching_files(patterns, &work_directory, &output_directory)
        })?;
        // `remove_dir` succeeds only for an empty directory, which most steps leave.
        Ok((fs::remove_dir(&output_directory).is_err() && output_directory.exists())
            .then_some(output_directory))
    }

    pub fn sample_work_files(&self) -> Vec<OsString> {
        let entries = fs::read_dir(self.work_directory()).into_iter().flatten().flatten();
        entries.take(5).map(|entry| entry.file_name()).collect()
    }

    pub fn move_to_spool(
        &self,
        output_directory: &Path,
        name: &str,
        is_complete: bool,
    ) -> io::Result<()> {
        fs::create_dir_all(self.spool_directory())?;
        fs::rename(
            output_directory,
            self.spool_directory()
                .join(format!("{name}{}", if is_complete { "" } else { TRUNCATED_SUFFIX })),
        )
    }

    /// Deletes `work` and `out`, whose remaining files are not artifacts.
    pub fn remove_scratch_directories(&self) {
        for directory in [self.work_directory(), self.0.join("out")] {
            let _ = fs::remove_dir_all(directory);
        }
    }
}

fn move_matching_files(
    patterns: &[String],
    work_directory: &Path,
    output_directory: &Path,
) -> io::Result<()> {
    let globs: Vec<_> = patterns.iter().map(|glob| WildMatch::new(glob)).collect();
    let depth = if globs.is_empty() { 0 } else { usize::MAX };
    let walk = WalkDir::new(work_directory).follow_root_links(false).min_depth(1).max_depth(depth);
    let mut entries = walk.into_iter();
    while let Some(entry) = entries.next() {
        let Ok(entry) = entry else { continue };
        let relative_path = entry.path().strip_prefix(work_directory).unwrap_or(entry.path());
        let path = relative_path.to_string_lossy().replace(MAIN_SEPARATOR, "/");
        if depth > 0 && globs.iter().any(|glob| glob.matches(&path)) {
            let target = output_directory.join(relative_path);
            fs::create_dir_all(target.parent().unwrap_or(output_directory))?;
            fs::rename(entry.path(), target)?;
            if entry.file_type().is_dir() {
                entries.skip_current_dir();
            }
        }
    }
    Ok(())
}

/// Returns the directory for files that the controller has rejected permanently.
pub fn get_undelivered_directory(data_dir: &Path) -> PathBuf {
    data_dir.join("undelivered")
}

pub fn compute_directory_size(directory: &Path) -> ByteSize {
    let files = WalkDir::new(directory).into_iter().flatten();
    ByteSize(files.filter_map(|entry| entry.metadata().ok()).map(|file| file.len()).sum())
}
