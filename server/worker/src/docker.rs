//! Gives a run the Docker daemon that the operator has named for it.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::net::{UnixListener, UnixStream};
use zeroshot_protocol::link::User;

/// Returns the run's `DOCKER_HOST`. The run's user may not open the daemon's socket, so a socket in `folder` forwards
/// to the daemon for as long as the worker lives.
pub fn forward(host: &str, folder: &Path, user: Option<User>) -> io::Result<String> {
    let Some(daemon) = host.strip_prefix("unix://").map(PathBuf::from) else { return Ok(host.to_owned()) };
    let socket = folder.join("docker.sock");
    let listener = UnixListener::bind(&socket)?;
    fs::set_permissions(&socket, Permissions::from_mode(0o600))?;
    chown(&socket, user.map(|user| user.uid), None)?;
    tokio::spawn(async move {
        loop {
            let Ok((mut client, _)) = listener.accept().await else {
                // The worker is out of descriptors for now.
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            let connecting = UnixStream::connect(daemon.clone());
            tokio::spawn(async move { tokio::io::copy_bidirectional(&mut client, &mut connecting.await?).await });
        }
    });
    Ok(format!("unix://{}", socket.display()))
}
