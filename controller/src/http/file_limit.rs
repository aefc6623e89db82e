//! Derives the connection limit from the process's open file limit.

const MAX_CONNECTIONS: usize = 30_000;

/// File descriptors that are reserved for the database, the queue and artifacts.
const RESERVED_FILE_DESCRIPTORS: usize = 400;

/// Raises the open file limit, whose default of 1,024 is too low for a fleet, and derives the
/// connection limit from it.
pub(super) fn compute_max_connections() -> usize {
    #[cfg(target_os = "linux")]
    let file_limit = {
        use rustix::process::{Resource::Nofile, getrlimit, setrlimit};
        let (mut limit, required_limit) =
            (getrlimit(Nofile), (MAX_CONNECTIONS + RESERVED_FILE_DESCRIPTORS) as u64);
        if limit.current.is_some_and(|current| current < required_limit) {
            limit.current =
                Some(limit.maximum.map_or(required_limit, |maximum| maximum.min(required_limit)));
            let _ = setrlimit(Nofile, limit);
        }
        getrlimit(Nofile).current.map_or(usize::MAX, |current| current as usize)
    };
    #[cfg(not(target_os = "linux"))]
    let file_limit = usize::MAX;
    file_limit.saturating_sub(RESERVED_FILE_DESCRIPTORS).clamp(64, MAX_CONNECTIONS)
}
