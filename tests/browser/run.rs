//! A run's overview, its executions and its actions.

use nix::sys::signal::Signal;

use testkit::browser::{Browser, ENTER, TAB};
use testkit::forge::Site;
use testkit::forge::model::{Ci, FIRST_PULL};
use testkit::forge::project::Project;
use testkit::graph::{group, record, rooted_at, step};
use testkit::prompt::review;
use testkit::push::branch_of;
use testkit::{Gate, Turn, World, assert_contains, assert_lacks, json};

const REVIEWED: &str = "software-change --delivery none";

/// Each node of the drawing that is on the screen, as `NAME: STATE`.
fn nodes(browser: &Browser) -> Vec<String> {
    browser.texts(".wide .node title")
}

#[test]
fn a_live_run_is_followed_to_its_end() {
    let (world, [startup, work, repair]) = (World::start(), [(); 3].map(|()| Gate::closed()));
    world.agent.once("worker", Turn::agree().after_running(&work));
    world.agent.once("code", Turn::answer(review("rejected", "Mind the gap")));
    let run = world.job().template(REVIEWED).plan(json!({})).startup(format!("echo warming up; {startup}")).start();
    let browser = world.browser();
    browser.open(&run.page("")).eval("window.wasLoadedOnce = true");

    browser.wait_for("#latest", "warming up");
    assert_eq!(browser.texts("#state"), ["Preparing"]);
    assert_eq!(nodes(&browser), ["worker: step", "acceptance: verifier", "code: verifier", "done: success"]);
    startup.open();
    browser.wait_for(".node.running", "worker");
    assert_eq!(browser.texts(".wide .caption text"), ["all accepted", "↻ round 1 of 10"]);

    world.agent.once("worker", Turn::agree().after_running(&repair));
    work.open();
    browser.wait_for(".caption", "round 2 of 10");
    let in_repair =
        ["worker: running", "acceptance: accepted in round 1", "code: rejected in round 1", "done: success"];
    assert_eq!(nodes(&browser), in_repair);
    assert_eq!(browser.texts(".review.objected"), ["coderejected Mind the gap"]);

    repair.open();
    browser.wait_for("#state", "Succeeded");
    assert_eq!(nodes(&browser), ["worker: done", "acceptance: accepted", "code: accepted", "done: reached"]);
    let steps = browser.texts(".timeline tbody th").join(", ").replace("Queue, ", "").replace(", Saving", "");
    assert_eq!(steps, "Checkout, Startup, Round 1, worker, acceptance, code, Round 2, worker, acceptance, code");
    assert_eq!(browser.texts("#reviews h3"), ["Round 2", "Round 1"]);
    assert_contains(&browser.text(".facts"), "Tokens72");
    assert_eq!(browser.eval("[wasLoadedOnce, document.title]"), json!([true, "Succeeded: A test · zeroshot-target"]));
    assert!(!browser.has("[data-elapsed], #ask-stop, #latest"));
}

#[test]
fn an_execution_shows_its_input_answer_tokens_and_transcript() {
    let world = World::start();
    let complaint = "Line one\n".repeat(1000) + "The last line";
    world.agent.once("worker", Turn::agree().after_running("echo from the worker"));
    world.agent.once("code", Turn::answer(review("rejected", &complaint)).after_running("echo from the code"));
    let run = world.job().template(REVIEWED).plan(json!({})).run().succeeded();
    let browser = world.browser();

    browser.open(&run.page("")).click(".review.objected a[href$='#answer']");

    browser.wait_for(".log", "from the code");
    assert_lacks(&browser.text(".log"), "from the worker");
    assert_eq!(browser.texts("#outcome"), ["rejected"]);
    assert_eq!(browser.text("#answer dd"), complaint);
    assert_contains(&browser.text("#values"), "Say hello");
    assert_contains(&browser.text("#execution .facts"), "10 in, 2 out");
    browser.click("#execution .buttons a");
    browser.wait_for("#outcome", "accepted");
}

