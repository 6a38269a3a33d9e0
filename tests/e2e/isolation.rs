//! What a run is kept from, when the server is root.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use testkit::api::{DISCOVERY, SOCKET, SUBMIT};
use testkit::machine::skipped_without_root;
use testkit::wait::wait_until;
use testkit::{Gate, Turn, World, assert_contains, json, quoted};

#[test]
fn a_runs_user_has_no_privileges_and_cannot_gain_any() {
    if skipped_without_root() {
        return;
    }
    const PROBE: &str = "id -G; umask; grep -E '^(CapEff|NoNewPrivs)' /proc/self/status | tr -d '\t'";
    let world = World::with_agent(|_| Turn::agree().after_running(PROBE));

    let run = world.job().startup(PROBE).run().succeeded();

    let call = world.agent.only_call();
    let expected = [&call.uid.to_string(), "0022", "CapEff:0000000000000000", "NoNewPrivs:1"];
    assert!((50000..60000).contains(&call.uid));
    assert_eq!(run.output_of("startup"), expected);
    assert_eq!(call.output.lines().collect::<Vec<_>>(), expected);
}

#[test]
fn a_run_cannot_read_a_live_run_or_the_storage() {
    if skipped_without_root() {
        return;
    }
    let gate = Gate::closed();
    let working = format!("echo private | tee ~/notes $TMPDIR/notes $ZEROSHOT_TOOLS/notes; {gate}");
    let world = World::with_agent(move |call| match call.model() {
        "neighbour" => Turn::agree().after_running(&working),
        _ => Turn::agree(),
    });
    let neighbour = world.job().runtime(json!({"model": "neighbour"})).start();
    gate.wait_for_arrivals(1);

    let agent = world.agent.only_call();
    let ledger = world.server.storage().join("ledger");
    let mut paths = vec![agent.directory.join("README.md"), ledger.clone()];
    paths.extend(ledger.read_dir().unwrap().map(|file| file.unwrap().path()));
    paths.extend(["HOME", "TMPDIR", "ZEROSHOT_TOOLS"].map(|name| Path::new(&agent.env[name]).join("notes")));
    let mut paths = Vec::from_iter(paths.iter().map(|path| world.server.path_in_storage(&neighbour.id, path)));
    let mut processes = world.server.processes_of(&neighbour.id);
    processes.retain(|process| process.command.contains("codex"));
    assert!(!processes.is_empty());
    paths.extend(processes.iter().map(|process| format!("/proc/{}/environ", process.pid).into()));

    assert_ne!(assert_out_of_reach(&world, &paths), agent.uid);
    gate.open();
    neighbour.wait().succeeded();
}

#[test]
fn a_run_cannot_read_an_earlier_run_whose_user_id_it_may_have() {
    if skipped_without_root() {
        return;
    }
    let world = World::start();
    let earlier = world.job().startup("touch new; chmod -R a+rwX . $ZEROSHOT_TOOLS").run().succeeded();
    let storage = world.server.storage();
    let mut kept = world.server.layers(&earlier.id);
    assert!(!kept.is_empty());
    kept.push(storage.join("patches").join(format!("{}.patch", earlier.id)));

    assert!(!storage.join("runs").join(&earlier.id).exists());
    assert_out_of_reach(&world, &kept);

    // Whichever ID a later run has, a folder on the way is closed to it.
    for file in kept {
        let mut way = file.ancestors().take_while(|path| *path != storage).map(|path| path.metadata().unwrap());
        assert!(way.any(|entry| entry.uid() == 0 && entry.mode() & 0o077 == 0), "{}", file.display());
    }
}

#[test]
fn a_runs_files_in_the_shared_temporary_folders_go_when_it_ends_and_its_neighbours_stay() {
    if skipped_without_root() {
        return;
    }
    let (world, gate) = (World::start(), Gate::closed());
    let neighbour = world.job().startup(format!("own=$(mktemp -p /tmp); {gate}; test -f $own")).start();
    gate.wait_for_arrivals(1);
    let leaving =
        "for folder in /tmp /var/tmp /dev/shm; do left=$(mktemp -dp $folder); touch $left/file; echo $left; done";

    let left = world.job().startup(leaving).run().succeeded().output_of("startup");

    assert_eq!(left.len(), 3);
    wait_until("the run's files are gone", || left.iter().all(|path| !Path::new(path).exists()));
    gate.open();
    neighbour.wait().succeeded();
}

#[test]
fn a_runs_user_cannot_use_the_api() {
    if skipped_without_root() {
        return;
    }
    let world = World::with_agent(|_| Turn::agree().after_running(r#"eval "$PROBE""#));
    let (origin, request) = (world.server.origin(), quoted(&world.job().request().to_string()));
    let upgrade = "-H 'Connection: Upgrade' -H 'Upgrade: websocket' -H 'Sec-WebSocket-Version: 13' \
                   -H 'Sec-WebSocket-Key: bWFkZSB1cCBmb3IgdGVzdA=='";
    let probe = format!(
        "ask() {{ curl -sS --max-time 60 -w ' %{{http_code}}\\n' \"$@\"; }}
        ask {origin}{DISCOVERY}
        ask {origin}{SOCKET} {upgrade}
        ask {origin}{SUBMIT} -H 'Content-Type: application/json' --data-binary {request}
        ask 'http://[::ffff:127.0.0.1]:{port}{DISCOVERY}' -H 'Host: 127.0.0.1:{port}' 2>/dev/null |
            grep -v ' 000' || true",
        port = world.server.address.port()
    );

    let run = world.job().variable("PROBE", &probe).startup(&probe).run().succeeded();

    let of_agent = world.agent.only_call().output.lines().map(str::to_owned).collect();
    for answers in [run.output_of("startup"), of_agent] {
        // The fourth request, from an IPv6 socket, is left out on a machine without IPv6.
        assert!(answers.len() >= 3, "{answers:?}");
        for answer in answers {
            assert_contains(&answer, "run_user_rejected");
            assert!(answer.ends_with(" 403"), "{answer}");
        }
    }
    assert_eq!(world.client.list().len(), 1);
}

/// Has a new run try to read and write `paths`, which must exist. Returns that run's user ID.
#[track_caller]
fn assert_out_of_reach(world: &World, paths: &[impl AsRef<Path>]) -> u32 {
    let mut script = "id -u\n".to_owned();
    for path in paths.iter().map(AsRef::as_ref) {
        assert!(path.exists(), "{} should exist", path.display());
        let path = quoted(path.to_str().unwrap());
        script += &format!("if (: <{path}) 2>/dev/null || test -w {path}; then echo reached {path}; fi\n");
    }
    let mut lines = world.job().startup(script).run().succeeded().output_of("startup");
    assert_eq!(lines.split_off(1), [""; 0]);
    lines[0].parse().unwrap()
}

#[test]
fn an_archive_that_setup_unpacks_does_not_change_who_may_enter_the_run() {
    if skipped_without_root() {
        return;
    }
    let world = World::start();
    let unpack = "mkdir -m 755 ~/tool; tar -C ~/tool --owner 1000 --group 1000 -c . | tar -x";

    let run = world.job().setup(unpack).startup("stat -c '%a %u' ..").run().succeeded();

    assert_eq!(run.output_of("startup"), ["710 0"]);
}
