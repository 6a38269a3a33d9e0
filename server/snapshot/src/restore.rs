//! Rebuilds a tree. Only what the last layer still holds is written, and each file once.

use std::ffi::OsStr;
use std::fs::{File, Permissions};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use nix::fcntl::{AtFlags, OFlag};
use nix::sys::stat::{Mode, UtimensatFlags, futimens, mkdirat, utimensat};
use nix::sys::time::TimeSpec;
use nix::unistd::{linkat, mkfifoat, symlinkat};

use crate::Tree;
use crate::access::{Handle, as_owner};
use crate::contents::Contents;
use crate::cursor::Cursor;
use crate::digest::Digest;
use crate::index::{Attributes, Body, Index, Leaf};
use crate::layers::Layers;
use crate::mapping::is_in_memory;
use crate::path::TreePath;
use crate::report::{Meter, ProgressCallback};
use crate::save::Saver;
use crate::stamp::{SECOND, Stamp, Tick, Time};

/// Fills an empty folder with the tree as of `layer`, and gives a saver that continues from there.
/// After an error the folder holds part of the tree, possibly damaged, which the caller must remove.
pub fn restore(layers: &Layers, layer: &str, tree: &Tree, on_progress: ProgressCallback) -> Result<Saver> {
    let restored = rebuild(layers, layer, tree, &Meter::new(on_progress));
    restored.with_context(|| format!("cannot restore {}", tree.path.display()))
}

fn rebuild(layers: &Layers, layer: &str, tree: &Tree, meter: &Meter) -> Result<Saver> {
    let (chain, mut index) = layers.load(layer, meter)?;
    as_owner(tree, || create_folders(tree, &index, meter))?;
    for leaves in index.leaves_by_origin().chunk_by_mut(|(_, a), (_, b)| a.origin.generation == b.origin.generation) {
        let mut contents = chain.open(leaves[0].1.origin.generation, meter)?;
        as_owner(tree, || {
            let mut cursor = Cursor::new(tree)?;
            for links in leaves.chunk_by_mut(|(_, a), (_, b)| a.origin == b.origin) {
                create_leaf(&mut cursor, links, &mut contents, meter).with_context(|| links[0].0.to_string())?;
            }
            Ok(())
        })?;
        contents.verify()?;
    }
    as_owner(tree, || finish_folders(tree, &index, meter))?;
    Tick::await_next()?;
    Ok(Saver::restored(index, layer, chain.length()))
}

/// The folders stay writable for their owner until [`finish_folders`].
fn create_folders(tree: &Tree, index: &Index, meter: &Meter) -> Result<()> {
    let mut cursor = Cursor::new(tree)?;
    ensure!(cursor.folder(&TreePath::default())?.names()?.next().transpose()?.is_none(), "it is not empty");
    for (path, _) in index.subfolders() {
        let created = cursor.locate(&path).and_then(|(parent, name)| Ok(mkdirat(parent, name, Mode::S_IRWXU)?));
        created.with_context(|| path.to_string())?;
        meter.report_progress()?;
    }
    Ok(())
}

/// Gives the folders their attributes, innermost first, since a folder's mode may deny access to what it holds.
fn finish_folders(tree: &Tree, index: &Index, meter: &Meter) -> Result<()> {
    let mut cursor = Cursor::new(tree)?;
    let finish = |parent: &Handle, name: &OsStr, attributes| {
        set_attributes(&parent.open(name, OFlag::O_RDONLY | OFlag::O_DIRECTORY)?, attributes)
    };
    for (path, attributes) in Vec::from_iter(index.subfolders()).into_iter().rev() {
        let finished = cursor.locate(&path).and_then(|(parent, name)| finish(parent, name, attributes));
        finished.with_context(|| path.to_string())?;
        meter.report_progress()?;
    }
    Ok(finish(cursor.folder(&TreePath::default())?, ".".as_ref(), index.root().attributes)?)
}

/// Creates one inode under all its names, and notes its new stamp.
fn create_leaf(
    cursor: &mut Cursor,
    links: &mut [(TreePath, &mut Leaf)],
    contents: &mut Contents,
    meter: &Meter,
) -> Result<()> {
    let [(first, leaf), others @ ..] = &*links else { return Ok(()) };
    let (folder, name) = cursor.locate(first)?;
    let digest = create_inode(folder, name, leaf, contents, meter)?;
    meter.count_file()?;
    if !others.is_empty() {
        let first_folder = folder.as_fd().try_clone_to_owned()?;
        let first_name = name;
        for (path, _) in others {
            let (folder, name) = cursor.locate(path)?;
            linkat(&first_folder, first_name, folder, name, AtFlags::empty()).map_err(io::Error::from)?;
            meter.count_file()?;
        }
    }
    let (folder, name) = cursor.locate(first)?;
    let stamp = Stamp::of(&folder.stat_child(name)?);
    for (_, leaf) in links {
        leaf.stamp = Some(stamp);
        leaf.digest = digest;
    }
    Ok(())
}

/// Returns the file's digest, if the file needs one.
fn create_inode(
    folder: &Handle,
    name: &OsStr,
    leaf: &Leaf,
    contents: &mut Contents,
    meter: &Meter,
) -> Result<Option<Digest>> {
    match &leaf.body {
        Body::File(shape) => {
            let file = folder.open(name, OFlag::O_RDWR | OFlag::O_CREAT | OFlag::O_EXCL)?;
            contents.read(leaf.origin.offset, shape, |piece, place| file.write_all_at(piece, place))?;
            if shape.sparse.is_some() {
                file.set_len(shape.size)?;
            }
            set_attributes(&file, leaf.attributes)?;
            if is_in_memory(&file)? {
                return Digest::of(&file, meter);
            }
        }
        Body::Fifo => create_fifo(folder, name, leaf.attributes)?,
        Body::Symlink(target) => create_symlink(folder, name, target, leaf.attributes.mtime)?,
    }
    Ok(None)
}

fn create_fifo(folder: &Handle, name: &OsStr, attributes: Attributes) -> io::Result<()> {
    mkfifoat(folder, name, Mode::S_IRUSR)?;
    set_attributes(&folder.open(name, OFlag::O_RDONLY)?, attributes)
}

fn create_symlink(folder: &Handle, name: &OsStr, target: &Path, mtime: Time) -> io::Result<()> {
    symlinkat(target, folder, name)?;
    Ok(utimensat(folder, name, &TimeSpec::UTIME_OMIT, &timespec(mtime), UtimensatFlags::NoFollowSymlink)?)
}

fn set_attributes(file: &File, Attributes { mode, mtime }: Attributes) -> io::Result<()> {
    futimens(file, &TimeSpec::UTIME_OMIT, &timespec(mtime))?;
    file.set_permissions(Permissions::from_mode(mode))
}

fn timespec(time: Time) -> TimeSpec {
    TimeSpec::new(time.div_euclid(SECOND) as _, time.rem_euclid(SECOND) as _)
}
