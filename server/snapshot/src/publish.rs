//! Makes a complete draft a layer of its chain, and of the pool.

use std::collections::HashMap;
use std::io::{self, BufReader, Read};
use std::path::Path;
use std::{fmt, fs, panic, thread};

use anyhow::{Context, Result, ensure};

use crate::blocks::Blocks;
use crate::catalog::{Catalog, MIN_SHARED_BYTES, note_use};
use crate::draft::{Draft, create_folder, sync_folder};
use crate::layers::{BUFFER_BYTES, Layers, open_manifest};
use crate::manifest::Format;
use crate::pool::{Access, Pool, link_or_copy};
use crate::recipe::Recipe;
use crate::report::Meter;
use crate::section::Section;
use crate::table::{Place, Table};

/// A draft is written again if one part in so many of its chunks has turned out to be stored already.
const REWRITE_DIVISOR: u64 = 8;
/// Compressed. The index of a manifest this large would be far over its limit.
const MAX_MANIFEST_BYTES: usize = 1 << 30;

/// Error context for a layer that uses a chunk which has been removed or damaged. A save without a catalog can succeed.
#[derive(Debug)]
pub struct ChunkUnavailable;

impl fmt::Display for ChunkUnavailable {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("a stored chunk is no longer available")
    }
}

impl Layers {
    /// Stores a layer of `length` bytes that was made elsewhere, durably and atomically. Its maker is not trusted: each
    /// chunk must match its hash, and each source must be in the chain or the pool.
    pub fn import(&self, name: &str, bytes: impl Read, length: u64) -> Result<()> {
        self.prepare()?;
        let mut draft = self.draft(name)?;
        let copied = io::copy(&mut BufReader::with_capacity(BUFFER_BYTES, bytes.take(length)), &mut draft.file)?;
        ensure!(copied == length, "the layer {name} was cut short");
        let (table, recipe) = check_and_sync(&mut draft).with_context(|| format!("cannot store the layer {name}"))?;
        self.publish(name, draft, table, &recipe, &Meter::silent())
    }

    pub(crate) fn publish(
        &self,
        name: &str,
        mut draft: Draft,
        table: Table,
        recipe: &Recipe,
        meter: &Meter,
    ) -> Result<()> {
        let path = self.path(name)?;
        let (of_pool, of_chain): (Vec<_>, Vec<_>) =
            recipe.sources().iter().partition(|source| Pool::origin_of(source).is_some());
        let check = |source: &String| {
            note_use(&self.check_source(source, recipe, meter).context(ChunkUnavailable)?);
            anyhow::Ok(())
        };
        // A chain's layers are only ever removed all together.
        of_chain.into_iter().try_for_each(check)?;
        let is_large = table.bytes() >= MIN_SHARED_BYTES;
        let mut uses_pool = !of_pool.is_empty();
        let Some(pool) = self.pool().filter(|_| is_large || uses_pool) else {
            ensure!(!uses_pool, "it uses chunks of a pool, and the chain has none");
            return Ok(draft.commit(&path)?);
        };

        draft.sync()?;
        create_folder(pool.folder())?;
        // From the check until the layer is in both folders, the lock keeps a collection from removing what it uses.
        let _lock = pool.lock(if is_large { Access::Exclusive } else { Access::Shared }, meter)?;
        of_pool.into_iter().try_for_each(check)?;
        if is_large {
            let blocks = Blocks { file: draft.file.try_clone()?, table };
            if let Some((smaller, recipe)) = self.without_duplicates(&draft.path, &blocks, recipe, meter)? {
                uses_pool = recipe.sources().iter().any(|source| Pool::origin_of(source).is_some());
                draft = smaller;
            }
        }
        let in_pool = pool.path_for(self.chain()?, name)?;
        let is_in_pool = if uses_pool {
            link_or_copy(&draft.path, &in_pool).with_context(|| format!("cannot create {}", in_pool.display()))?;
            true
        } else {
            // On a file system without hard links, chains share nothing.
            fs::hard_link(&draft.path, &in_pool).is_ok()
        };
        let committed = sync_folder(pool.folder()).and_then(|()| draft.commit(&path));
        if committed.is_err() && is_in_pool {
            // Otherwise the next collection removes it.
            let _ = fs::remove_file(in_pool);
        }
        Ok(committed?)
    }

    /// Runs that start together each find the pool empty. This gives a synced draft without the chunks that others have
    /// published meanwhile, if those are many.
    fn without_duplicates(
        &self,
        draft: &Path,
        own: &Blocks,
        recipe: &Recipe,
        meter: &Meter,
    ) -> Result<Option<(Draft, Recipe)>> {
        let catalog = Catalog::decode(&self.catalog(own.table.chunks().count() as u64)?)?;
        let mut duplicates: HashMap<Place, (&str, Place)> =
            own.table.chunks().filter_map(|chunk| Some((chunk.place, catalog.find(&chunk.hash)?))).collect();
        let are_many = |duplicates: &HashMap<Place, _>| {
            duplicates.keys().map(|place| u64::from(place.length)).sum::<u64>() >= own.table.bytes() / REWRITE_DIVISOR
        };
        if !are_many(&duplicates) {
            return Ok(None);
        }
        let candidate = redirect(recipe, &own.table, &duplicates);
        for source in candidate.sources() {
            match self.check_source(source, &candidate, meter) {
                Ok(file) => note_use(&file),
                Err(_) => duplicates.retain(|_, (layer, _)| layer != source),
            }
        }
        if !are_many(&duplicates) {
            return Ok(None);
        }

        let recipe = redirect(recipe, &own.table, &duplicates);
        let mut smaller = Draft::create(draft)?;
        let table = own.copy(&smaller.file, |chunk| !duplicates.contains_key(&chunk.place), meter)?;
        smaller.write_sections(&table, &recipe, &Section::Manifest.read(&own.file, MAX_MANIFEST_BYTES)?)?;
        smaller.sync()?;
        Ok(Some((smaller, recipe)))
    }
}

/// The same contents, with each duplicate taken from the layer that has it.
fn redirect(recipe: &Recipe, own: &Table, duplicates: &HashMap<Place, (&str, Place)>) -> Recipe {
    let mut redirected = Recipe::default();
    for piece in recipe.pieces() {
        if let Some(source) = recipe.source_of(piece) {
            redirected.push(Some(source), piece.place);
            continue;
        }
        for chunk in own.chunks_in(piece.place) {
            match duplicates.get(&chunk.place) {
                Some(&(source, place)) => redirected.push(Some(source), place),
                None => redirected.push(None, chunk.place),
            }
        }
    }
    redirected
}

/// Checks what other layers may come to rely on. A malformed manifest only harms the chain that sent it.
fn check_and_sync(draft: &mut Draft) -> Result<(Table, Recipe)> {
    ensure!(open_manifest(&draft.path)?.format == Format::Chunks, "it has an earlier format");
    let own = Blocks::of(draft.file.try_clone()?)?;
    let recipe = Recipe::read(&own.file)?;
    recipe.places_in(None).try_for_each(|place| own.table.block_with(place).map(drop))?;

    if own.table.bytes() < MIN_SHARED_BYTES {
        own.check_hashes()?;
    } else {
        thread::scope(|scope| {
            let checking = thread::Builder::new().spawn_scoped(scope, || own.check_hashes())?;
            draft.sync()?;
            checking.join().unwrap_or_else(|cause| panic::resume_unwind(cause))
        })?;
    }
    Ok((own.table, recipe))
}
