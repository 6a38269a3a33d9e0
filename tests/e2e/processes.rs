//! How long a run's processes live, and how a force-stop ends them.

mod hard_to_stop;

use testkit::graph::{sequence, step};
use testkit::run::Run;
use testkit::service::Service;
use testkit::wait::wait_until;
use testkit::{Gate, Turn, World, assert_contains, json, quoted};

#[test]
fn a_service_from_startup_lives_and_is_heard_until_the_run_ends() {
    let (speak, work) = (Gate::closed(), Gate::closed());
    let working = work.to_string();
    let world = World::with_agent(move |_| Turn::agree().after_running(&working));
    // More than a pipe holds, long after the hook itself has exited.
    let service = format!("({speak}; seq 1 20000; echo still here >&2; sleep 999) &");

    let run = world.job().startup(service).start();
    work.wait_for_arrivals(1);
    speak.open();
    run.wait_for_log("[startup] still here");
    work.open();

    world.assert_no_process_of(&run.wait().succeeded());
}

#[test]
fn what_setup_leaves_running_ends_with_setup() {
    let (world, gate) = (World::start(), Gate::closed());
    let job = world.job().setup("sleep 991 & setsid sleep 992 &").startup(format!("sleep 993 & {gate}"));

    let run = job.start();
    gate.wait_for_arrivals(1);

    wait_until("startup's child", || is_running(&world, &run, "sleep 993"));
    assert!(!is_running(&world, &run, "sleep 991") && !is_running(&world, &run, "sleep 992"));
    run.wait_for_log("What setup left running ends with it: ");
}

#[test]
fn what_an_agent_leaves_running_ends_with_its_execution() {
    let gate = Gate::closed();
    let second = format!("sleep 993 & {gate}");
    let world = World::with_agent(move |call| match call.model() {
        "first" => Turn::agree().after_running("sleep 991 & setsid sleep 992 &"),
        _ => Turn::agree().after_running(&second),
    });

    let run = world.job().graph(sequence(vec![step("first"), step("second")])).plan(json!({})).start();
    gate.wait_for_arrivals(1);

    wait_until("the second agent's child", || is_running(&world, &run, "sleep 993"));
    assert!(!is_running(&world, &run, "sleep 991") && !is_running(&world, &run, "sleep 992"));
}

#[test]
fn orphans_are_reaped_and_the_hook_keeps_its_exit_status() {
    let (world, gate) = (World::start(), Gate::closed());
    let script = format!("(sleep 991 &); for _ in {{1..200}}; do (sleep 0.1 &); done; {gate}; exit 7");
    let run = world.job().startup(script).start();
    gate.wait_for_arrivals(1);

    // Orphans must stay below the server: a container's first process may reap nothing.
    wait_until("the short orphans to be reaped, and the long one kept", || {
        let family = world.server.descendants();
        family.iter().any(|process| process.command == "sleep 991")
            && family.iter().all(|process| !process.is_zombie && process.command != "sleep 0.1")
    });
    gate.open();

    assert_contains(run.wait().failed_with("environment_startup_failed").cause(), "7");
    wait_until("every child to be reaped", || world.server.descendants().is_empty());
}

#[test]
fn a_run_goes_on_when_the_parent_of_its_reapers_is_killed() {
    let (world, gate) = (World::start(), Gate::closed());
    let run = world.job().startup(format!("{gate}; echo work >made")).start();
    gate.wait_for_arrivals(1);
    let family = world.server.descendants();
    let worker = world.server.worker_of(&run.id);
    let fork_server = family.iter().find(|process| process.parent == worker.pid).unwrap();
    assert_eq!(fork_server.name, "zeroshot-reaper");

    fork_server.kill();
    gate.open();

    assert_contains(&run.wait().succeeded().patch(), "+work");
}

