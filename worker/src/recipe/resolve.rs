//! Resolves a recipe and a job's parameters into a plan. All possible validation happens here,
//! before anything on the host has changed.

use std::{collections::BTreeMap, path::Path};

use fleetcap_protocol::{
    invalid,
    model::{
        AppRequirement, CaptureId, DurationMs, ParamKind, ProcessId, RecipeSpec, ValidationError,
    },
    wire::{CaptureSpec, RingBufferSpec, START_BARRIER_TIMEOUT},
};

use super::format::{Recipe, StepDefinition};
use crate::{
    capture::{
        app_policy::APP_POLICY_VARIABLE,
        directory::CaptureDirectory,
        plan::{Foreground, Limits, Plan, Setup, Signal, Step, StepId, Switch},
        ring::{RingBufferTarget, SegmentSource},
    },
    host::account,
    settings::{CommandTemplate, PlaceholderValues, Settings},
};

/// A host allows at least this stop timeout, even if its `max_duration` is shorter.
const MIN_STOP_TIMEOUT_LIMIT: DurationMs = DurationMs::from_secs(300);

pub struct PlanRequest<'a> {
    pub capture: CaptureId,
    pub start: &'a CaptureSpec,
    pub may_pause_app: bool,
    pub settings: &'a Settings,
}

impl Recipe {
    /// The plan's limits on expiry and disk space are left for admission to fill in.
    pub fn build_plan(&self, request: &PlanRequest<'_>) -> Result<Plan, ValidationError> {
        let PlanRequest { start, settings, .. } = request;
        let (file, spec) = (&self.file, self.to_spec(settings.apm.as_ref()));
        self.validate_request(request, &spec)?;
        let app = start.app.as_ref();
        let apm = settings.apm.as_ref().filter(|_| self.uses_switch());
        let switch = apm
            .map(|apm| apm.resolve_switch(settings, app.map(|app| app.name.as_str())))
            .transpose()?;
        let steps = StepResolver::new(self, request, &spec)?;

        let switch_name = switch.as_ref().map(Switch::format_lock_name);
        let tool =
            file.exclusive.as_ref().map(|tool| tool.render_template(&steps.values)).transpose()?;
        // The built-in `diagnose` has a caveat only where it may run PerfView.
        let may_run_perfview = self.name == "diagnose" && spec.built_in && file.caveat.is_some();
        let tool = tool.or((may_run_perfview && start.ring.is_none()).then(|| "perfview".into()));
        let mut environment = settings.build_step_environment();
        environment.extend(steps.values.to_environment());
        environment.insert(
            "FLEETCAP_PID_STARTED".into(),
            app.map(|app| app.process.started.to_string()).unwrap_or_default(),
        );
        environment.insert(
            "FLEETCAP_RESTARTS_APP".into(),
            (file.restarts_app || file.reboots).to_string(),
        );
        environment
            .insert("FLEETCAP_STOP_TIMEOUT_MS".into(), start.stop_timeout.as_millis().to_string());
        environment
            .insert(APP_POLICY_VARIABLE.into(), serde_json::json!(settings.apps).to_string());
        let app_filter = start.app_filter.as_ref().map(ToString::to_string);
        environment.insert("FLEETCAP_APP_FILTER".into(), app_filter.clone().unwrap_or_default());
        environment.extend(apm.map(|apm| ("FLEETCAP_APM".into(), apm.preset_name().to_owned())));
        #[cfg(windows)]
        environment.extend(super::perfview_fallback::build_permission_variable(self, request));
        let is_switch_missing = file.suspends_apm && switch.is_none();
        let stop = file.stop.clone().unwrap_or_default();
        let resolve_setup = |(index, step): (usize, &StepDefinition)| {
            let run = Step {
                restarts: file.restarts_app,
                ..steps.resolve_step(StepId::Setup(index), step)?
            };
            Ok(Setup { run, undo: steps.resolve_undo(StepId::Undo(index), step)? })
        };
        Ok(Plan {
            exclusive_resources: switch_name
                .into_iter()
                .chain(tool.map(|tool| format!("the tool {tool}")))
                .collect(),
            target: app.map(|app| app.process).filter(|_| !spec.restarts_app),
            environment,
            switch,
            checks: steps.resolve_steps(StepId::Check, &file.check)?,
            setups: file
                .setup
                .iter()
                .enumerate()
                .map(resolve_setup)
                .collect::<Result<_, ValidationError>>()?,
            start: steps.resolve_optional_step(StepId::Start, &file.start)?,
            foreground: file.start.as_ref().filter(|start| start.keeps_running).map(|start| {
                Foreground {
                    ready_when: start.ready_when.clone(),
                    stop_signal: stop.signal.or(stop.run.is_none().then_some(Signal::Interrupt)),
                }
            }),
            snapshot: steps.resolve_optional_step(StepId::Snapshot, &file.snapshot)?,
            pause: steps.resolve_optional_step(StepId::Pause, &file.pause)?,
            resume: steps.resolve_optional_step(StepId::Resume, &file.resume)?,
            pauses_processes: file.pause.as_ref().is_some_and(|pause| pause.per_process),
            mark: steps.resolve_optional_step(StepId::Mark, &file.mark)?,
            reboots: file.reboots,
            stop: steps.resolve_step(StepId::Stop, &stop)?,
            stop_yields_data: stop.yields_data,
            abort: file
                .start
                .as_ref()
                .map(|start| steps.resolve_undo(StepId::Abort, start))
                .transpose()?
                .flatten(),
            finish: steps.resolve_steps(StepId::Finish, &file.finish)?,
            ring: start.ring.clone().map(|RingBufferSpec { recorder, retention }| {
                RingBufferTarget {
                    source: SegmentSource {
                        recorder,
                        app: app
                            .map(|app| (app.name.clone(), app.process.pid))
                            .or(app_filter.map(|filter| (filter, ProcessId::NONE.pid))),
                    },
                    retention,
                    max_size: settings.max_ring,
                }
            }),
            limits: Limits {
                stop_timeout: start.stop_timeout,
                max_duration: settings.max_duration,
                snapshot_interval: start.snapshot_every,
                reserved_size: file.disk,
                ..Limits::default()
            },
            warnings: Vec::from_iter(is_switch_missing.then(|| {
                "the recipe suspends APM, but this host has no [apm] switch, so APM was left alone"
                    .to_owned()
            })),
        })
    }

