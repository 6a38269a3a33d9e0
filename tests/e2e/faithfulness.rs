//! A workspace comes back as agents and tools left it, and nothing happens through a link.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;

use testkit::machine::{files_containing, public_folder, set_mode, size_mib, skipped_without_root};
use testkit::process::stdout_of;
use testkit::trail::turn;
use testkit::wait::wait_until;
use testkit::world::Builder;
use testkit::{COMMIT, Gate, World, assert_lacks, write_noise};

const FIRST_EDITS: &str = r#"
    echo 'ignored*' >.gitignore; echo kept >ignored
    printf '#!/bin/sh\n' >tool; chmod 755 tool
    echo mine >private; chmod 600 private
    mkdir -p empty was-a-folder/inner moved/inner; touch was-a-folder/inner/file moved/inner/file was-a-file
    echo aaaa >ignored-same-size; touch -d 2001-02-03 ignored-same-size
    ln -s README.md relative; ln -s nowhere dangling"#;

const LATER_EDITS: &str = r#"
    rm README.md
    chmod 700 tool
    rm -r was-a-folder was-a-file; touch was-a-folder; mkdir was-a-file; mv moved renamed
    echo bbbb >ignored-same-size; touch -d 2001-02-03 ignored-same-size
    echo shared >twin; ln twin other-twin
    echo odd | tee $'not-utf8-\xff\xfe' $'two\nlines' ./-dash 'späce d' .wh.tool >/dev/null
    long=$(printf 'long%.0s' {1..50}); mkdir -p $long/$long
    echo far >$long/$long/$long; ln -s $long/$long far
    mkdir -p cache/module; echo cached >cache/module/file
    chmod 444 cache/module/file; chmod 555 cache/module cache
    touch -d '1999-12-31 23:59:59' empty; touch -h -d 2010-01-01 dangling"#;

/// Every entry's kind, mode, time, target and content, and what Git makes of them.
const DESCRIBE: &str = r#"
    {
        find . -mindepth 1 -printf '%p %y %m %Ts %l\n' -type f -printf '%p has %n names\n'
        find . -type f -exec sha1sum {} +
    } | LC_ALL=C sort | cat -v
    for repository in . nested; do
        git -c safe.directory='*' -C $repository log --format=%H
        git -c safe.directory='*' -C $repository --no-optional-locks status --short --ignored
    done"#;

#[test]
fn a_resume_and_the_archive_give_back_the_same_tree() {
    check_tree(World::for_trail());
}

#[test]
fn a_resume_and_the_archive_give_back_the_same_tree_under_an_ordinary_user() {
    check_tree(World::for_trail().by_ordinary_user());
}

fn check_tree(world: Builder) {
    let world = world.start();
    let nested = format!("git init -q nested; cd nested; echo inner >file; {COMMIT}; echo dirty >>file; cd ..");
    world.agent.once("one", turn("one", "accepted", &format!("{FIRST_EDITS}\n{COMMIT}")));
    world.agent.once("two", turn("two", "rejected", &format!("{LATER_EDITS}\n{nested}\n{DESCRIBE}")));
    let startup = format!("if test -e trail; then {DESCRIBE}\nfind . ! -user $(id -u) -o ! -group $(id -g); fi");
    let run = world.trail().startup(startup).run().failed_with("two_failed");
    let calls = world.agent.calls();
    assert_eq!(calls[0].output, "");
    let left: Vec<_> = calls[1].output.lines().collect();
    assert!(left.contains(&" D README.md") && left.contains(&"!! ignored"), "{left:#?}");

    let archived = run.files();
    let archived = stdout_of(Command::new("bash").args(["-c", DESCRIBE]).env_clear().current_dir(archived.root()));
    let restored = run.resume().wait().succeeded().output_of("startup");

    assert_same_lines(&left, &Vec::from_iter(restored.iter().map(String::as_str)));
    assert_same_lines(&left, &Vec::from_iter(archived.lines()));
}

#[track_caller]
fn assert_same_lines(before: &[&str], after: &[&str]) {
    let lost: Vec<_> = before.iter().filter(|line| !after.contains(line)).collect();
    let gained: Vec<_> = after.iter().filter(|line| !before.contains(line)).collect();
    assert!(lost.is_empty() && gained.is_empty(), "lost {lost:#?}\ngained {gained:#?}");
}

