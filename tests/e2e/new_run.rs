//! `POST /api/runs`: a run from a repository and a task, with no client.

use axum::http::StatusCode;
use axum::response::IntoResponse;
use serde_json::Value;
use testkit::api::{Answer, Request};
use testkit::forge::project::Project;
use testkit::forge::{Site, TOKEN};
use testkit::graph::patched;
use testkit::job::OPENAI_KEY;
use testkit::machine::skipped_without_root;
use testkit::run::Run;
use testkit::sshd::Sshd;
use testkit::{Turn, World, assert_contains, assert_lacks, json};

const PASSWORD: &str = "made-up-password-0123";
const NO_CONNECTION: &str = "connection_unavailable";

#[track_caller]
fn put(world: &World, path: &str, body: Value) {
    let answer = as_admin(world, world.api().put(path, body)).send();
    assert_eq!(answer.status, 204, "{answer:?}");
}

fn as_admin(world: &World, request: Request) -> Request {
    if world.client.api_key.is_some() { request.bearer(world.client.key()) } else { request }
}

fn set_default_agent(world: &World) {
    put(world, "/api/agent?scope=org", json!({"harness": "codex", "provider": "openai", "model": "worker"}));
    put(world, "/api/connections/openai?scope=org", json!({"OPENAI_API_KEY": OPENAI_KEY}));
}

fn request(world: &World, changes: Value) -> Request {
    let usual = json!({"repository": world.repository.url, "task": "Greet\n\nKindly.", "workflow": "quick"});
    world.api().post("/api/runs", patched(usual, &changes))
}

fn order(world: &World, changes: Value) -> Answer {
    as_admin(world, request(world, changes)).send()
}

#[track_caller]
fn started(world: &World, answer: Answer) -> Run {
    assert_eq!(answer.status, 200, "{answer:?}");
    world.client.run_with_id(answer.body["id"].as_str().unwrap())
}

/// The branch and the commit of a run that is stopped at once.
#[track_caller]
fn source_of(world: &World, changes: Value) -> [String; 2] {
    let run = started(world, order(world, changes));
    let source = run.force_stop().shown();
    ["branch", "revision"].map(|field| source[field].as_str().unwrap().to_owned())
}

#[test]
fn a_repository_and_a_task_become_a_branch_once_for_each_key() {
    let world = World::with_agent(|_| Turn::agree().after_running("echo hello >greeting"));
    let key = "any text,\nof any length ".repeat(20);
    assert_contains(order(&world, json!({})).refused_with(400, "request.invalid"), "no default agent");
    set_default_agent(&world);

    let run = started(&world, order(&world, json!({"key": key}))).wait().succeeded();

    assert_eq!(run.shown()["title"], "Greet");
    assert_contains(&world.agent.calls()[0].prompt, "Kindly.");
    let branch = world.repository.git(&["ls-remote", "--heads", world.repository.bare.to_str().unwrap()]);
    assert_eq!(branch.lines().count(), 2, "{branch}");

    world.repository.commit(&[("later", "")]);
    let asked = world.git.requests().len();
    assert_eq!(started(&world, order(&world, json!({"key": key}))).id, run.id);
    order(&world, json!({"key": key, "task": "Another"})).refused_with(409, "request.conflict");
    assert_eq!(world.git.requests().len(), asked);
}

#[test]
fn the_branch_and_the_commit_come_from_the_remote() {
    let world = World::with_agent(|_| Turn::hang());
    set_default_agent(&world);
    let repository = &world.repository;
    let first = repository.head();
    let second = repository.commit(&[("second", "")]);
    repository.git(&["push", "origin", &format!("{first}:refs/heads/fix/typo")]);
    let page = repository.url.trim_end_matches(".git");

    assert_eq!(source_of(&world, json!({"repository": format!(" {page}/#readme\n")})), ["main", &second]);
    assert_eq!(source_of(&world, json!({"repository": format!("{page}/tree/fix/typo/src")})), ["fix/typo", &first]);
    assert_eq!(source_of(&world, json!({"revision": first[..7].to_uppercase()})), ["main", &first]);

    for (changes, code, cause) in [
        (json!({"branch": "absent"}), "run.rejected", "no branch absent"),
        (json!({"branch": "--upload-pack=x"}), "request.invalid", "branch"),
        (json!({"revision": "0123456"}), "run.rejected", "no commit 0123456"),
        (json!({"revision": "1".repeat(40)}), "run.rejected", "no commit 1111"),
        (json!({"revision": "HEAD~1"}), "request.invalid", "commit ID"),
        (json!({"repository": format!("{page}-mistyped")}), NO_CONNECTION, "does not exist"),
        (json!({"repository": null}), "request.invalid", "name the repository"),
        (json!({"task": " "}), "request.invalid", "either a task"),
        (json!({"delivery": "pr"}), NO_CONNECTION, "needs a forge"),
        (json!({"budgetUsd": -1}), "request.invalid", "budget"),
        (json!({"budgetUsd": 5}), "run.rejected", "price"),
        (json!({"agent": {"harness": "claude", "provider": "openai", "model": "m"}}), "request.invalid", "cannot use"),
    ] {
        assert_contains(order(&world, changes).refused_with(400, code), cause);
    }
    assert_eq!(world.client.list().len(), 3);
}

