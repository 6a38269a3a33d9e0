//! How a worker that is not control's child reaches control.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use base64::prelude::{BASE64_STANDARD, Engine};
use nix::sys::socket::{setsockopt, sockopt};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::crypto::ring;
use tokio_rustls::rustls::{ClientConfig, RootCertStore};
use zeroshot_protocol::link::{CERTIFICATE_VARIABLE, CONTROL_NAME, ConnectionKind, Hello, TOKEN_VARIABLE, VERSION};

/// Tells a pod's worker how the worker before it ended.
pub const PREDECESSOR_VARIABLE: &str = "ZEROSHOT_TARGET_PREDECESSOR";
pub const REDIAL_PAUSE: Duration = Duration::from_millis(100);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

pub trait Duplex: AsyncRead + AsyncWrite + Unpin + Send + Sync {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send + Sync> Duplex for T {}

/// A connection between control and a worker. Writes to it must be flushed.
pub type Stream = Box<dyn Duplex>;

pub struct Dialer {
    route: Route,
    token: String,
}

enum Route {
    Socket(PathBuf),
    Network { address: String, tls: TlsConnector },
}

impl Dialer {
    /// Takes the path of a socket, or `HOST:PORT`.
    pub fn of(address: String) -> anyhow::Result<Self> {
        let variable = |name: &'static str| std::env::var(name).context(name);
        let route = if address.starts_with('/') {
            Route::Socket(address.into())
        } else {
            let mut roots = RootCertStore::empty();
            roots.add(BASE64_STANDARD.decode(variable(CERTIFICATE_VARIABLE)?)?.into())?;
            #[allow(deprecated, reason = "ring lacks post-quantum algorithms, but builds in seconds")]
            let config = ClientConfig::builder_with_provider(ring::default_provider().into());
            let config =
                config.with_safe_default_protocol_versions()?.with_root_certificates(roots).with_no_client_auth();
            Route::Network { address, tls: Arc::new(config).into() }
        };
        Ok(Self { route, token: variable(TOKEN_VARIABLE)? })
    }

    pub fn is_in_a_pod(&self) -> bool {
        matches!(self.route, Route::Network { .. })
    }

    /// Waits before the next try to connect. Over a network, each try costs control a TLS handshake.
    pub async fn pause(&self) {
        tokio::time::sleep(if self.is_in_a_pod() { 5 * REDIAL_PAUSE } else { REDIAL_PAUSE }).await;
    }

    pub async fn dial_link(&self, has_assignment: bool) -> io::Result<Stream> {
        let predecessor = std::env::var(PREDECESSOR_VARIABLE).ok();
        let kind = if self.is_in_a_pod() {
            ConnectionKind::PodLink { version: VERSION, has_assignment, predecessor }
        } else {
            ConnectionKind::Link { has_assignment }
        };
        self.dial(kind).await
    }

    pub async fn dial(&self, purpose: ConnectionKind) -> io::Result<Stream> {
        let mut stream: Stream = match &self.route {
            Route::Socket(path) => loop {
                match UnixStream::connect(path).await {
                    // Control is there, and has too many pending connections for the moment.
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => self.pause().await,
                    connected => break Box::new(connected?),
                }
            },
            Route::Network { address, tls } => {
                let connection = tokio::time::timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await??;
                notice_breaks(&connection)?;
                Box::new(tls.connect(CONTROL_NAME.try_into().map_err(io::Error::other)?, connection).await?)
            }
        };
        let hello = serde_json::to_string(&Hello { token: self.token.clone(), purpose })?;
        stream.write_all((hello + "\n").as_bytes()).await?;
        stream.flush().await?;
        Ok(stream)
    }
}

/// Makes a connection fail within half a minute when the other machine has gone without closing it.
pub fn notice_breaks(connection: &TcpStream) -> io::Result<()> {
    setsockopt(connection, sockopt::KeepAlive, &true)?;
    setsockopt(connection, sockopt::TcpKeepIdle, &10)?;
    setsockopt(connection, sockopt::TcpKeepInterval, &5)?;
    setsockopt(connection, sockopt::TcpUserTimeout, &30_000)?;
    connection.set_nodelay(true)
}
