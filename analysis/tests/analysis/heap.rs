//! Tests heap retention, from heap walks and from `.gcdump` files.

use fleetcap_analysis::{HostRetentionPath, Report, analyse};

use crate::{
    corruption::fuzz_reader,
    support::{heap::TestHeap, trace::*, *},
};

const LIST_TYPE: &str = "System.Collections.Generic.List`1[Shop.Größe]";

/// A static event has `subscriber_count` subscribers of 1,040 bytes, and a static list is constant.
pub fn build_leaking_heap(subscriber_count: usize) -> TestHeap {
    let mut heap = TestHeap::default();
    let add_subscriber = |_| {
        let buffer = heap.add_object("System.Byte[]", 1016, &[]);
        let subscriber = heap.add_object("Shop.Basket", 24, &[buffer]);
        heap.add_object("System.EventHandler", 64, &[subscriber])
    };
    let handlers: Vec<_> = (0..subscriber_count).map(add_subscriber).collect();
    let invocation_list = heap.add_object("System.Object[]", 1000, &handlers);
    let event = heap.add_object("System.EventHandler", 64, &[invocation_list]);
    let items: Vec<_> = (0..50).map(|_| heap.add_object("Shop.Größe", 100_000, &[])).collect();
    let array = heap.add_object("Shop.Größe[]", 424, &items);
    let list = heap.add_object(LIST_TYPE, 32, &[array]);
    heap.static_fields = vec![("PriceChanged", event), ("Sizes", list)];
    let static_storage = heap.add_object("System.Object[]", 40, &[event, list]);
    heap.local_variables.push(static_storage);
    heap
}

fn encode_walks(layout: Layout, heaps: &[&TestHeap], omitted_event: Option<(u32, u32)>) -> Vec<u8> {
    let mut trace = TraceWriter::new(layout, 7, 0);
    for (number, heap) in (1..).zip(heaps) {
        heap.write_walk(&mut trace, number, omitted_event);
    }
    trace.finish(10)
}

fn analyse_walk(heap: &TestHeap) -> Report {
    analyse_content("a.nettrace", encode_walks(Layout::DEFAULT, &[heap], None))
}

fn summarize_paths(report: &Report) -> Vec<(&str, String, u64, u64)> {
    let paths = report.retention.retention.iter();
    paths.map(|path| (&*path.root, path.format_path(), path.objects, path.retained_bytes)).collect()
}

fn get_growth(path: &HostRetentionPath) -> (Option<i64>, Option<i64>) {
    (path.objects_growth, path.bytes_growth)
}

#[test]
fn static_event_retains_its_subscribers_in_both_formats() {
    let heaps = [&build_leaking_heap(100), &build_leaking_heap(1500)];
    let mut reports: Vec<_> = Layout::all()
        .map(|layout| analyse_content("a.nettrace", encode_walks(layout, &heaps, None)))
        .collect();
    let directory = TestDirectory::new();
    let dumps = [("1.gcdump", heaps[0]), ("2.gcdump", heaps[1])].map(|(name, heap)| {
        assign_host("a", &directory.write_input(name, heap.encode_gcdump(1.0)))
    });
    reports.push(analyse(&dumps).unwrap());
    for report in reports {
        let event_path = "EventHandler → Object[] → EventHandler → Basket";
        assert_eq!(
            summarize_paths(&report)[..2],
            [
                ("static Sizes", "List<Größe> → Größe[] → Größe".to_owned(), 50, 5_000_456),
                ("static PriceChanged", event_path.to_owned(), 1500, 1500 * 1104 + 1064),
            ]
        );
        let paths = &report.retention.retention;
        assert_eq!(get_growth(&paths[0]), (Some(0), Some(0)));
        assert_eq!(get_growth(&paths[1]), (Some(1400), Some(1400 * 1104)));
        assert_eq!((&*paths[1].type_name, &paths[1].other_root), ("Shop.Basket", &None));
        let baskets =
            report.runtime.heap.iter().find(|row| row.type_name == "Shop.Basket").unwrap();
        assert_eq!((baskets.bytes, baskets.retained_bytes), (1500 * 24, Some(1500 * 1040)));
        assert!(report.render_text(5, usize::MAX).contains(event_path));
    }
}

/// Returns the bytes that are reachable without passing through `removed`.
fn sum_reachable_bytes(heap: &TestHeap, removed: Option<usize>) -> u64 {
    let mut pending: Vec<_> = heap.static_fields.iter().map(|field| field.1).collect();
    pending.extend(&heap.local_variables);
    let (mut is_visited, mut bytes) = (vec![false; heap.objects.len()], 0);
    while let Some(index) = pending.pop() {
        if Some(index) != removed && !std::mem::replace(&mut is_visited[index], true) {
            bytes += heap.objects[index].size;
            pending.extend(&heap.objects[index].references);
            let handles = heap.dependent_handles.iter().filter(|handle| handle.0 == index);
            pending.extend(handles.map(|handle| handle.1));
        }
    }
    bytes
}

