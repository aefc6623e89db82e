//! Streams all files of a job as one tar archive, with the layout of `fleetcap download`.
//!
//! Invariant: memory use does not depend on the files' sizes. One file is open at a time.
//! Invariant: a file that is corrupt or missing aborts the stream before the archive is complete.

use std::io;

use bytes::Bytes;
use fleetcap_protocol::{
    api::{Manifest, Role},
    model::{Artifact, JobId, Timestamp},
    text::format_count,
};
use futures_util::{StreamExt, TryStreamExt, stream};

use super::{ArtifactService, files_deleted_error};
use crate::{
    auth::Principal,
    blob_store::{FileKey, FileStore, FileStream},
    error::Result,
    model::JobRef,
};

const BLOCK_SIZE: usize = 512;
/// Two blocks of zeros end an archive.
static END_MARKER: [u8; 2 * BLOCK_SIZE] = [0; 2 * BLOCK_SIZE];

pub struct Archive {
    pub job: JobId,
    pub size: u64,
    pub chunks: FileStream,
}

impl ArtifactService {
    /// Writes the audit event before it returns the stream, so that no download goes unaudited.
    pub async fn download_archive(&self, principal: &Principal, job: &JobRef) -> Result<Archive> {
        let audit_event = principal.new_audit_event("artifact.download", "archive");
        let (job, audit_event) =
            self.authorizer.authorize_job(principal, job, Role::Operator, audit_event).await?;
        if job.is_purged {
            return Err(files_deleted_error(job.id));
        }
        let job = self.jobs.load_job_with_captures(job, 0).await?;
        let (id, modified_at) = (job.id, job.ended_at.unwrap_or(job.created_at));

        let manifest = Bytes::from(Manifest::new(&job, job.state.has_ended()).encode());
        let manifest_size = manifest.len() as u64;
        let manifest_header =
            encode_header(&format!("{id}/{}", Manifest::FILE_NAME), manifest_size, modified_at);
        let mut size = compute_entry_size(&manifest_header, manifest_size);
        let manifest_entry = build_entry(manifest_header, to_stream(manifest), manifest_size);

        let mut files = Vec::new();
        for capture in job.captures.into_iter().flatten() {
            for artifact in capture.artifacts {
                let (host, name) = (capture.host.clone(), artifact.name.clone());
                let key = FileKey { job: id, host, name };
                let header = encode_file_header(&key, artifact.size, modified_at);
                size += compute_entry_size(&header, artifact.size);
                files.push((key, artifact));
            }
        }
        let audit_event = audit_event.with_detail(&format_count(files.len(), "file"));
        self.audit_log.write_audit_event(audit_event).await?;

        let store = self.files.clone();
        let file_entries = stream::iter(files)
            .then(move |(key, artifact)| open_entry(store.clone(), key, artifact, modified_at))
            .try_flatten();
        let chunks =
            manifest_entry.chain(file_entries).chain(to_stream(Bytes::from_static(&END_MARKER)));
        Ok(Archive { job: id, size: size + END_MARKER.len() as u64, chunks: chunks.boxed() })
    }
}

async fn open_entry(
    store: FileStore,
    key: FileKey,
    Artifact { size, sha256, .. }: Artifact,
    modified_at: Timestamp,
) -> io::Result<FileStream> {
    let content = store.read_verified(&key, size, sha256).await.map_err(|error| {
        tracing::error!("cannot add {key} to an archive: {error}");
        io::Error::other(error)
    })?;
    Ok(build_entry(encode_file_header(&key, size, modified_at), content, size))
}

fn build_entry(header: Bytes, content: FileStream, content_size: u64) -> FileStream {
    let padding = Bytes::from_static(&END_MARKER[..compute_padding_size(content_size)]);
    to_stream(header).chain(content).chain(to_stream(padding)).boxed()
}

fn compute_entry_size(header: &[u8], content_size: u64) -> u64 {
    content_size + (header.len() + compute_padding_size(content_size)) as u64
}

fn compute_padding_size(content_size: u64) -> usize {
    (content_size.next_multiple_of(BLOCK_SIZE as u64) - content_size) as usize
}

fn encode_file_header(key: &FileKey, size: u64, modified_at: Timestamp) -> Bytes {
    encode_header(&format!("{}/{}/{}", key.job, key.host, key.name), size, modified_at)
}

/// Returns the blocks that precede a file's content. A long `path` takes additional blocks.
fn encode_header(path: &str, size: u64, modified_at: Timestamp) -> Bytes {
    let mut header = tar::Header::new_gnu();
    header.set_entry_type(tar::EntryType::Regular);
    header.set_size(size);
    header.set_mode(0o600);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(u64::try_from(modified_at.0 / 1000).unwrap_or_default());
    let mut builder = tar::Builder::new(Vec::new());
    builder
        .append_data(&mut header, path, io::empty())
        .expect("host and artifact names form a relative path without `..`");
    // Dropping the builder appends the end marker, so the blocks are taken out first.
    std::mem::take(builder.get_mut()).into()
}

fn to_stream(bytes: Bytes) -> FileStream {
    stream::iter((!bytes.is_empty()).then_some(Ok(bytes))).boxed()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn header_encodes_long_path_and_size_above_octal_limit() {
        let (path, size) = (format!("job/web-1/{}é.etl", "a".repeat(200)), 9 << 30);

        let header = encode_header(&path, size, Timestamp(5000));

        let mut archive = tar::Archive::new(&header[..]);
        let entry = archive.entries().unwrap().next().unwrap().unwrap();
        assert_eq!((entry.path().unwrap().to_str(), entry.size()), (Some(&*path), size));
        assert_eq!(header.len(), 3 * BLOCK_SIZE);
    }
}
