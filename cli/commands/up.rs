//! `fleetcap up`: a controller and one worker on this machine, with no Redis.

use std::{net::SocketAddr, path::PathBuf};

use anyhow::{Context as _, Result};
use clap::Args;
use fleetcap_common::setup::{Context, init_logging};

use super::GlobalOptions;
use crate::{
    context,
    exit::Exit,
    interrupts::Interrupts,
    local::LocalFleet,
    output::{self, TextStyle},
};

#[derive(Args)]
pub struct UpArgs {
    /// A worker.toml, for this host's labels, APM switch and recipes
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Directory for jobs and artifacts [default: fleetcap, in your local data directory]
    #[arg(long, value_name = "DIR", env = "FLEETCAP_DATA_DIR")]
    data_dir: Option<PathBuf>,
    /// The controller's listen address; port 0 selects a free port [default: 127.0.0.1:7400]
    #[arg(long, value_name = "ADDRESS", env = "FLEETCAP_LISTEN")]
    listen: Option<SocketAddr>,
}

impl UpArgs {
    pub async fn run(self, options: &GlobalOptions) -> Result<Exit> {
        init_logging(tracing::Level::WARN);
        let interrupts = Interrupts::install_handlers()?;
        let get_default_data_dir = || Some(dirs::data_local_dir()?.join("fleetcap"));
        let data_dir = self
            .data_dir
            .or_else(get_default_data_dir)
            .context("no home directory; use --data-dir DIR")?;
        let data_dir = std::path::absolute(data_dir)?;

        let mut controller = fleetcap_controller::Settings::load(None)?;
        controller.data_dir = data_dir.join("controller");
        controller.listen = self.listen.unwrap_or(controller.listen);
        let mut worker = fleetcap_worker::Settings::load(self.config.as_deref())?;
        worker.data_dir = data_dir.join("worker");
        // The controller and the worker share one metrics registry, and so one metrics port.
        controller.metrics_listen = worker.metrics_listen.take().or(controller.metrics_listen);
        let (admin_file, host) = (controller.data_dir.join("admin.toml"), worker.name.clone());
        let recipes_dir = worker.recipes_dir.clone();
        let switch_description =
            if worker.apm.is_some() { "as in --config" } else { "none; --config can set one" };

        let mut fleet = LocalFleet::start(controller, vec![worker]).await?;
        let is_default_context = write_up_context(&fleet.context).unwrap_or_else(|error| {
            output::print_warning(format!("{error:#}"));
            false
        });
        let url = &fleet.context.url;
        options.print_result(
            &serde_json::json!({ "url": url, "host": host, "context": admin_file }),
            |_| {
                TextStyle::Success
                    .apply_to(format!("fleetcap is up at {url}, with the host {host}."))
                    .print_stdout();
                output::print_stdout(format!("Jobs and files: {}", data_dir.display()));
                output::print_stdout(format!("APM switch:     {switch_description}"));
                output::print_stdout(format!(
                    "Your recipes:   {}\n\nIn another terminal:",
                    recipes_dir.display()
                ));
                if !is_default_context {
                    let quoted_path = admin_file.display().to_string().replace('\'', r"'\''");
                    output::print_stdout(format!("  export FLEETCAP_CONTEXT='{quoted_path}'"));
                }
                output::print_stdout(
                    "  fleetcap console    # a link to the web console\n  fleetcap hosts\n  \
                     fleetcap apps",
                );
                output::print_stdout(
                    "  fleetcap capture process --on all --for 5s\n\nPress Ctrl-C to stop.",
                );
            },
        );

        let failure = tokio::select! {
            error = fleet.wait_for_failure() => Some(error),
            () = interrupts.wait_for_first() => None,
        };
        output::print_stderr("Ending any captures, and shutting down.");
        fleet.shut_down(&interrupts).await?;
        failure
            .map_or(Ok(Exit::Success), |error| Err(Exit::Failed.into_error(format!("{error:#}"))))
    }
}

/// Writes `context` to `up.toml`. Returns whether commands use it by default, which they do not
/// if the user has configured another context.
fn write_up_context(context: &Context) -> Result<bool> {
    context::save_context(context::UP_CONTEXT, context)?;
    let file = context::get_context_path(context::UP_CONTEXT)?;
    Ok(context::find_context_file(None).is_ok_and(|current_file| current_file == file))
}
