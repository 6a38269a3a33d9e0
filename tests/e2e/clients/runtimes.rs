//! Sizes, the cap on concurrency, checkpoints that are opted out of, and a resume with another runtime.

use nix::sys::signal::Signal;

use testkit::api::{DISCOVERY, SUBMIT};
use testkit::docker::{built_image, docker};
use testkit::graph::{group, patched, sequence, step};
use testkit::later_client::{DIALECT_B, DIALECT_D};
use testkit::place::Place;
use testkit::rpc::refusal;
use testkit::{Gate, Turn, Value, World, assert_contains, json};

fn trail_with(world: &World, plan: Value) -> Value {
    world.trail().plan(plan).request()
}

#[test]
fn without_containers_the_size_is_the_host() {
    let world = World::for_trail().start();
    let client = world.later_client(DIALECT_B);
    let catalog = &client.get(DISCOVERY).body["extensions"]["run_size_catalog"];
    assert_eq!([&catalog["default"], &catalog["sizes"][0]["id"]], ["host"; 2]);

    for size in [json!("host"), json!(null)] {
        let run = client.submit(&trail_with(&world, json!({"size": size}))).wait().succeeded();
        assert_eq!(client.call("run/status", json!({"runId": run.id})).unwrap()["size"], "host");
    }

    assert_eq!(world.client.list()[0]["size"], "medium");
    let refused = client.post(SUBMIT, &trail_with(&world, json!({"size": "gpu"})));
    assert_contains(refused.refused_with(400, "run.rejected"), "no size gpu, only host");
}

fn side_by_side(world: &World, join: &str, max_concurrency: u64) -> Value {
    let branches = ["a", "b", "c", "d"].map(step);
    let graph =
        sequence(vec![group("par", "all", json!({"branches": branches, "join": {"kind": join}})), step("last")]);
    world.job().graph(graph).plan(json!({"maxConcurrency": max_concurrency})).request()
}

#[test]
fn no_more_nodes_work_at_once_than_max_concurrency() {
    let (world, gates) = (World::start(), ["a", "b", "c", "d"].map(|node| (node, Gate::closed())));
    gates.iter().for_each(|(node, gate)| world.agent.once(node, Turn::agree().after_running(gate)));
    let run = world.later_client(DIALECT_D).submit(&side_by_side(&world, "all", 2));
    let at_work =
        || Vec::from_iter(run.status()["activeExecutions"].as_array().unwrap().iter().map(|it| it["node"].clone()));

    gates[1].1.wait_for_arrivals(1);
    assert_eq!(at_work(), ["a", "b"]);
    gates[1].1.open();
    gates[2].1.wait_for_arrivals(1);
    assert_eq!(at_work(), ["a", "c"]);

    gates.iter().for_each(|(_, gate)| gate.open());
    run.wait().succeeded();
}

#[test]
fn branches_that_lose_while_they_wait_their_turn_never_start() {
    let world = World::start();
    world.agent.once("a", Turn::hang());

    world.later_client(DIALECT_D).submit(&side_by_side(&world, "any", 2)).wait().succeeded();

    assert!(world.nodes_run().ends_with("last") && !world.nodes_run().contains(['c', 'd']), "{}", world.nodes_run());
}

#[test]
fn a_run_without_checkpoints_still_keeps_its_last_files() {
    let world = World::for_trail().start();
    world.fail_next("two");

    let run = world.later_client(DIALECT_B).submit(&trail_with(&world, json!({"workspaceCheckpoints": false}))).wait();

    assert_eq!([run.checkpoint_nodes(), run.trail()], ["two", "one two"]);
    assert_eq!(
        world.resume_by_hand(&run, Some(&run.last_checkpoint().id)).wait().succeeded().trail(),
        "one two two three"
    );
}

