//! Profiles: made, edited, exported and run.

use nix::sys::signal::Signal;

use testkit::browser::Browser;
use testkit::client::template;
use testkit::graph::{patched, sequence, step};
use testkit::machine::public_folder;
use testkit::{Value, World, assert_contains, json};

fn save_as(browser: &Browser, name: &str) {
    browser.fill("[name=name]", name);
    browser.click("button.primary");
}

fn stored_plan(world: &World, name: &str) -> Value {
    world.api().get(&format!("/ui/profiles/{name}/runtime.json")).send().body
}

fn store(world: &World, name: &str) {
    let submission = world.job().request()["submission"].to_string();
    let request = json!({"name": name, "draft": {"graph": submission, "runtime": ""}});
    assert_eq!(world.api().post("/ui/profiles/-/save", request).send().status, 200);
}

#[test]
fn a_profile_is_made_from_a_run_changed_in_the_form_and_run_with_its_command() {
    let mut world = World::start();
    let job = world.job().template("software-change --delivery none");
    let run = job.runtime(json!({"connections": {"work": ["OPENAI_API_KEY"]}})).run().succeeded();
    let browser = world.browser();
    browser.open(&run.page("/submission")).click("a[href*=profiles][href*=run]");

    browser.type_into("#agent-code [data-sets=lane]", "claude");
    browser.fill("#agent-code [data-sets=model]", " a-stricter-model ");
    browser.type_into("#agent-code [data-sets=effort]", "high");
    browser.wait_for(".node", "a-stricter-model");
    save_as(&browser, "strict");
    browser.wait_for("h1", "strict");
    world.restart(Signal::SIGTERM);

    assert_eq!(
        browser.open("/ui/profiles").texts("tbody td")[..2],
        ["strict", "claude a-stricter-model, codex scripted"]
    );
    browser.click("tbody a");
    browser.wait_for("#export p", "ANTHROPIC_API_KEY, OPENAI_API_KEY");
    let script = format!(
        "echo '{{\"task\": \"Again\"}}' >input.json; export ANTHROPIC_API_KEY=sk-made-up-anthropic\n{}",
        browser.text("#export pre")
    );
    world.client.shell(&script, &world.repository.checkout).succeeded();
    let review = world.agent.calls().into_iter().find(|call| call.program == "claude").expect("Claude reviews");
    assert_eq!((review.model(), review.option("--effort")), ("a-stricter-model", Some("high")));
    assert!(!review.env.contains_key("OPENAI_API_KEY"), "the key of the old provider went with the node");

    browser.click("#ask-delete");
    browser.click("#delete .danger");
    browser.wait_for("main", "No profiles yet");
}

#[test]
fn the_editor_shows_every_problem_and_redraws_the_graph() {
    let world = World::start();
    let browser = world.browser();
    browser.open("/ui/profiles/-/new");

    browser.paste("[name=graph]", "{\"root\": ");
    browser.wait_for("#problems", "not valid JSON");
    let steps = Vec::from_iter((0..25).map(|number| patched(step(&format!("s{number}")), &json!({"attempts": 2}))));
    browser.paste("[name=graph]", &sequence(steps).to_string());
    browser.wait_for(".node", "s24");
    let problems = browser.texts("#problems li");
    assert_eq!(
        [&problems[0], &problems[49]],
        ["node s0: choose a model for it", "node s24: a step has exactly 1 attempt"]
    );
    assert_eq!(browser.eval("$('[name=graph]').value.split('\\n').length > 100"), true, "it was pasted on one line");
    assert_eq!(browser.texts("#agent-s0 option[value^=gemini]"), ["gemini · google", "gemini · gateway"]);
    save_as(&browser, "broken");
    browser.wait_for("[role=alert]", "would be refused");
    browser.expect_errors("400");

    browser.paste("[name=graph]", &sequence(vec![step("only")]).to_string());
    browser.wait_for(".node", "only");
    browser.click("#fit");
    browser.wait_until("$$('#problems li').length == 1");
    browser.fill("#agent-only [data-sets=model]", "m");
    browser.wait_for("#problems", "would be admitted");
    assert_eq!(browser.texts(".wide .name"), ["only", "done"]);
    save_as(&browser, "no good");
    browser.wait_for("[role=alert]", "letters, digits");
    browser.expect_errors("400");
    save_as(&browser, " mended ");
    browser.wait_for("h1", "mended");
}

#[test]
fn typing_goes_on_where_it_was_after_each_redrawing() {
    let world = World::start();
    store(&world, "mine");
    let browser = world.browser();

    browser.open("/ui/profiles/mine/edit").fill("[data-sets=model]", "half");
    browser.wait_for(".node", "half");
    browser.press("-and-half");

    assert_eq!(browser.eval("$('[data-sets=model]').value"), "half-and-half");
    browser.wait_for(".node", "half-and-half");
}