    fn validate_request(
        &self,
        request: &PlanRequest<'_>,
        spec: &RecipeSpec,
    ) -> Result<(), ValidationError> {
        let (PlanRequest { start, settings, .. }, name) = (request, &self.name);
        if (spec.suspends_apm && !start.may_suspend_apm)
            || (spec.restarts_app && !start.may_restart_app)
            || (spec.pauses_app && !request.may_pause_app)
        {
            invalid!(
                "the recipe {name} has changed on this host, and now does more than the job's \
                 plan showed; start the job again"
            );
        }
        if start.ring.is_some() && settings.max_ring.0 == 0 {
            invalid!("this host allows no flight recorder; raise max_ring in its worker.toml");
        }
        if spec.app == AppRequirement::Required && start.app.is_none() {
            invalid!("the recipe {name} needs an app; name one with --app");
        }
        if let Some(app) = start
            .app
            .as_ref()
            .filter(|app| app.process == ProcessId::NONE && self.file.uses_placeholder("pid"))
        {
            invalid!("{} has no process now; send it a request, and start the job again", app.name);
        }
        let switch_restarts =
            self.uses_switch() && settings.apm.as_ref().is_some_and(|apm| apm.restarts_app);
        if switch_restarts && self.file.uses_placeholder("pid") {
            invalid!(
                "the recipe {name} uses {{pid}}, which changes when this host's APM switch \
                 restarts the app; use {{app}}"
            );
        }
        let max_stop_timeout =
            settings.max_duration.max(MIN_STOP_TIMEOUT_LIMIT).max(spec.stop_timeout);
        if start.stop_timeout > max_stop_timeout {
            invalid!(
                "this host allows a stop timeout of at most {max_stop_timeout}; lower \
                 --stop-timeout"
            );
        }
        Ok(())
    }
}

