//! Random graphs, run with random outcomes in a random order.
//!
//! [`Run`] checks every batch: one ending, nothing left running, and checkpoints only while nothing runs.

use std::collections::BTreeMap;

use proptest::collection::vec;
use proptest::prelude::{Just, ProptestConfig, Strategy, prop_oneof, proptest};
use proptest::sample::Index;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};
use zeroshot_graph::{Contract, Ending, NodeError, Outcome, Program, Type};

use crate::build::*;
use crate::support::Run;

/// A node that can always complete, so that any tree of them is admissible.
#[derive(Clone, Debug)]
enum Shape {
    Reader,
    Writer,
    /// A verifier that may lead to a terminal node.
    Gate {
        succeeds: bool,
    },
    Seq(Vec<Shape>),
    Choice(Box<Shape>, Box<Shape>),
    All(Vec<Shape>),
    Quorum(Index, Vec<Shape>),
    First(Vec<Shape>),
    Loop(Box<Shape>),
    Map(u64, Box<Shape>),
}

fn shapes() -> impl Strategy<Value = Shape> {
    let gate = proptest::bool::ANY.prop_map(|succeeds| Shape::Gate { succeeds });
    prop_oneof![Just(Shape::Reader), Just(Shape::Writer), gate].prop_recursive(4, 24, 3, |inner| {
        let several = vec(inner.clone(), 1..4);
        let one = inner.prop_map(Box::new);
        prop_oneof![
            several.clone().prop_map(Shape::Seq),
            (one.clone(), one.clone()).prop_map(|(first, second)| Shape::Choice(first, second)),
            several.clone().prop_map(Shape::All),
            (proptest::arbitrary::any::<Index>(), several.clone())
                .prop_map(|(count, shapes)| Shape::Quorum(count, shapes)),
            several.prop_map(Shape::First),
            one.clone().prop_map(Shape::Loop),
            (1..4u64, one).prop_map(|(max_items, body)| Shape::Map(max_items, body)),
        ]
    })
}

impl Shape {
    /// `name` is the node's place in the tree, which makes it unique.
    fn node(&self, name: &str) -> Value {
        let part = |suffix: &str| format!("{name}.{suffix}");
        let nodes = |shapes: &[Self]| -> Vec<_> {
            shapes.iter().enumerate().map(|(index, shape)| shape.node(&part(&index.to_string()))).collect()
        };
        let decide = |yes, no| {
            let choice = choice(&part("choice"), [(says(&part("v"), "yes"), yes)], no);
            seq(name, [verifier(&part("v")), promoting("text", choice)])
        };
        let group = match self {
            Self::Reader => return reader(name),
            Self::Writer => return writer(name, "text"),
            Self::Map(max_items, body) => return map(name, *max_items, body.node(&part("body"))),
            Self::Gate { succeeds } => {
                decide(if *succeeds { succeed(&part("end")) } else { fail(&part("end")) }, step(&part("on")))
            }
            Self::Seq(shapes) => seq(name, nodes(shapes)),
            Self::Choice(yes, no) => decide(yes.node(&part("yes")), no.node(&part("no"))),
            Self::All(shapes) => {
                let own_state = |(index, node)| seq(&part(&format!("own{index}")), [node]);
                par(name, join("all"), nodes(shapes).into_iter().enumerate().map(own_state))
            }
            Self::Quorum(count, shapes) => {
                par(name, json!({"kind": "quorum", "count": 1 + count.index(shapes.len())}), nodes(shapes))
            }
            Self::First(shapes) => {
                let join = json!({"kind": "first", "when": not(says(&part("v"), "no"))});
                par(name, join, nodes(shapes).into_iter().chain([verifier(&part("v"))]))
            }
            Self::Loop(body) => {
                let body = promoting("text", seq(&part("round"), [body.node(&part("body")), verifier(&part("v"))]));
                with(repeat(name, 2, body), json!({"until": says(&part("v"), "yes")}))
            }
        };
        promoting("text", group)
    }
}

fn outcome(program: &Program, run: &Run, execution: u64, pick: Index) -> Outcome {
    match (pick.index(10), &program.task(&run.running[&execution].node).unwrap().contract) {
        (0 | 1, _) => Outcome::Error(NodeError::Crash),
        (2, _) => Outcome::Error(NodeError::Timeout),
        (3..=5, Contract::Verifier { .. }) => verdict("yes"),
        (_, Contract::Verifier { .. }) => verdict("no"),
        (_, Contract::Step { output: Type::Null }) => Outcome::Answer(Value::Null),
        (_, Contract::Step { .. }) => Outcome::Answer(json!({"text": execution.to_string()})),
    }
}

/// Runs to the end, and returns the outcomes in the order in which they were recorded.
fn play(program: &Program, picks: &[(Index, Index)]) -> (Run, Vec<(u64, Outcome)>) {
    let mut run = Run::start(program.clone());
    let mut history = Vec::new();
    for (which, pick) in picks.iter().cycle() {
        if run.ending.is_some() {
            break;
        }
        let execution = *run.running.keys().nth(which.index(run.running.len())).unwrap();
        let outcome = outcome(program, &run, execution, *pick);
        history.push((execution, outcome.clone()));
        run.settle(execution, outcome);
    }
    (run, history)
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 400,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_run_keeps_its_promises_and_replays_alike(
        shape in shapes(),
        items in 0..4usize,
        picks in vec(proptest::arbitrary::any::<(Index, Index)>(), 1..40),
    ) {
        let admit = || program([shape.node("n")], &input(items, "0")).unwrap();
        let (live, history) = play(&admit(), &picks);
        assert!(!matches!(live.ending, Some(Ending::Broken { .. })), "{:?}", live.ending);

        let mut instances = BTreeMap::new();
        let mut visits = Vec::new();
        for execution in live.executions() {
            let next = instances.len() as u64 + 1;
            let instance = *instances.entry((&execution.node, &execution.map_indices)).or_insert(next);
            assert_eq!(execution.instance, instance);
            let visit = (instance, &execution.loop_iterations, execution.attempt);
            assert!(!visits.contains(&visit), "{execution:?} ran twice");
            visits.push(visit);
        }

        // The replay also hears every outcome twice, and late ones from the executions that were cancelled.
        let mut replay = Run::start(admit());
        for (execution, outcome) in history {
            replay.settle(execution, outcome);
            for earlier in (1..=execution).filter(|earlier| !replay.running.contains_key(earlier)).collect::<Vec<_>>() {
                replay.settle(earlier, Outcome::Error(NodeError::Crash));
            }
        }
        assert_eq!(replay.actions, live.actions);
    }
}
