//! Where a test's runs work.

use std::net::IpAddr;

use super::cluster::{cluster, host_address};
use super::docker::{bridge_address, built_image, docker};
use super::run::Run;
use super::service::LOOPBACK;
use super::wait::wait_until;
use super::world::World;

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Place {
    #[default]
    Process,
    Docker,
    Kubernetes,
}

impl Place {
    /// If it is not, the test is reported as skipped.
    pub fn is_available(self) -> bool {
        match self {
            Self::Process => true,
            Self::Docker => built_image().is_some(),
            Self::Kubernetes => built_image().is_some() && cluster().is_some(),
        }
    }

    /// The address at which runs reach the test.
    pub fn host(self) -> IpAddr {
        match self {
            Self::Process => LOOPBACK,
            Self::Docker => bridge_address(),
            Self::Kubernetes => host_address(),
        }
    }
}

/// Makes a test for each placement of each function that takes a [`Place`].
#[macro_export]
macro_rules! on_every_placement {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            $crate::on_every_placement!(@ $test: process Process, docker Docker, kubernetes Kubernetes);
        }
    )+};
    (@ $test:ident: $($name:ident $place:ident),+) => {$(
        #[test]
        fn $name() {
            let place = $crate::place::Place::$place;
            if place.is_available() {
                super::$test(place);
            }
        }
    )+};
}
pub use on_every_placement;

impl World {
    pub fn kill_worker_of(&self, first_run: &Run) {
        match self.place {
            Place::Process => self.server.kill_workers(),
            Place::Docker => drop(docker(&["kill", &self.container_of(first_run)])),
            Place::Kubernetes => self.in_pod_of(first_run, "pkill -KILL -x zeroshot-worker"),
        }
    }
}

/// No run has a folder, a process, a container or a pod any more.
#[track_caller]
pub fn assert_nothing_is_left(world: &World) {
    assert_eq!(world.server.storage().join("runs").read_dir().unwrap().count(), 0);
    assert!(world.server.survivors().is_empty());
    if world.place == Place::Docker {
        assert_eq!([world.docker_objects("container"), world.docker_objects("volume")].concat(), [""; 0]);
    }
    if world.place == Place::Kubernetes {
        assert!(world.cluster_objects("jobs").is_empty());
        wait_until("the cluster to collect the rest", || world.cluster_objects("pods,secrets").is_empty());
    }
}
