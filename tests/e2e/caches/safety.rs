//! What is never cached, whom an entry serves, and damage.

use std::fs;

use nix::sys::signal::Signal;
use testkit::machine::files_containing;
use testkit::trail::turn;
use testkit::{World, assert_contains, assert_lacks};

use super::{INSTALL, SHOW, assert_hit, assert_miss, cache_lines, commit_install, entries, wait_for_spare};

const TOKEN: &str = "made-up-0123456789";

#[test]
fn a_result_that_holds_a_secret_or_changes_tracked_files_is_not_stored() {
    let world = World::start();
    for (script, reason) in [
        ("mkdir -p deps/a; echo \"key=$TOKEN\" >deps/a/config", "deps/a/config holds the secret TOKEN"),
        ("echo -n $TOKEN | base64 >$ZEROSHOT_TOOLS/auth", "$ZEROSHOT_TOOLS/auth holds the secret TOKEN"),
        ("mkdir ~/.cache; ln -s https://$TOKEN@host ~/.cache/link", "~/.cache/link holds the secret TOKEN"),
        ("git config http.extraHeader $TOKEN", ".git/config holds the secret TOKEN"),
        ("echo 2 >uv.lock", "it has changed the tracked file uv.lock"),
        ("chmod +x uv.lock", "it has changed the tracked file uv.lock"),
        (
            "git config filter.f.clean 'tr 2 1'; echo 'uv.lock filter=f' >.git/info/attributes; printf 2 >uv.lock",
            "it has changed the tracked file uv.lock",
        ),
        ("rm README.md", "it has changed the tracked file README.md"),
        ("rmdir $ZEROSHOT_TOOLS/bin", "it has removed $ZEROSHOT_TOOLS/bin"),
    ] {
        commit_install(&world, script);

        let run = world.job().hook_secret("TOKEN", TOKEN).run().succeeded();

        assert_eq!(cache_lines(&run)[1], format!("not stored, since {reason}"));
        assert!(entries(&world).is_empty());
    }
}

#[test]
fn logins_in_the_home_and_a_lock_file_that_is_written_again_do_not_keep_it_from_being_stored() {
    let world = World::start();
    commit_install(
        &world,
        "mkdir -p ~/.cargo/registry ~/.config/gh ~/.local/python ~/.cache/hub
        echo $TOKEN | tee ~/.npmrc ~/.cargo/credentials.toml ~/.cache/hub/token >~/.config/gh/hosts.yml
        touch ~/.cargo/registry/crate ~/.local/python/python
        cp uv.lock copy; mv copy uv.lock",
    );
    let job = || world.job().hook_secret("TOKEN", TOKEN).startup("cd; find . -type f | sort");
    job().run().succeeded();
    wait_for_spare(&world);
    assert_eq!(files_containing(&entries(&world)[0], TOKEN), [""; 0]);

    let run = job().run().succeeded();

    assert_hit(&run);
    assert_eq!(run.output_of("startup"), ["./.cargo/registry/crate", "./.gitconfig", "./.local/python/python"]);
}

#[test]
fn an_install_that_follows_an_agents_work_is_not_stored() {
    let world = World::for_trail().start();
    commit_install(&world, "echo installing; mkdir -p deps; cat uv.lock >deps/made");
    world.agent.once("one", turn("one", "accepted", "echo by the agent >uv.lock"));
    world.fail_next("two");
    let first = world.trail().run().failed_with("two_failed");
    let stored = entries(&world);

    let second = first.resume().wait().succeeded();

    assert_miss(&second, "uv.lock has changed. This run stores none, since agents have worked on its files");
    assert_eq!(second.files().read("deps/made"), "by the agent\n");
    assert_eq!(entries(&world), stored);
}

