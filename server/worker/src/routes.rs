//! Takes away a container's routes: to link-local addresses, where clouds serve their machines' credentials, and to the
//! server's own container.
//!
//! This needs `CAP_NET_ADMIN`, so control runs it in a second container, whose network namespace the run's then
//! joins. The run's container lacks that capability, and cannot undo it. The messages are those of rtnetlink(7).

use std::fs;
use std::io::{self, Write};
use std::net::Ipv4Addr;
use std::os::fd::AsRawFd;

use anyhow::Context;
use ipnet::Ipv4Net;
use nix::errno::Errno;
use nix::libc;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::socket::{AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, recv, send, socket};
use nix::unistd::{Uid, setuid};

pub const LINK_LOCAL: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(169, 254, 0, 0), 16);
const NOBODY: Uid = Uid::from_raw(65534);
const DNS_PORT: u16 = 53;
/// The routing table that only DNS queries use.
const DNS_TABLE: u8 = 53;

// From `linux/fib_rules.h`. The crate `libc` lacks them.
const FRA_DST: u16 = 1;
const FRA_IP_PROTO: u16 = 22;
const FRA_DPORT_RANGE: u16 = 24;
const FR_ACT_TO_TBL: u8 = 1;

/// Makes the `closed` subnets unreachable, except for the `open` addresses. It can be repeated.
///
/// It takes only IPv4 addresses, since the runs' network has no IPv6.
pub fn close_routes(closed: &[Ipv4Net], open: &[Ipv4Addr]) -> anyhow::Result<()> {
    let gateway = default_gateway(&fs::read_to_string("/proc/net/route")?);
    // These come first, so that a live run's connections to them do not break.
    if let Some(gateway) = gateway {
        for &address in open {
            add(libc::RTM_NEWROUTE, &route_through(gateway, address.into(), libc::RT_TABLE_MAIN))
                .with_context(|| format!("cannot keep the route to {address}"))?;
        }
    }
    for &subnet in closed {
        add(libc::RTM_NEWROUTE, &route(subnet, libc::RT_TABLE_MAIN, libc::RTN_UNREACHABLE))
            .with_context(|| format!("cannot add the route that closes {subnet}"))?;
    }
    if let Some(gateway) = gateway
        && closed.contains(&LINK_LOCAL)
    {
        keep_dns_open(gateway).context("cannot keep the route to link-local name servers")?;
    }
    Ok(())
}

/// Gives up all capabilities, says so in one line, and keeps the namespace until the container is stopped.
pub fn hold_namespace() -> anyhow::Result<()> {
    let terminate = SigSet::from(Signal::SIGTERM);
    terminate.thread_block()?;
    setuid(NOBODY).context("cannot give up the capability to change routes")?;
    writeln!(io::stdout(), "ready")?;
    terminate.wait()?;
    Ok(())
}

/// Several clouds have their name server there too, and Docker asks it from within the container's network.
fn keep_dns_open(gateway: Ipv4Addr) -> anyhow::Result<()> {
    if !has_rules_by_port(&fs::read_to_string("/proc/sys/kernel/osrelease")?) {
        return Ok(());
    }
    for protocol in [libc::IPPROTO_UDP, libc::IPPROTO_TCP] {
        match add(libc::RTM_NEWRULE, &dns_rule(protocol as u8)) {
            // This kernel has only one routing table.
            Err(Errno::EOPNOTSUPP | Errno::EAFNOSUPPORT) => return Ok(()),
            added => added?,
        }
    }
    Ok(add(libc::RTM_NEWROUTE, &route_through(gateway, LINK_LOCAL, DNS_TABLE))?)
}

fn default_gateway(routes: &str) -> Option<Ipv4Addr> {
    routes.lines().find_map(|line| match Vec::from_iter(line.split_whitespace())[..] {
        [_, "00000000", gateway, _, _, _, _, "00000000", ..] => {
            u32::from_str_radix(gateway, 16).ok().map(|number| Ipv4Addr::from(number.to_ne_bytes()))
        }
        _ => None,
    })
}

