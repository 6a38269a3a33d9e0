//! How each node of a graph stands at the point that its run has reached.

use std::collections::HashMap;

use zeroshot_graph::{Diagram, Name};
use zeroshot_protocol::event::RunResult;

use super::story::{Entry, Story, round_name};
use crate::store::StoredRun;
use crate::ui::drawing::{Look, Looks};
use crate::ui::parts::Mark;

/// Each node's executions in the last round that it had any: the latest for each item of a map.
type Latest<'a> = HashMap<&'a Name, Vec<&'a Entry>>;

pub fn of(figure: &Diagram, story: &Story, run: &StoredRun) -> Looks {
    let mut latest = Latest::new();
    for entry in story.entries.values() {
        let (execution, of_node) = (&entry.execution, latest.entry(&entry.execution.node).or_default());
        of_node.retain(|other| {
            other.execution.instance != execution.instance
                && other.execution.loop_iterations >= execution.loop_iterations
        });
        of_node.push(entry);
    }
    let mut looks = Looks::default();
    context(figure, &[], &latest, run, &mut looks);

    // A result does not say which node gave it.
    let successes = Vec::from_iter(figure.walk().filter(|figure| matches!(figure, Diagram::Success { .. })));
    if let ([Diagram::Success { name }], Some(RunResult::Succeeded { .. })) = (&*successes, &run.state.result) {
        looks.nodes.insert(name.clone(), Mark::Succeeded.saying("reached").into());
    }
    looks
}

/// `rounds` has the present round of each loop around `figure`.
fn context(figure: &Diagram, rounds: &[u64], latest: &Latest, run: &StoredRun, looks: &mut Looks) {
    let mut rounds = rounds.to_vec();
    match figure {
        Diagram::Work { name, .. } => {
            let look = latest.get(name).and_then(|entries| look_of(entries, &rounds, run));
            looks.nodes.extend(look.map(|look| (name.clone(), look)));
        }
        Diagram::Loop { name, .. } => {
            let inside = figure.work().filter_map(|(node, _)| latest.get(node)).flatten();
            let round =
                inside.filter_map(|entry| entry.execution.loop_iterations.strip_prefix(&*rounds)?.first()).max();
            looks.rounds.extend(round.map(|round| (name.clone(), *round)));
            rounds.push(round.copied().unwrap_or(0));
        }
        _ => {}
    }
    figure.parts().iter().for_each(|part| context(part, &rounds, latest, run, looks));
}

fn look_of(entries: &[&Entry], rounds: &[u64], run: &StoredRun) -> Option<Look> {
    let urgency = [Mark::Running, Mark::Failed, Mark::Objected, Mark::Stopped, Mark::Succeeded];
    let shown = urgency.iter().find_map(|mark| entries.iter().rfind(|entry| entry.badge.mark == *mark))?;
    let (mut badge, its_rounds) = (shown.badge.clone(), &shown.execution.loop_iterations);
    let is_past = its_rounds != rounds && badge.mark != Mark::Running;
    if entries.len() > 1 {
        let alike = entries.iter().filter(|entry| entry.badge.words == badge.words).count();
        badge.words = format!("{alike} of {} {}", entries.len(), badge.words);
    } else if is_past {
        badge.words += &format!(" in round {}", round_name(its_rounds));
    }
    let link = format!("/ui/runs/{}/executions/{}", run.attempt.id(), shown.execution.number);
    Some(Look { badge, link: Some(link), is_past })
}
