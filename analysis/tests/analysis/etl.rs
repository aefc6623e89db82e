//! Tests the reader of ETW traces. `scripts/check-traces` compares it with real ones.

use fleetcap_analysis::{
    ExportFormat, FindingKind, Input, Mark, Metric, Options, Report, Scope, Selection, Severity,
    TimeBound, analyse, analyse_with_options,
};

use crate::{
    corruption::fuzz_reader,
    support::{archive::encode_zip, etl::*, trace::*, *},
};

const IIS_GENERAL: u128 = 0xd42cf7ef_de92_473e_8b6c_621ea663113a;
const IIS_NOTIFICATION: u128 = 0x002e91e3_e7ae_44ab_8e07_99230ffa6ade;
const ASP_NET_REQUEST: u128 = 0x06a01367_79d3_4594_8eb3_c721603c4679;
const HTTP_SERVICE: u128 = 0xdd5ef90a_6398_47a4_ad34_4dcecdef795f;
pub const PDB_GUID: u128 = 0x0123_4567_89ab_cdef_0011_2233_4455_6677;

const KERNEL: u64 = 0xffff_f800_8000_0000;
const MSCORLIB: u64 = 0x2000_0000;
const MAIN: u64 = 0x1000_0000;
const PRICE: u64 = 0x1000_1000;
const SAVE: u64 = 0x1000_2000;

/// Starts a trace of a pool with the pid 40, and the threads 44 and 48.
fn start_trace(pointer_size: usize) -> EtlWriter {
    let mut trace = EtlWriter::new(pointer_size);
    trace.write_image(3, KERNEL, "ntoskrnl.exe", None);
    trace.write_thread(3);
    (trace.pid, trace.thread) = (40, 44);
    trace
}

