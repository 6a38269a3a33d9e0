//! An issue on GitHub Enterprise Server, with its history in GraphQL.

use serde_json::{Value, json};

use super::{Role, TOKEN, Ticket, authorization, time};
use crate::forge::http::{Call, Reply};
use crate::service::header;

pub fn answer(ticket: &Ticket, call: &Call) -> Option<Reply> {
    match authorization(call) {
        "" => return None,
        given if given != format!("Bearer {TOKEN}") => return Some(Reply::error(401, "Bad credentials")),
        _ => {}
    }
    let path = match &call.path[..] {
        ["api", "graphql"] => return Some(Reply::ok(history(ticket, call.text("query")?))),
        ["api", "v3", "repos", "acme", "app", path @ ..] => path,
        _ => return None,
    };
    let now = ticket.current();
    let page = if ticket.head_repository.is_some() { "pull" } else { "issues" };
    let url = format!("https://{}/{}/{page}/7", header(call.request, "host"), ticket.moved_to.unwrap_or("acme/app"));
    let mut issue = json!({
        "number": 7, "state": "open", "html_url": url, "title": now.title, "body": now.body,
        "comments": ticket.comments.len(), "updated_at": time(9000),
    });
    Some(match path {
        ["issues", "7"] => {
            if ticket.head_repository.is_some() {
                issue["pull_request"] = json!({"html_url": url});
            }
            Reply::ok(issue)
        }
        ["pulls", "7"] => {
            let side = |branch, name| json!({"ref": branch, "sha": "a".repeat(40), "repo": {"full_name": name}});
            issue["head"] = side("topic", ticket.head_repository?);
            issue["base"] = side("main", "acme/app");
            Reply::ok(issue)
        }
        ["issues", "7", "comments"] => call.page_of(ticket.comments.iter().map(|comment| {
            let (created, updated) = (time(comment.created_at), time(comment.updated_at));
            json!({"user": user(comment.author), "body": comment.body, "created_at": created, "updated_at": updated})
        })),
        ["collaborators", _, "permission"] if ticket.hides_rights => {
            Reply::error(403, "Must have push access to view collaborator permission.")
        }
        ["collaborators", login, "permission"] => {
            let role = Role::ALL.into_iter().find(|role| role.name() == *login)?;
            Reply::ok(json!({"permission": if role == Role::Outsider { "read" } else { "write" }, "user": user(role)}))
        }
        _ => return None,
    })
}

fn user(role: Role) -> Value {
    json!({"id": role as u64, "login": role.name(), "type": if role == Role::Bot { "Bot" } else { "User" }})
}

fn history(ticket: &Ticket, query: &str) -> Value {
    if !query.contains(if ticket.head_repository.is_some() { "task: pullRequest(" } else { "task: issue(" }) {
        return json!({"data": null, "errors": [{"type": "NOT_FOUND", "message": "Could not resolve the number."}]});
    }
    let mut bodies = Vec::from_iter(ticket.edits().filter(|(old, new)| old.body != new.body).map(|(_, new)| new).rev());
    let last_edited_at = bodies.first().map(|version| time(version.at));
    if !bodies.is_empty() {
        bodies.push(&ticket.versions[0]);
    }
    let edits = bodies.iter().enumerate().map(|(age, version)| {
        let deleted_at = (ticket.has_lost_history && age > 0).then(|| time(9000));
        let diff = if deleted_at.is_some() { "deleted" } else { &version.body };
        json!({"editedAt": time(version.at), "deletedAt": deleted_at, "diff": diff})
    });
    let renamings = ticket.edits().filter(|(old, new)| old.title != new.title);
    let renamings = renamings.map(|(old, new)| json!({"createdAt": time(new.at), "previousTitle": old.title}));
    json!({"data": {"repository": {"task": {
        "lastEditedAt": last_edited_at,
        "userContentEdits": {"nodes": Vec::from_iter(edits)},
        "timelineItems": {"pageInfo": {"hasPreviousPage": false}, "nodes": Vec::from_iter(renamings)},
    }}}})
}
