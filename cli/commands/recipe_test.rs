//! `fleetcap recipe test`: runs one real capture of a recipe file on this machine.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Args;
use fleetcap_common::setup::init_logging;
use fleetcap_protocol::{
    api::{CaptureLog, JobRequest, LogFilter},
    model::{AppGlob, ByteSize, DurationMs, ParamValue, Selector},
    text::format_count,
};
use fleetcap_worker::{Settings, check_recipe};

use super::{GlobalOptions, logs::print_logs, parse_name_value, report};
use crate::{
    client::JobRef,
    download::validate_output_directory,
    exit::Exit,
    interrupts::Interrupts,
    local::{LocalFleet, create_temporary_directory, with_temporary_fleet},
    output::{self, Table, TextStyle},
};

#[derive(Args)]
pub struct RecipeTestArgs {
    file: PathBuf,
    /// A worker.toml whose APM switch and limits to use
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The app to capture: a name, a glob or a pid
    #[arg(long, value_name = "NAME")]
    app: Option<AppGlob>,
    /// How long to record
    #[arg(long = "for", value_name = "TIME", default_value = "2s")]
    duration: DurationMs,
    /// How long the tool may take to stop [default: the recipe's]
    #[arg(long, value_name = "TIME")]
    stop_timeout: Option<DurationMs>,
    /// The interval between snapshots
    #[arg(long, value_name = "TIME")]
    snapshot_every: Option<DurationMs>,
    /// Set a recipe parameter; can be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_name_value)]
    set: Vec<(String, String)>,
    /// Save the files in this directory
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Confirm disabling APM and restarting or pausing apps, without a prompt
    #[arg(long, short)]
    yes: bool,
}

impl RecipeTestArgs {
    pub async fn run(self, options: &GlobalOptions) -> Result<Exit> {
        init_logging(tracing::Level::WARN);
        let spec = check_recipe(&self.file)?;
        let is_toml =
            self.file.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("toml"));
        ensure!(is_toml, "the recipe's file name must end in .toml, or workers do not load it");
        self.out
            .iter()
            .try_for_each(|output_directory| validate_output_directory(output_directory, None))?;
        let worker_settings = Settings {
            recipes_dir: std::path::absolute(&self.file)?.with_file_name(""),
            recipes: None,
            allow: vec![spec.name.clone()],
            ..Settings::load(self.config.as_deref())?
        };
        if spec.suspends_apm && worker_settings.apm.is_none() {
            output::print_stderr(
                "There is no APM switch to test. To use one, add --config worker.toml.",
            );
        }
        let request = JobRequest {
            recipe: spec.name,
            on: Some(Selector::all()),
            app: self.app,
            duration: Some(self.duration),
            stop_timeout: self.stop_timeout,
            snapshot_every: self.snapshot_every,
            params: self
                .set
                .into_iter()
                .map(|(name, value)| (name, ParamValue::Text(value)))
                .collect(),
            consent: self.yes
                || (worker_settings.apm.is_none() && !spec.restarts_app && !spec.pauses_app),
            ..JobRequest::default()
        };

        let (interrupts, temporary_directory) =
            (Interrupts::install_handlers()?, create_temporary_directory()?);
        let output_directory =
            self.out.clone().unwrap_or_else(|| temporary_directory.path().join("files"));
        let recipe_test = async |fleet: &LocalFleet| {
            let job = fleet.run_job(request, &output_directory, &interrupts).await?;
            let logs =
                fleet.client.list_logs(&JobRef::from_id(job.id), &LogFilter::default()).await?;
            options.print_result(&RecipeTestResult { job: &job, logs: &logs }, |_| {
                print_logs(&logs);
                let mut table = Table::new(["FILE", "SIZE", "NOTE"]);
                for file in job.captures().iter().flat_map(|capture| &capture.artifacts) {
                    let note =
                        TextStyle::Warning.apply_to(if file.truncated { "truncated" } else { "" });
                    table.add_row([
                        (&file.name).into(),
                        ByteSize(file.size).to_rounded_string().into(),
                        note,
                    ]);
                }
                output::print_stdout("");
                table.print_or(
                    "The capture produced no files. A step must write them to {out}, or list them \
                     in `collect`.",
                );
            });
            if !options.json {
                report::print_download_summary(&output_directory, &job).await;
                output::job::print_outcome(&job, fleet.client.now());
                let file_count = job.captures().iter().map(|capture| capture.artifacts.len()).sum();
                output::print_stdout(match &self.out {
                    Some(output_directory) => format!(
                        "Saved {} in {}.",
                        format_count(file_count, "file"),
                        output_directory.display()
                    ),
                    None => "The files were not saved; --out DIR keeps the files.".to_owned(),
                });
            }
            Ok(Exit::from_job(&job))
        };
        with_temporary_fleet(temporary_directory, vec![worker_settings], &interrupts, recipe_test)
            .await
    }
}

#[derive(serde::Serialize)]
struct RecipeTestResult<'a> {
    #[serde(flatten)]
    job: &'a fleetcap_protocol::api::Job,
    logs: &'a [CaptureLog],
}
