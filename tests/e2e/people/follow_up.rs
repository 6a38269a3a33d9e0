//! A sentence starts a further attempt on a finished run's work.

use testkit::forge::model::FIRST_PULL;
use testkit::forge::project::Project;
use testkit::forge::{Site, on_both_forges};
use testkit::rest::openai_connection;
use testkit::run::Ended;
use testkit::{Turn, World, assert_contains, assert_lacks, json};

on_both_forges![
    a_follow_up_is_reviewed_and_adds_to_the_pull_request,
    after_a_merge_a_follow_up_starts_from_the_base_and_opens_another,
];

const MORE: &str = "Say goodbye too";

fn with_open_pull(site: Site) -> (Project, Ended) {
    let project = Project::on(site);
    let run = project.change("--pr").wait().succeeded();
    project.work_once("ls; echo goodbye >farewell.txt");
    (project, run)
}

fn a_follow_up_is_reviewed_and_adds_to_the_pull_request(site: Site) {
    let (project, run) = with_open_pull(site);
    let first_head = project.forge.only_pull().head;

    let next = project.follow_up(&run, MORE);

    assert_eq!(project.follow_up(&run, MORE).id, next.id);
    assert_eq!(next.shown()["pullRequest"], site.url_of(FIRST_PULL));
    assert_eq!(next.wait().succeeded().paths_in_patch(), ["farewell.txt", "greeting.txt"]);
    let calls = project.world.agent.calls().split_off(3);
    assert_eq!(calls.len(), 3);
    assert!(calls.iter().all(|call| call.prompt.contains(MORE) && call.input().unwrap()["task"] == "Greet"));
    let pull = project.forge.only_pull();
    assert_eq!(project.forge.model().git(&["rev-parse", &format!("{}^", pull.head)]).trim(), first_head);
    assert_eq!(run.recovery()["successorRunId"], next.id);
    assert_contains(run.try_to("follow-up", json!({"text": "Other"})).refused_with(409, "request.conflict"), &next.id);
}

fn after_a_merge_a_follow_up_starts_from_the_base_and_opens_another(site: Site) {
    let (project, run) = with_open_pull(site);
    let first = project.forge.model().merge(FIRST_PULL);
    let tip = project.push_to("main", "other.txt", "other\n");

    let next = project.follow_up(&run, MORE);

    assert_eq!(project.follow_up(&run, MORE).id, next.id);
    assert_eq!(next.wait().succeeded().paths_in_patch(), ["farewell.txt"]);
    let shown = next.shown();
    assert_eq!(
        json!([shown["revision"], shown["previous"], shown["pullRequest"]]),
        json!([tip, run.id, site.url_of(FIRST_PULL + 1)])
    );
    assert_eq!(run.shown()["next"], next.id);
    assert_ne!(project.forge.model().pull(FIRST_PULL + 1).unwrap().branch, first.branch);
    assert_contains(&project.world.agent.calls().pop().unwrap().prompt, "done and merged");
}

#[test]
fn after_a_close_a_follow_up_lacks_the_earlier_change() {
    let (project, run) = with_open_pull(Site::GitHub);
    project.forge.model().pull_mut(FIRST_PULL).is_closed = true;
    project.work_once("test ! -e greeting.txt && echo hello >greeting.txt && echo goodbye >farewell.txt");

    let next = project.follow_up(&run, MORE).wait().succeeded();

    assert_eq!(next.shown()["pullRequest"], Site::GitHub.url_of(FIRST_PULL + 1));
    assert_eq!(next.paths_in_patch(), ["farewell.txt", "greeting.txt"]);
}

#[test]
fn a_run_whose_workspace_is_discarded_is_followed_up_from_its_branch() {
    let (project, run) = with_open_pull(Site::GitHub);
    assert!(run.discard());

    let next = project.follow_up(&run, MORE).wait().succeeded();

    assert_eq!(next.paths_in_patch(), ["farewell.txt", "greeting.txt"]);
    let pull = project.forge.only_pull();
    assert_eq!(project.forge.model().file(&pull.branch, "farewell.txt").as_deref(), Some("goodbye"));
}

#[test]
fn a_run_that_delivers_nothing_is_followed_up_until_it_is_discarded() {
    let world = World::with_agent(|_| Turn::agree().after_running("echo line >>lines.txt"));
    let gate = world.gate();
    let body = json!({"text": MORE, "connections": openai_connection()});
    let run = world.job().startup(&gate).start();
    assert_contains(run.try_to("follow-up", body.clone()).refused_with(409, "request.conflict"), "steer it");
    gate.open();
    run.wait().succeeded();
    run.try_to("follow-up", json!({"text": " "})).refused_with(400, "request.invalid");

    let next = run.go_on("follow-up", body.clone()).wait().succeeded();

    assert_eq!(next.files().read("lines.txt"), "line\nline\n");
    assert_eq!(run.files().read("lines.txt"), "line\n");
    assert!(next.discard());
    assert_contains(next.try_to("follow-up", body).refused_with(409, "request.conflict"), "discarded");
}

#[test]
fn a_follow_up_that_a_merge_has_overtaken_is_done_again_by_the_next() {
    let project = Project::on(Site::GitHub);
    let run = project.change("--pr").wait().succeeded();
    let gate = project.world.gate();
    project.work_once(format!("echo goodbye >farewell.txt; {gate}"));
    let overtaken = project.follow_up(&run, MORE);
    gate.wait_for_arrivals(1);
    project.forge.model().merge(FIRST_PULL);
    gate.open();
    let overtaken = overtaken.wait();
    assert_contains(overtaken.cause(), "Follow the run up");
    project.work_once("echo goodbye >farewell.txt");

    let next = project.follow_up(&overtaken, "Open another");

    next.wait().succeeded();
    let prompt = &project.world.agent.calls()[6].prompt;
    assert_eq!(prompt.matches("This is to be done now").count(), 2);
    assert_lacks(prompt, "the files have its work");
    assert_contains(overtaken.try_to("resume", json!({})).refused_with(409, "request.conflict"), &next.id);
}
