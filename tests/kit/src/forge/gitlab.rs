//! GitLab's REST API, after <https://docs.gitlab.com/api/rest/>.
//!
//! Checked against that documentation: the paths, parameters and fields that the server uses for merge requests,
//! notes, discussions and a pipeline's jobs, and a merge's 405 and 409.
//! Checked against its source: a user's `bot`, a required squash, and the notes of a push and of a draft.
//! Not checked: projects, members, traces, the answers to a refused creation, the title's limit and quick
//! actions. Commits, reviewers and merge trains are not served.

use serde_json::{Value, json};

use super::http::{Call, Reply};
use super::model::{
    Access, BOT, Check, Ci, Comment, ISSUE, ISSUE_BODY, ISSUE_TITLE, MergeBlocker, Model, PEOPLE, Person, Place, Pull,
    TOKEN_OWNER, WRITER,
};
use super::{REPOSITORY, Site, TOKEN, labels};
use crate::service::header;

const PROJECT: u64 = 42;

pub fn answer(site: Site, model: &mut Model, call: &Call) -> Reply {
    let bearer = header(call.request, "authorization").strip_prefix("Bearer ");
    if bearer.unwrap_or(header(call.request, "private-token")) != TOKEN {
        return Reply::error(401, "401 Unauthorized");
    }
    let reply = match (call.method(), &call.path[..]) {
        ("GET", ["user"]) => Some(Reply::ok(user(TOKEN_OWNER))),
        ("GET", ["users", id]) => PEOPLE.into_iter().find(|person| person.id.to_string() == *id).map(|person| {
            let mut profile = user(person);
            profile["bot"] = (person == BOT).into();
            Reply::ok(profile)
        }),
        (_, ["projects", "acme%2Fapp" | "42", path @ ..]) => {
            labels::on_gitlab(site, model, call, path).or_else(|| in_project(site, model, call, path))
        }
        _ => None,
    };
    reply.unwrap_or_else(|| Reply::error(404, "404 Not found"))
}

fn in_project(site: Site, model: &mut Model, call: &Call, path: &[&str]) -> Option<Reply> {
    let number = path.get(1).and_then(|number| number.parse().ok()).unwrap_or_default();
    let exists = match path.first() {
        Some(&"issues") => number == ISSUE,
        _ => model.pull(number).is_some(),
    };
    Some(match (call.method(), path) {
        ("GET", []) => Reply::ok(json!({
            "id": PROJECT, "path_with_namespace": REPOSITORY, "default_branch": "main",
            "web_url": format!("{}/{REPOSITORY}", site.base()),
            "merge_method": if model.rules.up_to_date { "rebase_merge" } else { "merge" },
            "squash_option": if model.rules.only_squash { "always" } else { "default_off" },
            "only_allow_merge_if_pipeline_succeeds": !model.rules.no_required_checks,
            "allow_merge_on_skipped_pipeline": null, "merge_trains_enabled": false,
            "only_allow_merge_if_all_discussions_are_resolved": model.rules.resolved_threads,
        })),
        ("GET", ["repository", "branches", branch]) => {
            let name = branch.replace("%2F", "/");
            Reply::ok(json!({"name": name, "commit": {"id": model.commit_of(&name)?}}))
        }
        ("GET", ["merge_requests"]) => {
            let mut found = model.search(call.query("source_branch"), call.query("target_branch"));
            found.retain(|pull| call.query("state").is_none_or(|wanted| ["all", state(pull)].contains(&wanted)));
            call.page_of(found.iter().map(|pull| summary(site, model, pull)))
        }
        ("POST", ["merge_requests"]) => create(site, model, call),
        ("GET", ["merge_requests", _]) => {
            let pull = model.poll(number)?;
            Reply::ok(whole(site, model, &pull))
        }
        ("PUT", ["merge_requests", _]) if exists => {
            if let Some(refusal) = too_long(call) {
                return Some(refusal);
            }
            if let Some(title) = call.text("title") {
                model.pull_mut(number).set_title(title);
            }
            if let Some(description) = call.text("description") {
                model.pull_mut(number).body = run_quick_actions(model, description);
            }
            Reply::ok(whole(site, model, &model.pull(number)?))
        }
        ("PUT", ["merge_requests", _, "merge"]) => merge(site, model, call, &model.pull(number)?),
        ("GET", ["merge_requests", _, "discussions"]) if exists => {
            call.page_of(notes(model, number).into_iter().map(|note| {
                let id = format!("{:040}", note["id"].as_u64().unwrap());
                json!({"id": id, "individual_note": true, "notes": [note]})
            }))
        }
        ("GET", ["merge_requests" | "issues", _, "notes"]) if exists => {
            let mut notes = notes(model, number);
            if call.query("sort") != Some("asc") {
                notes.reverse();
            }
            call.page_of(notes)
        }
        ("POST", ["merge_requests" | "issues", _, "notes"]) if exists => {
            let body = run_quick_actions(model, call.text("body")?);
            Reply::new(201, note(&model.comment(number, Place::Conversation, TOKEN_OWNER, &body)))
        }
        ("GET", ["issues", _]) if exists => Reply::ok(json!({
            "iid": ISSUE, "project_id": PROJECT, "state": "opened", "title": ISSUE_TITLE,
            "description": ISSUE_BODY, "web_url": site.url_of(ISSUE),
        })),
        ("GET", ["members", "all", id]) => {
            let person = PEOPLE.into_iter().find(|person| person.id.to_string() == *id)?;
            let mut member = user(person);
            member["access_level"] = match person.access {
                Access::Write => 30.into(),
                Access::Read => 20.into(),
                Access::None => return None,
            };
            Reply::ok(member)
        }
        ("GET", ["merge_requests", _, "pipelines"]) if exists => {
            call.page_of(model.heads().iter().rev().filter_map(|head| pipeline(site, model, head)))
        }
        ("GET", ["pipelines"]) => call.page_of(model.has_ci_history.then(|| json!({"id": 1, "status": "success"}))),
        ("GET", ["pipelines", _, "jobs"]) => {
            let mut jobs: Vec<_> =
                model.checks(model.commit_of_job(number)?).iter().map(|check| job(site, model, check)).collect();
            let scope = call.query("scope[]").or(call.query("scope"));
            jobs.retain(|job| scope.is_none_or(|scope| job["status"] == scope));
            call.page_of(jobs.into_iter().rev())
        }
        ("GET", ["pipelines", _, "bridges"]) => call.page_of([]),
        ("GET", ["jobs", _, "trace"]) => Reply::redirect_to_log(number),
        _ => return None,
    })
}

