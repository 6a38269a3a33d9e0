//! Writes an archive into a response's body, and limits how many downloads are open.

use std::io::{self, BufWriter, Write};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::{Duration, Instant};

use anyhow::Context;
use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, watch};
use tokio::time::timeout;
use tokio_util::bytes::Bytes;
use tokio_util::sync::CancellationToken;

const CHUNK_BYTES: usize = 128 << 10;
/// Each download holds a thread, and a list of the workspace's files.
const MAX_OPEN: usize = 64;
/// A download that is not being read is aborted after this long, or after [`MIN_STALL`] if its slot is needed.
const MAX_STALL: Duration = Duration::from_secs(120);
const MIN_STALL: Duration = Duration::from_secs(1);
const EVICTION_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq)]
pub enum ArchiveFormat {
    Tar,
    TarGz,
}

/// The archives that are being sent.
pub struct BodyWriters {
    slots: Arc<Semaphore>,
    readers: Mutex<Vec<Weak<Reader>>>,
}

impl BodyWriters {
    pub fn new() -> Self {
        Self { slots: Arc::new(Semaphore::new(MAX_OPEN)), readers: Mutex::default() }
    }

    /// Waits only for downloads that are being read. The permit is to be held while the archive is written.
    pub async fn open(&self) -> anyhow::Result<(BodyWriter, mpsc::Receiver<Bytes>, OwnedSemaphorePermit)> {
        let mut acquiring = std::pin::pin!(self.slots.clone().acquire_owned());
        let slot = loop {
            match timeout(EVICTION_INTERVAL, &mut acquiring).await {
                Ok(slot) => break slot.context("the server is stopping")?,
                Err(_) => self.evict_longest_stalled(),
            }
        };
        let (writer, receiver) = BodyWriter::new();
        let mut readers = self.readers.lock().unwrap_or_else(PoisonError::into_inner);
        readers.retain(|reader| reader.strong_count() > 0);
        readers.push(Arc::downgrade(&writer.reader));
        Ok((writer, receiver, slot))
    }

    fn evict_longest_stalled(&self) {
        let readers = self.readers.lock().unwrap_or_else(PoisonError::into_inner);
        let open = readers.iter().filter_map(Weak::upgrade).filter(|reader| !reader.evicted.is_cancelled());
        let stalled = open.filter(|reader| reader.stalled_for() >= MIN_STALL);
        if let Some(reader) = stalled.max_by_key(|reader| reader.stalled_for()) {
            reader.evicted.cancel();
        }
    }
}

#[derive(Default)]
struct Reader {
    /// Set while a chunk waits for the client.
    stalled_since: watch::Sender<Option<Instant>>,
    evicted: CancellationToken,
}

impl Reader {
    fn stalled_for(&self) -> Duration {
        self.stalled_since.borrow().map_or(Duration::ZERO, |since| since.elapsed())
    }
}

pub struct BodyWriter {
    chunks: mpsc::Sender<Bytes>,
    reader: Arc<Reader>,
}

impl BodyWriter {
    pub fn new() -> (Self, mpsc::Receiver<Bytes>) {
        let (chunks, receiver) = mpsc::channel(2);
        (Self { chunks, reader: Arc::default() }, receiver)
    }

    pub async fn send(&self, bytes: Bytes) -> io::Result<()> {
        self.reader.stalled_since.send_replace(Some(Instant::now()));
        let sent = self.reader.evicted.run_until_cancelled(self.chunks.send_timeout(bytes, MAX_STALL)).await;
        self.reader.stalled_since.send_replace(None);
        if !matches!(sent, Some(Ok(()))) {
            // Writers flush as they are dropped, and must not wait again for each layer of buffers.
            self.reader.evicted.cancel();
            return Err(io::Error::other("the client stopped reading"));
        }
        Ok(())
    }

    /// Runs `write` on a thread that may block.
    pub async fn fill(
        self,
        write: impl FnOnce(&mut BufWriter<Self>) -> anyhow::Result<()> + Send + 'static,
    ) -> anyhow::Result<()> {
        let mut out = BufWriter::with_capacity(CHUNK_BYTES, self);
        let writing = tokio::task::spawn_blocking(move || {
            write(&mut out)?;
            Ok(out.flush()?)
        });
        writing.await?
    }
}

impl Write for BodyWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Handle::current().block_on(self.send(Bytes::copy_from_slice(bytes)))?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_download_takes_the_slot_of_one_that_is_not_being_read() {
        let writers = BodyWriters::new();
        let mut tasks = tokio::task::JoinSet::new();
        let mut unread = Vec::new();
        for _ in 0..MAX_OPEN {
            let (writer, receiver, slot) = writers.open().await.unwrap();
            unread.push(receiver);
            tasks.spawn(async move {
                while writer.send(Bytes::new()).await.is_ok() {}
                drop(slot);
            });
        }

        let (writer, mut receiver, _slot) = timeout(MAX_STALL / 2, writers.open()).await.unwrap().unwrap();

        writer.send(Bytes::from("chunk")).await.unwrap();
        assert_eq!(receiver.recv().await.unwrap(), "chunk");
        tasks.join_next().await.unwrap().unwrap();
        assert!(unread.iter().any(|receiver| !receiver.is_closed()), "only as many go as are needed");
    }
}
