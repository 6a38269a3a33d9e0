//! The image, started as the manual says: with no `--init` and no added privileges.

use std::net::SocketAddr;
use std::process::Command;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use uuid::Uuid;

use super::routes::has_route;
use testkit::assert_contains;
use testkit::client::Client;
use testkit::docker::{bridge_address, built_image, docker, remove_all_of};
use testkit::gate::Gate;
use testkit::git_host::GitHost;
use testkit::job::Job;
use testkit::machine::skipped_without_root;
use testkit::model::{KEY, Model, Prompt, Reply};
use testkit::process::{Running, stdout_of};
use testkit::prompt::review;
use testkit::proxy::Tunnel;
use testkit::repository::Repository;
use testkit::run::Run;
use testkit::tls::Authority;
use testkit::wait::wait_until;

const PROJECT: [(&str, &str); 4] = [
    ("package.json", r#"{"name": "app", "dependencies": {"audience": "file:audience"}}"#),
    (
        "package-lock.json",
        r#"{"name": "app", "lockfileVersion": 3, "packages": {
            "": {"name": "app", "dependencies": {"audience": "file:audience"}},
            "audience": {"version": "1.0.0"},
            "node_modules/audience": {"resolved": "audience", "link": true}}}"#,
    ),
    ("audience/package.json", r#"{"name": "audience", "version": "1.0.0"}"#),
    ("audience/index.js", "module.exports = 'world'\n"),
];

const SETUP: &str = r#"
apt-get update
apt-get install -y hello
cd "$(mktemp -d)"
mkdir bin
printf '#!/bin/sh\ntr a-z A-Z\n' >bin/shout
chmod 755 bin/shout
tar -czf shout.tar.gz --remove-files bin
tar -xzf shout.tar.gz -C "$ZEROSHOT_TOOLS"
"#;

/// Needs the Debian package, the dependency from `npm ci`, and the unpacked tool.
const CHANGE: &str = r#"hello --greeting "hello $(node -p 'require("audience")')" | shout >greeting.txt"#;
const COMPLAINT: &str = "The greeting lacks its exclamation mark";
const REPAIR: &str = "sed -i 's/$/!/' greeting.txt";
const REVIEW: &str = r#"cat greeting.txt && touch ~/notes && echo "reviewed by $(whoami)""#;

#[test]
fn codex_makes_a_reviewed_change() {
    reviewed_change("codex");
}

#[test]
fn claude_makes_a_reviewed_change() {
    reviewed_change("claude");
}

fn reviewed_change(harness: &str) {
    let Some(image) = Deployment::start() else { return };
    let model = Model::start(bridge_address(), reject_once());
    let run = image
        .job_for(harness, &model)
        .template("software-change --delivery none")
        .setup(SETUP)
        .startup("npm ci --offline")
        .run()
        .succeeded();

    let prompts = model.prompts();
    let reviews: Vec<_> = prompts.iter().filter(|prompt| is_review(prompt)).collect();
    assert_eq!(reviews.len(), 4, "two reviewers look twice");
    for (review, greeting) in reviews.iter().zip(["WORLD\n", "WORLD\n", "WORLD!\n", "WORLD!\n"]) {
        assert_contains(&review.output, &format!("HELLO {greeting}reviewed by zeroshot-run-0"));
    }
    assert_eq!(run.files().read("greeting.txt"), "HELLO WORLD!\n");
    assert_contains(&run.patch(), "\n+HELLO WORLD!\n");
}

fn reject_once() -> impl Fn(&Prompt) -> Reply {
    let repaired = AtomicBool::new(false);
    move |prompt| {
        if is_review(prompt) {
            let verdict =
                if repaired.load(SeqCst) { review("accepted", "Good") } else { review("rejected", COMPLAINT) };
            Reply::answer(verdict).after_running(REVIEW)
        } else if prompt.input()["codeFeedback"].to_string().contains(COMPLAINT) {
            repaired.store(true, SeqCst);
            Reply::agree(prompt).after_running(REPAIR)
        } else {
            Reply::agree(prompt).after_running(CHANGE)
        }
    }
}

fn is_review(prompt: &Prompt) -> bool {
    prompt.input().get("codeFeedback").is_none()
}

