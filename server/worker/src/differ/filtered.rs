//! The files that a filter decrypted during startup.
//!
//! We may be unable to run that filter: it was configured in startup's home, or its program went with the run's tools.
//! Without this record, such a file would pass for one that was edited into plain text.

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
    /// That of the file on disk.
    sha256: String,
}

impl Filtered {
    pub fn read(git_folder: &Path) -> Self {
        read_small(&git_folder.join(FILE)).and_then(|text| serde_json::from_str(&text).ok()).unwrap_or_default()
    }

    /// The blob from which the file was decrypted, if it has not changed since.
    pub fn blob_of(&self, root: &Path, path: &Path) -> Option<&str> {
        let file = self.files.get(path.to_string_lossy().as_ref())?;
        (sha256_of(&root.join(path)).ok()? == file.sha256).then_some(&file.blob)
    }
}

/// Records each file that has a filter, that Git itself wrote, and that is not what a plain checkout gives.
pub fn record(repository: &Repository) -> anyhow::Result<()> {
    let index = repository.start_index()?;
    let mut check = repository.git(&["check-attr", "-z", "--stdin", "filter"]);
    let attributes = repository.run_with_retries(&mut check, &index::path_list(index.keys()))?;
    let mut candidates = BTreeMap::new();
    for found in Vec::from_iter(index::fields(&attributes)).chunks_exact(3) {
        let (path, filter) = (index::as_path(found[0]), String::from_utf8_lossy(found[2]));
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
    let edited = repository.run(&mut repository.git(&["diff-files", "-z", "--name-only", "--ignore-submodules"]))?;
    for path in index::fields(&edited) {
        candidates.remove(index::as_path(path));
    }
    repository.load_spare(&repository.line(&mut repository.git(&["write-tree"]))?)?;
    let plain = matching_checkout(repository, Filters::None, &Vec::from_iter(candidates.keys().copied()))?;

    let mut record = Filtered::default();
    for (path, filter) in candidates.into_iter().filter(|(path, _)| !plain.contains_key(*path)) {
        // A sparse checkout may have left it out.
        let Ok(sha256) = sha256_of(&repository.files.join(path)) else { continue };
        let blob = index[path].0.id.clone();
        record.files.insert(path.to_string_lossy().into_owned(), Decrypted { blob, sha256 });
        record.filters.insert(filter);
    }
    Ok(fs::write(repository.theirs.join(FILE), serde_json::to_vec(&record)?)?)
}
