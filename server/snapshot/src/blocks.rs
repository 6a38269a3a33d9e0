//! Reads, checks and copies the compressed blocks in which a layer stores its chunks.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};
use zstd::bulk::{Compressor, Decompressor};

use crate::halves::in_halves;
use crate::report::Meter;
use crate::section::Section;
use crate::table::{Block, Chunk, Hash, MAX_BLOCK_BYTES, MAX_TABLE_BYTES, Place, Table, hash};

/// Against level 1, this saves about the time that hashing takes, for an eighth more room.
pub const LEVEL: i32 = -1;
const DAMAGED: &str = "a block is damaged";

/// A compressed block.
pub struct Frame {
    bytes: Vec<u8>,
    checksum: Hash,
}

impl Frame {
    pub fn compress(compressor: &mut Compressor, block: &[u8]) -> io::Result<Self> {
        let bytes = compressor.compress(block)?;
        Ok(Self { checksum: hash(&bytes), bytes })
    }

    /// `table` lists what `out` has so far.
    pub fn append(&self, mut out: &File, table: &mut Table, number: u32, chunks: Vec<Chunk>) -> io::Result<()> {
        out.write_all(&self.bytes)?;
        table.push(number, self.bytes.len() as u32, self.checksum, chunks);
        Ok(())
    }
}

/// The blocks of one layer.
pub struct Blocks {
    pub file: File,
    pub table: Table,
}

impl Blocks {
    pub fn of(file: File) -> Result<Self> {
        let table = Table::decode(&Section::Table.read(&file, MAX_TABLE_BYTES)?)?;
        Ok(Self { file, table })
    }

    fn frame(&self, block: &Block) -> Result<Frame> {
        let mut bytes = vec![0; block.length as usize];
        self.file.read_exact_at(&mut bytes, block.position)?;
        ensure!(hash(&bytes) == block.checksum, DAMAGED);
        Ok(Frame { bytes, checksum: block.checksum })
    }

    /// Replaces `out` with the uncompressed block, which has all of the block's chunks.
    pub fn read(&self, block: &Block, decompressor: &mut Decompressor, out: &mut Vec<u8>) -> Result<()> {
        out.clear();
        out.reserve_exact(MAX_BLOCK_BYTES);
        decompressor.decompress_to_buffer(&self.frame(block)?.bytes, out).context(DAMAGED)?;
        ensure!(block.chunks.last().is_none_or(|last| last.place.end() as usize <= out.len()), DAMAGED);
        Ok(())
    }

    /// Checks that these places hold chunks, and that the disk has not damaged them.
    pub fn check_places(&self, places: impl Iterator<Item = Place>, meter: &Meter) -> Result<()> {
        let mut numbers = HashSet::new();
        let mut blocks = Vec::new();
        for place in places {
            let block = self.table.block_with(place)?;
            if numbers.insert(block.number) {
                blocks.push(block);
            }
        }
        let check = |block: &&Block| self.frame(block).and_then(|_| meter.report_progress());
        in_halves(&blocks, |half| half.iter().try_for_each(check)).map(drop)
    }

    /// Checks that each chunk is what its hash says.
    pub fn check_hashes(&self) -> Result<()> {
        in_halves(self.table.blocks(), |half| self.check_hashes_in(half)).map(drop)
    }

    fn check_hashes_in(&self, blocks: &[Block]) -> Result<()> {
        let mut decompressor = Decompressor::new()?;
        let mut bytes = Vec::new();
        for block in blocks {
            self.read(block, &mut decompressor, &mut bytes)?;
            let is_true = |chunk: &Chunk| hash(&bytes[chunk.place.range()]) == chunk.hash;
            ensure!(block.chunks.iter().all(is_true), "a chunk does not match its hash");
        }
        Ok(())
    }

    /// Writes the kept chunks to an empty file, each at the place that it has here. Zeros stand in for the others.
    pub fn copy(&self, out: &File, is_kept: impl Fn(&Chunk) -> bool, meter: &Meter) -> Result<Table> {
        let mut table = Table::default();
        let mut compressor = Compressor::new(LEVEL)?;
        let mut decompressor = Decompressor::new()?;
        let mut bytes = Vec::new();
        for block in self.table.blocks() {
            let (kept, removed): (Vec<Chunk>, Vec<Chunk>) = block.chunks.iter().partition(|chunk| is_kept(chunk));
            if kept.is_empty() {
                continue;
            }
            let frame = if removed.is_empty() {
                self.frame(block)?
            } else {
                self.read(block, &mut decompressor, &mut bytes)?;
                for chunk in removed {
                    bytes[chunk.place.range()].fill(0);
                }
                Frame::compress(&mut compressor, &bytes)?
            };
            frame.append(out, &mut table, block.number, kept)?;
            meter.report_progress()?;
        }
        Ok(table)
    }
}
