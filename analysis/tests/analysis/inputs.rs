//! Tests variants of the text formats, and invalid inputs.

use std::path::Path;

use fleetcap_analysis::{Error, analyse, is_supported_file};

use crate::support::{trace::encode_utf16, *};

pub const COUNTERS_CSV: &str = "\
time_ms,pid,cpu_seconds,rss_bytes,threads,handles,read_bytes,written_bytes
1000,7,10.0,100000000,4,20,,0
1000,0,500.0,,,,,
2000,7,10.5,150000000,5,20,,1000
";

pub const PERF_SCRIPT_TEXT: &str = "\
# captured on: a test
my app 7 [001] 1350.374495:    5025125 cpu-clock:
\t          2bcae0 std::vector<int>::push_back(int const&)+0x10 (/opt/app (deleted))
\t    7f18c9e70f00 [unknown] ([unknown])
\t           fe9d8 main+0x3e68 (/opt/app)

         python3  16657  1350.379494:    5025125 cpu-clock:  fb5b2 main+0xa42 (/opt/app)
         swapper      0  1350.379499:    5025125 cpu-clock:  ffffffff817ddc49 idle+0x1 \
                                    ([kernel.kallsyms])
my app 7 1350.4: PERF_RECORD_LOST lost 12
";

#[test]
fn folded_stacks_ignore_encoding_and_whitespace() {
    let unnormalized_text =
        "\u{feff}# a comment\r\n\r\n  main;a b;a b \t3  \r\nmain ; c 1\r\nmain;a b;a b 2.0";
    let mut utf16_bytes = encode_utf16(unnormalized_text);
    utf16_bytes.truncate(utf16_bytes.len() - 2);
    for content in [b"main;a b;a b 5\nmain;c 1\n".to_vec(), unnormalized_text.into(), utf16_bytes] {
        let report = analyse_content("Stacks.FOLDED", content);
        assert_eq!(get_ranking(&report), [("a b", 5, 5), ("c", 1, 1), ("main", 0, 6)]);
        assert_eq!((report.samples, report.truncated), (6, false));
        assert_any_contains(&report.notes, "too few");
    }
}

#[test]
fn python_frames_merge_across_line_numbers() {
    let report = analyse_content("a.folded", "work (app.py:3) 1\nwork (app.py:9) 2\n");
    assert_eq!(get_ranking(&report), [("work (app.py)", 3, 3)]);
}

#[test]
fn invalid_line_is_reported_and_skipped() {
    let report = analyse_content("a.folded", "a 1\nnonsense\nb -4\nb 2\n");
    assert_eq!(report.samples, 3);
    assert_any_contains(&report.notes, "malformed lines: 2, starting at line 2");
}

#[test]
fn perf_script_is_read_with_and_without_call_chains() {
    let report = analyse_content("a.perf.txt", PERF_SCRIPT_TEXT);
    let push_back = "std::vector<int>::push_back(int const&)";
    assert_eq!(get_ranking(&report), [(push_back, 1, 1), ("main", 1, 2), ("[unknown]", 0, 1)]);
    assert_eq!((report.samples, report.dropped_events), (3, 12));
}

#[test]
fn perf_header_truncated_before_its_event_is_not_a_sample() {
    let (complete_lines, _) = PERF_SCRIPT_TEXT.split_once("PERF_RECORD_LOST").unwrap();
    for last_field in ["", "PERF_REC", "5025125", "5025125 cpu-cl"] {
        let report = analyse_content("a.perf.txt", format!("{complete_lines}{last_field}"));
        assert_eq!((report.events, report.truncated), (3, true), "{last_field:?}");
    }
}

#[test]
fn counters_merge_across_overlapping_and_truncated_snapshots() {
    let directory = TestDirectory::new();
    let header = COUNTERS_CSV.lines().next().unwrap();
    let second_snapshot = format!(
        "{header}\n2000,7,10.5,150000000,5,20,,1000\n4000,7,13.5,300000000,9,20,,3000\n5000,7,1"
    );
    let files = [
        directory.write_input("1/counters.csv", COUNTERS_CSV),
        directory.write_input("2/counters.csv", second_snapshot),
    ];
    let report = analyse(&files.map(|file| assign_host("web-1", &file))).unwrap();

    let process = &report.counters[0];
    assert_eq!((process.pid, process.rows, report.counters[1].pid), (7, 3, 0));
    let cpu = process.cpu_cores.as_ref().unwrap();
    assert_eq!((cpu.mean, cpu.peak), (3.5 / 3.0, 1.5));
    assert!(process.read_bytes_per_second.is_none() && report.truncated);
    assert_any_contains(&report.findings, "grew from 100.0 MB to 300.0 MB");
}

#[test]
fn corrupt_file_is_error_only_if_sole_input() {
    let directory = TestDirectory::new();
    for name in [
        "bad.nettrace",
        "bad.folded",
        "bad.perf.txt",
        "bad.pprof",
        "bad.jfr",
        "counters.csv",
        "bad.doc",
    ] {
        let corrupt_input = directory.write_input(name, "this is no trace\n");
        let error = analyse(std::slice::from_ref(&corrupt_input)).unwrap_err();
        assert!(
            matches!(error, Error::Unreadable { .. }) && error.to_string().contains(name),
            "{error}"
        );

        let report =
            analyse(&[corrupt_input, directory.write_input("good.folded", "a 1\n")]).unwrap();
        assert_eq!((report.samples, report.hosts.len()), (1, 1));
        assert_any_contains(&report.notes, name);
    }
}

#[test]
fn missing_file_is_always_an_error() {
    let directory = TestDirectory::new();
    let inputs = [
        directory.write_input("good.folded", "a 1\n"),
        make_standalone_input(directory.path().join("gone.folded")),
    ];
    assert!(analyse(&inputs).unwrap_err().to_string().contains("gone.folded"));
    assert!(matches!(analyse(&[]), Err(Error::NoInput)));
}

#[test]
fn unsupported_format_note_names_external_viewer() {
    let files = [
        ("a.iTrace", "Visual Studio"),
        ("a.vsp", "VSPerfReport"),
        ("core.4711", "dotnet-dump"),
        ("a.pcap0", "Wireshark"),
    ];
    for (name, program) in files {
        assert!(!is_supported_file(Path::new(name)));
        assert_any_contains(&analyse_content(name, "").notes, program);
    }
}

#[test]
fn external_viewer_artifact_needs_no_local_file() {
    let report =
        analyse(&[assign_host("web-1", &make_standalone_input("/nowhere/web-1/1/a.vsp".into()))])
            .unwrap();
    assert_any_contains(&report.notes, ": web-1/1/a.vsp; open it with Visual Studio");
}

#[test]
fn snapshots_in_one_directory_share_a_host() {
    let directory = TestDirectory::new();
    let files =
        [1, 2].map(|n| directory.write_input(&format!("web-1/stacks-00{n}.folded"), "a 1\n"));
    let hosts = analyse(&files).unwrap().hosts;
    assert_eq!((hosts.len(), &*hosts[0].name, hosts[0].samples), (1, "web-1", 2));
}

#[test]
fn standalone_file_host_is_distinguishing_path_component() {
    for names in [["web-1.folded", "web-2.folded"], ["web-1/1/cpu.folded", "web-2/1/cpu.folded"]] {
        let directory = TestDirectory::new();
        let report = analyse(&names.map(|name| directory.write_input(name, "a 1\n"))).unwrap();
        assert_eq!(
            report.hosts.iter().map(|host| &host.name).collect::<Vec<_>>(),
            ["web-1", "web-2"]
        );
    }
}
