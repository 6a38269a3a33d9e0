//! What a tree held at one save, and where in the layers each file is.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use nix::sys::stat::FileStat;

use crate::stamp::{self, Stamp, Time};

/// Each level of folders takes a stack frame, and a descriptor in each thread that is inside it.
pub const MAX_DEPTH: usize = 256;
/// A manifest may be compressed thousands of times, so the size of a layer does not bound its index.
const MAX_BYTES: usize = 2 << 30;
/// Roughly what an entry takes beside its name, its target and its extents.
const ENTRY_BYTES: usize = 256;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Attributes {
    pub mode: u32,
    pub mtime: Time,
}

impl Attributes {
    pub fn of(stat: &FileStat) -> Self {
        Self { mode: stat.st_mode & 0o7777, mtime: stamp::mtime(stat) }
    }
}

#[derive(Default)]
pub struct Folder {
    pub attributes: Attributes,
    /// While the folder has this stamp, it holds no names but those of `children`.
    pub listed: Option<Stamp>,
    pub children: BTreeMap<Box<OsStr>, Node>,
}

pub enum Node {
    Folder(Box<Folder>),
    Leaf(Box<Leaf>),
}

impl Node {
    /// Its share of the index's memory, with all that it holds.
    fn bytes(&self, name: &OsStr) -> usize {
        let held: usize = match self {
            Self::Folder(folder) => folder.children.iter().map(|(name, node)| node.bytes(name)).sum(),
            Self::Leaf(leaf) => leaf.body.bytes(),
        };
        ENTRY_BYTES + name.len() + held
    }
}

/// Anything but a folder.
#[derive(Clone)]
pub struct Leaf {
    pub attributes: Attributes,
    /// `None` if a later change might not show in the stamp.
    pub stamp: Option<Stamp>,
    pub origin: Origin,
    pub body: Body,
}

/// Where a leaf is stored. Leaves of one origin are hard links to each other.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Origin {
    /// The layer's place in its chain. The full layer is 0.
    pub generation: usize,
    /// The first byte after the leaf's headers, in the uncompressed archive.
    pub offset: u64,
}

#[derive(Clone)]
pub enum Body {
    File(Shape),
    Symlink(Box<Path>),
    Fifo,
}

impl Body {
    fn bytes(&self) -> usize {
        match self {
            Self::File(Shape { sparse: Some(extents), .. }) => extents.len() * size_of::<Range<u64>>(),
            Self::Symlink(target) => target.as_os_str().len(),
            Self::File(_) | Self::Fifo => 0,
        }
    }
}

/// Which of a file's bytes are stored.
#[derive(Clone)]
pub struct Shape {
    pub size: u64,
    /// For a file with holes, the parts between them, in order.
    pub sparse: Option<Box<[Range<u64>]>>,
}

impl Shape {
    pub fn extents(&self) -> impl Iterator<Item = Range<u64>> {
        let whole = self.sparse.is_none().then_some(0..self.size);
        self.sparse.iter().flatten().cloned().chain(whole)
    }

    pub fn stored_bytes(&self) -> u64 {
        self.extents().map(|extent| extent.end - extent.start).sum()
    }

    pub fn cut_at(&self, size: u64) -> Self {
        let kept = self.extents().filter(|extent| extent.start < size);
        let kept = kept.map(|extent| extent.start..extent.end.min(size));
        Self { size, sparse: self.sparse.is_some().then(|| kept.collect()) }
    }
}

/// What has become of one path.
pub enum Change {
    Gone,
    Folder { attributes: Attributes, listed: Option<Stamp> },
    Leaf(Box<Leaf>),
}

/// A path that shares its folders with its neighbours. Whole paths could take hundreds of times the index's memory.
#[derive(Clone, Default)]
pub struct Place<'a>(Option<Arc<(Place<'a>, &'a OsStr)>>);

impl<'a> Place<'a> {
    fn join(&self, name: &'a OsStr) -> Self {
        Self(Some(Arc::new((self.clone(), name))))
    }

    pub fn path(&self) -> PathBuf {
        let Some((parent, name)) = self.0.as_deref() else { return PathBuf::new() };
        let mut path = parent.path();
        path.push(name);
        path
    }
}

/// Paths are relative to the root, whose own path is empty.
#[derive(Default)]
pub struct Index {
    pub root: Folder,
    /// Roughly the memory that it takes.
    bytes: usize,
}

impl Index {
    /// Whether a change alters what a restore would give.
    pub fn is_altered_by(&self, path: &Path, change: &Change) -> bool {
        match change {
            Change::Gone => self.node(path).is_some(),
            Change::Folder { attributes, .. } => self.folder(path).is_none_or(|old| old.attributes != *attributes),
            Change::Leaf(_) => true,
        }
    }

    /// Fails if [`Self::apply`] would find no room for these.
    pub fn check_room_for(&self, changes: &[(PathBuf, Change)]) -> Result<()> {
        changes.iter().try_fold(self.bytes, |bytes, (path, change)| self.bytes_after(bytes, path, change)).map(drop)
    }

