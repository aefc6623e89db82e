//! Dumps the goroutines of a Go app through `net/http/pprof`.
//!
//! Invariant: the dump with ids and wait reasons stops the app for a time that grows with the
//! number of goroutines, so it is requested only up to `MAX_DETAILED_GOROUTINES`.

use std::{
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    iter::repeat_n,
};

use anyhow::{Context, Result};
use fleetcap_protocol::observations::{StackFrame, ThreadStack, ThreadState};

use crate::collectors::pprof::PprofClient;

const MAX_DETAILED_GOROUTINES: usize = 2000;
/// Larger groups are scaled down, so that the total is about this.
const MAX_DUMPED_GOROUTINES: usize = 5000;

/// The first rule with a prefix of one of a blocked goroutine's first functions decides.
const FUNCTION_RULES: [(ThreadState, &[&str]); 5] = [
    (
        ThreadState::Wait,
        &[
            "sync.(*Cond).Wait",
            "os/signal.",
            "internal/poll.(*FD).Accept",
            "net/http.(*connReader).",
            "net/http.(*persistConn).Read",
            "net/http.(*http2serverConn).readFrames",
            "net/http.(*http2clientConnReadLoop).run",
            "google.golang.org/grpc/internal/transport.(*http2Client).reader",
            "google.golang.org/grpc/internal/transport.(*http2Server).HandleStreams",
        ],
    ),
    (
        ThreadState::Lock,
        &[
            "sync.(*Mutex).Lock",
            "sync.(*RWMutex).Lock",
            "sync.(*RWMutex).RLock",
            "golang.org/x/sync/semaphore.(*Weighted).Acquire",
        ],
    ),
    (ThreadState::Join, &["sync.(*WaitGroup).Wait", "os.(*Process).Wait"]),
    (
        ThreadState::Io,
        &[
            "internal/poll.",
            "net.(*Resolver).lookupIPAddr",
            "net/http.(*persistConn).roundTrip",
            "net/http.(*Transport).getConn",
            "net/http.(*http2ClientConn).",
            "google.golang.org/grpc/internal/transport.(*ClientStream).waitOnHeader",
            "google.golang.org/grpc/internal/transport.(*Stream).waitOnHeader",
        ],
    ),
    (ThreadState::Sleep, &["time.Sleep"]),
];

pub async fn dump_goroutines(client: &PprofClient) -> Result<Vec<ThreadStack>> {
    let groups = client.fetch_body("goroutine?debug=1", b"goroutine").await?;
    let groups = String::from_utf8_lossy(&groups);
    let (header, groups) = groups.split_once('\n').unwrap_or_default();
    let count = header.rsplit(' ').next().and_then(|count| count.parse().ok());
    let count: usize = count.context("the goroutine profile has no total")?;
    let mut goroutines: Vec<_> = if count <= MAX_DETAILED_GOROUTINES {
        let dump = client.fetch_body("goroutine?debug=2", b"goroutine").await?;
        String::from_utf8_lossy(&dump).split("\n\n").filter_map(parse_goroutine).collect()
    } else {
        let divisor = count.div_ceil(MAX_DUMPED_GOROUTINES);
        groups.split("\n\n").filter_map(|group| parse_group(group, divisor)).flatten().collect()
    };
    let is_profiler = |frame: &StackFrame| {
        ["net/http/pprof.", "runtime/pprof."].iter().any(|name| frame.function.starts_with(name))
    };
    goroutines.retain(|goroutine| !goroutine.frames.iter().any(is_profiler));
    Ok(goroutines)
}

