//! Limits the number of concurrent uploads.
//!
//! Invariant: neither one host nor one job can hold every permit, so a small job never waits behind
//! a fleet-wide one. Most of a large job's uploads wait earlier, in `http::admission`.

use std::{
    collections::HashMap,
    hash::Hash,
    sync::{Arc, Weak},
    time::Duration,
};

use fleetcap_protocol::{
    api::MAX_SMALL_UPLOAD_SIZE,
    model::{HostName, JobId},
};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::error::{Result, bail_with};

/// Waiting is quicker than backing off, and costs only a connection.
const ACQUIRE_TIMEOUT: Duration = Duration::from_secs(20);
const MAX_UPLOADS_PER_HOST: usize = 8;

/// Small files have their own pool, so that they never wait for long transfers.
pub struct UploadLimiter {
    small_file_pool: PermitPool,
    large_file_pool: PermitPool,
}

impl UploadLimiter {
    /// `max_uploads` applies to each pool separately.
    pub fn new(max_uploads: usize) -> Self {
        Self {
            small_file_pool: PermitPool::new(max_uploads),
            large_file_pool: PermitPool::new(max_uploads),
        }
    }

    /// Acquires the host, job and global permits. `size` is that of the whole file, in bytes.
    pub async fn acquire_permits(
        &self,
        host: &HostName,
        job: JobId,
        size: u64,
    ) -> Result<Vec<OwnedSemaphorePermit>> {
        let pool = if size <= MAX_SMALL_UPLOAD_SIZE {
            &self.small_file_pool
        } else {
            &self.large_file_pool
        };
        pool.acquire_permits(host, job).await
    }

    /// Removes the semaphores of hosts and jobs that are not uploading.
    pub fn remove_idle_entries(&self) {
        for pool in [&self.small_file_pool, &self.large_file_pool] {
            pool.per_host.remove_idle_entries();
            pool.per_job.remove_idle_entries();
        }
    }
}

struct PermitPool {
    global: Arc<Semaphore>,
    per_host: KeyedSemaphore<HostName>,
    per_job: KeyedSemaphore<JobId>,
}

impl PermitPool {
    fn new(max_uploads: usize) -> Self {
        Self {
            global: Arc::new(Semaphore::new(max_uploads)),
            per_host: KeyedSemaphore {
                permits_per_key: MAX_UPLOADS_PER_HOST,
                semaphores: Mutex::default(),
            },
            per_job: KeyedSemaphore {
                permits_per_key: max_uploads - max_uploads / 4,
                semaphores: Mutex::default(),
            },
        }
    }

    async fn acquire_permits(
        &self,
        host: &HostName,
        job: JobId,
    ) -> Result<Vec<OwnedSemaphorePermit>> {
        let acquire_all = async {
            let mut permits = Vec::new();
            for semaphore in [
                self.per_host.get_or_create(host.clone()),
                self.per_job.get_or_create(job),
                self.global.clone(),
            ] {
                permits.extend(semaphore.acquire_owned().await);
            }
            permits
        };
        match tokio::time::timeout(ACQUIRE_TIMEOUT, acquire_all).await {
            Ok(permits) => Ok(permits),
            _ => bail_with!(
                Busy,
                "no upload permit became available within {ACQUIRE_TIMEOUT:?}; try again, or \
                 raise `max_uploads`"
            ),
        }
    }
}

struct KeyedSemaphore<K> {
    permits_per_key: usize,
    semaphores: Mutex<HashMap<K, Weak<Semaphore>>>,
}

impl<K: Eq + Hash> KeyedSemaphore<K> {
    fn get_or_create(&self, key: K) -> Arc<Semaphore> {
        let mut semaphores = self.semaphores.lock();
        let slot = semaphores.entry(key).or_default();
        let semaphore =
            slot.upgrade().unwrap_or_else(|| Arc::new(Semaphore::new(self.permits_per_key)));
        *slot = Arc::downgrade(&semaphore);
        semaphore
    }

    fn remove_idle_entries(&self) {
        self.semaphores.lock().retain(|_, semaphore| semaphore.strong_count() > 0);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn large_job_leaves_permits_for_another_job() {
        let (limiter, [large_job, small_job]) =
            (UploadLimiter::new(4), [(); 2].map(|()| JobId::random()));
        let try_acquire = |host: usize, job| {
            limiter.acquire_permits(&format!("h{host}").parse().unwrap(), job, 0).now_or_never()
        };

        let permits: Vec<_> = (0..10).filter_map(|host| try_acquire(host, large_job)).collect();

        assert_eq!(permits.len(), 3);
        assert!(try_acquire(0, small_job).is_some());
    }

    #[tokio::test]
    async fn large_files_leave_permits_for_small_files() {
        let (limiter, host) = (UploadLimiter::new(1), "web-1".parse().unwrap());
        let try_acquire =
            |size| limiter.acquire_permits(&host, JobId::random(), size).now_or_never();

        let _large = try_acquire(1 << 30).unwrap();

        assert!(try_acquire(1 << 30).is_none());
        assert!(try_acquire(6).is_some());
    }
}
