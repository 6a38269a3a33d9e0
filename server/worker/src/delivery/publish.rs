//! The run's branch: commits the reviewed tree, reconciles it with the remote, and pushes it.

use std::cell::{Cell, OnceCell, RefCell};

use anyhow::Context;
use zeroshot_graph::GitWorker;
use zeroshot_protocol::event::{Level, Publication, Pushed};
use zeroshot_protocol::wait::PullWatch;

use super::courier::Courier;
use super::errand::{Errand, Setback};
use super::text::{Manifest, digest, without_ci_skips};
use super::tree::Tree;
use super::{leaks, rejection};
use crate::differ::{Change, MERGED, Staged, listed};

pub struct Branch<'a> {
    pub errand: &'a Errand<'a>,
    pub name: String,
    pub tree: Tree<'a>,
    pub courier: Courier<'a>,
    pub facts: RefCell<Facts>,
    /// What is to be delivered.
    pub change: Change,
    /// The tree that this execution set out to deliver, before the forge merged any base into it.
    pub reviewed_tree: String,
    /// `push`, `pr` or `merge`.
    pub mode: &'static str,
    /// The commit of the change, once it has one.
    commit: OnceCell<String>,
    has_lost_a_push: Cell<bool>,
}

/// What the receipt reports. What is not known yet is empty.
#[derive(Default)]
pub struct Facts {
    /// The commit that the remote is known to have.
    pub head: String,
    /// The base branch's commit that the workspace last took in.
    pub review_base: String,
    pub pull: String,
    pub merge: String,
}

/// A commit that is ready for [`Branch::push`].
#[derive(Clone)]
pub struct Outgoing {
    head: String,
    /// The tip of the run's branch on the remote.
    theirs: Option<String>,
    /// Commits that the remote has, `theirs` first.
    published: Vec<String>,
}

impl<'a> Branch<'a> {
    pub async fn open(errand: &'a Errand<'a>, worker: GitWorker) -> anyhow::Result<Self> {
        if let Some(resumed) = &errand.job.resumed {
            return Self::reopen(errand, worker, &resumed.pull).await;
        }
        let facts = Facts { review_base: errand.run.spec.source.revision.clone(), ..Facts::default() };
        // What keeps the files from being staged is the state of the workspace, which an agent can mend.
        let change = match errand.reviews.for_delivery(errand.cancel).await {
            Ok(change) => change,
            Err(error) => Change { obstacles: vec![format!("{error:#}")], ..Change::default() },
        };
        Self::new(errand, worker, change, facts).await
    }

    /// Rebuilds the branch as it was when the delivery began to wait. This worker may be a new one.
    async fn reopen(errand: &'a Errand<'a>, worker: GitWorker, pull: &PullWatch) -> anyhow::Result<Self> {
        let change = errand.reviews.change().await.filter(|change| change.root.parents.first() == Some(&pull.head));
        let change =
            change.with_context(|| format!("the workspace is no longer at {}, the head of {}", pull.head, pull.url))?;
        let facts = Facts {
            head: pull.head.clone(),
            review_base: pull.progress.review_base.clone(),
            pull: pull.number.to_string(),
            merge: String::new(),
        };
        let mut branch = Self::new(errand, worker, change, facts).await?;
        if let Some(first) = errand.memory().pushed.and_then(|pushed| pushed.reviewed.into_iter().next()) {
            branch.reviewed_tree = first;
        }
        branch.tree.disable_broken_filters().await;
        branch.courier.take(&branch.tree, &pull.head).await?;
        Ok(branch)
    }

    async fn new(errand: &'a Errand<'a>, worker: GitWorker, change: Change, facts: Facts) -> anyhow::Result<Self> {
        let name = format!("zeroshot/v2-{}", &digest(&errand.job.chain.to_string())[..20]);
        Ok(Self {
            errand,
            tree: Tree::open(errand).await?,
            courier: Courier::open(errand, &name).await?,
            name,
            facts: facts.into(),
            reviewed_tree: change.root.tree.clone(),
            change,
            mode: worker.mode,
            commit: OnceCell::new(),
            has_lost_a_push: false.into(),
        })
    }

