//! Git with the credential. It has a bare repository of its own and, under root, a user of its own, since a process
//! can read the environment of any other of its user. Objects pass between it and the workspace as packs.

use std::path::{Path, PathBuf};

use anyhow::Context;
use tokio::fs::{self, File};
use zeroshot_protocol::secrets::FORWARDING;

use super::errand::{Errand, Setback};
use super::tree::Tree;
use crate::git::{self, Git};
use crate::process::{Input, User};

pub struct Courier<'a> {
    errand: &'a Errand<'a>,
    git: Git<'a>,
    user: Option<User>,
    folder: PathBuf,
    /// The run's branch, here and on the remote.
    reference: String,
}

impl<'a> Courier<'a> {
    /// The repository lasts for the run, so that only the first round copies the history.
    pub async fn open(errand: &'a Errand<'a>, branch: &str) -> anyhow::Result<Self> {
        let (run, [_, home]) = (errand.run, errand.homes());
        let (user, folder) = (git::second_user(run).await?, run.folder.scratch().join("courier"));
        let home = run.private_folder(home, user).await?;
        let mut git = Git::new(run, user, &home, errand.cancel).with_credential().await?;
        git.configure("remote.origin.url", &run.brief.source.url());
        git.configure("lfs.locksVerify", "false");
        if !fs::try_exists(&folder).await? {
            run.private_folder(folder.clone(), user).await?;
        }
        // Without a user of its own, an agent could have written this.
        let _ = fs::remove_file(folder.join("config")).await;
        git.local(&folder, &["init", "--quiet", "--bare", "--template=", git::object_format(&run.brief.source)])
            .await?;
        Ok(Self { errand, git, user, folder, reference: format!("refs/heads/{branch}") })
    }

    async fn call(&self, arguments: &[&str]) -> anyhow::Result<String> {
        self.git.local(&self.folder, arguments).await
    }

    async fn call_remote(&self, arguments: &[&str]) -> Result<String, Setback> {
        self.git.remote(&self.folder, arguments).await.map_err(judge)
    }

    /// Where a branch is on the remote.
    pub async fn tip(&self, branch: &str) -> Result<Option<String>, Setback> {
        let name = format!("refs/heads/{branch}");
        let listing = self.call_remote(&["ls-remote", "--", "origin", &name]).await?;
        Ok(listing.lines().find_map(|line| line.strip_suffix(&name)?.strip_suffix('\t')).map(String::from))
    }

    /// Takes a commit, with its history, from the workspace.
    pub async fn take(&self, tree: &Tree<'_>, commit: &str) -> anyhow::Result<()> {
        let mut known = self.carried().await;
        if let Some(carried) = &known
            && !tree.has(carried).await
        {
            known = None;
        }
        self.transfer((&tree.git, &tree.folder), (&self.git, &self.folder), commit, known).await?;
        self.call(&["update-ref", &self.reference, commit]).await.map(drop)
    }

    /// Fetches a branch, after a [`Self::take`], and returns its tip.
    pub async fn fetch(&self, branch: &str) -> Result<String, Setback> {
        let tracking = format!("refs/remotes/origin/{branch}");
        self.call_remote(&[
            "fetch",
            "--progress",
            "--no-tags",
            "--",
            "origin",
            &format!("+refs/heads/{branch}:{tracking}"),
        ])
        .await?;
        Ok(self.call(&["rev-parse", "--verify", &tracking]).await?)
    }

    /// Gives the workspace a commit that has been fetched.
    pub async fn give(&self, tree: &Tree<'_>, commit: &str) -> anyhow::Result<()> {
        self.transfer((&self.git, &self.folder), (&tree.git, &tree.folder), commit, self.carried().await).await
    }

    pub async fn is_ancestor(&self, earlier: &str, later: &str) -> bool {
        self.call(&["merge-base", "--is-ancestor", earlier, later]).await.is_ok()
    }

    /// Whether `commit` is nothing but the clean merge of `ours` with a commit of `base`.
    pub async fn is_plain_merge(&self, commit: &str, ours: &str, base: &str) -> anyhow::Result<bool> {
        let facts = self.call(&["show", "--no-patch", "--format=%T %P", commit]).await?;
        let [files, first, second] = facts.split(' ').collect::<Vec<_>>()[..] else { return Ok(false) };
        let merged = match self.call(&["merge-tree", "--write-tree", first, second]).await {
            // A conflict is told by the status alone.
            Err(error) if error.to_string().ends_with("exit status: 1") => return Ok(false),
            merged => merged.context("cannot check the forge's merge, which takes Git 2.38 or later")?,
        };
        Ok(first == ours && merged == files && self.is_ancestor(second, base).await)
    }

