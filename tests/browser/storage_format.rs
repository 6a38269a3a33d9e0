//! The pages of a storage that an earlier version wrote.

use testkit::stored::Stored;
use testkit::{World, trail};

#[test]
fn the_pages_of_every_versions_storage_open() {
    for stored in Stored::all("storage") {
        let world = stored.served_by(World::for_trail()).start();
        check_pages(&world, stored.name != "0.1.0");
    }
}

fn check_pages(world: &World, has_profiles: bool) {
    let browser = world.browser();
    assert_eq!(browser.open("/ui/").texts(".runs .title a"), ["Live", "Discarded", "Failed", "Resumed", "Attempt 1"]);
    browser.open("/ui/?state=succeeded").click(".runs .title a");
    browser.wait_for(".facts", "Duration");
    assert_eq!(browser.texts(".timeline a[href*=executions]"), ["one", "two", "three"]);
    if has_profiles {
        assert_eq!(world.api().get("/ui/profiles/trail/graph.json").send().body, trail::graph());
    }
}
