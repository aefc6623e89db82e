//! Finds the primary that a URL names, and connects to it.
//!
//! Invariant: no error from here contains the URL, because it may hold a password.

use std::{
    io,
    sync::atomic::{AtomicUsize, Ordering},
    time::Duration,
};

use redis::{
    AsyncConnectionConfig, Client, ConnectionAddr, ConnectionInfo, IntoConnectionInfo,
    ProtocolVersion, RedisConnectionInfo, RedisError, RedisResult, TlsCertificates, Value,
    aio::MultiplexedConnection,
    io::tcp::{TcpSettings, socket2::TcpKeepalive},
};

use super::error_contains;
use crate::queue::QueueError;

/// The timeout for connecting and for each reply. A connection that exceeds it is discarded.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(5);
/// Shorter than `RESPONSE_TIMEOUT`, because the next Sentinel can be tried.
const SENTINEL_TIMEOUT: Duration = Duration::from_secs(2);
const SENTINEL_PORT: u16 = 26379;

pub(super) struct Server {
    /// With Sentinel, the address is replaced by the primary's.
    node: ConnectionInfo,
    sentinels: Option<Sentinels>,
}

struct Sentinels {
    nodes: Vec<ConnectionInfo>,
    primary_name: String,
    /// The index of the Sentinel to try first. It advances when that Sentinel fails.
    preferred_index: AtomicUsize,
}

impl Server {
    pub(super) fn parse(url: &str, ca: Option<&str>) -> Result<Self, QueueError> {
        let server = match url.split_once("://") {
            Some((scheme, rest)) if scheme.ends_with("+sentinel") => {
                Self::parse_sentinel(scheme.trim_end_matches("+sentinel"), rest, ca)
            }
            _ => parse_node(url, ca).map(|node| Self { node, sentinels: None }),
        };
        server.map_err(|error| {
            QueueError(format!(
                "invalid `redis_url`: {error}. Write redis://[USER:PASSWORD@]HOST:6379, \
                 rediss://… for TLS, unix:///PATH, or \
                 redis+sentinel://HOST:26379,HOST:26379/NAME; percent-encode any of `@:/?#%` in a \
                 password"
            ))
        })
    }

    /// `rest` is `[USER:PASSWORD@]HOST[:PORT],…/NAME[/DB][?sentinel_user=…&sentinel_password=…]`.
    fn parse_sentinel(scheme: &str, rest: &str, ca: Option<&str>) -> RedisResult<Self> {
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
        let (userinfo, hosts) = authority.rsplit_once('@').unwrap_or(("", authority));
        let (name, database) = path.split_once('/').unwrap_or((path, ""));
        if name.is_empty() {
            return Err(invalid_input_error("the primary's name is missing"));
        }
        let mut sentinel_login = RedisConnectionInfo::default();
        // A `+` in a password is literal, as in the rest of the URL.
        for (option, value) in url::form_urlencoded::parse(query.replace('+', "%2B").as_bytes()) {
            sentinel_login = match &*option {
                "sentinel_user" => sentinel_login.set_username(&*value),
                "sentinel_password" => sentinel_login.set_password(&*value),
                _ => {
                    return Err(invalid_input_error(
                        "the options are sentinel_user and sentinel_password",
                    ));
                }
            };
        }
        let parse_sentinel_node = |host: &str| {
            let host = host.trim();
            let has_port = host.contains(':') && !host.ends_with(']');
            let port = if has_port { String::new() } else { format!(":{SENTINEL_PORT}") };
            let node = parse_node(&format!("{scheme}://{host}{port}"), ca)?;
            Ok(node.set_redis_settings(sentinel_login.clone()))
        };
        let nodes = hosts.split(',').map(parse_sentinel_node).collect::<RedisResult<Vec<_>>>()?;
        // A random first choice spreads the fleet's load over the Sentinels.
        let preferred_index = fastrand::usize(..nodes.len()).into();
        Ok(Self {
            node: parse_node(&format!("{scheme}://{userinfo}@primary/{database}"), ca)?,
            sentinels: Some(Sentinels { nodes, primary_name: name.to_owned(), preferred_index }),
        })
    }

    /// Connects to the primary. `block_timeout` is the maximum time that a command may block.
    pub(super) async fn connect(
        &self,
        block_timeout: Duration,
    ) -> RedisResult<MultiplexedConnection> {
        let Some(sentinels) = &self.sentinels else {
            return open_connection(self.node.clone(), RESPONSE_TIMEOUT, block_timeout).await;
        };
        let first_index = sentinels.preferred_index.load(Ordering::Relaxed);
        let mut last_error = timeout_error();
        for index in first_index..first_index + sentinels.nodes.len() {
            let sentinel = &sentinels.nodes[index % sentinels.nodes.len()];
            match self.connect_via_sentinel(sentinel, &sentinels.primary_name, block_timeout).await
            {
                Ok(connection) => return Ok(connection),
                Err(error) => last_error = error,
            }
            sentinels.preferred_index.store((index + 1) % sentinels.nodes.len(), Ordering::Relaxed);
        }
        Err(last_error)
    }

