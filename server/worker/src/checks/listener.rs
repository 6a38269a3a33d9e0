//! Gives one agent the command `zeroshot-check`, and takes its requests.
//!
//! The command is a Bash script, since the run's user need not be able to run this program's file. Bash can open no Unix
//! socket, so it connects over loopback, with a token that keeps other runs out.

use std::fs;
use std::net::Ipv4Addr;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, ensure};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;
use zeroshot_protocol::checks::CheckPlan;

use super::Checks;
use super::requests::Request;
use crate::digest::digest;
use crate::folder::allow_traversal;
use crate::run::{Run, blocking};

pub const COMMAND: &str = "zeroshot-check";
const SCRIPT: &str = include_str!("zeroshot-check");
const MAX_REQUEST_BYTES: u64 = 16 << 10;
const IO_TIMEOUT: Duration = Duration::from_secs(5);
/// Further ones wait in the socket's backlog.
const MAX_CONNECTIONS: usize = 64;

const PASSED: u8 = 0;
const NOT_PASSED: u8 = 1;
const NO_ANSWER: u8 = 2;

pub struct Listener {
    socket: TcpListener,
    token: String,
    folder: PathBuf,
}

impl Listener {
    pub async fn open(run: &Run, execution: u64) -> anyhow::Result<Self> {
        let socket = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.context("cannot listen for zeroshot-check")?;
        let token = Uuid::new_v4().simple().to_string();
        let script = SCRIPT.replace("@PORT@", &socket.local_addr()?.port().to_string()).replace("@TOKEN@", &token);
        let folder = run.folder.internal().join(format!("bin-{execution}"));
        let user = run.user;
        let installing = blocking(move || {
            fs::create_dir(&folder)?;
            allow_traversal(&folder, user)?;
            let file = folder.join(COMMAND);
            fs::write(&file, script)?;
            fs::set_permissions(&file, PermissionsExt::from_mode(0o755))?;
            Ok(folder)
        });
        Ok(Self { socket, token, folder: installing.await.context("cannot install zeroshot-check")? })
    }

    /// For the agent's `PATH`.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Answers requests for as long as `work` takes. Returns once no check of theirs is running.
    pub async fn serve_during<T>(&self, checks: &Checks<'_>, plan: &CheckPlan, work: impl Future<Output = T>) -> T {
        let done = CancellationToken::new();
        let serving = async {
            let mut connections = FuturesUnordered::new();
            loop {
                tokio::select! {
                    () = done.cancelled() => break,
                    Some(_) = connections.next() => {}
                    accepted = self.socket.accept(), if connections.len() < MAX_CONNECTIONS => match accepted {
                        // An error of a connection concerns only its caller, which says that it got no answer.
                        Ok((stream, _)) => connections.push(self.serve(checks, plan, stream, done.child_token())),
                        // The worker is out of descriptors for now.
                        Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
                    },
                }
            }
            connections.count().await
        };
        let working = async {
            let _cancel_at_end = done.drop_guard_ref();
            work.await
        };
        tokio::join!(working, serving).0
    }

    async fn serve(
        &self,
        checks: &Checks<'_>,
        plan: &CheckPlan,
        mut stream: TcpStream,
        cancel: CancellationToken,
    ) -> anyhow::Result<()> {
        let (reader, mut writer) = stream.split();
        let mut reader = BufReader::new(reader.take(MAX_REQUEST_BYTES));
        let mut line = String::new();
        let reading = timeout(IO_TIMEOUT, reader.read_line(&mut line));
        cancel.run_until_cancelled(reading).await.context("the agent has ended")???;
        let mut fields = line.split('\t').map(str::trim);
        let token = fields.next().unwrap_or_default();
        // Comparing digests takes a time that tells nothing about the token.
        ensure!(digest(token) == digest(&self.token), "the token is wrong");

        let request = Request { plan, is_in_background: fields.next() == Some("background"), cancel: &cancel };
        let names = Vec::from_iter(fields.filter(|name| !name.is_empty()));
        let mut answering = pin!(answer(checks, &names, &request));
        let (text, status) = tokio::select! {
            answer = &mut answering => answer,
            // An agent that has given up on its request may go on to edit the files.
            _ = reader.read_u8() => {
                cancel.cancel();
                answering.await
            }
        };
        let lines: String = text.lines().map(|line| format!(" {line}\n")).collect();
        Ok(timeout(IO_TIMEOUT, writer.write_all(format!("{lines}{status}\n").as_bytes())).await??)
    }
}

/// What the command prints, and its exit status.
async fn answer(checks: &Checks<'_>, names: &[&str], request: &Request<'_>) -> (String, u8) {
    let plan = request.plan;
    if let Some(unknown) = names.iter().find(|name| plan.checks.iter().all(|check| check.name != **name)) {
        let usage = "Usage: zeroshot-check [NAME]...\nWithout a name, it runs every check:";
        let known: String = plan.checks.iter().map(|check| format!("\n  {}", check.name)).collect();
        return match *unknown {
            "-h" | "--help" => (format!("{usage}{known}"), PASSED),
            _ => (format!("There is no check named {unknown}.\n{usage}{known}"), NO_ANSWER),
        };
    }
    let mut texts = Vec::new();
    let mut status = PASSED;
    for check in plan.checks.iter().filter(|check| names.is_empty() || names.contains(&check.name.as_str())) {
        match checks.answer(check, request).await {
            Ok(answer) => {
                status = status.max(if answer.has_passed { PASSED } else { NOT_PASSED });
                texts.push(answer.text);
            }
            Err(error) => {
                status = NO_ANSWER;
                texts.push(format!("The check {} has no result: {error:#}", check.name));
            }
        }
    }
    (texts.join("\n\n"), status)
}
