//! A daemon that is down, an image that is missing, a container that will not start.

use std::process::Command;

use nix::sys::signal::Signal;
use uuid::Uuid;

use super::with_containers;
use testkit::assert_contains;
use testkit::docker::{DaemonRelay, docker, stand_in_image};
use testkit::place::assert_nothing_is_left;
use testkit::process::stdout_of;
use testkit::server::Launch;

#[test]
fn a_server_without_its_daemon_or_with_stray_settings_does_not_start() {
    let without_daemon =
        Launch::default().flag("--placement", "docker").flag("--docker-socket", "/nowhere/docker.sock");
    assert_contains(&without_daemon.refusal(), "cannot reach the Docker daemon at /nowhere/docker.sock");
    assert_contains(&Launch::default().flag("--sizes", "small=1/1GiB").refusal(), "--placement docker");
}

#[test]
fn while_the_daemon_is_down_new_runs_fail_and_live_ones_finish_and_are_kept() {
    let mut daemon = DaemonRelay::start();
    let Some(mut world) = with_containers(|world| world.flag("--docker-socket", daemon.socket())) else { return };
    let [(finishing, gate), (killed, _held)] = [(); 2].map(|()| world.held_run());

    daemon.take_down();

    assert_contains(world.trail().run().failed_with("runtime_unavailable").cause(), "cannot reach the Docker daemon");
    gate.open();
    assert_eq!(finishing.wait().succeeded().trail(), "one two three");
    world.kill_worker_of(&killed);
    let killed = killed.wait().failed_with("runtime_lost");
    assert_contains(&killed.log(), &format!("stays in the Docker volume {}", world.container_of(&killed)));

    daemon.bring_up();
    world.restart(Signal::SIGTERM);
    assert_eq!(killed.resume().wait().succeeded().trail(), "one two one two three");
    assert_nothing_is_left(&world);
}

#[test]
fn a_missing_image_is_named_and_serves_once_it_is_there() {
    let name = format!("zeroshot-e2e:{}", Uuid::now_v7());
    let Some(world) = with_containers(|world| world.flag("--run-image", &name)) else { return };

    assert_contains(world.trail().run().failed_with("runtime_unavailable").cause(), &format!("no image {name}"));

    docker(&["tag", stand_in_image(), &name]);
    let run = world.trail().run();
    docker(&["rmi", &name]);
    run.succeeded();
}

#[test]
fn a_container_that_will_not_start_tells_why() {
    let name = format!("zeroshot-e2e:{}", Uuid::now_v7());
    let Some(world) = with_containers(|world| world.flag("--run-image", &name)) else { return };
    // It has no C library for the worker.
    stdout_of(Command::new("bash").args(["-c", "tar -cT /dev/null | docker import - $0", &name]));

    let run = world.trail().run();

    docker(&["rmi", &name]);
    assert_contains(run.failed_with("runtime_unavailable").cause(), "no such file or directory");
    assert_nothing_is_left(&world);
}

#[test]
fn an_image_without_git_is_named_as_the_cause() {
    let Some(world) = with_containers(|world| world) else { return };

    let run = world.trail().setup("rm $(type -aP git) || true").run().failed_with("source_checkout_unavailable");

    assert_contains(run.cause(), "cannot start git: it is not installed");
}

#[test]
fn a_container_that_is_restarted_from_outside_loses_no_work() {
    let Some(world) = with_containers(|world| world) else { return };
    let (run, _gate) = world.held_run();

    docker(&["restart", &world.container_of(&run)]);

    let run = run.wait().failed_with("runtime_lost");
    assert_contains(run.cause(), "container");
    assert_eq!(run.resume().wait().succeeded().trail(), "one two one two three");
}
