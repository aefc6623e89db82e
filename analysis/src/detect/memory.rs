//! Detects steady memory growth, inside and outside the managed heap.

use fleetcap_protocol::model::Runtime;

use super::{
    FindingKind::{self, *},
    Severity,
    attribution::{Site, SiteWeight},
    context::Context,
    instance::Instance,
    ranking::Signal,
    slow_leak::detect_slow_leak,
};
use crate::{
    format::{format_bytes, format_millis},
    merge::ProcessProfile,
    model::Metric,
    read::EventKind,
};

const MIN_SECONDS: f64 = 3.0;
const MIN_GROWTH_BYTES: f64 = 4e6;
/// Rates in bytes a second. Against a reference, the rate must also be `MIN_FACTOR` times as high.
const MIN_RELATIVE_RATE: f64 = 0.5e6;
const MIN_FACTOR: f64 = 4.0;
const MIN_ABSOLUTE_RATE: f64 = 1.5e6;
/// Until a collection runs, garbage and leaked objects look alike, so the thresholds are higher.
const UNCOLLECTED_FACTOR: f64 = 6.0;
/// Allocation samples are few, so a function with less of such growth can differ by chance.
const MIN_SOURCE_SHARE: f64 = 0.4;
/// Allocation is the cause, and heap growth its symptom, if less than this share of it survives.
const MIN_SURVIVING_SHARE: f64 = 0.2;

pub(super) const LEAK_NEXT_STEP: &str = "Run that command, which shows what holds the memory.";

/// The growth of a series that rises in each part of the capture.
#[derive(Clone, Copy)]
struct Growth {
    first_bytes: f64,
    last_bytes: f64,
    seconds: f64,
    /// Whether the values were measured after collections.
    is_collected: bool,
    /// Whether only the last value was measured after a collection, which freed little.
    has_survived: bool,
}

/// A function that allocates or touches enough memory to explain a growth.
#[derive(Clone, Copy)]
struct GrowthSource<'a> {
    site: Site<'a>,
    weight: SiteWeight,
    /// In bytes a second.
    rate: f64,
    /// Whether the function does much less of that on the reference.
    is_excess: bool,
}

pub(super) fn detect_memory_growth<'a>(context: &Context<'a>) -> Vec<Signal<'a>> {
    let managed = examine_growth(context, MemoryLeak, |_, process| measure_managed_growth(process));
    let managed = match managed {
        Some(signal) if signal.severity > Severity::Info => Some(signal),
        signal => detect_slow_leak(context).or(signal),
    };
    managed
        .into_iter()
        .chain(examine_growth(context, NativeMemory, measure_native_growth))
        .collect()
}

impl Growth {
    /// Compares the minimum of each quarter of `points`, which ignores garbage and single steps.
    fn from_points(points: &[(i64, f64)], is_collected: bool) -> Option<Self> {
        let (start_ms, end_ms) = (points.first()?.0, points.last()?.0);
        let part_ms = end_ms.abs_diff(start_ms) / 4 + 1;
        let parts = points
            .chunk_by(|a, b| a.0.abs_diff(start_ms) / part_ms == b.0.abs_diff(start_ms) / part_ms);
        let minimums: Vec<_> =
            parts.filter_map(|part| part.iter().min_by(|a, b| a.1.total_cmp(&b.1))).collect();
        let (first, last) = (minimums.first()?, minimums.last()?);
        let (bytes, seconds) = (last.1 - first.1, last.0.abs_diff(first.0) as f64 / 1000.0);
        let is_steady = minimums.array_windows().all(|[a, b]| b.1 - a.1 >= bytes / 12.0);
        let last_bytes = if is_steady && bytes > 0.0 { last.1 } else { first.1 };
        (minimums.len() >= 3 && seconds >= MIN_SECONDS).then_some(Self {
            first_bytes: first.1,
            last_bytes,
            seconds,
            is_collected,
            has_survived: false,
        })
    }

    fn get_rate(self) -> f64 {
        (self.last_bytes - self.first_bytes) / self.seconds
    }
}

fn measure_managed_growth(process: &ProcessProfile) -> Option<Growth> {
    let collected_points = list_heap_sizes(process, true);
    let points = list_heap_sizes(process, false);
    Growth::from_points(&collected_points, true)
        .or_else(|| measure_surviving_growth(&points, *collected_points.last()?))
        .or_else(|| Growth::from_points(&points, false))
}

