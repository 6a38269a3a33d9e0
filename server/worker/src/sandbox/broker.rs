//! Makes a confined run's sockets for it, so that it can use the machine's network but not pass for the server's user.
//!
//! - A TCP socket gets a mark that the run cannot remove. The server's API refuses connections that have it.
//! - A Unix socket is made in a network namespace of the run's own. Abstract names belong to that namespace, so the
//!   run cannot reach the session's X11 or D-Bus by them. Sockets with a path are not affected.

use std::io::IoSlice;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::path::PathBuf;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::{fs, thread};

use anyhow::Context;
use nix::errno::Errno;
use nix::libc::{self, c_int};
use nix::sched::{CloneFlags, unshare};
use nix::sys::uio::{RemoteIoVec, process_vm_writev};
use nix::unistd::Pid;

use super::seccomp::{Call, Listener};

/// `IP_RECVERR_RFC4884`. The option does nothing on a TCP socket, and sock_diag(7) reports it to anyone.
pub const MARK: c_int = 26;

/// The broker's threads, which wait for a [`Listener`]. They stay outside the sandbox and its filter.
pub struct Broker(SyncSender<Listener>);

impl Broker {
    /// The process must be in the run's user namespace. Both threads are idle when this returns.
    pub fn start() -> anyhow::Result<Self> {
        let shared_network = fs::read_link("/proc/self/ns/net").context("cannot read the network namespace")?;
        let private_network = PrivateNetwork::start()?;
        let (sender, receiver) = sync_channel(0);
        let (started, has_started) = sync_channel(0);
        thread::Builder::new().spawn(move || {
            if started.send(()).is_ok()
                && let Ok(listener) = receiver.recv()
            {
                Server { listener, shared_network, private_network }.run();
            }
        })?;
        has_started.recv()?;
        Ok(Self(sender))
    }

    pub fn serve(self, listener: Listener) -> anyhow::Result<()> {
        self.0.send(listener).ok().context("the socket broker has stopped")
    }
}

/// The arguments of `socket` or `socketpair`.
#[derive(Clone, Copy)]
struct Request {
    family: c_int,
    type_and_flags: c_int,
    protocol: c_int,
    is_pair: bool,
}

#[derive(Debug, PartialEq)]
enum Decision {
    Allow,
    MakeMarked,
    MakePrivate,
    Refuse(Errno),
}

impl Request {
    fn of(call: &Call) -> Self {
        Self {
            family: call.data.args[0] as c_int,
            type_and_flags: call.data.args[1] as c_int,
            protocol: call.data.args[2] as c_int,
            is_pair: libc::c_long::from(call.data.nr) == libc::SYS_socketpair,
        }
    }

    fn decide(self, is_on_shared_network: impl FnOnce() -> bool) -> Decision {
        let kind = self.type_and_flags & !(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK);
        let decision = match (self.family, kind) {
            // Such a pair is connected for good. A pair of datagram sockets can send to any address.
            (libc::AF_UNIX, libc::SOCK_STREAM | libc::SOCK_SEQPACKET) if self.is_pair => return Decision::Allow,
            (libc::AF_UNIX, _) => Decision::MakePrivate,
            (libc::AF_INET | libc::AF_INET6, libc::SOCK_STREAM) if !self.is_pair => match self.protocol {
                0 | libc::IPPROTO_TCP => Decision::MakeMarked,
                // For MPTCP and SMC the kernel makes further TCP sockets, which would not have the mark.
                _ => Decision::Refuse(Errno::EPROTONOSUPPORT),
            },
            (libc::AF_INET | libc::AF_INET6 | libc::AF_NETLINK | libc::AF_PACKET, _) => return Decision::Allow,
            _ => return Decision::Refuse(Errno::EAFNOSUPPORT),
        };
        // A program that has made a network namespace, as an agent's own sandbox does, must get its sockets there.
        if is_on_shared_network() { decision } else { Decision::Allow }
    }

