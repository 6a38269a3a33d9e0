//! Git with the credential. It has a bare repository of its own and, under root, a user of its own, since a process
//! can read the environment of any other of its user. Objects pass between it and the workspace as packs.

use std::cell::Cell;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use anyhow::Context;
use tokio::fs::{self, File};

use super::context::DeliveryContext;
use super::error::DeliveryError;
use super::rejection::{self, classify};
use super::workspace_git::WorkspaceGit;
use crate::git::{self, Git, GitFailed};
use crate::lfs::Pointer;
use crate::process::{Input, User};
use crate::refs;

/// With the delays between the retries, this is up to a minute.
const MAX_HOST_FAULTS: u32 = 5;

pub struct RemoteGit<'a> {
    context: &'a DeliveryContext<'a>,
    git: Git<'a>,
    user: Option<User>,
    folder: PathBuf,
    /// The run's branch, here and on the remote.
    reference: String,
    host_faults: Cell<u32>,
}

impl<'a> RemoteGit<'a> {
    /// The repository lasts for the run, so that only the first round copies the history.
    pub async fn open(context: &'a DeliveryContext<'a>, branch: &str) -> anyhow::Result<Self> {
        let run = context.run;
        let [_, home] = context.homes();
        let user = git::second_user(run).await?;
        let folder = run.folder.internal().join("remote-git");
        let home = run.private_folder(home, user).await?;
        let mut git = Git::new(run, user, &home, context.cancel).with_credential().await?;
        git.configure("remote.origin.url", &run.spec.source.url());
        git.configure("lfs.locksVerify", "false");
        if !fs::try_exists(&folder).await? {
            run.private_folder(folder.clone(), user).await?;
        }
        // With --unconfined, an agent could have written this file.
        let _ = fs::remove_file(folder.join("config")).await;
        git.local(&folder, &["init", "--quiet", "--bare", "--template=", git::object_format(&run.spec.source)]).await?;
        Ok(Self { context, git, user, folder, reference: format!("refs/heads/{branch}"), host_faults: Cell::new(0) })
    }

    async fn call(&self, arguments: &[&str]) -> anyhow::Result<String> {
        self.git.local(&self.folder, arguments).await
    }

    async fn call_remote(&self, arguments: &[&str]) -> Result<String, DeliveryError> {
        self.git.remote(&self.folder, arguments).await.map_err(|error| classify(&error))
    }

    /// Where these branches are on the remote.
    pub async fn tips<const N: usize>(&self, branches: [&str; N]) -> Result<[Option<String>; N], DeliveryError> {
        let names = branches.map(|branch| format!("refs/heads/{branch}"));
        let mut list = vec!["ls-remote", "--heads", "--", "origin"];
        list.extend(names.iter().map(String::as_str));
        let listing = self.call_remote(&list).await?;
        Ok(names.map(|name| {
            listing.lines().find_map(|line| line.strip_suffix(&name)?.strip_suffix('\t')).map(String::from)
        }))
    }

    /// Copies a commit, with its history, from the workspace.
    pub async fn import(&self, workspace: &WorkspaceGit<'_>, commit: &str) -> anyhow::Result<()> {
        let mut known = self.imported().await;
        if let Some(imported) = &known
            && !workspace.has(imported).await
        {
            known = None;
        }
        self.transfer((&workspace.git, &workspace.folder), (&self.git, &self.folder), commit, known).await?;
        self.call(&["update-ref", &self.reference, commit]).await?;
        Ok(())
    }

