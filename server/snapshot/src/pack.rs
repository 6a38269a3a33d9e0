//! Copies leaves from the tree into a layer's archive.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use nix::fcntl::{OFlag, readlinkat};
use nix::libc::dev_t;
use nix::sys::stat::{FileStat, SFlag, fstat};

use crate::Tree;
use crate::access::{Handle, kind};
use crate::archive::Archive;
use crate::cursor::Cursor;
use crate::digest::Hasher;
use crate::holes::shape_of;
use crate::index::{Attributes, Body, Change, Index, Leaf, Node, Origin};
use crate::layers::CHUNK;
use crate::mapping::{Tracker, Tracking, has_writer};
use crate::path::{PathText, TreePath};
use crate::report::{Meter, Skips};
use crate::stamp::{Stamp, Tick, ctime, mtime};

/// tar cannot unpack a longer path, and a deep tree's paths would fill the archive. The manifest has them all.
pub fn is_named_in_archive(path: &TreePath) -> bool {
    (1..nix::libc::PATH_MAX as usize).contains(&path.length())
}

pub struct Packer<'a, W> {
    pub archive: &'a mut Archive<W>,
    pub generation: usize,
    /// What the earlier layers hold.
    pub index: &'a Index,
    pub meter: &'a Meter<'a>,
    pub skips: &'a Skips,
}

impl<W: Write> Packer<'_, W> {
    /// Adds a change for each path.
    pub fn pack(mut self, tree: &Tree, paths: Vec<TreePath>, changes: &mut Vec<(TreePath, Change)>) -> Result<()> {
        let mut cursor = Cursor::new(tree)?;
        let mut links = Links { index: self.index, earlier: OnceCell::new(), here: HashMap::new() };
        let mut tracker = Tracker::default();
        let mut text = PathText::default();
        let mut buffer = vec![0; CHUNK];
        let mut has_changed_a_mode = false;
        changes.reserve_exact(paths.len());
        for path in paths {
            let leaf = match find(&mut cursor, &path, &links, &mut tracker, self.meter)? {
                Ok(Found::Earlier(leaf)) => Ok(leaf.clone()),
                Ok(Found::Here(first, leaf)) => {
                    if is_named_in_archive(&path) {
                        self.archive.hard_link(text.of(&path), leaf.attributes, first)?;
                    }
                    Ok(leaf.clone())
                }
                Ok(Found::New(source)) => {
                    has_changed_a_mode |= source.has_temporary_mode;
                    let name = if is_named_in_archive(&path) {
                        text.of(&path)
                    } else {
                        &PathBuf::from(format!("LongPath.0/{}", self.archive.position()))
                    };
                    let leaf = self.store(name, &source, &mut buffer)?;
                    leaf.inspect(|leaf| links.remember(&source.stat, name, leaf))
                }
                Err(error) => Err(error),
            };
            let change = match leaf {
                Ok(leaf) => Change::Leaf(Box::new(leaf)),
                Err(error) => {
                    self.skips.add(&path, error)?;
                    Change::Gone
                }
            };
            changes.push((path, change));
            self.meter.count_file()?;
        }
        if has_changed_a_mode {
            Tick::await_next()?;
        }
        Ok(())
    }

    /// The inner error concerns only this file, which is then skipped.
    fn store(&mut self, path: &Path, source: &Source, buffer: &mut [u8]) -> Result<io::Result<Leaf>> {
        let attributes = Attributes::of(&source.stat);
        self.archive.leaf(path, attributes, &source.body)?;
        let mut leaf = Leaf {
            attributes,
            // The stamp is from before the file is read, so a change during the read shows at the next save.
            stamp: source.is_stamp_reliable.then(|| Stamp::of(&source.stat)),
            digest: None,
            origin: Origin { generation: self.generation, offset: self.archive.position() },
            body: source.body.clone(),
        };
        let (Some(file), Body::File(shape)) = (&source.file, &source.body) else { return Ok(Ok(leaf)) };

        let mut hasher = source.needs_digest.then(|| Hasher::new(shape));
        // The header has promised these bytes. Zeros stand in for those that the file no longer gives.
        let mut early_end = None;
        for extent in shape.extents() {
            let mut position = extent.start;
            while position < extent.end {
                let chunk = &mut buffer[..(extent.end - position).min(CHUNK as u64) as usize];
                let length = match early_end.is_none().then(|| file.read_at(chunk, position)) {
                    None => {
                        chunk.fill(0);
                        chunk.len()
                    }
                    Some(Err(error)) if error.kind() == ErrorKind::Interrupted => 0,
                    Some(Ok(length @ 1..)) => length,
                    Some(end) => {
                        early_end = Some(end.map(|_| position));
                        0
                    }
                };
                self.archive.write_all(&chunk[..length])?;
                if let Some(hasher) = &mut hasher {
                    hasher.add(&chunk[..length]);
                }
                self.meter.count_bytes(length)?;
                position += length as u64;
            }
        }
        leaf.digest = hasher.map(Hasher::finish);
        Ok(early_end.transpose().map(|size| {
            if let Some(size) = size {
                leaf.stamp = None;
                leaf.body = Body::File(shape.cut_at(size));
            }
            leaf
        }))
    }
}

