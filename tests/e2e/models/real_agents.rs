//! The real Codex and Claude Code behind the proxy.

use nix::sys::signal::Signal;
use testkit::model::{self, KEY, Model, Reply};
use testkit::model_streams::{CACHE_READ, CACHE_WRITE, FRESH_INPUT, OUTPUT};
use testkit::run::Run;
use testkit::service::LOOPBACK;
use testkit::{World, assert_contains, json};

use super::cost_of;
use super::keys::search_for_the_key;

const HARNESSES: [&str; 2] = ["codex", "claude"];

fn world() -> World {
    World::with().real_agents().flag("--prices", model::prices_file()).start()
}

fn running(command: String) -> Model {
    Model::start(LOOPBACK, move |prompt| Reply::agree(prompt).after_running(&command))
}

fn start(world: &World, harness: &str, model: &Model, budget: &str) -> Run {
    let fields = [("GATEWAY_API_KEY", KEY), ("GATEWAY_BASE_URL", &model.url())];
    world.submit(&world.job().variable("ZEROSHOT_BUDGET_USD", budget).request_on(harness, "gateway", &fields))
}

#[test]
fn they_find_no_key_and_are_charged_the_same_for_a_request() {
    let world = world();
    for harness in HARNESSES {
        let model = running(search_for_the_key());

        let run = start(&world, harness, &model, "").wait().succeeded();

        let output = model.prompts().remove(0).output;
        assert_eq!(output.rsplit("Output:\n").next().unwrap().trim(), "searched", "{harness}");
        let requests = model.answered_with(200);
        let usage = json!({
            "inputTokens": requests * FRESH_INPUT, "cacheReadTokens": requests * CACHE_READ,
            "cacheWriteTokens": requests * CACHE_WRITE, "outputTokens": requests * OUTPUT, "costUsd": requests as f64,
        });
        assert_eq!(run.shown()["usage"], usage, "{harness}");
    }
}

#[test]
fn they_stop_at_a_budget_and_go_on_when_it_is_raised() {
    let world = world();
    for harness in HARNESSES {
        let model = running("echo once >>log.txt".to_owned());
        let run = start(&world, harness, &model, "0.5");
        run.awaiting("budget");
        assert_eq!((model.answered_with(200), cost_of(&run)), (1, Some(1.0)), "{harness}");

        run.act("resume", json!({"budgetUsd": 20}));

        assert_eq!(run.wait().succeeded().files().read("log.txt"), "once\n", "{harness}");
        assert_eq!(model.prompts().len(), 1, "{harness}");
    }
}

#[test]
fn they_ride_out_a_limit_that_lasts_past_a_restart_and_go_on_in_their_conversations() {
    let mut world = world();
    for (harness, signal) in [("codex", Signal::SIGKILL), ("claude", Signal::SIGKILL), ("claude", Signal::SIGTERM)] {
        let model = running("echo worked".to_owned());
        model.limit_after(1, 2);
        let run = start(&world, harness, &model, "");
        run.awaiting("provider");

        world.server.stop(signal);
        model.lift_limit();
        world.server.start_again();

        run.wait().succeeded();
        let last = model.prompts().pop().unwrap();
        assert_contains(last.text(), "Continue");
        assert_contains(&last.history.concat(), "Say hello");
        assert_contains(&last.body.to_string(), "worked");
    }
}
