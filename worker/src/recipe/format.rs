//! The recipe file format and its validation.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use fleetcap_common::setup::parse_toml;
use fleetcap_protocol::{
    invalid,
    model::{
        ALLOW_REBOOT, AppRequirement, ByteSize, Digest, DurationMs, Overhead, ParamKind, ParamSpec,
        ParamValue, RecipeSpec, Runtime, ValidationError,
    },
};
use serde::Deserialize;

use crate::{
    capture::{
        lifecycle::CONFIRM_OFF_TIMEOUT,
        plan::{Signal, StepId},
    },
    settings::{ApmSettings, ArgumentTemplate, CommandTemplate, PlaceholderValues, Settings},
};

const FORMAT_VERSION: u32 = 1;
const DEFAULT_STOP_TIMEOUT: DurationMs = DurationMs::from_secs(30);
const PLACEHOLDERS: [&str; 7] = ["out", "work", "host", "app", "pid", "capture", "limit"];

/// A recipe that has passed every check.
#[derive(Debug, Clone)]
pub struct Recipe {
    pub(super) name: String,
    pub(super) file: RecipeFile,
    /// `None` for a built-in recipe.
    directory: Option<PathBuf>,
    digest: Digest,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct RecipeFile {
    format: Option<u32>,
    pub description: String,
    pub caveat: Option<String>,
    pub os: Option<OperatingSystem>,
    pub reboots: bool,
    pub suspends_apm: bool,
    pub restarts_app: bool,
    pauses_app: bool,
    overhead: Overhead,
    pub sensitive: bool,
    app: Option<AppRequirement>,
    #[serde(default, deserialize_with = "Runtime::deserialize_known")]
    runtime: Option<Runtime>,
    process_tree: bool,
    multi_process: bool,
    pub exclusive: Option<ArgumentTemplate>,
    pub disk: ByteSize,
    pub stop_timeout: Option<DurationMs>,
    params: BTreeMap<String, ParamDefinition>,
    pub check: Vec<StepDefinition>,
    pub setup: Vec<StepDefinition>,
    pub start: Option<StepDefinition>,
    pub snapshot: Option<StepDefinition>,
    pub pause: Option<StepDefinition>,
    pub resume: Option<StepDefinition>,
    pub mark: Option<StepDefinition>,
    pub stop: Option<StepDefinition>,
    pub finish: Vec<StepDefinition>,
}

#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum OperatingSystem {
    Linux,
    Windows,
}

impl OperatingSystem {
    pub const CURRENT: Self = if cfg!(windows) { Self::Windows } else { Self::Linux };
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
struct ParamDefinition {
    #[serde(rename = "type")]
    kind: ParamKind,
    #[serde(default)]
    description: String,
    default: Option<ParamValue>,
    /// Replaces `default` when the recipe runs as a flight recorder.
    recorder_default: Option<ParamValue>,
    #[serde(default)]
    choices: Vec<String>,
    min: Option<ParamValue>,
    max: Option<ParamValue>,
}

/// A step of any kind. [`StepDefinition::validate`] checks which keys each kind allows.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct StepDefinition {
    pub run: Option<CommandTemplate>,
    pub timeout: Option<DurationMs>,
    pub collect: Vec<String>,
    pub undo: Option<CommandTemplate>,
    pub keeps_running: bool,
    pub ready_when: Option<String>,
    pub signal: Option<Signal>,
    pub yields_data: bool,
    pub per_process: bool,
}

impl Recipe {
    /// The stem of `path` is the recipe's name, and errors begin with `path`.
    pub fn parse(text: &str, path: &Path, built_in: bool) -> Result<Self, ValidationError> {
        let name = path.file_stem().unwrap_or_default().to_string_lossy().to_lowercase();
        let directory =
            std::path::absolute(path).ok().and_then(|path| Some(path.parent()?.to_owned()));
        // Copies that differ only in their line ends are the same recipe.
        let digest = Digest::from_content(text.replace("\r\n", "\n").as_bytes());
        let recipe = Self {
            name,
            file: parse_toml(text, path)?,
            directory: directory.filter(|_| !built_in),
            digest,
        };
        recipe
            .validate()
            .map_err(|error| ValidationError(format!("{}: {error}", path.display())))?;
        Ok(recipe)
    }