/// The stored leaves to which another path may be a hard link.
struct Links<'a> {
    index: &'a Index,
    /// Moving a folder brings new paths to inodes that are themselves unchanged.
    earlier: OnceCell<HashMap<Stamp, &'a Leaf>>,
    here: HashMap<Stamp, (PathBuf, Leaf)>,
}

impl Links<'_> {
    fn find(&self, stat: &FileStat) -> Option<Found<'_>> {
        let stamp = (stat.st_nlink > 1).then(|| Stamp::of(stat))?;
        if let Some((first, leaf)) = self.here.get(&stamp) {
            return Some(Found::Here(first, leaf));
        }
        let earlier = self.earlier.get_or_init(|| {
            let leaves = self.index.walk().filter_map(|(_, node)| match node {
                Node::Leaf(leaf) => Some((leaf.stamp?, &**leaf)),
                Node::Folder(_) => None,
            });
            leaves.collect()
        });
        earlier.get(&stamp).map(|leaf| Found::Earlier(leaf))
    }

    fn remember(&mut self, stat: &FileStat, path: &Path, leaf: &Leaf) {
        if stat.st_nlink > 1 {
            self.here.insert(Stamp::of(stat), (path.into(), leaf.clone()));
        }
    }
}

enum Found<'a> {
    /// A link to a leaf of an earlier layer.
    Earlier(&'a Leaf),
    /// A link to a leaf of this layer.
    Here(&'a Path, &'a Leaf),
    New(Source),
}

struct Source {
    stat: FileStat,
    body: Body,
    file: Option<File>,
    /// Whether any later change will alter the stamp.
    is_stamp_reliable: bool,
    needs_digest: bool,
    has_temporary_mode: bool,
}

/// The inner error concerns only this file, which is then skipped.
fn find<'a>(
    cursor: &mut Cursor,
    path: &TreePath,
    links: &'a Links,
    tracker: &mut Tracker,
    meter: &Meter,
) -> Result<io::Result<Found<'a>>> {
    let tick = Tick::now()?;
    let located = cursor.locate(path).and_then(|(folder, name)| Ok((folder, name, folder.stat_child(name)?)));
    let (folder, name, stat) = match located {
        Ok(located) => located,
        Err(error) => return Ok(Err(error)),
    };
    match links.find(&stat) {
        Some(Found::Earlier(leaf)) if !leaf.has_contents_of(folder, name, meter)? => {}
        Some(link) => return Ok(Ok(link)),
        None => {}
    }
    Ok(open(folder, name, stat, tick, tracker).map(Found::New))
}

fn open(folder: &Handle, name: &OsStr, stat: FileStat, tick: Tick, tracker: &mut Tracker) -> io::Result<Source> {
    let body = match kind(&stat) {
        SFlag::S_IFREG => return open_file(folder, name, stat.st_dev, tick, tracker),
        SFlag::S_IFLNK => Body::Symlink(PathBuf::from(readlinkat(folder, name)?).into()),
        SFlag::S_IFIFO => Body::Fifo,
        _ => return Err(replaced()),
    };
    Ok(Source {
        stat,
        body,
        file: None,
        is_stamp_reliable: tick.is_past(ctime(&stat)),
        needs_digest: false,
        has_temporary_mode: false,
    })
}

fn open_file(folder: &Handle, name: &OsStr, device: dev_t, tick: Tick, tracker: &mut Tracker) -> io::Result<Source> {
    let (file, has_temporary_mode) = match folder.open(name, OFlag::O_RDONLY) {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => (folder.open_unreadable(name)?, true),
        file => (file?, false),
    };
    let tracking = tracker.track(&file, device, tick)?;
    let stat = fstat(&file)?;
    if kind(&stat) != SFlag::S_IFREG {
        return Err(replaced());
    }
    // Setting a temporary mode updates the ctime, which would have the file stored at every save.
    let last_change = if has_temporary_mode { mtime(&stat) } else { ctime(&stat) };
    let is_stamp_reliable = match tracking {
        Tracking::Times(since) => since.is_past(last_change),
        // The next save does not open an unreadable file to compare it.
        Tracking::Contents if has_temporary_mode && has_writer(&file) != Some(false) => false,
        Tracking::Contents => tick.is_past(last_change),
        Tracking::None => false,
    };
    let body = Body::File(shape_of(&file, &stat));
    Ok(Source {
        stat,
        body,
        file: Some(file),
        is_stamp_reliable,
        needs_digest: tracking == Tracking::Contents,
        has_temporary_mode,
    })
}

fn replaced() -> io::Error {
    io::Error::other("changed its type during the save")
}
