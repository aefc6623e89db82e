//! Measures the speed and the peak memory of reports on ETL traces, on Linux.
//!
//! `cargo bench -p fleetcap-analysis --bench etl` generates traces. With `-- FILE...`, it measures
//! those files instead. Each measurement has its own process, and the best of three counts.

#[allow(dead_code)]
#[path = "../../tests/analysis/support/etl.rs"]
mod etl;
#[allow(dead_code)]
#[path = "../../tests/analysis/support/trace.rs"]
mod trace;
mod workload;

use std::{
    env, fs,
    io::Read,
    path::{Path, PathBuf},
    process::Command,
    time::Instant,
};

use fleetcap_analysis::{Input, analyse};
use serde::{Deserialize, Serialize};

/// In a child process, the number of hosts that have the file.
const HOST_COUNT_VARIABLE: &str = "BENCHMARK_HOST_COUNT";
const RUN_COUNT: usize = 3;

#[derive(Serialize, Deserialize)]
struct Measurement {
    cpu_seconds: f64,
    wall_seconds: f64,
    peak_megabytes: f64,
}

fn main() {
    let arguments = env::args().skip(1).filter(|argument| !argument.starts_with('-'));
    let files: Vec<_> = arguments.map(PathBuf::from).collect();
    if let Ok(host_count) = env::var(HOST_COUNT_VARIABLE) {
        let measurement = measure_report(&files[0], host_count.parse().unwrap());
        return println!("{}", serde_json::json!(measurement));
    }
    println!("hosts threads  decompressed     CPU    wall  MB/s of CPU  peak memory");
    files.iter().for_each(|file| print_measurement(file, 1, 1));
    if files.is_empty() {
        let directory = tempfile::tempdir().unwrap();
        let write_trace = |name: &str, seconds| {
            let path = directory.path().join(name);
            fs::write(&path, workload::generate_trace(seconds, true)).unwrap();
            path
        };
        let short_trace = write_trace("6-seconds.etl", 6);
        for (host_count, thread_count) in [(1, 1), (12, 1), (12, 2)] {
            print_measurement(&short_trace, host_count, thread_count);
        }
        print_measurement(&write_trace("77-seconds.etl", 77), 1, 1);
    }
}

fn print_measurement(file: &Path, host_count: usize, thread_count: usize) {
    let run_child = |_| -> Measurement {
        let mut command = Command::new(env::current_exe().unwrap());
        command.arg(file).env(HOST_COUNT_VARIABLE, host_count.to_string());
        let output = command.env("RAYON_NUM_THREADS", thread_count.to_string()).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        serde_json::from_slice(&output.stdout).unwrap()
    };
    let best = (0..RUN_COUNT).map(run_child).min_by(|a, b| a.cpu_seconds.total_cmp(&b.cpu_seconds));
    let Measurement { cpu_seconds, wall_seconds, peak_megabytes } = best.unwrap();
    let megabytes = (host_count * sum_decompressed_bytes(file)) as f64 / 1e6;
    println!(
        "{host_count:5} {thread_count:7} {megabytes:10.0} MB {cpu_seconds:5.2} s \
         {wall_seconds:5.2} s {:12.0} {peak_megabytes:9.0} MB  {}",
        megabytes / cpu_seconds,
        file.file_name().unwrap().display(),
    );
}

/// Includes extracting an archive, reading its PDB files, and rendering the text.
fn measure_report(file: &Path, host_count: usize) -> Measurement {
    let create_input = |index| Input {
        path: file.to_owned(),
        host: Some(format!("web-{index}")),
        capture: None,
        truncated: false,
    };
    let started_at = Instant::now();
    let report = analyse(&(0..host_count).map(create_input).collect::<Vec<_>>()).unwrap();
    std::hint::black_box(report.render_text(20, 100));
    let wall_seconds = started_at.elapsed().as_secs_f64();
    assert!(!report.truncated && report.hosts.len() == host_count, "{:#?}", report.notes);

    let read_thread_ns = |task: fs::DirEntry| -> f64 {
        let schedstat = fs::read_to_string(task.path().join("schedstat")).unwrap();
        schedstat.split(' ').next().unwrap().parse().unwrap()
    };
    let cpu_ns: f64 = fs::read_dir("/proc/self/task").unwrap().flatten().map(read_thread_ns).sum();
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    let peak_kib: f64 = peak.trim_end_matches("kB").trim().parse().unwrap();
    Measurement { cpu_seconds: cpu_ns / 1e9, wall_seconds, peak_megabytes: peak_kib * 1024.0 / 1e6 }
}

/// Sums the used bytes that each buffer's header states.
fn sum_decompressed_bytes(file: &Path) -> usize {
    let mut content = fs::read(file).unwrap();
    if content.starts_with(b"PK") {
        let mut archive = zip::ZipArchive::new(fs::File::open(file).unwrap()).unwrap();
        let index = archive.file_names_raw().position(|name| name.ends_with(b".etl")).unwrap();
        content.clear();
        archive.by_index(index).unwrap().read_to_end(&mut content).unwrap();
    }
    let read_u32 =
        |offset| Some(u32::from_le_bytes(*content.get(offset..)?.first_chunk()?) as usize);
    let get_next_offset =
        |&offset: &usize| Some(offset + read_u32(offset).filter(|&size| size > 0)?);
    std::iter::successors(Some(0), get_next_offset).filter_map(|offset| read_u32(offset + 48)).sum()
}
