//! What a tree held at one save, and where in the layers each file is.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use nix::sys::stat::FileStat;

use crate::digest::Digest;
use crate::path::{Ancestry, Name, TreePath};
use crate::stamp::{self, Stamp, Time};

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
    pub children: BTreeMap<Name, Node>,
}

pub enum Node {
    Folder(FolderId),
    Leaf(Box<Leaf>),
}

/// A folder's place in its index. Folders do not own each other, so nothing recurses on a deep tree.
#[derive(Clone, Copy)]
pub struct FolderId(usize);

const ROOT: FolderId = FolderId(0);

/// Anything but a folder.
#[derive(Clone)]
pub struct Leaf {
    pub attributes: Attributes,
    /// `None` if a later change might not show in the stamp.
    pub stamp: Option<Stamp>,
    /// For a file that can change while its stamp does not.
    pub digest: Option<Digest>,
    pub origin: Origin,
    pub body: Body,
}

/// Where a leaf is stored. Leaves of one origin are hard links to each other.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Origin {
    /// The layer's place in its chain. The full layer is 0.
    pub generation: usize,
    /// Where the leaf's bytes start in that layer's contents.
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

pub struct Index {
    folders: Vec<Folder>,
    /// The places of folders that are gone.
    vacant: Vec<FolderId>,
    /// Roughly the memory that the index takes.
    bytes: usize,
    /// The folder in which a path was last looked up.
    last_parent: Ancestry,
    /// The folders on the way there, as far as they exist.
    parent_folders: Vec<FolderId>,
}

impl Default for Index {
    fn default() -> Self {
        Self {
            folders: vec![Folder::default()],
            vacant: Vec::new(),
            bytes: 0,
            last_parent: Ancestry::default(),
            parent_folders: Vec::new(),
        }
    }
}

impl Index {
    pub fn root(&self) -> &Folder {
        self.folder(ROOT)
    }

    pub fn folder(&self, id: FolderId) -> &Folder {
        &self.folders[id.0]
    }

    /// Whether a change alters what a restore would give.
    pub fn is_altered_by(&mut self, path: &TreePath, change: &Change) -> bool {
        let parent = self.find_parent(path);
        match change {
            Change::Gone => self.child(parent, path.name()).is_some(),
            Change::Folder { attributes, .. } => {
                self.folder_at(parent, path).is_none_or(|old| self.folder(old).attributes != *attributes)
            }
            Change::Leaf(_) => true,
        }
    }

    /// Fails if [`Self::apply`] would exceed the memory limit with these changes.
    pub fn check_memory_for(&mut self, changes: &[(TreePath, Change)]) -> Result<()> {
        let mut bytes = self.bytes;
        for (path, change) in changes.iter().filter(|(path, _)| !path.is_root()) {
            let parent = self.find_parent(path);
            bytes = self.bytes_after(bytes, path.name(), self.child(parent, path.name()), change)?;
        }
        Ok(())
    }

    fn bytes_after(&self, before: usize, name: &OsStr, old: Option<&Node>, change: &Change) -> Result<usize> {
        let added = match (change, old) {
            (Change::Folder { .. }, Some(Node::Folder(_))) => return Ok(before),
            (Change::Folder { .. }, _) => ENTRY_BYTES + name.len(),
            (Change::Leaf(leaf), _) => ENTRY_BYTES + name.len() + leaf.body.bytes(),
            (Change::Gone, _) => 0,
        };
        let after = (before + added).saturating_sub(old.map_or(0, |old| self.bytes_of(name, old)));
        ensure!(after <= MAX_BYTES, "the list of its files would take more than {} GiB of memory", MAX_BYTES >> 30);
        Ok(after)
    }

    /// An entry's share of the index's memory, with all that it holds.
    fn bytes_of(&self, name: &OsStr, node: &Node) -> usize {
        let mut bytes = 0;
        let mut uncounted = vec![(name, node)];
        while let Some((name, node)) = uncounted.pop() {
            bytes += ENTRY_BYTES + name.len();
            match node {
                Node::Folder(id) => {
                    uncounted.extend(self.folder(*id).children.iter().map(|(name, node)| (&**name, node)))
                }
                Node::Leaf(leaf) => bytes += leaf.body.bytes(),
            }
        }
        bytes
    }

    /// Caches only the folders down to the parent, so a change at `path` itself keeps the cache valid.
    fn find_parent(&mut self, path: &TreePath) -> Option<FolderId> {
        let (parent, _) = path.split()?;
        let shared = self.last_parent.move_to(parent);
        self.parent_folders.truncate(shared);
        let mut folder = self.parent_folders.last().copied().unwrap_or(ROOT);
        for name in self.last_parent.names_after(self.parent_folders.len()) {
            let Node::Folder(child) = self.folders[folder.0].children.get(name)? else { return None };
            folder = *child;
            self.parent_folders.push(folder);
        }
        Some(folder)
    }

    fn child(&self, parent: Option<FolderId>, name: &OsStr) -> Option<&Node> {
        self.folder(parent?).children.get(name)
    }

