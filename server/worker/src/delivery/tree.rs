//! Git in the workspace. An agent can configure it to run anything, so it is the run's user and has no credential.

use std::collections::BTreeSet;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::time::Duration;

use zeroshot_protocol::event::Level;

use super::errand::{Errand, Setback};
use crate::differ::MERGED;
use crate::differ::index::GITLINK;
use crate::git::Git;
use crate::lfs::Pointer;
use crate::process::Input;
use crate::refs;

pub struct Tree<'a> {
    errand: &'a Errand<'a>,
    pub git: Git<'a>,
    pub folder: PathBuf,
}

impl<'a> Tree<'a> {
    pub async fn open(errand: &'a Errand<'a>) -> anyhow::Result<Self> {
        let (run, [home, _]) = (errand.run, errand.homes());
        let mut git = Git::new(run, run.user, &run.private_folder(home, run.user).await?, errand.cancel);
        let (folder, author) =
            (run.folder.workspace(), run.spec.authorship.identity.as_ref().unwrap_or(&run.settings.commit_author));
        git.set("GIT_WORK_TREE", &folder.display().to_string());
        git.set("GIT_DIR", &folder.join(".git").display().to_string());
        // A merge runs the repository's own filters and merge drivers, which may be among the run's tools.
        git.set("PATH", &run.path());
        git.set("GIT_LFS_SKIP_SMUDGE", "1");
        for role in ["AUTHOR", "COMMITTER"] {
            git.set(&format!("GIT_{role}_NAME"), &author.name.0);
            git.set(&format!("GIT_{role}_EMAIL"), &author.email.0);
        }
        git.configure("filter.lfs.process", "git-lfs filter-process");
        git.configure("commit.gpgSign", "false");
        git.configure("merge.verifySignatures", "false");
        Ok(Self { errand, git, folder })
    }

    /// What goes wrong here comes from the state of the workspace, which an agent can mend.
    async fn call(&self, arguments: &[&str]) -> Result<String, Setback> {
        self.git.local(&self.folder, arguments).await.map_err(repairable)
    }

    async fn paths(&self, arguments: &[&str]) -> Result<Vec<String>, Setback> {
        Ok(self.call(arguments).await?.split_terminator('\0').map(String::from).collect())
    }

    pub async fn resolve(&self, revision: &str) -> Result<String, Setback> {
        self.call(&["rev-parse", "--verify", revision]).await
    }

    pub async fn has(&self, commit: &str) -> bool {
        self.call(&["cat-file", "-e", commit]).await.is_ok()
    }

    /// Whether `HEAD` is this commit or comes after it.
    pub async fn contains(&self, commit: &str) -> bool {
        self.call(&["merge-base", "--is-ancestor", commit, "HEAD"]).await.is_ok()
    }

    pub async fn last_in_common_with(&self, commit: &str) -> Option<String> {
        self.call(&["merge-base", commit, "HEAD"]).await.ok()
    }

    /// The commits at which the workspace has seen the base branch, whether we or an agent fetched it.
    pub async fn earlier_tips_of(&self, branch: &str) -> BTreeSet<String> {
        let tracking = refs::tracking(branch);
        let moves = self.call(&["rev-list", "--walk-reflogs", &tracking, "--"]).await.unwrap_or_default();
        let mut tips = BTreeSet::from_iter(moves.lines().map(String::from));
        tips.extend(self.resolve(refs::BASE).await.ok());
        tips
    }

    pub async fn files_of(&self, commit: &str) -> Result<String, Setback> {
        self.resolve(&format!("{commit}^{{tree}}")).await
    }

    pub async fn message_of(&self, commit: &str) -> Result<String, Setback> {
        self.call(&["show", "--no-patch", "--no-show-signature", "--format=%B", commit]).await
    }

    /// `HEAD` stays where it is.
    pub async fn commit(&self, files: &str, parents: &[String], message: &str) -> Result<String, Setback> {
        let mut commit = vec!["commit-tree", "--no-gpg-sign", files];
        commit.extend(parents.iter().flat_map(|parent| ["-p", parent]));
        self.git.piped(&self.folder, &commit, Input::Text(self.credited(message)), None).await.map_err(repairable)
    }

    /// For a commit that has the files that are on disk. It ends an open merge.
    pub async fn move_head_to(&self, commit: &str) -> Result<(), Setback> {
        self.call(&["reset", "--quiet", "--mixed", "--no-refresh", commit, "--"]).await.map(drop)
    }

    /// Goes back to before a commit with these parents, and leaves its files staged.
    pub async fn restore_parents(&self, parents: &[String]) -> Result<(), Setback> {
        for (reference, commit) in ["HEAD", "MERGE_HEAD"].into_iter().zip(parents) {
            self.set_reference(reference, commit).await?;
        }
        Ok(())
    }

    pub async fn set_reference(&self, name: &str, commit: &str) -> Result<(), Setback> {
        self.call(&["update-ref", name, commit]).await.map(drop)
    }

