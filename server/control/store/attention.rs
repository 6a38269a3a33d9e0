//! The runs that wait for a person.

use zeroshot_protocol::ids::RunId;

use super::{Ledger, Owner, StoredRun, runs_where};

impl Ledger {
    /// Those of `owner` or of everyone, the longest wait first, and how many there are in all.
    pub async fn runs_that_need_a_person(
        &self,
        owner: Option<&Owner>,
        limit: usize,
    ) -> anyhow::Result<(Vec<StoredRun>, i64)> {
        let owner = owner.map_or("", Owner::as_str);
        let query = runs_where!("needs_person_since > 0 AND ($1 = '' OR owner = $1)", "needs_person_since LIMIT $2");
        let runs = self.list(query.bind(owner).bind(i64::try_from(limit)?)).await?;
        let query =
            sqlx::query_scalar("SELECT COUNT(*) FROM runs WHERE needs_person_since > 0 AND ($1 = '' OR owner = $1)");
        Ok((runs, query.bind(owner).fetch_one(&self.readers).await?))
    }

    pub async fn runs_that_wait_for_a_budget(&self, owner: &Owner) -> anyhow::Result<Vec<RunId>> {
        let query =
            sqlx::query_scalar("SELECT id FROM runs WHERE waiting_for <> '' AND waiting_for = 'budget' AND owner = $1");
        let ids: Vec<String> = query.bind(owner.as_str()).fetch_all(&self.readers).await?;
        ids.iter().map(|id| Ok(id.parse()?)).collect()
    }

    /// The runs with an open question whose IDs are above `after`, in order. With `by_chain`, their chains' IDs count.
    pub async fn runs_with_a_question(
        &self,
        after: Option<RunId>,
        by_chain: bool,
        limit: usize,
    ) -> anyhow::Result<Vec<StoredRun>> {
        // The first condition lets SQLite use the index of waits.
        let query = runs_where!(
            "waiting_for <> '' AND waiting_for = 'question' AND CASE WHEN $2 = 1 THEN chain ELSE id END > $1",
            "CASE WHEN $2 = 1 THEN chain ELSE id END LIMIT $3"
        );
        let after = after.map(String::from).unwrap_or_default();
        self.list(query.bind(after).bind(i64::from(by_chain)).bind(i64::try_from(limit)?)).await
    }
}
