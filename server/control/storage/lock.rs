//! Makes a storage, and holds it for one server.

use std::fs::{self, DirBuilder, File, Permissions};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;
use nix::sys::stat::{Mode, umask};

use super::{Storage, chosen_path};

pub struct StorageLock {
    pub storage: Storage,
    _lock: File,
}

impl StorageLock {
    pub fn take(path: Option<&Path>, is_root: bool) -> anyhow::Result<Self> {
        let path = chosen_path(path)?;
        Self::try_take(&path, is_root)
            .with_context(|| format!("cannot use {} as the storage (--storage)", path.display()))
    }

    fn try_take(path: &Path, is_root: bool) -> anyhow::Result<Self> {
        umask(Mode::from_bits_truncate(0o022));
        fs::create_dir_all(path)?;
        let path = path.canonicalize()?;
        if path.to_str().is_none_or(|text| text.contains(':')) {
            bail!("its name becomes part of PATH, so it must be UTF-8 without a colon");
        }
        let storage = Storage::at(path.clone());
        storage.open_if_empty()?;
        for folder in path.ancestors().filter(|_| is_root) {
            if folder.metadata()?.permissions().mode() & 0o001 == 0 {
                bail!("runs have users of their own, who cannot enter {}; choose another place", folder.display());
            }
        }

        let claim = Self::lock(&storage)?;
        storage.create_folders()?;
        Ok(claim)
    }

    /// Keeps a server out, and changes nothing.
    pub fn lock(storage: &Storage) -> anyhow::Result<Self> {
        let lock = File::options().append(true).create(true).mode(0o600).open(storage.0.join("lock"))?;
        // Unlike `flock`, this kind of lock does not live on in a worker that was being forked as the server died.
        let whole_file = libc::flock { l_type: libc::F_WRLCK as _, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 };
        match fcntl(&lock, FcntlArg::F_SETLK(&whole_file)) {
            Err(Errno::EAGAIN | Errno::EACCES) => bail!("another server is already using it"),
            locked => locked?,
        };
        Ok(Self { storage: storage.clone(), _lock: lock })
    }
}

impl Storage {
    /// It is there once the storage has been served with `--hosted`, and says so even if the ledger is lost.
    pub fn team_marker(&self) -> PathBuf {
        self.0.join("team")
    }

    /// A folder that was made for us, as by `mktemp`, may be closed to the runs' users.
    fn open_if_empty(&self) -> std::io::Result<()> {
        if fs::read_dir(&self.0)?.next().is_none() {
            fs::set_permissions(&self.0, Permissions::from_mode(passage()))?;
        }
        Ok(())
    }

    pub fn create_folders(&self) -> std::io::Result<()> {
        DirBuilder::new().recursive(true).mode(passage()).create(&self.0)?;
        self.open_if_empty()?;
        for (name, mode) in [
            ("ledger", 0o700),
            ("snapshots", 0o700),
            ("patches", 0o700),
            ("run", 0o700),
            ("runs", passage()),
            ("tmp", passage()),
        ] {
            DirBuilder::new().recursive(true).mode(mode).create(self.0.join(name))?;
            fs::set_permissions(self.0.join(name), Permissions::from_mode(mode))?;
        }
        Ok(())
    }
}

/// Under root, runs have users of their own, who must pass through to their workspaces but see nothing on the way.
fn passage() -> u32 {
    if nix::unistd::geteuid().is_root() { 0o711 } else { 0o700 }
}
