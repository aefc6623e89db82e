//! Tests the sample header fields of `perf script` output.

use fleetcap_analysis::analyse;

use crate::support::*;

fn format_sample(header: &str, function: &str) -> String {
    format!("{header}\n\t          401000 {function}+0x10 (/opt/app (v2)/app)\n\n")
}

#[test]
fn samples_are_weighted_by_their_periods() {
    let short = format_sample("app 10 1.000001:    1000000 cycles:u: ", "short_period");
    let long = format_sample("app 10 2.000001:    9000000 cycles:u: ", "long_period");
    let report = analyse_content("a.perf.txt", short.repeat(75) + &long.repeat(25));
    assert_eq!(get_ranking(&report), [("long_period", 75, 75), ("short_period", 25, 25)]);
    assert_any_contains(&report.notes, "weighted by its period");
}

#[test]
fn only_one_cpu_time_event_is_ranked() {
    let events = [
        ("cpu-clock:pppH", "work", 3),
        ("cpu_core/cycles/", "work", 4),
        ("page-faults", "touch", 5),
        ("sched:sched_switch", "wait", 6),
    ];
    let text = events.map(|(event, function, count)| {
        format_sample(
            &format!("app 10 [001] 1.5:          1 {event}: prev_comm=a 1 2.0: b:"),
            function,
        )
        .repeat(count)
    });
    let report = analyse_content("a.perf.txt", text.concat());
    assert_eq!(
        (get_ranking(&report), report.samples, report.events),
        (vec![("work", 3, 3)], 3, 18)
    );
    assert_any_contains(&report.notes, "Skipped 4 samples of cycles");
    assert_any_contains(&report.notes, "sched:sched_switch (6), page-faults (5)");
}

#[test]
fn thread_name_does_not_affect_parsing() {
    let names = [
        "app pool 7",
        "# worker",
        "#1",
        "swapper",
        "a 1.5: b",
        "1 [1] 1.1: 1 a:",
        "0 PERF_RECORD_X",
        "a\nb",
        " abc\n1",
        "\tabc",
        "a\rb",
        "",
    ];
    let field_lists = [
        " 4242 [001]   490.658203:   10101010 cpu-clock: ",
        " 4242 cpu-clock: ",
        " 4241/4242    10101010 cpu-clock: ",
        " 4242   490.658203: ",
    ];
    for fields in field_lists {
        for name in names {
            let text = format_sample(&format!("{name} {fields}"), "named").repeat(2)
                + &format_sample(&format!("app {fields}"), "plain");
            let report = analyse_content("a.perf.txt", &text);
            assert_eq!(get_ranking(&report), [("named", 2, 2), ("plain", 1, 1)], "{text:?}");
            assert_eq!(report.notes.len(), 1, "{text:?}: {:?}", report.notes);
        }
    }
}

#[test]
fn snapshot_overlap_is_counted_once() {
    let directory = TestDirectory::new();
    let files = [(1, 10..20), (2, 17..30)].map(|(number, seconds)| {
        let text: String = seconds
            .map(|second| format_sample(&format!("app 10 {second}.{number}: 1 cpu-clock:"), "work"))
            .collect();
        assign_host("web-1", &directory.write_input(&format!("cpu-00{number}.perf.txt"), text))
    });
    let report = analyse(&files).unwrap();
    // The first file ends at 19.1 s, and so covers 17.2 s and 18.2 s.
    assert_eq!(report.samples, 21);
    assert_any_contains(&report.notes, "Skipped 2 samples from a time");
}

#[test]
fn hosts_with_different_rates_are_weighted_by_time() {
    let directory = TestDirectory::new();
    let files = [(1_000_000, "short_period"), (9_000_000, "long_period")].map(|(period, name)| {
        let text = format_sample(&format!("app 10 1.5: {period} cpu-clock:"), name).repeat(50);
        directory.write_input(&format!("web-{period}.perf.txt"), text)
    });
    let report = analyse(&files).unwrap();
    assert_eq!(get_ranking(&report), [("long_period", 90, 90), ("short_period", 10, 10)]);
}

#[test]
fn samples_keep_their_process_thread_and_module() {
    let text = [
        "pool-1 7/8 1.5: 1000 cpu-clock:\n\t7f01 [unknown] (/lib/libz.so.1 (deleted))\n\n"
            .repeat(2),
        format_sample("shop 7/7 1.6: 1000 cpu-clock:", "serve"),
        format_sample("cron 9/9 1.7: 1000 cpu-clock:", "serve"),
    ];
    let report = analyse_content("web-1.perf.txt", text.concat());
    assert_eq!(get_ranking(&report), [("[libz.so.1]", 2, 2), ("serve", 2, 2)]);
    assert_eq!(
        list_thread_times(&report),
        [
            ("web-1 / shop (pid 7) / shop (tid 7)".to_owned(), 1000),
            ("web-1 / shop (pid 7) / pool-1 (tid 8)".to_owned(), 2000),
            ("web-1 / cron (pid 9) / cron (tid 9)".to_owned(), 1000),
        ]
    );
}

#[test]
fn real_file_is_detected_by_content() {
    let Some(path) = find_shared_trace("profiles/forks.linux-perf.txt") else { return };
    let report = analyse(&[make_standalone_input(path)]).unwrap();
    assert_eq!((report.samples, report.ranked_samples), (561, 237));
    assert!(report.functions[0].name.contains("alpha"), "{:?}", report.functions[0]);
}
