//! A successor goes on where a run ended, however it ended.

use nix::sys::signal::Signal;

use testkit::graph::{group, sequence, step};
use testkit::machine::files_containing;
use testkit::run::{Ended, Run};
use testkit::trail::turn;
use testkit::world::Builder;
use testkit::{COMMIT, Gate, Turn, World, assert_contains, json};

#[test]
fn a_plain_resume_starts_the_graph_again_on_the_last_files() {
    let world = World::for_trail().start();
    let run = world.failed_run();
    let requirements = json!({"openai": ["OPENAI_API_KEY"]});
    assert_eq!(run.recovery(), json!({"recoverable": true, "connectionRequirements": requirements}));
    let (log, checkpoints) = (run.log(), run.checkpoints());

    let successor = run.resume().wait().succeeded();

    assert_eq!(successor.trail(), "one two one two three");
    assert_eq!(notes(&world), ["", "from one", "", "from one", "from two"]);
    assert_eq!(successor.checkpoint_nodes(), "one two three three");
    assert_eq!(successor.checkpoints()[0].sequence, 1);
    assert_eq!(successor.recovery(), json!({"recoverable": false, "resumedFrom": run.id}));
    assert_eq!(run.recovery(), json!({"recoverable": false, "successorRunId": successor.id}));
    assert_eq!((run.status(), run.log(), run.checkpoints()), (run.status.clone(), log, checkpoints));
    assert_eq!(run.trail(), "one two");
    let runs = world.client.list();
    for field in ["title", "source", "size"] {
        assert_eq!(runs[0][field], runs[1][field]);
    }
}

#[test]
fn from_a_checkpoint_earlier_nodes_do_not_run_again_and_their_data_is_carried_over() {
    let world = World::for_trail().start();
    let run = world.failed_run();

    let successor = run.resume_from(&run.checkpoints()[1]).wait().succeeded();

    assert_eq!(successor.trail(), "one two three");
    assert_eq!(world.nodes_run(), "one two two three");
    assert_eq!(notes(&world), ["", "from one", "from one", "from two"]);
    assert_eq!(successor.checkpoint_nodes(), "two three three");
    assert_eq!(successor.token_usage(), run.token_usage(), "each counts its own two turns");
}

#[test]
fn from_the_last_checkpoint_the_node_that_failed_runs_again_on_the_last_files() {
    let world = World::for_trail().start();
    let run = world.failed_run();

    let successor = run.resume_from(&run.last_checkpoint()).wait().succeeded();

    assert_eq!(successor.trail(), "one two two three");
    assert_eq!(notes(&world), ["", "from one", "from one", "from two"]);
}

#[test]
fn a_loop_goes_on_in_its_iteration_and_a_parallel_group_starts_again_as_a_whole() {
    let gate = Gate::closed();
    let script = format!("echo right >>rounds; if [[ $(wc -l <rounds) == 2 ]]; then {gate}; fi");
    let world = World::with_agent(move |call| match call.model() {
        "right" => Turn::agree().after_running(&script),
        _ => Turn::agree(),
    });
    let right = group("seq", "slowly", json!({"children": [step("early"), step("right")]}));
    let both = group("par", "both", json!({"branches": [step("left"), right], "join": {"kind": "all"}}));
    let rounds = group("loop", "rounds", json!({"body": both, "maxIterations": 3}));
    let run = world.job().graph(sequence(vec![step("first"), rounds, step("last")])).plan(json!({})).start();
    gate.wait_for_arrivals(1);
    run.force_stop();

    let successor = run.resume_from(&run.last_checkpoint()).wait().succeeded();

    let places: Vec<_> = successor.checkpoints().into_iter().map(|at| at.loop_iterations).collect();
    assert_eq!(places, [vec![2], vec![3], vec![], vec![]]);
    let count = |node| world.nodes_run().matches(node).count();
    assert_eq!([count("first"), count("early"), count("right"), count("last")], [1, 4, 4, 1]);
}

