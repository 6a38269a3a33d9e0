//! Delivery with `--push`: what is committed, what the host may answer, and doing it only once.

use std::fs;
use std::sync::atomic::{AtomicUsize, Ordering};

use axum::http::StatusCode;
use axum::response::IntoResponse;
use nix::sys::signal::Signal;

use testkit::client::template;
use testkit::graph::{executables, group, patched, rooted_at, sequence, step};
use testkit::job::Job;
use testkit::push::{Pushing, TITLE, branch_of};
use testkit::run::Run;
use testkit::world::Builder;
use testkit::{COMMIT, Gate, Value, World, assert_contains, json};

const GREET: &str = "echo hello >greeting";
const AS_AGENT: &str = "git -c user.name=A -c user.email=a@example.test";

#[test]
fn a_change_becomes_one_commit_on_the_runs_branch_and_the_result_is_the_receipt() {
    for world in [World::with(), World::with().by_ordinary_user()] {
        let pushing = Pushing::of(world);
        let repository = &pushing.world.repository;
        let source = repository.commit(&[(".gitignore", "build\n")]);
        let job = pushing.job(&["echo hello >greeting; rm README.md; touch build"]);
        let moved_on = repository.commit(&[("later", "later\n")]);

        let run = job.run().succeeded();

        let branch = branch_of(&run);
        let receipt = json!({
            "version": "v1", "mode": "push", "outcome": "pushed", "repository": repository.url,
            "targetBranch": "main", "headBranch": branch, "headRevision": pushing.on_host(&["rev-parse", &branch]),
        });
        assert_eq!(run.result()["output"], receipt);
        assert_eq!(pushing.branches(), ["main", &branch]);
        assert_eq!(pushing.on_host(&["rev-parse", "main"]), moved_on);
        let author = "Zeroshot <delivery@zeroshot.invalid>";
        assert_eq!(
            pushing.on_host(&["log", "-1", "--format=%P|%an <%ae>|%cn <%ce>|%B", &branch]),
            format!("{source}|{author}|{author}|{TITLE}")
        );
        assert_eq!(pushing.on_host(&["diff", "--name-status", &source, &branch]), "D\tREADME.md\nA\tgreeting");
        assert_contains(&run.patch(), "+hello");
        pushing.world.assert_no_process_of(&run);
    }
}

#[test]
fn the_operator_names_the_author_and_an_agents_own_commits_are_kept() {
    let pushing = Pushing::of(World::with().flag("--commit-author", "Büild Bot <bot@example.test>"));
    let script = format!("git config user.name Other; {GREET}; {COMMIT}; git rev-parse HEAD; touch more");

    let run = pushing.job(&[&script]).run().succeeded();

    let branch = branch_of(&run);
    assert_eq!(pushing.commits(&run), ["Work", TITLE]);
    assert_eq!(pushing.on_host(&["rev-parse", &format!("{branch}^")]), pushing.rounds()[0].output.trim());
    assert_eq!(
        pushing.on_host(&["log", "-1", "--format=%an <%ae>|%cn <%ce>", &branch]),
        "Büild Bot <bot@example.test>|Büild Bot <bot@example.test>"
    );
}

#[test]
fn no_change_is_sent_back_and_a_committed_one_needs_no_further_commit() {
    let pushing = Pushing::start();

    let run = pushing.job(&["true", &format!("{GREET}; {COMMIT}")]).run().succeeded();

    let opening = format!("sourceRevision: {}\nreviewBaseRevision: ", pushing.world.repository.head());
    let feedback = pushing.feedback_in_round(2);
    assert!(feedback.starts_with(&opening), "{feedback}");
    assert_eq!(pushing.commits(&run), ["Work"]);
}

#[test]
fn a_conflict_is_named_until_its_resolution_is_staged() {
    let pushing = Pushing::start();
    let conflict = format!(
        "echo one >'odd name'; {COMMIT}; git tag one; git checkout -q HEAD^
         echo two >'odd name'; {COMMIT}; {AS_AGENT} merge one"
    );

    let run = pushing.job(&[&conflict, "echo both >'odd name'", "git add -A"]).run().succeeded();

    assert_contains(&pushing.feedback_in_round(2), "odd name");
    assert_contains(&pushing.feedback_in_round(3), "odd name");
    assert_eq!(pushing.commits(&run), ["Work", "Work", TITLE]);
    assert_eq!(pushing.file(&run, "odd name"), "both");
}

