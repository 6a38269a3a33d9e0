//! Walks a tree without following links.

use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path};

use anyhow::Context;

/// Calls `visit` for everything below `root`. It returns whether to enter a folder.
pub fn walk(root: &Path, mut visit: impl FnMut(&Path, &Metadata) -> anyhow::Result<bool>) -> anyhow::Result<()> {
    let mut pending = vec![root.to_owned()];
    while let Some(folder) = pending.pop() {
        let cannot_list = || format!("cannot list {}", folder.display());
        for entry in fs::read_dir(&folder).with_context(cannot_list)? {
            let entry = entry.with_context(cannot_list)?;
            let metadata = entry.metadata().with_context(cannot_list)?;
            let path = entry.path();
            if visit(&path, &metadata)? && metadata.is_dir() {
                pending.push(path);
            }
        }
    }
    Ok(())
}

pub fn bytes_in(root: &Path) -> anyhow::Result<u64> {
    let mut bytes = 0;
    walk(root, |_, metadata| {
        bytes += metadata.blocks() * 512;
        Ok(true)
    })?;
    Ok(bytes)
}

/// What is at `path` below `root`, or `None`. It fails if the way there leads through anything but folders.
pub fn look_up(root: &Path, path: &Path) -> io::Result<Option<Metadata>> {
    let mut at = root.to_owned();
    let mut found = None::<Metadata>;
    for component in path.components() {
        if !matches!(component, Component::Normal(_)) || found.is_some_and(|parent| !parent.is_dir()) {
            return Err(io::ErrorKind::NotADirectory.into());
        }
        at.push(component);
        found = match at.symlink_metadata() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            metadata => Some(metadata?),
        };
    }
    Ok(found)
}