/// Parses `goroutine 7 [sync.Mutex.Lock, 3 minutes]:`, then two lines for each frame.
fn parse_goroutine(text: &str) -> Option<ThreadStack> {
    let (header, body) = text.strip_prefix("goroutine ")?.split_once('\n')?;
    let id = header.split(' ').next()?.parse().ok()?;
    // Labels are the application's data.
    let status = header.split_once('[')?.1.split(']').next()?.split(" labels:").next()?;
    let reason = status.split(", ").next()?;
    let minutes =
        status.split(", ").find_map(|part| part.strip_suffix(" minutes")?.parse::<u64>().ok());
    let lines: Vec<_> = body.lines().take_while(|line| !line.starts_with("created by ")).collect();
    let frames = lines.array_windows().filter_map(|[call, location]| {
        let (function, _arguments) = call.rsplit_once('(').filter(|_| !call.starts_with('\t'))?;
        Some(build_frame(function, location.strip_prefix('\t')?))
    });
    let frames: Vec<_> = frames.collect();
    let state = match reason {
        "running" | "runnable" | "preempted" | "copystack" => ThreadState::Running,
        _ if reason.starts_with("GC assist") => ThreadState::Running,
        // Code that C runs has this status too.
        "syscall" if frames.first().is_some_and(|frame| frame.function.contains("._Cfunc_")) => {
            ThreadState::Unknown
        }
        _ => classify_frames(&frames),
    };
    // The arguments are the addresses of the request and its response.
    let handler_calls: Vec<_> = lines.iter().filter(|line| line.contains(".ServeHTTP(")).collect();
    let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(&handler_calls) as u32;
    Some(ThreadStack {
        id,
        request_hash: (!handler_calls.is_empty()).then_some(hash),
        state,
        wait_reason: (state != ThreadState::Running).then(|| reason.to_owned()),
        waited_ms: minutes.map(|minutes| minutes.saturating_mul(60_000)),
        frames,
        ..ThreadStack::default()
    })
}

/// Parses `COUNT @ ADDRESSES`, then `#\tADDRESS\tFUNCTION+OFFSET\tFILE:LINE` for each frame. The
/// ids are random, because this format does not identify a goroutine across dumps.
fn parse_group(text: &str, divisor: usize) -> Option<impl Iterator<Item = ThreadStack> + use<>> {
    let count: usize = text.split_once(" @")?.0.trim().parse().ok()?;
    let frames = text.lines().filter_map(|line| {
        let mut columns = line.strip_prefix("#\t")?.split('\t').filter(|column| !column.is_empty());
        Some(build_frame(columns.nth(1)?.rsplit_once('+')?.0, columns.next()?))
    });
    let frames: Vec<_> = frames.collect();
    let goroutine =
        ThreadStack { state: classify_frames(&frames), frames, ..ThreadStack::default() };
    let copies = repeat_n(goroutine, count.div_ceil(divisor).min(MAX_DUMPED_GOROUTINES));
    Some(copies.map(|goroutine| ThreadStack { id: fastrand::u64(1 << 48..1 << 52), ..goroutine }))
}

fn build_frame(function: &str, location: &str) -> StackFrame {
    let file = location.rsplit_once(':').map_or(location, |(file, _line)| file);
    StackFrame { function: function.to_owned(), module: file.to_owned() }
}

/// A goroutine that matches no rule waits on a channel.
fn classify_frames(frames: &[StackFrame]) -> ThreadState {
    let find_state = |frames: &[StackFrame]| {
        let has_function =
            |prefix: &&str| frames.iter().any(|frame| frame.function.starts_with(*prefix));
        FUNCTION_RULES
            .iter()
            .find(|(_, prefixes)| prefixes.iter().any(has_function))
            .map(|rule| rule.0)
    };
    // Only the leaf's standard-library frames, and their caller, say what the goroutine waits for.
    let leaf_count =
        frames.iter().take_while(|frame| is_library_wait_frame(&frame.function)).count();
    match find_state(&frames[..frames.len().min(leaf_count + 1)]) {
        Some(state) => state,
        // This waits for a connection of the pool, which is a semaphore.
        None if frames.first().is_some_and(|frame| frame.function == "database/sql.(*DB).conn") => {
            ThreadState::Lock
        }
        None => ThreadState::Wait,
    }
}

fn is_library_wait_frame(function: &str) -> bool {
    const PACKAGES: [&str; 12] = [
        "runtime.",
        "sync.",
        "internal/",
        "syscall.",
        "os.",
        "io.",
        "bufio.",
        "bytes.",
        "net.",
        "crypto/tls.",
        "net/http.http2",
        "net/http.(*http2Framer)",
    ];
    let is_grpc_framer = function.starts_with("golang.org/x/net/http2.")
        || function.contains("/transport.(*framer)");
    is_grpc_framer || PACKAGES.iter().any(|package| function.starts_with(package))
}