    /// The recipe behind `apm restore`, which is the only one with no start.
    pub(super) fn new_apm_restore() -> Self {
        let file =
            RecipeFile { description: "Switches APM on".to_owned(), ..RecipeFile::default() };
        let name = fleetcap_protocol::model::RESTORE_APM.to_owned();
        Self { name, file, directory: None, digest: Digest::from_content(&[]) }
    }

    fn validate(&self) -> Result<(), ValidationError> {
        let file = &self.file;
        if let Some(format) = file.format.filter(|&format| format != FORMAT_VERSION) {
            invalid!(
                "the recipe has format {format}, and this version of fleetcap reads format \
                 {FORMAT_VERSION}"
            );
        }
        let Some(start) = &file.start else { invalid!("the recipe has no [start] step") };
        let mut names: Vec<String> = PLACEHOLDERS.map(str::to_owned).into();
        for (name, param) in &file.params {
            param
                .validate(name)
                .map_err(|error| ValidationError(format!("in [params.{name}], {error}")))?;
            names.extend(PlaceholderValues::list_placeholders(name, param.kind));
        }
        let names: Vec<&str> = names.iter().map(String::as_str).collect();
        for (id, step) in file.steps() {
            step.validate(id, &names)
                .map_err(|error| ValidationError(format!("in [{id}], {error}")))?;
        }
        file.exclusive.iter().try_for_each(|template| template.validate_placeholders(&names))?;
        if file.reboots && file.os != Some(OperatingSystem::Windows) {
            invalid!("`reboots` needs `os = \"windows\"`");
        }
        if file.process_tree && file.runtime.is_some() {
            invalid!("`process_tree` cannot be combined with `runtime`");
        }
        if file.multi_process
            && (file.suspends_apm || self.to_spec(None).app == AppRequirement::Required)
        {
            invalid!(
                "`multi_process` cannot be combined with `suspends_apm`, or with a required app"
            );
        }
        if file.pause.is_some() != file.resume.is_some() {
            invalid!("[pause] and [resume] must be defined together");
        }
        if !start.keeps_running && start.ready_when.is_some() {
            invalid!("`ready_when` needs `keeps_running = true` in [start]");
        }
        if !start.keeps_running && file.stop.as_ref().is_some_and(|stop| stop.signal.is_some()) {
            invalid!("`signal` in [stop] needs `keeps_running = true` in [start]");
        }
        Ok(())
    }

