//! Paths inside a tree. A path shares its folders with its neighbours, and each user of paths moves from one to the
//! next by their difference. Whole paths would cost time and memory by the square of a tree's depth.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

/// Four million folders with names of one letter. It bounds a line of a manifest.
pub const MAX_PATH_BYTES: usize = 8 << 20;
const MAX_PRINTED_CHARS: usize = 300;

pub type Name = Arc<OsStr>;

/// Relative to the root, whose own path is the default.
#[derive(Clone, Default)]
pub struct TreePath(Option<Arc<Component>>);

struct Component {
    parent: TreePath,
    name: Name,
    depth: usize,
    length: usize,
}

impl Drop for Component {
    /// The default drop would take a stack frame for each folder.
    fn drop(&mut self) {
        let mut next = self.parent.0.take();
        while let Some(mut unshared) = next.and_then(Arc::into_inner) {
            next = unshared.parent.0.take();
        }
    }
}

impl TreePath {
    pub fn join(&self, name: Name) -> Self {
        let length = self.length() + usize::from(!self.is_root()) + name.len();
        Self(Some(Arc::new(Component { parent: self.clone(), name, depth: self.depth() + 1, length })))
    }

    pub fn is_root(&self) -> bool {
        self.0.is_none()
    }

    /// Its folder and its last name. The root has neither.
    pub fn split(&self) -> Option<(&Self, &Name)> {
        self.0.as_deref().map(|last| (&last.parent, &last.name))
    }

    /// Its last name, which is empty for the root.
    pub fn name(&self) -> &OsStr {
        self.0.as_deref().map_or(OsStr::new(""), |last| &last.name)
    }

    /// The number of its names.
    pub fn depth(&self) -> usize {
        self.0.as_deref().map_or(0, |last| last.depth)
    }

    /// In bytes, with slashes between its names.
    pub fn length(&self) -> usize {
        self.0.as_deref().map_or(0, |last| last.length)
    }

    /// The same for a path and its clones, but not for an equal path that was built apart.
    fn identity(&self) -> Option<*const Component> {
        self.0.as_ref().map(Arc::as_ptr)
    }
}

/// As part of one log line.
impl fmt::Display for TreePath {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let mut text = PathText::default().of(self).to_string_lossy().replace(char::is_control, "?");
        if let Some((end, _)) = text.char_indices().nth(MAX_PRINTED_CHARS) {
            text.replace_range(end.., "...");
        }
        out.write_str(&text)
    }
}

/// The last path that was used, with each of its folders.
#[derive(Default)]
pub struct Ancestry(Vec<TreePath>);

impl Ancestry {
    /// Returns the number of names that `path` is known to share with the last path.
    pub fn move_to(&mut self, path: &TreePath) -> usize {
        let mut shared = path;
        let mut added = Vec::new();
        while let Some((parent, _)) = shared.split()
            && self.0.get(parent.depth()).is_none_or(|known| known.identity() != shared.identity())
        {
            added.push(shared.clone());
            shared = parent;
        }
        self.0.truncate(shared.depth());
        self.0.extend(added.into_iter().rev());
        shared.depth()
    }

    /// The path's first `depth` names, if it has so many.
    pub fn prefix(&self, depth: usize) -> Option<TreePath> {
        match depth.checked_sub(1) {
            Some(last) => self.0.get(last).cloned(),
            None => Some(TreePath::default()),
        }
    }

    pub fn names_after(&self, depth: usize) -> impl Iterator<Item = &OsStr> {
        self.0.get(depth..).unwrap_or_default().iter().map(TreePath::name)
    }
}

/// Writes paths out in full.
#[derive(Default)]
pub struct PathText {
    last: Ancestry,
    bytes: Vec<u8>,
}

impl PathText {
    pub fn of(&mut self, path: &TreePath) -> &Path {
        let shared = self.last.move_to(path);
        self.bytes.truncate(self.last.prefix(shared).unwrap_or_default().length());
        for name in self.last.names_after(shared) {
            if !self.bytes.is_empty() {
                self.bytes.push(b'/');
            }
            self.bytes.extend_from_slice(name.as_bytes());
        }
        Path::new(OsStr::from_bytes(&self.bytes))
    }
}

/// Sorts by name, with each folder just before what it holds. The paths must come from one walk of a tree.
pub fn sort_by_path<T>(items: &mut [T], path_of: impl Fn(&T) -> &TreePath) {
    let mut seen = HashSet::new();
    let mut children: HashMap<_, Vec<&TreePath>> = HashMap::new();
    for mut path in items.iter().map(&path_of) {
        while let Some((parent, _)) = path.split()
            && seen.insert(path.identity())
        {
            children.entry(parent.identity()).or_default().push(path);
            path = parent;
        }
    }

    let mut ranks = HashMap::with_capacity(seen.len() + 1);
    let mut unranked = vec![TreePath::default().identity()];
    while let Some(next) = unranked.pop() {
        ranks.insert(next, ranks.len());
        let mut held = children.remove(&next).unwrap_or_default();
        held.sort_by_key(|path| path.name());
        unranked.extend(held.iter().rev().map(|path| path.identity()));
    }
    items.sort_by_cached_key(|item| ranks.get(&path_of(item).identity()).copied());
}
