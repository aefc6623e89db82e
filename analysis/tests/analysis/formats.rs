//! Tests the identification of formats by content, and the JSON formats.

use fleetcap_analysis::{ExportFormat, Metric, analyse, list_format_names};

use crate::{
    corruption::fuzz_reader,
    output::{FOLDED_STACKS, export_to_bytes},
    readers::build_valid_file,
    support::{archive::*, *},
};

pub const CPU_PROFILE: &str = r#"{"nodes":[
{"id":1,"callFrame":{"functionName":"(root)","url":"","lineNumber":-1},"children":[2,3]},
{"id":2,"callFrame":{"functionName":"(idle)","url":"","lineNumber":-1}},
{"id":3,"callFrame":{"functionName":"","url":"file:///srv/app.js","lineNumber":6},"children":[4]},
{"id":4,"callFrame":{"functionName":"größe","url":"file:///srv/app.js","lineNumber":9}}],
"startTime":0,"endTime":6000,"samples":[4,4,2,3,2,4],"timeDeltas":[1000,1000,1000,1000,1000,1000]}"#;

pub const EVENTED_PROFILE: &str = r#"{"shared":{"frames":[{"name":"main"},{"name":"save"},{"name":"CPU_TIME"}]},
"profiles":[{"type":"evented","unit":"milliseconds","events":[
{"type":"O","frame":0,"at":0},{"type":"O","frame":1,"at":2},{"type":"O","frame":2,"at":2},
{"type":"C","frame":2,"at":9.5},{"type":"C","frame":1,"at":9.5},{"type":"C","frame":0,"at":10}]}]}"#;

fn get_analysis_error(name: &str, content: impl AsRef<[u8]>) -> String {
    analyse(&[TestDirectory::new().write_input(name, content)]).unwrap_err().to_string()
}

#[test]
fn profiles_are_identified_by_content_also_when_compressed() {
    // The other formats are fleetcap's own, and have fixed names.
    for format_name in list_format_names().into_iter().filter(|name| name.starts_with('.')) {
        let Some(content) = build_valid_file(format_name) else { continue };
        let expected_count = analyse_content(&format!("a{format_name}"), &content).events;
        let mut files = vec![
            ("data.bin", content.clone()),
            ("wrong.jfr", content.clone()),
            ("data.zip", encode_zip(&[("notes.txt", b"hello"), ("out/data", &content)])),
        ];
        files.extend((format_name != ".pprof").then(|| ("data.gz", encode_gzip(&content))));
        for (name, content) in files {
            let report = analyse_content(name, content);
            assert_eq!(
                (report.events, report.truncated),
                (expected_count, false),
                "{format_name} as {name}"
            );
        }
    }
}

#[test]
fn archive_with_several_profiles_says_which_was_read() {
    let archive = encode_zip(&[("web-1.folded", b"a;b 1\n"), ("web-2.folded", b"a;b 2\n")]);
    let report = analyse_content("all.zip", archive);
    assert_eq!(report.samples, 1);
    assert_any_contains(&report.notes, "only web-1.folded was read, of 2 .folded files");
}

#[test]
fn archive_that_expands_beyond_the_limit_is_rejected() {
    let archive = encode_zip(&[("a.etl", &encode_gzip(&vec![0; 1 << 20]).repeat(200))]);
    let error = get_analysis_error("a.etl.zip", archive);
    assert!(error.contains("MB, the limit for its size"), "{error}");
}

#[test]
fn unsupported_format_is_named_with_its_converter() {
    let files: [(&str, &[u8], &str); 4] = [
        ("cpu.out", b"PERFILE2\x68\0\0\0", "perf script -i"),
        ("a.prof", b"heap profile: 1: 2 [3: 4] @ heap/1048576\n", "go tool pprof -proto"),
        ("a.json", br#"{"traceEvents":[{"ph":"X","ts":1}]}"#, "a Chrome trace"),
        ("a.etl.7z", b"7z\xbc\xaf\x27\x1c", "7z x"),
    ];
    for (name, content, expected) in files {
        for content in [content.to_vec(), encode_gzip(content)] {
            let error = get_analysis_error(name, content);
            assert!(error.contains(expected), "{error}");
        }
    }
}

#[test]
fn cpu_profile_excludes_idle_samples_in_every_encoding() {
    let utf16 =
        "\u{feff}".encode_utf16().chain(CPU_PROFILE.encode_utf16()).flat_map(u16::to_le_bytes);
    let with_bom = format!("\u{feff}{}", CPU_PROFILE.replace('\n', "\r\n"));
    for content in [CPU_PROFILE.into(), utf16.collect(), with_bom.into_bytes()] {
        let report = analyse_content("a.json", content);
        assert_eq!(get_ranking(&report), [("größe", 3, 3), ("(anonymous) app.js:7", 1, 4)]);
        assert_eq!(report.samples, 6);
    }
    let report = analyse_content("a.cpuprofile", CPU_PROFILE.split_once("3,2,4]").unwrap().0);
    assert_eq!((report.samples, report.truncated), (3, true));
}

#[test]
fn cpuprofile_names_have_no_query_string_and_values_do_not_identify_the_format() {
    let profile = r#"{"nodes": [
        {"id": 1, "callFrame": {"functionName": "ph", "url": ""}, "children": [2]},
        {"id": 2, "callFrame": {"functionName": "", "url": "https://a/page?token=hunter2", "lineNumber": 0}}
    ], "startTime": 0, "endTime": 1000, "samples": [2], "timeDeltas": [1000]}"#;
    let report = analyse_content("profile.json", profile);
    assert_eq!(get_ranking(&report), [("(anonymous) page:1", 1, 1), ("ph", 0, 1)]);
    assert!(!serde_json::json!(report).to_string().contains("hunter2"));
}

