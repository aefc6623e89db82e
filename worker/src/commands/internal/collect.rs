//! `fleetcap internal collect`: runs a built-in collector as a recipe step.

use std::{ffi::OsString, process::ExitCode};

use anyhow::Result;
use clap::{ArgMatches, CommandFactory, FromArgMatches, Parser};

#[cfg(target_os = "linux")]
use super::temp_directory::{find_temp_directory, redact_temp_directory};
use crate::{
    capture::step_context::StepContext,
    collectors::{self, Registry},
};

#[derive(Parser)]
#[command(bin_name = "fleetcap internal collect", no_binary_name = true)]
struct Arguments {
    /// Exit after this many seconds unless stopped earlier
    #[arg(long, global = true, default_value_t = 3600)]
    limit: u32,
}

/// Runs a collector. `args` contains the arguments after `internal collect`.
pub fn main(args: &[OsString]) -> ExitCode {
    let registry = collectors::build_registry();
    let matches = registry.add_subcommands(Arguments::command()).get_matches_from(args);
    match run_collector(&registry, &matches) {
        Ok(_) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run_collector(registry: &Registry, matches: &ArgMatches) -> Result<i32> {
    let step = StepContext::from_env(Arguments::from_arg_matches(matches)?.limit)?;
    #[cfg(target_os = "linux")]
    if let Some(directory) = find_temp_directory(&step) {
        return registry.run_selected(&step, matches).map_err(|error| {
            anyhow::Error::msg(redact_temp_directory(&format!("{error:#}"), &directory))
        });
    }
    registry.run_selected(&step, matches)
}

/// The contract between the collector registry and the built-in recipes of this operating system.
#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use fleetcap_protocol::{
        model::{ParamValue, RecipeSpec},
        wire::CaptureSpec,
    };
    use serde_json::json;

    use super::*;
    use crate::{
        capture::plan::Plan,
        os,
        recipe::{self, PlanRequest},
        settings::Settings,
    };

    /// Plans each built-in recipe with its default parameters, and `1` for a required one.
    fn plan_built_in_recipes() -> Vec<(String, Plan)> {
        let settings = Settings { allow: vec!["*".to_owned()], ..Settings::default() };
        let plan_recipe = |(name, spec): (String, RecipeSpec)| {
            let required = spec.params.iter().filter(|(_, param)| param.default.is_none());
            let start = CaptureSpec {
                recipe: name.clone(),
                params: required
                    .map(|(key, _)| (key.clone(), ParamValue::Text("1".into())))
                    .collect(),
                app: serde_json::from_value(json!({ "name": "app", "pid": 1, "started": 1 }))
                    .unwrap(),
                stop_timeout: spec.stop_timeout,
                snapshot_every: None,
                may_suspend_apm: true,
                may_restart_app: true,
                run_as: None,
                ring: None,
                app_filter: None,
                unknown_fields: Default::default(),
            };
            let capture = "0123456789ab-0".parse().unwrap();
            let request =
                PlanRequest { capture, start: &start, may_pause_app: true, settings: &settings };
            let plan = recipe::find_recipe(&settings, &name).unwrap().build_plan(&request);
            let plan = plan.unwrap_or_else(|error| panic!("{name}: {error}"));
            (name, plan)
        };
        recipe::build_catalog(&settings).recipes.into_iter().map(plan_recipe).collect()
    }

    /// Returns the arguments after `internal collect` of each step that runs a collector.
    fn list_collector_arguments(plan: &Plan) -> Vec<&[String]> {
        let Plan { start, snapshot, pause, resume, mark, abort, .. } = plan;
        let setups = plan.setups.iter().flat_map(|setup| setup.undo.iter().chain([&setup.run]));
        let steps = [start, snapshot, pause, resume, mark, abort].into_iter().flatten();
        let steps = steps.chain(&plan.checks).chain(setups).chain([&plan.stop]).chain(&plan.finish);
        let prefix = [os::SELF_PROGRAM_PLACEHOLDER, "internal", "collect"].map(str::to_owned);
        steps.filter_map(|step| step.command.strip_prefix(&prefix)).collect()
    }

    #[test]
    fn recipe_arguments_parse_and_every_collector_has_a_recipe() {
        let parser = collectors::build_registry().add_subcommands(Arguments::command());
        let mut used_collectors = BTreeSet::new();
        for (recipe, plan) in plan_built_in_recipes() {
            for arguments in list_collector_arguments(&plan) {
                let matches = parser.clone().try_get_matches_from(arguments);
                let matches = matches.unwrap_or_else(|error| panic!("{recipe}: {error}"));
                used_collectors.insert(matches.subcommand_name().unwrap().to_owned());
            }
        }
        let collectors = parser.get_subcommands().map(|command| command.get_name().to_owned());
        assert_eq!(used_collectors, collectors.collect());
    }
}