/// Returns the growth from the first of `points` to `collection`, if it was gradual and most of it
/// survived. The collection's size can include free space, and the next point new garbage.
fn measure_surviving_growth(points: &[(i64, f64)], collection: (i64, f64)) -> Option<Growth> {
    let (earlier, later) = points.split_at(points.partition_point(|point| point.0 < collection.0));
    let (&(first_ms, first_bytes), last) = (earlier.first()?, earlier.last()?);
    let last_bytes = collection.1.min(later.first()?.1);
    let (bytes, seconds) =
        (last_bytes - first_bytes, collection.0.abs_diff(first_ms) as f64 / 1000.0);
    let is_gradual = earlier.array_windows().all(|[a, b]| b.1 - a.1 <= bytes / 2.0);
    let has_survived = bytes >= MIN_GROWTH_BYTES.max((last.1 - first_bytes) / 2.0);
    // The size must not have jumped just before the collection.
    let was_observed = last.1 - first_bytes >= bytes / 2.0;
    (is_gradual && has_survived && was_observed && seconds >= MIN_SECONDS).then_some(Growth {
        first_bytes,
        last_bytes,
        seconds,
        is_collected: false,
        has_survived,
    })
}

/// Returns the bytes and the seconds of the growth after collections, even if there were only two.
pub(super) fn measure_collected_growth(process: &ProcessProfile) -> Option<(f64, f64)> {
    let points = list_heap_sizes(process, true);
    if let Some(growth) = Growth::from_points(&points, true) {
        return Some((growth.last_bytes - growth.first_bytes, growth.seconds));
    }
    let (first, last) = (points.first()?, points.last()?);
    let seconds = last.0.abs_diff(first.0) as f64 / 1000.0;
    (seconds >= MIN_SECONDS).then(|| ((last.1 - first.1).max(0.0), seconds))
}

fn list_heap_sizes(process: &ProcessProfile, is_after_collection: bool) -> Vec<(i64, f64)> {
    let heaps = process.stats.managed_heap.iter();
    let heaps = heaps.filter(|(_, heap)| heap.is_after_collection == is_after_collection);
    heaps.map(|(&time_ms, heap)| (time_ms, heap.used_bytes as f64)).collect()
}

/// Measures private memory, less what the managed heap can have touched.
fn measure_native_growth(instance: &Instance, process: &ProcessProfile) -> Option<Growth> {
    let rows = &process.usage;
    let heap = &process.stats.managed_heap;
    let has_managed_heap =
        matches!(process.info.runtime, Some(Runtime::Dotnet | Runtime::Java | Runtime::Go));
    // Without heap sizes, the heap can have grown by no more than was allocated.
    let allocated_bytes_per_ms = match has_managed_heap && heap.is_empty() {
        true => {
            let seconds = process
                .stats
                .coverage
                .get_seconds(EventKind::Allocations)
                .filter(|&seconds| seconds > 0.0)?;
            process.totals[Metric::Allocations] as f64 / seconds / 1000.0
        }
        false => 0.0,
    };
    // The first sizes can precede the first counter of committed memory.
    let mut committed_bytes =
        heap.values().map(|heap| heap.committed_bytes).find(|&bytes| bytes > 0).unwrap_or(0);
    let (mut heap_sizes, mut peak_used_bytes) = (heap.iter().peekable(), 0);
    let first_heap_ms = heap.keys().next().copied().unwrap_or(i64::MIN);
    let points = rows.range(first_heap_ms..).filter_map(|(&time_ms, row)| {
        while let Some((_, heap)) = heap_sizes.next_if(|&(&heap_ms, _)| heap_ms <= time_ms) {
            (peak_used_bytes, committed_bytes) =
                (peak_used_bytes.max(heap.used_bytes), committed_bytes.max(heap.committed_bytes));
        }
        Some((
            time_ms,
            row.anonymous_bytes.or(row.rss_bytes)?,
            peak_used_bytes as f64,
            committed_bytes as f64,
        ))
    });
    let points: Vec<_> = points.collect();
    let &(first_ms, _, first_used, first_committed) = points.first()?;
    // A .NET heap that fills within its committed size mostly reuses its pages.
    if process.info.runtime == Some(Runtime::Dotnet) && (peak_used_bytes as f64) < first_committed {
        let private_points: Vec<_> = points.iter().map(|point| (point.0, point.1)).collect();
        let growth = Growth::from_points(&private_points, true)?;
        if compute_native_fault_rate(instance) >= growth.get_rate() / 2.0 {
            return Some(growth);
        }
    }
    let native_points = points.iter().map(|&(time_ms, private_bytes, used, committed)| {
        let allocated_bytes = allocated_bytes_per_ms * time_ms.abs_diff(first_ms) as f64;
        (
            time_ms,
            private_bytes - (used - first_used).max(committed - first_committed) - allocated_bytes,
        )
    });
    Growth::from_points(&native_points.collect::<Vec<_>>(), true)
}

