//! The names of the event providers, and the settings that enable one in a session.

pub const RUNTIME_PROVIDER: &str = "Microsoft-Windows-DotNETRuntime";
pub const RUNDOWN_PROVIDER: &str = "Microsoft-Windows-DotNETRuntimeRundown";
pub const SAMPLE_PROVIDER: &str = "Microsoft-DotNETCore-SampleProfiler";
pub const HOSTING_PROVIDER: &str = "Microsoft.AspNetCore.Hosting";
pub const HTTP_PROVIDER: &str = "System.Net.Http";
pub const DNS_PROVIDER: &str = "System.Net.NameResolution";
pub const SOCKETS_PROVIDER: &str = "System.Net.Sockets";
pub const NPGSQL_PROVIDER: &str = "Npgsql.Sql";
pub const SQL_CLIENT_PROVIDER: &str = "Microsoft.Data.SqlClient.EventSource";
pub const DIAGNOSTIC_SOURCE_PROVIDER: &str = "Microsoft-Diagnostics-DiagnosticSource";
pub const TASKS_PROVIDER: &str = "System.Threading.Tasks.TplEventSource";
pub const COUNTERS_PROVIDER: &str = "System.Runtime";
/// The ids that the provider declares for its events, and that they have in a trace file.
pub const DIAGNOSTIC_SOURCE_EVENTS: [(u32, &str); 3] =
    [(2, "Event"), (6, "Activity2Start"), (7, "Activity2Stop")];
pub const TASK_COMPLETION: u32 = 17;

#[derive(Clone, Copy)]
pub struct Provider {
    pub name: &'static str,
    pub keywords: u64,
    pub level: u32,
    pub arguments: &'static str,
}

impl Provider {
    /// Enables the informational events of the `EventSource` or native provider `name`.
    pub const fn new(name: &'static str, keywords: u64) -> Self {
        const INFORMATIONAL: u32 = 4;
        Self { name, keywords, level: INFORMATIONAL, arguments: "" }
    }
}

pub const fn build_runtime_provider(keywords: u64) -> Provider {
    const VERBOSE: u32 = 5;
    Provider { level: VERBOSE, ..Provider::new(RUNTIME_PROVIDER, keywords) }
}
