//! Holds a hook or an agent at a chosen line until the test lets it go on.

use std::fmt;
use std::net::IpAddr;

use tokio::io::AsyncWriteExt;
use tokio::sync::watch;

use super::service::{LOOPBACK, Service};
use super::wait::{Recorder, wait_until};

/// Displays as the Bash command that waits at it: `format!("echo before; {gate}; echo after")`.
pub struct Gate {
    service: Service,
    arrivals: Recorder<()>,
    open: watch::Sender<bool>,
}

impl Gate {
    pub fn closed() -> Self {
        Self::closed_at(LOOPBACK)
    }

    pub fn closed_at(ip: IpAddr) -> Self {
        let (open, is_open) = watch::channel(false);
        let arrivals = Recorder::default();
        let arrived = arrivals.clone();
        let service = Service::tcp(ip, move |mut stream| {
            arrived.push(());
            let mut is_open = is_open.clone();
            async move {
                let _ = is_open.wait_for(|open| *open).await;
                stream.write_all(b"\n").await
            }
        });
        Self { service, arrivals, open }
    }

    pub fn arrivals(&self) -> usize {
        self.arrivals.all().len()
    }

    #[track_caller]
    pub fn wait_for_arrivals(&self, count: usize) {
        wait_until(&format!("arrival {count} at a gate"), || self.arrivals() >= count);
    }

    /// Lets through those who wait, and all who come later.
    pub fn open(&self) {
        self.open.send_replace(true);
    }
}

impl fmt::Display for Gate {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "read -r _ <{}", self.service.bash_path())
    }
}
