//! Makes the next layer.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io::BufWriter;

use anyhow::{Context, Result};

use crate::Tree;
use crate::access::as_owner;
use crate::catalog::{Catalog, MIN_SHARED_BYTES};
use crate::chunker::AVERAGE_CHUNK_BYTES;
use crate::hashed::HashedFiles;
use crate::index::{Change, Index};
use crate::layers::{Layers, encoder};
use crate::manifest;
use crate::pack::Packer;
use crate::path::{Ancestry, TreePath};
use crate::publish::ChunkUnavailable;
use crate::report::{Meter, ProgressCallback, Skips};
use crate::scan::{Differences, scan};
use crate::store::store;

/// Gives what [`Layers::catalog`] gives for so many chunks, or no bytes for an empty catalog.
pub type CatalogSource<'a> = &'a dyn Fn(u64) -> Result<Vec<u8>>;

/// Remembers the last saved state. The default saver has no state, so its first layer is a full layer.
#[derive(Default)]
pub struct Saver {
    index: Index,
    last: Option<String>,
    /// How many layers lead to that state, and so the next layer's generation.
    generations: usize,
    /// A restore gives every leaf a new stamp. The next layer records them, for `after`.
    has_unrecorded_stamps: bool,
    has_prepared_folder: bool,
    /// For the next save.
    hashed: Vec<HashedFiles>,
}

#[derive(Debug)]
pub struct Saved {
    /// The new layer, or the last one if nothing has changed.
    pub layer: String,
    /// The names in the tree's root at or below which something may have changed since the last save.
    pub changed: BTreeSet<OsString>,
    /// `path: reason` for the first few things left out, and then the number of the rest.
    pub skipped: Vec<String>,
}

impl Saver {
    /// Continues from `layer` on the tree from which that was saved.
    pub fn after(layers: &Layers, layer: &str) -> Result<Self> {
        let (chain, index) = layers.load(layer, &Meter::silent())?;
        Ok(Self { index, last: Some(layer.into()), generations: chain.length(), ..Self::default() })
    }

    pub(crate) fn restored(index: Index, layer: &str, generations: usize) -> Self {
        Self { index, last: Some(layer.into()), generations, has_unrecorded_stamps: true, ..Self::default() }
    }

    /// Lets the next save pass over those of these files that are unchanged, and whose chunks are stored.
    pub fn use_hashes(&mut self, hashed: Vec<HashedFiles>) {
        self.hashed = hashed;
    }

    /// Writes the layer `name`, which must be new, durably and atomically. A failure leaves no file,
    /// and the saver can be used again.
    pub fn save(&mut self, tree: &Tree, layers: &Layers, name: &str, on_progress: ProgressCallback) -> Result<Saved> {
        let job =
            Job { tree, layers, name, on_progress, catalog: &|chunks| layers.catalog(chunks), is_for_import: false };
        match self.run(job) {
            Err(error) if error.is::<ChunkUnavailable>() => self.run(Job { catalog: &|_| Ok(Vec::new()), ..job }),
            saved => saved,
        }
    }

    /// Like [`Self::save`], for a layer that is to be [imported](Layers::import) where the catalog comes from. The file
    /// is not synced, and cannot be read without its sources.
    pub fn save_for_import(
        &mut self,
        tree: &Tree,
        layers: &Layers,
        name: &str,
        catalog: CatalogSource,
        on_progress: ProgressCallback,
    ) -> Result<Saved> {
        self.run(Job { tree, layers, name, on_progress, catalog, is_for_import: true })
    }

