//! Builds a [`View`] out of mounts, and makes it the root. The process must have a mount namespace of its own.

use std::ffi::CString;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use nix::errno::Errno;
use nix::libc;
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::unistd::{chdir, pivot_root};

use super::view::{Access, View};

/// While the new root is being built, the old and the new root lie in a scratch root.
const OLD: &str = "/old";
const NEW: &str = "/new";
const DEVICES: [&str; 6] = ["null", "zero", "full", "random", "urandom", "tty"];
const DEVICE_LINKS: [(&str, &str); 5] = [
    ("fd", "/proc/self/fd"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
    ("ptmx", "pts/ptmx"),
];

/// The run's `/tmp` and `/var/tmp` are the folder `own_tmp`.
pub fn change_root(view: &View, own_tmp: &Path) -> anyhow::Result<()> {
    enter_scratch_root().context("cannot mount in a user namespace")?;
    mount_new("tmpfs", Path::new("/"), "mode=755")?;
    mount_new("proc", Path::new("/proc"), "")?;
    mount_devices()?;
    for folder in ["/tmp", "/var/tmp"] {
        bind(own_tmp, Path::new(folder))?;
    }

    // Mount points are made in these, so they become read-only last.
    let mut empty_folders = vec![Path::new("/")];
    for (path, access) in view.mounts() {
        if access == Access::None && !below(OLD, path).is_dir() {
            bind(Path::new("/dev/null"), path)?;
        } else if access == Access::None {
            mount_new("tmpfs", path, "mode=755")?;
            empty_folders.push(path);
        } else {
            bind(path, path)?;
        }
        if access == Access::Read {
            make_read_only(path, libc::AT_RECURSIVE)?;
        }
    }
    for (link, target) in view.missing_links() {
        let parent = mount_point(link.parent().unwrap_or(link), true)?;
        match symlink(target, parent.join(link.file_name().unwrap_or_default())) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            made => made.with_context(|| format!("cannot link {}", link.display()))?,
        }
    }
    for folder in empty_folders {
        make_read_only(folder, 0)?;
    }

    chdir(NEW)?;
    pivot_root(".", ".").and_then(|()| umount2(".", MntFlags::MNT_DETACH)).context("cannot leave the old root")?;
    Ok(chdir("/")?)
}

/// The scratch root is mounted on `/tmp`, which comes back into view when the root has moved.
fn enter_scratch_root() -> anyhow::Result<()> {
    mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_PRIVATE, None::<&str>)?;
    mount(Some("tmpfs"), "/tmp", Some("tmpfs"), MsFlags::empty(), None::<&str>)?;
    let [old, new] = [OLD, NEW].map(|folder| below("/tmp", Path::new(folder)));
    fs::create_dir(&old)?;
    fs::create_dir(new)?;
    pivot_root("/tmp", &old)?;
    Ok(chdir("/")?)
}

fn mount_devices() -> anyhow::Result<()> {
    let folder = Path::new("/dev");
    for name in DEVICES {
        bind(&folder.join(name), &folder.join(name))?;
    }
    for (name, target) in DEVICE_LINKS {
        symlink(target, below(NEW, &folder.join(name)))?;
    }
    mount_new("devpts", &folder.join("pts"), "newinstance,ptmxmode=0666,mode=620")?;
    mount_new("tmpfs", &folder.join("shm"), "mode=1777")
}

fn mount_new(kind: &str, path: &Path, options: &str) -> anyhow::Result<()> {
    let flags = match kind {
        "proc" => MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC,
        _ => MsFlags::MS_NOSUID,
    };
    mount(Some(kind), &mount_point(path, true)?, Some(kind), flags, Some(options))
        .with_context(|| format!("cannot mount {kind} on {}", path.display()))
}

fn bind(source: &Path, path: &Path) -> anyhow::Result<()> {
    let source = below(OLD, source);
    let target = mount_point(path, source.is_dir())?;
    mount(Some(&source), &target, None::<&str>, MsFlags::MS_BIND | MsFlags::MS_REC, None::<&str>)
        .with_context(|| format!("cannot mount {}", path.display()))
}

/// Makes `path` in the new root. An earlier hook may have left links in the run's `/tmp`, and none is followed.
fn mount_point(path: &Path, is_folder: bool) -> anyhow::Result<PathBuf> {
    let target = below(NEW, path);
    let mut at = PathBuf::new();
    for component in target.components() {
        at.push(component);
        let made = match at.symlink_metadata() {
            Ok(found) => {
                ensure!(!found.is_symlink(), "cannot mount {}, since there is a link on the way", path.display());
                continue;
            }
            Err(_) if is_folder || at != target => fs::create_dir(&at),
            Err(_) => File::create_new(&at).map(drop),
        };
        made.with_context(|| format!("cannot make a mount point for {}", path.display()))?;
    }
    Ok(target)
}

/// Uses mount_setattr(2), which unlike a remount keeps the other flags, and can reach the mounts below.
#[expect(unsafe_code)]
fn make_read_only(path: &Path, flags: libc::c_int) -> anyhow::Result<()> {
    let name = CString::new(below(NEW, path).as_os_str().as_bytes())?;
    let change = libc::mount_attr { attr_set: libc::MOUNT_ATTR_RDONLY, attr_clr: 0, propagation: 0, userns_fd: 0 };
    // SAFETY: Both pointers are valid for the call, and the size is that of the structure.
    let outcome = unsafe {
        libc::syscall(libc::SYS_mount_setattr, libc::AT_FDCWD, name.as_ptr(), flags, &change, size_of_val(&change))
    };
    Errno::result(outcome).map(drop).with_context(|| format!("cannot make {} read-only", path.display()))
}

fn below(root: &str, path: &Path) -> PathBuf {
    Path::new(root).join(path.strip_prefix("/").unwrap_or(path))
}