#[test]
fn restored_files_belong_to_the_successors_user_when_that_is_another() {
    if skipped_without_root() {
        return;
    }
    let world = World::for_trail().flag("--max-runs", "64").start();
    world.fail_next("two");
    let run = world.trail().startup("git status -s >/dev/null; find . ! -user $(id -u)").run();
    let (mut last, first_user) = (run.failed_with("two_failed"), world.agent.calls()[0].uid);

    // Every server on the machine draws on the same IDs, so it may take more than one run to occupy that one.
    let gate = Gate::closed();
    for occupants in 1.. {
        world.job().startup(&gate).start();
        gate.wait_for_arrivals(occupants);
        world.fail_next("one");

        last = last.resume().wait().failed_with("one_failed");

        assert_eq!(last.output_of("startup"), [""; 0]);
        if world.agent.calls().pop().unwrap().uid != first_user {
            break;
        }
    }
    assert!(last.trail().starts_with("one two one"));
}

#[test]
fn nothing_is_read_written_or_deleted_through_a_link() {
    const OUTSIDE: &str = "What lies outside";
    let (world, outside) = (World::for_trail().start(), public_folder());
    let bystander = outside.path().join("file");
    fs::write(&bystander, OUTSIDE).unwrap();
    fs::write(outside.path().join("like-gits.lock"), "").unwrap();
    // Open to everyone, so that only care protects them.
    set_mode(outside.path(), 0o777);
    set_mode(&bystander, 0o666);
    let before = fingerprint(outside.path());
    let links = "ln -s $OUTSIDE stays; ln -s $OUTSIDE/file file-link";
    let first = format!("{links}; ln -s $OUTSIDE was-a-link; mkdir was-a-folder; touch was-a-folder/{{file,new}}");
    let swap = "rm -r was-a-link was-a-folder; ln -s $OUTSIDE was-a-folder; mkdir was-a-link; touch was-a-link/file
                ln -s $OUTSIDE ~/link; ln -s $OUTSIDE $ZEROSHOT_TOOLS/link; ln -s $OUTSIDE .git/refs/link";
    world.agent.once("one", turn("one", "accepted", &first));
    world.agent.once("two", turn("two", "rejected", swap));
    let job = world.trail().variable("OUTSIDE", outside.path().to_str().unwrap());
    let run = job.startup("find . -maxdepth 1 -type l | sort").run().failed_with("two_failed");

    let successor = run.resume().wait().succeeded();

    assert_eq!(successor.output_of("startup"), ["./file-link", "./stays", "./was-a-folder"]);
    let files = successor.files();
    assert_eq!(files.path("stays").read_link().unwrap(), outside.path());
    assert_eq!(files.read("was-a-link/file"), "");
    assert_eq!(files_containing(files.root(), OUTSIDE), [""; 0]);
    assert_lacks(&successor.patch(), OUTSIDE);
    assert!(successor.discard());
    assert_eq!(fingerprint(outside.path()), before);
}

/// The name and the time of the last change, to content, mode or owner, of a folder and of what it holds.
fn fingerprint(folder: &Path) -> Vec<String> {
    let paths = folder.read_dir().unwrap().map(|entry| entry.unwrap().path()).chain([folder.to_owned()]);
    let describe = |path: &Path, entry: fs::Metadata| format!("{path:?} {}.{}", entry.ctime(), entry.ctime_nsec());
    paths.map(|path| describe(&path, path.metadata().unwrap())).collect()
}

#[test]
fn folders_that_forbid_writing_or_entering_are_saved_restored_and_removed() {
    check_stubborn_folders(World::for_trail());
}

#[test]
fn folders_that_forbid_writing_or_entering_are_saved_restored_and_removed_under_an_ordinary_user() {
    check_stubborn_folders(World::for_trail().by_ordinary_user());
}

fn check_stubborn_folders(world: Builder) {
    let world = world.start();
    let make = format!(
        "echo cache >.gitignore; mkdir -p cache/module sealed; {}; touch sealed/file
        chmod 444 cache/module/noise; chmod 555 cache/module cache; chmod 644 sealed",
        write_noise("cache/module/noise", 8)
    );
    world.agent.once("one", turn("one", "accepted", &make));
    world.fail_next("two");
    let startup = "if test -e trail; then stat -c '%a %n' cache cache/module cache/module/noise sealed; fi";
    let run = world.trail().startup(startup).run().failed_with("two_failed");

    let successor = run.resume().wait().succeeded();

    let modes = ["555 cache", "555 cache/module", "444 cache/module/noise", "644 sealed"];
    assert_eq!(successor.output_of("startup"), modes);
    let used = || ["runs", "snapshots", "tmp"].map(|folder| size_mib(&world.server.storage().join(folder)));
    assert!(used()[1] >= 8);
    assert!(successor.discard());
    wait_until("the files to go", || used() == [0; 3]);
    assert_eq!(world.trail().run().succeeded().trail(), "one two three");
}
