//! `fleetcap`: the client, the controller and the worker.

mod allocator;

fn main() -> std::process::ExitCode {
    fleetcap_cli::run()
}
