//! The files that a filter decrypted during startup.
//!
//! We may be unable to run that filter: it was configured in startup's home, or its program went with the run's tools.
//! Without this record, such a file would look as if it had been edited into plain text.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::path::Path;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::index;
use super::repository::{Repository, read_small};
use super::settings::Filters;
use super::untouched::{matching_checkout, sha256_of};

/// In the Git folder, so that checkpoints have it.
const FILE: &str = "zeroshot-filtered.json";

#[derive(Default, Serialize, Deserialize)]
pub struct Filtered {
    /// The names of those files' filters.
    pub filters: BTreeSet<String>,
    files: BTreeMap<String, Decrypted>,
}

#[derive(Serialize, Deserialize)]
struct Decrypted {
    blob: String,
    /// The size and the digest are those of the file on disk.
    size: u64,
    sha256: String,
}

impl Filtered {
    pub fn read(git_folder: &Path) -> Self {
        read_small(&git_folder.join(FILE)).and_then(|text| serde_json::from_str(&text).ok()).unwrap_or_default()
    }

    /// The blob from which the file was decrypted, if it has not changed since. It may have been moved.
    pub fn blob_of(&self, root: &Path, path: &Path) -> Option<&str> {
        let file = root.join(path);
        let size = file.metadata().ok()?.len();
        let own = self.files.get(path.to_string_lossy().as_ref());
        let moved =
            self.files.iter().filter(|(old, origin)| size > 0 && origin.size == size && !root.join(old).exists());
        let mut origins = own.into_iter().chain(moved.map(|(_, origin)| origin)).peekable();
        origins.peek()?;
        let sha256 = sha256_of(&file).ok()?;
        origins.find(|origin| origin.sha256 == sha256).map(|origin| origin.blob.as_str())
    }
}

/// Records each file that has a filter, and is not what a plain checkout gives.
pub fn record(repository: &Repository) -> anyhow::Result<()> {
    let index = repository.start_index()?;
    let mut check = repository.git(&["check-attr", "-z", "--stdin", "filter"]);
    let attributes = repository.run_with_retries(&mut check, &index::path_list(index.keys()))?;
    let mut candidates = BTreeMap::new();
    for found in Vec::from_iter(index::fields(&attributes)).chunks_exact(3) {
        let path = index::as_path(found[0]);
        let filter = String::from_utf8_lossy(found[2]);
        let is_file = index.get(path).is_some_and(|(entry, _)| entry.is_regular_file());
        if is_file && !matches!(filter.as_ref(), "unspecified" | "unset" | "set" | "lfs") {
            candidates.insert(path, filter.into_owned());
        }
    }
    if candidates.is_empty() {
        return Ok(());
    }

    // With an index that is newer than every file, Git goes by their times alone.
    File::open(repository.ours.join("index"))?.set_modified(SystemTime::now() + Duration::from_secs(60))?;
    let touched = repository.run(&mut repository.git(&["diff-files", "-z", "--name-only", "--ignore-submodules"]))?;
    for path in index::fields(&touched).map(index::as_path) {
        // Only the filter can tell whether startup has edited the file. Without it, the safe guess is that it has not.
        if candidates.get(path).is_some_and(|filter| repository.settings.has_filter(filter)) {
            candidates.remove(path);
        }
    }
    repository.load_temporary_index(&repository.line(&mut repository.git(&["write-tree"]))?)?;
    let plain = matching_checkout(repository, Filters::None, &Vec::from_iter(candidates.keys().copied()))?;

    let mut record = Filtered::default();
    for (path, filter) in candidates.into_iter().filter(|(path, _)| !plain.contains_key(*path)) {
        // A sparse checkout may have left it out.
        let file = repository.files.join(path);
        let Some(metadata) = file.symlink_metadata().ok().filter(fs::Metadata::is_file) else { continue };
        let blob = index[path].0.id.clone();
        let size = metadata.len();
        let sha256 = sha256_of(&file)?;
        record.files.insert(path.to_string_lossy().into_owned(), Decrypted { blob, size, sha256 });
        record.filters.insert(filter);
    }
    Ok(fs::write(repository.theirs.join(FILE), serde_json::to_vec(&record)?)?)
}
