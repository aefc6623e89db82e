//! Checks the controller's configuration and dependencies, and suggests remedies.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use fleetcap_common::{
    queue::{RedisInfo, RedisQueue},
    setup::VERSION,
};
use fleetcap_protocol::{
    api::{CheckResult, CheckResults, QueueConfig, Severity},
    model::{ByteSize, DurationMs, Timestamp},
};

use super::{dependencies::Dependencies, text::format_truncated_list};
use crate::{
    Settings,
    auth::{AuditLog, Principal, Requirement},
    blob_store::FileStore,
    clock::Clock,
    error::{Result, bail_with},
    messaging::ChangeNotifier,
    store::{
        GroupCommit, Store, artifacts,
        hosts::{self, HostRow},
        write_readiness_probe,
    },
    tls::Tls,
};

type CheckOutcome = (Severity, String);

/// Each worker has two Redis connections: one blocks for controller messages, and one sends.
const CONNECTIONS_PER_HOST: u64 = 2;

pub struct DoctorService {
    settings: Arc<Settings>,
    store: Store,
    group_commit: GroupCommit,
    clock: Clock,
    files: FileStore,
    notifier: ChangeNotifier,
    redis: Option<RedisQueue>,
    tls: Tls,
    queue_config: QueueConfig,
    audit_log: Arc<AuditLog>,
}

impl DoctorService {
    pub(super) fn new(dependencies: &Dependencies, audit_log: Arc<AuditLog>) -> Self {
        Self {
            settings: dependencies.settings.clone(),
            store: dependencies.store.clone(),
            group_commit: dependencies.group_commit.clone(),
            clock: dependencies.clock.clone(),
            files: dependencies.files.clone(),
            notifier: dependencies.notifier.clone(),
            redis: dependencies.redis.clone(),
            tls: dependencies.tls.clone(),
            queue_config: dependencies.queue_config.clone(),
            audit_log,
        }
    }

    pub async fn get_version(
        &self,
        principal: &Principal,
    ) -> Result<fleetcap_protocol::api::Version> {
        self.audit_log.require_viewer(principal).await?;
        Ok(fleetcap_protocol::api::Version { version: fleetcap_common::setup::VERSION.to_owned() })
    }

    pub async fn run_diagnostics(&self, principal: &Principal) -> Result<Vec<CheckResult>> {
        self.audit_log.authorize_read(principal, Requirement::UnscopedAdmin, "doctor").await?;
        let db = self.store.reader_pool();
        let fleet = hosts::list_hosts(db).await?;
        let mut clock_skews =
            vec![("the database", self.compute_clock_skew(self.store.get_database_time().await?))];
        let mut outcomes = Vec::new();
        match &self.redis {
            None => outcomes.push((
                "queue",
                build_ok_outcome("in-process queue, for workers on this machine only"),
            )),
            Some(redis) => match redis.get_info().await {
                Ok(info) => {
                    clock_skews.extend(info.clock.map(|micros| {
                        ("Redis", self.compute_clock_skew(Timestamp(micros as i64 / 1000)))
                    }));
                    outcomes.extend(check_redis_server(&info, fleet.len() as u64));
                }
                Err(error) if self.notifier.is_queue_up() => outcomes.push((
                    "redis",
                    build_warning_outcome(format!(
                        "Redis is reachable, but its limits cannot be read: {error}; allow INFO"
                    )),
                )),
                Err(error) => outcomes.push((
                    "redis",
                    build_problem_outcome(format!("{error}; start Redis, or correct `redis_url`")),
                )),
            },
        }
        let database = match self.require_writable_database().await {
            Ok(()) => build_ok_outcome("the database accepts writes"),
            Err(error) => build_problem_outcome(error.to_string()),
        };
        outcomes.extend([
            ("database", database),
            ("certificate", self.check_certificate()),
            ("disk", self.check_disk(artifacts::get_total_bytes(db).await?).await),
            ("controller clock", check_clock_skew(&clock_skews)),
        ]);
        let worker_redis_url = self.queue_config.redis_url.as_ref();
        outcomes
            .extend(worker_redis_url.map(|url| ("redis access", check_redis_access(url.expose()))));
        outcomes.push(("queue encryption", check_encryption(&fleet)));
        outcomes.extend(check_worker_versions(&fleet).map(|result| ("versions", result)));
        #[cfg(unix)]
        outcomes.push(("permissions", self.check_file_permissions()));
        let mut results = CheckResults::default();
        for (check, (severity, message)) in outcomes {
            results.add(check, severity, message);
        }
        Ok(results.0)
    }

