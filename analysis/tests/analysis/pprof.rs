//! Tests each kind of pprof profile, and small files that expand to huge stacks or names.

use std::io::Write;

use flate2::{Compression, write::GzEncoder};
use fleetcap_analysis::{ExportFormat, Metric, Options, TimeBound, analyse, analyse_with_options};
use fleetcap_pprof::{Frame, Label, Mapping, ProfileHeader, ProfileWriter};

use crate::support::*;

const GO_SOURCE: &str = r#"package main
import ("os"; "runtime"; "runtime/pprof"; "sync"; "time")
func contend(duration time.Duration) {
    var mutex sync.Mutex
    done := make(chan bool)
    mutex.Lock()
    go func() { mutex.Lock(); done <- true }()
    time.Sleep(duration)
    mutex.Unlock()
    <-done
}
func write(kind, name string) { file, _ := os.Create(name); pprof.Lookup(kind).WriteTo(file, 0) }
func main() {
    runtime.SetMutexProfileFraction(1)
    runtime.SetBlockProfileRate(1)
    contend(600 * time.Millisecond)
    write("mutex", "first.pprof")
    contend(300 * time.Millisecond)
    write("mutex", "last.pprof")
    write("block", "block.pprof")
}"#;

#[test]
fn lock_wait_delta_matches_go_tool() {
    let Some(go) = find_program("go") else { return };
    let directory = TestDirectory::new();
    directory.write_input("main.go", GO_SOURCE);
    directory.run_program(&go, &["run", "main.go"]);
    let table = directory.run_program(
        &go,
        &["tool", "pprof", "-top", "-unit=ns", "-base=first.pprof", "last.pprof"],
    );
    let total = table.split_once("ns total").unwrap().0.rsplit(' ').next().unwrap();
    let files = ["last.pprof", "block.pprof", "first.pprof"]
        .map(|name| assign_host("web-1", &make_standalone_input(directory.path().join(name))));

    let report = analyse(&files).unwrap();

    assert_eq!(report.get_total(Metric::LockHolders).to_string(), total);
    let without_block_profile = analyse(&[files[0].clone(), files[2].clone()]).unwrap();
    assert_eq!(without_block_profile.get_total(Metric::Contention).to_string(), total);
    // The block profile has both lock waits, and the waits on the channel.
    assert!(report.get_total(Metric::Contention) > report.get_total(Metric::LockHolders));
    assert!(report.get_total(Metric::OffCpu) > 0);
    assert_any_contains(
        &analyse(&files[..1]).unwrap().notes,
        "count from the start of the process",
    );
}

#[test]
fn real_profiles_are_ranked_by_sample_type() {
    let Some(directory) = find_shared_trace("profiles") else { return };
    for (name, sample_count, metric, hottest) in [
        ("sample.cpu", 176, Metric::Cpu, Some("runtime.mapiternext")),
        ("single-stack.pb.gz", 1, Metric::Cpu, Some("runtime.futex")),
        ("fgprof.pb.gz", 208_335, Metric::ThreadTime, None),
    ] {
        let report = analyse(&[make_standalone_input(directory.join(name))]).unwrap();
        assert_eq!(
            (report.samples, report.ranked_samples, report.ranked_by),
            (sample_count, sample_count, metric)
        );
        assert!(hottest.is_none_or(|hottest| report.functions[0].name == hottest), "{name}");
    }
}

fn encode_varint(number: usize) -> Vec<u8> {
    match number {
        ..128 => vec![number as u8],
        _ => [vec![number as u8 | 128], encode_varint(number >> 7)].concat(),
    }
}

fn encode_number(field: u8, number: usize) -> Vec<u8> {
    [vec![field << 3], encode_varint(number)].concat()
}

fn encode_message(field: u8, parts: &[Vec<u8>]) -> Vec<u8> {
    let body = parts.concat();
    [vec![field << 3 | 2], encode_varint(body.len()), body].concat()
}

