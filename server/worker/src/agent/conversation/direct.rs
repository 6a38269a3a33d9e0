//! Does after each turn what the proxy does for each request, for a CLI that goes to its provider directly.

use zeroshot_agents::{Ending, Transcript};
use zeroshot_protocol::event::Usage;
use zeroshot_protocol::spending::Tokens;

use super::Conversation;
use crate::proxy::{Blocker, Outage};

impl Conversation<'_, '_> {
    pub(super) fn account_for_direct_turn(&self, usage: Usage, transcript: &Transcript, ending: Option<&Ending>) {
        let gate = &self.waits.gate;
        let tokens = self.harness.tokens_in(usage);
        if tokens != Tokens::default() {
            let price = gate.models.prices.of(self.job.lane.provider, &self.job.model);
            gate.charge(&self.job.model, tokens, price.map(|price| price.of_tokens(tokens, 0)), !usage.complete);
        }
        if tokens.output > 0 {
            gate.note_answer();
        }
        if let (Some(Ending::Failed(cause)), Some(outage)) = (ending, transcript.outage) {
            gate.note_reached();
            let retry_after = outage.ends_at.and_then(Outage::time_until);
            gate.close(Blocker::Outage(Outage::new(outage.status, &self.run.redactor.mask(cause), retry_after)));
        }
    }
}
