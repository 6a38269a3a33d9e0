//! Tells a run's connections from the others: by their address, or by asking the kernel who is at the other end.

use std::io;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::os::fd::AsRawFd;
use std::sync::Arc;

use anyhow::Context;
use axum::serve::Listener;
use ipnet::IpNet;
use nix::ifaddrs::getifaddrs;
use nix::libc;
use nix::sys::socket::{
    AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, SockaddrStorage, recv, send, socket,
};
use nix::unistd::geteuid;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::spawn_blocking;
use zeroshot_worker::{Holder, holder_of};

use crate::placement::{Isolation, Placement, is_behind_docker_engine, is_run_user};

#[derive(Clone, Debug)]
pub enum Peer {
    Allowed,
    Refused(&'static str),
}

pub struct PeerListener {
    listener: TcpListener,
    placement: Arc<dyn Placement>,
    refuses_neighbours: bool,
}

impl PeerListener {
    /// `is_for_loopback` says that the API needs no credential, and has no address but loopback.
    pub fn new(listener: TcpListener, placement: Arc<dyn Placement>, is_for_loopback: bool) -> anyhow::Result<Self> {
        if is_told_by_socket(placement.isolation()) {
            let address = listener.local_addr()?;
            find_socket(address, SocketAddr::new(address.ip(), 0))
                .and_then(|owner| owner.ok_or(io::ErrorKind::NotFound.into()))
                .context(
                    "this kernel does not tell who owns a socket (sock_diag), so runs could not be kept from the API",
                )?;
        }
        let refuses_neighbours = placement.is_published_on_loopback() || (is_for_loopback && is_behind_docker_engine());
        Ok(Self { listener, placement, refuses_neighbours })
    }

