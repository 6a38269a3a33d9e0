//! The image, and a container for each run.

mod containers;
mod failures;
mod image;
mod restarts;
mod routes;
mod team;

use crate::support::World;
use crate::support::docker::built_image;
use crate::support::place::Place;
use crate::support::world::Builder;

/// A world for the trail with a container a run; `None` where the test is skipped.
fn with_containers(change: impl FnOnce(Builder) -> Builder) -> Option<World> {
    built_image().map(|_| change(World::for_trail().placed(Place::Docker)).start())
}
