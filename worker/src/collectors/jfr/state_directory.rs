//! Records which JVMs a capture of several processes has changed, so that its undo finds them.
//!
//! Invariant: the record is written before the JVM gets its first command.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::Result;
use fleetcap_common::setup::write_private_file;
use fleetcap_protocol::model::ProcessId;

use super::StepContext;
use crate::os::inspect::StagingDirectory;

const PROCESS_FILE: &str = "jvm.json";

pub struct JvmStateDirectory {
    path: PathBuf,
    staging_name: String,
    process: ProcessId,
}

impl JvmStateDirectory {
    /// `purpose` distinguishes the directories of one JVM. Nothing is created yet.
    pub fn new(step: &StepContext, process: ProcessId, purpose: &str) -> Self {
        let name = format!("{purpose}-{}", process.pid);
        let staging_name = format!("{}-{name}", step.resource_prefix);
        Self { path: step.work_directory.join(name), staging_name, process }
    }

    /// Creates the directory, and returns its path.
    pub fn record_process(&self) -> Result<&Path> {
        fs::create_dir_all(&self.path)?;
        write_private_file(&self.path.join(PROCESS_FILE), &serde_json::to_vec(&self.process)?)?;
        Ok(&self.path)
    }

    pub fn create_staging_directory(&self) -> Result<StagingDirectory> {
        let path = self.record_process()?;
        StagingDirectory::plan_location(self.process, None, self.staging_name.clone(), path)?;
        StagingDirectory::create(self.process, path)
    }

    /// Returns `None` if `path` is not a state directory.
    pub fn read_process(path: &Path) -> Option<ProcessId> {
        serde_json::from_slice(&fs::read(path.join(PROCESS_FILE)).ok()?).ok()
    }
}
