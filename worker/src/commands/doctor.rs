//! The worker's side of `fleetcap doctor`. It changes nothing on the host.

use std::path::Path;

use fleetcap_common::{
    queue::{Address, Queue, StartPosition},
    setup::install_crypto_provider,
};
use fleetcap_protocol::{
    api::{CheckResult, CheckResults, Severity},
    model::SwitchState,
};

use crate::{
    agent::{self, Identity},
    capture::{
        directory::{CaptureDirectory, get_undelivered_directory},
        hold,
        journal::Journal,
    },
    host::{apm, disk},
    os, recipe,
    settings::Settings,
};

pub async fn run_doctor(config: Option<&Path>) -> Vec<CheckResult> {
    install_crypto_provider();
    let mut results = CheckResults::default();
    match Settings::load(config) {
        Ok(settings) => {
            results.add(
                "settings",
                Severity::Ok,
                format!("the configuration is valid, and the host name is {}", settings.name),
            );
            check_permissions(&settings, &mut results);
            #[cfg(target_os = "linux")]
            for risk in super::install::systemd::list_risks(&settings, config) {
                results.add("safety", Severity::Warning, risk);
            }
            #[cfg(target_os = "linux")]
            check_sampler(&mut results);
            check_disk(&settings, &mut results);
            check_journals(&settings, &mut results);
            check_apm(&settings, &mut results).await;
            check_recipes(&settings, &mut results);
            check_connections(&settings, &mut results).await;
        }
        Err(error) => results.add("settings", Severity::Problem, format!("{error:#}")),
    }
    let add_prefix =
        |result: CheckResult| CheckResult { check: format!("worker {}", result.check), ..result };
    results.0.into_iter().map(add_prefix).collect()
}

fn check_permissions(settings: &Settings, results: &mut CheckResults) {
    let private_paths = ["captures", "identity.json"].map(|name| settings.data_dir.join(name));
    let mut secrets = private_paths.iter().chain(&settings.join_token_file);
    let exposed = secrets.find(|path| os::is_private(path).is_ok_and(|private| !private));
    let root = if cfg!(windows) { "an administrator" } else { "root" };
    let format_fix_command = |path: std::path::Display| match cfg!(windows) {
        true => format!(r#"icacls "{path}" /inheritance:r /grant SYSTEM:F Administrators:F"#),
        false => format!("chmod go= {path}"),
    };
    let (severity, message) = match exposed {
        Some(path) => (
            Severity::Warning,
            format!(
                "other users can read {}; run `{}`",
                path.display(),
                format_fix_command(path.display())
            ),
        ),
        None if !os::is_root() => (
            Severity::Warning,
            format!("as this user, the worker can trace only this user's apps; run it as {root}"),
        ),
        None => (Severity::Ok, format!("the worker runs as {root}, and its files are private")),
    };
    results.add("permissions", severity, message);
}

#[cfg(target_os = "linux")]
fn check_sampler(results: &mut CheckResults) {
    use rustix::thread::{CapabilitySet, capabilities};
    let can_read_other_processes =
        capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::SYS_PTRACE));
    let (severity, message) = match fleetcap_sampler::check_access() {
        Ok(_) if os::is_root() && !can_read_other_processes => (
            Severity::Warning,
            "it cannot read the stacks of other users' processes; grant the worker CAP_SYS_PTRACE"
                .to_owned(),
        ),
        Ok(access) if access.kernel_frames => (Severity::Ok, "permitted".to_owned()),
        Ok(_) => (
            Severity::Warning,
            "it cannot sample time in the kernel or off-CPU stacks; grant the worker CAP_PERFMON, \
             or set kernel.perf_event_paranoid to 1"
                .to_owned(),
        ),
        Err(error) => (Severity::Warning, error.to_string()),
    };
    results.add("CPU sampler", severity, message);
}

fn check_disk(settings: &Settings, results: &mut CheckResults) {
    let nearest = settings
        .data_dir
        .ancestors()
        .find(|directory| directory.exists())
        .unwrap_or(&settings.data_dir);
    let (severity, message) = match disk::get_disk_space(nearest)
        .map(|space| (space.free, disk::get_min_free(settings, space)))
    {
        Ok((free, min_free)) if free > min_free => {
            (Severity::Ok, format!("{} is free", free.to_rounded_string()))
        }
        Ok((free, min_free)) => (
            Severity::Problem,
            format!(
                "{} is free and min_free is {}, so captures are rejected; free up disk space",
                free.to_rounded_string(),
                min_free.to_rounded_string()
            ),
        ),
        Err(error) => (Severity::Problem, error.0),
    };
    results.add("disk", severity, message);
    let undelivered_directory = get_undelivered_directory(&settings.data_dir);
    if undelivered_directory.exists() {
        let message = format!(
            "{} has files that the controller rejected; copy or delete them",
            undelivered_directory.display()
        );
        results.add("disk", Severity::Warning, message);
    }
}

