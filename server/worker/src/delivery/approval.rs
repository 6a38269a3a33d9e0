//! The gate before a push, in a project that wants a person to approve each tree.

use zeroshot_protocol::intervention::Decision;

use super::error::DeliveryError;
use super::publish::{Branch, Outgoing};
use super::text::ChangeText;

impl Branch<'_> {
    /// What a person has decided about exactly the files that are to be delivered.
    pub(super) fn decision(&self) -> Option<Decision> {
        self.context.state().decision.filter(|decision| decision.tree == self.change.root.tree)
    }

    /// Fails unless `outgoing` may be pushed. What it returns brings the remote no tree but the approved one.
    pub(super) async fn approved(
        &self,
        outgoing: Outgoing,
        change_text: &ChangeText,
    ) -> Result<Outgoing, DeliveryError> {
        if !self.context.job.needs_approval || outgoing.is_published() {
            return Ok(outgoing);
        }
        let refusal = match self.decision() {
            Some(Decision { is_approved: true, tree, .. }) => {
                return self.with_only(&tree, outgoing, change_text).await;
            }
            Some(Decision { text, .. }) => {
                self.context.update_state(|state| state.decision = None).await?;
                DeliveryError::Objected(format!(
                    "Nothing was pushed, since a person has objected to the change: {text}"
                ))
            }
            None => DeliveryError::Unapproved { tree: self.change.root.tree.clone() },
        };
        self.undo_commit(&outgoing.head).await?;
        Err(refusal)
    }

    /// It goes by the commits that are about to be pushed, since a service can still change the workspace's repository.
    async fn with_only(
        &self,
        approved: &str,
        mut outgoing: Outgoing,
        change_text: &ChangeText,
    ) -> Result<Outgoing, DeliveryError> {
        let has_other_tree = async |outgoing: &Outgoing| {
            let trees = self.remote.unpushed_trees(&outgoing.head, &outgoing.published).await?;
            anyhow::Ok(trees.lines().any(|tree| tree != approved))
        };
        if has_other_tree(&outgoing).await? {
            outgoing = self.squash_because("only the last one's files were approved", outgoing, change_text).await?;
            if has_other_tree(&outgoing).await? {
                return Err(DeliveryError::refusal(format!("{} has other files than were approved", outgoing.head)));
            }
        }
        Ok(outgoing)
    }
}
