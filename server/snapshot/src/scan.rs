//! Finds where a tree differs from its index, on two threads. An unchanged file costs one `fstatat`.

use std::collections::BTreeMap;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::{io, panic, thread};

use anyhow::{Context, Result};
use nix::sys::stat::SFlag;

use crate::Tree;
use crate::access::{Handle, kind};
use crate::cursor::Cursor;
use crate::hashed::{HashedFile, HashedFiles};
use crate::index::{Attributes, Change, Folder, Index, Node};
use crate::path::{MAX_PATH_BYTES, Name, TreePath, sort_by_path};
use crate::report::{Meter, Skips};
use crate::stamp::{Stamp, Tick, ctime};

const NAMES_PER_REPORT: usize = 256;
/// A folder in the queue keeps its parent open. So from this depth on, one thread walks a folder to its end.
const MAX_QUEUED_DEPTH: usize = 64;

#[derive(Default)]
pub struct Differences<'a> {
    /// Folders that are new or changed, and whatever is gone.
    pub changes: Vec<(TreePath, Change)>,
    /// The leaves to store.
    pub leaves: Vec<NewLeaf<'a>>,
    /// The sum of their sizes.
    pub bytes: u64,
}

pub struct NewLeaf<'a> {
    pub path: TreePath,
    pub hashed: Option<Box<HashedFile<'a>>>,
}

/// Both lists come sorted, so a folder precedes what it holds.
pub fn scan<'h>(
    tree: &Tree,
    index: &Index,
    hashed: &'h [HashedFiles],
    meter: &Meter,
    skips: &Skips,
) -> Result<Differences<'h>> {
    let queue = Queue::default();
    let tick = Tick::now()?;
    let scanner = || Scanner {
        index,
        hashed,
        queue: &queue,
        tick,
        meter,
        skips,
        found: Differences::default(),
        subfolders: Vec::new(),
    };
    let mut first = scanner();
    first.visit_and_queue(Handle::root(tree)?, &TreePath::default(), Some(index.root()))?;
    let (own_result, helper_result) = thread::scope(|scope| {
        // If no second thread can be started, this thread scans everything.
        let helper = thread::Builder::new().spawn_scoped(scope, || scanner().run()).ok();
        (first.run(), helper.map(|helper| helper.join().unwrap_or_else(|cause| panic::resume_unwind(cause))))
    });
    let mut found = own_result?;
    let more = helper_result.transpose()?.unwrap_or_default();
    found.changes.extend(more.changes);
    found.leaves.extend(more.leaves);
    found.bytes = found.bytes.saturating_add(more.bytes);
    sort_by_path(&mut found.changes, |(path, _)| path);
    sort_by_path(&mut found.leaves, |leaf| &leaf.path);
    Ok(found)
}

struct Scanner<'a, 'index, 'h> {
    index: &'index Index,
    hashed: &'h [HashedFiles],
    queue: &'a Queue<'index>,
    /// From before any folder was looked at.
    tick: Tick,
    meter: &'a Meter<'a>,
    skips: &'a Skips,
    found: Differences<'h>,
    /// Found and not yet visited, each with what the index has for it.
    subfolders: Vec<(TreePath, Option<&'index Folder>)>,
}

