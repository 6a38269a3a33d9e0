//! The webhook tells when a run waits for a person.

use nix::sys::signal::Signal;
use testkit::forge::Site;
use testkit::forge::model::FIRST_PULL;
use testkit::forge::project::Project;
use testkit::rest::NEEDS_APPROVAL;
use testkit::wait::wait_until;
use testkit::webhook::{Post, Receiver};
use testkit::{World, assert_contains, json};

#[test]
fn each_wait_for_a_person_is_posted_once_with_its_addresses() {
    let receiver = Receiver::answering(200);
    let mut project = Project::in_world(receiver.of(World::with()), Site::GitHub);
    project.world.repository.commit(&[NEEDS_APPROVAL]);
    project.forge.model().rules.approval = true;
    let run = project.change("--ship");
    receiver.wait_for(1);
    project.world.restart(Signal::SIGTERM);
    run.act("answer", json!({"approve": true}));
    wait_until("the second wait", || receiver.posts().iter().any(|post| post.body.contains("forge")));
    project.forge.model().pull_mut(FIRST_PULL).is_approved = true;
    project.assert_merged(&run);

    wait_until("the end", || receiver.posts().iter().any(|post| post.id == run.id));
    let mut posts = receiver.posts();
    // A stop can come between a post and its record.
    posts.dedup_by_key(|post| post.id.clone());
    let facts = |post: &Post| {
        let body = post.json();
        json!([body["type"], body["data"]["waitingFor"]["kind"], body["data"]["pullRequest"]])
    };
    let url = Site::GitHub.url_of(FIRST_PULL);
    let expected = [
        json!(["run.waiting", "approval", null]),
        json!(["run.waiting", "forge", url]),
        json!(["run.finished", null, url]),
    ];
    assert_eq!(Vec::from_iter(posts.iter().map(facts)), expected);
    for address in [&run.page(""), &url] {
        assert_contains(posts[1].json()["text"].as_str().unwrap(), address);
    }
}

#[test]
fn mattermost_gets_only_a_text() {
    let receiver = Receiver::answering(200);
    let world = World::with().flag("--webhook-url", receiver.url("/hooks/abcdefghijklmnopqrstuvwxyz")).start();
    let run = world.job().asking("Well, <!channel>?", json!({})).flag("--title", "Ping @all").start();
    let asked = receiver.wait_for(1).remove(0);

    run.force_stop();

    let page = world.server.origin() + &run.page("");
    assert_eq!(asked.json(), json!({"text": format!("“Ping @\u{200b}all” asks: Well, &lt;!channel&gt;?\n{page}")}));
    assert_eq!(asked.signature, "");
    wait_until("the end", || receiver.posts().iter().any(|post| post.body.contains("was stopped")));
}
