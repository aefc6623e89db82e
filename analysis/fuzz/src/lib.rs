//! Runs the analysis on a fuzzer's input.

use std::{fs, sync::Once};

use fleetcap_analysis::{Input, analyse};

/// Reads `content` as the file `file_name`, and checks the report if there is one.
pub fn analyse_content(file_name: &str, content: &[u8]) {
    static THREAD_POOL: Once = Once::new();
    // Other threads would make the coverage of an input vary between runs.
    THREAD_POOL.call_once(|| {
        rayon::ThreadPoolBuilder::new().num_threads(1).use_current_thread().build_global().unwrap();
    });
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join(file_name);
    fs::write(&path, content).unwrap();
    if let Ok(report) = analyse(&[Input { path, host: None, capture: None, truncated: false }]) {
        assert!(report.functions.iter().all(|function| function.self_weight <= function.total));
        assert!(!report.render_text(5, 80).contains(|c: char| c.is_control() && c != '\n'));
    }
}
