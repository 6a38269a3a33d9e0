//! Explains why a graph came to a `fail` node, whose own reason is one word.

use zeroshot_graph::{Contract, Name, Program};
use zeroshot_protocol::event::Completion;
use zeroshot_protocol::ids::ExecutionRef;
use zeroshot_protocol::state::NodeFailure;
use zeroshot_protocol::text::abridge;

const KEPT_VERDICTS: usize = 3;

#[derive(Default)]
pub struct Evidence {
    /// The last failure, unless its node has answered since.
    failure: Option<NodeFailure>,
    /// The last word of the verifiers that spoke last.
    verdicts: Vec<(Name, String)>,
}

impl Evidence {
    pub fn note(&mut self, execution: &ExecutionRef, completion: &Completion, program: &Program) {
        let node = &execution.node;
        let answer = match completion {
            Completion::Answer(answer) => answer,
            Completion::Failure { error, cause } => {
                self.failure =
                    Some(NodeFailure { execution: execution.clone(), error: *error, cause: cause.clone() });
                return;
            }
        };
        self.failure.take_if(|failure| failure.execution.node == *node);
        if program.task(node).is_some_and(|task| matches!(task.contract, Contract::Verifier { .. })) {
            let verdict = format!("{node} last answered {} {}", answer["signals"], answer["diagnostic"]);
            self.verdicts.retain(|(verifier, _)| verifier != node);
            self.verdicts.push((node.clone(), abridge(&verdict, 1000).into_owned()));
            self.verdicts.drain(..self.verdicts.len().saturating_sub(KEPT_VERDICTS));
        }
    }

    pub fn cause(self, fail_node: &Name) -> String {
        let ending = format!("The graph ended at its node {fail_node}");
        match self.failure {
            Some(failure) => format!("{ending}. {failure}"),
            None => {
                self.verdicts.into_iter().fold(ending, |cause, (_, verdict)| format!("{cause}; {verdict}"))
            }
        }
    }
}
