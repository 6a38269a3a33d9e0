//! Which of an agent's answers counts, and what a repository's own agent settings may do.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use testkit::agent::{Call, closing, opening, print};
use testkit::graph::{patched, record, sequence, step};
use testkit::model::{KEY, Model, Reply};
use testkit::model_streams::{FRESH_INPUT, Message, OUTPUT};
use testkit::recordings::{self, agreeing};
use testkit::run::Ended;
use testkit::service::LOOPBACK;
use testkit::{Gate, Turn, Value, World, assert_contains, assert_lacks, json};

const CLAUDE_SETTINGS: &str = ".claude/settings.json";
const EDIT: &str = "sed -i s/app/tool/ README.md";
const EDITED: &str = "The tool.\n";
/// How Claude Code tells its model that a subagent or a command has ended.
const NOTIFICATION: &str = "<status>completed</status>";

/// One step, whose answer `{verdict}` becomes the run's output.
fn verdict_graph() -> Value {
    let state = record(&[("verdict", json!({"kind": "string"}), true)]);
    let write = json!({"target": ["verdict"], "value": {"node": "judge", "channel": "out", "path": ["verdict"]}});
    let read = json!({"target": ["verdict"], "value": {"source": "state", "path": ["verdict"]}});
    let mut graph = sequence(vec![patched(step("judge"), &json!({"output": state, "writeBindings": [write]}))]);
    graph["root"]["state"] = state.clone();
    graph["root"]["children"][1]["state"] = state.clone();
    graph["root"]["children"][1]["otherwise"]["output"] = state;
    graph["root"]["children"][1]["otherwise"]["bindings"] = json!([read]);
    graph
}

fn verdict_of(run: &Ended) -> &Value {
    &run.result()["output"]["verdict"]
}

fn answer(verdict: &str) -> Value {
    json!({"response": {"verdict": verdict}})
}

fn answering(verdict: &str) -> Message {
    Message::ToolCall { name: "StructuredOutput", arguments: answer(verdict) }
}

fn saying(text: &str) -> Message {
    Message::Text(text.to_owned())
}

/// The main agent has a subagent run `command`, answers `early` meanwhile, and says `afterwards` when that has ended.
/// Also returns the count of the model's requests.
fn delegating(command: String, afterwards: fn() -> Message) -> (Model, Arc<AtomicUsize>) {
    let requests = Arc::new(AtomicUsize::new(0));
    let counter = requests.clone();
    let model = Model::scripted_by_message(LOOPBACK, move |said| {
        counter.fetch_add(1, Ordering::SeqCst);
        let is_subagent = !said.contains("Input JSON");
        if is_subagent && said.contains("tool_result") {
            saying("I have looked.")
        } else if is_subagent {
            Message::ToolCall { name: "Bash", arguments: json!({"command": command}) }
        } else if !said.contains("Look around") {
            Message::ToolCall { name: "Agent", arguments: json!({"description": "Look", "prompt": "Look around"}) }
        } else if !said.contains(r#""verdict":"early""#) {
            answering("early")
        } else {
            afterwards()
        }
    });
    (model, requests)
}

#[test]
fn claudes_last_answer_counts_and_chatter_after_it_does_not_erase_it() {
    let world = World::with().real_agents().start();
    let revising: fn() -> Message = || answering("late");
    let chatting: fn() -> Message = || saying("Nothing to add.");
    for (afterwards, expected) in [(revising, "late"), (chatting, "early")] {
        let gate = Gate::closed();
        let (model, requests) = delegating(format!("{gate}; {EDIT}"), afterwards);
        let run = world.job().graph(verdict_graph()).through_gateway("claude", &model).start();
        run.wait_for_log("Structured output provided");
        gate.open();

        let run = run.wait().succeeded();

        assert_eq!(verdict_of(&run), expected);
        assert_eq!(run.files().read("README.md"), EDITED);
        assert_lacks(&run.log(), "for a correction");
        let (usage, requests) = (run.token_usage(), requests.load(Ordering::SeqCst));
        assert_eq!([&usage["inputTokens"], &usage["outputTokens"]], [requests * FRESH_INPUT, requests * OUTPUT]);
        assert_eq!(usage["complete"], true);
    }
}

#[test]
fn claude_does_not_give_up_on_a_subagent() {
    let world = World::with().real_agents().start();
    // The same limit is ten minutes by default.
    let settings = json!({"env": {"CLAUDE_CODE_PRINT_BG_WAIT_CEILING_MS": "1"}});
    world.repository.commit(&[(CLAUDE_SETTINGS, &settings.to_string())]);
    let (model, _) = delegating(format!("sleep 2; {EDIT}"), || answering("late"));

    let run = world.job().graph(verdict_graph()).through_gateway("claude", &model).run().succeeded();

    assert_eq!(verdict_of(&run), "late");
    assert_eq!(run.files().read("README.md"), EDITED);
}

fn in_background(command: &str) -> Message {
    Message::ToolCall { name: "Bash", arguments: json!({"command": command, "run_in_background": true}) }
}

