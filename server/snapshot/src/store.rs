//! Hashes a save's chunks, and compresses and writes those that are new. For a large save, two threads do that while
//! a third reads the files.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::File;
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{panic, thread};

use anyhow::{Context, Result};
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use zstd::bulk::Compressor;

use crate::blocks::{Frame, LEVEL};
use crate::catalog::Catalog;
use crate::chunker::{Batch, Chunker};
use crate::recipe::Recipe;
use crate::table::{Chunk, Hash, Place, Table, hash};

const THREADS: usize = 2;
const QUEUED_BATCHES: usize = 8;
const WRITEBACK_BYTES: u64 = 4 << 20;

/// Stores in `file` the chunks of what `fill` adds, except for those that the catalog has.
pub fn store(
    file: &File,
    catalog: &Catalog,
    on_threads: bool,
    will_be_synced: bool,
    fill: impl FnOnce(&mut Chunker) -> Result<()>,
) -> Result<(Table, Recipe)> {
    let store = Store {
        file,
        will_be_synced,
        catalog,
        written: Mutex::default(),
        places: Mutex::default(),
        spare: Mutex::default(),
    };
    let (sender, receiver) = mpsc::sync_channel(QUEUED_BATCHES);
    let receiver = Arc::new(Mutex::new(receiver));
    thread::scope(|scope| {
        let mut threads = Vec::new();
        for _ in 0..if on_threads { THREADS } else { 0 } {
            let receiver = receiver.clone();
            // If no thread can be started, the reading thread stores everything.
            threads.extend(thread::Builder::new().spawn_scoped(scope, || store.take_batches(receiver)).ok());
        }
        // Once the threads have failed, sending fails too.
        drop(receiver);
        let mut compressor = threads.is_empty().then(|| Compressor::new(LEVEL)).transpose()?;
        let mut sink = |mut batch: Batch| match &mut compressor {
            Some(compressor) => store.put(&mut batch, compressor).map(|()| batch),
            None => {
                sender.send(batch).ok().context("no thread is left to store it")?;
                Ok(lock(&store.spare).pop().unwrap_or_default())
            }
        };
        let mut chunker = Chunker::new(&mut sink);
        let filled = fill(&mut chunker).and_then(|()| chunker.finish());
        drop(sender);
        for thread in threads {
            thread.join().unwrap_or_else(|cause| panic::resume_unwind(cause))?;
        }
        filled
    })?;

    let mut batches = std::mem::take(&mut lock(&store.places).of_batches);
    batches.sort_unstable_by_key(|(number, _)| *number);
    let mut recipe = Recipe::default();
    for (source, place) in batches.into_iter().flat_map(|(_, places)| places) {
        recipe.push(source, place);
    }
    Ok((store.written.into_inner().unwrap_or_else(PoisonError::into_inner), recipe))
}

struct Store<'a> {
    file: &'a File,
    will_be_synced: bool,
    catalog: &'a Catalog,
    written: Mutex<Table>,
    places: Mutex<Places<'a>>,
    /// Batches that have been stored, whose buffers are used again.
    spare: Mutex<Vec<Batch>>,
}

/// The layer that has a chunk, or `None` for the new one, and the chunk's place there.
type Location<'a> = (Option<&'a str>, Place);

#[derive(Default)]
struct Places<'a> {
    of_new_chunks: HashMap<Hash, Place>,
    of_batches: Vec<(u32, Vec<Location<'a>>)>,
}

impl Store<'_> {
    fn take_batches(&self, receiver: Arc<Mutex<Receiver<Batch>>>) -> Result<()> {
        let mut compressor = Compressor::new(LEVEL)?;
        loop {
            let Ok(mut batch) = lock(&receiver).recv() else { return Ok(()) };
            self.put(&mut batch, &mut compressor)?;
            lock(&self.spare).push(batch);
        }
    }

    /// The batch's new chunks become the block of the same number.
    fn put(&self, batch: &mut Batch, compressor: &mut Compressor) -> Result<()> {
        let mut hashed = Vec::with_capacity(batch.ends.len() + batch.stored.len());
        let mut stored = batch.stored.iter().peekable();
        for (number, range) in batch.ranges().enumerate() {
            while let Some((_, hash)) = stored.next_if(|(after, _)| *after == number) {
                hashed.push((*hash, None));
            }
            hashed.push((hash(&batch.bytes[range.clone()]), Some(range)));
        }
        hashed.extend(stored.map(|(_, hash)| (*hash, None)));

        let mut chunks = Vec::new();
        let mut block_bytes = 0;
        let mut locations = Vec::with_capacity(hashed.len());
        let mut places = lock(&self.places);
        for (hash, range) in hashed {
            if let Some((source, place)) = self.catalog.find(&hash) {
                locations.push((Some(source), place));
                continue;
            }
            let range = range.context("the catalog lacks a chunk that was not read")?;
            let place = match places.of_new_chunks.entry(hash) {
                Entry::Occupied(known) => *known.get(),
                Entry::Vacant(new) => {
                    let place = Place { block: batch.number, start: block_bytes as u32, length: range.len() as u32 };
                    if range.start != block_bytes {
                        batch.bytes.copy_within(range, block_bytes);
                    }
                    block_bytes = place.range().end;
                    chunks.push(Chunk { place, hash });
                    *new.insert(place)
                }
            };
            locations.push((None, place));
        }
        places.of_batches.push((batch.number, locations));
        drop(places);

        if !chunks.is_empty() {
            let frame = Frame::compress(compressor, &batch.bytes[..block_bytes])?;
            let mut written = lock(&self.written);
            let start = written.end();
            frame.append(self.file, &mut written, batch.number, chunks)?;
            let end = written.end();
            drop(written);
            self.start_writeback(start, end);
        }
        Ok(())
    }

    /// Has the disk write each stretch of the file as it is completed, so that the final sync has little to wait for.
    fn start_writeback(&self, start: u64, end: u64) {
        if self.will_be_synced && start / WRITEBACK_BYTES < end / WRITEBACK_BYTES {
            let offset = start - start % WRITEBACK_BYTES;
            // Linux starts to write the dirty pages, and keeps them. This is only advice, so a failure does no harm.
            let _ =
                posix_fadvise(self.file, offset as _, WRITEBACK_BYTES as _, PosixFadviseAdvice::POSIX_FADV_DONTNEED);
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
