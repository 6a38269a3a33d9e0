//! A person steers, approves, answers, resumes and follows up, on a phone.

use nix::sys::signal::Signal;
use testkit::browser::Browser;
use testkit::forge::project::Project;
use testkit::forge::{Site, TOKEN};
use testkit::graph::{sequence, step};
use testkit::job::OPENAI_KEY;
use testkit::rest::NEEDS_APPROVAL;
use testkit::{Turn, World, assert_contains, json};

fn phone(world: &World) -> Browser {
    let browser = world.browser();
    browser.resize(375, 740);
    browser
}

/// The check ends on a wide screen.
fn check_layout_on_phone(browser: &Browser, name: &str) {
    browser.check_layout(name);
    browser.resize(375, 740);
}

#[test]
fn a_person_objects_approves_after_a_restart_and_follows_up_to_one_pull_request() {
    let mut project = Project::on(Site::GitHub);
    project.world.repository.commit(&[NEEDS_APPROVAL]);
    project.work_once("echo helo >greeting.txt");
    let browser = phone(&project.world);
    browser.open("/ui/");
    let run = project.change("--pr");

    browser.wait_for("#needing", "for approval");
    assert_contains(browser.eval("document.title").as_str().unwrap(), "(1) Runs");
    check_layout_on_phone(&browser, "needing");
    browser.click("#needing .title a");
    browser.wait_for(".request .diff", "helo");
    assert_eq!(browser.texts(".request .review .badge"), ["accepted", "accepted"]);
    check_layout_on_phone(&browser, "approval");
    browser.click("#decide button[value=false]");
    browser.wait_for("#decide [role=alert]", "An objection needs a text");
    browser.expect_errors("400");
    browser.type_into("#decide textarea", "It is spelled <b>hello</b>");
    browser.click("#decide button[value=false]");

    browser.wait_for(".request .change", "repairs.txt");
    assert_contains(&browser.text(".request .change"), "hello");
    assert_eq!(browser.text(".message .prose"), "It is spelled <b>hello</b>");
    assert_contains(&browser.text(".message .receipts"), "worker-5");
    project.world.restart(Signal::SIGKILL);
    assert_eq!(project.forge.model().branches(), ["main"]);
    browser.click("#decide button[value=true]");
    browser.wait_for("#state", "Succeeded");

    project.work_once("echo goodbye >farewell.txt");
    browser.type_into("#follow-up [name=text]", "Say goodbye too");
    browser.type_into("#follow-up [name$=OPENAI_API_KEY]", &format!(" {OPENAI_KEY}\n"));
    browser.type_into("#follow-up [name$=GH_TOKEN]", TOKEN);
    check_layout_on_phone(&browser, "follow-up");
    browser.click("#follow-up button");
    browser.wait_for(".request .change", "farewell.txt");
    assert_ne!(browser.address(), run.page(""));
    browser.click("#decide button[value=true]");
    browser.wait_for("#state", "Succeeded");

    let pull = project.forge.only_pull();
    let files = ["greeting.txt", "farewell.txt"].map(|file| project.forge.model().file(&pull.branch, file).unwrap());
    assert_eq!(files, ["hello", "goodbye"]);
    assert_eq!(browser.open("/ui/").eval("document.title"), "Runs · zeroshot-target");
    browser.allow_errors("ERR_CONNECTION");
}

#[test]
fn a_person_steers_pauses_stops_and_resumes_with_a_stored_connection() {
    let world = World::start();
    let gate = world.gate();
    let held = || Turn::agree().after_running(&gate);
    world.agent.once("one", held());
    let run = world.job().graph(sequence(vec![step("one"), step("two")])).plan(json!({})).start();
    gate.wait_for_arrivals(1);
    let browser = phone(&world);
    browser.open(&run.page(""));

    // What is typed must survive the page's updates.
    browser.type_into("#steer textarea", "Use tabs");
    browser.click("#pause button");
    browser.wait_for("#state", "Pausing");
    browser.click("#steer button");
    browser.wait_for(".message .receipts", "one-1");
    browser.wait_for("#resume-paused", "Paused at two");
    check_layout_on_phone(&browser, "paused");
    world.agent.once("two", held());
    browser.type_into("#resume-paused textarea", "And be brief");
    browser.click("#resume-paused button");
    gate.wait_for_arrivals(2);
    browser.wait_for("#messages", "two-2");
    browser.click("#ask-stop");
    browser.click("#stop button.danger");
    browser.wait_for("#resume", "OPENAI_API_KEY");

    browser.open("/ui/connections").fill("[name=key]", "openai");
    browser.fill("[name=name1]", "OPENAI_API_KEY");
    browser.fill("[name=value1]", OPENAI_KEY);
    browser.click("#new button");
    browser.wait_for("#connections", "OPENAI_API_KEY");
    check_layout_on_phone(&browser, "direct-connections");
    assert!(!browser.open(&run.page("")).has("#resume .secret"));
    assert_eq!(browser.text("#resume button"), "Resume at two");
    browser.click("#resume button");
    browser.wait_for("#state", "Succeeded");

    let calls = world.agent.calls();
    assert_eq!(Vec::from_iter(calls.iter().map(|call| call.model())), ["one", "one", "two", "two"]);
    assert!(["Use tabs", "And be brief"].iter().all(|text| calls[3].prompt.contains(text)));
}

#[test]
fn a_question_has_a_form_for_its_answer() {
    let world = World::start();
    let browser = phone(&world);
    let run = world.job().asking("Ship <i>it</i>?", json!({})).start();

    browser.open(&run.page("")).wait_for("#answer .prose", "Ship <i>it</i>?");
    check_layout_on_phone(&browser, "question");
    browser.click("#answer [value=yes]");
    browser.type_into("#answer [name$=count]", "007");
    browser.click("#answer button");

    browser.wait_for("#state", "Succeeded");
    assert_contains(&browser.open(&run.page("/executions/2")).text("#answer"), "7");
}
