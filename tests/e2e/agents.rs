//! Prompts, answers and corrections, and CLIs that misbehave.

use std::sync::atomic::{AtomicUsize, Ordering};

use testkit::agent::{Call, INPUT_TOKENS, OUTPUT_TOKENS, closing, message, opening, print};
use testkit::graph::{patched, record, sequence, step};
use testkit::job::OPENAI_KEY;
use testkit::wait::wait_until;
use testkit::{Gate, Turn, Value, World, assert_contains, assert_lacks, json, quoted};

const HARNESSES: [&str; 2] = ["codex", "claude"];
const VALID: &str = r#"{"response":null}"#;

#[test]
fn an_invalid_answer_is_corrected_in_the_same_session_and_counted_once() {
    for harness in HARNESSES {
        let world = World::with_agent(|call| match call.input() {
            Some(_) => Turn::text("```json\n{\"response\":null}\n```"),
            None => Turn::agree(),
        });

        let run = world.job().harness(harness).run().succeeded();

        let [first, correction] = &world.agent.calls()[..] else { panic!("expected one correction") };
        assert!(!first.is_resumed && correction.is_resumed);
        assert_eq!((&first.session, &first.env["HOME"]), (&correction.session, &correction.env["HOME"]));
        let usage = run.token_usage();
        assert_eq!([&usage["inputTokens"], &usage["outputTokens"]], [2 * INPUT_TOKENS, 2 * OUTPUT_TOKENS]);
        assert_eq!(usage["complete"], true);
    }
}

#[test]
fn after_two_corrections_the_answer_is_malformed_and_the_bad_field_is_named() {
    let world = World::with_agent(|_| Turn::answer(json!({"amount": "many"})));
    let counter = patched(step("counter"), &json!({"output": record(&[("amount", json!({"kind": "integer"}), true)])}));

    let run = world.job().graph(sequence(vec![counter])).run().failed_with("malformed");

    assert_eq!(world.agent.calls().len(), 3);
    assert_contains(&world.agent.calls()[1].prompt, "amount");
    assert_contains(run.cause(), "amount");
}

#[test]
fn a_provider_failure_is_continued_once_in_the_same_session() {
    let world = World::with_agent(|call| match call.is_resumed {
        false => Turn::events(&[opening(call), vec![turn_failed("stream disconnected")]].concat()),
        true => Turn::agree(),
    });

    let run = world.job().run().succeeded();

    let [failed, continued] = &world.agent.calls()[..] else { panic!("expected two turns") };
    assert_eq!(failed.session, continued.session);
    assert_eq!(run.token_usage()["complete"], false, "the failed turn gave no counts");
}

#[test]
fn a_kept_session_survives_a_malformed_answer_but_not_a_crash() {
    let visits = AtomicUsize::new(0);
    let world = World::with_agent(move |call| {
        visits.fetch_add(usize::from(call.input().is_some()), Ordering::SeqCst);
        match (call.model(), visits.load(Ordering::SeqCst)) {
            ("kept", 1) => Turn::text("nonsense"),
            ("kept", 2) => Turn::events(&opening(call)).and_then("exit 1"),
            _ => Turn::agree(),
        }
    });
    let thrice = json!({
        "kind": "loop", "name": "thrice", "state": record(&[]), "promotedStatePaths": [],
        "body": step("kept"), "maxIterations": 3,
    });
    let job = world.job().graph(sequence(vec![thrice, step("last")]));

    job.plan(json!({"nodes": {"kept": {"sessionScope": "node_instance"}}})).run().succeeded();

    let executions = world.agent.calls().into_iter().filter(|call| call.input().is_some());
    assert_eq!(executions.map(|call| call.is_resumed).collect::<Vec<_>>(), [false, true, false, false]);
}

#[test]
fn an_answer_past_the_size_limit_fails_the_run_and_the_limit_is_stated() {
    let answer = json!({"result": {"inner": {"name": "x".repeat(5 << 20)}}});
    let world = World::with_agent(move |_| Turn::answer(answer.clone()));

    let run = world.job().harness("claude").graph(graph_with_optional_fields()).run();

    assert!(["4 MiB", "4194304"].iter().any(|limit| run.cause().contains(limit)), "{}", run.cause());
}

#[test]
fn a_huge_prompt_arrives_whole_at_a_cli_that_first_writes_a_lot() {
    let task = format!("--help \0 {} the end", "é".repeat(150_000));
    let chatter = "for stream in 1 2; do yes 'warming up' | head -c 1000000 >&$stream; echo >&$stream; done";
    for harness in HARNESSES {
        let world = World::start();
        let job = world.job().harness(harness).input(json!({"task": task}));

        job.variable("BEFORE_READING_THE_PROMPT", chatter).run().succeeded();

        assert!(world.agent.only_call().input() == Some(json!({"task": task})), "the prompt was altered");
    }
}

