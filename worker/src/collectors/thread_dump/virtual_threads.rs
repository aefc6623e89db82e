//! Dumps a JVM's virtual threads with `Thread.dump_to_file`, which does not pause the JVM.

use std::io::Read;

use anyhow::{Result, ensure};
use fleetcap_jfr::classify_wait;
use fleetcap_protocol::{
    model::{ByteSize, ProcessId},
    observations::{ThreadStack, ThreadState},
};

use super::java::parse_frame;
use crate::{collectors::jfr::JvmStateDirectory, os::inspect::send_jvm_command};

/// About 10,000 threads.
const MAX_DUMP_BYTES: u64 = 16 << 20;
/// The JVM writes every thread, whatever the size of the file.
const MIN_FREE_SPACE: ByteSize = ByteSize::from_mib(1024);
/// Separates Java's thread ids from the operating system's.
const ID_OFFSET: u64 = 1 << 32;

/// Also returns whether the dump was complete.
pub fn dump_virtual_threads(
    process: ProcessId,
    state_directory: &JvmStateDirectory,
) -> Result<(Vec<ThreadStack>, bool)> {
    const FILE_NAME: &str = "threads.txt";
    let staging_directory = state_directory.create_staging_directory()?;
    let volume = staging_directory.read_volume()?;
    ensure!(
        !volume.is_in_memory,
        "the app's temporary directory is a tmpfs, where a dump would count toward its memory usage"
    );
    ensure!(
        volume.free_bytes >= MIN_FREE_SPACE.0,
        "the app's temporary directory has less than {MIN_FREE_SPACE} free"
    );
    let path = staging_directory.get_file_path(FILE_NAME);
    ensure!(!path.contains(['"', '%', '\n']), "Java cannot write to {path}");
    send_jvm_command(process, &format!("Thread.dump_to_file -format=plain \"{path}\""))?;
    let mut bytes = Vec::new();
    staging_directory.take_file(FILE_NAME)?.take(MAX_DUMP_BYTES).read_to_end(&mut bytes)?;
    let threads = String::from_utf8_lossy(&bytes).split("\n#").filter_map(parse_thread).collect();
    Ok((threads, (bytes.len() as u64) < MAX_DUMP_BYTES))
}

/// Parses `23 "name" virtual STATE TIME`, then a line for each frame. Java 21 omits the state.
fn parse_thread(text: &str) -> Option<ThreadStack> {
    let (header, body) = text.split_once('\n')?;
    let (id, rest) = header.split_once(" \"")?;
    let (name, fields) = rest.rsplit_once("\" virtual")?;
    let lines = body.lines().map(|line| line.trim().trim_start_matches("at "));
    let frames: Vec<_> =
        lines.filter(|line| !line.starts_with("- ")).filter_map(parse_frame).collect();
    let java_state = fields.split_whitespace().next();
    let wait = classify_wait(frames.iter().map(|frame| frame.function.as_str()));
    let state = match java_state {
        Some("BLOCKED") => ThreadState::Lock,
        Some("RUNNABLE") => ThreadState::Running,
        Some(_) => wait.unwrap_or(ThreadState::Wait),
        None => wait.unwrap_or(ThreadState::Unknown),
    };
    Some(ThreadStack {
        id: id.parse::<u64>().ok()?.checked_add(ID_OFFSET)?,
        name: name.to_owned(),
        state,
        wait_reason: java_state.filter(|_| state != ThreadState::Running).map(str::to_owned),
        frames,
        ..ThreadStack::default()
    })
}
