//! Tests the aggregation of .NET runtime events, with both pointer sizes.

use fleetcap_analysis::{CallSite, Report, analyse};

use crate::support::{trace::*, *};

/// Builds a trace with every supported event type.
pub fn build_trace_with_all_events(layout: Layout) -> Vec<u8> {
    let mut trace = TraceWriter::new(layout, 7, 0);
    write_allocation(&mut trace, "App.Cache", "App.Order", 0x1010);
    write_allocation(&mut trace, "App.Parse", "System.Byte[]", 0x5000);
    write_allocation(&mut trace, "App.Parse", "System.String", 0x1020);
    write_collection(&mut trace, 1, 0, &[(0x1000, 0x9000, 0x100)], 0);
    // The survivors have been promoted, so this generation 0 collection does not affect them.
    write_collection(&mut trace, 2, 0, &[(0x7000, 0x7000, 8)], 0);
    write_collection(&mut trace, 3, 2, &[(0x9010, 0x9010, 8)], 10);
    write_collection(&mut trace, 4, 2, &[(0x9010, 0xa000, 8)], 25);

    // A suspension by the sampler is not a GC pause.
    trace.thread = 9;
    trace.write_event(RUNTIME_PROVIDER, 9, &[], &encode_u32s([0, 0]));
    trace.now_us += 400_000;
    trace.write_event(RUNTIME_PROVIDER, 3, &[], &[]);
    trace.write_sample(&["App.Main"], true);

    trace.write_event(
        RUNTIME_PROVIDER,
        81,
        &["App.Stock", "System.Threading.Monitor.Enter"],
        &[0; 3],
    );
    trace.now_us += 30_000;
    trace.write_event(RUNTIME_PROVIDER, 91, &[], &[0; 11]);
    for (threads, reason) in [(5, 3), (6, 6)] {
        trace.write_event(
            RUNTIME_PROVIDER,
            55,
            &[],
            &[encode_u64s([0]), encode_u32s([threads, reason])].concat(),
        );
    }
    trace.write_exception(&["App.Pay"], "App.Declined");

    // The end of a request is written first, by another thread.
    let start = trace.now_us;
    (trace.activity, trace.thread, trace.now_us) = (1, 2, start + 900_000);
    trace.write_event(ASP_NET_PROVIDER, 4, &[], &[]);
    for (activity, path) in [(1, "/orders/17"), (2, "/orders/0c9a1b2e-77aa")] {
        (trace.activity, trace.thread, trace.now_us) = (activity, 3, start);
        trace.write_event(
            ASP_NET_PROVIDER,
            3,
            &[],
            &[encode_utf16("GET"), encode_utf16(path)].concat(),
        );
    }
    trace.finish(8)
}

fn write_allocation(trace: &mut TraceWriter, function: &str, type_name: &str, address: u64) {
    let amounts =
        [encode_u32s([100_000, 0]), vec![0; 2], encode_u64s([100_000]), trace.encode_pointer(1)];
    let object = [encode_utf16(type_name), encode_u32s([0]), trace.encode_pointer(address)];
    trace.write_event(
        RUNTIME_PROVIDER,
        10,
        &[function],
        &[amounts.concat(), object.concat()].concat(),
    );
}

/// Writes a collection with a 20 ms pause, and a heap walk if `order_count` is not zero.
fn write_collection(
    trace: &mut TraceWriter,
    number: u32,
    generation: u32,
    moved_ranges: &[(u64, u64, u64)],
    order_count: u32,
) {
    let encode_bulk_header = |count| [encode_u32s([0, count]), vec![0; 2]].concat();
    trace.write_event(RUNTIME_PROVIDER, 9, &[], &encode_u32s([1, 0]));
    trace.write_event(RUNTIME_PROVIDER, 1, &[], &encode_u32s([number, generation, 0, 0]));
    for &(from, to, length) in moved_ranges {
        let range = [
            encode_bulk_header(1),
            trace.encode_pointer(from),
            trace.encode_pointer(to),
            encode_u64s([length]),
        ];
        trace.write_event(RUNTIME_PROVIDER, 22, &[], &range.concat());
    }
    if order_count > 0 {
        let object = [trace.encode_pointer(0), encode_u64s([80, 77, 0])].concat();
        trace.write_event(
            RUNTIME_PROVIDER,
            18,
            &[],
            &[encode_bulk_header(order_count), object.repeat(order_count as usize)].concat(),
        );
        let name = [
            encode_u32s([1]),
            vec![0; 2],
            encode_u64s([77]),
            vec![0; 17],
            encode_utf16("App.Order"),
            encode_u32s([0]),
        ];
        trace.write_event(RUNTIME_PROVIDER, 15, &[], &name.concat());
    }
    trace.now_us += 20_000;
    trace.write_event(RUNTIME_PROVIDER, 2, &[], &encode_u32s([number, generation]));
    trace.write_event(RUNTIME_PROVIDER, 3, &[], &[]);
}

