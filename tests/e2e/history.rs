//! Run history: what the official viewer reads through `zeroshot ui --target`, and its routes by hand.

use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use nix::sys::signal::Signal;
use uuid::Uuid;

use testkit::api::{Api, DISCOVERY};
use testkit::client::template;
use testkit::graph::{group, patched, record, sequence, step};
use testkit::job::OPENAI_KEY;
use testkit::process::Running;
use testkit::prompt::review;
use testkit::run::Run;
use testkit::trail::walk;
use testkit::wait::{wait_for, wait_until};
use testkit::{Gate, Turn, Value, World, assert_contains, assert_lacks, json};

const HISTORY: &str = "/native-v2/run-history";
const MIB: usize = 1 << 20;

#[test]
fn the_viewer_reads_a_change_that_is_rejected_once() {
    const TEMPLATE: &str = "software-change --delivery none";
    let has_rejected = AtomicBool::new(false);
    let world = World::with_agent(move |call| match call.model() {
        "code" if !has_rejected.swap(true, Ordering::SeqCst) => Turn::answer(review("rejected", "A typo")),
        _ => Turn::agree(),
    });
    let run = world.job().template(TEMPLATE).plan(json!({})).run().succeeded();
    let viewer = Viewer::of(&world);

    let (listed, definition, events) = (viewer.get("")["runs"][0].take(), viewer.definition(&run), viewer.events(&run));

    let (seconds, nanoseconds) = Uuid::parse_str(&run.id).unwrap().get_timestamp().unwrap().to_unix();
    assert_eq!(listed["createdAt"], seconds * 1000 + u64::from(nanoseconds / 1_000_000));
    assert_eq!((&listed["runId"], &listed["terminal"]), (&json!(run.id), &json!({"status": "succeeded"})));
    assert_eq!(listed["cursor"], format!("v2:{}", events.len()));
    assert_eq!(definition["graph"], template(TEMPLATE));
    assert_eq!(definition["initialInput"], json!({"task": "Say hello"}));
    assert_eq!(definition["runtime"]["nodes"]["code"]["model"], "code");
    assert_eq!(definition["terminal"], *run.result());
    assert_eq!(definition["observation"]["state"], "complete");
    assert_lacks(&json!([definition, events]).to_string(), OPENAI_KEY);

    let of_worker = json!({"status": "verified", "output": null, "artifacts": []});
    assert_eq!(ends_of("worker", &events), [&of_worker; 2]);
    let reviews = ends_of("code", &events);
    assert_eq!(reviews.iter().map(|end| &end["signals"]["verdict"]).collect::<Vec<_>>(), ["rejected", "accepted"]);
    assert_eq!((&reviews[0]["status"], &reviews[0]["diagnostic"]["message"]), (&json!("verifier"), &json!("A typo")));
    let tokens = of_kind("token_usage_observed", &events).map(|event| event["usage"]["outputTokens"].as_u64().unwrap());
    assert_eq!(run.token_usage()["outputTokens"], tokens.sum::<u64>());
    let timeline = timeline(&events);
    assert_eq!((timeline[0], timeline.len(), timeline[13]), ("run_started", 14, "terminal"));
}

#[test]
fn the_viewer_follows_a_live_run_to_its_end() {
    let world = World::for_trail().start();
    let (run, gate) = world.held_run();
    let viewer = Viewer::of(&world);

    let (definition, page) = (viewer.definition(&run), viewer.get(&format!("/{}/history", run.id)));
    assert_eq!((&definition["phase"], &definition["terminal"]), (&json!("running"), &Value::Null));
    assert_eq!((&page["finished"], &page["observation"]["state"]), (&json!(false), &json!("active")));
    assert_eq!(viewer.get("")["runs"][0]["phase"], "running");

    let url = format!("http://{}/ui/api/runs/{}/events", viewer.api.0, run.id);
    let mut stream = Running::start(Command::new("curl").args(["-qsSfN", "--noproxy", "*", &url]));
    wait_until("the first page", || stream.stdout().contains("node_started"));
    gate.open();
    let streamed = stream.finish().succeeded().stdout;

    let pages = streamed.lines().filter_map(|line| line.strip_prefix("data:"));
    let pages: Vec<Value> = pages.map(|page| serde_json::from_str(page).unwrap()).collect();
    assert_eq!(events_in(&pages), viewer.events(&run));
    assert_eq!(pages.last().unwrap()["finished"], true);
}

