//! Reads and changes one IIS pool: the configuration of its next process, and its live processes.
//!
//! Changes are applied in two layers, each with an undo record of the values that it replaces: the
//! APM switch's layer, and a tool's layer on top of it.

use std::{fs, thread, time::Duration};

use anyhow::{Context, Result, ensure};
use fleetcap_common::setup::read_text;
use fleetcap_protocol::{
    model::{Digest, ProcessId},
    text::format_suggestion,
};
use serde::{Deserialize, Serialize};

use super::{
    appcmd,
    config::{self, PoolConfig, PoolValues},
    profiler::{self, Variables},
    registry::{self, EnvironmentScope},
};
use crate::{capture::step_context::print_warning, os};

/// Unless this attribute is true, IIS recycles the pool on every edit.
const NO_RECYCLE_ATTRIBUTE: &str = "recycling.disallowRotationOnConfigChange";

pub struct Pool {
    pub config: PoolConfig,
}

#[derive(Debug, Clone, Copy)]
pub enum Layer {
    Apm,
    Tool,
    /// Sets `NO_RECYCLE_ATTRIBUTE` for the duration of an edit.
    Quiet,
}

#[derive(Serialize, Deserialize)]
struct UndoRecord {
    capture: String,
    #[serde(rename = "before")]
    previous_values: PoolValues,
    /// The digest of the inherited variables, if the pool had no `environmentVariables` element.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    inherited_digest: Option<Digest>,
}

impl Pool {
    pub fn list_all() -> Result<Vec<Self>> {
        let get_config_path = |name| os::get_system_path(r"inetsrv\config").join(name);
        let (config_path, redirection_path) =
            (get_config_path("applicationHost.config"), get_config_path("redirection.config"));
        ensure!(
            !(redirection_path.exists() && config::is_shared(&read_text(&redirection_path)?)?),
            "IIS uses a shared configuration here, where a change would reach every server of the \
             farm; take this server out of it first"
        );
        let read_pools = || {
            config::parse_pools(
                String::from_utf8(fs::read(&config_path)?)?.trim_start_matches('\u{feff}'),
            )
        };
        let pools = read_pools().with_context(|| {
            format!(
                "cannot read {}; this requires IIS and an administrator account",
                config_path.display()
            )
        })?;
        Ok(pools.into_iter().map(|config| Self { config }).collect())
    }

    pub fn from_name(name: &str) -> Result<Self> {
        let mut pools = Self::list_all()?;
        let index = pools.iter().position(|pool| pool.name().to_lowercase() == name.to_lowercase());
        let index = index.with_context(|| {
            format!(
                "{name} is not an IIS pool; {}",
                format_suggestion(name, pools.iter().map(Self::name))
            )
        })?;
        Ok(pools.swap_remove(index))
    }

    pub fn name(&self) -> &str {
        &self.config.name
    }

    pub fn is_32_bit(&self) -> bool {
        self.config.is_flag_set("enable32BitAppOnWin64")
    }

    pub fn resolve_sid(&self) -> Result<String> {
        let identity = self.config.get_identity();
        let sid = identity.sid.map_or_else(|| os::lookup_account_sid(&identity.name), Ok);
        sid.with_context(|| format!("cannot look up the pool's account {}", identity.name))
    }

    pub fn check_started(&self) -> Result<()> {
        let rows = appcmd::list_objects(&["apppool", &self.format_appcmd_filter()])?;
        let is_started =
            rows.iter().any(|row| row.get("state").is_some_and(|state| state == "Started"));
        ensure!(is_started, "the pool {} is stopped; start it first", self.name());
        Ok(())
    }

    /// Returns the profiler-related environment that the pool's next process will get.
    pub fn read_effective_variables(&self) -> Result<Variables> {
        let mut variables = EnvironmentScope::Machine.read_variables()?;
        variables.extend(registry::read_service_variables()?);
        // A domain controller that does not respond must not keep APM off.
        if let Ok(sid) = self.resolve_sid() {
            variables.extend(EnvironmentScope::User(&sid).read_variables()?);
        }
        variables.extend(self.config.variables());
        Ok(variables)
    }

