//! What reaches a forge has passed the checks, also together with its base, and comes with a receipt.

use nix::sys::signal::Signal;
use testkit::checks::GREETS;
use testkit::forge::model::FIRST_PULL;
use testkit::forge::project::{DESCRIPTION, Project};
use testkit::forge::{Site, TOKEN, on_both_forges};
use testkit::run::Run;
use testkit::{World, assert_contains, assert_lacks, json};

on_both_forges![the_receipt_names_the_commit_the_checks_the_reviews_and_the_approval];

/// A base with `clash.txt` fails it, until a repair has written `repairs.txt`.
const CLASH: &str = "if test -f clash.txt -a ! -f repairs.txt; then echo 'FAIL: they clash'; exit 1; fi";

fn the_receipt_names_the_commit_the_checks_the_reviews_and_the_approval(site: Site) {
    let mut project = Project::on(site);
    let runs = project.world.commit_counted_check(&format!("{GREETS}; env"), "[delivery]\napproval = true\n");
    let run = project.change("--pr");
    run.awaiting("approval");
    project.world.restart(Signal::SIGKILL);

    run.act("answer", json!({"approve": true}));

    let run = run.wait().succeeded();
    let pull = project.forge.only_pull();
    assert_contains(&pull.body, DESCRIPTION);
    assert_contains(&pull.body, &format!("on the files of {}.\n\n- ✅ Check `tests` passed in ", pull.head));
    assert_contains(&pull.body, "- Review `code` by `code`: `accepted`.");
    assert_contains(&pull.body, "- Approved by a person");
    assert_lacks(&pull.body, "127.0.0.1");
    assert_lacks(&run.log(), "_TOKEN=");
    assert_eq!(runs.arrivals(), 1);
}

#[test]
fn nothing_is_pushed_while_a_check_fails() {
    let project = Project::on(Site::GitHub);
    project.world.commit_check("false");

    project.change("--pr").wait().failed_with("checks_failed");

    assert_eq!(project.forge.model().branches(), ["main"]);
}

#[test]
fn a_base_that_moves_before_the_pull_request_is_checked_with_the_change() {
    let project = Project::on(Site::GitHub);
    let runs = project.world.commit_counted_check(GREETS, "");
    let gate = project.world.gate();
    project.work_once(format!("echo hello >greeting.txt; {gate}"));
    let run = project.change("--pr");
    gate.wait_for_arrivals(1);
    project.push_to("main", ".travis.yml", "someone else's\n");

    gate.open();

    let run = run.wait().succeeded();
    let pull = project.forge.only_pull();
    assert_eq!(run.shown()["checks"][0]["tree"], tree_of(&project, &pull.head));
    assert_eq!(runs.arrivals(), 2);
    assert_lacks(&pull.body, "CI files");
}

fn tree_of(project: &Project, commit: &str) -> String {
    project.forge.model().git(&["rev-parse", &format!("{commit}^{{tree}}")]).trim().to_owned()
}

/// Its check needs what startup leaves outside the workspace.
fn suspended(project: &Project) -> Run {
    project.forge.model().rules.approval = true;
    let run = project.change_with("--ship", |job| job.startup("mkdir -p ~/.cache; touch ~/.cache/started"));
    run.wait_for_log("approv");
    project.work_once(":");
    project.world.job().git_login("x-access-token", TOKEN).plan(json!({})).run().succeeded();
    run
}

fn with_one_slot() -> (Project, testkit::gate::Gate) {
    let project = Project::in_world(World::with().flag("--max-runs", "1"), Site::GitHub);
    let runs = project.world.commit_counted_check(&format!("test -f ~/.cache/started; {CLASH}"), "");
    (project, runs)
}

#[test]
fn a_merge_with_a_moved_base_is_checked_first_with_the_hooks_and_no_agent() {
    for must_be_up_to_date in [false, true] {
        let (project, runs) = with_one_slot();
        project.forge.model().rules.up_to_date = must_be_up_to_date;
        let run = suspended(&project);
        project.push_to("main", "other.txt", "other\n");

        project.forge.model().pull_mut(FIRST_PULL).is_approved = true;

        let run = project.assert_merged(&run);
        let pull = project.forge.only_pull();
        assert_eq!((runs.arrivals(), project.repairs()), (2, vec![]));
        assert_eq!(run.shown()["checks"][0]["tree"], tree_of(&project, "main"));
        assert_contains(&pull.body, &format!("on the files of {}.", pull.head));
    }
}

#[test]
fn a_change_that_fails_with_its_moved_base_is_repaired_before_the_merge() {
    for is_updated_by_a_person in [false, true] {
        let (project, _runs) = with_one_slot();
        let run = suspended(&project);
        project.push_to("main", "clash.txt", "clash\n");
        let pull = project.forge.only_pull();
        let mut model = project.forge.model();
        if is_updated_by_a_person {
            assert!(model.update_branch(&pull));
        }

        model.pull_mut(FIRST_PULL).is_approved = true;
        drop(model);

        project.assert_merged(&run);
        let label = if is_updated_by_a_person { "ci_failed" } else { "conflict" };
        assert_contains(&project.only_repair(label), "FAIL: they clash");
        assert!(project.forge.model().file("main", "repairs.txt").is_some());
    }
}

#[test]
fn a_pull_request_without_checks_has_no_receipt() {
    let project = Project::on(Site::GitHub);

    project.change("--pr").wait().succeeded();

    assert_lacks(&project.forge.only_pull().body, "Receipt");
}
