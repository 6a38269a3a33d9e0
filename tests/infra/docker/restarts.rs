//! Runs in containers outlive the server.

use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use nix::sys::signal::Signal;
use uuid::Uuid;

use super::with_containers;
use testkit::docker::{built_image, docker, stand_in_image};
use testkit::graph::{group, sequence, step};
use testkit::machine::public_folder;
use testkit::place::{Place, assert_nothing_is_left};
use testkit::process::stdout_of;
use testkit::push::Pushing;
use testkit::run::message_of;
use testkit::server::Launch;
use testkit::trail::turn;
use testkit::wait::wait_until;
use testkit::{Turn, World, assert_contains, assert_lacks, json, write_noise};

#[test]
fn a_run_carries_on_through_a_stop_and_a_kill_in_every_phase_and_its_follower_misses_nothing() {
    let Some(mut world) = with_containers(|world| world) else { return };
    let gates = [(); 8].map(|()| world.gate());
    // Each prints before the server goes, and while it is away.
    let phase = |at: usize| {
        format!("seq {}001 {0}500; {}; seq {0}501 {}000; {}", at + 1, gates[at * 2], at + 2, gates[at * 2 + 1])
    };
    world.agent.once("one", turn("one", "accepted", &phase(2)));
    world.agent.once("three", turn("three", "accepted", &phase(3)));
    let run = world.trail().setup(phase(0)).startup(format!("{}; sleep 999 &", phase(1))).start();
    let mut follower = world.client.start(&["logs", &run.id]);

    for (pair, signal) in gates.chunks(2).zip([Signal::SIGTERM, Signal::SIGKILL, Signal::SIGKILL, Signal::SIGTERM]) {
        pair[0].wait_for_arrivals(1);
        let taken_over = follower.stdout().matches("taken the run over").count();
        wait_until("the follower to be there", || !follower.stdout().is_empty());
        world.server.stop(signal);
        pair[0].open();
        pair[1].wait_for_arrivals(1);
        world.server.start_again();
        wait_until("the follower to be back", || follower.stdout().matches("taken the run over").count() > taken_over);
        pair[1].open();
    }

    let run = run.wait().succeeded();
    assert_eq!(
        [run.trail(), world.nodes_run(), run.checkpoint_nodes()],
        ["one two three", "one two three", "one two three three"]
    );
    let of_hooks = [run.output_of("setup"), run.output_of("startup")].concat();
    assert!(of_hooks.iter().map(|line| line.parse::<u32>().unwrap()).eq(1001..=3000));
    assert_eq!(follower.finish().succeeded().lines(), run.log_events());
    assert_eq!(run.token_usage()["inputTokens"], 30);
    assert_nothing_is_left(&world);
}

#[test]
fn kills_at_any_moment_cost_no_line_and_repeat_no_work() {
    if built_image().is_none() {
        return;
    }
    let mut pushing = Pushing::of(World::with().placed(Place::Docker));
    let mut kills = 0_u64;
    for round in 0..3 {
        let work = format!("echo {round} >>rounds; {}", write_noise("noise", 4));
        let chatter = "for n in $(seq 20); do seq ${n}0001 $((n + 1))0000; sleep 0.02; done";
        let gate = pushing.world.gate();
        gate.open();
        let run = pushing.job(&[&work]).setup(format!("{gate}; {chatter}")).startup("echo started >>startups").start();
        gate.wait_for_arrivals(1);
        let status = json!({"runId": run.id});
        while pushing.world.rpc().call("run/status", status.clone()).unwrap()["status"]["phase"] != "finished" {
            pushing.world.restart(Signal::SIGKILL);
            kills += 1;
            // Not a wait for anything: it spreads the kills, and grows so that even a slow machine gets on.
            sleep(Duration::from_millis(kills * 37 % 100 + kills * 2));
        }

        let run = run.wait().succeeded();
        let lines = run.log_events();
        let numbers = lines.iter().filter_map(|line| message_of(line).strip_prefix("[setup] ")?.parse::<u32>().ok());
        assert!(numbers.eq(10_001..=210_000));
        assert_eq!([pushing.file(&run, "rounds"), pushing.file(&run, "startups")], [&round.to_string(), "started"]);
        assert_eq!((pushing.commits(&run).len(), &run.token_usage()["inputTokens"]), (1, &30.into()));
        assert_eq!(run.files().path("noise").metadata().unwrap().len(), 4 << 20);
    }
    println!("{kills} kills");
    assert!(kills >= 9, "only {kills} kills fell in the runs");
    assert_eq!(pushing.world.agent.calls().len(), 9);
    wait_until("the orphans to go", || pushing.world.docker_objects("volume").is_empty());
}

#[test]
fn a_run_that_was_taken_over_keeps_its_slot_and_can_be_stopped_and_a_queued_one_stays_queued() {
    let Some(mut world) = with_containers(|world| world.flag("--max-runs", "1")) else { return };
    let (live, _gate) = world.held_run();
    let queued = world.trail().start();

    world.restart(Signal::SIGTERM);

    assert_eq!(queued.phase(), "admitted");
    assert_eq!(live.files().trail(), "one two");
    live.force_stop().failed_with("force_stopped");
    queued.wait().succeeded();
}

#[test]
fn a_run_whose_container_went_meanwhile_is_lost_with_its_work_kept() {
    let Some(mut world) = with_containers(|world| world) else { return };
    for (action, cause) in [("stop", "told to stop"), ("rm --force --volumes", "gone")] {
        let (run, _gate) = world.held_run();
        world.server.stop(Signal::SIGTERM);

        docker(&Vec::from_iter(action.split(' ').chain([&*world.container_of(&run)])));
        world.server.start_again();

        let run = run.wait().failed_with("runtime_lost");
        assert_contains(run.cause(), cause);
        assert_eq!(run.resume().wait().succeeded().trail(), "one two one two three");
    }
    assert_nothing_is_left(&world);
}