#[test]
fn orphans_are_reaped_and_the_hooks_status_is_kept() {
    let Some(image) = Deployment::start() else { return };
    let orphans = "for _ in $(seq 200); do (sleep 0.1 &); done";
    let run = image.job().setup(format!("{orphans}; exit 7")).run().failed_with("environment_setup_failed");
    assert_contains(run.cause(), "exit status: 7");

    // These belong to no run, so only the image's init can reap them.
    docker(&["exec", &image.name, "sh", "-c", orphans]);
    wait_until("every orphan to be gone", || !docker(&["exec", &image.name, "ps", "-e"]).contains("sleep"));
}

#[test]
fn history_outlives_a_healthy_container() {
    let Some(image) = Deployment::start() else { return };
    let run = image.job().startup("echo worth keeping; exit 1").run().failed_with("environment_startup_failed");
    wait_until("the health check to pass", || image.inspect("{{.State.Health.Status}}") == "healthy");

    docker(&["stop", "--time", "120", &image.name]);
    assert_eq!(image.inspect("{{.State.ExitCode}}"), "0");
    docker(&["rm", &image.name]);
    // Spelled as for upstream's image.
    image.launch(&["target", "serve", "--listen", "0.0.0.0:8080", "--storage", "/var/lib/zeroshot"]);

    assert_eq!(run.status(), run.status);
    assert_eq!(run.output_of("startup"), ["worth keeping"]);
}

#[test]
fn a_run_resumes_on_its_last_files_after_its_container_is_killed() {
    check_resume_after("kill");
}

#[test]
fn a_run_resumes_on_its_last_files_after_its_container_is_stopped() {
    check_resume_after("stop");
}

fn check_resume_after(ending: &str) {
    let Some(image) = Deployment::start() else { return };
    let has_worked = AtomicBool::new(false);
    let model = Model::start(bridge_address(), move |prompt| match has_worked.swap(true, SeqCst) {
        false => Reply::agree(prompt).after_running("echo hours of work >draft; touch .git/index.lock; sleep 999"),
        true => Reply::agree(prompt).after_running("git add draft && git mv draft final"),
    });
    let run = image.job_for("claude", &model).start();
    let workspace = format!("/var/lib/zeroshot/runs/{}/workspace", run.id);
    // The checkout holds that lock for a moment too.
    let show_lock = r#"test -e "$0/draft" && ls "$0/.git/index.lock" || true"#;
    wait_until("the agent's edit", || {
        assert_ne!(run.phase(), "finished");
        !docker(&["exec", &image.name, "sh", "-c", show_lock, &workspace]).is_empty()
    });

    docker(&[ending, &image.name]);
    docker(&["rm", &image.name]);
    image.launch(&[]);

    let run = run.wait().failed_with("runtime_lost");
    let secrets = [("GATEWAY_BASE_URL", &*model.url()), ("GATEWAY_API_KEY", KEY)];
    let successor = run.successor(run.try_to_resume(&[], &secrets)).wait().succeeded();
    assert_eq!(successor.files().read("final"), "hours of work\n");
}

const CONTAINER_A_RUN: &[&str] =
    &["-v", "/var/run/docker.sock:/var/run/docker.sock", "-e", "ZEROSHOT_TARGET_PLACEMENT=docker"];

#[test]
fn with_the_docker_socket_it_gives_each_run_a_container_that_cannot_reach_it() {
    let Some(image) = Deployment::with(CONTAINER_A_RUN) else { return };
    let model = Model::start(bridge_address(), |prompt| Reply::agree(prompt).after_running("whoami >made-by"));
    let (address, port) = (image.address_on("bridge"), docker(&["port", &image.name, "8080"]));
    let port = port.parse::<SocketAddr>().unwrap().port();
    let setup = format!(
        "for api in {address}:8080 {}:{port}; do curl -sm 2 -H 'Host: localhost' $api/healthz || echo unreachable; done
        ls /var/lib/zeroshot /.zeroshot/worker/link | xargs
        docker compose version >/dev/null && echo has Compose",
        bridge_address()
    );

    let run = image.job_for("codex", &model).setup(setup).run().succeeded();

    let seen = [
        "unreachable",
        "unreachable",
        "/.zeroshot/worker/link: socket trusted.pem zeroshot-target /var/lib/zeroshot: run runs",
        "has Compose",
    ];
    assert_eq!(run.output_of("setup"), seen);
    assert_eq!(run.files().read("made-by"), "zeroshot-run-0\n");
}

