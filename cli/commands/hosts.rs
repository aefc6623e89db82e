//! `fleetcap hosts` and `fleetcap apps`.

use anyhow::Result;
use clap::{Args, Subcommand};
use fleetcap_protocol::{
    api::{Host, HostAction, HostApps, HostChange, HostFilter},
    model::{AppGlob, ByteSize, Timestamp},
    text::format_count,
};

use super::{GlobalOptions, OptionalHostArgs, RequiredHostArgs};
use crate::{
    exit::Exit,
    output::{self, Table, TextStyle},
};

#[derive(Args)]
pub struct HostsArgs {
    #[command(subcommand)]
    command: Option<HostCommand>,
    #[command(flatten)]
    hosts: OptionalHostArgs,
}

#[derive(Subcommand)]
enum HostCommand {
    /// List hosts
    List(OptionalHostArgs),
    /// Stop assigning new jobs to hosts
    Drain(HostActionArgs),
    /// Resume assigning jobs to hosts
    Undrain(HostActionArgs),
    /// Remove hosts, so that their names can be enrolled again
    Remove {
        #[command(flatten)]
        args: HostActionArgs,
        /// Skip the confirmation prompt
        #[arg(long, short)]
        yes: bool,
    },
}

#[derive(Args)]
struct HostActionArgs {
    #[command(flatten)]
    hosts: RequiredHostArgs,
    /// The reason, for the audit log; required to remove a host whose APM may be off
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
}

impl HostsArgs {
    pub fn is_change(&self) -> bool {
        !matches!(self.command, None | Some(HostCommand::List(_)))
    }

    pub async fn run(self, options: &GlobalOptions) -> Result<Exit> {
        let OptionalHostArgs { selector, on } = &self.hosts;
        anyhow::ensure!(
            self.command.is_none() || selector.is_none() && on.is_none(),
            "put the selector after the subcommand"
        );
        let client = options.create_client()?;
        let (action, past_tense_verb, HostActionArgs { hosts, reason }, is_confirmed) =
            match self.command.unwrap_or(HostCommand::List(self.hosts)) {
                HostCommand::Drain(args) => (HostChange::Drain, "Drained", args, true),
                HostCommand::Undrain(args) => (HostChange::Undrain, "Undrained", args, true),
                HostCommand::Remove { args, yes } => (HostChange::Remove, "Removed", args, yes),
                HostCommand::List(hosts) => {
                    let hosts = client.list_hosts(&hosts.into_filter()).await?;
                    options.print_result(&hosts, |hosts| print_host_table(hosts, client.now()));
                    return Ok(Exit::Success);
                }
            };
        let on = hosts.into_selector();
        if !is_confirmed {
            let filter = HostFilter { on: Some(on.clone()), ..HostFilter::default() };
            let hosts = client.list_hosts(&filter).await?;
            let host_names = output::format_truncated_list(hosts.iter().map(|host| &host.name));
            output::require_confirmation(
                false,
                &format!("Remove {host_names}? Each must enroll again."),
            )
            .await?;
        }
        apply_host_action(options, &client, HostAction { action, on, reason }, past_tense_verb)
            .await
    }
}

pub async fn apply_host_action(
    options: &GlobalOptions,
    client: &crate::client::Client,
    action: HostAction,
    past_tense_verb: &str,
) -> Result<Exit> {
    let host_names = client.apply_host_action(&action).await?;
    options.print_result(&host_names, |host_names| match host_names.len() {
        0 => output::print_stdout("No host needed the change."),
        host_count => {
            output::print_stdout(format!(
                "{past_tense_verb} {}: {}.",
                format_count(host_count, "host"),
                output::format_truncated_list(host_names)
            ));
        }
    });
    Ok(Exit::Success)
}

fn print_host_table(hosts: &[Host], now: Timestamp) {
    let mut table = Table::new(["HOST", "STATE", "VERSION", "OS", "LABELS", "NOTE"]);
    for host in hosts {
        let state = match host {
            Host { conflict: true, .. } => TextStyle::Error.apply_to("conflict"),
            Host { online: false, .. } => TextStyle::Error.apply_to("offline"),
            Host { draining: true, .. } => TextStyle::Warning.apply_to("draining"),
            _ => TextStyle::Success.apply_to("online"),
        };
        let last_seen = host
            .last_seen
            .map(|last_seen| format!("last seen {}", output::format_age(now.since(last_seen))));
        let differing_recipes = &host.differing_recipes;
        let notes = [
            (!host.online).then(|| last_seen.unwrap_or("never seen".to_owned())),
            (host.draining && !host.online).then(|| "draining".to_owned()),
            (!host.failed_undos.is_empty()).then(|| {
                format!(
                    "retrying the undo of {}",
                    output::format_truncated_list(&host.failed_undos)
                )
            }),
            (!differing_recipes.is_empty()).then(|| {
                format!("differs in {}", output::format_truncated_list(differing_recipes))
            }),
        ];
        table.add_row([
            (&host.name).into(),
            state,
            output::format_or_dash(host.version.as_ref()).into(),
            output::format_or_dash(host.os.as_ref()).into(),
            output::format_labels(&host.labels).into(),
            TextStyle::Warning.apply_to(notes.into_iter().flatten().collect::<Vec<_>>().join("; ")),
        ]);
    }
    table.print_or("No host has enrolled. To enroll one, run `fleetcap join-token create`.");
    if hosts.iter().any(|host| host.conflict) {
        output::print_warning(
            "a host in conflict has two live workers, as after cloning a machine, and gets no \
             jobs. On the clone, empty the worker's data directory and enroll it under a new name",
        );
    }
}

#[derive(Args)]
pub struct AppsArgs {
    #[command(flatten)]
    hosts: OptionalHostArgs,
    /// Only apps that match this name, glob or pid
    #[arg(long, value_name = "NAME")]
    app: Option<AppGlob>,
}

impl AppsArgs {
    pub async fn run(self, options: &GlobalOptions) -> Result<Exit> {
        let filter = HostFilter { app: self.app, ..self.hosts.into_filter() };
        let hosts = options.create_client()?.list_apps(&filter).await?;
        options.print_result(&hosts, |hosts| {
            let mut table = Table::new([
                "HOST", "APP", "PID", "RUNTIME", "CPU", "MEMORY", "ALIASES", "DETAILS",
            ]);
            for HostApps { host, apps, .. } in hosts {
                for app in apps {
                    table.add_row([
                        host.into(),
                        (&app.name).into(),
                        app.process.pid.into(),
                        output::format_or_dash(app.runtime).into(),
                        output::format_or_dash(app.cpu_percent.map(|cpu| format!("{cpu}%"))).into(),
                        output::format_or_dash(
                            app.memory_bytes.map(|bytes| ByteSize(bytes).to_rounded_string()),
                        )
                        .into(),
                        app.aliases.join(",").into(),
                        output::format_labels(&app.details).into(),
                    ]);
                }
            }
            table.print_or("No app was found.");
        });
        let format_error =
            |host: &HostApps| Some(format!("{}: {}", host.host, host.error.as_ref()?));
        output::print_warnings(&hosts.iter().filter_map(format_error).collect::<Vec<_>>());
        Ok(Exit::Success)
    }
}
