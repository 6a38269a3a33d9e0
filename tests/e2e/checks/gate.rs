//! No change goes on unless every check has passed on it.

use testkit::checks::{GREETS, PROJECT_FILE, check};
use testkit::graph::{group, sequence, step};
use testkit::job::OPENAI_KEY;
use testkit::place::{Place, on_every_placement};
use testkit::{Turn, World, assert_contains, assert_lacks, json};

use super::{alone, calls_of, in_turn, reviewed, working};

on_every_placement![a_failure_goes_back_to_the_worker_before_any_reviewer];

const WRONG: &str = "echo helo >greeting.txt";
const RIGHT: &str = "echo hello >greeting.txt";

fn a_failure_goes_back_to_the_worker_before_any_reviewer(place: Place) {
    let world = World::with().placed(place).agent(in_turn(&[WRONG, &format!("{RIGHT}; zeroshot-check tests")])).start();
    let runs = world.commit_counted_check(GREETS, "");

    let run = reviewed(&world).run().succeeded();

    let calls = world.agent.calls();
    assert_eq!(Vec::from_iter(calls.iter().map(|call| call.model() == "worker")), [true, true, false, false]);
    assert_contains(&calls[0].prompt, "`zeroshot-check NAME`");
    assert!(calls[1].is_resumed && calls[1].session == calls[0].session);
    assert_contains(&calls[1].prompt, "FAIL: the greeting is wrong");
    assert_contains(&calls[1].output, "The check tests passed in");
    assert_contains(&calls[2].prompt, "- The check `tests` passed in");
    assert_contains(&run.log(), "[check] FAIL: the greeting is wrong");
    assert_eq!(runs.arrivals(), 2);
    world.repository.apply(run.download("changes.patch").path());
    world.repository.git(&["add", "--all"]);
    let shown = &run.shown()["checks"][0];
    assert_eq!([&shown["name"], &shown["passed"]], [&json!("tests"), &json!(true)]);
    assert_eq!(shown["tree"], world.repository.git(&["write-tree"]).trim());
}

#[test]
fn a_run_that_stays_red_fails_whatever_it_does_to_the_project_file_and_can_be_resumed() {
    let world = working(&[&format!("{WRONG}; rm {PROJECT_FILE}"), ":", ":", ":", RIGHT]);
    world.commit_check(GREETS);

    let run = reviewed(&world).run().failed_with("checks_failed");

    assert_contains(run.cause(), "The check tests failed after");
    assert_contains(run.cause(), "(exit status: 1). Its last lines: FAIL: the greeting is wrong");
    assert_eq!((calls_of(&world, "worker").len(), world.agent.calls().len()), (4, 4));
    assert_eq!(run.shown()["checks"][0]["passed"], false);

    let resume = json!({"connections": testkit::rest::openai_connection()});
    let successor = run.go_on("resume", resume).wait().succeeded();
    assert_eq!(successor.shown()["checks"][0]["passed"], true);
    assert_contains(&world.agent.calls().pop().unwrap().prompt, "The change edits the project file");
}

#[test]
fn a_check_that_times_out_or_cannot_start_has_not_passed() {
    let world = working(&[RIGHT]);
    let hanging = check("trap 'exit 0' TERM; sleep 999 & wait") + "timeout = \"50ms\"\n";
    world.repository.commit(&[(PROJECT_FILE, &(hanging + &check("no-such-program").replace("tests", "lint")))]);

    let run = alone(&world).run().failed_with("checks_failed");

    assert_contains(run.cause(), "The check tests timed out after");
    assert_contains(run.cause(), "The check lint could not start (exit status: 127)");
    assert_contains(run.cause(), "no-such-program: command not found");
    world.assert_no_process_of(&run);
}

#[test]
fn a_check_has_the_runs_variables_and_tools_and_no_secret_and_its_files_are_left_out() {
    let world = working(&[RIGHT]);
    world.commit_check(
        "a-tool; echo \"user $(id -u) in $PWD\"; env >/dev/stderr; echo 1 >report.xml; echo more >>README.md",
    );
    let tool = r#"printf '#!/bin/sh\necho "tool says $WORD"' >"$ZEROSHOT_TOOLS/bin/a-tool"; chmod +x "$ZEROSHOT_TOOLS/bin/a-tool""#;
    let job = reviewed(&world).startup(tool).variable("WORD", "ready").variable("GITLAB_TOKEN", "made-up");

    let run = job.hook_secret("NPM_TOKEN", "made-up-npm-token-0123").run().succeeded();

    let (log, worker) = (run.log(), calls_of(&world, "worker").remove(0));
    assert_contains(&log, "[check] tool says ready");
    assert_contains(&log, &format!("user {} in {}", worker.uid, worker.directory.display()));
    for secret in ["_TOKEN=", "_KEY=", OPENAI_KEY] {
        assert_lacks(&log, secret);
    }
    assert_eq!(run.paths_in_patch(), ["greeting.txt"]);
    assert!(!run.files().has("report.xml"));
}

