//! Reads the files of `/proc` that describe a process.

use std::{fs, io};

use procfs_core::{
    FromBufRead,
    process::{MMPermissions, MemoryMap, MemoryMaps},
};

/// Returns an empty list if the process has exited.
pub fn list_threads(pid: u32) -> Vec<u32> {
    let entries = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

/// Returns `None` for the name of the first thread, which may be a process title with secrets.
pub fn read_thread_name(pid: u32, tid: u32) -> Option<String> {
    let read_name = |tid| read_text(&format!("/proc/{pid}/task/{tid}/comm")).ok();
    let name = read_name(tid).filter(|name| Some(name) != read_name(pid).as_ref())?;
    Some(name.trim_end().to_owned())
}

pub fn read_executable_mappings(pid: u32) -> io::Result<Vec<MemoryMap>> {
    let text = read_text(&format!("/proc/{pid}/maps"))?;
    let maps = MemoryMaps::from_buf_read(text.as_bytes()).map_err(io::Error::other)?;
    Ok(maps.into_iter().filter(|map| map.perms.contains(MMPermissions::EXECUTE)).collect())
}

/// Returns the id that a process or thread has in its own PID namespace.
pub fn read_namespace_id(id: u32) -> Option<u32> {
    read_status_field(id, "NSpid")?.split_whitespace().last()?.parse().ok()
}

pub fn read_status_field(pid: u32, name: &str) -> Option<String> {
    let status = read_text(&format!("/proc/{pid}/status")).ok()?;
    let value = status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?;
    Some(value.trim().to_owned())
}

/// Names and paths in `/proc` are arbitrary bytes.
fn read_text(path: &str) -> io::Result<String> {
    Ok(String::from_utf8_lossy(&fs::read(path)?).into_owned())
}
