//! Lets the built-in recipe `diagnose` run PerfView for the IIS pools that have no EventPipe.
//!
//! Invariant: PerfView records every process, so it runs only if the host allows the recipe
//! `perfview` and every app.

use std::path::Path;

use fleetcap_common::setup::parse_toml;
use fleetcap_protocol::{
    invalid,
    model::{ByteSize, DurationMs, PERFVIEW_PARAM, ParamValue, ValidationError},
};

use super::{PlanRequest, Recipe, find_recipe};
use crate::{iis::appcmd, settings::Settings};

/// The environment variable with a JSON `Result`, whose error says why PerfView must not run.
pub const PERMISSION_VARIABLE: &str = "FLEETCAP_PERFVIEW";
pub const CIRCULAR_MB: u64 = 256;

/// Covers PerfView's start, or its stop with the rundown.
const STEP_TIMEOUT: DurationMs = DurationMs::from_secs(180);
const MERGE_STEP: &str = r#"
run = ["{fleetcap}", "internal", "windows", "perfview", "merge-optional"]
timeout = "1h"
collect = ["trace-*.etl"]
"#;

/// Adds PerfView's impact and its merge to `recipe`, if that may run PerfView.
pub(super) fn extend_recipe(mut recipe: Recipe, settings: &Settings) -> Recipe {
    if recipe.name != "diagnose" || check_host_policy(settings).is_err() {
        return recipe;
    }
    let file = &mut recipe.file;
    file.caveat = Some(format!(
        "for an IIS pool without EventPipe, diagnose traces the whole host with PerfView and a \
         {CIRCULAR_MB} MB buffer, and can take minutes to stop and merge, unless it has \
         {PERFVIEW_PARAM}=false"
    ));
    // The kernel's events and the other providers' have a buffer each. Merging and zipping copy both.
    file.disk = ByteSize(file.disk.0 + 3 * (2 * CIRCULAR_MB + 300) * 1_000_000);
    file.stop_timeout = Some(STEP_TIMEOUT);
    for step in [&mut file.start, &mut file.pause, &mut file.resume].into_iter().flatten() {
        step.timeout = Some(STEP_TIMEOUT);
    }
    file.finish.push(parse_toml(MERGE_STEP, Path::new("diagnose")).expect("the step is valid"));
    recipe
}

/// Returns the name and the value of [`PERMISSION_VARIABLE`] for the built-in `diagnose`.
pub(super) fn build_permission_variable(
    recipe: &Recipe,
    request: &PlanRequest<'_>,
) -> Option<(String, String)> {
    let spec = recipe.to_spec(None);
    (recipe.name == "diagnose" && spec.built_in).then_some(())?;
    let params = spec.resolve_params(&request.start.params).ok()?;
    let permission = match request.start.ring {
        Some(_) => Err("a flight recorder does not run PerfView".to_owned()),
        None if params.get(PERFVIEW_PARAM) == Some(&ParamValue::Boolean(false)) => Err(format!(
            "the job has {PERFVIEW_PARAM}=false, or its token does not allow the recipe perfview"
        )),
        None => check_host_policy(request.settings).map_err(|error| error.0),
    };
    Some((PERMISSION_VARIABLE.to_owned(), serde_json::json!(permission).to_string()))
}

fn check_host_policy(settings: &Settings) -> Result<(), ValidationError> {
    if !appcmd::get_program_path().exists() {
        invalid!("IIS is not installed");
    }
    find_recipe(settings, "perfview")?;
    if !settings.apps.is_empty() && !settings.apps.iter().any(|glob| glob.to_string() == "*") {
        invalid!(
            "PerfView records every process, and `apps` in this host's worker.toml excludes some; \
             run `fleetcap capture perfview` to record them all"
        );
    }
    let environment = settings.build_step_environment();
    if !environment.keys().any(|name| name.eq_ignore_ascii_case("PERFVIEW_DIR")) {
        invalid!("it needs PerfView; set PERFVIEW_DIR under [env] in worker.toml");
    }
    Ok(())
}
