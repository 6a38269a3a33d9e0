//! Copilot, Pi, OpenCode and Gemini CLI. Copilot is the real one; so is each of the others that is on `PATH`.

use std::env;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};

use testkit::agent::{Call, print};
use testkit::api::Api;
use testkit::graph::{group, sequence, step};
use testkit::machine::{SYSTEM_PATH, files_containing};
use testkit::model::{KEY, Model, Prompt, Reply, WRONG_KEY_MESSAGE};
use testkit::model_streams::{CACHE_READ, CACHE_WRITE, FRESH_INPUT, OUTPUT};
use testkit::recordings::{self, COMMAND, PROGRAMS, agreeing, answering, failing};
use testkit::run::Ended;
use testkit::service::LOOPBACK;
use testkit::{Gate, Turn, Value, World, assert_contains, assert_lacks, json};

const CHAT: &str = "I would rather chat.";

/// One CLI, whose model runs a command in each turn, and gives a valid answer only when corrected.
struct Subject {
    program: &'static str,
    world: World,
    model: Model,
    is_real: bool,
}

impl Subject {
    fn all() -> impl Iterator<Item = Self> {
        ["copilot"].into_iter().chain(PROGRAMS).map(Self::start)
    }

    fn start(program: &'static str) -> Self {
        let model = Model::start(LOOPBACK, |prompt| match prompt.text().contains("could not be used") {
            true => Reply::agree(prompt).after_running(COMMAND),
            false => Reply::prose(CHAT).after_running(COMMAND),
        });
        let (world, is_real) = match folder_of(program) {
            _ if program == "copilot" => (World::with().real_agents().start(), true),
            Some(folder) => {
                let folders = [folder].into_iter().chain(folder_of("node")).chain(env::split_paths(SYSTEM_PATH));
                (World::with().real_agents().flag("--run-path", env::join_paths(folders).unwrap()).start(), true)
            }
            None => (recordings::world_with(Self::play_back), false),
        };
        println!("{program} is {}", if is_real { "real" } else { "played back" });
        Self { program, world, model, is_real }
    }

    fn play_back(call: &Call) -> Turn {
        let proxy = Api(call.env["GATEWAY_BASE_URL"].trim_start_matches("http://").parse().unwrap());
        let answer = proxy.post("/v1/messages", json!({"model": "m"})).bearer(&call.env["GATEWAY_API_KEY"]).send();
        match call.input() {
            _ if answer.status == 401 => failing(call, "auth-failure"),
            Some(_) => Turn::events(&answering(call, "success", CHAT)),
            None => Turn::events(&agreeing(call, "resume")),
        }
    }

    fn run_with(&self, key: &str) -> Ended {
        let url = self.model.url();
        let fields = [("GATEWAY_BASE_URL", &*url), ("GATEWAY_API_KEY", key), ("GATEWAY_API", "anthropic-messages")];
        self.world.submit(&self.world.job().request_on(self.program, "gateway", &fields)).wait()
    }
}

fn folder_of(program: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH")?).find(|folder| folder.join(program).is_file())
}

#[test]
fn each_works_is_corrected_in_its_session_and_has_its_tokens_counted() {
    for subject @ Subject { program, .. } in Subject::all() {
        let run = subject.run_with(KEY).succeeded();

        if subject.is_real {
            let [first, correction] = &subject.model.prompts()[..] else { panic!("expected one correction") };
            assert!(correction.history.iter().any(|text| text.contains("Say hello")), "the session was lost");
            assert_contains(&first.output, "hello");
            assert_eq!(run.files().read("greeting.txt"), "hello\n");
        } else {
            let [first, correction] = &subject.world.agent.calls()[..] else { panic!("expected one correction") };
            assert_eq!((&first.session, &first.env["HOME"]), (&correction.session, &correction.env["HOME"]));
        }
        let log = run.log();
        for expected in [COMMAND, "tool completed: hello", CHAT] {
            assert_contains(&log, expected);
        }
        assert_lacks(&log, "printed:");
        assert_eq!(run.token_usage(), &usage_of(program, 4), "{program}");
        assert_eq!(files_containing(&subject.world.server.storage(), KEY), [""; 0]);
        subject.world.assert_no_process_of(&run);
    }
}

