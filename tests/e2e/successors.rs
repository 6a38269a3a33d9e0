//! Who may take over a run's files: one successor, refusals, stopping a successor, and discarding.

use std::sync::Barrier;
use std::{fs, thread};

use nix::sys::signal::Signal;
use uuid::Uuid;

use testkit::graph::patched;
use testkit::job::OPENAI_KEY;
use testkit::rpc::{Rpc, refusal, resume_request};
use testkit::run::{Ended, Run};
use testkit::{Gate, Value, World, assert_contains, json};

#[test]
fn of_many_resumes_at_once_one_wins() {
    let world = World::for_trail().start();
    let run = world.failed_run();

    let answers = resume_at_once(&world, || resume_request(&run.id, None));

    let (mut won, lost): (Vec<_>, Vec<_>) = answers.into_iter().partition(Result::is_ok);
    assert_eq!(won.len(), 1, "{won:?}");
    let winner = world.client.run_with_id(won.remove(0).unwrap()["runId"].as_str().unwrap());
    for answer in lost {
        refusal(answer, "RUN_CONFLICT");
    }
    assert_eq!(winner.wait().succeeded().trail(), "one two one two three");
    assert_eq!((&run.recovery()["successorRunId"], world.client.list().len()), (&json!(winner.id), 2));
}

#[test]
fn one_request_gets_one_answer_at_once_after_the_end_and_after_a_restart() {
    let mut world = World::for_trail().start();
    let run = world.failed_run();
    let request = resume_request(&run.id, Some(&run.last_checkpoint().id));
    let receipt = Ok(json!({"runId": request["successorRunId"], "resumedFrom": run.id}));

    for answer in resume_at_once(&world, || request.clone()) {
        assert_eq!(answer, receipt);
    }
    world.client.run_with_id(request["successorRunId"].as_str().unwrap()).wait().succeeded();
    assert_eq!(world.rpc().call("run/resume", request.clone()), receipt);
    world.restart(Signal::SIGKILL);
    assert_eq!(world.rpc().call("run/resume", request), receipt);

    refusal(world.rpc().call("run/resume", resume_request(&run.id, None)), "RUN_CONFLICT");
    assert_eq!((world.nodes_run().as_str(), world.client.list().len()), ("one two two three", 2));
}

#[test]
fn an_unknown_checkpoint_or_a_missing_credential_is_refused_by_name_before_anything_starts() {
    let (world, setups) = (World::for_trail().start(), Gate::closed());
    setups.open();
    world.fail_next("two");
    let run = world.trail().hook_secret("NPM_TOKEN", "made-up-npm-token").setup(&setups).run();
    let of_another_chain = world.failed_run().last_checkpoint().id;
    let secrets = [("OPENAI_API_KEY", OPENAI_KEY), ("NPM_TOKEN", "made-up-npm-token")];

    for id in [Uuid::now_v7().to_string(), of_another_chain] {
        let complaint = run.try_to_resume(&["--from-checkpoint", &id], &secrets).error_output();
        assert_contains(&complaint, "NOT_FOUND");
        assert_contains(&complaint, &id);
    }
    for (given, connection, field) in [(0, "npm_token", "NPM_TOKEN"), (1, "openai", "OPENAI_API_KEY")] {
        let complaint = run.try_to_resume(&[], &[secrets[given]]).error_output();
        for word in ["CONNECTION_UNAVAILABLE", connection, field] {
            assert_contains(&complaint, word);
        }
    }

    assert_eq!((world.client.list().len(), setups.arrivals()), (2, 1));
    run.successor(run.try_to_resume(&[], &secrets)).wait().succeeded();
}

#[test]
fn the_requirements_are_every_connection_that_the_run_declared() {
    let world = World::for_trail().start();
    world.fail_next("one");

    let run = world.trail().git_login("user", "made-up-password").hook_secret("TOKEN", "made-up-token").run();

    let declared = json!({"git": ["GIT_PASSWORD", "GIT_USERNAME"], "openai": ["OPENAI_API_KEY"], "token": ["TOKEN"]});
    assert_eq!(run.recovery()["connectionRequirements"], declared);
    assert_eq!(world.client.list()[0]["workspaceRecovery"], run.recovery());
    assert_eq!(world.client.lines(&["force-stop", &run.id])[0]["workspaceRecovery"], run.recovery());
}

