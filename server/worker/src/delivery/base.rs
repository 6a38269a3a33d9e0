//! The branch that the change is for. If commits have been taken off it, delivery must not bring them back.

use super::errand::Setback;
use super::publish::Branch;
use crate::refs;

impl Branch<'_> {
    /// Fails if the run's branch has commits that the base has lost. Returns the base's tip.
    pub async fn check_base(&self) -> Result<Option<String>, Setback> {
        let [tip] = self.courier.tips([self.base_name()]).await?;
        self.check_base_at(tip).await
    }

    /// Like [`Self::check_base`], for a caller that has the remote's `tip`. The courier then has its history.
    pub(super) async fn check_base_at(&self, tip: Option<String>) -> Result<Option<String>, Setback> {
        let (courier, source) = (&self.courier, &self.errand.run.spec.source.revision);
        let tip = match tip {
            Some(tip) if tip != *source => Some(courier.fetch(self.base_name()).await?),
            tip => tip,
        };
        if let Some(tip) = &tip {
            for earlier_tip in self.tree.earlier_tips_of(self.base_name()).await {
                if earlier_tip != *tip
                    && let Some(taken) = self.tree.last_in_common_with(&earlier_tip).await
                    && !courier.is_ancestor(&taken, tip).await
                {
                    return Err(self.lost(&taken));
                }
            }
            if courier.is_ancestor(source, tip).await {
                return Ok(Some(tip.clone()));
            }
        }

        // The run was started on a commit of another branch, or the commit went before the checkout.
        if !courier.is_on_another_branch(source).await? {
            return Err(self.lost(source));
        }
        if self.mode == "merge" {
            return Err(Setback::refusal(format!(
                "the source revision {source} is not on {}, so a merge would bring in commits that this run has not \
                 reviewed. Open a pull request instead, or name the revision's own branch",
                self.base_name()
            )));
        }
        Ok(tip)
    }

    fn lost(&self, commit: &str) -> Setback {
        Setback::refusal(format!(
            "the change is built on {commit}, which is no longer on {}, as after a force-push. Delivering it would \
             bring the removed commits back. Apply the run's patch by hand, or submit the task again",
            self.base_name()
        ))
    }

    /// Brings the base's tip into the workspace's repository, and returns it.
    pub async fn fetch_base(&self) -> Result<String, Setback> {
        self.give_base(self.check_base().await?).await
    }

    pub(super) async fn give_base(&self, tip: Option<String>) -> Result<String, Setback> {
        let tip = tip.ok_or_else(|| Setback::refusal(format!("the remote has no branch {}", self.base_name())))?;
        self.courier.give(&self.tree, &tip).await?;
        self.tree.set_reference(refs::BASE, &tip).await?;
        let common = self.tree.last_in_common_with(&tip).await;
        self.facts.borrow_mut().review_base = common.unwrap_or_else(|| "unavailable".to_owned());
        Ok(tip)
    }

    /// Returns what the next agent needs to know.
    pub async fn merge_base(&self, base: &str) -> Result<String, Setback> {
        let conflicts = self.tree.merge(base, self.base_name()).await?;
        self.facts.borrow_mut().review_base = base.to_owned();
        Ok(super::publish::after_merge(base, &conflicts))
    }

    pub(super) fn base_name(&self) -> &str {
        &self.errand.run.spec.source.branch
    }
}
