//! The list of the blocks that a layer stores, and of the chunks in each.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};

use crate::section::{Fields, put_numbers};

/// Enough for 26 million chunks.
pub const MAX_TABLE_BYTES: usize = 1 << 30;
/// The limit for a block, both compressed and not.
pub const MAX_BLOCK_BYTES: usize = 1 << 20;
/// What a chunk takes in an encoded table.
pub const CHUNK_ENTRY_BYTES: u64 = 40;

/// BLAKE3.
pub type Hash = [u8; 32];

pub fn hash(bytes: &[u8]) -> Hash {
    blake3::hash(bytes).into()
}

/// One chunk, or several in a row, in an uncompressed block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Place {
    pub block: u32,
    pub start: u32,
    pub length: u32,
}

impl Place {
    pub fn end(self) -> u32 {
        self.start.saturating_add(self.length)
    }

    pub fn range(self) -> std::ops::Range<usize> {
        self.start as usize..self.end() as usize
    }
}

#[derive(Clone, Copy)]
pub struct Chunk {
    pub place: Place,
    pub hash: Hash,
}

pub struct Block {
    pub number: u32,
    /// Where its zstd frame is in the file.
    pub position: u64,
    pub length: u32,
    /// Of the frame.
    pub checksum: Hash,
    /// In order. Where there is a gap, a chunk has been removed.
    pub chunks: Vec<Chunk>,
}

/// Its blocks lie one after another, from the file's start.
#[derive(Default)]
pub struct Table {
    blocks: Vec<Block>,
    /// From a block's number to its index in `blocks`.
    indexes: BTreeMap<u32, usize>,
}

impl Table {
    pub fn push(&mut self, number: u32, length: u32, checksum: Hash, chunks: Vec<Chunk>) {
        let position = self.end();
        self.indexes.insert(number, self.blocks.len());
        self.blocks.push(Block { number, position, length, checksum, chunks });
    }

    /// Where in the file the last block ends.
    pub fn end(&self) -> u64 {
        self.blocks.last().map_or(0, |last| last.position + u64::from(last.length))
    }

    pub fn blocks(&self) -> &[Block] {
        &self.blocks
    }

    pub fn block(&self, number: u32) -> Option<&Block> {
        self.indexes.get(&number).map(|&index| &self.blocks[index])
    }

    pub fn chunks(&self) -> impl Iterator<Item = &Chunk> {
        self.blocks.iter().flat_map(|block| &block.chunks)
    }

    /// Before compression.
    pub fn bytes(&self) -> u64 {
        self.chunks().map(|chunk| u64::from(chunk.place.length)).sum()
    }

    /// The chunks that lie wholly in `place`.
    pub fn chunks_in(&self, place: Place) -> &[Chunk] {
        let chunks = self.block(place.block).map_or(&[][..], |block| &block.chunks);
        let chunks = &chunks[chunks.partition_point(|chunk| chunk.place.start < place.start)..];
        &chunks[..chunks.partition_point(|chunk| chunk.place.end() <= place.end())]
    }

    /// Fails unless whole chunks fill `place`.
    pub fn block_with(&self, place: Place) -> Result<&Block> {
        let filled: u32 = self.chunks_in(place).iter().map(|chunk| chunk.place.length).sum();
        self.block(place.block).filter(|_| filled == place.length).context("it lacks a chunk that is needed")
    }

    pub fn encode(&self) -> Result<Vec<u8>> {
        let mut out = Vec::new();
        for block in &self.blocks {
            put_numbers(&mut out, [block.number, block.length, block.chunks.len() as u32]);
            out.extend(block.checksum);
            for chunk in &block.chunks {
                put_numbers(&mut out, [chunk.place.start, chunk.place.length]);
                out.extend(chunk.hash);
            }
        }
        out.extend(hash(&out));
        ensure!(out.len() <= MAX_TABLE_BYTES, "it has too many chunks for one layer");
        Ok(out)
    }

    /// Trusts nothing: the chunks that it gives do not overlap, and lie within the limit for a block.
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let intact = bytes.split_last_chunk().filter(|(entries, checksum)| hash(entries) == **checksum);
        let mut fields = Fields(intact.context("its table of chunks is damaged")?.0);
        let mut table = Self::default();
        while !fields.is_empty() {
            let number = fields.number()?;
            let length = fields.number()?;
            let count = fields.number()?;
            let checksum = fields.array()?;
            ensure!(length as usize <= MAX_BLOCK_BYTES, "a block is too large");
            ensure!(table.block(number).is_none(), "two blocks have the same number");
            let mut chunks = Vec::new();
            let mut previous_end = 0;
            for _ in 0..count {
                let place = Place { block: number, start: fields.number()?, length: fields.number()? };
                let is_in_order = previous_end <= place.start && place.length > 0;
                ensure!(is_in_order && place.end() as usize <= MAX_BLOCK_BYTES, "a chunk is out of place");
                previous_end = place.end();
                chunks.push(Chunk { place, hash: fields.array()? });
            }
            table.push(number, length, checksum, chunks);
        }
        Ok(table)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn place(start: u32, length: u32) -> Place {
        Place { block: 7, start, length }
    }

    fn table_of(places: &[Place]) -> Result<Table> {
        let mut table = Table::default();
        table.push(7, 100, [0; 32], places.iter().map(|&place| Chunk { place, hash: [0; 32] }).collect());
        Table::decode(&table.encode()?)
    }

    #[test]
    fn only_whole_chunks_without_a_gap_fill_a_place() {
        let table = table_of(&[place(0, 10), place(10, 5), place(20, 5)]).unwrap();
        for filled in [place(0, 10), place(0, 15), place(20, 5)] {
            assert!(table.block_with(filled).is_ok(), "{filled:?}");
        }
        let elsewhere = Place { block: 8, ..place(0, 10) };
        for unfilled in [place(0, 9), place(1, 14), place(10, 15), place(20, u32::MAX), elsewhere] {
            assert!(table.block_with(unfilled).is_err(), "{unfilled:?}");
        }
    }

    #[test]
    fn chunks_that_overlap_or_pass_the_limit_are_refused() {
        assert!(table_of(&[place(0, 10), place(9, 5)]).is_err());
        assert!(table_of(&[place(0, 0)]).is_err());
        assert!(table_of(&[place(u32::MAX, 2)]).is_err());
    }
}
