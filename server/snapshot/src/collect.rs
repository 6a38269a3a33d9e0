//! Frees the room of a pool's chunks that no chain uses any more.
//!
//! A pool's layer whose chain has been removed is an orphan. It is rewritten with only the chunks that are in use, or
//! removed if none is. Each of those is one step under the pool's lock, so a kill at any moment loses nothing.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use nix::fcntl::{FallocateFlags, fallocate};
use nix::sys::statvfs::statvfs;

use crate::blocks::Blocks;
use crate::draft::Draft;
use crate::layers::{cannot_read, compress, layer_in, open_blocks, remove_drafts};
use crate::manifest;
use crate::pool::{Access, Lock, Pool};
use crate::recipe::Recipe;
use crate::report::Meter;
use crate::table::{Block, Place, Table};

impl Pool {
    /// `chains` is the folder that holds the folder of each of the pool's chains. Any process may call this, at any
    /// time. An orphan that cannot be rewritten does not keep the others from being.
    pub fn collect(&self, chains: &Path) -> Result<()> {
        let collecting = || {
            if self.orphans(chains)?.is_empty() {
                return Ok(());
            }
            let _collection = self.lock_for_collection()?;
            remove_drafts(self.folder())?;
            Collection::start(self, chains)?.finish()
        };
        collecting().with_context(|| format!("cannot free the unused chunks in {}", self.folder().display()))
    }

    /// The size of the layers that only the pool still has.
    pub fn orphaned_bytes(&self, chains: &Path) -> Result<u64> {
        Ok(self.orphans(chains)?.iter().filter_map(|(_, path)| path.metadata().ok()).map(|file| file.len()).sum())
    }

    /// Without the lock, these include any layer that is being published.
    fn orphans(&self, chains: &Path) -> Result<Vec<(String, PathBuf)>> {
        let mut orphans = Vec::new();
        for (name, path) in self.layers()? {
            if is_orphan(&name, chains)? {
                orphans.push((name, path));
            }
        }
        Ok(orphans)
    }
}

/// The number of a file's links would not tell, since a copy of a storage may have lost them.
fn is_orphan(name: &str, chains: &Path) -> Result<bool> {
    let Some((chain, layer)) = Pool::origin_of(name) else { return Ok(false) };
    let path = layer_in(&chains.join(chain), layer)?;
    Ok(!path.try_exists().with_context(|| cannot_read(&path))?)
}

struct Collection<'a> {
    pool: &'a Pool,
    chains: &'a Path,
    /// For each orphan, the places that layers use.
    used: HashMap<String, HashSet<Place>>,
    /// The layers whose recipes are in `used`, and the orphans.
    seen: HashSet<String>,
}

impl<'a> Collection<'a> {
    fn start(pool: &'a Pool, chains: &'a Path) -> Result<Self> {
        let lock = pool.lock(Access::Exclusive, &Meter::silent())?;
        let orphans = pool.orphans(chains)?;
        let layers = pool.layers()?;
        drop(lock);
        let used: HashMap<_, _> = orphans.into_iter().map(|(name, _)| (name, HashSet::new())).collect();
        let mut collection = Self { pool, chains, seen: used.keys().cloned().collect(), used };
        // Most recipes are read now, while saves can go on.
        collection.note_uses(layers)?;
        Ok(collection)
    }

    /// While the lock is held, `used` is complete.
    fn lock(&mut self) -> Result<Lock> {
        let lock = self.pool.lock(Access::Exclusive, &Meter::silent())?;
        self.note_uses(self.pool.layers()?)?;
        Ok(lock)
    }

    /// Fails for a recipe that cannot be read, since that might use anything.
    fn note_uses(&mut self, layers: Vec<(String, PathBuf)>) -> Result<()> {
        for (name, path) in layers {
            if self.seen.contains(&name) || is_orphan(&name, self.chains)? {
                continue;
            }
            let recipe = File::open(&path).map_err(Into::into).and_then(|file| Recipe::read(&file));
            let recipe = recipe.with_context(|| cannot_read(&path))?;
            for piece in recipe.pieces() {
                if let Some(used) = recipe.source_of(piece).and_then(|source| self.used.get_mut(source)) {
                    used.insert(piece.place);
                }
            }
            self.seen.insert(name);
        }
        Ok(())
    }

