//! Accesses a process's network namespace, which in a container differs from the host's.

use std::{
    collections::{HashMap, HashSet},
    fs::{self, File},
    io::{BufRead, BufReader},
    net::{IpAddr, SocketAddr},
    os::fd::AsFd,
    time::Instant,
};

use anyhow::{Context, Result};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use super::root::format_access_error;

/// Moves this thread, and the programs that it starts, into the network namespace of `pid`.
pub fn enter_network_namespace(pid: u32) -> Result<()> {
    let namespace_path = format!("/proc/{pid}/ns/net");
    let namespace_id = fs::read_link(&namespace_path).with_context(|| format_access_error(pid))?;
    if namespace_id == fs::read_link("/proc/thread-self/ns/net")? {
        return Ok(());
    }
    move_into_link_name_space(File::open(namespace_path)?.as_fd(), Some(LinkNameSpaceType::Network))
        .context(
            "cannot enter the network namespace of the app's container; the worker needs \
             CAP_SYS_ADMIN",
        )
}

pub fn is_listening(pid: u32) -> bool {
    list_listen_addresses(pid).is_ok_and(|addresses| !addresses.is_empty())
}

/// Returns the TCP addresses on which `pid` listens.
pub fn list_listen_addresses(pid: u32) -> Result<Vec<SocketAddr>> {
    let inodes = list_socket_inodes(pid)?;
    // The kernel lists listeners first, and a busy host has very many other sockets.
    let listeners =
        iter_tables(pid).flat_map(|table| table.take_while(|socket| socket.is_listener));
    Ok(listeners
        .filter(|socket| inodes.contains(&socket.inode))
        .map(|socket| socket.local)
        .collect())
}

pub fn list_socket_inodes(pid: u32) -> Result<HashSet<u64>> {
    let files =
        fs::read_dir(format!("/proc/{pid}/fd")).with_context(|| format_access_error(pid))?;
    let links = files.flatten().flat_map(|file| fs::read_link(file.path()));
    Ok(links.filter_map(|link| parse_socket_inode(link.to_str()?)).collect())
}

/// `link` is the target of an entry in `/proc/PID/fd`.
pub(super) fn parse_socket_inode(link: &str) -> Option<u64> {
    link.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()
}

#[derive(Clone, Copy)]
pub(super) enum Connection {
    /// A listener, or a connection that it accepted.
    Inbound,
    /// A connection to the server at this address.
    Outbound(SocketAddr),
}

/// The TCP sockets of a process's network namespace, by inode.
pub(super) struct ConnectionTable {
    pid: u32,
    connections: HashMap<u64, Option<Connection>>,
    next_refresh: Instant,
}

impl ConnectionTable {
    pub fn new(pid: u32) -> Self {
        Self { pid, connections: HashMap::new(), next_refresh: Instant::now() }
    }

    /// Returns `None` for another protocol, and for a socket that is newer than the table.
    pub fn find_connection(&mut self, inode: u64) -> Option<Connection> {
        /// Limits the refreshes to 2% of a core.
        const REFRESH_INTERVAL_FACTOR: u32 = 50;
        const MAX_SOCKETS_PER_TABLE: usize = 50_000;
        let started_at = Instant::now();
        if !self.connections.contains_key(&inode) && started_at >= self.next_refresh {
            let tables = iter_tables(self.pid);
            let sockets: Vec<_> =
                tables.flat_map(|table| table.take(MAX_SOCKETS_PER_TABLE)).collect();
            let listeners = sockets.iter().filter(|socket| socket.is_listener);
            let listen_ports: HashSet<_> = listeners.map(|socket| socket.local.port()).collect();
            let classify = |socket: &TcpSocket| match listen_ports.contains(&socket.local.port()) {
                true => (socket.inode, Some(Connection::Inbound)),
                false => (socket.inode, Some(Connection::Outbound(socket.remote))),
            };
            self.connections = sockets.iter().map(classify).collect();
            self.connections.entry(inode).or_default();
            self.next_refresh = started_at + started_at.elapsed() * REFRESH_INTERVAL_FACTOR;
        }
        *self.connections.get(&inode)?
    }
}

struct TcpSocket {
    local: SocketAddr,
    remote: SocketAddr,
    is_listener: bool,
    inode: u64,
}

/// Iterates over the IPv4 and the IPv6 table in the network namespace of `pid`.
fn iter_tables(pid: u32) -> impl Iterator<Item = impl Iterator<Item = TcpSocket>> {
    let open_table = move |name| File::open(format!("/proc/{pid}/net/{name}"));
    ["tcp", "tcp6"].into_iter().flat_map(open_table).map(|table| {
        BufReader::new(table).lines().map_while(Result::ok).filter_map(|line| parse_socket(&line))
    })
}

fn parse_socket(line: &str) -> Option<TcpSocket> {
    const LISTEN: &str = "0A";
    let fields: Vec<&str> = line.split_whitespace().collect();
    let [_, local, remote, state, _, _, _, _, _, inode, ..] = fields[..] else { return None };
    Some(TcpSocket {
        local: parse_address(local)?,
        remote: parse_address(remote)?,
        is_listener: state == LISTEN,
        inode: inode.parse().ok()?,
    })
}

/// Parses an address in `/proc/net/tcp`, where each four bytes are one native-endian number.
fn parse_address(text: &str) -> Option<SocketAddr> {
    let (host, port) = text.split_once(':')?;
    let words = (0..host.len())
        .step_by(8)
        .map(|offset| u32::from_str_radix(host.get(offset..offset + 8)?, 16).ok());
    let bytes: Vec<u8> = words.flatten().flat_map(u32::to_ne_bytes).collect();
    let host = match <[u8; 4]>::try_from(bytes) {
        Ok(ipv4_bytes) => IpAddr::from(ipv4_bytes),
        Err(ipv6_bytes) => IpAddr::from(<[u8; 16]>::try_from(ipv6_bytes).ok()?),
    };
    Some(SocketAddr::new(host.to_canonical(), u16::from_str_radix(port, 16).ok()?))
}