#[test]
fn a_run_that_changes_nothing_needs_no_check() {
    let world = working(&[]);
    let runs = world.commit_counted_check("false", "");

    let run = reviewed(&world).run().succeeded();

    assert_eq!((runs.arrivals(), run.shown()["checks"].take()), (0, json!([])));
}

#[test]
fn steps_in_the_middle_may_leave_things_broken_and_the_last_of_several_is_checked() {
    let world = working(&[WRONG, "touch a", "touch b", RIGHT]);
    let runs = world.commit_counted_check(GREETS, "");
    let both = json!({"join": {"kind": "all"}, "branches": [step("worker_a"), step("worker_b")]});
    let done = json!({"kind": "succeed", "name": "done", "output": {"kind": "null"}, "bindings": []});
    let children = json!({"children": [step("worker_first"), group("par", "both", both), done]});

    let run = alone(&world).graph(testkit::graph::rooted_at(group("seq", "run", children))).run().succeeded();

    assert_eq!((runs.arrivals(), world.agent.calls().len()), (2, 4));
    assert_eq!(run.paths_in_patch(), ["a", "b", "greeting.txt"]);
}

#[test]
fn files_that_a_failed_step_has_left_are_checked_too() {
    let world = World::with_agent(|_| Turn::script(format!("{WRONG}; exit 1")));
    world.commit_check(GREETS);
    let mut graph = sequence(vec![step("worker")]);
    let outcome = &mut graph["root"]["children"][1];
    outcome["branches"][0]["node"] =
        json!({"kind": "succeed", "name": "anyway", "output": {"kind": "null"}, "bindings": []});

    alone(&world).graph(graph).run().failed_with("checks_failed");
}

#[test]
fn output_comes_while_a_check_runs_and_a_stop_leaves_out_what_it_wrote() {
    let world = working(&[RIGHT]);
    let gate = world.gate();
    world.commit_check(&format!("echo 1 >report.xml; echo begun; {gate}"));
    let run = alone(&world).start();
    run.wait_for_log("[check] begun");

    let run = run.force_stop().failed_with("force_stopped");

    assert_eq!(run.paths_in_patch(), ["greeting.txt"]);
    assert_eq!(run.shown()["checks"], json!([]));
}

#[test]
fn a_message_ends_the_checks_and_reaches_the_worker() {
    let world = working(&[RIGHT, "touch asked-for.txt"]);
    let gate = world.gate();
    world.commit_check(&format!("test -f asked-for.txt || {{ touch report.xml; {gate}; }}"));
    let run = alone(&world).start();
    gate.wait_for_arrivals(1);

    run.act("steer", json!({"text": "Add a file"}));

    assert_eq!(run.wait().succeeded().paths_in_patch(), ["asked-for.txt", "greeting.txt"]);
    assert_contains(&world.agent.calls()[1].prompt, "Add a file");
}

#[test]
fn a_check_finds_the_change_in_the_index_and_the_reviewers_find_the_index_as_it_was() {
    let world = working(&[&format!("{RIGHT}; echo more >>README.md")]);
    world.commit_check("git ls-files --error-unmatch greeting.txt; git diff --exit-code");
    world.agent.once("code", Turn::agree().after_running("git status --short"));

    reviewed(&world).run().succeeded();

    assert_eq!(calls_of(&world, "code")[0].output, " M README.md\n?? greeting.txt\n");
}

#[test]
fn undoing_a_check_opens_its_closed_folders_and_keeps_the_empty_ones_from_before() {
    let world = working(&[RIGHT]);
    let writing = check("touch logs/one; mkdir closed; touch closed/file; chmod 555 closed").replace("tests", "first");
    world.repository.commit(&[(PROJECT_FILE, &(writing + &check("test -d logs; test ! -e closed/file")))]);

    assert_eq!(alone(&world).startup("mkdir logs").run().succeeded().paths_in_patch(), ["greeting.txt"]);
}

#[test]
fn what_startup_changes_after_a_suspension_does_not_join_the_checked_files() {
    let mut world = working(&[RIGHT]);
    let gate = world.gate();
    let runs = world.commit_counted_check(GREETS, "");
    world.agent.once("one", Turn::agree().after_running(&gate));
    let review = |name| {
        let kind = json!({"kind": "verifier", "signals": {"verdict": ["fine"]}, "diagnostic": {"kind": "null"}});
        testkit::graph::patched(step(name), &kind)
    };
    let job = alone(&world).graph(sequence(vec![step("worker"), review("one"), review("two")]));
    let run = job.startup("if test -f greeting.txt; then echo helo >greeting.txt; fi").start();
    gate.wait_for_arrivals(1);
    run.act("pause", json!({}));
    gate.open();
    run.awaiting("paused");
    world.restart(nix::sys::signal::Signal::SIGTERM);

    run.act("resume", json!({}));

    assert_contains(&run.wait().succeeded().patch(), "+hello");
    assert_eq!(runs.arrivals(), 1);
}
