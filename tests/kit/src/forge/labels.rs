//! What triggers ask of GitHub and GitLab: recent issues, label events, and edits of comments.
//!
//! Checked against documentation: the paths and fields of both forges' label events. Not checked: the rest.

use serde_json::{Value, json};

use super::graphql::Query;
use super::http::{Call, Reply};
use super::model::{ISSUE, Model, Person};
use super::{Site, github, gitlab};

#[derive(Clone)]
pub struct LabelEvent {
    label: String,
    is_added: bool,
    by: Person,
    at: String,
}

impl Model {
    /// If the issue has the label, it is first taken off.
    pub fn put_label(&mut self, by: Person, label: &str) {
        let changes: &[bool] = if self.labels().contains(&label) { &[false, true] } else { &[true] };
        for &is_added in changes {
            let at = self.now();
            self.label_events.push(LabelEvent { label: label.to_owned(), is_added, by, at });
        }
    }

    fn labels(&self) -> Vec<&str> {
        let mut labels = Vec::new();
        for event in &self.label_events {
            labels.retain(|label| *label != event.label);
            labels.extend(event.is_added.then_some(event.label.as_str()));
        }
        labels
    }

    /// Times in one format compare as texts.
    fn has_changed_since(&self, number: u64, since: &str) -> bool {
        let is_labeled = number == ISSUE && self.label_events.iter().any(|event| *event.at >= *since);
        is_labeled || self.comments_on(number).iter().any(|comment| *comment.updated_at >= *since)
    }

    fn changed_pulls(&self, since: &str) -> impl Iterator<Item = u64> {
        self.pulls.iter().map(|pull| pull.number).filter(move |number| self.has_changed_since(*number, since))
    }

    fn edit_by_id(&mut self, id: &str, call: &Call) -> Option<Reply> {
        let comment = self.comments.iter().find(|comment| comment.id.to_string() == id)?.clone();
        self.edit(&comment, call.text("body")?);
        Some(Reply::ok(json!({"id": comment.id, "body": call.text("body")})))
    }
}

/// `path` is below the repository.
pub fn on_github(site: Site, model: &mut Model, call: &Call, path: &[&str]) -> Option<Reply> {
    Some(match (call.method(), path) {
        ("GET", ["issues"]) => {
            let since = call.query("since")?;
            let labels = Vec::from_iter(model.labels().into_iter().map(|name| json!({"name": name})));
            let issue = json!({"number": ISSUE, "state": "open", "html_url": site.url_of(ISSUE), "labels": labels});
            let pulls = model.changed_pulls(since).map(|number| {
                let url = site.url_of(number);
                json!({"number": number, "state": "open", "html_url": url, "labels": [], "pull_request": {"html_url": url}})
            });
            call.page_of(pulls.chain(model.has_changed_since(ISSUE, since).then_some(issue)))
        }
        ("GET", ["issues", _, "events"]) => call.page_of((1..).zip(&model.label_events).map(|(id, event)| {
            json!({
                "id": id, "event": if event.is_added { "labeled" } else { "unlabeled" }, "actor": github::user(event.by),
                "created_at": event.at, "label": {"name": event.label, "color": "00aabb"},
            })
        })),
        ("PATCH", ["issues", "comments", id]) => model.edit_by_id(id, call)?,
        _ => return None,
    })
}

/// The issue has never been edited.
pub fn history_on_github(call: &Call) -> Option<Reply> {
    let task = json!({
        "lastEditedAt": Value::Null, "userContentEdits": {"nodes": []},
        "timelineItems": {"pageInfo": {"hasPreviousPage": false}, "nodes": []},
    });
    Query(call).names("userContentEdits").then(|| Reply::ok(json!({"data": {"repository": {"task": task}}})))
}

/// `path` is below the project.
pub fn on_gitlab(site: Site, model: &mut Model, call: &Call, path: &[&str]) -> Option<Reply> {
    let listed = |iid, labels| json!({"iid": iid, "state": "opened", "web_url": site.url_of(iid), "labels": labels});
    Some(match (call.method(), path) {
        ("GET", ["issues"]) => {
            let has_changed = model.has_changed_since(ISSUE, call.query("updated_after")?);
            call.page_of(has_changed.then(|| listed(ISSUE, json!(model.labels()))))
        }
        ("GET", ["merge_requests"]) => {
            call.page_of(model.changed_pulls(call.query("updated_after")?).map(|number| listed(number, json!([]))))
        }
        ("GET", ["issues", _, "resource_label_events"]) => {
            call.page_of((1..).zip(&model.label_events).map(|(id, event)| {
                json!({
                    "id": id, "action": if event.is_added { "add" } else { "remove" }, "user": gitlab::user(event.by),
                    "created_at": event.at, "resource_type": "Issue", "label": {"id": 73, "name": event.label},
                })
            }))
        }
        ("PUT", ["issues" | "merge_requests", _, "notes", id]) => model.edit_by_id(id, call)?,
        _ => return None,
    })
}
