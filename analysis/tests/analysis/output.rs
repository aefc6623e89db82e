//! Tests the text and JSON reports, and the exports.

use fleetcap_analysis::{ExportFormat, Metric, Report, analyse};
use serde_json::{Value, json};

use crate::support::*;

pub const FOLDED_STACKS: &str = "main;serve;copy 300\nmain;serve;parse 500\nmain;tidy;parse 200\n";

pub fn export_to_bytes(report: &Report, format: ExportFormat) -> Vec<u8> {
    let mut bytes = Vec::new();
    report.export(format, Metric::Cpu, &mut bytes).unwrap();
    bytes
}

#[test]
fn json_has_documented_fields() {
    let report = serde_json::to_value(analyse_content("a.folded", FOLDED_STACKS)).unwrap();
    assert_eq!(
        report["functions"][0],
        json!({"name": "parse", "self": 700, "total": 700, "category": "application"})
    );
    let totals =
        ["events", "samples", "exceptions", "truncated", "outliers"].map(|key| &report[key]);
    assert_eq!(json!(totals), json!([1000, 1000, null, false, []]));
}

#[test]
fn text_fits_width_and_has_no_control_characters() {
    let long_stacks =
        format!("main;{}.End 500\nevil\u{1b}[2J\u{9b}\u{202e}\rname 900\n", "名前".repeat(60));
    let directory = TestDirectory::new();
    let text =
        analyse(&[assign_host("web\u{1b}]0;x", &directory.write_input("a.folded", long_stacks))])
            .unwrap()
            .render_text(2, 60);
    assert!(!text.contains(['\u{1b}', '\u{9b}', '\u{202e}', '\r']), "{text:?}");
    assert!(text.lines().all(|line| console::measure_text_width(line) <= 60), "{text}");
    assert!(text.contains("名前.End") && text.contains("and 1 more"), "{text}");
    assert!(text.find("Findings") < text.find("Hottest functions"));
}

#[test]
fn exports_round_trip() {
    let report = analyse_content("a.folded", FOLDED_STACKS);
    assert_eq!(export_to_bytes(&report, ExportFormat::Folded), FOLDED_STACKS.as_bytes());
    assert_eq!(
        analyse_content("a.pprof", export_to_bytes(&report, ExportFormat::Pprof)).functions,
        report.functions
    );

    let speedscope: Value =
        serde_json::from_slice(&export_to_bytes(&report, ExportFormat::Speedscope)).unwrap();
    let profile = &speedscope["profiles"][0];
    let names = profile["samples"][2].as_array().unwrap().iter();
    let names = names
        .map(|index| &speedscope["shared"]["frames"][index.as_u64().unwrap() as usize]["name"]);
    assert_eq!(json!(names.collect::<Vec<_>>()), json!(["main", "tidy", "parse"]));
    assert_eq!(
        (&profile["weights"], &profile["endValue"]),
        (&json!([300, 500, 200]), &json!(1000))
    );
}
