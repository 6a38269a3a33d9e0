//! Reads a layer's contents: the bytes to which the offsets in manifests refer.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use zstd::Decoder;
use zstd::bulk::Decompressor;

use crate::blocks::Blocks;
use crate::index::Shape;
use crate::layers::{BUFFER_BYTES, Layers, cannot_read, open_blocks, open_manifest};
use crate::manifest::Format;
use crate::recipe::{Piece, Recipe};
use crate::report::Meter;

/// Files that are stored in two layers alternate between their blocks, and equal files go back to an earlier one.
const CACHED_BLOCKS: usize = 16;

/// One pass over the contents. What was read is known to be intact only once `verify` has passed.
pub struct Contents<'a> {
    path: &'a Path,
    stream: Stream,
    position: u64,
    meter: &'a Meter<'a>,
}

enum Stream {
    Archive(BufReader<Decoder<'static, BufReader<File>>>),
    Chunks(ChunkReader),
}

impl<'a> Contents<'a> {
    /// Opens every file now, since the reading may be done with the file rights of a tree's owner.
    pub fn open(layers: &Layers, path: &'a Path, meter: &'a Meter) -> Result<Self> {
        let open = || {
            anyhow::Ok(match open_manifest(path)?.format {
                Format::Archive => {
                    let decoder = Decoder::new(File::open(path)?)?.single_frame();
                    Stream::Archive(BufReader::with_capacity(BUFFER_BYTES, decoder))
                }
                Format::Chunks => Stream::Chunks(ChunkReader::open(layers, path)?),
            })
        };
        Ok(Self { path, stream: open().with_context(|| cannot_read(path))?, position: 0, meter })
    }

    /// Calls `take` with each piece of the file stored at `offset`, and the piece's position in that file.
    pub fn read(
        &mut self,
        offset: u64,
        shape: &Shape,
        mut take: impl FnMut(&[u8], u64) -> io::Result<()>,
    ) -> Result<()> {
        let gap = offset.checked_sub(self.position).context("its files overlap");
        self.skip(gap.with_context(|| cannot_read(self.path))?)?;
        for extent in shape.extents() {
            let mut place = extent.start;
            self.advance(extent.end - extent.start, |piece| {
                take(piece, place)?;
                place += piece.len() as u64;
                Ok(piece.len())
            })?;
        }
        Ok(())
    }

    /// Reads an archive on to the checksum at its end. A block is checked before any of it is used.
    pub fn verify(mut self) -> Result<()> {
        let Stream::Archive(archive) = &mut self.stream else { return Ok(()) };
        while let length @ 1.. = archive.fill_buf().with_context(|| cannot_read(self.path))?.len() {
            archive.consume(length);
            self.meter.report_progress()?;
        }
        Ok(())
    }

    fn skip(&mut self, length: u64) -> Result<()> {
        let Stream::Chunks(chunks) = &mut self.stream else { return self.advance(length, |_| Ok(0)) };
        chunks.consume(length);
        self.position += length;
        Ok(())
    }

    /// `take` says how many of the bytes count as progress.
    fn advance(&mut self, mut length: u64, mut take: impl FnMut(&[u8]) -> io::Result<usize>) -> Result<()> {
        while length > 0 {
            let ready = match &mut self.stream {
                Stream::Archive(archive) => archive.fill_buf().with_context(|| cannot_read(self.path))?,
                Stream::Chunks(chunks) => chunks.ready()?,
            };
            ensure!(!ready.is_empty(), "{}: it ends within a file", cannot_read(self.path));
            let piece = length.min(ready.len().min(BUFFER_BYTES) as u64);
            self.meter.count_bytes(take(&ready[..piece as usize])?)?;
            match &mut self.stream {
                Stream::Archive(archive) => archive.consume(piece as usize),
                Stream::Chunks(chunks) => chunks.consume(piece),
            }
            self.position += piece;
            length -= piece;
        }
        Ok(())
    }
}

/// Follows a recipe.
struct ChunkReader {
    recipe: Recipe,
    /// The layer itself, and then its sources.
    sources: Vec<(PathBuf, Blocks)>,
    next_piece: usize,
    /// How much of that piece has been consumed.
    consumed: u32,
    decompressor: Decompressor<'static>,
    /// Uncompressed blocks by their source and number, the last used first.
    cache: VecDeque<((u32, u32), Vec<u8>)>,
}

impl ChunkReader {
    fn open(layers: &Layers, path: &Path) -> Result<Self> {
        let own = Blocks::of(File::open(path)?)?;
        let recipe = Recipe::read(&own.file)?;
        let mut sources = vec![(path.to_owned(), own)];
        for name in recipe.sources() {
            let path = layers.source_path(name)?;
            let blocks = open_blocks(&path)?;
            sources.push((path, blocks));
        }
        Ok(Self { recipe, sources, next_piece: 0, consumed: 0, decompressor: Decompressor::new()?, cache: [].into() })
    }

    /// The next bytes. There are none at the end.
    fn ready(&mut self) -> Result<&[u8]> {
        let Some(&Piece { source, place }) = self.recipe.pieces().get(self.next_piece) else { return Ok(&[]) };
        let (path, blocks) = &self.sources[source as usize];
        let block = blocks.table.block_with(place).with_context(|| cannot_read(path))?;
        let key = (source, place.block);
        let cached = self.cache.iter().position(|(cached, _)| *cached == key);
        let entry = match cached.and_then(|index| self.cache.remove(index)) {
            Some(entry) => entry,
            None => {
                let (_, mut bytes) = self.cache.remove(CACHED_BLOCKS - 1).unwrap_or_default();
                blocks.read(block, &mut self.decompressor, &mut bytes).with_context(|| cannot_read(path))?;
                (key, bytes)
            }
        };
        self.cache.push_front(entry);
        Ok(&self.cache[0].1[place.range()][self.consumed as usize..])
    }

    /// Reads nothing.
    fn consume(&mut self, mut length: u64) {
        while let Some(piece) = self.recipe.pieces().get(self.next_piece) {
            let rest = u64::from(piece.place.length - self.consumed);
            if length < rest {
                self.consumed += length as u32;
                return;
            }
            length -= rest;
            self.next_piece += 1;
            self.consumed = 0;
        }
    }
}
