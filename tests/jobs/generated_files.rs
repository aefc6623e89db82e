//! Files that are generated from the built binaries. To update them, run the tests with
//! `UPDATE_GOLDEN=1` and review the diff.

use std::{collections::BTreeSet, env, fmt::Write, path::PathBuf};

use fleetcap_test_support::*;

fn read_or_update(relative_path: &str, actual: &str) -> String {
    let path = PathBuf::from(env!("CARGO_MANIFEST_DIR")).join(relative_path);
    if env::var_os("UPDATE_GOLDEN").is_some() {
        std::fs::write(&path, actual).unwrap();
    }
    read_text(path)
}

#[test]
fn cli_reference_matches_help_output() {
    let mut reference = "# CLI reference\n\nGenerated from `--help`. [The CLI guide](cli.md) has \
                         examples.\n"
        .to_owned();
    append_help(&Sandbox::new(), "", &mut reference);

    let is_current = read_or_update("docs/cli-reference.md", &reference) == reference;

    assert!(is_current, "docs/cli-reference.md is outdated; run this test with UPDATE_GOLDEN=1");
}

fn append_help(sandbox: &Sandbox, command: &str, reference: &mut String) {
    let cli = sandbox.build_fleetcap_cli(&format!("{command} --help")).env("COLUMNS", "100");
    let help = cli.assert_success().stdout;
    let lines: Vec<_> = help.trim_end().lines().map(str::trim_end).collect();
    write!(reference, "\n## fleetcap{command}\n\n```text\n{}\n```\n", lines.join("\n")).unwrap();
    // The top level has several groups of commands, each under its own heading.
    let sections = lines.split(|line| line.is_empty()).filter(|section| match section.first() {
        Some(&"Commands:") => true,
        Some(heading) => command.is_empty() && heading.ends_with(':') && *heading != "Options:",
        None => false,
    });
    let entries =
        sections.flat_map(|section| &section[1..]).filter(|line| !line.starts_with("   "));
    for name in
        entries.filter_map(|line| line.split_whitespace().next()).filter(|name| *name != "help")
    {
        append_help(sandbox, &format!("{command} {name}"), reference);
    }
}

/// Some metrics appear only after their first event, so this allows additional names.
#[test]
fn every_pinned_metric_is_exported() {
    let Some(fleet) = Fleet::start() else { return };
    let port = Port::reserve();
    let _host =
        fleet.build_host("web-1").with_config(&format!("metrics_listen = '{port}'")).start();
    fleet.build_cli("capture trace --on all --for 0s --yes").assert_success();
    wait_until("the job's duration is recorded", || {
        fleet.get_metric("fleetcap_job_seconds_count") == Some(1.0)
    });

    let controller_metrics = fleet.get_monitoring_endpoint("/metrics").unwrap().1;
    let metrics = controller_metrics + &http_get(&format!("http://{port}/metrics")).unwrap().1;

    let actual: BTreeSet<_> =
        metrics.lines().filter_map(|line| line.strip_prefix("# TYPE ")).collect();
    let listing: String = actual.iter().flat_map(|line| [line, "\n"]).collect();
    let expected = read_or_update("conventions/golden/metrics.txt", &listing);
    let missing: Vec<_> = expected.lines().filter(|line| !actual.contains(line)).collect();
    assert!(!expected.is_empty() && missing.is_empty(), "missing metrics: {missing:?}");
}
