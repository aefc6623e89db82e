//! The recipe catalog of each host. Catalogs are stored by digest, and fetched on demand.
//!
//! Invariant: a catalog is stored only under the digest of its own text, so one host cannot alter
//! the catalog that is attributed to another.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use fleetcap_protocol::{
    model::{Catalog, Digest, HostName, Overhead, RecipeSpec},
    wire::{HostKey, QueryKind, QueryResult},
};
use futures_util::future::join_all;

use super::HostService;
use crate::{
    error::Result,
    store::hosts::{self, HostRow},
};

/// Timeout of a host query whose response is optional.
pub const OPTIONAL_QUERY_TIMEOUT: Duration = Duration::from_secs(1);
pub(super) const MAX_CACHED_CATALOGS: u64 = 1000;

pub type Catalogs = HashMap<HostName, Arc<Catalog>>;

/// Computes the timeout of a query that is sent to `host_count` hosts.
pub fn compute_query_timeout(host_count: usize) -> Duration {
    Duration::from_secs(5) + Duration::from_millis(host_count.min(20_000) as u64)
}

fn get_catalog_digest(host: &HostRow) -> Option<Digest> {
    host.info.as_ref().map(|host_info| host_info.catalog)
}

/// The catalog of a 0.1.0 worker declares no impact, although these two recipes pause the app.
fn infer_undeclared_pause(recipe: &mut RecipeSpec) {
    recipe.pauses_app |= recipe.overhead == Overhead::Unknown
        && matches!(recipe.name.as_str(), "dotnet-heap" | "dotnet-dump");
}

impl HostService {
    /// Returns the catalogs that `hosts` last reported. Fetches an unknown one from an online host.
    pub(in crate::service) async fn get_catalogs(&self, hosts: &[&HostRow]) -> Result<Catalogs> {
        let mut hosts_by_digest: BTreeMap<Digest, Vec<&HostRow>> = BTreeMap::new();
        for (digest, host) in
            hosts.iter().filter_map(|&host| Some((get_catalog_digest(host)?, host)))
        {
            hosts_by_digest.entry(digest).or_default().push(host);
        }
        let mut hosts_to_query = Vec::new();
        for (&digest, hosts) in &hosts_by_digest {
            if self.find_stored_catalog(digest).await?.is_none() {
                hosts_to_query.extend(
                    hosts.iter().filter(|host| host.is_online).max_by_key(|host| host.last_seen),
                );
            }
        }
        let fetched = self.refresh_catalogs(&hosts_to_query, OPTIONAL_QUERY_TIMEOUT).await?;
        let mut catalogs = Catalogs::new();
        for (digest, hosts) in hosts_by_digest {
            if let Some(catalog) = self.find_stored_catalog(digest).await? {
                catalogs.extend(hosts.iter().map(|host| (host.name.clone(), catalog.clone())));
            }
        }
        catalogs.extend(fetched);
        Ok(catalogs)
    }

    /// Makes `hosts` reload their recipes. Hosts that do not respond within `timeout` are omitted.
    pub(in crate::service) async fn refresh_catalogs(
        &self,
        hosts: &[&HostRow],
        timeout: Duration,
    ) -> Result<Catalogs> {
        let mut groups: BTreeMap<Option<Digest>, Vec<HostKey>> = BTreeMap::new();
        for host in hosts {
            let cached_digest =
                get_catalog_digest(host).filter(|digest| self.catalog_cache.contains_key(digest));
            groups.entry(cached_digest).or_default().push(host.key.clone());
        }
        let query_hosts = |(cached_digest, keys)| {
            self.notifier.query_hosts(keys, QueryKind::Catalog { known: cached_digest }, timeout)
        };
        let mut catalogs = Catalogs::new();
        for (host, response) in
            join_all(groups.into_iter().map(query_hosts)).await.into_iter().flatten()
        {
            let QueryResult::Catalog { digest, json } = response else { continue };
            let catalog = match (self.find_stored_catalog(digest).await?, json) {
                (None, Some(json)) => self.store_catalog(&host, digest, &json).await?,
                (stored, _) => stored,
            };
            catalogs.extend(catalog.map(|catalog| (host, catalog)));
        }
        Ok(catalogs)
    }

    async fn find_stored_catalog(&self, digest: Digest) -> Result<Option<Arc<Catalog>>> {
        if let Some(catalog) = self.catalog_cache.get(&digest).await {
            return Ok(Some(catalog));
        }
        match hosts::find_catalog(self.store.reader_pool(), digest).await? {
            Some(catalog) => Ok(Some(self.cache_catalog(digest, catalog).await)),
            None => Ok(None),
        }
    }

    async fn store_catalog(
        &self,
        host: &HostName,
        digest: Digest,
        json: &str,
    ) -> Result<Option<Arc<Catalog>>> {
        let is_digest_valid = Digest::from_content(json.as_bytes()) == digest;
        let Some(catalog) = serde_json::from_str::<Catalog>(json).ok().filter(|_| is_digest_valid)
        else {
            tracing::warn!(
                "the recipe catalog from {host} is malformed or does not match its digest {digest}"
            );
            return Ok(None);
        };
        let stored_catalog = catalog.clone();
        self.group_commit
            .submit_write(move |db| {
                Box::pin(async move { hosts::save_catalog(db, digest, &stored_catalog).await })
            })
            .await?;
        Ok(Some(self.cache_catalog(digest, catalog).await))
    }

    async fn cache_catalog(&self, digest: Digest, mut catalog: Catalog) -> Arc<Catalog> {
        catalog.recipes.values_mut().for_each(infer_undeclared_pause);
        self.catalog_cache.get_with(digest, async { Arc::new(catalog) }).await
    }
}