fn create(site: Site, model: &mut Model, call: &Call) -> Reply {
    let [branch, base, title, description] =
        ["source_branch", "target_branch", "title", "description"].map(|field| call.text(field).unwrap_or_default());
    if let Some(refusal) = too_long(call) {
        refusal
    } else if title.trim().is_empty() || [branch, base].iter().any(|name| model.commit_of(name).is_none()) {
        Reply::error(400, "title, source_branch or target_branch is invalid")
    } else if let Some(number) = model.open_pull_from(branch) {
        let message = format!("Another open merge request already exists for this source branch: !{number}");
        Reply::new(409, json!({"message": [message]}))
    } else {
        let description = run_quick_actions(model, description);
        let pull = model.open(branch, base, title, &description);
        Reply::new(201, whole(site, model, &pull))
    }
}

fn too_long(call: &Call) -> Option<Reply> {
    let refusal = json!({"message": {"title": ["is too long (maximum is 255 characters)"]}});
    (call.text("title")?.chars().count() > 255).then(|| Reply::new(400, refusal))
}

fn merge(site: Site, model: &mut Model, call: &Call, pull: &Pull) -> Reply {
    if pull.merge_commit.is_some() || merge_status(model, pull) != "mergeable" {
        Reply::error(405, "405 Method Not Allowed")
    } else if call.text("sha") != Some(&pull.head) {
        // GitLab lets the head be left out, but then it merges what nobody has reviewed.
        Reply::error(409, "SHA does not match HEAD of source branch")
    } else if model.rules.only_squash && call.body["squash"] != true {
        Reply::error(422, "This project requires squashing commits when merge requests are accepted")
    } else {
        let pull = model.merge(pull.number);
        Reply::ok(whole(site, model, &pull))
    }
}

/// Records the commands in `text`, and returns what GitLab would keep of it.
fn run_quick_actions(model: &mut Model, text: &str) -> String {
    let text = text.replace('\r', "");
    let (commands, kept): (Vec<_>, Vec<_>) = text.lines().partition(|line| line.starts_with('/'));
    model.quick_actions.extend(commands.into_iter().map(str::to_owned));
    kept.join("\n").trim_end().to_owned()
}

fn state(pull: &Pull) -> &'static str {
    pull.shown_merge().map_or(if pull.is_closed { "closed" } else { "opened" }, |_| "merged")
}

fn merge_status(model: &Model, pull: &Pull) -> &'static str {
    match model.merge_blocker(pull) {
        _ if !pull.is_open() => "not_open",
        _ if pull.is_draft() => "draft_status",
        Some(MergeBlocker::NotComputed) => "checking",
        Some(MergeBlocker::Conflict) => "conflict",
        Some(MergeBlocker::Behind) => "need_rebase",
        Some(MergeBlocker::TestAwaited) if model.ci == Ci::Running => "ci_still_running",
        Some(MergeBlocker::TestAwaited | MergeBlocker::TestFailed) => "ci_must_pass",
        Some(MergeBlocker::Approval) => "not_approved",
        Some(MergeBlocker::Threads) => "discussions_not_resolved",
        Some(MergeBlocker::Restricted) => "merge_request_blocked",
        None => "mergeable",
    }
}

