//! Names and stacks for stripped, replaced, malformed and generated code.

use std::{fs, os::unix::fs::FileExt};

use fleetcap_sampler::{BlockedStack, JitMethod, read_stacks};

use crate::{
    profile::{Profile, Sample},
    workload::{DEFAULT_CONFIG, Program, open_file},
};

fn assert_function_is_hot(profile: &Profile, name: &str) {
    let share = profile.get_cpu_share(|sample| sample.has_function(name));
    assert!(share > 0.4, "{name}: {share} of {:#?}", profile.samples);
}

fn read_build_id(program: &Program) -> String {
    program.run_script("readelf -n workload | sed -n 's/.*Build ID: //p'").trim_end().to_owned()
}

#[test]
fn stripped_program_has_complete_stacks_with_build_id_and_addresses() {
    let program = Program::build_c(&[]);
    let symbols = program.run_script("nm -S --radix=d workload; strip workload");
    let has_function = |sample: &Sample, name: &str| {
        let line = symbols.lines().find(|line| line.ends_with(&format!(" {name}"))).unwrap();
        let numbers: Vec<u64> = line.split(' ').map_while(|field| field.parse().ok()).collect();
        let mut frames = sample.frames.iter().filter(|frame| frame.module.ends_with("/workload"));
        frames.any(|frame| (numbers[0]..numbers[0] + numbers[1]).contains(&frame.address))
    };

    let (profile, _) = program.start("split 1000").record_profile(DEFAULT_CONFIG);

    assert!(profile.get_cpu_share(|sample| has_function(sample, "_start")) >= 0.97);
    assert!(profile.get_cpu_share(|sample| has_function(sample, "first_function")) > 0.5);
    let frame = profile.iter_frames().find(|frame| frame.module.ends_with("/workload")).unwrap();
    assert_eq!((&*frame.function, &frame.build_id), ("", &read_build_id(&program)));
}

#[test]
fn debug_file_is_found_by_build_id() {
    let program = Program::build_c(&[]);
    let build_id = read_build_id(&program);
    let directory = format!("usr/lib/debug/.build-id/{}", &build_id[..2]);
    program.run_script(&format!(
        "mkdir -p {directory}; objcopy --only-keep-debug workload {directory}/{}.debug; \
         strip workload",
        &build_id[2..]
    ));
    let (profile, _) = program.start("split 300").record_profile(DEFAULT_CONFIG);
    assert_function_is_hot(&profile, "first_function");
}

#[test]
fn embedded_debug_file_is_read() {
    let program = Program::build_c(&[]);
    program.run_script(
        "objcopy --only-keep-debug workload debug; xz debug; strip workload; \
         objcopy --add-section .gnu_debugdata=debug.xz workload",
    );
    let (profile, _) = program.start("split 300").record_profile(DEFAULT_CONFIG);
    assert_function_is_hot(&profile, "first_function");
}

#[test]
fn replaced_executable_keeps_its_own_names() {
    let program = Program::build_c(&[]);
    let mut workload = program.start("split 300");
    program
        .run_script("objcopy --redefine-sym first_function=renamed workload new; mv new workload");
    assert_function_is_hot(&workload.record_profile(DEFAULT_CONFIG).0, "first_function");
}

#[test]
fn malformed_elf_file_is_reported_and_keeps_its_module() {
    let program = Program::build_c(&[]);
    // The loader does not use `e_shoff`, which is at offset 40.
    program.run_script("printf ZZZZZZZZ | dd of=workload bs=1 seek=40 conv=notrunc");

    let (profile, _) = program.start("zlib 300").record_profile(DEFAULT_CONFIG);

    assert_function_is_hot(&profile, "deflate");
    let path = program.path.to_str().unwrap();
    assert!(profile.iter_frames().any(|frame| frame.module == path));
    let expected_comment = format!("cannot read {path}: malformed ELF file");
    assert!(profile.comments.iter().any(|comment| comment.starts_with(&expected_comment)));
}

