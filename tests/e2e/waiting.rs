//! A delivery that waits for its forge gives up its slot and its worker, outlives the server, and comes back.

use nix::sys::signal::Signal;
use testkit::download::Download;
use testkit::forge::model::{Ci, FIRST_PULL, Place as CommentPlace, WRITER};
use testkit::forge::project::Project;
use testkit::forge::{REPOSITORY, Site, Step, TOKEN, on_both_forges};
use testkit::job::OPENAI_KEY;
use testkit::machine::files_containing;
use testkit::place::{Place, assert_nothing_is_left, on_every_placement};
use testkit::run::Run;
use testkit::wait::wait_until;
use testkit::{World, assert_contains, assert_lacks, json};

on_every_placement![
    a_suspended_run_outlives_a_kill_and_merges_without_its_hooks,
    a_run_that_waits_with_its_worker_outlives_a_kill,
];

on_both_forges![a_suspended_run_repairs_a_failed_check_after_running_its_hooks_again];

fn with_one_slot(site: Site, place: Place) -> Project {
    let project = Project::in_world(World::with().placed(place).flag("--max-runs", "1"), site);
    project.forge.model().rules.approval = true;
    project
}

fn awaiting_approval(run: Run) -> Run {
    run.wait_for_log("approv");
    run
}

/// Has another run take the one slot, and end.
fn take_the_slot(project: &Project) {
    let user = if project.site.is_github() { "x-access-token" } else { "oauth2" };
    project.world.job().git_login(user, TOKEN).run().succeeded();
}

fn approve(project: &Project) {
    project.forge.model().pull_mut(FIRST_PULL).is_approved = true;
}

fn count_in_metrics(project: &Project, state: &str) -> String {
    let metrics = Download::of(&format!("{}/metrics", project.world.server.origin())).text();
    let name = format!("zeroshot_runs{{state=\"{state}\"}} ");
    metrics.lines().find_map(|line| line.strip_prefix(&name)).expect("the gauge").to_owned()
}

#[test]
fn nine_runs_await_approval_on_one_slot_outlive_a_kill_and_merge_with_no_further_agent_call() {
    let mut project = with_one_slot(Site::GitHub, Place::Process);
    let mut runs = Vec::new();
    for number in 0..9 {
        project.work_once(format!("echo hello >greeting-{number}.txt"));
        runs.push(awaiting_approval(project.change("--ship")));
    }
    take_the_slot(&project);
    assert_eq!(count_in_metrics(&project, "waiting"), "9");
    assert!(project.world.server.survivors().is_empty());
    let calls = project.world.agent.calls().len();
    for secret in [TOKEN, OPENAI_KEY] {
        assert_eq!(files_containing(&project.world.server.storage(), secret), [""; 0]);
    }

    project.world.restart(Signal::SIGKILL);
    assert!(runs.iter().all(|run| run.phase() == "running"));
    for number in 0..9 {
        project.forge.model().pull_mut(FIRST_PULL + number).is_approved = true;
    }

    for (number, run) in runs.iter().enumerate() {
        assert_eq!(run.wait().succeeded().result()["output"]["outcome"], "merged");
        assert_eq!(project.forge.model().file("main", &format!("greeting-{number}.txt")).as_deref(), Some("hello"));
        assert_eq!(run.paths_in_patch(), [format!("greeting-{number}.txt")]);
    }
    assert_eq!(project.world.agent.calls().len(), calls);
    let secrets = project.world.server.storage().join("run-secrets");
    wait_until("the secrets to be erased", || secrets.read_dir().unwrap().count() == 0);
}

fn a_suspended_run_outlives_a_kill_and_merges_without_its_hooks(place: Place) {
    let mut project = with_one_slot(Site::GitHub, place);
    let run = awaiting_approval(project.change_with("--ship", |job| job.setup("echo set up").startup("echo started")));
    take_the_slot(&project);
    assert_nothing_is_left(&project.world);

    project.world.restart(Signal::SIGKILL);
    approve(&project);

    let run = project.assert_merged(&run);
    assert_eq!([run.output_of("setup"), run.output_of("startup")], [["set up"], ["started"]]);
    assert_contains(&run.log(), &Site::GitHub.url_of(FIRST_PULL));
    assert_nothing_is_left(&project.world);
}

fn a_run_that_waits_with_its_worker_outlives_a_kill(place: Place) {
    let mut project = with_one_slot(Site::GitHub, place);
    let run = awaiting_approval(project.change("--ship"));

    project.world.restart(Signal::SIGKILL);
    approve(&project);

    project.assert_merged(&run);
    assert_eq!(project.repairs(), []);
}

#[test]
fn a_waiting_run_outlives_a_stop_a_drain_and_the_loss_of_its_worker() {
    for loses_worker in [false, true] {
        let mut project = Project::in_world(World::with().flag("--drain", "1h"), Site::GitHub);
        project.forge.model().rules.approval = true;
        let run = awaiting_approval(project.change("--ship"));
        if loses_worker {
            project.world.kill_worker_of(&run);
            wait_until("the run to be suspended", || count_in_metrics(&project, "waiting") == "1");
        }

        project.world.server.stop(Signal::SIGTERM).succeeded();

        assert!(!project.world.server.workspace(&run.id).exists());
        project.world.server.start_again();
        approve(&project);
        project.assert_merged(&run);
    }
}