#[test]
fn a_resume_takes_another_runtime_which_later_ones_keep() {
    let world = World::for_trail().start();
    let (client, first) = (world.later_client(DIALECT_B), world.failed_run());
    let uniform = json!({"harness": "claude", "provider": "anthropic", "model": "other", "effort": "high",
        "size": null, "maxConcurrency": null, "workspaceCheckpoints": true, "activeMemory": {"graph": true}});
    let runtime = json!({"kind": "uniform", "runtime": uniform});
    let needs = client.call("run/resume_requirements", json!({"runId": first.id, "runtime": runtime})).unwrap();
    assert_eq!(needs, json!({"connections": {"anthropic": ["ANTHROPIC_API_KEY"]}}));
    let secrets = json!({"connections": {"openai": null, "anthropic": {"ANTHROPIC_API_KEY": "sk-made-up-anthropic"}}});
    let (mut resume, second) = client.resume_of(&first, &first);
    resume["from"] = json!({"kind": "checkpoint", "checkpointId": first.checkpoints()[1].id});
    resume["runtime"] = runtime;
    assert_contains(&refusal(client.call("run/resume", resume.clone()), "CONNECTION_UNAVAILABLE"), "ANTHROPIC_API_KEY");
    let resume = patched(resume, &secrets);
    world.fail_next("other");

    client.call("run/resume", resume.clone()).unwrap();

    assert_eq!(second.wait().failed_with("two_failed").recovery()["connectionRequirements"], needs["connections"]);
    client.call("run/resume", resume.clone()).expect("a repeat");
    refusal(client.call("run/resume", patched(resume, &json!({"runtime": null}))), "IDEMPOTENCY_REUSE");
    let (resume, third) = client.resume_of(&first, &second);
    client.call("run/resume", patched(resume, &secrets)).unwrap();
    assert_eq!(third.wait().succeeded().trail(), "one other other other");
    assert!(
        world.agent.calls()[2..].iter().all(|call| call.program == "claude" && call.option("--effort") == Some("high"))
    );
}

#[test]
fn an_exact_runtime_is_admitted_like_a_submissions() {
    let world = World::for_trail().start();
    let (client, first) = (world.later_client(DIALECT_B), world.failed_run());
    let (mut resume, second) = client.resume_of(&first, &first);
    let exact = |plan| json!({"kind": "exact", "runtime": trail_with(&world, plan)["submission"]["runtime"]});

    resume["runtime"] = exact(json!({"nodes": {"three": null}}));
    assert_contains(&refusal(client.call("run/resume", resume.clone()), "RUN_REJECTED"), "three");
    resume["runtime"] = exact(json!({"nodes": {"three": {"model": "third"}}}));
    client.call("run/resume", resume).unwrap();

    assert_eq!(second.wait().succeeded().trail(), "one two one two third");
}

mod docker {
    use super::*;

    #[test]
    fn an_operators_own_size_is_offered_and_a_retry_outlives_it() {
        if built_image().is_none() {
            return;
        }
        let mut world = World::for_trail().placed(Place::Docker).flag("--sizes", "roomy=1/300MiB").start();
        let catalog = world.later_client(DIALECT_B).get(DISCOVERY).body["extensions"]["run_size_catalog"].take();
        assert_eq!(catalog["sizes"][2], json!({"id": "roomy", "description": "1 processors and 300.0 MiB"}));
        let (request, gate) = (trail_with(&world, json!({"size": "roomy"})), world.hold_next("two"));
        let run = world.later_client(DIALECT_B).submit(&request);
        gate.wait_for_arrivals(1);
        assert_eq!(
            docker(&["inspect", "--type=container", "-f", "{{.HostConfig.Memory}}", &world.container_of(&run)]),
            "314572800"
        );

        world.server.stop(Signal::SIGTERM);
        world.server.start_again_as(|launch| launch.without_flag("--sizes"));

        let client = world.later_client(DIALECT_B);
        assert_eq!(client.submit(&request).id, run.id);
        assert_eq!(run.force_stop().trail(), "one two");
        assert_contains(
            &refusal(client.call("run/resume", client.resume_of(&run, &run).0), "RUN_REJECTED"),
            "no size roomy",
        );
    }

    #[test]
    fn nodes_that_wait_their_turn_do_so_through_a_takeover() {
        if built_image().is_none() {
            return;
        }
        let mut world = World::with().placed(Place::Docker).start();
        let gate = world.gate();
        world.agent.once("b", Turn::agree().after_running(&gate));
        let run = world.later_client(DIALECT_D).submit(&side_by_side(&world, "all", 1));
        gate.wait_for_arrivals(1);

        world.restart(Signal::SIGKILL);

        assert_eq!(run.status()["activeExecutions"].as_array().unwrap().len(), 1);
        gate.open();
        run.wait().succeeded();
        assert_eq!(world.nodes_run(), "a b c d last");
    }
}
