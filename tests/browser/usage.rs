//! Costs and budgets on the pages.

use testkit::graph::{sequence, step};
use testkit::model::{self, Model, Reply};
use testkit::service::LOOPBACK;
use testkit::stored::Stored;
use testkit::team::ADMIN;
use testkit::{Turn, World, assert_contains};

const ASK: &str =
    r#"curl -sS "$GATEWAY_BASE_URL/responses" -H "x-api-key: $GATEWAY_API_KEY" -d '{"model": "scripted"}'"#;

#[test]
fn both_budgets_are_raised_on_the_pages_and_the_cost_shows_everywhere() {
    let builder = World::with().hosted().flag("--prices", model::prices_file()).flag("--user-budget", "2");
    let world = builder.agent(|_| Turn::agree().after_running([ASK; 3].join("; "))).start();
    let (model, browser) = (Model::start(LOOPBACK, Reply::agree), world.browser_of(ADMIN));
    browser.open("/ui/usage").wait_for("#no-usage", "No agent");
    let run = world.job().through_gateway("codex", &model).variable("ZEROSHOT_BUDGET_USD", "1").start();
    let page = format!("/ui/runs/{}", run.id);

    browser.open(&page).wait_for("#raise-budget", "has spent $1.00");
    browser.check_layout("run-at-its-budget");
    browser.fill("#raise-budget [name=budgetUsd]", "7.5");
    browser.click("#raise-budget button");
    browser.wait_for("#user-budget", "$2.00 for this month");

    assert_eq!(browser.open("/ui/users").text(&format!("#user-{ADMIN} .month")), "$2.00 of $2.00");
    browser.click("[data-opens^=budget]");
    browser.fill("dialog[open] [name=budgetUsd]", "10");
    browser.click("dialog[open] .danger");

    run.wait().succeeded();
    assert_contains(&browser.open(&page).text("#cost"), "$3.00");
    assert_eq!(browser.open("/ui/").text(".runs .cost"), "$3.00");
    browser.open("/ui/usage").wait_for("#by-pull-request", "No run has opened one");
    for subject in ["repository", "model", "user", "day"] {
        assert_eq!(browser.text(&format!("#by-{subject} .cost")), "$3.00");
    }
    assert_eq!([browser.text("#by-model tbody th"), browser.text("#by-user tbody th")], ["scripted", ADMIN]);
    browser.check_layout("usage");
}

#[test]
fn the_usage_that_every_version_has_stored_opens_whole() {
    for stored in Stored::all("usage") {
        let world = stored.served_by(World::with()).start();
        let browser = world.browser();
        let run = world.client.run_with_id(world.client.list()[0]["runId"].as_str().unwrap());

        assert_eq!([browser.open(&run.page("")).text("#cost dd"), browser.text("#budget dd")], ["$2.00", "$1.50"]);
        // The page shows a year at most.
        let today = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() / 86_400;
        world.server.execute(&format!("UPDATE usage SET day = {today}"));
        assert_eq!(browser.open("/ui/usage").text("#by-model .cost"), "$2.00");
    }
}

#[test]
#[ignore = "writes this version's fixture: run it once, when a release changes the format"]
fn write_fixture() {
    let builder = World::with().flag("--prices", model::prices_file()).flag("--run-budget", "1.50");
    let world = builder.agent(|_| Turn::agree().after_running([ASK; 3].join("; "))).start();
    let model = Model::start(LOOPBACK, Reply::agree);
    // Not one of the client's templates, whose text must not get into the fixture.
    let job = world.job().graph(sequence(vec![step("work")])).startup("rm -rf .git/hooks");
    let run = job.through_gateway("codex", &model).start();
    run.awaiting("budget");
    run.force_stop();

    Stored::write("usage", &world.server);
}