#[test]
fn a_failed_run_shows_its_cause_and_its_successor_only_its_own_work() {
    let is_broken = Arc::new(AtomicBool::new(true));
    let seen_by_agent = is_broken.clone();
    let world = World::with_agent(move |call| match call.model() {
        "two" if seen_by_agent.load(Ordering::SeqCst) => Turn::text("No JSON"),
        _ => walk(call),
    });
    let failed = world.trail().run().failed_with("two_failed");
    is_broken.store(false, Ordering::SeqCst);
    let checkpoint = failed.checkpoints().into_iter().find(|checkpoint| checkpoint.node == "two").unwrap();
    let successor = failed.resume_from(&checkpoint).wait();
    let viewer = Viewer::of(&world);

    let events = viewer.events(&failed);
    assert_eq!(
        ends_of("two", &events),
        [&json!({"status": "error", "code": "malformed", "reason": "declared_failure"})]
    );
    assert_eq!(events.last().unwrap()["result"]["context"]["primary"]["message"], failed.cause());
    assert_eq!(viewer.definition(&failed)["terminal"]["context"]["primary"]["message"], failed.cause());
    assert_eq!(viewer.get("")["runs"][1]["terminal"], json!({"status": "failed", "reason": "two_failed"}));

    let events = viewer.events(&successor);
    assert_eq!(viewer.definition(&successor)["graph"], viewer.definition(&failed)["graph"]);
    assert_eq!((ends_of("one", &events).len(), ends_of("two", &events).len()), (0, 1));
    assert_contains(&lines_in(&events).join("\n"), &failed.id);
}

#[test]
fn no_node_is_left_running_by_a_stop_a_kill_or_a_lost_race() {
    let mut world = World::for_trail().start();
    let stopped = world.held_run().0.force_stop().failed_with("force_stopped");
    let (lost, _gate) = world.held_run();
    world.restart(Signal::SIGKILL);
    lost.wait().failed_with("runtime_lost");
    let race = group("par", "race", json!({"branches": [step("fast"), step("slow")], "join": {"kind": "any"}}));
    for (node, turn) in [("fast", Turn::agree()), ("slow", Turn::hang()), ("last", Turn::agree())] {
        world.agent.once(node, turn);
    }
    let raced = world.job().graph(sequence(vec![race, step("last")])).plan(json!({})).run().succeeded();
    let viewer = Viewer::of(&world);

    assert_eq!(ends_of("two", &viewer.events(&stopped)), ["run_ended"]);
    assert!(timeline(&viewer.events(&stopped)).contains(&"force_stop_requested"));
    assert_eq!(ends_of("two", &viewer.events(&lost)), ["run_ended"]);
    assert_eq!(ends_of("slow", &viewer.events(&raced)), ["parallel_join"]);
}

#[test]
fn a_step_whose_output_looks_like_a_review_is_still_a_step() {
    let answer = json!({"output": "a", "signals": "b", "diagnostic": "c"});
    let output = record(&["output", "signals", "diagnostic"].map(|name| (name, json!({"kind": "string"}), true)));
    let world = World::start();
    world.agent.once("work", Turn::answer(answer.clone()));
    let graph = sequence(vec![patched(step("work"), &json!({"output": output}))]);
    let run = world.job().graph(graph).plan(json!({})).run().succeeded();

    let events = Viewer::of(&world).events(&run);

    assert_eq!(ends_of("work", &events), [&json!({"status": "verified", "output": answer, "artifacts": []})]);
}