fn check_all_layouts(assert_report: impl Fn(Report)) {
    Layout::all().for_each(|layout| {
        assert_report(analyse_content("a.nettrace", build_trace_with_all_events(layout)))
    });
}

fn summarize_sites(sites: &[CallSite]) -> Vec<(Option<&str>, &str, u64)> {
    sites.iter().map(|site| (site.type_name.as_deref(), &*site.function, site.amount)).collect()
}

#[test]
fn objects_are_tracked_through_collections_of_their_generation() {
    check_all_layouts(|report| {
        assert_eq!(report.allocation_sites.len(), 3);
        assert_eq!(
            summarize_sites(&report.retained_sites),
            [(Some("App.Order"), "App.Cache", 100_000)]
        );
        let lifetimes = report.runtime.lifetimes.iter();
        let lifetimes: Vec<_> = lifetimes
            .map(|row| (&*row.type_name, row.died_young, row.died_later, row.alive))
            .collect();
        assert_eq!(
            lifetimes,
            [("App.Order", 0, 0, 1), ("System.String", 0, 1, 0), ("System.Byte[]", 1, 0, 0)]
        );
    });
}

#[test]
fn heap_uses_last_snapshot_and_growth_since_first() {
    check_all_layouts(|report| {
        let heap = &report.runtime.heap[0];
        assert_eq!((&*heap.type_name, heap.objects, heap.bytes), ("App.Order", 25, 2000));
        assert_eq!((heap.objects_growth, heap.bytes_growth), (15, 1200));
        assert_any_contains(&report.findings, "App.Order grew most");
    });
}

#[test]
fn only_gc_suspensions_count_as_pauses() {
    check_all_layouts(|report| {
        let gc = report.runtime.gc.unwrap();
        assert_eq!((gc.collections, gc.pauses, gc.total_pause_ms.round()), ([2, 0, 2], 4, 80.0));
    });
}

#[test]
fn lock_waits_starvation_and_slow_requests_are_reported() {
    check_all_layouts(|report| {
        assert_any_contains(&report.findings, "waited 30 ms for locks, 100.0% of it in App.Stock");
        assert_any_contains(&report.findings, "1 thread injection, up to 6");
        let [route] = &report.runtime.requests[..] else {
            panic!("expected one route for both ids")
        };
        assert_eq!((&*route.route, route.finished, route.unfinished), ("GET /orders/{id}", 1, 1));
        assert_eq!(route.slowest_ms.round(), 900.0);
    });
}

fn start_background_collection(trace: &mut TraceWriter, number: u32) {
    trace.write_event(RUNTIME_PROVIDER, 9, &[], &encode_u32s([1, 0]));
    trace.write_event(RUNTIME_PROVIDER, 1, &[], &encode_u32s([number, 2, 0, 1]));
}

/// Event 21 has the ranges that stay at their address, and event 22 those that move.
fn write_range(trace: &mut TraceWriter, event_id: u32, addresses: &[u64]) {
    let addresses: Vec<_> =
        addresses.iter().flat_map(|&address| trace.encode_pointer(address)).collect();
    trace.write_event(
        RUNTIME_PROVIDER,
        event_id,
        &[],
        &[encode_u32s([0, 1]), vec![0; 2], addresses, encode_u64s([8])].concat(),
    );
}

/// Returns the numbers of dead and of live objects of `type_name`.
fn count_objects(report: &Report, type_name: &str) -> (u64, u64) {
    let lifetimes = report.runtime.lifetimes.iter().find(|row| row.type_name == type_name);
    lifetimes.map_or((0, 0), |row| (row.died_young + row.died_later, row.alive))
}

