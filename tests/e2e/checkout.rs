//! A workspace and its user behave as a clone on a developer's machine would.

use uuid::Uuid;

use testkit::machine::{skip_test, skipped_without_root};
use testkit::place::{Place, on_every_placement};
use testkit::repository::Repository;
use testkit::world::Builder;
use testkit::{Turn, World, assert_contains, assert_lacks, trail};

on_every_placement![
    tags_and_the_default_branch_follow_the_remote_through_a_mirror,
    hooks_and_agents_have_a_user_name_and_can_commit,
    startups_cache_and_setups_tools_reach_the_agents_also_after_a_resume,
];

const LIST_REFS: &str = "git for-each-ref --format='%(refname) %(objectname) %(symref)' refs/tags refs/remotes";
const COMMIT: &str = "git commit -q --allow-empty -m Step; git log -1 --format='%an <%ae>, %cn'";
const TOKEN: &str = "made-up-Zq81Lm0pXw";

/// Installs `greet`, which reads a file beside itself and one that it looks for in `$HOME`.
const INSTALL_IN_HOME: &str = r#"
    mkdir -m 700 ~/.local; mkdir -p ~/.local/bin ~/.local/lib ~/.greet
    echo hello >~/.greet/word; echo world >~/.local/lib/word
    printf '#!/bin/sh\necho $(cat %s ~/.local/lib/word)\n' ~/.greet/word >~/.greet/run; chmod 700 ~/.greet/run
    ln -s ~/.greet/run ~/.local/bin/greet; ln -s ~/.local/bin/greet $ZEROSHOT_TOOLS/bin
"#;

fn set_default_branch(repository: &Repository, branch: &str) {
    std::fs::write(repository.bare.join("HEAD"), format!("ref: refs/heads/{branch}\n")).unwrap();
}

/// Compares a run on `main` with the remote, whose only other branch is at most its default.
#[track_caller]
fn assert_refs_as_in_a_clone(world: &World) {
    let (repository, clone) = (&world.repository, format!("../{}", Uuid::new_v4()));
    repository.git(&["clone", "--quiet", repository.bare.to_str().unwrap(), &clone]);
    let format = "--format=%(refname) %(objectname) %(symref)";
    let expected = repository.git(&["-C", &clone, "for-each-ref", format, "refs/tags", "refs/remotes"]);

    let run = world.job().startup(format!("git fsck --no-progress 2>&1; {LIST_REFS}")).run().succeeded();

    let listed = run.output_of("startup");
    assert_eq!(Vec::from_iter(listed.iter().map(|it| it.trim())), Vec::from_iter(expected.lines().map(str::trim)));
    assert_lacks(&run.log(), "mirror");
}

/// Makes tags of each kind, and then moves one, replaces one, and changes the default branch.
fn follow_the_remotes_refs(world: &World) {
    let repository = &world.repository;
    let publish_tags = || repository.git(&["push", "--force", "--prune", "origin", "refs/tags/*:refs/tags/*"]);
    let aside = repository.git(&["commit-tree", "-m", "On no branch", "HEAD^{tree}"]);
    repository.git(&["tag", "-a", "-m", "Release", "v1"]);
    repository.git(&["tag", "latest"]);
    repository.git(&["tag", "old", &aside]);
    publish_tags();
    repository.commit(&[("NEWS", "Fresh.\n")]);
    assert_refs_as_in_a_clone(world);

    repository.git(&["tag", "--force", "latest"]);
    repository.git(&["tag", "--delete", "old"]);
    repository.git(&["tag", "old/new", &aside]);
    publish_tags();
    // At the same commit as `main`, so that only the remote's own word tells which is the default.
    repository.git(&["push", "origin", "main:refs/heads/next/é"]);
    set_default_branch(repository, "next/é");
    assert_refs_as_in_a_clone(world);

    repository.git(&["push", "--force", "origin", &format!("{aside}:refs/heads/next/é")]);
    assert_refs_as_in_a_clone(world);

    // A bare repository's `HEAD` may name a branch that was never pushed.
    set_default_branch(repository, "master");
    repository.git(&["push", "origin", ":next/é"]);
    assert_refs_as_in_a_clone(world);
}

