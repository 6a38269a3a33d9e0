//! Makes a confined run's sockets for it, so that it can use the machine's network but not pass for the server's user.
//!
//! - A TCP socket gets a mark that the run cannot remove. The server's API refuses connections that have it.
//! - A Unix stream socket is made in a network namespace of the run's own. Abstract names belong to that namespace, so
//!   the run cannot reach the session's X11 or D-Bus by them. Sockets with a path are not affected.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::path::PathBuf;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::{fs, thread};

use anyhow::Context;
use nix::errno::Errno;
use nix::libc::{self, c_int};
use nix::sched::{CloneFlags, unshare};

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

/// The arguments of `socket`.
#[derive(Clone, Copy)]
struct Request {
    family: c_int,
    type_and_flags: c_int,
    protocol: c_int,
}

impl Request {
    fn of(call: &Call) -> Self {
        let [family, type_and_flags, protocol, ..] = call.data.args.map(|argument| argument as c_int);
        Self { family, type_and_flags, protocol }
    }

    /// In the calling thread's network namespace.
    #[expect(unsafe_code)]
    fn make(self) -> nix::Result<OwnedFd> {
        // SAFETY: The call takes no pointers. nix's version takes only the values that it has names for.
        let descriptor = Errno::result(unsafe { libc::socket(self.family, self.type_and_flags, self.protocol) })?;
        // SAFETY: The kernel has just opened it, and nothing else knows of it.
        Ok(unsafe { OwnedFd::from_raw_fd(descriptor) })
    }
}

struct Server {
    listener: Listener,
    shared_network: PathBuf,
    private_network: PrivateNetwork,
}

impl Server {
    fn run(&self) -> ! {
        loop {
            match self.listener.receive() {
                Ok(call) => {
                    if let Err(error) = self.answer(&call) {
                        // A caller that a signal has interrupted needs no answer.
                        let _ = self.listener.fail(&call, error);
                    }
                }
                Err(Errno::EINTR | Errno::ENOENT) => {}
                // The sandbox ends with this process. Without a broker, the run could install a listener of its own.
                Err(_) => std::process::exit(1),
            }
        }
    }

    fn answer(&self, call: &Call) -> nix::Result<()> {
        // A program that has made a network namespace, as an agent's own sandbox does, must get its sockets there.
        if !self.is_on_shared_network(call) {
            return self.listener.allow(call);
        }
        let request = Request::of(call);
        let socket = match (request.family, request.protocol) {
            (libc::AF_UNIX, _) => self.private_network.make(request)?,
            (_, 0 | libc::IPPROTO_TCP) => {
                let socket = request.make()?;
                mark(&socket)?;
                socket
            }
            // For MPTCP and SMC the kernel makes further TCP sockets, which would not have the mark.
            _ => return Err(Errno::EPROTONOSUPPORT),
        };
        self.listener.return_file(call, socket, request.type_and_flags & libc::SOCK_CLOEXEC != 0)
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
    replies: Receiver<nix::Result<OwnedFd>>,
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

    fn make(&self, request: Request) -> nix::Result<OwnedFd> {
        self.requests.send(request).map_err(|_| Errno::ENOBUFS)?;
        self.replies.recv().map_err(|_| Errno::ENOBUFS)?
    }
}
