//! The part of the file system that a confined run sees.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Component, Path, PathBuf};

/// As many as Linux follows in one path.
const MAX_LINKS: u32 = 40;

/// If a path is given two kinds of access, the greater applies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    None,
    Read,
    Write,
}

#[derive(Default)]
pub struct View {
    /// The keys have no links in them. A rule applies to everything below its path that has no closer rule.
    rules: BTreeMap<PathBuf, Access>,
    /// The links on the way to those paths, with their targets.
    links: BTreeMap<PathBuf, PathBuf>,
}

impl View {
    /// A path that does not exist is skipped.
    pub fn add(&mut self, path: &Path, access: Access) {
        if let Some(real) = self.resolve(path) {
            let rule = self.rules.entry(real).or_insert(access);
            *rule = access.max(*rule);
        }
    }

    pub fn add_link(&mut self, link: &Path, target: &Path) {
        self.links.insert(link.to_owned(), target.to_owned());
    }

    /// Returns where `path` leads, and keeps the links on the way, so that the run can go the same way.
    pub fn resolve(&mut self, path: &Path) -> Option<PathBuf> {
        let mut budget = MAX_LINKS;
        self.follow(PathBuf::from("/"), path, &mut budget)
    }

    fn follow(&mut self, mut at: PathBuf, path: &Path, budget: &mut u32) -> Option<PathBuf> {
        for component in path.components() {
            match component {
                Component::RootDir => at = PathBuf::from("/"),
                Component::ParentDir => at = at.parent().unwrap_or(&at).to_owned(),
                Component::Normal(name) if at.join(name).symlink_metadata().ok()?.is_symlink() => {
                    *budget = budget.checked_sub(1)?;
                    let target = fs::read_link(at.join(name)).ok()?;
                    self.links.insert(at.join(name), target.clone());
                    at = self.follow(at, &target, budget)?;
                }
                Component::Normal(name) => at.push(name),
                Component::CurDir | Component::Prefix(_) => {}
            }
        }
        Some(at)
    }

    /// `path` must have no links in it.
    pub fn access(&self, path: &Path) -> Access {
        path.ancestors().find_map(|folder| self.rules.get(folder).copied()).unwrap_or(Access::None)
    }

    /// The rules that change something, each after those of the folders above it.
    pub fn mounts(&self) -> impl Iterator<Item = (&Path, Access)> {
        let rules = self.rules.iter().map(|(path, access)| (path.as_path(), *access));
        rules.filter(|(path, access)| {
            match (path.parent().map_or(Access::None, |parent| self.access(parent)), access) {
                // Only a mount point cannot be renamed, which keeps a run from replacing one of its own folders.
                (Access::Write, _) => true,
                (inherited, access) => inherited != *access,
            }
        })
    }

    /// The links that lie in no mounted folder, and so must be created.
    pub fn missing_links(&self) -> impl Iterator<Item = (&PathBuf, &PathBuf)> {
        self.links.iter().filter(|(link, _)| self.access(link) == Access::None)
    }
}
