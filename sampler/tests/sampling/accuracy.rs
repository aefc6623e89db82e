//! Shares and totals against the workloads' own measurements.
//!
//! By default, the runs are short and the tolerance is wide. With `SAMPLER_ACCURACY=1`, each run has
//! over 2,000 samples and must be within 3 points; `--nocapture` prints the figures.

use fleetcap_sampler::{Config, check_access};

use crate::{
    profile::Profile,
    workload::{DEFAULT_CONFIG, Measurements, Program},
};

/// Returns the CPU time of a run in milliseconds, and the tolerance of a share.
fn get_scale() -> (u32, f64) {
    if std::env::var_os("SAMPLER_ACCURACY").is_some() { (21_000, 0.03) } else { (1500, 0.12) }
}

/// Also checks that the stacks are complete, and returns the profile.
fn check_cpu_shares(program: &Program, name: &str, parameter: u32, tolerance: f64) -> Profile {
    let mut workload = program.start(&format!("{name} {} {parameter}", get_scale().0));
    let (profile, measurements) = workload.record_profile(DEFAULT_CONFIG);
    let truncated_share = profile.get_cpu_share(|sample| sample.has_function("[truncated]")).abs();
    println!("{name}: {:.2}% truncated; {:?}", 100.0 * truncated_share, profile.comments);
    for sample in profile.samples.iter().filter(|sample| sample.has_function("[truncated]")) {
        let frames =
            sample.frames.iter().map(|frame| format!("{}@{:x}", frame.function, frame.address));
        println!("truncated: {}", frames.collect::<Vec<_>>().join(" "));
    }
    assert_shares(&profile, "cpu", &measurements, tolerance);
    assert!(truncated_share <= tolerance / 3.0, "{truncated_share}");
    profile
}

fn assert_shares(profile: &Profile, sample_type: &str, expected: &Measurements, tolerance: f64) {
    let expected_total: f64 = expected.values().sum();
    let total = profile
        .sum_values(sample_type, |sample| expected.keys().any(|name| sample.has_function(name)));
    println!("{sample_type}: {:.1}% of the measured total", 100.0 * total / expected_total);
    for (name, expected_value) in expected {
        let share = profile.sum_values(sample_type, |sample| sample.has_function(name)) / total;
        let expected_share = expected_value / expected_total;
        println!("{name}: {:.1}%, expected {:.1}%", 100.0 * share, 100.0 * expected_share);
        assert!((share - expected_share).abs() <= tolerance, "{name}: {share} {expected_share}");
    }
    assert!((0.5..2.0).contains(&(total / expected_total)), "{total} {expected_total}");
}

#[test]
fn blocked_threads_have_no_cpu_time() {
    let profile = check_cpu_shares(&Program::build_c(&[]), "blocked", 100, get_scale().1);
    assert!(profile.get_cpu_share(|sample| sample.has_function("main")) > 0.95);
}

#[test]
fn time_in_zlib_is_attributed_to_caller() {
    let profile = check_cpu_shares(&Program::build_c(&[]), "zlib", 0, get_scale().1);
    assert!(profile.get_cpu_share(|sample| sample.has_function("deflate")) > 0.4);
}

#[test]
fn time_in_openssl_assembly_is_attributed_to_caller() {
    let profile = check_cpu_shares(&Program::build_c(&[]), "openssl", 0, get_scale().1);
    assert!(profile.get_cpu_share(|sample| sample.frames[0].module.contains("libcrypto")) > 0.4);
}

#[test]
fn time_in_vdso_is_attributed_to_caller() {
    let profile = check_cpu_shares(&Program::build_c(&[]), "vdso", 0, get_scale().1);
    assert!(profile.iter_frames().any(|frame| frame.module == "[vdso]"));
}

#[test]
fn stripped_go_has_names_and_callers_of_frameless_functions() {
    let profile = check_cpu_shares(&Program::build_stripped_go(), "split", 0, get_scale().1);
    let frame = profile.iter_frames().find(|frame| frame.function == "main.compute").unwrap();
    assert!(frame.source_path.ends_with("/workload.go"), "{frame:?}");
    assert!(profile.get_cpu_share(|sample| sample.has_function("runtime.goexit")) > 0.8);
}

#[test]
fn time_in_go_assembly_is_attributed_to_caller() {
    check_cpu_shares(&Program::build_stripped_go(), "sha512", 0, get_scale().1);
}

/// Without a shorter period, the 35% of `first_function` would be 0%.
#[test]
fn threads_shorter_than_period_are_sampled() {
    let profile =
        check_cpu_shares(&Program::build_c(&[]), "short-threads", 3800, get_scale().1 * 1.5);
    assert!(profile.get_cpu_share(|sample| sample.labels["thread"] == "long-task") > 0.3);
}

/// Without a shorter initial period, the 50% of `first_function` would be 0%.
#[test]
fn long_lived_threads_that_use_less_than_period_are_sampled() {
    check_cpu_shares(&Program::build_c(&[]), "light-threads", 200, 0.12);
}

#[test]
fn processes_shorter_than_period_are_sampled() {
    check_cpu_shares(&Program::build_c(&[]), "short-processes", 5000, get_scale().1 * 1.5);
}

#[test]
fn off_cpu_time_matches_measured_waits() {
    let mut workload = Program::build_c(&[]).start(&format!("waits {} 200000", get_scale().0));
    let sampler = workload.start_sampler(Config { off_cpu: true, ..DEFAULT_CONFIG });
    let measurements = workload.run();
    let recording = sampler.take_recording().unwrap();
    if check_access().unwrap().kernel_frames {
        let profile = Profile::from_recording(recording);
        assert_shares(&profile, "off-cpu", &measurements, get_scale().1 * 1.5);
        assert!(
            profile
                .iter_frames()
                .any(|frame| frame.module == "[kernel]" && frame.function == "schedule")
        );
    } else {
        assert_eq!(recording.list_gaps()[0].measurement, "off-CPU time");
    }
}

#[test]
fn frequent_waits_are_sampled_and_never_exceed_measured_total() {
    if !check_access().unwrap().kernel_frames {
        assert!(std::env::var_os("CI").is_none(), "CI must run every test");
        return eprintln!("SKIPPED frequent_waits: it needs CAP_PERFMON");
    }
    let mut workload = Program::build_c(&[]).start(&format!("waits {} 500", get_scale().0));
    let (profile, measurements) =
        workload.record_profile(Config { off_cpu: true, ..DEFAULT_CONFIG });
    // The measurements include the time until the thread gets a CPU, so they are upper bounds.
    let waits = ["wait_long", "wait_short"].map(|name| {
        let sampled_ns = profile.sum_values("off-cpu", |sample| sample.has_function(name));
        println!("{name}: {sampled_ns} ns, expected at most {}", measurements[name]);
        sampled_ns
    });
    assert!(waits[0] > 0.0 && waits[0] + waits[1] <= 1.1 * measurements.values().sum::<f64>());
}

#[test]
fn page_faults_match_resource_usage() {
    let mut workload = Program::build_c(&[]).start(&format!("page-faults {}", get_scale().0));
    let (profile, measurements) =
        workload.record_profile(Config { page_faults: true, ..DEFAULT_CONFIG });
    assert_shares(&profile, "page-faults", &measurements, get_scale().1 * 1.5);
}
