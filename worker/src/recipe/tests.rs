use std::path::Path;

use fleetcap_protocol::{
    model::{DurationMs, ParamValue, ValidationError},
    wire::CaptureSpec,
};

use super::{PlanRequest, Recipe, list_built_in_recipes};
use crate::{os, settings::Settings};

fn parse_recipe(text: &str) -> Result<Recipe, ValidationError> {
    Recipe::parse(text, Path::new("example.toml"), false)
}

/// The arguments of the start step, given a parameter `x` with these `keys`.
fn resolve_arguments(
    keys: &str,
    arguments: &str,
    value: Option<&str>,
) -> Result<Vec<String>, ValidationError> {
    let recipe = parse_recipe(&format!(
        "app = 'optional'\n[params.x]\n{keys}\n[start]\nrun = ['{{fleetcap}}', {arguments}]"
    ))?;
    let start = CaptureSpec {
        app_filter: None,
        recipe: "example".into(),
        params: value
            .map(|value| ("x".to_owned(), ParamValue::Text(value.into())))
            .into_iter()
            .collect(),
        app: None,
        stop_timeout: DurationMs::from_secs(1),
        snapshot_every: None,
        may_suspend_apm: false,
        may_restart_app: false,
        run_as: None,
        ring: None,
        unknown_fields: Default::default(),
    };
    let capture = "0123456789ab-0".parse()?;
    let plan = recipe.build_plan(&PlanRequest {
        capture,
        start: &start,
        may_pause_app: false,
        settings: &Settings::default(),
    })?;
    let mut command = plan.start.unwrap().command;
    assert_eq!(command.remove(0), os::SELF_PROGRAM_PLACEHOLDER);
    Ok(command)
}

#[test]
fn every_built_in_recipe_is_valid() {
    assert!(list_built_in_recipes().iter().any(|recipe| recipe.name == "dotnet-cpu"));
}

#[test]
fn a_value_stays_text_inside_its_one_argument() {
    let shell_syntax = "a b; $(rm x) {out} '\"";
    let arguments =
        resolve_arguments("type = 'string'", "'{x}', '--x={x}', '{{x}}', '}'", Some(shell_syntax))
            .unwrap();
    assert_eq!(arguments, [shell_syntax, &format!("--x={shell_syntax}"), "{x}", "}"]);
}

#[test]
fn a_value_cannot_become_an_option_unless_the_recipe_wrote_it() {
    for (keys, arguments, value) in [
        ("type = 'string'", "'{x}'", "--output=/etc/passwd"),
        ("type = 'string'", "'{app}{x}'", "-f"),
        ("type = 'list'", "'{x}'", " -f, a"),
        ("type = 'integer'", "'{x}'", "-9"),
    ] {
        assert!(
            resolve_arguments(keys, arguments, Some(value)).unwrap_err().0.contains("option"),
            "{value}"
        );
    }
    assert_eq!(
        resolve_arguments("type = 'choice'\nchoices = ['-g']", "'{x}'", Some("-g")).unwrap(),
        ["-g"]
    );
    assert_eq!(resolve_arguments("type = 'integer'\ndefault = -1", "'{x}'", None).unwrap(), ["-1"]);
}

#[test]
fn each_parameter_type_has_one_canonical_format() {
    for (kind, arguments, value, expected) in [
        ("duration", "'{x} {x:ms}'", "1.5 s", "1.5 1500"),
        ("duration", "'{x}'", "2m", "120"),
        ("size", "'{x} {x:mib}'", "2MB", "2000000 2"),
        ("boolean", "'{x}'", "Yes", "true"),
        ("integer", "'{x}'", " 07", "7"),
        ("list", "'{x}'", "a, b,", "a,b"),
    ] {
        assert_eq!(
            resolve_arguments(&format!("type = '{kind}'"), arguments, Some(value)).unwrap(),
            [expected]
        );
    }
}

#[test]
fn an_invalid_recipe_is_rejected_with_a_specific_error() {
    const START: &str = "[start]\nrun = ['tool']\n";
    for (text, expected) in [
        (String::new(), "no [start]"),
        (
            format!("{START}timout = '1s'"),
            "example.toml:3: unknown key `timout`; did you mean `timeout`?",
        ),
        (format!("{START}timeout = '5'"), "example.toml:3: `5` is not a duration"),
        (format!("{START}signal = 'interrupt'"), "`signal` is unknown; it belongs in [stop]"),
        (format!("{START}[stop]\nsignal = 'interrupt'"), "needs `keeps_running = true`"),
        (format!("{START}[stop]\ncollect = ['../*']"), "globs inside {work}"),
        (
            format!("{START}[pause]\nrun = ['tool']"),
            "[pause] and [resume] must be defined together",
        ),
        (format!("format = 2\n{START}"), "format 2"),
        (
            format!("[params.n]\ntype = 'integer'\ndefault = 'x'\n{START}"),
            "in [params.n], `x` is not an integer",
        ),
        (format!("[params.out]\ntype = 'string'\n{START}"), "built-in placeholder"),
        ("[start]\nrun = []".to_owned(), "begins with a program"),
        (
            "[start]\nrun = ['tool', '{wrok}']".to_owned(),
            "unknown placeholder {wrok}; did you mean `work`?",
        ),
        ("[start]\nrun = ['tool', '{']".to_owned(), "never closed"),
        (
            "[params.x]\ntype = 'string'\n[start]\nrun = ['{x}']".to_owned(),
            "cannot name the program",
        ),
    ] {
        let error = parse_recipe(&text).unwrap_err().0;
        assert!(error.contains(expected), "{text:?} gave: {error}");
    }
}
