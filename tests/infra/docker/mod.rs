//! The image, and a container for each run.

mod containers;
mod failures;
mod image;
mod restarts;
mod routes;
mod setups;
mod team;

use testkit::World;
use testkit::docker::built_image;
use testkit::place::Place;
use testkit::world::Builder;

/// A world for the trail with a container a run; `None` where the test is skipped.
fn with_containers(change: impl FnOnce(Builder) -> Builder) -> Option<World> {
    built_image().map(|_| change(World::for_trail().placed(Place::Docker)).start())
}
