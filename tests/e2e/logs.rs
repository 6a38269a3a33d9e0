//! Output on its way to a reader: whole, in order, and in bounded memory.

use std::fs;
use std::time::{SystemTime, UNIX_EPOCH};

use testkit::process::peak_memory_mib;
use testkit::run::message_of;
use testkit::{Gate, Turn, Value, World, assert_contains, assert_lacks, json};

#[test]
fn every_reader_gets_every_line_once_whenever_it_joins() {
    let (world, begin, resume) = (World::start(), Gate::closed(), Gate::closed());
    let run = world.job().startup(format!("{begin}; seq 1 2500; {resume}; seq 2501 5000")).start();
    let from_start = json!({"runId": run.id});
    let all: Vec<usize> = (1..=5000).collect();

    let mut early = world.subscribe("run/logs", from_start.clone());
    let mut interrupted = world.subscribe("run/logs", from_start.clone());
    begin.open();
    let mut in_two_parts: Vec<_> = interrupted.events().take(1000).collect();
    drop(interrupted);
    resume.wait_for_arrivals(1);
    resume.open();
    let mut midway = world.subscribe("run/logs", from_start.clone());
    let from_cursor = json!({"runId": run.id, "fromCursor": in_two_parts.last().unwrap()["cursor"]});
    in_two_parts.extend(world.subscribe("run/logs", from_cursor).events());

    assert!(numbers(in_two_parts) == all, "after a dropped connection");
    assert!(numbers(early.events()) == all, "from before the first line");
    assert!(numbers(midway.events()) == all, "from midway");
    assert!(numbers(world.subscribe("run/logs", from_start).events()) == all, "after the end");
}

#[test]
fn the_official_client_replays_a_long_log_whole_and_from_a_cursor() {
    let world = World::start();
    let milliseconds = || SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_millis();
    let before = milliseconds();
    let run = world.job().startup("seq 1 30000").run().succeeded();

    let events = run.log_events();

    assert!(numbers(events.clone()).into_iter().eq(1..=30000));
    let stamped = u128::from(events[0]["timestamp"].as_u64().unwrap());
    assert!((before..=milliseconds()).contains(&stamped));
    let middle = events.iter().find(|event| message_of(event) == "[startup] 29000").unwrap();
    let rest = world.client.lines(&["logs", &run.id, "--after", middle["cursor"].as_str().unwrap()]);
    assert!(numbers(rest).into_iter().eq(29001..=30000));
}

#[test]
fn bytes_that_are_not_text_cost_only_themselves() {
    let world = World::start();
    let script = r"
        printf 'bad \xff\xfe bytes\n'
        printf 'a \0 NUL, a \t tab and a \xc2\x85 next-line\n'
        printf 'split \xf0\x9f'; sleep 0.3; printf '\x98\x80 emoji\n'
        for shift in '' x; do printf %s $shift; printf 'é%.0s' {1..50000}; echo; done
        printf '\t%.0s' {1..20000}; echo
        printf 'later, and cut short \xf0\x9f'
    ";

    // The client refuses a record that is too long or holds a control character.
    let lines = world.job().startup(script).run().succeeded().output_of("startup");

    assert_eq!(lines[0], "bad \u{fffd}\u{fffd} bytes");
    assert!(lines[1].starts_with("a ") && lines[1].ends_with("next-line"), "{}", lines[1]);
    assert_eq!(lines[2], "split 😀 emoji");
    assert_eq!(lines.concat().matches('é').count(), 100_000);
    assert_eq!(lines.last().unwrap(), "later, and cut short \u{fffd}");
}

#[test]
fn an_agents_long_output_reaches_the_client_whole() {
    let world = World::with_agent(|_| Turn::agree().after_running(r"printf 'é\n\t%.0s' {1..30000}; echo the end"));

    for harness in ["codex", "claude"] {
        let log = world.job().harness(harness).run().succeeded().log();

        // The command itself has one more.
        assert_eq!(log.matches('é').count(), 30_001, "from {harness}");
    }
}

