//! GitHub's GraphQL API, after <https://docs.github.com/graphql/reference>.
//!
//! A query is not parsed. The answer is the whole object at the top-level field that the query names,
//! less the fields that it names nowhere. The server's one alias is served as if it were a field.
//!
//! Checked against GitHub's schema: `baseRefName`. That check does not cover the other fields, the mutations, or the
//! types and words of errors.

use serde_json::{Value, json};

use super::http::{Call, Reply};
use super::model::{ISSUE, ISSUE_BODY, ISSUE_TITLE, MergeBlocker, Model, Pull, TOKEN_OWNER};
use super::{REPOSITORY, Site, check_runs};

const MUTATIONS: [&str; 4] =
    ["mergePullRequest", "updatePullRequestBranch", "enqueuePullRequest", "dequeuePullRequest"];

/// An error's `type` and `message`.
type Error = (&'static str, String);

pub struct Query<'a>(pub &'a Call<'a>);

impl Query<'_> {
    fn text(&self) -> &str {
        self.0.text("query").unwrap_or_default()
    }

    pub fn names(&self, word: &str) -> bool {
        let text = self.text();
        text.match_indices(word).any(|(start, _)| {
            let (before, after) = (text[..start].chars().next_back(), text[start + word.len()..].chars().next());
            before.is_none_or(is_punctuation) && after.is_none_or(is_punctuation)
        })
    }

    /// An argument's value, whether it is written out, a variable, or part of the variable `input`.
    fn argument(&self, name: &str) -> Value {
        let (text, variables) = (self.text(), &self.0.body["variables"]);
        let label = format!("{name}:");
        let mut uses = text.match_indices(&label).filter(|(at, _)| text[..*at].ends_with([' ', '(', '{', ',']));
        let Some((at, _)) = uses.next() else { return variables["input"][name].clone() };
        let value = text[at + label.len()..].trim_start().split([' ', ',', ')', '}', '\n']).next().unwrap();
        match value.strip_prefix('$') {
            Some(variable) => variables[variable].clone(),
            None => serde_json::from_str(value).unwrap_or_else(|_| value.into()),
        }
    }

    fn select(&self, value: &mut Value) {
        match value {
            Value::Object(fields) => {
                fields.retain(|name, _| self.names(name));
                fields.values_mut().for_each(|field| self.select(field));
            }
            Value::Array(items) => items.iter_mut().for_each(|item| self.select(item)),
            _ => {}
        }
    }

    fn page_of(&self, nodes: &[Value]) -> Value {
        let start = self.argument("after").as_str().map_or(0, |cursor| cursor.parse().unwrap());
        let end = nodes.len().min(start + self.0.page_size);
        let page = json!({"hasNextPage": end < nodes.len(), "endCursor": end.to_string()});
        json!({"nodes": nodes[start..end], "totalCount": nodes.len(), "pageInfo": page})
    }
}

fn is_punctuation(c: char) -> bool {
    !c.is_alphanumeric() && c != '_'
}

pub fn id_of(pull: &Pull) -> String {
    format!("PR_{}", pull.number)
}

pub fn answer(site: Site, model: &mut Model, call: &Call) -> Reply {
    let query = Query(call);
    let (field, result) = match MUTATIONS.into_iter().find(|mutation| query.names(mutation)) {
        Some(mutation) => (mutation, mutate(site, model, &query, mutation)),
        None if query.names("repository") => ("repository", repository(site, model, &query)),
        None => ("viewer", Ok(viewer())),
    };
    Reply::ok(match result {
        Ok(value) => {
            let mut data = json!({"viewer": viewer(), field: value});
            query.select(&mut data);
            let errors = refused_fields(model, &query);
            if errors.is_empty() { json!({"data": data}) } else { json!({"data": data, "errors": errors}) }
        }
        Err((kind, message)) => {
            json!({"data": {field: null}, "errors": [{"type": kind, "path": [field], "message": message}]})
        }
    })
}

/// The errors that come with the parts of an answer that are null.
fn refused_fields(model: &Model, query: &Query) -> Vec<Value> {
    let mut paths = Vec::new();
    if query.names("baseRef") && model.refuses_rules {
        paths.push(json!(["repository", "pullRequest", "baseRef", "rules"]));
    }
    if query.names("closingIssuesReferences") {
        paths.push(json!(["repository", "pullRequest", "closingIssuesReferences", "nodes", 0]));
    }
    paths.iter().map(|path| json!({"type": "FORBIDDEN", "path": path, "message": "Resource not accessible"})).collect()
}

