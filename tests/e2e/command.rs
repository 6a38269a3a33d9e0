//! `zeroshot-target serve`, as an operator meets it.

use std::fs;
use std::net::TcpListener;
use std::process::Command;

use nix::sys::signal::Signal;

use testkit::api::{Api, DISCOVERY};
use testkit::machine::{public_folder, server_binary};
use testkit::process::{Running, stdout_of};
use testkit::server::{Launch, Server, reserve_port};
use testkit::service::LOOPBACK;
use testkit::wait::wait_for;
use testkit::{Gate, Value, World, assert_contains, assert_lacks, json};

#[test]
fn it_prints_its_version() {
    assert_contains(&stdout_of(Command::new(server_binary()).arg("--version")), env!("CARGO_PKG_VERSION"));
}

/// Read from the help, because a test may not take a fixed port.
#[test]
fn the_default_address_is_loopback() {
    assert_contains(&stdout_of(Command::new(server_binary()).args(["serve", "--help"]).env_clear()), "127.0.0.1:8080");
}

#[test]
fn it_is_healthy_and_stops_cleanly_under_either_spelling() {
    for (words, signal) in [("serve", Signal::SIGTERM), ("target serve", Signal::SIGINT)] {
        let mut server = Server::start(Launch::default().subcommand(words));
        assert_eq!(Api(server.address).get("/healthz").send().status, 200);
        server.stop(signal).succeeded();
    }
}

#[test]
fn settings_can_come_from_the_environment() {
    let launch = Launch::default()
        .without_flag("--listen")
        .without_flag("--storage")
        .variable("ZEROSHOT_TARGET_LISTEN", "127.0.0.1:0")
        .variable("ZEROSHOT_TARGET_STORAGE", "elsewhere")
        .variable("ZEROSHOT_TARGET_PUBLIC_ORIGIN", "https://target.test");
    let server = Server::start(launch);

    assert!(server.folder().join("elsewhere/ledger").is_dir());
    assert_eq!(Api(server.address).get(DISCOVERY).header("Host", "target.test").send().status, 200);
}

#[test]
fn an_ordinary_users_storage_is_in_their_home_by_default() {
    let server = Server::start(Launch::default().by_ordinary_user().without_flag("--storage"));
    assert!(server.folder().join("home/.local/state/zeroshot-target/ledger").is_dir());
}

#[test]
fn the_storage_path_may_be_relative_long_and_full_of_spaces() {
    let path = format!("my data/{}/zeroshot", "a rather long name ".repeat(6).trim());
    let world = World::with().flag("--storage", &path).start();

    let run = world.job().startup("cat README.md").run().succeeded();

    assert_eq!(run.output_of("startup"), ["The app."]);
    assert!(run.files().has("README.md"));
}

#[test]
fn a_second_server_on_the_same_storage_is_refused_and_harms_nothing() {
    let (world, gate) = (World::start(), Gate::closed());
    let run = world.job().startup(&gate).start();
    gate.wait_for_arrivals(1);

    let complaint = Launch::default().flag("--storage", world.server.storage()).refusal();

    assert_contains(&complaint, world.server.storage().to_str().unwrap());
    gate.open();
    run.wait().succeeded();
}

#[test]
fn a_bad_setting_is_named_at_the_start() {
    let folder = public_folder();
    let not_a_folder = folder.path().join("a-file");
    fs::write(&not_a_folder, "").unwrap();
    let taken = Server::start(Launch::default());
    let taken_address = taken.address.to_string();

    for (flag, value, named) in [
        ("--listen", "everywhere", "--listen"),
        ("--listen", &taken_address, &taken_address),
        ("--public-origin", "target.test/path", "--public-origin"),
        ("--max-runs", "0", "--max-runs"),
        ("--hook-timeout", "soon", "--hook-timeout"),
        ("--ca-file", "missing.pem", "missing.pem"),
        ("--storage", not_a_folder.to_str().unwrap(), "a-file"),
    ] {
        assert_contains(&Launch::default().flag(flag, value).refusal(), named);
    }
}

