//! The budget with which a run starts, who may set another, and what is left of its owner's for the month.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use tokio::sync::watch;
use zeroshot_graph::RuntimePlan;
use zeroshot_protocol::prices::{Prices, no_price};
use zeroshot_protocol::spending::{BUDGET_VARIABLE, Budget, Cost};
use zeroshot_protocol::state::RunState;
use zeroshot_protocol::submission::{InvalidSubmission, Submission};

use super::Runs;
use super::machine::UserLimit;
use crate::error::ServiceError;
use crate::store::{Ledger, Month, Owner, StoredRun, now};
use crate::team::{Caller, set_user_budget};

/// The operator's settings.
#[derive(Default)]
pub struct Budgets {
    pub prices: Prices,
    pub run: Option<Cost>,
    /// For each user that has none of their own, by month.
    pub user: Option<Cost>,
    /// By user.
    changes: Mutex<HashMap<String, watch::Sender<()>>>,
}

impl Budgets {
    pub fn new(prices: Prices, run: Option<Cost>, user: Option<Cost>) -> Self {
        Self { prices, run, user, changes: Mutex::default() }
    }

    /// Tells a user's drivers of each charge to the user, and of each change to their budget.
    pub(super) fn changes_for(&self, user: &Owner) -> watch::Sender<()> {
        let mut changes = self.changes.lock().unwrap_or_else(PoisonError::into_inner);
        changes.entry(user.as_str().to_owned()).or_default().clone()
    }

    async fn of_user(&self, ledger: &Ledger, owner: Option<&Owner>) -> anyhow::Result<Option<Cost>> {
        let Some(user) = owner.filter(|owner| owner.user_id().is_some()) else { return Ok(None) };
        Ok(ledger.user_budget(user).await?.or(self.user))
    }

    /// For an attempt all of whose charges are in the ledger.
    pub(super) async fn user_limit(
        &self,
        ledger: &Ledger,
        user: &Owner,
        state: &RunState,
    ) -> anyhow::Result<Option<UserLimit>> {
        let Some(budget) = self.of_user(ledger, Some(user)).await? else { return Ok(None) };
        let month = Month::at(now())?;
        let left = budget.minus(ledger.cost_since(month.first_day, Some(user)).await?);
        Ok(Some(UserLimit { budget, ceiling: state.spending.priced.plus(left), resets_at: month.ends_at }))
    }

    /// A submission's variable may lower the operator's budget.
    fn of_submission(&self, submission: &Submission) -> Result<Option<Cost>, InvalidSubmission> {
        let mut variables = submission.environment.variables.iter();
        let text = variables.find(|(name, text)| name.as_str() == BUDGET_VARIABLE && !text.trim().is_empty());
        let own = text.map(|(_, text)| text.parse::<Cost>()).transpose();
        let own = own.map_err(|problem| InvalidSubmission::Rejected(format!("{BUDGET_VARIABLE}: {problem}")))?;
        Ok(own.into_iter().chain(self.run).min())
    }

    /// Like the variable, a new run's own budget can only lower the others.
    pub(super) fn lowered_to(&self, own: Cost, submission: &Submission) -> Result<Cost, InvalidSubmission> {
        Ok(self.of_submission(submission)?.map_or(own, |limit| limit.min(own)))
    }

    pub fn check_priced(&self, plan: &RuntimePlan) -> Result<(), InvalidSubmission> {
        let unpriced = zeroshot_agents::unpriced_model(plan, &self.prices);
        unpriced.map_or(Ok(()), |model| Err(InvalidSubmission::Rejected(no_price(model))))
    }

    pub(super) fn check_may_set(&self, caller: &Caller, budget: Cost) -> Result<(), ServiceError> {
        match self.run.filter(|limit| budget > *limit) {
            Some(limit) => caller.must_be_admin(&format!("give a run more than {limit} (--run-budget)")),
            None => Ok(()),
        }
    }
}

impl Runs {
    /// `earlier` is the attempt that the new one goes on from, and `chosen` is what a resume asks for.
    pub(super) async fn first_budget(
        &self,
        submission: &Submission,
        owner: Option<&Owner>,
        earlier: Option<&StoredRun>,
        chosen: Option<Cost>,
    ) -> Result<Budget, ServiceError> {
        let budgets = &self.services.budgets;
        let inherited = earlier.and_then(|run| run.state.budget.limit);
        let limit = chosen.or(inherited).or(budgets.of_submission(submission)?);
        if limit.is_some() || budgets.of_user(&self.ledger, owner).await?.is_some() {
            budgets.check_priced(&submission.runtime)?;
        }
        Ok(Budget { limit, earlier: earlier.map(|run| run.state.total_spending()).unwrap_or_default() })
    }

    /// With `None`, the user has the operator's budget again.
    pub async fn set_user_budget(
        self: &Arc<Self>,
        caller: &Caller,
        name: &str,
        budget: Option<Cost>,
    ) -> Result<(), ServiceError> {
        let user = set_user_budget(&self.ledger, caller, name, budget).await?;
        self.services.budgets.changes_for(&user).send_replace(());
        for id in self.ledger.runs_that_wait_for_a_budget(&user).await? {
            if let Some(handle) = self.registry.get(id) {
                handle.has_mail.send_replace(true);
                self.attend_to(&handle);
            }
        }
        Ok(())
    }
}
