//! The receipt, and an admin's project files.

use testkit::checks::{GREETS, check};
use testkit::forge::Site;
use testkit::forge::project::Project;
use testkit::{Turn, World, assert_contains, json};

#[test]
fn the_receipt_is_in_front_of_whoever_approves_and_then_names_the_commit() {
    let project = Project::on(Site::GitHub);
    project.world.repository.commit(&[("tests/<b>old.sh", "true\n")]);
    project.world.commit_check_with(GREETS, "tests = ['tests/**']\n[delivery]\napproval = true\n");
    project.work_once("echo hello >greeting.txt; rm tests/*; echo new >tests/new.sh");
    let run = project.change("--pr");
    let browser = project.world.browser();

    browser.open(&run.page("")).wait_for(".request .diff", "hello");

    assert_eq!(browser.texts("#receipt .badge"), ["passed", "accepted", "accepted"]);
    assert_contains(&browser.text("#receipt"), "fail on the old code");
    assert_contains(&browser.text("#receipt"), "by acceptance");
    assert_eq!(browser.texts("#receipt .warning"), ["The change deletes tests: “tests/<b>old.sh”."]);
    browser.check_layout("receipt");
    browser.click("#decide button[value=true]");
    run.wait().succeeded();
    browser.wait_for("#receipt", &project.forge.only_pull().head[..12]);
    assert_contains(&browser.text("#receipt"), "Approved by a person");
    browser.click("#receipt li a");
    browser.wait_for(".log", "The check tests passed in");
}

#[test]
fn a_run_without_checks_shows_how_to_add_one_and_an_admin_can_store_it() {
    let world = World::with_agent(|_| Turn::agree().after_running("touch new.txt"));
    let browser = world.browser();
    browser.open(&world.job().run().succeeded().page(""));
    assert_eq!(browser.text("#no-checks pre"), check("make test").trim());

    browser.open("/ui/projects").fill("#new [name=repository]", &world.repository.url);
    browser.fill("#new [name=text]", &check("echo FAIL: '<b>'; false"));
    browser.click("#new button");
    browser.wait_for("#projects pre", "echo FAIL: '<b>'");
    browser.check_layout("projects");

    browser.open(&world.job().run().failed_with("checks_failed").page(""));
    assert_eq!(browser.texts("#receipt .badge"), ["failed"]);
    assert_contains(&browser.text(".excerpt"), "FAIL: <b>");
    browser.check_layout("checks-failed");

    browser.open("/ui/projects").click("#projects [data-opens]");
    browser.click("#projects dialog .danger");
    browser.wait_until("!document.querySelector('#projects pre')");
    assert_eq!(world.api().get("/api/projects").send().body, json!({"projects": []}));
}
