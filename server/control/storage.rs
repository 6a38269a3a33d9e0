//! The storage folder, which one server holds at a time.

use std::fs::{self, DirBuilder, File, Permissions};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;
use nix::sys::stat::{Mode, umask};

pub struct Storage {
    path: PathBuf,
    _lock: File,
}

impl Storage {
    pub fn open(path: Option<&Path>, is_root: bool) -> anyhow::Result<Self> {
        let path = match path {
            Some(path) => path.to_owned(),
            None if is_root => PathBuf::from("/var/lib/zeroshot"),
            None => std::env::home_dir()
                .context("there is no home; give --storage")?
                .join(".local/state/zeroshot-target"),
        };
        Self::prepare(&path, is_root)
            .with_context(|| format!("cannot use {} as the storage (--storage)", path.display()))
    }

    fn prepare(path: &Path, is_root: bool) -> anyhow::Result<Self> {
        umask(Mode::from_bits_truncate(0o022));
        // Runs have users of their own, who must pass through to their workspaces but see nothing on the way.
        let passage = if is_root { 0o711 } else { 0o700 };
        fs::create_dir_all(path)?;
        let path = path.canonicalize()?;
        if path.to_str().is_none_or(|text| text.contains(':')) {
            bail!("its name becomes part of PATH, so it must be UTF-8 without a colon");
        }
        if fs::read_dir(&path)?.next().is_none() {
            fs::set_permissions(&path, Permissions::from_mode(passage))?;
        }
        for folder in path.ancestors().filter(|_| is_root) {
            if folder.metadata()?.permissions().mode() & 0o001 == 0 {
                bail!(
                    "runs have users of their own, who cannot enter {}; choose another place",
                    folder.display()
                );
            }
        }

        let lock = File::options().append(true).create(true).mode(0o600).open(path.join("lock"))?;
        // Unlike `flock`, this kind of lock does not live on in a worker that was being forked as the server died.
        let whole_file =
            libc::flock { l_type: libc::F_WRLCK as _, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 };
        match fcntl(&lock, FcntlArg::F_SETLK(&whole_file)) {
            Err(Errno::EAGAIN | Errno::EACCES) => bail!("another server is already using it"),
            locked => locked?,
        };
        for (folder, mode) in [("ledger", 0o700), ("runs", passage)] {
            DirBuilder::new().recursive(true).mode(mode).create(path.join(folder))?;
            fs::set_permissions(path.join(folder), Permissions::from_mode(mode))?;
        }
        Ok(Self { path, _lock: lock })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn ledger(&self) -> PathBuf {
        self.path.join("ledger/ledger.sqlite")
    }

    pub fn runs(&self) -> PathBuf {
        self.path.join("runs")
    }

    pub fn trusted_certificates(&self) -> PathBuf {
        self.path.join("trusted.pem")
    }
}