#[test]
fn a_failure_shows_its_cause_and_last_lines_without_a_scroll() {
    let world = World::with_agent(|_| Turn::script("seq 300 >&2; echo 'the model is overloaded' >&2; exit 3"));
    let of_hook = world.job().startup("seq 300; echo 'no such package'; exit 7").run();
    let of_agent = world.job().startup("echo unrelated").run().failed_with("worker_failed");
    let browser = world.browser();

    for (run, cause, last_line) in [(of_hook, "status: 7", "no such package"), (of_agent, "status: 3", "overloaded")] {
        browser.open(&run.page(""));
        assert_contains(&browser.text("#failure p"), cause);
        assert_contains(&browser.text("#failure .log"), last_line);
        assert_lacks(&browser.text("#failure"), "unrelated");
        for (width, height) in [(1280, 720), (375, 667)] {
            browser.resize(width, height);
            assert_eq!(
                browser.eval("$('#failure .line:last-child').getBoundingClientRect().bottom < innerHeight"),
                true
            );
        }
    }
}

#[test]
fn a_run_is_stopped_from_the_keyboard_after_a_confirmation() {
    let world = World::for_trail().start();
    let (run, _gate) = world.held_run();
    let browser = world.browser();
    browser.open(&run.page(""));

    browser.type_into("#ask-stop", ENTER);
    browser.press(ENTER);
    assert!(!browser.has("dialog[open]"), "the first choice is to cancel");
    assert_eq!(run.phase(), "running");
    browser.press(&[ENTER, TAB, ENTER].concat());

    browser.wait_for("#state", "Stopped");
    browser.wait_until("!$('dialog[open]')");
    run.wait().failed_with("force_stopped");
    assert_eq!(nodes(&browser)[..3], ["one: accepted", "two: interrupted", "three: verifier"]);
    assert_contains(&browser.text("#resume button"), "Resume at ");
}

#[test]
fn a_checkpoints_command_resumes_and_the_successor_shows_what_it_took_over() {
    let world = World::for_trail().start();
    let run = world.failed_run();
    let browser = world.browser();
    browser.open(&run.page("/checkpoints"));
    assert_eq!(browser.texts(".checkpoint h2")[..3], ["As it ended, at two", "Before two", "Before one"]);
    browser.fill("input[data-target-name]", "team's");
    assert_contains(&browser.text(".checkpoint pre"), r"--target 'team'\''s'");
    browser.fill("input[data-target-name]", "mine");

    browser.devtools(
        "Browser.grantPermissions",
        json!({"permissions": ["clipboardReadWrite", "clipboardSanitizedWrite"]}),
    );
    browser.click(&format!("#checkpoint-{} [data-copy]", run.checkpoints()[1].id));
    browser.wait_for("[data-copy]", "Copied");
    let copied = browser.eval("navigator.clipboard.readText()");
    let successor = run.successor(world.client.shell(copied.as_str().unwrap(), &world.repository.checkout));

    successor.wait().succeeded();
    browser.open(&run.page("")).click("#attempts a:last-child");
    browser.wait_for("#state", "Succeeded");
    assert_eq!(nodes(&browser), ["one: accepted", "two: accepted", "three: accepted", "done: reached"]);
    assert_eq!(browser.texts(".timeline tr:has(.quiet) th"), ["one"]);
    assert_contains(&browser.text(".timeline"), "Restore");
}

#[test]
fn discarding_keeps_the_patch_and_deleting_removes_every_attempt() {
    let world = World::for_trail().start();
    let first = world.failed_run();
    let last = first.resume().wait().succeeded();
    let other = world.trail().run();
    let browser = world.browser();
    assert!(!browser.open(&first.page("")).has("#ask-delete, #ask-discard"));
    world.api().post(&first.page("/delete"), "{}").send().refused_with(409, "request.conflict");

    browser.open(&last.page("/checkpoints")).click("#ask-discard");
    browser.click("#discard .danger");
    browser.wait_for("#checkpoints", "discarded");
    assert!(world.server.layers(&first.id).is_empty());
    assert_contains(&last.patch(), "+three");

    browser.click("#ask-delete");
    assert_contains(&browser.text("#delete"), "all 2 attempts");
    browser.click("#delete .danger");
    browser.wait_until("location.pathname == '/ui/' && $$('.runs tbody tr').length == 1");
    assert_eq!(world.client.list().len(), 1);
    let patches = world.server.storage().join("patches").read_dir().unwrap().flatten();
    assert_eq!(Vec::from_iter(patches.map(|patch| patch.file_name())), [format!("{}.patch", other.id).as_str()]);
}