    pub fn list_processes(&self) -> Result<Vec<ProcessId>> {
        let rows = appcmd::list_objects(&["wp", &self.format_appcmd_filter()])?;
        Ok(rows
            .iter()
            .filter_map(|row| os::find_process_id(row.get("WP.NAME")?.parse().ok()?))
            .collect())
    }

    /// The processes whose variables satisfy `condition`.
    pub fn list_processes_matching(
        &self,
        condition: impl Fn(&Variables) -> bool,
    ) -> Result<Vec<ProcessId>> {
        let mut matching = Vec::new();
        for process in self.list_processes()? {
            match os::inspect::read_environment(process).map(profiler::normalize_variables) {
                Ok(variables) => matching.extend(condition(&variables).then_some(process)),
                Err(_) if !os::is_alive(process) => {}
                Err(error) => {
                    return Err(error)
                        .context(format!("cannot read the environment of w3wp {}", process.pid));
                }
            }
        }
        Ok(matching)
    }

    /// Recycles the pool, and waits for `old_processes` to finish their requests and exit. Does
    /// nothing if `old_processes` is empty.
    pub fn recycle(&self, old_processes: &[ProcessId]) -> Result<()> {
        if !old_processes.is_empty() {
            println!("recycling the pool {}", self.name());
            appcmd::run_change(&["recycle", "apppool", &self.format_appcmd_filter()])?;
        }
        while old_processes.iter().copied().any(os::is_alive) {
            thread::sleep(Duration::from_millis(50));
        }
        Ok(())
    }

    /// Saves the current values in an undo record, then applies `values`. Returns whether any
    /// differed.
    pub fn apply_layer(
        &mut self,
        layer: Layer,
        capture: &str,
        values: &PoolValues,
    ) -> Result<bool> {
        let has_changes = !self.config.format_edits(values)?.is_empty();
        self.save_undo_record(layer, capture, values.keys())?;
        self.apply_values(values).map(|()| has_changes)
    }

    /// Saves the current values of `names`. Also used for settings that a tool changes by itself.
    pub fn save_undo_record(
        &self,
        layer: Layer,
        capture: &str,
        names: impl IntoIterator<Item: AsRef<str>>,
    ) -> Result<()> {
        let existing_record =
            self.read_undo_record(layer)?.filter(|record| record.capture == capture);
        let (mut previous_values, mut inherited_digest) = existing_record
            .map(|record| (record.previous_values, record.inherited_digest))
            .unwrap_or_default();
        for name in names {
            previous_values
                .entry(name.as_ref().into())
                .or_insert_with(|| self.config.get_raw_value(name.as_ref()));
        }
        if self.config.inherits_variables()
            && !previous_values.keys().all(|name| config::is_attribute(name))
        {
            inherited_digest = Some(self.config.hash_variables()?);
        }
        let record = UndoRecord { capture: capture.into(), previous_values, inherited_digest };
        registry::write_undo_record(&self.format_undo_record_name(layer), &record)
    }

    /// Restores the values in the undo record of `layer`, if the record exists and, when `capture`
    /// is given, belongs to that capture.
    pub fn revert_layer(&mut self, layer: Layer, capture: Option<&str>) -> Result<()> {
        let record = self.read_undo_record(layer)?.filter(|record| {
            capture.is_none_or(|expected_capture| expected_capture == record.capture)
        });
        let Some(UndoRecord { mut previous_values, inherited_digest, .. }) = record else {
            return Ok(());
        };
        let is_emptied = inherited_digest.is_some() && self.config.variables().is_empty();
        if self.config.inherits_variables() || is_emptied {
            // No variable is overridden, and writing one would keep the pool from inheriting.
            previous_values.retain(|name, _| config::is_attribute(name));
        }
        if let Layer::Quiet = layer {
            self.commit_values(&previous_values)?;
        } else {
            self.commit_without_recycle(&previous_values)?;
            if let Some(digest) = inherited_digest {
                self.restore_inheritance(digest)?;
            }
            self.revert_layer(Layer::Quiet, None)?;
        }
        registry::remove_undo_record(&self.format_undo_record_name(layer))
    }