#[test]
fn blocking_collection_announced_as_background_moves_objects() {
    let mut trace = TraceWriter::new(Layout::DEFAULT, 7, 0);
    write_allocation(&mut trace, "App.Cache", "App.Order", 0x1000);
    start_background_collection(&mut trace, 1);
    write_range(&mut trace, 22, &[0x1000, 0x2000]);
    trace.write_event(RUNTIME_PROVIDER, 2, &[], &encode_u32s([1, 2]));
    trace.write_event(RUNTIME_PROVIDER, 3, &[], &[]);
    write_collection(&mut trace, 2, 2, &[(0x2000, 0x2000, 8)], 0);
    assert_eq!(count_objects(&analyse_content("a.nettrace", trace.finish(8)), "App.Order"), (0, 1));
}

#[test]
fn background_collection_frees_only_objects_that_were_old_at_its_start() {
    let mut trace = TraceWriter::new(Layout::DEFAULT, 7, 0);
    write_allocation(&mut trace, "App.Cache", "App.Live", 0x1000);
    write_allocation(&mut trace, "App.Cache", "App.Evicted", 0x1010);
    write_collection(&mut trace, 1, 1, &[(0x1000, 0x1000, 0x100)], 0);
    write_allocation(&mut trace, "App.Cache", "App.Promoted", 0x1020);
    write_collection(&mut trace, 2, 1, &[(0x1000, 0x1000, 0x100)], 0);
    start_background_collection(&mut trace, 3);
    trace.write_event(RUNTIME_PROVIDER, 3, &[], &[]);
    write_collection(&mut trace, 4, 1, &[(0x1020, 0x3000, 8)], 0);
    write_range(&mut trace, 21, &[0x1000]);
    trace.write_event(RUNTIME_PROVIDER, 2, &[], &encode_u32s([3, 2]));

    let report = analyse_content("a.nettrace", trace.finish(8));
    let counts =
        ["App.Live", "App.Evicted", "App.Promoted"].map(|name| count_objects(&report, name));
    assert_eq!(counts, [(0, 1), (1, 0), (0, 1)]);
}

#[test]
fn missing_collection_or_dropped_event_marks_no_object_dead() {
    for (next_collection_number, dropped_event_count) in [(3, 0), (2, 1)] {
        let mut trace = TraceWriter::new(Layout::DEFAULT, 7, 0);
        write_allocation(&mut trace, "App.Cache", "App.Order", 0x1000);
        write_collection(&mut trace, 1, 0, &[(0x1000, 0x2000, 8)], 0);
        trace.write_sequence_point();
        trace.sequence += dropped_event_count;
        write_collection(&mut trace, next_collection_number, 1, &[(0x5000, 0x5000, 8)], 0);

        let report = analyse_content("a.nettrace", trace.finish(8));
        assert_eq!(count_objects(&report, "App.Order"), (0, 0));
        assert_any_contains(&report.notes, "Lifetimes exclude 1 sampled object");
    }
}

#[test]
fn pause_and_lock_wait_do_not_span_a_gap_between_files() {
    let (mut first, mut second) =
        (TraceWriter::new(Layout::DEFAULT, 7, 0), TraceWriter::new(Layout::DEFAULT, 7, 9000));
    first.write_event(RUNTIME_PROVIDER, 81, &["App.Stock"], &[0; 3]);
    first.write_event(RUNTIME_PROVIDER, 9, &[], &encode_u32s([1, 0]));
    second.write_event(RUNTIME_PROVIDER, 3, &[], &[]);
    second.write_event(RUNTIME_PROVIDER, 91, &[], &[0; 11]);
    let directory = TestDirectory::new();
    let files = [
        directory.write_input("1.nettrace", first.finish(8)),
        directory.write_input("2.nettrace", second.finish(8)),
    ];

    let report = analyse(&files).unwrap();
    assert!(report.runtime.gc.is_none() && report.contention_sites.is_empty());
    assert_any_contains(&report.notes, "2 lock waits whose start or end was not recorded");
}

#[test]
fn rethrow_flag_of_older_runtimes_is_applied() {
    for layout in Layout::all() {
        let mut trace = TraceWriter::new(layout, 7, 0);
        for (function, flags) in [("App.Charge", 0x10), ("App.Pay", 0x14)] {
            let payload = [
                encode_utf16("App.Declined"),
                encode_utf16(""),
                trace.encode_pointer(1),
                encode_u32s([0, flags]),
            ];
            trace.write_event(RUNTIME_PROVIDER, 80, &[function], &payload.concat());
        }
        let report = analyse_content("a.nettrace", trace.finish(8));
        assert_eq!(
            summarize_sites(&report.exception_sites),
            [(Some("App.Declined"), "App.Charge", 1)]
        );
    }
}

