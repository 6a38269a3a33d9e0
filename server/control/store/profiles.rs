//! Named graphs with their runtime plans. An editor names the revision that it starts from, so that it cannot overwrite
//! someone else's change.

use uuid::Uuid;
use zeroshot_graph::Edition;

use super::{Ledger, Owner, now};

pub struct Profile {
    pub owner: Owner,
    pub name: String,
    pub is_default: bool,
    pub revision: String,
    pub saved_at: i64,
    pub runtime: String,
    pub edition: Edition,
    /// Empty in a list.
    pub graph: String,
}

/// What a save or a deletion expects to find.
#[derive(Clone, Copy)]
pub enum Expected<'a> {
    Nothing,
    Revision(&'a str),
    Anything,
}

type Columns = (String, String, i64, String, i64, String, String, String);

fn profile_from_row(row: Columns) -> anyhow::Result<Profile> {
    let (owner, name, is_default, revision, saved_at, runtime, edition, graph) = row;
    let is_default = is_default != 0;
    let edition = serde_json::from_str(&edition)?;
    Ok(Profile { owner: Owner(owner), name, is_default, revision, saved_at, runtime, edition, graph })
}

impl Ledger {
    pub async fn profiles(&self, owner: &Owner) -> anyhow::Result<Vec<Profile>> {
        let query = sqlx::query_as(
            "SELECT owner, name, is_default, revision, saved_at, runtime, edition, '' FROM profiles WHERE owner = $1
             ORDER BY lower(name), name",
        );
        query.bind(&owner.0).fetch_all(&self.readers).await?.into_iter().map(profile_from_row).collect()
    }

    pub async fn profile(&self, owner: &Owner, name: &str) -> anyhow::Result<Option<Profile>> {
        let query = sqlx::query_as(
            "SELECT owner, name, is_default, revision, saved_at, runtime, edition, graph FROM profiles
             WHERE owner = $1 AND name = $2",
        );
        query.bind(&owner.0).bind(name).fetch_optional(&self.readers).await?.map(profile_from_row).transpose()
    }

    /// Returns false if the stored profile is not as `expected`.
    pub async fn save_profile(
        &self,
        owner: &Owner,
        name: &str,
        expected: Expected<'_>,
        graph: &str,
        runtime: &str,
        edition: Edition,
    ) -> anyhow::Result<bool> {
        let query = sqlx::query(match expected {
            Expected::Revision(_) => {
                "UPDATE profiles SET revision = $3, saved_at = $4, graph = $5, runtime = $6, edition = $7
                 WHERE owner = $1 AND name = $2 AND revision = $8"
            }
            Expected::Nothing => {
                "INSERT INTO profiles (owner, name, revision, saved_at, graph, runtime, edition)
                 VALUES ($1, $2, $3, $4, $5, $6, $7)
                 ON CONFLICT DO NOTHING"
            }
            Expected::Anything => {
                "INSERT INTO profiles (owner, name, revision, saved_at, graph, runtime, edition)
                 VALUES ($1, $2, $3, $4, $5, $6, $7)
                 ON CONFLICT (owner, name)
                 DO UPDATE SET revision = $3, saved_at = $4, graph = $5, runtime = $6, edition = $7"
            }
        });
        let query =
            query.bind(&owner.0).bind(name).bind(Uuid::now_v7().to_string()).bind(now()).bind(graph).bind(runtime);
        let query = query.bind(serde_json::to_string(&edition)?);
        self.edit(if let Expected::Revision(revision) = expected { query.bind(revision) } else { query }).await
    }

    /// With a `revision`, deletes the profile only if it has that revision.
    pub async fn delete_profile(&self, owner: &Owner, name: &str, revision: Option<&str>) -> anyhow::Result<bool> {
        let query =
            sqlx::query("DELETE FROM profiles WHERE owner = $1 AND name = $2 AND revision = COALESCE($3, revision)");
        self.edit(query.bind(&owner.0).bind(name).bind(revision)).await
    }

    pub async fn set_default_profile(&self, owner: &Owner, name: Option<&str>) -> anyhow::Result<bool> {
        let query =
            sqlx::query("UPDATE profiles SET is_default = CASE WHEN name = $2 THEN 1 ELSE 0 END WHERE owner = $1");
        self.edit(query.bind(&owner.0).bind(name)).await
    }
}
