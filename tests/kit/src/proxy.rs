//! A tunnel, a TLS terminator and a forward proxy.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex};

use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, AsyncWriteExt, BufReader, copy_bidirectional};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;

use super::service::{LOOPBACK, Service};
use super::tls::Authority;
use super::wait::Recorder;

/// Passes bytes from a port of its own to a destination, as `ssh -L` does.
pub struct Tunnel {
    service: Service,
    scheme: &'static str,
    destination: watch::Sender<Option<SocketAddr>>,
    cut: watch::Sender<()>,
}

impl Tunnel {
    pub fn plain() -> Self {
        Self::start(LOOPBACK, None)
    }

    pub fn with_tls(authority: &Authority, ip: IpAddr) -> Self {
        Self::start(ip, Some(authority.acceptor(ip)))
    }

    fn start(ip: IpAddr, tls: Option<TlsAcceptor>) -> Self {
        let scheme = if tls.is_some() { "https" } else { "http" };
        let (destination, current) = watch::channel(None);
        let cut = watch::Sender::new(());
        let cuts = cut.clone();
        let service = Service::tcp(ip, move |stream| {
            let (tls, destination, mut cut) = (tls.clone(), *current.borrow(), cuts.subscribe());
            let relaying = async move {
                let destination = destination.ok_or(io::ErrorKind::NotConnected)?;
                match tls {
                    Some(tls) => relay(tls.accept(stream).await?, destination).await,
                    None => relay(stream, destination).await,
                }
            };
            async move {
                tokio::select! {
                    outcome = relaying => outcome,
                    _ = cut.changed() => Ok(()),
                }
            }
        });
        Self { service, scheme, destination, cut }
    }

    /// Sends new connections to `destination`. With `None` they are closed.
    pub fn forward_to(&self, destination: impl Into<Option<SocketAddr>>) {
        self.destination.send_replace(destination.into());
    }

    /// Drops every connection, and closes new ones from then on.
    pub fn cut(&self) {
        self.forward_to(None);
        self.cut.send_replace(());
    }

    pub fn address(&self) -> SocketAddr {
        self.service.address
    }

    pub fn origin(&self) -> String {
        format!("{}://{}", self.scheme, self.address())
    }
}

/// An HTTP proxy that connects the names it is given, such as `git.test:443`, and refuses all else.
pub struct Proxy {
    service: Service,
    asked: Recorder<String>,
    /// The reply to the next request, by its destination.
    faults: Arc<Mutex<HashMap<String, &'static str>>>,
}

impl Proxy {
    pub fn mapping(ip: IpAddr, routes: &[(&str, SocketAddr)]) -> Self {
        let routes: Arc<HashMap<_, _>> = Arc::new(routes.iter().map(|(name, to)| (name.to_string(), *to)).collect());
        let asked = Recorder::default();
        let record = asked.clone();
        let faults = Arc::new(Mutex::new(HashMap::<String, &str>::new()));
        let pending = faults.clone();
        let service = Service::tcp(ip, move |stream| {
            let (routes, record, pending) = (routes.clone(), record.clone(), pending.clone());
            async move {
                let mut stream = BufReader::new(stream);
                let mut head = String::new();
                while stream.read_line(&mut head).await? > "\r\n".len() {}
                let wanted = head.split(' ').nth(1).ok_or(io::ErrorKind::InvalidData)?;
                record.push(wanted.to_owned());
                let fault = pending.lock().unwrap().remove(wanted);
                if let Some(reply) = fault {
                    return stream.write_all(reply.as_bytes()).await;
                }
                let Some(destination) = routes.get(wanted) else {
                    return stream.write_all(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n").await;
                };
                stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
                relay(stream, *destination).await
            }
        });
        Self { service, asked, faults }
    }

    /// Answers the next request for `destination` with `reply`, and closes the connection.
    pub fn fail_next(&self, destination: &str, reply: &'static str) {
        self.faults.lock().unwrap().insert(destination.to_owned(), reply);
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.service.address)
    }

    /// Every destination that was asked for, refused or not.
    pub fn asked(&self) -> Vec<String> {
        self.asked.all()
    }
}

async fn relay(mut near: impl AsyncRead + AsyncWrite + Unpin, destination: SocketAddr) -> io::Result<()> {
    let mut far = TcpStream::connect(destination).await?;
    far.set_nodelay(true)?;
    copy_bidirectional(&mut near, &mut far).await.map(drop)
}
