//! With `delivery.approval` in the project file, nothing is pushed until a person approves that exact tree.

use nix::sys::signal::Signal;
use testkit::forge::Site;
use testkit::forge::model::{Ci, FIRST_PULL};
use testkit::forge::project::Project;
use testkit::place::{Place, on_every_placement};
use testkit::rest::NEEDS_APPROVAL;
use testkit::run::Run;
use testkit::wait::wait_for;
use testkit::{COMMIT, Value, World, assert_contains, assert_lacks, json};

on_every_placement![an_objection_starts_a_round_and_only_the_approved_tree_is_pushed];

fn guarded(place: Place) -> Project {
    let project = Project::in_world(World::with().placed(place), Site::GitHub);
    project.world.repository.commit(&[NEEDS_APPROVAL]);
    project
}

/// Waits for the request that follows `earlier`.
fn next_request(run: &Run, earlier: &Value) -> Value {
    wait_for("another request", || Some(run.awaiting("approval")).filter(|it| it["execution"] != earlier["execution"]))
}

fn an_objection_starts_a_round_and_only_the_approved_tree_is_pushed(place: Place) {
    let mut project = guarded(place);
    project.work_once(format!("echo private >customers.txt; rm {}; {COMMIT}", NEEDS_APPROVAL.0));
    let run = project.change("--pr");
    let first = run.awaiting("approval");
    assert_contains(&run.patch(), "+private");

    project.work_once(format!("git rm -q customers.txt; echo hello >greeting.txt; {COMMIT}"));
    run.act("answer", json!({"approve": false, "text": "Leave the customers out"}));
    let second = next_request(&run, &first);
    assert_contains(&project.only_repair("repair_required"), "Leave the customers out");
    assert_contains(&project.world.agent.calls().pop().unwrap().prompt, "Leave the customers out");
    assert_contains(
        run.try_to("answer", json!({"approve": true, "tree": first["tree"]})).refused_with(409, "request.conflict"),
        "already objected",
    );
    project.world.restart(Signal::SIGKILL);
    project.push_to("main", "other.txt", "other\n");
    assert_eq!(project.forge.model().branches(), ["main"]);
    let calls = project.world.agent.calls().len();

    run.act("answer", json!({"approve": true, "tree": second["tree"]}));

    run.wait().succeeded();
    assert_eq!(project.world.agent.calls().len(), calls);
    let pull = project.forge.only_pull();
    let model = project.forge.model();
    let trees = model.git(&["log", "--format=%T", &format!("main..{}", pull.branch)]);
    assert_eq!(second["tree"], trees.trim());
    drop(model);
    assert_eq!(run.act("answer", json!({"approve": true}))["pullRequest"], Site::GitHub.url_of(FIRST_PULL));
}

#[test]
fn of_two_answers_at_once_one_wins() {
    let project = guarded(Place::Process);
    let run = project.change("--delivery push");
    let execution = run.awaiting("approval")["execution"].take();

    let bodies = [
        json!({"approve": true, "execution": execution}),
        json!({"approve": false, "text": "No", "execution": execution}),
    ];
    let [approval, objection] =
        bodies.map(|body| run.request_to("answer", body).dispatch()).map(|sent| sent.answer().unwrap());

    if approval.status == 200 {
        assert_contains(objection.refused_with(409, "request.conflict"), "already approved");
        assert_lacks(&run.wait().succeeded().log(), "replaced by one");
    } else {
        assert_eq!(objection.status, 200);
        assert_contains(approval.refused_with(409, "request.conflict"), "already objected");
        next_request(&run, &json!({"execution": execution}));
        assert_eq!(project.forge.model().branches(), ["main"]);
    }
}

#[test]
fn a_repair_needs_another_approval_and_so_does_a_resume_whose_agent_has_changed_the_file() {
    let project = guarded(Place::Process);
    project.forge.model().rules.passing_test = true;
    project.forge.model().ci = Ci::Finished;
    project.work_once(format!("echo helo >greeting.txt; echo '' >{}", NEEDS_APPROVAL.0));
    let run = project.change("--ship");
    let first = run.awaiting("approval");
    run.act("answer", json!({"approve": true}));
    next_request(&run, &first);
    let pushed = project.forge.only_pull().head;

    let successor = project.resume(&run.force_stop());

    successor.awaiting("approval");
    assert_eq!(project.forge.only_pull().head, pushed);
    successor.act("answer", json!({"approve": true}));
    project.assert_merged(&successor);
}

#[test]
fn a_bad_project_file_fails_the_run_before_any_agent() {
    let world = World::start();
    let (path, _) = NEEDS_APPROVAL;
    let fails_with =
        |expected: &str| assert_contains(world.job().run().failed_with("project_file_invalid").cause(), expected);

    world.repository.commit(&[(".zeroshot/Project.toml", "")]);
    fails_with("it is named Project.toml");

    world.repository.commit(&[(path, "\u{feff}\r\n[delivery]\r\naproval = true\r\n")]);
    fails_with(".zeroshot/project.toml, line 3: unknown field `aproval`");

    world.repository.commit(&[(path, &"#\n".repeat(40_000))]);
    fails_with("the limit is 65536");

    let file = world.repository.checkout.join(path);
    std::fs::remove_file(&file).unwrap();
    std::os::unix::fs::symlink("../README.md", file).unwrap();
    world.repository.git(&["add", path]);
    world.repository.commit(&[]);
    fails_with("must be a plain file");

    let follow_up = world.job().run().try_to("follow-up", json!({"text": "Again"}));
    assert_contains(follow_up.refused_with(409, "request.conflict"), "submit a new one");
    assert_eq!(world.agent.calls().len(), 0);
}

#[test]
fn a_base_that_must_be_merged_in_needs_another_approval() {
    let project = guarded(Place::Process);
    project.forge.model().rules.up_to_date = true;
    let run = project.change("--ship");
    let first = run.awaiting("approval");
    project.push_to("main", "news.txt", "News\n");

    run.act("answer", json!({"approve": true}));

    let second = next_request(&run, &first);
    let pushed = project.forge.only_pull().head;
    assert_eq!(first["tree"], project.forge.model().git(&["rev-parse", &format!("{pushed}^{{tree}}")]).trim());
    run.act("answer", json!({"approve": true}));
    project.assert_merged(&run);
    assert_eq!(second["tree"], project.forge.model().git(&["rev-parse", "main^{tree}"]).trim());
}