/// Builds a gzipped profile with one sample for each name: the name calls `shared` `depth` times.
fn build_profile(names: &[String], depth: usize) -> Vec<u8> {
    let mut parts = vec![encode_message(1, &[encode_number(1, 1), encode_number(2, 2)])];
    let strings =
        ["", "samples", "count", "shared"].into_iter().chain(names.iter().map(String::as_str));
    parts.extend(strings.map(|text| encode_message(6, &[text.into()])));
    for id in 3..names.len() + 4 {
        let line = encode_message(4, &[encode_number(1, id)]);
        parts.push(encode_message(
            4,
            &[encode_number(1, id), line.repeat(if id == 3 { depth } else { 1 })],
        ));
        parts.push(encode_message(5, &[encode_number(1, id), encode_number(2, id)]));
        let sample_count = usize::from(id > 3);
        parts.push(encode_message(
            2,
            &[encode_number(1, 3), encode_number(1, id), encode_number(2, sample_count)],
        ));
    }
    let mut compressed = GzEncoder::new(Vec::new(), Compression::default());
    compressed.write_all(&parts.concat()).unwrap();
    compressed.finish().unwrap()
}

#[test]
fn stack_and_name_expansion_is_memory_bounded() {
    let names: Vec<_> = (0..1000).map(|index| format!("f{index}")).collect();
    let report = analyse_content("a.pprof", build_profile(&names, 4000));
    assert!(
        report.truncated && report.get_memory_size() < 110 << 20,
        "{} bytes",
        report.get_memory_size()
    );
    assert_any_contains(&report.notes, "bytes of input");

    let names: Vec<_> = (0..3000).map(|index| format!("{index:<<4000}")).collect();
    assert_any_contains(
        &analyse_content("a.pprof", build_profile(&names, 1)).notes,
        "its names need more",
    );

    let report = analyse_content("a.pprof", build_profile(&["<".repeat(1 << 20)], 1));
    assert!(report.samples == 1 && report.render_html().len() < 200_000);
}

/// Builds a heap profile with one sample, taken `time_seconds` after the Unix epoch.
fn build_heap_profile(time_seconds: usize, object_count: usize, byte_count: usize) -> Vec<u8> {
    let mut parts = vec![
        encode_message(1, &[encode_number(1, 1), encode_number(2, 2)]),
        encode_message(1, &[encode_number(1, 3), encode_number(2, 4)]),
        encode_message(2, &[encode_number(2, object_count), encode_number(2, byte_count)]),
        encode_number(9, time_seconds * 1_000_000_000),
    ];
    let strings = ["", "inuse_objects", "count", "inuse_space", "bytes"];
    parts.extend(strings.map(|text| encode_message(6, &[text.into()])));
    parts.concat()
}

#[test]
fn heap_finding_reports_decrease_in_object_count() {
    let directory = TestDirectory::new();
    let inputs = [
        directory.write_input("1.pprof", build_heap_profile(1, 25, 100)),
        directory.write_input("2.pprof", build_heap_profile(2, 10, 600)),
    ];

    let report = analyse(&inputs.map(|input| assign_host("web-1", &input))).unwrap();

    assert_any_contains(&report.findings, "grew most: by 500 B, although it has 15 objects fewer.");
}

const KERNEL_START_MS: i64 = 1_800_000_000_000;

/// Builds two seconds of kernel samples. Process 7 has two threads, and process 9 has one.
fn build_kernel_profile() -> Vec<u8> {
    let cpu_type = ("cpu", "nanoseconds");
    let header = ProfileHeader {
        sample_types: &[
            ("samples", "count"),
            cpu_type,
            ("off-cpu", "nanoseconds"),
            ("page-faults", "bytes"),
        ],
        period_type: Some(cpu_type),
        period: 10_000_000,
        time_ns: KERNEL_START_MS * 1_000_000,
        duration_ns: 2_000_000_000,
        comments: &["sampler=kernel", "lost_samples=5"],
        ..ProfileHeader::default()
    };
    let mut writer = ProfileWriter::new(Vec::new(), &header);
    let [serve, handler] = ["serve", "net/http/pprof.Index"].map(|function| {
        writer.intern_frame(Frame { function, source_file: "", module: "/opt/shop" })
    });
    let library = writer.intern_mapping(&Mapping { path: "/lib/libz.so.1", ..Mapping::default() });
    let unnamed = writer.intern_address(library, 0x1234);
    for (pid, process, tid, second, stack, count) in [
        (7, "shop", 1, 0, vec![unnamed, serve], 30),
        (7, "shop", 2, 1, vec![serve], 20),
        (7, "shop", 2, 1, vec![handler], 4),
        (9, "cron", 1, 1, vec![serve], 10),
    ] {
        let labels = [
            Label::Number { key: "pid", value: pid, unit: "" },
            Label::Text { key: "process", value: process },
            Label::Number { key: "tid", value: tid, unit: "" },
            Label::Text { key: "thread", value: "worker" },
            Label::Number {
                key: "time",
                value: KERNEL_START_MS + second * 1000,
                unit: "milliseconds",
            },
        ];
        writer.write_sample(stack, &[count, count * 10_000_000, 100, 4096], &labels).unwrap();
    }
    writer.finish().unwrap()
}