#[test]
fn a_credential_goes_only_to_its_own_host() {
    let world = World::with().behind_proxy().agent(|_| Turn::hang()).start();
    set_default_agent(&world);
    world.git.require_login("user", PASSWORD);
    let login = json!({"GIT_USERNAME": "user", "GIT_PASSWORD": PASSWORD});
    let for_host = |fields: &Value, host: &str| patched(fields.clone(), &json!({"ZEROSHOT_FORGE_URL": host}));
    put(&world, "/api/connections/anywhere", login.clone());
    put(&world, "/api/connections/gitlab", json!({"GITLAB_TOKEN": TOKEN}));
    put(&world, "/api/connections/github", for_host(&json!({"GH_TOKEN": TOKEN}), "https://git.test"));

    for repository in [&world.repository.url, "acme/app"] {
        let answer = order(&world, json!({"repository": repository, "delivery": "none"}));
        assert_contains(answer.refused_with(400, NO_CONNECTION), "without a token");
    }
    assert!(world.git.requests().iter().all(|request| request.credentials.is_none()));

    let head = world.repository.head();
    assert_eq!(source_of(&world, json!({"connections": {"sent": login}})), ["main", &head]);
    put(&world, "/api/connections/git", for_host(&login, &world.repository.url));
    world.git.intercept(|request| {
        let is_push = request.uri().query().is_some_and(|query| query.contains("receive-pack"));
        is_push.then(|| StatusCode::FORBIDDEN.into_response())
    });
    let read_only = order(&world, json!({}));
    assert_contains(read_only.refused_with(400, NO_CONNECTION), "could not be pushed");
    assert_eq!(source_of(&world, json!({"delivery": "none"})), ["main", &head]);
    assert_lacks(&format!("{read_only:?}{}", world.server.log()), PASSWORD);
}

#[test]
fn an_ssh_address_takes_a_key() {
    let (world, sshd) = (World::with_agent(|_| Turn::hang()), Sshd::start());
    set_default_agent(&world);
    let changes = json!({"repository": sshd.url_of(&world.repository), "delivery": "none"});
    assert_contains(order(&world, changes.clone()).refused_with(400, NO_CONNECTION), "GIT_SSH_PRIVATE_KEY");

    let key = json!({"GIT_SSH_PRIVATE_KEY": sshd.user_key, "GIT_SSH_KNOWN_HOSTS": sshd.known_hosts()});
    put(&world, "/api/connections/ssh", key);

    assert_eq!(source_of(&world, changes), ["main", &world.repository.head()]);
}

#[test]
fn a_known_forge_gets_a_pull_request_and_its_token_also_serves_a_checkout() {
    let project = Project::on(Site::GitLabUnderPath);
    let world = &project.world;
    set_default_agent(world);
    put(world, "/api/connections/lab", json!({"GITLAB_TOKEN": TOKEN, "ZEROSHOT_FORGE_URL": "https://git.test/lab/"}));

    let patch_only = json!({"repository": "git@git.test:acme/app.git", "delivery": "none"});
    let run = started(world, order(world, patch_only)).wait().succeeded();
    assert_eq!(run.paths_in_patch(), ["greeting.txt"]);
    project.assert_token_left_nowhere(&run);

    started(world, order(world, json!({"repository": "https://git.test/lab/acme/app/-/tree/main?ref_type=heads"})));
    project.forge.wait_for_pull("a pull request", |_| true);
}

#[test]
fn a_member_uses_the_organizations_tokens_and_cannot_get_at_them() {
    if skipped_without_root() {
        return;
    }
    let project = Project::in_world(World::with().hosted(), Site::GitHub);
    let world = &project.world;
    set_default_agent(world);
    let bob = world.keyed("bob");
    let by_bob = |changes: Value| {
        request(world, patched(json!({"repository": "acme/app", "key": "one"}), &changes)).bearer(bob.key()).send()
    };
    assert_eq!(by_bob(json!({})).body["details"]["host"], "https://github.com");
    put(world, "/api/connections/github?scope=org", json!({"GH_TOKEN": TOKEN}));
    put(world, "/api/connections/jira?scope=org", json!({"JIRA_TOKEN": TOKEN, "AZURE_DEVOPS_TOKEN": TOKEN}));

    for (key, field) in [("github", "GH_TOKEN"), ("jira", "JIRA_TOKEN"), ("jira", "AZURE_DEVOPS_TOKEN")] {
        let answer = by_bob(json!({"environment": {"startup": "env", "connections": {key: [field]}}}));
        assert_contains(answer.refused_with(403, "forbidden"), "hooks would get it");
    }
    assert_eq!(world.git.requests().len(), 0);
    let agent = json!({"harness": "codex", "provider": "openai", "model": "mine"});
    world.api().put("/api/agent?scope=org", agent).bearer(bob.key()).send().refused_with(403, "forbidden");

    let bobs = started(world, by_bob(json!({})));
    project.forge.wait_for_pull("a pull request", |_| true);
    let admins = started(world, order(world, json!({"repository": "acme/app", "key": "one", "delivery": "none"})));
    assert_ne!(admins.id, bobs.id);
}
