//! The output directory of a download: `manifest.json`, and one subdirectory for each host.
//!
//! Invariant: a directory holds one job. The manifest is written first, to claim the directory.

use std::{
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use fleetcap_common::setup::create_private_dir;
use fleetcap_protocol::{
    api::{Job, Manifest},
    model::{ArtifactName, HostName, JobId},
};
use tempfile::NamedTempFile;

/// Returns `None` if `directory` has no manifest.
pub fn read_manifest(directory: &Path) -> Result<Option<Manifest>> {
    let path = directory.join(Manifest::FILE_NAME);
    if fs::symlink_metadata(&path).is_err() {
        return Ok(None);
    }
    let bytes = fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
    match serde_json::from_slice::<Manifest>(&bytes) {
        Ok(manifest) if manifest.format == Manifest::FORMAT_VERSION => Ok(Some(manifest)),
        _ => bail!("{} is not a manifest that this fleetcap version can read", path.display()),
    }
}

pub(super) fn write_manifest(directory: &Path, manifest: &Manifest) -> Result<()> {
    write_temporary_file(directory, manifest)
        .and_then(|file| Ok(file.persist(directory.join(Manifest::FILE_NAME))?))
        .map(drop)
        .with_context(|| format_write_error(directory))
}

fn write_temporary_file(directory: &Path, manifest: &Manifest) -> io::Result<NamedTempFile> {
    let mut file = NamedTempFile::new_in(directory)?;
    file.write_all(&manifest.encode())?;
    Ok(file)
}

/// Checks that a job can be saved in `directory`, without modifying it. `job_id` is `None` for a
/// job that has not been submitted yet.
pub fn validate_output_directory(directory: &Path, job_id: Option<JobId>) -> Result<()> {
    let absolute_path =
        std::path::absolute(directory).with_context(|| format_write_error(directory))?;
    let existing_ancestor =
        absolute_path.ancestors().find(|path| fs::symlink_metadata(path).is_ok());
    tempfile::tempfile_in(existing_ancestor.unwrap_or(&absolute_path))
        .with_context(|| format_write_error(directory))?;
    match read_manifest(directory).context("choose another directory for --out")? {
        Some(manifest) if Some(manifest.job.id) != job_id => bail!(
            "{} already holds the files of job {}; choose another directory for --out",
            directory.display(),
            manifest.job.id
        ),
        _ => Ok(()),
    }
}

pub(super) fn claim_output_directory(directory: &Path, job: &Job) -> Result<()> {
    let temporary_file = create_private_dir(directory)
        .and_then(|()| write_temporary_file(directory, &Manifest::new(job, false)));
    match temporary_file
        .with_context(|| format_write_error(directory))?
        .persist_noclobber(directory.join(Manifest::FILE_NAME))
    {
        Ok(_) => Ok(()),
        Err(failure) if failure.error.kind() == io::ErrorKind::AlreadyExists => {
            validate_output_directory(directory, Some(job.id))
        }
        Err(persist_error) => {
            Err(persist_error.error).with_context(|| format_write_error(directory))
        }
    }
}

fn format_write_error(directory: &Path) -> String {
    format!("cannot write to the directory {}", directory.display())
}

pub fn get_artifact_path(directory: &Path, host: &HostName, name: &ArtifactName) -> PathBuf {
    directory.join(host.as_str()).join(name.as_str().split('/').collect::<PathBuf>())
}

/// Creates the directories between `directory` and `file`. Rejects symbolic links, which could
/// point outside `directory`.
pub(super) fn create_parent_directories(directory: &Path, file: &Path) -> Result<()> {
    let parents: Vec<&Path> =
        file.ancestors().skip(1).take_while(|path| *path != directory).collect();
    for path in parents.into_iter().rev() {
        if fs::symlink_metadata(path).is_ok_and(|metadata| !metadata.is_dir()) {
            bail!("{} is a symbolic link or a file; expected a directory", path.display());
        }
        create_private_dir(path).with_context(|| format_write_error(path))?;
    }
    Ok(())
}
