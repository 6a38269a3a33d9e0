//! Keeps a repository's own agent settings from turning a step into a success that did nothing.

use std::collections::HashSet;

use anyhow::{Context, bail};
use zeroshot_graph::{Contract, Type};
use zeroshot_protocol::event::Level;

use super::Conversation;
use crate::differ::Action;
use crate::file_times::{ChangeTime, has_changed_since};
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
            let is_unchanged = || !has_changed_since(&workspace, ChangeTime::of(&start), &HashSet::new());
            Ok((!settings.is_empty() && is_unchanged()).then(|| settings.join(", ")))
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
