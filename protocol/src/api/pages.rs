//! Paginated views, whose size does not depend on the fleet or the job. They query no host.

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::{Host, HostApm, Job, JobRequest};
use crate::model::{Artifact, HostName, RecipeSpec, Selector, string_enum};

#[derive(Debug, Clone, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct FleetFilter {
    pub on: Option<Selector>,
    #[param(inline)]
    pub only: Option<HostStatusFilter>,
    /// Pagination cursor: the last host of the previous page.
    pub after: Option<HostName>,
    /// The page size. Default: 100. Maximum: 1,000.
    pub limit: Option<u32>,
}

string_enum! {
    HostStatusFilter {
        Online = "online",
        Offline = "offline",
        ApmOff = "apm_off",
        ApmUnknown = "apm_unknown",
    }
}

/// One page of hosts. The counts cover all hosts that match `on`.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct FleetPage {
    pub online: usize,
    pub offline: usize,
    pub apm_on: usize,
    pub apm_off: usize,
    pub apm_unknown: usize,
    pub apm_overdue: usize,
    /// Up to 20 hosts where APM is not known to be on: the overdue first, then off, then unknown.
    pub apm_not_on: Vec<HostApm>,
    /// The hosts of this page, in name order.
    pub hosts: Vec<FleetHost>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct FleetHost {
    #[serde(flatten)]
    pub host: Host,
    pub apm: HostApm,
}

/// The most common version of a recipe, according to the hosts' last reported catalogs.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct KnownRecipe {
    #[serde(flatten)]
    pub spec: RecipeSpec,
    /// The number of hosts that have a recipe with this name.
    pub hosts: usize,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct CaptureFilter {
    /// Wait up to 20 s for a newer version of the job than this.
    pub since: Option<u64>,
    /// A substring of the host name.
    pub host: Option<String>,
    #[param(inline)]
    pub only: Option<CaptureStatusFilter>,
    /// Pagination cursor: the index (the ID suffix) of the last capture of the previous page.
    pub after: Option<u32>,
    /// The page size. Default: 100. Maximum: 1,000.
    pub limit: Option<u32>,
}

string_enum! {
    CaptureStatusFilter { Running = "running", Failed = "failed", ApmNotRestored = "apm_not_back" }
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct CapturePage {
    /// The job with one page of its captures, which list at most 2,000 files.
    pub job: Job,
    /// The request that started the job, without `hosts`.
    pub request: JobRequest,
    pub can_snapshot: bool,
    pub can_pause: bool,
    /// Whether the caller started the job. An operator may delete only the files of such a job.
    pub is_owner: bool,
    pub files_deleted: bool,
    /// The number of files in the entire job.
    pub files: u64,
    pub bytes: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct JobFiles {
    pub job: Job,
    pub files: u64,
    pub bytes: u64,
    /// The job's first files, at most five.
    #[serde(rename = "first")]
    pub first_files: Vec<HostFile>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct HostFile {
    pub host: HostName,
    #[serde(flatten)]
    pub file: Artifact,
}
