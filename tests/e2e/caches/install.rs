//! An install runs once, and later runs get its files.

use nix::sys::signal::Signal;
use testkit::docker::DAEMON_SOCKET;
use testkit::place::{Place, assert_nothing_is_left, on_every_placement};
use testkit::trail::turn;
use testkit::world::Builder;
use testkit::{Turn, World, assert_contains, assert_lacks, json};

use super::{INSTALL, SHOW, assert_hit, assert_miss, cache_lines, commit_install, entries, page_at, wait_for_spare};

on_every_placement![a_later_revision_gets_the_files_and_none_of_an_agents_changes];

fn a_later_revision_gets_the_files_and_none_of_an_agents_changes(place: Place) {
    check_reuse(World::with().placed(place));
}

#[test]
fn a_confined_run_gets_them_too() {
    check_reuse(World::with().by_ordinary_user());
}

fn check_reuse(world: Builder) {
    let tamper =
        r#"for place in deps "$ZEROSHOT_TOOLS" ~/.cache; do echo agent | tee -a "$place/made" >"$place/new"; done"#;
    let world = world.agent(move |_| Turn::agree().after_running(tamper)).start();
    commit_install(&world, INSTALL);
    let startup = format!(r#"{SHOW}; find deps "$ZEROSHOT_TOOLS" ~/.cache -name new; pwd"#);

    let first = world.job().startup(&startup).run().succeeded();
    assert_miss(&first, "no run of the last 7d has left an entry");
    assert_contains(&cache_lines(&first)[1], "stored ");
    assert_eq!(first.output_of("startup").len(), 4);

    for text in ["Second.", "Third."] {
        world.repository.commit(&[("README.md", text)]);
        let later = world.job().startup(&startup).run().succeeded();
        assert_hit(&later);
        assert_eq!(later.output_of("startup"), first.output_of("startup"));
        assert_eq!(later.files().read("README.md"), text);
        assert_contains(&later.files().read("deps/made"), "\nagent");
    }
    assert_nothing_is_left(&world);
}

#[test]
fn a_virtual_environment_works_in_the_run_that_gets_it() {
    check_virtual_environment(World::with());
}

/// With a Docker daemon, runs have no fixed path, as on a server that may not mount.
#[test]
fn a_virtual_environment_works_without_a_fixed_path() {
    check_virtual_environment(World::with().flag("--run-docker-host", format!("unix://{DAEMON_SOCKET}")));
}

fn check_virtual_environment(world: Builder) {
    let mut world = world.start();
    commit_install(
        &world,
        r#"python3 -m venv --without-pip .venv
printf '#!%s\nimport sys, app; print(sys.prefix, app.text)' "$PWD/.venv/bin/python" >.venv/bin/tool
chmod 555 .venv/bin/tool
echo "$PWD" >"$(echo .venv/lib/*/site-packages)/app.pth"
ln -s "$PWD/.venv/bin/tool" "$ZEROSHOT_TOOLS/bin""#,
    );
    let run_with = |world: &World, text: &str| {
        world.repository.commit(&[("app.py", &format!("text = '{text}'"))]);
        let run = world.job().startup("tool; pwd").run().succeeded();
        let lines = run.output_of("startup");
        assert_eq!(lines[0], format!("{}/.venv {text}", lines[1]));
        run
    };

    run_with(&world, "first");
    let spare = wait_for_spare(&world);
    assert_hit(&run_with(&world, "from the spare"));
    wait_for_spare(&world);
    world.restart(Signal::SIGKILL);
    assert!(!spare.exists());
    assert_hit(&run_with(&world, "from the archive"));
}

#[test]
fn runs_that_start_together_install_once() {
    let world = World::start();
    let gate = world.gate();
    commit_install(&world, &format!("{INSTALL}\n{gate}"));
    let first = world.job().startup(SHOW).start();
    gate.wait_for_arrivals(1);
    let others = [(); 3].map(|()| world.job().startup(SHOW).start());
    for run in &others {
        run.wait_for_log("Waiting for another run's install");
    }

    gate.open();

    let made = first.wait().succeeded().output_of("startup");
    for run in &others {
        assert_eq!(run.wait().succeeded().output_of("startup"), made);
    }
    assert_eq!(gate.arrivals(), 1);
}

#[test]
fn runs_that_have_waited_for_a_stopped_install_do_their_own_side_by_side() {
    let world = World::start();
    let gate = world.gate();
    commit_install(&world, &format!("{INSTALL}\n{gate}"));
    let first = world.job().start();
    gate.wait_for_arrivals(1);
    let others = [(); 2].map(|()| world.job().start());
    for run in &others {
        run.wait_for_log("Waiting for another run's install");
    }

    first.force_stop();

    gate.wait_for_arrivals(3);
    gate.open();
    for run in &others {
        run.wait().succeeded();
    }
    assert_eq!(entries(&world).len(), 1);
}

#[test]
fn a_resume_keeps_its_workspace_and_gets_the_rest_from_the_cache() {
    let world = World::for_trail().start();
    commit_install(&world, INSTALL);
    world.agent.once("one", turn("one", "accepted", "echo edited >deps/made"));
    world.fail_next("two");
    let first = world.trail().startup(SHOW).run().failed_with("two_failed");

    let second = first.resume().wait().succeeded();

    assert_hit(&second);
    let made = first.output_of("startup");
    assert_eq!(second.output_of("startup"), ["edited", &made[1], &made[2]]);
}

#[test]
fn an_install_that_fails_ends_the_run_with_its_output_and_stores_nothing() {
    let world = World::start();
    commit_install(&world, "mkdir deps; echo \"no such package: $TOKEN\"; exit 3");

    let run = world.job().hook_secret("TOKEN", "made-up-0123456789").run().failed_with("environment_install_failed");

    assert_contains(run.cause(), "no such package: [REDACTED]");
    assert!(world.agent.calls().is_empty() && entries(&world).is_empty());
}

#[test]
fn an_install_comes_between_setup_and_startup_and_leaves_no_process() {
    let world = World::start();
    let script = "greet; cat README.md; git config core.hooksPath .husky; sleep 999 &";
    commit_install(&world, script);
    let setup =
        r#"printf '#!/bin/sh\necho hello\n' >"$ZEROSHOT_TOOLS/bin/greet"; chmod +x "$ZEROSHOT_TOOLS/bin/greet""#;
    let job = || world.job().setup(setup).startup("git config core.hooksPath; greet");

    let first = job().run().succeeded();
    let second = job().run().succeeded();

    assert_eq!(first.output_of("install")[..2], ["hello", "The app."]);
    assert_contains(&first.log(), "What install left running ends with it");
    assert_hit(&second);
    assert_eq!(second.output_of("startup"), [".husky", "hello"]);
    assert_contains(&page_at(&world, &second.page(""), None), ">Install</a>");
}

#[test]
fn the_page_of_a_run_with_a_slow_startup_shows_it_as_an_install() {
    let world = World::start();

    let slow = world.job().startup("sleep 5 # <npm ci>").start();
    let quick = world.job().startup("true").run().succeeded();

    assert_contains(
        &page_at(&world, &slow.wait().succeeded().page(""), None),
        "[install]\nrun = &#34;sleep 5 # &#60;npm ci&#62;&#34;",
    );
    assert_lacks(&page_at(&world, &quick.page(""), None), "[install]");
}

#[test]
fn a_run_that_has_waited_has_sources_that_are_newer_than_the_other_revisions_build() {
    let world = World::start();
    let gate = world.gate();
    commit_install(&world, &format!("{gate}; mkdir deps; cp READ'ME.md' deps/built"));
    let first = world.job().start();
    gate.wait_for_arrivals(1);
    world.repository.commit(&[("README.md", "Newer.\n")]);
    let make =
        "if [[ README.md -nt deps/built ]]; then cp README.md deps/built; fi; cat deps/built; git status --short";
    let second = world.job().startup(make).start();
    second.wait_for_log("Waiting for another run's install");

    gate.open();

    first.wait().succeeded();
    assert_eq!(second.wait().succeeded().output_of("startup"), ["Newer."]);
    assert_hit(&second);
}

#[test]
fn a_resume_whose_workspace_has_other_dependencies_installs_though_an_entry_fits() {
    let world = World::for_trail().start();
    commit_install(&world, "echo installing; mkdir -p deps; cp uv.lock deps/made");
    world.agent.once("one", turn("one", "accepted", "printf 2 >uv.lock; git add uv.lock"));
    world.fail_next("two");
    let failed = world.trail().run().failed_with("two_failed");
    world.repository.commit(&[("uv.lock", "2")]);
    world.trail().run().succeeded();

    let resumed = failed.resume().wait().succeeded();

    assert_miss(&resumed, "the workspace has the files of another install");
    assert_eq!(resumed.files().read("deps/made"), "2");
}

on_every_placement![the_path_in_the_storage_leads_to_the_same_files];

fn the_path_in_the_storage_leads_to_the_same_files(place: Place) {
    check_path_in_storage(World::with().placed(place));
}

#[test]
fn a_confined_run_has_that_path_too() {
    check_path_in_storage(World::with().by_ordinary_user());
}

/// A workspace that an earlier release saved has files that embed it.
fn check_path_in_storage(world: Builder) {
    let world = world.start();
    let mut request = world.job().request();
    let workspace = world.server.workspace(request["runId"].as_str().unwrap());
    request["submission"]["environment"]["startup"] =
        format!("echo new >made; cat {}/made", workspace.display()).into();

    assert_eq!(world.submit(&request).wait().succeeded().output_of("startup"), ["new"]);
}

#[test]
fn a_resume_without_its_entry_installs_again_only_for_what_the_workspace_lacks() {
    for (more, output, kept) in [("", &[][..], "edited\n"), ("touch $ZEROSHOT_TOOLS/tool", &["installing"], "made\n")] {
        let world = World::for_trail().start();
        commit_install(
            &world,
            &format!("echo installing; mkdir -p deps ~/.cache/uv; echo made | tee ~/.cache/uv/a >deps/made; {more}"),
        );
        world.agent.once("one", turn("one", "accepted", "echo edited >deps/made"));
        world.fail_next("two");
        let failed = world.trail().run().failed_with("two_failed");
        world.api().post("/ui/caches/clear", json!({})).send();

        let resumed = failed.resume().wait().succeeded();

        assert_eq!(resumed.output_of("install"), output);
        assert_eq!(resumed.files().read("deps/made"), kept);
    }
}

#[test]
fn an_agent_can_repair_the_manifest_on_which_a_resumes_install_fails() {
    let world = World::for_trail().start();
    commit_install(&world, "grep -x 1 uv.lock");
    world.agent.once("one", turn("one", "accepted", "echo broken >uv.lock"));
    world.fail_next("two");
    let failed = world.trail().run().failed_with("two_failed");

    let resumed = failed.resume().wait().succeeded();

    assert_contains(&resumed.log(), "Environment install failed");
    assert_contains(&resumed.log(), "The agent starts all the same");
}
