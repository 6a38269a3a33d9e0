//! A run's folder. Only the server can write to it; the run's user can pass through it while the run is live.

use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::Context;
use zeroshot_protocol::link::User;
use zeroshot_protocol::text::abridge;

/// The folder for the homes of Git with the credential. It lies beside the run's temporary folder, and a confined run
/// does not see it.
pub const CREDENTIALS: &str = "credentials";
const WORKSPACE: &str = "workspace";

/// Deleting folders slows the next syncs of their file system several times over, and a run waits for those. So what
/// nothing waits for is deleted this much later.
pub const DELETION_DELAY: Duration = Duration::from_millis(200);

#[derive(Clone, Debug)]
pub struct RunFolder(PathBuf);

impl RunFolder {
    pub fn new(path: PathBuf) -> Self {
        Self(path)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// It is also part of the name of the run's container or Job.
    pub fn name(&self) -> String {
        self.0.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    pub fn workspace(&self) -> PathBuf {
        self.0.join(WORKSPACE)
    }

    pub(crate) fn tools(&self) -> PathBuf {
        self.0.join("tools")
    }

    pub(crate) fn context(&self) -> PathBuf {
        self.0.join("context")
    }

    /// The homes of hooks and agents.
    pub(crate) fn scratch(&self) -> PathBuf {
        self.0.join("scratch")
    }

    /// The worker's own files, which not even a run that shares its user may write.
    pub(crate) fn internal(&self) -> PathBuf {
        self.0.join("internal")
    }

    /// What a confined run has for `/tmp`.
    pub(crate) fn own_tmp(&self) -> PathBuf {
        self.internal().join("tmp")
    }

    pub(crate) fn setup_home(&self) -> PathBuf {
        self.scratch().join("setup")
    }

    /// Every agent shares this home's `.cache`.
    pub(crate) fn startup_home(&self) -> PathBuf {
        self.scratch().join("startup")
    }

    /// The folders in which hooks make files. A cache entry holds nothing from outside them.
    pub(crate) fn areas_of_hooks(&self) -> [PathBuf; 4] {
        [self.workspace(), self.tools(), self.startup_home(), self.setup_home()]
    }

    /// Whether a path that is relative to a run's folder is in the workspace, and not in its Git folder.
    pub(crate) fn is_in_source(path: &Path) -> bool {
        path.strip_prefix(WORKSPACE).is_ok_and(|within| !within.starts_with(".git"))
    }

    /// Names a path within this folder as a hook's author knows it.
    pub(crate) fn describe(&self, path: &Path) -> String {
        let whole = self.0.join(path);
        for (area, prefix) in self.areas_of_hooks().iter().zip(["", "$ZEROSHOT_TOOLS/", "~/", "setup's ~/"]) {
            if let Ok(within) = whole.strip_prefix(area) {
                return format!("{prefix}{}", within.display());
            }
        }
        path.display().to_string()
    }

    /// Where a cache entry is unpacked, before its files move to their places.
    pub fn unpacked_cache_entry(&self) -> PathBuf {
        self.internal().join("cache-entry")
    }

    fn tmp_link(&self) -> PathBuf {
        self.0.join("tmp-link")
    }

    /// Returns the run's temporary folder, which lies in `/tmp` because a Unix socket's path must be short.
    pub(crate) fn create(&self, user: Option<User>) -> anyhow::Result<PathBuf> {
        let parent = PathBuf::from(format!("/tmp/zs-{:016x}", uuid::Uuid::new_v4().as_u64_pair().1));
        // The folder exists already if a worker left a workspace that is still to be saved.
        fs::create_dir_all(&self.0)?;
        allow_traversal(&self.0, user)?;
        // The link comes first, so that no crash leaves a folder that nothing points to.
        symlink(&parent, self.tmp_link())?;
        let tmp = parent.join("t");
        for folder in [parent.clone(), tmp.clone(), parent.join(CREDENTIALS), self.scratch(), self.internal()] {
            create(&folder, |path| allow_traversal(path, user))?;
        }
        create_private(&self.own_tmp(), user)?;
        create_private(&self.startup_home(), user)?;
        self.create_tools(user)?;
        Ok(tmp)
    }

    fn create_tools(&self, user: Option<User>) -> anyhow::Result<()> {
        for folder in [self.tools(), self.tools().join("bin")] {
            create(&folder, |path| set_access(path, 0o755, user))?;
        }
        Ok(())
    }

    /// Replaces the tools folder with an empty one. None of the run's processes may be running.
    pub(crate) fn reset_tools(&self, user: Option<User>) -> anyhow::Result<()> {
        remove_trees([self.tools()]).context("cannot empty the tools folder")?;
        self.create_tools(user)
    }

    /// The user that the folder is open to, if it was made for one and has not been closed.
    pub fn user(&self) -> Option<u32> {
        let metadata = fs::metadata(&self.0).ok()?;
        (metadata.mode() & 0o010 != 0).then(|| metadata.gid())
    }

    /// The owner of the workspace, if there is one.
    pub fn workspace_owner(&self) -> Option<u32> {
        Some(fs::symlink_metadata(self.workspace()).ok()?.uid())
    }

    /// Shuts out the run's user, whose ID will be used again, and removes everything but the workspace.
    pub fn close(&self) -> io::Result<()> {
        let tmp = fs::read_link(self.tmp_link());
        // The link goes last, so that no crash leaves a folder that nothing points to.
        remove_trees(tmp.into_iter().chain(self.shut_out_user()?.into_iter().filter(|path| *path != self.tmp_link())))?;
        remove_trees([self.tmp_link()])
    }

    /// Like [`Self::close`], but it only moves those files to `trash`, which the caller closes and removes.
    pub fn close_into(&self, trash: &Self) -> io::Result<()> {
        let paths = self.shut_out_user()?;
        DirBuilder::new().mode(0o700).create(&trash.0)?;
        if let Ok(tmp) = fs::read_link(self.tmp_link()) {
            fs::set_permissions(tmp, Permissions::from_mode(0o700))?;
        }
        paths.iter().try_for_each(|path| fs::rename(path, trash.0.join(path.file_name().unwrap_or_default())))
    }

    /// Returns what the folder has beside the workspace.
    fn shut_out_user(&self) -> io::Result<Vec<PathBuf>> {
        if !self.0.try_exists()? {
            return Ok(Vec::new());
        }
        fs::set_permissions(&self.0, Permissions::from_mode(0o700))?;
        let mut paths = list(&self.0)?;
        paths.retain(|path| *path != self.workspace());
        Ok(paths)
    }
}

pub fn list(folder: &Path) -> io::Result<Vec<PathBuf>> {
    fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect()
}

/// Makes a folder that only `owner` can enter. A link that a confined run puts in its place is not followed.
pub fn create_private(path: &Path, owner: Option<User>) -> anyhow::Result<()> {
    let made = DirBuilder::new().mode(0o700).create(path);
    made.and_then(|()| lchown(path, owner.map(|owner| owner.uid), owner.map(|owner| owner.gid)))
        .with_context(|| format!("cannot create {}", path.display()))
}

fn create(path: &Path, set_access: impl FnOnce(&Path) -> io::Result<()>) -> anyhow::Result<()> {
    fs::create_dir(path).and_then(|()| set_access(path)).with_context(|| format!("cannot create {}", path.display()))
}

/// Makes `path` a folder of ours that `user` can pass through, but neither list nor change.
pub fn allow_traversal(path: &Path, user: Option<User>) -> io::Result<()> {
    set_access(path, if user.is_some() { 0o710 } else { 0o700 }, user.map(|user| User { uid: 0, ..user }))
}

fn set_access(path: &Path, mode: u32, owner: Option<User>) -> io::Result<()> {
    lchown(path, owner.map(|owner| owner.uid), owner.map(|owner| owner.gid))?;
    fs::set_permissions(path, Permissions::from_mode(mode))
}

/// Gives a tree to `user`, none of whose processes may be running. Links are not followed, and a file with a second
/// hard link is left alone: it may be a system file.
pub fn hand_over(tree: &Path, user: User) -> anyhow::Result<()> {
    let mut pending = vec![tree.to_owned()];
    while let Some(path) = pending.pop() {
        let mut give = || {
            let metadata = fs::symlink_metadata(&path)?;
            if metadata.is_dir() {
                for entry in fs::read_dir(&path)? {
                    pending.push(entry?.path());
                }
            } else if metadata.nlink() > 1 {
                return Ok(());
            }
            lchown(&path, Some(user.uid), Some(user.gid))
        };
        give().with_context(|| format!("cannot give {} to the run's user", path.display()))?;
    }
    Ok(())
}

/// Removes whatever is at `paths`, read-only folders included, without following links.
///
/// `remove_dir_all` would overflow the stack on a tree that is deep enough, and would empty a mount inside it.
pub fn remove_trees(paths: impl IntoIterator<Item = PathBuf>) -> io::Result<()> {
    let is_gone = |path: &PathBuf| match fs::remove_file(path) {
        Err(error) if error.kind() != ErrorKind::NotFound => fs::remove_dir(path).is_ok(),
        _ => true,
    };
    let trees: Vec<_> = paths.into_iter().filter(|path| !is_gone(path)).collect();
    if trees.is_empty() {
        return Ok(());
    }
    let call = |program: &str, options: &[&str]| {
        let done = Command::new(program).args(options).arg("--").args(&trees).output()?;
        if done.status.success() {
            return Ok(());
        }
        let stderr = String::from_utf8_lossy(&done.stderr);
        Err(io::Error::other(abridge(stderr.trim(), 500)))
    };
    let remove = || call("rm", &["-rf", "--one-file-system"]);
    match remove() {
        // Modes do not stop root, which must not change them by path in a tree that another user can write.
        Err(_) if !nix::unistd::geteuid().is_root() => {
            let _ = call("chmod", &["-R", "u+rwX"]);
            remove()
        }
        removed => removed,
    }
}
