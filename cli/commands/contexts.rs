//! `fleetcap context`: manages named contexts.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Subcommand;
use serde::Serialize;
use serde_json::json;

use super::GlobalOptions;
use crate::{
    context,
    exit::Exit,
    output::{self, Table},
};

#[derive(Subcommand)]
pub enum ContextCommand {
    /// List the contexts, and mark the one in use
    List,
    /// Save a copy of a context file, such as a controller's admin.toml, under a name
    Add { name: String, file: PathBuf },
    /// Use this context for later commands
    Use { name: String },
    /// Delete a context; its token stays valid
    Remove {
        name: String,
        /// Skip the confirmation prompt
        #[arg(long, short)]
        yes: bool,
    },
}

#[derive(Serialize)]
struct ContextSummary {
    name: String,
    /// `None` if the file is invalid.
    url: Option<String>,
    current: bool,
}

impl ContextCommand {
    pub async fn run(self, options: &GlobalOptions) -> Result<Exit> {
        match self {
            Self::List => {
                options.print_result(&list_contexts()?, |contexts| print_context_table(contexts))
            }
            Self::Add { name, file } => {
                ensure!(
                    !context::get_context_path(&name)?.exists(),
                    "there is already a context `{name}`; choose another name, or run `fleetcap \
                     context remove {name}`"
                );
                let new_context = context::read_context_file(&file)?;
                crate::client::parse_controller_url(&new_context.url)?;
                let is_first = context::find_current_name()?.is_none();
                context::save_context(&name, &new_context)?;
                if is_first {
                    context::select_context(&name)?;
                }
                options.print_result(&json!({ "added": name, "current": is_first }), |_| {
                    output::print_stdout(match is_first {
                        true => format!("Added the context {name}. Commands now use it."),
                        false => format!("Added it. To use it: fleetcap context use {name}"),
                    });
                });
            }
            Self::Use { name } => {
                context::select_context(&name)?;
                options.print_result(&json!({ "current": name }), |_| {
                    output::print_stdout(format!("Commands now use the context {name}."));
                });
                warn_of_overrides();
            }
            Self::Remove { name, yes } => {
                let question = format!("Delete the context {name}, with its copy of the token?");
                output::require_confirmation(yes, &question).await?;
                context::remove_context(&name)?;
                options.print_result(&json!({ "removed": name }), |_| {
                    output::print_stdout(format!("Deleted the context {name}."));
                });
            }
        }
        Ok(Exit::Success)
    }
}

pub fn warn_of_overrides() {
    for name in ["FLEETCAP_CONTEXT", "FLEETCAP_TOKEN"] {
        if context::get_env_var(name).is_some() {
            output::print_warning(format!("{name} is set, and takes precedence"));
        }
    }
}

fn list_contexts() -> Result<Vec<ContextSummary>> {
    let current_name = context::find_current_name()?;
    let summarize = |name: String| {
        let url = context::read_context_file(&context::get_context_path(&name)?)
            .inspect_err(|error| output::print_warning(error))
            .ok()
            .map(|context| context.url);
        Ok(ContextSummary { current: current_name.as_ref() == Some(&name), name, url })
    };
    context::list_names()?.into_iter().map(summarize).collect()
}

fn print_context_table(contexts: &[ContextSummary]) {
    let mut table = Table::new(["CURRENT", "NAME", "URL"]);
    for ContextSummary { name, url, current } in contexts {
        let marker = if *current { "*" } else { "" };
        table.add_row([marker.into(), name.into(), output::format_or_dash(url.as_ref()).into()]);
    }
    table.print_or("There are no contexts. Create one with `fleetcap login URL`.");
}
