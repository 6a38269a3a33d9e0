//! Carries out [`Command::Assess`](zeroshot_protocol::link::Command::Assess), once for each number.

use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;
use zeroshot_protocol::checks::{Assessment, CheckPlan};
use zeroshot_protocol::link::Report;

use crate::checks::Checks;
use crate::run::Run;

type Outcome = Result<Assessment, String>;

/// The latest one, with its number. A repeated command waits for it, and gets the same answer.
#[derive(Default)]
pub struct Assessments(Mutex<Option<(usize, Outcome)>>);

impl Assessments {
    pub async fn run_once(
        &self,
        run: &Run,
        checks: &Checks<'_>,
        number: usize,
        plan: CheckPlan,
        stop: &CancellationToken,
    ) {
        let mut latest = self.0.lock().await;
        let outcome = match latest.take() {
            Some((earlier, outcome)) if earlier == number => outcome,
            _ => match checks.assess(&plan, 0, stop).await {
                Ok(Some(result)) => result.map_err(|failures| failures.cause()),
                Ok(None) => Err("The checks could not run, since an agent was still at work".to_owned()),
                Err(error) => Err(format!("The checks could not run: {error:#}")),
            },
        };
        *latest = Some((number, outcome.clone()));
        // An assessment that was stopped has not failed.
        if !stop.is_cancelled() {
            run.report(Report::Assessed { number, outcome: outcome.map_err(|cause| run.redactor.mask(&cause)) }).await;
        }
    }
}
