//! Team mode with a container for each run.

use testkit::World;
use testkit::docker::built_image;
use testkit::place::Place;

#[test]
fn in_a_container_a_member_may_have_a_setup() {
    if built_image().is_none() {
        return;
    }
    let world = World::for_trail().hosted().placed(Place::Docker).start();

    assert_eq!(world.trail().by(&world.keyed("bob")).setup("whoami").run().succeeded().output_of("setup"), ["root"]);
}
