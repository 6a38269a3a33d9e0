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

/// Fails if this kernel cannot enforce the confinement.
pub fn confinement(serve: &Serve, path: &str, storage: &Storage) -> anyhow::Result<Confinement> {
    let options = &serve.confinement;
    let secret_files = serve.webhook_secret_file.iter().chain(&serve.team.secret_key_file);
    let mut hidden = Vec::from_iter(secret_files.filter_map(|file| file.canonicalize().ok()));
    hidden.push(storage.path().to_owned());
    let mut readable = existing_paths(&options.run_readable, "--run-readable")?;
    readable.push(storage.trusted_certificates());
    let confinement = Confinement {
        // A service's account may have a system folder as its home, which must stay readable.
        home: std::env::home_dir()
            .filter(|home| home.metadata().is_ok_and(|metadata| metadata.uid() == geteuid().as_raw())),
        hidden,
        readable,
        writable: existing_paths(&options.run_writable, "--run-writable")?,
    };
    check_shared_paths(&confinement, path)?;
    check_confinement(confinement.clone(), path, &RunFolder::new(storage.temporary())).context(NO_CONFINEMENT)?;
    Ok(confinement)
}

/// The server runs Git from the `PATH` outside the sandbox, and keeps each run's Git credentials in `/tmp`.
fn check_shared_paths(confinement: &Confinement, path: &str) -> anyhow::Result<()> {
    let canonical = |path: &Path| path.canonicalize().unwrap_or_else(|_| path.to_owned());
    for shared in confinement.readable.iter().chain(&confinement.writable) {
        let holds_tmp = canonical(Path::new("/tmp")).starts_with(canonical(shared));
        ensure!(!holds_tmp, "{} cannot be opened to runs, since /tmp has other runs' credentials", shared.display());
    }
    for shared in &confinement.writable {
        if let Some(folder) =
            std::env::split_paths(path).find(|folder| canonical(folder).starts_with(canonical(shared)))
        {
            bail!(
                "--run-writable {} would let a run put programs into {}, which is on the server's PATH",
                shared.display(),
                folder.display()
            );
        }
    }
    Ok(())
}

fn existing_paths(paths: &[PathBuf], flag: &str) -> anyhow::Result<Vec<PathBuf>> {
    let absolute = |path: &Path| path.metadata().and_then(|_| std::path::absolute(path));
    paths
        .iter()
        .map(|path| absolute(path).with_context(|| format!("cannot open {} ({flag})", path.display())))
        .collect()
}
