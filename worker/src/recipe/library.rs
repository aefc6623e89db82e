//! The recipes that a host has and allows. Files are read at each use, so an edit needs no restart.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use fleetcap_common::setup::read_text;
use fleetcap_protocol::{
    invalid,
    model::{Catalog, RESTORE_APM, RecipeSpec, ValidationError},
    text::{format_suggestion, truncate_text},
};
use wildmatch::WildMatch;

use super::{
    built_in::BUILT_IN_RECIPES,
    format::{OperatingSystem, Recipe},
};
use crate::settings::Settings;

/// A catalog must fit in one message.
const MAX_RECIPE_FILES: usize = 500;

enum RecipeSource {
    BuiltIn(&'static Recipe),
    File(PathBuf),
    Restore,
}

/// Returns the recipe `name`, if the host's policy allows it.
pub fn find_recipe(settings: &Settings, name: &str) -> Result<Recipe, ValidationError> {
    let sources = list_sources(settings);
    match sources.get(name) {
        Some(source) => load_allowed_recipe(settings, name, source),
        None => invalid!(
            "there is no recipe `{name}`; {}",
            format_suggestion(name, sources.keys().map(String::as_str))
        ),
    }
}

pub fn build_catalog(settings: &Settings) -> Catalog {
    let mut catalog = Catalog { max_duration: settings.max_duration, ..Catalog::default() };
    for (name, source) in list_sources(settings) {
        match load_allowed_recipe(settings, &name, &source) {
            Ok(recipe) => drop(catalog.recipes.insert(name, recipe.to_spec(settings.apm.as_ref()))),
            Err(error) => drop(catalog.unavailable.insert(name, truncate_text(&error.0, 500))),
        }
    }
    catalog
}

/// Each recipe that the policy allows or that is broken: its name, whether it is built in, and why
/// it cannot run here.
pub fn diagnose_recipes(settings: &Settings) -> Vec<(String, bool, Option<ValidationError>)> {
    let diagnose_recipe = |(name, source): (String, RecipeSource)| {
        let parse_error = match &source {
            RecipeSource::File(path) => read_recipe(path).err(),
            RecipeSource::BuiltIn(_) => None,
            RecipeSource::Restore => return None,
        };
        let error = match parse_error {
            Some(error) => Some(error),
            None => {
                load_allowed_recipe(settings, &name, &source).ok()?.find_programs(settings).err()
            }
        };
        Some((name, matches!(source, RecipeSource::BuiltIn(_)), error))
    };
    list_sources(settings).into_iter().filter_map(diagnose_recipe).collect()
}

/// A message for each entry of the host's policy that names no recipe.
pub fn describe_unmatched_globs(settings: &Settings) -> Vec<String> {
    let sources = list_sources(settings);
    let names = || sources.keys().map(String::as_str);
    let globs = settings.recipes.iter().flatten().chain(&settings.allow);
    let unmatched = globs.filter(|glob| !names().any(|name| matches_glob(glob, name)));
    unmatched
        .map(|glob| format!("`{glob}` matches no recipe; {}", format_suggestion(glob, names())))
        .collect()
}

pub fn check_recipe(path: &Path) -> Result<RecipeSpec, ValidationError> {
    Ok(read_recipe(path)?.to_spec(None))
}

pub fn list_built_in_recipes() -> Vec<RecipeSpec> {
    BUILT_IN_RECIPES.iter().map(|recipe| recipe.to_spec(None)).collect()
}

/// A file replaces a built-in recipe of the same name.
fn list_sources(settings: &Settings) -> BTreeMap<String, RecipeSource> {
    let built_in =
        BUILT_IN_RECIPES.iter().map(|recipe| (recipe.name.clone(), RecipeSource::BuiltIn(recipe)));
    let paths = fs::read_dir(&settings.recipes_dir)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path());
    let files = paths.filter_map(|path| {
        let file_name = path.file_name()?.to_str()?.to_lowercase();
        // Editors leave hidden files beside the one that is open.
        let name = file_name.strip_suffix(".toml").filter(|name| !name.starts_with('.'))?;
        Some((name.to_owned(), RecipeSource::File(path)))
    });
    built_in
        .chain(files.take(MAX_RECIPE_FILES))
        .chain([(RESTORE_APM.to_owned(), RecipeSource::Restore)])
        .collect()
}

fn load_allowed_recipe(
    settings: &Settings,
    name: &str,
    source: &RecipeSource,
) -> Result<Recipe, ValidationError> {
    let recipe = match source {
        RecipeSource::Restore if settings.apm.is_none() => {
            invalid!("this host has no APM switch; add [apm] to its worker.toml")
        }
        // No policy may prevent restoring APM.
        RecipeSource::Restore => return Ok(Recipe::new_apm_restore()),
        #[cfg(windows)]
        RecipeSource::BuiltIn(recipe) => {
            super::perfview_fallback::extend_recipe(Recipe::clone(recipe), settings)
        }
        #[cfg(not(windows))]
        RecipeSource::BuiltIn(recipe) => Recipe::clone(recipe),
        RecipeSource::File(path) => read_recipe(path)?,
    };
    if let Some(system) = recipe.file.os.filter(|&system| system != OperatingSystem::CURRENT) {
        invalid!("the recipe {name} runs only on {system:?}; select other hosts");
    }
    let is_listed = |globs: &[String]| globs.iter().any(|glob| matches_glob(glob, name));
    if settings.recipes.as_deref().is_some_and(|recipes| !is_listed(recipes)) {
        invalid!(
            "this host does not allow the recipe {name}; add it to `recipes` in its worker.toml"
        );
    }
    if recipe.file.sensitive && !is_listed(&settings.allow) {
        invalid!(
            "the files of {name} hold a host's secrets, so the host must opt in; add `allow = \
             [\"{name}\"]` to its worker.toml"
        );
    }
    Ok(recipe)
}

fn matches_glob(glob: &str, name: &str) -> bool {
    WildMatch::new_case_insensitive(glob.trim()).matches(name)
}

fn read_recipe(path: &Path) -> Result<Recipe, ValidationError> {
    Recipe::parse(&read_text(path)?, path, false)
}
