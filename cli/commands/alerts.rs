//! `fleetcap alerts`: lists alerts and their attached jobs and files.

use anyhow::Result;
use clap::{Args, Subcommand};
use fleetcap_protocol::{
    api::{Alert, AlertFilter, AlertState, Attachment},
    model::ByteSize,
    text::format_count,
};

use super::{GlobalOptions, assign, jobs};
use crate::{
    client::Client,
    exit::Exit,
    output::{self, StyledText, Table, TextStyle},
};

#[derive(Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct AlertsArgs {
    #[command(subcommand)]
    command: Option<AlertCommand>,
    #[command(flatten)]
    list: ListAlertsArgs,
}

#[derive(Args)]
struct ListAlertsArgs {
    /// Only alerts that have not resolved
    #[arg(long)]
    firing: bool,
    /// Maximum number of alerts to list
    #[arg(long, value_name = "N", default_value_t = 100)]
    limit: usize,
}

#[derive(Subcommand)]
enum AlertCommand {
    /// List alerts, newest first
    List(ListAlertsArgs),
    /// Show an alert, its jobs, and the result of each trigger
    Show {
        /// An alert id or id prefix
        alert: String,
    },
    /// List an alert's files and their storage locations
    Files {
        /// An alert id or id prefix
        alert: String,
    },
}

impl AlertsArgs {
    pub async fn run(self, options: &GlobalOptions) -> Result<Exit> {
        let client = options.create_client()?;
        match &self.command.unwrap_or(AlertCommand::List(self.list)) {
            AlertCommand::Show { alert } => {
                let alert = client.get_alert(alert).await?;
                options.print_result(&alert, |alert| print_alert(&client, alert));
            }
            AlertCommand::Files { alert } => {
                let files = client.list_attachments(alert).await?;
                options.print_result(&files, |files| print_attachments(files));
            }
            &AlertCommand::List(ListAlertsArgs { firing, limit }) => {
                let filter = AlertFilter { firing, ..AlertFilter::default() };
                let alerts = client.list_alerts(&filter, limit).await?;
                options.print_result(&alerts, |alerts| print_alert_table(&client, alerts));
                output::warn_if_truncated(alerts.len(), limit);
            }
        }
        Ok(Exit::Success)
    }
}

fn print_alert_table(client: &Client, alerts: &[Alert]) {
    let mut table = Table::new(["ALERT", "STATE", "NAME", "STARTED", "JOBS", "ASSIGNED", "LABELS"]);
    for alert in alerts {
        table.add_row([
            alert.id.into(),
            get_alert_style(alert).apply_to(alert.state),
            (&alert.name).into(),
            output::format_age(client.now().since(alert.started_at)).into(),
            alert.jobs.len().into(),
            output::format_or_dash(alert.work_item.as_ref().map(|item| item.state)).into(),
            format_alert_labels(alert).into(),
        ]);
    }
    table.print_or("No alerts found.");
}

fn print_alert(client: &Client, alert: &Alert) {
    get_alert_style(alert)
        .apply_to(format!("Alert {}: {} is {}", alert.id, alert.name, alert.state))
        .print_stdout();
    let received_count = format_count(alert.count as usize, "time");
    let fields = [
        ("Started", Some(output::format_datetime(alert.started_at))),
        ("Resolved", alert.resolved_at.map(output::format_datetime)),
        ("Received", Some(format!("{received_count} from {}", alert.created_by))),
        ("Labels", Some(format_alert_labels(alert))),
        ("Link", alert.link.clone()),
        ("Assigned", alert.work_item.as_ref().map(assign::describe_work_item)),
    ];
    let annotations =
        alert.annotations.iter().map(|(key, text)| ("Note", Some(format!("{key}: {text}"))));
    let trigger_runs = alert.trigger_runs.iter().map(|trigger_run| {
        let outcome =
            trigger_run.job.map(|job| format!("job {job}")).or(trigger_run.reason.clone());
        let outcome = outcome.map(|text| format!(": {text}")).unwrap_or_default();
        ("Trigger", Some(format!("{} {}{outcome}", trigger_run.trigger, trigger_run.state)))
    });
    output::print_fields(fields.into_iter().chain(annotations).chain(trigger_runs));
    jobs::build_job_table(client, &alert.jobs).print_or(&format!(
        "No job is attached. To start one: fleetcap capture RECIPE --alert {}",
        alert.id
    ));
}

fn print_attachments(files: &[Attachment]) {
    let mut table = Table::new(["JOB", "HOST", "SIZE", "LOCATION"]);
    for Attachment { job, host, artifact, location, .. } in files {
        let size = StyledText::from(ByteSize(artifact.size).to_rounded_string());
        table.add_row([job.into(), host.into(), size, location.into()]);
    }
    table.print_or("No file is attached to this alert.");
}

fn get_alert_style(alert: &Alert) -> TextStyle {
    if alert.state == AlertState::Firing { TextStyle::Warning } else { TextStyle::Plain }
}

fn format_alert_labels(alert: &Alert) -> String {
    let mut labels = alert.labels.clone();
    labels.remove("alertname");
    output::format_labels(&labels)
}
