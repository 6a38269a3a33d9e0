use serde::Deserialize;
use serde_json::json;
use zeroshot_graph::{Edition, Graph, RuntimePlan};

use super::{Delivery, Workflow, runtime_for};

/// What the official client can read back of a team's profile.
const MAX_PROFILE_BYTES: usize = 63 << 10;

#[test]
fn every_graph_is_admitted_in_both_editions_and_fits_in_a_teams_profile() {
    let agent = json!({"harness": "codex", "provider": "openai", "model": "any"});
    for workflow in Workflow::ALL {
        for delivery in Delivery::ALL {
            let name = format!("{} with {}", workflow.name(), delivery.name());
            let written = workflow.graph(delivery);
            let runtime = runtime_for(&written, &agent, Some(("github", "GH_TOKEN")));
            let mut graph = Graph::deserialize(&written).unwrap();
            let plan = RuntimePlan::deserialize(&runtime).unwrap();
            zeroshot_graph::check_served(&graph).unwrap_or_else(|errors| panic!("{name}: {errors}"));
            for edition in [Edition::First, Edition::Second] {
                graph.edition = edition;
                let program = zeroshot_graph::admit(&graph, &json!({"task": "Greet"}), &plan);
                let program = program.unwrap_or_else(|errors| panic!("{name}: {errors}"));
                let mode = program.git_delivery().and_then(|(_, worker)| zeroshot_graph::GitWorker::named(worker));
                assert_eq!(mode.map_or("none", |worker| worker.mode), delivery.name());
            }
            assert!(written.to_string().len() + runtime.to_string().len() < MAX_PROFILE_BYTES, "{name}");
        }
    }
}
