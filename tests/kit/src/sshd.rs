//! A real OpenSSH server that serves Git, or forwards a port, to one key.

use std::fs;
use std::net::{SocketAddr, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use nix::unistd::{Gid, Uid};
use tempfile::TempDir;
use tokio::net::TcpSocket;

use super::machine::{NOBODY, is_root, public_folder, set_mode};
use super::process::{Running, stdout_of};
use super::repository::Repository;
use super::server::reserve_port;
use super::service::{LOOPBACK, Service};
use super::wait::wait_until;

pub struct Sshd {
    /// The private key that may log in.
    pub user_key: String,
    host_key: KeyPair,
    service: Service,
    _folder: TempDir,
}

/// A running `ssh -N -L`.
pub struct SshTunnel {
    address: SocketAddr,
    _ssh: Running,
    _port: TcpSocket,
    _folder: TempDir,
}

impl SshTunnel {
    pub fn origin(&self) -> String {
        format!("http://{}", self.address)
    }
}

pub struct KeyPair {
    pub private: String,
    pub public: String,
}

impl KeyPair {
    pub fn generate() -> Self {
        let folder = public_folder();
        let path = folder.path().join("key");
        stdout_of(Command::new("ssh-keygen").args(["-q", "-t", "ed25519", "-N", "", "-C", "", "-f"]).arg(&path));
        let public = fs::read_to_string(path.with_extension("pub")).unwrap().trim().to_owned();
        Self { private: fs::read_to_string(path).unwrap(), public }
    }
}

impl Sshd {
    pub fn start() -> Self {
        Self::start_with("DisableForwarding yes")
    }

    /// Forwards connections to `destination` and runs no command, as the manual sets an account up.
    pub fn forwarding_to(destination: SocketAddr) -> Self {
        Self::start_with(&format!(
            "AllowTcpForwarding local\nAllowStreamLocalForwarding no\nPermitOpen {destination}\nMaxSessions 0"
        ))
    }

    /// Starts one `sshd -i` for each connection, never as root, which would need `/run/sshd`. The
    /// account `git` exists only in a file of its own, through the library nss_wrapper.
    fn start_with(rules: &str) -> Self {
        let folder = public_folder();
        let home = folder.path().to_owned();
        let (uid, gid) = if is_root() { (NOBODY, NOBODY) } else { (Uid::current().into(), Gid::current().into()) };
        let (host_key, user_key) = (KeyPair::generate(), KeyPair::generate());
        let at = home.display();
        let config = format!(
            "HostKey {at}/host_key\nAuthorizedKeysFile {at}/authorized_keys\nStrictModes no\n\
             AuthenticationMethods publickey\nLogLevel QUIET\n{rules}\n"
        );
        for (name, text) in [
            ("sshd_config", config.as_str()),
            ("host_key", &host_key.private),
            ("authorized_keys", &user_key.public),
            ("passwd", &format!("git:*:{uid}:{gid}::{at}:/bin/sh\n")),
            ("group", &format!("git:x:{gid}:\n")),
            (".gitconfig", "[safe]\ndirectory = *\n"),
        ] {
            fs::write(home.join(name), text).unwrap();
            set_mode(&home.join(name), 0o600);
            chown(home.join(name), Some(uid), Some(gid)).unwrap();
        }

        let account = stdout_of(with_accounts_of(&home, "getent").args(["passwd"]));
        assert!(account.starts_with("git:"), "nss_wrapper is missing: install the package libnss-wrapper");
        let service = Service::blocking(LOOPBACK, move |stream| {
            let mut sshd = with_accounts_of(&home, "/usr/sbin/sshd");
            sshd.args(["-i", "-e", "-f"]).arg(home.join("sshd_config")).uid(uid).gid(gid);
            sshd.stdin(OwnedFd::from(stream.try_clone()?)).stdout(OwnedFd::from(stream)).status().map(drop)
        });
        Self { user_key: user_key.private, host_key, service, _folder: folder }
    }

    pub fn tunnel_to(&self, destination: SocketAddr) -> SshTunnel {
        let (folder, port) = (public_folder(), reserve_port(LOOPBACK));
        let (address, sshd) = (port.local_addr().unwrap(), self.service.address);
        for (name, text) in [("key", &self.user_key), ("known_hosts", &self.known_hosts())] {
            fs::write(folder.path().join(name), text).unwrap();
            set_mode(&folder.path().join(name), 0o600);
        }
        let mut ssh = Running::start(
            Command::new("ssh")
                .current_dir(folder.path())
                .args(["-F", "none", "-i", "key", "-o", "IdentityAgent=none", "-o", "UserKnownHostsFile=known_hosts"])
                .args(["-o", "BatchMode=yes", "-o", "ExitOnForwardFailure=yes"])
                .args(["-N", "-L", &format!("{address}:{destination}"), &format!("ssh://git@{sshd}")]),
        );
        wait_until("ssh to listen", || {
            assert!(ssh.exit_status().is_none(), "ssh ended: {}", ssh.stderr());
            TcpStream::connect(address).is_ok()
        });
        SshTunnel { address, _ssh: ssh, _port: port, _folder: folder }
    }

    pub fn url_of(&self, repository: &Repository) -> String {
        // The tests' umask may have kept it from the account that serves it.
        let published = repository.bare.ancestors().nth(2).unwrap();
        stdout_of(Command::new("chmod").args(["-R", "a+rX"]).arg(published));
        format!("ssh://git@{}{}", self.service.address, repository.bare.display())
    }

    pub fn allow_pushes_to(&self, repository: &Repository) {
        stdout_of(Command::new("chmod").args(["-R", "a+rwX"]).arg(&repository.bare));
    }

    pub fn known_hosts(&self) -> String {
        self.known_hosts_with(&self.host_key)
    }

    /// A `known_hosts` line which claims that this server has `key`.
    pub fn known_hosts_with(&self, key: &KeyPair) -> String {
        format!("[{}]:{} {}\n", self.service.address.ip(), self.service.address.port(), key.public)
    }
}

/// A command that sees the accounts listed in `home`, and no others.
fn with_accounts_of(home: &Path, program: &str) -> Command {
    let mut command = Command::new(program);
    command.current_dir(home).env("LD_PRELOAD", "libnss_wrapper.so");
    command.env("NSS_WRAPPER_PASSWD", home.join("passwd")).env("NSS_WRAPPER_GROUP", home.join("group"));
    command
}