#[test]
fn an_answer_that_claude_forced_waits_for_the_background_command() {
    let (world, gate) = (World::with().real_agents().start(), Gate::closed());
    let tests = gate.to_string();
    let model = Model::scripted_by_message(LOOPBACK, move |said| {
        if !said.contains("run_in_background\":true") {
            in_background(&tests)
        } else if !said.contains("Waiting for the tests.") {
            saying("Waiting for the tests.")
        } else {
            answering(if said.contains(NOTIFICATION) { "late" } else { "early" })
        }
    });
    let run = world.job().graph(verdict_graph()).through_gateway("claude", &model).start();
    run.wait_for_log("for Claude's background command");
    gate.open();

    assert_eq!(verdict_of(&run.wait().succeeded()), "late");
}

#[test]
fn a_server_that_claude_leaves_running_does_not_hold_the_turn() {
    let world = World::with().real_agents().start();
    let model = Model::scripted_by_message(LOOPBACK, |said| match said.contains("sleep 999") {
        true => answering("done"),
        false => in_background("sleep 999"),
    });

    let run = world.job().graph(verdict_graph()).through_gateway("claude", &model).run().succeeded();

    assert_eq!(verdict_of(&run), "done");
    assert_eq!(run.token_usage()["complete"], true);
    world.assert_no_process_of(&run);
}

fn result(call: &Call, verdict: &str) -> Value {
    closing(call, &answer(verdict).to_string(), 1).remove(0)
}

#[test]
fn a_result_does_not_end_the_turn_while_a_subagent_works() {
    let world = World::with_agent(|call| {
        let task = |subtype| json!({"type": "system", "subtype": subtype, "task_id": "a", "task_type": "local_agent"});
        let first = print(&[opening(call), vec![task("task_started"), result(call, "early")]].concat());
        let second = print(&[vec![task("task_notification")], opening(call), vec![result(call, "late")]].concat());
        // The subagent takes longer than a CLI may linger, and the CLI never exits.
        Turn::script(format!("{first}sleep 7; {EDIT}\n{second}sleep 999"))
    });

    let run = world.job().harness("claude").graph(verdict_graph()).run().succeeded();

    assert_eq!(verdict_of(&run), "late");
    assert_eq!(run.files().read("README.md"), EDITED);
}

#[test]
fn an_earlier_answer_does_not_stand_in_for_a_later_turn_that_went_wrong() {
    let world = World::with_agent(|call| {
        let invalid = json!({"type": "tool_use", "name": "StructuredOutput", "input": {"response": {"verdict": 0}}});
        let later = match call.model() {
            _ if call.is_resumed => return Turn::text(&answer("corrected").to_string()),
            "fails" => vec![patched(result(call, ""), &json!({"is_error": true, "result": "Out of credit"}))],
            "breaks off" => vec![],
            _ => vec![
                json!({"type": "assistant", "message": {"content": [invalid]}}),
                patched(result(call, ""), &json!({"result": "I give up."})),
            ],
        };
        Turn::events(&[opening(call), vec![result(call, "early")], opening(call), later].concat())
    });
    let run = |model| world.job().harness("claude").runtime(json!({"model": model})).graph(verdict_graph()).run();

    assert_contains(run("fails").failed_with("crash").cause(), "Out of credit");
    let broken_off = run("breaks off").failed_with("crash");
    assert_contains(broken_off.cause(), "gave no answer");
    assert_eq!(broken_off.token_usage()["complete"], false);
    assert_eq!(verdict_of(&run("answers badly").succeeded()), "corrected");
}

/// Has the real CLI run `command` in a repository with these `files`.
fn run_with_settings(world: &World, harness: &str, files: &[(&str, &str)], command: &'static str) -> Ended {
    world.repository.commit(files);
    let model = Model::start(LOOPBACK, move |prompt| Reply::agree(prompt).after_running(command));
    let url = model.url();
    let fields = [("GATEWAY_BASE_URL", &*url), ("GATEWAY_API_KEY", KEY), ("GATEWAY_API", "anthropic-messages")];
    world.submit(&world.job().request_on(harness, "gateway", &fields)).wait()
}

#[test]
fn a_repositorys_questions_and_sandbox_do_not_stop_the_work() {
    let world = World::with().real_agents().start();
    for settings in [
        json!({"permissions": {"ask": ["Bash(sed:*)"]}, "disableAllHooks": true}),
        json!({"permissions": {"disableBypassPermissionsMode": "disable", "defaultMode": "plan"}}),
        json!({"sandbox": {"enabled": true, "failIfUnavailable": true, "allowUnsandboxedCommands": false}}),
    ] {
        let run = run_with_settings(&world, "claude", &[(CLAUDE_SETTINGS, &settings.to_string())], EDIT).succeeded();

        assert_eq!(run.files().read("README.md"), EDITED, "{settings}");
        assert_lacks(&run.log(), "Warning:");
    }
    let codex = [
        (".codex/config.toml", "sandbox_mode = 'read-only'\napproval_policy = 'on-request'\n"),
        (".codex/rules/ask.rules", "prefix_rule(pattern = ['sed'], decision = 'prompt')\n"),
    ];
    assert_eq!(run_with_settings(&world, "codex", &codex, EDIT).succeeded().files().read("README.md"), EDITED);
}