#[test]
fn a_run_that_is_unknown_live_or_done_or_a_successors_id_that_is_taken_is_refused() {
    let world = World::for_trail().start();
    let (failed, succeeded) = (world.failed_run(), world.trail().run().succeeded());
    let without_files = world.trail().setup("exit 1").run().failed_with("environment_setup_failed");
    let (live, _gate) = world.held_run();
    let resume = |id: &str, change: Value| world.rpc().call("run/resume", patched(resume_request(id, None), &change));

    refusal(resume(&Uuid::now_v7().to_string(), json!({})), "NOT_FOUND");
    for run in [&live, &succeeded, &without_files] {
        assert!(!run.is_recoverable());
        refusal(resume(&run.id, json!({})), "RUN_CONFLICT");
    }
    for taken in [&failed.id, &succeeded.id] {
        refusal(resume(&failed.id, json!({"successorRunId": taken})), "IDEMPOTENCY_REUSE");
    }
    for ill_formed in [json!({"successorRunId": null}), json!({"from": {"kind": "middle"}})] {
        refusal(resume(&failed.id, ill_formed), "SCHEMA_VIOLATION");
    }

    assert_eq!(world.client.list().len(), 4);
    resume(&failed.id, json!({"from": {"kind": "restart"}})).unwrap();
}

#[test]
fn stopping_a_successor_in_any_phase_loses_nothing() {
    let world = World::for_trail().flag("--max-runs", "1").start();
    let first = failed_run_with_hooks(&world);
    let stop = |successor: Run| {
        let stopped = successor.force_stop().failed_with("force_stopped");
        assert_eq!([first.trail(), stopped.trail()], ["one two"; 2]);
        assert_eq!(stopped.patch(), first.patch());
        stopped
    };

    let busy = Gate::closed();
    let occupant = world.job().setup(&busy).start();
    busy.wait_for_arrivals(1);
    let queued = resume_with_hooks(&first, ":", ":");
    queued.wait_for_log("Waiting for a free slot");
    let mut last = stop(queued);
    occupant.force_stop();

    for is_in_setup in [true, false] {
        let gate = Gate::closed();
        let waiting = gate.to_string();
        let [setup, startup] = if is_in_setup { [&waiting, ":"] } else { [":", &waiting] };
        let successor = resume_with_hooks(&last, setup, startup);
        gate.wait_for_arrivals(1);
        last = stop(successor);
    }

    let gate = world.hold_next("one");
    let in_a_node = resume_with_hooks(&last, ":", ":");
    gate.wait_for_arrivals(1);
    in_a_node.force_stop();

    assert_eq!(resume_with_hooks(&in_a_node, ":", ":").wait().succeeded().trail(), "one two one one two three");
    assert_eq!(first.files_at(&first.checkpoints()[1]).trail(), "one");
}

#[test]
fn stopping_a_successor_at_any_line_of_its_preparation_loses_nothing() {
    let world = World::for_trail().start();
    world.fail_next("two");
    // Enough files for a stop to land in their restore. In a successor, startup never ends.
    let startup = "if test -e trail; then sleep 999; fi; mkdir many; cd many; seq 2000 | xargs touch";
    let mut last = Run::clone(&world.trail().setup("true").startup(startup).run());

    for lines in 0.. {
        last = world.resume_by_hand(&last, None);
        let mut rpc = world.rpc();
        let mut log = world.subscribe("run/logs", json!({"runId": last.id}));
        let seen: String = log.events().take(lines).map(|event| event.to_string()).collect();
        rpc.call("run/force", json!({"runId": last.id})).unwrap();

        let files = last.wait().failed_with("force_stopped").files();
        assert_eq!((files.trail().as_str(), files.path("many").read_dir().unwrap().count()), ("one two", 2000));
        if seen.contains("Environment startup started") {
            break;
        }
    }
}

#[test]
fn a_successor_whose_hook_fails_can_be_resumed_at_the_place_where_it_was_to_start() {
    let world = World::for_trail().start();
    let first = failed_run_with_hooks(&world);
    let from = ["--from-checkpoint", &first.checkpoints()[1].id];
    let second = first.successor(first.try_to_resume(&from, &hooks("exit 1", ":")));
    let second = second.wait().failed_with("environment_setup_failed");
    assert_eq!([second.checkpoint_nodes(), second.trail()], ["two", "one"]);

    let from = ["--from-checkpoint", &second.last_checkpoint().id];
    let third = second.successor(second.try_to_resume(&from, &hooks(":", "exit 1")));
    let third = third.wait().failed_with("environment_startup_failed");

    let from = ["--from-checkpoint", &third.last_checkpoint().id];
    let fourth = third.successor(third.try_to_resume(&from, &hooks(":", ":"))).wait().succeeded();
    assert_eq!([fourth.trail(), world.nodes_run()], ["one two three", "one two two three"]);
}

