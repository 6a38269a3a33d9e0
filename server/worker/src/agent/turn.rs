//! One process of an agent's CLI, from its prompt to the end of everything that it started.

use std::pin::pin;
use std::process::ExitStatus;
use std::time::Duration;

use tokio_util::sync::CancellationToken;
use zeroshot_agents::{Ending, Harness, Progress, Transcript};
use zeroshot_protocol::event::Level;
use zeroshot_protocol::link::Job;

use super::Mailbox;
use super::calls::Calls;
use super::events::{Events, Line, MAX_EVENT_BYTES};
use super::waits::Waits;
use crate::checks::{COMMAND, Checks};
use crate::output::{LastLines, Lines};
use crate::process::{Pipe, Program};
use crate::run::{Logger, Run};

/// How long a CLI may live on after its final event, to save its session.
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);
/// How long an agent that had to answer early may wait for its background command, which may be a server.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(600);

pub struct CliProcess<'a> {
    pub run: &'a Run,
    pub checks: &'a Checks<'a>,
    pub harness: &'a dyn Harness,
    pub program: &'a Program,
    pub waits: &'a Waits<'a>,
    pub cancel: &'a CancellationToken,
}

/// The turn's prompt brings the conversation up to the first `carried` messages. Any further one interrupts it.
pub struct Steering<'a> {
    pub job: &'a Job,
    pub mailbox: &'a Mailbox,
    pub carried: usize,
}

impl Steering<'_> {
    async fn report_received(&self, run: &Run) {
        self.mailbox.report_received(run, self.job, self.carried).await;
    }
}

impl CliProcess<'_> {
    /// Runs the CLI to its end. `None` if the turn was cancelled before its final event.
    pub async fn run(
        self,
        mut calls: Calls,
        steering: Steering<'_>,
        transcript: &mut Transcript,
        log: &mut Logger<'_>,
    ) -> anyhow::Result<Option<Ending>> {
        let Self { run, checks, harness, program, waits, cancel } = self;
        let (stdout, stdout_writer) = Pipe::new()?;
        let (stderr, stderr_writer) = Pipe::new()?;
        let mut process = run.start(program, stdout_writer, stderr_writer, cancel).await?;
        let mut events = if transcript.unsent.is_empty() { Events::default() } else { Events::framed() };
        // Output that is not an event is masked as one text, since a secret may have several lines.
        let mut printed = Lines::new(&run.redactor);
        let mut stderr_lines = Lines::new(&run.redactor);
        let mut stderr_tail = LastLines::default();

        let mut deadline = pin!(tokio::time::sleep(EXIT_TIMEOUT));
        let mut progress = Progress::Working;
        let mut results = 0;
        let exit = loop {
            calls.queue(transcript.unsent.drain(..));
            tokio::select! {
                exit = process.exit() => break Some(exit),
                () = &mut deadline, if progress != Progress::Working => break None,
                () = calls.write() => {}
                // Only a session that has been opened can be resumed.
                () = steering.mailbox.has_more_than(steering.carried),
                    if transcript.session.is_some() && progress != Progress::Finished => {
                    transcript.ending = Some(Ending::Interrupted);
                    break None;
                }
                bytes = stderr.read() => log_stderr(stderr_lines.push(&bytes), &mut stderr_tail, log).await,
                bytes = stdout.read() => {
                    read(harness, events.push(&bytes), &mut printed, transcript);
                    // Whatever an agent does is logged. The line for a check's own request may come after the request.
                    if transcript.unlogged.iter().any(|(_, text)| !text.contains(COMMAND)) {
                        checks.agents.note_activity();
                    }
                    log.messages(std::mem::take(&mut transcript.unlogged)).await;
                }
            }
            if transcript.ending == Some(Ending::KeyRefused) {
                break None;
            }
            if let Some(id) = &transcript.session {
                waits.note_session_id(id);
                steering.report_received(run).await;
            }
            let has_changed = transcript.progress() != progress || transcript.results != results;
            if has_changed && !cancel.is_cancelled() {
                progress = transcript.progress();
                results = transcript.results;
                match progress {
                    Progress::Working => {}
                    Progress::AwaitingCommand => {
                        let notice =
                            format!("Waiting up to {COMMAND_TIMEOUT:?} for {}'s background command", harness.name());
                        log.note(Level::Info, &notice).await;
                        deadline.set(tokio::time::sleep(COMMAND_TIMEOUT));
                    }
                    Progress::Finished => {
                        calls.close();
                        deadline.set(tokio::time::sleep(EXIT_TIMEOUT));
                    }
                }
            }
        };
        // What a CLI says as it is being ended, such as that its commands were killed, does not change its answer.
        if exit.is_none() {
            transcript.ending = transcript.take_ending();
        }
        process.stop().await;
        let mut last_lines = events.push(&stdout.rest());
        last_lines.extend(events.finish());
        read(harness, last_lines, &mut printed, transcript);
        log_plain_output(harness, printed.finish(b""), transcript);
        transcript.finish_message();
        log.messages(std::mem::take(&mut transcript.unlogged)).await;
        log_stderr(stderr_lines.finish(&stderr.rest()), &mut stderr_tail, log).await;

        if cancel.is_cancelled() {
            return Ok(transcript.take_ending().filter(|_| progress == Progress::Finished));
        }
        let ending = ending_of(transcript, exit.transpose()?, &stderr_tail);
        if matches!(ending, Ending::Answered(_)) {
            steering.report_received(run).await;
        }
        Ok(Some(ending))
    }
}

async fn log_stderr(lines: Vec<String>, stderr_tail: &mut LastLines, log: &mut Logger<'_>) {
    stderr_tail.extend(&lines);
    let lines = lines.iter().map(|line| line.trim_end()).filter(|line| !line.is_empty());
    log.lines(Level::Debug, lines.map(|line| format!("[stderr] {line}")).collect()).await;
}

fn read(harness: &dyn Harness, lines: Vec<Line>, printed: &mut Lines<'_>, transcript: &mut Transcript) {
    for line in lines {
        match line {
            _ if transcript.ending.is_some() => {}
            Line::Event(event) => harness.read(&event, transcript),
            Line::Text(text) => log_plain_output(harness, printed.push(text.as_bytes()), transcript),
            Line::Oversized { bytes } => {
                let notice = format!("An event of {bytes} bytes was cut here; the limit is {MAX_EVENT_BYTES}");
                transcript.log(Level::Warn, notice);
            }
        }
    }
}

fn log_plain_output(harness: &dyn Harness, lines: Vec<String>, transcript: &mut Transcript) {
    for line in lines.iter().map(|line| line.trim()).filter(|line| !line.is_empty()) {
        transcript.log(Level::Debug, format!("{} printed: {line}", harness.name()));
    }
}

/// `exit` is `None` if we ended the CLI after its final event.
fn ending_of(transcript: &mut Transcript, exit: Option<ExitStatus>, stderr_tail: &LastLines) -> Ending {
    let stderr = stderr_tail.labelled("; its last lines on stderr: ");
    match (transcript.take_ending(), exit) {
        (Some(Ending::Answered(_)), Some(status)) if !status.success() => {
            Ending::Failed(format!("it answered, but then ended with {status}{stderr}"))
        }
        (Some(ending), _) => ending,
        (None, exit) => {
            let status = exit.map(|status| format!(" with {status}")).unwrap_or_default();
            let error = transcript.last_error.as_ref().map(|error| format!("; its last error: {error}"));
            Ending::Failed(format!("it ended{status} and gave no answer{}{stderr}", error.unwrap_or_default()))
        }
    }
}
