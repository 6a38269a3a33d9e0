//! JSON-RPC: list, status, watch, logs and attach, and the mistakes that a caller can make.

use tungstenite::Message;
use uuid::Uuid;

use testkit::agent::{closing, message, opening, print};
use testkit::graph::{sequence, step};
use testkit::run::message_of;
use testkit::wait::wait_until;
use testkit::{Gate, Turn, Value, World, assert_contains, assert_lacks, json};

#[test]
fn list_and_status_describe_runs_oldest_first() {
    let world = World::start();
    let first = world.job().flag("--title", "First").runtime(json!({"size": "large"})).run().succeeded();
    let second = world.job().flag("--title", "Second").setup("false").run();
    assert!(!second.output.status.success());

    let runs = world.client.list();

    assert_eq!(runs.iter().map(|run| &run["runId"]).collect::<Vec<_>>(), [&first.id, &second.id]);
    assert_eq!((&runs[0]["title"], &runs[0]["size"]), (&json!("First"), &json!("large")));
    assert_eq!(runs[0]["source"]["revision"], world.repository.head());
    assert_eq!([&runs[0]["status"], &runs[1]["status"]], [&first.status, &second.status]);
    assert_eq!(world.client.lines(&["status", &second.id]), [runs[1].clone()]);
}

#[test]
fn watch_reports_each_change_alike_live_and_replayed_from_any_cursor() {
    let world = World::start();
    let run = world.job().graph(sequence(vec![step("first"), step("second")])).run().succeeded();
    let changes = |events: &[Value]| -> Vec<_> {
        let events = events.iter().filter(|event| event.get("status").is_some());
        events.map(|event| (event["cursor"].clone(), event["status"].clone())).collect()
    };

    let live = changes(&run.output.lines());

    let running = live.iter().filter(|(_, status)| status["phase"] == "running");
    let active: Vec<_> = running.map(|(_, status)| status["activeExecutions"][0]["node"].as_str()).collect();
    assert_eq!(active, [None, Some("first"), None, Some("second"), None]);
    for (position, (cursor, _)) in live.iter().enumerate() {
        let mut watch = world.subscribe("run/watch", json!({"runId": run.id, "fromCursor": cursor}));
        assert_eq!(changes(&watch.events().collect::<Vec<_>>()), live[position + 1..]);
    }
}

#[test]
fn logs_can_be_limited_to_one_execution() {
    let world = World::with_agent(|call| Turn::agree().after_running(format!("echo from {}", call.model())));
    let job = world.job().graph(sequence(vec![step("first"), step("second")])).plan(json!({}));
    let run = job.startup("echo from startup").run().succeeded();
    let execution = run.execution_of("second");

    let events = world.client.lines(&["logs", &run.id, "--execution", &execution]);

    let mut of_execution = run.log_events();
    of_execution.retain(|event| event["execution"] == execution);
    let messages = |events: &[Value]| events.iter().map(message_of).collect::<Vec<_>>().join("\n");
    assert_eq!(messages(&events), messages(&of_execution));
    assert_contains(&messages(&events), "from second");
    assert_lacks(&messages(&events), "from first");
    assert_lacks(&messages(&events), "from startup");
}

#[test]
fn attach_shows_an_execution_live_until_it_settles() {
    let (speak, finish) = (Gate::closed(), Gate::closed());
    let pauses = (speak.to_string(), finish.to_string());
    let world = World::with_agent(move |call| {
        let [start, talk, end] =
            [opening(call), vec![message(call, "thinking\taloud")], closing(call, "{\"response\":null}", 1)];
        Turn::script(format!("{}{}\n{}{}\n{}", print(&start), pauses.0, print(&talk), pauses.1, print(&end)))
    });
    let run = world.job().start();
    speak.wait_for_arrivals(1);
    let execution = run.status()["activeExecutions"][0]["execution"].as_str().unwrap().to_owned();

    let mut attached = world.client.start(&["attach", &run.id, &execution]);
    wait_until("attach to begin", || attached.stdout().contains("working"));
    speak.open();
    wait_until("the agent's words", || attached.stdout().contains("aloud"));
    finish.open();

    let events = attached.finish().succeeded().lines();
    assert_eq!(events[0]["event"]["type"], "working");
    assert_eq!(events.last().unwrap()["event"]["type"], "settled");
    run.wait().succeeded();
    assert_contains(&world.client.call(&["attach", &run.id, &execution]).error_output(), "GONE");
}

#[test]
fn one_socket_carries_several_subscriptions_and_a_cancelled_one_falls_silent() {
    let (world, gate) = (World::start(), Gate::closed());
    let run = world.job().startup(&gate).start();
    gate.wait_for_arrivals(1);
    let params = json!({"runId": run.id, "fromCursor": world.client.lines(&["status", &run.id])[0]["atCursor"]});
    let mut rpc = world.rpc();

    let cancelled = rpc.call("run/watch", params.clone()).unwrap()["subscriptionId"].take();
    let kept = rpc.call("run/watch", params).unwrap()["subscriptionId"].take();
    for id in [&cancelled, &json!("unknown")] {
        rpc.send(json!({"jsonrpc": "2.0", "method": "subscription/cancel", "params": {"subscriptionId": id}}));
    }
    rpc.call("run/list", json!({})).unwrap();
    gate.open();

    let events: Vec<_> = rpc.events().collect();
    assert_ne!(cancelled, kept);
    assert!(events.iter().all(|event| event["subscriptionId"] == kept), "{events:?}");
    assert_eq!(events.last().unwrap()["status"]["phase"], "finished");
    rpc.call("run/list", json!({})).unwrap();
}

