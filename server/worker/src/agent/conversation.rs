//! The turns of one execution: what follows a bad answer, a failed provider or a refused key.

mod denial;
mod direct;
mod repairs;

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, bail};
use serde_json::Value;
use tokio_util::sync::CancellationToken;
use zeroshot_agents::{Ending, Harness, Launch, Transcript, Turn};
use zeroshot_protocol::event::Level;
use zeroshot_protocol::intervention::Steer;
use zeroshot_protocol::link::{Job, Report};

use super::answer::Expected;
use super::calls::Calls;
use super::turn::Steering;
use super::waits::Waits;
use super::{Mailbox, prompt, turn};
use crate::checks::Checks;
use crate::process::{Input, Program};
use crate::run::{Logger, Run, Variables};
use crate::sessions::Session;

pub const MAX_CORRECTIONS: u32 = 2;

/// What is wrong with the agent's last answer.
pub struct Malformed(pub String);

/// What the next turn's prompt is.
#[derive(PartialEq)]
enum Next {
    Task,
    Steering,
    /// Holds what was wrong with the answer.
    Correction(String),
    Continuation,
    /// The checks have not passed on the files.
    Repair,
}

pub(super) struct Conversation<'a, 'run> {
    pub run: &'run Run,
    pub checks: &'a Checks<'a>,
    /// How many of the mailbox's messages the conversation is known to have.
    pub heard: usize,
    /// Why the checks did not pass on the agent's last answer.
    pub check_report: Option<String>,
    pub job: &'a Job,
    pub harness: &'static dyn Harness,
    pub session: &'a mut Session,
    pub mailbox: &'a Mailbox,
    pub expected: Expected,
    pub variables: Variables,
    /// `None` for a lane that is not proxied.
    pub proxy_url: Option<&'a str>,
    pub waits: &'a Waits<'a>,
    pub schema_file: &'a Path,
    /// Where a CLI that speaks JSON-RPC gets its requests.
    pub input_pipe: &'a Path,
    pub log: &'a mut Logger<'run>,
    pub cancel: &'a CancellationToken,
}

impl Conversation<'_, '_> {
    /// Takes turns until there is a valid answer, or no try is left. An error is a crash.
    async fn run(&mut self, mut next: Next) -> anyhow::Result<Result<Value, Malformed>> {
        let name = self.harness.name();
        let mut corrections = 0;
        let mut first_failure = None;
        let mut first_denial = None;
        loop {
            if next == Next::Task {
                self.heard = 0;
            }
            let carried = self.mailbox.count();
            let prompt = self.prompt(&next, &self.mailbox.after(self.heard));
            let (transcript, ending) = match self.turn(&prompt, carried, false).await? {
                (_, Ending::KeyRefused) => self.turn(&prompt, carried, true).await?,
                taken => taken,
            };
            first_denial = first_denial.or(transcript.first_denial.clone());
            // The CLI was interrupted before it had saved its session, or setup has installed a version that cannot read it.
            let is_lost = self.session.is_unverified && transcript.session.is_none();
            match ending {
                Ending::Interrupted => {
                    self.log.note(Level::Info, &format!("Interrupted {name}, to pass on a message")).await;
                    self.session.is_unverified = true;
                    // A CLI that was ended before its model spoke may not have saved the prompt, which is repeated.
                    if transcript.has_model_output {
                        self.heard = carried;
                        next = Next::Steering;
                    }
                }
                Ending::Answered(_) if self.mailbox.count() > carried => {
                    self.heard = carried;
                    next = self.if_resumable(Next::Steering);
                }
                Ending::Answered(text) => match self.expected.read(&text, &self.run.answer_redactor) {
                    Ok(answer) => {
                        self.heard = carried;
                        self.refuse_empty_success(first_denial).await?;
                        return Ok(Ok(answer));
                    }
                    Err(problem) if corrections == MAX_CORRECTIONS => return Ok(Err(Malformed(problem))),
                    Err(problem) => {
                        self.log.note(Level::Warn, &format!("Asking {name} for a correction: {problem}")).await;
                        corrections += 1;
                        self.heard = carried;
                        next = self.if_resumable(Next::Correction(problem));
                    }
                },
                // The CLI has given up on a request that is held, or has met the limit by itself.
                Ending::Failed(cause) if self.waits.gate.blocker().is_some() => {
                    self.log.note(Level::Info, &format!("{name} has given up for now: {cause}")).await;
                    self.session.is_unverified = true;
                    if transcript.has_model_output {
                        self.heard = carried;
                        next = self.if_resumable(Next::Continuation);
                    }
                }
                Ending::Failed(cause) if first_failure.is_none() && !is_lost && self.harness.may_retry(&transcript) => {
                    self.log.note(Level::Warn, &format!("{name} failed, and gets one more try: {cause}")).await;
                    first_failure = Some(cause);
                    // A turn that never opened its session has not passed the prompt on.
                    if transcript.session.is_some() {
                        next = Next::Continuation;
                    }
                }
                Ending::Failed(cause) if self.session.is_unverified => {
                    let notice = format!("{name} did not resume its stored conversation, and starts afresh: {cause}");
                    self.log.note(Level::Debug, &notice).await;
                    self.session.reset();
                    next = Next::Task;
                }
                Ending::Failed(cause) => match first_failure.filter(|first| *first != cause) {
                    Some(first) => bail!("{name} failed: {cause}. Before that: {first}"),
                    None => bail!("{name} failed: {cause}"),
                },
                Ending::KeyRefused => bail!("{name} failed: the provider refused the key"),
            }
        }
    }

