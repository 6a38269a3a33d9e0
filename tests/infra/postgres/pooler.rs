//! A real PgBouncer in session mode, between the server and its database.

use std::fs;
use std::net::TcpStream;
use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::sys::signal::Signal;
use tempfile::TempDir;
use tokio::net::TcpSocket;

use super::world_on;
use testkit::assert_contains;
use testkit::machine::{NOBODY, is_root, public_folder, set_mode};
use testkit::postgres::{DATABASE_PASSWORD, Postgres};
use testkit::process::Running;
use testkit::server::{Launch, reserve_port};
use testkit::service::LOOPBACK;
use testkit::wait::wait_until;

const NEEDED_SETTING: &str = "ignore_startup_parameters = extra_float_digits";

struct PgBouncer {
    url: String,
    _process: Running,
    _port: TcpSocket,
    _folder: TempDir,
}

impl PgBouncer {
    fn start(postgres: &Postgres, setting: &str) -> Self {
        let (folder, port) = (public_folder(), reserve_port(LOOPBACK));
        let (address, target) = (port.local_addr().unwrap(), postgres.port.local_addr().unwrap());
        let settings = format!(
            "[databases]\n* = host={} port={}\n[pgbouncer]\nlisten_addr = {}\nlisten_port = {}\nunix_socket_dir =\n\
             pool_mode = session\nauth_type = scram-sha-256\nauth_file = users\n{setting}\n",
            target.ip(),
            target.port(),
            address.ip(),
            address.port()
        );
        for (name, text) in [("pgbouncer.ini", settings), ("users", format!("\"postgres\" \"{DATABASE_PASSWORD}\"\n"))]
        {
            fs::write(folder.path().join(name), text).unwrap();
            set_mode(&folder.path().join(name), 0o644);
        }
        let mut command = Command::new("/usr/sbin/pgbouncer");
        // It refuses to run as root.
        if is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        let mut process = Running::start(command.arg("pgbouncer.ini").current_dir(folder.path()));
        wait_until("PgBouncer to listen", || {
            assert!(process.exit_status().is_none(), "PgBouncer ended: {}", process.stderr());
            TcpStream::connect(address).is_ok()
        });
        let url = postgres.url.replace(&target.to_string(), &address.to_string());
        Self { url, _process: process, _port: port, _folder: folder }
    }
}

#[test]
fn a_pgbouncer_without_the_setting_that_it_needs_is_refused_with_that_setting() {
    let postgres = Postgres::start();
    let pooler = PgBouncer::start(&postgres, "");

    assert_contains(&Launch::default().flag("--database", &pooler.url).refusal(), NEEDED_SETTING);
}

#[test]
fn runs_the_lock_and_a_restart_work_through_pgbouncer() {
    let postgres = Postgres::start();
    let pooler = PgBouncer::start(&postgres, NEEDED_SETTING);
    let mut world = world_on(&pooler.url);
    let failed = world.failed_run();

    assert_contains(&Launch::default().flag("--database", &pooler.url).refusal(), "another server is already using it");
    world.restart(Signal::SIGKILL);

    assert_eq!(failed.resume().wait().succeeded().trail(), "one two one two three");
}
