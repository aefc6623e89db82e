//! Classifies a managed thread's state from the framework frames at the top of its stack.

use fleetcap_protocol::observations::{StackFrame, ThreadState};

/// A frame without a name, which is usually the stub of a native call.
pub const UNKNOWN_FUNCTION: &str = "[unknown]";

/// Method name prefixes, with the state and the wait reason. Waits are built from one another, so
/// the higher-level ones are first.
const WAIT_RULES: &[(&str, ThreadState, &str)] = {
    use ThreadState::*;
    &[
        ("Microsoft.Extensions.Hosting.HostingAbstractionsHostExtensions.", Wait, "host shutdown"),
        ("Microsoft.AspNetCore.Builder.WebApplication.Run", Wait, "host shutdown"),
        ("System.Collections.Concurrent.BlockingCollection`", Wait, "BlockingCollection"),
        ("System.Threading.Tasks.Task.SpinThenBlockingWait", Join, "Task.Wait"),
        ("System.Threading.Tasks.Task.InternalWait", Join, "Task.Wait"),
        ("System.Threading.Tasks.Task.WaitAll", Join, "Task.WaitAll"),
        ("System.Threading.Tasks.Task.WaitAny", Join, "Task.WaitAny"),
        ("System.Threading.Thread.Join", Join, "Thread.Join"),
        ("System.Threading.SemaphoreSlim.Wait", Lock, "SemaphoreSlim.Wait"),
        ("System.Threading.ReaderWriterLock", Lock, "ReaderWriterLock"),
        ("System.Threading.Lock.", Lock, "Lock.Enter"),
        ("System.Threading.SpinLock.", Lock, "SpinLock.Enter"),
        ("System.Threading.Monitor.Enter", Lock, "Monitor.Enter"),
        ("System.Threading.Monitor.<Enter", Lock, "Monitor.Enter"),
        ("System.Threading.Monitor.ReliableEnter", Lock, "Monitor.Enter"),
        ("System.Threading.Monitor.TryEnter", Lock, "Monitor.TryEnter"),
        ("System.Threading.Monitor.<TryEnter", Lock, "Monitor.TryEnter"),
        ("System.Net.Sockets.SocketAsyncContext.PerformSyncOperation", Io, "socket"),
        ("System.Threading.LowLevelLifoSemaphore.", Wait, "thread pool idle"),
        ("System.Threading.ManualResetEventSlim.Wait", Wait, "ManualResetEventSlim.Wait"),
        ("System.Threading.Monitor.Wait", Wait, "Monitor.Wait"),
        ("System.Threading.Monitor.ObjWait", Wait, "Monitor.Wait"),
        ("System.Threading.WaitHandle.", Wait, "WaitHandle.Wait"),
        ("System.Threading.Thread.Sleep", Sleep, "Thread.Sleep"),
        ("System.Threading.Thread.<Sleep", Sleep, "Thread.Sleep"),
    ]
};

/// Like `WAIT_RULES`, for methods that also run. They apply only to a thread that is blocked.
const BLOCKED_RULES: &[(&str, ThreadState, &str)] = {
    use ThreadState::*;
    &[
        ("System.Net.Sockets.SocketAsyncEngine.EventLoop", Wait, "socket events"),
        ("System.IO.FileSystemWatcher", Wait, "file events"),
        ("System.ConsolePal", Wait, "console"),
        ("System.Net.NameResolutionPal.", Io, "DNS"),
        ("System.Net.Sockets.", Io, "socket"),
        ("System.IO.RandomAccess.", Io, "file"),
        ("System.IO.Pipes.", Io, "pipe"),
    ]
};

/// What is known about a thread other than its frames.
#[derive(Clone, Copy, Default)]
pub struct ThreadEvidence {
    /// The sampler's flag, which some runtimes never set, or set in native calls.
    pub is_in_managed_code: bool,
    /// The state in the operating system just before the sample, if it is known.
    pub is_runnable: Option<bool>,
    pub is_in_futex_wait: bool,
    /// Before .NET 10, `Monitor.Enter` has no managed frame.
    pub has_frameless_monitor: bool,
}

/// Returns the state and the wait reason. The leaf is first in `frames`.
pub fn classify_thread(
    frames: &[StackFrame],
    evidence: ThreadEvidence,
) -> (ThreadState, Option<&'static str>) {
    let framework_count = frames.iter().take_while(|frame| is_framework_frame(frame)).count();
    let (framework_frames, callers) = frames.split_at(framework_count);
    let find_rule = |rules: &[(&str, ThreadState, &'static str)]| {
        let has_frame = |prefix| framework_frames.iter().any(|f| f.function.starts_with(prefix));
        rules.iter().find(|rule| has_frame(rule.0)).map(|&(_, state, reason)| (state, Some(reason)))
    };
    // The compiler generates this method to block on an asynchronous `Main`.
    let is_entry_point = callers.first().is_some_and(|frame| frame.function.ends_with(".<Main>"));
    let is_native_call = frames.first().is_some_and(|frame| {
        ["Interop", "PInvoke", UNKNOWN_FUNCTION].iter().any(|text| frame.function.contains(text))
    });
    let is_in_threading_code =
        frames.first().is_some_and(|frame| frame.function.starts_with("System.Threading."));
    match find_rule(WAIT_RULES).filter(|_| is_in_threading_code || is_native_call) {
        Some((ThreadState::Join, _)) if is_entry_point => (ThreadState::Wait, Some("async Main")),
        Some(result) => result,
        None if (evidence.is_in_managed_code && !is_native_call)
            || evidence.is_runnable == Some(true) =>
        {
            (ThreadState::Running, None)
        }
        None => match find_rule(BLOCKED_RULES).filter(|_| !evidence.is_in_futex_wait) {
            Some(result) => result,
            None if evidence.has_frameless_monitor
                && evidence.is_in_futex_wait
                && !is_native_call
                && !is_in_threading_code =>
            {
                (ThreadState::Lock, Some("Monitor.Enter"))
            }
            None => (ThreadState::Unknown, None),
        },
    }
}

fn is_framework_frame(frame: &StackFrame) -> bool {
    ["System.", "Microsoft.", "Interop", "dynamicClass.IL_STUB", "ILStubClass.", UNKNOWN_FUNCTION]
        .iter()
        .any(|prefix| frame.function.starts_with(prefix))
}