    /// `--trailer` would run whatever commands the repository's configuration names for trailers.
    fn credited(&self, message: &str) -> String {
        match &self.errand.run.spec.authorship.co_author {
            Some(author) => {
                format!("{}\n\nCo-authored-by: {} <{}>\n", message.trim_end(), author.name.0, author.email.0)
            }
            None => format!("{}\n", message.trim_end()),
        }
    }

    /// A merge moves a submodule's pin but not its checkout, and the next `git add` would then undo the other side's
    /// change. So the checkout follows, or, if that needs the credential, is emptied.
    async fn follow_pins(&self) -> Result<(), Setback> {
        for path in self.links_in(&["diff-files", "-z", "--ignore-submodules=dirty", "--diff-filter=M"]).await? {
            let update = ["--literal-pathspecs", "submodule", "update", "--checkout", "--progress", "--", &path];
            if let Err(error) = self.git.remote(&self.folder, &update).await {
                self.call(&["--literal-pathspecs", "submodule", "deinit", "--force", "--", &path]).await?;
                let notice = format!(
                    "The submodule {path} has moved, and is left empty since it could not be fetched: {error:#}"
                );
                self.errand.note(Level::Warn, &notice).await;
            }
        }
        Ok(())
    }

    /// The paths in a raw diff that are inner repositories on its new side.
    async fn links_in(&self, diff: &[&str]) -> Result<Vec<String>, Setback> {
        let entries = self.paths(diff).await?;
        let links = entries.chunks_exact(2).filter(|entry| entry[0].split(' ').nth(1) == Some(GITLINK));
        Ok(links.map(|entry| entry[1].clone()).collect())
    }

    /// Returns the paths in conflict, which are left for an agent.
    pub async fn merge(&self, commit: &str, what: &str) -> Result<Vec<String>, Setback> {
        let unreviewed = format!("{what} has been merged into the workspace at {commit}, and that must be reviewed");
        self.errand.reviews.void(unreviewed).await;
        let message = format!("--message={}", self.credited(&format!("Merge {what}")));
        let merge =
            ["merge", "--quiet", "--ff", "--commit", "--no-squash", "--no-verify", "--no-edit", &message, commit];
        let set_aside = self.remove_false_changes(commit).await?;
        let merged = self.call(&merge).await;
        if !set_aside.is_empty() {
            // This fails for those that the merge has written or deleted, and leaves them alone.
            let restore = ["checkout-index", "--quiet", "-z", "--stdin"];
            let _ = self.git.piped(&self.folder, &restore, Input::Text(set_aside.join("\0")), None).await;
        }
        let conflicts = match merged {
            Ok(_) => Vec::new(),
            Err(failure) => Some(self.unmerged().await?).filter(|paths| !paths.is_empty()).ok_or(failure)?,
        };
        self.set_reference(MERGED, commit).await?;
        self.follow_pins().await?;
        Ok(conflicts)
    }

    /// Git refuses to merge into a file that it takes for edited, as one committed before its `eol` rule. The files
    /// are those of `HEAD` here, and Git does not mind a missing one. Returns those that it removed.
    async fn remove_false_changes(&self, commit: &str) -> Result<Vec<String>, Setback> {
        let mut paths = self.paths(&["diff", "-z", "--name-only", "--ignore-submodules", "--diff-filter=M"]).await?;
        if paths.is_empty() {
            return Ok(paths);
        }
        let incoming =
            self.paths(&["diff", "-z", "--name-only", "--no-renames", &format!("HEAD...{commit}"), "--"]).await?;
        paths.retain(|path| incoming.contains(path));
        let files = Vec::from_iter(paths.iter().map(|path| self.folder.join(path)));
        let removing = self.errand.run.as_user(move || Ok(files.iter().try_for_each(std::fs::remove_file)?));
        removing.await.map_err(repairable)?;
        Ok(paths)
    }

    async fn unmerged(&self) -> Result<Vec<String>, Setback> {
        let mut paths = self.paths(&["ls-files", "-z", "--unmerged"]).await?;
        paths.iter_mut().for_each(|entry| *entry = entry.split_once('\t').unwrap_or_default().1.to_owned());
        paths.dedup();
        Ok(paths)
    }

    /// Returns whether the workspace has the object.
    pub async fn read_large_file(&self, pointer: &Pointer, sink: OwnedFd) -> anyhow::Result<bool> {
        let (run, file) = (self.errand.run, format!(".git/{}", pointer.object_path().display()));
        let cat = run.tool("cat", &[&file], &self.folder);
        let timeout = Duration::from_secs(600);
        Ok(crate::tool::complete(run, &cat, Some(sink), timeout, self.errand.cancel).await?.status.success())
    }
}

fn repairable(error: anyhow::Error) -> Setback {
    Setback::Repairable(format!("{error:#}"))
}
