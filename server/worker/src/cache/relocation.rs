//! Makes cached files fit a run that has no fixed path. Its folder differs from the one that they embed only in its
//! name, a run's ID, so each is replaced in place, and programs and compiled files stay whole.

use std::fs::{self, File, Metadata, Permissions};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, lchown, symlink};
use std::path::Path;

use aho_corasick::AhoCorasick;
use anyhow::{Context, ensure};

use super::walk::walk;

/// Nothing else may be using `tree`.
pub fn relocate(tree: &Path, old_name: &str, new_name: &str) -> anyhow::Result<()> {
    ensure!(old_name.len() == new_name.len() && !old_name.is_empty(), "it was made for another path");
    let finder = AhoCorasick::new([old_name])?;
    walk(tree, |path, metadata| {
        let replaced = if metadata.is_file() {
            replace_in_file(path, metadata, &finder, new_name)
        } else if metadata.is_symlink() {
            replace_in_link(path, metadata, old_name, new_name)
        } else {
            Ok(())
        };
        replaced.map(|()| true).with_context(|| format!("cannot change the path in {}", path.display()))
    })
}

/// The file keeps its time, by which build tools tell whether it is up to date.
fn replace_in_file(path: &Path, metadata: &Metadata, finder: &AhoCorasick, new_name: &str) -> std::io::Result<()> {
    let mut output = None;
    for found in finder.stream_find_iter(File::open(path)?) {
        let file = match &output {
            Some(file) => file,
            None => {
                fs::set_permissions(path, Permissions::from_mode(0o600))?;
                output.insert(File::options().write(true).open(path)?)
            }
        };
        file.write_all_at(new_name.as_bytes(), found?.start() as u64)?;
    }
    if let Some(file) = output {
        file.set_modified(metadata.modified()?)?;
        file.set_permissions(metadata.permissions())?;
    }
    Ok(())
}

fn replace_in_link(path: &Path, metadata: &Metadata, old_name: &str, new_name: &str) -> std::io::Result<()> {
    let target = fs::read_link(path)?;
    let Some(target) = target.to_str().filter(|target| target.contains(old_name)) else { return Ok(()) };
    fs::remove_file(path)?;
    symlink(target.replace(old_name, new_name), path)?;
    lchown(path, Some(metadata.uid()), Some(metadata.gid()))
}
