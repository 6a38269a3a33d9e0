//! Tells a run's connections from all others: by their address, or by asking the kernel who owns the peer's socket.

use std::io;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::sync::Arc;

use anyhow::Context;
use axum::serve::Listener;
use ipnet::IpNet;
use nix::ifaddrs::getifaddrs;
use nix::sys::socket::{SockFlag, SockaddrStorage, accept4};
use tokio::net::{TcpListener, TcpStream};

use super::sock_diag::find_socket;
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
    /// The last answer of [`Placement::close_routes_to`].
    late_closures: u64,
}

impl PeerListener {
    /// `is_for_loopback` means that the API needs no credential, and has no address but loopback.
    pub fn new(listener: TcpListener, placement: Arc<dyn Placement>, is_for_loopback: bool) -> anyhow::Result<Self> {
        if needs_socket_lookup(placement.isolation()) {
            let address = listener.local_addr()?;
            find_socket(address, SocketAddr::new(address.ip(), 0))
                .and_then(|owner| owner.ok_or(io::ErrorKind::NotFound.into()))
                .context(
                    "this kernel does not tell who owns a socket (sock_diag), so runs could not be kept from the API",
                )?;
        }
        let refuses_neighbours = placement.is_published_on_loopback() || (is_for_loopback && is_behind_docker_engine());
        Ok(Self { listener, placement, refuses_neighbours, late_closures: 0 })
    }

    pub async fn accept(&mut self) -> (TcpStream, Peer) {
        loop {
            let (stream, remote) = Listener::accept(&mut self.listener).await;
            let _ = stream.set_nodelay(true);
            let Ok(local) = stream.local_addr() else { return (stream, UNKNOWN) };
            match self.placement.close_routes_to(local.ip().to_canonical()).await {
                Ok(count) if count == self.late_closures => return (stream, self.peer_of(remote, local)),
                Ok(count) => {
                    self.late_closures = count;
                    self.drop_pending_connections();
                }
                Err(error) => {
                    tracing::warn!("cannot close the runs' routes to {}: {error:#}", local.ip());
                    return (stream, UNKNOWN);
                }
            }
        }
    }

    /// It asks the kernel, since the runtime may not have heard of the newest.
    fn drop_pending_connections(&self) {
        while let Ok(connection) = accept4(&self.listener, SockFlag::SOCK_CLOEXEC) {
            drop(connection);
        }
    }

    fn peer_of(&self, remote: SocketAddr, local: SocketAddr) -> Peer {
        let address = remote.ip().to_canonical();
        let isolation = self.placement.isolation();
        if self.placement.has_address(address) {
            RUN
        } else if self.refuses_neighbours && !is_on_own_subnet(address) {
            NEIGHBOUR
        } else if needs_socket_lookup(isolation) {
            identify(remote, local, isolation)
        } else {
            Peer::Allowed
        }
    }
}

const RUN: Peer = Peer::Refused("a run's own processes may not use the server's API");
const UNKNOWN: Peer = Peer::Refused("the server cannot tell who on this machine made the connection");
const NEIGHBOUR: Peer =
    Peer::Refused("this server's port is for its own machine; come through an SSH tunnel or a proxy on that machine");

/// The host's connections to a published port come from a container's gateway. Before Engine 28, a machine on the
/// host's network reaches a port that is published on loopback too, and keeps its own address.
fn is_on_own_subnet(address: IpAddr) -> bool {
    let ip_of = |socket: SockaddrStorage| match address {
        IpAddr::V4(_) => socket.as_sockaddr_in().map(|socket| IpAddr::from(socket.ip())),
        IpAddr::V6(_) => socket.as_sockaddr_in6().map(|socket| IpAddr::from(socket.ip())),
    };
    // A network can be attached at any time. The kernel answers from its memory, so this does not block.
    let interfaces = getifaddrs().into_iter().flatten();
    let mut subnets = interfaces.filter_map(|own| IpNet::with_netmask(ip_of(own.address?)?, ip_of(own.netmask?)?).ok());
    subnets.any(|subnet| subnet.contains(&address))
}

fn needs_socket_lookup(isolation: Isolation) -> bool {
    matches!(isolation, Isolation::User | Isolation::Sandbox)
}

fn identify(remote: SocketAddr, local: SocketAddr, isolation: Isolation) -> Peer {
    let [remote, local] = [remote, local].map(|mut address| {
        address.set_ip(address.ip().to_canonical());
        address
    });
    let mut any_port = remote;
    any_port.set_port(0);
    // Only an address of another machine cannot be bound here.
    let is_remote = || UdpSocket::bind(any_port).is_err_and(|error| error.kind() == io::ErrorKind::AddrNotAvailable);
    match find_socket(remote, local) {
        Ok(Some(socket)) if socket.is_from_sandbox => RUN,
        Ok(Some(socket)) if matches!(isolation, Isolation::User) && is_run_user(socket.user) => RUN,
        Ok(Some(_)) => Peer::Allowed,
        Ok(None) if is_remote() => Peer::Allowed,
        // A program could send its request and close its socket before we look.
        Ok(None) | Err(_) => UNKNOWN,
    }
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use nix::unistd::geteuid;

    use super::*;

    #[test]
    fn knows_the_owner_of_an_open_connection_and_refuses_a_closed_one() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let local = listener.local_addr().unwrap();
        let client = TcpStream::connect(local).unwrap();
        let (_accepted, remote) = listener.accept().unwrap();
        assert_eq!(find_socket(remote, local).unwrap().unwrap().user, geteuid().as_raw());
        assert!(matches!(identify(remote, local, Isolation::Sandbox), Peer::Allowed));
        drop(client);
        assert!(matches!(identify(remote, local, Isolation::User), Peer::Refused(_)));
    }
}
