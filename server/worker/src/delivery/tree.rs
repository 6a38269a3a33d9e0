//! Git in the workspace. An agent can configure it to run anything, so it is the run's user and has no credential.

use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::time::Duration;

use zeroshot_protocol::event::Level;

use super::errand::{Errand, Setback};
use crate::git::Git;
use crate::process::{self, Input};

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
            (run.folder.workspace(), run.brief.authorship.identity.as_ref().unwrap_or(&run.settings.commit_author));
        git.set("GIT_WORK_TREE", &folder.display().to_string());
        git.set("GIT_DIR", &folder.join(".git").display().to_string());
        // The repository's own filters do run: to skip one that encrypts would be to push what it hides.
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

    pub async fn files_of(&self, commit: &str) -> Result<String, Setback> {
        self.resolve(&format!("{commit}^{{tree}}")).await
    }

    /// Commits all that is not ignored, which also concludes a merge. Returns `HEAD`.
    pub async fn commit(&self, message: &str) -> Result<String, Setback> {
        let unmerged = self.unmerged().await?;
        if !unmerged.is_empty() {
            let problem =
                format!("These paths are unmerged. Resolve them, and stage each with `git add`: {unmerged:?}");
            return Err(Setback::Repairable(problem));
        }
        self.call(&["add", "--all"]).await?;
        self.check_inner_repositories().await?;
        let has_changes = self.call(&["diff-index", "--cached", "--quiet", "HEAD", "--"]).await.is_err();
        if has_changes || self.resolve("MERGE_HEAD").await.is_ok() {
            let commit = ["commit", "--quiet", "--no-verify", "--cleanup=whitespace", "--file=-"];
            self.git
                .piped(&self.folder, &commit, Input::Text(self.credited(message)), None)
                .await
                .map_err(repairable)?;
        }
        self.resolve("HEAD").await
    }

    /// `--trailer` would run whatever commands the repository's configuration names for trailers.
    fn credited(&self, message: &str) -> String {
        match &self.errand.run.brief.authorship.co_author {
            Some(author) => {
                format!("{}\n\nCo-authored-by: {} <{}>\n", message.trim_end(), author.name.0, author.email.0)
            }
            None => message.to_owned(),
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
        let links = entries.chunks_exact(2).filter(|entry| entry[0].split(' ').nth(1) == Some("160000"));
        Ok(links.map(|entry| entry[1].clone()).collect())
    }

    async fn in_submodule(&self, path: &str, arguments: &[&str]) -> Option<String> {
        self.call(&[&[format!("--git-dir={path}/.git").as_str()], arguments].concat()).await.ok()
    }

    /// Git would deliver these as a commit ID that nobody else has, and say nothing of the files.
    async fn check_inner_repositories(&self) -> Result<(), Setback> {
        let source = &self.errand.run.brief.source.revision;
        let changed = self.links_in(&["diff-index", "-z", "--cached", source, "--"]).await?;
        let modules =
            self.call(&["config", "--file=.gitmodules", "--get-regexp", "\\.path$"]).await.unwrap_or_default();
        for path in &changed {
            let (pin, moves) = (self.resolve(&format!(":{path}")).await?, ["log", "--walk-reflogs", "--format=%H %gs"]);
            let is_declared = modules.lines().any(|line| line.ends_with(&format!(".path {path}")));
            if is_declared
                && self.in_submodule(path, &moves).await.is_some_and(|moves| moves.contains(&format!("{pin} commit")))
            {
                return Err(Setback::Repairable(format!(
                    "The submodule {path} is at a commit made here, which cannot be delivered with this repository. Undo that"
                )));
            }
            if !is_declared {
                self.call(&["update-index", "--force-remove", "--", path]).await?;
                return Err(Setback::Repairable(format!(
                    "{path} is a Git repository of its own. To deliver its files, remove {path}/.git; otherwise ignore it"
                )));
            }
        }
        if modules.is_empty() {
            return Ok(());
        }
        let status =
            self.paths(&["status", "-z", "--porcelain=v2", "--no-renames", "--ignore-submodules=untracked"]).await?;
        let mut entries = status.iter().map(|entry| entry.splitn(9, ' ').collect::<Vec<_>>());
        match entries.find(
            |fields| matches!(fields[..], ["1", _, state, .., _] if state.starts_with('S') && state.contains('M')),
        ) {
            Some(fields) => Err(Setback::Repairable(format!(
                "The submodule {} has edits, which cannot be delivered with this repository. Undo them",
                fields[fields.len() - 1]
            ))),
            None => Ok(()),
        }
    }

    /// Returns the paths in conflict, which are left for an agent.
    pub async fn merge(&self, commit: &str, what: &str) -> Result<Vec<String>, Setback> {
        let message = format!("--message={}", self.credited(&format!("Merge {what}")));
        let merge =
            ["merge", "--quiet", "--ff", "--commit", "--no-squash", "--no-verify", "--no-edit", &message, commit];
        let conflicts = match self.call(&merge).await {
            Ok(_) => Vec::new(),
            Err(failure) => Some(self.unmerged().await?).filter(|paths| !paths.is_empty()).ok_or(failure)?,
        };
        self.follow_pins().await?;
        Ok(conflicts)
    }

    /// For a commit that has the same files as `HEAD`.
    pub async fn move_head_to(&self, commit: &str) -> Result<(), Setback> {
        self.call(&["update-ref", "HEAD", commit]).await.map(drop)
    }

    async fn unmerged(&self) -> Result<Vec<String>, Setback> {
        let mut paths = self.paths(&["ls-files", "-z", "--unmerged"]).await?;
        paths.iter_mut().for_each(|entry| *entry = entry.split_once('\t').unwrap_or_default().1.to_owned());
        paths.dedup();
        Ok(paths)
    }

    /// Returns whether the workspace has the object.
    pub async fn read_large_file(&self, object: &str, sink: OwnedFd) -> anyhow::Result<bool> {
        let (run, file) = (self.errand.run, format!(".git/lfs/objects/{object}"));
        let cat = run.tool("cat", &[&file], &self.folder);
        let patience = Duration::from_secs(600);
        Ok(process::complete(run, &cat, Some(sink), patience, self.errand.cancel).await?.status.success())
    }
}

fn repairable(error: anyhow::Error) -> Setback {
    Setback::Repairable(format!("{error:#}"))
}
