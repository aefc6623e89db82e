//! The contract that every reader in the format registry must satisfy.

use fleetcap_analysis::{Error, ExportFormat, analyse, list_format_names};

use crate::{
    dotnet::build_trace_with_all_events,
    inputs::{COUNTERS_CSV, PERF_SCRIPT_TEXT},
    jfr::record_jfr_file,
    output::{FOLDED_STACKS, export_to_bytes},
    support::{trace::Layout, *},
};

/// A file is truncated at each of this many first bytes, and at about as many later offsets.
const OFFSET_COUNT: usize = 200;

const OBSERVATIONS: &str = r#"{"type":"process","pid":7,"namespace_pid":1,"name":"shop"}
{"type":"usage","time_ms":1000,"pid":7,"cpu_ns":5}
{"type":"thread_dump","time_ms":1000,"pid":7,"threads":[{"id":1,"frames":[{"function":"main"}]}]}
{"type":"exit","time_ms":2000,"pid":7,"signal":11}
"#;

/// Returns a valid file, or `None` if the program that writes the format is not installed.
pub fn build_valid_file(format_name: &str) -> Option<Vec<u8>> {
    Some(match format_name {
        ".nettrace" => build_trace_with_all_events(Layout::DEFAULT),
        ".folded" => FOLDED_STACKS.into(),
        ".perf.txt" => PERF_SCRIPT_TEXT.into(),
        ".pprof" => {
            export_to_bytes(&analyse_content("a.folded", FOLDED_STACKS), ExportFormat::Pprof)
        }
        ".jfr" => record_jfr_file()?,
        ".etl" => crate::etl::build_trace_with_all_events(8, true),
        ".gcdump" => crate::heap::build_leaking_heap(3).encode_gcdump(1.0),
        ".cpuprofile" => crate::formats::CPU_PROFILE.into(),
        ".speedscope.json" => crate::formats::EVENTED_PROFILE.into(),
        "counters.csv" => COUNTERS_CSV.into(),
        "observations.jsonl" => OBSERVATIONS.into(),
        _ => panic!("build_valid_file has no case for the format {format_name}"),
    })
}

#[test]
fn every_reader_returns_partial_report_or_error_for_truncated_file() {
    let directory = TestDirectory::new();
    for format_name in list_format_names() {
        let Some(content) = build_valid_file(format_name) else { continue };
        let file_name = format!("web-1{format_name}");
        let complete_report = analyse(&[directory.write_input(&file_name, &content)]).unwrap();
        assert!(complete_report.events > 0, "{format_name}: the valid file has no events");

        let step = content.len().div_ceil(OFFSET_COUNT);
        let lengths = (0..content.len())
            .filter(|&length| length < OFFSET_COUNT || length.is_multiple_of(step));
        for length in lengths {
            let context = format!("{format_name} truncated to {length} bytes");
            match analyse(&[directory.write_input(&file_name, &content[..length])]) {
                Ok(report) => {
                    assert!(report.events <= complete_report.events, "{context}");
                    report.render_text(20, 80);
                }
                Err(error) => {
                    assert!(matches!(error, Error::Unreadable { .. }), "{context}: {error}")
                }
            }
        }
    }
}

#[test]
fn unsupported_format_error_lists_every_format() {
    let error =
        analyse(&[TestDirectory::new().write_input("a.unknown", "text")]).unwrap_err().to_string();
    let expected = "expected .nettrace, .folded, .perf.txt, .pprof, .jfr, .etl, .gcdump, .cpuprofile, \
         .speedscope.json, counters.csv or observations.jsonl";
    assert!(error.ends_with(expected), "{error}");
}
