//! The cache's checkout of a repository's default branch. A run that gets a spare of it only writes the files that differ.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::Context;
use tokio_util::sync::CancellationToken;
use zeroshot_protocol::link::CachedCheckout;
use zeroshot_snapshot::HashedFiles;

use super::{Cache, git_index, save_entry, spare};
use crate::folder::RunFolder;
use crate::git::{Git, checkout_user};
use crate::run::{Run, blocking};
use crate::{empty_repository, mirror_pack};

/// A spare that is ready to become the workspace.
pub(super) struct AdoptedCheckout {
    workspace: PathBuf,
    /// None of its files is older.
    dated_at: SystemTime,
    hashed: HashedFiles,
}

/// Writes the entry to `file`, and also returns the room that its files take. This worker runs none of a run's code.
pub async fn pack_checkout(
    run: &Run,
    mirror: &Path,
    file: PathBuf,
    stop: &CancellationToken,
) -> anyhow::Result<(CachedCheckout, u64)> {
    let root = run.private_folder(run.folder.workspace(), run.user).await?;
    let repository = RunFolder::new(root.clone()).workspace();
    run.private_folder(repository.clone(), run.user).await?;
    empty_repository::create(&repository, "", &run.spec.source, run.user).await?;
    let git = Git::new(run, run.user, &run.private_folder(run.tmp.join("git"), run.user).await?, stop);
    let cached = mirror_pack::copy_common_objects(&git, mirror, &repository).await?;
    // Unlike `checkout`, this leaves no trace but the files and the index.
    git.local(&repository, &["read-tree", "-u", "--reset", &cached.commit]).await?;

    let entry = run.folder.internal();
    let owner = run.user;
    let stop = stop.clone();
    let saving = blocking(move || {
        let bytes = save_entry(&root, owner, &entry, &stop)?;
        std::fs::rename(super::file_of_entry(&entry)?, file)?;
        Ok(bytes)
    });
    Ok((cached, saving.await?))
}

impl Cache<'_> {
    pub(super) async fn adopt_checkout(&self, folder: PathBuf, unpacked_at: SystemTime) -> anyhow::Result<()> {
        let owner = checkout_user(self.run).await?;
        let id_bytes = self.run.spec.source.revision.len() / 2;
        let adopted = blocking(move || {
            let hashed = spare::adopt(&folder, unpacked_at, owner)?;
            let workspace = RunFolder::new(folder).workspace();
            git_index::mark_unchanged(&workspace, id_bytes).context("cannot update Git's index")?;
            Ok(AdoptedCheckout { dated_at: workspace.metadata()?.modified()?, workspace, hashed })
        });
        self.checkout.replace(Some(adopted.await?));
        Ok(())
    }

    /// Makes the adopted spare the workspace, which must not exist yet.
    pub async fn move_checkout_into_place(&self) -> anyhow::Result<()> {
        let AdoptedCheckout { workspace, dated_at, hashed } = self.checkout.take().context("it has no checkout")?;
        // A rename cannot cross the mount at the fixed path.
        tokio::fs::rename(workspace, self.run.folder_in_storage.workspace()).await?;
        self.checked_out_at.set(dated_at);
        self.hashed.borrow_mut().push(hashed);
        Ok(())
    }
}