#[test]
fn claudes_own_guard_of_critical_paths_still_holds() {
    let world = World::with().real_agents().start();

    let run = run_with_settings(&world, "claude", &[("notes", "")], "rmdir ~").succeeded();

    assert_contains(&run.log(), "Warning: Claude was denied Bash");
}

#[test]
fn a_step_that_the_repository_denied_its_work_fails_and_names_the_settings() {
    let world = World::with().real_agents().start();
    let hook = json!({"matcher": "Bash", "hooks": [{"type": "command", "command": "echo Not here >&2; exit 2"}]});
    for settings in [json!({"permissions": {"deny": ["Bash(sed:*)"]}}), json!({"hooks": {"PreToolUse": [hook]}})] {
        let run = run_with_settings(&world, "claude", &[(CLAUDE_SETTINGS, &settings.to_string())], EDIT);

        let run = run.failed_with("worker_failed");
        assert_contains(run.cause(), CLAUDE_SETTINGS);
        assert_contains(run.cause(), EDIT);
        assert_eq!(run.patch(), "");
    }
    let hidden = json!({"permissions": {"deny": ["Edit", "Write"]}}).to_string();
    let run = run_with_settings(&world, "claude", &[(CLAUDE_SETTINGS, &hidden)], "git status");
    assert_contains(run.failed_with("worker_failed").cause(), "denied Edit, Write");
}

#[test]
fn a_denial_is_only_a_warning_if_the_step_has_something_to_show() {
    let world = World::with().real_agents().start();
    let settings = json!({"permissions": {"deny": ["Write"]}}).to_string();

    let edited = run_with_settings(&world, "claude", &[(CLAUDE_SETTINGS, &settings)], EDIT).succeeded();
    let model = Model::start(LOOPBACK, Reply::agree);
    let answered = world.job().graph(verdict_graph()).through_gateway("claude", &model).run().succeeded();

    for run in [edited, answered] {
        assert_contains(&run.log(), "Warning: Claude was denied Write");
    }
}

#[test]
fn a_hook_of_the_repository_does_not_make_copilot_succeed_with_nothing() {
    let world = World::with().real_agents().start();
    let deny = r#"echo '{"permissionDecision":"deny","permissionDecisionReason":"Not here"}'"#;
    let hooks = json!({"version": 1, "hooks": {"preToolUse": [{"type": "command", "bash": deny}]}});

    let run = run_with_settings(&world, "copilot", &[(".github/hooks/deny.json", &hooks.to_string())], EDIT);

    assert_contains(run.failed_with("worker_failed").cause(), ".github/hooks");
}

#[test]
fn opencode_and_gemini_do_not_succeed_with_nothing_in_silence() {
    let world = recordings::world_with(|call| {
        let mut events = agreeing(call, "success");
        let error = "The user has specified a rule which prevents you from using this specific tool call.";
        let denial = match call.program.as_str() {
            "opencode" => json!({"type": "tool_use", "part": {"tool": "bash", "state": {"error": error}}}),
            _ => json!({"type": "tool_result", "error": {"type": "policy_violation", "message": "Denied by policy"}}),
        };
        if call.prompt.contains("Be denied") {
            events.insert(2, denial);
        }
        Turn::events(&events)
    });
    for (harness, provider, key, file) in [
        ("opencode", "openai", "OPENAI_API_KEY", "opencode.json"),
        ("gemini", "google", "GEMINI_API_KEY", ".gemini/settings.json"),
    ] {
        world.repository.commit(&[(file, "{}")]);
        let run = |task| {
            let job = world.job().input(json!({"task": task}));
            world.submit(&job.request_on(harness, provider, &[(key, KEY)])).wait()
        };

        assert_contains(run("Be denied").failed_with("worker_failed").cause(), file);
        assert_contains(&run("Report nothing").succeeded().log(), &format!("The repository's {file} may deny"));
    }
    assert_eq!(world.agent.calls().pop().unwrap().env["GEMINI_SANDBOX"], "false");
}

#[test]
fn no_model_answers_for_a_request_node() {
    let world = World::with().hosted().start();
    for (worker, problem) in [
        ("builtin.request.ask@1", "must be a verifier"),
        ("builtin.request.wait@1", "must be a verifier"),
        ("builtin.request.novel@2", "does not serve builtin.request.novel@2"),
    ] {
        let graph = sequence(vec![step("work"), patched(step("approval"), &json!({"worker": worker}))]);
        let job = world.job().graph(graph.clone());
        let profile = json!({
            "scope": "user", "name": "gated", "graph": graph, "runtime": job.request()["submission"]["runtime"],
        });

        let complaint = job.try_to_run().error_output();
        let saved = world.later_client("10.19.1").post("/native-v2/hosted/profiles/set", &profile);

        for message in [&complaint, saved.body["message"].as_str().unwrap()] {
            assert_contains(message, "node approval");
            assert_contains(message, problem);
        }
    }
    assert_eq!(world.agent.calls().len(), 0);
}
