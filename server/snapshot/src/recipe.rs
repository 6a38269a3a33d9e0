//! Says from which chunks, in which layers, a layer's contents are put together.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;

use anyhow::{Context, Result, ensure};

use crate::layers::compress;
use crate::section::{Fields, Section, put_counted, put_numbers};
use crate::table::Place;

/// Enough for 16 million pieces.
const MAX_BYTES: usize = 256 << 20;
/// A reader holds each source open.
pub const MAX_SOURCES: usize = 512;

#[derive(Clone, Copy)]
pub struct Piece {
    /// 0 for the layer itself. Its sources count from 1.
    pub source: u32,
    pub place: Place,
}

#[derive(Default)]
pub struct Recipe {
    /// The other layers whose chunks it uses.
    sources: Vec<String>,
    numbers: HashMap<String, u32>,
    pieces: Vec<Piece>,
}

impl Recipe {
    pub fn sources(&self) -> &[String] {
        &self.sources
    }

    pub fn pieces(&self) -> &[Piece] {
        &self.pieces
    }

    /// `None` for the layer itself.
    pub fn source_of(&self, piece: &Piece) -> Option<&str> {
        Some(&self.sources[piece.source.checked_sub(1)? as usize])
    }

    pub fn places_in(&self, source: Option<&str>) -> impl Iterator<Item = Place> {
        let number = source.map_or(Some(0), |name| self.numbers.get(name).copied());
        self.pieces.iter().filter(move |piece| Some(piece.source) == number).map(|piece| piece.place)
    }

    pub fn push(&mut self, source: Option<&str>, place: Place) {
        let source = source.map_or(0, |name| self.number_of(name));
        match self.pieces.last_mut() {
            Some(last) if (last.source, last.place.block, last.place.end()) == (source, place.block, place.start) => {
                last.place.length += place.length;
            }
            _ => self.pieces.push(Piece { source, place }),
        }
    }

    fn number_of(&mut self, name: &str) -> u32 {
        if let Some(&number) = self.numbers.get(name) {
            return number;
        }
        self.sources.push(name.to_owned());
        self.numbers.insert(name.to_owned(), self.sources.len() as u32);
        self.sources.len() as u32
    }

    pub fn encode(&self) -> Result<Vec<u8>> {
        let mut out = Vec::new();
        put_numbers(&mut out, [self.sources.len() as u32]);
        for name in &self.sources {
            put_counted(&mut out, name.as_bytes());
        }
        for Piece { source, place } in &self.pieces {
            put_numbers(&mut out, [*source, place.block, place.start, place.length]);
        }
        ensure!(out.len() <= MAX_BYTES && self.sources.len() <= MAX_SOURCES, "it has too many pieces for one layer");
        Ok(compress(&out)?)
    }

    pub fn read(layer: &File) -> Result<Self> {
        let frame = Section::Recipe.read(layer, MAX_BYTES)?;
        let mut bytes = Vec::new();
        zstd::Decoder::with_buffer(&frame[..])?.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() <= MAX_BYTES, "its recipe is too large");
        Self::decode(&bytes).context("its recipe is malformed")
    }

    fn decode(bytes: &[u8]) -> Result<Self> {
        let mut fields = Fields(bytes);
        let mut recipe = Self::default();
        let count = fields.number()?;
        ensure!(count as usize <= MAX_SOURCES, "it has too many sources");
        for number in 1..=count {
            ensure!(recipe.number_of(str::from_utf8(fields.counted()?)?) == number, "it names a source twice");
        }
        while !fields.is_empty() {
            let source = fields.number()?;
            let place = Place { block: fields.number()?, start: fields.number()?, length: fields.number()? };
            ensure!(source <= count && place.length > 0, "a piece is empty or has no source");
            recipe.pieces.push(Piece { source, place });
        }
        Ok(recipe)
    }
}
