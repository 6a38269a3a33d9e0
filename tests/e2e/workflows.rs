//! The server's own workflows, downloaded and given to the official client.

use serde_json::{Value, json};
use testkit::agent::Call;
use testkit::checks::{PROJECT_FILE, check};
use testkit::forge::model::Ci;
use testkit::forge::project::Project;
use testkit::forge::{Forge, REPOSITORY, Site, TOKEN};
use testkit::job::Job;
use testkit::prompt::review;
use testkit::rest::openai_connection;
use testkit::{Turn, World, assert_contains, assert_lacks};

const REVIEWED: &str = "work acceptance_review+code_review";
const ALL_REVIEWS: &str = "acceptance_review+code_review+security_review";

/// Each node's model is its name.
fn job(world: &World, workflow: &str, delivery: &str) -> Job {
    let graph = world.api().get(&format!("/api/workflows/{workflow}/graph.json?delivery={delivery}")).send();
    assert_eq!(graph.status, 200, "{graph:?}");
    world.job().graph(graph.body).input(json!({"task": "Greet"})).plan(json!({}))
}

fn node_of(call: &Call) -> &str {
    &call.env["ZEROSHOT_NODE_NAME"]
}

fn inputs_of(world: &World, node: &str) -> Vec<Value> {
    world.agent.calls().iter().filter(|call| node_of(call) == node).filter_map(Call::input).collect()
}

/// The agents of a run in their order. Reviewers that ran side by side are sorted, and joined by `+`.
fn route(world: &World, run_id: &str) -> String {
    let calls = world.agent.calls();
    let calls = calls.iter().filter(|call| call.env["ZEROSHOT_RUN_ID"] == run_id && !call.is_resumed);
    let nodes = Vec::from_iter(calls.map(node_of));
    let stages = nodes.chunk_by(|a, b| a.ends_with("_review") && b.ends_with("_review")).map(|stage| {
        let mut stage = stage.to_vec();
        stage.sort_unstable();
        stage.join("+")
    });
    Vec::from_iter(stages).join(" ")
}

fn chooses(workflow: &str) -> Turn {
    Turn::answer(json!({"output": null, "signals": {"workflow": workflow}, "diagnostic": {"message": "As I see it."}}))
}

fn works(command: &str) -> Turn {
    Turn::answer(json!({"title": "Greet the user", "description": "It says hello."})).after_running(command)
}

#[test]
fn the_workflows_are_listed_and_a_wrong_name_or_mode_is_refused() {
    let world = World::start();
    let get = |path: &str| world.api().get(&format!("/api/workflows{path}")).send();

    let names = Value::from_iter(get("").body["workflows"].as_array().unwrap().iter().map(|it| it["name"].clone()));

    assert_eq!(names, json!(["auto", "quick", "reviewed", "careful", "debug"]));
    assert_eq!(get("/quick/graph.json").body, get("/quick/graph.json?delivery=pr").body);
    assert_contains(get("/fast/graph.json").refused_with(404, "request.not_found"), "only auto, quick");
    assert_contains(get("/quick/graph.json?delivery=ship").refused_with(400, "request.invalid"), "merge");
}

#[test]
fn the_conductor_routes_and_without_an_answer_the_change_is_reviewed() {
    let world = World::with_agent(|call| match node_of(call) {
        "conductor" => Turn::text("I would rather not say."),
        "plan" => Turn::answer(json!({"plan": "First this, then that."})),
        _ => Turn::agree(),
    });
    // Sent by hand, since the client takes a second or so to check this graph.
    let job = job(&world, "auto", "none");

    for (choice, expected) in [
        (Some("quick"), "work".to_owned()),
        (Some("reviewed"), REVIEWED.to_owned()),
        (Some("debug"), format!("reproduce {REVIEWED}")),
        (Some("careful"), format!("plan work {ALL_REVIEWS}")),
        (None, REVIEWED.to_owned()),
    ] {
        if let Some(choice) = choice {
            world.agent.once("conductor", chooses(choice));
        }
        let run = world.submit(&job.request()).wait().succeeded();
        assert_eq!(route(&world, &run.id), format!("conductor {expected}"), "{choice:?}");
    }

    let plans = Value::from_iter(inputs_of(&world, "work").iter().map(|input| input["plan"].clone()));
    assert_eq!(plans, json!(["", "", "", "First this, then that.", ""]));
}

#[test]
fn a_critical_path_gets_all_reviews_whatever_the_route() {
    let world = World::start();
    let of_repository = "[review]\ncritical = [\"billing/**\", \"!auth/login\"]\n";
    world.repository.commit(&[(PROJECT_FILE, of_repository), ("billing/rates", "1\n")]);
    let project = format!("/api/projects/{}", world.repository.url.replace(':', "%3A").replace('/', "%2F"));
    assert_eq!(world.api().put(&project, json!({"text": "review.critical = [\"auth/\"]"})).send().status, 204);
    let critical = format!("work {ALL_REVIEWS}");

    for (workflow, command, expected) in [
        ("quick", "touch notes", "work"),
        ("quick", "mkdir auth; touch auth/login", &critical),
        ("reviewed", "mv billing/rates rates", &critical),
        ("debug", &format!("rm {PROJECT_FILE}"), &format!("reproduce {critical}")),
        ("auto", "echo 2 >billing/rates", &format!("conductor {critical}")),
    ] {
        world.agent.once("conductor", chooses("quick"));
        world.agent.once("work", works(command));
        let run = world.submit(&job(&world, workflow, "none").request()).wait().succeeded();
        assert_eq!(route(&world, &run.id), expected, "{command}");
    }
}

