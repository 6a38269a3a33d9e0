//! Other repositories that a run's agents may read.

use serde::{Deserialize, Serialize};

use crate::source::Source;

const MAX_REPOSITORIES: usize = 16;

/// A repository as the environment names it. The client pins its revision in the submission's `contextSources`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ContextRepository {
    pub repository: String,
    pub branch: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Context {
    /// Below `$ZEROSHOT_CONTEXT`.
    pub folder: String,
    pub source: Source,
}

/// Context repositories are fetched with the source's credential, so they must be on the source's host.
pub fn resolve(named: &[ContextRepository], pinned: &[Source], own: &Source) -> Result<Vec<Context>, String> {
    if named.len() != pinned.len() || named.len() > MAX_REPOSITORIES {
        return Err(format!(
            "contextSources must pin each of environment.contextRepositories, in their order, and there may be {MAX_REPOSITORIES}"
        ));
    }
    let mut all = Vec::<Context>::new();
    for (index, (named, source)) in named.iter().zip(pinned).enumerate() {
        source.check().map_err(|problem| format!("contextSources[{index}].{problem}"))?;
        let folder = path_of(&named.repository);
        let is_part = |part: &str| {
            !["", ".", "..", ".git"].contains(&part)
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.~+".contains(c))
        };
        let is_within = |inner: &str, outer: &str| {
            format!("{inner}/").to_lowercase().starts_with(&format!("{outer}/").to_lowercase())
        };
        let problem = if !folder.split('/').all(is_part) {
            "is not a repository's path"
        } else if !path_of(&source.url()).eq_ignore_ascii_case(folder)
            || named.branch.as_ref().is_some_and(|branch| *branch != source.branch)
        {
            "is not what contextSources pins"
        } else if !matches!((own.host(), source.host()), (Some(own), Some(other)) if own.reaches(&other)) {
            "is not on the source's host with its transport; a pin without a remote is on github.com"
        } else if path_of(&source.url()).eq_ignore_ascii_case(path_of(&own.url())) {
            "is the source itself"
        } else if all.iter().any(|other| is_within(folder, &other.folder) || is_within(&other.folder, folder)) {
            "is named twice, or nests with another"
        } else {
            all.push(Context { folder: folder.to_owned(), source: source.clone() });
            continue;
        };
        return Err(format!("environment.contextRepositories[{index}] {problem}"));
    }
    Ok(all)
}

/// The path, such as `acme/app`, of a repository that is given by its path or by any of its addresses.
fn path_of(repository: &str) -> &str {
    let path = match repository.trim().split_once("://") {
        Some((_, address)) => address.split_once('/').unwrap_or_default().1,
        None => repository.trim().split_once(':').map_or(repository.trim(), |(_, path)| path),
    };
    path.trim_matches('/').trim_end_matches(".git")
}
