//! The tar archive of all of a job's files, read with curl and tar.

use std::fs;

use fleetcap_test_support::*;

/// Builds a command that saves the archive of the last job as `job.tar`.
fn build_download_command(fleet: &Fleet) -> Option<Cli> {
    let context = fleet.read_context();
    write_file(fleet.path("ca.pem"), context.ca.unwrap());
    let arguments = format!(
        "--silent --show-error --fail --noproxy * --cacert ca.pem --output job.tar \
         --oauth2-bearer {} https://{}/api/v1/jobs/last/artifacts",
        context.token.unwrap().expose(),
        fleet.api_port
    );
    Some(fleet.build_program_cli(find_program("curl")?, &arguments))
}

#[test]
fn archive_equals_download_directory() {
    let Some(fleet) = Fleet::start() else { return };
    let Some(download_command) = build_download_command(&fleet) else { return };
    let hosts = ["web-1", "web-2"].map(|name| fleet.build_host(name).start());
    let script = r#"cd "$FLEETCAP_OUT"; mkdir deep; : >empty; head -c 512 /dev/urandom >block
        echo x >"deep/café $(printf %0150d 0).txt""#;
    hosts.iter().for_each(|host| host.override_step("snapshot", script));
    let job = fleet.build_cli("capture trace --on all --for 0s --yes --out expected").run_json();
    let id = as_text(&job["id"]);

    download_command.assert_success();

    fleet.build_program_cli("tar", "--extract --file job.tar").assert_success();
    assert_eq!(list_files_recursively(fleet.path(id)).len(), 7);
    let diff_arguments = format!("--recursive --exclude manifest.json expected {id}");
    fleet.build_program_cli("diff", &diff_arguments).assert_success();
    let manifest: Value =
        serde_json::from_str(&read_text(fleet.path(id).join("manifest.json"))).unwrap();
    assert_eq!((&manifest["complete"], &manifest["captures"]), (&json!(true), &job["captures"]));
    assert_eq!(fleet.get("/audit?action=artifact.download")[0]["detail"], "archive; 6 files");

    fleet.build_cli("delete last --yes").assert_success();
    build_download_command(&fleet).unwrap().run().assert_output_contains(&["410"]);
}

#[test]
fn corrupt_file_aborts_archive() {
    let Some(fleet) = Fleet::start() else { return };
    let Some(download_command) = build_download_command(&fleet) else { return };
    let _host = fleet.build_host("web-1").start();
    fleet.build_cli("capture trace --on all --for 0s --yes").assert_success();
    let stored_files = list_files_recursively(fleet.path("controller-data"));
    let stored_file = stored_files.iter().find(|file| file.ends_with("trace.bin")).unwrap();
    write_file(stored_file, read_text(stored_file).to_uppercase());

    assert_ne!(download_command.run().code, 0);

    assert_contains_all(fleet.controller.log(), &["trace.bin to an archive"]);
}

#[test]
fn controller_does_not_buffer_archive_in_memory() {
    const FILE_SIZE: usize = 128 << 20;
    let Some(fleet) = Fleet::start() else { return };
    let Some(download_command) = build_download_command(&fleet) else { return };
    let host = fleet.build_host("web-1").start();
    host.override_step("snapshot", &format!(r#"truncate -s {FILE_SIZE} "$FLEETCAP_OUT/large""#));
    fleet.build_cli("capture trace --on all --for 0s --yes").assert_success();
    let peak_before = get_peak_memory_bytes(fleet.controller.pid());

    download_command.assert_success();

    assert!(fs::metadata(fleet.path("job.tar")).unwrap().len() as usize > FILE_SIZE);
    let growth_bytes = get_peak_memory_bytes(fleet.controller.pid()) - peak_before;
    assert!(growth_bytes < FILE_SIZE / 4, "{growth_bytes} bytes for a file of {FILE_SIZE}");
}
