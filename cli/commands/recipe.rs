//! `fleetcap recipe`: lists, shows and validates recipes.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use clap::Subcommand;
use fleetcap_protocol::{
    api::{HostFilter, Recipe},
    model::{RecipeSpec, Selector},
    text::format_suggestion,
};

use super::GlobalOptions;
use crate::{
    context,
    exit::Exit,
    output::{self, Table, TextStyle},
};

#[derive(Subcommand)]
pub enum RecipeCommand {
    /// List the fleet's recipes, or the built-in recipes if there is no controller
    List {
        /// Only recipes that these hosts can run
        #[arg(long, value_name = "SELECTOR")]
        on: Option<Selector>,
    },
    /// Show what a recipe does, and its parameters
    Show {
        name: String,
        /// Show the version of the recipe on these hosts
        #[arg(long, value_name = "SELECTOR")]
        on: Option<Selector>,
    },
    /// Validate a recipe file without running it
    #[cfg(feature = "server")]
    Check { file: std::path::PathBuf },
    /// Run one real capture of a recipe file on this machine, and show its log and files
    #[cfg(feature = "server")]
    Test(super::recipe_test::RecipeTestArgs),
}

impl RecipeCommand {
    pub async fn run(self, options: &GlobalOptions) -> Result<Exit> {
        match self {
            Self::List { on } => options
                .print_result(&list_recipes(options, on).await?, |recipes| {
                    print_recipe_table(recipes)
                }),
            Self::Show { name, on } => {
                let (recipes, name) =
                    (list_recipes(options, on).await?, name.trim().to_lowercase());
                let mut versions: Vec<_> =
                    recipes.iter().filter(|recipe| recipe.spec.name == name).collect();
                versions.sort_by_key(|version| std::cmp::Reverse(version.hosts.len()));
                let most_common = versions.first().with_context(|| {
                    let names: BTreeSet<_> =
                        recipes.iter().map(|recipe| recipe.spec.name.as_str()).collect();
                    let hint = format_suggestion(&name, names);
                    format!("there is no recipe `{name}`; {hint}")
                })?;
                options.print_result(most_common, |most_common| print_recipe(&most_common.spec));
                for other_version in &versions[1..] {
                    output::print_warning(format!(
                        "the recipe differs on {}",
                        output::format_truncated_list(&other_version.hosts)
                    ));
                }
            }
            #[cfg(feature = "server")]
            Self::Check { file } => {
                options.print_result(&fleetcap_worker::check_recipe(&file)?, |spec| {
                    TextStyle::Success
                        .apply_to(format!("{} is a valid recipe.\n", file.display()))
                        .print_stdout();
                    print_recipe(spec);
                })
            }
            #[cfg(feature = "server")]
            Self::Test(recipe_test) => return recipe_test.run(options).await,
        }
        Ok(Exit::Success)
    }
}

/// Lists the hosts' recipes. If `on` is `None`, adds the built-in recipes that no host can run.
async fn list_recipes(options: &GlobalOptions, on: Option<Selector>) -> Result<Vec<Recipe>> {
    let filter = HostFilter { on, ..HostFilter::default() };
    let request = async { options.create_client()?.list_recipes(&filter).await };
    let mut recipes = match context::find_context_file(options.context.as_deref()) {
        _ if filter.on.is_some() || cfg!(not(feature = "server")) => request.await?,
        Err(_) => Vec::new(),
        Ok(_) => request.await.unwrap_or_else(|error| {
            output::print_warning(format!("listing only the built-in recipes: {error:#}"));
            Vec::new()
        }),
    };
    #[cfg(feature = "server")]
    for spec in fleetcap_worker::list_built_in_recipes().into_iter().filter(|_| filter.on.is_none())
    {
        if recipes.iter().all(|recipe| recipe.spec.name != spec.name) {
            recipes.push(Recipe { spec, hosts: Vec::new() });
        }
    }
    recipes.sort_by(|a, b| a.spec.name.cmp(&b.spec.name));
    Ok(recipes)
}

fn print_recipe_table(recipes: &[Recipe]) {
    let has_fleet = recipes.iter().any(|recipe| !recipe.hosts.is_empty());
    let mut table = Table::new(["RECIPE", "HOSTS", "IMPACT", "DESCRIPTION"]);
    for versions in recipes.chunk_by(|a, b| a.spec.name == b.spec.name) {
        let most_common = versions.iter().max_by_key(|version| version.hosts.len());
        let spec = &most_common.expect("no chunk is empty").spec;
        let host_count: usize = versions.iter().map(|version| version.hosts.len()).sum();
        table.add_row([
            (&spec.name).into(),
            match versions.len() {
                _ if !has_fleet => "".into(),
                1 => host_count.into(),
                version_count => {
                    TextStyle::Warning.apply_to(format!("{host_count} ({version_count} versions)"))
                }
            },
            TextStyle::Warning.apply_to(describe_impact(spec).unwrap_or_default()),
            (&spec.description).into(),
        ]);
    }
    table.print_or("These hosts have no recipes.");
}

fn describe_impact(spec: &RecipeSpec) -> Option<String> {
    let impacts = [
        (spec.suspends_apm, "APM off"),
        (spec.restarts_app, "restart"),
        (spec.pauses_app, "pauses the app"),
    ];
    let names: Vec<_> =
        impacts.iter().filter(|(applies, _)| *applies).map(|(_, name)| *name).collect();
    (!names.is_empty()).then(|| names.join(", "))
}

fn print_recipe(spec: &RecipeSpec) {
    TextStyle::Bold
        .apply_to(format!("{}  {}", spec.name, spec.description).trim_end())
        .print_stdout();
    if let Some(caveat) = &spec.caveat {
        TextStyle::Warning.apply_to(caveat).print_stdout();
    }
    let format_yes_no = |is_supported| if is_supported { "yes" } else { "no" };
    let runtime = spec.runtime.map(|runtime| format!(" ({runtime})")).unwrap_or_default();
    output::print_stdout(format!(
        "  Impact        {}",
        describe_impact(spec).as_deref().unwrap_or("none")
    ));
    output::print_stdout(format!("  Overhead      {}", spec.overhead));
    output::print_stdout(format!("  --app         {}{runtime}", spec.app));
    output::print_stdout(format!("  Snapshots     {}", format_yes_no(spec.can_snapshot)));
    output::print_stdout(format!("  Can pause     {}", format_yes_no(spec.can_pause)));
    output::print_stdout(format!("  Stop timeout  {}\n", spec.stop_timeout));
    let mut table = Table::new(["--set", "TYPE", "DEFAULT", "VALUES", "DESCRIPTION"]);
    for (name, param) in &spec.params {
        let values = match (&param.min, &param.max) {
            (Some(min), Some(max)) => format!("{min} to {max}"),
            (Some(min), None) => format!("at least {min}"),
            (None, Some(max)) => format!("at most {max}"),
            (None, None) => param.choices.join("|"),
        };
        table.add_row([
            name.into(),
            param.kind.into(),
            param.default.as_ref().map_or("(required)".into(), Into::into),
            values.into(),
            (&param.description).into(),
        ]);
    }
    table.print_or("The recipe has no parameters.");
}
