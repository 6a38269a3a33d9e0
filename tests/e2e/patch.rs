//! `changes.patch`: everything since the source revision, in a form that `git apply` takes.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sys::signal::Signal;

use testkit::client::Client;
use testkit::disk::SmallDisk;
use testkit::job::Job;
use testkit::machine::{SYSTEM_PATH, set_mode};
use testkit::process::stdout_of;
use testkit::proxy::Tunnel;
use testkit::run::{Ended, Run};
use testkit::wait::wait_until;
use testkit::world::Builder;
use testkit::{COMMIT, Gate, Turn, World, assert_contains, assert_lacks};

const SOURCE: [(&str, &str); 6] = [
    ("edited", "first\nsecond\n"),
    ("deleted", "Soon gone\n"),
    ("moved", "On the move\n"),
    ("tool", "#!/bin/sh\n"),
    ("becomes-a-folder", "A file\n"),
    ("windows.txt", "first\r\nsecond\r\n"),
];

const LFS_ATTRIBUTES: &str = "*.bin filter=lfs diff=lfs merge=lfs -text\n";

/// Leaves changes that are committed, staged, unstaged and untracked.
const EDITS: &str = r#"
    echo committed >>edited; echo new >committed; eval "$COMMIT"
    git mv moved 'móved here'; echo staged >>edited; git add edited
    echo unstaged >>edited; printf 'third\r\n' >>windows.txt
    rm deleted becomes-a-folder; chmod +x tool; ln -s edited link
    mkdir becomes-a-folder; printf 'no line end' >becomes-a-folder/file; touch empty
    head -c 5000 /dev/urandom >binary; printf 'caf\xe9\n' >$'latin-\xe9'"#;

#[test]
fn git_apply_turns_the_source_into_the_runs_files() {
    check_finished(World::with());
}

#[test]
fn git_apply_turns_the_source_into_the_runs_files_under_an_ordinary_user() {
    check_finished(World::with().by_ordinary_user());
}

fn check_finished(world: Builder) {
    let world = world.start();
    world.repository.commit(&SOURCE);

    let run = run_agent(&world, EDITS);

    assert_patch_gives_the_files(&world, &run);
    assert_eq!(source_file(&world, "edited"), "first\nsecond\ncommitted\nstaged\nunstaged\n");
}

#[test]
fn a_live_runs_patch_is_up_to_date_and_leaves_the_agents_repository_untouched() {
    const GIT_STATE: &str = "find .git -type f -exec sha1sum {} + | sort | sha1sum";
    let (world, first, second) = (World::start(), Gate::closed(), Gate::closed());
    world.repository.commit(&SOURCE);
    let script = format!("{EDITS}\n{GIT_STATE}; {first}; echo later >later; {second}; {GIT_STATE}");
    let run = job_in_which_the_agent_runs(&world, &script).start();

    first.wait_for_arrivals(1);
    let early = run.patch();
    first.open();
    second.wait_for_arrivals(1);
    assert_patch_gives_the_files(&world, &run);
    let late = run.patch();
    second.open();

    assert_contains(&early, "+unstaged");
    assert_lacks(&early, "+later");
    assert_contains(&late, "+later");
    assert_eq!(run.wait().succeeded().patch(), late);
    let output = world.agent.only_call().output;
    let (before, after) = output.split_once('\n').unwrap();
    assert_eq!(before, after.trim_end());
}

#[test]
fn files_that_keep_being_rewritten_do_not_cost_a_live_runs_patch() {
    let (world, gate) = (World::start(), Gate::closed());
    world.repository.commit_to_lfs("large.bin", "weights\n");
    world.repository.commit(&[("tracked", &"\0".repeat(1_000_000)), (".gitattributes", LFS_ATTRIBUTES)]);
    let rewrite = "while :; do head -c 1000000 /dev/zero | tee tracked large.bin brief.bin >new; rm brief.bin; done &";
    let run = job_in_which_the_agent_runs(&world, &format!("echo steady >steady; {rewrite} {gate}; kill $!")).start();
    gate.wait_for_arrivals(1);

    for _ in 0..20 {
        let patch = run.patch();
        assert_contains(&patch, "+steady");
        assert_lacks(&patch, "+oid sha256:");
    }

    gate.open();
    run.wait().succeeded();
}

