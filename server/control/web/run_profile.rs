use std::collections::BTreeMap;

use anyhow::Context;
use serde_json::value::{RawValue, to_raw_value};
use zeroshot_protocol::ids::RunId;

use super::{ApiError, AppState, RequestContext};
use crate::store::Profile;

type Fields = BTreeMap<String, Box<RawValue>>;

/// Makes an ordinary submission of it, with each part as it was written, and the graph by its author's rules.
pub async fn run_profile(
    app: &AppState,
    context: RequestContext,
    profile: Profile,
    mut submission: Fields,
) -> Result<RunId, ApiError> {
    let outer = ["runId", "connections", "githubToken", "gitCredentials", "commitIdentity", "commitCoAuthor"];
    let mut request: Fields = outer.into_iter().filter_map(|name| submission.remove_entry(name)).collect();
    let text = (|| {
        submission.insert("graph".to_owned(), RawValue::from_string(profile.graph)?);
        submission.insert("runtime".to_owned(), RawValue::from_string(profile.runtime)?);
        request.insert("submission".to_owned(), to_raw_value(&submission)?);
        serde_json::to_string(&request)
    })();
    Ok(app
        .runs
        .submit(
            context.caller,
            text.context("cannot read the stored profile")?,
            context.origin.to_string(),
            profile.edition,
        )
        .await?)
}
