//! Keeps two runs of one project from using each other's services, where runs share the machine's network.
//!
//! A service whose port is taken fails quietly, and its run then tests the neighbour's. So a startup waits while another
//! run of its project listens on a port. Startups that begin together are not held up, since most start no service. If
//! one of them then turns out to listen, the others are prepared again.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tokio::task::spawn_blocking;
use zeroshot_protocol::environment::Environment;
use zeroshot_protocol::ids::RunId;
use zeroshot_worker::host::{RunFolder, activity_of};

const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// How long a service that startup left running may take to open its port.
const TIME_TO_LISTEN: Duration = Duration::from_secs(10);
/// The same, where two runs name one port, so that a slow service is likely.
const TIME_TO_LISTEN_ON_NAMED_PORT: Duration = Duration::from_secs(60);
const FIRST_USER_PORT: u16 = 1024;
/// From here on, Linux gives ports to programs that ask for any.
const FIRST_EPHEMERAL_PORT: u16 = 32_768;

/// The live runs that have a startup hook, oldest first.
#[derive(Clone, Default)]
pub struct Ports(Arc<Mutex<Vec<Entry>>>);

#[derive(Clone)]
struct Entry {
    id: RunId,
    project: String,
    folder: RunFolder,
    /// The numbers in its startup script and its variables.
    named_ports: BTreeSet<u16>,
    startup: Startup,
    /// It has met a neighbour's port, so its startup is known to need the project to itself.
    is_exclusive: bool,
    /// The runs whose startup ran at the same time as its own.
    overlapped: Vec<RunId>,
    /// Those of them that have ended since.
    ended: Vec<Entry>,
    /// The ports that it had when its last startup ended.
    ports_after_startup: BTreeSet<u16>,
}

#[derive(Clone, Copy, PartialEq)]
enum Startup {
    Waiting,
    Running,
    Done { at: Instant, has_programs: bool },
}

impl Entry {
    /// Whether this run could need the neighbour's `port`. If each run names a port that the other does not, the
    /// submitter has chosen them to differ.
    fn could_need(&self, neighbour: &Entry, port: u16) -> bool {
        let has_its_own = self.named_ports.difference(&neighbour.named_ports).any(|own| *own >= FIRST_USER_PORT);
        let is_avoided = has_its_own && neighbour.named_ports.contains(&port);
        self.named_ports.contains(&port) || (port < FIRST_EPHEMERAL_PORT && !is_avoided)
    }

    /// Whether what its startup left running may yet open a port that `other` needs.
    fn may_still_listen(&self, other: &Entry) -> bool {
        let name_one_port = self.named_ports.intersection(&other.named_ports).any(|port| *port >= FIRST_USER_PORT);
        let time_to_listen = if name_one_port { TIME_TO_LISTEN_ON_NAMED_PORT } else { TIME_TO_LISTEN };
        matches!(self.startup, Startup::Done { at, has_programs: true } if at.elapsed() < time_to_listen)
    }

    async fn ports(&self) -> BTreeSet<u16> {
        let folder = self.folder.clone();
        spawn_blocking(move || activity_of(&folder).ports).await.unwrap_or_default()
    }
}

impl Ports {
    pub fn register(&self, id: RunId, project: String, folder: RunFolder, environment: &Environment) -> Registration {
        let texts = environment.startup.iter().chain(environment.variables.values());
        let numbers = texts.flat_map(|text| text.split(|c: char| !c.is_ascii_digit()));
        self.entries().push(Entry {
            id,
            project,
            folder,
            named_ports: numbers.filter_map(|number| number.parse().ok()).collect(),
            startup: Startup::Waiting,
            is_exclusive: false,
            overlapped: Vec::new(),
            ended: Vec::new(),
            ports_after_startup: BTreeSet::new(),
        });
        Registration { ports: self.clone(), id }
    }

