//! Providers' limits and outages, which are waited out, and refusals, which are not.

use std::sync::atomic::{AtomicUsize, Ordering};

use axum::Json;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use nix::sys::signal::Signal;
use testkit::agent::{opening, print};
use testkit::graph::{group, patched, sequence, step};
use testkit::model::KEY;
use testkit::place::Place;
use testkit::proxy::Tunnel;
use testkit::service::LOOPBACK;
use testkit::tls::Authority;
use testkit::{Turn, World, assert_contains, json};

use super::{ASK, asking, cost_of, job, model_for};

const HOUR: u64 = 3600;

#[test]
fn a_short_outage_is_hidden_from_the_agent_and_costs_nothing() {
    let (world, model) = (asking(1).start(), model_for(Place::Process));
    let tries = AtomicUsize::new(0);
    model.intercept(move |_| {
        let status = [529, 429].get(tries.fetch_add(1, Ordering::Relaxed))?;
        Some(StatusCode::from_u16(*status).unwrap().into_response())
    });

    let run = job(&world, &model).run().succeeded();

    assert_contains(&world.agent.only_call().output, "response.completed");
    assert_contains(&run.log(), "Waiting for the model's provider (HTTP 529). The next try is in 1s, at 20");
    assert_eq!((model.requests().len(), cost_of(&run)), (3, Some(1.0)));
}

#[test]
fn a_long_limit_holds_no_worker_and_other_runs_on_the_key_wait_without_asking() {
    let (world, model) = (asking(2).flag("--max-runs", "1").start(), model_for(Place::Process));
    model.limit_after(1, HOUR);
    let first = job(&world, &model).start();
    assert_contains(first.awaiting("provider")["what"].as_str().unwrap(), "HTTP 429: Slow down");
    first.wait_for_log("holds no worker");

    let second = job(&world, &model).start();
    assert_contains(second.awaiting("provider")["what"].as_str().unwrap(), "same key");
    second.wait_for_log("holds no worker");
    assert_eq!(model.answered_with(429), 1);
    job(&world, &model_for(Place::Process)).run().succeeded();
    world.assert_no_process_of(&first);

    model.lift_limit();
    for run in [&second, &first] {
        run.act("resume", json!({}));
        run.wait().succeeded();
    }
    let calls = world.agent.calls();
    assert!(!calls[3].is_resumed, "an agent that had no answer yet gets its task again");
    assert_eq!((&calls[4].session, calls[4].prompt.as_str()), (&calls[0].session, "Continue"));
}

#[test]
fn agents_side_by_side_wait_past_a_stop_and_a_kill_of_the_server() {
    let (mut world, model) = (asking(1).start(), model_for(Place::Process));
    model.limit_after(0, HOUR);
    let both = group("par", "both", json!({"branches": [step("one"), step("two")], "join": {"kind": "all"}}));
    let run = job(&world, &model).graph(sequence(vec![both, step("last")])).plan(json!({})).start();
    run.awaiting("provider");

    for signal in [Signal::SIGTERM, Signal::SIGKILL] {
        world.restart(signal);
        run.awaiting("provider");
    }
    model.lift_limit();
    run.act("resume", json!({}));

    run.wait().succeeded();
    assert_eq!(model.answered_with(200), 3);
}

#[test]
fn a_wait_is_no_part_of_a_nodes_timeout() {
    let (world, model) = (asking(1).start(), model_for(Place::Process));
    model.limit_after(0, 11);
    let graph = sequence(vec![patched(step("work"), &json!({"timeoutMs": 10_000}))]);
    let run = job(&world, &model).graph(graph).start();
    run.awaiting("provider");

    model.lift_limit();

    run.wait().succeeded();
}

#[test]
fn a_cli_that_gives_up_on_a_held_request_goes_on_afterwards() {
    let (world, model) = (asking(1).start(), model_for(Place::Process));
    model.limit_after(0, 100);
    let gate = world.gate();
    world.agent.once("scripted", Turn::script(format!("{ASK} >/dev/null & {gate}; exit 1")));
    let run = job(&world, &model).start();
    run.awaiting("provider");
    gate.open();
    run.wait_for_log("has given up for now");
    model.lift_limit();

    run.act("resume", json!({}));

    run.wait().succeeded();
    assert_eq!((world.agent.calls().len(), model.answered_with(200)), (2, 1));
}

