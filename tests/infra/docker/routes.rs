//! Where a run's container has a route to. The kernel is only asked, and nothing is sent to any of these addresses.

use std::fs;
use std::process::Command;

use nix::sys::signal::Signal;

use super::with_containers;
use testkit::docker::docker;
use testkit::machine::skipped_without_root;
use testkit::wait::wait_until;
use testkit::{World, assert_contains};

const LINK_LOCAL: &str = "169.254.1.2";
/// From a range that is kept for documentation.
const PUBLIC: &str = "203.0.113.1";

/// Asks the kernel to delete the route for the link-local range, by rtnetlink, and prints its answer.
const DELETE_THE_ROUTE: &str = r#"python3 -c '
import errno, socket, struct
kernel = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW)
route = struct.pack("=8BIHH4B", socket.AF_INET, 16, 0, 0, 254, 0, 255, 0, 0, 8, 1, 169, 254, 0, 0)
kernel.send(struct.pack("=IHHII", 16 + len(route), 25, 5, 0, 0) + route)
print(errno.errorcode.get(-struct.unpack_from("=i", kernel.recv(256), 16)[0], "deleted"))'"#;

pub fn has_route(container: &str, address: &str, protocol: &str, port: &str) -> bool {
    let worker = docker(&["inspect", "--type=container", "-f", "{{.State.Pid}}", container]);
    let question = ["ip", "route", "get", address, "ipproto", protocol, "dport", port];
    let answer = Command::new("nsenter").args(["--net", "--target", &worker]).args(question).output().unwrap();
    if !answer.status.success() {
        assert_contains(&String::from_utf8_lossy(&answer.stderr), "No route to host");
    }
    answer.status.success()
}

#[test]
fn a_container_has_no_route_to_link_local_addresses_but_for_dns_and_its_root_cannot_change_that() {
    if skipped_without_root() {
        return;
    }
    let Some(world) = with_containers(|world| world) else { return };
    let gate = world.gate();

    let run = world.trail().setup(format!("{DELETE_THE_ROUTE}; {gate}")).start();

    gate.wait_for_arrivals(1);
    for protocol in ["tcp", "udp"] {
        assert!(!has_route(&world.container_of(&run), LINK_LOCAL, protocol, "80"));
        assert!(has_route(&world.container_of(&run), LINK_LOCAL, protocol, "53"));
        assert!(has_route(&world.container_of(&run), PUBLIC, protocol, "80"));
    }
    gate.open();
    assert_eq!(run.wait().succeeded().output_of("setup"), ["EPERM"]);
}

/// The ID of the spare container, once it is ready.
fn ready_spare(world: &World) -> String {
    let is_ready = |name: &String| docker(&["logs", name]) == "ready";
    wait_until("a spare container", || world.spare_containers().iter().any(is_ready));
    docker(&["inspect", "-f", "{{.Id}}", &world.spare_containers()[0]])
}

#[test]
fn the_next_run_gets_a_namespace_that_was_made_ahead_and_whose_holder_has_no_capability() {
    if skipped_without_root() {
        return;
    }
    let Some(world) = with_containers(|world| world) else { return };
    world.trail().setup("echo 203.0.113.1 first-run >>/etc/hosts").run().succeeded();
    let (spare, gate) = (ready_spare(&world), world.gate());

    let run = world.trail().setup(format!("hostname; grep -c first-run /etc/hosts || {gate}")).start();

    gate.wait_for_arrivals(1);
    let container = world.container_of(&run);
    let network = docker(&["inspect", "--type=container", "-f", "{{.HostConfig.NetworkMode}}", &container]);
    assert_eq!(network, format!("container:{spare}"));
    assert!(!has_route(&container, LINK_LOCAL, "tcp", "80"));
    let holder = docker(&["inspect", "-f", "{{.State.Pid}}", &spare]);
    assert_contains(&fs::read_to_string(format!("/proc/{holder}/status")).unwrap(), "CapPrm:\t0000000000000000");
    gate.open();
    assert_eq!(run.wait().succeeded().output_of("setup"), ["zeroshot-run", "0"]);
}

#[test]
fn a_spare_that_has_stopped_is_not_used_and_none_outlasts_its_server() {
    let Some(mut world) = with_containers(|world| world) else { return };
    world.trail().run().succeeded();
    docker(&["stop", &ready_spare(&world)]);

    world.trail().run().succeeded();

    ready_spare(&world);
    assert_eq!(world.spare_containers().len(), 1);
    world.restart(Signal::SIGKILL);
    wait_until("the last server's spare to go", || world.spare_containers().is_empty());
    world.trail().run().succeeded();
    world.server.stop(Signal::SIGTERM);
    assert_eq!([world.spare_containers(), world.docker_objects("network")].concat(), [""; 0]);
}

#[test]
fn the_operator_can_allow_link_local_addresses() {
    if skipped_without_root() {
        return;
    }
    let Some(world) = with_containers(|world| world.launch(|launch| launch.subcommand("serve --allow-link-local")))
    else {
        return;
    };

    let (run, gate) = world.held_run();

    assert!(has_route(&world.container_of(&run), LINK_LOCAL, "tcp", "80"));
    gate.open();
    run.wait().succeeded();
}
