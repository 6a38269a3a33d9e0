//! The socket or port that workers connect to. Each connection is routed by its token, or closed if that is unknown.

use std::collections::{HashMap, VecDeque};
use std::fs::{self, File, Permissions};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use axum::serve::Listener;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::{TcpListener, UnixListener};
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio_rustls::TlsAcceptor;
use zeroshot_protocol::link::{ConnectionKind, Hello};
use zeroshot_worker::host::{Stream, notice_breaks};

pub const SOCKET_NAME: &str = "socket";

const MAX_HELLO_BYTES: u64 = 1024;
/// A run's setup can reach the socket too, and must neither use up our descriptors nor keep out workers.
/// So when this many connections have yet to send their token, the oldest is closed.
const MAX_PENDING: usize = 256;

pub struct Incoming {
    pub kind: ConnectionKind,
    pub stream: BufReader<Stream>,
}

#[derive(Clone, Default)]
pub struct WorkerListener(Arc<Mutex<HashMap<String, mpsc::Sender<Incoming>>>>);

impl WorkerListener {
    /// Any user may connect, since a daemon may map a container's root to one. The token does the authentication.
    pub fn listen_in(folder: &Path) -> std::io::Result<Self> {
        fs::create_dir_all(folder)?;
        let _ = fs::remove_file(folder.join(SOCKET_NAME));
        // A socket's own path may be only about 100 bytes long.
        let opened = File::open(folder)?;
        let listener = UnixListener::bind(format!("/proc/self/fd/{}/{SOCKET_NAME}", opened.as_raw_fd()))?;
        fs::set_permissions(folder.join(SOCKET_NAME), Permissions::from_mode(0o666))?;
        Ok(Self::spawn_accept_loop(listener, |stream| std::future::ready(Some(Box::new(stream) as Stream))))
    }

    pub fn listen_with_tls(listener: TcpListener, tls: TlsAcceptor) -> Self {
        Self::spawn_accept_loop(listener, move |stream| {
            let handshake = notice_breaks(&stream).map(|()| tls.accept(stream));
            async { Some(Box::new(handshake.ok()?.await.ok()?) as Stream) }
        })
    }

    fn spawn_accept_loop<L: Listener, F>(mut listener: L, open: impl Fn(L::Io) -> F + Send + 'static) -> Self
    where
        F: Future<Output = Option<Stream>> + Send + 'static,
    {
        let worker_listener = Self::default();
        let mut pending = VecDeque::<JoinHandle<_>>::new();
        let router = worker_listener.clone();
        tokio::spawn(async move {
            loop {
                let (stream, _) = listener.accept().await;
                pending.retain(|task| !task.is_finished());
                if pending.len() == MAX_PENDING
                    && let Some(oldest) = pending.pop_front()
                {
                    oldest.abort();
                }
                pending.push_back(tokio::spawn(router.clone().route(open(stream))));
            }
        });
        worker_listener
    }

    /// Receives the connections with this token, until the receiver is dropped.
    pub fn register(&self, token: &str) -> mpsc::Receiver<Incoming> {
        let (sender, receiver) = mpsc::channel(4);
        let mut routes = self.routes();
        routes.retain(|_, route| !route.is_closed());
        routes.insert(token.to_owned(), sender);
        receiver
    }

    async fn route(self, opening: impl Future<Output = Option<Stream>>) -> Option<()> {
        let mut stream = BufReader::new(opening.await?);
        let mut line = String::new();
        (&mut stream).take(MAX_HELLO_BYTES).read_line(&mut line).await.ok()?;
        let Hello { token, purpose } = serde_json::from_str(&line).ok()?;
        self.routes().get(&token)?.try_send(Incoming { kind: purpose, stream }).ok()
    }

    fn routes(&self) -> MutexGuard<'_, HashMap<String, mpsc::Sender<Incoming>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
