//! The history of runs, and the server's status.

use testkit::browser::{Browser, END};
use testkit::{Gate, World, assert_contains, json};

/// Makes 9,999 older copies of the one run in a ledger, since running that many would take most of an hour.
const COPY_THE_RUN: &str = "
    WITH RECURSIVE copies(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM copies WHERE n < 9999),
         named(n, id) AS (SELECT n, '01900000-0000-7000-8000-' || substr('' || (1000000000000 + n), 2) FROM copies)
    INSERT INTO runs (id, chain, submitted_at, origin, title, source, size, connections, head, state, started_at,
                      finished_at)
    SELECT named.id, named.id, submitted_at, origin, 'Chore ' || n || '.', source, size, connections, head, state,
           started_at, finished_at
    FROM named, runs";

/// Takes the client off the `PATH`, and has `pip install --target` give the wheels that are already unpacked.
const BEFORE_INSTALLING: &str = r#"
    wheels=$(realpath "$(command -v zeroshot)") PATH=/usr/bin:/bin
    pip() { ln -s "${wheels%/*/*/*}" "$3"; }
    rm -r ~/.config/zeroshot"#;

fn titles(browser: &Browser) -> Vec<String> {
    browser.texts(".runs .title a")
}

fn wait_for_titles(browser: &Browser, wanted: &[&str]) {
    browser
        .wait_until(&format!("$$('.runs .title a').map((a) => a.textContent).join() == {}", json!(wanted.join(","))));
}

#[test]
fn the_commands_on_an_empty_history_work_and_the_run_appears_by_itself() {
    let world = World::start();
    let browser = world.browser();
    browser.open("/");
    let [register, submit] = [0, 1].map(|index| browser.eval(&format!("$$('#welcome pre')[{index}].textContent")));
    let (install, register) = register.as_str().unwrap().split_once('\n').unwrap();
    assert_contains(install, "pip install");

    let script = format!("{BEFORE_INSTALLING}\n{install}\n{register}\n{}", submit.as_str().unwrap());
    world.client.shell(&script, &world.repository.checkout).succeeded();

    browser.wait_for(".runs tr", "Succeeded");
    let row = browser.texts(".runs tbody td");
    assert_eq!([&row[1], &row[5]], ["Version flag", "36"]);
    assert!(row[2].ends_with("acme/appmain"), "{row:?}");
    browser.click(".runs .title a");
    browser.wait_for("h1", "Version flag");
    assert_contains(&browser.address(), world.client.list()[0]["runId"].as_str().unwrap());
}

#[test]
fn a_run_is_found_among_ten_thousand() {
    let world = World::start();
    let oldest = world.job().flag("--title", "Прибрать 100% [in] the Café").run();
    world.server.execute(COPY_THE_RUN);
    let browser = world.browser();

    browser.open("/ui/");
    let weight = browser.eval("performance.getEntries().reduce((sum, it) => sum + (it.initiatorType == 'fetch' ? 0 : it.decodedBodySize ?? 0), 0)");
    assert!((20_000..150_000).contains(&weight.as_u64().unwrap()), "the first page weighs {weight} bytes");
    assert_eq!([&titles(&browser)[0], &titles(&browser)[49]], ["Chore 9999.", "Chore 9950."]);
    browser.click("[rel=next]");
    browser.wait_for(".runs tbody:first-of-type", "Chore 9949.");
    browser.click("[rel=prev]");
    browser.wait_for(".runs tbody:first-of-type", "Chore 9999.");
    assert!(!browser.has("[rel=prev]"));

    browser.press("/ CAFÉ  прибрать ");
    wait_for_titles(&browser, &["Прибрать 100% [in] the Café"]);
    browser.open(&browser.address()).click(".runs .title a");
    browser.wait_for(".run-id", &oldest.id);

    for (search, found) in
        [("%25+[in]", 1), ("*", 0), ("?", 0), ("_", 0), ("'", 0), (&oldest.id, 1), ("chore+4321.", 1)]
    {
        assert_eq!(titles(browser.open(&format!("/ui/?q={search}"))).len(), found, "for {search}");
    }
    browser.open("/ui/?q=chore+77.").click("[rel=next]");
    browser.wait_for(".runs tbody:last-of-type", "Chore 77.");
}

#[test]
fn filters_live_in_the_address_and_attempts_stay_together() {
    let world = World::for_trail().start();
    let other = world.git.publish("acme/other", &[("README.md", "Another.\n")]);
    world.fail_next("two");
    let first = world.trail().flag("--title", "Resumed").run();
    let elsewhere = world.trail().flag("--repository", &other.url).flag("--revision", &other.head());
    elsewhere.flag("--title", "Failed").startup("false").run();
    let gate = world.hold_next("one");
    let stopped = world.trail().flag("--title", "Stopped").start();
    gate.wait_for_arrivals(1);
    let browser = world.browser();

    browser.open("/ui/").type_into("[name=state]", "Active");
    wait_for_titles(&browser, &["Stopped"]);
    assert_eq!(browser.address(), "/ui/?state=active");
    stopped.force_stop();
    browser.wait_for("#runs", "No run matches");
    first.resume().wait().succeeded();

    assert_eq!(titles(browser.open("/ui/")), ["Resumed", "Attempt 1", "Stopped", "Failed"]);
    assert_eq!(titles(browser.open("/ui/?state=failed")), ["Failed"]);
    assert_eq!(titles(browser.open("/ui/?state=stopped")), ["Stopped"]);
    assert_eq!(titles(browser.open("/ui/?state=succeeded")), ["Resumed", "Attempt 1"]);
    assert_eq!(titles(browser.open(&format!("/ui/?q={}", first.id))), ["Resumed", "Attempt 1"]);
    browser.open("/ui/").type_into("[name=repository]", END);
    wait_for_titles(&browser, &["Failed"]);
    assert_eq!(titles(browser.open(&browser.address())), ["Failed"]);
}

#[test]
fn times_are_in_the_readers_zone() {
    let world = World::start();
    world.job().run();
    let browser = world.browser();
    browser.devtools("Emulation.setTimezoneOverride", json!({"timezoneId": "Asia/Kathmandu"}));

    browser.open("/ui/");

    let utc_minute = browser.eval("new Date($('time').dateTime).getUTCMinutes()").as_u64().unwrap();
    assert_contains(&browser.text("time"), &format!(":{:02}", (utc_minute + 45) % 60));
}

#[test]
fn the_status_shows_the_version_the_queue_the_disk_and_the_agents() {
    let (world, gate) = (World::with().flag("--max-runs", "1").start(), Gate::closed());
    std::fs::remove_file(world.agent.folder().join("claude")).unwrap();
    world.job().flag("--title", "First").startup(format!("head -c 3M /dev/zero >big; {gate}")).start();
    world.job().flag("--title", "Second").start();
    gate.wait_for_arrivals(1);
    let browser = world.browser();

    browser.open("/ui/status").wait_for("#disk", "Workspaces3.0 MiB");

    assert_contains(&browser.text("#server"), env!("CARGO_PKG_VERSION"));
    browser.wait_for("#agents", "codex");
    assert_eq!(browser.texts("#agents .badge")[..2], ["Found", "Not found"]);
    assert_eq!(browser.texts("#queue .badge"), ["Preparing", "Queued"]);
    assert_contains(&browser.text("#queue"), "1 of 1 slots at work, and 1 queued");
    gate.open();
    browser.wait_for("#queue", "0 of 1 slots at work, and 0 queued");
}