#[test]
fn force_stop_asks_then_kills_and_records_its_result_once_all_are_gone() {
    let (ready, bystander_waits) = (Gate::closed(), Gate::closed());
    ready.open();
    let stubborn = quoted(&format!("trap 'echo asked >farewell' TERM; {ready}; while :; do sleep 0.1; done"));
    let agent = format!("setsid sleep 999 & setsid bash -c {stubborn} & wait");
    let world = World::with_agent(move |call| match call.model() {
        "stubborn" => Turn::script(&agent),
        _ => Turn::agree(),
    });
    let bystander = world.job().startup(&bystander_waits).start();
    let run = world.job().runtime(json!({"model": "stubborn"})).start();
    ready.wait_for_arrivals(1);
    bystander_waits.wait_for_arrivals(1);
    let mut watch = world.subscribe("run/watch", json!({"runId": run.id}));

    let mut force = world.client.start(&["force-stop", &run.id]);
    let phases = watch.events().map(|mut event| event["status"]["phase"].take());
    let phases: Vec<_> = phases.take_while(|phase| phase != "finished").collect();

    world.assert_no_process_of(&run);
    assert_eq!(phases.last().unwrap(), "stopping");
    assert_eq!(run.files().read("farewell"), "asked\n");
    force.finish().succeeded();
    run.wait().failed_with("force_stopped");
    bystander_waits.open();
    bystander.wait().succeeded();
}

#[test]
fn force_stop_ends_a_hook_and_nothing_follows_it() {
    let world = World::start();
    let (in_setup, in_startup, never) = (Gate::closed(), Gate::closed(), Gate::closed());
    let hook = |gate: &Gate| format!("setsid sleep 999 & {gate}");

    for (job, gate) in [
        (world.job().setup(hook(&in_setup)).startup(&never), &in_setup),
        (world.job().startup(hook(&in_startup)), &in_startup),
    ] {
        let run = job.start();
        gate.wait_for_arrivals(1);
        assert_eq!(run.phase(), "admitted");
        assert!(!world.server.processes_of(&run.id).is_empty());

        world.assert_no_process_of(&run.force_stop().failed_with("force_stopped"));
    }
    assert_eq!((never.arrivals(), world.agent.calls().len()), (0, 0));
}

#[test]
fn force_stop_ends_a_checkout() {
    let (world, silence) = (World::start(), Service::silent());
    world.git.forward_to(&silence);
    let run = world.job().start();
    let is_fetching = || world.server.descendants().iter().any(|process| process.command.contains("remote-http"));
    wait_until("the fetch", is_fetching);

    world.assert_no_process_of(&run.force_stop().failed_with("force_stopped"));

    assert!(!is_fetching());
}

#[test]
fn force_stop_right_after_the_receipt_leaves_nothing() {
    let world = World::with_agent(|_| Turn::hang());
    let mut rpc = world.rpc();
    let job = world.job().setup("true").startup("sleep 999 &");

    for _ in 0..5 {
        let run = world.client.run_with_id(&world.api().submit(&job.request()).accepted());
        rpc.call("run/force", json!({"runId": run.id})).unwrap();

        world.assert_no_process_of(&run.wait().failed_with("force_stopped"));
    }
}

#[test]
fn force_stop_changes_nothing_once_a_run_has_ended() {
    let world = World::start();
    let run = world.job().run().succeeded();
    let before = world.client.lines(&["status", &run.id]);

    assert_eq!(world.client.lines(&["force-stop", &run.id]), before);
    assert_eq!(world.client.lines(&["status", &run.id]), before);
}

fn is_running(world: &World, run: &Run, command: &str) -> bool {
    world.server.processes_of(&run.id).iter().any(|process| process.command.ends_with(command))
}

#[test]
fn a_hook_that_a_real_time_signal_kills_has_failed() {
    let world = World::start();

    let run = world.job().startup("sleep 999 & kill -s RTMIN+1 $$").run().failed_with("environment_startup_failed");

    assert_contains(run.cause(), "signal");
}

#[test]
fn a_very_deep_folder_is_cleaned_up_like_any_other() {
    let world = World::start();
    let dig = "cd ~; python3 -c 'import os\nfor _ in range(20000): os.mkdir(\"d\"); os.chdir(\"d\")'";

    let run = world.job().startup(dig).run().succeeded();

    assert!(!world.server.storage().join("runs").join(&run.id).exists());
}
