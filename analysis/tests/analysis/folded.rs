//! Tests free text in folded stacks, and format detection by content.

use fleetcap_analysis::{Metric, analyse};

use crate::support::*;

#[test]
fn process_and_thread_frames_are_dropped() {
    let stacks = [
        "process 1:\"python app.py --password=hunter2\";main (a.py);work (a.py) 1",
        "process 1:\"a;hunter2\";process 2:\"python -c f(\"x\");\nhunter2 7\n# \";main \
         (a.py);work (a.py) 2",
        "thread (0x7F2A): pool;1;main (a.py:3);work (a.py:9) 4",
        "[pool;2 tid=77];main (a.py);work (a.py) 8",
    ];
    let report = analyse_content("a.folded", stacks.join("\n"));
    assert_eq!(get_ranking(&report), [("work (a.py)", 15, 15), ("main (a.py)", 0, 15)]);
}

#[test]
fn frame_with_comment_prefix_is_counted() {
    let report = analyse_content("a.folded", "# rate 100\n#1 worker;work 5\n");
    assert_eq!(get_ranking(&report), [("work", 5, 5), ("#1 worker", 0, 5)]);
}

#[test]
fn wall_clock_stacks_are_not_cpu_time() {
    let report = analyse_content("a.folded", "# wall-clock samples\nmain;sleep 500\n");
    assert_eq!((report.ranked_by, report.get_total(Metric::Cpu)), (Metric::ThreadTime, 0));
    assert_any_contains(&report.findings, "100.0% of thread time");
}

#[test]
fn unreadable_file_is_reported_and_does_not_affect_host_names() {
    let directory = TestDirectory::new();
    let files = [
        ("day/web-1/stacks.txt", "a;b 1\n"),
        ("day/web-2/a.folded", "a;b 1\n"),
        ("README", "version 2\n"),
    ];
    let report = analyse(&files.map(|(name, text)| directory.write_input(name, text))).unwrap();
    assert_eq!(report.hosts.iter().map(|host| &host.name).collect::<Vec<_>>(), ["web-1", "web-2"]);
    assert_any_contains(&report.notes, "README");
}

#[test]
fn real_utf16_file_is_detected_by_content() {
    let Some(path) = find_shared_trace("profiles/simple-utf16-le.txt") else { return };
    let report = analyse(&[make_standalone_input(path)]).unwrap();
    assert_eq!(report.samples, 14);
    assert_eq!(get_ranking(&report), [("c", 5, 5), ("b", 5, 14), ("d", 4, 4), ("a", 0, 14)]);
}
