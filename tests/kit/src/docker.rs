//! The machine's Docker daemon, and what a server under test has on it.

use std::net::IpAddr;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs};

use serde_json::Value;
use tempfile::TempDir;
use tokio::net::{UnixListener, UnixStream};
use tokio::runtime::{Builder, Runtime};

use super::machine::{install_program, project_file, public_folder, skip_test};
use super::process::stdout_of;
use super::run::Run;
use super::world::World;

pub const DAEMON_SOCKET: &str = "/var/run/docker.sock";

/// `None` where the test is skipped.
pub fn built_image() -> Option<String> {
    let lack = "Docker, and the image in ZEROSHOT_TEST_IMAGE (tests/run builds it)";
    env::var("ZEROSHOT_TEST_IMAGE").inspect_err(|_| skip_test(lack)).ok()
}

/// The built image, with the stand-in agent first on its `PATH`.
pub fn stand_in_image() -> &'static str {
    static IMAGE: LazyLock<String> = LazyLock::new(|| {
        let (context, base) = (public_folder(), built_image().expect("an image"));
        install_program(&project_file("tests/fixtures/stand-in-agent"), &context.path().join("codex"));
        let recipe =
            format!("FROM {base}\nCOPY codex /opt/stand-in/\nENV PATH=/opt/stand-in:$PATH FROM_THE_IMAGE=yes\n");
        fs::write(context.path().join("Dockerfile"), recipe).unwrap();
        docker(&["build", "--quiet", "--tag", "zeroshot-target:stand-in", context.path().to_str().unwrap()])
    });
    &IMAGE
}

#[track_caller]
pub fn docker(args: &[&str]) -> String {
    stdout_of(Command::new("docker").args(args))
}

/// This machine's address on Docker's default network, which both the client and a container reach.
pub fn bridge_address() -> IpAddr {
    let addresses = stdout_of(Command::new("ip").args(["-json", "-4", "address", "show", "docker0"]));
    let addresses: Value = serde_json::from_str(&addresses).unwrap();
    addresses[0]["addr_info"][0]["local"].as_str().expect("the bridge has an address").parse().unwrap()
}

/// The names of a server's things of one kind: `container`, `volume` or `network`. For `image`, their IDs.
fn list(kind: &str, server: &str) -> Vec<String> {
    let format: &[&str] = match kind {
        "container" => &["{{.Names}}", "--all"],
        "image" => &["{{.ID}}"],
        _ => &["{{.Name}}"],
    };
    let filter = format!("label=zeroshot-target.server={server}");
    docker(&[&[kind, "ls", "--filter", &filter, "--format"], format].concat()).lines().map(str::to_owned).collect()
}

pub fn remove_all_of(server: &str) {
    for (kind, options) in [("container", &["-fv"][..]), ("volume", &[]), ("network", &[]), ("image", &["-f"])] {
        for name in list(kind, server) {
            let _ = Command::new("docker").args([kind, "rm"]).args(options).arg(name).output();
        }
    }
}

impl World {
    pub fn server_id(&self) -> String {
        let mark = fs::read_to_string(self.server.storage().join("placement")).unwrap();
        mark.split_whitespace().nth(1).unwrap().to_owned()
    }

    /// Takes `container`, `volume`, `network` or `image`. The spare container is left out.
    pub fn docker_objects(&self, kind: &str) -> Vec<String> {
        list(kind, &self.server_id()).into_iter().filter(|name| !name.contains("-spare-")).collect()
    }

    /// The containers that hold a network namespace for the next run.
    pub fn spare_containers(&self) -> Vec<String> {
        list("container", &self.server_id()).into_iter().filter(|name| name.contains("-spare-")).collect()
    }

    /// The name of a chain's container, and of its volume.
    pub fn container_of(&self, first_run: &Run) -> String {
        format!("zeroshot-{}-{}", self.server_id(), first_run.id)
    }
}

/// A socket that leads to the daemon, and can be taken down without taking down the daemon.
pub struct DaemonRelay {
    folder: TempDir,
    runtime: Option<Runtime>,
}

impl DaemonRelay {
    pub fn start() -> Self {
        let mut relay = Self { folder: public_folder(), runtime: None };
        relay.bring_up();
        relay
    }

    pub fn socket(&self) -> PathBuf {
        self.folder.path().join("docker.sock")
    }

    pub fn take_down(&mut self) {
        self.runtime = None;
    }

    pub fn bring_up(&mut self) {
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let _ = fs::remove_file(self.socket());
        let listener = runtime.block_on(async { UnixListener::bind(self.socket()) }).unwrap();
        runtime.spawn(async move {
            while let Ok((mut near, _)) = listener.accept().await {
                tokio::spawn(async move {
                    tokio::io::copy_bidirectional(&mut near, &mut UnixStream::connect(DAEMON_SOCKET).await?).await
                });
            }
        });
        self.runtime = Some(runtime);
    }
}
