//! A workspace, its layers, and the users who touch them.

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::ops::ControlFlow;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;
use std::{env, panic, thread};

use anyhow::Result;
use nix::fcntl::AT_FDCWD;
use nix::sys::stat::{UtimensatFlags, utimensat};
use nix::sys::time::TimeSpec;
use nix::time::{ClockId, clock_gettime};
use nix::unistd::{geteuid, setfsgid, setfsuid};
use tempfile::TempDir;
use zeroshot_snapshot::{Layers, Pool, ProgressCallback, Saved, Saver, Tree, export, restore};

use crate::listing::{Kind, Listing, assert_same, list};

pub const USER: (u32, u32) = (61234, 61235);
pub const IGNORE_PROGRESS: ProgressCallback = &|_| ControlFlow::Continue(());

pub fn is_root() -> bool {
    geteuid().is_root()
}

pub fn lacks_root() -> bool {
    if !is_root() {
        assert!(env::var("CI").as_deref() != Ok("true"), "this test needs root");
        // The test harness captures `eprintln!`, but not this.
        let test = thread::current().name().unwrap_or("a test").to_owned();
        io::stderr().write_all(format!("\nSKIPPED: all or part of {test} needs root\n").as_bytes()).unwrap();
    }
    !is_root()
}

/// Without root there is only one user to be.
fn with_rights_of<T: Send>((uid, gid): (u32, u32), work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| {
        let thread = scope.spawn(|| {
            if is_root() {
                setfsgid(gid.into());
                setfsuid(uid.into());
            }
            work()
        });
        thread.join().unwrap_or_else(|cause| panic::resume_unwind(cause))
    })
}

pub fn as_admin<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    with_rights_of((0, 0), work)
}

/// Runs a test once for each way to call the crate. The test itself acts as the tree's user.
pub fn for_each_caller(test: impl Fn(&mut Fixture) + Sync) {
    with_owner(None, &test);
    if !lacks_root() {
        with_owner(Some(USER), &test);
    }
}

pub fn with_owner(owner: Option<(u32, u32)>, test: impl FnOnce(&mut Fixture) + Send) {
    with_rights_of(USER, || test(&mut Fixture::new(&env::temp_dir(), owner)));
}

/// Runs a test in the usual place, and again on a tmpfs.
pub fn on_disk_and_in_memory(test: impl Fn(&mut Fixture) + Sync) {
    for_each_caller(&test);
    with_rights_of(USER, || test(&mut Fixture::new(Path::new("/dev/shm"), None)));
}

pub struct Fixture {
    folder: TempDir,
    names: AtomicU32,
    pub tree: Tree,
    pub layers: Layers,
    pub saver: Saver,
}

impl Fixture {
    fn new(place: &Path, owner: Option<(u32, u32)>) -> Self {
        let folder = TempDir::new_in(place).unwrap();
        let tree = Tree { path: folder.path().join("workspace"), owner };
        fs::create_dir(&tree.path).unwrap();
        let layers = Layers::sharing(folder.path().join("layers"), Pool::new(folder.path().join("pool")));
        Self { folder, names: AtomicU32::new(0), tree, layers, saver: Saver::default() }
    }

    fn new_name(&self) -> String {
        self.names.fetch_add(1, Relaxed).to_string()
    }