#[test]
fn what_is_typed_before_the_pages_script_has_come_is_saved() {
    let world = World::start();
    store(&world, "mine");
    let browser = world.browser();
    let typing = "document.querySelector('[data-sets=model]').value = 'early'";
    let source = format!("document.addEventListener('readystatechange', () => {typing}, {{once: true}})");
    let added = browser.devtools("Page.addScriptToEvaluateOnNewDocument", json!({"source": source}));
    browser.open("/ui/profiles/mine/edit").devtools("Page.removeScriptToEvaluateOnNewDocument", added);

    browser.click("button.primary");

    browser.wait_for("h1", "mine");
    assert_eq!(stored_plan(&world, "mine")["nodes"]["worker"]["model"], "early");
}

#[test]
fn what_the_client_shows_of_a_profile_is_uploaded_as_windows_saves_it() {
    let (world, folder) = (World::start(), public_folder());
    let script = r#"echo '{"harness": "codex", "provider": "openai", "model": "m"}' >uniform.json
        zeroshot profile set p --template pr-review --uniform-runtime-config uniform.json >/dev/null
        { printf '\xef\xbb\xbf'; zeroshot profile show p | python3 -m json.tool | sed 's/$/\r/'; } >shown.json"#;
    world.client.shell(script, folder.path()).succeeded();
    let browser = world.browser();

    browser
        .open("/ui/profiles/-/new")
        .type_into("[data-fills=graph]", folder.path().join("shown.json").to_str().unwrap());
    browser.wait_for("#problems", "would be admitted");
    save_as(&browser, "review");

    browser.wait_for("h1", "review");
    assert_eq!(world.api().get("/ui/profiles/review/graph.json").send().body, template("pr-review"));
    assert_eq!(stored_plan(&world, "review")["nodes"]["deliver"]["kind"], "comment_delivery");
}

#[test]
fn two_people_do_not_overwrite_each_other() {
    let world = World::start();
    store(&world, "shared");
    let [first, second] = [(); 2].map(|()| world.browser());
    for (browser, model) in [(&first, "first"), (&second, "second")] {
        browser.open("/ui/profiles/shared/edit").fill("[data-sets=model]", model);
    }
    let model_of = |name| stored_plan(&world, name)["nodes"]["worker"]["model"].take();

    first.click("button.primary");
    first.wait_for("h1", "shared");
    second.click("button.primary");
    second.wait_for("[role=alert]", "Someone has changed");
    assert_eq!(model_of("shared"), "first");
    store(&world, "taken");
    save_as(&second, "taken");
    second.wait_for("[role=alert]", "already");
    save_as(&second, "copy");
    second.wait_for("h1", "copy");
    assert_eq!([model_of("copy"), model_of("taken")], ["second", "worker"]);

    second.open("/ui/profiles/shared/edit").fill("[data-sets=model]", "later");
    second.click("button.primary");
    second.wait_for("h1", "shared");
    first.click("#ask-delete");
    first.click("#delete .danger");
    first.wait_for("#delete [role=alert]", "Someone has changed");
    assert_contains(&stored_plan(&world, "shared").to_string(), "later");
    [first, second].iter().for_each(|browser| browser.expect_errors("409"));
}

#[test]
fn a_workflow_is_copied_to_a_profile_and_its_runs_show_the_conductors_reason() {
    let world = World::start();
    let browser = world.browser();
    browser.open("/ui/profiles").click("#workflows a[href$='workflow=auto&delivery=none']");
    browser.wait_for("#problems", "node conductor: choose a model for it");
    let plan = browser.eval("$('[name=runtime]').value").as_str().unwrap().replace("\"\"", "\"any\"");
    browser.paste("[name=runtime]", &plan);
    browser.wait_for("#problems", "would be admitted");
    save_as(&browser, "mine");
    browser.wait_for("h1", "mine");

    let graph = world.api().get("/ui/profiles/mine/graph.json").send().body;
    assert_eq!(graph, world.api().get("/api/workflows/auto/graph.json?delivery=none").send().body);
    let answer = json!({"output": null, "signals": {"workflow": "quick"}, "diagnostic": {"message": "Only a <typo>."}});
    world.agent.once("conductor", testkit::Turn::answer(answer));
    let run = world.submit(&world.job().graph(graph).input(json!({"task": "Greet"})).request()).wait().succeeded();

    browser.open(&run.page("")).wait_for("#workflow", "Only a <typo>.");
    assert_eq!(browser.text("#workflow .badge"), "quick");
    assert!(!browser.has("#reviews"));
    browser.check_layout("conducted");
}
