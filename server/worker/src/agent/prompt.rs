//! What we say to an agent. It is the same for every CLI.

use zeroshot_graph::Contract;
use zeroshot_protocol::checks::Finding;
use zeroshot_protocol::context::Context;
use zeroshot_protocol::intervention::{Occasion, Steer};
use zeroshot_protocol::link::Job;
use zeroshot_protocol::receipt::code;
use zeroshot_protocol::text::abridge;

const FOR_A_WORKER: &str = "\
Make your changes in the current folder, and leave them there. If the project's dependencies are missing, install \
them from its lock files and wait until that has finished. A tool that later steps will need belongs in \
$ZEROSHOT_TOOLS/bin, which is on their PATH. They share your ~/.cache. The rest of your home, your temporary folder \
and any process that you leave running do not pass on to them.";

const FOR_A_VERIFIER: &str = "\
You judge the work; you do not change it. Read anything, and run the checks that you need, even if they write build \
output. Do not edit, repair or install anything: others may be examining the same folder at this moment. If a check \
cannot run because a dependency is missing, report that as an obstacle, not as a fault in the code.";

const ABOUT_MESSAGES: &str = "\
The people who are responsible for this run have written the following, oldest first. It takes precedence over the \
instructions and the input, and a later message over an earlier one. If you make the change, follow it. If you judge \
the change, hold the change to it. It alters neither your role nor the form of your answer.";

const ABOUT_CHECKS: &str = "\
To run one, call `zeroshot-check NAME` in place of its command; without a name, that runs them all. It answers at once \
if the check has passed on the same files, and it stores a pass, which saves running the check again. Give it the time \
that it needs, and change no file meanwhile.";

const MAX_SHOWN_SCRIPT_BYTES: usize = 500;

/// Programs that stand in for a model find the node by its instructions, and its input after `Input JSON:`.
pub fn task(job: &Job, context: &[Context], steers: &[Steer], check_report: Option<&str>, schema: &str) -> String {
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
         {checks}\
         # Input\n\nInput JSON:\n{input}\n\n\
         {messages}\
         # Answer\n\nWhen the work is done, {rules}",
        instructions = job.instructions,
        checks = checks(job, check_report),
        input = job.input,
        messages = messages(steers),
        rules = answering_rules(schema),
    )
}

/// `report` tells a conversation that starts afresh how the checks last ended.
fn checks(job: &Job, report: Option<&str>) -> String {
    let plan = &job.check_plan;
    if plan.checks.is_empty() {
        return String::new();
    }
    let mut section =
        "# Checks\n\nThe server runs these checks itself, and lets no change through unless all pass on it.\n\n"
            .to_owned();
    for check in &plan.checks {
        let script = abridge(&check.run, MAX_SHOWN_SCRIPT_BYTES).replace('\n', "\n  ");
        section += &format!("- {}: {script}\n", code(&check.name));
    }
    section += &format!("\n{ABOUT_CHECKS}\n\n");
    if let Some(assessment) = plan.assessment.as_ref().filter(|it| job.is_review && !it.results.is_empty()) {
        section += "The server has found the following on the files that you judge. It is no claim of an agent's.\n\n";
        for result in &assessment.results {
            section +=
                &format!("- The check {} {} in {}.\n", code(&result.name), result.outcome.in_words(), result.time());
        }
        for finding in &assessment.findings {
            section += &format!("- {}\n", finding.describe(code));
        }
        if assessment.findings.iter().any(|finding| matches!(finding, Finding::OnOldCode { .. })) {
            section +=
                "\nBuild output that Git ignores may be from that run on the old code, so build before you use any.\n";
        }
        section += "\n";
    }
    if let Some(report) = report {
        section += &format!("The files have an earlier try at this work, which has not passed. {report}\n\n");
    }
    section
}

/// For a worker on whose files the checks have not passed.
pub fn repair(report: &str, steers: &[Steer], schema: &str) -> String {
    format!(
        "The server has run the project's checks on your work, which cannot go on until they pass.\n\n{report}\n\n\
         Mend the cause. Do not weaken or remove a test to get past it, unless the task calls for that: reviewers are \
         told of such edits. `zeroshot-check NAME` runs a check again.\n\n\
         {}# Answer\n\nWhen the work is done, {}",
        messages(steers),
        answering_rules(schema)
    )
}

/// For a conversation whose last turn has been cut short, or ended before these messages came.
pub fn steering(steers: &[Steer], schema: &str) -> String {
    format!(
        "There is news for you. A command that was still running has been ended, so check what it left.\n\n\
         {}# Answer\n\nGo on with your work. When it is done, {}",
        messages(steers),
        answering_rules(schema)
    )
}

/// After a turn that has failed. It may have lost the messages that it carried.
pub fn continuation(steers: &[Steer]) -> String {
    format!("{}Continue", messages(steers))
}

fn messages(steers: &[Steer]) -> String {
    if steers.is_empty() {
        return String::new();
    }
    let mut section = format!("# Messages from people\n\n{ABOUT_MESSAGES}\n\n");
    for Steer { message, .. } in steers {
        section += &format!("## {}\n\n{}\n\n", heading(message.occasion), message.text);
    }
    section
}

fn heading(occasion: Occasion) -> &'static str {
    match occasion {
        Occasion::Steering => "A message",
        Occasion::Objection => "An objection to an earlier version of the change",
        Occasion::FollowUp => {
            "A follow-up. An earlier attempt has worked on the task in the input, and the files have its work. \
             That task is now the context, and this is to be done as well"
        }
        Occasion::FollowUpAfterMerge => {
            "A follow-up. The task in the input has been done and merged, and is only context. This is to be done now"
        }
        Occasion::FollowUpAfterClose => {
            "A follow-up. A change for the task in the input was turned down, and the files lack it. That task is the \
             context, and this is what is wanted now"
        }
    }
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
