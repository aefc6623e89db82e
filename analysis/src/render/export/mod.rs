//! Exports the stacks of one metric as pprof, speedscope JSON or folded stacks.
//!
//! Invariant: stacks are written one at a time. An export repeats the frames that the profile
//! shares, so it can be thousands of times larger.

mod pprof;
mod speedscope;
mod stacks;

use std::{
    io::{self, BufWriter, Write},
    path::Path,
};

use self::stacks::ExportedStacks;
use crate::{
    format::sanitize_line,
    model::{Error, Metric},
    report::Report,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ExportFormat {
    Pprof,
    Speedscope,
    Folded,
}

impl ExportFormat {
    /// Selects the format by extension: `.pprof` or `.pb.gz`, `.json`, `.folded`.
    pub fn from_path(path: &Path) -> Option<ExportFormat> {
        match path.extension()?.to_str()?.to_lowercase().as_str() {
            "pprof" | "gz" | "prof" => Some(ExportFormat::Pprof),
            "json" | "speedscope" => Some(ExportFormat::Speedscope),
            "folded" | "collapsed" => Some(ExportFormat::Folded),
            _ => None,
        }
    }
}

impl Report {
    /// Returns `metric`, or the main metric if it is `None`. Fails if that metric has no stacks.
    pub fn resolve_export_metric(&self, metric: Option<Metric>) -> Result<Metric, Error> {
        let metric = metric.unwrap_or_else(|| self.get_main_metric());
        if self.get_total(metric) > 0 { Ok(metric) } else { Err(Error::NothingToExport(metric)) }
    }

    pub fn export(
        &self,
        format: ExportFormat,
        metric: Metric,
        writer: impl Write,
    ) -> io::Result<()> {
        let stacks = ExportedStacks::new(self, metric);
        let mut writer = BufWriter::new(writer);
        match format {
            ExportFormat::Folded => write_folded(&stacks, &mut writer)?,
            ExportFormat::Speedscope => speedscope::write_profiles(&stacks, &mut writer)?,
            ExportFormat::Pprof => pprof::write_profile(&stacks, &mut writer)?,
        }
        writer.flush()
    }
}

fn write_folded(stacks: &ExportedStacks, writer: &mut impl Write) -> io::Result<()> {
    let profile = &stacks.report.profile;
    let names: Vec<_> = stacks
        .names
        .iter()
        .map(|&name| sanitize_line(profile.get_name(name)).replace(';', ":"))
        .collect();
    for (stack, weight) in stacks.sort_stacks(profile.iter_weighted_stacks(stacks.metric)) {
        for (depth, index) in stacks.list_frames(stack).into_iter().enumerate() {
            writer.write_all(if depth == 0 { b"" } else { b";" })?;
            writer.write_all(names[index].as_bytes())?;
        }
        writeln!(writer, " {weight}")?;
    }
    Ok(())
}
