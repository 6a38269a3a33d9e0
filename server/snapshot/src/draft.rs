//! A layer's file while it is being written.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::recipe::Recipe;
use crate::section::Section;
use crate::table::Table;

pub const PARTIAL: &str = "partial";

/// Unless it is committed, it leaves no file.
pub struct Draft {
    pub file: File,
    pub path: PathBuf,
    is_synced: bool,
    is_committed: bool,
}

impl Draft {
    /// The file is named like `layer`, with one more extension.
    pub fn create(layer: &Path) -> io::Result<Self> {
        let path = layer.with_added_extension(PARTIAL);
        let file = File::options().read(true).write(true).create_new(true).mode(0o600).open(&path)?;
        Ok(Self { file, path, is_synced: false, is_committed: false })
    }

    /// Ends the file, after its blocks. The manifest is compressed already.
    pub fn write_sections(&self, table: &Table, recipe: &Recipe, manifest: &[u8]) -> Result<()> {
        Section::Table.write(&self.file, &table.encode()?)?;
        Section::Recipe.write(&self.file, &recipe.encode()?)?;
        Ok(Section::Manifest.write(&self.file, manifest)?)
    }

    /// For a file that is complete.
    pub fn sync(&mut self) -> io::Result<()> {
        if !self.is_synced {
            self.file.sync_all()?;
            self.is_synced = true;
        }
        Ok(())
    }

    /// Makes the file durable under a new name.
    pub fn commit(mut self, layer: &Path) -> io::Result<()> {
        self.sync()?;
        fs::rename(&self.path, layer)?;
        self.path = layer.into();
        sync_folder(layer.parent().unwrap_or(layer))?;
        self.is_committed = true;
        Ok(())
    }

    /// Gives the file a name, which may be in use. A crash can undo that, or damage a file that was not synced.
    pub fn rename(mut self, layer: &Path) -> io::Result<()> {
        fs::rename(&self.path, layer)?;
        self.is_committed = true;
        Ok(())
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if !self.is_committed {
            let _ = fs::remove_file(&self.path);
        }
    }
}

pub fn sync_folder(folder: &Path) -> io::Result<()> {
    File::open(folder)?.sync_all()
}

/// Creates a private folder and those on the way to it, durably.
pub fn create_folder(folder: &Path) -> io::Result<()> {
    let folder = std::path::absolute(folder)?;
    let missing = folder.ancestors().take_while(|folder| !folder.exists()).count();
    fs::DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
    folder.ancestors().skip(1).take(missing).try_for_each(sync_folder)
}