/// The process, its threads and its code are known only from the closing rundown.
fn finish_trace(mut trace: EtlWriter, is_compressed: bool) -> Vec<u8> {
    trace.pid = 40;
    trace.write_process(4, "w3wp.exe", r#"w3wp.exe -ap "Shop Pool" -password hunter2"#);
    trace.write_image(4, MSCORLIB, "mscorlib.ni.dll", Some(("mscorlib.ni.pdb", PDB_GUID)));
    for thread in [44, 48] {
        trace.thread = thread;
        trace.write_thread(4);
    }
    for (address, name) in
        [(MAIN, "Shop.App.Main"), (PRICE, "Shop.Cart.Price"), (SAVE, "Shop.Cart.Save")]
    {
        trace.write_method(address, name);
    }
    trace.finish(is_compressed)
}

fn write_samples(trace: &mut EtlWriter) {
    // One key has two definitions, and the events alternate between processors.
    for (leaf, count) in [(PRICE, 30), (SAVE, 20)] {
        for index in 0..count {
            trace.processor = index % 3;
            let ticks = trace.write_sample(leaf);
            trace.write_stack(38, ticks, &[0x99]);
            trace.advance_clock(100);
        }
        trace.processor = 3;
        trace.write_key_definition(0x99, &[leaf + 1, MAIN + 1]);
    }
    // One user stack completes three kernel stacks.
    let ticks = [(); 3].map(|()| {
        let ticks = trace.write_sample(KERNEL);
        trace.write_stack(32, ticks, &[KERNEL, KERNEL + 9]);
        ticks
    });
    trace.write_stack(32, ticks[0], &[SAVE, MAIN]);
    trace.write_sample(MSCORLIB + 0x3010);
    trace.thread = 0;
    trace.write_sample(KERNEL);
    trace.thread = 44;
}

/// Thread 44 waits 70 ms for a lock that 48 holds, which is preempted and so is not blocked.
fn write_lock_wait(trace: &mut EtlWriter) {
    trace.write_manifest_event(CLR, 81, &[SAVE, MAIN], &[0; 3]);
    trace.write_context_switch(48, true);
    trace.advance_clock(70);
    let ticks = trace.write_kernel_event(5, 50, &encode_u32s([44, 0]));
    trace.write_stack(32, ticks, &[PRICE]);
    let ticks = trace.write_context_switch(44, false);
    trace.write_stack(32, ticks, &[SAVE, MAIN]);
    trace.write_manifest_event(CLR, 91, &[], &[0; 3]);
    trace.advance_clock(5);
    trace.write_context_switch(48, false);
    trace.write_context_switch(44, false);
}

fn write_runtime_events(trace: &mut EtlWriter) {
    for (flags, site) in [(0, PRICE), (4, MAIN)] {
        let names = [encode_utf16("System.FormatException"), encode_utf16("bad price")].concat();
        trace.write_manifest_event(
            CLR,
            80,
            &[],
            &[names, trace.encode_pointers(&[0]), encode_u32s([0, flags])].concat(),
        );
        trace.write_manifest_event(
            CLR,
            82,
            &[],
            &[encode_u32s([0, 1]), trace.encode_pointers(&[site])].concat(),
        );
    }
    let tick = [
        vec![0; 10],
        encode_u64s([106_000]),
        trace.encode_pointers(&[0]),
        encode_utf16("Shop.Order"),
    ];
    trace.write_manifest_event(CLR, 10, &[MSCORLIB, SAVE, MAIN], &tick.concat());
    trace.write_manifest_event(CLR, 9, &[], &encode_u32s([1, 0]));
    for _version in [1, 2] {
        trace.write_manifest_event(CLR, 1, &[], &encode_u32s([7, 1, 0, 0]));
    }
    trace.advance_clock(12);
    trace.write_manifest_event(CLR, 3, &[], &[]);
}

/// The request is queued for 3 ms, and spends `handler_ms` in an asynchronous module.
fn write_request(trace: &mut EtlWriter, id: u64, url: &str, handler_ms: u64, status: Option<u16>) {
    let context = encode_u64s([id, 0xbb67_790c_7184_3fb6]);
    trace.write_manifest_event(HTTP_SERVICE, 1, &[], &encode_u64s([id, 0]));
    trace.advance_clock(3);
    let start = [
        context.clone(),
        vec![0; 4],
        encode_utf16("Shop Pool"),
        vec![0; 16],
        encode_utf16(url),
        b"GET\0".into(),
    ];
    trace.write_classic_event(IIS_GENERAL, 1, &start.concat());
    trace.write_classic_event(
        ASP_NET_REQUEST,
        1,
        &[&[0; 8], &context[..], b"GET\0/rewritten\0\0"].concat(),
    );
    let module = [context.clone(), encode_utf16("Session"), encode_u32s([32, 0, 1, 0])].concat();
    trace.write_classic_event(IIS_NOTIFICATION, 1, &module);
    trace.write_classic_event(IIS_NOTIFICATION, 2, &module);
    trace.advance_clock(handler_ms);
    let Some(status) = status else { return };
    trace.write_classic_event(IIS_NOTIFICATION, 3, &module);
    trace.write_classic_event(ASP_NET_REQUEST, 2, &[&[0; 8], &context[..]].concat());
    trace.write_manifest_event(HTTP_SERVICE, 12, &[], &encode_u64s([id, status.into()]));
    trace.advance_clock(1);
    trace.write_classic_event(
        IIS_GENERAL,
        2,
        &[context, encode_u32s([0, 0, status.into()])].concat(),
    );
}

pub fn build_trace_with_all_events(pointer_size: usize, is_compressed: bool) -> Vec<u8> {
    let mut trace = start_trace(pointer_size);
    write_samples(&mut trace);
    trace.write_perfview_mark("deploy");
    trace.write_kernel_mark("warm");
    write_lock_wait(&mut trace);
    write_runtime_events(&mut trace);
    write_request(&mut trace, 1, "http://shop:80/hang", 0, None);
    write_request(&mut trace, 2, "http://shop:80/orders/17?token=hunter2", 200, Some(200));
    write_request(&mut trace, 3, "http://shop:80/orders/18", 20, Some(503));
    finish_trace(trace, is_compressed)
}

fn check_all_layouts(assert_report: impl Fn(Report)) {
    for (pointer_size, is_compressed) in [(8, true), (8, false), (4, true)] {
        assert_report(analyse_content(
            "a.etl",
            build_trace_with_all_events(pointer_size, is_compressed),
        ));
    }
}

/// Returns the folded stacks of `metric`, sorted, with weights divided by `unit`.
fn list_stacks(report: &Report, metric: Metric, unit: u64) -> Vec<String> {
    let mut bytes = Vec::new();
    report.export(ExportFormat::Folded, metric, &mut bytes).unwrap();
    let text = String::from_utf8(bytes).unwrap();
    let lines = text.lines().filter_map(|line| line.rsplit_once(' '));
    let mut lines: Vec<_> = lines
        .map(|(stack, weight)| format!("{stack} {}", weight.parse::<u64>().unwrap() / unit))
        .collect();
    lines.sort();
    lines
}

#[test]
fn samples_get_their_kernel_and_user_stacks() {
    check_all_layouts(|report| {
        let expected = [
            "Shop.App.Main;Shop.Cart.Price 30",
            "Shop.App.Main;Shop.Cart.Save 20",
            "Shop.App.Main;Shop.Cart.Save;[ntoskrnl.exe] 3",
            "[mscorlib.ni.dll] 1",
        ];
        assert_eq!(list_stacks(&report, Metric::Cpu, 1), expected);
        assert_eq!((report.samples, report.truncated), (54, false));
        assert_any_contains(&report.notes, "known for 4 samples, in ntoskrnl.exe, mscorlib.ni.dll");
        assert!(!report.notes.iter().any(|note| note.contains("wrapped")));
    });
}

#[test]
fn blocked_time_names_the_readying_thread_and_the_lock_holder() {
    check_all_layouts(|report| {
        let blocked = "Shop.App.Main;Shop.Cart.Save;[readied by thread 48 of Shop Pool] 70";
        assert_eq!(list_stacks(&report, Metric::OffCpu, 1_000_000), [blocked]);
        assert_eq!(
            list_stacks(&report, Metric::Contention, 1_000_000),
            ["Shop.App.Main;Shop.Cart.Save 70"]
        );
        assert_eq!(list_stacks(&report, Metric::LockHolders, 1_000_000), ["Shop.Cart.Price 70"]);
        assert_eq!(report.runtime.event_counts["context_switches"], 4);
    });
}

#[test]
fn runtime_events_are_attributed_to_their_sites() {
    check_all_layouts(|report| {
        assert_eq!(
            list_stacks(&report, Metric::Exceptions, 1),
            ["Shop.Cart.Price;System.FormatException 2"]
        );
        assert_any_contains(&report.notes, "includes 1 rethrow");
        assert_eq!(
            list_stacks(&report, Metric::Allocations, 1),
            ["Shop.App.Main;Shop.Cart.Save;[mscorlib.ni.dll];Shop.Order 106000"]
        );
        assert_eq!(report.allocation_sites[0].function, "Shop.Cart.Save");
        let gc = report.runtime.gc.unwrap();
        assert_eq!((gc.collections, gc.pauses, gc.total_pause_ms.round()), ([0, 1, 0], 1, 12.0));
    });
}

#[test]
fn request_in_three_layers_counts_once_with_its_slowest_module() {
    check_all_layouts(|report| {
        let routes = report.runtime.requests.iter();
        let routes: Vec<_> =
            routes.map(|route| (&*route.route, route.finished, route.unfinished)).collect();
        assert_eq!(routes, [("GET /orders/{id}", 2, 0), ("GET /hang", 0, 1)]);
        let details = &report.request_details;
        assert_eq!(details.status_codes, [(200, 1), (503, 1)].into());
        let requests = details.slowest_requests.iter().map(|slow| &slow.request);
        let requests: Vec<_> = requests
            .map(|request| (&*request.path, request.duration_ms as u64, request.status))
            .collect();
        assert_eq!(
            requests,
            [("/hang", 231, None), ("/orders/17", 204, Some(200)), ("/orders/18", 24, Some(503))]
        );
        let stage = details.slowest_requests[1].request.slowest_stage.as_ref().unwrap();
        assert_eq!(
            (&*stage.name, stage.duration_ms as u64),
            ("Session (AcquireRequestState)", 200)
        );
        let output = serde_json::to_string(&report).unwrap()
            + &report.render_html()
            + &decode_page_header(&report).to_string();
        assert!(output.contains("Shop Pool") && !output.contains("hunter2"));
    });
}

#[test]
fn time_range_selects_events_and_keeps_names_from_outside_it() {
    let directory = TestDirectory::new();
    let input = directory.write_input("a.etl", build_trace_with_all_events(8, true));
    let [from, to] = [2500, 3300].map(|ms| Some(TimeBound::UnixMs(BOOT_MS + ms)));
    let options = Options { scope: Scope { from, to, ..Scope::default() }, ..Options::default() };
    let report = analyse_with_options(&[input], &options).unwrap();
    let expected = ["Shop.App.Main;Shop.Cart.Price 5", "Shop.App.Main;Shop.Cart.Save 3"];
    assert_eq!(list_stacks(&report, Metric::Cpu, 1), expected);
    assert!(report.runtime.requests.is_empty());
}

#[test]
fn wait_that_outlasts_the_time_range_counts_within_it() {
    let (directory, mut trace) = (TestDirectory::new(), start_trace(8));
    write_lock_wait(&mut trace);
    let input = directory.write_input("a.etl", finish_trace(trace, true));
    let start_ms = analyse(std::slice::from_ref(&input)).unwrap().timeline.start_ms.unwrap();
    let [from, to] = [20, 50].map(|ms| Some(TimeBound::UnixMs(start_ms + ms)));
    let options = Options { scope: Scope { from, to, ..Scope::default() }, ..Options::default() };

    let report = analyse_with_options(&[input], &options).unwrap();

    assert!(
        (29..=31).contains(&(report.get_total(Metric::OffCpu) / 1_000_000)),
        "{}",
        report.get_total(Metric::OffCpu)
    );
}

#[test]
fn duration_of_a_capture_does_not_depend_on_the_names_of_its_traces() {
    let measure_seconds = |names: [&str; 2]| {
        let directory = TestDirectory::new();
        let inputs = [(names[0], 0), (names[1], 5000)].map(|(name, delay_ms)| {
            assign_host("web-1", &directory.write_input(name, build_trace_with_marks(delay_ms)))
        });
        analyse(&inputs).unwrap().hosts[0].seconds
    };
    assert_eq!(measure_seconds(["before.etl", "after.etl"]), measure_seconds(["1.etl", "2.etl"]));
}

#[test]
fn cached_response_without_content_ends_its_request() {
    let mut trace = start_trace(8);
    trace.write_manifest_event(HTTP_SERVICE, 1, &[], &encode_u64s([1, 0]));
    let target = [encode_u64s([0x70]), encode_u32s([4]), encode_utf16("http://shop:80/logo")];
    trace.write_manifest_event(HTTP_SERVICE, 2, &[], &target.concat());
    trace.advance_clock(2);
    trace.write_manifest_event(HTTP_SERVICE, 17, &[], &encode_u64s([0x70]));

    let report = serde_json::json!(analyse_content("a.etl", finish_trace(trace, true)));

    let request = &report["slowest_requests"][0];
    assert_eq!(
        (request["is_finished"].as_bool(), request["status"].as_u64()),
        (Some(true), Some(304))
    );
}

#[test]
fn reused_ids_and_addresses_are_resolved_by_time() {
    let mut trace = EtlWriter::new(8);
    (trace.pid, trace.thread, trace.lost_event_count) = (40, 44, 9);
    for (process, images) in [("first.exe", ["a.dll", "b.dll"]), ("second.exe", ["c.dll", "d.dll"])]
    {
        trace.write_process(1, process, "");
        trace.write_thread(1);
        for image in images {
            trace.write_image(10, MAIN, image, None);
            trace.write_sample(MAIN);
            trace.write_image(2, MAIN, image, None);
            trace.advance_clock(1000);
        }
    }
    trace.write_thread(4);
    let report = analyse_content("a.etl", trace.finish(false));
    assert_eq!(
        list_stacks(&report, Metric::Cpu, 1),
        ["[a.dll] 1", "[b.dll] 1", "[c.dll] 1", "[d.dll] 1"]
    );
    assert_eq!(report.dropped_events, 9);
    assert_any_contains(&report.notes, "The circular buffer of 1 trace wrapped");
}

/// Writes one sample per millisecond, with a leaf that `main` calls.
fn write_busy_period(trace: &mut EtlWriter, leaf: u64, sample_count: u64) {
    for _ in 0..sample_count {
        let ticks = trace.write_sample(leaf);
        trace.write_stack(32, ticks, &[leaf, MAIN]);
        trace.advance_clock(1);
    }
}

/// The trace starts after `delay_ms`. `Price` runs before the mark `deploy`, and `Save` after it.
fn build_trace_with_marks(delay_ms: u64) -> Vec<u8> {
    let mut trace = start_trace(8);
    trace.advance_clock(delay_ms);
    write_busy_period(&mut trace, PRICE, 300);
    trace.write_perfview_mark("fleetcap: deploy");
    write_busy_period(&mut trace, SAVE, 200);
    trace.write_kernel_mark("rollback");
    write_busy_period(&mut trace, PRICE, 100);
    finish_trace(trace, true)
}

fn list_marks(report: &Report) -> Vec<(&str, i64)> {
    report.timeline.marks.iter().map(|mark| (&*mark.text, mark.time_ms - BOOT_MS)).collect()
}

#[test]
fn marks_of_perfview_and_xperf_bound_a_time_range() {
    let directory = TestDirectory::new();
    let inputs = [directory.write_input("a.etl", build_trace_with_marks(0))];
    let analyse_between = |from, to| {
        let scope = Selection { on: None, from, to }.build_scope(Vec::new(), &[]);
        analyse_with_options(&inputs, &Options { scope, ..Options::default() })
    };

    let report = analyse_between(Some("deploy"), Some("rollback")).unwrap();

    assert_eq!(list_stacks(&report, Metric::Cpu, 1), ["Shop.App.Main;Shop.Cart.Save 200"]);
    assert_eq!(list_marks(&report), [("deploy", 300), ("rollback", 500)]);
    let error = analyse_between(Some("lunch"), None).unwrap_err().to_string();
    assert!(error.contains("the marks are: deploy, rollback"), "{error}");
}

#[test]
fn mark_of_several_hosts_or_of_the_job_is_listed_once() {
    let directory = TestDirectory::new();
    let inputs = [("a.etl", 0), ("b.etl", 40), ("c.etl", 60_000)]
        .map(|(name, delay_ms)| directory.write_input(name, build_trace_with_marks(delay_ms)));
    let marks = vec![Mark { time_ms: BOOT_MS + 290, text: "deploy".into() }];

    let report = analyse_with_options(&inputs, &Options { marks, ..Options::default() }).unwrap();

    assert_eq!(list_marks(&report), [("deploy", 290), ("rollback", 500), ("rollback", 60_500)]);
}

/// The pool uses a whole core for 3 s, of which `save_ms` are in `Save`.
fn write_host_trace(directory: &TestDirectory, host: &str, save_ms: u64) -> Input {
    let mut trace = start_trace(8);
    for _second in 0..3 {
        write_busy_period(&mut trace, PRICE, 1000 - save_ms / 3);
        write_busy_period(&mut trace, SAVE, save_ms / 3);
    }
    let archive = encode_zip(&[("PerfViewData.etl", &finish_trace(trace, true))]);
    directory.write_input(&format!("{host}.etl.zip"), archive)
}

#[test]
fn host_differs_from_its_peers_and_from_a_baseline() {
    let directory = TestDirectory::new();
    let inputs = [("web-1", 150), ("web-2", 180), ("web-3", 120), ("web-4", 2400)]
        .map(|(host, save_ms)| write_host_trace(&directory, host, save_ms));
    let assert_cpu_finding = |report: &Report| {
        let finding = &report.findings[0];
        assert!(finding.severity > Severity::Info, "{finding:?}");
        assert_eq!((finding.kind, &finding.hosts[..]), (FindingKind::Cpu, &["web-4".into()][..]));
        assert_eq!(finding.function.as_deref(), Some("Shop.Cart.Save"));
    };

    let report = analyse(&inputs).unwrap();
    let outliers: Vec<_> =
        report.outliers.iter().map(|outlier| (&*outlier.host, &*outlier.function)).collect();
    assert_eq!(outliers, [("web-4", "Shop.Cart.Save")]);
    assert_cpu_finding(&report);

    let baseline = analyse(&inputs[..3]).unwrap();
    assert_eq!(baseline.outliers, []);
    assert_cpu_finding(&analyse(&inputs[3..]).unwrap().compare_with_baseline(&baseline));
}

#[test]
fn work_of_the_recording_tool_is_counted_and_is_not_a_fault() {
    let analyse_program = |program: &str| {
        let directory = TestDirectory::new();
        let write_trace = |(index, leaf)| {
            let mut trace = start_trace(8);
            trace.write_process(3, program, "");
            write_busy_period(&mut trace, leaf, 3000);
            trace.write_method(PRICE, "Tool.Session.Record");
            trace.write_method(SAVE, "Tool.Session.Rundown");
            directory.write_input(&format!("web-{index}.etl"), trace.finish(true))
        };
        analyse(&[(1, PRICE), (2, PRICE), (3, PRICE), (4, SAVE)].map(write_trace)).unwrap()
    };

    assert!(analyse_program("Orders.exe").has_faults());
    let report = analyse_program("PerfView.exe");
    assert_eq!((report.samples, report.has_faults()), (12_000, false), "{:?}", report.findings);
}

#[test]
fn process_that_eventpipe_also_traced_counts_each_runtime_event_once() {
    let directory = TestDirectory::new();
    let eventpipe_trace = crate::dotnet::build_trace_with_all_events(Layout::DEFAULT);
    let [etw_input, eventpipe_input] = [
        directory.write_input("trace-001.etl", build_trace_with_all_events(8, true)),
        directory.write_input("pid-40.trace-001.nettrace", eventpipe_trace),
    ]
    .map(|input| assign_host("web-1", &input));
    let expected = analyse(std::slice::from_ref(&eventpipe_input)).unwrap();

    let report = analyse(&[etw_input, eventpipe_input]).unwrap();

    for metric in [Metric::Exceptions, Metric::Allocations, Metric::Contention] {
        assert_eq!(report.get_total(metric), expected.get_total(metric), "{metric:?}");
    }
    assert_eq!(report.runtime.requests.len(), expected.runtime.requests.len());
    assert_eq!(report.get_total(Metric::Cpu), 54);
}

pub fn build_framework_pdb(guid: u128) -> Vec<u8> {
    encode_pdb(
        guid,
        &[
            (0, "System.Other.Run()"),
            (0x10, "[COLD] System.DateTime.GetDatePart(Int32)"),
            (0x20, "System.Last.Run()"),
        ],
    )
}

fn has_framework_function(report: &Report) -> bool {
    report.functions.iter().any(|function| function.name == "System.DateTime.GetDatePart")
}

#[test]
fn pdb_is_selected_by_guid_from_the_archive_or_the_symbol_directory() {
    let trace = build_trace_with_all_events(8, true);
    let entry_name = |guid: u128| format!(r"symbols\mscorlib.ni.pdb\{guid:032x}1\mscorlib.ni.pdb");
    let other_pdb = encode_pdb(7, &[(0, "System.Wrong.Run()")]);
    let archive = encode_zip(&[
        (&entry_name(7), &other_pdb),
        (&entry_name(PDB_GUID), &build_framework_pdb(PDB_GUID)),
        (r"..\..\PerfViewData.etl", &trace),
    ]);
    assert!(has_framework_function(&analyse_content("web-1.etl.zip", archive)));

    let server_path = format!("mscorlib.ni.pdb/{PDB_GUID:032X}1/mscorlib.ni.pdb");
    for (path, guid) in
        [("mscorlib.ni.pdb", PDB_GUID), (&server_path, PDB_GUID), ("mscorlib.ni.pdb", 7)]
    {
        let directory = TestDirectory::new();
        directory.write_input(path, build_framework_pdb(guid));
        let options =
            Options { symbol_directory: Some(directory.path().into()), ..Options::default() };
        let report =
            analyse_with_options(&[directory.write_input("a.etl", &trace)], &options).unwrap();
        assert_eq!(has_framework_function(&report), guid == PDB_GUID, "{path}");
    }
}

#[test]
fn truncated_trace_keeps_its_complete_events() {
    let trace = build_trace_with_all_events(8, false);
    let complete_count = analyse_content("a.etl", &trace).events;
    let report = analyse_content("a.etl", &trace[..trace.len() - 20]);
    assert_eq!((report.events, report.truncated), (complete_count - 1, true));

    let archive = encode_zip(&[("a.etl", &trace)]);
    let report = analyse_content("a.etl.zip", &archive[..archive.len() * 3 / 4]);
    assert!((10..complete_count).contains(&report.events), "{}", report.events);
    assert_any_contains(&report.notes, "a.etl.zip; all complete events are counted");
}

#[test]
fn xpress_decodes_the_examples_of_its_specification_and_random_data() {
    let decode = |input: &[u8], size| {
        let mut output = Vec::new();
        fleetcap_etl::decompress_xpress(input, size, &mut output);
        output
    };
    let alphabet = b"abcdefghijklmnopqrstuvwxyz";
    assert_eq!(decode(&[b"\x3f\0\0\0", &alphabet[..]].concat(), 26), alphabet);
    assert_eq!(decode(b"\xff\xff\xff\x1fabc\x17\0\x0f\xff\x26\x01", 300), b"abc".repeat(100));

    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..100 {
        let mut data = Vec::new();
        for _ in 0..random.usize(..30) {
            let word: Vec<_> = (0..random.usize(1..50)).map(|_| random.u8(..8)).collect();
            data.extend(word.repeat(if random.u8(..200) == 0 { 3000 } else { random.usize(1..9) }));
        }
        let compressed = compress_xpress(&data);
        assert_eq!(decode(&compressed, data.len()), data);
        assert!(
            data.starts_with(&decode(&compressed[..random.usize(..compressed.len())], data.len()))
        );
    }
}

#[test]
fn corrupt_trace_or_pdb_does_not_panic() {
    fuzz_reader(
        "a.etl",
        &[true, false].map(|is_compressed| build_trace_with_all_events(8, is_compressed)),
        100,
    );

    let directory = TestDirectory::new();
    let inputs = [directory.write_input("a.etl", build_trace_with_all_events(8, false))];
    let options = Options { symbol_directory: Some(directory.path().into()), ..Options::default() };
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..200 {
        let mut pdb = build_framework_pdb(PDB_GUID);
        for _ in 0..3 {
            pdb[random.usize(..8) * 512 + random.usize(..128)] = random.u8(..);
        }
        directory.write_input("mscorlib.ni.pdb", pdb);
        assert_eq!(analyse_with_options(&inputs, &options).unwrap().samples, 54);
    }
    assert!(!has_framework_function(&analyse(&inputs).unwrap()));
}
