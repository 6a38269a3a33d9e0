//! Finds a new run's branch and commit on its remote, and tries the rights that the run will need.

use std::path::Path;

use anyhow::{Context, bail};
use tokio_util::sync::CancellationToken;
use zeroshot_protocol::link::{Lookup, LookupOutcome};

use crate::git::{self, Git, GitFailed};
use crate::run::Run;

/// It matches no reference, so a push asks for the right and has nothing to send.
const NOTHING: &str = "refs/zeroshot-none/*:refs/zeroshot-none/*";

/// Of the run's source, only the address is read.
pub async fn look_up(run: &Run, lookup: &Lookup, stop: &CancellationToken) -> anyhow::Result<LookupOutcome> {
    let folder = run.private_folder(run.folder.workspace(), run.user).await?;
    let git = Git::new(run, run.user, &run.private_folder(run.tmp.join("git"), run.user).await?, stop);
    let git = git.with_credential().await?;
    let url = run.spec.source.url();
    let remote = Remote { git: &git, folder: &folder, url: &url };

    let listing = match remote.list(&lookup.branches).await {
        Ok(listing) => listing,
        Err(error) => return Ok(LookupOutcome::Unreadable { cause: refusal_in(error)? }),
    };
    let (branch, tip) = choose_branch(&listing, &lookup.branches)?;
    let format = if tip.len() == 64 { "--object-format=sha256" } else { "--object-format=sha1" };
    if lookup.needs_push || lookup.revision.is_some() {
        git.local(&folder, &["init", "--quiet", "--bare", "--template=", format]).await?;
    }
    if lookup.needs_push
        && let Err(error) = git.remote(&folder, &["push", "--dry-run", "--", &url, NOTHING]).await
    {
        return Ok(LookupOutcome::Unwritable { cause: refusal_in(error)? });
    }
    let revision = match &lookup.revision {
        Some(digits) if !tip.starts_with(digits) => remote.find_commit(digits, tip.len()).await?,
        _ => tip.to_owned(),
    };
    Ok(LookupOutcome::Found { branch: branch.to_owned(), revision })
}

/// Git's words, if the remote has answered and refused. Any other error stays one.
fn refusal_in(error: anyhow::Error) -> anyhow::Result<String> {
    let cause = error.to_string();
    let is_untrusted = cause.contains("certificate") || cause.contains("Host key verification failed");
    if error.is::<GitFailed>() && !git::may_pass(&error) && !is_untrusted { Ok(cause) } else { Err(error) }
}

struct Remote<'a> {
    git: &'a Git<'a>,
    folder: &'a Path,
    url: &'a str,
}

impl Remote<'_> {
    async fn list(&self, branches: &[String]) -> anyhow::Result<String> {
        if branches.is_empty() {
            return self.git.remote(self.folder, &["ls-remote", "--symref", "--", self.url, "HEAD"]).await;
        }
        let references = Vec::from_iter(branches.iter().map(|branch| format!("refs/heads/{branch}")));
        let mut arguments = vec!["ls-remote", "--heads", "--", self.url];
        arguments.extend(references.iter().map(String::as_str));
        self.git.remote(self.folder, &arguments).await
    }

    /// No remote completes a short ID, so that takes its commits, though none of their files.
    async fn find_commit(&self, digits: &str, whole_length: usize) -> anyhow::Result<String> {
        let Self { git, folder, url } = *self;
        git.local(folder, &["remote", "add", "--", "origin", url]).await?;
        let fetch = ["fetch", "--progress", "--no-tags", "--filter=tree:0"];
        let is_fetched = digits.len() == whole_length
            && git.remote(folder, &[&fetch[..], &["--depth=1", "origin", digits]].concat()).await.is_ok();
        if !is_fetched {
            git.remote(folder, &[&fetch[..], &["origin"]].concat()).await?;
        }
        match git.local(folder, &["rev-parse", "--verify", &format!("{digits}^{{commit}}")]).await {
            Ok(revision) => Ok(revision),
            Err(error) if error.to_string().contains("ambiguous") => {
                bail!("several commits start with {digits}; give more digits")
            }
            Err(error) if error.is::<GitFailed>() => bail!("it has no commit {digits}; has that been pushed?"),
            Err(error) => Err(error),
        }
    }
}

/// The branch and its tip, from what `git ls-remote` has printed.
fn choose_branch<'a>(listing: &'a str, wanted: &'a [String]) -> anyhow::Result<(&'a str, &'a str)> {
    let entries = || listing.lines().filter_map(|line| line.split_once('\t'));
    let tip_of = |reference: &str| entries().find(|(id, name)| *name == reference && !id.starts_with("ref: "));
    let Some(shortest) = wanted.last() else {
        let mut heads = entries().filter(|(_, name)| *name == "HEAD");
        let branch = heads.find_map(|(target, _)| target.strip_prefix("ref: refs/heads/"));
        let tip = tip_of("HEAD").map(|(id, _)| id);
        return branch.zip(tip).context("it has no default branch; push a first commit, or name a branch");
    };
    let found = wanted.iter().find_map(|branch| Some((branch.as_str(), tip_of(&format!("refs/heads/{branch}"))?.0)));
    found.with_context(|| format!("it has no branch {shortest}"))
}