    /// Returns the recipe's spec on a host with the APM settings `apm`.
    pub fn to_spec(&self, apm: Option<&ApmSettings>) -> RecipeSpec {
        let file = &self.file;
        let apm = apm.filter(|_| self.uses_switch());
        let needs_app =
            file.uses_placeholder("app") || file.uses_placeholder("pid") || file.runtime.is_some();
        let app = file.app.unwrap_or(if needs_app {
            AppRequirement::Required
        } else {
            AppRequirement::Optional
        });
        let (probe_timeout, switch_timeout, settle_period) =
            apm.map(|apm| (apm.probe_timeout(), apm.timeout, apm.settle)).unwrap_or_default();
        let stop_timeout = file.stop_timeout.or(file.stop.as_ref().and_then(|stop| stop.timeout));
        let sum_timeouts = |is_included: fn(StepId, &StepDefinition) -> bool| {
            let steps = file.steps().filter(|(id, step)| is_included(*id, step));
            steps.fold(DurationMs::ZERO, |sum, (id, step)| sum + step.timeout(id))
        };
        let startup_timeout =
            sum_timeouts(|id, _| matches!(id, StepId::Check(_) | StepId::Setup(_) | StepId::Start));
        let cleanup_timeout =
            sum_timeouts(|id, step| step.undo.is_some() || matches!(id, StepId::Finish(_)));
        let confirm_off_timeout =
            apm.map_or(DurationMs::ZERO, |_| CONFIRM_OFF_TIMEOUT + probe_timeout);
        RecipeSpec {
            name: self.name.clone(),
            description: file.description.clone(),
            built_in: self.directory.is_none(),
            digest: self.digest,
            app: if apm.is_some_and(ApmSettings::is_per_app) {
                AppRequirement::Required
            } else {
                app
            },
            runtime: file.runtime,
            process_tree: file.process_tree,
            multi_process: file.multi_process,
            suspends_apm: file.suspends_apm,
            restarts_app: file.restarts_app
                || file.reboots
                || apm.is_some_and(|apm| apm.restarts_app),
            // A copy of a built-in recipe may predate the `pauses_app` key.
            pauses_app: file.pauses_app
                || file
                    .steps()
                    .flat_map(|(_, step)| step.commands())
                    .any(CommandTemplate::is_pausing_collector),
            overhead: file.overhead,
            can_snapshot: file.snapshot.is_some(),
            can_pause: file.pause.is_some(),
            start_timeout: probe_timeout + switch_timeout + confirm_off_timeout + startup_timeout,
            cleanup_timeout: cleanup_timeout + switch_timeout + probe_timeout + settle_period,
            stop_timeout: stop_timeout.unwrap_or(DEFAULT_STOP_TIMEOUT),
            caveat: file.caveat.clone(),
            params: file
                .params
                .iter()
                .map(|(name, param)| (name.clone(), param.to_spec()))
                .chain(file.reboots.then(build_allow_reboot_param))
                .collect(),
        }
    }

    pub(super) fn find_programs(&self, settings: &Settings) -> Result<(), ValidationError> {
        let mut values = PlaceholderValues::from_target(&settings.name, None);
        values.set("work", "");
        let environment = settings.build_step_environment();
        let mut commands = self.file.steps().flat_map(|(_, step)| step.commands());
        commands.try_for_each(|command| {
            command.resolve_program(&values, self.directory(), &environment).map(drop)
        })
    }

    /// The base directory for relative program paths.
    pub(super) fn directory(&self) -> &Path {
        self.directory.as_deref().unwrap_or(Path::new("/"))
    }

    pub(super) fn uses_switch(&self) -> bool {
        self.file.suspends_apm || self.file.start.is_none()
    }
}

/// The parameter has no default, so every job must set it.
fn build_allow_reboot_param() -> (String, ParamSpec) {
    let description = "Agrees to rebooting each host.".to_owned();
    let choices = vec!["yes".to_owned()];
    let spec = ParamSpec {
        kind: ParamKind::Choice,
        description,
        default: None,
        choices,
        min: None,
        max: None,
    };
    (ALLOW_REBOOT.to_owned(), spec)
}

impl RecipeFile {
    fn steps(&self) -> impl Iterator<Item = (StepId, &StepDefinition)> {
        let step_lists = [
            (StepId::Check as fn(usize) -> StepId, &self.check),
            (StepId::Setup, &self.setup),
            (StepId::Finish, &self.finish),
        ];
        let optional_steps = [
            (StepId::Start, &self.start),
            (StepId::Snapshot, &self.snapshot),
            (StepId::Pause, &self.pause),
            (StepId::Resume, &self.resume),
            (StepId::Mark, &self.mark),
            (StepId::Stop, &self.stop),
        ];
        let listed_steps = step_lists.into_iter().flat_map(|(id, steps)| (0..).map(id).zip(steps));
        listed_steps
            .chain(optional_steps.into_iter().filter_map(|(id, step)| Some((id, step.as_ref()?))))
    }

