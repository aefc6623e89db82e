//! `fleetcap-worker`: the same as `fleetcap worker`, without the controller and the client.

mod allocator;

use std::{io::Write, process::ExitCode};

use clap::Parser;
use fleetcap_protocol::text::sanitize_text;

/// Runs fleetcap's captures on this host, and always reverts their changes
#[derive(Parser)]
#[command(name = "fleetcap-worker", version)]
struct WorkerCli {
    #[command(flatten)]
    worker: fleetcap_worker::Cli,
}

fn main() -> ExitCode {
    fleetcap_worker::run_internal().unwrap_or_else(|| match WorkerCli::try_parse() {
        Ok(cli) => cli.worker.run(),
        Err(error) if error.use_stderr() => {
            let _ = write!(std::io::stderr(), "{}", sanitize_text(&error.to_string()));
            ExitCode::from(2)
        }
        Err(help) => help.exit(),
    })
}
