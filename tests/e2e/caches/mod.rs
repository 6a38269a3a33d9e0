//! Warm starts: the cached checkout, the install's cache, and the hooks' downloads.

mod checkouts;
mod downloads;
mod install;
mod keys;
mod limits;
mod safety;
mod team;

use std::path::PathBuf;

use testkit::checks::PROJECT_FILE;
use testkit::download::Download;
use testkit::run::Run;
use testkit::wait::wait_for;
use testkit::{World, json};

/// Makes a file whose text differs each time, in each of the places that are cached.
const INSTALL: &str = r#"echo installing
mkdir deps ~/.cache
for place in deps "$ZEROSHOT_TOOLS" ~/.cache; do cat /proc/sys/kernel/random/uuid >"$place/made"; done"#;
const SHOW: &str = r#"cat deps/made "$ZEROSHOT_TOOLS/made" ~/.cache/made"#;

fn project_file(script: &str) -> String {
    format!("[install]\nrun = {}\n", json!(script))
}

fn commit_install(world: &World, script: &str) {
    world.repository.commit(&[
        (PROJECT_FILE, &project_file(script)),
        (".gitignore", "deps\n.venv\n"),
        ("uv.lock", "1"),
    ]);
}

/// What the log says of the install's cache.
fn cache_lines(run: &Run) -> Vec<String> {
    run.log().lines().filter_map(|line| Some(line.split_once("Install cache: ")?.1.to_owned())).collect()
}

#[track_caller]
fn assert_hit(run: &Run) {
    let lines = cache_lines(run);
    assert!(matches!(&lines[..], [line] if line.starts_with("hit, from run ")), "{lines:?}");
    assert_eq!(run.output_of("install"), [""; 0]);
}

#[track_caller]
fn assert_miss(run: &Run, reason: &str) {
    let lines = cache_lines(run);
    assert!(lines[0].starts_with("miss, since ") && lines[0].contains(reason), "{lines:?}");
    assert_eq!(run.output_of("install")[0], "installing");
}

fn page_at(world: &World, path: &str, key: Option<&str>) -> String {
    Download::with_key(&(world.server.origin() + path), key).succeeded().text()
}

fn entries(world: &World) -> Vec<PathBuf> {
    world.server.storage().join("caches").read_dir().into_iter().flatten().map(|entry| entry.unwrap().path()).collect()
}

fn wait_for_spare(world: &World) -> PathBuf {
    wait_for("a spare", || entries(world).into_iter().map(|entry| entry.join("spare")).find(|spare| spare.exists()))
}
