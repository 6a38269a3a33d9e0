//! What an agent has in place of the key, and what that is good for.

use axum::http::StatusCode;
use axum::response::IntoResponse;
use testkit::graph::{sequence, step};
use testkit::machine::skipped_without_root;
use testkit::model::KEY;
use testkit::place::{Place, on_every_placement};
use testkit::service::header;
use testkit::{Turn, World, assert_contains, assert_lacks, json};

use super::{ASK, asking, job, model_for};

on_every_placement![an_agent_reaches_its_model_and_finds_no_key];

/// Prints `searched` if nothing that it can read has the key. The pattern does not match itself.
pub fn search_for_the_key() -> String {
    let pattern = format!("[{}]{}", &KEY[..1], &KEY[1..]);
    let files = r#"/proc/[0-9]*/environ /proc/[0-9]*/cmdline "$HOME" "$TMPDIR" .."#;
    let memory = r#"for process in $(grep -lsx zeroshot-worker /proc/[0-9]*/comm); do
        (: <"${process%/comm}/mem") 2>/dev/null && echo "can read $process"; done"#;
    format!("env | grep '{pattern}'; grep -rlsa -D skip '{pattern}' {files} </dev/null; {memory}; echo searched")
}

fn an_agent_reaches_its_model_and_finds_no_key(place: Place) {
    let (world, model) = (asking(0).placed(place).start(), model_for(place));
    // The client has the key in its environment, and may be the agent's user.
    let fields = [("GATEWAY_API_KEY", KEY), ("GATEWAY_BASE_URL", &model.url())];
    world.agent.once("worker", Turn::agree().after_running(format!("{ASK} >/dev/null; {}", search_for_the_key())));

    world.submit(&world.job().request_on("codex", "gateway", &fields)).wait().succeeded();

    assert_eq!(world.agent.only_call().output, "searched\n");
    assert_eq!(model.answered_with(200), 1);
}

#[test]
fn a_token_is_good_for_its_own_execution_and_only_for_models() {
    let (world, model) = (asking(0).start(), model_for(Place::Process));
    let status = |path: &str, token: &str| {
        format!(
            r#"curl -s --path-as-is -o /dev/null -w '%{{http_code}} ' "$GATEWAY_BASE_URL{path}" -H "x-api-key: {token}" -d '{{"model": "m"}}'"#
        )
    };
    let own = ["/v1/messages", "/v1/files", "/v1/messages/../files"].map(|path| status(path, "$GATEWAY_API_KEY"));
    let first = format!("{}; {}; echo $GATEWAY_API_KEY >token", own.join("; "), status("/v1/messages", "wrong"));
    world.agent.once("one", Turn::agree().after_running(first));
    world.agent.once("two", Turn::agree().after_running(status("/v1/messages", "$(cat token)") + "; cat token"));

    let run = job(&world, &model).graph(sequence(vec![step("one"), step("two")])).plan(json!({})).run().succeeded();

    let [one, two] = &world.agent.calls()[..] else { panic!("two agents should have run") };
    assert_eq!(one.output, "200 404 404 401 ");
    assert_eq!(two.output, format!("401 {}\n", one.env["GATEWAY_API_KEY"]));
    assert_eq!(model.requests().len(), 1);
    assert_lacks(&run.log(), &one.env["GATEWAY_API_KEY"]);
}

#[test]
fn neither_an_error_nor_a_redirect_gives_the_key_away() {
    let (world, [model, elsewhere]) = (asking(1).start(), [Place::Process; 2].map(model_for));
    model.intercept(|request| {
        Some((StatusCode::BAD_REQUEST, header(request, "authorization").to_owned()).into_response())
    });
    job(&world, &model).run().succeeded();
    assert_eq!(world.agent.only_call().output, "Bearer [REDACTED]");

    let target = format!("{}/v1/responses", elsewhere.url());
    model.intercept(move |_| Some((StatusCode::TEMPORARY_REDIRECT, [("location", target.clone())]).into_response()));
    job(&world, &model).run().succeeded();
    assert_eq!((model.answered_with(307), elsewhere.requests().len()), (1, 0));
}

#[test]
fn plain_http_goes_through_the_operators_proxy_and_never_through_the_runs() {
    let (world, runs_proxy) = (asking(1).behind_proxy().start(), model_for(Place::Process));
    let job = job(&world, &runs_proxy).secret("GATEWAY_BASE_URL", "http://gateway.test");

    job.variable("http_proxy", &runs_proxy.url()).run().succeeded();

    assert_eq!(world.proxy.asked(), ["http://gateway.test/v1/responses"]);
    assert_eq!(runs_proxy.requests().len(), 0);
}

#[test]
fn a_subscriptions_login_is_not_proxied_and_the_log_says_so() {
    let world = World::start();
    let login = ("CLAUDE_CODE_OAUTH_TOKEN", KEY);

    let run = world.submit(&world.job().request_on("claude", "anthropic", &[login])).wait().succeeded();

    assert_contains(&run.log(), "With CLAUDE_CODE_OAUTH_TOKEN, Claude cannot use the model proxy");
    assert_eq!(world.agent.only_call().env.get("ANTHROPIC_BASE_URL"), None);
    let both = world.job().request_on("claude", "anthropic", &[login, ("ANTHROPIC_API_KEY", KEY)]);
    assert_contains(world.api().submit(&both).refused_with(400, "run.rejected"), "not both");
}

#[test]
fn a_member_uses_the_organizations_key_and_cannot_get_at_it() {
    if skipped_without_root() {
        return;
    }
    let (world, model) = (asking(1).hosted().start(), model_for(Place::Process));
    let bob = world.keyed("bob");
    world.client.store("org", "gateway", json!({"GATEWAY_API_KEY": KEY, "GATEWAY_BASE_URL": model.url()}));
    world.client.store("org", "login", json!({"CLAUDE_CODE_OAUTH_TOKEN": KEY}));
    bob.store("user", "mine", json!({"GATEWAY_BASE_URL": "https://bob.test", "OPENAI_API_KEY": "made-up-key-of-bob"}));
    let job = world.job().without_secrets().by(&bob).runtime(json!({"provider": "gateway"}));

    job.run().succeeded();
    assert_eq!(model.answered_with(200), 1);
    assert_lacks(&format!("{:?}", world.agent.only_call()), KEY);

    let with = |runtime| job.clone().runtime(runtime);
    let on_login = with(
        json!({"harness": "claude", "provider": "anthropic", "connections": {"login": ["CLAUDE_CODE_OAUTH_TOKEN"]}}),
    );
    let on_the_side =
        json!({"provider": "openai", "connections": {"mine": ["OPENAI_API_KEY"], "gateway": ["GATEWAY_API_KEY"]}});
    for (job, why) in [
        (job.clone().hook_connection("gateway", &["GATEWAY_API_KEY"]), "hooks would get it"),
        (with(on_the_side), "would get it"),
        (with(json!({"connections": {"mine": ["GATEWAY_BASE_URL"]}})), "GATEWAY_BASE_URL of another connection"),
        (on_login.clone(), "cannot be proxied"),
    ] {
        let complaint = job.try_to_start().error_output();
        assert_contains(&complaint, "is only for the model proxy");
        assert_contains(&complaint, why);
    }
    world.client.store("org", "login", json!({"CLAUDE_CODE_OAUTH_TOKEN": KEY, "ZEROSHOT_OPEN_TO_RUNS": "true"}));
    on_login.run().succeeded();
}
