//! Starts and stops the controller's tasks.

use std::{
    fs::File,
    net::{Ipv4Addr, SocketAddr},
    path::PathBuf,
    sync::Arc,
};

use anyhow::{Context as _, Result, bail, ensure};
use fleetcap_common::{
    queue::{RedisQueue, SharedQueue},
    setup::{
        Context, Metrics, build_https_client, create_private_dir, install_crypto_provider,
        read_text,
    },
};
use fleetcap_protocol::{
    api::QueueConfig,
    model::{Secret, Timestamp},
};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use url::Url;

use crate::{
    CertificateFiles, Settings,
    auth::OidcProvider,
    blob_store::FileStore,
    bootstrap,
    clock::Clock,
    data_dir, engine, http,
    integrations::Integrations,
    messaging::ChangeNotifier,
    service::{Dependencies, PublicEndpoint, Services},
    store::{GroupCommit, Store, to_json},
    tls::{CertificateAuthority, Tls},
};

/// A running controller. Dropping it aborts all tasks immediately, like a crash.
pub struct Controller {
    context: Context,
    join_token_file: PathBuf,
    tasks: JoinSet<Result<()>>,
    shutdown: CancellationToken,
    store: Store,
    _data_dir_lock: Option<File>,
}

impl Controller {
    /// Starts the controller, and returns once it is listening. `queue` overrides `redis_url`.
    pub async fn start(
        settings: Settings,
        queue: Option<SharedQueue>,
        shutdown: CancellationToken,
    ) -> Result<Self> {
        install_crypto_provider();
        let metrics = Metrics::install();
        let public_url = settings.public_url.as_deref().map(parse_public_url).transpose()?;
        let integrations = Integrations::new(&settings)?;
        let (queue, redis, queue_config) = open_queue(&settings, queue)?;
        let data_directory = settings.data_dir.clone();
        create_private_dir(&data_directory)
            .with_context(|| format!("cannot create {}", data_directory.display()))?;
        let data_dir_lock = data_dir::lock_data_dir(&settings)?;
        let store = Store::open(settings.database_url.as_ref(), &data_directory).await?;
        let clock = Clock::new(Timestamp::now);
        let publisher = Arc::new(integrations.build_publisher(clock.clone()));
        let files = FileStore::from_settings(&settings).await?;

        let listener = http::bind_listener(settings.listen, "listen")?;
        let metrics_listener = settings
            .metrics_listen
            .map(|socket_address| http::bind_listener(socket_address, "metrics_listen"))
            .transpose()?;
        let bound_address = listener.local_addr()?;
        let url = match public_url {
            Some(url) => url,
            None => Url::parse(&format!("https://{}", format_connect_address(bound_address)))?,
        };
        let (tls, ca) = load_tls_config(&settings, &store, &url, bound_address).await?;
        let endpoint = PublicEndpoint { url: url.origin().ascii_serialization(), ca };

        let oidc_provider =
            settings.oidc.as_ref().map(|oidc| OidcProvider::new(oidc, &endpoint.url).map(Arc::new));
        let oidc_provider = oidc_provider.transpose().context("in `[oidc]`")?;

        let stop = shutdown.child_token();
        let notifier = ChangeNotifier::new(queue.clone(), store.clone());
        let engine_settings = settings.to_engine_settings();
        let admission_control =
            http::AdmissionControl::new(&tls, settings.max_uploads.get().into());
        let services = Arc::new(Services::new(&Dependencies {
            settings: Arc::new(settings),
            group_commit: GroupCommit::new(store.clone()),
            clock,
            publisher: publisher.clone(),
            store: store.clone(),
            files,
            notifier: notifier.clone(),
            redis,
            tls,
            endpoint,
            oidc_provider,
            queue_config,
            shutdown: stop.clone(),
        }));

        let mut tasks = JoinSet::new();
        tasks.spawn(engine::run(
            store.clone(),
            publisher.clone(),
            notifier.clone(),
            queue,
            engine_settings,
            stop.clone(),
        ));
        tasks.spawn({
            let stop = stop.clone();
            async move {
                notifier.run(stop).await;
                Ok(())
            }
        });
        tasks.spawn(integrations.run(services.clone(), store.clone(), publisher, stop.clone()));
        tasks.spawn(services.maintenance.clone().run_maintenance());
        tasks.spawn(services.recorders.clone().run_recorder_reconciler());
        let metrics_address = metrics_listener
            .as_ref()
            .map(|metrics_listener| metrics_listener.local_addr())
            .transpose()?;
        let metrics_url = metrics_address
            .map(|address| format!("http://{}/metrics", format_connect_address(address)));
        if let Some(url) = &metrics_url {
            tracing::info!("metrics are at {url}");
        }
        // Write the files before serving requests, so that a 200 from `/readyz` implies that they
        // exist. Both sockets already listen, so a client that has read the files can connect.
        let context =
            bootstrap::write_bootstrap_files(&services.tokens, &data_directory, metrics_url)
                .await?;
        let state = http::AppState::new(services);
        tasks.spawn(http::serve(
            listener,
            Some(admission_control),
            http::build_api_router(state.clone()),
            stop.clone(),
        ));
        if let Some(metrics_listener) = metrics_listener {
            let routes = http::build_monitoring_router(state, metrics);
            tasks.spawn(http::serve(metrics_listener, None, routes, stop.clone()));
        }

        let join_token_file = data_directory.join(data_dir::JOIN_FILE);
        tracing::info!("listening on {bound_address}, as {}", context.url);
        let admin_file = data_directory.join(data_dir::ADMIN_FILE);
        tracing::info!("to list hosts, run: fleetcap --context {} hosts", admin_file.display());
        tracing::info!(
            "to add a host, copy {} to it and run there: FLEETCAP_JOIN_TOKEN_FILE={} fleetcap \
             worker",
            join_token_file.display(),
            data_dir::JOIN_FILE
        );
        Ok(Self {
            context,
            join_token_file,
            tasks,
            shutdown: stop,
            store,
            _data_dir_lock: data_dir_lock,
        })
    }

