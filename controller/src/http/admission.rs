//! Performs TLS handshakes, and paces the uploads of large jobs.
//!
//! Invariant: only a client that offers [`BULK_UPLOAD_ALPN`] waits, and it delays no other client.
//! Invariant: an unauthenticated connection holds a permit for at most [`HANDSHAKE_LEASE`].

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use anyhow::{Context, Result};
use fleetcap_protocol::api::{BULK_ADMISSION_TIMEOUT, BULK_UPLOAD_ALPN};
use parking_lot::Mutex;
use rustls::{ServerConfig, server::Acceptor};
use tokio::{
    net::TcpStream,
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{sleep, timeout},
};
use tokio_rustls::{LazyConfigAcceptor, server::TlsStream};

use super::file_limit::compute_max_connections;
use crate::tls::Tls;

/// Applies separately to the `ClientHello` and to the rest of the handshake.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// A paced connection that has not authenticated after this continues without its handshake permit.
const HANDSHAKE_LEASE: Duration = Duration::from_millis(250);
/// A permit is also held during network round trips, so several are needed per upload slot.
const PERMITS_PER_UPLOAD: usize = 4;

#[derive(Clone)]
pub struct AdmissionControl {
    tls: Arc<ServerConfig>,
    /// Held from the handshake until admission, so handshakes pause while admission is exhausted.
    handshake_permits: Arc<Semaphore>,
    /// Held from authentication until the connection closes.
    admission_permits: Arc<Semaphore>,
    /// Held by every bulk connection, admitted or waiting, to leave capacity for other clients.
    connection_permits: Arc<Semaphore>,
}

/// The state of one connection. Each of its requests has it as an extension.
#[derive(Default)]
pub struct ConnectionState {
    is_authenticated: AtomicBool,
    pacing: Mutex<Option<Pacing>>,
}

struct Pacing {
    admission_permits: Arc<Semaphore>,
    /// A handshake permit, which an admission permit replaces after authentication.
    permit: Option<OwnedSemaphorePermit>,
    _connection_permit: OwnedSemaphorePermit,
}

impl AdmissionControl {
    pub fn new(tls: &Tls, max_uploads: usize) -> Self {
        let [handshake_permits, admission_permits] =
            [(); 2].map(|()| Arc::new(Semaphore::new(max_uploads * PERMITS_PER_UPLOAD)));
        let connection_permits = Arc::new(Semaphore::new(compute_max_connections() / 4 * 3));
        Self {
            tls: tls.build_server_config(),
            handshake_permits,
            admission_permits,
            connection_permits,
        }
    }

    pub async fn accept_tls_connection(
        self,
        stream: TcpStream,
        state: &Arc<ConnectionState>,
    ) -> Result<TlsStream<TcpStream>> {
        let acceptor = LazyConfigAcceptor::new(Acceptor::default(), stream);
        let handshake = timeout(HANDSHAKE_TIMEOUT, acceptor).await??;
        if handshake
            .client_hello()
            .alpn()
            .into_iter()
            .flatten()
            .any(|protocol| protocol == BULK_UPLOAD_ALPN)
        {
            self.acquire_handshake_permit(state).await?;
        }
        Ok(timeout(HANDSHAKE_TIMEOUT, handshake.into_stream(self.tls)).await??)
    }

    async fn acquire_handshake_permit(&self, state: &Arc<ConnectionState>) -> Result<()> {
        let connection_permit = self
            .connection_permits
            .clone()
            .try_acquire_owned()
            .context("too many bulk upload connections are open")?;
        let permit =
            timeout(BULK_ADMISSION_TIMEOUT, self.handshake_permits.clone().acquire_owned()).await;
        let permit = Some(permit.with_context(|| {
            format!("no handshake permit became available within {BULK_ADMISSION_TIMEOUT:?}")
        })??);
        *state.pacing.lock() = Some(Pacing {
            admission_permits: self.admission_permits.clone(),
            permit,
            _connection_permit: connection_permit,
        });
        let state = Arc::downgrade(state);
        tokio::spawn(async move {
            sleep(HANDSHAKE_LEASE).await;
            if let Some(state) = state.upgrade()
                && let Some(pacing) = &mut *state.pacing.lock()
                && !state.is_authenticated()
            {
                pacing.permit = None;
            }
        });
        Ok(())
    }
}

impl ConnectionState {
    pub fn is_authenticated(&self) -> bool {
        self.is_authenticated.load(Ordering::SeqCst)
    }

    pub fn is_paced(&self) -> bool {
        self.pacing.lock().is_some()
    }

    /// Records that credentials were verified. A paced connection then awaits an admission permit.
    pub async fn mark_authenticated(&self) {
        if self.is_authenticated.swap(true, Ordering::SeqCst) {
            return;
        }
        let Some(admission_permits) =
            self.pacing.lock().as_ref().map(|pacing| pacing.admission_permits.clone())
        else {
            return;
        };
        let admission_permit = admission_permits.acquire_owned().await.ok();
        if let Some(pacing) = &mut *self.pacing.lock() {
            pacing.permit = admission_permit;
        }
    }
}
