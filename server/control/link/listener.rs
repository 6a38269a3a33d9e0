//! The socket or port that workers dial. It puts each call through to whoever expects its token, and hangs up on the rest.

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
/// So past this many callers that have not said who they are, the one that has been silent longest is dropped.
const MAX_STRANGERS: usize = 256;

pub struct Incoming {
    pub purpose: ConnectionKind,
    pub stream: BufReader<Stream>,
}

#[derive(Clone, Default)]
pub struct WorkerListener(Arc<Mutex<HashMap<String, mpsc::Sender<Incoming>>>>);

impl WorkerListener {
    /// Any user may connect, since a daemon may map a container's root to one. The token is what admits.
    pub fn listen_in(folder: &Path) -> std::io::Result<Self> {
        fs::create_dir_all(folder)?;
        let _ = fs::remove_file(folder.join(SOCKET_NAME));
        // A socket's own path may be only about 100 bytes long.
        let opened = File::open(folder)?;
        let listener = UnixListener::bind(format!("/proc/self/fd/{}/{SOCKET_NAME}", opened.as_raw_fd()))?;
        fs::set_permissions(folder.join(SOCKET_NAME), Permissions::from_mode(0o666))?;
        Ok(Self::answer(listener, |stream| std::future::ready(Some(Box::new(stream) as Stream))))
    }

    pub fn listen_with_tls(listener: TcpListener, tls: TlsAcceptor) -> Self {
        Self::answer(listener, move |stream| {
            let handshake = notice_breaks(&stream).map(|()| tls.accept(stream));
            async { Some(Box::new(handshake.ok()?.await.ok()?) as Stream) }
        })
    }

    fn answer<L: Listener, F>(mut listener: L, open: impl Fn(L::Io) -> F + Send + 'static) -> Self
    where
        F: Future<Output = Option<Stream>> + Send + 'static,
    {
        let (routes, mut strangers) = (Self::default(), VecDeque::<JoinHandle<_>>::new());
        let answering = routes.clone();
        tokio::spawn(async move {
            loop {
                let (stream, _) = listener.accept().await;
                strangers.retain(|greeting| !greeting.is_finished());
                if strangers.len() == MAX_STRANGERS {
                    strangers.pop_front().inspect(JoinHandle::abort);
                }
                strangers.push_back(tokio::spawn(answering.clone().put_through(open(stream))));
            }
        });
        routes
    }

    /// The calls with this token, until the receiver is dropped.
    pub fn expect(&self, token: &str) -> mpsc::Receiver<Incoming> {
        let ((sender, calls), mut lines) = (mpsc::channel(4), self.lines());
        lines.retain(|_, line| !line.is_closed());
        lines.insert(token.to_owned(), sender);
        calls
    }

    async fn put_through(self, opening: impl Future<Output = Option<Stream>>) -> Option<()> {
        let (mut stream, mut line) = (BufReader::new(opening.await?), String::new());
        (&mut stream).take(MAX_HELLO_BYTES).read_line(&mut line).await.ok()?;
        let Hello { token, purpose } = serde_json::from_str(&line).ok()?;
        self.lines().get(&token)?.try_send(Incoming { purpose, stream }).ok()
    }

    fn lines(&self) -> MutexGuard<'_, HashMap<String, mpsc::Sender<Incoming>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
