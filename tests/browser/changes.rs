//! The diff of a run's changes.

use testkit::download::Download;
use testkit::{Gate, Turn, World, assert_contains, json};

#[test]
fn a_diff_is_read_file_by_file() {
    let world = World::with_agent(|_| {
        Turn::agree().after_running(
            r"sed -i 's/^line 20$/line twenty/' long.txt; rm README.md; chmod +x tool; printf '\0\1' >data.bin
            printf -- '-- a/x\ndiff --git a/y b/y\r\nif \342\200\256 x' >$'a b/é \t.txt'; seq 3000 >generated.txt",
        )
    });
    let long: String = (1..=30).map(|number| format!("line {number}\n")).collect();
    world.repository.commit(&[("long.txt", &long), ("tool", "true\n"), ("a b/keep", "\n")]);
    let run = world.job().run().succeeded();
    let browser = world.browser();

    browser.open(&run.page("/changes")).wait_for(".contents", "6 files changed +3004 −2");

    let files = ["README.md", "a b/é \t.txt", "data.bin", "generated.txt", "long.txt", "tool"];
    assert_eq!(browser.eval("$$('.file .path').map((path) => path.textContent)"), json!(files));
    assert_eq!(browser.texts(".tag"), ["deleted", "new", "new", "binary", "new", "open to load", "made executable"]);
    assert_eq!(browser.texts("#file-5 .removed td"), ["20", "", "line 20"]);
    assert_eq!(browser.texts("#file-5 .added td"), ["", "20", "line twenty"]);
    assert_eq!(browser.texts("#file-5 mark"), ["20", "twenty"]);
    assert_eq!(browser.texts("#file-2 .added td:last-child"), ["-- a/x", "diff --git a/y b/y␍", "if ⟨U+202E⟩ x"]);
    browser.click("#file-4 summary");
    browser.wait_until("$$('#file-4 .added').length == 3000");

    let workspace = browser.eval("$('#downloads a[href*=workspace]').href");
    assert_eq!(Download::of(workspace.as_str().unwrap()).unpacked().read("data.bin"), "\0\u{1}");
    world.client.shell(&browser.text("#downloads pre"), &world.repository.checkout).succeeded();
    assert_contains(&world.repository.git(&["diff"]), "+line twenty");
}

#[test]
fn a_live_runs_diff_is_shown_and_brought_up_to_date_at_its_end() {
    let (world, gate) = (World::start(), Gate::closed());
    world.agent.once("scripted", Turn::agree().after_running(format!("echo 1 >early; {gate}; echo 2 >late")));
    let run = world.job().start();
    gate.wait_for_arrivals(1);
    let browser = world.browser();

    browser.open(&run.page("/changes")).wait_for(".contents", "1 file changed");
    gate.open();

    browser.wait_for(".contents", "2 files changed");
}

#[test]
fn a_run_that_changed_nothing_or_never_had_files_says_so() {
    let world = World::start();
    let browser = world.browser();

    for run in [world.job().run().succeeded(), world.job().startup("false").run()] {
        browser.open(&run.page("/changes")).wait_for("#diff", "No changes");
    }
}