#[test]
fn odd_sources_and_titles_break_neither_list() {
    let world = World::with().behind_proxy().start();
    let title = format!("<script>alert(1)</script>\u{202e}\"\\{}", "𝕏".repeat(200));
    let gitlab = json!({"provider": "source.gitlab", "repository": "a/b/c", "baseUrl": "https://git.test/lab"});
    let long_key = "k".repeat(129);
    let runs = [
        json!({"repository": "a/b/c", "remote": {"url": "https://git.test/lab/a/b/c.git", "forge": gitlab}}),
        json!({"repository": "long", "remote": {"url": format!("https://git.test/{}.git", "a".repeat(1000))}}),
        json!({"branch": "größe"}),
        json!({"remote": {"connection": long_key}}),
    ]
    .map(|source| {
        let mut request = world.job().setup("exit 1").request();
        if !source["remote"]["connection"].is_null() {
            request["connections"][&long_key] = json!({"GIT_USERNAME": "someone", "GIT_PASSWORD": "made-up-password"});
        }
        world.submit(&patched(request, &json!({"submission": {"title": title, "source": source}})))
    });
    let viewer = Viewer::of(&world);

    assert_eq!(viewer.get("")["runs"].as_array().unwrap().len(), runs.len());
    assert_eq!(world.client.list().len(), runs.len());
    for run in runs {
        run.wait();
        assert_eq!(viewer.definition(&run)["title"], title);
        assert_eq!(timeline(&viewer.events(&run)), ["terminal"]);
    }
}

#[test]
fn output_keeps_its_layout_and_loses_other_control_characters() {
    let world = World::with_agent(|_| Turn::agree().after_running(r"printf 'one\r\n\t\033[31mtwo\033[0m\n'"));
    let run = world.job().setup(r"printf 'a\0b\302\205c\td\033]0;title\007\377\n'").run().succeeded();

    let events = Viewer::of(&world).events(&run);

    let lines = lines_in(&events);
    assert!(lines.contains(&"[setup] a b c\td\u{fffd}"), "{lines:#?}");
    assert!(lines.iter().any(|line| line.ends_with("one\n\ttwo")), "{lines:#?}");
    let from_agent: Vec<_> = events.iter().filter(|event| event["stream"] == "output").collect();
    assert!(!from_agent.is_empty() && from_agent.iter().all(|event| event["execution"] == "1"), "{from_agent:#?}");
}

#[test]
fn a_page_holds_256_events_and_may_begin_at_any_line() {
    let world = World::start();
    let run = world.job().setup("seq 1000").run().succeeded();

    let pages = pages_by_hand(&world, &run);

    let (last, full) = pages.split_last().unwrap();
    assert!(full.iter().all(|page| page["events"].as_array().unwrap().len() == 256));
    let events = events_in(&pages);
    let printed: Vec<_> = lines_in(&events).iter().filter_map(|line| line.strip_prefix("[setup] ")).collect();
    assert_eq!(printed, (1..=1000).map(|number| number.to_string()).collect::<Vec<_>>());
    let page_after = |cursor: usize| world.api().get(&format!("{HISTORY}/{}/page?after=v2:{cursor}", run.id)).send();
    for cursor in [1, 500, events.len() - 1] {
        let first = json!({"cursor": format!("v2:{}", cursor + 1), "event": events[cursor]});
        assert_eq!(page_after(cursor).body["events"][0], first);
    }
    assert_eq!(page_after(events.len()).body, patched(last.clone(), &json!({"events": []})));
    for logged in run.log_events() {
        let cursor: usize = logged["cursor"].as_str().unwrap()["v2:".len()..].parse().unwrap();
        assert_eq!(events[cursor - 1]["timestamp"], logged["timestamp"]);
    }
}

