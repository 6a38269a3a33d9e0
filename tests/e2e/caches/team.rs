//! Whom an entry serves in a team.

use testkit::machine::skipped_without_root;
use testkit::{World, assert_contains, assert_lacks, json};

use super::{INSTALL, assert_hit, assert_miss, commit_install, entries, page_at};

#[test]
fn what_a_members_own_choices_or_secrets_made_serves_nobody_else() {
    if skipped_without_root() {
        return;
    }
    let world = World::with().hosted().start();
    world.client.store_openai_key("org");
    commit_install(&world, INSTALL);
    let [alice, bob] = ["alice", "bob"].map(|name| world.keyed(name));
    let job = |member| world.job().by(member).without_secrets();

    assert_miss(&job(&alice).run().succeeded(), "no run");
    assert_hit(&job(&bob).startup("true").run().succeeded());

    let private = job(&alice).variable("MODE", "own").run().succeeded();
    assert_hit(&job(&alice).variable("MODE", "own").run().succeeded());
    assert_miss(&job(&bob).variable("MODE", "own").run().succeeded(), "the variable MODE has changed");

    let default = json!({"connections": {"registry": ["TOKEN"]}, "variables": {"MODE": "team"}}).to_string();
    let form = json!({"repository": world.repository.url, "environment": default});
    world.api().post("/ui/environments", form).bearer(world.client.key()).send();
    let token = json!({"TOKEN": "made-up-0123456789"});
    alice.store("user", "registry", token.clone());
    world.client.store("org", "registry", token);
    assert_miss(&job(&alice).run().succeeded(), "changed");
    assert_miss(&job(&bob).run().succeeded(), "changed");
    assert_hit(&world.job().by(&world.keyed("carol")).without_secrets().run().succeeded());

    let page_of = |key: &str| page_at(&world, "/ui/caches", Some(key));
    assert_contains(&page_of(alice.key()), &private.id);
    assert_contains(&page_of(world.client.key()), &private.id);
    assert_lacks(&page_of(bob.key()), &private.id);
    let mut all = entries(&world);
    all.sort();
    let clear = |index: usize, key: &str| {
        let path = format!("/ui/caches/{}/clear", all[index].file_name().unwrap().display());
        world.api().post(&path, json!({})).bearer(key).send().status
    };
    assert_eq!([clear(0, alice.key()), clear(1, bob.key()), clear(1, alice.key())], [403, 403, 200]);
    assert_eq!(world.api().post("/ui/caches/clear", json!({})).bearer(bob.key()).send().status, 403);
}