impl<'index, 'h> Scanner<'_, 'index, 'h> {
    fn run(mut self) -> Result<Differences<'h>> {
        let _close_on_exit = CloseOnDrop(self.queue);
        while let Some(Subfolder { parent, path, old }) = self.queue.take() {
            match parent.folder(path.name()) {
                Ok(folder) if path.depth() < MAX_QUEUED_DEPTH => self.visit_and_queue(folder, &path, old)?,
                Ok(folder) => self.visit_all(folder, path, old)?,
                Err(error) => self.skip(path, error)?,
            }
            self.queue.finish_one();
        }
        Ok(self.found)
    }

    fn visit_and_queue(&mut self, folder: Handle, path: &TreePath, old: Option<&'index Folder>) -> Result<()> {
        self.visit(&folder, path, old)?;
        let parent = Arc::new(folder);
        for (path, old) in self.subfolders.drain(..) {
            self.queue.put(Subfolder { parent: parent.clone(), path, old });
        }
        Ok(())
    }

    fn visit_all(&mut self, top: Handle, path: TreePath, old: Option<&'index Folder>) -> Result<()> {
        let mut cursor = Cursor::within(top, &path);
        self.subfolders.push((path, old));
        while let Some((path, old)) = self.subfolders.pop() {
            match cursor.folder(&path) {
                Ok(folder) => self.visit(folder, &path, old)?,
                Err(error) => self.skip(path, error)?,
            }
        }
        Ok(())
    }

    fn visit(&mut self, folder: &Handle, path: &TreePath, old: Option<&'index Folder>) -> Result<()> {
        let stamp = Stamp::of(&folder.stat);
        let old_children = old.into_iter().flat_map(|old| &old.children);
        let old_children = old_children.map(|(name, node)| (name, Some(node)));
        if old.is_some_and(|old| old.listed == Some(stamp)) {
            return self.compare_all(folder, path, old_children);
        }

        let mut listed = self.tick.is_past(ctime(&folder.stat)).then_some(stamp);
        let names = match self.list(folder)? {
            Ok(names) => names,
            Err(error) if path.is_root() => return Err(error).context("cannot list it"),
            Err(error) => {
                self.skips.add(path, error)?;
                listed = None;
                Vec::new()
            }
        };
        let attributes = Attributes::of(&folder.stat);
        self.found.changes.push((path.clone(), Change::Folder { attributes, listed }));
        let mut unmatched: BTreeMap<_, _> = old_children.collect();
        let children = names.iter().map(|name| (name, unmatched.remove(name).flatten()));
        self.compare_all(folder, path, children)?;
        self.found.changes.extend(unmatched.into_keys().map(|name| (path.join(name.clone()), Change::Gone)));
        Ok(())
    }

    /// The inner error concerns only this folder, whose contents are then skipped.
    fn list(&self, folder: &Handle) -> Result<io::Result<Vec<Name>>> {
        let mut names = Vec::new();
        let listing = match folder.names() {
            Ok(listing) => listing,
            Err(error) => return Ok(Err(error)),
        };
        for name in listing {
            match name {
                Ok(name) => names.push(Name::from(name)),
                Err(error) => return Ok(Err(error)),
            }
            if names.len() % NAMES_PER_REPORT == 0 {
                self.meter.report_progress()?;
            }
        }
        // A name that is removed and made again during the listing can come twice.
        names.sort_unstable();
        names.dedup();
        Ok(Ok(names))
    }

    fn compare_all<'n>(
        &mut self,
        folder: &Handle,
        path: &TreePath,
        children: impl Iterator<Item = (&'n Name, Option<&'index Node>)>,
    ) -> Result<()> {
        self.meter.report_progress()?;
        for (count, (name, old)) in (1..).zip(children) {
            self.compare(folder, path, name, old)?;
            if count % NAMES_PER_REPORT == 0 {
                self.meter.report_progress()?;
            }
        }
        Ok(())
    }

    fn compare(&mut self, folder: &Handle, parent: &TreePath, name: &Name, old: Option<&'index Node>) -> Result<()> {
        let path = || parent.join(name.clone());
        let stat = match folder.stat_child(name) {
            Ok(stat) => stat,
            Err(error) => return self.skip(path(), error),
        };
        match (kind(&stat), old) {
            _ if parent.length() + name.len() >= MAX_PATH_BYTES => {
                let error = io::Error::other(format!("its path is longer than {} MiB", MAX_PATH_BYTES >> 20));
                self.skips.add(&path(), error)?;
            }
            (SFlag::S_IFDIR, Some(Node::Folder(old))) => self.subfolders.push((path(), Some(self.index.folder(*old)))),
            (SFlag::S_IFDIR, _) => self.subfolders.push((path(), None)),
            (SFlag::S_IFSOCK, _) => self.found.changes.push((path(), Change::Gone)),
            (SFlag::S_IFBLK | SFlag::S_IFCHR, _) => self.skip(path(), io::Error::other("a device"))?,
            (_, Some(Node::Leaf(old)))
                if old.stamp == Some(Stamp::of(&stat)) && old.has_contents_of(folder, name, self.meter)? => {}
            _ => {
                let hashed = self.hashed.iter().find_map(|files| files.find(&stat)).map(Box::new);
                self.found.leaves.push(NewLeaf { path: path(), hashed });
                self.found.bytes = self.found.bytes.saturating_add(stat.st_size as u64);
            }
        }
        Ok(())
    }

    fn skip(&mut self, path: TreePath, error: io::Error) -> Result<()> {
        self.skips.add(&path, error)?;
        self.found.changes.push((path, Change::Gone));
        Ok(())
    }
}

struct Subfolder<'index> {
    parent: Arc<Handle>,
    path: TreePath,
    old: Option<&'index Folder>,
}

/// The folders still to visit. The newest goes first, which keeps few parents open.
#[derive(Default)]
struct Queue<'index> {
    state: Mutex<QueueState<'index>>,
    changed: Condvar,
}

#[derive(Default)]
struct QueueState<'index> {
    waiting: Vec<Subfolder<'index>>,
    being_visited: usize,
    closed: bool,
}

impl<'index> Queue<'index> {
    fn lock(&self) -> MutexGuard<'_, QueueState<'index>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn put(&self, folder: Subfolder<'index>) {
        self.lock().waiting.push(folder);
        self.changed.notify_one();
    }

    fn take(&self) -> Option<Subfolder<'index>> {
        let more_may_come = |state: &mut QueueState| state.waiting.is_empty() && state.being_visited > 0;
        let state = self.changed.wait_while(self.lock(), |state| !state.closed && more_may_come(state));
        let mut state = state.unwrap_or_else(PoisonError::into_inner);
        let folder = state.waiting.pop().filter(|_| !state.closed)?;
        state.being_visited += 1;
        Some(folder)
    }

    fn finish_one(&self) {
        self.lock().being_visited -= 1;
    }
}

/// Closes the queue when a thread finishes, fails or panics, so that the other thread stops too.
struct CloseOnDrop<'a, 'index>(&'a Queue<'index>);

impl Drop for CloseOnDrop<'_, '_> {
    fn drop(&mut self) {
        self.0.lock().closed = true;
        self.0.changed.notify_all();
    }
}
