//! Runs Linux perf.
//!
//! Invariant: a data file gets the name that the recipe collects only after its redaction.

mod data_file;
mod mapped_files;

use std::{
    cell::RefCell,
    collections::HashMap,
    fs::{self, File},
    io::{BufWriter, Write},
    path::{Path, PathBuf},
    process::Stdio,
};

use anyhow::{Context, Result, ensure};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::Command,
};

use self::{data_file::DataFile, mapped_files::MappedFiles};
use super::{ExternalTool, StepContext};

#[derive(clap::Args)]
pub struct Perf {
    #[arg(long)]
    rate: u32,
    #[arg(long)]
    call_graph: String,
    #[arg(long)]
    max_bytes: u64,
    /// The target's mapped files, keyed by segment number.
    #[arg(skip)]
    mapped_files: RefCell<HashMap<u32, MappedFiles>>,
}

impl ExternalTool for Perf {
    const NAME: &str = "perf";
    const INSTALL_HINT: &str = "the package linux-perf, linux-tools or perf";
    const READY_MESSAGE: &str = "perf is sampling";

    fn build_command(&self, step: &StepContext, segment_number: u32) -> Result<Command> {
        if let Some(target) = &step.target {
            self.mapped_files
                .borrow_mut()
                .entry(segment_number)
                .or_default()
                .open_all(target.process.pid);
        }
        let mut perf = Command::new("perf");
        // Virtual machines often have no hardware counters. The other flags prevent perf from
        // copying binaries to ~/.debug, and from delaying its exit by a second.
        perf.args(["record", "-e", "cpu-clock", "--no-buildid-cache", "--no-bpf-event"]);
        perf.args([format!("--freq={}", self.rate), format!("--call-graph={}", self.call_graph)]);
        perf.arg(format!("--max-size={}B", self.max_bytes))
            .arg("-o")
            .arg(self.get_data_path(step, segment_number));
        perf.arg(
            step.target.as_ref().map_or("-a".into(), |app| format!("--pid={}", app.process.pid)),
        );
        // perf starts this command once it is sampling, and stops when the command exits.
        let wait_script = format!(
            "echo {}; exec sleep {}",
            Self::READY_MESSAGE,
            step.get_fallback_timeout_seconds()
        );
        perf.args(["--", "sh", "-c", &wait_script]);
        Ok(perf)
    }

    /// Symbolizes the frames immediately, because only this host has the symbols, and a container's
    /// symbols are available only while it runs.
    async fn finalize_files(
        &self,
        step: &StepContext,
        segment_number: u32,
    ) -> Result<Vec<PathBuf>> {
        let mut mapped_files =
            self.mapped_files.borrow_mut().remove(&segment_number).unwrap_or_default();
        let data_path = self.get_data_path(step, segment_number);
        let text_path = step.work_directory.join(format!("cpu-{segment_number:03}.perf.txt"));
        let data_file = DataFile::open(&data_path).context("cannot read perf's data file")?;
        data_file.redact_thread_names()?;
        let mut original_paths = HashMap::new();
        data_file.visit_mappings(|mapping| {
            mapped_files.open_deleted(mapping.pid);
            let substitute = mapped_files.get_substitute_path(&mapping);
            original_paths.extend(substitute.map(|path| (path, mapping.path.to_vec())));
        })?;
        if original_paths.is_empty() {
            write_script(&data_path, &text_path, &original_paths).await?;
        } else {
            let copy_path = data_path.with_extension("substituted");
            data_file
                .copy_with_paths(&copy_path, |mapping| mapped_files.get_substitute_path(mapping))?;
            write_script(&copy_path, &text_path, &original_paths).await?;
            fs::remove_file(copy_path)?;
        }
        if self.copies_stack_memory() {
            return Ok(fs::remove_file(data_path).map(|()| vec![text_path])?);
        }
        let redacted_path = data_path.with_extension("data");
        fs::rename(data_path, &redacted_path)?;
        Ok(vec![redacted_path, text_path])
    }

    fn diagnose_start_failure(&self, _step: &StepContext, output: &str) -> Option<String> {
        let is_denied = output.contains("perf_event_paranoid") || output.contains("No permission");
        is_denied.then(|| {
            let level =
                fs::read_to_string("/proc/sys/kernel/perf_event_paranoid").unwrap_or_default();
            format!(
                "the kernel denied perf_event_open (kernel.perf_event_paranoid is {}); run the \
                 worker as root or with CAP_PERFMON, and in a container allow that system call",
                level.trim()
            )
        })
    }
}

/// Runs `perf script` on `data`, and replaces each key of `original_paths` in its output.
async fn write_script(
    data_path: &Path,
    text_path: &Path,
    original_paths: &HashMap<String, Vec<u8>>,
) -> Result<()> {
    let mut script = Command::new("perf");
    script.args(["script", "--no-inline", "--show-lost-events", "-F", "+pid", "-i"]).arg(data_path);
    let mut script = script.env("DEBUGINFOD_URLS", "").stdout(Stdio::piped()).spawn()?;
    let mut lines = BufReader::new(script.stdout.take().context("no output")?).split(b'\n');
    let mut output = BufWriter::new(File::create(text_path)?);
    while let Some(mut line) = lines.next_segment().await? {
        if line.ends_with(b")")
            && let Some(parenthesis) = line.iter().rposition(|&byte| byte == b'(')
            && let Ok(path) = str::from_utf8(&line[parenthesis + 1..line.len() - 1])
            && let Some(original) = original_paths.get(path)
        {
            line = [&line[..=parenthesis], &original[..], &b")"[..]].concat();
        }
        line.push(b'\n');
        output.write_all(&line)?;
    }
    output.flush()?;
    let status = script.wait().await?;
    ensure!(status.success(), "perf script failed ({status})");
    Ok(())
}

impl Perf {
    /// Stack memory may contain secrets, which only a sensitive recipe may upload from the host.
    fn copies_stack_memory(&self) -> bool {
        self.call_graph != "fp"
    }

    fn get_data_path(&self, step: &StepContext, segment_number: u32) -> PathBuf {
        step.work_directory.join(format!("cpu-{segment_number:03}.perf.private"))
    }
}