fn viewer() -> Value {
    json!({"id": format!("U_{}", TOKEN_OWNER.id), "databaseId": TOKEN_OWNER.id, "login": TOKEN_OWNER.login})
}

fn not_found(what: &str) -> Error {
    ("NOT_FOUND", format!("Could not resolve to a {what}."))
}

fn mutate(site: Site, model: &mut Model, query: &Query, mutation: &str) -> Result<Value, Error> {
    let id = query.argument(if mutation == "dequeuePullRequest" { "id" } else { "pullRequestId" });
    let pull = model.pulls.iter().find(|pull| id == id_of(pull)).ok_or_else(|| not_found("node"))?.clone();
    let refuse = |message: &str| Err(("UNPROCESSABLE", message.to_owned()));
    let (expected_head, method) = (query.argument("expectedHeadOid"), query.argument("mergeMethod"));
    let allowed_method = if model.rules.only_squash { "SQUASH" } else { "MERGE" };
    let is_mergeable = !pull.is_closed && pull.merge_commit.is_none() && model.merge_blocker(&pull).is_none();
    match mutation {
        "dequeuePullRequest" if !pull.is_queued => return refuse("Pull request is not in the merge queue"),
        "dequeuePullRequest" => model.remove_from_queue(pull.number, "manual"),
        // GitHub lets the head be left out, but then it merges what nobody has reviewed.
        _ if expected_head != pull.head => return refuse("Head branch was modified. Review and try again."),
        "updatePullRequestBranch" if model.update_branch(&pull) => {}
        "updatePullRequestBranch" => return refuse("merge conflict between base and head"),
        _ if !is_mergeable => return refuse("Pull Request is not mergeable"),
        "enqueuePullRequest" if !model.rules.queue => return refuse("The base branch has no merge queue"),
        "enqueuePullRequest" if pull.is_queued => return refuse("Pull request is already in the queue"),
        "enqueuePullRequest" => model.enqueue(pull.number),
        _ if model.rules.queue => return refuse("Changes must be made through the merge queue"),
        _ if method.as_str().unwrap_or("MERGE") != allowed_method => {
            return refuse("This merge method is not allowed on this repository.");
        }
        _ => drop(model.merge(pull.number)),
    }
    let pull = model.pull_mut(pull.number).clone();
    Ok(json!({
        "clientMutationId": null, "pullRequest": pull_request(site, model, query, &pull),
        "mergeQueueEntry": {"id": "MQE_1", "position": 1, "state": "QUEUED"},
    }))
}

fn repository(site: Site, model: &mut Model, query: &Query) -> Result<Value, Error> {
    if query.argument("owner") != "acme" || query.argument("name") != "app" {
        return Err(not_found("Repository"));
    }
    let mut repository = json!({
        "id": "R_1", "nameWithOwner": REPOSITORY, "mergeCommitAllowed": !model.rules.only_squash,
        "squashMergeAllowed": true, "rebaseMergeAllowed": false,
        "defaultBranchRef": {"name": "main", "target": {"oid": model.tip("main")}},
    });
    if query.names("pullRequest") {
        let number = query.argument("number").as_u64().unwrap_or_default();
        let is_poll = query.names("mergeable") && query.argument("after").is_null();
        let pull = if is_poll { model.poll(number) } else { model.pull(number) };
        let pull = pull.ok_or_else(|| not_found(&format!("PullRequest with the number of {number}")))?;
        repository["pullRequest"] = pull_request(site, model, query, &pull);
    }
    Ok(repository)
}

