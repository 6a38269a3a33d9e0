//! Makes the next layer.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::Path;

use anyhow::{Context, Result};

use crate::Tree;
use crate::access::as_owner;
use crate::archive::Archive;
use crate::index::{Change, Index};
use crate::layers::Layers;
use crate::pack::{Packer, is_named_in_archive};
use crate::path::{Ancestry, PathText, TreePath};
use crate::report::{Meter, ProgressCallback, Skips};
use crate::scan::{Differences, scan};

/// With fewer leaves to store, starting the compressor's threads tends to cost more than they save.
const LEAVES_FOR_THREADS: usize = 200;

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

    /// Writes `NAME.tar.zst`, which must be new, durably and atomically. A failure leaves no file,
    /// and the saver can be used again.
    pub fn save(&mut self, tree: &Tree, layers: &Layers, name: &str, on_progress: ProgressCallback) -> Result<Saved> {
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

        let found = as_owner(tree, || scan(tree, &self.index, &meter, &skips)).with_context(failure)?;
        let Differences { mut changes, leaves } = found;
        let is_written = if leaves.is_empty() && self.effective_changes(&changes).is_empty() {
            false
        } else {
            let job = Job { tree, layers, path: &path, meter: &meter, skips: &skips };
            self.write(job, leaves, &mut changes).with_context(failure)?
        };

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

    /// Returns false if every leaf had to be skipped and nothing else is new.
    fn write(&mut self, job: Job, leaves: Vec<TreePath>, changes: &mut Vec<(TreePath, Change)>) -> Result<bool> {
        let Job { tree, layers, path, meter, skips } = job;
        if !self.has_prepared_folder {
            layers.prepare()?;
            self.has_prepared_folder = true;
        }
        let draft = layers.draft(path)?;
        let mut archive = Archive::new(draft.archive_frame(leaves.len() >= LEAVES_FOR_THREADS)?);
        let packer = Packer { archive: &mut archive, generation: self.generations, index: &self.index, meter, skips };
        as_owner(tree, || packer.pack(tree, leaves, changes))?;
        let effective_changes = self.effective_changes(changes);
        if effective_changes.is_empty() {
            return Ok(false);
        }
        // A layer whose index exceeds the memory limit could never be restored.
        self.index.check_memory_for(changes)?;
        let mut text = PathText::default();
        for (path, change) in effective_changes.iter().filter(|(path, _)| is_named_in_archive(path)) {
            if let Change::Folder { attributes, .. } = change {
                archive.folder(text.of(path), *attributes)?;
            }
        }
        archive.finish()?.finish()?;

        draft.publish(|manifest| {
            manifest.head(self.last.as_deref())?;
            if self.has_unrecorded_stamps {
                manifest.all_leaves(&self.index)?;
            }
            effective_changes.iter().try_for_each(|(path, change)| manifest.change(path, change))
        })?;
        Ok(true)
    }
}

struct Job<'a> {
    tree: &'a Tree,
    layers: &'a Layers,
    path: &'a Path,
    meter: &'a Meter<'a>,
    skips: &'a Skips,
}