#[test]
fn the_order_is_setup_restore_startup_graph_at_the_same_paths_and_with_no_fetch() {
    let world = World::for_trail().start();
    let setup = "echo setup sees $(cat workspace/trail 2>/dev/null); touch $ZEROSHOT_TOOLS/bin/tool";
    let startup = "echo startup sees $(cat trail 2>/dev/null) $GREETING; pwd; ls $ZEROSHOT_TOOLS/bin/tool";
    world.fail_next("two");
    let run = world.trail().variable("GREETING", "hello").setup(setup).startup(startup).run();
    let fetches = world.git.requests().len();

    let successor = run.resume().wait().succeeded();

    let log = successor.log();
    let order = ["[setup] setup sees\n", "[startup] startup sees one two hello\n", "echo one >>trail"];
    assert!(order.map(|line| log.find(line).expect(&log)).is_sorted(), "{log}");
    assert_eq!(successor.output_of("startup")[1..], run.output_of("startup")[1..]);
    assert!(world.agent.calls().iter().all(|call| call.directory == world.server.fixed_path().join("workspace")));
    assert_eq!(world.git.requests().len(), fetches);
}

#[test]
fn a_chain_of_attempts_builds_on_itself_and_can_go_back_to_any_of_its_checkpoints() {
    let world = World::for_trail().start();
    let first = world.failed_run();
    world.fail_next("three");
    let second = first.resume_from(&first.last_checkpoint()).wait().failed_with("three_failed");
    world.fail_next("three");
    let third = second.resume_from(&second.last_checkpoint()).wait().failed_with("three_failed");

    let fourth = third.resume_from(&first.checkpoints()[1]).wait().succeeded();

    assert_eq!(
        [&first, &second, &third, &fourth].map(|run| run.trail()),
        ["one two", "one two two three", "one two two three three", "one two three"]
    );
    assert_eq!(notes(&world)[2..], ["from one", "from two", "from two", "from one", "from two"]);
    let links = json!({"recoverable": false, "resumedFrom": first.id, "successorRunId": third.id});
    assert_eq!(second.recovery(), links);
    assert_contains(&second.patch(), "+one\n+two\n+two\n+three\n");
    assert!(!world.server.workspace(&first.id).exists());
}

#[test]
fn the_successor_gets_the_secrets_of_the_resume_and_they_are_masked_too() {
    let world = World::for_trail().noting_keys().start();
    world.fail_next("one");
    let run = world.trail().hook_secret("TOKEN", "made-up-old-token").startup("echo $TOKEN ${TOKEN: -9:3}").run();
    let secrets = [("OPENAI_API_KEY", "sk-made-up-new-key"), ("TOKEN", "made-up-new-token")];

    let successor = run.successor(run.try_to_resume(&[], &secrets)).wait().succeeded();

    assert_eq!(successor.output_of("startup"), ["[REDACTED] new"]);
    assert_eq!(world.last_key(), "sk-made-up-new-key");
    for (_, secret) in secrets {
        assert_eq!(files_containing(&world.server.storage(), secret), [""; 0]);
    }
}

#[test]
fn no_edit_is_lost_to_a_force_stop() {
    check_interruption(World::for_trail(), |_, run| run.force_stop().failed_with("force_stopped"));
}

#[test]
fn no_edit_is_lost_to_sigterm() {
    check_interruption(World::for_trail(), |world, run| restart(world, run, Signal::SIGTERM));
}

#[test]
fn no_edit_is_lost_to_sigkill() {
    check_interruption(World::for_trail(), |world, run| restart(world, run, Signal::SIGKILL));
}

#[test]
fn no_edit_is_lost_to_sigkill_under_an_ordinary_user() {
    let world = World::for_trail().by_ordinary_user();
    check_interruption(world, |world, run| restart(world, run, Signal::SIGKILL));
}

