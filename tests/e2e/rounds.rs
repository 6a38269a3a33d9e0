//! A run ends when another round cannot help.

use testkit::forge::model::Ci;
use testkit::forge::project::{self, Project, acceptance};
use testkit::forge::{Site, Step, on_both_forges};
use testkit::push::{Pushing, TITLE};
use testkit::wait::wait_until;
use testkit::{COMMIT, Gate, Turn, assert_contains};

const GREET: &str = "echo hello >greeting";
const DUMP: &str = "echo hello >greeting; head -c 300000 /dev/urandom >dump.bin";
/// Looks at every new object, as real hosts do.
const SIZE_LIMIT: &str = r#"read -r _ new _
    git rev-list --objects $new --not --all | git cat-file --batch-check='%(objectsize) %(rest)' |
      awk -v id=$RANDOM '$1 > 200000 { print $2 " is too large; request " id; found = 1 } END { exit found }'"#;

#[test]
fn nothing_to_deliver_costs_one_more_round_and_a_resume_gets_its_own() {
    let pushing = Pushing::start();

    let run = pushing.job(&["true", "true"]).run().failed_with("delivery_failed");

    assert_contains(run.cause(), "nothing to deliver");
    assert_eq!(pushing.rounds().len(), 2);
    pushing.add_rounds(&[GREET]);
    pushing.resume(&run, &["--from-checkpoint", &run.last_checkpoint().id]).succeeded();
    assert_eq!(pushing.file(&run, "greeting"), "hello");
}

#[test]
fn the_same_refusal_of_the_same_files_ends_the_run_though_its_numbers_differ() {
    let pushing = Pushing::start();
    pushing.hook_on_host("pre-receive", SIZE_LIMIT);

    let run = pushing.job(&[DUMP, "echo more >>greeting", "true"]).run().failed_with("delivery_failed");

    assert_contains(run.cause(), "dump.bin is too large");
    assert_eq!(pushing.rounds().len(), 3);
}

#[test]
fn a_refused_file_can_be_taken_back_and_the_agents_other_commits_stay() {
    let pushing = Pushing::start();
    pushing.hook_on_host("pre-receive", SIZE_LIMIT);

    let run = pushing.job(&[&format!("touch first; {COMMIT}; {DUMP}"), "rm dump.bin"]).run().succeeded();

    pushing.assert_change_is(&run, &["first", "greeting"]);
    assert_eq!(pushing.commits(&run), ["Work", TITLE]);
}

#[test]
fn a_refused_file_that_the_agent_committed_can_be_taken_back_too() {
    let pushing = Pushing::start();
    pushing.hook_on_host("pre-receive", SIZE_LIMIT);

    let run = pushing.job(&[&format!("{DUMP}; {COMMIT}"), &format!("rm dump.bin; {COMMIT}")]).run().succeeded();

    pushing.assert_change_is(&run, &["greeting"]);
    assert_eq!(pushing.commits(&run), [TITLE]);
}

#[test]
fn a_rule_that_no_file_can_satisfy_ends_the_run_at_once() {
    for rule in ["Commits must have verified signatures.", "Branch name does not follow the pattern 'JIRA-.*'"] {
        let pushing = Pushing::start();
        pushing.hook_on_host("pre-receive", &format!("echo \"{rule}\"; exit 1"));

        let run = pushing.job(&[GREET]).run().failed_with("delivery_failed");

        assert_contains(run.cause(), rule);
        assert_eq!(pushing.rounds().len(), 1);
    }
}

#[test]
fn a_rejection_for_the_hosts_own_fault_is_tried_again_without_a_round() {
    let pushing = Pushing::start();
    pushing.hook_on_host("pre-receive", "rm $0; echo Internal Server Error; exit 1");

    let run = pushing.job(&[GREET]).run().succeeded();

    assert_contains(&run.log(), "Internal Server Error");
    assert_eq!((pushing.rounds().len(), pushing.commits(&run)), (1, vec![TITLE.to_owned()]));
}

on_both_forges![
    a_red_check_that_a_round_leaves_as_it_is_ends_the_run,
    a_repair_edits_the_pull_request_before_it_pushes,
    a_base_that_keeps_moving_costs_one_round,
    a_change_that_the_base_has_already_opens_no_pull_request,
];

fn a_red_check_that_a_round_leaves_as_it_is_ends_the_run(site: Site) {
    let project = Project::on(site);
    project.forge.model().rules.passing_test = true;
    project.forge.model().ci = Ci::Running;
    project.work_once("echo hullo >greeting.txt");
    let run = project.change("--ship");
    project.waiting(&run);

    project.world.agent.once("worker", Turn::agree());
    project.forge.model().ci = Ci::Finished;

    assert_contains(run.wait().failed_with("delivery_failed").cause(), "same obstacle");
    project.only_repair("ci_failed");
}

fn a_base_that_keeps_moving_costs_one_round(site: Site) {
    let (project, first, second) = (Project::on(site), Gate::closed(), Gate::closed());
    project.work_once(format!("echo hello >greeting.txt; {first}"));
    let run = project.change("--pr");
    first.wait_for_arrivals(1);
    project.work_once(&second);

    for (gate, news) in [(first, "First\n"), (second, "Second\n")] {
        gate.wait_for_arrivals(1);
        project.push_to("main", "news.txt", news);
        gate.open();
    }

    run.wait().succeeded();
    project.only_repair("repair_required");
}

fn a_change_that_the_base_has_already_opens_no_pull_request(site: Site) {
    let (project, gate) = (Project::on(site), Gate::closed());
    project.work_once(format!("echo hello >greeting.txt; {gate}"));
    let run = project.change("--ship");
    gate.wait_for_arrivals(1);

    project.push_to("main", "greeting.txt", "hello\n");
    gate.open();

    assert_contains(run.wait().failed_with("delivery_failed").cause(), "has this change already");
    assert_eq!((project.repairs().len(), project.forge.count(Step::Push)), (0, 0));
}

fn a_repair_edits_the_pull_request_before_it_pushes(site: Site) {
    let project = Project::on(site);
    project.forge.model().rules.passing_test = true;
    project.work_once("echo hullo >greeting.txt");
    project.world.agent.once("acceptance", acceptance("A first try", "It says hullo."));
    project.forge.model().ci = Ci::Running;
    let run = project.change("--ship");
    project.waiting(&run);

    let answer_to_the_push = project.forge.withhold(Step::Push);
    project.forge.model().ci = Ci::Finished;
    wait_until("the repair's push", || project.forge.count(Step::Push) == 2);

    assert_eq!(project.forge.only_pull().title, project::TITLE);
    drop(answer_to_the_push);
    project.assert_merged(&run);
}