/// Linux before 4.17 ignores a rule's port, and would open every port.
fn has_rules_by_port(release: &str) -> bool {
    let mut numbers = release.split(|letter: char| !letter.is_ascii_digit()).map(|part| part.parse::<u32>().ok());
    (numbers.next().flatten(), numbers.next().flatten()) >= (Some(4), Some(17))
}

fn route_through(gateway: Ipv4Addr, destination: Ipv4Net, table: u8) -> Vec<u8> {
    let mut message = route(destination, table, libc::RTN_UNICAST);
    message.extend(attribute(libc::RTA_GATEWAY, &gateway.octets()));
    message
}

/// A `struct rtmsg`.
fn route(destination: Ipv4Net, table: u8, kind: u8) -> Vec<u8> {
    let source_length = 0;
    let type_of_service = 0;
    let mut message = vec![libc::AF_INET as u8, destination.prefix_len(), source_length, type_of_service];
    message.extend([table, libc::RTPROT_STATIC, libc::RT_SCOPE_UNIVERSE, kind]);
    message.extend(0_u32.to_ne_bytes());
    message.extend(attribute(libc::RTA_DST, &destination.network().octets()));
    message
}

/// A `struct fib_rule_hdr` that leads queries to [`DNS_TABLE`].
fn dns_rule(protocol: u8) -> Vec<u8> {
    let source_length = 0;
    let type_of_service = 0;
    let reserved = 0;
    let mut message = vec![libc::AF_INET as u8, LINK_LOCAL.prefix_len(), source_length, type_of_service];
    message.extend([DNS_TABLE, reserved, reserved, FR_ACT_TO_TBL]);
    message.extend(0_u32.to_ne_bytes());
    message.extend(attribute(FRA_DST, &LINK_LOCAL.network().octets()));
    message.extend(attribute(FRA_IP_PROTO, &[protocol]));
    message.extend(attribute(FRA_DPORT_RANGE, [DNS_PORT.to_ne_bytes(); 2].as_flattened()));
    message
}

/// A `struct rtattr`: its length and type, and then its value, padded to four bytes.
fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let length = 4 + value.len() as u16;
    let mut bytes = [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

/// A route that is there already counts as added.
fn add(kind: u16, message: &[u8]) -> nix::Result<()> {
    const HEADER_BYTES: usize = 16;
    let length = (HEADER_BYTES + message.len()) as u32;
    let flags = (libc::NLM_F_REQUEST | libc::NLM_F_ACK | libc::NLM_F_CREATE) as u16;
    // struct nlmsghdr: length, type, flags, sequence number and port
    let request = [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], message].concat();
    let kernel = socket(AddressFamily::Netlink, SockType::Raw, SockFlag::SOCK_CLOEXEC, SockProtocol::NetlinkRoute)?;
    send(kernel.as_raw_fd(), &request, MsgFlags::empty())?;

    // The header is followed by a struct nlmsgerr, which starts with 0 or a negative error number.
    let mut reply = [0; HEADER_BYTES + 4];
    recv(kernel.as_raw_fd(), &mut reply, MsgFlags::empty())?;
    let [.., a, b, c, d] = reply;
    match i32::from_ne_bytes([a, b, c, d]).wrapping_neg() {
        0 | libc::EEXIST => Ok(()),
        code => Err(Errno::from_raw(code)),
    }
}

#[cfg(test)]
mod tests {
    use super::has_rules_by_port;

    #[test]
    fn only_a_kernel_that_matches_ports_gets_the_rule_for_dns() {
        let releases = ["3.10.0-1160.el7", "4.9.0", "", "4.17.0", "5.4.0-generic\n", "6.1-rc1"];
        assert_eq!(releases.map(has_rules_by_port), [false, false, false, true, true, true]);
    }
}
