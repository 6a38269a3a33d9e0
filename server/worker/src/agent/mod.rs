//! One execution of an agent node: its session, its turns, and what follows a bad answer or a failed provider.

mod answer;
mod claude;
mod codex;
mod events;
mod harness;
mod prompt;
mod turn;

use std::cell::RefCell;
use std::collections::HashMap;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, bail};
use serde_json::Value;
use tokio_util::sync::CancellationToken;
use zeroshot_graph::NodeError;
use zeroshot_protocol::event::{Completion, Level, Origin, Usage};
use zeroshot_protocol::link::{Job, Report};
use zeroshot_protocol::secrets::lane_connection;
use zeroshot_protocol::text::abridge;

use self::answer::Expected;
pub use self::harness::can_drive;
use self::harness::{Ending, Harness, Turn, harness_for};
use crate::folder::remove_tree;
use crate::output::Logger;
use crate::process::{Program, within};
use crate::run::{Run, Variables, blocking};

const MAX_CORRECTIONS: u32 = 2;
const MAX_CAUSE_BYTES: usize = 4000;

/// The conversations that wait for their node instance's next visit.
#[derive(Default)]
pub struct Sessions(RefCell<HashMap<u64, Session>>);

/// A CLI's conversation, which it keeps in its home.
struct Session {
    home: PathBuf,
    id: Option<String>,
    /// The CLIs report running totals.
    tokens_so_far: Usage,
}

/// Fails unless each CLI is on the agents' `PATH`.
pub async fn find(run: &Run, harnesses: &[zeroshot_graph::Harness]) -> anyhow::Result<()> {
    let programs: Vec<_> =
        harnesses.iter().filter_map(|kind| harness_for(*kind)).map(Harness::program).collect();
    let path = run.path();
    blocking(move || {
        let is_program = |file: PathBuf| {
            file.metadata().is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0)
        };
        let is_missing =
            |name: &&str| !std::env::split_paths(&path).any(|folder| is_program(folder.join(name)));
        let missing: Vec<_> = programs.into_iter().filter(is_missing).collect();
        if !missing.is_empty() {
            bail!(
                "The agent CLI {} was not found. Install it on the server (see --run-path), or into \
                 $ZEROSHOT_TOOLS/bin from a hook. The agents' PATH is {path}",
                missing.join(" and ")
            );
        }
        Ok(())
    })
    .await
}

/// Runs a job to its end and reports that.
pub async fn execute(run: &Run, sessions: &Sessions, job: &Job, cancel: &CancellationToken) {
    let execution = job.execution.number;
    let mut log = Logger::new(run, Origin::Agent, Some(job.execution.clone()));
    let mut session = job.shared_session.and_then(|instance| sessions.0.borrow_mut().remove(&instance));
    let tmp = run.tmp.join(execution.to_string());
    let schema_file = run.folder.scratch().join(format!("schema-{execution}.json"));

    let limit = job.timeout.unwrap_or(Duration::MAX);
    let (outcome, out_of_time) = within(limit, cancel, async {
        let session = match &mut session {
            Some(session) => session,
            none => none.insert(Session::new(run, execution).await?),
        };
        let harness = harness_for(job.lane.harness).context("this server cannot drive that harness")?;
        let expected = Expected::new(&job.contract, harness.dialect());
        run.private_folder(tmp.clone(), run.user).await?;
        tokio::fs::write(&schema_file, expected.schema())
            .await
            .context("cannot write the answer's schema")?;
        tokio::fs::set_permissions(&schema_file, PermissionsExt::from_mode(0o644)).await?;
        let (tmp, schema_file) = (tmp.clone(), schema_file.clone());
        Conversation { run, job, harness, session, expected, tmp, schema_file, log: &mut log, cancel }
            .hold()
            .await
    })
    .await;
    log.flush().await;

    let failure = |error: NodeError, cause: &str| {
        Some(Completion::Failure {
            error,
            cause: abridge(&run.redactor.mask(cause), MAX_CAUSE_BYTES).into_owned(),
        })
    };
    let completion = match outcome {
        _ if out_of_time => failure(NodeError::Timeout, &format!("there was no answer within its {limit:?}")),
        _ if cancel.is_cancelled() => None,
        Ok(Ok(answer)) => Some(Completion::Answer(answer)),
        Ok(Err(Malformed(problem))) => {
            failure(NodeError::Malformed, &format!("after {MAX_CORRECTIONS} corrections, {problem}"))
        }
        Err(error) => failure(NodeError::Crash, &format!("{error:#}")),
    };

    let is_sound = matches!(
        completion,
        Some(Completion::Answer(_) | Completion::Failure { error: NodeError::Malformed, .. })
    );
    let mut leftovers = vec![tmp, schema_file];
    match (session, job.shared_session) {
        (Some(session), Some(instance)) if is_sound => {
            drop(sessions.0.borrow_mut().insert(instance, session))
        }
        (session, _) => leftovers.extend(session.map(|session| session.home)),
    }
    // Nothing waits for this, and the run's end removes whatever it misses.
    tokio::task::spawn_blocking(move || leftovers.iter().try_for_each(|path| remove_tree(path)));
    run.report(match completion {
        Some(completion) => Report::Ended { execution, completion },
        None => Report::Cancelled { execution },
    })
    .await;
}