#[test]
fn a_cli_that_answers_and_lingers_is_ended_and_its_answer_taken() {
    let world = World::with_agent(|_| Turn::agree().and_then("sleep 999"));

    for run in HARNESSES.map(|harness| world.job().harness(harness).start()) {
        world.assert_no_process_of(&run.wait().succeeded());
    }
    assert_eq!(world.agent.calls().len(), 2);
}

#[test]
fn a_silent_cli_is_cut_off_only_by_its_nodes_deadline() {
    let gate = Gate::closed();
    let silence = gate.to_string();
    let world = World::with_agent(move |_| Turn::agree().after_running(&silence));
    let without_timeout = world.job().start();
    gate.wait_for_arrivals(1);

    let hurried = patched(step("hurried"), &json!({"timeoutMs": 1500}));
    let hurried = world.job().graph(sequence(vec![hurried])).run().failed_with("timeout");

    assert_contains(hurried.cause(), "hurried");
    world.assert_no_process_of(&hurried);
    assert_eq!(without_timeout.phase(), "running");
    gate.open();
    without_timeout.wait().succeeded();
}

#[test]
fn claudes_error_result_fails_the_node_though_it_says_success_and_exits_0() {
    let world = World::with_agent(|call| {
        let words = format!("Usage limit reached for {}", call.env["ANTHROPIC_API_KEY"]);
        let result = patched(closing(call, &words, 1).remove(0), &json!({"is_error": true}));
        Turn::events(&[opening(call), vec![result]].concat())
    });

    let run = world.job().harness("claude").run().failed_with("worker_failed");

    assert_contains(run.cause(), "Usage limit reached for [REDACTED]");
}

#[test]
fn codexs_failed_turn_is_reported_even_after_megabytes_of_events() {
    let world = World::with_agent(|call| {
        let chatter = quoted(&message(call, &"chatter ".repeat(500)).to_string());
        let failure = print(&[turn_failed(&format!("Quota exceeded for {OPENAI_KEY}"))]);
        Turn::script(format!("{}yes {chatter} | head -n 600\n{failure}", print(&opening(call))))
    });

    let run = world.job().run().failed_with("worker_failed");

    assert_contains(run.cause(), "Quota exceeded for [REDACTED]");
    assert_lacks(&(run.log() + &world.server.log()), OPENAI_KEY);
}

#[test]
fn a_cli_that_ends_without_an_answer_fails_the_node() {
    let world = World::with_agent(|call| match call.model() {
        "mute" => Turn::script("exit 0"),
        _ => Turn::script("echo 'cannot load libfoo.so' >&2; exit 127"),
    });
    for harness in HARNESSES {
        let run_of = |node| world.job().harness(harness).graph(sequence(vec![step(node)])).plan(json!({})).run();

        assert_contains(run_of("mute").failed_with("crash").cause(), "mute");
        let broken = run_of("broken").failed_with("crash");
        assert_contains(broken.cause(), "cannot load libfoo.so");
        assert_contains(broken.cause(), "127");
    }
}

#[test]
fn noise_before_a_valid_answer_is_not_a_failure() {
    for harness in HARNESSES {
        let world = World::with_agent(|call| {
            let noise =
                [json!({"type": "error", "message": "Reconnecting... 2/5"}), json!({"type": "novel"}), json!([])];
            let [start, noise, end] = [&opening(call), &noise[..], &closing(call, VALID, 1)].map(print);
            Turn::script(format!("{start}{noise}echo 'not JSON'; echo; echo 'ERROR: oh no' >&2\n{end}"))
        });

        world.job().harness(harness).run().succeeded();

        assert_eq!(world.agent.calls().len(), 1);
    }
}

#[test]
fn invalid_unicode_costs_a_character_and_never_an_event() {
    for harness in HARNESSES {
        let world = World::with_agent(|call| {
            let answer = json!({"response": {"result": {"inner": {"name": "BYTE, SURROGATE"}}}}).to_string();
            let talk = vec![message(call, "one BYTE here"), message(call, "one SURROGATE here")];
            let events = print(&[opening(call), talk, closing(call, &answer, 1)].concat());
            Turn::script(events.replace("BYTE", r"'$'\xff''").replace("SURROGATE", r"\ud83d"))
        });

        let run = world.job().harness(harness).graph(graph_with_optional_fields()).run().succeeded();

        assert_eq!(run.log().matches("one \u{fffd} here").count(), 2, "{}", run.log());
        assert_eq!(run.result()["output"]["result"]["inner"]["name"], "\u{fffd}, \u{fffd}");
        assert_eq!(world.agent.calls().len(), 1);
    }
}

