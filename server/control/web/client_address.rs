//! The address from which a request came, for counting wrong passwords. It gives no rights, since it can be forged.

use std::net::{IpAddr, Ipv6Addr};

use axum::http::HeaderMap;

/// For IPv6 this is the /64 network, since one machine can use all of its addresses.
#[derive(Clone, Copy)]
pub struct ClientAddress(pub IpAddr);

impl ClientAddress {
    /// A peer on this machine or in a private network may be a proxy, which puts its client last in `X-Forwarded-For`.
    pub fn of(peer: IpAddr, headers: &HeaderMap) -> Self {
        let may_be_proxy = match peer.to_canonical() {
            IpAddr::V4(peer) => peer.is_loopback() || peer.is_private(),
            IpAddr::V6(peer) => peer.is_loopback() || peer.is_unique_local(),
        };
        let client = if may_be_proxy { forwarded_for(headers).unwrap_or(peer) } else { peer };
        Self(match client.to_canonical() {
            IpAddr::V6(client) => Ipv6Addr::from_bits(client.to_bits() & (u128::MAX << 64)).into(),
            client => client,
        })
    }
}

fn forwarded_for(headers: &HeaderMap) -> Option<IpAddr> {
    let line = headers.get_all("x-forwarded-for").iter().next_back()?.to_str().ok()?;
    line.rsplit(',').next()?.trim().parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address_of(peer: &str, forwarded: &str) -> String {
        let headers = HeaderMap::from_iter([("x-forwarded-for".parse().unwrap(), forwarded.parse().unwrap())]);
        ClientAddress::of(peer.parse().unwrap(), &headers).0.to_string()
    }

    #[test]
    fn only_a_nearby_peer_is_believed_and_only_about_its_own_client() {
        assert_eq!(address_of("::ffff:127.0.0.1", "192.0.2.1, 192.0.2.2"), "192.0.2.2");
        assert_eq!(address_of("172.17.0.1", "2001:db8:1:2:3:4:5:6"), "2001:db8:1:2::");
        assert_eq!(address_of("127.0.0.1", "unknown"), "127.0.0.1");
        assert_eq!(address_of("203.0.113.7", "192.0.2.1"), "203.0.113.7");
    }
}
