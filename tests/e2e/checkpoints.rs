//! Where checkpoints are taken, how they are listed, and what cannot keep one from being taken.

use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use uuid::Uuid;

use testkit::graph::{group, patched, record, sequence, step};
use testkit::machine::size_mib;
use testkit::process::stdout_of;
use testkit::rpc::refusal;
use testkit::run::Checkpoint;
use testkit::trail::turn;
use testkit::wait::wait_timeout;
use testkit::{Gate, Turn, Value, World, assert_contains, assert_lacks, json, write_noise};

#[test]
fn one_comes_before_each_node_or_outermost_group_and_one_at_the_end() {
    let world = World::start();
    let inner = group("loop", "inner", json!({"body": step("polish"), "maxIterations": 2}));
    let nested = group("loop", "nested", json!({"body": step("left"), "maxIterations": 2}));
    let round = group("seq", "round", json!({"children": [inner, all_of("both", [nested, step("right")])]}));
    let outer = group("loop", "outer", json!({"body": round, "maxIterations": 2}));
    let graph = sequence(vec![step("first"), outer, step("last")]);

    let run = world.job().graph(graph).run().succeeded();

    let checkpoints = run.checkpoints();
    let places: Vec<_> = checkpoints.iter().map(|at| format!("{}{:?}", at.node, at.loop_iterations)).collect();
    assert_eq!(
        places.join(" "),
        "first[] polish[1, 1] polish[1, 2] both[1] polish[2, 1] polish[2, 2] both[2] last[] last[]"
    );
    assert!(checkpoints.iter().map(|at| at.sequence).eq(1..=9));
    assert!(checkpoints.is_sorted_by_key(|at| at.created_at));
    assert!(checkpoints.iter().all(|at| at.map_indices.is_empty() && Uuid::parse_str(&at.id).is_ok()));
    assert!(!run.is_recoverable());
}

#[test]
fn a_map_has_one_unless_it_starts_nothing() {
    let world = World::start();
    let state = record(&[("items", json!({"kind": "array", "items": record(&[])}), true)]);
    let over = json!({"source": "state", "path": ["items"]});
    let map = group("map", "each", json!({"state": state, "over": over, "maxItems": 3, "body": step("item")}));
    let graph = patched(sequence(vec![map, step("last")]), &json!({"initialInput": state, "root": {"state": state}}));

    for (items, nodes) in [(json!([{}, {}, {}]), "each last last"), (json!([]), "last last")] {
        let run = world.job().graph(graph.clone()).input(json!({"items": items})).run().succeeded();

        assert_eq!(run.checkpoint_nodes(), nodes);
        assert!(run.checkpoints().iter().all(|at| at.map_indices.is_empty()));
    }
}

#[test]
fn each_attempt_of_a_node_has_one() {
    let world = World::with_agent(|_| Turn::script("exit 1"));
    let twice = json!({"kind": "verifier", "attempts": 2, "signals": {}, "diagnostic": {"kind": "null"}});

    let run = world.job().graph(sequence(vec![patched(step("flaky"), &twice)])).run().failed_with("crash");

    assert_eq!(run.checkpoint_nodes(), "flaky flaky flaky");
}

#[test]
fn each_holds_the_files_from_before_its_node_and_the_last_those_that_the_run_left() {
    let world = World::for_trail().start();
    world.fail_next("two");

    let run = world.trail().startup("touch prepared").run().failed_with("two_failed");

    assert_eq!(run.checkpoint_nodes(), "one two two");
    for (checkpoint, trail) in run.checkpoints().iter().zip(["", "one", "one two"]) {
        let files = run.files_at(checkpoint);
        assert_eq!((files.trail().as_str(), files.has("prepared")), (trail, true));
    }
}

#[test]
fn they_are_listed_while_the_run_is_live_and_the_last_is_at_the_group_that_was_interrupted() {
    let gate = Gate::closed();
    let working = format!("touch unfinished; {gate}");
    let world = World::with_agent(move |call| match call.model() {
        "right" => Turn::agree().after_running(&working),
        _ => Turn::agree(),
    });
    let both = all_of("both", [step("left"), step("right")]);
    let rounds = group("loop", "rounds", json!({"body": both, "maxIterations": 2}));
    let run = world.job().graph(sequence(vec![step("first"), rounds, step("last")])).plan(json!({})).start();
    gate.wait_for_arrivals(1);

    let live = run.checkpoints();
    assert_eq!(run.checkpoint_nodes(), "first both");
    run.force_stop();

    let mut all = run.checkpoints();
    let last = all.pop().unwrap();
    assert_eq!(all, live);
    assert_eq!((last.sequence, last.node.as_str(), &last.loop_iterations[..]), (3, "both", &[1][..]));
    assert!(run.files_at(&last).has("unfinished"));
}

