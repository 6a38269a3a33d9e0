//! Cuts a layer's contents into chunks. Where a chunk ends depends on its bytes and not on its offset, so a change in a
//! large file alters only the chunks around it.

use std::ops::Range;

use anyhow::Result;
use fastcdc::v2020::FastCDC;

use crate::table::Hash;

// With other sizes, new chunks would not match those that are stored.
const MIN_CHUNK_BYTES: usize = 16 << 10;
pub const AVERAGE_CHUNK_BYTES: usize = 32 << 10;
const MAX_CHUNK_BYTES: usize = 128 << 10;

/// A batch's new chunks are compressed together. A reader must decompress them all to get one.
const BATCH_BYTES: usize = 256 << 10;

/// Consecutive chunks of the contents.
#[derive(Default)]
pub struct Batch {
    pub number: u32,
    pub bytes: Vec<u8>,
    /// Where each chunk ends in `bytes`.
    pub ends: Vec<usize>,
    /// Further chunks, which the catalog has. Each comes after so many of those in `bytes`.
    pub stored: Vec<(usize, Hash)>,
}

impl Batch {
    /// Where each chunk is in `bytes`.
    pub fn ranges(&self) -> impl Iterator<Item = Range<usize>> {
        let starts = [0].into_iter().chain(self.ends.iter().copied());
        starts.zip(&self.ends).map(|(start, &end)| start..end)
    }
}

/// Takes a batch, and gives any batch back for its buffers.
pub type BatchSink<'a> = &'a mut (dyn FnMut(Batch) -> Result<Batch> + Send);

pub struct Chunker<'a> {
    sink: BatchSink<'a>,
    /// Its bytes go on past its last chunk.
    batch: Batch,
    rest: Vec<u8>,
    position: u64,
    leaf_start: u64,
}

impl<'a> Chunker<'a> {
    pub fn new(sink: BatchSink<'a>) -> Self {
        Self { sink, batch: Batch::default(), rest: Vec::new(), position: 0, leaf_start: 0 }
    }

    /// The offset in the contents of the next byte.
    pub fn position(&self) -> u64 {
        self.position
    }

    /// Takes up to [`crate::layers::BUFFER_BYTES`] of the current leaf.
    pub fn add(&mut self, bytes: &[u8]) -> Result<()> {
        self.batch.bytes.extend_from_slice(bytes);
        self.position += bytes.len() as u64;
        self.cut_while_at_least(MAX_CHUNK_BYTES)
    }

    /// Takes a chunk that the catalog has. A leaf has either only these, or only bytes.
    pub fn add_stored(&mut self, hash: Hash, length: u32) {
        self.batch.stored.push((self.batch.ends.len(), hash));
        self.position += u64::from(length);
    }

    /// No chunk spans two leaves, so a file has the same chunks beside any neighbours.
    pub fn end_leaf(&mut self) -> Result<()> {
        // Leaves with the same offset are hard links, so one without bytes must take an offset too.
        if self.position == self.leaf_start {
            self.add(&[0])?;
        }
        self.leaf_start = self.position;
        self.cut_while_at_least(1)
    }

    pub fn finish(mut self) -> Result<()> {
        if self.batch.ends.is_empty() && self.batch.stored.is_empty() { Ok(()) } else { self.send() }
    }

    fn cut_while_at_least(&mut self, uncut_bytes: usize) -> Result<()> {
        let mut start = self.last_end();
        while self.batch.bytes.len() - start >= uncut_bytes {
            let uncut = &self.batch.bytes[start..];
            let cutter = FastCDC::new(uncut, MIN_CHUNK_BYTES, AVERAGE_CHUNK_BYTES, MAX_CHUNK_BYTES);
            start += cutter.cut(0, uncut.len()).1;
            self.batch.ends.push(start);
        }
        if start >= BATCH_BYTES { self.send() } else { Ok(()) }
    }

    fn last_end(&self) -> usize {
        self.batch.ends.last().copied().unwrap_or(0)
    }

    fn send(&mut self) -> Result<()> {
        let end = self.last_end();
        self.rest.clear();
        self.rest.extend_from_slice(&self.batch.bytes[end..]);
        let number = self.batch.number + 1;
        self.batch = (self.sink)(std::mem::take(&mut self.batch))?;
        self.batch.number = number;
        self.batch.ends.clear();
        self.batch.stored.clear();
        self.batch.bytes.clear();
        self.batch.bytes.extend_from_slice(&self.rest);
        Ok(())
    }
}