    fn entries(&self) -> MutexGuard<'_, Vec<Entry>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// What a startup waits for, in words.
pub enum PortWait {
    /// It lasts no longer than another run's startup.
    Short(String),
    /// It may last as long as another run does.
    Long(String),
}

/// A run's entry in [`Ports`], which is removed when this is dropped.
pub struct Registration {
    ports: Ports,
    id: RunId,
}

impl Drop for Registration {
    fn drop(&mut self) {
        let mut entries = self.ports.entries();
        let Some(index) = entries.iter().position(|entry| entry.id == self.id) else { return };
        let own = Entry { startup: Startup::Waiting, ended: Vec::new(), ..entries.remove(index) };
        for other in entries.iter_mut().filter(|it| it.startup == Startup::Running && it.overlapped.contains(&own.id)) {
            other.ended.push(own.clone());
        }
    }
}

impl Registration {
    /// What the run must wait for before it is worth preparing, which may be for as long as a neighbour lives.
    pub async fn long_wait(&self) -> Option<String> {
        let (own, neighbours) = self.with_neighbours()?;
        for neighbour in neighbours.iter().filter(|neighbour| neighbour.startup != Startup::Waiting) {
            if let Some(port) = neighbour.ports().await.iter().find(|port| own.could_need(neighbour, **port)) {
                self.change(|own| own.is_exclusive = true);
                return Some(format!("run {} of the same project, which listens on port {port}", neighbour.id));
            }
        }
        // Those that have had to wait go one at a time, oldest first.
        let entries = self.ports.entries();
        let mut older = entries.iter().take_while(|entry| entry.id != own.id && own.is_exclusive);
        let ahead = older.find(|other| {
            let is_on_its_way = !matches!(other.startup, Startup::Done { .. });
            other.project == own.project && other.is_exclusive && is_on_its_way
        })?;
        Some(format!("run {} of the same project, which is next to use its ports", ahead.id))
    }

    /// Lets the run's startup begin, or else says what it must wait for. Ask again after [`Self::pause`].
    pub async fn try_to_start(&self) -> Result<(), PortWait> {
        let Some((own, neighbours)) = self.with_neighbours() else { return Ok(()) };
        for neighbour in neighbours.iter().filter(|neighbour| neighbour.may_still_listen(&own)) {
            if neighbour.ports().await.is_empty() {
                let reason = format!("run {} of the same project, whose services may be opening a port", neighbour.id);
                return Err(PortWait::Short(reason));
            }
        }
        // This comes second, so that it sees a port that was opened during the check above.
        if let Some(reason) = self.long_wait().await {
            return Err(PortWait::Long(reason));
        }

        let mut entries = self.ports.entries();
        let mut starting = Vec::new();
        for other in entries.iter().filter(|entry| entry.project == own.project) {
            let has_moved_on = neighbours.iter().any(|seen| seen.id == other.id && seen.startup != other.startup);
            if other.startup != Startup::Running && !has_moved_on {
                continue;
            }
            if own.is_exclusive || other.is_exclusive {
                return Err(PortWait::Short(format!("the startup of run {}, which may need the same ports", other.id)));
            }
            starting.push(other.id);
        }
        for entry in entries.iter_mut() {
            if entry.id == self.id {
                entry.startup = Startup::Running;
                entry.overlapped = starting.clone();
                entry.ports_after_startup.clear();
                entry.ended.clear();
            } else if starting.contains(&entry.id) {
                entry.overlapped.push(self.id);
            }
        }
        Ok(())
    }

    pub async fn pause() {
        tokio::time::sleep(POLL_INTERVAL).await;
    }

    /// After the run's startup. Fails if a neighbour's, at the same time, has taken a port that it may have needed.
    pub async fn finish_start(&self) -> Result<(), String> {
        let Some((own, _)) = self.with_neighbours() else { return Ok(()) };
        let activity = spawn_blocking(move || activity_of(&own.folder)).await.unwrap_or_default();
        self.change(|own| {
            own.startup = Startup::Done { at: Instant::now(), has_programs: activity.has_programs };
            own.ports_after_startup = activity.ports;
        });
        while let Some((own, mut neighbours)) = self.with_neighbours() {
            neighbours.retain(|neighbour| own.overlapped.contains(&neighbour.id));
            neighbours.extend(own.ended.clone());
            let mut is_undecided = false;
            for neighbour in &neighbours {
                let mut ports = neighbour.ports().await;
                ports.extend(&neighbour.ports_after_startup);
                if let Some(port) = ports.iter().find(|port| own.could_need(neighbour, **port)) {
                    self.change(|own| {
                        own.startup = Startup::Waiting;
                        own.is_exclusive = true;
                    });
                    return Err(format!("Run {} of the same project took port {port} meanwhile", neighbour.id));
                }
                let may_race = neighbour.startup == Startup::Running && own.may_still_listen(neighbour);
                is_undecided |= ports.is_empty() && (neighbour.may_still_listen(&own) || may_race);
            }
            if !is_undecided || !own.ports().await.is_empty() {
                break;
            }
            Self::pause().await;
        }
        Ok(())
    }

    fn with_neighbours(&self) -> Option<(Entry, Vec<Entry>)> {
        let entries = self.ports.entries();
        let own = entries.iter().find(|entry| entry.id == self.id)?;
        let neighbours = entries.iter().filter(|entry| entry.project == own.project && entry.id != own.id);
        Some((own.clone(), neighbours.cloned().collect()))
    }

    fn change(&self, change: impl FnOnce(&mut Entry)) {
        if let Some(own) = self.ports.entries().iter_mut().find(|entry| entry.id == self.id) {
            change(own);
        }
    }
}