#[test]
fn a_file_that_finds_no_room_fails_it_and_is_not_left_out() {
    let Some(disk) = SmallDisk::mount() else { return };
    let (world, gate) = (World::start(), Gate::closed());
    let script = format!("head -c 3000000 /dev/urandom >large; touch -d tomorrow large; {gate}");
    let run = job_in_which_the_agent_runs(&world, &script).start();
    gate.wait_for_arrivals(1);
    disk.fill_but_for(1);
    // Git's temporary objects go beside the agent's temporary folder.
    let agents_tmp = PathBuf::from(&world.agent.only_call().env["TMPDIR"]);
    let worker = world.server.worker_of(&run.id);

    let refused = disk.in_place_of(agents_tmp.parent().unwrap(), &worker, || run.download("changes.patch"));

    assert_ne!(refused.status, 200);
    assert_contains(&refused.text(), "No space left");
    gate.open();
    assert_eq!(run.wait().succeeded().paths_in_patch(), ["large"]);
}

#[test]
fn ignored_and_excluded_files_are_left_out_unless_they_are_tracked() {
    let world = World::start();
    world.repository.commit(&[("tracked.log", "old\n")]);
    world.repository.commit(&[(".gitignore", "*.log\nbuild/\n")]);
    let script = "mkdir -p build .git/info; echo excluded >>.git/info/exclude
                  echo new | tee tracked.log ignored.log build/output excluded forced.log >/dev/null
                  git add --force forced.log";

    let run = run_agent(&world, script);

    assert_eq!(run.paths_in_patch(), ["forced.log", "tracked.log"]);
    assert!(["ignored.log", "build/output", "excluded"].iter().all(|name| run.files().has(name)));
}

#[test]
fn files_in_nested_repositories_are_in_it() {
    let world = World::start();
    let script = r#"
        git init -q fresh; echo new >fresh/file
        git init -q used; cd used; echo committed >file; eval "$COMMIT"; echo dirty >>file; cd ..
        git init -q added; cd added; echo inner >file; eval "$COMMIT"; cd ..; git add added 2>/dev/null"#;

    let run = run_agent(&world, script);

    assert_eq!(run.paths_in_patch(), ["added/file", "fresh/file", "used/file"]);
    assert_patch_gives_the_files(&world, &run);
}

#[test]
fn an_inner_repository_that_was_committed_and_then_dissolved_is_in_it() {
    let world = World::start();
    let script = r#"
        git init -q inner; cd inner; echo kept >file; eval "$COMMIT"; cd ..
        eval "$COMMIT" 2>/dev/null; rm -rf inner/.git"#;

    let run = run_agent(&world, script);

    assert_eq!(run.paths_in_patch(), ["inner/file"]);
    assert_patch_gives_the_files(&world, &run);
}

#[test]
fn what_the_source_ignores_is_left_out_of_an_inner_repository_too() {
    let world = World::start();
    world.repository.commit(&[(".gitignore", "*.log\n")]);

    let run = run_agent(&world, "git init -q inner; echo new | tee inner/file inner/debug.log >/dev/null");

    assert_eq!(run.paths_in_patch(), ["inner/file"]);
}

#[test]
fn a_file_is_deleted_by_what_is_on_disk_and_not_by_what_is_in_the_index() {
    let world = World::start();
    world.repository.commit(&[("untracked.log", "Still here\n"), ("now-a-pipe", "A file\n")]);
    let script = "git rm -q --cached README.md untracked.log; echo '*.log' >>.git/info/exclude
                  rm now-a-pipe; mkfifo now-a-pipe";

    let run = run_agent(&world, script);

    assert_eq!(run.paths_in_patch(), ["now-a-pipe"]);
    assert_patch_gives_the_files(&world, &run);
}

#[test]
fn a_file_that_is_untracked_and_put_into_a_gitignore_is_deleted() {
    let world = World::start();
    world.repository.commit(&[("build.log", "Committed by mistake\n")]);

    let run = run_agent(&world, "git rm -q --cached build.log; echo '*.log' >.gitignore");

    assert_eq!(run.paths_in_patch(), [".gitignore", "build.log"]);
    assert_contains(&run.patch(), "-Committed by mistake");
}