fn check_journals(settings: &Settings, results: &mut CheckResults) {
    for (capture, directory) in CaptureDirectory::list(&settings.data_dir).unwrap_or_default() {
        let problem = match Journal::read_unlocked(&directory) {
            Ok(Some(contents)) if !contents.last_entry.runner_state.is_closed() => {
                let has_runner = contents.last_entry.is_from_this_boot()
                    && contents.last_entry.runner.is_none_or(os::is_alive);
                (!has_runner).then(|| "was abandoned; run `fleetcap worker recover`".to_owned())
            }
            Ok(_) => None,
            Err(error) => Some(format!("has a journal that cannot be read: {error}")),
        };
        if let Some(problem) = problem {
            results.add("journal", Severity::Problem, format!("capture {capture} {problem}"));
        }
    }
}

async fn check_apm(settings: &Settings, results: &mut CheckResults) {
    let Some(switch) = &settings.apm else {
        return results.add(
            "APM",
            Severity::Warning,
            "there is no [apm] switch, so no recipe can suspend APM here",
        );
    };
    if let Some(reason) = hold::read_reason(&settings.data_dir) {
        results.add(
            "APM",
            Severity::Warning,
            format!(
                "a hold prevents switching APM ({reason}); run `fleetcap worker release` to end it"
            ),
        );
    }
    let apps: Vec<_> = if switch.is_per_app() {
        switch.apps.iter().cloned().map(Some).collect()
    } else {
        vec![None]
    };
    if apps.is_empty() {
        results.add(
            "APM",
            Severity::Warning,
            "each app has its own switch; list them in apm.apps to have them probed",
        );
    }
    for app in apps {
        if let Err(reason) = switch.resolve_switch(settings, app.as_deref()) {
            return results.add("APM", Severity::Problem, reason);
        }
        let probe = apm::run_probe(settings, switch, app).await;
        let summary = format!(
            "the probe reports APM {}{}",
            probe.state,
            probe.app.map(|app| format!(" for {app}")).unwrap_or_default()
        );
        match (probe.state, probe.detail) {
            (SwitchState::On, _) => results.add("APM", Severity::Ok, summary),
            (_, None) => results.add(
                "APM",
                Severity::Warning,
                format!("{summary}; if no capture is running, run `fleetcap apm restore HOST`"),
            ),
            (_, Some(reason)) => results.add(
                "APM",
                Severity::Problem,
                format!("{reason}; apm.is_on must exit 0 for on and 1 for off"),
            ),
        }
    }
}

fn check_recipes(settings: &Settings, results: &mut CheckResults) {
    let directory = &settings.recipes_dir;
    if !directory.is_dir() && !directory.ends_with(Settings::default().recipes_dir) {
        let message = format!("`recipes_dir` is {}, which is not a directory", directory.display());
        results.add("recipes", Severity::Problem, message);
    }
    for reason in recipe::describe_unmatched_globs(settings) {
        results.add("recipes", Severity::Warning, reason);
    }
    let mut usable_count = 0;
    for (name, built_in, problem) in recipe::diagnose_recipes(settings) {
        match problem {
            None => usable_count += 1,
            // Few hosts have the tools of every built-in recipe.
            Some(reason) if built_in => {
                results.add("recipes", Severity::Warning, format!("{name}: {reason}"))
            }
            Some(reason) => results.add("recipes", Severity::Problem, format!("{name}: {reason}")),
        }
    }
    let severity = if usable_count > 0 { Severity::Ok } else { Severity::Warning };
    results.add("recipes", severity, format!("{usable_count} can run here"));
}

async fn check_connections(settings: &Settings, results: &mut CheckResults) {
    let identity = match Identity::load(settings) {
        Ok(Some(identity)) if identity.queue_config.is_some() => identity,
        Ok(_) => {
            return match settings.validate_name().and_then(|()| agent::load_join_token(settings)) {
                Ok(token) => results.add(
                    "controller",
                    Severity::Warning,
                    format!("this host has not enrolled at {} yet; start the worker", token.url),
                ),
                Err(error) => results.add("controller", Severity::Problem, format!("{error:#}")),
            };
        }
        Err(error) => return results.add("controller", Severity::Problem, format!("{error:#}")),
    };
    match identity.fetch_queue_config().await {
        Ok(queue_config) if !queue_config.supports_encryption => {
            let message = format!("{}: {}", identity.url, Identity::OUTDATED_CONTROLLER_ERROR);
            results.add("controller", Severity::Problem, message)
        }
        Ok(_) => {
            results.add("controller", Severity::Ok, format!("{} knows this host", identity.url))
        }
        Err(failure) => {
            results.add("controller", Severity::Problem, format!("{}: {failure}", identity.url))
        }
    }
    match check_redis(settings, &identity).await {
        Ok(()) => results.add("Redis", Severity::Ok, "reachable"),
        Err(error) => results.add("Redis", Severity::Problem, format!("{error:#}")),
    }
}

/// Subscribing consumes no message, and needs only the permissions of a worker's Redis user.
async fn check_redis(settings: &Settings, identity: &Identity) -> anyhow::Result<()> {
    let address = Address::Host(settings.name.clone());
    agent::create_redis_queue(settings, identity)?.subscribe(address, StartPosition::Now).await?;
    Ok(())
}