fn usage_of(program: &str, requests: usize) -> Value {
    let mut usage = json!({
        "inputTokens": requests * FRESH_INPUT, "outputTokens": requests * OUTPUT, "complete": true,
        "cacheReadInputTokens": requests * CACHE_READ, "cacheCreationInputTokens": requests * CACHE_WRITE,
    });
    if program == "copilot" {
        usage["inputTokens"] = json!(requests * (FRESH_INPUT + CACHE_READ + CACHE_WRITE));
    } else if program == "gemini" {
        usage["inputTokens"] = json!(requests * (FRESH_INPUT + CACHE_READ));
        usage.as_object_mut().unwrap().remove("cacheCreationInputTokens");
    }
    usage
}

#[test]
fn a_wrong_key_fails_each_at_once_whatever_its_exit_status() {
    for subject in Subject::all() {
        let run = subject.run_with("sk-made-up-and-wrong").failed_with("worker_failed");

        let words = match subject.program {
            "copilot" => "Authentication failed",
            _ if subject.is_real => WRONG_KEY_MESSAGE,
            _ => recordings::REFUSAL,
        };
        assert_contains(run.cause(), words);
        assert_lacks(&run.log(), "one more try");
        assert_lacks(&run.log(), "for a correction");
    }
}

#[test]
fn copilot_reaches_each_provider_that_can_be_moved_and_keeps_a_nodes_session() {
    let world = World::with().real_agents().start();
    for (provider, key, url, conversation) in [
        ("openai", "OPENAI_API_KEY", "OPENAI_BASE_URL", "input"),
        ("anthropic", "ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL", "messages"),
        ("bedrock", "AWS_BEARER_TOKEN_BEDROCK", "AWS_BEDROCK_BASE_URL", "input"),
    ] {
        let model = Model::start(LOOPBACK, Reply::agree);
        let options = json!({"systemMessage": {"mode": "append", "content": "Mind the gap."}});
        let binding = json!({"sessionScope": "node_instance", "effort": "high", "harnessConfig": {"options": options}});
        let twice = group("loop", "twice", json!({"body": step("kept"), "maxIterations": 2}));
        let job = world.job().graph(sequence(vec![twice, step("last")])).plan(json!({"nodes": {"kept": binding}}));
        let fields = [(key, KEY), (url, &model.url()), ("AWS_REGION", "eu-west-1")];

        world.submit(&job.request_on("copilot", provider, &fields)).wait().succeeded();

        let prompts = model.prompts();
        let tasks = |prompt: &Prompt| prompt.history.iter().filter(|text| text.contains("Input JSON:")).count();
        assert_eq!(Vec::from_iter(prompts.iter().map(tasks)), [1, 2, 1]);
        assert!(prompts[1].body[conversation].is_array(), "{provider} was asked through the wrong API");
        assert_contains(&prompts[1].body.to_string(), "Mind the gap.");
        if conversation == "input" {
            assert_eq!(prompts[1].body["reasoning"]["effort"], "high");
        }
    }
    assert_eq!(world.proxy.asked(), [""; 0], "without GitHub, it talks to the model alone");
}

#[test]
fn copilot_takes_a_huge_prompt_and_is_stopped_in_mid_command() {
    let (world, gate) = (World::with().real_agents().start(), Gate::closed());
    let wait = gate.to_string();
    let model = Model::start(LOOPBACK, move |prompt| Reply::agree(prompt).after_running(&wait));
    let input = json!({"task": "é, and more. ".repeat(10_000)});
    let fields = [("OPENAI_API_KEY", KEY), ("OPENAI_BASE_URL", &model.url())];
    let run = world.submit(&world.job().input(input.clone()).request_on("copilot", "openai", &fields));
    gate.wait_for_arrivals(1);

    world.assert_no_process_of(&run.force_stop().failed_with("force_stopped"));

    assert!(model.prompts()[0].input() == input, "the prompt was altered");
}