#[test]
fn a_rejection_goes_back_to_the_worker_and_the_next_tree_is_classified_anew() {
    let world = World::with_agent(|call| match (node_of(call), call.input()) {
        ("work", Some(input)) if input["findings"] == "" => works("touch greeting"),
        ("work", _) => works("touch secret"),
        _ => Turn::agree(),
    });
    world.repository.commit(&[(PROJECT_FILE, "review.critical = \"secret\"")]);
    world.agent.once("code_review", Turn::answer(review("rejected", "greeting:1 is empty")));

    let run = job(&world, "reviewed", "none").run().succeeded();

    assert_eq!(route(&world, &run.id), format!("{REVIEWED} work {ALL_REVIEWS}"));
    assert_eq!(inputs_of(&world, "work")[1]["findings"], "## code_review\n\ngreeting:1 is empty");
    assert_eq!(inputs_of(&world, "security_review")[0]["base"], world.repository.head());
    assert_eq!(run.result()["output"]["title"], "Greet the user");
}

#[test]
fn a_change_that_is_never_accepted_ends_the_run() {
    let world = World::with_agent(|call| match node_of(call) {
        "acceptance_review" => Turn::answer(review("rejected", "It does not greet.")),
        _ => Turn::agree(),
    });

    let job =
        job(&world, "reviewed", "push").plan(json!({"nodes": {"deliver": {"kind": "git_delivery", "model": null}}}));
    let run = world.submit(&job.request()).wait().failed_with("change_rejected");

    assert_contains(run.cause(), "It does not greet.");
    assert_eq!(route(&world, &run.id), [REVIEWED; 4].join(" "));
}

#[test]
fn a_reviewer_without_a_verdict_ends_the_run_and_a_resume_repeats_only_the_reviews() {
    let world = World::with_agent(|call| match node_of(call) {
        "code_review" => Turn::text("Looks fine to me."),
        "work" => works("touch greeting"),
        _ => Turn::agree(),
    });

    let run = job(&world, "reviewed", "none").run().failed_with("review_unanswered");

    assert_contains(run.cause(), "code_review failed: malformed");
    world.agent.once("code_review", Turn::agree());
    let resumed = run.go_on("resume", json!({"connections": openai_connection()})).wait().succeeded();
    assert_eq!(route(&world, &resumed.id), "acceptance_review+code_review");
    assert_eq!(resumed.paths_in_patch(), ["greeting"]);
}

#[test]
fn a_failing_check_holds_back_neither_the_conductor_nor_the_reproduction() {
    let world = World::with_agent(|call| match node_of(call) {
        "conductor" => chooses("debug"),
        "reproduce" => Turn::answer(json!({"reproduction": "Reproduced."})).after_running("touch failing-test"),
        "work" if call.is_resumed => works("touch mended"),
        _ => Turn::agree(),
    });
    world.repository.commit(&[(PROJECT_FILE, &check("test -e mended"))]);

    let request = job(&world, "auto", "none").startup("touch from-startup").request();
    let run = world.submit(&request).wait().succeeded();

    assert_eq!(route(&world, &run.id), format!("conductor reproduce {REVIEWED}"));
    assert_eq!(run.paths_in_patch(), ["failing-test", "from-startup", "mended"]);
    assert_eq!(inputs_of(&world, "work")[0]["reproduction"], "Reproduced.");
}

/// `auto` with a merge has every piece, so it comes nearest to the client's limits.
#[test]
fn the_official_client_runs_auto_to_a_merge_and_a_red_check_is_repaired() {
    let world = World::with().behind_proxy().agent(|call| match (node_of(call), call.input()) {
        ("conductor", _) => chooses("quick"),
        ("work", Some(input)) if input["feedback"] == "" => works("echo hullo >greeting.txt"),
        ("work", _) => works("echo hello >greeting.txt"),
        _ => Turn::agree(),
    });
    let world = world.start();
    let forge = Forge::in_front_of(&world.git, &world.repository, Site::GitHub);
    let project = Project { world, forge, site: Site::GitHub };
    let Project { world, forge, .. } = &project;
    world.repository.commit(&[(PROJECT_FILE, "review.critical = \"greeting.txt\"")]);
    forge.model().rules.passing_test = true;
    forge.model().ci = Ci::Running;
    let graph = world.api().get("/api/workflows/auto/graph.json?delivery=merge").send().body;
    let job = world.job().graph(graph).input(json!({"task": "Greet"}));

    let run = job.secret("GH_TOKEN", TOKEN).flag("--repository", REPOSITORY).start();
    project.waiting(&run);
    forge.model().ci = Ci::Finished;

    project.assert_merged(&run);
    assert_eq!(route(world, &run.id), format!("conductor work {ALL_REVIEWS} work {ALL_REVIEWS}"));
    assert_contains(inputs_of(world, "work")[1]["feedback"].as_str().unwrap(), "expected hello, found hullo");
    let body = forge.only_pull().body;
    assert_contains(&body, "It says hello.");
    assert_contains(&body, "The change touches critical paths: `greeting.txt`.");
    assert_contains(&body, "Review `security_review` by `scripted`: `accepted`.");
    assert_lacks(&body, "conductor");
}