    fn bytes_after(&self, before: usize, path: &Path, change: &Change) -> Result<usize> {
        let (Some(name), old) = (path.file_name(), self.node(path)) else { return Ok(before) };
        let added = match (change, old) {
            (Change::Folder { .. }, Some(Node::Folder(_))) => return Ok(before),
            (Change::Folder { .. }, _) => ENTRY_BYTES + name.len(),
            (Change::Leaf(leaf), _) => ENTRY_BYTES + name.len() + leaf.body.bytes(),
            (Change::Gone, _) => 0,
        };
        let after = (before + added).saturating_sub(old.map_or(0, |old| old.bytes(name)));
        ensure!(after <= MAX_BYTES, "the list of its files would take more than {} GiB of memory", MAX_BYTES >> 30);
        Ok(after)
    }

    fn node(&self, path: &Path) -> Option<&Node> {
        self.folder(path.parent()?)?.children.get(path.file_name()?)
    }

    fn folder(&self, path: &Path) -> Option<&Folder> {
        path.iter().try_fold(&self.root, |folder, name| match folder.children.get(name)? {
            Node::Folder(child) => Some(&**child),
            Node::Leaf(_) => None,
        })
    }

    fn folder_mut(&mut self, path: &Path) -> Option<&mut Folder> {
        path.iter().try_fold(&mut self.root, |folder, name| match folder.children.get_mut(name)? {
            Node::Folder(child) => Some(&mut **child),
            Node::Leaf(_) => None,
        })
    }

    /// A folder's change must come before those inside it.
    pub fn apply(&mut self, path: &Path, change: Change) -> Result<()> {
        if let Change::Folder { attributes, listed } = change
            && let Some(folder) = self.folder_mut(path)
        {
            (folder.attributes, folder.listed) = (attributes, listed);
            return Ok(());
        }
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
            bail!("the root must be a folder");
        };
        let bytes = self.bytes_after(self.bytes, path, &change)?;
        let parent = self.folder_mut(parent).with_context(|| format!("{path:?} is not in a folder"))?;
        match change {
            Change::Gone => {
                // It may only have been skipped, and must then be found again.
                parent.listed = None;
                parent.children.remove(name)
            }
            Change::Folder { attributes, listed } => {
                let folder = Folder { attributes, listed, children: BTreeMap::new() };
                parent.children.insert(name.into(), Node::Folder(Box::new(folder)))
            }
            Change::Leaf(leaf) => parent.children.insert(name.into(), Node::Leaf(leaf)),
        };
        self.bytes = bytes;
        Ok(())
    }

    /// Everything but the root, each folder before what it holds.
    pub fn walk(&self) -> impl Iterator<Item = (PathBuf, &Node)> {
        let mut stack = vec![(PathBuf::new(), self.root.children.iter())];
        std::iter::from_fn(move || {
            loop {
                let (parent, children) = stack.last_mut()?;
                let Some((name, node)) = children.next() else {
                    stack.pop();
                    continue;
                };
                let path = parent.join(&**name);
                if let Node::Folder(folder) = node {
                    stack.push((path.clone(), folder.children.iter()));
                }
                return Some((path, node));
            }
        })
    }

    /// The root and every other folder, each before those inside it.
    pub fn folders(&self) -> Vec<(Place<'_>, Attributes)> {
        let (mut folders, mut unvisited) = (Vec::new(), vec![(Place::default(), &self.root)]);
        while let Some((place, folder)) = unvisited.pop() {
            for (name, node) in &folder.children {
                if let Node::Folder(child) = node {
                    unvisited.push((place.join(name), child));
                }
            }
            folders.push((place, folder.attributes));
        }
        folders
    }

    /// The leaves in the order in which the layers hold them, so hard links are neighbours.
    pub fn leaves_by_origin(&mut self) -> Vec<(Place<'_>, &mut Leaf)> {
        let mut leaves = Vec::new();
        let mut folders = vec![(Place::default(), &mut self.root)];
        while let Some((parent, folder)) = folders.pop() {
            for (name, node) in &mut folder.children {
                match node {
                    Node::Folder(folder) => folders.push((parent.join(name), folder)),
                    Node::Leaf(leaf) => leaves.push((parent.join(name), &mut **leaf)),
                }
            }
        }
        leaves.sort_by_key(|(_, leaf)| leaf.origin);
        leaves
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn folder() -> Change {
        Change::Folder { attributes: Attributes::default(), listed: None }
    }

    fn symlink(length: usize) -> Change {
        let (body, origin) =
            (Body::Symlink(Path::new(&"t".repeat(length)).into()), Origin { generation: 0, offset: 0 });
        Change::Leaf(Box::new(Leaf { attributes: Attributes::default(), stamp: None, origin, body }))
    }

    #[test]
    fn only_what_it_still_holds_counts_against_its_limit() {
        let mut index = Index { bytes: MAX_BYTES - 4 * ENTRY_BYTES, ..Index::default() };
        for _ in 0..10 {
            let changes = [("a", folder()), ("a/b", symlink(1)), ("a/b", symlink(ENTRY_BYTES)), ("a", folder())];
            for (path, change) in changes {
                index.apply(Path::new(path), change).unwrap();
            }
            assert!(index.check_room_for(&[(PathBuf::from("c"), folder())]).is_err());
            assert!(index.apply(Path::new("c"), folder()).is_err());
            index.apply(Path::new("a"), Change::Gone).unwrap();
        }
        assert_eq!(index.bytes, MAX_BYTES - 4 * ENTRY_BYTES);
    }
}
