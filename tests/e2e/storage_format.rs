//! A storage that an earlier version wrote still opens whole.

mod lost_ledger;

use testkit::stored::Stored;
use testkit::trail::turn;
use testkit::{World, assert_contains, json};

const ODD_FILES: &str = "ln -s trail link; mkdir empty; printf '\\0\\1' >tool; chmod 755 tool; rm README.md";

#[test]
fn the_storage_of_every_version_opens_whole() {
    for stored in Stored::on_sqlite("storage") {
        check_storage(&stored.served_by(World::for_trail()).start());
    }
}

mod postgres {
    use super::*;

    #[test]
    fn the_storage_of_every_version_opens_whole() {
        for stored in Stored::on_postgres("storage") {
            check_storage(&stored.served_by(World::for_trail()).start());
        }
    }
}

fn check_storage(world: &World) {
    let listed = world.client.list();
    let titles: Vec<_> = listed.iter().map(|run| run["title"].as_str().unwrap()).collect();
    assert_eq!(titles, ["Resumed", "Resumed", "Failed", "Discarded", "Live"]);
    let [first, second, failed, discarded, live] =
        std::array::from_fn(|index| world.client.run_with_id(listed[index]["runId"].as_str().unwrap()).wait());

    let (first, second) = (first.failed_with("two_failed"), second.succeeded());
    assert_eq!(first.recovery()["successorRunId"], second.id);
    assert_eq!(second.recovery()["resumedFrom"], first.id);
    assert_eq!([first.checkpoint_nodes(), second.checkpoint_nodes()], ["one two two", "two three three"]);
    let trails: Vec<_> = second.checkpoints().iter().map(|at| second.files_at(at).trail()).collect();
    assert_eq!(trails, ["one", "one two", "one two three"]);
    assert_eq!(second.output_of("startup"), ["hello ✓"]);
    assert_eq!(second.token_usage()["inputTokens"], 20);
    let files = second.files();
    assert_eq!([files.read("link"), files.read("tool")], ["one\ntwo\nthree\n", "\0\u{1}"]);
    assert!(files.path("empty").is_dir() && !files.has("README.md"));
    world.repository.apply(second.download("changes.patch").succeeded().path());

    assert!(!discarded.is_recoverable() && discarded.checkpoints().is_empty());
    assert_contains(&discarded.patch(), "+one\n+two\n");

    let successor = world.resume_by_hand(&failed, Some(&failed.last_checkpoint().id)).wait().succeeded();
    assert_eq!([successor.trail(), world.nodes_run()], ["one two two three", "two three"]);
    assert_eq!(world.agent.calls()[0].input().unwrap()["note"], "from one");
    let lost = live.failed_with("runtime_lost");
    assert_eq!(world.resume_by_hand(&lost, None).wait().succeeded().trail(), "one one two three");
}

#[test]
#[ignore = "writes this version's fixture: run it once, when a release changes the format"]
fn write_fixture() {
    let world = World::for_trail().behind_proxy().start();
    let job = |title| {
        let job = world.trail().flag("--title", title).flag("--repository", "https://git.test/acme/app.git");
        job.startup("echo hello ✓; rm -rf .git/hooks")
    };
    let fail = |title| {
        world.fail_next("two");
        job(title).run().failed_with("two_failed")
    };

    world.agent.once("one", turn("one", "accepted", ODD_FILES));
    let first = fail("Resumed");
    first.resume_from(&first.checkpoints()[1]).wait().succeeded();
    fail("Failed");
    assert!(fail("Discarded").discard());
    let gate = world.hold_next("two");
    job("Live").start();
    gate.wait_for_arrivals(1);

    let draft = json!({"graph": world.trail().request()["submission"].to_string(), "runtime": ""});
    assert_eq!(world.api().post("/ui/profiles/-/save", json!({"name": "trail", "draft": draft})).send().status, 200);

    let agent = json!({"harness": "codex", "provider": "openai", "model": "scripted"});
    assert_eq!(world.api().put("/api/agent", agent).send().status / 100, 2);

    Stored::write("storage", &world.server);
}