    pub fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        self.tree.path.join(path)
    }

    pub fn outside(&self, path: &str) -> PathBuf {
        self.folder.path().join(path)
    }

    pub fn layer_file(&self, layer: &str) -> PathBuf {
        self.outside(&format!("layers/{layer}.layer"))
    }

    pub fn layer_size(&self, layer: &str) -> u64 {
        self.as_caller(|| self.layer_file(layer).metadata().unwrap().len())
    }

    pub fn write(&self, path: impl AsRef<Path>, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, contents).unwrap();
        path
    }

    pub fn empty_tree(&self) -> Tree {
        let path = self.outside(&self.new_name());
        fs::create_dir(&path).unwrap();
        Tree { path, owner: self.tree.owner }
    }

    pub fn as_caller<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        with_rights_of(if self.tree.owner.is_some() { (0, 0) } else { USER }, work)
    }

    pub fn try_save(&mut self, name: &str, on_progress: ProgressCallback) -> Result<Saved> {
        let mut saver = std::mem::take(&mut self.saver);
        let saved = self.as_caller(|| saver.save(&self.tree, &self.layers, name, on_progress));
        self.saver = saver;
        saved
    }

    pub fn save_with_progress(&mut self, on_progress: ProgressCallback) -> Saved {
        self.try_save(&self.new_name(), on_progress).unwrap()
    }

    /// Saves a tree of which nothing may be skipped, once no file is too fresh to count as unchanged later.
    pub fn save(&mut self) -> String {
        await_clock_tick();
        let saved = self.save_with_progress(IGNORE_PROGRESS);
        assert_eq!(saved.skipped, [""; 0]);
        saved.layer
    }

    pub fn crash_after(&mut self, layer: &str) {
        self.saver = self.as_caller(|| Saver::after(&self.layers, layer)).unwrap();
    }

    pub fn try_restore(&self, layer: &str, tree: &Tree) -> Result<Saver> {
        self.as_caller(|| restore(&self.layers, layer, tree, IGNORE_PROGRESS))
    }

    pub fn restored(&self, layer: &str) -> PathBuf {
        let tree = self.empty_tree();
        self.try_restore(layer, &tree).unwrap();
        tree.path
    }

    /// Goes on in a restored tree.
    pub fn resume_from(&mut self, layer: &str) {
        self.tree = self.empty_tree();
        self.saver = self.try_restore(layer, &self.tree).unwrap();
    }

    pub fn export(&self, layer: &str) -> PathBuf {
        let archive = self.outside(&self.new_name());
        let file = fs::File::create(&archive).unwrap();
        self.as_caller(|| export(&self.layers, layer, file)).unwrap();
        archive
    }

    /// The export, unpacked by the system's tar.
    pub fn exported(&self, layer: &str) -> PathBuf {
        let archive = self.export(layer);
        let tree = self.empty_tree();
        run(program("tar").arg("-xpzf").arg(archive).arg("-C").arg(&tree.path));
        tree.path
    }

    #[track_caller]
    pub fn assert_holds(&self, layer: &str, expected: &Listing) {
        assert_same(&list(&self.restored(layer)), expected);
        let mut unpacked = list(&self.exported(layer));
        let mut expected = expected.clone();
        // An export has no entry for the root, no set-ID bits but on folders, and no links between symlinks.
        unpacked.remove(Path::new(""));
        expected.remove(Path::new(""));
        for (path, entry) in &mut expected {
            match entry.kind {
                Kind::Folder => {}
                Kind::Symlink(_) => entry.first_link = path.clone(),
                _ => entry.mode &= !0o6000,
            }
        }
        assert_same(&unpacked, &expected);
    }

    /// Saves, and checks that the tree is as it was and that the layer holds it.
    #[track_caller]
    pub fn assert_round_trip(&mut self) -> String {
        let before = list(&self.tree.path);
        let layer = self.save();
        assert_same(&list(&self.tree.path), &before);
        self.assert_holds(&layer, &before);
        layer
    }
}

impl Drop for Fixture {
    fn drop(&mut self) {
        if !is_root() {
            let _ = Command::new("chmod").args(["-R", "u+rwx"]).arg(self.folder.path()).status();
        }
        // `remove_dir_all` would overflow the stack on a deep tree.
        let _ = as_admin(|| Command::new("rm").arg("-rf").arg(self.folder.path()).status());
    }
}

#[track_caller]
pub fn run(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into()
}

/// Waits until the clock that dates files has passed the present.
pub fn await_clock_tick() {
    let present = clock_gettime(ClockId::CLOCK_REALTIME).unwrap();
    while clock_gettime(ClockId::CLOCK_REALTIME_COARSE).unwrap() <= present {
        thread::sleep(Duration::from_millis(1));
    }
}

pub fn chmod(path: impl AsRef<Path>, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

pub fn touch(path: &Path, (seconds, nanoseconds): (i64, i64)) -> nix::Result<()> {
    let time = TimeSpec::new(seconds, nanoseconds);
    utimensat(AT_FDCWD, path, &time, &time, UtimensatFlags::NoFollowSymlink)
}

/// Bytes that do not compress.
pub fn noise(seed: u64, length: usize) -> Vec<u8> {
    let step = |state: &u64| Some(state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407));
    std::iter::successors(step(&seed), step).map(|state| (state >> 56) as u8).take(length).collect()
}

pub fn io_kind(error: &anyhow::Error) -> Option<io::ErrorKind> {
    error.chain().find_map(|cause| Some(cause.downcast_ref::<io::Error>()?.kind()))
}

/// A program that runs as the tree's user.
pub fn program(name: &str) -> Command {
    let mut command = Command::new(name);
    if is_root() {
        command.uid(USER.0).gid(USER.1);
    }
    command
}
