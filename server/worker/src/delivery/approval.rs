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
            Some(Decision { is_approved: true, .. }) => return self.in_one_commit(outgoing, change_text).await,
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

    async fn in_one_commit(&self, outgoing: Outgoing, change_text: &ChangeText) -> Result<Outgoing, DeliveryError> {
        let (unpushed, _) = self.remote.unpushed(&outgoing.head, &outgoing.published).await?;
        if unpushed <= 1 {
            return Ok(outgoing);
        }
        self.squash_because("only the last one's files were approved", outgoing, change_text).await
    }
}
