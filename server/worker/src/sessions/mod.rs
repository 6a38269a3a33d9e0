//! The agents' sessions that a later execution continues, or the same one after a wait for its model.
//!
//! Between two executions, a session lies in its home. While the run is suspended there is no worker and no home, so
//! the sessions travel with the checkpoint, in one sealed file in the workspace.

mod archive;
mod sealed;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;
use zeroshot_protocol::event::{Level, Usage};

use self::sealed::SealedFile;
use crate::home::Homes;
use crate::run::Run;

/// An agent CLI's conversation, which the CLI keeps in its home.
#[derive(Clone)]
pub struct Session {
    pub home: PathBuf,
    /// `None` until the CLI has opened the session.
    pub id: Option<String>,
    /// The CLIs report running totals.
    pub tokens_so_far: Usage,
    /// It comes from an earlier worker or an interrupted turn, and the CLI has not yet shown that it can resume it.
    pub is_unverified: bool,
    /// The execution after which the home is named.
    first_execution: u64,
}

impl Session {
    pub async fn new(homes: &Homes<'_>, execution: u64) -> anyhow::Result<Self> {
        let home = homes.for_agent(execution).await?;
        Ok(Self { home, id: None, tokens_so_far: Usage::default(), is_unverified: false, first_execution: execution })
    }

    /// Makes the next turn start a new conversation in the same home.
    pub fn reset(&mut self) {
        self.id = None;
        self.tokens_so_far = Usage::default();
        self.is_unverified = false;
    }
}

/// A session without a home. It is a stored format.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Packed {
    id: String,
    tokens_so_far: Usage,
    /// The next home gets the same path, since a CLI may record the absolute paths of its files.
    first_execution: u64,
    #[serde(skip)]
    archive: Vec<u8>,
}

/// By node instance.
type PackedSessions = BTreeMap<u64, Arc<Packed>>;

/// A session that waits in its home for the next execution.
struct Idle {
    session: Session,
    /// Where its CLI keeps sessions, relative to the home.
    paths: &'static [&'static str],
}

pub struct Sessions<'a> {
    run: &'a Run,
    /// `None` in a worker that runs no agents, which leaves the file alone.
    file: Option<SealedFile>,
    /// By node instance.
    idle: RefCell<BTreeMap<u64, Idle>>,
    /// The sessions of earlier workers that no execution has continued yet.
    packed: RefCell<PackedSessions>,
    /// Whether a session has been taken or kept since the file was read or written.
    has_changed: Cell<bool>,
    /// Agents that work side by side may begin to wait at the same time.
    store_lock: Mutex<()>,
}

impl<'a> Sessions<'a> {
    pub fn new(run: &'a Run) -> Self {
        let key = run.spec.conversation_key.as_ref();
        let file = key.map(|key| SealedFile::new(&run.folder.workspace(), key.expose()));
        Self {
            run,
            file,
            idle: RefCell::default(),
            packed: RefCell::default(),
            has_changed: Cell::new(false),
            store_lock: Mutex::default(),
        }
    }

    /// Reads the file of a restored workspace, before any hook or agent can touch it.
    pub async fn load(&self) {
        let Some(file) = self.file.clone() else { return };
        match self.run.as_user(move || file.read_or_remove()).await {
            Ok(sessions) => *self.packed.borrow_mut() = sessions,
            Err(error) => {
                let notice = format!("The stored conversations cannot be read, so the agents start afresh: {error:#}");
                self.run.note(Level::Debug, &notice).await;
            }
        }
    }

    /// Takes a node instance's session for an execution. `None` if it has none.
    pub async fn take(&self, homes: &Homes<'_>, instance: u64) -> Option<Session> {
        self.has_changed.set(true);
        if let Some(idle) = self.idle.borrow_mut().remove(&instance) {
            return Some(idle.session);
        }
        let packed = self.packed.borrow_mut().remove(&instance)?;
        match self.unpack(homes, packed).await {
            Ok(session) => Some(session),
            Err(error) => {
                let notice = format!("A stored conversation cannot be restored, so its agent starts afresh: {error:#}");
                self.run.note(Level::Debug, &notice).await;
                None
            }
        }
    }

