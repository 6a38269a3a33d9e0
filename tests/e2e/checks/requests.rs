//! `zeroshot-check`, by which an agent has the server run a check.

use testkit::agent::{message, opening, print};
use testkit::checks::{GREETS, PROJECT_FILE, check};
use testkit::{Turn, World, assert_contains, assert_lacks};

use super::{alone, calls_of, in_turn, reviewed, working};

const RIGHT: &str = "echo hello >greeting.txt";

#[test]
fn a_tree_is_checked_once_however_many_ask() {
    let several = "for _ in 1 2 3 4; do zeroshot-check tests & done; wait";
    let world =
        World::with().by_ordinary_user().agent(in_turn(&[&format!("{RIGHT}; {several}; zeroshot-check")])).start();
    let runs = world.commit_counted_check(GREETS, "");
    world.agent.once("code", Turn::agree().after_running("zeroshot-check tests; echo status $?"));

    let run = reviewed(&world).run().succeeded();

    assert_eq!(runs.arrivals(), 1);
    assert_eq!(calls_of(&world, "worker")[0].output.matches("The check tests passed").count(), 5);
    assert_contains(&calls_of(&world, "code")[0].output, "passed on these very files before");
    assert_contains(&calls_of(&world, "code")[0].output, "status 0");
    assert_eq!(run.paths_in_patch(), ["greeting.txt"]);
}

#[test]
fn a_failure_is_shown_and_can_be_tried_again() {
    let asking = "zeroshot-check tests; echo status $?";
    let world =
        working(&[&format!("{RIGHT}; {asking}; touch ~/.cache/ready; {asking}; zeroshot-check nope; echo status $?")]);
    let runs = world.commit_counted_check("test -f ~/.cache/ready || { echo '  not ready: $(date) %s'; exit 3; }", "");

    alone(&world).run().succeeded();

    let output = world.agent.only_call().output;
    assert_contains(
        &output,
        "(exit status: 3). Its output:\n\n  not ready: $(date) %s\nstatus 1\nThe check tests passed",
    );
    assert_contains(&output, "status 0\nThere is no check named nope.");
    assert_contains(&output, "\n  tests\nstatus 2");
    assert_eq!(runs.arrivals(), 2);
}

#[test]
fn a_pass_does_not_outlive_the_tool_that_gave_it() {
    let tool = "$ZEROSHOT_TOOLS/bin/grep";
    let world = working(&[&format!("echo helo >greeting.txt; ln -s /bin/true {tool}; zeroshot-check; rm {tool}")]);
    world.commit_check(GREETS);

    alone(&world).run().failed_with("checks_failed");

    assert_contains(&world.agent.calls()[0].output, "The check tests passed");
}

/// The check goes on once the agent has done `meanwhile`, and ends once that has done `before_its_end`.
fn editing_during_a_check(script: &str, meanwhile: &str, before_its_end: &str) -> (String, String) {
    let wait = |name: &str| format!("until test -e ~/.cache/{name}; do sleep 0.01; done");
    let check = format!(
        "touch ~/.cache/begun; {}; status=0; ({script}) || status=1; touch ~/.cache/read; {}; exit $status",
        wait("edited"),
        wait("done")
    );
    let agent = format!(
        "zeroshot-check & {}; {meanwhile}; touch ~/.cache/edited; {}; {before_its_end}; touch ~/.cache/done; wait",
        wait("begun"),
        wait("read")
    );
    (check, agent)
}

#[test]
fn a_pass_is_not_stored_for_files_that_were_swapped_while_it_ran() {
    let wrong = "echo helo >greeting.txt";
    let (check, agent) = editing_during_a_check(GREETS, RIGHT, wrong);
    let world = working(&[&format!("{wrong}; {agent}")]);
    world.commit_check(&check);

    alone(&world).run().failed_with("checks_failed");

    let output = &world.agent.calls()[0].output;
    assert_contains(output, "The check tests passed");
    assert_contains(output, "The result is not stored, since files changed while the check ran: greeting.txt");
}

#[test]
fn an_agents_edits_during_a_check_stay_and_the_checks_own_do_not() {
    let (check, agent) =
        editing_during_a_check("echo $RANDOM >report.xml; echo more >>README.md", RIGHT, "touch new.txt");
    let world = working(&[&format!("echo helo >greeting.txt; {agent}")]);
    world.commit_check(&check);

    let run = alone(&world).run().succeeded();

    assert_eq!(run.paths_in_patch(), ["greeting.txt", "new.txt"]);
    assert_contains(&run.patch(), "+hello");
}