#[test]
fn a_page_holds_one_mib_unless_a_single_event_is_larger() {
    let world = World::start();
    let task = "x".repeat(3 * MIB);
    let job = world.job().setup("for line in {1..300}; do printf '%7000s\\n' $line; done").input(json!({"task": task}));
    let run = world.submit(&job.request()).wait().succeeded();

    let pages = pages_by_hand(&world, &run);

    let (large, others): (Vec<_>, Vec<_>) = pages.iter().partition(|page| page.to_string().len() > MIB);
    assert_eq!((large.len(), large[0]["events"].as_array().unwrap().len()), (1, 1));
    assert!(large[0]["events"][0]["event"]["input"]["task"] == task);
    assert!(others[0].to_string().len() > MIB - 8000);
    let viewer = Viewer::of(&world);
    assert!(viewer.events(&run) == events_in(&pages));
    assert!(viewer.definition(&run)["initialInput"]["task"] == task);
}

#[test]
fn the_list_gives_50_runs_a_page_by_falling_id() {
    let (world, gate) = (World::with().flag("--max-runs", "1").start(), Gate::closed());
    let viewer = Viewer::of(&world);
    assert_eq!(viewer.get(""), json!({"runs": [], "nextCursor": null}));
    let request = world.job().setup(&gate).request();
    let mut ids: Vec<_> = (0..51).map(|_| Uuid::now_v7().to_string()).collect();
    ids.reverse();
    // The order of admission is neither that of the IDs nor its reverse.
    for id in ids[20..].iter().chain(&ids[..20]) {
        world.submit(&patched(request.clone(), &json!({"runId": id, "submission": {"submissionKey": id}})));
    }
    let list = |query: &str| {
        let page = viewer.get(query);
        let listed = page["runs"].as_array().unwrap().iter().map(|run| run["runId"].as_str().unwrap().to_owned());
        (listed.collect::<Vec<_>>(), page["nextCursor"].as_str().map(str::to_owned))
    };

    assert_eq!(list(""), (ids[..50].to_vec(), Some(ids[49].clone())));
    assert_eq!(list(&format!("?after={}", ids[49])), (ids[50..].to_vec(), None));
    assert_eq!(list(&format!("?after={}", ids[0])), (ids[1..].to_vec(), None));
    assert_eq!(list(&format!("?after={}", ids[50])), (vec![], None));
    let queued = world.client.run_with_id(&ids[0]);
    assert_eq!(viewer.definition(&queued)["phase"], "admitted");
    assert!(timeline(&viewer.events(&queued)).is_empty());
}

#[test]
fn unknown_runs_bad_cursors_and_foreign_pages_are_refused() {
    let world = World::start();
    let run = world.job().run().succeeded();
    let get = |path: &str| world.api().get(&format!("{HISTORY}{path}"));
    let unknown = Uuid::now_v7();

    for path in [format!("/{unknown}"), format!("/{unknown}/page"), "/x%0A".to_owned(), "/x/page".to_owned()] {
        get(&path).send().refused_with(404, "run_not_found");
    }
    let ahead = events_in(&pages_by_hand(&world, &run)).len() + 1;
    for cursor in ["", "7", "v2:-1", "v2:%FF", &format!("v2:{ahead}"), &format!("v2:{}", u64::MAX), "v2:0&limit=1"] {
        get(&format!("/{}/page?after={cursor}", run.id)).send().refused_with(400, "invalid_cursor");
    }
    get("?after=v2:0").send().refused_with(400, "invalid_cursor");
    for path in [String::new(), format!("/{}", run.id), format!("/{}/page", run.id)] {
        get(&path).header("Origin", "https://other.test").send().refused_with(403, "origin_rejected");
    }
    let viewer = Viewer::of(&world);
    viewer.api.get(&format!("/ui/api/runs/{unknown}")).send().refused_with(404, "run_not_found");
    viewer
        .api
        .get(&format!("/ui/api/runs/{}/history?after=v2:{ahead}", run.id))
        .send()
        .refused_with(400, "invalid_cursor");
}