    /// To tell who the peer is can take a search of `/proc`, which must not hold up the next connection.
    pub async fn accept(&mut self) -> (TcpStream, impl Future<Output = Peer> + use<>) {
        let (stream, theirs) = Listener::accept(&mut self.listener).await;
        let _ = stream.set_nodelay(true);
        let (placement, ours) = (self.placement.clone(), stream.local_addr());
        let refuses_neighbours = self.refuses_neighbours;
        let peer = async move {
            match (placement.isolation(), ours) {
                _ if placement.has_address(theirs.ip().to_canonical()) => RUN,
                _ if refuses_neighbours && !is_on_own_subnet(theirs.ip().to_canonical()) => NEIGHBOUR,
                (Isolation::User, Ok(ours)) => identify(theirs, ours, by_user),
                (Isolation::Sandbox, Ok(ours)) => {
                    spawn_blocking(move || identify(theirs, ours, by_process)).await.unwrap_or(UNKNOWN)
                }
                (isolation, _) if is_told_by_socket(isolation) => UNKNOWN,
                _ => Peer::Allowed,
            }
        };
        (stream, peer)
    }
}

const RUN: Peer = Peer::Refused("a run's own processes may not use the server's API");
const UNKNOWN: Peer = Peer::Refused(
    "the server cannot tell who on this machine made the connection, as while a run has a process that hides its own",
);
const NEIGHBOUR: Peer =
    Peer::Refused("this server's port is for its own machine; come through an SSH tunnel or a proxy on that machine");

/// The host's connections to a published port come from a container's gateway. Before Engine 28, a machine on the
/// host's network reaches a port that is published on loopback too, and keeps its own address.
fn is_on_own_subnet(address: IpAddr) -> bool {
    let ip_of = |socket: SockaddrStorage| match address {
        IpAddr::V4(_) => socket.as_sockaddr_in().map(|socket| IpAddr::from(socket.ip())),
        IpAddr::V6(_) => socket.as_sockaddr_in6().map(|socket| IpAddr::from(socket.ip())),
    };
    // A network can be attached at any time. The kernel answers from its memory, so this does not wait.
    let interfaces = getifaddrs().into_iter().flatten();
    let mut subnets = interfaces.filter_map(|own| IpNet::with_netmask(ip_of(own.address?)?, ip_of(own.netmask?)?).ok());
    subnets.any(|subnet| subnet.contains(&address))
}

fn is_told_by_socket(isolation: Isolation) -> bool {
    matches!(isolation, Isolation::User | Isolation::Sandbox)
}

struct Socket {
    user: u32,
    inode: u32,
}

fn by_user(socket: Socket) -> Peer {
    if is_run_user(socket.user) { RUN } else { Peer::Allowed }
}

fn by_process(socket: Socket) -> Peer {
    if socket.user != geteuid().as_raw() {
        return Peer::Allowed;
    }
    match holder_of(socket.inode.into()) {
        Holder::Run => RUN,
        Holder::Other => Peer::Allowed,
        Holder::Unknown => UNKNOWN,
    }
}

fn identify(theirs: SocketAddr, ours: SocketAddr, judge: fn(Socket) -> Peer) -> Peer {
    let [theirs, ours] = [theirs, ours].map(|mut address| {
        address.set_ip(address.ip().to_canonical());
        address
    });
    let mut any_port = theirs;
    any_port.set_port(0);
    // Only an address of another machine cannot be bound here.
    let is_remote = || UdpSocket::bind(any_port).is_err_and(|error| error.kind() == io::ErrorKind::AddrNotAvailable);
    match find_socket(theirs, ours) {
        Ok(Some(socket)) => judge(socket),
        Ok(None) if is_remote() => Peer::Allowed,
        // A program could send its request and close its socket before we look.
        Ok(None) | Err(_) => UNKNOWN,
    }
}

/// The open TCP socket at `local` that is connected to `remote`, by the protocol of sock_diag(7).
/// The kernel answers within the call that asks, so this does not wait.
fn find_socket(local: SocketAddr, remote: SocketAddr) -> io::Result<Option<Socket>> {
    const SOCK_DIAG_BY_FAMILY: u16 = 20;
    const TCP_LISTEN: u8 = 10;
    let octets = |address: SocketAddr| match address.ip() {
        IpAddr::V4(ip) => [&ip.octets()[..], &[0; 12]].concat(),
        IpAddr::V6(ip) => ip.octets().to_vec(),
    };
    let family = if local.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
    let request = [
        // struct nlmsghdr: length, type, flags, sequence number and port
        &72_u32.to_ne_bytes()[..],
        &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
        &(libc::NLM_F_REQUEST as u16).to_ne_bytes(),
        &[0; 8],
        // struct inet_diag_req_v2: family, protocol, no extensions, any state
        &[family as u8, libc::IPPROTO_TCP as u8, 0, 0],
        &[0xff; 4],
        // struct inet_diag_sockid: ports, addresses, any interface, no cookie
        &local.port().to_be_bytes(),
        &remote.port().to_be_bytes(),
        &octets(local),
        &octets(remote),
        &[0; 4],
        &[0xff; 8],
    ]
    .concat();
    let kernel =
        socket(AddressFamily::Netlink, SockType::Datagram, SockFlag::SOCK_CLOEXEC, SockProtocol::NetlinkSockDiag)?;
    send(kernel.as_raw_fd(), &request, MsgFlags::empty())?;
    let mut reply = [0; 512];
    recv(kernel.as_raw_fd(), &mut reply, MsgFlags::MSG_DONTWAIT)?;

    let word = |at: usize| u32::from_ne_bytes([reply[at], reply[at + 1], reply[at + 2], reply[at + 3]]);
    if u16::from_ne_bytes([reply[4], reply[5]]) != SOCK_DIAG_BY_FAMILY {
        let code = (word(16) as i32).wrapping_neg();
        return if code == libc::ENOENT { Ok(None) } else { Err(io::Error::from_raw_os_error(code)) };
    }
    // struct inet_diag_msg. A closed socket has no inode and no true owner; with no match, a listener may stand in.
    let (state, user, inode) = (reply[17], word(80), word(84));
    Ok((inode != 0 && (state == TCP_LISTEN) == (remote.port() == 0)).then_some(Socket { user, inode }))
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn knows_the_owner_of_an_open_connection_and_refuses_a_closed_one() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let ours = listener.local_addr().unwrap();
        let client = TcpStream::connect(ours).unwrap();
        let (_accepted, theirs) = listener.accept().unwrap();
        assert_eq!(find_socket(theirs, ours).unwrap().unwrap().user, geteuid().as_raw());
        assert!(matches!(identify(theirs, ours, by_process), Peer::Allowed));
        drop(client);
        assert!(matches!(identify(theirs, ours, by_user), Peer::Refused(_)));
    }
}