#[test]
fn a_callers_mistake_is_explained_and_is_never_an_internal_error() {
    let world = World::start();
    let run = world.job().run().succeeded();
    let (id, unknown) = (&run.id, Uuid::now_v7().to_string());
    let mut rpc = world.rpc();

    for (method, params) in [
        ("run/status", json!({"runId": unknown})),
        ("run/force", json!({"runId": unknown})),
        ("run/watch", json!({"runId": unknown})),
        ("run/logs", json!({"runId": unknown})),
        ("run/attach", json!({"runId": unknown, "execution": run.execution_of("worker")})),
        ("run/logs", json!({"runId": id, "execution": "nothing"})),
        ("run/attach", json!({"runId": id, "execution": "nothing"})),
    ] {
        let error = rpc.call(method, params).unwrap_err();
        assert_eq!(
            (&error["code"], &error["data"]["code"]),
            (&json!(-32000), &json!("NOT_FOUND")),
            "{method}: {error}"
        );
    }
    for (method, params, named) in [
        ("run/status", json!({}), "runid"),
        ("run/status", json!({"runId": 7}), "runid"),
        ("run/status", json!({"runId": id, "surprise": 1}), "surprise"),
        ("run/attach", json!({"runId": id}), "execution"),
        ("run/watch", json!({"runId": id, "fromCursor": "junk"}), "cursor"),
        ("run/logs", json!({"runId": id, "fromCursor": "v2:99999"}), "cursor"),
        ("run/logs", json!({"runId": id, "fromCursor": "v2:18446744073709551615"}), "cursor"),
    ] {
        let error = rpc.call(method, params).unwrap_err();
        assert!(error["code"] == -32602 || error["code"] == -32000, "{method}: {error}");
        assert_contains(&error["message"].as_str().unwrap().to_lowercase(), named);
    }
    assert_eq!(rpc.call("run/rewind", json!({})).unwrap_err()["code"], -32601);
    for mistyped in [&unknown, "12345"] {
        assert_lacks(&world.client.call(&["logs", mistyped]).error_output().to_lowercase(), "internal");
    }
}

#[test]
fn a_message_that_is_no_request_gets_an_error_and_the_socket_lives_on() {
    let world = World::start();
    let mut rpc = world.rpc();

    for (text, code) in [
        ("{", -32700),
        (&"[".repeat(100_000), -32700),
        ("[]", -32600),
        (r#"{"jsonrpc": "1.0", "id": 1, "method": "run/list", "params": {}}"#, -32600),
        (r#"{"jsonrpc": "2.0", "id": 1.5, "method": "run/list", "params": {}}"#, -32600),
        (r#"{"jsonrpc": "2.0", "id": 1, "method": "run/status", "params": []}"#, -32602),
    ] {
        rpc.send(text);
        assert_eq!(rpc.receive()["error"]["code"], code, "{text:.80}");
    }
    assert_eq!(rpc.call("run/list", json!({})), Ok(json!({"runs": []})));
}

#[test]
fn an_oversized_message_ends_its_socket_only() {
    let world = World::start();
    let mut rpc = world.rpc();

    // The server may hang up while this is still being sent.
    let _ = rpc.socket.send(Message::text(" ".repeat(8 << 20)));

    match rpc.socket.read() {
        Err(tungstenite::Error::Io(error)) => assert_ne!(error.kind(), std::io::ErrorKind::WouldBlock),
        ending => assert!(matches!(ending, Ok(Message::Close(_)) | Err(_)), "{ending:?}"),
    }
    assert_eq!(world.client.list().len(), 0);
}

#[test]
fn the_client_can_list_more_than_fits_in_one_frame() {
    let world = World::start();
    let text = testkit::graph::record(&[("text", json!({"kind": "string"}), true)]);
    let graph = json!({
        "profile": "openengine.graph.full/v1", "initialInput": text,
        "policy": {"policy": "policy.native-v2@1", "default": "deny"},
        "root": {"kind": "seq", "name": "run", "state": text, "promotedStatePaths": [], "children": [{
            "kind": "succeed", "name": "done", "output": text,
            "bindings": [{"target": ["text"], "value": {"source": "state", "path": ["text"]}}],
        }]},
    });
    let job = world.job().graph(graph).input(json!({"text": "é".repeat(1_500_000)}));
    for _ in 0..6 {
        let mut request = job.request();
        request["connections"] = json!({});
        world.client.run_with_id(&world.api().submit(&request).accepted()).wait().succeeded();
    }

    assert_eq!(world.client.list().len(), 6);
}
