//! Interprets Java frames, in recordings and in thread dumps alike.

use fleetcap_protocol::observations::ThreadState;

const JDK_PACKAGES: [&str; 5] = ["java.", "javax.", "jdk.", "sun.", "com.sun."];

/// Each rule applies to a stack that has one of its substrings in the JDK frames at the leaf, or in
/// their caller. The first matching rule decides.
const WAIT_RULES: [(ThreadState, &[&str]); 6] = [
    (
        ThreadState::Wait,
        &[
            "ThreadPoolExecutor.getTask",
            "ForkJoinPool.awaitWork",
            "waitForReferencePendingList",
            "sun.nio.ch.Net.accept",
            "SocketImpl.accept",
            "ServerSocketChannelImpl.accept",
            "SelectorImpl.",
            "LinuxWatchService",
            "ProcessHandleImpl.waitForProcessExit",
        ],
    ),
    (
        ThreadState::Io,
        &[
            "HttpClientImpl.send",
            "sun.nio.ch.NioSocketImpl.",
            "sun.nio.ch.Net.",
            "sun.nio.ch.SocketDispatcher.",
            "sun.nio.ch.SocketChannelImpl.",
            "sun.nio.ch.DatagramChannelImpl.",
            "java.net.SocketInputStream.",
            "java.net.SocketOutputStream.",
            "PlainSocketImpl.",
            "AddressImpl.",
            "FileInputStream.read",
            "FileDescriptor.sync",
            "FileDispatcherImpl.force",
        ],
    ),
    (
        ThreadState::Lock,
        &[
            "concurrent.locks.ReentrantLock",
            "concurrent.locks.ReentrantReadWriteLock",
            "concurrent.locks.StampedLock",
            "concurrent.Semaphore",
            // These wait for a connection of a pool, which is a semaphore.
            "hikari.util.ConcurrentBag.borrow",
            "pool2.impl.LinkedBlockingDeque.",
        ],
    ),
    (
        ThreadState::Join,
        &[
            "FutureTask.get",
            "CompletableFuture.get",
            "CompletableFuture.join",
            "ForkJoinTask.get",
            "ForkJoinTask.join",
            "ForkJoinTask.awaitDone",
            "java.lang.Thread.join",
            "ProcessImpl.waitFor",
        ],
    ),
    (ThreadState::Sleep, &["java.lang.Thread.sleep"]),
    (ThreadState::Wait, &["Unsafe.park", "java.lang.Object.wait", "epoll.Native.epoll"]),
];

/// Returns what a thread waits for, given its frames from the leaf, or `None` if they show no
/// blocking call.
pub fn classify_wait<'a>(frames: impl IntoIterator<Item = &'a str>) -> Option<ThreadState> {
    let mut leaf_frames = Vec::new();
    for frame in frames {
        leaf_frames.push(frame);
        if !is_jdk_frame(frame) {
            break;
        }
    }
    // Code that computes can have a blocking caller: a stream that decrypts or inflates its input.
    let leaf = *leaf_frames.first()?;
    let is_match =
        |frame: &str, patterns: &[&str]| patterns.iter().any(|text| frame.contains(text));
    let is_blocking_leaf = WAIT_RULES.iter().any(|(_, patterns)| is_match(leaf, patterns))
        || is_match(leaf, &["sun.nio.ch.EPoll", "Continuation.yield", "VirtualThread.park"]);
    let rule = WAIT_RULES.iter().find(|(_, patterns)| {
        is_blocking_leaf && leaf_frames.iter().any(|frame| is_match(frame, patterns))
    });
    rule.map(|&(state, _)| state).or(is_blocking_leaf.then_some(ThreadState::Wait))
}

pub fn is_jdk_frame(frame: &str) -> bool {
    JDK_PACKAGES.iter().any(|package| frame.starts_with(package))
}

/// Whether the thread with this name works for a recording or for a diagnostic command.
pub fn is_diagnostic_thread(name: &str) -> bool {
    name.starts_with("JFR ") || name == "Attach Listener"
}

/// Removes the process-specific suffix from the name of a lambda's class, or another hidden class.
pub fn strip_class_suffix(class_name: &str) -> &str {
    const LAMBDA_MARKER: &str = "$$Lambda";
    let lambda_end = class_name.find(LAMBDA_MARKER).map(|index| index + LAMBDA_MARKER.len());
    let address_start = || ["+0x", "/0x", ".0x"].iter().find_map(|prefix| class_name.find(prefix));
    &class_name[..lambda_end.or_else(address_start).unwrap_or(class_name.len())]
}