/// Returns the most bytes a second that one function touches beyond what its allocations can explain.
fn compute_native_fault_rate(instance: &Instance) -> f64 {
    let sites = instance.get_attribution(Metric::PageFaults).sites.keys();
    let rates = sites.filter(|site| site.function.is_some()).filter_map(|&site| {
        let allocation_rate = instance.compute_rate(Metric::Allocations, site)?;
        Some(instance.compute_rate(Metric::PageFaults, site)? - 2.0 * allocation_rate)
    });
    rates.fold(0.0, f64::max)
}

fn examine_growth<'a>(
    context: &Context<'a>,
    kind: FindingKind,
    measure_growth: fn(&Instance, &ProcessProfile) -> Option<Growth>,
) -> Option<Signal<'a>> {
    let find_fastest = |peer: &Instance<'a>| {
        let growths = peer
            .processes
            .iter()
            .filter_map(|&process| Some((process, measure_growth(peer, process)?)));
        growths.max_by(|a, b| a.1.get_rate().total_cmp(&b.1.get_rate()))
    };
    let instance = context.instance;
    let (process, growth) = find_fastest(instance)?;
    let (rate, bytes) = (growth.get_rate(), growth.last_bytes - growth.first_bytes);
    let measure_rate = |peer: &Instance<'a>| Some(find_fastest(peer)?.1.get_rate());
    let is_relative = rate >= MIN_RELATIVE_RATE
        && match growth.is_collected {
            true => context.exceeds_reference(kind, MIN_FACTOR, measure_rate),
            // Such growth is only allocation, and a host on which a collection ran shows none.
            false => find_growth_source(context, Metric::Allocations, rate)
                .is_some_and(|source| source.is_excess && source.rate >= MIN_SOURCE_SHARE * rate),
        };
    let is_live = growth.is_collected || growth.has_survived;
    let min_rate = MIN_ABSOLUTE_RATE * if is_live { 1.0 } else { UNCOLLECTED_FACTOR };
    let is_absolute =
        rate >= MIN_RELATIVE_RATE && context.compute_fleet_level(kind, measure_rate) >= min_rate;
    if bytes < MIN_GROWTH_BYTES || !is_relative && !is_absolute {
        return None;
    }
    if kind == NativeMemory && is_caused_by_jvm(instance, process, bytes) {
        return None;
    }
    // The interpreter's objects are in native memory, as is everything in a process of unknown type.
    let is_heap_unknown =
        process.info.name.is_none() || process.info.runtime == Some(Runtime::Python);
    let (kind, region) = match (kind, process.info.runtime) {
        (MemoryLeak, _) if growth.is_collected => {
            (kind, "the managed heap, measured after collections,")
        }
        (MemoryLeak, _) if is_live => {
            (kind, "the managed heap, of which a collection freed little,")
        }
        (MemoryLeak, _) => (kind, "the managed heap, with too few collections to exclude garbage,"),
        _ if is_heap_unknown => (MemoryLeak, "the memory"),
        (_, None) => (kind, "the native memory"),
        _ => (kind, "native memory, outside the managed heap,"),
    };
    let metric = if kind == NativeMemory || is_heap_unknown {
        Metric::PageFaults
    } else {
        Metric::Allocations
    };
    let source = find_growth_source(context, metric, rate);
    let stack = source.map(|GrowthSource { weight, .. }| {
        if metric.is_typed() { instance.stacks.split_type(weight.stack).1 } else { weight.stack }
    });
    let verb = if metric.is_typed() {
        "The likely source is the allocations in"
    } else {
        "New pages are touched in"
    };
    let reference = context.compute_reference(kind, measure_rate).filter(|_| is_relative);
    let text = format!(
        "in {}, {region} grew steadily by {} in {}: {} per second{}.{}",
        instance.name,
        format_bytes(bytes),
        format_millis(growth.seconds * 1000.0),
        format_bytes(rate),
        context.format_reference(reference, format_bytes),
        stack
            .map(|stack| format!(" {verb} {}.", instance.stacks.format_location(stack)))
            .unwrap_or_default(),
    );
    let next_step = describe_next_step(instance, kind);
    let allocation_rate = instance.get_attribution(Metric::Allocations).total as f64
        / instance.get_traced_seconds().unwrap_or(1.0);
    let is_cause = kind == NativeMemory || is_live && rate >= MIN_SURVIVING_SHARE * allocation_rate;
    Some(Signal {
        // A large young generation fills steadily in a healthy process too.
        severity: if is_live || is_relative { Severity::Warning } else { Severity::Info },
        is_relative,
        function: source.and_then(|source| source.site.function),
        // The command is in the text too, since a leak cannot be located without it.
        text: if kind == MemoryLeak { format!("{text} {next_step}") } else { text },
        next_step: if kind == MemoryLeak { LEAK_NEXT_STEP.to_owned() } else { next_step },
        pid: process.info.pid,
        metric: Some(metric),
        stack,
        symptoms: if is_cause && kind == MemoryLeak {
            vec![Allocation, Gc, NativeMemory]
        } else {
            Vec::new()
        },
        local_symptoms: if is_cause { vec![Cpu] } else { Vec::new() },
        ..Signal::new_warning(kind, instance, if is_cause { 0.5 } else { 0.25 }, String::new())
    })
}

