//! One execution of an agent node: its session, its folders, its deadline and its outcome.

mod answer;
mod calls;
mod conversation;
mod environment;
mod events;
mod mailbox;
mod prompt;
mod turn;
mod waits;

use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use anyhow::{Context, bail};
use tokio_util::sync::CancellationToken;
use zeroshot_graph::{Name, NodeError};
use zeroshot_protocol::event::{Completion, Level, Origin};
use zeroshot_protocol::link::Job;

use self::answer::Expected;
use self::conversation::{Conversation, MAX_CORRECTIONS, Malformed};
use self::environment::Environment;
pub use self::mailbox::Mailbox;
use self::waits::Waits;
use crate::checks::{AtWork, Checks, Listener};
use crate::folder::remove_trees;
use crate::home::Homes;
use crate::run::{Logger, Run};
use crate::search_path::locate;
use crate::sessions::{Session, Sessions};

/// Fails unless each CLI is on the agents' `PATH`, and the run's user can reach it.
pub async fn find(run: &Run, programs: Vec<Name>) -> anyhow::Result<()> {
    let path = run.path();
    run.as_user(move || {
        let missing: Vec<_> = programs.iter().map(Name::as_str).filter(|name| locate(name, &path).is_none()).collect();
        if !missing.is_empty() {
            bail!(
                "The agent CLI {} was not found, or the run's user cannot reach it. Install it on the server or in \
                 the runs' image (see --run-path), or into $ZEROSHOT_TOOLS/bin from a hook. The agents' PATH is {path}",
                missing.join(" and ")
            );
        }
        Ok(())
    })
    .await
}

/// What a run's executions share.
#[derive(Clone, Copy)]
pub struct Shared<'a> {
    pub run: &'a Run,
    pub homes: &'a Homes<'a>,
    pub sessions: &'a Sessions<'a>,
    pub checks: &'a Checks<'a>,
    /// Cancelled when the whole run is stopped, as for a suspension.
    pub stop: &'a CancellationToken,
}

/// Runs a job to its end and reports the outcome.
pub async fn execute(
    shared: Shared<'_>,
    job: &Job,
    at_work: AtWork<'_>,
    mailbox: &Mailbox,
    cancel: &CancellationToken,
) {
    let Shared { run, homes, sessions, checks, stop } = shared;
    let execution = job.execution.number;
    let mut log = Logger::new(run, Origin::Agent, Some(job.execution.clone()));
    let continues_session = job.shares_session || job.resumed.is_some();
    let mut session = if continues_session { sessions.take(homes, job.instance).await } else { None };
    let tmp = run.tmp.join(execution.to_string());
    let schema_file = run.folder.internal().join(format!("schema-{execution}.json"));
    let input_pipe = run.folder.internal().join(format!("input-{execution}"));

    let limit = job.timeout.unwrap_or(Duration::MAX);
    let mut out_of_time = false;
    let mut has_waited = false;
    let executing = async {
        let session = match &mut session {
            Some(session) => session,
            none => none.insert(Session::new(homes, execution).await?),
        };
        let harness = zeroshot_agents::named(job.lane.harness.as_str())?;
        let expected = Expected::new(&job.contract, harness.schema_dialect());
        run.private_folder(tmp.clone(), run.user).await?;
        tokio::fs::write(&schema_file, expected.schema()).await.context("cannot write the answer's schema")?;
        tokio::fs::set_permissions(&schema_file, PermissionsExt::from_mode(0o644)).await?;
        let has_checks = !job.check_plan.checks.is_empty();
        let listener = if has_checks { Some(Listener::open(run, execution).await?) } else { None };
        let commands = listener.as_ref().map(Listener::folder);
        let Environment { variables, gate, proxy } =
            Environment::open(run, job, harness, &session.home, &tmp, commands).await?;
        if let Err(field) = &proxy {
            let notice = format!(
                "With {field}, {} cannot use the model proxy: the agent can read its credential, and its usage is \
                 counted only after each turn",
                harness.name()
            );
            log.note(Level::Warn, &notice).await;
        }
        let waits = Waits::new(shared, job, mailbox, gate, session, harness.session_paths());
        // A timeout or a provider's refusal cancels only this token.
        let end_turns = cancel.child_token();
        let conversation = Conversation {
            run,
            checks,
            heard: 0,
            check_report: None,
            job,
            harness,
            session,
            mailbox,
            expected,
            variables,
            proxy_url: proxy.as_ref().ok().map(|proxy| proxy.url.as_str()),
            waits: &waits,
            schema_file: &schema_file,
            input_pipe: &input_pipe,
            log: &mut log,
            cancel: &end_turns,
        };
        // Each function around it would otherwise hold another copy of this large future.
        let conversing = Box::pin(conversation.run_with_repairs());
        let working = async {
            // It ends with the work itself, since the agent that finishes next must see that it is the last.
            let _at_work = at_work;
            let (outcome, is_late) = match &proxy {
                Ok(proxy) => proxy.serve_during(conversing).await,
                Err(_) => conversing.await,
            };
            out_of_time = is_late;
            outcome
        };
        let working = waits.report_during(&end_turns, working);
        let outcome = match &listener {
            Some(listener) => listener.serve_during(checks, &job.check_plan, working).await,
            None => working.await,
        };
        has_waited = waits.has_waited();
        if has_waited && stop.is_cancelled() {
            sessions.keep(job.instance, waits.session(), harness.session_paths());
        }
        outcome.with_context(|| format!("{} failed", harness.name()))?
    };
    let outcome: anyhow::Result<_> = executing.await;
    log.flush().await;

    let failure = |error, cause| Some(Completion::Failure { error, cause });
    let is_suspended = has_waited && stop.is_cancelled();
    let completion = match outcome {
        Ok(Ok(answer)) => Some(Completion::Answer(answer)),
        _ if out_of_time => failure(NodeError::Timeout, format!("there was no answer within its {limit:?}")),
        _ if cancel.is_cancelled() => None,
        Ok(Err(Malformed(problem))) => {
            failure(NodeError::Malformed, format!("after {MAX_CORRECTIONS} corrections, {problem}"))
        }
        Err(error) => failure(NodeError::Crash, format!("{error:#}")),
    };

    let can_continue =
        matches!(completion, Some(Completion::Answer(_) | Completion::Failure { error: NodeError::Malformed, .. }));
    let mut leftovers = vec![tmp, schema_file, input_pipe];
    if has_waited && !is_suspended {
        sessions.end_wait(job.instance).await;
    }
    if let Some(session) = session.filter(|_| !is_suspended) {
        if can_continue
            && job.shares_session
            && let Ok(harness) = zeroshot_agents::named(job.lane.harness.as_str())
        {
            sessions.keep(job.instance, session, harness.session_paths());
        } else {
            leftovers.push(session.home);
        }
    }
    // Nothing waits for this, and the run's end removes whatever it misses.
    tokio::task::spawn_blocking(move || remove_trees(leftovers));
    run.report_end(execution, completion).await;
}