    pub fn apply_values(&mut self, values: &PoolValues) -> Result<()> {
        self.commit_without_recycle(values)?;
        self.revert_layer(Layer::Quiet, None)
    }

    /// Removes the `environmentVariables` element that an edit created, so that later changes of
    /// `applicationPoolDefaults` reach the pool. The pool's values are already restored, so an
    /// element that stays is only a warning: an error would keep APM off.
    fn restore_inheritance(&mut self, inherited_digest: Digest) -> Result<()> {
        if self.config.inherits_variables() {
            return Ok(());
        }
        // Any other content is an operator's edit during the capture.
        if self.config.variables().is_empty() || self.config.hash_variables()? == inherited_digest {
            if !self.config.is_flag_set(NO_RECYCLE_ATTRIBUTE) {
                self.commit_without_recycle(&PoolValues::from([(
                    NO_RECYCLE_ATTRIBUTE.into(),
                    Some("true".into()),
                )]))?;
            }
            if let Err(error) = self.run_edits(&[self.config.format_variables_removal()]) {
                println!("{error:#}");
            }
            if self.config.inherits_variables() {
                return Ok(());
            }
            // An element that appcmd only emptied would hide the defaults, and the agent with them.
            let defaults = self.config.get_default_variables().into_iter();
            self.commit_values(&defaults.map(|(name, value)| (name, Some(value))).collect())?;
        }
        print_warning(&format!(
            "the pool {} no longer inherits the variables of applicationPoolDefaults; to restore \
             that, remove its environmentVariables element from applicationHost.config",
            self.name()
        ));
        Ok(())
    }

    /// Like [`commit_values`](Self::commit_values), and also sets [`NO_RECYCLE_ATTRIBUTE`]. The
    /// caller reverts [`Layer::Quiet`].
    fn commit_without_recycle(&mut self, values: &PoolValues) -> Result<()> {
        let mut values = values.clone();
        if !self.config.is_flag_set(NO_RECYCLE_ATTRIBUTE)
            && !self.config.format_edits(&values)?.is_empty()
        {
            self.save_undo_record(Layer::Quiet, "", [NO_RECYCLE_ATTRIBUTE])?;
            values.insert(NO_RECYCLE_ATTRIBUTE.into(), Some("true".into()));
        }
        self.commit_values(&values)
    }

    /// Writes `values` in one atomic change of the file, so a crash applies all of them or none.
    fn commit_values(&mut self, values: &PoolValues) -> Result<()> {
        let edits = self.config.format_edits(values)?;
        if edits.is_empty() {
            return Ok(());
        }
        self.run_edits(&edits)?;
        let remaining_edits = self.config.format_edits(values)?;
        ensure!(
            remaining_edits.is_empty(),
            "appcmd succeeded, but did not apply {}",
            remaining_edits.join(" ")
        );
        Ok(())
    }

    /// Passes `edits` to one `appcmd set config`, and reloads the pool's configuration.
    fn run_edits(&mut self, edits: &[String]) -> Result<()> {
        let mut arguments =
            vec!["set", "config", "-section:system.applicationHost/applicationPools"];
        arguments.extend(edits.iter().map(String::as_str).chain(["/commit:apphost"]));
        let result = appcmd::run_change(&arguments);
        *self = Self::from_name(self.name())?;
        result
    }

    fn read_undo_record(&self, layer: Layer) -> Result<Option<UndoRecord>> {
        registry::read_undo_record(&self.format_undo_record_name(layer))
    }

    fn format_undo_record_name(&self, layer: Layer) -> String {
        format!("{layer:?} {}", self.name()).to_lowercase()
    }

    fn format_appcmd_filter(&self) -> String {
        format!("/apppool.name:{}", self.name())
    }
}
