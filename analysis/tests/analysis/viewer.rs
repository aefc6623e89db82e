//! Tests the data in the HTML report, and its pruning. `tests/viewer` tests the page in browsers.

// The library has no unit tests, and a report needs a million rows before it merges any.
#[allow(dead_code)]
#[path = "../../src/model/timed_weights.rs"]
mod timed_weights;

use fleetcap_analysis::{Metric, analyse};
use serde_json::json;

use self::timed_weights::{TimedWeight, TimedWeights};
use crate::support::*;

fn add_saturating(sum: &mut u64, amount: u64) {
    *sum = sum.saturating_add(amount);
}

#[test]
fn merging_rows_keeps_stack_totals_and_estimates_time_ranges() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut weights = TimedWeights::default();
    // Stack 0 is ten times as heavy in the last 20 seconds, and stack 1 has one very heavy row.
    for index in 0..50_000 {
        let (stack, second) = (index % 50, random.u32(1..=100));
        let weight = if stack == 0 && second > 80 { 100 } else { 10 };
        weights.add(Metric::Cpu, TimedWeight { stack, thread: index.into(), second, weight });
    }
    let heavy_row = TimedWeight { stack: 1, thread: 7, second: 7, weight: 1 << 40 };
    weights.add(Metric::Cpu, heavy_row);
    weights.add(Metric::Exceptions, TimedWeight { weight: 1, ..heavy_row });
    weights.add(Metric::Exceptions, TimedWeight { weight: 1, second: 8, ..heavy_row });
    let original = weights.clone();

    weights.compact(10_000);

    let sum_rows = |weights: &TimedWeights, stack, first_second| -> u64 {
        let rows = weights.get_rows(Metric::Cpu).iter();
        let rows = rows.filter(|row| row.stack == stack && row.second >= first_second);
        rows.map(|row| row.weight).sum()
    };
    assert!((8000..=10_051).contains(&weights.count_rows()), "{}", weights.count_rows());
    assert_eq!(weights.count_rows() + weights.merged_row_count, original.count_rows());
    assert!((0..50).all(|stack| sum_rows(&weights, stack, 0) == sum_rows(&original, stack, 0)));
    let ratio = sum_rows(&weights, 0, 81) as f64 / sum_rows(&original, 0, 81) as f64;
    assert!((0.97..1.03).contains(&ratio), "{ratio}");
    assert!(weights.get_rows(Metric::Cpu).contains(&heavy_row));
    assert_eq!(weights.get_rows(Metric::Exceptions), original.get_rows(Metric::Exceptions));
}

#[test]
fn lightest_frames_are_pruned_and_their_weight_is_stated() {
    const DEPTH: usize = 1000;
    let frames = ";a;b".repeat(DEPTH / 2 - 1);
    let get_weight = |index| if index < 50 { 1 } else { 2 };
    let stacks = (0..800).map(|index| format!("f{index}{frames};c {}\n", get_weight(index)));

    let header = decode_page_header(&analyse_content("a.folded", stacks.collect::<String>()));

    assert_eq!(header["pruned_node_count"], 50 * DEPTH);
    assert_eq!(header["metrics"][0]["pruned_weight"], 50);
    // The root and one placeholder come on top of the limit.
    assert_eq!(header["node_count"], 750_002);
}

#[test]
fn page_does_not_depend_on_the_order_of_inputs() {
    let directory = TestDirectory::new();
    let mut inputs = [("web-1", "m;b 2\nm;a 1\n"), ("web-2", "z 1\nm;a;c 4\n")]
        .map(|(host, stacks)| directory.write_input(&format!("{host}.folded"), stacks));
    let report = analyse(&inputs).unwrap();
    inputs.reverse();

    assert!(report.render_html() == analyse(&inputs).unwrap().render_html());
    let header = decode_page_header(&report);
    let names = header["frames"].as_array().unwrap().iter().map(|frame| &frame[0]);
    assert_eq!(json!(names.collect::<Vec<_>>()), json!(["m", "a", "c", "b", "z"]));
}
