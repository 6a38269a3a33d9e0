//! `zeroshot profile`, `run --profile`, and default environments.

use testkit::team::set_profile;
use testkit::{Value, World, assert_contains, json, trail};

#[test]
fn a_profile_is_stored_shown_run_and_removed() {
    let world = World::with().hosted().start();
    let ada = &world.client;
    set_profile(ada, "quick", "ours", &["--scope", "org"]).succeeded();
    set_profile(ada, "quick", "mine", &[]).succeeded();
    set_profile(ada, "usual", "usual", &["--default"]).succeeded();
    let model_of = |profile: Option<&str>| {
        world.job().profile(profile).run().succeeded();
        world.agent.calls().pop().unwrap().model().to_owned()
    };

    assert_eq!([Some("quick"), Some("org:quick"), None].map(model_of), ["mine", "ours", "usual"]);

    assert_contains(&ada.ask("profile show quick --scope org").to_string(), r#""model":"ours""#);
    assert_eq!(world.keyed("bob").ask("profile list")["profiles"], json!([]));
    ada.ask("profile default quick");
    assert_eq!(model_of(None), "mine");
    assert_eq!(ada.ask("profile remove quick")["deleted"], true);
    assert_eq!(model_of(Some("quick")), "ours");
    assert_contains(&ada.refusal_of("profile show quick"), "quick");
}

#[test]
fn a_profile_that_the_client_could_not_read_back_is_refused() {
    let world = World::hosted();
    let long = trail::graph().to_string().replace("Walk on.", &r#"\"\" "#.repeat(5000));
    let (graph, runtime) = (long.parse::<Value>().unwrap(), &world.trail().request()["submission"]["runtime"]);
    let set = json!({"scope": "user", "name": "long", "graph": graph, "runtime": runtime});

    let answer = world.api().post("/native-v2/hosted/profiles/set", set).bearer(world.client.key()).send();

    assert_contains(answer.refused_with(400, "request.invalid"), "KiB");
}

#[test]
fn a_default_environment_is_taken_bypassed_and_kept_by_a_resume() {
    let world = World::hosted();
    world.client.store_openai_key("user");
    let set = |environment: &str| {
        let form = json!({"repository": world.repository.url, "environment": environment});
        world.api().post("/ui/environments", form).bearer(world.client.key()).send()
    };
    assert_eq!(set("\u{feff}{\"startup\": \"echo first\"}\r\n").status, 200);
    let job = world.trail().flag("--submission-key", "once");

    world.fail_next("two");
    let failed = job.run().failed_with("two_failed");

    assert_eq!(failed.output_of("startup"), ["first"]);
    assert_eq!(world.trail().startup("echo own").run().output_of("startup"), ["own"]);
    assert_eq!(world.trail().no_environment().run().output_of("startup"), [""; 0]);
    assert_eq!(set(r#"{"startup": "echo second"}"#).status, 200);
    assert_eq!(job.start().id, failed.id);
    assert_eq!(failed.resume().wait().succeeded().output_of("startup"), ["first"]);
    assert_eq!(world.trail().run().output_of("startup"), ["second"]);
    assert_contains(set(r#"{"start": "echo"}"#).refused_with(400, "request.invalid"), "start");
}
