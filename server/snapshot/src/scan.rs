//! Finds where a tree differs from its index, on two threads. An unchanged file costs one `fstatat`.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::{io, panic, thread};

use anyhow::{Context, Result};
use nix::sys::stat::SFlag;

use crate::Tree;
use crate::access::{Handle, kind};
use crate::index::{Attributes, Change, Folder, Index, MAX_DEPTH, Node};
use crate::report::{Meter, Skips};
use crate::stamp::{Stamp, Tick, ctime};

const NAMES_PER_PULSE: usize = 256;

#[derive(Default)]
pub struct Differences {
    /// Folders that are new or changed, and whatever is gone.
    pub changes: Vec<(PathBuf, Change)>,
    /// The leaves to store.
    pub leaves: Vec<PathBuf>,
}

/// Both lists come sorted, so a folder precedes what it holds.
pub fn scan(tree: &Tree, index: &Index, meter: &Meter, skips: &Skips) -> Result<Differences> {
    let (queue, tick) = (Queue::default(), Tick::now()?);
    let scanner = || Scanner { queue: &queue, tick, meter, skips, found: Differences::default() };
    let mut first = scanner();
    first.visit(Handle::root(tree)?, Path::new(""), Some(&index.root))?;
    let (mine, helpers) = thread::scope(|scope| {
        // Where no thread can be had, one does it all.
        let helper = thread::Builder::new().spawn_scoped(scope, || scanner().run()).ok();
        (first.run(), helper.map(|helper| helper.join().unwrap_or_else(|cause| panic::resume_unwind(cause))))
    });
    let (mut found, more) = (mine?, helpers.transpose()?.unwrap_or_default());
    found.changes.extend(more.changes);
    found.leaves.extend(more.leaves);
    found.changes.sort_by(|(a, _), (b, _)| a.cmp(b));
    found.leaves.sort();
    Ok(found)
}

struct Scanner<'a, 'index> {
    queue: &'a Queue<'index>,
    /// From before any folder was looked at.
    tick: Tick,
    meter: &'a Meter<'a>,
    skips: &'a Skips,
    found: Differences,
}

impl<'index> Scanner<'_, 'index> {
    fn run(mut self) -> Result<Differences> {
        let _leaving = Leaving(self.queue);
        while let Some(Subfolder { parent, path, old }) = self.queue.take() {
            match parent.folder(path.file_name().unwrap_or_default()) {
                Ok(folder) => self.visit(folder, &path, old)?,
                Err(why) => self.skip(path, why)?,
            }
            self.queue.finish_one();
        }
        Ok(self.found)
    }

    fn visit(&mut self, folder: Handle, path: &Path, old: Option<&'index Folder>) -> Result<()> {
        let (stamp, folder) = (Stamp::of(&folder.stat), Arc::new(folder));
        let old_children = old.into_iter().flat_map(|old| &old.children);
        let old_children = old_children.map(|(name, node)| (&**name, Some(node)));
        if old.is_some_and(|old| old.listed == Some(stamp)) {
            return self.compare_all(&folder, path, old_children);
        }

        let mut listed = self.tick.is_past(ctime(&folder.stat)).then_some(stamp);
        let names = match self.list(&folder)? {
            Ok(names) => names,
            Err(why) if path.as_os_str().is_empty() => return Err(why).context("cannot list it"),
            Err(why) => {
                self.skips.add(path, why)?;
                listed = None;
                Vec::new()
            }
        };
        let attributes = Attributes::of(&folder.stat);
        self.found.changes.push((path.into(), Change::Folder { attributes, listed }));
        let mut unmatched: BTreeMap<_, _> = old_children.collect();
        let children = names.iter().map(|name| (&**name, unmatched.remove(&**name).flatten()));
        self.compare_all(&folder, path, children)?;
        self.found.changes.extend(unmatched.into_keys().map(|name| (path.join(name), Change::Gone)));
        Ok(())
    }

    /// The inner error is the folder's own.
    fn list(&self, folder: &Handle) -> Result<io::Result<Vec<Box<OsStr>>>> {
        let mut names = Vec::new();
        let listing = match folder.names() {
            Ok(listing) => listing,
            Err(why) => return Ok(Err(why)),
        };
        for name in listing {
            match name {
                Ok(name) => names.push(name.into_boxed_os_str()),
                Err(why) => return Ok(Err(why)),
            }
            if names.len() % NAMES_PER_PULSE == 0 {
                self.meter.pulse()?;
            }
        }
        // A name that is removed and made again during the listing can come twice.
        names.sort_unstable();
        names.dedup();
        Ok(Ok(names))
    }

    fn compare_all<'n>(
        &mut self,
        folder: &Arc<Handle>,
        path: &Path,
        children: impl Iterator<Item = (&'n OsStr, Option<&'index Node>)>,
    ) -> Result<()> {
        self.meter.pulse()?;
        for (count, (name, old)) in (1..).zip(children) {
            self.compare(folder, path, name, old)?;
            if count % NAMES_PER_PULSE == 0 {
                self.meter.pulse()?;
            }
        }
        Ok(())
    }

    fn compare(&mut self, folder: &Arc<Handle>, parent: &Path, name: &OsStr, old: Option<&'index Node>) -> Result<()> {
        let path = || parent.join(name);
        let stat = match folder.stat_child(name) {
            Ok(stat) => stat,
            Err(why) => return self.skip(path(), why),
        };
        match (kind(&stat), old) {
            (SFlag::S_IFDIR, _) if parent.iter().count() >= MAX_DEPTH => {
                self.skip(path(), io::Error::other(format!("more than {MAX_DEPTH} folders deep")))?;
            }
            (SFlag::S_IFDIR, Some(Node::Folder(old))) => {
                self.queue.put(Subfolder { parent: folder.clone(), path: path(), old: Some(old) });
            }
            (SFlag::S_IFDIR, _) => self.queue.put(Subfolder { parent: folder.clone(), path: path(), old: None }),
            (SFlag::S_IFSOCK, _) => self.found.changes.push((path(), Change::Gone)),
            (SFlag::S_IFBLK | SFlag::S_IFCHR, _) => self.skip(path(), io::Error::other("a device"))?,
            (_, Some(Node::Leaf(old))) if old.stamp == Some(Stamp::of(&stat)) => {}
            _ => self.found.leaves.push(path()),
        }
        Ok(())
    }

    fn skip(&mut self, path: PathBuf, why: io::Error) -> Result<()> {
        self.skips.add(&path, why)?;
        self.found.changes.push((path, Change::Gone));
        Ok(())
    }
}

struct Subfolder<'index> {
    parent: Arc<Handle>,
    path: PathBuf,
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

/// A thread leaves when all is done, or by an error or a panic. In each case the other must stop too.
struct Leaving<'a, 'index>(&'a Queue<'index>);

impl Drop for Leaving<'_, '_> {
    fn drop(&mut self) {
        self.0.lock().closed = true;
        self.0.changed.notify_all();
    }
}