#[test]
fn work_in_a_stash_or_on_another_branch_is_named_in_the_log() {
    let world = World::start();
    let script = r#"
        git checkout -q -b aside; echo aside >aside; eval "$COMMIT"; git checkout -q --detach HEAD~
        echo stashed >>README.md; git -c user.name=A -c user.email=a@example.test stash -q"#;

    let run = run_agent(&world, script);

    assert_eq!(run.patch(), "");
    assert_contains(&run.log(), "refs/heads/aside");
    assert_contains(&run.log(), "refs/stash");
}

#[test]
fn what_cannot_be_read_is_named_in_the_log() {
    let world = World::start();

    let run = run_agent(&world, "mkdir closed; touch closed/file locked open; chmod 0 closed locked");

    assert_eq!(run.paths_in_patch(), ["open"]);
    assert_contains(&run.log(), "could not open directory 'closed/'");
    assert_contains(&run.log(), "locked cannot be read, so it is left out");
}

#[test]
fn changes_inside_a_submodule_are_in_it() {
    let world = World::start();
    let library = world.git.publish("acme/library", &[("version", "1\n"), ("stable", "Same\n"), ("old", "Old\n")]);
    for path in ["changed", "unchanged"] {
        world.repository.commit_submodule(path, &library.url, &library.head());
        world.repository.git(&["clone", library.bare.to_str().unwrap(), path]);
    }

    let run = run_agent(&world, r#"cd changed; echo 2 >version; eval "$COMMIT"; rm old; echo New >new"#);

    assert_eq!(run.paths_in_patch(), ["changed", "changed/new", "changed/old", "changed/version"]);
    assert_patch_gives_the_files(&world, &run);
}

#[test]
fn a_submodule_that_was_replaced_by_a_fresh_repository_is_in_it_as_files() {
    let world = World::start();
    let library = world.git.publish("acme/library", &[("version", "1\n")]);
    world.repository.commit_submodule("library", &library.url, &library.head());
    fs::create_dir(world.repository.checkout.join("library")).unwrap();

    let run = run_agent(&world, "rm -rf library; git init -q library; echo New >library/new; echo more >>README.md");

    assert_eq!(run.paths_in_patch(), ["README.md", "library", "library/new"]);
    assert_patch_gives_the_files(&world, &run);
}

#[test]
fn a_submodule_that_has_lost_its_repository_is_named_in_the_log() {
    let world = World::start();
    let library = world.git.publish("acme/library", &[("version", "1\n")]);
    world.repository.commit_submodule("library", &library.url, &library.head());

    let run = run_agent(&world, "rm library/.git; echo 2 >library/version");

    assert_contains(&run.log(), "library is a submodule that has files but no repository, so it is left out");
}

#[test]
fn a_busy_server_still_logs_what_was_left_out() {
    let (mut world, gate) = (World::start(), Gate::closed());
    let git = world.agent.folder().join("git");
    let held = format!("#!/bin/bash\n[[ $* != *--binary* ]] || {gate}\nPATH={SYSTEM_PATH} exec git \"$@\"\n");
    fs::write(&git, held).unwrap();
    set_mode(&git, 0o755);
    let script = r#"eval "$COMMIT --allow-empty"; git branch aside; git reset -q HEAD~"#;
    let run = job_in_which_the_agent_runs(&world, script).start();
    gate.wait_for_arrivals(1);

    // It then reads the warning together with the word that the patch is made.
    world.server.signal(Signal::SIGSTOP);
    gate.open();
    wait_until("the patch", || world.server.storage().join(format!("patches/{}.patch", run.id)).exists());
    world.server.signal(Signal::SIGCONT);

    assert_contains(&run.wait().succeeded().log(), "refs/heads/aside is not checked out");
}

#[test]
fn an_lfs_file_is_in_it_with_its_real_content_and_only_if_it_changed() {
    let world = World::start();
    world.repository.commit_to_lfs("same.bin", "unchanged weights\n");
    world.repository.commit_to_lfs("changed.bin", "old weights\n");
    world.repository.commit(&[(".gitattributes", LFS_ATTRIBUTES), ("HEAD", "Not a revision\n")]);
    let script = r#"echo new weights >changed.bin; eval "$COMMIT"; echo more weights >new.bin; touch same.bin"#;

    let run = run_agent(&world, script);

    assert_eq!(run.paths_in_patch(), ["changed.bin", "new.bin"]);
    // The checkout becomes that of someone who has Git LFS.
    world.repository.git(&["lfs", "install", "--local", "--skip-repo"]);
    let objects = world.repository.checkout.join(".git/lfs/objects");
    for object in world.repository.bare.join("info/lfs/objects").read_dir().unwrap().flatten() {
        let id = object.file_name().into_string().unwrap();
        let folder = objects.join(&id[..2]).join(&id[2..4]);
        fs::create_dir_all(&folder).unwrap();
        fs::copy(object.path(), folder.join(id)).unwrap();
    }
    world.repository.git(&["lfs", "checkout"]);
    assert_eq!(source_file(&world, "changed.bin"), "old weights\n");
    assert_patch_gives_the_files(&world, &run);
}

#[test]
fn it_does_not_depend_on_how_the_agent_left_git() {
    let settings = "git config diff.noprefix true; git config color.ui always; git config diff.context 0
        git config diff.external false; git config core.fileMode false; git config core.symlinks false
        git config diff.shout.textconv 'tr a-z A-Z <'
        mkdir -p .git/info; echo '* diff=shout' >.git/info/attributes";
    for mischief in [
        settings,
        "touch .git/index.lock .git/HEAD.lock",
        "echo broken >.git/index",
        "git update-index --assume-unchanged edited; git update-index --skip-worktree tool",
        "git checkout -q --orphan elsewhere",
    ] {
        let world = World::start();
        world.repository.commit(&SOURCE);

        let run = run_agent(&world, &format!("{EDITS}\n{mischief}"));

        println!("after {mischief}");
        assert_patch_gives_the_files(&world, &run);
    }
}

#[test]
fn a_run_that_removed_its_repository_still_ends_and_keeps_its_files() {
    let world = World::start();

    let run = run_agent(&world, "rm -rf .git; echo work >kept");

    assert_eq!(run.files().read("kept"), "work\n");
    let patch = run.download("changes.patch");
    assert!(patch.status != 200 || patch.text().contains("+work"), "it must not pass for a run with no changes");
}

#[test]
fn it_is_empty_for_a_run_that_changed_nothing_or_has_no_files() {
    let (world, gate) = (World::start(), Gate::closed());
    let (unchanged, in_setup) = (world.job().run().succeeded(), world.job().setup(&gate).start());
    gate.wait_for_arrivals(1);

    assert_eq!([unchanged.patch(), in_setup.patch(), in_setup.force_stop().patch()], [""; 3]);
}

#[test]
fn a_runs_last_log_lines_say_where_its_result_is_at_the_origin_that_the_client_used() {
    let (world, tunnel) = (World::for_trail().start(), Tunnel::plain());
    tunnel.forward_to(world.server.address);
    let through_tunnel = Job::new(&Client::of(&tunnel.origin(), &world.authority), &world.repository);
    world.agent.once("scripted", Turn::agree());
    let failed = world.failed_run();

    for run in [&through_tunnel.run().succeeded(), &failed, &failed.resume().wait()] {
        let log = run.log();
        let last_lines: Vec<_> = log.lines().rev().take(4).collect();
        for name in ["changes.patch", "workspace.tar.gz"] {
            assert_contains(&last_lines.join("\n"), &run.url_of(name));
        }
    }
}

fn job_in_which_the_agent_runs(world: &World, script: &str) -> Job {
    world.agent.once("scripted", Turn::agree().after_running(script));
    world.job().variable("COMMIT", COMMIT)
}

#[track_caller]
fn run_agent(world: &World, script: &str) -> Ended {
    let run = job_in_which_the_agent_runs(world, script).run().succeeded();
    assert_eq!(world.agent.only_call().output, "", "the script should have no complaint");
    run
}

fn source_file(world: &World, name: &str) -> String {
    fs::read_to_string(world.repository.checkout.join(name)).unwrap()
}

/// Applies the patch to the test's own checkout, and compares that with the run's archive.
#[track_caller]
fn assert_patch_gives_the_files(world: &World, run: &Run) {
    world.repository.apply(run.download("changes.patch").succeeded().path());
    assert_eq!(as_git_sees_it(&world.repository.checkout), as_git_sees_it(run.files().root()));
}

/// Each file's content, each link's target, and which files are executable.
fn as_git_sees_it(folder: &Path) -> String {
    let list = "find . -name .git -prune -o -type l -printf '%p -> %l\\n' \
                -o -type f -exec sha1sum {} + -perm -u+x -printf '%p runs\\n' | sort | cat -v";
    stdout_of(Command::new("bash").args(["-c", list]).current_dir(folder))
}
