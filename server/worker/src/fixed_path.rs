//! Shows every run its folder at the same path, so that files which embed that path can serve other runs.
//!
//! A container or a pod has its volume mounted there. On control's machine, the worker makes the mount itself.

use std::fs;
use std::path::Path;

use anyhow::Context;
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use nix::unistd::{getegid, geteuid};

/// Mounts `folder` at `fixed_path`, for this process and its descendants alone. The process must have one thread.
pub fn enter(folder: &Path, fixed_path: &Path) -> anyhow::Result<()> {
    fs::create_dir_all(folder)?;
    if !geteuid().is_root() {
        enter_user_namespace()?;
    }
    enter_mount_namespace().and_then(|()| bind(folder, fixed_path)).context("cannot mount the run's folder")
}

/// Whether root may make that mount. In an ordinary container it may not.
pub fn may_mount_at(fixed_path: &Path) -> bool {
    // The namespace ends with the thread.
    let trying = || enter_mount_namespace().and_then(|()| bind(fixed_path, fixed_path));
    matches!(std::thread::scope(|scope| scope.spawn(trying).join()), Ok(Ok(())))
}

/// The process keeps its IDs, and may make mounts of its own. It must have one thread.
pub fn enter_user_namespace() -> anyhow::Result<()> {
    let uid = geteuid();
    let gid = getegid();
    unshare(CloneFlags::CLONE_NEWUSER).context("cannot make a user namespace")?;
    for (file, text) in
        [("setgroups", "deny".to_owned()), ("uid_map", format!("{uid} {uid} 1")), ("gid_map", format!("{gid} {gid} 1"))]
    {
        fs::write(Path::new("/proc/self").join(file), text).context("cannot use a user namespace")?;
    }
    Ok(())
}

/// The machine's later mounts still arrive in the new namespace, and its own do not leave.
pub fn enter_mount_namespace() -> nix::Result<()> {
    unshare(CloneFlags::CLONE_NEWNS)?;
    mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_SLAVE, None::<&str>)
}

fn bind(source: &Path, target: &Path) -> nix::Result<()> {
    mount(Some(source), target, None::<&str>, MsFlags::MS_BIND, None::<&str>)
}
