//! The collectors of the recipes `diagnose` and `threads`, each of which covers several processes.
//!
//! Invariant: no part restarts an app, forces a garbage collection, or changes APM.

mod dumps;
#[cfg(windows)]
mod iis_pools;
#[cfg(target_os = "linux")]
mod kernel;
#[cfg(target_os = "linux")]
mod runtime_parts;
mod selection;
pub mod threads;

use anyhow::Result;
use fleetcap_protocol::model::{App, Runtime};

use self::{dumps::DumpScheduler, selection::Selection};
use super::{
    StepContext, Target,
    composite::CompositeCollector,
    dotnet::events::{EventCollector, EventOptions, RuntimeHandle},
    observer::ObservationSink,
};

const MAX_DIAGNOSED_PROCESSES: usize = 16;

pub async fn collect_diagnosis(step: &StepContext, (): ()) -> Result<()> {
    let selection = Selection::select_processes(step, MAX_DIAGNOSED_PROCESSES).await?;
    let observer = selection.create_observer(step)?.with_other_processes();
    let sink = observer.create_sink();
    let mut parts = PartsBuilder {
        step,
        sink,
        has_kernel_samples: false,
        composite: CompositeCollector::new(observer),
    };
    parts.add_all_parts(&selection).await;
    cfg_select! {
        windows => iis_pools::run_with_perfview(step, &selection.apps, parts.sink, parts.composite).await,
        _ => super::segments::run_collector_loop(step, parts.composite).await,
    }
}

/// Removes what a killed collector has left in the apps, or in their file systems.
pub async fn discard_recordings(step: &StepContext, (): ()) -> Result<()> {
    cfg_select! {
        target_os = "linux" => super::jfr::discard_recordings(step),
        // A .NET session ends when its connection closes.
        _ => super::perfview::abort_optional_trace(step),
    }
}

struct PartsBuilder<'a> {
    step: &'a StepContext,
    sink: ObservationSink,
    has_kernel_samples: bool,
    composite: CompositeCollector<'a>,
}

impl PartsBuilder<'_> {
    #[cfg(target_os = "linux")]
    async fn add_all_parts(&mut self, selection: &Selection) {
        const MEASUREMENT: &str = "kernel CPU samples";
        let sampler = kernel::create_kernel_collector(self.step, selection, self.sink.clone());
        let sampler = sampler.map_err(|error| self.sink.add_unavailable(None, MEASUREMENT, error));
        self.has_kernel_samples = sampler.is_ok();
        let dotnet_runtimes = self.add_dotnet_parts(&selection.apps);
        self.add_runtime_parts(&selection.apps).await;
        self.add_tcp_call_parts(&selection.apps);
        if let Ok(collector) = sampler {
            self.composite
                .add_sampler(MEASUREMENT, kernel::KernelPart { collector, dotnet_runtimes });
        }
    }

    #[cfg(windows)]
    async fn add_all_parts(&mut self, selection: &Selection) {
        self.add_dotnet_parts(&selection.apps);
        let is_unsupported = |app: &&App| !is_dotnet(app) && !iis_pools::needs_perfview(app);
        for app in selection.apps.iter().filter(is_unsupported) {
            self.sink.add_unavailable(Some(app.process.pid), "stacks", threads::ONLY_DOTNET_REASON);
        }
    }

    fn add_dotnet_parts(&mut self, apps: &[App]) -> Vec<RuntimeHandle> {
        const MEASUREMENT: &str = ".NET events";
        let mut runtimes = Vec::new();
        for app in apps.iter().filter(|app| is_dotnet(app)) {
            let (pid, options) =
                (app.process.pid, EventOptions::for_diagnose(self.has_kernel_samples));
            let directory = &self.step.work_directory;
            match EventCollector::new(Target::from(app), directory, format!("pid-{pid}."), options)
            {
                Ok(collector) => {
                    let runtime = collector.create_handle();
                    runtimes.push(runtime.clone());
                    self.composite.add_optional(Some(pid), MEASUREMENT, collector);
                    self.add_dump_part(app, async move || runtime.dump_threads().await);
                }
                Err(error) => self.sink.add_unavailable(Some(pid), MEASUREMENT, error),
            }
        }
        runtimes
    }

    fn add_dump_part(&mut self, app: &App, dump_threads: impl dumps::DumpFn + 'static) {
        let scheduler = DumpScheduler::new(app.process, self.sink.clone(), dump_threads);
        self.composite.add_optional(Some(app.process.pid), dumps::MEASUREMENT, scheduler);
    }
}

fn is_dotnet(app: &App) -> bool {
    app.runtime == Some(Runtime::Dotnet)
}
