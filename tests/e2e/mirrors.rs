//! Repeat clones.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::UNIX_EPOCH;

use axum::body::HttpBody;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use nix::sys::signal::Signal;
use uuid::Uuid;

use testkit::docker::built_image;
use testkit::machine::{files_containing, skipped_without_root};
use testkit::place::{Place, on_every_placement};
use testkit::push::PASSWORD;
use testkit::wait::wait_until;
use testkit::{World, assert_contains, assert_lacks};

on_every_placement![
    a_second_run_fetches_only_what_is_new_and_its_workspace_stands_alone,
    a_mirror_gives_nothing_to_a_run_without_access,
];

fn mirrors(world: &World) -> Vec<PathBuf> {
    world.server.storage().join("mirrors").read_dir().unwrap().flatten().map(|entry| entry.path()).collect()
}

/// From now on, counts the bytes that the host serves.
fn count_bytes_served(world: &World) -> Arc<AtomicU64> {
    let served = Arc::new(AtomicU64::new(0));
    let counted = served.clone();
    world.git.put_behind(move |_, git| {
        let response = git();
        counted.fetch_add(response.body().size_hint().lower(), SeqCst);
        response
    });
    served
}

fn a_second_run_fetches_only_what_is_new_and_its_workspace_stands_alone(place: Place) {
    let world = World::with().placed(place).start();
    // About 400 kB that do not compress, so that a full fetch stands out.
    world.repository.commit(&[("noise", &String::from_iter((0..20_000).map(|_| Uuid::new_v4().to_string())))]);
    let served = count_bytes_served(&world);
    world.repository.git(&["checkout", "-b", "side/track"]);
    world.repository.git(&["commit", "--allow-empty", "-m", "Only on the side"]);
    world.repository.git(&["push", "origin", "side/track"]);
    world.job().flag("--branch", "side/track").run().succeeded();
    assert!(served.swap(0, SeqCst) > 300_000);
    world.repository.git(&["checkout", "main"]);
    let head = world.repository.commit(&[("NEWS", "Fresh.\n")]);

    let look = "cat NEWS; git rev-parse origin/main; git fsck --full --unreachable 2>&1; ls .git/objects/info";
    let run = world.job().startup(look).run().succeeded();

    assert!(served.load(SeqCst) < 10_000, "{served:?}");
    assert_eq!(run.output_of("startup"), ["Fresh.", &head]);
    assert_lacks(&run.log(), "mirror");
    wait_until("the seeds to go", || world.server.storage().join("tmp").read_dir().unwrap().count() == 0);
}

fn a_mirror_gives_nothing_to_a_run_without_access(place: Place) {
    let world = World::with().placed(place).start();
    world.git.require_login("user", PASSWORD);
    world.job().git_login("user", PASSWORD).run().succeeded();

    for job in [world.job(), world.job().git_login("user", "a wrong password")] {
        job.run().failed_with("source_checkout_unavailable");
    }

    assert_eq!(mirrors(&world).len(), 1, "nor can such a run make it go");
    assert_eq!(files_containing(&world.server.storage(), PASSWORD), [""; 0]);
}

#[test]
fn no_run_reads_or_alters_a_mirror() {
    if skipped_without_root() {
        return;
    }
    let world = World::start();
    world.job().startup("cd .git/objects/pack; chmod u+w *; for file in *; do echo spoilt >$file; done").run();
    let mirror = mirrors(&world).remove(0);

    let run = world.job().startup(format!("git fsck; cat {}/HEAD", mirror.display())).run();

    assert_lacks(&run.log(), "mirror was of no use");
    assert_contains(run.failed_with("environment_startup_failed").cause(), "HEAD: Permission denied");
}

#[test]
fn runs_that_start_together_share_a_mirror() {
    let world = World::start();
    for _round in 0..2 {
        world.repository.commit(&[("NEWS", &Uuid::new_v4().to_string())]);

        let runs = [(); 6].map(|()| world.submit(&world.job().request()));

        runs.iter().for_each(|run| assert_lacks(&run.wait().succeeded().log(), "mirror"));
    }
    assert_eq!(mirrors(&world).len(), 1);
}

#[test]
fn a_damaged_mirror_costs_a_run_nothing_and_is_made_anew() {
    let world = World::start();
    world.job().run().succeeded();
    fs::write(mirrors(&world)[0].join("HEAD"), "damaged").unwrap();

    assert_contains(&world.job().run().succeeded().log(), "The mirror was of no use");

    assert_lacks(&world.job().run().succeeded().log(), "mirror");
    assert_eq!(mirrors(&world).len(), 1);
}

#[test]
fn mirrors_go_when_they_are_unused_or_unwanted_or_in_the_way() {
    for (flag, value) in [("--keep-mirrors", "1ms"), ("--keep-mirrors", "0s"), ("--min-free-mib", "4000000000")] {
        let mut world = World::start();
        world.job().run().succeeded();
        assert_eq!(mirrors(&world).len(), 1);

        world.server.stop(Signal::SIGTERM);
        world.server.start_again_with(flag, value);
        if flag == "--min-free-mib" {
            world.job().start();
        }

        wait_until("the mirror to go", || mirrors(&world).is_empty());
        if value == "0s" {
            world.job().run().succeeded();
            assert!(mirrors(&world).is_empty());
        }
    }
}

#[test]
fn a_mirror_outlasts_passing_trouble_at_the_remote() {
    let world = World::start();
    world.job().run().succeeded();
    let (job, is_down) = (world.job().request(), AtomicBool::new(true));
    world.git.put_behind(move |_, git| match is_down.swap(false, SeqCst) {
        true => StatusCode::SERVICE_UNAVAILABLE.into_response(),
        false => git(),
    });

    assert_contains(&world.submit(&job).wait().succeeded().log(), "The mirror was of no use");

    assert_eq!(mirrors(&world).len(), 1);
}

#[test]
fn a_mirror_with_the_debris_of_a_killed_fetch_goes() {
    let mut world = World::start();
    world.job().run().succeeded();
    world.server.stop(Signal::SIGTERM);
    let debris = fs::File::create(mirrors(&world)[0].join("objects/pack/tmp_pack_a1b2c3")).unwrap();
    debris.set_modified(UNIX_EPOCH).unwrap();

    world.server.start_again();

    wait_until("the mirror to go", || mirrors(&world).is_empty());
}

#[test]
fn an_operator_may_delete_them_all_at_any_time() {
    let world = World::start();
    world.job().run().succeeded();

    fs::remove_dir_all(world.server.storage().join("mirrors")).unwrap();

    assert_lacks(&world.job().run().succeeded().log(), "mirror");
    assert_eq!(mirrors(&world).len(), 1);
}

#[test]
fn every_run_updates_the_mirror() {
    let world = World::start();
    world.job().run().succeeded();
    let head = world.repository.commit(&[("NEWS", "Fresh.\n")]);

    world.job().run().succeeded();

    assert_eq!(fs::read_to_string(mirrors(&world)[0].join("refs/heads/main")).unwrap().trim(), head);
}

mod docker {
    use super::*;

    #[test]
    fn a_team_in_containers_has_no_mirrors_by_default() {
        if built_image().is_none() {
            return;
        }
        let world = World::with().placed(Place::Docker).hosted().start();

        world.job().run().succeeded();

        assert!(mirrors(&world).is_empty());
    }
}
