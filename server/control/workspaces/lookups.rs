//! Asks a remote about a run that is yet to be admitted. A helper worker does that, since control runs no Git.

use std::time::Duration;

use tokio_util::sync::CancellationToken;
use zeroshot_protocol::link::{Lookup, LookupOutcome, RunSpec, WorkerRequest};
use zeroshot_snapshot::Layers;
use zeroshot_worker::host::{RunFolder, within};

use super::Workspaces;
use crate::placement::LaunchSpec;

/// How many lookups may have a worker at once. Others wait, within their time limit.
pub(super) const MAX_LOOKUPS: usize = 8;

impl Workspaces {
    /// Returns `None` if there is no answer within `limit`.
    pub async fn look_up(
        &self,
        spec: RunSpec,
        lookup: Lookup,
        limit: Duration,
    ) -> Option<anyhow::Result<LookupOutcome>> {
        let stop = CancellationToken::new();
        let asking = async {
            let Some(_slot) = stop.run_until_cancelled(self.lookup_slots.acquire()).await else {
                anyhow::bail!("too many lookups are under way");
            };
            // The helper gets a folder of its own, and saves no layer.
            let unused = self.storage.temporary();
            let launch = LaunchSpec {
                run: None,
                size: self.placement.sizes().choose(None)?,
                folder: RunFolder::new(unused.clone()),
                layers: Layers::new(unused),
                base_layer: None,
                spec,
                image: None,
                delays: Default::default(),
            };
            let (outcome, _folder) = self.mirrors.ask_helper(launch, WorkerRequest::LookUp(lookup), &stop).await?;
            Ok(outcome)
        };
        let (outcome, is_out_of_time) = within(limit, &stop, asking).await;
        (!is_out_of_time).then_some(outcome)
    }
}