    async fn connect_via_sentinel(
        &self,
        sentinel: &ConnectionInfo,
        name: &str,
        block_timeout: Duration,
    ) -> RedisResult<MultiplexedConnection> {
        let mut sentinel =
            open_connection(sentinel.clone(), SENTINEL_TIMEOUT, Duration::ZERO).await?;
        let mut command = redis::cmd("SENTINEL");
        command.arg(("GET-MASTER-ADDR-BY-NAME", name));
        let primary: Option<(String, u16)> = command.query_async(&mut sentinel).await?;
        let primary =
            primary.ok_or_else(|| invalid_input_error("Sentinel knows no primary by that name"))?;
        let mut address = self.node.addr().clone();
        if let ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } =
            &mut address
        {
            (*host, *port) = primary;
        }
        let mut primary =
            open_connection(self.node.clone().set_addr(address), RESPONSE_TIMEOUT, block_timeout)
                .await?;
        // A Sentinel may have stale information.
        let role: Vec<Value> = redis::cmd("ROLE").query_async(&mut primary).await?;
        if role.first() != Some(&Value::BulkString(b"master".into())) {
            return Err(invalid_input_error(
                "the server that Sentinel names is not the primary yet",
            ));
        }
        Ok(primary)
    }

    pub(super) fn to_queue_error(&self, error: &RedisError) -> QueueError {
        let location = match &self.sentinels {
            Some(sentinels) => format!("behind Sentinel at {}", sentinels.nodes[0].addr()),
            None => format!("at {}", self.node.addr()),
        };
        let remedy = match error.code() {
            _ if error.kind() == redis::ErrorKind::AuthenticationFailed => LOGIN_REMEDY,
            Some("NOAUTH" | "WRONGPASS") => LOGIN_REMEDY,
            Some("NOPERM") => "; grant this user the permissions that docs/redis.md lists",
            Some("OOM") => "; raise Redis's `maxmemory`",
            Some("READONLY") => "; `redis_url` must point to the primary",
            Some("MOVED" | "CLUSTERDOWN") => "; Redis Cluster is not supported",
            _ if error_contains(error, "max number of clients") => "; raise Redis's `maxclients`",
            _ => "",
        };
        QueueError(format!("Redis {location}: {error}{remedy}"))
    }
}

const LOGIN_REMEDY: &str = "; check the user and the password in `redis_url`";

fn parse_node(url: &str, ca: Option<&str>) -> RedisResult<ConnectionInfo> {
    let node = url.into_connection_info()?;
    // TCP keepalive stops firewalls from dropping an idle connection.
    let keepalive = TcpKeepalive::new().with_time(Duration::from_secs(30));
    let tcp = TcpSettings::default().set_nodelay(true).set_keepalive(keepalive);
    let connection_settings = node.redis_settings().clone().set_protocol(ProtocolVersion::RESP2);
    let node =
        node.set_tcp_settings(tcp).set_redis_settings(connection_settings.set_skip_set_lib_name());
    match (node.addr(), ca) {
        (ConnectionAddr::TcpTls { .. }, Some(ca)) => {
            if !ca.contains("-----BEGIN CERTIFICATE-----") {
                return Err(invalid_input_error("the Redis CA is not a certificate in PEM format"));
            }
            let certificates = TlsCertificates { client_tls: None, root_cert: Some(ca.into()) };
            Ok(Client::build_with_tls(node, certificates)?.get_connection_info().clone())
        }
        _ => Ok(node),
    }
}

async fn open_connection(
    node: ConnectionInfo,
    timeout: Duration,
    block_timeout: Duration,
) -> RedisResult<MultiplexedConnection> {
    let config = AsyncConnectionConfig::new()
        .set_connection_timeout(Some(timeout))
        .set_response_timeout(Some(timeout + block_timeout));
    Client::open(node)?.get_multiplexed_async_connection_with_config(&config).await
}

fn invalid_input_error(message: &'static str) -> RedisError {
    io::Error::new(io::ErrorKind::InvalidInput, message).into()
}

pub(super) fn timeout_error() -> RedisError {
    io::Error::from(io::ErrorKind::TimedOut).into()
}
