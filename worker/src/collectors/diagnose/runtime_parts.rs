//! Adds the Linux collectors of each process to the recipe `diagnose`: its TCP calls, and the
//! profiles and dumps of Java, Go, Python and native code.

use std::time::Duration;

use anyhow::anyhow;
use fleetcap_protocol::model::App;
use futures_util::future::join_all;
use tokio::time::timeout;

use super::{PartsBuilder, is_dotnet};
use crate::collectors::{
    Target, runtimes::RuntimeCollector, tcp_calls::TcpCallCollector, thread_dump::ThreadDumper,
};

const MEASUREMENT: &str = "the runtime's profile";
/// One unresponsive process must not delay the capture of the others indefinitely.
const ATTACH_TIMEOUT: Duration = Duration::from_secs(15);

impl PartsBuilder<'_> {
    /// Java and Python report an outbound call only if a thread blocks in it, and .NET only if its
    /// client library has events and a window contains it.
    pub(super) fn add_tcp_call_parts(&mut self, apps: &[App]) {
        for pid in apps.iter().map(|app| app.process.pid) {
            let collector = TcpCallCollector { pid, sink: self.sink.clone() };
            self.composite.add_optional(Some(pid), "the latency of outbound calls", collector);
        }
    }

    pub(super) async fn add_runtime_parts(&mut self, apps: &[App]) {
        let (step, sink, has_kernel_samples) =
            (self.step, self.sink.clone(), self.has_kernel_samples);
        let attach = async |app: &App| {
            let target = Target::from(app);
            let dumper = ThreadDumper::new(step, &target, app.runtime, sink.clone()).await;
            let Some(runtime) = app.runtime else { return (dumper, None) };
            let collector =
                RuntimeCollector::new(step, &target, runtime, has_kernel_samples, sink.clone());
            (dumper, Some(collector.await))
        };
        let apps: Vec<&App> = apps.iter().filter(|app| !is_dotnet(app)).collect();
        let results = join_all(apps.iter().map(|app| timeout(ATTACH_TIMEOUT, attach(app)))).await;
        for (app, result) in apps.into_iter().zip(results) {
            let pid = Some(app.process.pid);
            let Ok((mut dumper, collector)) = result else {
                let error = anyhow!("attaching timed out after {ATTACH_TIMEOUT:?}");
                sink.add_unavailable(pid, MEASUREMENT, error);
                continue;
            };
            self.add_dump_part(app, async move || dumper.dump_threads().await);
            match collector {
                Some(Ok(collector)) => self.composite.add_optional(pid, MEASUREMENT, collector),
                Some(Err(error)) => sink.add_unavailable(pid, MEASUREMENT, error),
                None => {}
            }
        }
    }
}
