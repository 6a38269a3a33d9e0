//! Reads from the workspace what decides which cache entry fits a run, and whom its own may serve.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::ensure;
use tokio_util::sync::CancellationToken;
use zeroshot_protocol::event::Level;
use zeroshot_protocol::link::SourceFacts;
use zeroshot_protocol::project::{Install, PathPatterns};

use super::walk::look_up;
use crate::digest::digest;
use crate::git::Git;
use crate::refs;
use crate::run::{Run, blocking};

/// Further inputs count as one, which bounds an entry's record.
const MAX_NAMED_INPUTS: usize = 500;
const MAX_LINE_BYTES: u64 = 4096;
const SUBMODULE_MODE: &str = "160000";
const SYMLINK_MODE: &str = "120000";

/// `is_restored` tells a workspace in which agents may have worked from a new checkout.
pub async fn inspect_source(
    run: &Run,
    install: Option<&Install>,
    is_restored: bool,
    stop: &CancellationToken,
) -> anyhow::Result<SourceFacts> {
    ensure!(!run.lacks_source_files.load(Relaxed), "the checkout lacks a submodule or LFS content");
    let mut facts = SourceFacts::default();
    if let Some(install) = install {
        facts.inputs = inputs_of(run, &Git::new(run, run.user, &run.tmp, stop), install, is_restored).await?;
    }
    let workspace = run.folder.workspace();
    let revision = run.spec.source.revision.to_string();
    let is_new_checkout = !is_restored && run.spec.branch.is_none();
    blocking(move || {
        // An earlier commit may hold code that its reviewers had taken out again.
        facts.is_tip = is_new_checkout && read_in_git_folder(&workspace, refs::BASE) == Some(revision);
        let head = read_in_git_folder(&workspace, &refs::tracking("HEAD")).unwrap_or_default();
        facts.default_branch = head.strip_prefix(&format!("ref: {}", refs::tracking(""))).map(String::from);
        facts.has_submodules = workspace.join(".gitmodules").symlink_metadata().is_ok();
        Ok(facts)
    })
    .await
}

/// The line in a small file. None of the run's processes may be running.
pub(super) fn read_in_git_folder(workspace: &Path, name: &str) -> Option<String> {
    let path = Path::new(".git").join(name);
    look_up(workspace, &path).ok()?.filter(|found| found.is_file() && found.len() <= MAX_LINE_BYTES)?;
    Some(std::fs::read_to_string(workspace.join(path)).ok()?.trim_end().to_owned())
}

async fn inputs_of(
    run: &Run,
    git: &Git<'_>,
    install: &Install,
    is_restored: bool,
) -> anyhow::Result<BTreeMap<String, String>> {
    let workspace = run.folder.workspace();
    let index = git.local(&workspace, &["ls-files", "--stage", "-z"]).await?;
    // Each file's mode, object and stage.
    let tracked = BTreeMap::from_iter(
        index.split_terminator('\0').filter_map(|entry| entry.split_once('\t')).map(|(object, path)| (path, object)),
    );
    for pattern in install.inputs.iter().flatten().filter(|pattern| !pattern.trim().starts_with('!')) {
        let patterns = PathPatterns::new([pattern])?;
        if !tracked.keys().any(|path| patterns.has(path)) {
            run.note(Level::Warn, &format!("The install's input {pattern} matches no tracked file")).await;
        }
    }

    let patterns = PathPatterns::new(install.input_patterns())?;
    let named = HashSet::<&str>::from_iter(install.words().chain([".gitmodules"]));
    let mut inputs = BTreeMap::new();
    for (path, object) in &tracked {
        if !(named.contains(path) || object.starts_with(SUBMODULE_MODE) || patterns.has(path)) {
            continue;
        }
        inputs.insert(path.to_string(), object.to_string());
        if object.starts_with(SYMLINK_MODE)
            && let Ok(target) = tokio::fs::canonicalize(workspace.join(path)).await
            && let Some(target) = target.strip_prefix(&workspace).ok().and_then(|target| target.to_str())
            && let Some(object) = tracked.get(target)
        {
            inputs.insert(target.to_owned(), object.to_string());
        }
    }

    if is_restored {
        let modified = git.local(&workspace, &["ls-files", "--modified", "-z"]).await?;
        for path in modified.split_terminator('\0') {
            inputs.entry(path.to_owned()).and_modify(|object| *object = "modified".to_owned());
        }
    }
    if let Some(first_unnamed) = inputs.keys().nth(MAX_NAMED_INPUTS).cloned() {
        let rest = inputs.split_off(&first_unnamed);
        inputs.insert("another input".to_owned(), digest(&serde_json::to_string(&rest)?));
    }
    Ok(inputs)
}