#[test]
fn the_routes_address_follows_the_host_that_was_asked() {
    let world = World::start();

    let discovery = world.api().get(DISCOVERY).header("Host", "localhost:9").send().body;

    assert_eq!(discovery["extensions"]["run_history"]["baseUrl"], "http://localhost:9");
}

/// `zeroshot ui --target`, which checks every answer of ours before it passes it on to the browser.
struct Viewer {
    api: Api,
    _process: Running,
}

impl Viewer {
    fn of(world: &World) -> Self {
        let mut process = world.client.start(&["ui", "--listen", "127.0.0.1:0"]);
        let address = wait_for("the viewer's address", || {
            assert!(process.exit_status().is_none(), "{}", process.stderr());
            (process.stdout() + &process.stderr()).split_once("http://")?.1.split_once("/ui/")?.0.parse().ok()
        });
        Self { api: Api(address), _process: process }
    }

    #[track_caller]
    fn get(&self, path: &str) -> Value {
        fetch(self.api, &format!("/ui/api/runs{path}"))
    }

    #[track_caller]
    fn definition(&self, run: &Run) -> Value {
        self.get(&format!("/{}", run.id))
    }

    #[track_caller]
    fn events(&self, run: &Run) -> Vec<Value> {
        events_in(&pages(self.api, &format!("/ui/api/runs/{}/history", run.id)))
    }
}

#[track_caller]
fn fetch(api: Api, path: &str) -> Value {
    let answer = api.get(path).send();
    assert_eq!(answer.status, 200, "{path}: {answer:?}");
    answer.body
}

fn pages_by_hand(world: &World, run: &Run) -> Vec<Value> {
    pages(world.api(), &format!("{HISTORY}/{}/page", run.id))
}

#[track_caller]
fn pages(api: Api, path: &str) -> Vec<Value> {
    let (mut pages, mut after) = (Vec::new(), "v2:0".to_owned());
    loop {
        let page = fetch(api, &format!("{path}?after={}", after.replace(':', "%3A")));
        let (next, is_complete) = (page["nextCursor"].as_str().unwrap().to_owned(), page["complete"] == true);
        assert_eq!(is_complete, page["headCursor"] == next);
        pages.push(page);
        if is_complete {
            return pages;
        }
        assert_ne!(next, after);
        after = next;
    }
}

/// Their cursors must count up from 1.
fn events_in(pages: &[Value]) -> Vec<Value> {
    let entries = pages.iter().flat_map(|page| page["events"].as_array().unwrap());
    let checked = entries.zip(1..).inspect(|(entry, number)| assert_eq!(entry["cursor"], format!("v2:{number}")));
    checked.map(|(entry, _)| entry["event"].clone()).collect()
}

fn of_kind<'a>(kind: &'a str, events: &'a [Value]) -> impl Iterator<Item = &'a Value> {
    events.iter().filter(move |event| event["kind"] == kind)
}

fn lines_in(events: &[Value]) -> Vec<&str> {
    of_kind("safe_log", events).map(|event| event["line"].as_str().unwrap()).collect()
}

/// The kinds of the events at which the viewer's timeline stops.
fn timeline(events: &[Value]) -> Vec<&str> {
    let kinds = events.iter().map(|event| event["kind"].as_str().unwrap());
    kinds.filter(|kind| !["safe_log", "token_usage_observed"].contains(kind)).collect()
}

/// Each execution's outcome, or the reason why it has none. As in the viewer, an end must repeat the start's reference.
fn ends_of<'a>(node: &str, events: &'a [Value]) -> Vec<&'a Value> {
    let end_of = |reference: &Value| {
        let completed = of_kind("node_completed", events).find(|end| end["completion"]["reference"] == *reference);
        let voided = of_kind("execution_voided", events).find(|end| end["reference"] == *reference);
        completed.map(|end| &end["completion"]["outcome"]).or(voided.map(|end| &end["reason"])).expect("an end")
    };
    let references = of_kind("node_started", events).map(|start| &start["reference"]);
    references.filter(|reference| reference["node"] == node).map(end_of).collect()
}
