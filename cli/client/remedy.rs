//! Formats the controller's errors in terms of the CLI's flags and commands.

use fleetcap_protocol::api::{ErrorCode, Problem};

pub fn format_problem(problem: &Problem) -> String {
    let mut message = problem.error.clone();
    for field in &problem.fields {
        message = message.replace(&format!("`{field}`"), &format_flag(field));
    }
    match problem.code.and_then(get_remedy) {
        Some(remedy) => format!("{message}; {remedy}"),
        None => message,
    }
}

fn format_flag(field: &str) -> String {
    match field {
        "hosts" => "--hosts-from".to_owned(),
        "params" => "--set".to_owned(),
        _ => format!("--{}", field.replace('_', "-")),
    }
}

fn get_remedy(code: ErrorCode) -> Option<&'static str> {
    Some(match code {
        ErrorCode::JobNotFound => "`fleetcap jobs` lists the jobs",
        ErrorCode::JobRunning => "first run `fleetcap stop`",
        ErrorCode::JobEnded => "start another with `fleetcap capture`",
        ErrorCode::UnsupportedAction => "`fleetcap stop` ends the job and collects its data",
        ErrorCode::AlertNotFound => "`fleetcap alerts` lists the alerts",
        ErrorCode::ArtifactNotFound => "`fleetcap status` lists the job's files",
        ErrorCode::FilesDeleted => "`fleetcap audit` shows by whom",
        ErrorCode::WorkItemNotFound => "`fleetcap assign` files one",
        ErrorCode::RecipeRequired => "`fleetcap recipe list` lists the recipes",
        ErrorCode::HostsRequired => "for example, --on role=web or --on all",
        ErrorCode::NoMatchingApp => "`fleetcap apps` lists the apps",
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn format_json(problem: serde_json::Value) -> String {
        format_problem(&serde_json::from_value(problem).unwrap())
    }

    #[test]
    fn only_listed_fields_become_flags() {
        let problem = json!({ "error": "`run_as` is not `root`", "fields": ["run_as"] });
        assert_eq!(format_json(problem), "--run-as is not `root`");
    }

    #[test]
    fn known_code_adds_remedy_and_unknown_code_is_ignored() {
        let message = format_json(json!({ "error": "it runs", "code": "job_running" }));
        assert_eq!(message, "it runs; first run `fleetcap stop`");
        assert_eq!(format_json(json!({ "error": "it runs", "code": "new_code" })), "it runs");
    }
}