    pub fn head(&self) -> String {
        self.facts.borrow().head.clone()
    }

    /// Makes a commit that has exactly the reviewed files, follows what the remote has, and holds no secret.
    pub async fn prepare(&self, manifest: &Manifest) -> Result<Outgoing, Setback> {
        let (errand, tree, courier) = (self.errand, &self.tree, &self.courier);
        let source = &errand.run.spec.source.revision;
        let [mut theirs, base] = courier.tips([&self.name, self.base_name()]).await?;
        if theirs.is_none() && errand.memory().pushed.is_some() {
            return Err(Setback::refusal(format!("someone has deleted the branch {}", self.name)));
        }
        if !self.change.obstacles.is_empty() {
            return Err(Setback::Repairable(self.change.obstacles.join("\n")));
        }
        let mut head = self.commit(manifest).await?;
        if !tree.contains(source).await {
            // The agent may have moved the change off a commit that the base has lost.
            courier.take(tree, source).await?;
            self.check_base_at(base).await?;
            return Err(Setback::Repairable(format!(
                "HEAD no longer comes from {source}. Put the change on top of it"
            )));
        }
        courier.take(tree, &head).await?;
        let base = self.check_base_at(base).await?;
        let mut is_rewritten = false;
        if let Some(tip) = &mut theirs
            && !tree.contains(tip).await
        {
            *tip = courier.fetch(&self.name).await?;
            is_rewritten = errand.memory().pushed.is_some_and(|pushed| pushed.head == *tip) && tree.has(tip).await;
            head = if is_rewritten {
                tree.commit(&self.change.root.tree, &[tip.clone(), head], &manifest.title).await?
            } else {
                self.take_in_their_commits(tip).await?
            };
            courier.take(tree, &head).await?;
        }
        if self.change.root.tree == tree.files_of(source).await? {
            return Err(Setback::Repairable(
                "There is nothing to deliver: no file differs from the source revision".to_owned(),
            ));
        }
        if self.mode != "push" {
            let base = self.give_base(base.clone()).await?;
            if theirs.is_none() {
                self.compare_with_base(&base).await?;
            }
        }

        let published = Vec::from_iter(theirs.clone().into_iter().chain([source.clone()]).chain(base));
        let mut outgoing = Outgoing { head, theirs, published };
        if is_rewritten {
            outgoing = self.squash_because("an agent has rewritten what was pushed", outgoing, manifest).await?;
        } else if self.change.has_decrypted_files {
            outgoing = self.squash_because("an agent's commit could hold decrypted files", outgoing, manifest).await?;
        }
        self.without_secrets(outgoing, manifest).await
    }

    /// Before a pull request is opened. The base is taken in only once, or a busy one would use up every round.
    async fn compare_with_base(&self, base: &str) -> Result<(), Setback> {
        let name = self.base_name();
        if self.change.root.tree == self.tree.files_of(base).await? {
            return Err(Setback::refusal(format!("there is nothing to deliver: {name} has this change already")));
        }
        if self.tree.contains(base).await || self.tree.resolve(MERGED).await.is_ok() {
            return Ok(());
        }
        let advice = self.merge_base(base).await?;
        Err(Setback::Repairable(format!("{name} has moved, so the change must be reviewed with it. {advice}")))
    }

    /// Returns the commit that the workspace is at afterwards.
    async fn commit(&self, manifest: &Manifest) -> Result<String, Setback> {
        // A second try goes on from the first one's commit, which the remote may have by now.
        if self.commit.get().is_some() {
            return self.tree.resolve("HEAD").await;
        }
        let commit = self.commit_on(&self.change.root.parents, manifest).await?;
        self.move_to(&commit).await?;
        Ok(self.commit.get_or_init(|| commit).clone())
    }

