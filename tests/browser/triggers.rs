//! The page of triggers.

use testkit::forge::Site;
use testkit::forge::project::Project;
use testkit::{World, assert_contains, json};

#[test]
fn a_trigger_is_added_shows_its_last_poll_and_error_and_is_deleted() {
    let project = Project::in_world(World::with().with_quick_triggers(), Site::GitHub);
    let world = &project.world;
    project.prepare_trigger();
    let browser = world.browser();

    browser.open("/ui/triggers").fill("#new [name=repository]", "acme/app");
    browser.fill("#new [name=label]", "<b>go");
    browser.fill("#new [name=dollarsPerDay]", "12.5");
    browser.click("#new button");
    browser.wait_for("#triggers", "0 of 10 runs, and $0.00 of $12.50");
    assert_eq!(browser.texts("#triggers code"), ["<b>go", "reviewed"]);

    world.put("connections/forge", json!({"GH_TOKEN": "made-up-and-revoked"}));
    world.after_a_poll();
    browser.open("/ui/triggers");
    assert_contains(&browser.text("#triggers section > .failed"), "Bad credentials");
    assert_eq!(browser.texts("#triggers time").len(), 2);
    browser.check_layout("triggers");

    browser.click("#triggers [data-opens]");
    browser.click("#triggers dialog .danger");
    browser.wait_until("!document.querySelector('#triggers section')");
}
