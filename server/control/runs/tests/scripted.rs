//! A placement whose workers are tasks that speak the link's protocol, and touch no file.

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use anyhow::bail;
use async_trait::async_trait;
use futures_util::FutureExt;
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, DuplexStream};
use tokio_util::sync::CancellationToken;
use zeroshot_protocol::event::Completion;
use zeroshot_protocol::link::{Command, Handshake, Report, WorkerRequest};
use zeroshot_protocol::wait::Awaited;
use zeroshot_worker::host::RunFolder;

use crate::body_writer::{ArchiveFormat, BodyWriter};
use crate::link::Link;
use crate::placement::{Isolation, LaunchSpec, Placement, Sizes, Worker};

/// A node of this name never answers. Any other agent answers at once, and a delivery waits for an approval.
pub const ENDLESS: &str = "endless";

#[derive(Default)]
pub struct ScriptedPlacement {
    nodes_run: Arc<Mutex<Vec<String>>>,
    model_keys: Mutex<Vec<String>>,
}

impl ScriptedPlacement {
    pub fn nodes_run(&self) -> Vec<String> {
        self.nodes_run.lock().unwrap().clone()
    }

    /// The key that each worker got, if it got one.
    pub fn model_keys(&self) -> Vec<String> {
        self.model_keys.lock().unwrap().clone()
    }
}

async fn work(stream: DuplexStream, nodes_run: Arc<Mutex<Vec<String>>>) -> anyhow::Result<()> {
    let (input, mut output) = tokio::io::split(stream);
    let mut lines = BufReader::new(input).lines();
    let _handshake = lines.next_line().await?;
    let mut number = 0;
    while let Some(line) = lines.next_line().await? {
        let command = serde_json::from_str(&line)?;
        if let Command::Execute(job) = &command {
            nodes_run.lock().unwrap().push(job.execution.node.to_string());
        }
        if let Some(report) = answer(command) {
            number += 1;
            output.write_all((serde_json::to_string(&(number, report))? + "\n").as_bytes()).await?;
        }
    }
    Ok(())
}

fn answer(command: Command) -> Option<Report> {
    match command {
        Command::Prepare { step, .. } => Some(Report::Prepared { stage: step.stage(), outcome: Ok(()) }),
        Command::Execute(job) if job.execution.node.as_str() == ENDLESS => None,
        Command::Execute(job) => {
            Some(Report::Ended { execution: job.execution.number, completion: Completion::Answer(Value::Null) })
        }
        Command::Deliver(delivery) => Some(Report::Waiting {
            execution: delivery.execution.number,
            pull: Box::default(),
            awaited: Awaited::person("an approval"),
            time_left: None,
        }),
        Command::Request { number, request: WorkerRequest::Save { layer, .. } } => {
            Some(Report::Response { number, outcome: Ok(layer) })
        }
        Command::Request { number, .. } => Some(Report::Response { number, outcome: Ok(String::new()) }),
        Command::Cancel { execution } => Some(Report::Cancelled { execution }),
        Command::Stop => Some(Report::Stopped),
        Command::Allow(_)
        | Command::Assess { .. }
        | Command::Steer { .. }
        | Command::Acknowledge(_)
        | Command::UseToken(_)
        | Command::WatchDisk(_) => None,
    }
}

#[async_trait]
impl Placement for ScriptedPlacement {
    fn isolation(&self) -> Isolation {
        Isolation::None
    }

    fn sizes(&self) -> &Sizes {
        &Sizes::Host
    }

    async fn start(&self, launch: LaunchSpec, stop: &CancellationToken) -> anyhow::Result<Worker> {
        self.model_keys.lock().unwrap().extend(launch.spec.secrets.field("model", "OPENAI_API_KEY").map(String::from));
        let (ours, theirs) = tokio::io::duplex(1 << 16);
        tokio::spawn(work(theirs, self.nodes_run.clone()));
        let link = Link::open(Box::new(ours), &Handshake::Rejoin { last_report: 0 }, stop.child_token())?;
        Ok(Worker::new(link, Box::new(|_| async { Ok(()) }.boxed())))
    }

    async fn rejoin(&self, _: LaunchSpec, _: u64, _: &CancellationToken) -> anyhow::Result<Worker> {
        bail!("a scripted worker ends with its server")
    }

    async fn clear(&self, _: &RunFolder) -> anyhow::Result<()> {
        Ok(())
    }

    async fn has_workspace(&self, _: &RunFolder) -> anyhow::Result<bool> {
        Ok(true)
    }

    async fn image_of(&self, _: &RunFolder) -> anyhow::Result<String> {
        Ok(String::new())
    }

    async fn export(&self, _: &RunFolder, _: ArchiveFormat, _: BodyWriter) -> anyhow::Result<()> {
        bail!("a scripted worker has no files")
    }

    fn location(&self, folder: &RunFolder) -> String {
        folder.path().display().to_string()
    }

    async fn remove(&self, _: &RunFolder) -> anyhow::Result<()> {
        Ok(())
    }

    async fn list_remote(&self) -> anyhow::Result<Vec<RunFolder>> {
        Ok(Vec::new())
    }

    async fn agents(&self) -> anyhow::Result<Vec<(&'static str, Option<PathBuf>)>> {
        Ok(Vec::new())
    }

    fn has_address(&self, _: IpAddr) -> bool {
        false
    }

    async fn close(&self) {}
}
