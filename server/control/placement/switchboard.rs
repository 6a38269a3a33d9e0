//! The socket that workers dial. It puts each call through to whoever expects its token, and hangs up on the rest.

use std::collections::HashMap;
use std::fs::{self, File, Permissions};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use axum::serve::Listener;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{Semaphore, mpsc};
use tokio::time::timeout;
use zeroshot_protocol::link::{Hello, Purpose};

pub const SOCKET_NAME: &str = "socket";

const MAX_HELLO_BYTES: u64 = 1024;
const HELLO_PATIENCE: Duration = Duration::from_secs(2);
/// A run's setup can reach the socket too, and must not use up our descriptors.
const MAX_STRANGERS: usize = 256;

pub struct Call {
    pub purpose: Purpose,
    pub stream: BufReader<UnixStream>,
}

#[derive(Clone, Default)]
pub struct Switchboard(Arc<Mutex<HashMap<String, mpsc::Sender<Call>>>>);

impl Switchboard {
    /// Any user may connect, since a daemon may map a container's root to one. The token is what admits.
    pub fn listen_in(folder: &Path) -> std::io::Result<Self> {
        fs::create_dir_all(folder)?;
        let _ = fs::remove_file(folder.join(SOCKET_NAME));
        // A socket's own path may be only about 100 bytes long.
        let opened = File::open(folder)?;
        let mut listener = UnixListener::bind(format!("/proc/self/fd/{}/{SOCKET_NAME}", opened.as_raw_fd()))?;
        fs::set_permissions(folder.join(SOCKET_NAME), Permissions::from_mode(0o666))?;

        let (switchboard, strangers) = (Self::default(), Arc::new(Semaphore::new(MAX_STRANGERS)));
        let answering = switchboard.clone();
        tokio::spawn(async move {
            while let Ok(turn) = strangers.clone().acquire_owned().await {
                let (stream, switchboard) = (Listener::accept(&mut listener).await.0, answering.clone());
                tokio::spawn(async move { (timeout(HELLO_PATIENCE, switchboard.put_through(stream)).await, turn) });
            }
        });
        Ok(switchboard)
    }

    /// The calls with this token, until the receiver is dropped.
    pub fn expect(&self, token: &str) -> mpsc::Receiver<Call> {
        let ((sender, calls), mut lines) = (mpsc::channel(4), self.lines());
        lines.retain(|_, line| !line.is_closed());
        lines.insert(token.to_owned(), sender);
        calls
    }

    async fn put_through(&self, stream: UnixStream) -> Option<()> {
        let (mut stream, mut line) = (BufReader::new(stream), String::new());
        (&mut stream).take(MAX_HELLO_BYTES).read_line(&mut line).await.ok()?;
        let Hello { token, purpose } = serde_json::from_str(&line).ok()?;
        self.lines().get(&token)?.try_send(Call { purpose, stream }).ok()
    }

    fn lines(&self) -> MutexGuard<'_, HashMap<String, mpsc::Sender<Call>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
