//! Groups the commands in the top-level help, which clap can list only under one heading.

use std::fmt::Write;

use clap::Command;

/// A name that this build lacks is skipped.
const GROUPS: [(&str, &[&str]); 6] = [
    ("Investigate", &["diagnose", "capture", "report", "recorder", "alerts", "assign", "mcp"]),
    ("Control a job", &["status", "wait", "snapshot", "pause", "resume", "extend", "mark", "stop"]),
    ("Job results", &["jobs", "logs", "download", "keep", "delete"]),
    ("Fleet", &["hosts", "apps", "apm", "recipe", "doctor"]),
    ("Access", &["login", "context", "console", "token", "join-token", "audit"]),
    ("Setup", &["demo", "up", "controller", "worker", "completions", "man-pages", "version"]),
];

pub fn group_commands(command: Command) -> Command {
    let styles = command.get_styles();
    let (header, literal) = (styles.get_header(), styles.get_literal());
    let mut listing = String::new();
    for (heading, names) in GROUPS {
        let _ = writeln!(listing, "{header}{heading}:{header:#}");
        for child in names.iter().filter_map(|name| command.find_subcommand(name)) {
            let about = child.get_about().map(ToString::to_string).unwrap_or_default();
            let _ = writeln!(listing, "  {literal}{:11}{literal:#}  {about}", child.get_name());
        }
        listing.push('\n');
    }
    let template = format!(
        "{{about-with-newline}}\n{{usage-heading}} {{usage}}\n\n{listing}{header}Options:{header:#}\n\
         {{options}}{{after-help}}"
    );
    command.help_template(template)
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn every_visible_command_is_in_one_group() {
        for child in crate::commands::Cli::command().get_subcommands() {
            let groups = GROUPS.iter().filter(|(_, names)| names.contains(&child.get_name()));
            assert_eq!(groups.count(), usize::from(!child.is_hide_set()), "{}", child.get_name());
        }
    }
}
