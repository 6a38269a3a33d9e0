//! The standard input of a CLI that speaks JSON-RPC.

use std::path::PathBuf;

use anyhow::Context;
use nix::sys::stat::Mode;
use serde_json::Value;
use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe::{OpenOptions, Sender};

use crate::run::blocking;

/// Writes to a named pipe, since a reaper takes its program's input by name.
#[derive(Default)]
pub struct Calls {
    pipe: Option<Sender>,
    unwritten: Vec<u8>,
}

impl Calls {
    pub async fn open(path: PathBuf) -> anyhow::Result<Self> {
        let open = move || {
            // An earlier turn may have made the pipe.
            if !path.try_exists()? {
                nix::unistd::mkfifo(&path, Mode::S_IRUSR | Mode::S_IWUSR)?;
            }
            // A pipe that is opened for reading too does not wait for a reader.
            Ok(OpenOptions::new().read_write(true).open_sender(&path)?)
        };
        let pipe = blocking(open).await.context("cannot make a pipe to the agent")?;
        Ok(Self { pipe: Some(pipe), unwritten: Vec::new() })
    }

    pub fn queue(&mut self, messages: impl IntoIterator<Item = Value>) {
        for message in messages.into_iter().map(|message| message.to_string()) {
            self.unwritten.extend(format!("Content-Length: {}\r\n\r\n{message}", message.len()).into_bytes());
        }
    }

    /// Writes some of what is queued, or else waits for ever. Safe to cancel.
    pub async fn write(&mut self) {
        let Some(pipe) = self.pipe.as_mut().filter(|_| !self.unwritten.is_empty()) else {
            return std::future::pending().await;
        };
        match pipe.write(&self.unwritten).await {
            Ok(length) => {
                self.unwritten.drain(..length);
            }
            // The CLI then exits, which fails the turn.
            Err(_) => self.close(),
        }
    }

    /// Tells the CLI to exit.
    pub fn close(&mut self) {
        self.pipe = None;
    }
}
