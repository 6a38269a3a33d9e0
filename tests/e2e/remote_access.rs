//! Access from another machine, as in the manual: a real `ssh -L`, and a real nginx with the shipped configuration.

use std::fs;
use std::net::IpAddr;
use std::process::Command;

use nix::sys::signal::Signal;

use testkit::api::{DISCOVERY, SUBMIT};
use testkit::client::Client;
use testkit::job::Job;
use testkit::nginx::Nginx;
use testkit::process::stdout_of;
use testkit::service::LOOPBACK;
use testkit::sshd::Sshd;
use testkit::wait::wait_until;
use testkit::{Gate, Turn, Value, World, assert_contains};

#[test]
fn a_run_goes_through_an_ssh_tunnel() {
    let world = World::start();
    let sshd = Sshd::forwarding_to(world.server.address);
    let tunnel = sshd.tunnel_to(world.server.address);
    let client = Client::of(&tunnel.origin(), &world.authority);

    let run = Job::new(&client, &world.repository).startup("echo from afar | tee note").run().succeeded();

    assert_eq!(run.output_of("startup"), ["from afar"]);
    assert_contains(&run.patch(), "\n+from afar\n");
}

#[test]
fn a_run_goes_through_the_proxy() {
    let site = Site::letting_in(&[LOOPBACK]);

    let run = site.job().startup("echo from afar | tee note").run().succeeded();

    assert_eq!(run.output_of("startup"), ["from afar"]);
    assert_contains(&stdout_of(site.curl().arg(run.url_of("changes.patch"))), "\n+from afar");
}

#[test]
fn clients_that_follow_a_run_through_the_proxy_ride_through_a_restart() {
    let (mut site, gate) = (Site::letting_in(&[LOOPBACK]), Gate::closed());
    site.world.agent.once("scripted", Turn::agree().after_running(&gate));
    let (run, client) = (site.job().startup("echo before the restart").start(), site.client());
    gate.wait_for_arrivals(1);
    let mut followers = ["logs", "watch"].map(|command| client.start(&[command, &run.id]));
    wait_until("both to follow", || {
        followers[0].stdout().contains("before the restart") && followers[1].stdout().contains("running")
    });

    // After SIGTERM they would see the run's end from the old server, and have no need to come back.
    site.world.server.stop(Signal::SIGKILL);
    wait_until("the clients to try again in vain", || {
        for follower in &mut followers {
            assert!(follower.exit_status().is_none(), "a client gave up: {}", follower.stderr());
        }
        site.nginx.requests_without_server() >= 10
    });
    site.world.server.start_again();

    let [logs, mut watch] = followers.map(|mut follower| follower.finish().succeeded().lines());
    assert_eq!(records(&logs), records(&run.log_events()));
    assert_eq!(watch.pop().unwrap()["status"], run.wait().failed_with("runtime_lost").status);
}

fn records(log_events: &[Value]) -> Vec<[&Value; 2]> {
    log_events.iter().map(|event| [&event["cursor"], &event["record"]]).collect()
}

#[test]
fn the_proxy_as_shipped_lets_nobody_in() {
    let site = Site::letting_in(&[]);

    assert_eq!(site.status_of(DISCOVERY, &[]), "403");
}

#[test]
fn the_proxy_refuses_an_address_that_is_not_listed_whatever_it_claims() {
    let site = Site::letting_in(&[LOOPBACK]);
    let submission = site.world.job().request().to_string();
    let unlisted = ["--interface", "127.0.0.2", "-H", "X-Forwarded-For: 127.0.0.1", "-H", "X-Real-IP: 127.0.0.1"];

    for path in [DISCOVERY, "/ui/", "/healthz"] {
        assert_eq!([site.status_of(path, &[]), site.status_of(path, &unlisted)], ["200", "403"], "for {path}");
    }
    assert_eq!(site.status_of(SUBMIT, &[&unlisted[..], &["--json", &submission]].concat()), "403");
    assert_eq!(site.client().list().len(), 0);
}

#[test]
fn the_proxy_passes_the_largest_submission_and_the_host_that_was_asked() {
    let site = Site::letting_in(&[LOOPBACK]);
    let mut submission = site.world.job().request().to_string();
    submission += &" ".repeat((4 << 20) - submission.len());
    let file = site.world.server.folder().join("submission.json");
    fs::write(&file, submission).unwrap();

    assert_eq!(site.status_of(SUBMIT, &["--json", &format!("@{}", file.display())]), "200");
    assert_eq!(site.status_of(DISCOVERY, &["-H", "Host: page.test"]), "403");
}

/// A server behind nginx.
struct Site {
    world: World,
    nginx: Nginx,
}

impl Site {
    fn letting_in(clients: &[IpAddr]) -> Self {
        let mut nginx = Nginx::reserve();
        let world = World::with().flag("--public-origin", nginx.origin()).start();
        nginx.serve(world.server.address, &world.authority, clients);
        Self { world, nginx }
    }

    fn client(&self) -> Client {
        Client::of(&self.nginx.origin(), &self.world.authority)
    }

    fn job(&self) -> Job {
        Job::new(&self.client(), &self.world.repository)
    }

    fn curl(&self) -> Command {
        let mut curl = Command::new("curl");
        curl.args(["--disable", "--silent", "--show-error", "--noproxy", "*", "--cacert"]);
        curl.arg(self.world.authority.certificate());
        curl
    }

    fn status_of(&self, path: &str, options: &[&str]) -> String {
        let only_status = ["--output", "/dev/null", "--write-out", "%{http_code}"];
        stdout_of(self.curl().args(only_status).args(options).arg(self.nginx.origin() + path))
    }
}