#[test]
fn its_log_can_be_json_and_tells_how_each_run_ended() {
    let mut world = World::with().flag("--log-format", "json").start();
    let run = world.job().setup("exit 1").run().failed_with("environment_setup_failed");
    world.server.stop(Signal::SIGTERM);

    let log = world.server.log();
    let lines: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).expect(line)).collect();
    let listening = lines.iter().find(|line| line["message"] == "listening").expect(&log);
    assert_eq!(listening["address"], world.server.address.to_string());
    assert!(listening["placement"].is_string() && listening["database"].is_string(), "{listening}");
    assert!(log.lines().any(|line| line.contains(&run.id) && line.contains("environment_setup_failed")), "{log}");
}

#[test]
fn settings_from_an_environment_file_may_be_empty_or_end_in_cr() {
    let launch = Launch::default().without_flag("--storage").variable("ZEROSHOT_TARGET_STORAGE", "kept\r");

    let server =
        Server::start(launch.variable("ZEROSHOT_TARGET_CA_FILE", "").variable("ZEROSHOT_TARGET_MAX_RUNS", " 2\r"));

    assert!(server.folder().join("kept/ledger").is_dir());
    assert_contains(&server.log(), "max_runs=2");
}

#[test]
fn the_help_shows_no_secret_from_the_environment() {
    for ending in ["", "\n"] {
        let url = format!("postgres://user:made-up-password@host/name{ending}");
        let help =
            stdout_of(Command::new(server_binary()).args(["serve", "--help"]).env("ZEROSHOT_TARGET_DATABASE", url));
        assert_lacks(&help, "made-up-password");
    }
}

#[test]
fn settings_for_pods_are_refused_if_they_are_stray_or_unusable() {
    let launch = |address: &str| Launch::default().flag("--worker-image", "image:1").flag("--link-address", address);
    assert_contains(&launch("link:8081").refusal(), "need --placement kubernetes");
    for wrong in ["link", "http://link:8081", ":8081"] {
        assert_contains(&launch(wrong).flag("--placement", "kubernetes").refusal(), "HOST:PORT");
    }

    let template = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&template, "spec:\n  containers:\n    name: run\n").unwrap();
    let with_template = launch("[::1]:8081").flag("--placement", "kubernetes").flag("--pod-template", template.path());
    assert_contains(&with_template.refusal(), "spec.containers must be a list");
}

#[test]
fn a_signal_ends_a_start_that_is_waiting_for_an_answer() {
    let (folder, silent) = (public_folder(), TcpListener::bind((LOOPBACK, 0)).unwrap());
    silent.set_nonblocking(true).unwrap();
    let database = format!("--database=postgres://user@{}/name", silent.local_addr().unwrap());
    let mut command = Command::new(server_binary());
    command.args(["serve", "--listen=127.0.0.1:0", "--storage=storage"]).arg(database);
    let mut server = Running::start(command.current_dir(folder.path()).env_clear());
    let _connection = wait_for("the server to dial", || silent.accept().ok());

    server.signal(Signal::SIGTERM);

    assert_contains(&server.finish().succeeded().stderr, "stopping");
}

#[test]
fn a_cluster_that_is_out_of_reach_is_told_of_once() {
    let (config, closed) = (tempfile::NamedTempFile::new().unwrap(), reserve_port(LOOPBACK));
    let contents = json!({
        "current-context": "it",
        "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
        "clusters": [{"name": "it", "cluster": {"server": format!("https://{}", closed.local_addr().unwrap())}}],
        "users": [{"name": "it", "user": {"token": "made-up-token"}}],
    });
    fs::write(&config, contents.to_string()).unwrap();
    let launch = Launch::default().flag("--placement", "kubernetes").variable("KUBECONFIG", config.path());

    let complaint = launch.flag("--worker-image", "image:1").flag("--link-address", "link:8081").refusal();

    assert_contains(&complaint, "cannot reach the Kubernetes API");
    assert_lacks(&complaint, "ERROR");
}
