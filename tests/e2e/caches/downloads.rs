//! With no install, hooks run every time, and find what package managers have downloaded before.

use testkit::place::{Place, on_every_placement};
use testkit::world::Builder;
use testkit::{Turn, World, assert_contains, assert_lacks};

use super::entries;

/// Go makes its modules read-only.
const DOWNLOAD: &str = r#"cd
find . -type f ! -name '.*' | sort
for folder in .cache/pip .npm/_cacache .cargo/registry go/pkg/mod/a .cache/other; do
  test -e $folder || { mkdir -p $folder; echo package >$folder/$WHO; chmod 555 $folder; }
done"#;

on_every_placement![each_hook_finds_its_own_downloads_and_none_of_an_agents];

fn each_hook_finds_its_own_downloads_and_none_of_an_agents(place: Place) {
    check_downloads(World::with().placed(place));
}

#[test]
fn confined_hooks_find_theirs() {
    check_downloads(World::with().by_ordinary_user());
}

fn check_downloads(world: Builder) {
    let script = "cat ~/.npm/_cacache/startup $CARGO_HOME/registry/startup >seen; chmod u+w ~/.cache/pip; echo x >~/.cache/pip/agent";
    let world = world.agent(move |_| Turn::agree().after_running(script)).start();
    let job = || {
        let startup = format!("WHO=startup; sleep 999 & {DOWNLOAD}");
        world.job().setup(format!("WHO=setup; {DOWNLOAD}")).startup(startup)
    };

    let first = job().run().succeeded();
    let stored = entries(&world);
    world.repository.commit(&[("README.md", "Later.")]);
    let second = job().run().succeeded();

    for hook in ["setup", "startup"] {
        assert_eq!(first.output_of(hook), [""; 0]);
        let folders = [".cache/pip", ".cargo/registry", ".npm/_cacache", "go/pkg/mod/a"];
        assert_eq!(second.output_of(hook), folders.map(|folder| format!("./{folder}/{hook}")));
        assert_contains(&second.log(), &format!("Cache of {hook}'s downloads: hit"));
    }
    assert_eq!(second.files().read("seen"), "package\npackage\n");
    assert_eq!((stored.len(), entries(&world)), (2, stored), "nothing new was downloaded");
}

#[test]
fn further_downloads_are_added() {
    let world = World::start();
    let startup = "mkdir -p ~/.cache/uv; ls ~/.cache/uv | xargs; echo package >~/.cache/uv/$(cat README.md)";

    let runs = ["a", "b", "c"].map(|package| {
        world.repository.commit(&[("README.md", package)]);
        world.job().startup(startup).run().succeeded()
    });

    assert_eq!(runs[2].output_of("startup"), ["a b"]);
    assert_eq!(entries(&world).len(), 1);
}

#[test]
fn a_hook_that_downloads_nothing_leaves_no_entry_and_no_line() {
    let world = World::start();

    let run = world.job().setup("true").startup("mkdir ~/.cache; echo 1 >~/.cache/mine").run().succeeded();

    assert_lacks(&run.log(), "Cache of");
    assert!(entries(&world).is_empty());
}

mod docker {
    use super::*;

    #[test]
    fn a_setup_finds_apts_packages() {
        if !Place::Docker.is_available() {
            return;
        }
        let world = World::with().placed(Place::Docker).start();
        let setup = "apt-get update -qq; apt-get install --yes --print-uris hello | grep -c '\\.deb' || true
            apt-get install --yes -qq hello >/dev/null 2>&1";
        let job = || world.job().setup(setup).startup("hello");

        let runs = [job().run().succeeded(), job().run().succeeded()];

        assert_eq!(
            runs.each_ref().map(|run| run.output_of("setup").pop().unwrap()),
            ["1", "0"],
            "packages to download"
        );
        assert_eq!(runs[1].output_of("startup"), ["Hello, world!"]);
    }
}
