//! The demo's stubs for an app, a profiler and an APM switch. Each is a hidden subcommand.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    path::PathBuf,
};

use anyhow::{Context, Result};
use clap::Subcommand;

use crate::exit::Exit;

/// The environment variable with the path of the host's directory, which holds the files below.
pub const HOST_DIRECTORY_ENV_VAR: &str = "FLEETCAP_DEMO_HOST_DIRECTORY";
pub const APM_ENABLED_MARKER_FILE: &str = "apm.on";
pub const HANG_ON_STOP_MARKER_FILE: &str = "hang-on-stop";
const SAMPLES_FILE: &str = "samples";

#[derive(Subcommand)]
pub enum StubCommand {
    /// Run the sample app
    RunApp {
        #[arg(long)]
        no_cache: bool,
        /// Write the samples that the mock profiler reads
        #[arg(long)]
        mock_samples: bool,
    },
    /// Discard the samples that the app has written
    StartProfiler,
    /// Write the samples as folded stacks
    SaveProfile {
        output_file: PathBuf,
    },
    /// Exit, or hang if the host has the marker file for that
    StopProfiler,
    /// Exit with code 0 if APM is enabled
    ProbeApm,
    DisableApm,
    EnableApm,
}

impl StubCommand {
    pub fn run(self) -> Result<Exit> {
        let host_directory = PathBuf::from(
            std::env::var_os(HOST_DIRECTORY_ENV_VAR).context("only `fleetcap demo` runs this")?,
        );
        let (apm_marker_path, samples_path) =
            (host_directory.join(APM_ENABLED_MARKER_FILE), host_directory.join(SAMPLES_FILE));
        match self {
            Self::RunApp { no_cache, mock_samples } => {
                let open_samples_file =
                    || File::options().append(true).create(true).open(samples_path);
                super::shop::serve_requests(
                    mock_samples.then(open_samples_file).transpose()?,
                    !no_cache,
                )?;
            }
            Self::StartProfiler => fs::write(samples_path, "")?,
            Self::SaveProfile { output_file } => {
                fs::write(output_file, fold_stacks(&fs::read_to_string(samples_path)?))?
            }
            Self::StopProfiler if host_directory.join(HANG_ON_STOP_MARKER_FILE).exists() => {
                eprintln!("flushing buffers...");
                loop {
                    std::thread::park();
                }
            }
            Self::StopProfiler => {}
            Self::ProbeApm => return Ok(Exit::Success.fail_if(!apm_marker_path.exists())),
            Self::DisableApm => fs::remove_file(apm_marker_path)?,
            Self::EnableApm => fs::write(apm_marker_path, "")?,
        }
        Ok(Exit::Success)
    }
}

/// Converts one line per sample into folded format: one line per stack, with its count.
fn fold_stacks(samples: &str) -> String {
    let mut sample_counts: BTreeMap<&str, u64> = BTreeMap::new();
    // Skip an unterminated last line, which the app may still be writing.
    for stack in samples.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n')) {
        *sample_counts.entry(stack).or_default() += 1;
    }
    sample_counts.iter().map(|(stack, count)| format!("{stack} {count}\n")).collect()
}
