//! `fleetcap doctor`: diagnoses configuration and fleet problems, and suggests fixes.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use fleetcap_protocol::{
    api::{CheckResult, CheckResults, Role, Severity},
    model::{DurationMs, Timestamp},
    text::format_count,
};

use super::GlobalOptions;
use crate::{
    client::Client,
    context,
    exit::Exit,
    output::{self, Table, TextStyle},
};

const TOKEN_EXPIRY_WARNING_PERIOD: DurationMs = DurationMs::from_secs(7 * 86_400);

#[derive(Args)]
pub struct DoctorArgs {
    /// Check this host's worker with this config file; also check the fleet if a context is found
    #[cfg_attr(not(feature = "server"), arg(skip))]
    #[cfg_attr(feature = "server", arg(long, value_name = "worker.toml"))]
    config: Option<PathBuf>,
}

impl DoctorArgs {
    pub async fn run(self, options: &GlobalOptions) -> Result<Exit> {
        let mut results = CheckResults::default();
        #[cfg(feature = "server")]
        if let Some(config) = &self.config {
            results.0 = fleetcap_worker::run_doctor(Some(config)).await;
        }
        match context::find_context_file(options.context.as_deref()) {
            // Skip the context of `fleetcap up`, which has its own worker and may have exited.
            Ok(file)
                if self.config.is_some()
                    && context::get_context_path(context::UP_CONTEXT)
                        .is_ok_and(|up| up == file) => {}
            Ok(file) => check_fleet(&mut results, options, file).await,
            // A worker's host rarely has a context.
            Err(_) if self.config.is_some() => {}
            Err(error) => results.add("context", Severity::Problem, error),
        }

        let (problem_count, warning_count) =
            (results.count_severity(Severity::Problem), results.count_severity(Severity::Warning));
        options.print_result(&results.0, |results| {
            let mut table = Table::new(["RESULT", "CHECK", "DETAIL"]);
            for CheckResult { check, severity, message } in results {
                let style = match severity {
                    Severity::Ok => TextStyle::Success,
                    Severity::Warning => TextStyle::Warning,
                    Severity::Problem => TextStyle::Error,
                };
                table.add_row([style.apply_to(severity), check.into(), message.into()]);
            }
            table.print_or("Nothing was checked.");
            output::print_stdout(format!(
                "\n{}, {}.",
                format_count(problem_count, "problem"),
                format_count(warning_count, "warning")
            ));
        });
        Ok(Exit::Success.fail_if(problem_count > 0))
    }
}

async fn check_fleet(results: &mut CheckResults, options: &GlobalOptions, file: PathBuf) {
    let Some(client) = results.add_if_error("context", options.create_client()) else { return };
    results.add("context", Severity::Ok, file.display());
    #[cfg(unix)]
    if file
        .metadata()
        .is_ok_and(|metadata| std::os::unix::fs::MetadataExt::mode(&metadata) & 0o044 != 0)
    {
        let remedy = format!("other users can read it; run `chmod 600 {}`", file.display());
        results.add("context", Severity::Warning, remedy);
    }
    let token_result = client.get_current_token().await;
    let Some(token) = results.add_if_error("connection", token_result) else { return };
    let (address, name, role) = (client.get_origin(), &token.name, token.role);
    results.add("connection", Severity::Ok, format!("{address}, as {name} ({role})"));
    // A single sign-on always expires soon, and is renewed by signing in.
    if !name.starts_with("user:")
        && let Some(expires_at) = token
            .expires_at
            .filter(|&expires_at| expires_at < client.now() + TOKEN_EXPIRY_WARNING_PERIOD)
    {
        let remedy = "create a new token with `fleetcap token create`";
        results.add(
            "token",
            Severity::Warning,
            format!("it expires {}; {remedy}", output::format_datetime(expires_at)),
        );
    }
    check_clock_skew(results, &client);

    match client.run_doctor().await {
        Ok(controller_results) => results.0.extend(controller_results),
        Err(error) if role < Role::Admin => results.add("controller", Severity::Warning, error),
        Err(error) => results.add("controller", Severity::Problem, error),
    }
    let host_results = results.add_if_error("hosts", client.check_hosts().await);
    results.0.extend(host_results.into_iter().flatten());
}

fn check_clock_skew(results: &mut CheckResults, client: &Client) {
    let (controller_time, local_time) = (client.now(), Timestamp::now());
    match controller_time
        .since(local_time)
        .max(local_time.since(controller_time))
        .round_to_seconds()
    {
        DurationMs::ZERO => {
            results.add("local clock", Severity::Ok, "within 2s of the controller's")
        }
        skew => {
            let remedy = "displayed times are skewed, but not deadlines; run NTP on both";
            results.add(
                "local clock",
                Severity::Warning,
                format!("{skew} from the controller's: {remedy}"),
            );
        }
    }
}
