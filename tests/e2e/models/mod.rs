//! The model proxy: keys, usage, budgets and providers' limits.

mod budgets;
mod keys;
mod limits;
mod provider_hosts;
mod real_agents;
mod usage;

use testkit::job::Job;
use testkit::model::{self, Model, Reply};
use testkit::place::Place;
use testkit::run::Run;
use testkit::world::Builder;
use testkit::{Turn, World};

/// Prints the answer to one request, as an agent's own command would make it.
const ASK: &str = r#"curl -sSN "$GATEWAY_BASE_URL/v1/responses" -H "authorization: Bearer $GATEWAY_API_KEY" -d '{"model": "scripted"}'"#;

/// Its agents ask their model so many times in each turn.
fn asking(times: usize) -> Builder {
    let agent = move |_: &_| Turn::agree().after_running(vec![ASK; times].join("; "));
    World::with().flag("--prices", model::prices_file()).agent(agent)
}

fn model_for(place: Place) -> Model {
    Model::start(place.host(), Reply::agree)
}

fn job(world: &World, model: &Model) -> Job {
    world.job().through_gateway("codex", model)
}

fn cost_of(run: &Run) -> Option<f64> {
    run.shown()["usage"]["costUsd"].as_f64()
}