    /// Pushes what was last taken, never by force.
    pub async fn push(&self, tree: &Tree<'_>) -> Result<(), Setback> {
        if fs::symlink_metadata(tree.folder.join(".git/lfs")).await.is_ok() {
            self.push_large_files(tree).await?;
        }
        let refspec = format!("{0}:{0}", self.reference);
        self.call_remote(&["push", "--progress", "--no-verify", "--", "origin", &refspec]).await.map(drop)
    }

    async fn push_large_files(&self, tree: &Tree<'_>) -> Result<(), Setback> {
        let source = &self.errand.run.brief.source;
        // git-lfs takes its server from the `.lfsconfig` of HEAD, which must not be one that an agent wrote.
        self.call(&["update-ref", "--no-deref", "HEAD", &source.revision]).await?;
        // It offers only what the remote's branches lack. This fails, rightly, if that branch has been fetched.
        let _ =
            self.call(&["update-ref", &format!("refs/remotes/origin/{}", source.branch), &source.revision, ""]).await;
        let wanted = self.call_remote(&["lfs", "push", "--dry-run", "origin", &self.reference]).await?;
        let objects = wanted.lines().filter_map(|line| line.strip_prefix("push ")?.get(..64));
        let objects: Vec<_> = objects.filter(|id| id.bytes().all(|digit| digit.is_ascii_hexdigit())).collect();
        for id in &objects {
            self.take_large_file(tree, id).await?;
        }
        if !objects.is_empty() {
            self.call_remote(&["lfs", "push", "origin", &self.reference]).await?;
        }
        Ok(())
    }

    /// One that the workspace lacks may well be on the server, which git-lfs will find out.
    async fn take_large_file(&self, tree: &Tree<'_>, id: &str) -> anyhow::Result<()> {
        let mut folder = self.folder.clone();
        for name in ["lfs", "objects", &id[..2], &id[2..4]] {
            folder.push(name);
            if !fs::try_exists(&folder).await? {
                self.errand.run.private_folder(folder.clone(), self.user).await?;
            }
        }
        let file = folder.join(id);
        let sink = File::create(&file).await?.into_std().await.into();
        if !tree.read_large_file(&format!("{}/{}/{id}", &id[..2], &id[2..4]), sink).await? {
            fs::remove_file(&file).await?;
        }
        Ok(())
    }

    async fn carried(&self) -> Option<String> {
        self.call(&["rev-parse", "--verify", &self.reference]).await.ok()
    }

    /// The receiver names each object by its own hash of it, so the sender cannot pass one off as another.
    async fn transfer(
        &self,
        from: (&Git<'_>, &Path),
        to: (&Git<'_>, &Path),
        commit: &str,
        known: Option<String>,
    ) -> anyhow::Result<()> {
        if known.as_deref() == Some(commit) {
            return Ok(());
        }
        let pack = self.errand.run.folder.scratch().join("transfer.pack");
        let sink = File::create(&pack).await.context("cannot create a pack")?.into_std().await.into();
        let revisions =
            Input::Text(format!("{commit}\n{}", known.map(|known| format!("^{known}\n")).unwrap_or_default()));
        from.0
            .piped(
                from.1,
                &["pack-objects", "--quiet", "--revs", "--stdout", "--delta-base-offset"],
                revisions,
                Some(sink),
            )
            .await?;
        to.0.piped(to.1, &["index-pack", "--stdin"], Input::File(pack.clone()), None).await?;
        Ok(fs::remove_file(&pack).await?)
    }
}

/// Whatever is neither known to pass nor a verdict on the commits ends the run: no agent could mend it.
fn judge(error: anyhow::Error) -> Setback {
    let words = format!("{error:#}");
    let verdict = words
        .split_once("[remote rejected]")
        .map(|(_, why)| why.split(" | ").next().unwrap_or_default().to_lowercase());
    let lacks_right = |why: &str| {
        ["permission", "refusing to allow"].iter().any(|sign| why.contains(sign))
            || words.contains("not allowed to push")
    };
    if verdict.is_some_and(|why| !lacks_right(&why)) {
        Setback::Repairable(format!("The remote declined the push: {words}"))
    } else if words.contains("[rejected]") || git::may_pass(&error) {
        Setback::passing(words)
    } else if words.contains("could not read Username") {
        Setback::refusal(format!(
            "the remote needs a login: use --source-connection, or GH_TOKEN for github.com{FORWARDING}: {words}"
        ))
    } else {
        Setback::refusal(words)
    }
}
