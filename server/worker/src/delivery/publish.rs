//! The run's branch: commits the workspace, reconciles it with the remote, and pushes it.

use std::cell::{Cell, RefCell};

use zeroshot_protocol::event::{Publication, Pushed};

use super::courier::Courier;
use super::errand::{Errand, Setback};
use super::text::{Manifest, digest};
use super::tree::Tree;

pub struct Branch<'a> {
    pub errand: &'a Errand<'a>,
    pub name: String,
    pub tree: Tree<'a>,
    pub courier: Courier<'a>,
    pub facts: RefCell<Facts>,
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

impl<'a> Branch<'a> {
    pub async fn open(errand: &'a Errand<'a>) -> anyhow::Result<Self> {
        let name = format!("zeroshot/v2-{}", &digest(&errand.job.chain.to_string())[..20]);
        let facts = Facts { review_base: errand.run.brief.source.revision.clone(), ..Facts::default() };
        Ok(Self {
            errand,
            tree: Tree::open(errand).await?,
            courier: Courier::open(errand, &name).await?,
            name,
            facts: facts.into(),
            has_lost_a_push: false.into(),
        })
    }

    pub fn head(&self) -> String {
        self.facts.borrow().head.clone()
    }

    /// Succeeds only if the remote then has exactly the files that were reviewed.
    pub async fn publish(&self, manifest: &Manifest, follows_base: bool) -> Result<(), Setback> {
        let (errand, tree, courier, source) = (self.errand, &self.tree, &self.courier, &self.errand.run.brief.source);
        let theirs = courier.tip(&self.name).await?;
        if theirs.is_none() && errand.memory().pushed.is_some() {
            return Err(Setback::refusal(format!("someone has deleted the branch {}", self.name)));
        }
        let mut head = tree.commit(&manifest.title).await?;
        if !tree.contains(&source.revision).await {
            return Err(Setback::Repairable(format!(
                "HEAD no longer comes from {}. Put the change on top of it",
                source.revision
            )));
        }
        courier.take(tree, &head).await?;
        if let Some(theirs) = &theirs
            && !tree.contains(theirs).await
        {
            head = self.take_in_their_commits(&head).await?;
            courier.take(tree, &head).await?;
        }
        if follows_base {
            let base = self.fetch_base().await?;
            if theirs.is_none() && self.has_changes(&head).await? && !tree.contains(&base).await {
                let news = format!("{} has moved, so the change must be reviewed with it.", source.branch);
                return Err(Setback::Repairable(format!("{news} {}", self.merge_base(&base).await?)));
            }
        }
        if !self.has_changes(&head).await? {
            return Err(Setback::Repairable(
                "There is nothing to deliver: no file differs from the source revision".to_owned(),
            ));
        }

        if theirs.as_ref() != Some(&head) {
            errand.log(&format!("Pushing {head} to {}", self.name)).await;
            courier.push(tree).await?;
            if courier.tip(&self.name).await?.as_ref() != Some(&head) {
                let cause = format!("the remote took the push, but {} is not at {head}", self.name);
                let is_first_time = !self.has_lost_a_push.replace(true);
                return Err(if is_first_time { Setback::passing(cause) } else { Setback::crash(cause) });
            }
        }
        errand.announce(Publication::Branch { name: self.name.clone() }).await;
        self.note_head(head, Vec::new()).await
    }

    /// Records the commit that the remote has. It stands for its own files, and for those in `reviewed`.
    pub async fn note_head(&self, head: String, mut reviewed: Vec<String>) -> Result<(), Setback> {
        reviewed.push(self.tree.files_of(&head).await?);
        self.facts.borrow_mut().head = head.clone();
        self.errand.remember(|memory| memory.pushed = Some(Pushed { head, reviewed })).await
    }

    async fn has_changes(&self, head: &str) -> Result<bool, Setback> {
        Ok(self.tree.files_of(head).await? != self.tree.files_of(&self.errand.run.brief.source.revision).await?)
    }

    /// They may be an earlier attempt's own. Another round is needed only if they change the files.
    async fn take_in_their_commits(&self, head: &str) -> Result<String, Setback> {
        let (tree, theirs) = (&self.tree, self.courier.fetch(&self.name).await?);
        self.courier.give(tree, &theirs).await?;
        let reviewed = tree.files_of(head).await?;
        if tree.files_of(&theirs).await? == reviewed {
            tree.move_head_to(&theirs).await?;
            return Ok(theirs);
        }
        let conflicts = tree.merge(&theirs, &self.name).await?;
        if conflicts.is_empty() && tree.files_of("HEAD").await? == reviewed {
            return tree.resolve("HEAD").await;
        }
        let news =
            format!("The branch {} has commits that the workspace lacked, and they must be reviewed too.", self.name);
        Err(Setback::Repairable(format!("{news} {}", after_merge(&theirs, &conflicts))))
    }

    /// Brings the base branch's tip into the workspace's repository, and returns it.
    pub async fn fetch_base(&self) -> Result<String, Setback> {
        let base = self.courier.fetch(&self.errand.run.brief.source.branch).await?;
        self.courier.give(&self.tree, &base).await?;
        self.facts.borrow_mut().review_base = "unavailable".to_owned();
        if let Some(common) = self.tree.last_in_common_with(&base).await {
            self.facts.borrow_mut().review_base = common;
        }
        Ok(base)
    }

    /// Returns what the next agent needs to know.
    pub async fn merge_base(&self, base: &str) -> Result<String, Setback> {
        let conflicts = self.tree.merge(base, &self.errand.run.brief.source.branch).await?;
        self.facts.borrow_mut().review_base = base.to_owned();
        Ok(after_merge(base, &conflicts))
    }
}

fn after_merge(commit: &str, conflicts: &[String]) -> String {
    let advice = match conflicts {
        [] => "It has been merged into the workspace without conflict. Check that the change still holds",
        _ => "The merge is left open in the workspace. Resolve each path, and stage it with `git add`",
    };
    format!(
        "{advice}. LFS files that it changed are only pointers, and a private submodule that it moved is empty.\ntargetRevision={commit}; conflictedPaths={conflicts:?}"
    )
}