    /// Succeeds if a job could run now: the database is writable and the queue is reachable.
    pub async fn check_readiness(&self) -> Result<()> {
        self.require_writable_database().await?;
        if !self.notifier.is_queue_up() {
            bail_with!(
                Unavailable,
                "the controller cannot reach Redis; start it, or correct `redis_url`"
            );
        }
        Ok(())
    }

    /// Commits a write. Concurrent calls share one transaction.
    pub async fn require_writable_database(&self) -> Result<()> {
        const WRITE_PROBE_TIMEOUT: Duration = Duration::from_secs(3);
        let now = self.clock.now();
        let probe =
            self.group_commit.submit_write(move |db| Box::pin(write_readiness_probe(db, now)));
        match tokio::time::timeout(WRITE_PROBE_TIMEOUT, probe).await {
            Err(_) => {
                bail_with!(
                    Unavailable,
                    "the database did not commit a write within {WRITE_PROBE_TIMEOUT:?}"
                )
            }
            Ok(Err(_)) => {
                bail_with!(Unavailable, "a write to the database failed; see the controller's log")
            }
            Ok(Ok(())) if self.store.is_engine_blocked.load(Ordering::Relaxed) => {
                bail_with!(
                    Unavailable,
                    "the engine cannot use the database; see the controller's log"
                )
            }
            Ok(Ok(())) => Ok(()),
        }
    }

    fn check_certificate(&self) -> CheckOutcome {
        let Some(expires_at) =
            self.tls.get_expiry().map(|expires_at| Timestamp(expires_at.as_millisecond()))
        else {
            return build_warning_outcome(
                "cannot read the certificate's expiry; check the file in `tls.cert_file`".into(),
            );
        };
        let remedy = "replace the files under [tls], which needs no restart";
        match expires_at.since(self.clock.now()) {
            _ if self.tls.is_auto_renewed() => {
                build_ok_outcome("issued by the built-in CA, and renewed automatically")
            }
            DurationMs::ZERO => {
                build_problem_outcome(format!("the certificate expired at {expires_at}; {remedy}"))
            }
            remaining if remaining < DurationMs::from_secs(14 * 86_400) => {
                build_warning_outcome(format!("the certificate expires at {expires_at}; {remedy}"))
            }
            _ => build_ok_outcome(format!("the certificate is valid until {expires_at}")),
        }
    }

    async fn check_disk(&self, usage: u64) -> CheckOutcome {
        if let Err(error) = self.files.check_access().await {
            return build_problem_outcome(format!(
                "{error}. Hosts keep their files until the store recovers; check `store_url` and \
                 [s3]"
            ));
        }
        let usage = format!("artifacts take {}", ByteSize(usage).to_rounded_string());
        let Some(free) = self.files.get_free_space() else { return build_ok_outcome(usage) };
        let description = format!("{usage}, and {} are free", ByteSize(free).to_rounded_string());
        let remedy = "add space, or set `max_size` under [retention]";
        match free.saturating_sub(self.settings.min_free_space.0) {
            0 => build_problem_outcome(format!("{description}, so uploads are rejected; {remedy}")),
            usable_bytes if usable_bytes < 2 << 30 => {
                build_warning_outcome(format!("{description}; {remedy}"))
            }
            _ => build_ok_outcome(description),
        }
    }

