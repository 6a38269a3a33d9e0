//! GitHub's REST API, after <https://docs.github.com/rest>.
//!
//! Checked against a client that is generated from GitHub's OpenAPI description: the paths, parameters and fields
//! that the server uses for pulls, issues, comments, reviews, permissions, commits, refs and job logs.
//! Not checked: the repository's fields, success codes, the words of errors, the limits on length, and that a
//! `head` without an owner is ignored. `/branches/NAME` is not served.

use serde_json::{Value, json};

use super::http::{Call, Reply};
use super::model::{
    Access, BOT, Comment, ISSUE, ISSUE_BODY, ISSUE_TITLE, Model, PEOPLE, Person, Place, Pull, TOKEN_OWNER,
};
use super::{REPOSITORY, Site, TOKEN, graphql, labels};
use crate::service::header;

pub fn answer(site: Site, model: &mut Model, call: &Call) -> Reply {
    if header(call.request, "user-agent").is_empty() {
        return Reply::error(403, "Please make sure your request has a User-Agent header");
    }
    if let Some(reply) = model.app.as_mut().and_then(|app| app.answer(call)) {
        return reply;
    }
    let token = header(call.request, "authorization").strip_prefix("Bearer ").unwrap_or_default();
    if !model.app.as_ref().map_or(token == TOKEN, |app| app.valid_tokens().iter().any(|valid| valid == token)) {
        return Reply::error(401, "Bad credentials");
    }
    let reply = match (call.method(), &call.path[..]) {
        ("POST", ["graphql"]) => labels::history_on_github(call).or_else(|| Some(graphql::answer(site, model, call))),
        ("GET", ["user"]) => Some(Reply::ok(user(TOKEN_OWNER))),
        (_, ["repos", "acme", "app", path @ ..]) => {
            labels::on_github(site, model, call, path).or_else(|| in_repository(site, model, call, path))
        }
        _ => None,
    };
    let mut reply = reply.unwrap_or_else(|| Reply::error(404, "Not Found"));
    reply.headers.retain(|(name, _)| *name != "x-next-page");
    reply.header("x-ratelimit-limit", 5000).header("x-ratelimit-remaining", 4000)
}

fn in_repository(site: Site, model: &mut Model, call: &Call, path: &[&str]) -> Option<Reply> {
    let number = path.get(1).and_then(|number| number.parse().ok()).unwrap_or_default();
    let pull = model.pull(number);
    let is_discussion = number == ISSUE || pull.is_some();
    let comments_in = |model: &Model, place| {
        let comments = model.comments_on(number).into_iter().filter(|comment| comment.place == place);
        call.page_of(comments.map(|found| comment(site, &found)))
    };
    Some(match (call.method(), path) {
        ("GET", []) => Reply::ok(repository(site, model)),
        ("GET", ["git", "ref", "heads", branch @ ..]) => {
            let name = format!("refs/heads/{}", branch.join("/").replace("%2F", "/"));
            Reply::ok(json!({"ref": name, "object": {"type": "commit", "sha": model.commit_of(&name)?}}))
        }
        ("GET", ["commits", name @ ..]) => match model.commit_of(&name.join("/").replace("%2F", "/")) {
            Some(commit) => Reply::ok(json!({"sha": commit})),
            None => Reply::error(422, &format!("No commit found for SHA: {}", name.join("/"))),
        },
        ("GET", ["pulls"]) => {
            // Without the owner, GitHub ignores the filter.
            let branch = call.query("head").and_then(|head| head.strip_prefix("acme:"));
            let mut found = model.search(branch, call.query("base"));
            found.retain(|pull| call.query("state") == Some("all") || pull.is_open());
            call.page_of(found.iter().map(|pull| pull_summary(site, model, pull)))
        }
        ("POST", ["pulls"]) => create(site, model, call),
        ("GET", ["pulls", _]) => Reply::ok(whole_pull(site, model, &pull?)),
        ("PATCH", ["pulls", _]) => {
            let (number, old) = (pull.as_ref()?.number, pull?);
            if let Some(refusal) = too_long(call) {
                return Some(refusal);
            }
            model.pull_mut(number).title = call.text("title").unwrap_or(&old.title).to_owned();
            model.pull_mut(number).body = call.text("body").unwrap_or(&old.body).to_owned();
            Reply::ok(whole_pull(site, model, &model.pull(number)?))
        }
        ("GET", ["pulls", _, "reviews"]) if pull.is_some() => comments_in(model, Place::Review),
        ("GET", ["pulls", _, "comments"]) if pull.is_some() => comments_in(model, Place::Inline),
        ("GET", ["issues", _, "comments"]) if is_discussion => comments_in(model, Place::Conversation),
        ("POST", ["issues", _, "comments"]) if is_discussion => match too_long(call) {
            Some(refusal) => refusal,
            None => {
                let posted = model.comment(number, Place::Conversation, TOKEN_OWNER, call.text("body")?);
                Reply::new(201, comment(site, &posted))
            }
        },
        ("GET", ["issues", _]) if is_discussion => Reply::ok(match pull {
            None => json!({
                "number": number, "state": "open", "title": ISSUE_TITLE, "body": ISSUE_BODY,
                "html_url": site.url_of(number),
            }),
            Some(pull) => json!({
                "number": number, "state": "open", "title": pull.title, "body": pull.body,
                "html_url": site.url_of(number), "pull_request": {"html_url": site.url_of(number)},
            }),
        }),
        ("GET", ["collaborators", login, "permission"]) => {
            let person = PEOPLE.into_iter().find(|person| person.login == *login && *person != BOT)?;
            let (permission, role) = match person.access {
                Access::Write => ("write", "maintain"),
                Access::Read => ("read", "triage"),
                Access::None => ("none", ""),
            };
            Reply::ok(json!({"permission": permission, "role_name": role, "user": user(person)}))
        }
        ("GET", ["actions", "jobs", id, "logs"]) => Reply::redirect_to_log(id.parse().ok()?),
        _ => return None,
    })
}

