//! Finds the holes of a sparse file, which are neither read nor stored.

use std::fs::File;
use std::ops::Range;

use nix::errno::Errno;
use nix::sys::stat::FileStat;
use nix::unistd::{Whence, lseek};

use crate::archive::BLOCK;
use crate::index::Shape;

/// Past this many, the rest of a sparse file is stored with its holes filled.
pub const MAX_EXTENTS: usize = 1 << 20;
/// A file of this size is searched for holes even if it has all its blocks, which `fallocate` may only have reserved.
const LARGE_FILE_BYTES: u64 = 16 << 20;

pub fn shape_of(file: &File, stat: &FileStat) -> Shape {
    let size = stat.st_size as u64;
    let may_have_holes = stat.st_blocks < stat.st_size / BLOCK as i64 || size >= LARGE_FILE_BYTES;
    // A file system that compresses also uses few blocks.
    let sparse = if may_have_holes { extents(file, size).ok() } else { None };
    Shape { size, sparse: sparse.filter(|extents| extents.first() != Some(&(0..size))) }
}

fn extents(file: &File, size: u64) -> nix::Result<Box<[Range<u64>]>> {
    let seek = |from: u64, whence| match lseek(file, from as i64, whence) {
        Err(Errno::ENXIO) => Ok(None),
        position => position.map(|position| Some(position as u64)),
    };
    let mut extents = Vec::new();
    let mut end = 0;
    while end < size
        && let Some(data) = seek(end, Whence::SeekData)?.filter(|&data| data < size)
        && let Some(hole) = seek(data, Whence::SeekHole)?
    {
        // GNU tar reads each extent as whole blocks.
        let start = data - data % BLOCK;
        let hole = if extents.len() < MAX_EXTENTS { hole.max(data + 1) } else { size };
        end = hole.next_multiple_of(BLOCK).min(size);
        extents.push(start..end);
    }
    Ok(extents.into())
}
