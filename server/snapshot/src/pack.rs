//! Copies leaves from the tree into a layer's contents.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use anyhow::Result;
use nix::fcntl::{OFlag, readlinkat};
use nix::libc::dev_t;
use nix::sys::stat::{FileStat, SFlag, fstat};

use crate::Tree;
use crate::access::{Handle, kind};
use crate::catalog::Catalog;
use crate::chunker::Chunker;
use crate::cursor::Cursor;
use crate::digest::Hasher;
use crate::hashed::HashedFile;
use crate::holes::shape_of;
use crate::index::{Attributes, Body, Change, Index, Leaf, Node, Origin, Shape};
use crate::layers::BUFFER_BYTES;
use crate::mapping::{Tracker, Tracking, has_writer};
use crate::path::TreePath;
use crate::report::{Meter, Skips};
use crate::scan::NewLeaf;
use crate::stamp::{Stamp, Tick, ctime, mtime};

pub struct Packer<'a, 'sink> {
    pub contents: &'a mut Chunker<'sink>,
    pub generation: usize,
    /// What the earlier layers hold.
    pub index: &'a Index,
    pub catalog: &'a Catalog,
    pub meter: &'a Meter<'a>,
    pub skips: &'a Skips,
}

impl Packer<'_, '_> {
    /// Adds a change for each leaf.
    pub fn pack(mut self, tree: &Tree, leaves: Vec<NewLeaf>, changes: &mut Vec<(TreePath, Change)>) -> Result<()> {
        let mut cursor = Cursor::new(tree)?;
        let mut links = Links { index: self.index, earlier: OnceCell::new(), here: HashMap::new() };
        let mut tracker = Tracker::default();
        let mut buffer = vec![0; BUFFER_BYTES];
        let mut has_changed_a_mode = false;
        changes.reserve_exact(leaves.len());
        for NewLeaf { path, hashed } in leaves {
            if let Some(file) = hashed
                && let Some(leaf) = self.refer_to_chunks(&file, &mut links)?
            {
                changes.push((path, Change::Leaf(Box::new(leaf))));
                self.meter.count_file()?;
                continue;
            }
            let leaf = match find(&mut cursor, &path, &links, &mut tracker, self.meter)? {
                Ok(Found::Earlier(leaf) | Found::Here(leaf)) => Ok(leaf.clone()),
                Ok(Found::New(source)) => {
                    has_changed_a_mode |= source.has_temporary_mode;
                    let leaf = self.store(&source, &mut buffer)?;
                    self.contents.end_leaf()?;
                    leaf.inspect(|leaf| links.remember(&source.stat, leaf))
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

    /// Stores a file without opening it. `None` if one of its chunks is new.
    fn refer_to_chunks(&mut self, file: &HashedFile, links: &mut Links) -> Result<Option<Leaf>> {
        if let Some(Found::Earlier(leaf) | Found::Here(leaf)) = links.find(&file.stat) {
            return Ok(Some(leaf.clone()));
        }
        let lengths = file.chunks.iter().map(|hash| self.catalog.find(hash).map(|(_, place)| place.length));
        let Some(lengths) = lengths.collect::<Option<Vec<u32>>>() else { return Ok(None) };
        let leaf = Leaf {
            attributes: Attributes::of(&file.stat),
            stamp: Some(Stamp::of(&file.stat)),
            digest: None,
            origin: Origin { generation: self.generation, offset: self.contents.position() },
            body: Body::File(Shape { size: file.stat.st_size as u64, sparse: None }),
        };
        for (hash, length) in file.chunks.iter().zip(lengths) {
            self.contents.add_stored(*hash, length);
        }
        self.contents.end_leaf()?;
        links.remember(&file.stat, &leaf);
        Ok(Some(leaf))
    }

    /// The inner error concerns only this file, which is then skipped.
    fn store(&mut self, source: &Source, buffer: &mut [u8]) -> Result<io::Result<Leaf>> {
        let mut leaf = Leaf {
            attributes: Attributes::of(&source.stat),
            // The stamp is from before the file is read, so a change during the read shows at the next save.
            stamp: source.is_stamp_reliable.then(|| Stamp::of(&source.stat)),
            digest: None,
            origin: Origin { generation: self.generation, offset: self.contents.position() },
            body: source.body.clone(),
        };
        let (Some(file), Body::File(shape)) = (&source.file, &source.body) else { return Ok(Ok(leaf)) };

        let mut hasher = source.needs_digest.then(|| Hasher::new(shape));
        'file: for extent in shape.extents() {
            let mut position = extent.start;
            while position < extent.end {
                let piece = &mut buffer[..(extent.end - position).min(BUFFER_BYTES as u64) as usize];
                let length = match file.read_at(piece, position) {
                    // The file has shrunk.
                    Ok(0) => {
                        leaf.stamp = None;
                        leaf.body = Body::File(shape.cut_at(position));
                        break 'file;
                    }
                    Ok(length) => length,
                    Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                    Err(error) => return Ok(Err(error)),
                };
                self.contents.add(&piece[..length])?;
                if let Some(hasher) = &mut hasher {
                    hasher.add(&piece[..length]);
                }
                self.meter.count_bytes(length)?;
                position += length as u64;
            }
        }
        leaf.digest = hasher.map(Hasher::finish);
        Ok(Ok(leaf))
    }
}

/// The stored leaves to which another path may be a hard link.
struct Links<'a> {
    index: &'a Index,
    /// Moving a folder brings new paths to inodes that are themselves unchanged.
    earlier: OnceCell<HashMap<Stamp, &'a Leaf>>,
    here: HashMap<Stamp, Leaf>,
}

impl Links<'_> {
    fn find(&self, stat: &FileStat) -> Option<Found<'_>> {
        let stamp = (stat.st_nlink > 1).then(|| Stamp::of(stat))?;
        if let Some(leaf) = self.here.get(&stamp) {
            return Some(Found::Here(leaf));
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

    fn remember(&mut self, stat: &FileStat, leaf: &Leaf) {
        if stat.st_nlink > 1 {
            self.here.insert(Stamp::of(stat), leaf.clone());
        }
    }
}

enum Found<'a> {
    /// A link to a leaf of an earlier layer.
    Earlier(&'a Leaf),
    /// A link to a leaf of this layer.
    Here(&'a Leaf),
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
