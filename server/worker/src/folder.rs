//! A run's folder. Only the server can write to it; the run's user can pass through it while the run is live.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};

use anyhow::Context;

use crate::process::User;

#[derive(Clone, Debug)]
pub struct RunFolder(PathBuf);

impl RunFolder {
    pub fn new(path: PathBuf) -> Self {
        Self(path)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn workspace(&self) -> PathBuf {
        self.0.join("workspace")
    }

    pub(crate) fn tools(&self) -> PathBuf {
        self.0.join("tools")
    }

    /// Homes, and other things that must not outlive the run.
    pub(crate) fn scratch(&self) -> PathBuf {
        self.0.join("scratch")
    }

    fn tmp_link(&self) -> PathBuf {
        self.0.join("tmp-link")
    }

    /// Returns the run's temporary folder, which lies in `/tmp` because a Unix socket's path must be short.
    pub(crate) fn create(&self, user: Option<User>) -> anyhow::Result<PathBuf> {
        let tmp = PathBuf::from(format!("/tmp/zs-{:016x}", uuid::Uuid::new_v4().as_u64_pair().1));
        create_passage(&self.0, user)?;
        // The link comes first, so that no crash leaves a folder that nothing points to.
        symlink(&tmp, self.tmp_link())?;
        create_passage(&tmp, user)?;
        create_passage(&self.scratch(), user)?;
        for folder in [self.tools(), self.tools().join("bin")] {
            create(&folder, 0o755, user.map(|user| user.uid), user)?;
        }
        Ok(tmp)
    }

    /// The user that the folder is open to, if it was made for one and has not been closed.
    pub fn user(&self) -> Option<u32> {
        let metadata = fs::metadata(&self.0).ok()?;
        (metadata.mode() & 0o010 != 0).then(|| metadata.gid())
    }

    /// Closes the folder to the run's user, whose ID will be used again.
    pub fn shut_out(&self) -> io::Result<()> {
        match fs::set_permissions(&self.0, Permissions::from_mode(0o700)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            outcome => outcome,
        }
    }

    /// Removes everything but the workspace.
    pub fn close(&self) -> io::Result<()> {
        if !self.0.try_exists()? {
            return Ok(());
        }
        if let Ok(tmp) = fs::read_link(self.tmp_link()) {
            remove_tree(&tmp)?;
        }
        for entry in fs::read_dir(&self.0)? {
            let path = entry?.path();
            if path != self.workspace() {
                remove_tree(&path)?;
            }
        }
        Ok(())
    }
}

pub fn create_private(path: &Path, owner: Option<User>) -> anyhow::Result<()> {
    create(path, 0o700, owner.map(|owner| owner.uid), owner)
}

/// A folder of ours that `user` can pass through, but neither list nor change.
fn create_passage(path: &Path, user: Option<User>) -> anyhow::Result<()> {
    create(path, if user.is_some() { 0o710 } else { 0o700 }, None, user)
}

fn create(path: &Path, mode: u32, uid: Option<u32>, group_of: Option<User>) -> anyhow::Result<()> {
    fs::create_dir(path)
        .and_then(|()| lchown(path, uid, group_of.map(|user| user.gid)))
        .and_then(|()| fs::set_permissions(path, Permissions::from_mode(mode)))
        .with_context(|| format!("cannot create {}", path.display()))
}

/// Gives a tree to `user`, none of whose processes may be running. Links are not followed, and a file with a second
/// name is left alone: it may be one of the system's.
pub fn hand_over(tree: &Path, user: User) -> anyhow::Result<()> {
    walk(tree, |path, metadata| match metadata.is_dir() || metadata.nlink() == 1 {
        true => lchown(path, Some(user.uid), Some(user.gid)),
        false => Ok(()),
    })
    .with_context(|| format!("cannot give {} to the run's user", tree.display()))
}

/// Removes whatever is at `path`, read-only folders included, without following links.
pub fn remove_tree(path: &Path) -> io::Result<()> {
    let removed = match fs::symlink_metadata(path) {
        Ok(metadata) if metadata.is_dir() => fs::remove_dir_all(path),
        Ok(_) => fs::remove_file(path),
        Err(error) => Err(error),
    };
    match removed {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        // Modes do not stop root, which must not change them by path in a tree that another user can write.
        Err(error) if error.kind() == ErrorKind::PermissionDenied && !nix::unistd::geteuid().is_root() => {
            walk(path, |path, metadata| match metadata.is_dir() {
                true => fs::set_permissions(path, Permissions::from_mode(0o700)),
                false => Ok(()),
            })?;
            fs::remove_dir_all(path)
        }
        removed => removed,
    }
}

/// Visits each folder before it is listed.
fn walk(tree: &Path, mut visit: impl FnMut(&Path, &fs::Metadata) -> io::Result<()>) -> io::Result<()> {
    let mut pending = vec![tree.to_owned()];
    while let Some(path) = pending.pop() {
        let metadata = fs::symlink_metadata(&path)?;
        visit(&path, &metadata)?;
        if metadata.is_dir() {
            for entry in fs::read_dir(&path)? {
                pending.push(entry?.path());
            }
        }
    }
    Ok(())
}