#[test]
fn an_inner_repository_is_named_with_or_without_a_commit() {
    let pushing = Pushing::start();
    let create = "git init -q vendor/inner; echo code >vendor/inner/file";

    let run = pushing
        .job(&[create, &format!("cd vendor/inner; touch more; {COMMIT}"), "rm -rf vendor/inner/.git"])
        .run()
        .succeeded();

    assert_contains(&pushing.feedback_in_round(2), "vendor/inner");
    assert_contains(&pushing.feedback_in_round(3), "vendor/inner");
    assert_eq!(pushing.file(&run, "vendor/inner/file"), "code");
}

#[test]
fn an_edited_submodule_is_named_and_pins_and_lfs_pointers_stay_as_they_are() {
    let pushing = Pushing::start();
    let repository = &pushing.world.repository;
    let library = pushing.world.git.publish("acme/library", &[("version", "pinned\n")]);
    let pinned = library.head();
    library.commit(&[("version", "too new\n")]);
    repository.commit_submodule("deps/library", "../library.git", &pinned);
    repository.commit_submodule("deps/unfetched", "../gone.git", &pinned);
    repository.commit_to_lfs("weights.bin", "large content\n");
    let edit = format!("{GREET}; cat weights.bin; touch weights.bin; echo edited >deps/library/version");

    let run = pushing.job(&[&edit, "git -C deps/library checkout -q ."]).run().succeeded();

    assert_eq!(pushing.rounds()[0].output, "large content\n");
    assert_contains(&pushing.feedback_in_round(2), "deps/library");
    assert_eq!(pushing.on_host(&["diff", "--name-only", "main", &branch_of(&run)]), "greeting");
}

#[test]
fn neither_failing_hooks_nor_a_missing_identity_or_signing_key_stop_the_commit() {
    let pushing = Pushing::start();
    let startup = format!(
        "mkdir -p .git/hooks
         for hook in pre-commit prepare-commit-msg commit-msg reference-transaction pre-push; do
           printf '#!/bin/sh\\nexit 1\\n' >.git/hooks/$hook; chmod +x .git/hooks/$hook
         done
         {AS_AGENT} commit -q --allow-empty -m Blocked || echo blocked
         git config user.useConfigOnly true; git config commit.gpgSign true"
    );

    let run = pushing.job(&[GREET]).startup(startup).run().succeeded();

    assert_eq!(run.output_of("startup"), ["blocked"]);
    assert_eq!(pushing.commits(&run), [TITLE]);
}

#[test]
fn each_round_adds_a_commit_to_the_same_branch() {
    let pushing = Pushing::start();

    let run = in_rounds(pushing.job(&[GREET, "true", "echo again >greeting"]), 3).run().failed_with("enough");

    let branch = branch_of(&run);
    assert_eq!(pushing.branches(), ["main", &branch]);
    assert_eq!(pushing.commits(&run).len(), 2);
    assert_eq!(pushing.on_host(&["show", &format!("{branch}^:greeting")]), "hello");
    assert_eq!(pushing.file(&run, "greeting"), "again");
}

#[test]
fn a_branch_that_was_deleted_between_rounds_is_not_pushed_again() {
    let (pushing, gate) = (Pushing::start(), Gate::closed());
    let run = in_rounds(pushing.job(&[GREET, &format!("touch more; {gate}")]), 2).start();
    gate.wait_for_arrivals(1);

    pushing.on_host(&["branch", "-D", &branch_of(&run)]);
    gate.open();

    assert_contains(run.wait().failed_with("refusal").cause(), &branch_of(&run));
    assert_eq!(pushing.branches(), ["main"]);
}

#[test]
fn someone_elses_commit_on_the_branch_is_merged_and_reviewed_and_never_overwritten() {
    let (pushing, gate) = (Pushing::start(), Gate::closed());
    let run = pushing.job(&[&format!("{GREET}; {gate}"), "cat theirs"]).start();
    gate.wait_for_arrivals(1);

    let theirs = push_as_someone_else(&pushing, &run, "theirs");
    gate.open();

    run.wait().succeeded();
    assert_contains(&pushing.feedback_in_round(2), &branch_of(&run));
    assert_eq!(pushing.rounds()[1].output, "from someone else\n");
    assert_eq!(pushing.on_host(&["merge-base", &theirs, &branch_of(&run)]), theirs);
    assert_eq!(pushing.file(&run, "greeting"), "hello");
}