#[test]
fn a_worker_of_another_link_version_is_ended_with_its_work_kept() {
    let Some(mut world) = with_containers(|world| world) else { return };
    let (run, _gate) = world.held_run();
    world.server.stop(Signal::SIGTERM);
    // No other version exists, so a container with its labels stands in.
    let (name, server) = (world.container_of(&run), world.server_id());
    let labels = [format!("server={server}"), format!("run={}", run.id), "link-version=0".to_owned()];
    let labels = labels.map(|label| format!("--label=zeroshot-target.{label}"));
    docker(&["rm", "--force", "--volumes", &name]);
    docker(&[
        "run",
        "-d",
        "--name",
        &name,
        &labels[0],
        &labels[1],
        &labels[2],
        "--entrypoint=sleep",
        stand_in_image(),
        "999",
    ]);

    world.server.start_again();

    let run = run.wait().failed_with("runtime_lost");
    assert_contains(run.cause(), "version");
    assert_eq!(run.trail(), "one two");
    assert_nothing_is_left(&world);
}

#[test]
fn orphans_are_removed_at_the_start_and_another_servers_runs_are_not() {
    let (Some(mut world), Some(other)) = (with_containers(|world| world), with_containers(|world| world)) else {
        return;
    };
    let (others_run, gate) = other.held_run();
    let finished = world.trail().run().succeeded();
    world.server.stop(Signal::SIGTERM);
    assert_eq!(world.docker_objects("network"), [""; 0], "an idle server takes its network with it");
    let (label, unknown) = (
        format!("--label=zeroshot-target.server={}", world.server_id()),
        world.client.run_with_id(&Uuid::now_v7().to_string()),
    );
    for name in [world.container_of(&finished), world.container_of(&unknown)] {
        docker(&["volume", "create", &label, &name]);
        docker(&[
            "run",
            "-d",
            "--name",
            &name,
            &label,
            "-v",
            &format!("{name}:/x"),
            "--entrypoint=sleep",
            stand_in_image(),
            "999",
        ]);
    }

    world.server.start_again();

    wait_until("the orphans to go", || {
        world.docker_objects("container").is_empty() && world.docker_objects("volume").len() == 1
    });
    assert_eq!(
        world.docker_objects("volume"),
        [world.container_of(&unknown)],
        "it may hold the only copy of some work"
    );
    gate.open();
    assert_lacks(&others_run.wait().succeeded().log(), "restarted");
}

#[test]
fn the_placement_changes_only_when_no_work_would_be_stranded() {
    let Some(mut world) = with_containers(|world| world) else { return };
    let to_process = |launch: Launch| launch.without_flag("--placement").without_flag("--run-image");
    let (run, _gate) = world.held_run();
    world.server.stop(Signal::SIGTERM);

    assert_contains(&world.server.refusal_of(to_process), "only --placement docker can reach");

    world.server.start_again();
    let run = run.force_stop();
    world.server.stop(Signal::SIGTERM);
    let path = format!("{}:/usr/local/bin:/usr/bin:/bin", world.agent.folder().display());
    world.server.start_again_as(|launch| to_process(launch).flag("--run-path", path));
    assert_eq!(run.resume().wait().succeeded().trail(), "one two one two three");
}

#[test]
fn a_race_that_was_won_while_the_server_was_away_is_settled_by_the_next() {
    let Some(mut world) = with_containers(|world| world.agent(|_| Turn::agree())) else { return };
    let [start, won] = [(); 2].map(|()| world.gate());
    world.agent.once("hare", Turn::agree().after_running(&start).and_then(&format!("{won}")));
    world.agent.once("tortoise", Turn::hang());
    let race = group("par", "race", json!({"branches": [step("hare"), step("tortoise")], "join": {"kind": "any"}}));
    let rounds = group("loop", "rounds", json!({"maxIterations": 2, "body": step("lap")}));
    let run = world.job().graph(sequence(vec![rounds, race, step("prize")])).plan(json!({})).start();
    wait_until("both to be running", || world.agent.calls().len() == 4 && start.arrivals() == 1);

    world.server.stop(Signal::SIGKILL);
    start.open();
    won.wait_for_arrivals(1);
    won.open();
    world.server.start_again();

    let run = run.wait().succeeded();
    assert_eq!((world.agent.calls().len(), run.checkpoint_nodes()), (5, "lap lap race prize prize".to_owned()));
}

#[test]
fn a_server_on_a_copy_of_the_storage_leaves_the_originals_runs_alone() {
    let Some(mut world) = with_containers(|world| world) else { return };
    let (run, gate) = world.held_run();
    world.server.stop(Signal::SIGTERM);
    let copy = public_folder();
    stdout_of(Command::new("cp").arg("-aT").args([&world.server.storage(), copy.path()]));

    let on_copy = with_containers(|world| world.flag("--storage", copy.path())).unwrap();

    assert_eq!(on_copy.client.run_with_id(&run.id).wait().failed_with("runtime_lost").trail(), "one");
    world.server.start_again();
    gate.open();
    assert_eq!(run.wait().succeeded().trail(), "one two three");
}

#[test]
fn a_successor_is_taken_over_too() {
    let Some(mut world) = with_containers(|world| world) else { return };
    let first = world.failed_run();
    let gate = world.hold_next("two");
    let second = first.resume_from(&first.checkpoints()[1]);
    gate.wait_for_arrivals(1);

    world.restart(Signal::SIGKILL);
    gate.open();

    assert_eq!([second.wait().succeeded().trail(), world.nodes_run()], ["one two three", "one two two three"]);
}
