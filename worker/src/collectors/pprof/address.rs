//! Chooses the address of a Go app's `net/http/pprof` endpoints.
//!
//! Invariant: only loopback addresses are used, and for a target only those on which it listens.
//! Invariant: ports are probed only if the target's executable contains `net/http/pprof`.

use std::{
    fs::{self, File},
    io::{self, Read},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use futures_util::{StreamExt, stream::FuturesUnordered};
use memchr::memmem::Finder;
use tokio::{task::spawn_blocking, time::timeout};

use super::{Target, client::PprofClient};
use crate::os::inspect::{check_not_stopped, list_listen_addresses};

pub const DEFAULT_ADDRESS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 6060);

pub fn parse_loopback_address(text: &str) -> Result<SocketAddr> {
    let port = text.strip_prefix("localhost:").unwrap_or(text.trim_start_matches(':'));
    let address = port
        .parse()
        .map(|port| SocketAddr::new(DEFAULT_ADDRESS.ip(), port))
        .or_else(|_| text.parse());
    address.ok().filter(|address: &SocketAddr| address.ip().is_loopback()).with_context(|| {
        format!("`{text}` is not a loopback address; use a port, 127.0.0.1:PORT or [::1]:PORT")
    })
}

/// Returns a loopback address on which `target` listens.
pub fn resolve_target_address(
    target: &Target,
    configured_address: Option<SocketAddr>,
) -> Result<SocketAddr> {
    let listen_addresses = list_local_listeners(target)?;
    let pid = target.process.pid;
    let candidate = match (configured_address, &listen_addresses[..]) {
        (Some(configured_address), _) => configured_address,
        (None, &[sole_address]) => return Ok(to_loopback(sole_address, pid)),
        (None, _) => DEFAULT_ADDRESS,
    };
    if listen_addresses.contains(&candidate) {
        return Ok(candidate);
    }
    let wildcard_address = listen_addresses
        .iter()
        .find(|address| address.ip().is_unspecified() && address.port() == candidate.port());
    wildcard_address.map(|&address| to_loopback(address, pid)).with_context(|| {
        format!(
            "{target} does not listen on {candidate}. On loopback it has {listen_addresses:?}; \
             name the one that serves net/http/pprof with --set address=PORT"
        )
    })
}

/// Finds the listener of `target` that serves the profiles of `target` itself. A proxy's listener
/// can answer with those of its backend.
pub async fn discover_endpoint(target: &Target) -> Result<PprofClient> {
    const MAX_PROBED_PORTS: usize = 8;
    const PROBE_TIMEOUT: Duration = Duration::from_secs(3);
    let pid = target.process.pid;
    let mut addresses: Vec<_> = list_local_listeners(target)?
        .into_iter()
        .map(|address| to_loopback(address, pid))
        .collect();
    ensure!(
        spawn_blocking(move || has_pprof_handlers(pid)).await??,
        "{target} does not import net/http/pprof"
    );
    addresses.sort_by_key(|address| (address.port() != DEFAULT_ADDRESS.port(), *address));
    addresses.dedup();
    addresses.truncate(MAX_PROBED_PORTS);
    let client = PprofClient::new(DEFAULT_ADDRESS, Some(pid))?;
    let command_line = fs::read(format!("/proc/{pid}/cmdline"))?;
    let command_line = command_line.strip_suffix(b"\0").unwrap_or(&command_line);
    let probe_address = async |address: SocketAddr| {
        let client = client.with_address(address);
        let body = timeout(PROBE_TIMEOUT, client.fetch_body("cmdline", b"")).await.ok()?.ok()?;
        (body == command_line).then_some(client)
    };
    // If the default port answers, no other port gets a request.
    let default_count =
        addresses.partition_point(|address| address.port() == DEFAULT_ADDRESS.port());
    for batch in <[_; 2]>::from(addresses.split_at(default_count)) {
        let mut probes: FuturesUnordered<_> = batch.iter().copied().map(&probe_address).collect();
        while let Some(result) = probes.next().await {
            if let Some(client) = result {
                return Ok(client);
            }
        }
    }
    anyhow::bail!(
        "{target} serves /debug/pprof/ over plain HTTP on none of its loopback addresses \
         {addresses:?}"
    )
}

/// Returns the listeners of `target` that are reachable on loopback.
fn list_local_listeners(target: &Target) -> Result<Vec<SocketAddr>> {
    check_not_stopped(target.process.pid)?;
    let mut addresses = list_listen_addresses(target.process.pid)?;
    addresses.retain(|address| address.ip().is_loopback() || address.ip().is_unspecified());
    Ok(addresses)
}

/// A listener on `[::]` may be IPv6-only, so it maps to `[::1]` if the namespace of `pid` has that.
fn to_loopback(address: SocketAddr, pid: u32) -> SocketAddr {
    let ip = match address.ip() {
        ip if ip.is_loopback() => ip,
        IpAddr::V6(_) if has_ipv6_loopback(pid) => Ipv6Addr::LOCALHOST.into(),
        _ => Ipv4Addr::LOCALHOST.into(),
    };
    SocketAddr::new(ip, address.port())
}

/// A container without IPv6 addresses can still have a dual-stack listener on `[::]`.
fn has_ipv6_loopback(pid: u32) -> bool {
    let table = fs::read_to_string(format!("/proc/{pid}/net/if_inet6")).unwrap_or_default();
    let address = format!("{:032x}", Ipv6Addr::LOCALHOST.to_bits());
    table.lines().any(|line| line.starts_with(&address))
}

/// Searches the executable for a handler's name. Stripping leaves Go's function table.
fn has_pprof_handlers(pid: u32) -> io::Result<bool> {
    const FUNCTION_NAME: &[u8] = b"net/http/pprof.Cmdline";
    const BLOCK_SIZE: u64 = 1 << 20;
    let (file, finder) = (File::open(format!("/proc/{pid}/exe"))?, Finder::new(FUNCTION_NAME));
    let mut block = Vec::new();
    while (&file).take(BLOCK_SIZE).read_to_end(&mut block)? > 0 {
        if finder.find(&block).is_some() {
            return Ok(true);
        }
        block.drain(..block.len().saturating_sub(FUNCTION_NAME.len()));
    }
    Ok(false)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_loopback_addresses_are_accepted() {
        for text in ["6060", ":6060", "localhost:6060", "127.0.0.1:6060"] {
            assert_eq!(parse_loopback_address(text).unwrap(), DEFAULT_ADDRESS);
        }
        assert!(parse_loopback_address("[::1]:6060").is_ok());
        for text in [
            "192.0.2.1:6060",
            "0.0.0.0:6060",
            "example.invalid:6060",
            "127.0.0.1:6060/x",
            "127.0.0.1",
        ] {
            assert!(parse_loopback_address(text).is_err(), "{text}");
        }
    }
}
