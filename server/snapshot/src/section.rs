//! The sections at the end of a layer. Each is a frame of the kind that zstd skips, and ends in its own length, so that
//! it can be found from the file's end.

use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};

/// The numbers are those of the frames. A layer of format 1 has only a manifest.
#[derive(Clone, Copy, PartialEq)]
pub enum Section {
    Table = 0x184D_2A52,
    Recipe = 0x184D_2A51,
    Manifest = 0x184D_2A50,
}

impl Section {
    pub fn write(self, mut out: impl Write, payload: &[u8]) -> io::Result<()> {
        let length = u32::try_from(payload.len() + size_of::<u32>()).map_err(io::Error::other)?.to_le_bytes();
        out.write_all(&[&(self as u32).to_le_bytes()[..], &length, payload, &length].concat())
    }

    /// Where in the file the payload is.
    pub fn find(self, file: &File) -> Result<Range<u64>> {
        let end = match self {
            Self::Manifest => file.metadata()?.len(),
            Self::Recipe => Self::Manifest.find(file)?.start - HEADER_BYTES,
            Self::Table => Self::Recipe.find(file)?.start - HEADER_BYTES,
        };
        self.find_before(file, end).context("it is cut short or damaged")
    }

    fn find_before(self, file: &File, end: u64) -> Result<Range<u64>> {
        let number_at = |position| {
            let mut bytes = [0; 4];
            file.read_exact_at(&mut bytes, position).map(|()| u32::from_le_bytes(bytes))
        };
        let payload_end = end.checked_sub(4).context(MISSING)?;
        let length = number_at(payload_end)?;
        let header = end.checked_sub(u64::from(length) + HEADER_BYTES).context(MISSING)?;
        ensure!(length >= 4 && number_at(header)? == self as u32 && number_at(header + 4)? == length, MISSING);
        Ok(header + HEADER_BYTES..payload_end)
    }

    pub fn read(self, file: &File, max_bytes: usize) -> Result<Vec<u8>> {
        let range = self.find(file)?;
        ensure!(range.end - range.start <= max_bytes as u64, "one of its sections is too large");
        let mut payload = vec![0; (range.end - range.start) as usize];
        file.read_exact_at(&mut payload, range.start)?;
        Ok(payload)
    }
}

const HEADER_BYTES: u64 = 8;
const MISSING: &str = "a section is missing";

/// Takes little-endian fields from the start of some bytes.
pub struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (field, rest) = self.0.split_first_chunk().context("a field is cut short")?;
        self.0 = rest;
        Ok(*field)
    }

    pub fn number(&mut self) -> Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    /// Bytes that follow their length.
    pub fn counted(&mut self) -> Result<&'a [u8]> {
        let length = self.number()? as usize;
        self.0.split_off(..length).context("a field is cut short")
    }
}

pub fn put_numbers<const N: usize>(out: &mut Vec<u8>, numbers: [u32; N]) {
    for number in numbers {
        out.extend(number.to_le_bytes());
    }
}

/// For at most 4 GiB.
pub fn put_counted(out: &mut Vec<u8>, bytes: &[u8]) {
    put_numbers(out, [bytes.len() as u32]);
    out.extend(bytes);
}