    fn finish(mut self) -> Result<()> {
        // Removals come first, since they make room for the rewrites.
        let lock = self.lock()?;
        for (name, _) in self.used.extract_if(|_, used| used.is_empty()) {
            fs::remove_file(layer_in(self.pool.folder(), &name)?)?;
        }
        drop(lock);
        let mut outcome = Ok(());
        for name in Vec::from_iter(self.used.keys().cloned()) {
            outcome = outcome.and(self.shrink(&name).with_context(|| format!("cannot rewrite {name}")));
        }
        outcome
    }

    /// The places of an orphan's single chunks that are in use.
    fn used_chunks(&self, name: &str, table: &Table) -> HashSet<Place> {
        let places = self.used.get(name).into_iter().flatten();
        places.flat_map(|&place| table.chunks_in(place)).map(|chunk| chunk.place).collect()
    }

    fn shrink(&mut self, name: &str) -> Result<()> {
        let path = layer_in(self.pool.folder(), name)?;
        let blocks = open_blocks(&path)?;
        // An orphan that has not been rewritten yet has its recipe, and the names of its chain's files.
        let was_rewritten = Recipe::read(&blocks.file).is_ok_and(|recipe| recipe.pieces().is_empty());
        loop {
            let kept = self.used_chunks(name, &blocks.table);
            if was_rewritten && kept.len() == blocks.table.chunks().count() {
                return Ok(());
            }
            if !has_room_for(&path, &blocks.table, &kept)? {
                self.punch_unused_blocks(name, &path, &blocks)?;
                if !has_room_for(&path, &blocks.table, &kept)? {
                    bail!("the disk has too little room");
                }
            }
            let mut draft = Draft::create(&path)?;
            let table = blocks.copy(&draft.file, |chunk| kept.contains(&chunk.place), &Meter::silent())?;
            let mut manifest = manifest::Writer::new(Vec::new());
            manifest.head(None)?;
            draft.write_sections(&table, &Recipe::default(), &compress(&manifest.out)?)?;
            draft.sync()?;

            // A layer that was published meanwhile may use more. Each further pass keeps more, so the loop ends.
            let _lock = self.lock()?;
            if self.used_chunks(name, &blocks.table).len() == kept.len() {
                return Ok(draft.rename(&path)?);
            }
        }
    }

    /// Frees room without taking any. The table still lists these blocks, but no layer that uses one can be published,
    /// since it fails its checksum.
    fn punch_unused_blocks(&mut self, name: &str, path: &Path, blocks: &Blocks) -> Result<()> {
        let _lock = self.lock()?;
        let file = File::options().write(true).open(path)?;
        // Another link may be somebody's copy of the chain, or a removal that is under way.
        if file.metadata()?.nlink() > 1 {
            return Ok(());
        }
        let kept = self.used_chunks(name, &blocks.table);
        let mut holes: Vec<Range<u64>> = Vec::new();
        for block in blocks.table.blocks().iter().filter(|block| !has_any(block, &kept)) {
            let end = block.position + u64::from(block.length);
            match holes.last_mut() {
                Some(last) if last.end == block.position => last.end = end,
                _ => holes.push(block.position..end),
            }
        }
        let flags = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        for hole in holes {
            fallocate(&file, flags, hole.start as _, (hole.end - hole.start) as _)?;
        }
        Ok(())
    }
}

fn has_any(block: &Block, chunks: &HashSet<Place>) -> bool {
    block.chunks.iter().any(|chunk| chunks.contains(&chunk.place))
}

/// A rewrite must leave live runs as much room as it takes.
fn has_room_for(layer: &Path, table: &Table, kept: &HashSet<Place>) -> Result<bool> {
    let blocks = table.blocks().iter().filter(|block| has_any(block, kept));
    let needed: u64 = blocks.map(|block| u64::from(block.length)).sum();
    let disk = statvfs(layer)?;
    // Some file systems report no size.
    Ok(disk.blocks() == 0 || disk.blocks_available().saturating_mul(disk.fragment_size()) / 2 >= needed)
}
