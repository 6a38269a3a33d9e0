//! What every placement must do. `tests/infra` has what containers and pods add.

use testkit::disk::SmallDisk;
use testkit::docker::{DAEMON_SOCKET, built_image};
use testkit::machine::skipped_without_root;
use testkit::place::{Place, assert_nothing_is_left, on_every_placement};
use testkit::push::Pushing;
use testkit::trail::turn;
use testkit::wait::wait_until;
use testkit::{World, assert_contains, assert_lacks, write_noise};

on_every_placement![
    a_run_has_its_hooks_checkpoints_and_downloads_and_leaves_nothing,
    a_failed_run_resumes_from_a_checkpoint_at_the_same_path,
    a_live_runs_patch_and_workspace_can_be_had,
    a_force_stop_ends_services_and_keeps_the_work,
    a_killed_worker_loses_no_work,
    a_patch_is_made_again_from_the_last_checkpoint,
    a_change_is_delivered,
    a_workspace_that_does_not_fit_the_storage_is_kept_and_can_be_downloaded,
];

fn a_run_has_its_hooks_checkpoints_and_downloads_and_leaves_nothing(place: Place) {
    let world = World::for_trail().placed(place).start();
    world.agent.once("one", turn("one", "accepted", &format!("greet >greeting; {}", write_noise("noise", 3))));
    let tool = r#"printf '#!/bin/sh\necho hello\n' >"$ZEROSHOT_TOOLS/bin/greet"; chmod +x "$ZEROSHOT_TOOLS/bin/greet""#;
    let job = world.trail().hook_secret("TOKEN", "made-up-0123456789").setup(tool);

    let run = job.startup("cat README.md; echo $TOKEN; sleep 999 &").run().succeeded();

    assert_eq!(run.output_of("startup"), ["The app.", "[REDACTED]"]);
    let trails: Vec<_> = run.checkpoints()[1..].iter().map(|at| run.files_at(at).trail()).collect();
    assert_eq!(trails, ["one", "one two", "one two three"]);
    let sizes = world.server.layers(&run.id).into_iter().map(|layer| layer.metadata().unwrap().len());
    assert_eq!(sizes.filter(|bytes| *bytes > 1 << 20).count(), 1, "a layer holds only what has changed");
    assert_eq!(run.files().read("greeting"), "hello\n");
    world.repository.apply(run.download("changes.patch").succeeded().path());
    assert_nothing_is_left(&world);
}

fn a_failed_run_resumes_from_a_checkpoint_at_the_same_path(place: Place) {
    let world = World::for_trail().placed(place).start();
    world.agent.once("one", turn("one", "accepted", &format!("ln -s $PWD/trail link; {}", write_noise("noise", 2))));
    world.fail_next("two");
    let first = world.trail().startup("cat link 2>&- || true").run().failed_with("two_failed");

    let second = first.resume_from(&first.checkpoints()[1]).wait().succeeded();

    assert_eq!([second.trail(), world.nodes_run()], ["one two three", "one two two three"]);
    assert_eq!(second.output_of("startup"), ["one"]);
    let sizes = world.server.layers(&first.id).into_iter().map(|layer| layer.metadata().unwrap().len());
    assert_eq!(sizes.filter(|bytes| *bytes > 1 << 20).count(), 1, "a successor builds on the layers before it");
    assert_nothing_is_left(&world);
}

fn a_live_runs_patch_and_workspace_can_be_had(place: Place) {
    let world = World::for_trail().placed(place).start();
    let (run, gate) = world.held_run();

    assert_contains(&run.patch(), "+one\n+two\n");
    assert_eq!(run.files().trail(), "one two");

    gate.open();
    assert_eq!(run.wait().succeeded().trail(), "one two three");
}

fn a_force_stop_ends_services_and_keeps_the_work(place: Place) {
    let world = World::for_trail().placed(place).start();
    let gate = world.hold_next("two");
    let run = world.trail().startup("setsid sleep 999 &").start();
    gate.wait_for_arrivals(1);

    let run = run.force_stop().failed_with("force_stopped");

    assert_nothing_is_left(&world);
    assert_eq!(run.resume().wait().succeeded().trail(), "one two one two three");
}

fn a_killed_worker_loses_no_work(place: Place) {
    let world = World::for_trail().placed(place).start();
    let (run, _gate) = world.held_run();

    world.kill_worker_of(&run);

    let run = run.wait().failed_with("runtime_lost");
    assert_contains(&run.cause().to_lowercase(), "kill");
    assert_nothing_is_left(&world);
    assert_contains(&run.patch(), "+one\n+two\n");
    assert_eq!(run.resume_from(&run.last_checkpoint()).wait().succeeded().trail(), "one two two three");
}

fn a_patch_is_made_again_from_the_last_checkpoint(place: Place) {
    let world = World::for_trail().placed(place).start();
    let run = world.trail().run().succeeded();
    let patch = run.patch();

    std::fs::remove_file(world.server.storage().join(format!("patches/{}.patch", run.id))).unwrap();

    assert_eq!(run.patch(), patch);
    wait_until("the scratch folder to go", || world.server.storage().join("tmp").read_dir().unwrap().count() == 0);
    assert_nothing_is_left(&world);
}

fn a_change_is_delivered(place: Place) {
    let pushing = Pushing::of(World::with().placed(place));

    let run = pushing.job(&["echo hello >greeting.txt"]).run().succeeded();

    assert_eq!(pushing.file(&run, "greeting.txt"), "hello");
}

fn a_workspace_that_does_not_fit_the_storage_is_kept_and_can_be_downloaded(place: Place) {
    let Some(disk) = SmallDisk::mount() else { return };
    let world = World::for_trail().placed(place).flag("--storage", disk.storage()).start();
    // On the small disk, it fits once but not twice. A container's volume is elsewhere.
    let mib = if place == Place::Process { 70 } else { 140 };
    world.agent.once("one", turn("one", "accepted", &format!("echo noise >.gitignore; {}", write_noise("noise", mib))));

    let run = world.trail().run().failed_with("disk_space_exhausted");

    let files = run.files();
    assert_eq!((files.trail(), files.path("noise").metadata().unwrap().len()), ("one".to_owned(), mib << 20));
    assert_contains(&run.patch(), "+one\n");
    assert!(run.discard());
    assert_nothing_is_left(&world);
}

/// These need Docker in every placement.
mod docker {
    use super::*;

    on_every_placement![a_run_has_a_docker_daemon_only_if_the_operator_gives_one];

    fn a_run_has_a_docker_daemon_only_if_the_operator_gives_one(place: Place) {
        if skipped_without_root() || built_image().is_none() {
            return;
        }
        let ask = "docker version --format 'reached {{.Server.Os}}' 2>&1 || true";
        let without = World::for_trail().placed(place).start();
        assert_lacks(&without.trail().startup(ask).run().succeeded().log(), "reached linux");

        let with =
            World::for_trail().placed(place).flag("--run-docker-host", format!("unix://{DAEMON_SOCKET}")).start();
        with.agent.once("one", turn("one", "accepted", ask));
        let run = with.trail().setup(ask).startup(ask).run().succeeded();

        assert_eq!([run.output_of("setup"), run.output_of("startup")].concat(), ["reached linux"; 2]);
        assert_contains(&with.agent.calls()[0].output, "reached linux");
    }
}
