//! Nothing that holds one of a run's secrets is pushed or posted.

use std::process::Command;

use testkit::client::template;
use testkit::forge::Site;
use testkit::forge::project::Project;
use testkit::graph::{executables, patched, record, sequence, step};
use testkit::job::{Job, OPENAI_KEY};
use testkit::machine::files_containing;
use testkit::push::{PASSWORD, Pushing, TITLE};
use testkit::{COMMIT, Turn, assert_contains, assert_lacks, json};

const TOKEN: &str = "npm_made-up-5c1f9a77e2b04d3c";
const GREET: &str = "echo hello >greeting";
/// Agents do not get a hook's secrets, but can read what it wrote.
const READ_TOKEN: &str = "token=$(cat .git/token)";

#[test]
fn a_file_with_a_secret_is_named_and_can_be_left_out() {
    let pushing = Pushing::start();
    let job = with_token(pushing.job(&[GREET, "echo .npmrc >>.git/info/exclude; git rm -q --cached .npmrc"]));

    let run = job.startup("echo \"//registry.test/:_authToken=$NPM_TOKEN\" >.npmrc").run().succeeded();

    assert_contains(&pushing.feedback_in_round(2), ".npmrc holds NPM_TOKEN");
    pushing.assert_change_is(&run, &["greeting"]);
    assert_eq!(pushing.commits(&run), [TITLE]);
    assert_host_lacks_the_token(&pushing);
}

#[test]
fn a_secret_is_found_in_any_file_and_under_any_disguise() {
    for (leak, place) in [
        ("printf 'user:%s' $token | base64 >login", "login"),
        ("{ head -c 3000000 /dev/urandom; echo $token; head -c 100 /dev/zero; } >'core dump'", "core dump"),
        ("ln -s https://$token@registry.test link", "link"),
        ("echo $token | iconv -t UTF-16 >wide; cp wide wider", "wide holds NPM_TOKEN, wider"),
        ("mkdir cache; touch cache/$token", "a file name in cache"),
        ("echo '*.bin filter=lfs -text' >.gitattributes; echo $token >large.bin", "large.bin"),
    ] {
        let pushing = Pushing::start();

        let run = with_token(pushing.job(&[&format!("{READ_TOKEN}; {leak}"), "true"])).run();

        assert_contains(run.failed_with("delivery_failed").cause(), &format!("{place} holds NPM_TOKEN"));
        assert_eq!(pushing.branches(), ["main"]);
        assert_host_lacks_the_token(&pushing);
    }
}

#[test]
fn earlier_commits_with_a_secret_are_replaced_without_a_round() {
    let in_a_message = "git -c user.name=A -c user.email=a@example.test commit -q --allow-empty -m \"Use $token\"";
    for (leak, place) in [
        (format!("echo $token >.env; {COMMIT}; rm .env; {COMMIT}"), ".env"),
        (in_a_message.to_owned(), "a commit's message or author"),
    ] {
        let pushing = Pushing::start();

        let run = with_token(pushing.job(&[&format!("{READ_TOKEN}; {leak}; {GREET}")])).run().succeeded();

        assert_contains(&run.log(), &format!("{place} holds NPM_TOKEN"));
        assert_eq!(pushing.commits(&run), [TITLE]);
        assert_host_lacks_the_token(&pushing);
    }
}

#[test]
fn a_file_that_was_refused_stays_refused_when_a_resume_brings_a_new_value() {
    let pushing = Pushing::start();
    let run = with_token(pushing.job(&["cp .git/token .npmrc", "true"])).run().failed_with("delivery_failed");
    pushing.add_rounds(&["true"]);
    let secrets = [
        ("OPENAI_API_KEY", OPENAI_KEY),
        ("GIT_USERNAME", "user"),
        ("GIT_PASSWORD", PASSWORD),
        ("NPM_TOKEN", "npm_made-up-newer-0123456789"),
    ];

    let successor = run.successor(run.try_to_resume(&["--from-checkpoint", &run.last_checkpoint().id], &secrets));

    assert_contains(successor.wait().failed_with("delivery_failed").cause(), ".npmrc holds NPM_TOKEN");
    assert_host_lacks_the_token(&pushing);
}

#[test]
fn a_stock_login_or_a_value_that_the_source_already_has_does_not_hold_a_change_back() {
    let pushing = Pushing::start();
    pushing.world.repository.commit(&[("compose.yaml", "password: local-dev-9000\n")]);
    let job = pushing.job(&["echo 'port: 5432' >>compose.yaml; cp compose.yaml ci.yaml; echo $STOCK >>ci.yaml"]);
    let stock = "postgres://postgres:postgres@localhost:5432/test";
    let job = job.variable("STOCK", stock).hook_secret("DATABASE_URL", stock);

    let run = job.hook_secret("DB_PASSWORD", "local-dev-9000").run().succeeded();

    pushing.assert_change_is(&run, &["ci.yaml", "compose.yaml"]);
}

#[test]
fn a_secret_in_the_runs_own_input_is_masked_in_the_commit_the_title_and_the_body() {
    let project = Project::on(Site::GitHub);
    let text = json!({"kind": "string"});
    let input = record(&[("title", text.clone(), true), ("description", text, true)]);
    let bindings =
        ["title", "description"].map(|name| json!({"target": [name], "value": {"source": "state", "path": [name]}}));
    let change = template("software-change --pr");
    let deliver = executables(&change).into_iter().find(|node| node["name"] == "deliver").unwrap();
    let mut deliver = patched(deliver.clone(), &json!({"inputBindings": bindings, "writeBindings": []}));
    deliver["input"] = input.clone();
    let mut graph = sequence(vec![step("worker"), deliver]);
    graph["initialInput"] = input.clone();
    graph["root"]["state"] = input;
    project.world.agent.once("worker", Turn::agree().after_running(GREET));
    let job = project.world.job().graph(graph).hook_secret("NPM_TOKEN", TOKEN);
    let job = job.input(json!({"title": format!("Use {TOKEN}"), "description": format!("It is {TOKEN}.")}));

    let mut request = project.request(job.plan(json!({})), json!({"kind": "git_delivery"}));
    request["connections"]["npm_token"] = json!({"NPM_TOKEN": TOKEN});

    project.world.submit(&request).wait();

    let pull = project.forge.only_pull();
    assert_eq!(pull.title, "Use [REDACTED]");
    assert_contains(&pull.body, "It is [REDACTED].");
    assert_eq!(project.forge.model().git(&["log", "-1", "--format=%s", &pull.head]), pull.title);
}

fn with_token(job: Job) -> Job {
    job.hook_secret("NPM_TOKEN", TOKEN).startup("echo $NPM_TOKEN >.git/token")
}

#[track_caller]
fn assert_host_lacks_the_token(pushing: &Pushing) {
    let bare = &pushing.world.repository.bare;
    let all = Command::new("git").args(["cat-file", "--batch-all-objects", "--batch"]).env("GIT_DIR", bare).output();
    let objects = String::from_utf8_lossy(&all.unwrap().stdout).into_owned();
    assert_contains(&objects, "Change the app");
    assert_lacks(&objects, TOKEN);
    assert_eq!(files_containing(bare, TOKEN), [""; 0]);
}
