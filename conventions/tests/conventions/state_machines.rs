//! The state machines read no clock and do no I/O, which is what lets the simulation run them.

use crate::source::read_rust_files;

const STATE_MACHINES: [&str; 7] = [
    "controller/src/engine/core",
    "controller/src/engine/step.rs",
    "worker/src/agent/core",
    "worker/src/agent/reconcile.rs",
    "worker/src/agent/switches.rs",
    "worker/src/capture/lifecycle",
    "worker/src/capture/supervisor.rs",
];
const FORBIDDEN_TEXT: [&str; 9] = [
    "::now(",
    "::now)",
    ".elapsed(",
    "Instant",
    "SystemTime",
    "tokio::",
    "fs::",
    "std::process",
    "fastrand::",
];

#[test]
fn state_machines_read_no_clock_and_do_no_io() {
    for file in read_rust_files(&STATE_MACHINES) {
        for line in file.text.lines().filter(|line| !line.trim_start().starts_with("//")) {
            let is_forbidden = FORBIDDEN_TEXT.iter().any(|text| {
                let mut positions = line.match_indices(text).map(|(index, _)| index);
                positions.any(|index| {
                    !text.starts_with(char::is_alphabetic)
                        || !line[..index].ends_with(char::is_alphanumeric)
                })
            });
            assert!(!is_forbidden, "{}: pass this in as an argument: {line}", file.path.display());
        }
    }
}
