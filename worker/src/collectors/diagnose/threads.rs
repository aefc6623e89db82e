//! The collector of the recipe `threads`: one dump of each selected process.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fleetcap_protocol::{model::App, observations::ThreadDump};
use futures_util::{StreamExt, stream};
use tokio::time::{Instant, timeout_at};

use super::{dumps::MEASUREMENT, is_dotnet, selection::Selection};
use crate::collectors::{
    StepContext, Target, dotnet, observer::ObservationSink, segments::SegmentCollector,
};

#[cfg(windows)]
pub const ONLY_DOTNET_REASON: &str = "only .NET is supported on Windows";
const MAX_DUMPED_PROCESSES: usize = 64;
const MAX_CONCURRENT_DUMPS: usize = 16;
/// The limit for all dumps together, which is below the timeout of the recipe's start step.
const DUMP_TIMEOUT: Duration = Duration::from_secs(30);

pub async fn collect_threads(step: &StepContext, (): ()) -> Result<()> {
    let selection = Selection::select_processes(step, MAX_DUMPED_PROCESSES).await?;
    ensure!(!selection.apps.is_empty(), "no allowed process looks like a service; add --app NAME");
    let mut observer = selection.create_observer(step)?;
    let (sink, segment) = (observer.create_sink(), observer.start_segment(1).await?);
    let deadline = Instant::now() + DUMP_TIMEOUT;
    let record_dump = async |app: &App| {
        let result = timeout_at(deadline, dump_threads(step, app, &sink)).await;
        let result =
            result.with_context(|| format!("it timed out after {DUMP_TIMEOUT:?}")).flatten();
        result
            .map(|dump| sink.add_thread_dump(dump))
            .inspect_err(|error| sink.add_unavailable(Some(app.process.pid), MEASUREMENT, error))
            .with_context(|| format!("cannot dump the threads of {}", Target::from(app)))
    };
    let dumps = stream::iter(&selection.apps).map(record_dump);
    let results: Vec<Result<()>> = dumps.buffer_unordered(MAX_CONCURRENT_DUMPS).collect().await;
    observer.finish_segment(segment).await?;
    // One successful dump is enough, and the report lists the failures.
    results.into_iter().reduce(Result::or).unwrap_or(Ok(()))
}

#[cfg_attr(windows, expect(unused_variables))]
async fn dump_threads(step: &StepContext, app: &App, sink: &ObservationSink) -> Result<ThreadDump> {
    let target = Target::from(app);
    if is_dotnet(app) {
        return dotnet::threads::dump_threads(target).await;
    }
    cfg_select! {
        target_os = "linux" => {
            use crate::collectors::thread_dump::ThreadDumper;
            ThreadDumper::new(step, &target, app.runtime, sink.clone()).await.dump_threads().await
        }
        _ => anyhow::bail!(ONLY_DOTNET_REASON),
    }
}
