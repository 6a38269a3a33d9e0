//! Who has write access. Gitea answers that directly only to the repository's administrators.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::http::{Api, segment};
use crate::{Error, Result};

#[derive(Deserialize)]
struct User {
    id: i64,
}

#[derive(Deserialize)]
struct Permission {
    permission: String,
    user: User,
}

#[derive(Deserialize)]
struct Team {
    name: String,
    permission: String,
    units_map: Option<BTreeMap<String, String>>,
}

impl Team {
    fn writes_code(&self) -> bool {
        let code = self.units_map.as_ref().and_then(|units| units.get("repo.code"));
        matches!(self.permission.as_str(), "admin" | "owner") || code.is_some_and(|level| is_write(level))
    }
}

/// `repo` is `/repos/OWNER/NAME`. The ID is compared too, since a name can pass to another user.
pub async fn may_write(api: &Api, repo: &str, user: u64, login: &str) -> Result<bool> {
    let is_user = |found: &User| u64::try_from(found.id) == Ok(user);
    match api.find::<Permission>(&format!("{repo}/collaborators/{}/permission", segment(login))).await {
        Ok(found) => return Ok(found.is_some_and(|found| is_user(&found.user) && is_write(&found.permission))),
        Err(Error::Denied(_)) => {}
        Err(error) => return Err(error),
    }
    // Issues can be assigned to those with write access, but also to members of the repository's other teams.
    if !api.get::<Vec<User>>(&format!("{repo}/assignees")).await?.iter().any(is_user) {
        return Ok(false);
    }
    check_all_teams_write(api, repo, login).await.map(|()| true)
}

/// Otherwise a token without an administrator's rights cannot tell whether `login` has write access.
pub async fn check_all_teams_write(api: &Api, repo: &str, login: &str) -> Result<()> {
    match teams(api, repo).await?.iter().find(|team| !team.writes_code()) {
        None => Ok(()),
        Some(team) => Err(Error::Denied(format!(
            "the forge does not tell whether {login} has write access or is only in the team {}: make the token's \
             user an administrator of the repository",
            team.name
        ))),
    }
}

async fn teams(api: &Api, repo: &str) -> Result<Vec<Team>> {
    let reply = api.get_any(&format!("{repo}/teams")).await?;
    // That is the answer for a repository that belongs to a person.
    if reply.status == reqwest::StatusCode::METHOD_NOT_ALLOWED { Ok(Vec::new()) } else { reply.json() }
}

fn is_write(level: &str) -> bool {
    matches!(level, "write" | "admin" | "owner")
}