fn a_suspended_run_repairs_a_failed_check_after_running_its_hooks_again(site: Site) {
    let project = Project::in_world(World::with().flag("--max-runs", "1"), site);
    project.forge.model().rules.passing_test = true;
    project.forge.model().ci = Ci::Running;
    project.work_once("echo helo >greeting.txt");
    let tool = r#"printf '#!/bin/sh\necho hello >greeting.txt\n' >"$ZEROSHOT_TOOLS/bin/mend"; chmod +x "$ZEROSHOT_TOOLS/bin/mend""#;
    let run = project.change_with("--ship", |job| job.setup(tool).startup("echo started"));
    project.waiting(&run);
    take_the_slot(&project);

    project.work_once("mend");
    project.forge.model().ci = Ci::Finished;

    let run = project.assert_merged(&run);
    project.only_repair("ci_failed");
    assert_eq!(run.output_of("startup"), ["started", "started"]);
}

#[test]
fn a_suspended_run_merges_a_base_that_conflicts_and_sends_the_worker_back() {
    let project = with_one_slot(Site::GitHub, Place::Process);
    let startup = "if grep -s '<<<<<<<' greeting.txt; then exit 1; fi";
    let run = awaiting_approval(project.change_with("--ship", |job| job.startup(startup)));
    take_the_slot(&project);

    project.push_to("main", "greeting.txt", "good day\n");
    approve(&project);

    project.assert_merged(&run);
    assert_contains(&project.only_repair("conflict"), "greeting.txt");
    assert_contains(&run.log(), "The agent starts all the same");
}

#[test]
fn a_person_may_update_the_branch_of_a_suspended_run_and_merge_it() {
    for merges in [false, true] {
        let project = with_one_slot(Site::GitHub, Place::Process);
        let run = awaiting_approval(project.change("--ship"));
        take_the_slot(&project);
        project.push_to("main", "other.txt", "other\n");

        let pull = project.forge.only_pull();
        let mut model = project.forge.model();
        assert!(model.update_branch(&pull));
        model.pull_mut(FIRST_PULL).is_approved = true;
        if merges {
            model.merge(FIRST_PULL);
        }
        drop(model);

        project.assert_merged(&run);
        assert_eq!(project.repairs(), []);
    }
}

#[test]
fn the_workers_conversation_goes_on_after_a_suspension_and_is_sealed_meanwhile() {
    let project = with_one_slot(Site::GitHub, Place::Process);
    project.work_once("echo hello >greeting.txt; mkdir -p ~/sessions; echo confidential >~/sessions/log");
    let job = project.world.job().template("software-change --ship").input(json!({"task": "Greet"}));
    let job = project.through_client(job).flag("--repository", REPOSITORY);
    let plan = json!({"nodes": {"deliver": null, "worker": {"sessionScope": "node_instance"}}});
    let run = awaiting_approval(job.plan(plan).start());
    take_the_slot(&project);
    let files = run.files();
    assert!(files.has(".git/zeroshot-conversations"));
    assert_eq!(files_containing(&files.path(""), "confidential"), [""; 0]);

    project.work_once("cat ~/sessions/log; echo more >more.txt");
    project.forge.model().comment(FIRST_PULL, CommentPlace::Conversation, WRITER, "Please add more");
    wait_until("the repair", || project.repairs().len() == 1);
    approve(&project);

    project.assert_merged(&run);
    let calls = project.world.agent.calls();
    let turns =
        Vec::from_iter(calls.iter().filter(|call| call.env["ZEROSHOT_RUN_ID"] == run.id && call.model() == "worker"));
    assert!(turns[1].is_resumed && turns[1].session == turns[0].session);
    assert_eq!(turns[1].output, "confidential\n");
}

#[test]
fn a_suspended_run_can_be_downloaded_stopped_and_resumed() {
    let project = with_one_slot(Site::GitHub, Place::Process);
    let run = awaiting_approval(project.change("--ship"));
    take_the_slot(&project);
    assert_contains(&run.patch(), "+hello\n");
    assert_eq!(run.files().read("greeting.txt"), "hello\n");

    let stopped = run.force_stop().failed_with("force_stopped");

    assert_contains(&stopped.patch(), "+hello\n");
    assert_lacks(&stopped.log(), "is gone");
    approve(&project);
    assert_eq!(project.forge.count(Step::Merge), 0);
    project.assert_merged(&project.resume(&stopped));
}

#[test]
fn a_suspended_run_that_is_stopped_leaves_the_merge_queue() {
    let project = Project::in_world(World::with().flag("--max-runs", "1"), Site::GitHub);
    project.forge.model().rules.queue = true;
    let run = project.change("--ship");
    run.wait_for_log("Waiting for the merge queue");
    take_the_slot(&project);
    assert!(project.forge.only_pull().is_queued);

    run.force_stop().failed_with("force_stopped");

    assert!(!project.forge.only_pull().is_queued);
}

#[test]
fn a_backup_has_a_waiting_runs_files_but_not_its_secrets() {
    let mut project = with_one_slot(Site::GitHub, Place::Process);
    let run = awaiting_approval(project.change("--ship"));
    take_the_slot(&project);
    let copy = project.world.server.folder().join("copy");

    project.world.server.maintain(&["backup", copy.to_str().unwrap()]).succeeded();

    assert!(!copy.join("run-secrets").exists() && !copy.join("run-secrets.key").exists());
    project.world.server.stop(Signal::SIGTERM);
    project.world.server.start_again_with("--storage", &copy);
    let lost = run.wait().failed_with("runtime_lost");
    assert_contains(lost.cause(), "the secrets that came with it are gone");
    assert_contains(&lost.patch(), "+hello\n");
    approve(&project);
    project.assert_merged(&project.resume(&lost));
}
