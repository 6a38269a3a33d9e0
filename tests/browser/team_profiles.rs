//! A team's stored profiles in the editor.

use testkit::graph::{sequence, step};
use testkit::later_client::DIALECT_D;
use testkit::model::KEY;
use testkit::recordings::agreeing;
use testkit::team::ADMIN;
use testkit::{Turn, World, assert_contains, json};

#[test]
fn gemini_is_chosen_in_the_profile_editor_and_started_from_the_page() {
    let world = World::with().hosted().agent(|call| Turn::events(&agreeing(call, "success"))).start();
    world.agent.also_as("gemini");
    world.client.store("org", "google", json!({"GEMINI_API_KEY": KEY}));
    let browser = world.browser_of(ADMIN);
    browser.open("/ui/profiles/-/new");
    browser.paste("[name=graph]", &sequence(vec![step("only")]).to_string());
    browser.wait_for(".node", "only");
    browser.type_into("#agent-only [data-sets=lane]", "gemini");
    browser.fill("#agent-only [data-sets=model]", "m");
    browser.wait_for("#problems", "would be admitted");
    browser.fill("[name=name]", "twin");
    browser.click("button.primary");
    browser.wait_for("#agents", "gemini · google");

    browser.fill("#start [name=title]", "From the page");
    browser.fill("#start [name=repository]", &world.repository.url);
    browser.fill("#start [name=revision]", &world.repository.head());
    browser.click("#start button");

    browser.wait_for("#state", "Succeeded");
    let token = &world.agent.only_call().env["GEMINI_API_KEY"];
    assert!(token.starts_with("zs-") && !token.contains(KEY), "{token} is not the proxy's token");
    let run = world.client.run_with_id(world.client.list()[0]["runId"].as_str().unwrap());
    assert_eq!(run.phase(), "finished");
    assert_contains(&world.client.ask("profile list").to_string(), "twin");
}

#[test]
fn a_stored_profile_keeps_its_authors_meaning() {
    let world = World::with().hosted().agent(|_| Turn::script("exit 1")).start();
    let mut submission =
        world.job().graph(sequence(vec![step("work"), step("last")])).plan(json!({})).request()["submission"].take();
    let set = json!({"scope": "user", "name": "later", "graph": submission["graph"].take(), "runtime": submission["runtime"]});

    assert_eq!(world.later_client(DIALECT_D).post("/native-v2/hosted/profiles/set", &set).status, 200);

    world.job().profile(Some("later")).input(json!({})).run().failed_with("unhandled");
    let browser = world.browser_of("ada");
    assert_eq!(browser.open("/ui/profiles/user:later/edit").eval("$('[name=edition]').value"), "second");
}
