//! Keeps a repository's own agent settings from turning a step into a success that did nothing.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, bail};
use zeroshot_graph::{Contract, Type};
use zeroshot_protocol::event::Level;

use super::Conversation;
use crate::differ::Action;
use crate::workspace::differ;

impl Conversation<'_, '_> {
    /// Fails a step that was denied a tool and has nothing to show: no output, no file that it wrote, and no earlier
    /// change in the run.
    pub(super) async fn refuse_empty_success(&mut self, denial: Option<String>) -> anyhow::Result<()> {
        let paths = self.harness.repository_settings();
        if paths.is_empty() || !matches!(self.job.contract, Contract::Step { output: Type::Null }) {
            return Ok(());
        }
        // The schema was written as the execution began, by the same clock as the workspace's files.
        let start = tokio::fs::metadata(self.schema_file).await.context("cannot read the answer's schema")?;
        let workspace = self.run.folder.workspace();
        let settings_if_unchanged = move || {
            let settings = Vec::from_iter(paths.iter().copied().filter(|path| workspace.join(path).exists()));
            Ok((!settings.is_empty() && !has_changed_since(&workspace, &start)).then(|| settings.join(", ")))
        };
        let Some(settings) = self.run.as_user(settings_if_unchanged).await? else { return Ok(()) };
        // A repair round may rightly change no file, and the run then still has its earlier work.
        if let Some(denial) = denial
            && !differ::ask::<bool>(self.run, Action::HasChanges, self.cancel).await?
        {
            bail!("the agent changed no file; see the repository's {settings}. {denial}");
        }
        // A CLI may hide a denied tool from its model, and report nothing.
        let notice = format!("{} changed no file. The repository's {settings} may deny it tools", self.harness.name());
        self.log.note(Level::Warn, &notice).await;
        Ok(())
    }
}

/// A folder changes when an entry is added or removed. `.git` does not count, since reading it can write to it.
fn has_changed_since(workspace: &Path, start: &fs::Metadata) -> bool {
    let is_newer = |file: &fs::Metadata| (file.ctime(), file.ctime_nsec()) > (start.ctime(), start.ctime_nsec());
    if workspace.metadata().is_ok_and(|root| is_newer(&root)) {
        return true;
    }
    let mut folders = vec![workspace.to_owned()];
    while let Some(folder) = folders.pop() {
        // What the run's user cannot read is not the agent's work.
        let Ok(entries) = fs::read_dir(folder) else { continue };
        for entry in entries.flatten().filter(|entry| entry.file_name() != ".git") {
            match entry.metadata() {
                Ok(file) if is_newer(&file) => return true,
                Ok(file) if file.is_dir() => folders.push(entry.path()),
                _ => {}
            }
        }
    }
    false
}
