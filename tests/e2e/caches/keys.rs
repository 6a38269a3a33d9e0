//! Which changes make an install run again.

use testkit::World;
use testkit::assert_contains;
use testkit::checks::PROJECT_FILE;

use super::{INSTALL, assert_hit, assert_miss, cache_lines, commit_install, project_file};

#[test]
fn a_changed_lock_file_misses_and_the_older_revision_still_hits() {
    let world = World::start();
    commit_install(&world, INSTALL);
    let older = world.repository.head();
    world.job().run().succeeded();

    world.repository.commit(&[("uv.lock", "2")]);
    assert_miss(&world.job().run().succeeded(), "uv.lock has changed");
    world.repository.commit(&[("web/package.json", "{}")]);
    assert_miss(&world.job().run().succeeded(), "web/package.json has changed");

    assert_hit(&world.job().flag("--revision", &older).run().succeeded());
}

#[test]
fn the_log_names_what_else_has_changed() {
    let world = World::start();
    commit_install(&world, INSTALL);
    let job = || world.job().variable("MODE", "a").hook_secret("TOKEN", "made-up-0123456789");
    job().run().succeeded();

    assert_miss(&job().variable("MODE", "b").run(), "the variable MODE has changed");
    assert_miss(&job().secret("TOKEN", "made-up-9876543210").run(), "the secret TOKEN has changed");
    assert_miss(&job().setup("true").run(), "the setup has changed");
    assert_hit(&job().startup("true").run());
    commit_install(&world, &format!("{INSTALL}\ntrue"));
    assert_miss(&job().run(), "the script has changed");
}

#[test]
fn the_inputs_are_those_named_and_the_files_that_the_script_names() {
    let world = World::start();
    let file = project_file("bash ./scripts/deps.sh") + "inputs = [\"deps.list\", \"*.typo\"]\n";
    std::os::unix::fs::symlink("real.list", world.repository.checkout.join("deps.list")).unwrap();
    world.repository.git(&["add", "deps.list"]);
    world.repository.commit(&[(PROJECT_FILE, &file), ("scripts/deps.sh", INSTALL), ("real.list", "1")]);
    assert_contains(&world.job().run().log(), "The install's input *.typo matches no tracked file");

    world.repository.commit(&[("uv.lock", "not an input here")]);
    assert_hit(&world.job().run());
    world.repository.commit(&[("real.list", "2")]);
    assert_miss(&world.job().run(), "real.list has changed");
    world.repository.commit(&[("scripts/deps.sh", &format!("{INSTALL}\ntrue"))]);
    assert_miss(&world.job().run(), "scripts/deps.sh has changed");
}

#[test]
fn a_revision_that_tracks_what_the_install_made_keeps_its_own_file() {
    let world = World::start();
    commit_install(&world, "echo installing; test -e set'tings' || echo made >set'tings'");
    world.job().run().succeeded();
    world.repository.commit(&[("settings", "tracked\n")]);

    let run = world.job().startup("cat settings").run().succeeded();

    assert_miss(&run, "settings, which the cached install has made, is there already");
    assert_eq!(run.output_of("startup"), ["tracked"]);
    assert_contains(&cache_lines(&run)[1], "stored");
}

#[test]
fn a_file_that_an_input_includes_is_an_input() {
    let world = World::start();
    commit_install(&world, r#"cd backend && bash "$PWD/install.sh""#);
    let files = [
        ("backend/install.sh", INSTALL),
        ("requirements.txt", "# See README.md\n-r lists/base.txt"),
        ("lists/base.txt", "a"),
    ];
    world.repository.commit(&files);
    world.job().run().succeeded();

    world.repository.commit(&[("README.md", "No input.")]);
    assert_hit(&world.job().run());
    world.repository.commit(&[("lists/base.txt", "b")]);
    assert_miss(&world.job().run(), "lists/base.txt has changed");
    world.repository.commit(&[("backend/install.sh", &format!("{INSTALL}\ntrue"))]);
    assert_miss(&world.job().run(), "backend/install.sh has changed");
}

#[test]
fn an_install_of_the_projects_own_code_depends_on_all_of_it() {
    let world = World::start();
    commit_install(&world, "pip() { echo installing; }\npip install .");
    world.job().run().succeeded();
    assert_hit(&world.job().run());

    world.repository.commit(&[("app.py", "")]);

    assert_miss(&world.job().run(), "app.py has changed");
}