    fn folder_at(&self, parent: Option<FolderId>, path: &TreePath) -> Option<FolderId> {
        match self.child(parent, path.name()) {
            Some(Node::Folder(id)) => Some(*id),
            _ => path.is_root().then_some(ROOT),
        }
    }

    /// A folder's change must come before those inside it.
    pub fn apply(&mut self, path: &TreePath, change: Change) -> Result<()> {
        let parent = self.find_parent(path);
        if let Change::Folder { attributes, listed } = change
            && let Some(id) = self.folder_at(parent, path)
        {
            let folder = &mut self.folders[id.0];
            folder.attributes = attributes;
            folder.listed = listed;
            return Ok(());
        }
        let Some((_, name)) = path.split() else { bail!("the root must be a folder") };
        let bytes = self.bytes_after(self.bytes, name, self.child(parent, name), &change)?;
        let parent = parent.with_context(|| format!("{path} is not in a folder"))?;
        let new = match change {
            Change::Gone => None,
            Change::Folder { attributes, listed } => {
                Some(Node::Folder(self.add_folder(Folder { attributes, listed, children: BTreeMap::new() })))
            }
            Change::Leaf(leaf) => Some(Node::Leaf(leaf)),
        };
        let parent = &mut self.folders[parent.0];
        let old = match new {
            Some(node) => parent.children.insert(name.clone(), node),
            None => {
                // The entry may only have been skipped, and must then be found again.
                parent.listed = None;
                parent.children.remove(name)
            }
        };
        self.release(old);
        self.bytes = bytes;
        Ok(())
    }

    fn add_folder(&mut self, folder: Folder) -> FolderId {
        let Some(id) = self.vacant.pop() else {
            self.folders.push(folder);
            return FolderId(self.folders.len() - 1);
        };
        self.folders[id.0] = folder;
        id
    }

    fn release(&mut self, removed: Option<Node>) {
        let mut removed = Vec::from_iter(removed);
        while let Some(node) = removed.pop() {
            if let Node::Folder(id) = node {
                removed.extend(std::mem::take(&mut self.folders[id.0]).children.into_values());
                self.vacant.push(id);
            }
        }
    }

    /// Everything but the root, each folder just before what it holds.
    pub fn walk(&self) -> impl Iterator<Item = (TreePath, &Node)> {
        let mut stack = vec![(TreePath::default(), self.root().children.iter())];
        std::iter::from_fn(move || {
            loop {
                let (parent, children) = stack.last_mut()?;
                let Some((name, node)) = children.next() else {
                    stack.pop();
                    continue;
                };
                let path = parent.join(name.clone());
                if let Node::Folder(id) = node {
                    stack.push((path.clone(), self.folder(*id).children.iter()));
                }
                return Some((path, node));
            }
        })
    }

    /// Every folder but the root, each before those inside it.
    pub fn subfolders(&self) -> impl Iterator<Item = (TreePath, Attributes)> {
        self.walk().filter_map(|(path, node)| match node {
            Node::Folder(id) => Some((path, self.folder(*id).attributes)),
            Node::Leaf(_) => None,
        })
    }

    /// The leaves in the order in which the layers hold them, so hard links are neighbours.
    pub fn leaves_by_origin(&mut self) -> Vec<(TreePath, &mut Leaf)> {
        let mut leaves = Vec::new();
        let mut folders: Vec<_> = self.folders.iter_mut().map(Some).collect();
        let mut unvisited = vec![(TreePath::default(), ROOT)];
        while let Some((parent, id)) = unvisited.pop() {
            for (name, node) in folders[id.0].take().into_iter().flat_map(|folder| &mut folder.children) {
                match node {
                    Node::Folder(child) => unvisited.push((parent.join(name.clone()), *child)),
                    Node::Leaf(leaf) => leaves.push((parent.join(name.clone()), &mut **leaf)),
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

    fn path_of(text: &str) -> TreePath {
        text.split('/').fold(TreePath::default(), |parent, name| parent.join(OsStr::new(name).into()))
    }

    fn folder() -> Change {
        Change::Folder { attributes: Attributes::default(), listed: None }
    }

    fn symlink(length: usize) -> Change {
        let body = Body::Symlink(Path::new(&"t".repeat(length)).into());
        let origin = Origin { generation: 0, offset: 0 };
        Change::Leaf(Box::new(Leaf { attributes: Attributes::default(), stamp: None, digest: None, origin, body }))
    }

    #[test]
    fn only_what_it_still_holds_counts_against_its_limit() {
        let mut index = Index { bytes: MAX_BYTES - 4 * ENTRY_BYTES, ..Index::default() };
        for _ in 0..10 {
            let changes = [("a", folder()), ("a/b", symlink(1)), ("a/b", symlink(ENTRY_BYTES)), ("a", folder())];
            for (path, change) in changes {
                index.apply(&path_of(path), change).unwrap();
            }
            assert!(index.check_memory_for(&[(path_of("c"), folder())]).is_err());
            assert!(index.apply(&path_of("c"), folder()).is_err());
            index.apply(&path_of("a"), Change::Gone).unwrap();
        }
        assert_eq!(index.bytes, MAX_BYTES - 4 * ENTRY_BYTES);
    }
}
