//! A `[[thresholds]]` table: the CPU and memory limits of an app, and whether its exit is an alert.

use anyhow::ensure;
use fleetcap_protocol::model::{AppGlob, ByteSize, DurationMs, validate_labels};
use serde::Deserialize;

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Threshold {
    pub name: String,
    pub app: AppGlob,
    /// The CPU limit, as a percentage of one core.
    pub cpu_percent: Option<u32>,
    /// The limit on resident memory.
    pub memory: Option<ByteSize>,
    /// How long a limit must be exceeded. It is required with a limit.
    #[serde(default, rename = "for")]
    pub duration: DurationMs,
    #[serde(default)]
    pub on_exit: bool,
}

impl Threshold {
    pub fn validate(&self) -> anyhow::Result<()> {
        let name = &self.name;
        validate_labels(&[("threshold".into(), name.clone())].into())?;
        ensure!(
            self.has_limit() || self.on_exit,
            "the threshold `{name}` needs `cpu_percent` or `memory`, or `on_exit = true`"
        );
        ensure!(
            !self.has_limit() || self.duration >= DurationMs::from_secs(1),
            "`for` of the threshold `{name}` must be at least 1s, got {}",
            self.duration
        );
        Ok(())
    }

    pub fn has_limit(&self) -> bool {
        self.cpu_percent.is_some() || self.memory.is_some()
    }

    /// Describes the metric that exceeds its limit, if any.
    pub fn describe_violation(
        &self,
        cpu_percent: Option<f64>,
        memory: Option<u64>,
    ) -> Option<String> {
        let cpu = cpu_percent.zip(self.cpu_percent).filter(|&(usage, limit)| usage > limit.into());
        let memory = memory.zip(self.memory).filter(|&(usage, limit)| usage > limit.0);
        let cpu =
            cpu.map(|(usage, limit)| format!("{usage:.0}% of a core, which is over {limit}%"));
        cpu.or(memory.map(|(usage, limit)| {
            format!("{} of memory, which is over {limit}", ByteSize(usage).to_rounded_string())
        }))
    }
}