#[test]
fn a_limit_that_outlasts_the_operators_patience_fails_the_run_and_names_the_setting() {
    let (world, model) = (asking(1).flag("--provider-wait", "2s").start(), model_for(Place::Process));

    model.limit_after(0, HOUR);
    assert_contains(
        job(&world, &model).run().cause(),
        "asks for a wait of 60 minutes, which passes the 2 seconds of --provider-wait",
    );

    model.intercept(|_| Some(StatusCode::BAD_GATEWAY.into_response()));
    assert_contains(job(&world, &model).run().cause(), "still refuses after 2 seconds (--provider-wait): HTTP 502");
}

#[test]
fn an_answer_with_nothing_in_it_does_not_end_an_outage() {
    let (world, model) = (asking(20).flag("--provider-wait", "2s").start(), model_for(Place::Process));
    let tries = AtomicUsize::new(0);
    model.intercept(move |_| {
        let status = [StatusCode::OK, StatusCode::BAD_GATEWAY][tries.fetch_add(1, Ordering::Relaxed) % 2];
        Some(status.into_response())
    });

    assert_contains(job(&world, &model).run().cause(), "still refuses after 2 seconds");
}

#[test]
fn a_stream_that_breaks_off_holds_the_next_request_back() {
    let (world, model) = (asking(2).start(), model_for(Place::Process));
    let tries = AtomicUsize::new(0);
    model.intercept(move |_| {
        (tries.fetch_add(1, Ordering::Relaxed) == 0)
            .then(|| "data: {\"type\": \"response.created\"}\n\n".into_response())
    });

    let run = job(&world, &model).run().succeeded();

    assert_contains(&run.log(), "Waiting for the model's provider (its answer broke off)");
}

#[test]
fn an_empty_account_a_bad_certificate_and_a_wrong_address_fail_the_run() {
    let (world, model) = (asking(1).start(), model_for(Place::Process));
    let error = json!({"error": {"code": "insufficient_quota", "message": "Pay first"}});
    model.intercept(move |_| Some((StatusCode::TOO_MANY_REQUESTS, Json(error.clone())).into_response()));
    assert_contains(job(&world, &model).run().cause(), "has no credit left: HTTP 429: Pay first");

    let stranger = Tunnel::with_tls(&Authority::create(), LOOPBACK);
    stranger.forward_to(model.address());
    assert_contains(job(&world, &model).secret("GATEWAY_BASE_URL", &stranger.origin()).run().cause(), "certificate");

    let nobody = Tunnel::plain();
    let run = job(&world, &model).secret("GATEWAY_BASE_URL", &nobody.origin()).run();
    assert_contains(run.cause(), "it cannot reach the provider");
}

#[test]
fn a_subscriptions_limit_is_waited_out_too() {
    let world = World::with_agent(|call| {
        if call.is_resumed {
            return Turn::agree();
        }
        let in_an_hour = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() + HOUR;
        let limit =
            json!({"type": "rate_limit_event", "rate_limit_info": {"status": "rejected", "resetsAt": in_an_hour}});
        let result = json!({
            "type": "result", "subtype": "success", "is_error": true, "result": "You've hit your limit",
            "usage": {"input_tokens": 10, "output_tokens": 2},
        });
        Turn::script(print(&[opening(call), vec![limit, result]].concat()))
    });
    let run = world.submit(&world.job().request_on("claude", "anthropic", &[("CLAUDE_CODE_OAUTH_TOKEN", KEY)]));
    assert_contains(run.awaiting("provider")["what"].as_str().unwrap(), "You've hit your limit");
    run.wait_for_log("holds no worker");

    run.act("resume", json!({}));

    assert_eq!(run.wait().succeeded().shown()["usage"]["inputTokens"], 20);
}
