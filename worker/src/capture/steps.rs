//! Starts, waits for and kills the processes of a capture's steps.

use std::{io, sync::Arc, time::Duration};

use tokio::time::{Instant, sleep_until};

use super::{
    directory::CaptureDirectory,
    hold,
    lifecycle::{Event, Exit, StepOutcome},
    log::CaptureLog,
    output::StepOutput,
    plan::{Plan, Signal, StepId},
};
use crate::os;

/// A foreground tool without `ready_when` counts as ready after this delay, which gives it time to
/// fail, or to install the signal handler that its stop needs.
const DEFAULT_READY_DELAY: Duration = Duration::from_millis(250);

pub struct StepExecutor {
    directory: CaptureDirectory,
    log: Arc<CaptureLog>,
    process_tree: os::ProcessTree,
    step: Option<StepProcess>,
    tool: Option<StepProcess>,
}

struct StepProcess {
    id: StepId,
    group: os::ProcessGroup,
    output: Arc<StepOutput>,
    restarts: bool,
    readiness: Readiness,
}

#[derive(Clone, Copy)]
enum Readiness {
    NotATool,
    At(Instant),
    OnOutput,
}

impl StepExecutor {
    pub fn new(
        directory: CaptureDirectory,
        log: Arc<CaptureLog>,
        process_tree: os::ProcessTree,
    ) -> Self {
        Self { directory, log, process_tree, step: None, tool: None }
    }

    pub fn list_process_groups(&self) -> Vec<os::ProcessGroup> {
        self.process_tree.groups()
    }

    /// Starts a step. Returns its [`Event::StepEnded`] if it could not be started.
    pub fn start_step(&mut self, plan: &Plan, id: StepId, command_argument: &str) -> Option<Event> {
        let changes_apm = matches!(id, StepId::Off | StepId::On);
        let hold = changes_apm.then(|| hold::read_reason(self.directory.data_dir())).flatten();
        let exit = match hold {
            Some(reason) => Exit::Held(reason),
            None => {
                Exit::NotStarted(self.spawn_step(plan, id, command_argument).err()?.to_string())
            }
        };
        let outcome = StepOutcome::from(exit);
        self.log.write_line(&format!("{id} {outcome}"));
        Some(Event::StepEnded(outcome))
    }

    fn spawn_step(&mut self, plan: &Plan, id: StepId, command_argument: &str) -> io::Result<()> {
        let step =
            plan.get_step(id).ok_or_else(|| io::Error::other("the plan has no such step"))?;
        let switch = plan.switch.as_ref().filter(|_| id.is_switch());
        let directory = switch.map_or_else(
            || self.directory.work_directory(),
            |switch| switch.working_directory.clone(),
        );
        // A switch's arguments come from the settings, and may hold a key.
        let logged_arguments =
            if switch.is_some() { &step.command[..1] } else { &step.command[..] };
        self.log.write_line(&format!("{id}: {}", format_command(logged_arguments)));
        if switch.is_none() {
            let create_result = [&directory, &self.directory.output_directory(id)]
                .into_iter()
                .try_for_each(std::fs::create_dir_all);
            // A full disk must not prevent an undo.
            if !matches!(id, StepId::Stop | StepId::Abort | StepId::Undo(_)) {
                create_result?;
            }
        }
        let mut command = os::build_step_command(&step.command, &plan.environment, &directory);
        command
            .env("FLEETCAP_OUT", self.directory.output_directory(id))
            .env("FLEETCAP_CUE", command_argument);
        let spawned = self.process_tree.spawn(command, step.restarts);
        let (group, pipe) = spawned.map_err(|error| {
            io::Error::other(format!("{}: {error}", format_command(&step.command[..1])))
        })?;
        let tool = plan.foreground.as_ref().filter(|_| id == StepId::Start);
        let ready_when = tool.and_then(|tool| tool.ready_when.clone());
        let readiness = match (tool, &ready_when) {
            (None, _) => Readiness::NotATool,
            (Some(_), None) => Readiness::At(Instant::now() + DEFAULT_READY_DELAY),
            (Some(_), Some(_)) => Readiness::OnOutput,
        };
        let output = StepOutput::drain(pipe, self.log.clone(), ready_when);
        self.step = Some(StepProcess { id, group, output, restarts: step.restarts, readiness });
        Ok(())
    }

    /// Waits until a step or the tool exits, or the tool is ready. This method is cancel safe.
    pub async fn wait_for_events(&mut self) -> Vec<Event> {
        loop {
            let starting = self.step.as_ref().map(|step| (step.readiness, step.output.clone()));
            let ready = async {
                match starting {
                    Some((Readiness::At(time), _)) => sleep_until(time).await,
                    Some((Readiness::OnOutput, output)) => output.wait_until_ready().await,
                    _ => std::future::pending().await,
                }
            };
            let (leader, exit) = tokio::select! {
                biased;
                () = ready => {
                    self.tool = self.step.take();
                    self.log.write_line("start: the tool is running");
                    return vec![Event::StepEnded(Exit::Code(0).into())];
                }
                exited = self.process_tree.wait_for_exit() => exited,
            };
            let is_exited_process = |process: &mut StepProcess| process.group.leader.pid == leader;
            if let Some(tool) = self.tool.take_if(is_exited_process) {
                return vec![Event::ToolExited(self.finish_process(tool, exit))];
            }
            if let Some(step) = self.step.take_if(is_exited_process) {
                // A short-lived tool can exit before it counts as ready.
                let has_tool_finished =
                    exit == Exit::Code(0) && !matches!(step.readiness, Readiness::NotATool);
                let outcome = self.finish_process(step, exit);
                let tool_exit = has_tool_finished.then(|| Event::ToolExited(outcome.clone()));
                return [Event::StepEnded(outcome)].into_iter().chain(tool_exit).collect();
            }
        }
    }

    /// Returns `None` if the step has already exited.
    pub fn kill_step(&mut self) -> Option<Event> {
        let step = self.step.take()?;
        self.process_tree.kill_group(step.group);
        Some(Event::StepEnded(self.finish_process(step, Exit::Killed)))
    }

    pub fn signal_tool(&self, signal: Signal) {
        if let Some(tool) = &self.tool {
            self.log.write_line(&format!("stop: sending the signal {signal:?}").to_lowercase());
            self.process_tree.signal_group(tool.group, signal);
        }
    }

    pub fn kill_all(&mut self) {
        let killed_count = self.process_tree.kill_all();
        if let Some(tool) = self.tool.take() {
            self.finish_process(tool, Exit::Killed);
        }
        if killed_count > 0 {
            self.log
                .write_line(&format!("killed the capture's remaining processes: {killed_count}"));
        }
    }

    fn finish_process(&mut self, process: StepProcess, exit: Exit) -> StepOutcome {
        let output_tail = process.output.finish();
        if process.restarts {
            process.output.detach_pipe();
        }
        self.process_tree.release_group(process.group);
        self.log.write_line(&format!("{} {}", process.id, StepOutcome::from(exit.clone())));
        StepOutcome { exit, output_tail }
    }
}

/// Formats a command for a log. A `run_as` wrapper puts the placeholder after the first argument.
fn format_command(arguments: &[String]) -> String {
    let arguments = arguments.iter().map(|argument| match argument.as_str() {
        os::SELF_PROGRAM_PLACEHOLDER => "fleetcap",
        argument => argument,
    });
    arguments.collect::<Vec<_>>().join(" ")
}
