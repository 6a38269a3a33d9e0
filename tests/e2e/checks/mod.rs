//! Checks that the server runs, and the receipt.

mod admin;
mod delivery;
mod findings;
mod gate;
mod real_project;
mod requests;

use testkit::agent::Call;
use testkit::job::Job;
use testkit::{Turn, World, json};

/// A world whose agents run `scripts`, one for each turn of a model whose name starts with `worker`.
fn working(scripts: &[&str]) -> World {
    World::with_agent(in_turn(scripts))
}

fn in_turn(scripts: &[&str]) -> impl Fn(&Call) -> Turn + Send + Sync + use<> {
    let scripts = std::sync::Mutex::new(Vec::from_iter(scripts.iter().rev().map(ToString::to_string)));
    move |call| match call.model().starts_with("worker").then(|| scripts.lock().unwrap().pop()).flatten() {
        Some(script) => Turn::agree().after_running(script),
        None => Turn::agree(),
    }
}

fn alone(world: &World) -> Job {
    world.job().plan(json!({}))
}

fn reviewed(world: &World) -> Job {
    alone(world).template("software-change --delivery none")
}

fn calls_of(world: &World, model: &str) -> Vec<Call> {
    world.agent.calls().into_iter().filter(|call| call.model() == model).collect()
}
