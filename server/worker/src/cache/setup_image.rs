//! Gets a container ready to become the image of its setup's result, and takes that result out of such an image.
//!
//! An image holds no volume, so what setup has left in the run's folder is copied to [`SETUP_FILES`].

use std::ffi::OsStr;
use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, bail, ensure};
use tokio_util::sync::CancellationToken;
use zeroshot_protocol::text::abridge;

use super::secrets;
use super::walk::walk;
use crate::downloads::APT;
use crate::file_times::ChangeTime;
use crate::folder::{RunFolder, create_private, list, remove_trees};
use crate::output::Redactor;

pub const SETUP_FILES: &str = "/.zeroshot/setup";
/// What changes there is not a setup's doing.
const SYSTEM_FOLDERS: [&str; 4] = ["/proc", "/sys", "/dev", "/.zeroshot/worker"];
/// Some file systems store times in whole seconds.
const TIME_MARGIN_SECONDS: i64 = 3;

/// The state of the container just before its setup.
pub struct BeforeSetup {
    time: ChangeTime,
    /// What the worker has in the run's folder, apart from the tools.
    own_files: Vec<PathBuf>,
}

impl BeforeSetup {
    /// Setup's home must have just been made.
    pub fn now(folder: &RunFolder) -> anyhow::Result<Self> {
        ensure!(!folder.workspace().try_exists()?, "the run had a workspace before its setup");
        let mut own_files = list(folder.path())?;
        own_files.retain(|path| *path != folder.tools());
        Ok(Self { time: ChangeTime::of(&folder.setup_home().symlink_metadata()?), own_files })
    }

    /// Fails if an image of the container must not be made. None of the run's processes may be running.
    pub fn pack(
        &self,
        folder: &RunFolder,
        credentials: Option<&Redactor>,
        stop: &CancellationToken,
    ) -> anyhow::Result<()> {
        let packed = self.copy_from(folder).and_then(|()| self.check(folder, credentials, stop));
        if packed.is_err() {
            remove_trees([SETUP_FILES.into()])?;
        }
        packed
    }

    fn copy_from(&self, folder: &RunFolder) -> anyhow::Result<()> {
        let copy = RunFolder::new(SETUP_FILES.into());
        remove_trees([copy.path().to_owned()])?;
        create_private(copy.path(), None)?;
        create_private(&copy.scratch(), None)?;
        // The run's folder is setup's working directory, so it may have more than the tools.
        let mut made = list(folder.path())?;
        made.retain(|path| !self.own_files.contains(path));
        copy_into(copy.path(), &made)?;
        copy_into(&copy.scratch(), &[folder.setup_home()])?;
        // These packages are installed by now.
        Ok(remove_trees([copy.setup_home().join(APT)])?)
    }

    fn check(
        &self,
        folder: &RunFolder,
        credentials: Option<&Redactor>,
        stop: &CancellationToken,
    ) -> anyhow::Result<()> {
        let mounts = mount_points()?;
        let volume = folder.path().metadata()?;
        let mut search = credentials.map(secrets::Search::new);
        let mut visit = |path: &Path, metadata: &Metadata| {
            ensure!(!stop.is_cancelled(), "it was stopped");
            // The run's volume is mounted at two paths.
            let is_volume = (metadata.dev(), metadata.ino()) == (volume.dev(), volume.ino());
            if is_volume || SYSTEM_FOLDERS.iter().any(|system| path == Path::new(system)) {
                return Ok(false);
            }
            if ChangeTime::of(metadata) >= self.time && mounts.iter().any(|mount| path.starts_with(mount)) {
                bail!("setup has changed {}, which is mounted and so is in no image", path.display());
            }
            if ChangeTime::of(metadata) >= self.time.earlier_by(TIME_MARGIN_SECONDS)
                && let Some(search) = &mut search
                && let Some(name) = search.secret_in(path, metadata)?
            {
                let file =
                    path.strip_prefix(SETUP_FILES).map_or(path.display().to_string(), |path| folder.describe(path));
                bail!("{file} holds the secret {name}");
            }
            Ok(true)
        };
        walk(Path::new("/"), &mut visit)?;
        walk(Path::new("/dev/shm"), &mut visit)
    }
}

/// Makes the run's folder as setup left it. Setup's home must not exist yet.
pub fn unpack(folder: &RunFolder) -> anyhow::Result<()> {
    let copy = RunFolder::new(SETUP_FILES.into());
    remove_trees([folder.tools()])?;
    let mut files = list(copy.path())?;
    files.retain(|path| *path != copy.scratch());
    copy_into(folder.path(), &files)?;
    copy_into(&folder.scratch(), &[copy.setup_home()])
}

fn copy_into(target: &Path, paths: &[impl AsRef<OsStr>]) -> anyhow::Result<()> {
    if paths.is_empty() {
        return Ok(());
    }
    let mut copy = Command::new("/bin/cp");
    let done =
        copy.env_clear().args(["--archive", "-t"]).arg(target).args(paths).output().context("cannot start cp")?;
    ensure!(done.status.success(), "{}", abridge(String::from_utf8_lossy(&done.stderr).trim(), 500));
    Ok(())
}

/// All but the root.
fn mount_points() -> anyhow::Result<Vec<PathBuf>> {
    let table = fs::read("/proc/self/mountinfo")?;
    let table = String::from_utf8_lossy(&table);
    let points = table.lines().filter_map(|line| line.split(' ').nth(4)).filter(|point| *point != "/");
    Ok(points.map(|point| point.replace("\\040", " ").into()).collect())
}
