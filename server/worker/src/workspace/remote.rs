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
    pub(super) async fn fetch_with_ancestors(
        &self,
        layer: &str,
        stop: &CancellationToken,
    ) -> anyhow::Result<Vec<PathBuf>> {
        let Some(control) = self.remote else { return Ok(Vec::new()) };
        let mut files = Vec::new();
        let mut next = Some(layer.to_owned());
        while let Some(name) = next {
            let file = self.layers.path(&name)?;
            let layers = self.layers.clone();
            ensure!(!files.contains(&file), "the layer {name} is its own ancestor");
            stop.run_until_cancelled(fetch_layer(control, &name, &file)).await.context("it was stopped")??;
            next = blocking(move || layers.parent_of(&name)).await?;
            files.push(file);
        }
        Ok(files)
    }

    pub(super) async fn upload_layer(&self, request: u64, name: &str) -> anyhow::Result<()> {
        let file = self.layers.path(name)?;
        let Some(control) = self.remote else { return Ok(()) };
        let note = || Some("Still sending the checkpoint to the server".to_owned());
        match self.with_progress_notes(store(control, request, &file), note).await {
            Ok(()) => Ok(truncate(&file).await?),
            Err(error) => {
                // Without its last layer, the next save makes a full layer.
                fs::remove_file(&file).await?;
                Err(error)
            }
        }
    }
}

/// Frees the disk space of a layer that control has. A save needs only that its parent's file exists.
pub async fn truncate(layer: &Path) -> io::Result<()> {
    fs::write(layer, "").await
}
