//! An export that is much larger than its profile.

use std::fs;

use fleetcap_test_support::*;

const COPY_PROFILE_RECIPE: &str = r#"
[start]
run = ["true"]

[stop]
run = ["sh", "-c", "cp \"$0\" \"$FLEETCAP_OUT\"; echo >\"$FLEETCAP_OUT/tool.log\"", "@HOST@/cpu.pprof"]
"#;
const STACK_COUNT: usize = 1000;
const SHARED_FRAME_COUNT: usize = 60;
const SHARED_NAME_LENGTH: usize = 4000;

/// Encodes a protocol buffer field, with its number or length as a three-byte varint.
fn encode_field(key: u8, number: usize, body: &[u8]) -> Vec<u8> {
    [&[key, number as u8 | 128, (number >> 7) as u8 | 128, (number >> 14) as u8], body].concat()
}

/// Builds a pprof profile in which every stack has the shared frames, then one unique frame.
fn build_profile() -> Vec<u8> {
    let encode_number = |field: u8, value| encode_field(field << 3, value, &[]);
    let encode_message = |field: u8, body: &[u8]| encode_field(field << 3 | 2, body.len(), body);
    let mut parts = vec![encode_message(1, &[encode_number(1, 1), encode_number(2, 2)].concat())];
    parts.extend(["", "samples", "count"].map(|text| encode_message(6, text.as_bytes())));
    for id in 3..STACK_COUNT + 4 {
        let name = if id == 3 { "x".repeat(SHARED_NAME_LENGTH) } else { format!("{id:05}") };
        parts.push(encode_message(6, name.as_bytes()));
        parts.push(encode_message(5, &[encode_number(1, id), encode_number(2, id)].concat()));
        parts.push(encode_message(
            4,
            &[encode_number(1, id), encode_message(4, &encode_number(1, id))].concat(),
        ));
        let frames =
            [encode_number(1, id), encode_number(1, 3).repeat(SHARED_FRAME_COUNT)].concat();
        parts.push(encode_message(2, &[frames, encode_number(2, (id > 3).into())].concat()));
    }
    parts.concat()
}

#[test]
fn controller_does_not_buffer_export_in_memory() {
    let Some(fleet) = Fleet::start() else { return };
    let host = fleet.build_host("web-1").with_recipe("copy", COPY_PROFILE_RECIPE).start();
    write_file(host.path("cpu.pprof"), build_profile());
    fleet.build_cli("capture copy --on all --for 0s").assert_success();
    assert_contains_all(
        fleet.build_cli("report last").run_json()["notes"].to_string(),
        &["tool.log"],
    );
    let peak_before = get_peak_memory_bytes(fleet.controller.pid());

    fleet.build_cli("report last --export out.folded").assert_success();

    let line_length = SHARED_FRAME_COUNT * (SHARED_NAME_LENGTH + 1) + "00004 1\n".len();
    let export_size = fs::metadata(fleet.path("out.folded")).unwrap().len() as usize;
    assert_eq!(export_size, STACK_COUNT * line_length);
    let growth_bytes = get_peak_memory_bytes(fleet.controller.pid()) - peak_before;
    assert!(growth_bytes < export_size / 4, "{growth_bytes} bytes for an export of {export_size}");
}