#[test]
fn another_branch_takes_from_the_default_one_and_gives_to_none() {
    let world = World::start();
    let repository = &world.repository;
    commit_install(&world, "echo installing; mkdir deps; cp READ'ME.md' deps/made");
    repository.git(&["checkout", "-b", "other"]);
    fs::write(repository.checkout.join("README.md"), "Poison.\n").unwrap();
    repository.git(&["commit", "--all", "--message", "Poison"]);
    repository.git(&["push", "origin", "other"]);
    let poisoned = repository.head();
    repository.git(&["checkout", "main"]);
    repository.git(&["push", "origin", "main:third"]);
    let on = |branch: &str, revision: &str| {
        world.job().flag("--branch", branch).flag("--revision", revision).startup("cat deps/made").run().succeeded()
    };

    assert_miss(&on("other", &poisoned), "no run");
    assert_hit(&on("other", &poisoned));
    assert_miss(&on("main", &poisoned), "its revision is not the tip of its branch");
    repository.git(&["merge", "--ff-only", "other"]);
    repository.commit(&[("README.md", "The app.\n")]);
    assert_miss(&on("main", &poisoned), "its revision is not the tip of its branch");

    let clean = on("main", &repository.head());
    assert_miss(&clean, "no run");
    let third = on("third", &repository.git(&["rev-parse", "origin/third"]));
    assert_hit(&third);
    assert_eq!([clean.output_of("startup"), third.output_of("startup")], [["The app."]; 2]);
}

#[test]
fn a_damaged_entry_means_a_cold_start_and_is_replaced() {
    let mut world = World::start();
    commit_install(&world, INSTALL);
    let made = world.job().startup(SHOW).run().succeeded().output_of("startup");

    fs::write(wait_for_spare(&world).join("workspace/deps/made"), "damaged\n").unwrap();
    let despite_spare = world.job().startup(SHOW).run().succeeded();
    assert_hit(&despite_spare);
    assert_eq!(despite_spare.output_of("startup"), made);

    world.restart(Signal::SIGTERM);
    let files = entries(&world)[0].read_dir().unwrap().map(|file| file.unwrap().path());
    let archive = files.into_iter().find(|file| !file.ends_with("entry.json")).unwrap();
    let mut bytes = fs::read(&archive).unwrap();
    bytes[100] ^= 1;
    fs::write(archive, bytes).unwrap();
    let cold = world.job().startup(SHOW).run().succeeded();
    assert_miss(&cold, "its entry cannot be used");
    assert_hit(&world.job().run().succeeded());

    fs::write(entries(&world)[0].join("entry.json"), "{").unwrap();
    world.restart(Signal::SIGTERM);
    assert_contains(&world.server.log(), "removing a damaged cache entry");
    assert_miss(&world.job().run().succeeded(), "no run");

    world.restart(Signal::SIGTERM);
    fs::remove_dir_all(world.server.storage().join("caches")).unwrap();
    assert_miss(&world.job().run().succeeded(), "its entry cannot be used");
    assert_hit(&world.job().run().succeeded());
}

#[test]
fn a_run_cannot_reach_the_caches() {
    for world in [World::start(), World::with().by_ordinary_user().start()] {
        commit_install(&world, INSTALL);
        world.job().run().succeeded();
        let entry = entries(&world).remove(0);

        let run = world.job().startup(format!("cat {}/entry.json || echo closed", entry.display())).run().succeeded();

        assert_eq!(run.output_of("startup").last().unwrap(), "closed");
        assert_lacks(&run.log(), "made_by");
    }
}

#[test]
fn a_checkout_that_lacks_a_submodule_neither_takes_an_entry_nor_stores_one() {
    let world = World::start();
    commit_install(&world, INSTALL);
    world.repository.commit_submodule(
        "library",
        &world.repository.url.replace("app", "gone"),
        &world.repository.head(),
    );

    let run = world.job().run().succeeded();

    assert_eq!(cache_lines(&run), ["not used: the checkout lacks a submodule or LFS content"]);
    assert!(entries(&world).is_empty());
}