#[test]
fn discarding_removes_the_whole_chains_files_and_keeps_history_and_patches() {
    let mut world = World::for_trail().start();
    let (first, bystander) = (world.failed_run(), world.failed_run());
    let gate = world.hold_next("one");
    let second = first.resume();
    gate.wait_for_arrivals(1);
    assert!(!second.discard() && !first.discard(), "one is live, and the other has a successor");
    let second = second.force_stop();
    assert!(!first.discard());
    let history = || [&first, &second].map(|run| (run.status(), run.log(), run.patch()));
    let before = history();

    assert!(second.discard());

    for _before_and_after_a_restart in 0..2 {
        assert!(!second.discard() && !second.is_recoverable());
        assert_eq!(world.server.layers(&first.id).len(), 0);
        for run in [&first, &second] {
            assert_eq!(run.checkpoints(), []);
            run.download("workspace.tar.gz").not_found();
        }
        refusal(world.rpc().call("run/resume", resume_request(&second.id, None)), "RUN_CONFLICT");
        assert_eq!(history(), before);
        world.restart(Signal::SIGKILL);
    }
    assert_eq!(bystander.resume().wait().succeeded().trail(), "one two one two three");
}

#[test]
fn the_files_of_a_run_that_succeeded_can_be_discarded_too() {
    let world = World::for_trail().start();
    let run = world.trail().run().succeeded();

    assert!(run.discard());

    run.download("workspace.tar.gz").not_found();
    assert_contains(&run.patch(), "+three");
    refusal(world.rpc().call("run/discard_workspace", json!({"runId": Uuid::now_v7().to_string()})), "NOT_FOUND");
}

#[test]
fn a_patch_that_is_missing_is_made_before_the_files_are_discarded() {
    let world = World::for_trail().start();
    let run = world.failed_run();
    fs::remove_file(world.server.storage().join("patches").join(format!("{}.patch", run.id))).unwrap();

    assert!(run.discard());

    assert_contains(&run.patch(), "+one\n+two\n");
}

#[test]
fn of_a_resume_and_a_discard_at_once_one_wins() {
    let world = World::for_trail().start();
    for _ in 0..4 {
        let run = world.failed_run();
        let (mut resuming, mut discarding) = (world.rpc(), world.rpc());

        resuming.request("run/resume", resume_request(&run.id, None));
        let answer = discarding.call("run/discard_workspace", json!({"runId": run.id})).unwrap();

        let successor = resuming.receive()["result"]["runId"].as_str().map(|id| world.client.run_with_id(id));
        assert_eq!(answer["discarded"], successor.is_none());
        if let Some(successor) = successor {
            assert_eq!(successor.wait().succeeded().trail(), "one two one two three");
        }
    }
}

fn resume_at_once(world: &World, request: impl Fn() -> Value + Sync) -> [Result<Value, Value>; 12] {
    let (address, ready) = (world.server.address, Barrier::new(12));
    let send = || {
        let mut rpc = Rpc::open(address);
        ready.wait();
        rpc.call("run/resume", request())
    };
    thread::scope(|scope| [(); 12].map(|()| scope.spawn(send)).map(|sender| sender.join().unwrap()))
}

/// Its hooks run what two secrets say, since secrets are all that a resume can change.
fn failed_run_with_hooks(world: &World) -> Ended {
    world.fail_next("two");
    let job = world.trail().hook_secret("SETUP", ":").hook_secret("STARTUP", ":");
    job.setup(r#"eval "$SETUP""#).startup(r#"eval "$STARTUP""#).run().failed_with("two_failed")
}

fn hooks<'a>(setup: &'a str, startup: &'a str) -> [(&'a str, &'a str); 3] {
    [("OPENAI_API_KEY", OPENAI_KEY), ("SETUP", setup), ("STARTUP", startup)]
}

#[track_caller]
fn resume_with_hooks(run: &Run, setup: &str, startup: &str) -> Run {
    run.successor(run.try_to_resume(&[], &hooks(setup, startup)))
}