    /// `steers` are the messages that the conversation lacks.
    fn prompt(&self, next: &Next, steers: &[Steer]) -> String {
        let schema = self.expected.schema();
        let check_report = self.check_report.as_deref();
        match next {
            Next::Task => prompt::task(self.job, &self.run.spec.context, steers, check_report, schema),
            Next::Repair => prompt::repair(check_report.unwrap_or_default(), steers, schema),
            Next::Continuation => prompt::continuation(steers),
            Next::Correction(problem) if steers.is_empty() => prompt::correction(problem, schema),
            Next::Correction(_) | Next::Steering => prompt::steering(steers, schema),
        }
    }

    fn if_resumable(&self, next: Next) -> Next {
        if self.session.id.is_some() { next } else { Next::Task }
    }

    /// Runs the CLI once. With this prompt, it has the first `carried` of the mailbox's messages.
    async fn turn(
        &mut self,
        prompt: &str,
        carried: usize,
        fail_fast_on_bad_key: bool,
    ) -> anyhow::Result<(Transcript, Ending)> {
        // The proxy holds each request, but a CLI that goes past it can be held only here.
        if self.proxy_url.is_none() {
            self.cancel.run_until_cancelled(self.waits.gate.pass()).await;
        }
        self.cancel.run_until_cancelled(self.waits.gate.until(|state| state.blocker.is_none())).await;
        if self.cancel.is_cancelled() {
            bail!("the execution was stopped");
        }
        self.waits.note_session(self.session);
        let mut variables = self.variables.clone();
        let turn = Turn {
            job: self.job,
            prompt,
            proxy_url: self.proxy_url,
            workspace: &self.run.folder.workspace(),
            home: &self.session.home,
            cache: &self.run.folder.tools().join(".cache"),
            unused_id: &uuid::Uuid::new_v4().to_string(),
            session: self.session.id.as_deref(),
            schema: self.expected.schema(),
            schema_file: self.schema_file,
            fail_fast_on_bad_key,
        };
        let Launch { arguments, files, prompt: escaped, calls } = self.harness.launch(&turn, &mut variables)?;
        for (path, content) in files {
            let path = self.session.home.join(path);
            self.run
                .as_user(move || write_private(&path, &content))
                .await
                .context("cannot write the agent's settings")?;
        }
        let (input, pipe) = if calls.is_empty() {
            (Input::Text(escaped.unwrap_or_else(|| prompt.to_owned())), Calls::default())
        } else {
            (Input::File(self.input_pipe.to_owned()), Calls::open(self.input_pipe.to_owned()).await?)
        };
        let program = Program {
            name: self.harness.program().to_owned(),
            arguments,
            variables,
            folder: self.run.folder.workspace(),
            user: self.run.user,
            may_gain_privileges: false,
            is_trusted: false,
            input,
        };
        let mut transcript = Transcript::opening_with(calls);
        transcript.is_resumed = self.session.id.is_some();
        let process = turn::CliProcess {
            run: self.run,
            checks: self.checks,
            harness: self.harness,
            program: &program,
            waits: self.waits,
            cancel: self.cancel,
        };
        let steering = Steering { job: self.job, mailbox: self.mailbox, carried };
        let ending = process.run(pipe, steering, &mut transcript, self.log).await?;

        let usage = match transcript.session_tokens {
            Some(total) => total.since(std::mem::replace(&mut self.session.tokens_so_far, total)),
            None => transcript.turn_tokens,
        };
        // An interrupted CLI saves its session, so its next total has this turn's tokens.
        if matches!(ending, None | Some(Ending::Interrupted)) && transcript.session_tokens.is_none() {
            self.session.tokens_so_far = self.session.tokens_so_far.plus(usage);
        }
        self.run.report(Report::TokensUsed { execution: self.job.execution.number, usage }).await;
        if self.proxy_url.is_none() {
            self.account_for_direct_turn(usage, &transcript, ending.as_ref());
        }
        self.waits.note_session(self.session);
        if let Some(id) = &transcript.session {
            self.waits.note_session_id(id);
        }
        let ending = match (ending.context("the execution was stopped")?, &self.session.id, &transcript.session) {
            (Ending::Answered(_), Some(asked), Some(got)) if asked != got => {
                Ending::Failed(format!("it answered in session {got} when asked to resume {asked}"))
            }
            (ending, ..) => ending,
        };
        if matches!(ending, Ending::Answered(_)) || usage.output > 0 {
            self.session.is_unverified = false;
        }
        // A CLI that we cut off may not have saved its session.
        if self.session.id.is_none() && ending != Ending::KeyRefused {
            self.session.id = transcript.session.clone();
        }
        Ok((transcript, ending))
    }
}

fn write_private(path: &Path, content: &Value) -> anyhow::Result<()> {
    if let Some(folder) = path.parent() {
        fs::create_dir_all(folder)?;
    }
    // An earlier turn's agent may have put anything there, such as a pipe that never opens.
    let _ = fs::remove_file(path);
    let mut file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
    Ok(file.write_all(content.to_string().as_bytes())?)
}
