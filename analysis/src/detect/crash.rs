//! Reports processes that exited during the capture.

use super::{FindingKind::Crash, Severity, context::Context, ranking::Signal};
use crate::{format::format_utc, merge::ProcessProfile};

/// The Linux signals that end a process by default, and that users recognize by name.
const SIGNAL_NAMES: [(i32, &str); 12] = [
    (1, "SIGHUP"),
    (2, "SIGINT"),
    (3, "SIGQUIT"),
    (4, "SIGILL"),
    (5, "SIGTRAP"),
    (6, "SIGABRT"),
    (7, "SIGBUS"),
    (8, "SIGFPE"),
    (9, "SIGKILL"),
    (11, "SIGSEGV"),
    (13, "SIGPIPE"),
    (15, "SIGTERM"),
];

pub(super) fn detect_exits<'a>(context: &Context<'a>) -> Vec<Signal<'a>> {
    let processes = context.instance.processes.iter();
    let exited =
        processes.filter(|process| process.stats.exit.is_some() || process.fatal_error.is_some());
    exited.map(|process| describe_exit(context, process)).collect()
}

fn describe_exit<'a>(context: &Context<'a>, process: &ProcessProfile) -> Signal<'a> {
    let instance = context.instance;
    let (exit, error) =
        (process.stats.exit.clone().unwrap_or_default(), process.fatal_error.as_ref());
    let cause = match (exit.code, exit.signal) {
        _ if exit.is_oom_kill => {
            "ran out of memory, and the OOM killer ended it with SIGKILL".to_owned()
        }
        (_, Some(signal)) => match SIGNAL_NAMES.iter().find(|&&(number, _)| number == signal) {
            Some((_, name)) => format!("was ended by signal {signal} ({name})"),
            None => format!("was ended by signal {signal}"),
        },
        (Some(code), None) => format!("exited with code {code}"),
        (None, None) if error.is_some() => "crashed".to_owned(),
        (None, None) => "exited with an unknown status".to_owned(),
    };
    let time = process.stats.exit.as_ref().map(|exit| format!(" at {}", format_utc(exit.time_ms)));
    let fatal_error = error.map(|error| {
        let location = instance.stacks.format_location(error.stack);
        format!(". The fatal error is {} in {location}", error.type_name)
    });
    let summary = format!(
        "{}{} {cause}{}{}",
        process.info.name.as_deref().unwrap_or(instance.name),
        process.info.pid.map(|pid| format!(" (pid {pid})")).unwrap_or_default(),
        time.unwrap_or_default(),
        fatal_error.unwrap_or_default(),
    );
    let text = match error.filter(|error| !error.message.is_empty()) {
        Some(error) => format!("{summary}: {}", error.message),
        None => format!("{summary}."),
    };
    let is_requested = exit.code == Some(0) || exit.is_termination_request();
    let (severity, next_step) = match error {
        _ if exit.is_oom_kill => (
            Severity::Critical,
            "Raise the memory limit, or look for a leak with `fleetcap diagnose` after the restart.",
        ),
        Some(_) => (Severity::Critical, "Fix or handle the error. The evidence has its stack."),
        None if is_requested => (Severity::Info, ""),
        None => (
            Severity::Critical,
            "Read the app's log, and the system log, from just before the exit.",
        ),
    };
    Signal {
        severity,
        redacted_text: Some(format!("{summary}.")),
        function: error.and_then(|error| instance.stacks.find_responsible_function(error.stack)),
        subject: error.map(|error| error.type_name.clone()),
        next_step: next_step.to_owned(),
        pid: process.info.pid,
        stack: error.map(|error| error.stack),
        ..Signal::new_warning(Crash, instance, 1.0, text)
    }
}
