//! `fleetcap internal windows`: runs a Windows collector, an APM preset, or a helper process.

use std::{ffi::OsString, io, process::ExitCode};

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::{
    capture::step_context::StepContext,
    collectors,
    iis::{apm, apm_preset::ApmPreset},
    os,
};

#[derive(Parser)]
#[command(bin_name = "fleetcap internal windows", no_binary_name = true)]
enum WindowsCommand {
    /// Run an APM preset's switch
    Apm { verb: apm::Subcommand, agent: ApmPreset, pool: String },
    /// Send Ctrl-C to a step's console
    Press {
        pid: u32,
        #[arg(long = "break")]
        ctrl_break: bool,
    },
    /// Wait until standard input closes, as a process for a profiler to attach to
    Idle,
    /// Run the step that `internal as` or a probe delegates
    Step,
}

/// Runs a subcommand. `args` contains the arguments after `internal windows`.
pub fn main(args: &[OsString]) -> ExitCode {
    /// Distinct from 1, with which a probe reports "off".
    const FAILURE_EXIT_CODE: i32 = 2;
    let code = run_subcommand(args).unwrap_or_else(|error| {
        eprintln!("{error:#}");
        FAILURE_EXIT_CODE
    });
    // An `ExitCode` has only 8 bits.
    std::process::exit(code)
}

fn run_subcommand(args: &[OsString]) -> Result<i32> {
    let registry = collectors::build_windows_registry();
    let matches = registry.add_subcommands(WindowsCommand::command()).get_matches_from(args);
    if matches.subcommand_name().is_some_and(WindowsCommand::has_subcommand) {
        WindowsCommand::from_arg_matches(&matches)?.run()
    } else {
        registry.run_selected(&StepContext::from_env(0)?, &matches)
    }
}

impl WindowsCommand {
    fn run(self) -> Result<i32> {
        match self {
            Self::Apm { verb, agent, pool } => return verb.run(agent, &pool),
            Self::Press { pid, ctrl_break } => os::send_console_event(pid, ctrl_break)?,
            Self::Idle => drop(io::copy(&mut io::stdin(), &mut io::sink())?),
            Self::Step => os::run_delegated_step()?,
        }
        Ok(0)
    }
}