    pub fn uses_placeholder(&self, name: &str) -> bool {
        self.steps().any(|(_, step)| step.commands().any(|command| command.uses_placeholder(name)))
    }
}

impl StepDefinition {
    fn commands(&self) -> impl Iterator<Item = &CommandTemplate> {
        self.run.iter().chain(&self.undo)
    }

    /// An undo has the timeout of the step that it undoes.
    pub fn timeout(&self, id: StepId) -> DurationMs {
        self.timeout.unwrap_or(match id {
            // `restore_by` ends these steps earlier.
            StepId::Stop => DurationMs::from_secs(24 * 3600),
            StepId::Snapshot | StepId::Finish(_) => DurationMs::from_secs(600),
            _ => DurationMs::from_secs(60),
        })
    }

    fn validate(&self, id: StepId, names: &[&str]) -> Result<(), ValidationError> {
        let (is_start, is_stop) = (id == StepId::Start, id == StepId::Stop);
        for (key, is_set, is_allowed, allowed_sections) in [
            (
                "undo",
                self.undo.is_some(),
                is_start || matches!(id, StepId::Setup(_)),
                "[[setup]] or [start]",
            ),
            ("keeps_running", self.keeps_running, is_start, "[start]"),
            ("ready_when", self.ready_when.is_some(), is_start, "[start]"),
            ("signal", self.signal.is_some(), is_stop, "[stop]"),
            ("yields_data", self.yields_data, is_stop, "[stop]"),
            ("per_process", self.per_process, id == StepId::Pause, "[pause]"),
        ] {
            if is_set && !is_allowed {
                invalid!("the key `{key}` is unknown; it belongs in {allowed_sections}");
            }
        }
        if self.run.is_none() && !is_stop {
            invalid!("`run` is missing");
        }
        if self.timeout == Some(DurationMs::ZERO) {
            invalid!("`timeout` must be more than 0s");
        }
        if let Some(glob) = self
            .collect
            .iter()
            .find(|glob| glob.starts_with(['/', '\\', '{']) || glob.contains(".."))
        {
            invalid!(
                "`collect` takes globs inside {{work}}, like \"*.data\", and `{glob}` is not one"
            );
        }
        self.commands().try_for_each(|command| command.validate_placeholders(names))
    }
}

impl RecipeFile {
    pub fn list_recorder_defaults(&self) -> impl Iterator<Item = (String, ParamValue)> {
        let params = self.params.iter();
        params.filter_map(|(name, param)| Some((name.clone(), param.recorder_default.clone()?)))
    }
}

impl ParamDefinition {
    fn to_spec(&self) -> ParamSpec {
        let Self { kind, description, default, choices, min, max, .. } = self.clone();
        ParamSpec { kind, description, default, choices, min, max }
    }

    fn validate(&self, name: &str) -> Result<(), ValidationError> {
        let has_valid_characters =
            name.chars().all(|c| c.is_alphanumeric() || c == '_' || c == '-');
        if name.is_empty()
            || !has_valid_characters
            || name == "fleetcap"
            || PLACEHOLDERS.contains(&name)
        {
            invalid!(
                "the name must be letters, digits, `_` and `-`, and not a built-in placeholder's"
            );
        }
        match (self.kind, self.choices.is_empty()) {
            (ParamKind::Choice, true) => invalid!("a choice needs `choices`"),
            (ParamKind::Choice | ParamKind::List, _) | (_, true) => {}
            _ => invalid!("only a choice or a list takes `choices`"),
        }
        let is_numeric =
            matches!(self.kind, ParamKind::Integer | ParamKind::Duration | ParamKind::Size);
        if !is_numeric && (self.min.is_some() || self.max.is_some()) {
            invalid!("only an integer, a duration or a size takes `min` and `max`");
        }
        let spec = self.to_spec();
        [&self.min, &self.max, &self.default, &self.recorder_default]
            .into_iter()
            .flatten()
            .try_for_each(|value| spec.validate_value(value).map(drop))
    }
}