struct StepResolver<'a> {
    values: PlaceholderValues,
    capture_directory: CaptureDirectory,
    recipe_directory: &'a Path,
    environment: BTreeMap<String, String>,
    /// The prefix of each command, if the job has `--run-as`.
    run_as: Vec<String>,
}

impl<'a> StepResolver<'a> {
    fn new(
        recipe: &'a Recipe,
        request: &PlanRequest<'_>,
        spec: &RecipeSpec,
    ) -> Result<Self, ValidationError> {
        let PlanRequest { capture, start, settings, .. } = request;
        let capture_directory = CaptureDirectory::new(&settings.data_dir, *capture);
        let app = start.app.as_ref();
        let mut values =
            PlaceholderValues::from_target(&settings.name, app.map(|app| app.name.as_str()));
        values.set("pid", app.map(|app| app.process.pid.to_string()).unwrap_or_default());
        values.set("work", capture_directory.work_directory().display());
        values.set("capture", capture);
        let limit =
            spec.start_timeout + START_BARRIER_TIMEOUT + settings.max_duration + start.stop_timeout;
        values.set("limit", limit.as_millis().div_ceil(1000));
        let recorder_defaults =
            recipe.file.list_recorder_defaults().filter(|_| start.ring.is_some());
        let params = recorder_defaults.chain(start.params.clone()).collect();
        for (name, value) in spec.resolve_params(&params)? {
            let param = &spec.params[&name];
            let is_trusted = param.kind == ParamKind::Choice || !start.params.contains_key(&name);
            values.set_param(&name, param.kind, &value, is_trusted);
        }
        let recipe_directory = recipe.directory();
        let run_as = start
            .run_as
            .as_deref()
            .map(|name| account::build_command_prefix(settings, name))
            .transpose()?
            .unwrap_or_default();
        Ok(Self {
            values,
            capture_directory,
            recipe_directory,
            environment: settings.build_step_environment(),
            run_as,
        })
    }

    fn resolve_step(&self, id: StepId, step: &StepDefinition) -> Result<Step, ValidationError> {
        let command = step
            .run
            .as_ref()
            .map(|run| self.resolve_command(id, run))
            .transpose()?
            .unwrap_or_default();
        Ok(Step {
            command,
            timeout: step.timeout(id),
            collect: step.collect.clone(),
            restarts: false,
        })
    }

    /// An undo runs after the capture's processes are killed, so the processes that it starts stay.
    fn resolve_undo(
        &self,
        id: StepId,
        step: &StepDefinition,
    ) -> Result<Option<Step>, ValidationError> {
        let command = step.undo.as_ref().map(|undo| self.resolve_command(id, undo)).transpose()?;
        Ok(command.map(|command| Step {
            command,
            timeout: step.timeout(id),
            collect: Vec::new(),
            restarts: true,
        }))
    }

    fn resolve_optional_step(
        &self,
        id: StepId,
        step: &Option<StepDefinition>,
    ) -> Result<Option<Step>, ValidationError> {
        step.as_ref().map(|step| self.resolve_step(id, step)).transpose()
    }

    fn resolve_steps(
        &self,
        id: fn(usize) -> StepId,
        steps: &[StepDefinition],
    ) -> Result<Vec<Step>, ValidationError> {
        steps.iter().enumerate().map(|(index, step)| self.resolve_step(id(index), step)).collect()
    }

    fn resolve_command(
        &self,
        id: StepId,
        command: &CommandTemplate,
    ) -> Result<Vec<String>, ValidationError> {
        let mut values = self.values.clone();
        values.set("out", self.capture_directory.output_directory(id).display());
        let command = command.resolve(&values, self.recipe_directory, &self.environment);
        let command =
            command.map_err(|error| ValidationError(format!("in the step {id}, {error}")))?;
        Ok([self.run_as.clone(), command].concat())
    }
}
