//! Git in the workspace. An agent can configure it to run anything, so it runs as the run's user, with no credential.

use std::collections::BTreeSet;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::time::Duration;

use zeroshot_protocol::event::Level;

use super::context::DeliveryContext;
use super::error::DeliveryError;
use crate::differ::MERGED;
use crate::differ::index::GITLINK;
use crate::git::Git;
use crate::lfs::Pointer;
use crate::process::Input;
use crate::refs;

pub struct WorkspaceGit<'a> {
    context: &'a DeliveryContext<'a>,
    pub git: Git<'a>,
    pub folder: PathBuf,
}

impl<'a> WorkspaceGit<'a> {
    pub async fn open(context: &'a DeliveryContext<'a>) -> anyhow::Result<Self> {
        let run = context.run;
        let [home, _] = context.homes();
        let mut git = Git::new(run, run.user, &run.private_folder(home, run.user).await?, context.cancel);
        let folder = run.folder.workspace();
        let author = run.spec.authorship.identity.as_ref().unwrap_or(&run.settings.commit_author);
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
        Ok(Self { context, git, folder })
    }

    /// A worker that has only restored the workspace lacks the programs that the run's hooks installed, and Git gives
    /// up on a merge if it cannot run a filter. Without the filter, a merge writes the files that it changes as Git
    /// stores them.
    pub async fn disable_broken_filters(&mut self) {
        let list = ["config", "-z", "--name-only", "--get-regexp", r"^filter\."];
        let keys = self.paths(&list).await.unwrap_or_default();
        let names = keys.iter().filter_map(|key| Some(key.strip_prefix("filter.")?.rsplit_once('.')?.0));
        for name in BTreeSet::from_iter(names) {
            if !self.can_run_filter(name).await {
                // Git ignores `clean` and `smudge` if `process` is set, even to nothing.
                self.git.configure(&format!("filter.{name}.process"), "");
                self.git.configure(&format!("filter.{name}.required"), "false");
            }
        }
    }

    /// Tries the filter on one of its files. A filter without files counts as broken.
    async fn can_run_filter(&self, name: &str) -> bool {
        let files = self.paths(&["ls-files", "-z", "--", &format!(":(attr:filter={name})")]).await.unwrap_or_default();
        let Some(file) = files.first() else { return false };
        self.call(&["hash-object", "--", file]).await.is_ok()
    }

    /// What goes wrong here comes from the state of the workspace, which an agent can mend.
    async fn call(&self, arguments: &[&str]) -> Result<String, DeliveryError> {
        self.git.local(&self.folder, arguments).await.map_err(repairable)
    }

    async fn paths(&self, arguments: &[&str]) -> Result<Vec<String>, DeliveryError> {
        Ok(self.call(arguments).await?.split_terminator('\0').map(String::from).collect())
    }

    pub async fn resolve(&self, revision: &str) -> Result<String, DeliveryError> {
        self.call(&["rev-parse", "--verify", revision]).await
    }

    pub async fn has(&self, commit: &str) -> bool {
        self.call(&["cat-file", "-e", commit]).await.is_ok()
    }

    /// Whether `HEAD` is this commit or comes after it.
    pub async fn contains(&self, commit: &str) -> bool {
        self.call(&["merge-base", "--is-ancestor", commit, "HEAD"]).await.is_ok()
    }

