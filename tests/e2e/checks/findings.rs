//! What reviewers and people are told about a change's tests.

use nix::sys::signal::Signal;
use testkit::checks::{GREETS, PROJECT_FILE, check};
use testkit::rest::openai_connection;
use testkit::{World, assert_contains, assert_lacks, json};

use super::{calls_of, reviewed, working};

const SUITE: &str = "for test in tests/*.py; do PYTHONPATH=. python3 $test; done";
const TESTS: &str = "tests = [\"tests/**\"]\n";
/// The file keeps its size, so Python would take what it has compiled from the other version.
const FIX: &str = "sed -i 's/a - b/a + b/' sums.py";
const TELLING_TEST: &str = "echo 'import sums; assert sums.add(2, 1) == 3' >tests/new.py";

fn with_sums(world: &World) {
    world.repository.commit(&[
        (".gitignore", "__pycache__\n"),
        ("sums.py", "def add(a, b): return a - b\n"),
        ("tests/zero.py", "import sums\nassert sums.add(1, 0) == 1\nassert sums.add(0, 0) == 0\n"),
        ("tests/moved.py", "import sums\n"),
        ("tests/dropped.py", "pass\n"),
    ]);
}

#[test]
fn new_tests_are_run_on_the_old_code_and_the_reviewers_get_the_new() {
    let world = working(&[&format!("{FIX}; {TELLING_TEST}")]);
    with_sums(&world);
    let runs = world.commit_counted_check(SUITE, TESTS);
    world.agent.once("code", testkit::Turn::agree().after_running(format!("{SUITE} && echo passes")));

    let run = reviewed(&world).run().succeeded();

    let reviewer = calls_of(&world, "code").remove(0);
    assert_contains(&reviewer.prompt, "Check `tests`: the new tests fail on the old code");
    assert_eq!(reviewer.output, "passes\n");
    assert_eq!((runs.arrivals(), &run.shown()["checks"][0]["passed"]), (2, &json!(true)));
    assert_eq!(run.paths_in_patch(), ["sums.py", "tests/new.py"]);
}

#[test]
fn weak_tests_and_edits_to_ci_are_reported_and_hold_nothing_back() {
    let weakening = "sed -i 3d tests/zero.py; rm tests/dropped.py; mv tests/moved.py tests/here.py";
    let world =
        working(&[&format!("{FIX}; {weakening}; mkdir -p .github/workflows; touch '.github/workflows/`a`.yml'")]);
    with_sums(&world);
    world.commit_check_with(SUITE, TESTS);

    reviewed(&world).run().succeeded();

    let prompt = calls_of(&world, "code").remove(0).prompt;
    assert_contains(&prompt, "pass on the old code too, so they do not prove the change");
    assert_contains(&prompt, "- The change deletes tests: `tests/dropped.py`.\n");
    assert_contains(&prompt, "- The change shrinks tests: `tests/zero.py`.\n");
    assert_contains(&prompt, "- The change edits CI files: `.github/workflows/?a?.yml`.\n");
}

#[test]
fn a_change_to_only_tests_or_only_code_needs_no_second_run() {
    let world = working(&[FIX, "echo pass >tests/new.py"]);
    with_sums(&world);
    let runs = world.commit_counted_check(SUITE, TESTS);

    for expected in [1, 2] {
        assert_lacks(&reviewed(&world).run().succeeded().log(), "old code");
        assert_eq!(runs.arrivals(), expected);
    }
}

#[test]
fn a_crash_while_the_old_code_is_in_place_loses_no_work() {
    let mut world = working(&[&format!("{FIX}; {TELLING_TEST}")]);
    with_sums(&world);
    let gate = world.gate();
    let runs = world.commit_counted_check(&format!("grep -q + sums.py || {gate}; {SUITE}"), TESTS);
    let run = reviewed(&world).start();
    gate.wait_for_arrivals(1);

    world.restart(Signal::SIGKILL);

    let run = run.wait().failed_with("runtime_lost");
    assert_eq!(run.paths_in_patch(), ["sums.py", "tests/new.py"]);
    gate.open();
    let successor = run.go_on("resume", json!({"connections": openai_connection()})).wait().succeeded();
    assert_eq!(successor.paths_in_patch(), ["sums.py", "tests/new.py"]);
    // The pass is taken over, and only the run on the old code is repeated.
    assert_eq!(runs.arrivals(), 3);
}

#[test]
fn the_old_code_is_built_before_the_new_tests_run_on_it() {
    let world = working(&[&format!("{FIX}; {TELLING_TEST}")]);
    with_sums(&world);
    // The new code is built as a second begins, so the old code would be built in that second too.
    let next_second = "python3 -c 'import time; time.sleep(1.02 - time.time() % 1)'";
    let build = format!("if grep -q + sums.py; then {next_second}; fi; mkdir -p out; cp sums.py out");
    let build = check(&build).replace("tests", "build");
    let suite = check(&SUITE.replace("PYTHONPATH=.", "PYTHONPATH=out")) + TESTS;
    world.repository.commit(&[(".gitignore", "out\n"), (PROJECT_FILE, &(build + &suite))]);

    assert_contains(&reviewed(&world).run().succeeded().log(), "the new tests fail on the old code");
}

#[test]
fn a_test_that_has_moved_is_neither_new_nor_deleted() {
    let world = working(&[
        &format!("{FIX}; mv tests/zero.py tests/z.py"),
        "mv tests/zero.py tests/z.py; echo pass >>tests/z.py",
    ]);
    with_sums(&world);
    world.commit_check_with(SUITE, TESTS);

    for _ in 0..2 {
        let log = reviewed(&world).run().succeeded().log();
        assert_lacks(&log, "old code");
        assert_lacks(&log, "deletes tests");
    }
}

#[test]
fn a_check_that_mends_the_files_itself_and_patterns_that_match_nothing_are_reported() {
    let world = working(&["echo helo >greeting.txt"]);
    world.commit_check_with(&format!("sed -i s/helo/hello/ greeting.txt; {GREETS}"), "tests = 'test/**'");

    let log = reviewed(&world).run().succeeded().log();

    assert_contains(&log, "A check passed after editing files, and the change lacks those edits: greeting.txt");
    assert_contains(&log, "No file matches the `tests` of the check tests: test/**");
}
