//! The branch that the change is for. If commits have been taken off it, delivery must not bring them back.

use super::error::DeliveryError;
use super::publish::Branch;
use crate::refs;

impl Branch<'_> {
    /// Fails if the run's branch has commits that the base has lost. Returns the base's tip.
    pub async fn check_base(&self) -> Result<Option<String>, DeliveryError> {
        let [tip] = self.remote.tips([self.base_name()]).await?;
        self.check_base_at(tip).await
    }

    /// Like [`Self::check_base`], for a caller that knows the base's `tip`. It also fetches the base's history.
    pub(super) async fn check_base_at(&self, tip: Option<String>) -> Result<Option<String>, DeliveryError> {
        let remote = &self.remote;
        let source = &self.context.run.spec.source.revision;
        let tip = match tip {
            Some(tip) if tip != *source => Some(remote.fetch(self.base_name()).await?),
            tip => tip,
        };
        if let Some(tip) = &tip {
            for earlier_tip in self.workspace.earlier_tips_of(self.base_name()).await {
                if earlier_tip != *tip
                    && let Some(taken) = self.workspace.merge_base_with(&earlier_tip).await
                    && !remote.is_ancestor(&taken, tip).await
                {
                    return Err(self.rewritten_base_error(&taken));
                }
            }
            if remote.is_ancestor(source, tip).await {
                return Ok(Some(tip.clone()));
            }
        }

        // The run was started on a commit of another branch, or the base lost the commit before the checkout.
        if !remote.is_on_another_branch(source).await? {
            return Err(self.rewritten_base_error(source));
        }
        if self.mode == "merge" {
            return Err(DeliveryError::refusal(format!(
                "the source revision {source} is not on {}, so a merge would bring in commits that this run has not \
                 reviewed. Open a pull request instead, or name the revision's own branch",
                self.base_name()
            )));
        }
        Ok(tip)
    }

    fn rewritten_base_error(&self, commit: &str) -> DeliveryError {
        DeliveryError::refusal(format!(
            "the change is built on {commit}, which is no longer on {}, as after a force-push. Delivering it would \
             bring the removed commits back. Apply the run's patch by hand, or submit the task again",
            self.base_name()
        ))
    }

    /// Brings the base's tip into the workspace's repository, and returns it.
    pub async fn fetch_base(&self) -> Result<String, DeliveryError> {
        self.export_base(self.check_base().await?).await
    }

    pub(super) async fn export_base(&self, tip: Option<String>) -> Result<String, DeliveryError> {
        let tip =
            tip.ok_or_else(|| DeliveryError::refusal(format!("the remote has no branch {}", self.base_name())))?;
        self.remote.export(&self.workspace, &tip).await?;
        self.workspace.set_reference(refs::BASE, &tip).await?;
        let common = self.workspace.merge_base_with(&tip).await;
        self.facts.borrow_mut().review_base = common.unwrap_or_else(|| "unavailable".to_owned());
        Ok(tip)
    }

    /// Merges the base into the workspace. Returns instructions for the next agent.
    pub async fn merge_base_branch(&self, base: &str) -> Result<String, DeliveryError> {
        let conflicts = self.workspace.merge(base, self.base_name()).await?;
        self.facts.borrow_mut().review_base = base.to_owned();
        self.context.update_state(|state| state.merged_base = Some(base.to_owned())).await?;
        Ok(super::publish::merge_advice(base, &conflicts))
    }

    pub(super) fn base_name(&self) -> &str {
        &self.context.run.spec.source.branch
    }
}
