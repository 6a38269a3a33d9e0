//! Reads the project file from the source revision's commit. This happens during the checkout, before any of the run's
//! own code could change the repository.

use std::io::ErrorKind;
use std::path::Path;

use anyhow::{bail, ensure};
use zeroshot_protocol::project::{MAX_BYTES, PATH};

use crate::git::Git;

/// `None` if the revision has none. The workspace must be a fresh checkout of that revision.
pub async fn read(git: &Git<'_>, workspace: &Path, revision: &str) -> anyhow::Result<Option<String>> {
    // Most repositories have none, and looking at the checkout saves them starting Git.
    if let Err(error) = tokio::fs::symlink_metadata(workspace.join(PATH)).await
        && matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
    {
        return refuse_misnamed(workspace).await.map(|()| None);
    }
    let entry = git.local(workspace, &["ls-tree", "--long", revision, "--", PATH]).await?;
    let ["100644" | "100755", "blob", object, bytes, ..] = Vec::from_iter(entry.split_whitespace())[..] else {
        bail!("it must be a plain file in the commit, and not a link or behind one");
    };
    ensure!(bytes.parse::<u64>()? <= MAX_BYTES, "it has {bytes} bytes; the limit is {MAX_BYTES}");
    let text = git.local(workspace, &["cat-file", "blob", object]).await?;
    // Git's output comes without its last line feed, and TOML allows no carriage return without one.
    Ok(Some(text + "\n"))
}

/// A run without the checks that someone has written would pass for one that has none.
async fn refuse_misnamed(workspace: &Path) -> anyhow::Result<()> {
    let path = workspace.join(PATH);
    let Ok(mut entries) = tokio::fs::read_dir(path.parent().unwrap_or(workspace)).await else { return Ok(()) };
    while let Some(entry) = entries.next_entry().await? {
        let name = entry.file_name().to_string_lossy().into_owned();
        let is_misnamed = ["project.toml", "project.toml.txt"].contains(&name.to_lowercase().as_str());
        ensure!(!is_misnamed, "it is named {name}, so rename it");
    }
    Ok(())
}
