//! The cached checkout: a run that starts from it cannot tell.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use nix::sys::signal::Signal;
use testkit::process::stdout_of;
use testkit::run::Run;
use testkit::wait::wait_until;
use testkit::{Turn, World, assert_contains, assert_lacks, write_noise};

use super::{commit_install, entries, page_at, wait_for_spare};

const HIT: &str = "Checkout cache: hit";
/// All that a run can see of its checkout. `diff-files` lists what Git would have to read again.
const DESCRIBE: &str = r#"git diff-files --name-only
git status --porcelain --ignored
git fsck --no-progress
git for-each-ref
git reflog --format=%H
git cat-file --batch-all-objects --batch-check | sha256sum
find . -path ./.git -prune -o -printf '%p %y %m %l\n' | sort
find . -path ./.git -prune -o -type f -print | sort | xargs sha256sum
find . ! -user "$(id -u)"
cat .git/config"#;

/// Runs `script` in the user's clone, and pushes what it has changed.
fn push(world: &World, script: &str) {
    let repository = &world.repository;
    stdout_of(Command::new("bash").args(["-ec", script]).current_dir(&repository.checkout));
    repository.git(&["add", "--all"]);
    repository.git(&["commit", "--allow-empty", "--message", "Change the app"]);
    repository.git(&["push", "--force", "--tags", "origin", "HEAD"]);
}

/// Makes the repository large enough to be cached, and has a run cache it. Returns the spare.
fn cache_checkout(world: &World) -> PathBuf {
    push(world, &format!("{}; mkdir -p a/b; echo 1 | tee a/b/c d e f >g.txt; ln -s d link", write_noise("noise", 1)));
    assert_lacks(&world.job().run().succeeded().log(), HIT);
    wait_for_spare(world)
}

fn described_run(world: &World) -> Run {
    (*world.job().startup(DESCRIBE).run().succeeded()).clone()
}

/// Compares what the run saw with what one sees that has no cache.
#[track_caller]
fn assert_like_a_new_checkout(world: &mut World, run: &Run) {
    let seen = run.output_of("startup");
    world.server.stop(Signal::SIGTERM);
    world.server.start_again_with("--cache-mib", "0");
    assert_eq!(seen, described_run(world).output_of("startup"));
}

#[test]
fn a_run_at_a_later_commit_gets_what_a_new_checkout_would_give() {
    for mut world in [World::start(), World::with().by_ordinary_user().start()] {
        cache_checkout(&world);
        push(&world, "rm -r a d link; echo 2 | tee a e >link; chmod +x f; mkdir d; echo 3 >d/new");
        world.repository.git(&["tag", "--annotate", "--message", "Release", "v2"]);
        push(&world, "echo 4 >later");

        let run = described_run(&world);

        assert_contains(&run.log(), HIT);
        assert_contains(&page_at(&world, "/ui/caches", None), "Checkout");
        assert_like_a_new_checkout(&mut world, &run);
    }
}

#[test]
fn a_run_on_another_branch_at_an_earlier_commit_takes_it_too() {
    let world = World::start();
    let earlier = world.repository.head();
    world.repository.git(&["push", "origin", "HEAD:refs/heads/old"]);
    cache_checkout(&world);

    let job = world.job().flag("--branch", "old").flag("--revision", &earlier);
    let run = job.startup("ls; git rev-parse HEAD; git status --porcelain").run().succeeded();

    assert_contains(&run.log(), HIT);
    assert_eq!(run.output_of("startup"), ["README.md", &earlier]);
}

