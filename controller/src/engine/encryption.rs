//! Tracks which hosts encrypt their messages, and seals and opens messages accordingly.
//!
//! Invariant: after a host's first encrypted report, plaintext is neither sent to it nor accepted
//! from it. Only a new enrollment, which has a new key, resets that.

use std::collections::{HashMap, HashSet};

use bytes::Bytes;
use fleetcap_protocol::{
    model::HostName,
    wire::{ControllerMessage, Envelope, HostKey, StatusReport, VerifyError},
};

use super::core::Engine;
use crate::store::{self, Store, hosts};

#[derive(Default)]
pub(super) struct Encryption {
    encrypted_hosts: HashSet<HostName>,
    /// Hosts in `encrypted_hosts` whose flag is not in the database yet.
    unsaved_keys: HashMap<HostName, HostKey>,
    /// Hosts whose rejected plaintext has been logged as a warning.
    warned_hosts: HashSet<HostName>,
}

impl Encryption {
    pub fn seal_message(&self, key: &HostKey, message: &ControllerMessage) -> Bytes {
        self.select_format(key).seal_message(message)
    }

    pub fn open_report(
        &mut self,
        key: &HostKey,
        envelope: &Envelope<'_>,
    ) -> Result<StatusReport, VerifyError> {
        let (host, opened) = (key.host(), self.select_format(key).open_message(envelope));
        match &opened {
            Ok(_) if envelope.encrypted && self.encrypted_hosts.insert(host.clone()) => {
                self.unsaved_keys.insert(host.clone(), key.clone());
            }
            Err(VerifyError::Plaintext) if self.warned_hosts.insert(host.clone()) => {
                tracing::warn!(
                    "rejected a plaintext report from {host}, which uses encryption. If its \
                     worker was downgraded on purpose, run `fleetcap hosts remove name={host}` \
                     and restart the worker with a valid join token"
                )
            }
            _ => {}
        }
        opened
    }

    /// Returns the hosts whose flags it saved. Call it before loading any flag, and before
    /// committing anything that an encrypted report caused.
    pub async fn save_flags(&mut self, store: &Store) -> store::Result<Vec<HostName>> {
        if self.unsaved_keys.is_empty() {
            return Ok(Vec::new());
        }
        let mut transaction = store.begin_write().await?;
        let mut saved_hosts = Vec::new();
        for (host, key) in &self.unsaved_keys {
            // `repair_flags` schedules a rejected flag again.
            if hosts::try_set_encrypted(&mut transaction, key).await? {
                saved_hosts.push(host.clone());
            }
        }
        transaction.commit().await?;
        self.unsaved_keys.clear();
        Ok(saved_hosts)
    }

    pub async fn load_flags(&mut self, store: &Store) -> store::Result<()> {
        self.encrypted_hosts = hosts::list_encrypted(store.reader_pool()).await?;
        Ok(())
    }

    /// Call it before the engine loads the host, which may have been removed or enrolled again.
    pub async fn load_flag(&mut self, store: &Store, host: &HostName) -> store::Result<()> {
        if hosts::is_encrypted(store.reader_pool(), host).await? {
            self.encrypted_hosts.insert(host.clone());
        } else {
            self.encrypted_hosts.remove(host);
            self.warned_hosts.remove(host);
        }
        Ok(())
    }

    /// Schedules the flags that the database has lost, as in a failover, to be saved again.
    pub async fn repair_flags(&mut self, store: &Store, engine: &Engine) -> store::Result<()> {
        if hosts::count_encrypted(store.reader_pool()).await? == self.encrypted_hosts.len() as i64 {
            return Ok(());
        }
        let saved = hosts::list_encrypted(store.reader_pool()).await?;
        let missing_keys =
            self.encrypted_hosts.difference(&saved).filter_map(|host| engine.get_host_key(host));
        self.unsaved_keys.extend(missing_keys.map(|key| (key.host().clone(), key.clone())));
        self.encrypted_hosts.extend(saved);
        self.encrypted_hosts.retain(|host| engine.get_host_key(host).is_some());
        Ok(())
    }

    fn select_format(&self, key: &HostKey) -> HostKey {
        key.clone().with_encryption(self.encrypted_hosts.contains(key.host()))
    }
}