#[test]
fn a_conflict_with_someone_elses_commit_is_left_to_the_agent() {
    let (pushing, gate) = (Pushing::start(), Gate::closed());
    let resolve = "cat greeting; echo both >greeting; git add greeting";
    let run = pushing.job(&[&format!("{GREET}; {gate}"), resolve]).start();
    gate.wait_for_arrivals(1);

    let theirs = push_as_someone_else(&pushing, &run, "greeting");
    gate.open();

    run.wait().succeeded();
    assert_contains(&pushing.feedback_in_round(2), "greeting");
    assert_contains(&pushing.rounds()[1].output, "hello\n=======\nfrom someone else\n");
    assert_eq!(pushing.on_host(&["merge-base", &theirs, &branch_of(&run)]), theirs);
    assert_eq!(pushing.file(&run, "greeting"), "both");
}

#[test]
fn a_401_or_403_ends_the_run_at_once_with_the_hosts_words_and_the_work_is_kept() {
    for status in [StatusCode::UNAUTHORIZED, StatusCode::FORBIDDEN] {
        let pushing = Pushing::start();
        answer_pushes_with(&pushing, status, usize::MAX);

        let run = pushing.job(&[GREET]).run().failed_with("delivery_failed");

        assert_contains(run.cause(), "Not today");
        assert_eq!((pushing.rounds().len(), pushing.branches().len()), (1, 1));

        answer_pushes_with(&pushing, status, 0);
        pushing.resume(&run, &["--from-checkpoint", &run.last_checkpoint().id]).succeeded();

        assert_eq!(pushing.commits(&run), [TITLE]);
        assert_eq!(pushing.file(&run, "greeting"), "hello");
    }
}

#[test]
fn a_passing_503_is_logged_and_costs_no_round() {
    let pushing = Pushing::start();
    answer_pushes_with(&pushing, StatusCode::SERVICE_UNAVAILABLE, 1);

    let run = pushing.job(&[GREET]).run().succeeded();

    assert_contains(&run.log(), "error: 503");
    assert_eq!(pushing.commits(&run), [TITLE]);
}

#[test]
fn a_push_that_the_hosts_hook_declines_goes_back_to_the_agent_with_its_words() {
    let pushing = Pushing::start();
    // Words that could be mistaken for an answer of the transport.
    let words = "Rule 403: permission denied without a LICENSE";
    pushing.hook_on_host(
        "pre-receive",
        &format!("read -r _ new _; git cat-file -e $new:LICENSE || {{ echo {words}; exit 1; }}"),
    );

    let run = pushing.job(&[GREET, "touch LICENSE"]).run().succeeded();

    assert_contains(&pushing.feedback_in_round(2), words);
    assert_eq!(pushing.commits(&run), [TITLE]);
}

#[test]
fn a_push_that_the_host_accepts_and_drops_is_not_believed_but_made_again() {
    let pushing = Pushing::start();
    pushing.hook_on_host("post-receive", "rm $0; read -r _ _ name; git update-ref -d $name");

    let run = pushing.job(&[GREET]).run().succeeded();

    assert_eq!(run.log().matches("Pushing ").count(), 2);
    assert_eq!(pushing.commits(&run), [TITLE]);
}

#[test]
fn a_run_succeeds_only_with_the_receipt_of_a_push() {
    let pushing = Pushing::start();
    let without_receipt = sequence(vec![step("worker"), deliver()]);
    let mut content_with_a_repair = template("software-change --push");
    let choice = node_named(&mut content_with_a_repair, "delivery_result").unwrap();
    choice["branches"].as_array_mut().unwrap().truncate(1);

    let pushed = with_graph(pushing.job(&[GREET]), without_receipt).run();
    let unchanged = with_graph(pushing.job(&["true"]), content_with_a_repair).input(json!({"task": "Rest"})).run();

    assert_eq!(pushing.branches(), ["main", &branch_of(&pushed)]);
    pushed.failed_with("delivery_unconfirmed");
    unchanged.failed_with("delivery_unconfirmed");
}

#[test]
fn a_kill_before_the_push_lands_loses_nothing() {
    check_kill(World::with(), "pre-receive", Resume::Plain);
}

#[test]
fn a_kill_after_the_push_has_landed_repeats_nothing() {
    check_kill(World::with().by_ordinary_user(), "post-receive", Resume::Plain);
}

