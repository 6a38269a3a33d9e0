//! Whether a trigger may start another run today, and with what budget.

use zeroshot_protocol::spending::Cost;

use super::poll::Poll;
use super::settings::Settings;
use crate::store::{Day, now};

#[derive(Debug, PartialEq)]
pub enum Allowance {
    Budget(Cost),
    /// Unfinished runs may still spend what is left.
    Reserved,
    /// Says which cap is reached.
    UsedUp(String),
}

pub const RESERVED: &str = "unfinished runs may still spend the rest of today's dollars";

impl Poll<'_> {
    pub async fn allowance(&self) -> anyhow::Result<Allowance> {
        // In this order, a charge between the two reads counts twice, and is not missed.
        let mut reserved = Cost::default();
        for run in self.ledger.unfinished_runs_of_trigger(&self.trigger.id).await? {
            let left = run.state.budget.limit.unwrap_or_default().minus(run.state.total_spending().priced);
            reserved = reserved.plus(left);
        }
        let (runs, spent) = self.ledger.trigger_usage(&self.trigger.id, Day::at(now())).await?;
        let operators_budget = self.triggers.runs.services.budgets.run;
        Ok(allowance(&self.settings, operators_budget, runs, spent, reserved))
    }
}

fn allowance(settings: &Settings, operators_budget: Option<Cost>, runs: u32, spent: Cost, reserved: Cost) -> Allowance {
    if runs >= settings.runs_per_day {
        return Allowance::UsedUp(format!("today's cap on runs ({}) is reached", settings.runs_per_day));
    }
    let left = settings.cost_per_day.minus(spent);
    if left == Cost::default() {
        return Allowance::UsedUp(format!("today's cap on dollars ({}) is reached", settings.cost_per_day));
    }
    let budget = operators_budget.unwrap_or(left).min(left).min(settings.cost_per_run);
    if budget.plus(reserved) > left { Allowance::Reserved } else { Allowance::Budget(budget) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::intake::workflows::{Delivery, Workflow};

    #[test]
    fn the_budgets_of_all_runs_fit_in_the_days_cap() {
        let settings = Settings {
            workflow: Workflow::Auto,
            delivery: Delivery::Pr,
            runs_per_day: 3,
            cost_per_day: Cost(25),
            cost_per_run: Cost(10),
        };
        let allowed =
            |operators, runs, spent, reserved| allowance(&settings, operators, runs, Cost(spent), Cost(reserved));
        assert_eq!(allowed(None, 2, 5, 10), Allowance::Budget(Cost(10)));
        assert_eq!(allowed(None, 2, 6, 10), Allowance::Reserved);
        assert_eq!(allowed(Some(Cost(4)), 2, 6, 10), Allowance::Budget(Cost(4)));
        assert_eq!(allowed(None, 2, 22, 0), Allowance::Budget(Cost(3)));
        assert!(matches!(allowed(None, 2, 26, 0), Allowance::UsedUp(cap) if cap.contains("dollars")));
        assert!(matches!(allowed(None, 3, 0, 0), Allowance::UsedUp(cap) if cap.contains("runs")));
    }
}