    /// In the calling thread's network namespace.
    #[expect(unsafe_code)]
    fn make(self) -> nix::Result<Vec<OwnedFd>> {
        let descriptors = if self.is_pair {
            let mut pair = [0; 2];
            // SAFETY: The array has room for the two descriptors.
            let outcome =
                unsafe { libc::socketpair(self.family, self.type_and_flags, self.protocol, pair.as_mut_ptr()) };
            Errno::result(outcome)?;
            pair.to_vec()
        } else {
            // SAFETY: The call takes no pointers. nix's version takes only the values that it has names for.
            vec![Errno::result(unsafe { libc::socket(self.family, self.type_and_flags, self.protocol) })?]
        };
        // SAFETY: The kernel has just opened these, and nothing else knows of them.
        Ok(descriptors.into_iter().map(|descriptor| unsafe { OwnedFd::from_raw_fd(descriptor) }).collect())
    }
}

struct Server {
    listener: Listener,
    shared_network: PathBuf,
    private_network: PrivateNetwork,
}

impl Server {
    /// If this returns, the listener closes, and the run can make no more sockets.
    fn run(&self) {
        loop {
            match self.listener.receive() {
                Ok(call) => {
                    if let Err(error) = self.answer(&call) {
                        // A caller that a signal has interrupted needs no answer.
                        let _ = self.listener.fail(&call, error);
                    }
                }
                Err(Errno::EINTR | Errno::ENOENT) => {}
                Err(_) => return,
            }
        }
    }

    fn answer(&self, call: &Call) -> nix::Result<()> {
        let request = Request::of(call);
        let sockets = match request.decide(|| self.is_on_shared_network(call)) {
            Decision::Allow => return self.listener.allow(call),
            Decision::Refuse(error) => return Err(error),
            Decision::MakePrivate => self.private_network.make(request)?,
            Decision::MakeMarked => {
                let sockets = request.make()?;
                sockets.iter().try_for_each(mark)?;
                sockets
            }
        };

        let close_on_exec = request.type_and_flags & libc::SOCK_CLOEXEC != 0;
        if let [socket] = &sockets[..] {
            return self.listener.return_file(call, socket.as_fd(), close_on_exec);
        }
        let mut numbers = Vec::new();
        for socket in &sockets {
            numbers.extend(self.listener.add_file(call, socket.as_fd(), close_on_exec)?.to_ne_bytes());
        }
        let array = RemoteIoVec { base: call.data.args[3] as usize, len: numbers.len() };
        process_vm_writev(Pid::from_raw(call.pid as i32), &[IoSlice::new(&numbers)], &[array])?;
        self.listener.succeed(call)
    }

    /// A thread whose namespace cannot be read counts as on it.
    fn is_on_shared_network(&self, call: &Call) -> bool {
        !fs::read_link(format!("/proc/{}/ns/net", call.pid)).is_ok_and(|network| network != self.shared_network)
    }
}

#[expect(unsafe_code)]
fn mark(socket: &OwnedFd) -> nix::Result<()> {
    let on: c_int = 1;
    let length = size_of_val(&on) as libc::socklen_t;
    // SAFETY: The pointer and the length are those of `on`.
    let outcome = unsafe { libc::setsockopt(socket.as_raw_fd(), libc::SOL_IP, MARK, (&raw const on).cast(), length) };
    Errno::result(outcome)?;
    Ok(())
}

/// A thread in an empty network namespace, which makes sockets there.
struct PrivateNetwork {
    requests: SyncSender<Request>,
    replies: Receiver<nix::Result<Vec<OwnedFd>>>,
}

impl PrivateNetwork {
    fn start() -> anyhow::Result<Self> {
        let (requests, incoming) = sync_channel::<Request>(1);
        let (outgoing, replies) = sync_channel(1);
        let (entered, has_entered) = sync_channel(1);
        thread::Builder::new().spawn(move || {
            entered.send(unshare(CloneFlags::CLONE_NEWNET)).ok()?;
            incoming.iter().try_for_each(|request| outgoing.send(request.make())).ok()
        })?;
        has_entered.recv()?.context("cannot make a network namespace")?;
        Ok(Self { requests, replies })
    }

    fn make(&self, request: Request) -> nix::Result<Vec<OwnedFd>> {
        self.requests.send(request).map_err(|_| Errno::ENOBUFS)?;
        self.replies.recv().map_err(|_| Errno::ENOBUFS)?
    }
}
