//! A program's output. Nothing waits for the end of the stream: a service that the program left running may hold it
//! open.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};

use nix::fcntl::{FcntlArg, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use tokio::net::unix::pipe::Receiver;

const CHUNK_BYTES: usize = 64 << 10;

pub struct Pipe(Receiver);

impl Pipe {
    /// Also returns the end that the program writes to.
    pub fn new() -> io::Result<(Self, OwnedFd)> {
        let (reader, writer) = io::pipe()?;
        Ok((Self(Receiver::from_owned_fd(reader.into())?), writer.into()))
    }

    /// The next bytes. After the last ones it waits for ever. Safe to cancel.
    pub async fn read(&self) -> Vec<u8> {
        // A program that never pauses must not keep the worker from its other work.
        tokio::task::coop::consume_budget().await;
        while self.0.readable().await.is_ok() {
            let mut bytes = Vec::with_capacity(CHUNK_BYTES);
            match self.0.try_read_buf(&mut bytes) {
                Ok(1..) => return bytes,
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Ok(0) | Err(_) => break,
            }
        }
        std::future::pending().await
    }

    /// All that has been written and not yet read. Once a program has exited, that includes its last output.
    pub fn rest(&self) -> Vec<u8> {
        let capacity = fcntl(&self.0, FcntlArg::F_GETPIPE_SZ).map_or(CHUNK_BYTES, |bytes| bytes as usize);
        let mut bytes = vec![0; capacity];
        // Asks the kernel, since the runtime may not have noticed yet that there is something to read.
        let length = nix::unistd::read(&self.0, &mut bytes).unwrap_or(0);
        bytes.truncate(length);
        bytes
    }

    /// Whether no program can write to it any more.
    pub fn is_closed(&self) -> bool {
        let mut watched = [PollFd::new(self.0.as_fd(), PollFlags::POLLHUP)];
        poll(&mut watched, PollTimeout::ZERO) == Ok(1)
    }
}
