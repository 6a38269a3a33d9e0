//! What we say to an agent. It is the same for every CLI.

use zeroshot_graph::Contract;
use zeroshot_protocol::context::Context;
use zeroshot_protocol::link::Job;

pub const CONTINUE: &str = "Continue";

const FOR_A_WORKER: &str = "\
Make your changes in the current folder, and leave them there. If the project's dependencies are missing, install \
them from its lock files and wait until that has finished. A tool that later steps will need belongs in \
$ZEROSHOT_TOOLS/bin, which is on their PATH. They share your ~/.cache. The rest of your home, your temporary folder \
and any process that you leave running do not pass on to them.";

const FOR_A_VERIFIER: &str = "\
You judge the work; you do not change it. Read anything, and run the checks that you need, even if they write build \
output. Do not edit, repair or install anything: others may be examining the same folder at this moment. If a check \
cannot run because a dependency is missing, report that as an obstacle, not as a fault in the code.";

/// Programs that stand in for a model find the node by its instructions, and its input after `Input JSON:`.
pub fn task(job: &Job, context: &[Context], schema: &str) -> String {
    let role = match job.contract {
        Contract::Step { .. } => FOR_A_WORKER,
        Contract::Verifier { .. } => FOR_A_VERIFIER,
    };
    let mut role = role.to_owned();
    if !context.is_empty() {
        let folders = Vec::from_iter(context.iter().map(|context| format!("$ZEROSHOT_CONTEXT/{}", context.folder)));
        role +=
            &format!("\n\nThese other repositories are there for you to read, not to change: {}.", folders.join(", "));
    }
    format!(
        "You are one step of an automated workflow whose steps share one checkout. Nobody can answer questions.\n\n\
         # Instructions\n\n{instructions}\n\n\
         # Your role\n\n{role}\n\n\
         # Input\n\nInput JSON:\n{input}\n\n\
         # Answer\n\nWhen the work is done, {rules}",
        instructions = job.instructions,
        input = job.input,
        rules = answering_rules(schema),
    )
}

pub fn correction(problem: &str, schema: &str) -> String {
    format!("Your answer could not be used: {problem}\n\nDo not repeat the work. Just {}", answering_rules(schema))
}

fn answering_rules(schema: &str) -> String {
    format!(
        "answer with one JSON object of the form {{\"response\": ...}}, with no code fence and no other text. \
         It must be a value that fits this JSON Schema, not the schema itself:\n{schema}\n"
    )
}