    pub async fn merge_base_with(&self, commit: &str) -> Option<String> {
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

    pub async fn tree_of(&self, commit: &str) -> Result<String, DeliveryError> {
        self.resolve(&format!("{commit}^{{tree}}")).await
    }

    pub async fn message_of(&self, commit: &str) -> Result<String, DeliveryError> {
        self.call(&["show", "--no-patch", "--no-show-signature", "--format=%B", commit]).await
    }

    /// Creates a commit without moving `HEAD`.
    pub async fn commit(&self, files: &str, parents: &[String], message: &str) -> Result<String, DeliveryError> {
        let mut commit = vec!["commit-tree", "--no-gpg-sign", files];
        commit.extend(parents.iter().flat_map(|parent| ["-p", parent]));
        self.git.piped(&self.folder, &commit, Input::Text(self.with_co_author(message)), None).await.map_err(repairable)
    }

    /// The commit must have the files that are on disk. This ends an open merge.
    pub async fn move_head_to(&self, commit: &str) -> Result<(), DeliveryError> {
        self.call(&["reset", "--quiet", "--mixed", "--no-refresh", commit, "--"]).await?;
        Ok(())
    }

    /// Goes back to before a commit with these parents, and leaves its files staged.
    pub async fn restore_parents(&self, parents: &[String]) -> Result<(), DeliveryError> {
        for (reference, commit) in ["HEAD", "MERGE_HEAD"].into_iter().zip(parents) {
            self.set_reference(reference, commit).await?;
        }
        Ok(())
    }

    pub async fn set_reference(&self, name: &str, commit: &str) -> Result<(), DeliveryError> {
        self.call(&["update-ref", name, commit]).await?;
        Ok(())
    }

    /// `--trailer` would run whatever commands the repository's configuration names for trailers.
    fn with_co_author(&self, message: &str) -> String {
        match &self.context.run.spec.authorship.co_author {
            Some(author) => {
                format!("{}\n\nCo-authored-by: {} <{}>\n", message.trim_end(), author.name.0, author.email.0)
            }
            None => format!("{}\n", message.trim_end()),
        }
    }

    /// A merge moves a submodule's pin but not its checkout, and the next `git add` would then undo the other side's
    /// change. So the checkout is updated, or emptied if that needs the credential.
    async fn update_submodules(&self) -> Result<(), DeliveryError> {
        for path in self.gitlinks_in(&["diff-files", "-z", "--ignore-submodules=dirty", "--diff-filter=M"]).await? {
            let update = ["--literal-pathspecs", "submodule", "update", "--checkout", "--progress", "--", &path];
            if let Err(error) = self.git.remote(&self.folder, &update).await {
                self.call(&["--literal-pathspecs", "submodule", "deinit", "--force", "--", &path]).await?;
                let notice = format!(
                    "The submodule {path} has moved, and is left empty since it could not be fetched: {error:#}"
                );
                self.context.note(Level::Warn, &notice).await;
            }
        }
        Ok(())
    }

    /// The paths in a raw diff that are inner repositories on its new side.
    async fn gitlinks_in(&self, diff: &[&str]) -> Result<Vec<String>, DeliveryError> {
        let entries = self.paths(diff).await?;
        let links = entries.chunks_exact(2).filter(|entry| entry[0].split(' ').nth(1) == Some(GITLINK));
        Ok(links.map(|entry| entry[1].clone()).collect())
    }

    /// Returns the paths in conflict, which are left for an agent.
    pub async fn merge(&self, commit: &str, what: &str) -> Result<Vec<String>, DeliveryError> {
        let unreviewed = format!("{what} has been merged into the workspace at {commit}, and that must be reviewed");
        self.context.reviews.void(unreviewed).await;
        let message = format!("--message={}", self.with_co_author(&format!("Merge {what}")));
        let merge =
            ["merge", "--quiet", "--ff", "--commit", "--no-squash", "--no-verify", "--no-edit", &message, commit];
        let removed = self.remove_false_changes(commit).await?;
        let merged = self.call(&merge).await;
        if !removed.is_empty() {
            // This fails for the files that the merge has written or deleted, and leaves them alone.
            let restore = ["checkout-index", "--quiet", "-z", "--stdin"];
            let _ = self.git.piped(&self.folder, &restore, Input::Text(removed.join("\0")), None).await;
        }
        let conflicts = match merged {
            Ok(_) => Vec::new(),
            Err(failure) => {
                let unmerged = self.unmerged().await?;
                if unmerged.is_empty() {
                    return Err(failure);
                }
                unmerged
            }
        };
        self.set_reference(MERGED, commit).await?;
        self.update_submodules().await?;
        Ok(conflicts)
    }

    /// Git refuses to merge into a file that looks edited, such as a file that was committed before its `eol` rule.
    /// No file has really been edited here, and Git accepts a missing file, so this removes them and returns their
    /// paths.
    async fn remove_false_changes(&self, commit: &str) -> Result<Vec<String>, DeliveryError> {
        let mut paths = self.paths(&["diff", "-z", "--name-only", "--ignore-submodules", "--diff-filter=M"]).await?;
        if paths.is_empty() {
            return Ok(paths);
        }
        let incoming =
            self.paths(&["diff", "-z", "--name-only", "--no-renames", &format!("HEAD...{commit}"), "--"]).await?;
        paths.retain(|path| incoming.contains(path));
        let files = Vec::from_iter(paths.iter().map(|path| self.folder.join(path)));
        let removing = self.context.run.as_user(move || Ok(files.iter().try_for_each(std::fs::remove_file)?));
        removing.await.map_err(repairable)?;
        Ok(paths)
    }

    async fn unmerged(&self) -> Result<Vec<String>, DeliveryError> {
        let entries = self.paths(&["ls-files", "-z", "--unmerged"]).await?;
        let mut paths =
            Vec::from_iter(entries.iter().map(|entry| entry.split_once('\t').unwrap_or_default().1.to_owned()));
        paths.dedup();
        Ok(paths)
    }

    /// Writes an LFS object to `sink`. Returns whether the workspace has the object.
    pub async fn read_large_file(&self, pointer: &Pointer, sink: OwnedFd) -> anyhow::Result<bool> {
        let run = self.context.run;
        let file = format!(".git/{}", pointer.object_path().display());
        let cat = run.tool("cat", &[&file], &self.folder);
        let timeout = Duration::from_secs(600);
        Ok(crate::tool::complete(run, &cat, Some(sink), timeout, self.context.cancel).await?.status.success())
    }
}

fn repairable(error: anyhow::Error) -> DeliveryError {
    DeliveryError::Repairable(format!("{error:#}"))
}
