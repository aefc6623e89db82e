//! Checks downloaded files against the checksums in their download's manifest.

use std::{
    collections::HashMap,
    fs::File,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use fleetcap_protocol::{
    api::{Job, Manifest},
    model::{Digest, Hasher, JobId},
    text::format_count,
};

use super::{get_artifact_path, read_manifest};
use crate::output;

/// Maps each path that a manifest lists to its job id and checksum.
type Checksums = HashMap<PathBuf, (JobId, Digest)>;

/// Fails if one of `paths` differs from what a manifest in a directory above it lists. Other files
/// have no checksum, and pass.
pub fn verify_files<'a>(paths: impl IntoIterator<Item = &'a Path>) -> Result<()> {
    let mut manifests = HashMap::<PathBuf, Checksums>::new();
    for path in paths {
        // The file itself may be a link that has replaced the artifact.
        let resolve =
            |path: PathBuf| Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?));
        let Some(resolved) = std::path::absolute(path).ok().and_then(resolve) else { continue };
        for directory in resolved.ancestors().skip(1) {
            let checksums =
                manifests.entry(directory.into()).or_insert_with(|| read_checksums(directory));
            let Some(&(job, expected)) = checksums.get(&resolved) else { continue };
            let mut hasher = Hasher::default();
            let read_result = File::open(path).and_then(|file| hasher.read_from(file));
            read_result.with_context(|| format!("cannot read {}", path.display()))?;
            ensure!(
                hasher.finish() == expected,
                "{} does not match its checksum in manifest.json; to repair it, run `fleetcap \
                 download {job} --out {}`",
                path.display(),
                directory.display()
            );
        }
    }
    Ok(())
}

/// Warns of the files of `job` that pass `filter` and are not in `directory`.
pub fn warn_of_missing_files(directory: &Path, job: &Job, filter: fn(&Path) -> bool) {
    let paths = list_checksums(directory, job).map(|(path, _)| path);
    let missing_paths: Vec<_> = paths.filter(|path| filter(path) && !path.exists()).collect();
    if let Some(first_path) = missing_paths.first() {
        output::print_warning(format!(
            "the report lacks {} that manifest.json lists, such as {}; run `fleetcap download {} \
             --out {}`",
            format_count(missing_paths.len(), "file"),
            first_path.display(),
            job.id,
            directory.display()
        ));
    }
}

/// Returns an empty map unless `directory` has a fleetcap manifest. Other programs also use the
/// name `manifest.json`.
fn read_checksums(directory: &Path) -> Checksums {
    let Ok(Some(Manifest { job, .. })) = read_manifest(directory) else { return Checksums::new() };
    list_checksums(directory, &job).map(|(path, sha256)| (path, (job.id, sha256))).collect()
}

fn list_checksums(directory: &Path, job: &Job) -> impl Iterator<Item = (PathBuf, Digest)> {
    job.captures().iter().flat_map(move |capture| {
        let artifacts = capture.artifacts.iter();
        artifacts
            .map(move |file| (get_artifact_path(directory, &capture.host, &file.name), file.sha256))
    })
}
