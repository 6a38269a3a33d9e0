//! The state of each node of a graph, at the point that the run has reached.

use std::collections::HashMap;

use zeroshot_graph::{Diagram, Name};
use zeroshot_protocol::event::RunResult;

use super::view::{ExecutionView, RunView, round_name};
use crate::store::StoredRun;
use crate::ui::components::Status;
use crate::ui::drawing::{NodeState, NodeStates};

/// Each node's executions in the last round in which it ran. In a map, there is the latest execution for each item.
type Latest<'a> = HashMap<&'a Name, Vec<&'a ExecutionView>>;

pub fn of(diagram: &Diagram, view: &RunView, run: &StoredRun) -> NodeStates {
    let mut latest = Latest::new();
    for entry in view.entries.values() {
        let execution = &entry.execution;
        let node_entries = latest.entry(&execution.node).or_default();
        node_entries.retain(|other| {
            other.execution.instance != execution.instance
                && other.execution.loop_iterations >= execution.loop_iterations
        });
        node_entries.push(entry);
    }
    let mut states = NodeStates::default();
    visit(diagram, &[], &latest, run, &mut states);

    // A result does not say which node gave it.
    let successes = Vec::from_iter(diagram.walk().filter(|diagram| matches!(diagram, Diagram::Success { .. })));
    if let ([Diagram::Success { name }], Some(RunResult::Succeeded { .. })) = (&*successes, &run.state.result) {
        states.nodes.insert(name.clone(), Status::Succeeded.badge("reached").into());
    }
    states
}

/// `rounds` has the current round of each loop around `diagram`.
fn visit(diagram: &Diagram, rounds: &[u64], latest: &Latest, run: &StoredRun, states: &mut NodeStates) {
    let mut rounds = rounds.to_vec();
    match diagram {
        Diagram::Work { name, .. } => {
            if let Some(state) = latest.get(name).and_then(|entries| node_state(entries, &rounds, run)) {
                states.nodes.insert(name.clone(), state);
            }
        }
        Diagram::Loop { name, .. } => {
            let inside = diagram.work().filter_map(|(node, _)| latest.get(node)).flatten();
            let round =
                inside.filter_map(|entry| entry.execution.loop_iterations.strip_prefix(&*rounds)?.first()).max();
            if let Some(round) = round {
                states.rounds.insert(name.clone(), *round);
            }
            rounds.push(round.copied().unwrap_or(0));
        }
        _ => {}
    }
    for part in diagram.parts() {
        visit(part, &rounds, latest, run, states);
    }
}

fn node_state(entries: &[&ExecutionView], rounds: &[u64], run: &StoredRun) -> Option<NodeState> {
    let by_priority = [
        Status::Running,
        Status::Waiting,
        Status::Queued,
        Status::Failed,
        Status::Objected,
        Status::Stopped,
        Status::Succeeded,
    ];
    let shown = by_priority.iter().find_map(|status| entries.iter().rfind(|entry| entry.badge.status == *status))?;
    let mut badge = shown.badge.clone();
    let shown_rounds = &shown.execution.loop_iterations;
    let is_past = shown_rounds != rounds && !badge.status.is_unfinished();
    if entries.len() > 1 {
        let alike = entries.iter().filter(|entry| entry.badge.text == badge.text).count();
        badge.text = format!("{alike} of {} {}", entries.len(), badge.text);
    } else if is_past {
        badge.text += &format!(" in round {}", round_name(shown_rounds));
    }
    let link = format!("/ui/runs/{}/executions/{}", run.attempt.id(), shown.execution.number);
    Some(NodeState { badge, link: Some(link), is_past })
}
