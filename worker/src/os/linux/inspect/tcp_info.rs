//! Reads the kernel's statistics of TCP connections through `sock_diag`, as `ss -ti` does.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    os::fd::OwnedFd,
    thread,
};

use anyhow::{Context, Result};
use rustix::net::{
    AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink, recv, send, socket_with,
};

use super::network::enter_network_namespace;

const NETLINK_HEADER_SIZE: usize = 16;
/// The size of `inet_diag_msg`, which attributes follow.
const MESSAGE_SIZE: usize = 72;
const INFO_ATTRIBUTE: u16 = 2;
const ESTABLISHED_STATE: u8 = 1;
const SYN_SENT_STATE: u8 = 2;
const LISTEN_STATE: u8 = 10;

pub struct TcpInfoReader(OwnedFd);

#[derive(Clone, Copy)]
pub struct TcpInfo {
    pub inode: u64,
    pub is_listener: bool,
    pub is_connecting: bool,
    pub local_port: u16,
    pub remote: SocketAddr,
    /// The times since data was last sent and received, in steps of the kernel's tick.
    pub sent_age_ms: u32,
    pub received_age_ms: u32,
    /// The numbers of segments with data.
    pub sent_count: u32,
    pub received_count: u32,
    pub has_unacknowledged_data: bool,
}

impl TcpInfoReader {
    /// Opens a socket in the network namespace of `pid`.
    pub fn open(pid: u32) -> Result<Self> {
        let open_socket = move || {
            enter_network_namespace(pid)?;
            let (family, protocol) = (AddressFamily::NETLINK, Some(netlink::SOCK_DIAG));
            let socket = socket_with(family, SocketType::RAW, SocketFlags::CLOEXEC, protocol);
            socket.map(Self).context("cannot open a sock_diag socket")
        };
        thread::spawn(open_socket).join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    /// Calls `visit` with each listener and each pending or established connection of the namespace. In each address
    /// family, the listeners are first.
    pub fn visit_connections(&self, mut visit: impl FnMut(TcpInfo)) -> io::Result<()> {
        let mut buffer = vec![0; 32 << 10];
        for family in [libc::AF_INET, libc::AF_INET6] {
            send(&self.0, &build_request(family as u8), SendFlags::empty())?;
            'dump: loop {
                let (size, _) = recv(&self.0, &mut buffer[..], RecvFlags::empty())?;
                let mut messages = &buffer[..size];
                while let Some(length) = get_u32(messages, 0) {
                    let length = (length as usize)
                        .clamp(NETLINK_HEADER_SIZE, messages.len().max(NETLINK_HEADER_SIZE));
                    let body = messages.get(NETLINK_HEADER_SIZE..length).unwrap_or_default();
                    match get_u16(messages, 4).map(i32::from) {
                        // Both messages have a status, which is a negative error number.
                        Some(libc::NLMSG_DONE | libc::NLMSG_ERROR) => match get_u32(body, 0) {
                            Some(status @ 1..) if family == libc::AF_INET => {
                                return Err(io::Error::from_raw_os_error(
                                    status.wrapping_neg() as i32
                                ));
                            }
                            _ => break 'dump,
                        },
                        _ => parse_connection(body).into_iter().for_each(&mut visit),
                    }
                    messages = messages.get(length.next_multiple_of(4)..).unwrap_or_default();
                }
            }
        }
        Ok(())
    }
}

/// Builds a netlink header and an `inet_diag_req_v2`.
fn build_request(family: u8) -> Vec<u8> {
    const REQUEST_SIZE: u32 = 72;
    const SOCK_DIAG_BY_FAMILY: u16 = 20;
    const STATE_MASK: u32 = 1 << ESTABLISHED_STATE | 1 << SYN_SENT_STATE | 1 << LISTEN_STATE;
    let flags = (libc::NLM_F_REQUEST | libc::NLM_F_DUMP) as u16;
    let fields: [&[u8]; 6] = [
        &REQUEST_SIZE.to_ne_bytes(),
        &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
        &flags.to_ne_bytes(),
        &[0; 8],
        &[family, libc::IPPROTO_TCP as u8, 1 << (INFO_ATTRIBUTE - 1), 0],
        &STATE_MASK.to_ne_bytes(),
    ];
    let mut request = fields.concat();
    request.resize(REQUEST_SIZE as usize, 0);
    request
}

fn parse_connection(message: &[u8]) -> Option<TcpInfo> {
    let mut attributes = message.get(MESSAGE_SIZE..)?;
    while get_u16(attributes, 2)? != INFO_ATTRIBUTE {
        attributes =
            attributes.get(usize::from(get_u16(attributes, 0)?).max(4).next_multiple_of(4)..)?;
    }
    // The offsets are those in `struct tcp_info` and `struct inet_diag_msg`.
    let info = attributes.get(4..usize::from(get_u16(attributes, 0)?))?;
    let address = match i32::from(message[0]) {
        libc::AF_INET => IpAddr::from(*message[24..].first_chunk::<4>()?),
        _ => IpAddr::from(*message[24..].first_chunk::<16>()?).to_canonical(),
    };
    Some(TcpInfo {
        inode: get_u32(message, 68)?.into(),
        is_listener: message[1] == LISTEN_STATE,
        is_connecting: message[1] == SYN_SENT_STATE,
        local_port: u16::from_be(get_u16(message, 4)?),
        remote: SocketAddr::new(address, u16::from_be(get_u16(message, 6)?)),
        has_unacknowledged_data: get_u32(info, 24)? > 0,
        sent_age_ms: get_u32(info, 44)?,
        received_age_ms: get_u32(info, 52)?,
        received_count: get_u32(info, 152)?,
        sent_count: get_u32(info, 156)?,
    })
}

fn get_u16(bytes: &[u8], offset: usize) -> Option<u16> {
    Some(u16::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?))
}

fn get_u32(bytes: &[u8], offset: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?))
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn a_listener_precedes_its_connections() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let _streams = (TcpStream::connect(address).unwrap(), listener.accept().unwrap());
        let mut sockets = Vec::new();

        let reader = TcpInfoReader::open(std::process::id()).unwrap();
        reader.visit_connections(|socket| sockets.push(socket)).unwrap();

        sockets.retain(|socket| socket.local_port == address.port());
        assert!(sockets[0].is_listener);
        assert!(sockets.iter().any(|socket| !socket.is_listener));
    }
}
