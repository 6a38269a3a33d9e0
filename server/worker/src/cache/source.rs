//! Reads from the workspace what decides which cache entry fits a run, and whom its own may serve.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;

use anyhow::ensure;
use tokio_util::sync::CancellationToken;
use zeroshot_protocol::event::Level;
use zeroshot_protocol::link::SourceFacts;
use zeroshot_protocol::project::{Install, PathPatterns, paths_named_in};

use super::walk::look_up;
use crate::digest::digest;
use crate::git::Git;
use crate::refs;
use crate::run::{Run, blocking};

/// Further inputs count as one, which bounds an entry's record.
const MAX_NAMED_INPUTS: usize = 500;
const MAX_LINE_BYTES: u64 = 4096;
/// Shell scripts and lists of requirements, which read the files that they name.
const INCLUDING_FILES: [&str; 4] = [".sh", ".bash", ".txt", ".in"];
const MAX_INCLUDING_FILES: usize = 50;
const MAX_INCLUDING_BYTES: u64 = 1 << 20;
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
    let text = read_text(workspace, &Path::new(".git").join(name), MAX_LINE_BYTES)?;
    Some(text.trim_end().to_owned())
}

/// `None` unless a plain file of up to `max_bytes` is there, behind no link.
fn read_text(workspace: &Path, path: &Path, max_bytes: u64) -> Option<String> {
    look_up(workspace, path).ok()?.filter(|found| found.is_file() && found.len() <= max_bytes)?;
    Some(String::from_utf8_lossy(&std::fs::read(workspace.join(path)).ok()?).into_owned())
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
    let is_everything = install.installs_the_project();
    let mut paths = BTreeSet::from_iter(named_in(&install.run, &tracked));
    for (path, object) in &tracked {
        if is_everything || *path == ".gitmodules" || object.starts_with(SUBMODULE_MODE) || patterns.has(path) {
            paths.insert(path);
        }
    }
    if !is_everything {
        add_included_files(&workspace, &tracked, &mut paths).await?;
    }

    let mut inputs = BTreeMap::new();
    for (path, object) in tracked.iter().filter(|(path, _)| paths.contains(*path)) {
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
            let Some(object) = inputs.get_mut(path) else { continue };
            let file = tokio::fs::symlink_metadata(workspace.join(path)).await;
            *object = if file.is_ok_and(|file| file.is_file()) {
                git.local(&workspace, &["hash-object", "--no-filters", "--", path]).await?
            } else {
                "no file".to_owned()
            };
        }
    }
    if let Some(first_unnamed) = inputs.keys().nth(MAX_NAMED_INPUTS).cloned() {
        let rest = inputs.split_off(&first_unnamed);
        inputs.insert("another input".to_owned(), digest(&serde_json::to_string(&rest)?));
    }
    Ok(inputs)
}

/// The tracked files whose paths end as a word of `text` does.
fn named_in<'a>(text: &str, tracked: &BTreeMap<&'a str, &str>) -> Vec<&'a str> {
    let words = HashSet::<&str>::from_iter(paths_named_in(text));
    let is_named = |path: &&str| {
        words.contains(path) || path.match_indices('/').any(|(slash, _)| words.contains(&path[slash + 1..]))
    };
    tracked.keys().copied().filter(is_named).collect()
}

/// Adds what the files among `paths` name in turn, as with `-r base.txt` or `source common.sh`.
async fn add_included_files<'a>(
    workspace: &Path,
    tracked: &BTreeMap<&'a str, &str>,
    paths: &mut BTreeSet<&'a str>,
) -> anyhow::Result<()> {
    let may_include = |path: &&str| INCLUDING_FILES.iter().any(|extension| path.ends_with(extension));
    let mut pending = Vec::from_iter(paths.iter().copied().filter(may_include));
    let mut files_left = MAX_INCLUDING_FILES;
    while !pending.is_empty() && files_left > 0 {
        let files = Vec::from_iter(pending.drain(..).take(files_left).map(PathBuf::from));
        files_left -= files.len();
        let workspace = workspace.to_owned();
        let reading = blocking(move || {
            Ok(Vec::from_iter(files.iter().filter_map(|file| read_text(&workspace, file, MAX_INCLUDING_BYTES))))
        });
        let text = reading.await?.join("\n");
        // A comment may name a file that changes with every revision.
        let code = Vec::from_iter(text.lines().filter(|line| !line.trim_start().starts_with('#'))).join("\n");
        for named in named_in(&code, tracked) {
            if paths.insert(named) && may_include(&named) {
                pending.push(named);
            }
        }
    }
    Ok(())
}