#[test]
fn kernel_profile_is_split_by_process_thread_and_time() {
    let directory = TestDirectory::new();
    let inputs = [directory.write_input("web-1.pprof", build_kernel_profile())];

    let report = analyse(&inputs).unwrap();

    assert_eq!(get_ranking(&report), [("[libz.so.1]", 30, 30), ("serve", 30, 60)]);
    assert_eq!(
        [Metric::OffCpu, Metric::PageFaults].map(|metric| report.get_total(metric)),
        [300, 3 * 4096]
    );
    assert_eq!(report.dropped_events, 5);
    assert_any_contains(&report.notes, "Skipped 4 samples of the profiler's own work");
    assert_eq!(
        list_thread_times(&report),
        [
            ("web-1 / shop (pid 7) / worker (tid 1)".to_owned(), 300_000_000),
            ("web-1 / shop (pid 7) / worker (tid 2)".to_owned(), 200_000_000),
            ("web-1 / cron (pid 9) / worker (tid 1)".to_owned(), 100_000_000),
        ]
    );
    let mut options = Options::default();
    options.scope.from = Some(TimeBound::AfterStart(std::time::Duration::from_secs(1)));
    assert_eq!(get_ranking(&analyse_with_options(&inputs, &options).unwrap()), [("serve", 30, 30)]);
}

#[test]
fn off_cpu_export_has_a_profile_for_each_thread() {
    let (report, mut json) = (analyse_content("web-1.pprof", build_kernel_profile()), Vec::new());

    report.export(ExportFormat::Speedscope, Metric::OffCpu, &mut json).unwrap();

    let json: serde_json::Value = serde_json::from_slice(&json).unwrap();
    let profiles = json["profiles"].as_array().unwrap().iter();
    let totals: Vec<_> = profiles.map(|profile| (&profile["name"], &profile["endValue"])).collect();
    let expected = serde_json::json!([
        ["web-1 / shop (pid 7) / worker (tid 1)", 100],
        ["web-1 / shop (pid 7) / worker (tid 2)", 100],
        ["web-1 / cron (pid 9) / worker (tid 1)", 100],
    ]);
    assert_eq!(serde_json::json!(totals), expected);
}

#[test]
fn go_tool_reads_units_period_and_labels_of_export() {
    let Some(go) = find_program("go") else { return };
    let directory = TestDirectory::new();
    let report = analyse_content("web-1.pprof", build_kernel_profile());
    directory
        .write_input("export.pprof", crate::output::export_to_bytes(&report, ExportFormat::Pprof));
    let run_tool = |arguments: &[&str]| {
        directory.run_program(&go, &[&["tool", "pprof"], arguments, &["export.pprof"]].concat())
    };

    fleetcap_test_support::assert_contains_all(
        run_tool(&["-raw"]),
        &[
            "PeriodType: cpu nanoseconds",
            "Period: 10000000",
            "host:[web-1]",
            "thread:[worker]",
            "tid:[2]",
            "/lib/libz.so.1",
        ],
    );
    fleetcap_test_support::assert_contains_all(
        run_tool(&["-top", "-tagfocus=process=shop"]),
        &["Duration: 2s, Total samples = 600ms", "accounting for 500ms"],
    );
}
