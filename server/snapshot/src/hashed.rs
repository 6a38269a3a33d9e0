//! Hashes a tree's files ahead of its first save, which then need not read those whose chunks are stored already.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;

use anyhow::{Context, Result};
use nix::fcntl::OFlag;
use nix::sys::stat::{FileStat, SFlag};

use crate::Tree;
use crate::access::{as_owner, kind};
use crate::chunker::{Batch, Chunker};
use crate::cursor::Cursor;
use crate::holes::shape_of;
use crate::index::Index;
use crate::layers::BUFFER_BYTES;
use crate::mapping::is_in_memory;
use crate::report::{Meter, ProgressCallback, Skips};
use crate::scan::scan;
use crate::section::{Fields, put_counted};
use crate::stamp::{Stamp, Tick, ctime};
use crate::table::{Hash, hash};

/// What a file keeps when it is moved, or given to another user: its device, inode, size and modification time.
type Identity = [[u8; 8]; 4];

fn identity_of(stat: &FileStat) -> Identity {
    let Stamp { inode, size, mtime, .. } = Stamp::of(stat);
    [stat.st_dev.to_le_bytes(), inode.to_le_bytes(), size.to_le_bytes(), mtime.to_le_bytes()]
}

/// Returns what [`HashedFiles::unchanged_until_now`] takes. Nothing else may be using the tree.
pub fn hash_files(tree: &Tree, on_progress: ProgressCallback) -> Result<Vec<u8>> {
    let meter = Meter::new(on_progress);
    as_owner(tree, || {
        let found = scan(tree, &Index::default(), &[], &meter, &Skips::default())?;
        let mut cursor = Cursor::new(tree)?;
        let mut buffer = vec![0; BUFFER_BYTES];
        let mut out = Vec::new();
        for leaf in found.leaves {
            let (folder, name) = cursor.locate(&leaf.path)?;
            let stat = folder.stat_child(name)?;
            if kind(&stat) != SFlag::S_IFREG {
                continue;
            }
            // A save has its own ways with files that are unreadable, have holes, or can change unnoticed.
            let Ok(file) = folder.open(name, OFlag::O_RDONLY) else { continue };
            if shape_of(&file, &stat).sparse.is_some() || is_in_memory(&file)? {
                continue;
            }
            let hashes =
                hash_chunks(file, &mut buffer, &meter).with_context(|| format!("cannot read {}", leaf.path))?;
            out.extend(identity_of(&stat).as_flattened());
            put_counted(&mut out, hashes.as_flattened());
        }
        Ok(out)
    })
}

fn hash_chunks(mut file: File, buffer: &mut [u8], meter: &Meter) -> Result<Vec<Hash>> {
    let mut hashes = Vec::new();
    let mut sink = |batch: Batch| {
        hashes.extend(batch.ranges().map(|range| hash(&batch.bytes[range])));
        Ok(batch)
    };
    let mut chunker = Chunker::new(&mut sink);
    while let length @ 1.. = file.read(buffer)? {
        chunker.add(&buffer[..length])?;
        meter.count_bytes(length)?;
    }
    chunker.end_leaf()?;
    chunker.finish()?;
    Ok(hashes)
}

/// The hashes of some files' chunks.
pub struct HashedFiles {
    chunks: HashMap<Identity, Box<[Hash]>>,
    /// A file that has changed from this tick on may no longer have those chunks.
    valid_before: Tick,
}

/// A file that still has the contents that were hashed.
pub(crate) struct HashedFile<'a> {
    pub stat: FileStat,
    pub chunks: &'a [Hash],
}

impl HashedFiles {
    /// The caller vouches that no file has been written since [`hash_files`] returned `bytes`.
    pub fn unchanged_until_now(bytes: &[u8]) -> Result<Self> {
        let start = Tick::now()?;
        let mut chunks = HashMap::new();
        let mut fields = Fields(bytes);
        while !fields.is_empty() {
            let identity = [fields.array()?, fields.array()?, fields.array()?, fields.array()?];
            chunks.insert(identity, fields.counted()?.as_chunks().0.into());
        }
        if Tick::now()? == start {
            Tick::await_next()?;
        }
        Ok(Self { chunks, valid_before: Tick::now()? })
    }

    pub(crate) fn find(&self, stat: &FileStat) -> Option<HashedFile<'_>> {
        let chunks = self.chunks.get(&identity_of(stat))?;
        self.valid_before.is_past(ctime(stat)).then_some(HashedFile { stat: *stat, chunks })
    }
}
