//! The manifest of a job's files, in a download directory or an archive.

use serde::{Deserialize, Serialize};

use super::Job;

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    pub format: u32,
    /// The job had ended, and all of its artifacts were downloaded.
    pub complete: bool,
    #[serde(flatten)]
    pub job: Job,
}

impl Manifest {
    pub const FILE_NAME: &str = "manifest.json";
    pub const FORMAT_VERSION: u32 = 1;

    pub fn new(job: &Job, complete: bool) -> Self {
        Self { format: Self::FORMAT_VERSION, complete, job: job.clone() }
    }

    /// Returns the content of the manifest's file.
    pub fn encode(&self) -> Vec<u8> {
        let mut json = serde_json::to_vec_pretty(self).expect("a manifest serializes to JSON");
        json.push(b'\n');
        json
    }
}