#[test]
fn retained_sizes_of_random_graphs_match_removing_each_object() {
    let type_names: Vec<&str> = (0..40).map(|index| &*format!("App.T{index}").leak()).collect();
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..400 {
        let (count, max_degree) = (random.usize(1..=40), random.usize(1..4));
        let mut heap = TestHeap::default();
        for type_name in &type_names[..count] {
            let references: Vec<_> =
                (0..random.usize(1..=max_degree)).map(|_| random.usize(..count)).collect();
            heap.add_object(type_name, random.u64(1..1000), &references);
        }
        heap.static_fields.push(("Field", random.usize(..count)));
        heap.local_variables.extend(random.bool().then(|| random.usize(..count)));
        heap.weak_handles.push(random.usize(..count));
        heap.dependent_handles.push((random.usize(..count), random.usize(..count)));

        let report = analyse_walk(&heap);
        let reachable_bytes = sum_reachable_bytes(&heap, None);
        for row in &report.runtime.heap {
            let index = type_names.iter().position(|&name| name == row.type_name);
            let expected_bytes = reachable_bytes - sum_reachable_bytes(&heap, index);
            assert_eq!(row.retained_bytes.unwrap_or(0), expected_bytes, "{heap:?}");
        }
        let path_bytes: u64 =
            report.retention.retention.iter().map(|path| path.retained_bytes).sum();
        assert_eq!(path_bytes, reachable_bytes, "{heap:?}");
    }
}

#[test]
fn objects_with_two_owners_name_both_roots() {
    let mut heap = TestHeap::default();
    let sessions: Vec<_> = (0..10).map(|_| heap.add_object("Shop.Session", 500, &[])).collect();
    for name in ["ById", "ByUser"] {
        let array = heap.add_object("Shop.Session[]", 100, &sessions);
        heap.static_fields.push((name, array));
    }
    let report = analyse_walk(&heap);
    assert_eq!(
        summarize_paths(&report)[0],
        ("static ById", "Session[] → Session".into(), 10, 5000)
    );
    let path = &report.retention.retention[0];
    assert_eq!((&*path.owner, path.other_root.as_deref()), ("Shop.Session", Some("static ByUser")));
    assert_eq!(get_growth(path), (None, None));
}

#[test]
fn growing_service_has_its_own_path_beside_a_larger_one() {
    let heaps = [20, 90].map(|entry_count| {
        let mut heap = TestHeap::default();
        let services =
            [("App.Catalog", "App.Product", 1000), ("App.Audit", "App.Entry", entry_count)].map(
                |(service, item, count)| {
                    let items: Vec<_> =
                        (0..count).map(|_| heap.add_object(item, 100, &[])).collect();
                    heap.add_object(service, 30, &items)
                },
            );
        let container = heap.add_object("App.Container", 50, &services);
        heap.static_fields.push(("<Services>k__BackingField", container));
        heap
    });
    let report =
        analyse_content("a.nettrace", encode_walks(Layout::DEFAULT, &heaps.each_ref(), None));
    assert_eq!(
        summarize_paths(&report),
        [
            ("static Services", "Container → Catalog → Product".into(), 1000, 100_030),
            ("static Services", "Container → Audit → Entry".into(), 90, 9030),
            ("static Services", "Container".into(), 1, 50),
        ]
    );
    let growth: Vec<_> = report.retention.retention.iter().map(|path| path.bytes_growth).collect();
    assert_eq!(growth, [Some(0), Some(7000), Some(0)]);
}

#[test]
fn long_linked_list_is_one_path_element() {
    let mut heap = TestHeap::default();
    let tail = heap.add_object("App.Node", 24, &[]);
    let head = (1..100_000).fold(tail, |next, _| heap.add_object("App.Node", 24, &[next]));
    heap.local_variables.push(head);
    let expected = ("[local variables]", "Node".into(), 100_000, 2_400_000);
    assert_eq!(summarize_paths(&analyse_walk(&heap)), [expected]);
}

#[test]
fn walk_with_a_missing_event_has_no_retention() {
    let heap = build_leaking_heap(1500);
    let complete = encode_walks(Layout::DEFAULT, &[&heap], None);
    let mut files = vec![complete[..complete.len() - 400].to_vec()];
    for omitted_event in [(18, 1), (18, 4), (19, 0), (19, 4)] {
        files.push(encode_walks(Layout::DEFAULT, &[&heap], Some(omitted_event)));
    }
    for file in files {
        let report = analyse_content("a.nettrace", file);
        assert_eq!(summarize_paths(&report), []);
        assert_any_contains(&report.notes, "Retention excludes 1 heap snapshot");
    }
}

#[test]
fn sampled_gcdump_has_a_note() {
    let report = analyse_content("unnamed", build_leaking_heap(3).encode_gcdump(4.0));
    assert_any_contains(&report.notes, "a sample of about 25% of the heap");
}

#[test]
fn corrupt_heap_graph_does_not_panic() {
    let heaps = [&build_leaking_heap(2), &build_leaking_heap(5)];
    fuzz_reader("a.nettrace", &[encode_walks(Layout::DEFAULT, &heaps, None)], 150);
    fuzz_reader("a.gcdump", &[heaps[1].encode_gcdump(1.0)], 150);
}