#[test]
fn no_edit_is_lost_with_a_killed_worker() {
    check_interruption(World::for_trail(), |world, run| {
        world.server.kill_workers();
        run.wait().failed_with("runtime_lost")
    });
}

#[test]
fn no_edit_is_lost_when_the_server_and_its_workers_die_together() {
    check_interruption(World::for_trail(), |world, run| {
        world.server.signal(Signal::SIGSTOP);
        world.server.kill_workers();
        restart(world, run, Signal::SIGKILL)
    });
}

#[test]
fn a_crash_after_the_graph_has_succeeded_does_not_undo_that() {
    let (mut world, asked_to_end) = (World::for_trail().start(), Gate::closed());
    // The run cannot finish until this service has been killed.
    let service = format!("(trap '{asked_to_end}' TERM; while :; do sleep 0.1 || true; done) &");
    let run = world.trail().startup(service).start();
    asked_to_end.wait_for_arrivals(1);

    world.restart(Signal::SIGKILL);

    let run = run.wait().succeeded();
    assert_eq!([run.checkpoint_nodes(), run.trail()], ["one two three three", "one two three"]);
    assert_contains(&run.patch(), "+one\n+two\n+three\n");
}

#[test]
fn a_run_that_was_lost_before_it_had_files_is_checked_out_afresh() {
    let (mut world, gate) = (World::for_trail().flag("--max-runs", "1").start(), Gate::closed());
    let (in_setup, queued) = (world.trail().setup(&gate).start(), world.trail().start());
    gate.wait_for_arrivals(1);
    world.server.stop(Signal::SIGKILL);
    // A queued run is lost only if its secrets are, as in a restored backup.
    std::fs::remove_dir_all(world.server.storage().join("run-secrets")).unwrap();
    world.server.start_again();
    gate.open();

    for run in [in_setup, queued] {
        let run = run.wait().failed_with("runtime_lost");
        assert_eq!((run.checkpoints(), run.patch()), (vec![], String::new()));

        let files = run.resume().wait().succeeded().files();
        assert_eq!([files.trail(), files.read("README.md")], ["one two three", "The app.\n"]);
    }
}

#[test]
fn a_run_that_was_stopped_in_startup_can_be_resumed() {
    let (world, gate) = (World::for_trail().start(), Gate::closed());
    let run = world.trail().startup(&gate).start();
    gate.wait_for_arrivals(1);
    run.force_stop();
    gate.open();

    assert_eq!(run.resume().wait().succeeded().trail(), "one two three");
}

/// Has `interrupt` end a run whose second node is in the midst of its work, and of a Git command.
fn check_interruption(world: Builder, interrupt: impl FnOnce(&mut World, &Run) -> Ended) {
    let (mut world, gate) = (world.start(), Gate::closed());
    let busy = format!("touch .git/{{index,HEAD,config}}.lock Cargo.lock; setsid sleep 999 & {gate}");
    world.agent.once("two", turn("two", "accepted", &busy));
    let run = world.trail().startup("git config test.started yes; git add -A").start();
    gate.wait_for_arrivals(1);

    let run = interrupt(&mut world, &run);

    world.assert_no_process_of(&run);
    assert_eq!(run.checkpoint_nodes(), "one two two");
    assert_eq!(run.trail(), "one two");
    assert_contains(&run.patch(), "+one\n+two\n");

    world.agent.once("three", turn("three", "accepted", &format!("{COMMIT} && git show --format= --name-only")));
    let successor = run.resume().wait().succeeded();

    assert_eq!(successor.trail(), "one two one two three");
    assert_eq!(world.agent.calls().pop().unwrap().output, "Cargo.lock\ntrail\n");
}

fn restart(world: &mut World, run: &Run, signal: Signal) -> Ended {
    world.restart(signal);
    run.wait().failed_with("runtime_lost")
}

/// The note that each execution was given.
fn notes(world: &World) -> Vec<String> {
    world.agent.calls().iter().map(|call| call.input().unwrap()["note"].as_str().unwrap().to_owned()).collect()
}
