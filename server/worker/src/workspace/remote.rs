//! The layers of a worker that shares no file with control.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use tokio::fs;
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use super::Workspace;
use crate::dialer::Dialer;
use crate::run::blocking;
use crate::transfer::{fetch_catalog, fetch_layer, store};

impl Workspace<'_> {
    /// Gets from control a layer, its ancestors and the layers whose chunks they use, and returns their files.
    pub(super) async fn fetch_with_ancestors(
        &self,
        layer: &str,
        stop: &CancellationToken,
    ) -> anyhow::Result<Vec<PathBuf>> {
        let Some(control) = self.remote else { return Ok(Vec::new()) };
        let fetch = async |name: &str, file: &Path| {
            stop.run_until_cancelled(fetch_layer(control, name, file)).await.context("it was stopped")?
        };
        let mut files = Vec::new();
        let mut sources = BTreeSet::new();
        let mut next = Some(layer.to_owned());
        while let Some(name) = next {
            let file = self.layers.path(&name)?;
            let layers = self.layers.clone();
            ensure!(!files.contains(&file), "the layer {name} is its own ancestor");
            fetch(&name, &file).await?;
            let (parent, used) = blocking(move || Ok((layers.parent_of(&name)?, layers.sources_of(&name)?))).await?;
            next = parent;
            sources.extend(used);
            files.push(file);
        }
        for name in sources {
            let file = self.layers.source_path(&name)?;
            if !files.contains(&file) {
                fetch(&name, &file).await?;
                files.push(file);
            }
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

/// Lets a save's thread ask control for a catalog, which the future fetches. That ends when the function is dropped.
/// Without `control`, or after `stop`, the catalog is empty.
pub fn catalog_source(
    control: Option<&Dialer>,
    request: u64,
    stop: &CancellationToken,
) -> (impl Fn(u64) -> anyhow::Result<Vec<u8>> + Send + use<>, impl Future<Output = ()>) {
    let (asking, mut asked) = mpsc::channel::<(u64, oneshot::Sender<Vec<u8>>)>(1);
    let source = move |chunks| {
        let (answering, answer) = oneshot::channel();
        asking.blocking_send((chunks, answering)).ok().context("the save was abandoned")?;
        Ok(answer.blocking_recv().unwrap_or_default())
    };
    let fetching = async move {
        while let Some((chunks, answering)) = asked.recv().await {
            if let Some(control) = control
                && let Some(catalog) = stop.run_until_cancelled(fetch_catalog(control, request, chunks)).await
            {
                let _ = answering.send(catalog);
            }
        }
    };
    (source, fetching)
}

/// Frees the disk space of a layer that control has. A save needs only that its parent's file exists.
pub async fn truncate(layer: &Path) -> io::Result<()> {
    fs::write(layer, "").await
}
