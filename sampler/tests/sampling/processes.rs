//! Children, execs, exits and consecutive recordings.

use crate::{
    profile::Profile,
    workload::{DEFAULT_CONFIG, DENIED_NAME, Program},
};

/// The workload runs `third_function`, and then a copy of itself named `name` runs the others.
fn record_second_program(mode: &str, name: &str) -> Profile {
    let program = Program::build_c(&[]);
    program.run_script(&format!("cp workload {name}"));
    program.start(&format!("{mode} 400 ./{name} split 400")).record_profile(DEFAULT_CONFIG).0
}

#[test]
fn executed_program_is_sampled_under_its_own_name() {
    for mode in ["exec", "spawn"] {
        let profile = record_second_program(mode, "second");
        for (process, function) in [("workload", "third_function"), ("second", "first_function")] {
            let share = profile.get_cpu_share(|sample| {
                sample.labels["process"] == process
                    && sample.has_function(function)
                    && sample.frames.iter().any(|frame| frame.module.ends_with(process))
            });
            assert!(share > 0.2, "{mode} {process}: {:#?}", profile.samples);
        }
    }
}

#[test]
fn denied_program_is_neither_sampled_nor_named() {
    for mode in ["exec", "spawn"] {
        let profile = record_second_program(mode, DENIED_NAME);
        assert!(profile.get_cpu_share(|sample| sample.has_function("third_function")) > 0.7);
        let text = format!("{:?} {:?}", profile.samples, profile.comments);
        assert!(!text.contains(DENIED_NAME) && !text.contains("first_function"), "{mode}: {text}");
    }
}

#[test]
fn exited_process_keeps_its_names_after_file_is_deleted() {
    let program = Program::build_c(&[]);
    let mut workload = program.start("split 300");
    let sampler = workload.start_sampler(DEFAULT_CONFIG);
    workload.run();
    let first_recording = sampler.take_recording().unwrap();
    drop((workload, program));

    let second_profile = Profile::from_recording(sampler.take_recording().unwrap());
    let first_profile = Profile::from_recording(first_recording);

    assert!(!sampler.has_processes().unwrap());
    assert!(first_profile.get_cpu_share(|sample| sample.has_function("first_function")) > 0.4);
    assert!(!second_profile.iter_frames().any(|frame| frame.function == "first_function"));
}
