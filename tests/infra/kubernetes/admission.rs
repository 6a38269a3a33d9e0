//! A namespace that admits a run's Job, but would refuse its pod.

use nix::sys::signal::Signal;
use uuid::Uuid;

use testkit::cluster::kubectl;
use testkit::place::Place;
use testkit::wait::wait_until;
use testkit::{World, assert_contains};

#[test]
fn a_server_does_not_start_where_pod_security_forbids_its_pods() {
    if !Place::Kubernetes.is_available() {
        return;
    }
    let mut world = World::for_trail().placed(Place::Kubernetes).start();
    world.server.stop(Signal::SIGTERM);
    let namespace = format!("test-{}", Uuid::now_v7());
    kubectl(&["create", "namespace", &namespace]);
    kubectl(&["label", "namespace", &namespace, "pod-security.kubernetes.io/enforce=restricted"]);
    wait_until("the namespace's service account", || {
        !kubectl(&["get", "serviceaccounts", "--namespace", &namespace, "-o=name"]).is_empty()
    });

    let refusal = world.server.refusal_of(|launch| launch.flag("--pod-namespace", &namespace));

    kubectl(&["delete", "namespace", &namespace, "--wait=false"]);
    assert_contains(&refusal, "restricted");
}
