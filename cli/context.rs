//! Finds, loads and saves contexts. A context holds a controller's URL and an API token.
//!
//! Invariant: a name that is also a file's is rejected, so no file can redirect a command unnoticed.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use fleetcap_common::setup::{
    Context, create_private_dir, ignore_not_found, parse_toml, read_text, write_private_file,
};
use fleetcap_protocol::{model::Secret, text::format_suggestion};

/// The name of the user's `context.toml`.
const DEFAULT_CONTEXT: &str = "default";
/// The name of the context that `fleetcap up` writes.
pub const UP_CONTEXT: &str = "up";
const MAX_NAME_BYTES: usize = 100;

/// Loads the context from `file`. `FLEETCAP_TOKEN`, if set, overrides its token.
pub fn load_context(file: &Path) -> Result<Context> {
    let mut context = read_context_file(file)?;
    if let Some(token) = get_env_var("FLEETCAP_TOKEN") {
        context.token = Some(Secret::new(token.to_string_lossy()));
    }
    Ok(context)
}

pub fn read_context_file(file: &Path) -> Result<Context> {
    if matches!(file.try_exists(), Ok(false)) {
        bail!("context file `{}` not found", file.display());
    }
    Ok(parse_toml(&read_text(file)?, file)?)
}

/// Returns the first of `--context`, `FLEETCAP_CONTEXT`, the context in use, `default` and `up`.
pub fn find_context_file(flag_value: Option<&Path>) -> Result<PathBuf> {
    if let Some(name_or_file) =
        flag_value.map(PathBuf::from).or(get_env_var("FLEETCAP_CONTEXT").map(Into::into))
    {
        return resolve_name_or_file(name_or_file);
    }
    let name = find_current_name()?.ok_or_else(|| {
        anyhow!(
            "no controller is configured. For a single machine, run `fleetcap up`. For a fleet, \
             run `fleetcap login URL`, or `fleetcap context add NAME FILE` with admin.toml from \
             the controller's data directory, or pass that file in --context or FLEETCAP_CONTEXT"
        )
    })?;
    get_existing_path(&name)
}

fn resolve_name_or_file(name_or_file: PathBuf) -> Result<PathBuf> {
    let Some(name) = name_or_file.to_str().filter(|text| is_valid_name(text)) else {
        return Ok(name_or_file);
    };
    let is_name = get_context_path(name).is_ok_and(|path| path.exists());
    match (is_name, name_or_file.is_file()) {
        (true, true) => bail!(
            "`{name}` is both a context and a file in this directory; write ./{name} for the \
             file, or rename it"
        ),
        (false, is_file) if is_file || name.ends_with(".toml") => Ok(name_or_file),
        _ => get_existing_path(name),
    }
}

/// Returns the context that commands use without `--context` and `FLEETCAP_CONTEXT`.
pub fn find_current_name() -> Result<Option<String>> {
    let selection_path = get_selection_path()?;
    if selection_path.exists() {
        return Ok(Some(read_text(&selection_path)?.trim().to_owned()));
    }
    let exists = |name: &&str| get_context_path(name).is_ok_and(|path| path.exists());
    Ok([DEFAULT_CONTEXT, UP_CONTEXT].into_iter().find(exists).map(str::to_owned))
}

pub fn list_names() -> Result<BTreeSet<String>> {
    let mut names = BTreeSet::from([DEFAULT_CONTEXT, UP_CONTEXT].map(str::to_owned));
    let entries = ignore_not_found(std::fs::read_dir(get_config_directory()?.join("contexts")))?;
    for entry in entries.into_iter().flatten() {
        names.extend(entry?.path().file_stem().and_then(|stem| stem.to_str()).map(str::to_owned));
    }
    names.retain(|name| get_context_path(name).is_ok_and(|path| path.exists()));
    Ok(names)
}

pub fn save_context(name: &str, context: &Context) -> Result<()> {
    write_file(&get_context_path(name)?, &toml::to_string(context)?)
}

pub fn select_context(name: &str) -> Result<()> {
    get_existing_path(name)?;
    write_file(&get_selection_path()?, &format!("{name}\n"))
}

/// The selection stays, so that the next command fails instead of using another fleet.
pub fn remove_context(name: &str) -> Result<()> {
    let path = get_existing_path(name)?;
    std::fs::remove_file(&path).with_context(|| format!("cannot delete {}", path.display()))
}

pub fn get_context_path(name: &str) -> Result<PathBuf> {
    ensure!(
        is_valid_name(name),
        "a context's name must be 1 to {MAX_NAME_BYTES} letters, digits and `-_.`, and begin with \
         a letter or digit, got `{name}`"
    );
    Ok(get_config_directory()?.join(match name {
        DEFAULT_CONTEXT => "context.toml".into(),
        UP_CONTEXT => "up.toml".into(),
        _ => Path::new("contexts").join(format!("{name}.toml")),
    }))
}

fn get_existing_path(name: &str) -> Result<PathBuf> {
    let path = get_context_path(name)?;
    if !path.exists() {
        let hint = format_suggestion(name, list_names()?.iter().map(String::as_str));
        bail!("there is no context `{name}`; {hint}");
    }
    Ok(path)
}

fn is_valid_name(name: &str) -> bool {
    name.len() <= MAX_NAME_BYTES
        && name.starts_with(char::is_alphanumeric)
        && name.chars().all(|character| character.is_alphanumeric() || "-_.".contains(character))
}

fn write_file(path: &Path, text: &str) -> Result<()> {
    (path.parent().map_or(Ok(()), create_private_dir))
        .and_then(|()| write_private_file(path, text.as_bytes()))
        .with_context(|| format!("cannot write {}", path.display()))
}

fn get_selection_path() -> Result<PathBuf> {
    Ok(get_config_directory()?.join("current-context"))
}

fn get_config_directory() -> Result<PathBuf> {
    let config_directory =
        dirs::config_dir().context("this user has no home directory; use --context FILE")?;
    Ok(config_directory.join("fleetcap"))
}

pub fn get_env_var(name: &str) -> Option<std::ffi::OsString> {
    std::env::var_os(name).filter(|value| !value.is_empty())
}
