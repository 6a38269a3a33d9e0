//! An issue on GitLab, with a system note for each edit.

use serde_json::{Value, json};

use super::{Role, TOKEN, Ticket, time};
use crate::forge::http::{Call, Reply};
use crate::service::header;

pub fn answer(ticket: &Ticket, call: &Call) -> Option<Reply> {
    match header(call.request, "private-token") {
        "" => return None,
        TOKEN => {}
        _ => return Some(Reply::error(401, "401 Unauthorized")),
    }
    let role = |id: &str| Role::ALL.into_iter().find(|role| (*role as u64).to_string() == id);
    let path = match &call.path[..] {
        ["api", "v4", "users", id] => return Some(Reply::ok(json!({"bot": role(id)? == Role::Bot}))),
        ["api", "v4", "projects", "acme%2Fapp", path @ ..] => path,
        _ => return None,
    };
    Some(match path {
        ["issues", "7"] => Reply::ok(json!({
            "iid": 7, "title": ticket.current().title, "description": ticket.current().body,
            "user_notes_count": ticket.comments.len(), "updated_at": time(9000),
            "moved_to_id": ticket.moved_to.map(|_| 99),
        })),
        ["issues", "7", "notes"] => {
            let mut notes = notes(ticket);
            if call.query("sort") != Some("asc") {
                notes.reverse();
            }
            call.page_of(notes)
        }
        ["members", "all", _] if ticket.hides_rights => Reply::error(403, "403 Forbidden"),
        ["members", "all", id] => {
            let level = if role(id)? == Role::Outsider { 20 } else { 30 };
            Reply::ok(json!({"id": role(id)? as u64, "state": "active", "access_level": level}))
        }
        _ => return None,
    })
}

fn notes(ticket: &Ticket) -> Vec<Value> {
    let note = |author: Role, body: &str, [created_at, updated_at]: [u64; 2], system: bool, internal: bool| {
        json!({
            "author": {"id": author as u64, "username": author.name()}, "body": body, "system": system,
            "internal": internal, "created_at": time(created_at), "updated_at": time(updated_at),
        })
    };
    let mut notes = vec![note(Role::Writer, "assigned to @writer", [9000; 2], true, false)];
    for (old, new) in ticket.edits() {
        if old.title != new.title {
            let body = format!("changed title from **{{-{}-}}** to **{{+{}+}}**", old.title, new.title);
            notes.push(note(Role::Outsider, &body, [new.at; 2], true, false));
        }
        if old.body != new.body {
            notes.push(note(Role::Outsider, "changed the description", [new.at; 2], true, false));
        }
    }
    for it in &ticket.comments {
        notes.push(note(it.author, &it.body, [it.created_at, it.updated_at], false, it.is_restricted));
    }
    notes.sort_by_key(|note| note["created_at"].to_string());
    notes
}
