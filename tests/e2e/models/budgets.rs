//! Budgets for a run with its successors, and for a user's month.

use nix::sys::signal::Signal;
use testkit::graph::{sequence, step};
use testkit::machine::skipped_without_root;
use testkit::model::KEY;
use testkit::place::{Place, on_every_placement};
use testkit::team::ADMIN;
use testkit::wait::wait_until;
use testkit::{Turn, assert_contains, json};

use super::{ASK, asking, cost_of, job, model_for};

on_every_placement![a_run_waits_at_its_budget_past_a_restart_and_goes_on_in_its_conversation];

fn a_run_waits_at_its_budget_past_a_restart_and_goes_on_in_its_conversation(place: Place) {
    let (mut world, model) = (asking(3).placed(place).flag("--run-budget", "1.50").start(), model_for(place));
    let run = job(&world, &model).start();
    assert_eq!(run.awaiting("budget")["needsPerson"], true);
    assert_eq!((model.answered_with(200), cost_of(&run)), (2, Some(2.0)));
    run.wait_for_log("The run has spent $2.00. Waiting for someone to raise its budget of $1.50");

    world.restart(Signal::SIGKILL);
    run.wait_for_log("holds no worker");
    assert_contains(run.try_to("resume", json!({})).body["message"].as_str().unwrap(), "Give a budgetUsd above $2.00");
    assert_eq!(run.try_to("resume", json!({"budgetUsd": 2})).status, 400);
    assert_eq!(run.act("resume", json!({"budgetUsd": 10}))["budgetUsd"], 10.0);

    assert_eq!(cost_of(&run.wait().succeeded()), Some(5.0));
    let [first, second] = &world.agent.calls()[..] else { panic!("the agent should have started twice") };
    assert_eq!((&second.session, second.prompt.as_str()), (&first.session, "Continue"));
}

#[test]
fn a_budget_that_is_raised_soon_lets_the_same_process_go_on() {
    let (world, model) = (asking(2).start(), model_for(Place::Process));
    let run = job(&world, &model).variable("ZEROSHOT_BUDGET_USD", " $1 ").start();
    run.awaiting("budget");

    run.act("resume", json!({"budgetUsd": 2.5}));

    assert_eq!(cost_of(&run.wait().succeeded()), Some(2.0));
    assert_eq!(world.agent.calls().len(), 1);
}

#[test]
fn raising_a_budget_does_not_take_back_a_pause() {
    let (world, model) = (asking(2).flag("--run-budget", "1").start(), model_for(Place::Process));
    let run = job(&world, &model).graph(sequence(vec![step("one"), step("two")])).start();
    run.awaiting("budget");
    run.act("pause", json!({}));

    run.act("resume", json!({"budgetUsd": 10}));

    run.awaiting("paused");
    assert_eq!(cost_of(&run), Some(2.0));
}

#[test]
fn a_successor_has_only_what_its_predecessor_has_left() {
    let (world, model) = (asking(3).flag("--run-budget", "2").start(), model_for(Place::Process));
    let run = job(&world, &model).variable("ZEROSHOT_BUDGET_USD", "100").start();
    run.awaiting("budget");
    run.force_stop();
    let connections = json!({"gateway": {"GATEWAY_API_KEY": KEY, "GATEWAY_BASE_URL": model.url()}});

    let successor = run.go_on("resume", json!({"connections": connections, "budgetUsd": 3}));

    successor.awaiting("budget");
    assert_eq!((model.answered_with(200), cost_of(&successor)), (3, Some(1.0)));
}

#[test]
fn a_budget_refuses_a_model_without_a_price_and_an_amount_that_is_unclear() {
    let (world, model) = (asking(0).start(), model_for(Place::Process));
    let budgeted = |amount| job(&world, &model).variable("ZEROSHOT_BUDGET_USD", amount);

    assert_contains(&budgeted("5").runtime(json!({"model": "unheard-of"})).try_to_start().error_output(), "--prices");
    assert_contains(&budgeted("2,50").try_to_start().error_output(), "ZEROSHOT_BUDGET_USD: a budget must be dollars");

    world.agent.once("scripted", Turn::agree().after_running(ASK.replace("scripted", "unheard-of")));
    budgeted("5").run().succeeded();
    assert_contains(&world.agent.only_call().output, "--prices");
    assert_eq!(model.requests().len(), 0);
}

#[test]
fn a_users_runs_share_a_monthly_budget_that_only_an_admin_raises() {
    if skipped_without_root() {
        return;
    }
    let mut world = asking(2).hosted().flag("--user-budget", "3").flag("--run-budget", "50").start();
    let model = model_for(Place::Process);
    let bob = world.keyed("bob");
    bob.store("user", "gateway", json!({"GATEWAY_API_KEY": KEY, "GATEWAY_BASE_URL": model.url()}));
    let bobs = world.job().without_secrets().by(&bob).runtime(json!({"provider": "gateway"}));
    bobs.run().succeeded();

    let run = bobs.start();
    assert_contains(run.awaiting("budget")["what"].as_str().unwrap(), "monthly budget of $3.00");
    assert_eq!(model.answered_with(200), 3);
    assert_eq!(run.try_to("resume", json!({"budgetUsd": 51})).status, 403);
    job(&world, &model).run().succeeded();
    world.restart(Signal::SIGTERM);

    let raise = |user: &str| {
        let request = world.api().post("/ui/users/bob/budget", json!({"budgetUsd": 4}));
        request.header("cookie", &world.person(user).cookie).header("origin", &world.server.origin()).send().status
    };
    assert_eq!([raise("carol"), raise(ADMIN)], [403, 200]);
    wait_until("the next limit", || run.shown()["waitingFor"]["what"].as_str().is_some_and(|it| it.contains("$4.00")));
    world.server.stop(Signal::SIGTERM);
    world.server.execute("UPDATE usage SET day = day - 31");
    world.server.start_again();
    run.wait().succeeded();
}
