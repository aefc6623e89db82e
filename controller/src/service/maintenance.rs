//! Background maintenance: artifact retention, and the deletion of stale data.
//!
//! Every controller runs all steps. Each step is idempotent, and none is on a job's critical path.

use std::{collections::HashSet, sync::Arc, time::Duration};

use fleetcap_protocol::model::{ByteSize, DurationMs};
use tokio_util::sync::CancellationToken;

use super::{alerts::AlertService, artifacts::ArtifactService, dependencies::Dependencies};
use crate::{
    Retention,
    blob_store::FileStore,
    clock::Clock,
    error::Result,
    store::{Store, alerts, artifacts, hosts, idempotency_keys, outbox},
};

const MAINTENANCE_INTERVAL: Duration = Duration::from_secs(5);
/// Number of maintenance iterations between two calls of `delete_stale_data`.
const ITERATIONS_PER_CLEANUP: u64 = 720;
/// `max_size` does not evict a job that ended this recently, so that its user can download it.
const MIN_RETENTION: DurationMs = DurationMs::from_secs(600);
const DAY: DurationMs = DurationMs::from_secs(86_400);

pub struct MaintenanceService {
    store: Store,
    clock: Clock,
    files: FileStore,
    shutdown: CancellationToken,
    retention: Retention,
    artifacts: Arc<ArtifactService>,
    alerts: Arc<AlertService>,
}

impl MaintenanceService {
    pub(super) fn new(
        dependencies: &Dependencies,
        artifacts: Arc<ArtifactService>,
        alerts: Arc<AlertService>,
    ) -> Self {
        Self {
            store: dependencies.store.clone(),
            clock: dependencies.clock.clone(),
            files: dependencies.files.clone(),
            shutdown: dependencies.shutdown.clone(),
            retention: dependencies.settings.retention.clone(),
            artifacts,
            alerts,
        }
    }

    pub async fn run_maintenance(self: Arc<Self>) -> anyhow::Result<()> {
        let maintenance_loop = async {
            for iteration in (0..ITERATIONS_PER_CLEANUP).cycle() {
                let mut results = vec![
                    self.enforce_retention().await,
                    self.alerts.resolve_inactive_exceptions().await,
                    self.alerts.resolve_violations_of_removed_hosts().await,
                ];
                if iteration == 1 {
                    results.push(self.delete_stale_data().await);
                }
                for error in results.into_iter().filter_map(Result::err) {
                    tracing::warn!("a maintenance step failed, and will be retried: {error}");
                }
                tokio::time::sleep(MAINTENANCE_INTERVAL).await;
            }
        };
        self.shutdown.run_until_cancelled(maintenance_loop).await;
        Ok(())
    }

    /// Deletes the files of ended jobs, oldest first, while `max_age` or `max_size` is exceeded.
    pub(super) async fn enforce_retention(&self) -> Result<()> {
        let (db, retention) = (self.store.reader_pool(), &self.retention);
        while (retention.max_age.is_some() || retention.max_size.is_some())
            && let Some((job, ended_at, bytes)) = artifacts::find_oldest_evictable_job(db).await?
        {
            let job_age = self.clock.now().since(ended_at);
            let reason = match (retention.max_age, retention.max_size) {
                (Some(max_age), _) if job_age > max_age => format!("older than {max_age}"),
                (_, Some(max_size))
                    if job_age > MIN_RETENTION
                        && artifacts::get_total_bytes(db).await? > max_size.0 =>
                {
                    format!("the store was over {max_size}")
                }
                _ => break,
            };
            let detail = format!("retention: {reason}; {}", ByteSize(bytes).to_rounded_string());
            self.artifacts.evict_artifacts(job, detail).await?;
        }
        self.artifacts.delete_purged_files().await
    }

    async fn delete_stale_data(&self) -> Result<()> {
        self.artifacts.remove_idle_upload_limits();
        let host_infos = hosts::list_hosts(self.store.reader_pool())
            .await?
            .into_iter()
            .filter_map(|host| host.info);
        let digests_in_use: HashSet<_> = host_infos.map(|host_info| host_info.catalog).collect();
        let mut transaction = self.store.begin_write().await?;
        for digest in hosts::list_catalog_digests(&mut *transaction).await? {
            if !digests_in_use.contains(&digest) {
                hosts::delete_catalog(&mut *transaction, digest).await?;
            }
        }
        idempotency_keys::delete_expired_keys(&mut *transaction, self.clock.now() - DAY).await?;
        outbox::delete_stale_tasks(&mut *transaction, self.clock.now() - DAY * 30).await?;
        alerts::delete_stale_alerts(&mut *transaction, self.clock.now() - DAY * 30).await?;
        transaction.commit().await?;
        self.files.delete_idle_uploads(DAY.into()).await?;
        Ok(())
    }
}
