//! What people and a CI do in one of Gitea's repositories.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};

use super::{Gitea, USER};
use crate::graph::patched;

pub struct Repo<'a> {
    pub gitea: &'a Gitea,
    /// `OWNER/NAME`.
    pub name: String,
}

impl Repo<'_> {
    /// Its web page.
    pub fn url(&self) -> String {
        format!("{}/{}", self.gitea.base(), self.name)
    }

    /// [`Gitea::call`] for a path below the repository, which may be empty.
    #[track_caller]
    pub fn call(&self, user: &str, method: &str, path: &str, body: Value) -> Value {
        self.gitea.call(user, method, format!("repos/{}/{path}", self.name).trim_end_matches('/'), body)
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        self.call(USER, "GET", path, Value::Null)
    }

    /// Lets a user `read`, `write` or `admin`.
    pub fn grant(&self, user: &str, right: &str) {
        self.call(USER, "PUT", &format!("collaborators/{user}"), json!({"permission": right}));
    }

    /// Protects `main` with rules such as `required_approvals`. Writers may still push to it.
    pub fn protect(&self, rules: Value) {
        self.call(
            USER,
            "POST",
            "branch_protections",
            patched(json!({"rule_name": "main", "enable_push": true}), &rules),
        );
    }

    /// Returns its number.
    pub fn open_issue(&self, user: &str, title: &str, body: &str) -> u64 {
        self.call(user, "POST", "issues", json!({"title": title, "body": body}))["number"].as_u64().unwrap()
    }

    /// Returns its ID.
    pub fn add_label(&self, name: &str) -> u64 {
        self.call(USER, "POST", "labels", json!({"name": name, "color": "#00aabb"}))["id"].as_u64().unwrap()
    }

    pub fn put_label(&self, user: &str, issue: u64, label: u64) {
        self.call(user, "POST", &format!("issues/{issue}/labels"), json!({"labels": [label]}));
    }

    /// On an issue or a pull request. Returns the comment's ID.
    pub fn comment(&self, user: &str, number: u64, body: &str) -> u64 {
        self.call(user, "POST", &format!("issues/{number}/comments"), json!({"body": body}))["id"].as_u64().unwrap()
    }

    pub fn comments(&self, number: u64) -> Vec<Value> {
        serde_json::from_value(self.get(&format!("issues/{number}/comments"))).unwrap()
    }

    /// `event` is `APPROVED`, `REQUEST_CHANGES`, `COMMENT` or `PENDING`.
    pub fn review(&self, user: &str, number: u64, event: &str, body: &str) {
        self.call(user, "POST", &format!("pulls/{number}/reviews"), json!({"event": event, "body": body}));
    }

    /// In any state, newest first.
    pub fn pulls(&self) -> Vec<Value> {
        serde_json::from_value(self.get("pulls?state=all")).unwrap()
    }

    /// `state` is `pending`, `success` or `failure`.
    pub fn set_status(&self, commit: &str, context: &str, state: &str, description: &str) {
        let status = json!({"context": context, "state": state, "description": description});
        self.call(USER, "POST", &format!("statuses/{commit}"), status);
    }

    pub fn tip(&self, branch: &str) -> String {
        self.get(&format!("git/refs/heads/{branch}"))[0]["object"]["sha"].as_str().unwrap().to_owned()
    }

    /// Commits a new file to a branch that exists. Returns the commit.
    pub fn add_file(&self, branch: &str, path: &str, text: &str) -> String {
        let file = json!({"branch": branch, "content": BASE64_STANDARD.encode(text)});
        self.call(USER, "POST", &format!("contents/{path}"), file)["commit"]["sha"].as_str().unwrap().to_owned()
    }

    pub fn file(&self, revision: &str, path: &str) -> String {
        let file = self.get(&format!("contents/{path}?ref={revision}"));
        String::from_utf8(BASE64_STANDARD.decode(file["content"].as_str().unwrap()).unwrap()).unwrap()
    }
}