#[test]
fn pi_is_continued_once_after_an_error_that_may_pass() {
    let turns = AtomicUsize::new(0);
    let world = recordings::world_with(move |call| match turns.fetch_add(1, Ordering::SeqCst) {
        0 => failing(call, "rate-limit"),
        _ => Turn::events(&answering(call, "resume", r#"{"response":null}"#)),
    });

    let run = world.job().runtime(json!({"harness": "pi"})).run().succeeded();

    let [failed, continued] = &world.agent.calls()[..] else { panic!("expected two turns") };
    assert_eq!((&failed.session, continued.prompt.as_str()), (&continued.session, "Continue"));
    assert_contains(&run.log(), "Pi API retry 3/3");
}

#[test]
fn output_that_breaks_off_after_a_command_is_no_answer() {
    let world = recordings::world_with(|call| {
        let events = agreeing(call, "success");
        let answer = events.iter().position(|event| event.to_string().contains(r#"\"response\":null}"#));
        Turn::events(&events[..answer.unwrap()])
    });
    for program in ["pi", "opencode"] {
        let run = world.submit(&world.job().request_on(program, "openai", &[("OPENAI_API_KEY", KEY)])).wait();

        assert_contains(run.cause(), "gave no answer");
        assert_eq!(run.token_usage()["complete"], false);
    }
}

#[test]
fn geminis_message_is_put_together_before_it_is_masked_and_read() {
    let world = recordings::world_with(|call| {
        let part = |text: &str| json!({"type": "message", "role": "assistant", "content": text, "delta": true});
        let mut events = agreeing(call, "success");
        events.splice(4..5, [part(r#"{"respo"#), part(r#"nse":null}"#)]);
        events.splice(2..2, [part("The key is "), part(&KEY[..9]), part(&KEY[9..])]);
        Turn::events(&events)
    });

    let run = world.submit(&world.job().request_on("gemini", "google", &[("GEMINI_API_KEY", KEY)])).wait().succeeded();

    assert_contains(&run.log(), "The key is [REDACTED]");
    assert_eq!(world.agent.calls().len(), 1);
}

#[test]
fn the_client_lists_and_shows_a_gemini_run_that_it_could_not_have_submitted() {
    let gate = Gate::closed();
    let wait = gate.to_string();
    let world =
        recordings::world_with(move |call| Turn::script(format!("{wait}\n{}", print(&agreeing(call, "success")))));
    let run = world.submit(&world.job().request_on("gemini", "google", &[("GEMINI_API_KEY", KEY)]));
    let listed = || Vec::from_iter(world.client.list().iter().map(|run| run["runId"].clone()));
    gate.wait_for_arrivals(1);

    assert_eq!((listed(), run.phase()), (vec![json!(run.id)], "running".to_owned()));
    gate.open();
    run.wait().succeeded();

    assert_eq!((listed(), run.phase()), (vec![json!(run.id)], "finished".to_owned()));
}

#[test]
fn gemini_gets_no_mention_of_a_file_and_a_broken_off_loop_is_no_answer() {
    let world = recordings::world_with(|call| {
        let mut events = agreeing(call, "success");
        events.insert(events.len() - 1, json!({"type": "error", "severity": "warning", "message": "Loop detected"}));
        Turn::events(&events)
    });
    let input = json!({"task": "Upgrade \"@acme/ui\", as @README.md says"});

    let run =
        world.submit(&world.job().input(input.clone()).request_on("gemini", "google", &[("GEMINI_API_KEY", KEY)]));

    assert_contains(run.wait().failed_with("worker_failed").cause(), "Loop detected");
    let call = &world.agent.calls()[0];
    assert_eq!((call.input(), call.prompt.contains("@README")), (Some(input), false));
    assert!(call.env["GOOGLE_GEMINI_BASE_URL"].starts_with("http://127.0.0.1:"));
}

#[test]
fn the_log_names_the_model_that_gemini_put_in_place_of_the_plans() {
    let world = recordings::world_with(|call| {
        let mut events = agreeing(call, "success");
        events[0]["model"] = call.model().into();
        Turn::events(&events)
    });
    let log_with = |model| {
        let job = world.job().plan(json!({"nodes": {"worker": {"model": model}}}));
        world.submit(&job.request_on("gemini", "google", &[("GEMINI_API_KEY", KEY)])).wait().succeeded().log()
    };

    assert_contains(&log_with("gemini-3-pro-preview"), "used scripted in place of gemini-3-pro-preview");
    assert_lacks(&log_with("scripted"), "in place of");
}
