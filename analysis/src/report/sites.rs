//! Attributes exceptions, allocations and lock waits to their call sites.

use rustc_hash::FxHashMap;
use serde::Serialize;

use crate::{
    detect::is_exception_constructor,
    merge::MergedProfile,
    model::{Metric, UNKNOWN_FRAME, UNKNOWN_TYPE, add_saturating},
};

/// Each site copies two names, and a small file can pair every type with every function.
const MAX_CALL_SITES: usize = 5000;

/// Frames that throw, allocate or wait on their caller's behalf.
const WRAPPER_FRAMES: &[&str] = &[
    "System.Runtime.EH.",
    "System.Runtime.ExceptionServices.",
    "System.Runtime.CompilerServices.TaskAwaiter",
    "System.Runtime.CompilerServices.ConfiguredTaskAwaitable",
    "System.Runtime.CompilerServices.CastHelpers.",
    "System.ThrowHelper.",
    "System.RuntimeTypeHandle.",
    "System.String.FastAllocateString",
    "System.GC.",
    "System.Threading.Monitor.",
    "System.Threading.Lock.",
    "System.Threading.Lock+",
    "System.Threading.ReaderWriterLock",
    "System.Threading.SemaphoreSlim.",
    "System.Diagnostics.Tracing.",
    "Interop+",
    "sync.(*",
    "runtime.",
];

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct CallSite {
    /// The type that was thrown or allocated, if the format records types.
    #[serde(rename = "type")]
    pub type_name: Option<String>,
    pub function: String,
    pub amount: u64,
    /// A sample message of this exception type. `None` for other metrics.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
}

/// Returns up to [`MAX_CALL_SITES`] call sites, sorted by descending amount.
pub(super) fn list_call_sites(merged: &MergedProfile, metric: Metric) -> Vec<CallSite> {
    let profile = &merged.profile;
    let mut amounts = FxHashMap::default();
    for (stack, weight) in profile.iter_weighted_stacks(metric) {
        let mut frames = profile.iter_frames(stack).map(|name| profile.get_name(name));
        let type_name = metric.is_typed().then(|| frames.next());
        let type_name = type_name.flatten().filter(|&name| name != UNKNOWN_TYPE);
        let mut frames = frames.filter(|&name| name != UNKNOWN_FRAME).peekable();
        let innermost = frames.peek().copied();
        let caller = frames.find(|&name| !is_wrapper_frame(name));
        let function = caller.or(innermost).unwrap_or(UNKNOWN_FRAME);
        add_saturating(amounts.entry((type_name, function)).or_default(), weight);
    }
    let mut amounts: Vec<_> = amounts.into_iter().collect();
    amounts.sort_by_key(|&(site, amount)| (std::cmp::Reverse(amount), site));
    let message = |type_name: &str| {
        let hosts = merged.hosts.values();
        let mut messages = hosts.filter_map(|host| host.stats.exception_messages.get(type_name));
        messages.find(|message| !message.is_empty()).cloned()
    };
    let sites =
        amounts.into_iter().take(MAX_CALL_SITES).map(|((type_name, function), amount)| CallSite {
            type_name: type_name.map(str::to_owned),
            function: function.to_owned(),
            amount,
            message: (type_name.filter(|_| metric == Metric::Exceptions)).and_then(message),
        });
    sites.collect()
}

fn is_wrapper_frame(name: &str) -> bool {
    // An unnamed frame, such as `[clr.dll]`, is native code below the method.
    name.starts_with('[')
        || WRAPPER_FRAMES.iter().any(|prefix| name.starts_with(prefix))
        || is_exception_constructor(name)
}
