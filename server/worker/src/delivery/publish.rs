//! The run's branch: commits the reviewed tree, reconciles it with the remote, and pushes it.

use std::cell::{Cell, OnceCell, RefCell};

use anyhow::Context;
use zeroshot_graph::GitWorker;
use zeroshot_protocol::event::{Level, Publication, Pushed};
use zeroshot_protocol::wait::PullWatch;

use super::closing::without_closing_references;
use super::context::DeliveryContext;
use super::error::DeliveryError;
use super::remote_git::RemoteGit;
use super::text::{ChangeText, without_ci_skips};
use super::workspace_git::WorkspaceGit;
use super::{leaks, rejection};
use crate::differ::{Change, MERGED, Staged, listed};
use crate::digest::digest;

pub struct Branch<'a> {
    pub context: &'a DeliveryContext<'a>,
    pub name: String,
    pub workspace: WorkspaceGit<'a>,
    pub remote: RemoteGit<'a>,
    pub facts: RefCell<AnswerFacts>,
    /// What is to be delivered.
    pub change: Change,
    /// The tree that this execution set out to deliver, before the forge merged any base into it.
    pub reviewed_tree: String,
    /// `push`, `pr` or `merge`.
    pub mode: &'static str,
    /// The commit of the change, once it has been made.
    commit: OnceCell<String>,
    has_lost_a_push: Cell<bool>,
}

/// What the node's answer reports. A field is empty until it is known.
#[derive(Default)]
pub struct AnswerFacts {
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
    pub(super) head: String,
    /// The tip of the run's branch on the remote.
    theirs: Option<String>,
    /// Commits that the remote has, `theirs` first.
    pub(super) published: Vec<String>,
}

impl Outgoing {
    pub(super) fn is_published(&self) -> bool {
        self.theirs.as_ref() == Some(&self.head)
    }
}

impl<'a> Branch<'a> {
    pub async fn open(context: &'a DeliveryContext<'a>, worker: GitWorker) -> anyhow::Result<Self> {
        if let Some(pull) = &context.job.resumed {
            return Self::reopen(context, worker, pull).await;
        }
        let facts = AnswerFacts { review_base: context.run.spec.source.revision.clone(), ..AnswerFacts::default() };
        // After a person's decision the files are not staged again, since this worker may lack the hooks' filters.
        if context.job.round > 0
            && let Some(change) = context.reviews.change().await
        {
            let mut branch = Self::new(context, worker, change, facts).await?;
            branch.workspace.disable_broken_filters().await;
            return Ok(branch);
        }
        // What keeps the files from being staged is the state of the workspace, which an agent can mend.
        let change = match context.reviews.for_delivery(context.cancel).await {
            Ok(change) => change,
            Err(error) => Change { obstacles: vec![format!("{error:#}")], ..Change::default() },
        };
        Self::new(context, worker, change, facts).await
    }

    /// Rebuilds the branch as it was when the delivery began to wait. This worker may be a new one.
    async fn reopen(context: &'a DeliveryContext<'a>, worker: GitWorker, pull: &PullWatch) -> anyhow::Result<Self> {
        let change = context.reviews.change().await.filter(|change| change.root.parents.first() == Some(&pull.head));
        let change =
            change.with_context(|| format!("the workspace is no longer at {}, the head of {}", pull.head, pull.url))?;
        let facts = AnswerFacts {
            head: pull.head.clone(),
            review_base: pull.progress.review_base.clone(),
            pull: pull.number.to_string(),
            merge: String::new(),
        };
        let mut branch = Self::new(context, worker, change, facts).await?;
        if let Some(first) = context.state().pushed.and_then(|pushed| pushed.reviewed.into_iter().next()) {
            branch.reviewed_tree = first;
        }
        branch.workspace.disable_broken_filters().await;
        branch.remote.import(&branch.workspace, &pull.head).await?;
        Ok(branch)
    }