fn create(site: Site, model: &mut Model, call: &Call) -> Reply {
    let [head, base, title, body] = ["head", "base", "title", "body"].map(|field| call.text(field).unwrap_or_default());
    let branch = head.strip_prefix("acme:").unwrap_or(head);
    if let Some(refusal) = too_long(call) {
        refusal
    } else if title.trim().is_empty() || [branch, base].iter().any(|name| model.commit_of(name).is_none()) {
        invalid("title, head or base is invalid")
    } else if model.open_pull_from(branch).is_some() {
        invalid(&format!("A pull request already exists for acme:{branch}."))
    } else {
        let pull = model.open(branch, base, title, body);
        Reply::new(201, whole_pull(site, model, &pull))
    }
}

fn too_long(call: &Call) -> Option<Reply> {
    let (field, most) = [("title", 256), ("body", 65536)]
        .into_iter()
        .find(|(field, most)| call.text(field).is_some_and(|text| text.chars().count() > *most))?;
    Some(invalid(&format!("{field} is too long (maximum is {most} characters)")))
}

fn invalid(message: &str) -> Reply {
    let error = json!({"resource": "PullRequest", "code": "custom", "message": message});
    Reply::new(422, json!({"message": "Validation Failed", "errors": [error], "status": "422"}))
}

fn repository(site: Site, model: &Model) -> Value {
    json!({
        "id": 1, "name": "app", "full_name": REPOSITORY, "owner": {"id": 100, "login": "acme", "type": "Organization"}, "default_branch": "main",
        "html_url": format!("{}/{REPOSITORY}", site.base()), "allow_squash_merge": true,
        "allow_merge_commit": !model.rules.only_squash, "allow_rebase_merge": false,
    })
}

/// A pull request as lists show it.
fn pull_summary(site: Site, model: &Model, pull: &Pull) -> Value {
    let end = |branch: &str, commit: &str| {
        let label = format!("acme:{branch}");
        json!({"label": label, "ref": branch, "sha": commit, "repo": repository(site, model)})
    };
    json!({
        "id": 9000 + pull.number, "node_id": graphql::id_of(pull), "number": pull.number,
        "html_url": site.url_of(pull.number), "state": if pull.is_open() { "open" } else { "closed" },
        "title": pull.title, "body": Some(&pull.body).filter(|body| !body.is_empty()),
        "user": user(TOKEN_OWNER), "draft": false,
        "head": end(&pull.branch, &pull.head), "base": end(&pull.base, &model.tip(&pull.base)),
        "merged_at": pull.shown_merge().map(|_| "2030-01-01T00:00:00Z"),
        // Until the merge, this names a trial commit that is on no branch.
        "merge_commit_sha": pull.shown_merge().unwrap_or(&"7e57".repeat(10)),
    })
}

fn whole_pull(site: Site, model: &Model, pull: &Pull) -> Value {
    let mut whole = pull_summary(site, model, pull);
    whole["merged"] = pull.shown_merge().is_some().into();
    whole
}

fn comment(site: Site, comment: &Comment) -> Value {
    let mut shown = json!({
        "id": comment.id, "node_id": format!("C_{}", comment.id), "body": comment.body,
        "html_url": format!("{}#issuecomment-{}", site.url_of(comment.on), comment.id),
        // The association says nothing of what a person may do.
        "user": user(comment.author), "author_association": "CONTRIBUTOR",
    });
    if comment.place == Place::Review {
        shown["state"] = "COMMENTED".into();
        shown["submitted_at"] = json!(comment.created_at);
    } else {
        shown["created_at"] = json!(comment.created_at);
        shown["updated_at"] = json!(comment.updated_at);
    }
    if comment.place == Place::Inline {
        shown["pull_request_review_id"] = Value::Null;
        shown["path"] = "greeting.txt".into();
        shown["line"] = 1.into();
        shown["original_line"] = 1.into();
    }
    shown
}

pub fn user(person: Person) -> Value {
    let kind = if person == BOT { "Bot" } else { "User" };
    json!({"id": person.id, "node_id": format!("U_{}", person.id), "login": person.login, "type": kind})
}