#[test]
fn codex_gets_a_strict_schema_and_its_nulls_mean_absent() {
    let answer = json!({"result": {"note": null, "inner": {"name": "a", "tag": null}}});
    let world = World::with_agent(move |_| Turn::answer(answer.clone()));

    let run = world.job().graph(graph_with_optional_fields()).run().succeeded();

    assert_eq!(run.result()["output"], json!({"result": {"inner": {"name": "a"}}}));
    let call = world.agent.only_call();
    let (result, inner) = nested_schemas(&call);
    for (object, fields) in [(&call.schema, 1), (result, 2), (inner, 2)] {
        assert_eq!(object["additionalProperties"], false);
        assert_eq!(object["required"].as_array().unwrap().len(), fields, "{object}");
    }
    assert_eq!(inner["properties"]["tag"], json!({"anyOf": [{"type": "string"}, {"type": "null"}]}));
}

#[test]
fn claude_gets_a_plain_schema_and_its_answer_is_checked_all_the_same() {
    let world = World::with_agent(|call| match call.input() {
        Some(_) => Turn::answer(json!({"result": {"inner": {"name": "a", "surplus": 1}}})),
        None => Turn::answer(json!({"result": {"note": "n", "inner": {"name": "a"}}})),
    });

    let run = world.job().harness("claude").graph(graph_with_optional_fields()).run().succeeded();

    assert_eq!(run.result()["output"], json!({"result": {"note": "n", "inner": {"name": "a"}}}));
    let [first, correction] = &world.agent.calls()[..] else { panic!("expected one correction") };
    assert_contains(&correction.prompt, "surplus");
    let (result, inner) = nested_schemas(first);
    assert_eq!([&result["required"], &inner["required"]], [&json!(["inner"]), &json!(["name"])]);
    assert_eq!(first.schema.get("$schema"), None);
}

fn turn_failed(words: &str) -> Value {
    json!({"type": "turn.failed", "error": {"message": words}})
}

/// One step, whose answer `{result: {note?, inner: {name, tag?}}}` becomes the run's output.
fn graph_with_optional_fields() -> Value {
    let text = || json!({"kind": "string"});
    let inner = record(&[("name", text(), true), ("tag", text(), false)]);
    let state = record(&[("result", record(&[("note", text(), false), ("inner", inner, true)]), true)]);
    let write = json!({"target": ["result"], "value": {"node": "writer", "channel": "out", "path": ["result"]}});
    let read = json!({"target": ["result"], "value": {"source": "state", "path": ["result"]}});

    let mut graph = sequence(vec![patched(step("writer"), &json!({"output": state, "writeBindings": [write]}))]);
    graph["root"]["state"] = state.clone();
    let outcome = &mut graph["root"]["children"][1];
    *outcome = patched(outcome.take(), &json!({"state": state, "otherwise": {"output": state, "bindings": [read]}}));
    graph
}

fn nested_schemas(call: &Call) -> (&Value, &Value) {
    let result = &call.schema["properties"]["response"]["properties"]["result"];
    (result, &result["properties"]["inner"])
}

#[test]
fn a_turn_that_never_opened_its_session_gets_its_prompt_again() {
    let turns = AtomicUsize::new(0);
    let world = World::with_agent(move |_| match turns.fetch_add(1, Ordering::SeqCst) {
        0 => Turn::text("no JSON"),
        1 => Turn::script("echo cannot open the session >&2; exit 1"),
        _ => Turn::agree(),
    });

    let run = world.job().run().succeeded();

    let calls = world.agent.calls();
    assert_contains(&calls[1].prompt, "no JSON");
    assert_eq!(calls[2].prompt, calls[1].prompt);
    assert_contains(&run.log(), "[stderr] cannot open the session");
}

#[test]
fn an_answer_given_in_time_counts_though_the_program_outlives_the_deadline() {
    let world = World::with_agent(|_| Turn::agree().and_then("sleep 999"));
    let mut node = step("work");
    node["timeoutMs"] = json!(4500);

    world.job().graph(sequence(vec![node])).run().succeeded();
}

#[test]
fn the_cause_is_the_failure_that_was_not_made_good() {
    let (gate, turns) = (Gate::closed(), AtomicUsize::new(0));
    let wait = gate.to_string();
    let world = World::with_agent(move |call| match call.model() {
        "acceptance" => Turn::script("echo out of credit >&2; exit 1"),
        "code" if turns.fetch_add(1, Ordering::SeqCst) < 2 => {
            Turn::script(format!("{wait}; echo a hiccup >&2; exit 1"))
        }
        _ => Turn::agree(),
    });
    let run = world.job().template("software-change --delivery none").plan(json!({})).start();
    wait_until("the other reviewer to fail for good", || {
        let active = run.status()["activeExecutions"].to_string();
        active.contains("code") && !active.contains("acceptance")
    });
    gate.open();

    assert_contains(run.wait().cause(), "out of credit");
}
