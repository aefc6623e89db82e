//! Recovers a recording from the repository of a JVM that was killed.
//!
//! Since Java 14, the JVM flushes its current chunk every second and then updates the chunk's
//! header, so the size in the header delimits a complete chunk.

use std::{
    ffi::OsString,
    fs::File,
    io::{self, Read, Write},
    path::Path,
};

use fleetcap_jfr::{HEADER_SIZE, Header};

use super::{Target, run_jvm_command};
use crate::os::inspect::ForeignDirectory;

/// The header's byte that is 0 in a finished chunk. The JDK's tools wait until it is.
const STATE_OFFSET: usize = 64;

pub struct Repository(ForeignDirectory);

impl Repository {
    /// Returns `None` if the JVM has not recorded yet.
    pub fn find(target: &Target) -> Option<Self> {
        let configuration = run_jvm_command(target, "JFR.configure").ok()?;
        let path = configuration.lines().find_map(|line| line.strip_prefix("Repository path: "))?;
        let path = Some(Path::new(path)).filter(|path| path.is_absolute())?;
        ForeignDirectory::open(target.process.pid, path).ok().map(Self)
    }

    /// Returns the file names in the order of their start times.
    pub fn list_chunks(&self) -> Vec<OsString> {
        let mut names = self.0.list_file_names().unwrap_or_default();
        names.retain(|name| Path::new(name).extension().is_some_and(|suffix| suffix == "jfr"));
        names.sort();
        names
    }

    /// Returns the total size in bytes of the chunks other than `older_chunks`.
    pub fn measure_chunks(&self, older_chunks: &[OsString]) -> u64 {
        let names = self.list_chunks().into_iter().filter(|name| !older_chunks.contains(name));
        names.filter_map(|name| Some(self.0.open_file(&name).ok()?.metadata().ok()?.len())).sum()
    }

    /// Concatenates the chunks other than `older_chunks` into `destination`. They are then removed,
    /// unless `older_chunks` shows that another recording may need them.
    pub fn recover_chunks(&self, older_chunks: &[OsString], destination: &Path) -> io::Result<()> {
        let mut names = self.list_chunks();
        names.retain(|name| !older_chunks.contains(name));
        let mut output = File::create(destination)?;
        for name in &names {
            copy_chunk(self.0.open_file(name)?, &mut output)?;
        }
        if older_chunks.is_empty() {
            let _ = names.iter().try_for_each(|name| self.0.remove_file(name));
            let _ = self.0.remove();
        }
        Ok(())
    }
}

/// Skips a chunk that was never flushed.
fn copy_chunk(mut chunk: File, output: &mut File) -> io::Result<()> {
    let (file_size, mut header) = (chunk.metadata()?.len(), [0; HEADER_SIZE]);
    let parsed = chunk.read_exact(&mut header).ok().and_then(|()| Header::parse(&header));
    let is_flushed = |header: &Header| header.has_metadata() && header.size <= file_size;
    let Some(Header { size, .. }) = parsed.filter(is_flushed) else { return Ok(()) };
    header[STATE_OFFSET] = 0;
    output.write_all(&header)?;
    io::copy(&mut chunk.take(size - HEADER_SIZE as u64), output).map(drop)
}
