//! Reads from the workspace what decides which cache entry fits a run, and whom its own may serve.

use std::collections::{BTreeMap, HashSet};

use tokio_util::sync::CancellationToken;
use zeroshot_protocol::event::Level;
use zeroshot_protocol::link::SourceFacts;
use zeroshot_protocol::project::{Install, PathPatterns};

use crate::digest::digest;
use crate::git::Git;
use crate::refs;
use crate::run::Run;

/// How far behind its branch's tip a revision may be.
const MAX_COMMITS: &str = "--max-count=1000";
/// Further inputs count as one, which bounds an entry's record.
const MAX_NAMED_INPUTS: usize = 500;
const SUBMODULE_MODE: &str = "160000";
const SYMLINK_MODE: &str = "120000";

/// `is_restored` tells a workspace in which agents may have worked from a new checkout.
pub async fn inspect_source(
    run: &Run,
    install: Option<&Install>,
    is_restored: bool,
    stop: &CancellationToken,
) -> anyhow::Result<SourceFacts> {
    let git = Git::new(run, run.user, &run.tmp, stop);
    let workspace = run.folder.workspace();
    let origin_head = ["symbolic-ref", "--quiet", &refs::tracking("HEAD")];
    let on_branch = async {
        if is_restored || run.spec.branch.is_some() {
            return false;
        }
        // The other commits of a merged branch may hold code that its reviewers had taken out again.
        let tips = git.local(&workspace, &["rev-list", "--first-parent", MAX_COMMITS, refs::BASE, "--"]).await;
        tips.is_ok_and(|tips| tips.lines().any(|tip| tip == run.spec.source.revision.as_str()))
    };
    let reading_inputs = async {
        match install {
            Some(install) => inputs_of(run, &git, install, is_restored).await,
            None => Ok(BTreeMap::new()),
        }
    };
    let (inputs, is_on_branch, head) = tokio::join!(reading_inputs, on_branch, git.local(&workspace, &origin_head));
    Ok(SourceFacts {
        inputs: inputs?,
        is_on_branch,
        default_branch: head.ok().and_then(|head| head.strip_prefix(&refs::tracking("")).map(String::from)),
        has_submodules: tokio::fs::symlink_metadata(workspace.join(".gitmodules")).await.is_ok(),
    })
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