#[test]
fn a_run_has_no_route_to_the_server_also_where_link_local_addresses_are_allowed() {
    if skipped_without_root() {
        return;
    }
    let Some(image) = Deployment::with(CONTAINER_A_RUN) else { return };
    docker(&["rm", "--force", &image.name]);
    image.launch(&["serve", "--allow-link-local"]);

    let (_run, container, _gate) = image.held_run();

    assert!(!has_route(&container, &image.address_on("bridge"), "tcp", "8080"));
    assert!(has_route(&container, &bridge_address().to_string(), "tcp", "8080"));
}

#[test]
fn a_live_run_gets_no_route_to_a_server_that_moves_to_other_networks() {
    if skipped_without_root() {
        return;
    }
    let Some(mut image) = Deployment::with(CONTAINER_A_RUN) else { return };
    let (run, container, gate) = image.held_run();
    let [first, second] = [(); 2].map(|()| image.create_network());

    docker(&["rm", "--force", &image.name]);
    image.launch_with(&["--network", &first], &[]);
    wait_until("the server to answer", || health_at(&image.address_on(&first)) == "ok\n");
    assert!(!has_route(&container, &image.address_on(&first), "tcp", "8080"));

    docker(&["network", "connect", &second, &image.name]);
    let address = image.address_on(&second);
    assert_eq!(health_at(&address), "", "this connection could have been the run's");
    assert_eq!(health_at(&address), "ok\n");
    assert!(!has_route(&container, &address, "tcp", "8080"));

    image.front.forward_to(docker(&["port", &image.name, "8080"]).parse::<SocketAddr>().unwrap());
    gate.open();
    assert_contains(run.wait().failed_with("environment_startup_failed").cause(), "exit status: 7");
}

/// What the server in a container answers the host, or nothing.
fn health_at(address: &str) -> String {
    let options = ["--silent", "--noproxy", "*", "--header", "Host: localhost"];
    let answer = Command::new("curl").args(options).arg(format!("{address}:8080/healthz")).output().unwrap();
    String::from_utf8_lossy(&answer.stdout).into_owned()
}

#[test]
fn it_does_not_start_containers_while_its_port_is_open_to_them() {
    let Some(image) = built_image() else { return };
    let mut server = Command::new("docker");
    server.args(["run", "--rm", "-p", &format!("{}::8080", bridge_address())]).args(CONTAINER_A_RUN).arg(image);

    assert_contains(&Running::start(&mut server).finish().error_output(), "Publish it on loopback");
}

/// Before Engine 28, the host passes a neighbour's packets on to the container as they are. Here one is put on a link of
/// the container's own, in a network namespace, so that the test changes nothing on this machine and fits every engine.
fn health_as_seen_from_another_subnet(image: &Deployment) -> String {
    let script = r#"
        ip link add neighbour type veth peer name side netns "$0"
        ip address add 198.51.100.2/32 dev neighbour
        ip link set neighbour up
        ip route add "$1" dev neighbour
        nsenter --net --target "$0" sh -ec 'ip link set side up; ip route add 198.51.100.2 dev side'
        curl --silent --noproxy '*' --retry 5 --retry-all-errors --header 'Host: localhost' "$1:8080/healthz"
    "#;
    let server = image.inspect("{{.State.Pid}}");
    let address = image.address_on("bridge");
    stdout_of(Command::new("unshare").args(["--net", "sh", "-ec", script, &server, &address]))
}

#[test]
fn it_refuses_another_machine_that_reaches_its_loopback_port() {
    check_refusal_of_a_neighbour(&[]);
}

#[test]
fn with_a_container_a_run_it_refuses_another_machine_that_reaches_its_loopback_port() {
    check_refusal_of_a_neighbour(CONTAINER_A_RUN);
}

fn check_refusal_of_a_neighbour(options: &'static [&'static str]) {
    if skipped_without_root() {
        return;
    }
    let Some(image) = Deployment::with(options) else { return };

    assert_contains(&health_as_seen_from_another_subnet(&image), "its own machine");

    let published = format!("{}/healthz", docker(&["port", &image.name, "8080"]));
    assert_eq!(stdout_of(Command::new("curl").args(["--silent", "--noproxy", "*", &published])), "ok");
}