/// Returns whether the page faults show that a growth of `bytes` is not the application's. A JVM
/// also touches new pages when it compiles, and when it first fills a part of its heap.
fn is_caused_by_jvm(instance: &Instance, process: &ProcessProfile, bytes: f64) -> bool {
    const JVM_FRAME_PREFIXES: [&str; 7] = [
        "CompileBroker::",
        "MemAllocator::",
        "G1",
        "Jfr",
        "GangWorker::",
        "WorkerThread::",
        "VMThread::",
    ];
    let is_jvm_stack = |stack| {
        let iter_names = || instance.stacks.iter_names(stack);
        iter_names().next() == Some("[jit]")
            || iter_names().any(|name| JVM_FRAME_PREFIXES.iter().any(|p| name.starts_with(p)))
    };
    let faults = process.iter_weighted_stacks(Metric::PageFaults);
    let other_bytes =
        faults.filter(|&(stack, _)| !is_jvm_stack(stack)).map(|(_, size)| size as f64);
    // With huge pages, the faults account for only a part of the growth.
    process.info.runtime == Some(Runtime::Java)
        && process.totals[Metric::PageFaults] as f64 >= bytes / 2.0
        && other_bytes.sum::<f64>() < bytes / 4.0
}

/// Returns a function that exceeds the reference, or else one that explains half of the growth.
fn find_growth_source<'a>(
    context: &Context<'a>,
    metric: Metric,
    growth_rate: f64,
) -> Option<GrowthSource<'a>> {
    let sites = context.instance.get_attribution(metric).list_top_sites(0.01).into_iter();
    let excesses =
        sites.filter(|(site, _)| site.function.is_some()).filter_map(|(site, weight)| {
            let measure = |peer: &Instance| peer.compute_rate(metric, site);
            let rate = measure(context.instance)?;
            let is_excess = rate >= MIN_RELATIVE_RATE
                && context.exceeds_reference(("growth", metric, site), 2.0 * MIN_FACTOR, measure);
            (is_excess || rate >= growth_rate / 2.0).then_some(GrowthSource {
                site,
                weight,
                rate,
                is_excess,
            })
        });
    excesses.max_by_key(|source| (source.is_excess, source.weight.weight))
}

pub(super) fn describe_next_step(instance: &Instance, kind: FindingKind) -> String {
    match (kind, instance.runtime) {
        (NativeMemory, _) => "Check that this code frees what it allocates. The report of the metric page-faults has all stacks.".to_owned(),
        (_, Some(Runtime::Dotnet)) => format!("Next, run {}.", instance.format_capture_command("dotnet-heap")),
        (_, Some(Runtime::Go)) => format!("Next, run {}.", instance.format_capture_command("pprof --set profiles=heap")),
        (_, Some(Runtime::Java)) => "Next, run `jcmd PID GC.class_histogram`, which pauses the JVM.".to_owned(),
        (_, Some(Runtime::Python)) => "Next, run the app with `python -X tracemalloc`.".to_owned(),
        _ => format!("Next, run `fleetcap diagnose --on name={}`.", shlex::try_quote(instance.host).unwrap_or_default()),
    }
}
