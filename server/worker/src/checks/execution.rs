//! Runs one check's script to its end.

use std::collections::HashSet;
use std::time::Instant;

use anyhow::ensure;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;
use zeroshot_protocol::checks::{CheckOutcome, CheckResult};
use zeroshot_protocol::event::Origin;
use zeroshot_protocol::link::Report;
use zeroshot_protocol::project::Check;

use super::Checks;
use super::results::Subject;
use crate::differ::listed;
use crate::digest::digest;
use crate::file_times::{ChangeTime, has_changed_since};
use crate::folder::remove_trees;
use crate::output::CheckOutput;
use crate::process::within;
use crate::run::{Logger, Variables};
use crate::script::{Output, bash};

/// Bash's statuses for a command that it cannot execute, and for one that it cannot find.
const CANNOT_START: [i32; 2] = [126, 127];
/// Beside those of models. An operator or a submitter may have passed them to all of a run's programs.
const CREDENTIAL_VARIABLES: [&str; 7] = [
    "GH_TOKEN",
    "GITHUB_TOKEN",
    "GITLAB_TOKEN",
    "GITEA_TOKEN",
    "ANTHROPIC_AUTH_TOKEN",
    "CLAUDE_CODE_OAUTH_TOKEN",
    "CODEX_API_KEY",
];

#[derive(Clone)]
pub(super) struct CheckRun {
    pub result: CheckResult,
    /// Such as `exit status: 1`.
    detail: String,
    /// The part of it that matters for a failure.
    pub output: String,
    /// The paths of what it wrote, once that has been undone.
    pub undone: Vec<String>,
}

/// How a script has ended.
struct Ending {
    outcome: CheckOutcome,
    detail: String,
    output: String,
}

impl CheckRun {
    /// Such as `The check tests failed after 2.0 s (exit status: 1)`.
    pub fn summary(&self) -> String {
        let CheckResult { name, outcome, .. } = &self.result;
        match outcome {
            CheckOutcome::Passed => format!("The check {name} passed in {}", self.result.time()),
            CheckOutcome::NotStarted => format!("The check {name} could not start ({})", self.detail),
            _ => format!("The check {name} {} after {} ({})", outcome.in_words(), self.result.time(), self.detail),
        }
    }

    /// For an agent.
    pub fn report(&self) -> String {
        let mut report = match self.output.trim_end() {
            _ if self.result.has_passed() => format!("{}.", self.summary()),
            "" => format!("{}. It printed nothing.", self.summary()),
            output => format!("{}. Its output:\n\n{output}", self.summary()),
        };
        if !self.undone.is_empty() {
            report += &format!("\n\n{}", undo_notice(&self.result.name, &self.undone));
        }
        report
    }
}

pub(super) fn undo_notice(check: &str, paths: &[String]) -> String {
    format!("What the check {check} wrote is no part of the change, and has been undone: {}", listed(paths))
}

impl Checks<'_> {
    /// The files must be those of `subject`. It fails if it is cancelled.
    pub(super) async fn execute(
        &self,
        check: &Check,
        subject: &Subject,
        cancel: &CancellationToken,
    ) -> anyhow::Result<CheckRun> {
        let files = if subject.is_on_old_code { "the new tests with the old code, the tree" } else { "the tree" };
        self.log(&format!("Running {} on {files} {}: {}", check.name, subject.tree(), check.run)).await;
        self.files.add_to_index(&subject.change).await;
        let since = ChangeTime::before_now()?;
        let began = Instant::now();
        let ended = self.run_script(check, cancel).await;
        let duration = began.elapsed();
        let workspace = self.run.folder.workspace();
        let has_output = self.run.as_user(move || Ok(has_changed_since(&workspace, since, &HashSet::new()))).await?;
        self.results.note_run(check, subject, has_output);
        if cancel.is_cancelled() {
            self.log(&format!("The check {} was stopped", check.name)).await;
        }
        ensure!(!cancel.is_cancelled(), "the check was stopped");
        let Ending { outcome, detail, output } = ended.unwrap_or_else(|error| Ending {
            outcome: CheckOutcome::NotStarted,
            detail: format!("{error:#}"),
            output: String::new(),
        });
        let result = CheckResult {
            name: check.name.clone(),
            tree: subject.tree().to_owned(),
            command: digest(&check.run),
            environment: subject.environment.clone(),
            outcome,
            duration,
            is_on_old_code: subject.is_on_old_code,
        };
        let check_run = CheckRun { result, detail, output, undone: Vec::new() };
        self.log(&check_run.summary()).await;
        Ok(check_run)
    }

    pub(super) async fn record(&self, result: &CheckResult) {
        self.results.remember(result);
        self.run.report(Report::Checked(result.clone())).await;
    }

    async fn run_script(&self, check: &Check, cancel: &CancellationToken) -> anyhow::Result<Ending> {
        let run = self.run;
        let home = self.homes.for_check().await?;
        // A Unix socket's path must be short.
        let tmp = run.private_folder(run.tmp.join(format!("c{:08x}", Uuid::new_v4().as_fields().0)), run.user).await?;
        let mut variables = without_credentials(run.variables(&home));
        variables.insert("TMPDIR".to_owned(), tmp.display().to_string());
        // Without it, some test runners watch for changes and never end.
        variables.entry("CI".to_owned()).or_insert_with(|| "true".to_owned());
        let program = bash(run, &check.run, variables, run.folder.workspace());

        let stop = cancel.child_token();
        let log = Logger::new(run, Origin::Check, None);
        let (mut process, mut output) = Output::<CheckOutput>::start(run, &program, log, &stop).await?;
        let (exit, out_of_time) = within(check.timeout, &stop, output.log_until(process.exit())).await;
        let output = output.finish(process).await.excerpt.into_text();
        // Nothing waits for this, and the run's end removes whatever it misses.
        tokio::task::spawn_blocking(move || remove_trees([home, tmp]));

        let (outcome, detail) = match exit {
            _ if out_of_time => (CheckOutcome::TimedOut, "the check's `timeout`".to_owned()),
            Ok(status) if status.success() => (CheckOutcome::Passed, String::new()),
            Ok(status) if status.code().is_some_and(|code| CANNOT_START.contains(&code)) => {
                (CheckOutcome::NotStarted, status.to_string())
            }
            Ok(status) => (CheckOutcome::Failed, status.to_string()),
            Err(error) => (CheckOutcome::NotStarted, format!("{error:#}")),
        };
        Ok(Ending { outcome, detail, output })
    }
}

fn without_credentials(mut variables: Variables) -> Variables {
    let is_credential = |name: &&str| name.contains("KEY") || name.contains("TOKEN");
    for name in zeroshot_agents::field_names().filter(is_credential).chain(CREDENTIAL_VARIABLES) {
        variables.remove(name);
    }
    variables
}