impl Session {
    async fn new(run: &Run, execution: u64) -> anyhow::Result<Self> {
        let home =
            run.private_folder(run.folder.scratch().join(format!("home-{execution}")), run.user).await?;
        Ok(Self { home, id: None, tokens_so_far: Usage::default() })
    }
}

/// What is wrong with the agent's last answer.
struct Malformed(String);

struct Conversation<'a, 'run> {
    run: &'run Run,
    job: &'a Job,
    harness: &'static dyn Harness,
    session: &'a mut Session,
    expected: Expected,
    tmp: PathBuf,
    schema_file: PathBuf,
    log: &'a mut Logger<'run>,
    cancel: &'a CancellationToken,
}

impl Conversation<'_, '_> {
    /// Takes turns until there is a valid answer, or no try is left. An error is a crash.
    async fn hold(mut self) -> anyhow::Result<Result<Value, Malformed>> {
        let name = self.harness.name();
        let first_prompt = prompt::task(self.job, self.expected.schema());
        let (mut prompt, mut corrections, mut has_retried, mut doubt_key) =
            (first_prompt.clone(), 0, false, false);
        loop {
            let session_before = self.session.id.clone();
            let (ending, may_retry) = self.turn(&prompt, std::mem::take(&mut doubt_key)).await?;
            match ending {
                Ending::Answered(text) => match self.expected.read(&text, &self.run.redactor) {
                    Ok(answer) => return Ok(Ok(answer)),
                    Err(problem) if corrections == MAX_CORRECTIONS => return Ok(Err(Malformed(problem))),
                    Err(problem) => {
                        self.log
                            .note(Level::Warn, &format!("Asking {name} for a correction: {problem}"))
                            .await;
                        corrections += 1;
                        prompt = match self.session.id {
                            Some(_) => prompt::correction(&problem, self.expected.schema()),
                            None => first_prompt.clone(),
                        };
                    }
                },
                Ending::KeyRefused if !has_retried => {
                    // The CLI was cut off before it saved this turn.
                    (self.session.id, has_retried, doubt_key) = (session_before, true, true);
                }
                Ending::KeyRefused => bail!("{name} failed: the provider refused the key"),
                Ending::Failed(cause) if may_retry && !has_retried => {
                    self.log
                        .note(Level::Warn, &format!("{name} failed, and gets one more try: {cause}"))
                        .await;
                    has_retried = true;
                    if self.session.id.is_some() {
                        prompt = prompt::CONTINUE.to_owned();
                    }
                }
                Ending::Failed(cause) => bail!("{name} failed: {cause}"),
            }
        }
    }

    /// Runs the CLI once. Also returns whether a failure deserves another try.
    async fn turn(&mut self, prompt: &str, doubt_key: bool) -> anyhow::Result<(Ending, bool)> {
        let mut variables = self.variables()?;
        let turn = Turn {
            job: self.job,
            home: &self.session.home,
            session: self.session.id.as_deref(),
            schema: self.expected.schema(),
            schema_file: &self.schema_file,
            doubt_key,
        };
        let arguments = self.harness.command(&turn, &mut variables)?;
        let program = Program {
            name: self.harness.program().to_owned(),
            arguments,
            variables,
            folder: self.run.folder.workspace(),
            user: self.run.user,
            may_gain_privileges: false,
            input: prompt.to_owned(),
        };
        let (transcript, mut ending) =
            turn::take(self.run, self.harness, &program, self.log, self.cancel).await?;

        let usage = match transcript.session_tokens {
            Some(total) => total.since(std::mem::replace(&mut self.session.tokens_so_far, total)),
            None => transcript.turn_tokens,
        };
        self.run.report(Report::TokensUsed { execution: self.job.execution.number, usage }).await;
        if self.cancel.is_cancelled() {
            bail!("the execution was stopped");
        }
        let may_retry = self.harness.may_retry(&transcript);
        match (&self.session.id, transcript.session) {
            (Some(asked), Some(got)) if *asked != got && matches!(ending, Ending::Answered(_)) => {
                ending = Ending::Failed(format!("it answered in session {got} when asked to resume {asked}"));
            }
            (None, got) => self.session.id = got,
            _ => {}
        }
        Ok((ending, may_retry))
    }

    fn variables(&self) -> anyhow::Result<Variables> {
        let mut variables = self.run.variables(&self.session.home);
        variables.insert("TMPDIR".to_owned(), self.tmp.display().to_string());
        let of_lane = lane_connection(self.job.lane).1.concat();
        for (key, name) in
            self.job.connections.iter().flat_map(|(key, names)| names.iter().map(move |name| (key, name)))
        {
            if ["HOME", "PATH", "TMPDIR", "ZEROSHOT_TOOLS"].contains(&name.as_str()) {
                bail!("the connection {key} may not set {name}, which the server sets itself");
            }
            let value = self.run.secrets.field(key, name).with_context(|| format!("{name} has no value"))?;
            // A pasted key often brings a line end along, which no HTTP header can hold.
            let value = if of_lane.contains(&name.as_str()) {
                value.trim_start_matches('\u{feff}').trim()
            } else {
                value
            };
            variables.insert(name.clone(), value.to_owned());
        }
        Ok(variables)
    }
}