#[test]
fn going_back_to_before_a_push_that_has_landed_repeats_nothing() {
    check_kill(World::with(), "post-receive", Resume::FromBeforeTheDelivery);
}

enum Resume {
    Plain,
    FromBeforeTheDelivery,
}

/// Kills the server while the host is in `hook`, which then fails, and resumes.
fn check_kill(world: Builder, hook: &str, resume: Resume) {
    let (mut pushing, gate) = (Pushing::of(world), Gate::closed());
    pushing.hook_on_host(hook, &format!("rm $0; {gate}; exit 1"));
    let run = pushing.job(&[GREET]).start();
    gate.wait_for_arrivals(1);

    pushing.world.server.stop(Signal::SIGKILL);
    gate.open();
    // A commit that is made again within the second would otherwise be the same commit.
    pushing.world.server.start_again_with("--commit-author", "Later <later@example.test>");
    let run = run.wait().failed_with("runtime_lost");
    pushing.world.assert_no_process_of(&run);
    let successor = match resume {
        Resume::Plain => {
            pushing.add_rounds(&["true"]);
            pushing.resume(&run, &[])
        }
        Resume::FromBeforeTheDelivery => {
            let before = run.checkpoints().into_iter().find(|checkpoint| checkpoint.node == "deliver");
            pushing.resume(&run, &["--from-checkpoint", &before.unwrap().id])
        }
    }
    .succeeded();

    let branch = branch_of(&run);
    assert_eq!(pushing.branches(), ["main", &branch]);
    assert_eq!(pushing.commits(&run), [TITLE]);
    assert_eq!(pushing.on_host(&["log", "-1", "--format=%an", &branch]), "Zeroshot");
    assert_eq!(successor.result()["output"]["headRevision"], pushing.on_host(&["rev-parse", &branch]));
}

/// The template's delivery node, with no data flowing in or out.
fn deliver() -> Value {
    let graph = template("software-change --push");
    let node = executables(&graph).into_iter().find(|node| node["name"] == "deliver").unwrap();
    let unbound = json!({"input": {"kind": "null", "fields": null}, "inputBindings": [], "writeBindings": []});
    patched(node.clone(), &unbound)
}

/// Works and delivers `count` times, then fails as `enough`. An error of the delivery is the reason instead.
fn in_rounds(job: Job, count: usize) -> Job {
    let mut round = sequence(vec![step("worker"), deliver()])["root"].take();
    node_named(&mut round, "outcome").unwrap()["otherwise"] = step("rest");
    let rounds = group("loop", "rounds", json!({"body": round, "maxIterations": count}));
    let enough = json!({"kind": "fail", "name": "enough", "reason": "enough"});
    with_graph(job, rooted_at(group("seq", "all", json!({"children": [rounds, enough]}))))
}

fn with_graph(job: Job, graph: Value) -> Job {
    job.graph(graph).plan(json!({"nodes": {"deliver": {"kind": "git_delivery", "model": null}}}))
}

fn node_named<'a>(value: &'a mut Value, name: &str) -> Option<&'a mut Value> {
    if value["name"] == name && value["kind"].is_string() {
        return Some(value);
    }
    match value {
        Value::Object(fields) => fields.values_mut().find_map(|field| node_named(field, name)),
        Value::Array(items) => items.iter_mut().find_map(|item| node_named(item, name)),
        _ => None,
    }
}

/// Commits a file at `path` to the run's branch, and returns the revision.
fn push_as_someone_else(pushing: &Pushing, run: &Run, path: &str) -> String {
    let repository = &pushing.world.repository;
    fs::write(repository.checkout.join(path), "from someone else\n").unwrap();
    repository.git(&["add", path]);
    repository.git(&["commit", "-m", "Help out"]);
    repository.git(&["push", "origin", &format!("HEAD:refs/heads/{}", branch_of(run))]);
    repository.head()
}

/// Has the host turn away the next `count` pushes. It still serves fetches.
fn answer_pushes_with(pushing: &Pushing, status: StatusCode, count: usize) {
    let seen = AtomicUsize::new(0);
    pushing.world.git.intercept(move |request| {
        let opens_a_push = request.uri().query() == Some("service=git-receive-pack");
        (opens_a_push && seen.fetch_add(1, Ordering::Relaxed) < count)
            .then(|| (status, [("www-authenticate", "Basic realm=\"git\"")], "Not today").into_response())
    });
}