#[test]
fn a_live_run_is_neither_deleted_nor_discarded() {
    let world = World::for_trail().start();
    let (run, gate) = world.held_run();

    for action in ["/delete", "/discard"] {
        world.api().post(&run.page(action), "{}").send().refused_with(409, "request.conflict");
    }

    gate.open();
    assert_eq!(run.wait().succeeded().trail(), "one two three");
}

#[test]
fn the_pull_request_is_linked_while_the_run_waits_for_it() {
    let project = Project::on(Site::GitLab);
    project.forge.model().rules.passing_test = true;
    project.forge.model().ci = Ci::Unreported;
    let run = project.change("--ship");
    let browser = project.world.browser();

    browser.open(&run.page("")).wait_for("#latest", "Waiting for");

    let branch = format!("https://gitlab.com/acme/app/-/tree/{}", branch_of(&run));
    assert_eq!(browser.eval("$$('#delivered a').map((a) => a.href)"), json!([Site::GitLab.url_of(FIRST_PULL), branch]));
}

#[test]
fn a_map_counts_its_items_and_a_long_timeline_has_pages() {
    let world = World::start();
    let items = record(&[("items", json!({"kind": "array", "items": {"kind": "null"}}), true)]);
    let over = json!({"source": "state", "path": ["items"]});
    let map = group("map", "each", json!({"state": items, "over": over, "maxItems": 7, "body": step("work")}));
    let rounds = group("loop", "again", json!({"state": items, "maxIterations": 30, "body": map}));
    let done = json!({"kind": "succeed", "name": "done", "output": {"kind": "null"}, "bindings": []});
    let mut graph = rooted_at(group("seq", "run", json!({"state": items, "children": [rounds, done]})));
    graph["initialInput"] = items;
    let run = world.job().graph(graph).input(json!({"items": vec![(); 7]})).run().succeeded();
    let browser = world.browser();

    browser.open(&run.page(""));

    assert_eq!(nodes(&browser), ["work: 7 of 7 done", "done: reached"]);
    assert_eq!(browser.texts(".wide .caption text"), ["for each of items", "↻ round 30 of 30"]);
    assert_eq!(browser.texts(".timeline a[href*=executions]").len(), 10);
    browser.click(".paging a");
    browser.wait_until("$$('.timeline a[href*=executions]').length == 200");
}

#[test]
fn an_open_page_rides_through_a_restart_of_the_server() {
    let mut world = World::for_trail().start();
    let (run, _gate) = world.held_run();
    let browser = world.browser();
    browser.open(&run.page("")).wait_for(".node.running", "two");

    world.server.stop(Signal::SIGKILL);
    browser.wait_for("#connection", "Reconnecting");
    world.server.start_again();

    browser.wait_for("#failure", "runtime_lost");
    browser.wait_until("$('#connection').textContent == ''");
    browser.allow_errors("net::ERR_");
}

#[test]
fn the_submission_is_shown_and_given_back_as_it_was_received() {
    let world = World::start();
    let request = world.job().startup("echo hi").request();
    let run = world.submit(&request).wait();
    let browser = world.browser();

    browser.open(&run.page("/submission"));

    assert_eq!(browser.eval("JSON.parse($('#received').textContent)"), request["submission"]);
    assert_eq!(world.api().get(&run.page("/submission.json")).send().body, request["submission"]);
    assert_lacks(&browser.text("html"), testkit::job::OPENAI_KEY);
}
