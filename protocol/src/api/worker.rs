//! Worker endpoints. Enrollment authenticates with a join secret, and later requests with the
//! host's [`bearer token`](crate::wire::HostKey::derive_bearer_token).

use std::time::Duration;

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::model::{ArtifactName, Digest, HostName, Labels, Secret, Timestamp, string_enum};

/// An enrollment request. The worker saves its key first, so a retry with the same key succeeds.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[schema(as = Enrolment)]
pub struct Enrollment {
    pub name: HostName,
    pub key: Secret,
    pub labels: Labels,
    /// The worker encrypts its queue messages, so it must never be sent plaintext.
    #[serde(default)]
    pub encrypted: bool,
    /// The worker is not in the controller's process, so it cannot work without Redis.
    #[serde(default)]
    pub needs_redis: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct QueueConfig {
    /// `None` if the queue is inside the controller's process.
    pub redis_url: Option<Secret>,
    /// The CA certificate of Redis in PEM format, if the CA is private.
    pub redis_ca: Option<String>,
    /// False from a controller that is too old to read encrypted queue messages.
    #[serde(default)]
    pub supports_encryption: bool,
}

/// One request of a resumable upload. The body is zero or more bytes, starting at `offset`.
///
/// - 200 and [`UploadProgress`]: the controller's offset. If `offset` differs from it, the body is
///   ignored. `complete` means verified, durable and listed, by this request or an earlier one.
/// - 422: the bytes do not match the checksum, and were discarded.
/// - 404 or 410: the capture belongs to another host, or its files are no longer accepted.
/// - 409: the capture has too many files.
/// - 429, 503 or 507: no upload permit or no free space. Keep the file and retry later.
///
/// A worker starts a large upload with an empty body, so that a rejection wastes no bandwidth.
#[derive(Debug, Clone, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct UploadParams {
    /// The path within the capture. The controller prepends the app's directory.
    pub name: ArtifactName,
    pub size: u64,
    pub sha256: Digest,
    pub truncated: bool,
    pub offset: u64,
    /// The body is a sequence of frames. A frame is a 32-bit big-endian length, and then that many
    /// bytes: 0 and plain data, or 1 and zstd data. Its plain data has at most 1 MiB.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub framed: bool,
}

pub const PLAIN_FRAME: u8 = 0;
pub const ZSTD_FRAME: u8 = 1;
pub const MAX_FRAME_DATA_BYTES: usize = 1 << 20;

#[derive(Debug, Clone, Copy, Serialize, Deserialize, ToSchema)]
pub struct UploadProgress {
    pub offset: u64,
    pub complete: bool,
}

/// Files up to this size have their own concurrency limits, so they never wait for larger files.
pub const MAX_SMALL_UPLOAD_SIZE: u64 = 1 << 20;
/// The prefix of a capture's warning while its uploads keep failing. The cause follows it.
pub const UPLOAD_BLOCKED: &str = "uploads are failing, so the host keeps its files and retries";

/// The ALPN protocol that marks a bulk upload. The captures of a large job end simultaneously, so
/// all but the first few offer it. The controller admits a limited number of these connections
/// concurrently, before it spends CPU time on the handshake, and for one request each. It closes
/// a connection that has waited for [`BULK_ADMISSION_TIMEOUT`].
pub const BULK_UPLOAD_ALPN: &[u8] = b"fleetcap-crowd";
pub const BULK_ADMISSION_TIMEOUT: Duration = Duration::from_secs(60);

/// The maximum number of concurrent threshold violations that one host reports.
pub const MAX_VIOLATIONS_PER_HOST: usize = 50;

/// An app has exceeded one of its host's thresholds for the threshold's configured duration,
/// or has exited.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct ThresholdViolation {
    pub threshold: String,
    pub app: String,
    pub pid: u32,
    pub since: Timestamp,
    pub summary: String,
    /// Present if the app has exited.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub exit_cause: Option<ExitCause>,
}

string_enum! {
    ExitCause {
        /// Exit code 0, or a termination request such as SIGTERM.
        Stop = "stop",
        /// Any other exit code or signal.
        Failure = "failure",
        OomKill = "oom_kill",
        /// The operating system did not report the exit status.
        Unknown = "unknown",
    }
}
