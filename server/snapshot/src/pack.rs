//! Copies leaves from the tree into a layer's archive.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use nix::errno::Errno;
use nix::fcntl::{OFlag, readlinkat};
use nix::sys::stat::{FileStat, SFlag, fstat};
use nix::unistd::{Whence, lseek};

use crate::Tree;
use crate::access::{Cursor, Handle, kind};
use crate::archive::{Archive, BLOCK};
use crate::index::{Attributes, Body, Change, Index, Leaf, Node, Origin, Shape};
use crate::layers::CHUNK;
use crate::report::{Meter, Skips};
use crate::stamp::{Stamp, Tick, ctime, mtime};

/// Past this many, the rest of a sparse file is stored with its holes filled.
pub const MAX_EXTENTS: usize = 1 << 20;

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
    pub fn pack(mut self, tree: &Tree, paths: Vec<PathBuf>, changes: &mut Vec<(PathBuf, Change)>) -> Result<()> {
        let mut cursor = Cursor::new(tree)?;
        let mut links = Links { index: self.index, earlier: OnceCell::new(), here: HashMap::new() };
        let mut buffer = vec![0; CHUNK];
        let mut lent_a_mode = false;
        changes.reserve_exact(paths.len());
        for path in paths {
            let leaf = match find(&mut cursor, &path, &links) {
                Ok(Found::Earlier(leaf)) => Ok(leaf.clone()),
                Ok(Found::Here(first, leaf)) => {
                    self.archive.hard_link(&path, leaf.attributes, first)?;
                    Ok(leaf.clone())
                }
                Ok(Found::New(source)) => {
                    lent_a_mode |= source.lent_mode;
                    let leaf = self.store(&path, &source, &mut buffer)?;
                    leaf.inspect(|leaf| links.remember(&source.stat, &path, leaf))
                }
                Err(why) => Err(why),
            };
            let change = match leaf {
                Ok(leaf) => Change::Leaf(Box::new(leaf)),
                Err(why) => self.skips.add(&path, why).map(|()| Change::Gone)?,
            };
            changes.push((path, change));
            self.meter.count_file()?;
        }
        if lent_a_mode {
            Tick::await_next()?;
        }
        Ok(())
    }

    /// The inner error is the file's own.
    fn store(&mut self, path: &Path, source: &Source, buffer: &mut [u8]) -> Result<io::Result<Leaf>> {
        let attributes = Attributes::of(&source.stat);
        self.archive.leaf(path, attributes, &source.body)?;
        let mut leaf = Leaf {
            attributes,
            // It is from before the reading, so a change during the reading shows next time.
            stamp: source.settled.then(|| Stamp::of(&source.stat)),
            origin: Origin { generation: self.generation, offset: self.archive.position() },
            body: source.body.clone(),
        };
        let (Some(file), Body::File(shape)) = (&source.file, &source.body) else { return Ok(Ok(leaf)) };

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
                self.meter.count_bytes(length)?;
                position += length as u64;
            }
        }
        Ok(early_end.transpose().map(|size| {
            if let Some(size) = size {
                (leaf.stamp, leaf.body) = (None, Body::File(shape.cut_at(size)));
            }
            leaf
        }))
    }
}

/// The stored leaves to which a path with several links might be one more.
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
    settled: bool,
    lent_mode: bool,
}

fn find<'a>(cursor: &mut Cursor, path: &Path, links: &'a Links) -> io::Result<Found<'a>> {
    let (folder, name) = cursor.locate(path)?;
    let tick = Tick::now()?;
    let stat = folder.stat_child(name)?;
    if let Some(link) = links.find(&stat) {
        return Ok(link);
    }
    let body = match kind(&stat) {
        SFlag::S_IFREG => return open_file(folder, name, tick).map(Found::New),
        SFlag::S_IFLNK => Body::Symlink(PathBuf::from(readlinkat(folder, name)?).into()),
        SFlag::S_IFIFO => Body::Fifo,
        _ => return Err(replaced()),
    };
    Ok(Found::New(Source { stat, body, file: None, settled: tick.is_past(ctime(&stat)), lent_mode: false }))
}

fn open_file(folder: &Handle, name: &OsStr, tick: Tick) -> io::Result<Source> {
    let (file, lent_mode) = match folder.open(name, OFlag::O_RDONLY) {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => (folder.open_unreadable(name)?, true),
        file => (file?, false),
    };
    let stat = fstat(&file)?;
    if kind(&stat) != SFlag::S_IFREG {
        return Err(replaced());
    }
    let has_holes = stat.st_blocks < stat.st_size / BLOCK as i64;
    let size = stat.st_size as u64;
    // A file system that compresses also uses few blocks.
    let sparse = has_holes.then(|| extents(&file, size).ok()).flatten();
    let sparse = sparse.filter(|extents| extents.first() != Some(&(0..size)));
    // A ctime of our own making is always fresh, and would have the file stored at every save.
    let settled = tick.is_past(if lent_mode { mtime(&stat) } else { ctime(&stat) });
    let body = Body::File(Shape { size, sparse });
    Ok(Source { stat, body, file: Some(file), settled, lent_mode })
}

fn replaced() -> io::Error {
    io::Error::other("changed its type during the save")
}

fn extents(file: &File, size: u64) -> nix::Result<Box<[Range<u64>]>> {
    let seek = |from: u64, whence| match lseek(file, from as i64, whence) {
        Err(Errno::ENXIO) => Ok(None),
        position => position.map(|position| Some(position as u64)),
    };
    let (mut extents, mut end) = (Vec::new(), 0);
    while end < size
        && let Some(data) = seek(end, Whence::SeekData)?.filter(|&data| data < size)
        && let Some(hole) = seek(data, Whence::SeekHole)?
    {
        // GNU tar reads each extent as whole blocks.
        let start = data - data % BLOCK;
        let hole = if extents.len() < MAX_EXTENTS { hole.max(data + 1) } else { size };
        end = hole.next_multiple_of(BLOCK).min(size);
        extents.push(start..end);
    }
    Ok(extents.into())
}
