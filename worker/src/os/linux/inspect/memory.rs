//! Reads a process's memory usage, and how much more it can allocate.

use std::{
    fs::{self, File},
    io,
    path::Path,
};

use super::{
    root::{ProcessRoot, open_regular_file},
    status::ProcTable,
};

pub struct MemoryUsage {
    /// Resident and swapped memory.
    pub used_bytes: u64,
    /// Private writable mappings, including untouched pages.
    pub writable_bytes: u64,
    /// The minimum of the host's available memory and the remaining limit of each enclosing cgroup.
    pub headroom_bytes: u64,
}

/// The files of one version of the memory controller.
struct CgroupFiles {
    mount: &'static str,
    limit: &'static str,
    usage: &'static str,
    /// The `memory.stat` key of the page cache that the kernel reclaims first.
    inactive_cache_key: &'static str,
    /// The file that has the `oom_kill` counter.
    oom_events: &'static str,
}

const CGROUP_V1: CgroupFiles = CgroupFiles {
    mount: "/sys/fs/cgroup/memory",
    limit: "memory.limit_in_bytes",
    usage: "memory.usage_in_bytes",
    inactive_cache_key: "total_inactive_file",
    oom_events: "memory.oom_control",
};
const CGROUP_V2: CgroupFiles = CgroupFiles {
    mount: "/sys/fs/cgroup",
    limit: "memory.max",
    usage: "memory.current",
    inactive_cache_key: "inactive_file",
    oom_events: "memory.events",
};

impl MemoryUsage {
    pub fn from_pid(pid: u32) -> io::Result<Self> {
        let status = ProcTable::read_status(pid)?;
        let get_size = |name| status.get_size_bytes(name).unwrap_or(0);
        let cgroups = fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap_or_default();
        // A worker in a container cannot access cgroups outside its cgroup namespace. In the
        // target's container, the target's cgroup is the root of the mount.
        let root_pids = [std::process::id(), pid];
        let root_pids = &root_pids[usize::from(cgroups.contains(":/.."))..];
        let roots = root_pids.iter().flat_map(|&pid| ProcessRoot::from_pid(pid));
        let cgroup_headrooms = roots.filter_map(|root| {
            compute_cgroup_headroom(&cgroups, |path| open_regular_file(&root.resolve_path(path)?))
        });
        let host_headroom = ProcTable::read("/proc/meminfo")?.get_size_bytes("MemAvailable");
        Ok(Self {
            used_bytes: get_size("VmRSS") + get_size("VmSwap"),
            writable_bytes: get_size("VmData") + get_size("VmStk"),
            headroom_bytes: cgroup_headrooms.chain(host_headroom).min().unwrap_or(u64::MAX),
        })
    }
}

/// Opens the file that counts the OOM kills in the memory cgroup of `pid`.
pub(super) fn open_oom_events(pid: u32) -> Option<File> {
    let cgroups = fs::read_to_string(format!("/proc/{pid}/cgroup")).ok()?;
    let (path, files) = find_memory_cgroup(&cgroups)?;
    File::open(format!("{}{path}/{}", files.mount, files.oom_events)).ok()
}

/// Finds the cgroup's path in the text of `/proc/PID/cgroup`.
fn find_memory_cgroup(cgroups: &str) -> Option<(&str, CgroupFiles)> {
    let find_cgroup_path = |controller: &str| {
        cgroups.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            controllers.split(',').any(|name| name == controller).then_some(path)
        })
    };
    find_cgroup_path("memory")
        .map(|path| (path, CGROUP_V1))
        .or_else(|| Some((find_cgroup_path("")?, CGROUP_V2)))
}

fn compute_cgroup_headroom(cgroups: &str, open: impl Fn(&Path) -> io::Result<File>) -> Option<u64> {
    let (path, files) = find_memory_cgroup(cgroups)?;
    let get_headroom = |cgroup: &Path| {
        let directory = Path::new(files.mount).join(cgroup);
        let read_table = |name| open(&directory.join(name)).and_then(ProcTable::from_file).ok();
        let (limit, usage) = (
            read_table(files.limit)?.parse_single_number()?,
            read_table(files.usage)?.parse_single_number()?,
        );
        let inactive_bytes =
            read_table("memory.stat").and_then(|stat| stat.get_number(files.inactive_cache_key));
        Some(limit.saturating_sub(usage.saturating_sub(inactive_bytes.unwrap_or(0))))
    };
    Path::new(path.trim_start_matches('/')).ancestors().filter_map(get_headroom).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn headroom_is_the_cgroup_minimum_and_excludes_inactive_cache() {
        let root = tempfile::tempdir().unwrap();
        let cgroup = |path: &str, limit: &str, usage: &str| {
            let directory = root.path().join("sys/fs/cgroup").join(path);
            fs::create_dir_all(&directory).unwrap();
            fs::write(directory.join("memory.max"), limit).unwrap();
            fs::write(directory.join("memory.current"), usage).unwrap();
            fs::write(directory.join("memory.stat"), "anon 5\ninactive_file 30\n").unwrap();
        };
        cgroup("pod", "1000\n", "900\n");
        cgroup("pod/loose", "max\n", "400\n");
        cgroup("pod/tight", "500\n", "490\n");
        let open = |path: &Path| File::open(root.path().join(path.strip_prefix("/").unwrap()));

        assert_eq!(compute_cgroup_headroom("0::/pod/loose\n", open), Some(130));
        assert_eq!(compute_cgroup_headroom("0::/pod/tight\n", open), Some(40));
        assert_eq!(compute_cgroup_headroom("0::/other\n", open), None);
    }
}
