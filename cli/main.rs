//! The client-only `fleetcap`, for machines that run neither a controller nor a worker.

fn main() -> std::process::ExitCode {
    fleetcap_cli::run()
}