    /// Keeps a session for its node instance's next execution. Its CLI stores it under `paths` in the home.
    pub fn keep(&self, instance: u64, session: Session, paths: &'static [&'static str]) {
        self.has_changed.set(true);
        self.idle.borrow_mut().insert(instance, Idle { session, paths });
    }

    /// Stores the session of an execution that is held back, so that another worker could go on with it.
    pub async fn store_for_wait(
        &self,
        instance: u64,
        session: Session,
        paths: &'static [&'static str],
    ) -> anyhow::Result<()> {
        self.keep(instance, session, paths);
        self.store().await
    }

    /// Takes that session out of the workspace again, once its execution has ended.
    pub async fn end_wait(&self, instance: u64) {
        self.idle.borrow_mut().remove(&instance);
        self.has_changed.set(true);
        if let Err(error) = self.store().await {
            self.run.note(Level::Warn, &format!("{error:#}")).await;
        }
    }

    /// Writes every kept session into the workspace. A session that is too large or unreadable is left out.
    pub async fn store(&self) -> anyhow::Result<()> {
        let Some(file) = self.file.clone() else { return Ok(()) };
        let _lock = self.store_lock.lock().await;
        if !self.has_changed.replace(false) {
            return Ok(());
        }
        let sessions = self.pack_all().await;
        let written = self.run.as_user(move || file.write(&sessions)).await;
        if written.is_err() {
            self.has_changed.set(true);
        }
        written.context("cannot store the agents' conversations")
    }

    async fn pack_all(&self) -> PackedSessions {
        let mut sessions = self.packed.borrow().clone();
        let used_bytes: usize = sessions.values().map(|packed| packed.archive.len()).sum();
        let mut free_bytes = sealed::MAX_ARCHIVES_BYTES.saturating_sub(used_bytes);
        let instances = Vec::from_iter(self.idle.borrow().keys().copied());
        for instance in instances {
            match self.pack(instance, free_bytes).await {
                Ok(Some(packed)) => {
                    free_bytes -= packed.archive.len();
                    sessions.insert(instance, Arc::new(packed));
                }
                Ok(None) => {}
                Err(error) => {
                    let notice = format!("A conversation cannot be stored, so its agent will start afresh: {error:#}");
                    self.run.note(Level::Warn, &notice).await;
                }
            }
        }
        sessions
    }

    /// `None` if the instance has no session that a CLI could resume.
    async fn pack(&self, instance: u64, max_bytes: usize) -> anyhow::Result<Option<Packed>> {
        let packing = {
            let idle = self.idle.borrow();
            let Some(Idle { session, paths }) = idle.get(&instance) else { return Ok(None) };
            let Some(id) = session.id.clone() else { return Ok(None) };
            let Session { tokens_so_far, first_execution, .. } = *session;
            let home = session.home.clone();
            let paths = *paths;
            move || Ok(Packed { id, tokens_so_far, first_execution, archive: archive::pack(&home, paths, max_bytes)? })
        };
        Ok(Some(self.run.as_user(packing).await?))
    }

    async fn unpack(&self, homes: &Homes<'_>, packed: Arc<Packed>) -> anyhow::Result<Session> {
        let mut session = Session::new(homes, packed.first_execution).await?;
        session.id = Some(packed.id.clone());
        session.tokens_so_far = packed.tokens_so_far;
        session.is_unverified = true;

        let home = session.home.clone();
        let file = self.file.clone();
        let unpacking = self.run.as_user(move || {
            // The conversation now goes on, so later checkpoints must not hold its old state.
            if let Some(file) = file {
                file.remove();
            }
            archive::unpack(&packed.archive, &home)
        });
        unpacking.await?;
        Ok(session)
    }
}

#[cfg(test)]
mod tests;
