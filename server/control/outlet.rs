//! Where an archive is written, on its way to a client.

use std::io::{self, BufWriter, Write};
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio_util::bytes::Bytes;

const CHUNK_BYTES: usize = 128 << 10;
/// A download holds one of a few turns, so one that is not being read is given up.
const READER_PATIENCE: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, PartialEq)]
pub enum Packing {
    Tar,
    TarGz,
}

pub struct Outlet(mpsc::Sender<Bytes>);

impl Outlet {
    pub fn new() -> (Self, mpsc::Receiver<Bytes>) {
        let (sender, receiver) = mpsc::channel(2);
        (Self(sender), receiver)
    }

    pub async fn send(&self, bytes: Bytes) -> io::Result<()> {
        self.0.send_timeout(bytes, READER_PATIENCE).await.map_err(|_| io::Error::other("the client stopped reading"))
    }

    /// For code that blocks.
    pub async fn fill(
        self,
        write: impl FnOnce(&mut BufWriter<Self>) -> anyhow::Result<()> + Send + 'static,
    ) -> anyhow::Result<()> {
        let mut out = BufWriter::with_capacity(CHUNK_BYTES, self);
        tokio::task::spawn_blocking(move || write(&mut out).and_then(|()| Ok(out.flush()?))).await?
    }
}

impl Write for Outlet {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Handle::current().block_on(self.send(Bytes::copy_from_slice(bytes))).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