    async fn new(
        context: &'a DeliveryContext<'a>,
        worker: GitWorker,
        change: Change,
        facts: AnswerFacts,
    ) -> anyhow::Result<Self> {
        let own_name = || format!("zeroshot/v2-{}", &digest(&context.job.chain.to_string())[..20]);
        let name = context.run.spec.branch.clone().unwrap_or_else(own_name);
        Ok(Self {
            context,
            workspace: WorkspaceGit::open(context).await?,
            remote: RemoteGit::open(context, &name).await?,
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

    /// Makes a commit that has exactly the reviewed and checked files, follows what the remote has, holds no secret, and has
    /// any approval that it needs.
    pub async fn prepare(&self, change_text: &ChangeText) -> Result<Outgoing, DeliveryError> {
        let Self { context, workspace, remote, .. } = self;
        let source = &context.run.spec.source.revision;
        let [mut theirs, base] = remote.tips([&self.name, self.base_name()]).await?;
        if theirs.is_none() && context.state().pushed.is_some() {
            return Err(DeliveryError::refusal(format!("someone has deleted the branch {}", self.name)));
        }
        if !self.change.obstacles.is_empty() {
            return Err(DeliveryError::Repairable(self.change.obstacles.join("\n")));
        }
        context.check_for_messages()?;
        let mut head = self.commit(change_text).await?;
        if !workspace.contains(source).await {
            // The agent may have moved the change off a commit that the base has lost.
            remote.import(workspace, source).await?;
            self.check_base_at(base).await?;
            return Err(DeliveryError::Repairable(format!(
                "HEAD no longer comes from {source}. Put the change on top of it"
            )));
        }
        remote.import(workspace, &head).await?;
        let base = self.check_base_at(base).await?;
        let mut is_rewritten = false;
        if let Some(tip) = &mut theirs
            && !workspace.contains(tip).await
        {
            *tip = remote.fetch(&self.name).await?;
            is_rewritten = context.state().pushed.is_some_and(|pushed| pushed.head == *tip) && workspace.has(tip).await;
            head = if is_rewritten {
                workspace.commit(&self.change.root.tree, &[tip.clone(), head], &change_text.title).await?
            } else {
                self.merge_remote_commits(tip).await?
            };
            remote.import(workspace, &head).await?;
        }
        if self.change.root.tree == workspace.tree_of(source).await? {
            return Err(DeliveryError::Repairable(
                "There is nothing to deliver: no file differs from the source revision".to_owned(),
            ));
        }
        context.check_assessed(&self.change.root.tree)?;
        if self.mode != "push" {
            let base = self.export_base(base.clone()).await?;
            if theirs.is_none() {
                self.compare_with_base(&base).await?;
            }
        }

        let published = Vec::from_iter(theirs.clone().into_iter().chain([source.clone()]).chain(base));
        let mut outgoing = Outgoing { head, theirs, published };
        if is_rewritten {
            outgoing = self.squash_because("an agent has rewritten what was pushed", outgoing, change_text).await?;
        } else if self.change.has_decrypted_files {
            outgoing =
                self.squash_because("an agent's commit could hold decrypted files", outgoing, change_text).await?;
        }
        if context.run.spec.task.is_some() {
            let messages = remote.unpushed_messages(&outgoing.head, &outgoing.published).await?;
            if without_closing_references(&messages) != messages {
                outgoing = self.squash_because("an agent's commit could close an issue", outgoing, change_text).await?;
            }
        }
        let outgoing = self.without_secrets(outgoing, change_text).await?;
        self.approved(outgoing, change_text).await
    }

    /// Runs before a pull request is opened. The base is merged in only once, or a busy base would use up every round.
    async fn compare_with_base(&self, base: &str) -> Result<(), DeliveryError> {
        let name = self.base_name();
        if self.change.root.tree == self.workspace.tree_of(base).await? {
            return Err(DeliveryError::refusal(format!("there is nothing to deliver: {name} has this change already")));
        }
        // A merge would make another tree of the one that a person has decided on.
        let is_decided = self.decision().is_some();
        if is_decided || self.workspace.contains(base).await || self.workspace.resolve(MERGED).await.is_ok() {
            return Ok(());
        }
        let advice = self.merge_base_branch(base).await?;
        Err(DeliveryError::Repairable(format!("{name} has moved, so the change must be reviewed with it. {advice}")))
    }

    /// Returns the commit that the workspace is at afterwards.
    async fn commit(&self, change_text: &ChangeText) -> Result<String, DeliveryError> {
        // A retry goes on from the first try's commit, which the remote may have by now.
        if self.commit.get().is_some() {
            return self.workspace.resolve("HEAD").await;
        }
        let commit = self.commit_on(&self.change.root.parents, change_text).await?;
        self.move_to(&commit).await?;
        Ok(self.commit.get_or_init(|| commit).clone())
    }

    /// Commits the reviewed files, unless a sole parent has them already. A pull request's head must not turn its CI
    /// off.
    async fn commit_on(&self, parents: &[String], change_text: &ChangeText) -> Result<String, DeliveryError> {
        let files = &self.change.root.tree;
        let adjust = |message: &str| if self.mode == "push" { message.to_owned() } else { without_ci_skips(message) };
        if let [parent] = parents
            && self.workspace.tree_of(parent).await? == *files
        {
            let message = self.workspace.message_of(parent).await?;
            if adjust(&message) == message {
                return Ok(parent.clone());
            }
        }
        self.workspace.commit(files, parents, &adjust(&change_text.title)).await
    }

    /// Moves `HEAD` and the review to a commit that has the reviewed files.
    async fn move_to(&self, commit: &str) -> Result<(), DeliveryError> {
        self.workspace.move_head_to(commit).await?;
        let mut change = self.change.clone();
        change.root.parents = vec![commit.to_owned()];
        self.context.reviews.replace(change).await;
        Ok(())
    }

    /// Takes back the commit that this delivery made, so that the next round can replace it.
    pub(super) async fn undo_commit(&self, head: &str) -> Result<(), DeliveryError> {
        if self.commit.get().is_some_and(|commit| commit == head) {
            self.workspace.restore_parents(&self.change.root.parents).await?;
            self.context.reviews.replace(self.change.clone()).await;
        }
        Ok(())
    }

    /// Makes and imports one commit to replace all that were never pushed. `None` if there is nothing to squash.
    async fn squashed(&self, outgoing: &Outgoing, change_text: &ChangeText) -> Result<Option<Outgoing>, DeliveryError> {
        let (unpushed, parents) = self.remote.unpushed(&outgoing.head, &outgoing.published).await?;
        let is_just_ours = unpushed == 1
            && self.commit.get() == Some(&outgoing.head)
            && self.change.root.parents != [outgoing.head.clone()];
        if unpushed == 0 || is_just_ours {
            return Ok(None);
        }
        let head = self.commit_on(&parents, change_text).await?;
        self.remote.import(&self.workspace, &head).await?;
        Ok(Some(Outgoing { head, ..outgoing.clone() }))
    }

    pub(super) async fn squash_because(
        &self,
        reason: &str,
        outgoing: Outgoing,
        change_text: &ChangeText,
    ) -> Result<Outgoing, DeliveryError> {
        match self.squashed(&outgoing, change_text).await? {
            Some(squashed) => self.adopt(squashed, reason).await,
            None => Ok(outgoing),
        }
    }

    async fn adopt(&self, squashed: Outgoing, reason: &str) -> Result<Outgoing, DeliveryError> {
        let notice = format!("The commits that were never pushed are replaced by one, since {reason}");
        self.context.note(Level::Warn, &notice).await;
        self.move_to(&squashed.head).await?;
        Ok(squashed)
    }

    async fn without_secrets(&self, outgoing: Outgoing, change_text: &ChangeText) -> Result<Outgoing, DeliveryError> {
        let mut leaks = leaks::find(self, &outgoing.head, &outgoing.published).await?;
        if leaks.is_empty() {
            return Ok(outgoing);
        }
        if let Some(squashed) = self.squashed(&outgoing, change_text).await? {
            let earlier_leaks = leaks;
            leaks = leaks::find(self, &squashed.head, &squashed.published).await?;
            if leaks.is_empty() {
                return self.adopt(squashed, &format!("among them {}", listed(&earlier_leaks))).await;
            }
        }
        self.undo_commit(&outgoing.head).await?;
        Err(DeliveryError::Repairable(format!(
            "Nothing was pushed, since the change holds a secret of this run: {}. Take it out. If the file is only \
             needed here, add it to .git/info/exclude and `git rm --cached` it, or restore it if the source has it",
            listed(&leaks)
        )))
    }

    /// Succeeds only if the remote then has exactly the files that were reviewed.
    pub async fn push(&self, outgoing: Outgoing, change_text: &ChangeText) -> Result<(), DeliveryError> {
        let head = match self.send(&outgoing).await {
            Ok(()) => outgoing.head,
            Err(DeliveryError::Declined(message)) => self.push_squashed(&outgoing, change_text, message).await?,
            Err(error) => return Err(error),
        };
        self.context.report_publication(Publication::Branch { name: self.name.clone() }).await;
        self.record_head(head, Vec::new()).await
    }

    /// The remote may object only to an earlier commit, for example because of a file that has been removed since.
    async fn push_squashed(
        &self,
        declined: &Outgoing,
        change_text: &ChangeText,
        mut message: String,
    ) -> Result<String, DeliveryError> {
        if let Some(squashed) = self.squashed(declined, change_text).await? {
            let notice = "The remote declined the push, so the commits that it lacks are offered as one";
            self.context.note(Level::Warn, &format!("{notice}: {message}")).await;
            match self.send(&squashed).await {
                Ok(()) => {
                    self.move_to(&squashed.head).await?;
                    return Ok(squashed.head);
                }
                Err(DeliveryError::Declined(later_message)) => message = later_message,
                Err(error) => return Err(error),
            }
        }
        self.undo_commit(&declined.head).await?;
        if rejection::is_fixed_rule(&message) {
            return Err(DeliveryError::refusal(format!("no change to the files can satisfy the remote: {message}")));
        }
        Err(DeliveryError::Declined(message))
    }

    async fn send(&self, outgoing: &Outgoing) -> Result<(), DeliveryError> {
        let head = &outgoing.head;
        if outgoing.is_published() {
            return Ok(());
        }
        self.context.log(&format!("Pushing {head} to {}", self.name)).await;
        self.remote.push(&self.workspace).await?;
        if self.remote.tips([&self.name]).await? != [Some(head.clone())] {
            let cause = format!("the remote took the push, but {} is not at {head}", self.name);
            let is_first_time = !self.has_lost_a_push.replace(true);
            return Err(if is_first_time { DeliveryError::transient(cause) } else { DeliveryError::crash(cause) });
        }
        Ok(())
    }

    /// Records the commit that the remote has. It counts as delivering its own tree, and the trees in `reviewed`.
    pub async fn record_head(&self, head: String, mut reviewed: Vec<String>) -> Result<(), DeliveryError> {
        let head_tree = self.workspace.tree_of(&head).await?;
        let root = Staged { tree: head_tree.clone(), parents: vec![head.clone()], ..self.change.root.clone() };
        self.context
            .reviews
            .replace(Change { root, has_decrypted_files: self.change.has_decrypted_files, ..Change::default() })
            .await;
        reviewed.push(head_tree);
        self.facts.borrow_mut().head = head.clone();
        self.context.update_state(|state| state.pushed = Some(Pushed { head, reviewed })).await
    }

    /// The remote's commits may be an earlier attempt's own. Another round is needed only if they change the files.
    async fn merge_remote_commits(&self, theirs: &str) -> Result<String, DeliveryError> {
        let workspace = &self.workspace;
        let reviewed = &self.change.root.tree;
        self.remote.export(workspace, theirs).await?;
        let mut head = theirs.to_owned();
        if workspace.tree_of(theirs).await? != *reviewed {
            let conflicts = workspace.merge(theirs, &self.name).await?;
            if !conflicts.is_empty() || workspace.tree_of("HEAD").await? != *reviewed {
                let summary = format!("The branch {} has commits that the workspace lacked", self.name);
                let advice = merge_advice(theirs, &conflicts);
                return Err(DeliveryError::Repairable(format!("{summary}, and they must be reviewed too. {advice}")));
            }
            head = workspace.resolve("HEAD").await?;
        }
        self.move_to(&head).await?;
        Ok(head)
    }
}

/// What the next agent must know about a merge into the workspace.
pub fn merge_advice(commit: &str, conflicts: &[String]) -> String {
    let advice = match conflicts {
        [] => "It has been merged into the workspace without conflict. Check that the change still holds",
        _ => "The merge is left open in the workspace. Resolve each path, and stage it with `git add`",
    };
    format!(
        "{advice}. LFS files that it changed are only pointers, and a private submodule that it moved is empty.\ntargetRevision={commit}; conflictedPaths={conflicts:?}"
    )
}
