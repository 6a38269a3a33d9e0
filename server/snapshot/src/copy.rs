//! Copies a chain that may be in use, with the chunks that it takes from its pool.
//!
//! No lock is needed. Until the chain is removed, every version of a pool's layer has all that the chain uses.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::Path;

use anyhow::{Context, Result};

use crate::draft::create_folder;
use crate::layers::Layers;
use crate::pool::{Pool, link_or_copy};

impl Layers {
    /// Chains that share a pool here should share one in the copy. A file that has gone is passed over, and nothing is
    /// synced but new folders of pools.
    pub fn copy_to(&self, copy: &Self) -> Result<()> {
        fs::create_dir(copy.folder())?;
        for (name, path) in self.all_layers()? {
            let copied = copy.folder().join(path.file_name().unwrap_or_default());
            if !copy_file(&path, &copied)? {
                continue;
            }
            let (Some(pool), Some(copied_pool)) = (self.pool(), copy.pool()) else { continue };
            if !pool.path_for(self.chain()?, &name)?.try_exists()? {
                continue;
            }
            create_folder(copied_pool.folder())?;
            let in_pool = copied_pool.path_for(copy.chain()?, &name)?;
            // It may have been copied already, as another chain's source.
            let linked = unless_missing(fs::remove_file(&in_pool)).and_then(|_| link_or_copy(&copied, &in_pool));
            linked.with_context(|| format!("cannot create {}", in_pool.display()))?;

            // A damaged layer is copied as it is, for `verify` to find.
            for source in copy.sources_of(&name).unwrap_or_default() {
                if Pool::origin_of(&source).is_some() && !copy.source_path(&source)?.try_exists()? {
                    copy_file(&self.source_path(&source)?, &copy.source_path(&source)?)?;
                }
            }
        }
        Ok(())
    }
}

/// Returns whether the file was there.
fn copy_file(from: &Path, to: &Path) -> Result<bool> {
    unless_missing(fs::copy(from, to)).with_context(|| format!("cannot copy {}", from.display()))
}

fn unless_missing<T>(outcome: io::Result<T>) -> io::Result<bool> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
        outcome => outcome.map(|_| true),
    }
}