    #[cfg(unix)]
    fn check_file_permissions(&self) -> CheckOutcome {
        use std::os::unix::fs::PermissionsExt;

        use crate::data_dir::{ADMIN_FILE, JOIN_FILE};
        let secrets = [ADMIN_FILE, JOIN_FILE, crate::store::SQLITE_FILE, "artifacts"];
        let paths = secrets.into_iter().map(|name| self.settings.data_dir.join(name));
        let exposed_paths: Vec<String> = paths
            .chain(self.settings.tls.as_ref().map(|tls_settings| tls_settings.key_file.clone()))
            .filter(|path| path.metadata().is_ok_and(|file| file.permissions().mode() & 0o007 != 0))
            .map(|path| path.display().to_string())
            .collect();
        match exposed_paths.is_empty() {
            true => build_ok_outcome("secrets and artifacts are private"),
            false => build_problem_outcome(format!(
                "everyone has access to secrets; run `chmod o= {}`",
                exposed_paths.join(" ")
            )),
        }
    }

    fn compute_clock_skew(&self, other_time: Timestamp) -> DurationMs {
        DurationMs::from_millis(self.clock.now().0.abs_diff(other_time.0))
    }
}

fn check_redis_server(info: &RedisInfo, host_count: u64) -> Vec<(&'static str, CheckOutcome)> {
    let name = match (&info.valkey_version, &info.version) {
        (Some(version), _) => format!("Valkey {version}"),
        (_, version) => format!("Redis {}", version.as_deref().unwrap_or("of an unknown version")),
    };
    let major = info.version.as_ref().and_then(|text| text.split('.').next()?.parse::<u32>().ok());
    let server = if info.is_replica {
        build_problem_outcome(format!(
            "{name} is a replica; point `redis_url` at the primary, or at Sentinel"
        ))
    } else if info.is_cluster {
        build_problem_outcome(format!("{name} is in cluster mode; use one server, or Sentinel"))
    } else if major.is_some_and(|major| major < 7) {
        build_warning_outcome(format!(
            "{name} is older than any tested version; upgrade to 7.0 or later"
        ))
    } else {
        build_ok_outcome(format!("{name} is reachable"))
    };
    let mut outcomes = vec![("redis", server)];
    if let Some(limit) = info.max_clients {
        let needed =
            (CONNECTIONS_PER_HOST * host_count + 32).max(info.connected_clients.unwrap_or(0));
        let description = format!("about {needed} of {limit} connections are needed");
        let remedy =
            format!("raise `maxclients`, and Redis's limit on open files, to {}", 2 * needed);
        outcomes
            .push(("redis connections", check_utilization(needed, limit, description, &remedy)));
    }
    if let (Some(used), Some(limit)) = (info.used_memory, info.max_memory) {
        let description = format!(
            "{} of {} are used",
            ByteSize(used).to_rounded_string(),
            ByteSize(limit).to_rounded_string()
        );
        outcomes.push((
            "redis memory",
            check_utilization(used, limit, description, "raise `maxmemory`"),
        ));
    }
    outcomes.extend(info.eviction_policy.as_ref().map(
        |policy| match policy.starts_with("allkeys") {
            true => (
                "redis eviction",
                build_warning_outcome(format!(
                    "{policy} drops messages, which delays jobs; set `maxmemory-policy noeviction`"
                )),
            ),
            false => ("redis eviction", build_ok_outcome(format!("the policy is {policy}"))),
        },
    ));
    outcomes
}

fn check_utilization(used: u64, limit: u64, description: String, remedy: &str) -> CheckOutcome {
    match used.saturating_mul(100) / limit.max(1) {
        0..80 => build_ok_outcome(description),
        80..100 => build_warning_outcome(format!("{description}; {remedy}")),
        _ => build_problem_outcome(format!("{description}; {remedy}")),
    }
}

fn check_clock_skew(clock_skews: &[(&str, DurationMs)]) -> CheckOutcome {
    match clock_skews.iter().find(|(_, skew)| *skew > DurationMs::from_secs(30)) {
        None => build_ok_outcome(format!(
            "no clock skew against {}",
            format_truncated_list(clock_skews.iter().map(|(name, _)| name))
        )),
        Some((name, skew)) => build_warning_outcome(format!(
            "clock skew of {} against {name}; run NTP on both. Captures still end on time, but \
             overdue APM restores, retention and token expiry depend on this clock",
            skew.round_to_seconds()
        )),
    }
}