    /// Fetches a branch, after an [`Self::import`], and returns its tip.
    pub async fn fetch(&self, branch: &str) -> Result<String, DeliveryError> {
        let tracking = refs::tracking(branch);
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

    /// Copies a commit that has been fetched, or a tree that has been merged, to the workspace.
    pub async fn export(&self, workspace: &WorkspaceGit<'_>, commit: &str) -> anyhow::Result<()> {
        self.transfer((&self.git, &self.folder), (&workspace.git, &workspace.folder), commit, self.imported().await)
            .await
    }

    pub async fn is_ancestor(&self, earlier: &str, later: &str) -> bool {
        earlier == later || self.call(&["merge-base", "--is-ancestor", earlier, later]).await.is_ok()
    }

    /// Whether a branch or a tag on the remote has the commit. The branches of runs do not count.
    pub async fn is_on_another_branch(&self, commit: &str) -> Result<bool, DeliveryError> {
        let refspecs = ["+refs/heads/*:refs/all/heads/*", "+refs/tags/*:refs/all/tags/*", "^refs/heads/zeroshot/v2-*"];
        self.call_remote(&[&["fetch", "--progress", "--no-tags", "--prune", "--", "origin"], &refspecs[..]].concat())
            .await?;
        Ok(!self.call(&["for-each-ref", "--count=1", "--contains", commit, "refs/all"]).await?.is_empty())
    }

    /// How many commits `head` has beyond `published`, and the parents of one commit that could replace them.
    pub async fn unpushed(&self, head: &str, published: &[String]) -> anyhow::Result<(usize, Vec<String>)> {
        let mut list = vec!["rev-list", "--boundary", head, "--not"];
        list.extend(published.iter().map(String::as_str));
        let listing = self.call(&list).await?;
        let boundary = Vec::from_iter(listing.lines().filter_map(|line| line.strip_prefix('-')));
        if boundary.is_empty() {
            return Ok((0, Vec::new()));
        }
        let independent = self.call(&[&["merge-base", "--independent"], &boundary[..]].concat()).await?;
        let mut parents = Vec::from_iter(independent.lines().map(String::from));
        parents.sort_by_key(|parent| published.first() != Some(parent));
        Ok((listing.lines().count() - boundary.len(), parents))
    }

    /// The trees of the commits that `head` has beyond `published`, one on each line.
    pub async fn unpushed_trees(&self, head: &str, published: &[String]) -> anyhow::Result<String> {
        self.unpushed_log("--format=%T", head, published).await
    }

    pub async fn unpushed_messages(&self, head: &str, published: &[String]) -> anyhow::Result<String> {
        self.unpushed_log("--format=%B", head, published).await
    }

    async fn unpushed_log(&self, format: &str, head: &str, published: &[String]) -> anyhow::Result<String> {
        let mut list = vec!["log", format, head, "--not"];
        list.extend(published.iter().map(String::as_str));
        self.call(&list).await
    }

    /// The object and the path of each file in a commit.
    pub async fn files_in(&self, commit: &str) -> anyhow::Result<Vec<(String, String)>> {
        let listing = self.call(&["ls-tree", "-r", "-z", commit]).await?;
        let entries = listing.split('\0').filter_map(|entry| entry.split_once('\t'));
        Ok(entries.filter_map(|(header, path)| Some((header.split(' ').nth(2)?.to_owned(), path.to_owned()))).collect())
    }

    /// Prints each object that `revisions` select: a line with its ID, type, size and path, its bytes, and a line end.
    pub async fn print_objects(&self, revisions: &[String], sink: OwnedFd) -> anyhow::Result<()> {
        let mut list = vec!["rev-list", "--objects"];
        list.extend(revisions.iter().map(String::as_str));
        let objects = Input::Text(self.call(&list).await?);
        let print = ["cat-file", "--buffer", "--batch=%(objectname) %(objecttype) %(objectsize) %(rest)"];
        self.git.piped(&self.folder, &print, objects, Some(sink)).await?;
        Ok(())
    }

    /// Whether `commit` is nothing but the clean merge of `ours` with a commit of `base`.
    pub async fn is_plain_merge(&self, commit: &str, ours: &str, base: &str) -> anyhow::Result<bool> {
        let facts = self.call(&["show", "--no-patch", "--format=%T %P", commit]).await?;
        let [files, first, second] = facts.split(' ').collect::<Vec<_>>()[..] else { return Ok(false) };
        let merged = self.merged_tree(first, second).await?;
        Ok(first == ours && merged.as_deref() == Some(files) && self.is_ancestor(second, base).await)
    }

    /// The tree of the merge of two commits. `None` if they conflict.
    pub async fn merged_tree(&self, ours: &str, theirs: &str) -> anyhow::Result<Option<String>> {
        match self.call(&["merge-tree", "--write-tree", ours, theirs]).await {
            // Only the exit status shows a conflict.
            Err(error) if error.downcast_ref::<GitFailed>().is_some_and(|failed| failed.status.code() == Some(1)) => {
                Ok(None)
            }
            merged => merged.map(Some).context("cannot work out the forge's merge, which takes Git 2.38 or later"),
        }
    }

    /// Pushes the commit that was last imported, never by force.
    pub async fn push(&self, workspace: &WorkspaceGit<'_>) -> Result<(), DeliveryError> {
        if fs::symlink_metadata(workspace.folder.join(".git/lfs")).await.is_ok() {
            self.push_large_files(workspace).await?;
        }
        let refspec = format!("{0}:{0}", self.reference);
        let push = ["push", "--progress", "--no-verify", "--", "origin", &refspec];
        let Err(error) = self.git.remote(&self.folder, &push).await else { return Ok(()) };
        let message = format!("{error:#}");
        if !rejection::is_host_fault(&message) {
            return Err(classify(&error));
        }
        self.host_faults.update(|count| count + 1);
        if self.host_faults.get() > MAX_HOST_FAULTS {
            return Err(DeliveryError::crash(message));
        }
        Err(DeliveryError::transient(message))
    }

    async fn push_large_files(&self, workspace: &WorkspaceGit<'_>) -> Result<(), DeliveryError> {
        let source = &self.context.run.spec.source;
        // git-lfs takes its server from the `.lfsconfig` of HEAD, which must not be one that an agent wrote.
        self.call(&["update-ref", "--no-deref", "HEAD", &source.revision]).await?;
        // git-lfs uploads only what the tracking branches lack. If the base has been fetched, this fails and keeps its
        // tip.
        let _ = self.call(&["update-ref", &refs::tracking(&source.branch), &source.revision, ""]).await;
        let wanted = self.call_remote(&["lfs", "push", "--dry-run", "origin", &self.reference]).await?;
        let objects =
            Vec::from_iter(wanted.lines().filter_map(|line| Pointer::with_id(line.strip_prefix("push ")?.get(..64)?)));
        for pointer in &objects {
            self.import_large_file(workspace, pointer).await?;
        }
        if !objects.is_empty() {
            self.call_remote(&["lfs", "push", "origin", &self.reference]).await?;
        }
        Ok(())
    }

    /// An object that the workspace lacks is skipped, since the LFS server may have it already.
    async fn import_large_file(&self, workspace: &WorkspaceGit<'_>, pointer: &Pointer) -> anyhow::Result<()> {
        let path = pointer.object_path();
        let mut folder = self.folder.clone();
        for name in path.parent().into_iter().flatten() {
            folder.push(name);
            if !fs::try_exists(&folder).await? {
                self.context.run.private_folder(folder.clone(), self.user).await?;
            }
        }
        let file = self.folder.join(path);
        let sink = File::create(&file).await?.into_std().await.into();
        if !workspace.read_large_file(pointer, sink).await? {
            fs::remove_file(&file).await?;
        }
        Ok(())
    }

    async fn imported(&self) -> Option<String> {
        self.call(&["rev-parse", "--verify", &self.reference]).await.ok()
    }

    /// The receiver names each object by its own hash of it, so the sender cannot forge an object.
    async fn transfer(
        &self,
        (sender, sender_folder): (&Git<'_>, &Path),
        (receiver, receiver_folder): (&Git<'_>, &Path),
        commit: &str,
        known: Option<String>,
    ) -> anyhow::Result<()> {
        if known.as_deref() == Some(commit) {
            return Ok(());
        }
        let pack = self.context.run.folder.internal().join("transfer.pack");
        let sink = File::create(&pack).await.context("cannot create a pack")?.into_std().await.into();
        let excluded = known.map(|known| format!("^{known}\n")).unwrap_or_default();
        let revisions = Input::Text(format!("{commit}\n{excluded}"));
        let pack_objects = ["pack-objects", "--quiet", "--revs", "--stdout", "--delta-base-offset"];
        sender.piped(sender_folder, &pack_objects, revisions, Some(sink)).await?;
        receiver.piped(receiver_folder, &["index-pack", "--stdin"], Input::File(pack.clone()), None).await?;
        Ok(fs::remove_file(&pack).await?)
    }
}