fn pull_request(site: Site, model: &Model, query: &Query, pull: &Pull) -> Value {
    let checks = check_runs::contexts(site, model, &pull.head);
    let (mergeable, status) = match model.merge_blocker(pull) {
        _ if !pull.is_open() => ("UNKNOWN", "UNKNOWN"),
        Some(MergeBlocker::NotComputed) => ("UNKNOWN", "UNKNOWN"),
        Some(MergeBlocker::Conflict) => ("CONFLICTING", "DIRTY"),
        Some(MergeBlocker::Behind) => ("MERGEABLE", "BEHIND"),
        Some(_) => ("MERGEABLE", "BLOCKED"),
        None if checks.iter().all(|check| check["conclusion"] == "SUCCESS") => ("MERGEABLE", "CLEAN"),
        None => ("MERGEABLE", "UNSTABLE"),
    };
    let unmerged = if pull.is_closed { "CLOSED" } else { "OPEN" };
    let decision = model.rules.approval.then_some(if pull.is_approved { "APPROVED" } else { "REVIEW_REQUIRED" });
    let has_rollup = query.names("statusCheckRollup") && !checks.is_empty();
    let rollup = has_rollup.then(|| json!({"contexts": query.page_of(&checks)}));
    let head =
        json!({"oid": pull.head, "statusCheckRollup": rollup, "checkSuites": whole_list(check_runs::suites(model))});
    let heads =
        model.heads().iter().map(|head| json!({"commit": {"statusCheckRollup": check_runs::state(model, head)}}));
    let threads = model.threads(pull).into_iter().map(|comment| {
        let comments = whole_list(vec![json!({"id": format!("C_{}", comment.id)})]);
        json!({"isResolved": pull.are_threads_resolved, "comments": comments})
    });
    let issue = json!({"number": ISSUE, "url": site.url_of(ISSUE), "title": ISSUE_TITLE, "body": ISSUE_BODY});
    // The first is in a repository that the token cannot see.
    let mut closed_issues = vec![Value::Null];
    closed_issues.extend(pull.body.contains(&format!("Closes #{ISSUE}")).then_some(issue));
    json!({
        "id": id_of(pull), "number": pull.number, "url": site.url_of(pull.number),
        "title": pull.title, "body": pull.body, "isDraft": false, "isCrossRepository": false,
        "state": pull.shown_merge().map_or(unmerged, |_| "MERGED"), "merged": pull.shown_merge().is_some(),
        "mergeCommit": pull.shown_merge().map(|commit| json!({"oid": commit})),
        "mergeable": mergeable, "mergeStateStatus": status, "reviewDecision": decision,
        "isInMergeQueue": pull.is_queued, "isMergeQueueEnabled": model.rules.queue, "autoMergeRequest": null,
        "headRefName": pull.branch, "headRefOid": pull.head, "headRepository": {"nameWithOwner": REPOSITORY},
        "baseRefName": pull.base, "baseRefOid": model.tip(&pull.base), "baseRef": base_ref(model, pull),
        "baseRepository": {"nameWithOwner": REPOSITORY},
        "commits": {"nodes": [{"commit": head}]}, "recentCommits": whole_list(heads.collect()),
        "reviewThreads": whole_list(threads.collect()), "reviewRequests": whole_list(Vec::new()),
        "timelineItems": whole_list(queue_events(query, pull)),
        "closingIssuesReferences": whole_list(closed_issues),
    })
}

fn whole_list(nodes: Vec<Value>) -> Value {
    json!({"totalCount": nodes.len(), "nodes": nodes, "pageInfo": {"hasNextPage": false, "endCursor": null}})
}

fn base_ref(model: &Model, pull: &Pull) -> Value {
    let rules = &model.rules;
    let required = [("build", !rules.no_required_checks), ("test", rules.passing_test)];
    let required = Vec::from_iter(required.into_iter().filter_map(|(name, is_required)| is_required.then_some(name)));
    let protection = json!({
        "requiredStatusCheckContexts": required, "requiresConversationResolution": rules.resolved_threads,
        "requiresLinearHistory": rules.linear_history, "requiresSignatures": false,
    });
    let ruleset = Vec::from_iter(rules.restricted.then(|| json!({"type": "UPDATE", "parameters": {}})));
    let rollup = model.has_ci_history.then(|| json!({"state": "SUCCESS"}));
    json!({
        "name": pull.base, "target": {"oid": model.tip(&pull.base), "statusCheckRollup": rollup},
        "refUpdateRule": (!rules.no_required_checks).then_some(protection),
        "rules": (!model.refuses_rules).then(|| whole_list(ruleset)),
    })
}

/// The last event of the types that the query asks for.
fn queue_events(query: &Query, pull: &Pull) -> Vec<Value> {
    let last = pull.queue_events.iter().enumerate().rev().find_map(|(position, event)| {
        let (item_type, name) = match event.removal_reason {
            Some(_) => ("REMOVED_FROM_MERGE_QUEUE_EVENT", "RemovedFromMergeQueueEvent"),
            None => ("ADDED_TO_MERGE_QUEUE_EVENT", "AddedToMergeQueueEvent"),
        };
        let mut shown = json!({"__typename": name});
        if query.names(name) {
            shown["id"] = format!("E_{position}").into();
            shown["createdAt"] = json!(event.at);
        }
        if let Some(reason) = event.removal_reason {
            shown["reason"] = reason.into();
            shown["beforeCommit"] = json!({"oid": event.head});
        }
        query.names(item_type).then_some(shown)
    });
    Vec::from_iter(last)
}
