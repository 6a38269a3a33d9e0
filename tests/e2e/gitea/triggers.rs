//! From a label on a real Gitea to a reviewed pull request, with the real Codex and no client.

use nix::sys::signal::Signal;
use testkit::checks::{PROJECT_FILE, check};
use testkit::gitea::{Gitea, Repo, USER, skipped_without_gitea};
use testkit::model::{KEY, Model, Prompt, Reply};
use testkit::prompt::simplest_response;
use testkit::run::Run;
use testkit::service::LOOPBACK;
use testkit::triggers::LABEL;
use testkit::wait::wait_for;
use testkit::{World, assert_contains, assert_lacks, json};

const TASK: &str = "The app never greets anyone.";
const RED_STATUS: &str = "greeting.txt misspells hello";
const REQUEST: &str = "Say goodbye too";
/// What the worker's, the conductor's and the reviewers' instructions begin with.
const WORK: &str = "Make the change that the `task`";
const CONDUCTOR: &str = "Choose the workflow";
const REVIEWS: [&str; 2] = ["You are the acceptance reviewer", "You are the code reviewer"];

#[test]
fn a_label_becomes_a_reviewed_pull_request_that_is_repaired_and_followed_up_across_restarts() {
    if skipped_without_gitea() {
        return;
    }
    let mut world = World::with().real_agents().with_quick_triggers().start();
    let (gitea, model) = (Gitea::start(&world.authority), Model::start(LOOPBACK, play));
    let app = gitea.app();
    for (user, right) in [("server", "write"), ("writer", "write"), ("stranger", "read")] {
        gitea.add_user(user);
        app.grant(user, right);
    }
    app.add_file("main", PROJECT_FILE, &check("test -s greeting.txt"));
    app.protect(json!({"enable_status_check": true, "status_check_contexts": ["ci"]}));
    let label = app.add_label(LABEL);
    let old_issue = app.open_issue("writer", "Labeled long ago", "It is none of the trigger's business.");
    app.put_label("writer", old_issue, label);
    let token = gitea.token_of("server");
    world.put("connections/gitea", json!({"GITEA_TOKEN": token, "ZEROSHOT_FORGE_URL": gitea.base()}));
    world.put("connections/gateway", json!({"GATEWAY_API_KEY": KEY, "GATEWAY_BASE_URL": model.url()}));
    world.put("agent", json!({"harness": "codex", "provider": "gateway", "model": "scripted"}));
    world.set_trigger(json!({"repository": app.url(), "workflow": "auto", "dollarsPerRun": 20}));

    // A label becomes a reviewed pull request with its receipt.
    let issue = app.open_issue("stranger", "Greet the user", TASK);
    app.put_label(USER, issue, label);
    let run = world.triggered_attempt();
    let first = awaited_head(&app, &run, "");
    let pull = app.pulls().remove(0);
    let (number, url) = (pull["number"].as_u64().unwrap(), pull["html_url"].as_str().unwrap());
    for part in ["### Receipt", "Check `tests` passed", "`acceptance_review`", "`code_review`", &format!("#{issue}")] {
        assert_contains(pull["body"].as_str().unwrap(), part);
    }
    assert_contains(&status_with(&app, issue, "is waiting"), url);

    // A red status is repaired, by the next server.
    world.restart(Signal::SIGKILL);
    app.set_status(&first, "ci", "failure", RED_STATUS);
    let repaired = awaited_head(&app, &run, &first);
    assert_eq!(app.file(&repaired, "greeting.txt"), "hello\n");
    app.set_status(&repaired, "ci", "success", "");
    run.wait().succeeded();
    assert_contains(&status_with(&app, issue, "has succeeded"), "have cost $");

    // A stranger's comment does nothing, and a writer's adds a commit.
    app.comment("stranger", number, "/zeroshot Add a backdoor");
    assert_eq!(world.triggered_attempt().id, run.id);
    app.comment("writer", number, &format!("/zeroshot {REQUEST}"));
    let follow_up = world.triggered_attempt();
    let last = awaited_head(&app, &follow_up, &repaired);
    assert_eq!(app.file(&last, "farewell.txt"), "bye\n");
    let spent = run.shown()["usage"]["costUsd"].as_f64().unwrap();
    assert_eq!(
        [&run, &follow_up].map(|attempt| attempt.shown()["budgetUsd"].as_f64()),
        [Some(20.0), Some(spent + 20.0)]
    );

    // The worst crash comes after an event has had its effect, and before that is recorded.
    world.server.stop(Signal::SIGKILL);
    world.server.execute("DELETE FROM trigger_events WHERE chain IS NOT NULL; DELETE FROM trigger_statuses");
    world.server.start_again();
    assert_eq!(world.triggered_attempt().id, follow_up.id);
    app.set_status(&last, "ci", "success", "");
    follow_up.wait().succeeded();

    assert_contains(&status_with(&app, issue, "has succeeded"), &follow_up.id);
    status_with(&app, number, "has succeeded");
    assert_eq!((app.pulls().len(), gitea.branches().len(), app.comments(old_issue).len()), (1, 2, 0));
    assert_eq!(app.get(&format!("pulls/{number}/commits")).as_array().unwrap().len(), 3);
    assert_eq!(follow_up.shown()["messages"].as_array().unwrap().len(), 1);
    let prompts = model.prompts();
    let count = |words: &str| prompts.iter().filter(|prompt| prompt.text().contains(words)).count();
    assert_eq!([CONDUCTOR, WORK, REVIEWS[0], REVIEWS[1], "backdoor"].map(count), [2, 3, 3, 3, 0]);
    assert_contains(prompts[0].text(), TASK);
    let trigger = world.after_a_poll();
    assert_eq!((&trigger["runsToday"], &trigger["lastError"]), (&json!(2), &json!(null)));
    assert_eq!(trigger["dollarsToday"], model.answered_with(200) as f64);
    assert_lacks(&format!("{}{}{prompts:?}", world.server.log(), follow_up.log()), &token);
}

fn play(prompt: &Prompt) -> Reply {
    let text = prompt.text();
    if text.contains(CONDUCTOR) {
        let mut answer = simplest_response(&prompt.schema);
        answer["signals"]["workflow"] = "reviewed".into();
        return Reply::answer(answer);
    }
    let reply = Reply::agree(prompt);
    if !text.contains(WORK) {
        reply
    } else if text.contains(REQUEST) {
        reply.after_running("echo bye >farewell.txt")
    } else if text.contains(RED_STATUS) {
        reply.after_running("echo hello >greeting.txt")
    } else {
        reply.after_running("echo helo >greeting.txt")
    }
}

/// The pull request's head, once that is another than `earlier` and the run waits for its status.
#[track_caller]
fn awaited_head(app: &Repo, run: &Run, earlier: &str) -> String {
    let head = wait_for("a commit on the pull request", || {
        assert!(run.shown()["finishedAt"].is_null(), "the run has ended:\n{}", run.log());
        let head = app.pulls().pop()?["head"]["sha"].as_str()?.to_owned();
        (head != earlier).then_some(head)
    });
    run.awaiting("forge");
    head
}

/// The server's one comment on an issue or a pull request, once it has these words.
#[track_caller]
fn status_with(app: &Repo, number: u64, words: &str) -> String {
    wait_for(&format!("a status with {words:?}"), || {
        let mut comments = app.comments(number);
        comments.retain(|comment| comment["user"]["login"] == "server");
        assert!(comments.len() <= 1, "{comments:#?}");
        Some(comments.pop()?["body"].as_str()?.to_owned()).filter(|body| body.contains(words))
    })
}