#[test]
fn tags_and_the_default_branch_are_as_in_a_clone() {
    for is_old_host in [false, true] {
        let world = World::with().flag("--keep-mirrors", "0s").start();
        if is_old_host {
            world.git.speak_only_protocol_v0();
        }
        follow_the_remotes_refs(&world);
    }
}

fn tags_and_the_default_branch_follow_the_remote_through_a_mirror(place: Place) {
    let world = World::with().placed(place).start();
    follow_the_remotes_refs(&world);
}

#[test]
fn many_tags_take_one_conversation_with_the_remote_and_no_file_each() {
    for keep_mirrors in ["0s", "1h"] {
        let world = World::with().flag("--keep-mirrors", keep_mirrors).start();
        for number in 0..60 {
            world.repository.git(&["tag", &format!("v{number}")]);
        }
        world.repository.git(&["push", "--tags", "origin"]);

        let run = world.job().startup("git tag | wc -l; ls .git/refs/tags | wc -l").run().succeeded();

        assert_eq!(run.output_of("startup"), ["60", "0"]);
        assert_eq!(world.git.requests().iter().filter(|request| request.path.ends_with("/info/refs")).count(), 1);
    }
}

fn hooks_and_agents_have_a_user_name_and_can_commit(place: Place) {
    assert_user_and_identity(World::with().placed(place));
}

#[test]
fn an_ordinary_users_hooks_and_agents_have_a_user_name_and_can_commit() {
    assert_user_and_identity(World::with().by_ordinary_user());
}