#[test]
fn a_long_list_comes_in_pages() {
    let world = World::start();
    let rounds = group("loop", "rounds", json!({"body": step("again"), "maxIterations": 50}));
    let run = world.job().graph(sequence(vec![rounds, step("last")])).run().succeeded();
    let page = |flags: &[&str]| {
        let page = world.client.lines(&[&["checkpoints", &run.id], flags].concat()).remove(0);
        assert_eq!(page["runId"], run.id);
        (Checkpoint::all_on(&page), page["nextAfter"].as_str().map(str::to_owned))
    };

    let (all, next) = page(&["--limit", "100"]);

    assert_eq!((all.len(), next), (52, None));
    assert_eq!(page(&[]), (all[..50].to_vec(), Some(all[49].id.clone())));
    assert_eq!(page(&["--after", &all[2].id, "--limit", "1"]), (all[3..4].to_vec(), Some(all[3].id.clone())));
    assert_eq!(page(&["--after", &all[49].id, "--limit", "2"]), (all[50..].to_vec(), None));
    assert_eq!(page(&["--after", &all[51].id]), (vec![], None));
}

#[test]
fn a_bad_request_for_the_list_is_refused_by_name() {
    let world = World::start();
    let (run, unknown) = (world.job().run().succeeded(), Uuid::now_v7().to_string());
    let mut rpc = world.rpc();

    refusal(rpc.call("run/checkpoints", json!({"runId": unknown})), "NOT_FOUND");
    for limit in [0, 101] {
        let answer = rpc.call("run/checkpoints", json!({"runId": run.id, "limit": limit}));
        assert_contains(&refusal(answer, "SCHEMA_VIOLATION"), "limit");
    }
    let complaint = world.client.call(&["checkpoints", &run.id, "--after", &unknown]).error_output();
    assert_contains(&complaint, "checkpoint");
    assert_lacks(&complaint.to_lowercase(), "internal");
}

#[test]
fn files_that_cannot_be_saved_or_that_keep_changing_neither_hang_nor_fail_a_run() {
    const STARTUP: &str = r#"
        mkfifo pipe
        python3 -c 'import socket; socket.socket(socket.AF_UNIX).bind("socket")'
        mkdir closed; touch closed/file unreadable; chmod 0 closed unreadable
        ln -s /dev/zero endless; ln -s circle circle
        python3 -c 'if True:
            import os, shutil
            while True:
                with open("restless", "wb", 0) as file:
                    for _ in range(64): file.write(bytes(65536))
                os.makedirs("fleeting/inner"); os.symlink("/", "fleeting/inner/link")
                shutil.rmtree("fleeting")
                open("fleeting", "w").close(); os.remove("fleeting")' &
        until test -e restless; do sleep 0.01; done"#;
    let world = World::for_trail().start();
    let gate = world.hold_next("three");
    let run = world.trail().startup(STARTUP).start();
    gate.wait_for_arrivals(1);

    assert_eq!(run.trail(), "one two three");
    assert_contains(&run.patch(), "+three");
    gate.open();

    let run = run.wait().succeeded();
    let trails: Vec<_> = run.checkpoints().iter().map(|at| run.files_at(at).trail()).collect();
    assert_eq!(trails, ["", "one", "one two", "one two three"]);
    assert_contains(&run.patch(), "+three");
}

#[test]
fn an_unchanged_file_is_stored_once_in_a_layer_whose_manifest_zstd_prints() {
    let world = World::for_trail().start();
    // A file as young as the checkpoint might still change unnoticed, and so may be stored again.
    let startup = format!("echo noise >.gitignore; {}; sleep 1", write_noise("noise", 8));

    let run = world.trail().startup(startup).run().succeeded();

    assert_eq!(run.files().path("noise").metadata().unwrap().len(), 8 << 20);
    assert_eq!(size_mib(&world.server.storage().join("snapshots")), 8);
    let print = "tail -c $(($(tail -c 4 $0 | od -An -tu4))) $0 | head -c -4 | zstd -d";
    let list = |layer| stdout_of(Command::new("bash").args(["-c", print]).arg(layer)) + "\n";
    let entries: String = world.server.layers(&run.id).into_iter().map(list).collect();
    assert_eq!(entries.lines().filter(|entry| entry.starts_with("file noise ")).count(), 1, "{entries}");
}

#[test]
fn a_long_one_reports_its_progress() {
    let (world, gate) = (World::for_trail().start(), Gate::closed());
    let script = format!("echo large >.gitignore; yes | head -c 400M >large; {gate}");
    world.agent.once("one", turn("one", "accepted", &script));
    let run = world.trail().start();
    gate.wait_for_arrivals(1);
    let (logs, workers) = (world.client.start(&["logs", &run.id]), world.server.descendants());

    // Stands for a slow disk: the worker runs for a hundredth of the time.
    gate.open();
    let start = Instant::now();
    while !logs.stdout().contains("MiB so far") {
        assert!(start.elapsed() < wait_timeout(), "the checkpoint hangs");
        assert_eq!(world.nodes_run(), "one", "the checkpoint is over, and it said nothing");
        workers.iter().for_each(|process| process.signal(Signal::SIGSTOP));
        sleep(Duration::from_millis(500));
        workers.iter().for_each(|process| process.signal(Signal::SIGCONT));
        sleep(Duration::from_millis(5));
    }

    run.wait().succeeded();
}

fn all_of(name: &str, branches: [Value; 2]) -> Value {
    group("par", name, json!({"branches": branches, "join": {"kind": "all"}}))
}
