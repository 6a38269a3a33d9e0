//! The input is the body of a request to start a run. What is admitted must also be fit to run.

use zeroshot_graph::{Action, Edition, Interpreter, NodeError, Outcome, Program};
use zeroshot_protocol::submission::RunRequest;

/// That of tokio's threads, on which the server does this.
const STACK_BYTES: usize = 2 << 20;
const MOST_SETTLED: usize = 50;

pub fn check(input: &[u8]) {
    let Ok(body) = str::from_utf8(input) else { return };
    std::thread::scope(|scope| {
        let work = || [Edition::First, Edition::Second].into_iter().filter_map(|it| admit(body, it)).for_each(run);
        std::thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, work).unwrap();
    });
}

fn admit(body: &str, edition: Edition) -> Option<Program> {
    let request = RunRequest::parse(body, edition).ok()?;
    request.submission.source.for_client();
    zeroshot_agents::admit(&request.submission, &request.secrets).ok()
}

fn run(program: Program) {
    let (mut interpreter, mut actions) = Interpreter::start(program);
    for _ in 0..MOST_SETTLED {
        actions.retain(|action| matches!(action, Action::Start(_)));
        let Some(Action::Start(execution)) = actions.pop() else { return };
        actions.extend(interpreter.settle(execution.number, Outcome::Error(NodeError::Crash)));
    }
}
