//! The layers of a worker that shares no file with control.

use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use tokio::fs;
use tokio_util::sync::CancellationToken;

use super::Workspace;
use crate::run::blocking;
use crate::transfer::{fetch_layer, store};

impl Workspace<'_> {
    /// Gets a layer and its ancestors from control, and returns their files.
    pub(super) async fn fetch_lineage(&self, layer: &str, stop: &CancellationToken) -> anyhow::Result<Vec<PathBuf>> {
        let (mut files, mut next) = (Vec::new(), Some(layer.to_owned()));
        while let Some((control, name)) = self.remote.zip(next) {
            let (file, layers) = (self.layers.path(&name)?, self.layers.clone());
            ensure!(!files.contains(&file), "the layer {name} is its own ancestor");
            stop.run_until_cancelled(fetch_layer(control, &name, &file)).await.context("it was stopped")??;
            next = blocking(move || layers.parent_of(&name)).await?;
            files.push(file);
        }
        Ok(files)
    }

    pub(super) async fn hand_in_layer(&self, chore: u64, name: &str) -> anyhow::Result<()> {
        let (Some(control), file) = (self.remote, self.layers.path(name)?) else { return Ok(()) };
        let news = || Some("Still sending the checkpoint to the server".to_owned());
        match self.announced(store(control, chore, &file), news).await {
            Ok(()) => Ok(truncate(&file).await?),
            // Without its last layer, the next save is a full one.
            Err(error) => fs::remove_file(&file).await.map_err(Into::into).and(Err(error)),
        }
    }
}

/// Frees the room of a layer that control has. A save asks only that its parent exists.
pub async fn truncate(layer: &Path) -> io::Result<()> {
    fs::write(layer, "").await
}
