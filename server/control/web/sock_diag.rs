//! Asks the kernel about the other end of a local TCP connection. See sock_diag(7).

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::fd::AsRawFd;

use netlink_packet_core::{NLM_F_REQUEST, NetlinkHeader, NetlinkMessage, NetlinkPayload, Nla};
use netlink_packet_sock_diag::inet::{ExtensionFlags, InetRequest, InetResponse, SocketId, StateFlags};
use netlink_packet_sock_diag::{AF_INET, AF_INET6, IPPROTO_TCP, SockDiagMessage, TCP_LISTEN};
use nix::sys::socket::{AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, recv, send, socket};

/// The attribute with `struct inet_diag_sockopt`, from Linux 5.10 on.
const INET_DIAG_SOCKOPT: u16 = 22;
/// The bit of `recverr_rfc4884`, in that structure's second byte. A sandbox sets the option on all of a run's sockets.
const SANDBOX_MARK: u8 = 0b10;
const NO_COOKIE: [u8; 8] = [0xff; 8];

pub struct Socket {
    pub user: u32,
    pub is_from_sandbox: bool,
}

/// The open socket at `local` that is connected to `remote`, or that listens if the port of `remote` is 0.
/// The kernel answers during the `send`, so this does not block.
pub fn find_socket(local: SocketAddr, remote: SocketAddr) -> io::Result<Option<Socket>> {
    let request = InetRequest {
        family: if local.is_ipv4() { AF_INET } else { AF_INET6 },
        protocol: IPPROTO_TCP,
        extensions: ExtensionFlags::empty(),
        states: StateFlags::all(),
        socket_id: SocketId {
            source_address: local.ip(),
            source_port: local.port(),
            destination_address: remote.ip(),
            destination_port: remote.port(),
            interface_id: 0,
            cookie: NO_COOKIE,
        },
    };
    let found = match ask_kernel(request) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        found => found?,
    };
    // A closed socket has no inode and no true owner. With no exact match, the kernel may answer with a listener.
    if found.header.inode == 0 || (found.header.state == TCP_LISTEN) != (remote.port() == 0) {
        return Ok(None);
    }
    let is_from_sandbox = found.nlas.iter().filter(|attribute| attribute.kind() == INET_DIAG_SOCKOPT).any(has_mark);
    Ok(Some(Socket { user: found.header.uid, is_from_sandbox }))
}

fn has_mark(options: &impl Nla) -> bool {
    let mut bytes = vec![0; options.value_len()];
    options.emit_value(&mut bytes);
    bytes.get(1).is_some_and(|bits| bits & SANDBOX_MARK != 0)
}

fn ask_kernel(request: InetRequest) -> io::Result<Box<InetResponse>> {
    let mut header = NetlinkHeader::default();
    header.flags = NLM_F_REQUEST;
    let mut message = NetlinkMessage::new(header, SockDiagMessage::InetRequest(request).into());
    message.finalize();
    let mut bytes = vec![0; message.buffer_len()];
    message.serialize(&mut bytes);

    let kernel =
        socket(AddressFamily::Netlink, SockType::Datagram, SockFlag::SOCK_CLOEXEC, SockProtocol::NetlinkSockDiag)?;
    send(kernel.as_raw_fd(), &bytes, MsgFlags::empty())?;
    let mut reply = [0; 4096];
    let length = recv(kernel.as_raw_fd(), &mut reply, MsgFlags::MSG_DONTWAIT)?;

    match NetlinkMessage::deserialize(&reply[..length]).map_err(io::Error::other)?.payload {
        NetlinkPayload::InnerMessage(SockDiagMessage::InetResponse(response)) => Ok(response),
        NetlinkPayload::Error(error) => Err(error.to_io()),
        other => Err(io::Error::other(format!("sock_diag answered with {other:?}"))),
    }
}
