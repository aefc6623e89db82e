//! Reads what a process has written to its standard error, from where that is stored.
//!
//! Invariant: a pipe, socket or terminal is never read, because that would consume the output.

use std::{
    fs::{self, File},
    io::{Read, Seek, SeekFrom},
    os::unix::fs::{FileTypeExt, MetadataExt},
    process::Stdio,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use fleetcap_protocol::model::Timestamp;
use serde::Deserialize;

use super::{
    ContainerResolver,
    root::{format_access_error, open_handle, open_regular_file},
};
use crate::os::Container;

/// Go prints every goroutine after a fatal error, so the error can be far from the end.
const MAX_TAIL_BYTES: u64 = 4 << 20;
const MAX_JOURNAL_LINES: u32 = 10_000;
const JOURNAL_TIMEOUT: Duration = Duration::from_secs(2);

pub struct StderrLog(LogSource);

enum LogSource {
    File(LogFile),
    Container(Container, LogFile),
    Journal { pid: u32, opened_at: Timestamp },
}

struct LogFile {
    file: File,
    /// The length when the file was opened. Earlier text is never read.
    start_offset: u64,
}

impl StderrLog {
    pub fn open(pid: u32) -> Result<Self> {
        let path = format!("/proc/{pid}/fd/2");
        let file_type = fs::metadata(&path).with_context(|| format_access_error(pid))?.file_type();
        if file_type.is_file() {
            let file = open_regular_file(&open_handle(&path)?).context("cannot open its stderr")?;
            return Ok(Self(LogSource::File(LogFile::from_end(file)?)));
        }
        let containers = ContainerResolver::read();
        Ok(Self(match containers.find_by_pid(pid) {
            Some(container) => {
                let file =
                    containers.open_log(&container).context("cannot open its container's log")?;
                LogSource::Container(container, LogFile::from_end(file)?)
            }
            None if file_type.is_socket() => {
                LogSource::Journal { pid, opened_at: Timestamp::now() }
            }
            None => bail!("its stderr is not a file, the journal or a container's log"),
        }))
    }

    /// Returns whether the log is complete as soon as the process has exited.
    pub fn is_written_directly(&self) -> bool {
        matches!(self.0, LogSource::File(_))
    }

    /// Returns the end of the text that was written after [`Self::open`].
    pub async fn read_tail(&self) -> Result<String> {
        match &self.0 {
            LogSource::File(log) => log.read_tail(),
            LogSource::Container(container, log) => {
                let mut text = log.read_tail()?;
                // The engine may have rotated the log.
                if let Ok(file) = ContainerResolver::read().open_log(container)
                    && file.metadata()?.ino() != log.file.metadata()?.ino()
                {
                    text += &LogFile { file, start_offset: 0 }.read_tail()?;
                }
                Ok(text.lines().filter_map(decode_container_line).collect())
            }
            LogSource::Journal { pid, opened_at } => read_journal(*pid, *opened_at).await,
        }
    }
}

impl LogFile {
    fn from_end(file: File) -> Result<Self> {
        Ok(Self { start_offset: file.metadata()?.len(), file })
    }

    fn read_tail(&self) -> Result<String> {
        let (mut file, length) = (&self.file, self.file.metadata()?.len());
        // Log rotation may have truncated the file.
        let start_offset = if length < self.start_offset { 0 } else { self.start_offset };
        file.seek(SeekFrom::Start(start_offset.max(length.saturating_sub(MAX_TAIL_BYTES))))?;
        let mut bytes = Vec::new();
        file.take(MAX_TAIL_BYTES).read_to_end(&mut bytes)?;
        Ok(String::from_utf8_lossy_owned(bytes))
    }
}

/// Returns the text of a line of Docker's JSON format, or of the CRI format
/// `TIME STREAM F|P TEXT`, unless the line is from standard output of a container without a
/// terminal.
fn decode_container_line(line: &str) -> Option<String> {
    #[derive(Deserialize)]
    struct DockerLine {
        log: String,
        stream: String,
    }

    if let Ok(DockerLine { log, stream }) = serde_json::from_str(line) {
        // A terminal merges both streams into standard output.
        return (stream == "stderr" || log.ends_with("\r\n")).then_some(log);
    }
    match line.splitn(4, ' ').collect::<Vec<_>>()[..] {
        [_, "stderr", "P", text] => Some(text.to_owned()),
        [_, "stderr", _, text] => Some(format!("{text}\n")),
        _ => None,
    }
}

async fn read_journal(pid: u32, since: Timestamp) -> Result<String> {
    let mut command = tokio::process::Command::new("journalctl");
    command
        .args(["--quiet", "--all", "--output=cat", "_TRANSPORT=stdout"])
        .arg(format!("_PID={pid}"))
        .arg(format!("--since=@{}", since.0 / 1000))
        // With `--since`, some versions apply `--lines` to the oldest entries, unless reversed.
        .args(["--reverse", &format!("--lines={MAX_JOURNAL_LINES}")])
        .stdin(Stdio::null())
        .kill_on_drop(true);
    let output = tokio::time::timeout(JOURNAL_TIMEOUT, command.output()).await;
    let output = output.context("journalctl timed out")?.context("cannot run journalctl")?;
    ensure!(output.status.success(), "journalctl failed with {}", output.status);
    Ok(String::from_utf8_lossy(&output.stdout).lines().rev().collect::<Vec<_>>().join("\n"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn container_logs_yield_only_standard_error() {
        let log = r#"{"log":"docker out\n","stream":"stdout","time":"2027-01-09T16:00:00Z"}
{"log":"\tdocker err\n","stream":"stderr","time":"2027-01-09T16:00:00Z"}
2027-01-09T16:00:00.1Z stderr P   cri par
2027-01-09T16:00:00.1Z stdout F cri out
2027-01-09T16:00:00.1Z stderr F tial err"#;

        let text: String = log.lines().filter_map(decode_container_line).collect();

        assert_eq!(text, "\tdocker err\n  cri partial err\n");
    }
}
