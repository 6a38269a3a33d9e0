//! What hooks and checks share: Bash, and output that goes to the log as it comes.

use std::path::PathBuf;
use std::time::Duration;

use tokio_util::sync::CancellationToken;
use zeroshot_protocol::event::Level;

use crate::output::Lines;
use crate::process::{Input, Pipe, Process, Program};
use crate::run::{Logger, Run, Variables};

/// How long an unfinished line, such as `Downloading...`, waits for its end before it is logged.
const UNFINISHED_LINE_TIMEOUT: Duration = Duration::from_secs(1);

/// It runs as the run's user, and ends at the first command that fails.
pub fn bash(run: &Run, script: &str, variables: Variables, folder: PathBuf) -> Program {
    Program {
        name: "/bin/bash".to_owned(),
        arguments: ["--noprofile", "--norc", "-e", "-o", "pipefail", "-c", "--", script].map(String::from).into(),
        variables,
        folder,
        user: run.user,
        may_gain_privileges: false,
        is_trusted: false,
        input: Input::NONE,
    }
}

/// Both streams of a script. `E` keeps the part of them that would explain a failure.
pub struct Output<'a, E> {
    pipe: Pipe,
    lines: Lines<'a>,
    pub log: Logger<'a>,
    pub excerpt: E,
}

impl<'a, E: Default + for<'line> Extend<&'line String>> Output<'a, E> {
    pub async fn start(
        run: &'a Run,
        program: &Program,
        log: Logger<'a>,
        stop: &CancellationToken,
    ) -> anyhow::Result<(Process, Self)> {
        let (pipe, writer) = Pipe::new()?;
        let process = run.start(program, writer.try_clone()?, writer, stop).await?;
        Ok((process, Self { pipe, lines: Lines::new(&run.redactor), log, excerpt: E::default() }))
    }

    /// Ends whatever the script has left running, and logs the rest.
    pub async fn finish(mut self, process: Process) -> Self {
        self.log_until(process.stop()).await;
        let lines = self.lines.finish(&self.pipe.rest());
        self.write(lines).await;
        self.log.flush().await;
        self
    }

    pub async fn log_until<T>(&mut self, end: impl Future<Output = T>) -> T {
        let mut end = std::pin::pin!(end);
        loop {
            let lines = tokio::select! {
                biased;
                outcome = &mut end => return outcome,
                bytes = self.pipe.read() => self.lines.push(&bytes),
                () = tokio::time::sleep(UNFINISHED_LINE_TIMEOUT), if self.lines.has_unfinished() => {
                    Vec::from_iter(self.lines.take_unfinished())
                }
            };
            self.write(lines).await;
        }
    }

    /// Logs all that has been printed so far.
    pub async fn catch_up(&mut self) {
        // While a service holds the pipe, its next bytes could complete a secret.
        let is_closed = self.pipe.is_closed();
        let bytes = self.pipe.rest();
        let mut lines = if is_closed { self.lines.finish(&bytes) } else { self.lines.push(&bytes) };
        lines.extend(self.lines.take_unfinished());
        self.write(lines).await;
    }

    async fn write(&mut self, lines: Vec<String>) {
        self.excerpt.extend(&lines);
        self.log.lines(Level::Info, lines).await;
    }
}