/// Checks the Redis `url` that workers are given. The result must not contain its password.
fn check_redis_access(url: &str) -> CheckOutcome {
    let (scheme, rest) = url.split_once("://").unwrap_or_default();
    let authority = rest.split(['/', '?']).next().unwrap_or_default();
    let (credentials, address) = authority.rsplit_once('@').unwrap_or(("", authority));
    let is_local = ["127.", "localhost", "[::1]"].iter().any(|prefix| address.starts_with(prefix));
    if is_local || scheme.ends_with("unix") {
        build_ok_outcome(
            "workers are sent to a Redis on their own machine; for others, set `worker_redis_url`",
        )
    } else if credentials.is_empty() {
        build_warning_outcome(
            "the Redis URL has no password, so anyone with network access can drop and replay \
             messages; see docs/redis.md"
                .into(),
        )
    } else if !scheme.starts_with("rediss") && !scheme.starts_with("valkeys") {
        build_warning_outcome(
            "the Redis password crosses the network in the clear; use rediss://".into(),
        )
    } else {
        build_ok_outcome("workers use TLS and a password")
    }
}

fn check_encryption(fleet: &[HostRow]) -> CheckOutcome {
    let plaintext = fleet.iter().filter(|host| !host.key.is_encrypted());
    let names: Vec<&str> = plaintext.map(|host| host.name.as_str()).collect();
    if names.is_empty() {
        return build_ok_outcome("every host's messages are encrypted");
    }
    build_warning_outcome(format!(
        "{} of {} hosts still use plaintext, so anyone with access to Redis can read their \
         parameters and logs; upgrade their workers: {}",
        names.len(),
        fleet.len(),
        names.join(", ")
    ))
}

fn check_worker_versions(fleet: &[HostRow]) -> Option<CheckOutcome> {
    let has_other_version =
        |host: &&HostRow| host.info.as_ref().is_some_and(|host_info| host_info.version != VERSION);
    let names =
        format_truncated_list(fleet.iter().filter(has_other_version).map(|host| &host.name));
    let message =
        format!("the controller is {VERSION}, and {names} run another version; finish the upgrade");
    (!names.is_empty()).then(|| build_warning_outcome(message))
}

fn build_ok_outcome(message: impl Into<String>) -> CheckOutcome {
    (Severity::Ok, message.into())
}

fn build_warning_outcome(message: String) -> CheckOutcome {
    (Severity::Warning, message)
}

fn build_problem_outcome(message: String) -> CheckOutcome {
    (Severity::Problem, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn redis_connection_limit_is_checked_against_fleet_size() {
        let info = RedisInfo {
            max_clients: Some(10_000),
            eviction_policy: Some("allkeys-lru".into()),
            ..RedisInfo::default()
        };
        let severities = |host_count| {
            check_redis_server(&info, host_count).into_iter().map(|(_, (severity, _))| severity)
        };
        use Severity::{Ok, Problem, Warning};
        assert!(severities(2000).eq([Ok, Ok, Warning]));
        assert!(severities(4500).eq([Ok, Warning, Warning]));
        assert!(severities(5000).eq([Ok, Problem, Warning]));
    }

    #[test]
    fn redis_without_password_or_tls_is_a_warning() {
        for (url, expected_text) in [
            ("redis://127.0.0.1:6379", "own machine"),
            ("unix:///run/redis.sock", "own machine"),
            ("rediss://redis.example.com", "no password"),
            ("redis+sentinel://:hunter2@a,b/main", "in the clear"),
            ("valkeys://worker:hunter2@redis.example.com/1", "TLS and a password"),
        ] {
            let (_, message) = check_redis_access(url);
            assert!(
                message.contains(expected_text) && !message.contains("hunter2"),
                "{url}: {message}"
            );
        }
    }
}