/// A merge request as lists show it.
fn summary(site: Site, model: &Model, pull: &Pull) -> Value {
    let status = merge_status(model, pull);
    json!({
        "id": 9000 + pull.number, "iid": pull.number, "web_url": site.url_of(pull.number),
        "project_id": PROJECT, "source_project_id": PROJECT, "target_project_id": PROJECT,
        "title": pull.title, "description": Some(&pull.body).filter(|body| !body.is_empty()),
        "state": state(pull), "draft": pull.is_draft(), "author": user(TOKEN_OWNER),
        "source_branch": pull.branch, "target_branch": pull.base, "sha": pull.head,
        "detailed_merge_status": status, "has_conflicts": status == "conflict",
        "merge_commit_sha": pull.shown_merge(), "squash_commit_sha": null, "squash": false,
        "merge_when_pipeline_succeeds": false, "blocking_discussions_resolved": true,
    })
}

fn whole(site: Site, model: &Model, pull: &Pull) -> Value {
    let mut whole = summary(site, model, pull);
    whole["merge_error"] = Value::Null;
    whole["diff_refs"] = json!({
        "base_sha": model.git(&["merge-base", &pull.base, &pull.head]),
        "start_sha": model.tip(&pull.base), "head_sha": pull.head,
    });
    whole["head_pipeline"] = pipeline(site, model, &pull.head).into();
    whole
}

/// The job `test` gives its pipeline its ID and, unless it is allowed to fail, its status.
fn pipeline(site: Site, model: &Model, commit: &str) -> Option<Value> {
    let test = model.checks(commit).into_iter().find(|check| check.name == "test")?;
    let status = if model.skips_ci(commit) {
        "skipped"
    } else if may_fail(model, &test) {
        "success"
    } else {
        status(model, &test)
    };
    Some(json!({
        "id": test.id, "project_id": PROJECT, "sha": commit, "ref": model.pulls[0].branch, "source": "push",
        "status": status, "web_url": format!("{}/{REPOSITORY}/-/pipelines/{}", site.base(), test.id),
    }))
}

fn may_fail(model: &Model, check: &Check) -> bool {
    !check.is_required && !model.rules.no_required_checks
}

fn status(model: &Model, check: &Check) -> &'static str {
    match (check.passed, model.ci) {
        (Some(true), _) => "success",
        (Some(false), _) | (None, Ci::Held) => "failed",
        (None, Ci::Superseded) => "canceled",
        (None, _) => "running",
    }
}

fn job(site: Site, model: &Model, check: &Check) -> Value {
    let status = status(model, check);
    let reason = if model.ci == Ci::Held { "ci_quota_exceeded" } else { "script_failure" };
    json!({
        "id": check.id, "name": check.name, "stage": "test", "status": status,
        "allow_failure": may_fail(model, check), "failure_reason": (status == "failed").then_some(reason),
        "web_url": format!("{}/{REPOSITORY}/-/jobs/{}", site.base(), check.id),
    })
}

/// GitLab's own notes of events, in the name of whoever caused them, and then the comments.
fn notes(model: &Model, number: u64) -> Vec<Value> {
    let mut events = vec!["changed the description".to_owned()];
    events.extend(model.pull(number).into_iter().flat_map(|pull| pull.system_notes));
    let events = (1..).zip(events).map(|(id, body)| {
        json!({
            "id": id, "type": null, "body": body, "author": user(WRITER), "system": true,
            "created_at": "2020-01-01T00:00:00Z", "updated_at": "2020-01-01T00:00:00Z", "resolvable": false,
        })
    });
    events.chain(model.comments_on(number).iter().map(note)).collect()
}

fn note(comment: &Comment) -> Value {
    let mut note = json!({
        "id": comment.id, "type": null, "body": comment.body, "author": user(comment.author), "system": false,
        "created_at": comment.created_at, "updated_at": comment.updated_at, "resolvable": false,
        "noteable_iid": comment.on, "internal": false,
    });
    if comment.place == Place::Inline {
        note["type"] = "DiffNote".into();
        note["position"] = json!({
            "position_type": "text", "old_path": "greeting.txt", "new_path": "greeting.txt",
            "old_line": null, "new_line": 1,
        });
    }
    note
}

pub fn user(person: Person) -> Value {
    json!({"id": person.id, "username": person.login, "name": person.login, "state": "active"})
}