    /// Commits the reviewed files, unless the one parent will do. A pull request's head must not turn its CI off.
    async fn commit_on(&self, parents: &[String], manifest: &Manifest) -> Result<String, Setback> {
        let files = &self.change.root.tree;
        let fit = |message: &str| if self.mode == "push" { message.to_owned() } else { without_ci_skips(message) };
        if let [parent] = parents
            && self.tree.files_of(parent).await? == *files
        {
            let message = self.tree.message_of(parent).await?;
            if fit(&message) == message {
                return Ok(parent.clone());
            }
        }
        self.tree.commit(files, parents, &fit(&manifest.title)).await
    }

    /// For a commit that has the reviewed files.
    async fn move_to(&self, commit: &str) -> Result<(), Setback> {
        self.tree.move_head_to(commit).await?;
        let mut change = self.change.clone();
        change.root.parents = vec![commit.to_owned()];
        self.errand.reviews.replace(change).await;
        Ok(())
    }

    /// Takes back the commit that this delivery made, so that the next round can replace it.
    async fn withdraw(&self, head: &str) -> Result<(), Setback> {
        if self.commit.get().is_some_and(|commit| commit == head) {
            self.tree.restore_parents(&self.change.root.parents).await?;
            self.errand.reviews.replace(self.change.clone()).await;
        }
        Ok(())
    }

    /// Makes one commit to replace all that were never pushed, and gives it to the courier. `None` if ours is the only one.
    async fn squashed(&self, outgoing: &Outgoing, manifest: &Manifest) -> Result<Option<Outgoing>, Setback> {
        let (unpushed, parents) = self.courier.unpushed(&outgoing.head, &outgoing.published).await?;
        let is_just_ours = unpushed == 1
            && self.commit.get() == Some(&outgoing.head)
            && self.change.root.parents != [outgoing.head.clone()];
        if unpushed == 0 || is_just_ours {
            return Ok(None);
        }
        let head = self.commit_on(&parents, manifest).await?;
        self.courier.take(&self.tree, &head).await?;
        Ok(Some(Outgoing { head, ..outgoing.clone() }))
    }

    async fn squash_because(&self, reason: &str, outgoing: Outgoing, manifest: &Manifest) -> Result<Outgoing, Setback> {
        match self.squashed(&outgoing, manifest).await? {
            Some(squashed) => self.adopt(squashed, reason).await,
            None => Ok(outgoing),
        }
    }

    async fn adopt(&self, squashed: Outgoing, reason: &str) -> Result<Outgoing, Setback> {
        let notice = format!("The commits that were never pushed are replaced by one, since {reason}");
        self.errand.note(Level::Warn, &notice).await;
        self.move_to(&squashed.head).await?;
        Ok(squashed)
    }

    async fn without_secrets(&self, outgoing: Outgoing, manifest: &Manifest) -> Result<Outgoing, Setback> {
        let mut leaks = leaks::find(self, &outgoing.head, &outgoing.published).await?;
        if leaks.is_empty() {
            return Ok(outgoing);
        }
        if let Some(squashed) = self.squashed(&outgoing, manifest).await? {
            let earlier_leaks = leaks;
            leaks = leaks::find(self, &squashed.head, &squashed.published).await?;
            if leaks.is_empty() {
                return self.adopt(squashed, &format!("among them {}", listed(&earlier_leaks))).await;
            }
        }
        self.withdraw(&outgoing.head).await?;
        Err(Setback::Repairable(format!(
            "Nothing was pushed, since the change holds a secret of this run: {}. Take it out. If the file is only \
             needed here, add it to .git/info/exclude and `git rm --cached` it, or restore it if the source has it",
            listed(&leaks)
        )))
    }

    /// Succeeds only if the remote then has exactly the files that were reviewed.
    pub async fn push(&self, outgoing: Outgoing, manifest: &Manifest) -> Result<(), Setback> {
        let head = match self.send(&outgoing).await {
            Ok(()) => outgoing.head,
            Err(Setback::Declined(words)) => self.push_squashed(&outgoing, manifest, words).await?,
            Err(setback) => return Err(setback),
        };
        self.errand.announce(Publication::Branch { name: self.name.clone() }).await;
        self.note_head(head, Vec::new()).await
    }

