//! Decides how runs are confined where they have to share the server's user.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use nix::unistd::geteuid;
use zeroshot_protocol::link::Confinement;
use zeroshot_worker::host::{RunFolder, check_confinement};

use crate::config::Serve;
use crate::storage::Storage;

const NO_CONFINEMENT: &str = "hooks and agents cannot be confined here, and would have all of this user's files. \
    Allow this user to make user namespaces (see docs/security.md), use --placement docker, or give --unconfined";

/// Fails if this kernel cannot hold runs to it.
pub fn confinement(serve: &Serve, path: &str, storage: &Storage) -> anyhow::Result<Confinement> {
    let options = &serve.confinement;
    let secret_files = serve.webhook_secret_file.iter().chain(&serve.team.secret_key_file);
    let mut hidden = Vec::from_iter(secret_files.filter_map(|file| file.canonicalize().ok()));
    hidden.push(storage.path().to_owned());
    let mut readable = existing(&options.run_readable, "--run-readable")?;
    readable.push(storage.trusted_certificates());
    let confinement = Confinement {
        // A service's account may have a folder of the system's for its home, which must stay open.
        home: std::env::home_dir().filter(|home| home.metadata().is_ok_and(|it| it.uid() == geteuid().as_raw())),
        hidden,
        readable,
        writable: existing(&options.run_writable, "--run-writable")?,
    };
    check_opened(&confinement, path)?;
    check_confinement(confinement.clone(), path, &RunFolder::new(storage.temporary())).context(NO_CONFINEMENT)?;
    Ok(confinement)
}

/// The server runs Git from the `PATH` outside the sandbox, and keeps each run's Git credentials in `/tmp`.
fn check_opened(confinement: &Confinement, path: &str) -> anyhow::Result<()> {
    let real = |path: &Path| path.canonicalize().unwrap_or_else(|_| path.to_owned());
    for opened in confinement.readable.iter().chain(&confinement.writable) {
        let holds_tmp = real(Path::new("/tmp")).starts_with(real(opened));
        ensure!(!holds_tmp, "{} cannot be opened to runs, since /tmp has other runs' credentials", opened.display());
    }
    for opened in &confinement.writable {
        if let Some(folder) = std::env::split_paths(path).find(|folder| real(folder).starts_with(real(opened))) {
            let (opened, folder) = (opened.display(), folder.display());
            bail!("--run-writable {opened} would let a run put programs into {folder}, which is on the server's PATH");
        }
    }
    Ok(())
}

fn existing(paths: &[PathBuf], flag: &str) -> anyhow::Result<Vec<PathBuf>> {
    let absolute = |path: &Path| path.metadata().and_then(|_| std::path::absolute(path));
    paths
        .iter()
        .map(|path| absolute(path).with_context(|| format!("cannot open {} ({flag})", path.display())))
        .collect()
}
