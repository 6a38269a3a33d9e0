//! Takes a submission, once for each key.

use std::sync::Arc;

use zeroshot_protocol::client::Heading;
use zeroshot_protocol::ids::RunId;
use zeroshot_protocol::submission::{RunRequest, Submission};

use super::{Denial, Runs, detached, off_runtime};
use crate::ledger::{Attempt, FirstSubmission};
use crate::supervisor::Mission;

impl Runs {
    /// Returns the ID of the run that has this submission's key, once that run is on disk.
    pub async fn submit(self: &Arc<Self>, body: String, origin: String) -> Result<RunId, Denial> {
        detached(self.clone().admit(body, origin)).await
    }

    async fn admit(self: Arc<Self>, body: String, origin: String) -> Result<RunId, Denial> {
        let (program, RunRequest { run: id, submission, text, secrets }) = off_runtime(move || {
            let request = RunRequest::parse(&body)?;
            Ok((request.submission.admit(&request.secrets), request))
        })
        .await?;

        let admission = self.admission.write().await;
        // A repeat gets its answer even if it could not be admitted today, as when it comes without its secrets.
        if let Some((first, stored)) = self.ledger.submission_with_key(&submission.submission_key).await? {
            drop(admission);
            let is_repeat =
                off_runtime(move || Ok(stored == text || Submission::parse(&stored)? == submission)).await?;
            let conflict = || format!("this submission key belongs to run {first}, whose submission is different");
            return is_repeat.then_some(first).ok_or_else(|| Denial::Conflict(conflict()));
        }
        let (title, source) = (submission.title.clone(), submission.source.clone());
        let attempt = Attempt {
            heading: Heading { run_id: id, title, source, size: submission.runtime.size },
            chain: id,
            origin,
            connections: submission.declared_connections(),
            resumed_from: None,
            from_checkpoint: None,
            base_layer: None,
        };
        let first = FirstSubmission { key: submission.submission_key.clone(), body: text };
        let mission = Mission { submission, program: program?, secrets, prior: Vec::new(), memory: Default::default() };
        self.start(admission, attempt, Some(first), mission).await?;
        Ok(id)
    }
}
