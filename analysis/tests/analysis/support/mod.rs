pub mod archive;
pub mod etl;
pub mod fleets;
pub mod heap;
pub mod trace;

use std::{
    io::Read,
    path::{Path, PathBuf},
    process::Command,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use fleetcap_analysis::{ExportFormat, Input, Metric, Report, analyse};
pub use fleetcap_test_support::{find_cached_path, find_program};

pub struct TestDirectory(tempfile::TempDir);

impl TestDirectory {
    pub fn new() -> TestDirectory {
        TestDirectory(tempfile::tempdir().unwrap())
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// Writes a file, and returns it as an input that belongs to no host or capture.
    pub fn write_input(&self, name: &str, content: impl AsRef<[u8]>) -> Input {
        let path = self.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(&path, content).unwrap();
        make_standalone_input(path)
    }

    /// Runs `program` in this directory, and returns its stdout.
    pub fn run_program(&self, program: &Path, arguments: &[&str]) -> String {
        let mut command = Command::new(program);
        let command = command.args(arguments).current_dir(self.path()).env("HOME", self.path());
        let output = command.output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }
}

pub fn make_standalone_input(path: PathBuf) -> Input {
    Input { path, host: None, capture: None, truncated: false }
}

pub fn assign_host(host: &str, input: &Input) -> Input {
    Input { host: Some(host.into()), capture: Some("capture".into()), ..input.clone() }
}

pub fn analyse_content(name: &str, content: impl AsRef<[u8]>) -> Report {
    analyse(&[TestDirectory::new().write_input(name, content)]).unwrap()
}

/// Returns the name, self weight and total weight of each function, in rank order.
pub fn get_ranking(report: &Report) -> Vec<(&str, u64, u64)> {
    let functions = report.functions.iter();
    functions
        .map(|function| (function.name.as_str(), function.self_weight, function.total))
        .collect()
}

/// Returns the name and the total of each profile in the speedscope export.
pub fn list_thread_times(report: &Report) -> Vec<(String, u64)> {
    let mut json = Vec::new();
    report.export(ExportFormat::Speedscope, Metric::Cpu, &mut json).unwrap();
    let json: serde_json::Value = serde_json::from_slice(&json).unwrap();
    let describe_profile = |profile: &serde_json::Value| {
        assert_eq!(profile["unit"], "nanoseconds");
        (profile["name"].as_str().unwrap().to_owned(), profile["endValue"].as_u64().unwrap())
    };
    json["profiles"].as_array().unwrap().iter().map(describe_profile).collect()
}

/// Returns the JSON header of the data in the report's HTML page.
pub fn decode_page_header(report: &Report) -> serde_json::Value {
    let page = report.render_html();
    let base64 = page.split_once(r#"id="payload">"#).unwrap().1.split_once('<').unwrap().0;
    let (compressed, mut payload) = (BASE64_STANDARD.decode(base64).unwrap(), Vec::new());
    flate2::read::ZlibDecoder::new(&compressed[..]).read_to_end(&mut payload).unwrap();
    let (length, rest) = payload.split_first_chunk().unwrap();
    serde_json::from_slice(&rest[..u32::from_le_bytes(*length) as usize]).unwrap()
}

#[track_caller]
pub fn assert_any_contains(messages: &[impl ToString + std::fmt::Debug], expected: &str) {
    assert!(
        messages.iter().any(|message| message.to_string().contains(expected)),
        "no {expected:?} in {messages:#?}"
    );
}

/// Finds a third-party trace in the `shared` directory beside the repository, or skips the test.
pub fn find_shared_trace(name: &str) -> Option<PathBuf> {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared/traces").join(name);
    path.exists().then_some(path).or_else(|| fleetcap_test_support::skip_test("../shared/traces"))
}
