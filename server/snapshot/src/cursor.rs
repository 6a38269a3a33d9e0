//! Moves through the folders of a tree, at any depth and with few descriptors.

use std::collections::VecDeque;
use std::ffi::OsStr;
use std::io;

use nix::errno::Errno;

use crate::Tree;
use crate::access::{Handle, Inode};
use crate::path::{Ancestry, TreePath};

const MAX_HELD_FOLDERS: usize = 32;

/// Keeps the innermost folders of the last path open, since the next path mostly shares them.
pub struct Cursor {
    top: Handle,
    top_depth: usize,
    last: Ancestry,
    /// Each folder that has been entered, from below the top down.
    entered: Vec<Inode>,
    /// Handles of the innermost folders in `entered`. Empty only if `entered` is.
    held: VecDeque<Handle>,
}

impl Cursor {
    pub fn new(tree: &Tree) -> io::Result<Self> {
        Ok(Self::within(Handle::root(tree)?, &TreePath::default()))
    }

    /// For the folder `top`, which is at `path`, and those inside it.
    pub fn within(top: Handle, path: &TreePath) -> Self {
        Self { top, top_depth: path.depth(), last: Ancestry::default(), entered: Vec::new(), held: VecDeque::new() }
    }

    pub fn folder(&mut self, path: &TreePath) -> io::Result<&Handle> {
        let shared = self.last.move_to(path).saturating_sub(self.top_depth);
        while self.entered.len() > shared {
            self.leave_one();
        }
        for name in self.last.names_after(self.top_depth + self.entered.len()) {
            let folder = self.held.back().unwrap_or(&self.top).folder(name)?;
            self.entered.push(folder.inode());
            self.held.push_back(folder);
            if self.held.len() > MAX_HELD_FOLDERS {
                self.held.pop_front();
            }
        }
        Ok(self.held.back().unwrap_or(&self.top))
    }

    /// The folder that holds a path, and the name in it.
    pub fn locate<'p>(&mut self, path: &'p TreePath) -> io::Result<(&Handle, &'p OsStr)> {
        let (parent, name) = path.split().ok_or(Errno::EINVAL)?;
        Ok((self.folder(parent)?, name))
    }

    fn leave_one(&mut self) {
        self.entered.pop();
        let left = self.held.pop_back();
        if self.held.is_empty()
            && let Some(&expected) = self.entered.last()
        {
            match left.and_then(|left| left.parent(expected)) {
                Some(parent) => self.held.push_back(parent),
                // The folder has been moved, so the path is opened again from the top.
                None => self.entered.clear(),
            }
        }
    }
}
