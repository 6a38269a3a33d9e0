//! A run that waits for its forge.

use testkit::forge::Site;
use testkit::forge::model::FIRST_PULL;
use testkit::forge::project::Project;
use testkit::{assert_contains, json};

#[test]
fn a_run_that_awaits_approval_is_shown_as_waiting_until_it_is_merged() {
    let project = Project::on(Site::GitHub);
    project.forge.model().rules.approval = true;
    let run = project.change("--ship");
    let browser = project.world.browser();
    let pull_request = json!([Site::GitHub.url_of(FIRST_PULL)]);
    let links_in = |selector: &str| browser.eval(&format!("$$('{selector} a').map((a) => a.href)"));

    browser.open(&run.page("")).wait_for("#waiting", "approv");
    assert_eq!(browser.texts("#state .badge.waiting"), ["Waiting"]);
    assert_eq!(links_in("#waiting"), pull_request);
    assert_contains(&browser.text(".wide .node.waiting title"), "waiting for");
    assert_contains(&browser.text(".timeline .badge.waiting"), "approv");
    browser.check_layout("waiting");

    browser.open("/ui/").wait_for("#runs .state", "approv");
    assert_eq!(browser.texts("#runs .badge.waiting"), ["Waiting"]);
    assert_eq!(links_in("#runs .state"), pull_request);

    browser.open("/ui/status").wait_for("#queue", "1 waiting");
    assert_contains(&browser.text("#queue p"), "0 of ");
    assert_contains(&browser.text("#queue p"), "and 0 queued");
    assert_eq!(links_in("#queue .state"), pull_request);

    browser.open(&run.page("")).wait_for("#state", "Waiting");
    project.forge.model().pull_mut(FIRST_PULL).is_approved = true;
    browser.wait_for("#state", "Succeeded");
    assert!(!browser.has("#waiting, .waiting"));
    project.assert_merged(&run);
}