#[test]
fn stack_beyond_copy_is_completed_by_frame_pointers_or_marked_truncated() {
    let record_profile =
        |flag| Program::build_c(&[flag]).start("deep 300").record_profile(DEFAULT_CONFIG).0;

    let profile = record_profile("-fno-omit-frame-pointer");
    let is_complete = |sample: &Sample| {
        let recursion_depth =
            sample.frames.iter().filter(|frame| frame.function == "recurse").count();
        recursion_depth == 21 && sample.has_function("main")
    };
    assert!(profile.get_cpu_share(is_complete) > 0.7, "{:#?}", profile.samples);

    let profile = record_profile("-fomit-frame-pointer");
    assert_function_is_hot(&profile, "first_function");
    assert_function_is_hot(&profile, "[truncated]");
}

#[test]
fn generated_code_is_named_by_supplied_methods_before_perf_map() {
    let program = Program::build_c(&[]);
    for (is_supplied, expected_name, expected_module) in
        [(false, "JS:*mapped (app.js)", "[jit]"), (true, "Shop.Supplied", "Shop.dll")]
    {
        let mut workload = program.start("generated 300");
        let (pid, sampler) = (workload.child.id(), workload.start_sampler(DEFAULT_CONFIG));
        let address = workload.run()["address"] as u64;
        let directory = program.directory.path().join("tmp");
        fs::create_dir_all(&directory).unwrap();
        let lines =
            format!("{address:x} 40 replaced\ninvalid\n0x{address:x} 40 JS:*mapped (app.js)\n");
        fs::write(directory.join(format!("perf-{pid}.map")), lines).unwrap();

        let mut recording = sampler.take_recording().unwrap();
        let (name, module) = ("Shop.Supplied".into(), "Shop.dll".into());
        let method = JitMethod { address, size: 0x40, name, module };
        recording.add_jit_methods(pid, is_supplied.then_some(method));
        let profile = Profile::from_recording(recording);

        let is_expected = |sample: &Sample| {
            let leaf = &sample.frames[0];
            (&*leaf.function, &*leaf.module) == (expected_name, expected_module)
                && sample.has_function("main")
        };
        assert!(profile.get_cpu_share(is_expected) > 0.5, "{:#?}", profile.samples);
    }
}

#[test]
fn supplied_method_has_its_caller_once_with_or_without_stack_frame() {
    let program = Program::build_c(&["-fno-omit-frame-pointer"]);
    for is_frameless in [0, 1] {
        let mut workload = program.start(&format!("generated 300 {is_frameless}"));
        let sampler = workload.start_sampler(DEFAULT_CONFIG);
        let address = workload.run()["address"] as u64;

        let mut recording = sampler.take_recording().unwrap();
        let method = JitMethod { address, size: 0x40, name: "Leaf".into(), module: String::new() };
        recording.add_jit_methods(workload.child.id(), [method]);
        let profile = Profile::from_recording(recording);

        let is_expected = |sample: &Sample| {
            let names = sample.frames.iter().map(|frame| &*frame.function);
            names.take(3).eq(["Leaf", "run_measured", "main"])
        };
        assert!(profile.get_cpu_share(is_expected) > 0.5, "{:#?}", profile.samples);
    }
}

#[test]
fn blocked_thread_is_unwound_without_its_frame_pointer() {
    for flag in ["-fomit-frame-pointer", "-O0"] {
        let workload = Program::build_c(&[flag]).start("split 0");
        let pid = workload.child.id();
        // The file is `running` until the workload blocks. Its last fields are the two pointers.
        let read_pointers = || {
            let text = fs::read_to_string(format!("/proc/{pid}/syscall")).unwrap();
            let parse_field = |field: &str| u64::from_str_radix(field.strip_prefix("0x")?, 16).ok();
            let mut fields = text.split_whitespace().rev().map(parse_field);
            Some((fields.next()??, fields.next()??))
        };
        let (instruction_pointer, stack_pointer) =
            std::iter::repeat_with(read_pointers).flatten().next().unwrap();
        let mut bytes = vec![0; 16 << 10];
        let memory = fs::File::open(format!("/proc/{pid}/mem")).unwrap();
        let length = memory.read_at(&mut bytes, stack_pointer).unwrap();
        bytes.truncate(length);

        let stack = BlockedStack { instruction_pointer, stack_pointer, bytes };
        let stacks = read_stacks(pid, [stack], open_file).unwrap();

        let names: Vec<&str> = stacks[0].iter().map(|frame| &*frame.function).collect();
        assert!(names.contains(&"main") && names.ends_with(&["_start"]), "{flag}: {names:?}");
        assert!(stacks[0][0].module.contains("libc"));
    }
}