#[test]
fn progress_shows_before_any_line_feed_and_without_colour_codes() {
    let (world, gate) = (World::start(), Gate::closed());
    let redraw = r"printf '\033[2K\033[32m%s%%\033[0m\r' {1..10000}";
    let run = world.job().startup(format!("{redraw}; {gate}; printf '<b>x</b>\\r\\ndone\\r\\n'")).start();

    run.wait_for_log("[startup] 9999%");
    gate.open();

    let lines = run.wait().succeeded().output_of("startup");
    assert_eq!(lines[lines.len() - 3..], ["10000%", "<b>x</b>", "done"]);
    assert_lacks(&lines.concat(), "[");
}

#[test]
fn huge_output_keeps_its_head_and_tail_in_bounded_memory() {
    let world = World::with().flag("--max-log-mib", "2").start();
    let (before, after) = (Gate::closed(), Gate::closed());
    let flood = "head -c 50000000 /dev/zero | tr '\\0' x; echo; seq 1 1000000";
    let run = world
        .job()
        .startup(format!("echo first words; {before}; {flood}; {after}; printf 'last words'; exit 1"))
        .start();

    before.wait_for_arrivals(1);
    let at_rest = peak_memory_of_server_and_workers(&world);
    before.open();
    after.wait_for_arrivals(1);
    let growth = peak_memory_of_server_and_workers(&world).saturating_sub(at_rest);
    after.open();

    assert!(growth < 45, "memory grew by {growth} MiB");
    assert_contains(run.wait().failed_with("environment_startup_failed").cause(), "last words");
    let log = run.log();
    let positions = ["[startup] first words", "were cut", "[startup] 999999\n", "[startup] last words"]
        .map(|text| log.find(text).unwrap_or_else(|| panic!("{text:?} is missing")));
    assert!(positions.is_sorted(), "{positions:?}");
    assert!(log.len() < 10 << 20, "{} bytes were kept", log.len());
}

#[test]
fn an_agents_output_has_the_same_cap_and_its_answer_still_counts() {
    let flood = "echo $((40 + 2)) first; yes $(printf 'x%.0s' {1..999}) | head -n 4000; echo $((40 + 2)) last";
    let world = World::with().flag("--max-log-mib", "2").agent(move |_| Turn::agree().after_running(flood)).start();

    let log = world.job().run().succeeded().log();

    for text in ["42 first", "were cut", "42 last"] {
        assert_contains(&log, text);
    }
    assert!(log.len() < 3_800_000, "{} bytes were kept", log.len());
}

#[test]
fn a_reader_that_stalls_holds_up_nobody_and_pins_nothing() {
    const LINES: usize = 1000;
    let world = World::with().flag("--ping-interval", "10m").start();
    let job = |lines| world.job().startup(format!("printf \"%s $(printf 'x%.0s' {{1..6000}})\\n\" {{1..{lines}}}"));
    // More than the sockets' buffers hold.
    let replayed = job(2 * LINES).run().succeeded();
    let mut stalled = world.subscribe("run/logs", json!({"runId": replayed.id}));
    let mut events: Vec<_> = stalled.events().take(10).collect();
    let at_rest = peak_memory_mib(world.server.pid());

    let runs = [(); 8].map(|()| job(LINES).start());
    for run in &runs {
        assert_eq!(world.client.list().len(), 9);
        run.wait().succeeded();
    }

    // The eight wrote 46 MiB.
    let ledger = world.server.storage().join("ledger");
    if !ledger.join("postgres").exists() {
        let size_mib = fs::metadata(ledger.join("ledger.sqlite-wal")).expect("a write-ahead log").len() >> 20;
        assert!(size_mib < 36, "the write-ahead log has {size_mib} MiB");
    }
    let growth = peak_memory_mib(world.server.pid()) - at_rest;
    assert!(growth < 100, "memory grew by {growth} MiB");
    events.extend(stalled.events());
    assert!(numbers(events).into_iter().eq(1..=2 * LINES));
}

/// The number that opens each line of startup's output.
fn numbers(events: impl IntoIterator<Item = Value>) -> Vec<usize> {
    let number = |event: Value| message_of(&event).strip_prefix("[startup] ")?.split(' ').next()?.parse().ok();
    events.into_iter().filter_map(number).collect()
}

fn peak_memory_of_server_and_workers(world: &World) -> u64 {
    let workers = world.server.descendants().into_iter().map(|process| process.pid);
    workers.chain([world.server.pid()]).map(peak_memory_mib).sum()
}