    fn run(&mut self, job: Job) -> Result<Saved> {
        let Job { tree, layers, name, on_progress, .. } = job;
        let path = layers.path(name)?;
        let meter = Meter::new(on_progress);
        let skips = Skips::default();
        let failure = || format!("cannot save {} as {}", tree.path.display(), path.display());
        // A layer cannot be restored without its parent, so if that is gone, a full layer is saved.
        if let Some(last) = &self.last
            && !layers.path(last)?.try_exists().with_context(failure)?
        {
            *self = Self::default();
        }

        let hashed = std::mem::take(&mut self.hashed);
        let mut found = as_owner(tree, || scan(tree, &self.index, &hashed, &meter, &skips)).with_context(failure)?;
        let is_written = if found.leaves.is_empty() && self.effective_changes(&found.changes).is_empty() {
            false
        } else {
            self.write(job, &mut found, &meter, &skips).with_context(failure)?
        };

        let changes = found.changes;
        let mut changed = BTreeSet::new();
        let mut ancestry = Ancestry::default();
        for (path, _) in self.effective_changes(&changes) {
            ancestry.move_to(path);
            changed.extend(ancestry.names_after(0).next().map(OsString::from));
        }
        for (path, change) in changes {
            self.index.apply(&path, change)?;
        }
        if is_written {
            self.last = Some(name.into());
            self.generations += 1;
            self.has_unrecorded_stamps = false;
        }
        Ok(Saved { layer: self.last.as_deref().unwrap_or(name).into(), changed, skipped: skips.into_lines() })
    }

    /// The changes that alter what a restore would give.
    fn effective_changes<'a>(&mut self, changes: &'a [(TreePath, Change)]) -> Vec<&'a (TreePath, Change)> {
        let is_first = self.last.is_none();
        changes
            .iter()
            .filter(|(path, change)| is_first && path.is_root() || self.index.is_altered_by(path, change))
            .collect()
    }

    /// Turns the leaves into changes. Returns false if every leaf had to be skipped and nothing else is new.
    fn write(&mut self, job: Job, found: &mut Differences, meter: &Meter, skips: &Skips) -> Result<bool> {
        let Job { tree, layers, name, .. } = job;
        let leaves = std::mem::take(&mut found.leaves);
        let changes = &mut found.changes;
        if !self.has_prepared_folder {
            layers.prepare()?;
            self.has_prepared_folder = true;
        }
        let draft = layers.draft(name)?;
        let is_large = found.bytes >= MIN_SHARED_BYTES;
        let chunks = leaves.len() as u64 + found.bytes / AVERAGE_CHUNK_BYTES as u64;
        let catalog = if is_large { Catalog::decode(&(job.catalog)(chunks)?)? } else { Catalog::default() };
        let (table, recipe) = store(&draft.file, &catalog, is_large, !job.is_for_import, |contents| {
            let packer =
                Packer { contents, generation: self.generations, index: &self.index, catalog: &catalog, meter, skips };
            as_owner(tree, || packer.pack(tree, leaves, changes))
        })?;
        drop(catalog);
        let effective_changes = self.effective_changes(changes);
        if effective_changes.is_empty() {
            return Ok(false);
        }
        // A layer whose index exceeds the memory limit could never be restored.
        self.index.check_memory_for(changes)?;

        let mut manifest = manifest::Writer::new(BufWriter::new(encoder()?));
        manifest.head(self.last.as_deref())?;
        if self.has_unrecorded_stamps {
            manifest.all_leaves(&self.index)?;
        }
        effective_changes.iter().try_for_each(|(path, change)| manifest.change(path, change))?;
        let manifest = manifest.out.into_inner().map_err(|error| error.into_error())?.finish()?;
        draft.write_sections(&table, &recipe, &manifest)?;
        if job.is_for_import {
            draft.rename(&layers.path(name)?)?;
        } else {
            layers.publish(name, draft, table, &recipe, meter)?;
        }
        Ok(true)
    }
}

#[derive(Clone, Copy)]
struct Job<'a> {
    tree: &'a Tree,
    layers: &'a Layers,
    name: &'a str,
    on_progress: ProgressCallback<'a>,
    catalog: CatalogSource<'a>,
    is_for_import: bool,
}
