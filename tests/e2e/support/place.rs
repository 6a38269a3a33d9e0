//! Where a test's runs work.

use std::net::IpAddr;

use super::cluster::{cluster, host_address};
use super::docker::{bridge_address, built_image, docker};
use super::run::Run;
use super::service::LOOPBACK;
use super::world::World;

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Place {
    #[default]
    Process,
    Docker,
    Kubernetes,
}

impl Place {
    /// If not, the test has been told that it is skipped.
    pub fn is_at_hand(self) -> bool {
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
macro_rules! on_every_placement {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            crate::support::place::on_every_placement!(@ $test: process Process, docker Docker, kubernetes Kubernetes);
        }
    )+};
    (@ $test:ident: $($name:ident $place:ident),+) => {$(
        #[test]
        fn $name() {
            let place = crate::support::place::Place::$place;
            if place.is_at_hand() {
                super::$test(place);
            }
        }
    )+};
}
pub(crate) use on_every_placement;

impl World {
    pub fn kill_worker_of(&self, first_run: &Run) {
        match self.place {
            Place::Process => self.server.kill_workers(),
            Place::Docker => drop(docker(&["kill", &self.container_of(first_run)])),
            Place::Kubernetes => self.in_pod_of(first_run, "pkill -KILL -f 'zeroshot-worker wor[k]'"),
        }
    }
}