#[test]
fn it_is_made_again_when_the_remote_has_dropped_objects_or_the_attributes_have_changed() {
    for change in [
        "git reset --soft HEAD~; git rm -qf d; echo 2 >e",
        "git tag --delete withdrawn; git push -q origin :refs/tags/withdrawn",
        "echo '*.txt eol=crlf' >.gitattributes",
    ] {
        let mut world = World::start();
        world.repository.git(&["tag", "--annotate", "--message", "By mistake", "withdrawn"]);
        let outdated = cache_checkout(&world);
        push(&world, change);

        assert_lacks(&described_run(&world).log(), HIT);

        wait_until("the entry to be replaced", || wait_for_spare(&world) != outdated);
        let run = described_run(&world);
        assert_contains(&run.log(), HIT);
        assert_like_a_new_checkout(&mut world, &run);
    }
}

#[test]
fn a_revision_that_it_does_not_fit_and_a_failed_setup_leave_it_for_other_runs() {
    let world = World::start();
    let spare = cache_checkout(&world);
    let main = world.repository.head();
    world.repository.git(&["checkout", "-b", "other"]);
    push(&world, "echo '*.txt eol=crlf' >.gitattributes");
    let job_at = |branch: &str, revision: &str| world.job().flag("--branch", branch).flag("--revision", revision);

    let other = job_at("other", &world.repository.head()).startup("wc -c <g.txt").run().succeeded();
    assert_eq!(other.output_of("startup"), ["3"]);
    assert_eq!(wait_for_spare(&world), spare);
    job_at("main", &main).setup("false").run().failed_with("environment_setup_failed");
    assert_eq!(wait_for_spare(&world), spare);

    assert_contains(&job_at("main", &main).run().succeeded().log(), HIT);
}

#[test]
fn nothing_that_a_run_writes_reaches_the_next_one() {
    let world = World::start();
    cache_checkout(&world);
    let poison = "echo poison | tee d new .git/hooks/post-checkout >>.git/info/exclude; git tag poison";
    world.agent.once("scripted", Turn::agree().after_running("echo poison >e"));
    let poisoner = world.job().startup(poison).run().succeeded();
    assert_contains(&poisoner.log(), HIT);
    assert_eq!(poisoner.files().read("e"), "poison\n");
    wait_for_spare(&world);

    let run = world.job().startup("! grep -r poison . && git tag").run().succeeded();

    assert_contains(&run.log(), HIT);
    assert_eq!(run.output_of("startup"), [""; 0]);
}

#[test]
fn a_spare_that_has_been_changed_is_not_used() {
    let world = World::start();
    fs::write(cache_checkout(&world).join("workspace/d"), "2\n").unwrap();

    let run = world.job().startup("cat d").run().succeeded();

    assert_lacks(&run.log(), HIT);
    assert_contains(&run.log(), "workspace/d has changed");
    assert_eq!(run.output_of("startup"), ["1"]);
}

#[test]
fn the_first_checkpoint_has_what_startup_rewrote_with_the_same_size_and_time() {
    let world = World::start();
    commit_install(&world, "mkdir deps; echo 1 | tee deps/kept >deps/rewritten");
    cache_checkout(&world);
    wait_until("both spares", || entries(&world).iter().filter(|entry| entry.join("spare").exists()).count() == 2);
    let startup = "for file in d deps/rewritten; do touch -r $file ~/time; echo 2 >$file; touch -r ~/time $file; done
        [[ -z $(find deps -newer e) ]]";

    let run = world.job().startup(startup).run().succeeded();

    assert_contains(&run.log(), HIT);
    let files = run.files_at(&run.checkpoints()[0]);
    assert_eq!(["d", "e", "deps/rewritten", "deps/kept"].map(|name| files.read(name)), ["2\n", "1\n", "2\n", "1\n"]);
    assert_eq!(fs::read(files.path("noise")).unwrap(), fs::read(world.repository.checkout.join("noise")).unwrap());
}

#[test]
fn a_run_that_the_remote_refuses_gets_no_files() {
    let world = World::start();
    cache_checkout(&world);
    let job = world.job().flag("--revision", &world.repository.head());
    fs::remove_dir_all(&world.repository.bare).unwrap();

    let run = job.run().failed_with("source_checkout_unavailable");

    assert_lacks(&run.log(), HIT);
}
