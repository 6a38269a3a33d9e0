//! An issue in version 2 of Jira's API. Data Center is served below `/jira`, and names users instead of accounts.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::{Comment, EMAIL, Product, Role, TOKEN, Ticket, authorization, html};
use crate::forge::http::{Call, Reply};

pub fn answer(product: Product, ticket: &Ticket, call: &Call) -> Option<Reply> {
    let is_cloud = product == Product::JiraCloud;
    let (path, wanted) = if is_cloud {
        (&call.path[..], format!("Basic {}", BASE64_STANDARD.encode(format!("{EMAIL}:{TOKEN}"))))
    } else {
        (call.path.strip_prefix(&["jira"])?, format!("Bearer {TOKEN}"))
    };
    match authorization(call) {
        "" => return None,
        given if given != wanted => return Some(error(401, "Client must be authenticated to access this resource.")),
        _ => {}
    }
    let expands = |name| call.query("expand").is_some_and(|names| names.split(',').any(|given| given == name));
    Some(match path.strip_prefix(&["rest", "api", "2"])? {
        ["issue", "APP-7"] => {
            let now = ticket.current();
            let mut issue = json!({"key": "APP-7", "fields": {"summary": now.title, "description": now.body}});
            if expands("renderedFields") {
                issue["renderedFields"] = json!({"summary": null, "description": html(&now.body)});
            }
            if expands("changelog") {
                issue["changelog"] = changelog(is_cloud, ticket);
            }
            Reply::ok(issue)
        }
        ["issue", "APP-7", "comment"] => {
            let start = call.query("startAt").map_or(0, |start| start.parse().unwrap());
            let page = ticket.comments.iter().skip(start).take(call.page_size);
            let page = Vec::from_iter(page.map(|found| comment(is_cloud, found, expands("renderedBody"))));
            let total = ticket.comments.len();
            Reply::ok(json!({"startAt": start, "maxResults": call.page_size, "total": total, "comments": page}))
        }
        ["user", "assignable", "search"] if ticket.hides_rights => error(403, "You may not browse users."),
        ["user", "assignable", "search"] if call.query("issueKey") == Some("APP-7") => {
            // Data Center has no accounts for apps.
            let assignable = if is_cloud { &[Role::Writer, Role::Bot][..] } else { &[Role::Writer] };
            let wanted = call.query(if is_cloud { "accountId" } else { "username" })?;
            let is_found =
                |role: &&Role| if is_cloud { account(**role) == wanted } else { role.name().starts_with(wanted) };
            Reply::ok(assignable.iter().filter(is_found).map(|role| user(is_cloud, *role)).collect())
        }
        _ => error(404, "Issue does not exist or you do not have permission to see it."),
    })
}

fn error(status: u16, message: &str) -> Reply {
    Reply::new(status, json!({"errorMessages": [message], "errors": {}}))
}

fn time(seconds: u64) -> String {
    super::time(seconds).replace('Z', ".000+0000")
}

fn account(role: Role) -> String {
    format!("5570:{}", role as u64)
}

/// A customer can have an ordinary Atlassian account.
fn user(is_cloud: bool, role: Role) -> Value {
    if is_cloud {
        let kind = if role == Role::Bot { "app" } else { "atlassian" };
        json!({"accountId": account(role), "accountType": kind, "displayName": role.name()})
    } else {
        json!({"name": role.name(), "key": format!("JIRAUSER{}", role as u64), "displayName": role.name()})
    }
}

fn comment(is_cloud: bool, comment: &Comment, is_rendered: bool) -> Value {
    let mut json = json!({
        "author": user(is_cloud, comment.author), "body": comment.body,
        "created": time(comment.created_at), "updated": time(comment.updated_at),
    });
    if is_rendered {
        json["renderedBody"] = html(&comment.body).into();
    }
    if comment.is_restricted {
        json["visibility"] = json!({"type": "role", "value": "Administrators"});
    }
    json
}

fn changelog(is_cloud: bool, ticket: &Ticket) -> Value {
    let changes = ticket.edits().map(|(old, new)| {
        let fields = [("summary", &old.title, &new.title), ("description", &old.body, &new.body)];
        let changed = fields.into_iter().filter(|(_, from, to)| from != to);
        let items = changed.map(|(field, from, to)| json!({"field": field, "fromString": from, "toString": to}));
        json!({"created": time(new.at), "items": Vec::from_iter(items)})
    });
    let mut histories = Vec::from_iter(changes);
    let total = histories.len();
    if ticket.has_lost_history {
        histories.drain(..total - 1);
    }
    if is_cloud {
        histories.reverse();
    }
    json!({"startAt": 0, "maxResults": histories.len(), "total": total, "histories": histories})
}