#[test]
fn failed_samples_and_unsupported_events_are_counted_in_notes() {
    let mut trace = TraceWriter::new(Layout::DEFAULT, 7, 0);
    trace.write_sample(&["App.Main"], true);
    trace.write_event(SAMPLER_PROVIDER, 0, &["App.Main"], &encode_u32s([0]));
    (0..3).for_each(|_| trace.write_event("Shop-Orders", 1, &[], &[]));

    let report = analyse_content("a.nettrace", trace.finish(8));
    assert_eq!(report.samples, 1);
    assert_any_contains(&report.notes, "1 sample that the runtime marked as failed");
    assert_any_contains(
        &report.notes,
        "3 events of types that fleetcap does not read, from Shop-Orders",
    );
}

#[test]
fn baseline_without_exception_events_is_not_compared_on_exceptions() {
    let mut baseline = TraceWriter::new(Layout::DEFAULT, 7, 0);
    (0..10).for_each(|_| baseline.write_sample(&["App.Main"], true));
    let baseline = analyse_content("a.nettrace", baseline.finish(8));

    let report = analyse_content("a.nettrace", build_trace_with_all_events(Layout::DEFAULT))
        .compare_with_baseline(&baseline);
    assert!(!report.findings.iter().any(|finding| finding.text.contains("App.Declined; here")));
    let rates: Vec<_> = report.baseline.unwrap().rates.into_iter().map(|rate| rate.name).collect();
    assert_eq!(rates, ["CPU time per second"]);
}

/// Writes a window of `length_us` in which `write_events` runs.
fn write_window(
    trace: &mut TraceWriter,
    (group, weight, length_us): (&str, f64, u64),
    write_events: impl Fn(&mut TraceWriter),
) {
    let (start_us, weight) = (trace.now_us, weight.to_le_bytes().to_vec());
    trace.write_event("Fleetcap", 1, &[], &[encode_utf16(group), weight].concat());
    write_events(trace);
    trace.now_us = start_us + length_us;
    trace.write_event("Fleetcap", 2, &[], &encode_utf16(group));
}

#[test]
fn events_in_a_rate_limited_window_are_scaled_by_its_weight() {
    let mut trace = TraceWriter::new(Layout::DEFAULT, 7, 0);
    for weight in [1.0, 20.0] {
        write_window(&mut trace, ("exceptions", weight, 100_000), |trace| {
            (0..3).for_each(|_| trace.write_exception(&["App.Pay"], "App.Declined"));
        });
        trace.now_us += 1_900_000;
    }

    let report = analyse_content("a.nettrace", trace.finish(8));
    assert_eq!(summarize_sites(&report.exception_sites), [(Some("App.Declined"), "App.Pay", 63)]);
    assert_any_contains(&report.notes, "their totals are estimates: exceptions");
}

#[test]
fn lock_wait_ends_with_its_window() {
    let mut trace = TraceWriter::new(Layout::DEFAULT, 7, 0);
    write_window(&mut trace, ("waits", 1.0, 100_000), |trace| {
        trace.write_event(RUNTIME_PROVIDER, 81, &["App.Stock"], &[0; 3]);
    });
    trace.now_us += 5_000_000;
    write_window(&mut trace, ("waits", 51.0, 100_000), |trace| {
        trace.write_event(RUNTIME_PROVIDER, 91, &[], &[0; 11]);
    });

    let report = analyse_content("a.nettrace", trace.finish(8));
    let waited_ms = report.contention_sites[0].amount / 1_000_000;
    assert!((98..=100).contains(&waited_ms), "{waited_ms}");
}

#[test]
fn path_segment_with_many_values_is_not_a_route() {
    let mut trace = TraceWriter::new(Layout::DEFAULT, 7, 0);
    for (activity, letter) in (1..).zip('a'..='z') {
        trace.activity = activity;
        let payload = [encode_utf16("GET"), encode_utf16(&format!("/users/{letter}/cart"))];
        trace.write_event(ASP_NET_PROVIDER, 3, &[], &payload.concat());
        trace.write_event(ASP_NET_PROVIDER, 4, &[], &[]);
    }

    let report = analyse_content("a.nettrace", trace.finish(8));
    let routes: Vec<_> =
        report.runtime.requests.iter().map(|row| (&*row.route, row.finished)).collect();
    assert_eq!(routes, [("GET /users/{id}/cart", 26)]);
}