/// A container with its volume, both called `name` and removed when this is dropped, and a Git host.
struct Deployment {
    name: String,
    image: String,
    options: &'static [&'static str],
    networks: Vec<String>,
    authority: Authority,
    repository: Repository,
    /// Keeps the origin the same from one container to the next.
    front: Tunnel,
    _git: GitHost,
}

impl Deployment {
    /// `None` where the test is skipped.
    fn start() -> Option<Self> {
        Self::with(&[])
    }

    /// With more options for `docker run`.
    fn with(options: &'static [&'static str]) -> Option<Self> {
        let image = built_image()?;
        let authority = Authority::create();
        let git = GitHost::start(&authority, bridge_address());
        let repository = git.publish("acme/app", &PROJECT);
        let name = format!("zeroshot-e2e-{}", Uuid::now_v7());
        let deployment = Self {
            name,
            image,
            options,
            networks: Vec::new(),
            authority,
            repository,
            front: Tunnel::plain(),
            _git: git,
        };
        deployment.launch(&[]);
        Some(deployment)
    }

    fn launch(&self, command: &[&str]) {
        self.launch_with(&[], command);
    }

    fn launch_with(&self, more_options: &[&str], command: &[&str]) {
        let Self { name, image, authority, .. } = self;
        stdout_of(
            Command::new("docker")
                .args(["run", "--detach", "--name", name, "-p", "127.0.0.1::8080"])
                .args(["-v", &format!("{name}:/var/lib/zeroshot")])
                .args(["-v", &format!("{}:/etc/git-host.pem:ro", authority.certificate().display())])
                .args(self.options)
                .args(more_options)
                .args(["-e", "ZEROSHOT_TARGET_CA_FILE=/etc/git-host.pem", image])
                .args(command),
        );
        wait_until("the server to listen", || {
            assert_eq!(self.inspect("{{.State.Status}}"), "running");
            self.log().contains("listening")
        });
        self.front.forward_to(docker(&["port", name, "8080"]).parse::<SocketAddr>().unwrap());
    }

    fn job(&self) -> Job {
        Job::new(&Client::of(&self.front.origin(), &self.authority), &self.repository)
    }

    fn job_for(&self, harness: &str, model: &Model) -> Job {
        self.job()
            .through_gateway(harness, model)
            // The model is no proxy, so the CLI reaches nothing else.
            .variable("HTTPS_PROXY", &model.url())
            .variable("NO_PROXY", &bridge_address().to_string())
    }

    /// A run that waits in its startup, which then fails, and the name of its container.
    fn held_run(&self) -> (Run, String, Gate) {
        let gate = Gate::closed_at(bridge_address());
        let run = self.job().startup(format!("{gate}; exit 7")).start();
        gate.wait_for_arrivals(1);
        let filter = format!("label=zeroshot-target.run={}", run.id);
        (run, docker(&["ps", "--filter", &filter, "--format", "{{.Names}}"]), gate)
    }

    fn create_network(&mut self) -> String {
        let name = format!("{}-{}", self.name, self.networks.len());
        docker(&["network", "create", &name]);
        self.networks.push(name.clone());
        name
    }

    fn address_on(&self, network: &str) -> String {
        self.inspect(&format!(r#"{{{{(index .NetworkSettings.Networks "{network}").IPAddress}}}}"#))
    }

    fn inspect(&self, template: &str) -> String {
        docker(&["container", "inspect", "--format", template, &self.name])
    }

    fn log(&self) -> String {
        let output = Command::new("docker").args(["logs", &self.name]).output();
        output.map(|output| String::from_utf8_lossy(&output.stderr).into_owned()).unwrap_or_default()
    }
}

impl Drop for Deployment {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("---- the container's log ----\n{}", self.log());
        }
        let mark = Command::new("docker").args(["exec", &self.name, "cat", "/var/lib/zeroshot/placement"]).output();
        for kind in ["container", "volume"] {
            let _ = Command::new("docker").args([kind, "rm", "--force", &self.name]).output();
        }
        for network in &self.networks {
            let _ = Command::new("docker").args(["network", "rm", network]).output();
        }
        if let Some(server) = String::from_utf8_lossy(&mark.unwrap().stdout).split_whitespace().nth(1) {
            remove_all_of(server);
        }
    }
}