#[test]
fn a_file_that_an_active_agent_adds_during_a_check_stays() {
    let world = World::start();
    let logged = world.gate();
    let (check, agent) =
        editing_during_a_check("echo $RANDOM >report.xml", "eval \"$EVENT\"; touch new.txt", &logged.to_string());
    world.commit_check(&check);
    // With job control, the command cannot tell that it is in the background.
    let agent = format!("set -m; {agent}");
    let call = testkit::agent::Call { program: "codex".to_owned(), session: "one".to_owned(), ..Default::default() };
    let answer = print(&testkit::agent::closing(&call, r#"{"response": null}"#, 1));
    world.agent.once("worker", Turn::script(format!("{}{RIGHT}; {{ {agent}; }} \n{answer}", print(&opening(&call)))));
    let run = alone(&world).variable("EVENT", &print(&[message(&call, "Adding a file")])).start();
    run.wait_for_log("Adding a file");

    logged.open();

    assert_eq!(run.wait().succeeded().paths_in_patch(), ["greeting.txt", "new.txt"]);
}

#[test]
fn a_check_ends_when_its_caller_gives_up() {
    let begun = "until test -e ~/.cache/begun; do sleep 0.01; done";
    let world = working(&[&format!("{RIGHT}; zeroshot-check & {begun}; kill $!")]);
    world.commit_check("touch report.xml; test -e ~/.cache/begun || { touch ~/.cache/begun; sleep 999; }");

    let run = alone(&world).run().succeeded();

    assert_contains(&run.log(), "The check tests was stopped");
    assert_eq!(run.paths_in_patch(), ["greeting.txt"]);
}

#[test]
fn without_checks_an_agent_hears_of_none() {
    let world = working(&["command -v zeroshot-check || echo missing"]);

    alone(&world).run().succeeded();

    assert_eq!(world.agent.only_call().output, "missing\n");
    assert_lacks(&world.agent.only_call().prompt, "zeroshot-check");
}

#[test]
fn any_edit_ends_a_stored_pass_and_a_change_to_ignored_files_does_not() {
    let edits =
        ["echo a >deps/tracked", "echo b >deps/tracked", "touch empty/new", "chmod +x greeting.txt", "mv empty full"];
    let script: String =
        edits.map(|edit| format!("{edit}; zeroshot-check; date +%N >deps/log; zeroshot-check; ")).concat();
    let world = working(&[&format!("{RIGHT}; mkdir empty; zeroshot-check; {script}")]);
    world.repository.commit(&[("deps/tracked", "0\n")]);
    world.repository.commit(&[(".gitignore", "deps\n")]);
    let runs = world.commit_counted_check(GREETS, "");

    alone(&world).run().succeeded();

    assert_eq!(runs.arrivals(), 1 + edits.len());
    assert_eq!(world.agent.only_call().output.matches("very files before").count(), edits.len());
}

#[test]
fn the_new_files_of_a_check_that_an_agent_waits_for_are_removed_and_its_pass_is_stored() {
    let world = working(&[&format!("{RIGHT}; zeroshot-check; zeroshot-check")]);
    let runs = world.commit_counted_check("echo $RANDOM >report-$RANDOM.xml", "");

    assert_eq!(alone(&world).run().succeeded().paths_in_patch(), ["greeting.txt"]);

    assert_eq!(runs.arrivals(), 1);
}

#[test]
fn a_checks_edits_to_the_repositorys_files_are_taken_out_though_they_differ_each_time() {
    let world = working(&[&format!("{RIGHT}; zeroshot-check; zeroshot-check")]);
    world.commit_check("date +%N >>README.md");

    assert_eq!(alone(&world).run().succeeded().paths_in_patch(), ["greeting.txt"]);
}

#[test]
fn a_file_that_an_agent_adds_behind_a_check_in_the_background_stays() {
    let (check, agent) = editing_during_a_check("true", "touch new.txt", ":");
    let world = working(&[&format!("{RIGHT}; {agent}")]);
    world.commit_check(&check);

    assert_eq!(alone(&world).run().succeeded().paths_in_patch(), ["greeting.txt", "new.txt"]);
}

#[test]
fn a_check_never_passes_on_what_an_earlier_one_built_from_other_files() {
    let stale_build = format!("{RIGHT}; zeroshot-check build; echo helo >greeting.txt");
    let world = working(&[&format!("{stale_build}; zeroshot-check tests")]);
    let build = check("mkdir -p out; cp greeting.txt out").replace("tests", "build");
    world
        .repository
        .commit(&[(".gitignore", "out\n"), (PROJECT_FILE, &(build + &check(&format!("cd out; {GREETS}"))))]);

    alone(&world).run().failed_with("checks_failed");

    assert_contains(&world.agent.calls()[0].output, "The check tests failed");
}