fn assert_user_and_identity(builder: Builder) {
    const PROBE: &str = r#"test "$USER" = "$LOGNAME" -a -n "$USER" && echo x >>README.md && git stash -q && "#;
    let builder = builder.flag("--commit-author", r#"The "Bot" One <bot@example.test>"#);
    let world = builder.agent(|_| Turn::agree().after_running(format!("{PROBE}{COMMIT}"))).start();

    let job = world.job().setup(r#"test "$USER" = "$(whoami)""#);
    let run = job.startup(format!("{PROBE}{COMMIT}")).run().succeeded();

    let expected = r#"The "Bot" One <bot@example.test>, The "Bot" One"#;
    assert_eq!(run.output_of("startup"), [expected]);
    assert_eq!(world.agent.only_call().output.trim(), expected);
}

#[test]
fn a_user_id_without_an_account_gets_one_that_only_the_run_sees() {
    if skipped_without_root() {
        return;
    }
    if !std::process::Command::new("unshare").args(["--mount", "true"]).status().unwrap().success() {
        return skip_test("the right to mount");
    }
    const PROBE: &str = r#"test "$(whoami) $(id -gn) $(id -un 0)" = "$USER $USER root" && echo known"#;
    let accounts = std::fs::read("/etc/passwd").unwrap();
    let world = World::with_agent(|_| Turn::agree().after_running(PROBE));

    let run = world.job().startup(PROBE).run().succeeded();

    assert_eq!(run.output_of("startup"), ["known"]);
    assert_eq!(world.agent.only_call().output, "known\n");
    assert_eq!(std::fs::read("/etc/passwd").unwrap(), accounts);
}

#[test]
fn an_identity_that_a_hook_sets_wins() {
    let probe = format!("{COMMIT}; git config http.extraHeader || true");
    let world = World::with_agent(move |_| Turn::agree().after_running(&probe));
    let global = "git config --global user.name Global; git config --global http.extraHeader private";

    world.job().setup(global).startup("git config user.email local@example.test").run().succeeded();
    world.job().startup(format!("{global}; git config --global user.email late@example.test")).run().succeeded();

    let outputs = Vec::from_iter(world.agent.calls().into_iter().map(|call| call.output));
    assert_eq!(outputs, ["Global <local@example.test>, Global\n", "Global <late@example.test>, Global\n"]);
}

fn startups_cache_and_setups_tools_reach_the_agents_also_after_a_resume(place: Place) {
    assert_cache_and_tools(World::with().placed(place));
}

#[test]
fn the_cache_and_tools_reach_an_ordinary_users_agents() {
    assert_cache_and_tools(World::with().by_ordinary_user());
}

fn assert_cache_and_tools(builder: Builder) {
    const PROBE: &str =
        "greet; cat ~/.cache/browsers/engine ~/.cache/greet/model; git rev-parse --abbrev-ref origin/HEAD";
    let world = builder.agent(|call| trail::turn(call.model(), "accepted", PROBE)).start();
    world.agent.once("two", trail::turn("two", "rejected", PROBE));
    let setup = format!("{INSTALL_IN_HOME} mkdir -p ~/.cache/greet; echo model >~/.cache/greet/model");
    let startup = "greet; mkdir ~/.cache/browsers; echo engine >~/.cache/browsers/engine";

    let first = world.trail().setup(setup).startup(startup).run().failed_with("two_failed");
    first.resume().wait().succeeded();

    assert!(world.agent.calls().len() > 2);
    for call in world.agent.calls() {
        assert_eq!(call.output, "hello world\nengine\nmodel\norigin/main\n");
    }
}

#[test]
fn startup_may_make_the_cache_itself() {
    let world = World::with_agent(|_| Turn::agree().after_running("cat ~/.cache/engine"));

    world.job().startup("mkdir ~/new; echo engine >~/new/engine; mv ~/new ~/.cache").run().succeeded();

    assert_eq!(world.agent.only_call().output, "engine\n");
}

#[test]
fn setups_credentials_do_not_come_with_its_tools() {
    if skipped_without_root() {
        return;
    }
    let log_in = r#"
        mkdir -p ~/.config/hub ~/.cargo ~/.ssh
        echo "//registry.test/:_authToken=$TOKEN" >~/.npmrc
        echo "url = https://me:$TOKEN@git.test" >~/.greet/origin
        echo "me:$TOKEN" | base64 >~/.local/lib/login
        for file in .netrc .config/hub/hosts .cargo/credentials.toml .ssh/key .greet/session; do
            echo exchanged >~/$file
        done
        chmod 600 ~/.greet/session
    "#;
    let probe = "greet; grep -rhs . $ZEROSHOT_TOOLS/../scratch/setup | grep -v '^#!\\|^echo' | sort || true";
    let world = World::with_agent(move |_| Turn::agree().after_running(probe));
    let job = world.job().hook_secret("TOKEN", TOKEN);

    let run = job.clone().setup(format!("{INSTALL_IN_HOME}{log_in}")).run().succeeded();
    job.setup("echo unlinked >~/notes; cp /bin/true $ZEROSHOT_TOOLS/bin/greet").run().succeeded();

    let outputs = Vec::from_iter(world.agent.calls().into_iter().map(|call| call.output));
    assert_eq!(outputs, ["hello world\nhello\nworld\n", ""]);
    assert_contains(&run.log(), "~/.greet/origin");
}

#[test]
fn a_failed_hooks_cause_has_the_error_that_came_before_its_last_lines() {
    let world = World::start();
    let script = "seq 100; python3 -c 'import nope' || { seq -f 'usage %g' 100; exit 1; }";

    let run = world.job().startup(script).run().failed_with("environment_startup_failed");

    for told in [run.cause(), &run.output.stderr] {
        assert_contains(told, "No module named 'nope'");
        assert_contains(told, "usage 100");
    }
}

#[test]
fn a_checkout_outlasts_a_proxys_passing_fault() {
    for reply in ["HTTP/1.1 502 Bad Gateway\r\nContent-Length: 0\r\n\r\n", ""] {
        let world = World::with().behind_proxy().flag("--keep-mirrors", "0s").start();
        let job = world.job().flag("--repository", "https://git.test/acme/app.git");
        world.proxy.fail_next("git.test:443", reply);

        let run = job.run().succeeded();

        assert_contains(&run.log(), "trying again");
    }
}
