//! A work item of the project `Web App`, in the collection `acme`.

use std::time::UNIX_EPOCH;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::{Comment, Role, TOKEN, Ticket, authorization, html, time};
use crate::forge::http::{Call, Reply};
use crate::service::header;

pub fn answer(ticket: &Ticket, call: &Call) -> Option<Reply> {
    if authorization(call) != format!("Basic {}", BASE64_STANDARD.encode(format!(":{TOKEN}"))) {
        let is_suppressed = header(call.request, "x-tfs-fedauthredirect") == "Suppress";
        return Some(Reply::new(if is_suppressed { 401 } else { 203 }, "<html>Sign in</html>".into()));
    }
    let version = call.query("api-version")?;
    Some(match &call.path[..] {
        ["acme", "_apis", "wit", "workitems", "7"] => {
            let as_of = call.query("asOf").map(|time| humantime::parse_rfc3339(time).unwrap());
            let as_of = as_of.map_or(u64::MAX, |time| time.duration_since(UNIX_EPOCH).unwrap().as_secs());
            let then = ticket.versions.iter().rfind(|version| version.at <= as_of)?;
            Reply::ok(json!({"id": 7, "fields": {
                "System.TeamProject": "Web App", "System.Title": then.title, "System.Description": html(&then.body),
                "Microsoft.VSTS.TCM.ReproSteps": "<div><br></div>", "Microsoft.VSTS.Common.Priority": 2,
            }}))
        }
        ["acme", "Web%20App", "_apis", "wit", "workItems", "7", "comments"] if version.contains("-preview") => {
            let mut all = Vec::from_iter(ticket.comments.iter().map(comment));
            if call.query("order") != Some("asc") {
                all.reverse();
            }
            let token = call.query("continuationToken");
            let start = token.map_or(Some(0), |token| token.strip_prefix("a+b=")?.parse().ok())?;
            let end = all.len().min(start + call.page_size);
            let mut page = json!({"totalCount": all.len(), "count": end - start, "comments": all[start..end]});
            if end < all.len() {
                page["continuationToken"] = format!("a+b={end}").into();
            }
            Reply::ok(page)
        }
        _ => return None,
    })
}

fn identity(role: Role) -> Value {
    let kind = if role == Role::Bot { "svc" } else { "aad" };
    json!({"displayName": role.name(), "descriptor": format!("{kind}.{}", BASE64_STANDARD.encode(role.name()))})
}

fn comment(comment: &Comment) -> Value {
    let mut json = json!({
        "text": html(&comment.body), "createdBy": identity(comment.author),
        "createdDate": time(comment.created_at), "modifiedDate": time(comment.updated_at),
    });
    // An outsider cannot comment, except through somebody who can.
    if comment.author == Role::Outsider {
        json["createdBy"] = identity(Role::Writer);
        json["createdOnBehalfOf"] = identity(Role::Outsider);
    }
    json
}
