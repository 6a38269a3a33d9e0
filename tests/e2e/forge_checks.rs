//! CI checks and merge rules: what makes a pull request ready, and what starts a repair.

use testkit::forge::model::{Ci, FIRST_PULL, Place, STRANGER};
use testkit::forge::project::Project;
use testkit::forge::{Site, Step, on_both_forges};
use testkit::{assert_contains, assert_lacks};

on_both_forges![
    a_check_that_is_not_required_is_awaited_and_repaired,
    a_repository_without_ci_ships,
    a_repair_that_gets_no_checks_is_not_merged,
    a_check_that_was_cancelled_for_a_newer_one_is_no_failure,
    a_check_that_could_not_run_starts_no_round,
    a_pull_request_is_ready_when_only_people_are_awaited,
    a_rule_that_blocks_the_merge_is_named_and_not_bypassed,
];

fn without_required_checks(site: Site, ci: Ci) -> Project {
    let project = Project::on(site);
    project.forge.model().rules.no_required_checks = true;
    project.forge.model().ci = ci;
    project
}

fn a_check_that_is_not_required_is_awaited_and_repaired(site: Site) {
    let project = without_required_checks(site, Ci::Unreported);
    project.forge.model().has_ci_history = true;
    project.work_once("echo hullo >greeting.txt");
    let run = project.change("--ship");

    run.wait_for_log("checks to appear, for at most 60 seconds");
    project.forge.model().ci = Ci::Running;
    run.wait_for_log("for at most 24 hours");
    assert_eq!(project.forge.count(Step::Merge), 0);
    project.forge.model().ci = Ci::Finished;

    let run = project.assert_merged(&run);
    assert_contains(&project.only_repair("ci_failed"), "expected hello, found hullo");
    // The repair's check has passed at once, but a slower one could still have appeared.
    assert_contains(&run.log(), "checks to appear, for at most 8 seconds");
}

fn a_repository_without_ci_ships(site: Site) {
    let project = without_required_checks(site, Ci::Unreported);
    // GitHub may refuse to show the rules for a private repository on its free plan.
    project.forge.model().refuses_rules = true;

    let run = project.assert_merged(&project.change("--ship"));

    assert_contains(&run.log(), "checks to appear, for at most 8 seconds");
}

fn a_repair_that_gets_no_checks_is_not_merged(site: Site) {
    let project = without_required_checks(site, Ci::Running);
    project.work_once("echo hullo >greeting.txt");
    let run = project.change("--ship");
    project.waiting(&run);

    project.commit_greeting_once("docs: Greet");
    project.forge.model().ci = Ci::Finished;

    run.wait_for_log("since those on an earlier one failed");
    assert_eq!(project.forge.count(Step::Merge), 0);
}

fn a_check_that_was_cancelled_for_a_newer_one_is_no_failure(site: Site) {
    is_merged_without_a_repair_after(site, Ci::Superseded, if site.is_github() { "all-green" } else { "canceled" });
}

fn a_check_that_could_not_run_starts_no_round(site: Site) {
    is_merged_without_a_repair_after(site, Ci::Held, if site.is_github() { "approve" } else { "ci_quota_exceeded" });
}

fn is_merged_without_a_repair_after(site: Site, ci: Ci, awaited: &str) {
    let project = Project::on(site);
    project.forge.model().rules.passing_test = true;
    project.forge.model().ci = ci;
    let run = project.change("--ship");

    run.wait_for_log(awaited);
    project.forge.model().ci = Ci::Finished;

    project.assert_merged(&run);
    assert_eq!(project.repairs(), []);
}

fn a_pull_request_is_ready_when_only_people_are_awaited(site: Site) {
    let project = Project::on(site);
    let mut model = project.forge.model();
    model.rules.approval = site.is_github();
    model.rules.linear_history = true;
    model.rules.resolved_threads = true;
    model.comment(FIRST_PULL, Place::Inline, STRANGER, "Why?");
    drop(model);

    let run = project.change("--pr").wait().succeeded();

    assert_eq!(run.result()["output"]["outcome"], "ready");
    assert_contains(&run.log(), "to be resolved");
}

fn a_rule_that_blocks_the_merge_is_named_and_not_bypassed(site: Site) {
    let rule = if site.is_github() { "UPDATE" } else { "merge_request_blocked" };
    let [opening, merging] = [(); 2].map(|()| Project::on(site));
    opening.forge.model().rules.restricted = true;
    merging.forge.model().rules.restricted = true;

    assert_contains(&opening.change("--pr").wait().succeeded().log(), rule);

    let run = merging.change("--ship");
    run.wait_for_log("for at most 30 minutes");
    assert_contains(&run.force_stop().log(), rule);
    assert_eq!(merging.forge.count(Step::Merge), 0);
}

#[test]
fn a_workflow_that_is_held_for_approval_is_not_taken_for_no_ci() {
    let project = without_required_checks(Site::GitHub, Ci::Held);

    let run = project.change("--ship");

    run.wait_for_log("someone to approve");
    assert_eq!((project.repairs().len(), project.forge.count(Step::Merge)), (0, 0));
}

#[test]
fn another_apps_check_is_repaired_from_its_own_report() {
    let project = Project::on(Site::GitHub);
    project.forge.model().rules.passing_test = true;
    project.forge.model().is_test_external = true;
    project.work_once("echo hullo >greeting.txt");

    project.assert_merged(&project.change("--ship"));

    let report = project.only_repair("ci_failed");
    assert_contains(&report, "The greeting was compared\ngreeting.txt:1: Say hello");
    assert_lacks(&report, "log of test");
}
