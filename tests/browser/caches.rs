//! The caches' page.

use testkit::checks::PROJECT_FILE;
use testkit::{World, assert_contains};

#[test]
fn an_entry_is_listed_with_its_run_and_can_be_cleared() {
    let world = World::start();
    world.repository.commit(&[(PROJECT_FILE, "install.run = 'mkdir deps'")]);
    let run = world.job().run().succeeded();
    let browser = world.browser();

    browser.open("/ui/caches").wait_for("#caches tbody", &world.repository.url);

    assert_contains(&browser.text("#caches tbody"), "Install");
    assert_eq!(browser.texts(&format!("#caches a[href$='{}']", run.id)).len(), 1);
    browser.check_layout("caches");
    browser.click("#caches tbody [data-opens]");
    browser.click("dialog[open] .danger");
    browser.wait_for("#caches", "There is no entry yet");
}
