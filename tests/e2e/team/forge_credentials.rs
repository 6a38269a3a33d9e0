//! A member's run checks out and delivers with the organization's forge credentials, and cannot get at them.

use testkit::job::Job;
use testkit::machine::skipped_without_root;
use testkit::push::{PASSWORD, Pushing};
use testkit::{World, assert_contains, json};

const TOKEN: &str = "ghp_madeUp0123456789";

#[track_caller]
fn assert_refused(job: &Job, why: &str) {
    let complaint = job.try_to_start().error_output();
    assert_contains(&complaint, "is only for checkout and delivery");
    assert_contains(&complaint, why);
}

#[test]
fn a_members_hooks_and_agents_get_one_only_if_an_admin_has_opened_it() {
    if skipped_without_root() {
        return;
    }
    let world = World::hosted();
    let bob = world.keyed("bob");
    let job = world.trail().by(&bob);
    for name in ["GH_TOKEN", "GITLAB_TOKEN", "GITEA_TOKEN", "GIT_USERNAME", "GIT_PASSWORD", "GIT_SSH_PRIVATE_KEY"] {
        world.client.store("org", "forge", json!({name: TOKEN}));
        assert_refused(&job.clone().hook_connection("forge", &[name]), "hooks would get it");
        assert_refused(&world.job().by(&bob).runtime(json!({"connections": {"forge": [name]}})), "the agent of node");
    }

    world.client.store("org", "github", json!({"GH_TOKEN": TOKEN, "ZEROSHOT_OPEN_TO_RUNS": "false"}));
    let job = job.hook_connection("github", &["GH_TOKEN"]).startup("echo ${GH_TOKEN:0:3}");
    let seen = |job: &Job| job.run().succeeded().output_of("startup").concat();
    assert_refused(&job, "ZEROSHOT_OPEN_TO_RUNS=true");
    assert_eq!(seen(&job.clone().by(&world.client)), "ghp");
    let unclear = json!({"GH_TOKEN": TOKEN, "ZEROSHOT_OPEN_TO_RUNS": "maybe"});
    assert_contains(&world.client.try_to_store("org", "github", unclear).error_output(), "true or false");

    world.client.store("org", "github", json!({"GH_TOKEN": TOKEN, "ZEROSHOT_OPEN_TO_RUNS": "true"}));
    assert_eq!(seen(&job), "ghp");
    world.client.store_openai_key("org");
    world.fail_next("two");
    let failed = job.run().failed_with("two_failed");
    world.client.store("org", "github", json!({"GH_TOKEN": TOKEN}));
    assert_contains(&failed.try_to_resume(&[], &[]).error_output(), "hooks would get it");

    bob.store("user", "github", json!({"GH_TOKEN": "bob-made-up-token"}));
    assert_eq!(seen(&job), "bob");
}

#[test]
fn a_member_delivers_to_github_with_the_organizations_token() {
    if skipped_without_root() {
        return;
    }
    let pushing = Pushing::of(World::with().hosted().behind_proxy());
    let world = &pushing.world;
    world.git.require_login("x-access-token", TOKEN);
    world.client.store("org", "github", json!({"GH_TOKEN": TOKEN}));

    let job = pushing.job_without_login(&["echo hello >greeting"]).flag("--repository", "acme/app");
    let run = job.by(&world.keyed("bob")).run().succeeded();

    assert_eq!(pushing.file(&run, "greeting"), "hello");
}

#[test]
fn a_git_login_goes_only_to_the_forge_that_an_admin_has_named() {
    if skipped_without_root() {
        return;
    }
    let pushing = Pushing::of(World::with().hosted());
    let world = &pushing.world;
    world.client.store_openai_key("org");
    let job = pushing.job(&["echo hello >greeting"]).without_secrets().by(&world.keyed("bob"));
    let mut login = json!({"GIT_USERNAME": "user", "GIT_PASSWORD": PASSWORD});

    world.client.store("org", "git", login.clone());
    assert_refused(&job, "ZEROSHOT_FORGE_URL");
    login["ZEROSHOT_FORGE_URL"] = "https://other.test".into();
    world.client.store("org", "git", login.clone());
    assert_refused(&job, "would send it to");

    login["ZEROSHOT_FORGE_URL"] = world.repository.url.clone().into();
    world.client.store("org", "git", login);
    assert_eq!(pushing.file(&job.run().succeeded(), "greeting"), "hello");
}

#[test]
fn a_delivery_token_does_not_go_to_a_forge_of_a_members_choice() {
    if skipped_without_root() {
        return;
    }
    let world = World::hosted();
    let bob = world.keyed("bob");
    for (provider, name) in
        [("source.github", "GH_TOKEN"), ("source.gitlab", "GITLAB_TOKEN"), ("source.gitea", "GITEA_TOKEN")]
    {
        world.client.store("org", "forge", json!({name: TOKEN}));
        let mut request = world.trail().request();
        let submission = &mut request["submission"];
        submission["runtime"]["nodes"]["deliver"] = json!({"kind": "git_delivery", "connections": {"forge": [name]}});
        let forge = json!({"provider": provider, "repository": "acme/app", "baseUrl": "https://git.test"});
        submission["source"]["remote"] = json!({"url": "https://git.test/acme/app.git", "forge": forge});

        let answer = world.api().post("/native-v2/run", request).bearer(bob.key()).send();

        assert_contains(answer.refused_with(403, "forbidden"), "would send it to https://git.test");
    }
}