    /// The remote may object only to an earlier commit, such as one with a file that has been removed since.
    async fn push_squashed(
        &self,
        declined: &Outgoing,
        manifest: &Manifest,
        mut words: String,
    ) -> Result<String, Setback> {
        if let Some(squashed) = self.squashed(declined, manifest).await? {
            let notice = "The remote declined the push, so the commits that it lacks are offered as one";
            self.errand.note(Level::Warn, &format!("{notice}: {words}")).await;
            match self.send(&squashed).await {
                Ok(()) => return self.move_to(&squashed.head).await.map(|()| squashed.head),
                Err(Setback::Declined(later_words)) => words = later_words,
                Err(setback) => return Err(setback),
            }
        }
        self.withdraw(&declined.head).await?;
        if rejection::is_fixed_rule(&words) {
            return Err(Setback::refusal(format!("no change to the files can satisfy the remote: {words}")));
        }
        Err(Setback::Declined(words))
    }

    async fn send(&self, outgoing: &Outgoing) -> Result<(), Setback> {
        let head = &outgoing.head;
        if outgoing.theirs.as_ref() == Some(head) {
            return Ok(());
        }
        self.errand.log(&format!("Pushing {head} to {}", self.name)).await;
        self.courier.push(&self.tree).await?;
        if self.courier.tips([&self.name]).await? != [Some(head.clone())] {
            let cause = format!("the remote took the push, but {} is not at {head}", self.name);
            let is_first_time = !self.has_lost_a_push.replace(true);
            return Err(if is_first_time { Setback::passing(cause) } else { Setback::crash(cause) });
        }
        Ok(())
    }

    /// Records the commit that the remote has. It stands for its own files, and for those in `reviewed`.
    pub async fn note_head(&self, head: String, mut reviewed: Vec<String>) -> Result<(), Setback> {
        let tree = self.tree.files_of(&head).await?;
        let root = Staged { tree: tree.clone(), parents: vec![head.clone()], ..self.change.root.clone() };
        self.errand
            .reviews
            .replace(Change { root, has_decrypted_files: self.change.has_decrypted_files, ..Change::default() })
            .await;
        reviewed.push(tree);
        self.facts.borrow_mut().head = head.clone();
        self.errand.remember(|memory| memory.pushed = Some(Pushed { head, reviewed })).await
    }

    /// They may be an earlier attempt's own. Another round is needed only if they change the files.
    async fn take_in_their_commits(&self, theirs: &str) -> Result<String, Setback> {
        let (tree, reviewed) = (&self.tree, &self.change.root.tree);
        self.courier.give(tree, theirs).await?;
        let mut head = theirs.to_owned();
        if tree.files_of(theirs).await? != *reviewed {
            let conflicts = tree.merge(theirs, &self.name).await?;
            if !conflicts.is_empty() || tree.files_of("HEAD").await? != *reviewed {
                let news = format!("The branch {} has commits that the workspace lacked", self.name);
                let advice = after_merge(theirs, &conflicts);
                return Err(Setback::Repairable(format!("{news}, and they must be reviewed too. {advice}")));
            }
            head = tree.resolve("HEAD").await?;
        }
        self.move_to(&head).await?;
        Ok(head)
    }
}

pub fn after_merge(commit: &str, conflicts: &[String]) -> String {
    let advice = match conflicts {
        [] => "It has been merged into the workspace without conflict. Check that the change still holds",
        _ => "The merge is left open in the workspace. Resolve each path, and stage it with `git add`",
    };
    format!(
        "{advice}. LFS files that it changed are only pointers, and a private submodule that it moved is empty.\ntargetRevision={commit}; conflictedPaths={conflicts:?}"
    )
}