#[test]
fn tar_archive_of_folded_stacks_is_named() {
    let mut archive = vec![0; 512];
    archive[..8].copy_from_slice(b"a.folded");
    archive[257..262].copy_from_slice(b"ustar");
    archive.extend(FOLDED_STACKS.as_bytes());
    assert!(get_analysis_error("a.tgz", encode_gzip(&archive)).contains("tar archive"));
}

#[test]
fn symbols_with_suffixes_and_msvc_symbols_are_demangled() {
    let report = analyse_content(
        "a.folded",
        "_ZN3foo3abcEv+0x12 3\n_ZN3foo3defEv_[k] 2\n?Run@Job@@QEAAXXZ 1\n",
    );
    assert_eq!(
        get_ranking(&report),
        [("foo::abc()", 3, 3), ("foo::def()", 2, 2), ("Job::Run", 1, 1)]
    );
}

#[test]
fn durations_keep_their_weights_in_a_pprof_export_that_is_compressed_again() {
    let (original, mut export) = (analyse_content("a.json", EVENTED_PROFILE), Vec::new());
    original.export(ExportFormat::Pprof, Metric::Custom, &mut export).unwrap();
    let report = analyse_content("a.pprof.gz", encode_gzip(&export));
    assert_eq!(get_ranking(&report), get_ranking(&original));
}

#[test]
fn speedscope_export_reads_back_unchanged() {
    let original = analyse_content("a.folded", FOLDED_STACKS);
    let report = analyse_content("a.json", export_to_bytes(&original, ExportFormat::Speedscope));
    assert_eq!(get_ranking(&report), get_ranking(&original));
}

#[test]
fn speedscope_times_are_not_cpu_time() {
    let report = analyse_content("a.json", EVENTED_PROFILE);
    assert_eq!(
        [Metric::Cpu, Metric::Custom].map(|metric| report.get_total(metric)),
        [0, 10_000_000]
    );
    assert_eq!(
        get_ranking(&report),
        [("save", 7_500_000, 7_500_000), ("main", 2_500_000, 10_000_000)]
    );
    assert_eq!([report.ranked_by_name, report.ranked_unit], ["time", "nanoseconds"]);
    let error = get_analysis_error(
        "a.json",
        EVENTED_PROFILE.replace(r#""O","frame":0"#, r#""C","frame":0"#),
    );
    assert!(error.contains("event 0, for frame 0, is out of order"), "{error}");
}

/// One sample of `main.wait` has the value 7, in a column named `name` with the unit `joules`.
fn encode_custom_profile(name: &str) -> Vec<u8> {
    let mut message = b"\x0a\x04\x08\x01\x10\x02\x12\x04\x08\x01\x10\x07".to_vec();
    message.extend(b"\x22\x06\x08\x01\x22\x02\x08\x01\x2a\x04\x08\x01\x10\x03");
    for text in ["", name, "joules", "main.wait"] {
        message.extend([&[0x32, text.len() as u8], text.as_bytes()].concat());
    }
    message
}

#[test]
fn unknown_pprof_sample_type_is_ranked_in_its_unit_and_not_mixed_with_another() {
    let directory = TestDirectory::new();
    let inputs = [("a", "energy"), ("b", "energy"), ("c", "heat")]
        .map(|(host, name)| directory.write_input(host, encode_custom_profile(name)));
    let report = analyse(&inputs).unwrap();
    assert_eq!(get_ranking(&report), [("main.wait", 14, 14)]);
    assert_any_contains(&report.notes, "heat (1)");
    assert!(
        report.render_text(5, usize::MAX).contains("100.0% of energy (14 joules of 14 joules)")
    );

    let mut bytes = Vec::new();
    report.export(ExportFormat::Pprof, Metric::Custom, &mut bytes).unwrap();
    let exported = analyse_content("a.pprof", bytes);
    let json = serde_json::to_value(&exported).unwrap();
    assert_eq!([&json["ranked_by"], &json["ranked_unit"]], ["energy", "joules"]);
}

#[test]
fn callee_ranks_before_its_caller_with_equal_self_weight() {
    let report = analyse_content("a.folded", "a;b;c 5\na;b 5\n");
    assert_eq!(get_ranking(&report), [("c", 5, 5), ("b", 5, 10), ("a", 0, 10)]);
    assert_eq!(report.hosts[0].hottest.as_deref(), Some("c"));
}

#[test]
fn unknown_frame_is_not_application_code() {
    let report = analyse_content("a.folded", "main;[unknown] 5\n");
    assert_eq!(report.functions[0].category, fleetcap_analysis::Category::Runtime);
}

#[test]
fn cpp_and_rust_names_are_demangled() {
    for (symbol, expected) in [
        ("_ZN4shop4Cart3addEid", "shop::Cart::add(int, double)"),
        ("_ZN4core3fmt5write17h0123456789abcdefE", "core::fmt::write"),
        ("_RNvCs1234_7mycrate3foo", "mycrate::foo"),
        ("shop::Cart$LT$T$GT$::add::h0123456789abcdef", "shop::Cart<T>::add"),
        ("_Zebra", "_Zebra"),
    ] {
        assert_eq!(
            get_ranking(&analyse_content("a.folded", format!("{symbol} 1\n"))),
            [(expected, 1, 1)]
        );
    }
}

#[test]
fn corrupt_json_or_archive_does_not_panic() {
    fuzz_reader("a.cpuprofile", &[CPU_PROFILE.into()], 100);
    fuzz_reader("a.speedscope.json", &[EVENTED_PROFILE.into()], 100);
    fuzz_reader("a.folded.zip", &[encode_zip(&[("a.folded", FOLDED_STACKS.as_bytes())])], 100);
}
