//! Decides how runs are confined where they have to share the server's user.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use nix::unistd::geteuid;
use zeroshot_protocol::link::Confinement;
use zeroshot_worker::{RunFolder, check_confinement};

use crate::options::ConfinementOptions;
use crate::storage::Storage;

const NO_CONFINEMENT: &str = "hooks and agents cannot be confined here, and would have all of this user's files. \
    Allow this user to make user namespaces (see docs/security.md), use --placement docker, or give --unconfined";

/// Fails if this kernel cannot hold runs to it.
pub fn confinement(options: &ConfinementOptions, path: &str, storage: &Storage) -> anyhow::Result<Confinement> {
    let mut readable = existing(&options.run_readable, "--run-readable")?;
    readable.push(storage.trusted_certificates());
    let confinement = Confinement {
        // A service's account may have a folder of the system's for its home, which must stay open.
        home: std::env::home_dir().filter(|home| home.metadata().is_ok_and(|it| it.uid() == geteuid().as_raw())),
        storage: storage.path().to_owned(),
        readable,
        writable: existing(&options.run_writable, "--run-writable")?,
    };
    check_confinement(confinement.clone(), path, &RunFolder::new(storage.temporary())).context(NO_CONFINEMENT)?;
    Ok(confinement)
}

fn existing(paths: &[PathBuf], flag: &str) -> anyhow::Result<Vec<PathBuf>> {
    let absolute = |path: &Path| path.metadata().and_then(|_| std::path::absolute(path));
    paths
        .iter()
        .map(|path| absolute(path).with_context(|| format!("cannot open {} ({flag})", path.display())))
        .collect()
}