    /// Returns the contents of `admin.toml`.
    pub fn context(&self) -> Context {
        self.context.clone()
    }

    pub fn join_token_file(&self) -> PathBuf {
        self.join_token_file.clone()
    }

    /// Waits until shutdown completes or a task fails permanently.
    pub async fn wait(mut self) -> Result<()> {
        let mut result = Ok(());
        while let Some(task_result) = self.tasks.join_next().await {
            // Stop all tasks: with one missing, the controller would look healthy but not work.
            self.shutdown.cancel();
            result = result.and(task_result.context("a controller task failed").flatten());
        }
        self.store.close().await;
        result
    }
}

fn open_queue(
    settings: &Settings,
    queue_override: Option<SharedQueue>,
) -> Result<(SharedQueue, Option<RedisQueue>, QueueConfig)> {
    if let Some(queue) = queue_override {
        return Ok((
            queue,
            None,
            QueueConfig { redis_url: None, redis_ca: None, supports_encryption: true },
        ));
    }
    let Some(url) = &settings.redis_url else {
        bail!(
            "the controller needs `redis_url`, such as redis://127.0.0.1:6379; on one machine, \
             `fleetcap up` needs no Redis"
        );
    };
    let redis_ca = settings.redis_ca_file.as_deref().map(read_text).transpose()?;
    let redis = RedisQueue::new(url, redis_ca.as_deref())?;
    let worker_url = settings.worker_redis_url.as_ref().unwrap_or(url);
    RedisQueue::new(worker_url, redis_ca.as_deref()).context("in `worker_redis_url`")?;
    let queue_config =
        QueueConfig { redis_url: Some(worker_url.clone()), redis_ca, supports_encryption: true };
    Ok((Arc::new(redis.clone()), Some(redis), queue_config))
}

fn parse_public_url(text: &str) -> Result<Url> {
    let url = Url::parse(text.trim()).ok().filter(|url| {
        url.scheme() == "https"
            && url.as_str() == format!("{}/", url.origin().ascii_serialization())
    });
    url.context("`public_url` must be like https://fleetcap.example.com:7400, with no path or user")
}

/// Formats `bound_address` for clients. A wildcard IP address is replaced with the hostname.
fn format_connect_address(bound_address: SocketAddr) -> String {
    match bound_address.ip().is_unspecified() {
        true => format!("{}:{}", get_hostname(), bound_address.port()),
        false => bound_address.to_string(),
    }
}

fn get_hostname() -> String {
    let name = gethostname::gethostname().to_string_lossy().to_lowercase();
    let is_valid = rustls::pki_types::DnsName::try_from(name.as_str()).is_ok();
    if is_valid { name } else { "localhost".to_owned() }
}

/// Returns the server's TLS configuration, and the CA certificate that clients pin.
async fn load_tls_config(
    settings: &Settings,
    store: &Store,
    url: &Url,
    bound_address: SocketAddr,
) -> Result<(Tls, Option<String>)> {
    if let Some(CertificateFiles { cert_file, key_file, ca_file }) = &settings.tls {
        let ca = ca_file.as_deref().map(read_text).transpose()?;
        // The CA file is served to unauthenticated clients.
        let has_key = ca.as_ref().is_some_and(|text| text.contains("PRIVATE KEY"));
        ensure!(
            !has_key,
            "`tls.ca_file` contains a private key; it must contain only certificates"
        );
        if ca.is_some() {
            drop(build_https_client(ca.as_deref()).context("in `tls.ca_file`")?);
        }
        return Ok((Tls::from_files(cert_file, key_file)?, ca));
    }
    let generated_ca = CertificateAuthority::generate()?;
    let stored_ca = store
        .get_or_insert_shared_value(
            "authority",
            to_json(&(generated_ca.certificate, generated_ca.key)),
        )
        .await?;
    let (certificate, key): (String, Secret) = serde_json::from_str(&stored_ca)?;
    let local_names =
        [Ipv4Addr::LOCALHOST.to_string(), "::1".into(), "localhost".into(), get_hostname()];
    let names = (local_names.into_iter().chain(settings.other_names.clone()))
        .chain(url.host_str().map(str::to_owned))
        .chain((!bound_address.ip().is_unspecified()).then(|| bound_address.ip().to_string()));
    let ca = Some(certificate.clone());
    Ok((Tls::from_ca(CertificateAuthority { certificate, key }, names)?, ca))
}
