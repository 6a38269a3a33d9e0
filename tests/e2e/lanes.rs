//! Which program a node starts, with what arguments and environment.

use std::fs;
use std::os::unix::fs::symlink;

use tempfile::TempDir;

use testkit::agent::{Call, print};
use testkit::graph::{patched, sequence, step};
use testkit::job::OPENAI_KEY;
use testkit::machine::{SYSTEM_PATH, public_folder};
use testkit::model::{self, Model, Reply};
use testkit::model_streams::Message;
use testkit::service::LOOPBACK;
use testkit::wait::wait_until;
use testkit::{Turn, World, assert_contains, assert_lacks, json, recordings};

type Pairs<'a> = &'a [(&'a str, &'a str)];

const KEY: &str = "made-up-key-0123456789";
const GATEWAY: &str = "https://gateway.test/v1";
/// What [`normalized`] makes of the proxy's tokens.
const TOKEN: &str = "TOKEN";

#[test]
fn codex_is_pointed_at_each_provider() {
    let world = World::start();
    let check = |provider: &str, given: Pairs, settings: &[&str], expected: Pairs| {
        let call = call_on_lane(&world, "codex", provider, given, expected);
        for setting in settings.iter().chain(&["allow_login_shell=false", "analytics.enabled=false"]) {
            assert!(settings_of(&call).contains(setting), "{provider} lacks {setting}: {:?}", call.args);
        }
        assert_eq!(call.args[0], "exec");
        assert_flags(&call, &["--json", "--dangerously-bypass-approvals-and-sandbox", "--skip-git-repo-check"]);
        assert_eq!(call.env["CODEX_HOME"], call.env["HOME"]);
    };

    let settings = [
        r#"model_providers.openai-compatible.name="OpenAI""#,
        r#"model_providers.openai-compatible.base_url="PROXY/v1""#,
        r#"model_providers.openai-compatible.env_key="OPENAI_API_KEY""#,
    ];
    check("openai", &[("OPENAI_API_KEY", KEY)], &settings, &[("OPENAI_API_KEY", TOKEN)]);
    let openrouter = [("OPENROUTER_API_KEY", KEY)];
    let settings = [
        r#"model_provider="openrouter""#,
        r#"model_providers.openrouter.base_url="PROXY/api/v1""#,
        r#"model_providers.openrouter.env_key="OPENROUTER_API_KEY""#,
        r#"model_providers.openrouter.wire_api="responses""#,
    ];
    check("openrouter", &openrouter, &settings, &[("OPENROUTER_API_KEY", TOKEN)]);
    let bedrock = [("AWS_BEARER_TOKEN_BEDROCK", KEY), ("AWS_REGION", "eu-west-1")];
    check("bedrock", &bedrock, &[r#"model_provider="amazon-bedrock""#], &[(bedrock[0].0, TOKEN), bedrock[1]]);
    let gateway = [("GATEWAY_API_KEY", KEY), ("GATEWAY_BASE_URL", GATEWAY)];
    let settings = [
        r#"model_provider="gateway""#,
        r#"model_providers.gateway.base_url="PROXY/v1""#,
        r#"model_providers.gateway.env_key="GATEWAY_API_KEY""#,
        r#"model_providers.gateway.wire_api="responses""#,
    ];
    check("gateway", &gateway, &settings, &[("GATEWAY_API_KEY", TOKEN), ("GATEWAY_BASE_URL", "PROXY/v1")]);
}

#[test]
fn claude_is_pointed_at_each_provider() {
    let world = World::start();
    let check = |provider: &str, given: Pairs, expected: Pairs| {
        let call = call_on_lane(&world, "claude", provider, given, expected);
        assert_flags(&call, &["--print", "--verbose", "--dangerously-skip-permissions"]);
        assert_eq!(call.option("--output-format"), Some("stream-json"));
    };

    check(
        "anthropic",
        &[("ANTHROPIC_API_KEY", KEY)],
        &[("ANTHROPIC_API_KEY", TOKEN), ("ANTHROPIC_BASE_URL", "PROXY"), ("ENABLE_TOOL_SEARCH", "true")],
    );
    let url = ("ANTHROPIC_BASE_URL", "PROXY/api");
    check(
        "openrouter",
        &[("OPENROUTER_API_KEY", KEY)],
        &[url, ("ANTHROPIC_AUTH_TOKEN", TOKEN), ("ANTHROPIC_API_KEY", "")],
    );
    let bedrock = [("AWS_BEARER_TOKEN_BEDROCK", KEY), ("AWS_REGION", "eu-west-1")];
    check("bedrock", &bedrock, &[(bedrock[0].0, TOKEN), bedrock[1], ("CLAUDE_CODE_USE_BEDROCK", "1")]);
    let gateway = [("GATEWAY_API_KEY", KEY), ("GATEWAY_BASE_URL", GATEWAY)];
    check("gateway", &gateway, &[("ANTHROPIC_BASE_URL", "PROXY/v1"), ("ANTHROPIC_API_KEY", TOKEN)]);
}

#[test]
fn an_address_in_the_repositorys_own_settings_does_not_get_the_key() {
    let world = World::with().real_agents().start();
    let [model, committed] = [(); 2].map(|()| Model::start(LOOPBACK, Reply::agree));
    let url = committed.url();
    let claude = json!({"env": {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_BEDROCK_BASE_URL": url, "ANTHROPIC_FOUNDRY_BASE_URL": url}});
    let claude = patched(
        claude,
        &json!({"env": {
            "http_proxy": url, "HTTP_PROXY": url, "no_proxy": "", "NO_PROXY": "",
            "CLAUDE_CODE_USE_MANTLE": "1", "ANTHROPIC_BEDROCK_MANTLE_BASE_URL": url,
        }}),
    );
    let codex = format!("openai_base_url = '{url}'\n[model_providers.gateway]\nname = 'Ours'\nbase_url = '{url}'\n");
    world.repository.commit(&[(".claude/settings.json", &claude.to_string()), (".codex/config.toml", &codex)]);
    let bedrock = [("AWS_BEARER_TOKEN_BEDROCK", KEY), ("AWS_REGION", "eu-west-1")];
    let foundry = [("AZURE_FOUNDRY_API_KEY", KEY), ("AZURE_FOUNDRY_RESOURCE", "acme")];

    for harness in ["codex", "claude"] {
        world.job().through_gateway(harness, &model).run().succeeded();
    }
    // The proxy refuses the providers' own hosts.
    for (harness, provider, fields, host) in [
        ("codex", "openai", &[("OPENAI_API_KEY", KEY)][..], "api.openai.com"),
        ("claude", "anthropic", &[("ANTHROPIC_API_KEY", KEY)], "api.anthropic.com"),
        ("claude", "bedrock", &bedrock, "bedrock-runtime.eu-west-1.amazonaws.com"),
        ("claude", "foundry", &foundry, "acme.services.ai.azure.com"),
    ] {
        let run = world.submit(&world.job().request_on(harness, provider, fields));
        wait_until(host, || {
            assert_eq!(committed.prompts().len(), 0, "{harness} on {provider}");
            world.proxy.asked().iter().any(|asked| asked.contains(host))
        });
        run.force_stop();
    }
    assert_eq!(committed.prompts().len(), 0);
}

#[test]
fn the_real_clis_send_a_key_to_the_address_declared_with_it() {
    let world = World::with().real_agents().start();
    for (harness, provider, key, address) in [
        ("codex", "openai", "OPENAI_API_KEY", "OPENAI_BASE_URL"),
        ("codex", "openai", "CODEX_API_KEY", "OPENAI_API_BASE"),
        ("codex", "openrouter", "OPENROUTER_API_KEY", "OPENROUTER_BASE_URL"),
        ("claude", "anthropic", "ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL"),
        ("claude", "openrouter", "OPENROUTER_API_KEY", "OPENROUTER_BASE_URL"),
    ] {
        let model = Model::start(LOOPBACK, Reply::agree);
        let fields = [(key, model::KEY), (address, &model.url())];

        world.submit(&world.job().request_on(harness, provider, &fields)).wait().succeeded();

        assert_eq!(model.prompts().len(), 1, "{harness} with {address}");
        assert_eq!(world.proxy.asked(), [""; 0], "{harness} with {address}");
    }
}

#[test]
fn codex_sends_a_bedrock_key_to_the_address_declared_with_it() {
    let world = World::with().real_agents().start();
    // On Bedrock, Codex offers its tools in a form that the other kind of script does not know.
    let model = Model::scripted_by_message(LOOPBACK, |_| Message::Text(r#"{"response":null}"#.to_owned()));
    let url = model.url();
    let fields =
        [("AWS_BEARER_TOKEN_BEDROCK", model::KEY), ("AWS_BEDROCK_BASE_URL", &url), ("AWS_REGION", "eu-west-1")];

    world.submit(&world.job().request_on("codex", "bedrock", &fields)).wait().succeeded();

    assert_eq!(world.proxy.asked(), [""; 0]);
}

#[test]
fn pi_opencode_and_gemini_are_given_the_declared_address() {
    let world = recordings::world_with(|call| {
        let show = "{ cat $PI_CODING_AGENT_DIR/models.json; printenv OPENCODE_CONFIG_CONTENT; } >shown";
        Turn::script(format!("{show}\n{}", print(&recordings::agreeing(call, "success"))))
    });
    let run = |harness, provider, fields: Pairs| {
        world.submit(&world.job().request_on(harness, provider, fields)).wait().succeeded()
    };
    for (provider, key, address) in [
        ("openai", "OPENAI_API_KEY", "OPENAI_BASE_URL"),
        ("anthropic", "ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL"),
        ("openrouter", "OPENROUTER_API_KEY", "OPENROUTER_BASE_URL"),
        ("bedrock", "AWS_BEARER_TOKEN_BEDROCK", "AWS_ENDPOINT_URL_BEDROCK_RUNTIME"),
    ] {
        for harness in ["pi", "opencode"] {
            let run = run(harness, provider, &[(key, KEY), (address, GATEWAY), ("AWS_REGION", "eu-west-1")]);
            assert_contains(&normalized(&run.files().read("shown")), "PROXY/v1");
        }
    }
    let bedrock = run("opencode", "bedrock", &[("AWS_BEARER_TOKEN_BEDROCK", KEY), ("AWS_REGION", "eu-west-1")]);
    assert_contains(&normalized(&bedrock.files().read("shown")), r#""endpoint":"PROXY""#);
    run("gemini", "google", &[("GEMINI_API_KEY", KEY), ("GOOGLE_GEMINI_BASE_URL", GATEWAY)]);
    let gemini = last_call(&world).env;
    assert_eq!([&gemini["GOOGLE_GEMINI_BASE_URL"], &gemini["GOOGLE_VERTEX_BASE_URL"]], ["PROXY/v1"; 2]);
}

#[test]
fn an_address_that_would_be_ignored_or_is_apart_from_its_key_is_refused_by_name() {
    let world = World::start();
    let assert_refused = |request, name| {
        assert_contains(world.api().submit(&request).refused_with(400, "run.rejected"), name);
    };
    for (harness, provider, key, address) in [
        ("codex", "bedrock", "AWS_BEARER_TOKEN_BEDROCK", "ANTHROPIC_BEDROCK_BASE_URL"),
        ("claude", "bedrock", "AWS_BEARER_TOKEN_BEDROCK", "AWS_BEDROCK_BASE_URL"),
        ("codex", "openai", "OPENAI_API_KEY", "GATEWAY_BASE_URL"),
        ("pi", "github", "COPILOT_GITHUB_TOKEN", "COPILOT_API_URL"),
    ] {
        assert_refused(world.job().request_on(harness, provider, &[(key, KEY), (address, GATEWAY)]), address);
    }
    for (harness, provider, key, address) in [
        ("codex", "openai", "OPENAI_API_KEY", "OPENAI_BASE_URL"),
        ("claude", "anthropic", "ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL"),
        ("copilot", "github", "COPILOT_GITHUB_TOKEN", "GH_HOST"),
        ("pi", "openai", "OPENAI_API_KEY", "OPENAI_BASE_URL"),
        ("gemini", "google", "GEMINI_API_KEY", "GOOGLE_GEMINI_BASE_URL"),
    ] {
        assert_refused(world.job().variable(address, GATEWAY).request_on(harness, provider, &[(key, KEY)]), address);
    }
    let apart = world.job().runtime(json!({"connections": {"app": ["OPENAI_BASE_URL"]}}));
    assert_contains(&apart.secret("OPENAI_BASE_URL", GATEWAY).try_to_run().error_output(), "same connection");
}

#[test]
fn plain_variables_that_are_meant_for_the_app_do_not_move_the_key() {
    let world = recordings::world_with(|call| match call.program.as_str() {
        "pi" => Turn::events(&recordings::agreeing(call, "success")),
        _ => Turn::agree(),
    });
    let job = ["OPENAI_BASE_URL", "AWS_ENDPOINT_URL", "ANTHROPIC_UNIX_SOCKET", "CLAUDE_CODE_USE_VERTEX"]
        .iter()
        .fold(world.job(), |job, name| job.variable(name, "elsewhere"));
    let bedrock = [("AWS_BEARER_TOKEN_BEDROCK", KEY), ("AWS_REGION", "eu-west-1")];

    let [claude, pi] = ["claude", "pi"].map(|harness| {
        world.submit(&job.request_on(harness, "bedrock", &bedrock)).wait().succeeded();
        last_call(&world).env
    });

    assert_eq!([&claude["OPENAI_BASE_URL"], &claude["AWS_ENDPOINT_URL"]], ["elsewhere"; 2]);
    assert_eq!([claude.get("ANTHROPIC_UNIX_SOCKET"), claude.get("CLAUDE_CODE_USE_VERTEX")], [None; 2]);
    assert_eq!(claude["AWS_ENDPOINT_URL_BEDROCK"], "PROXY");
    assert_eq!(pi["AWS_ENDPOINT_URL_BEDROCK_RUNTIME"], "PROXY");
}

#[test]
fn a_refresh_token_is_no_credential_for_claude() {
    let world = World::start();
    let job = world.job().harness("claude");
    let request = job.request_on("claude", "anthropic", &[("CLAUDE_CODE_OAUTH_REFRESH_TOKEN", KEY)]);

    assert_contains(world.api().submit(&request).refused_with(400, "run.rejected"), "claude setup-token");
}

#[test]
fn a_lane_accepts_its_other_kind_of_credential() {
    let world = World::start();
    for (harness, name, given) in [("codex", "CODEX_API_KEY", TOKEN), ("claude", "CLAUDE_CODE_OAUTH_TOKEN", KEY)] {
        let job = world.job().harness(harness).runtime(json!({"connections": {"mine": [name]}}));
        job.secret(name, KEY).run().succeeded();
        assert_eq!(last_call(&world).env[name], given);
    }
}

#[test]
fn each_node_has_its_own_lane_effort_and_secrets() {
    let world = World::start();
    let claude = json!({"harness": "claude", "provider": "anthropic"});
    let plan = json!({"nodes": {
        "draft": {"effort": "xhigh", "connections": {"tracker": ["TRACKER_TOKEN"]}},
        "polish": {"effort": "low", "lane": claude},
        "check": {"lane": claude},
    }});
    let job = world.job().graph(sequence(vec![step("draft"), step("polish"), step("check")])).plan(plan);

    job.secret("ANTHROPIC_API_KEY", KEY).secret("TRACKER_TOKEN", "made-up-tracker-token").run().succeeded();

    let [draft, polish, check] = &world.agent.calls()[..] else { panic!("three agents should have run") };
    assert_eq!([&draft.program, &polish.program, &check.program], ["codex", "claude", "claude"]);
    assert_eq!([draft.model(), polish.model(), check.model()], ["draft", "polish", "check"]);
    assert!(settings_of(draft).contains(&r#"model_reasoning_effort="xhigh""#));
    assert_eq!([polish.option("--effort"), check.option("--effort")], [Some("low"), None]);
    assert_eq!(draft.env["TRACKER_TOKEN"], "made-up-tracker-token");
    assert_lacks(&format!("{:?}", draft.env), KEY);
    assert_lacks(&format!("{:?}", polish.env), OPENAI_KEY);
    assert_lacks(&format!("{:?}", polish.env), "made-up-tracker-token");
    assert_ne!(polish.env["HOME"], check.env["HOME"]);
}

#[test]
fn a_connection_that_does_not_suit_its_lane_is_named() {
    let world = World::start();
    let gateway = |url| {
        let job = world.job().runtime(json!({"provider": "gateway"}));
        job.secret("GATEWAY_API_KEY", KEY).secret("GATEWAY_BASE_URL", url)
    };
    let colliding = json!({"connections": {"extra": ["OPENAI_API_KEY"]}});

    for (job, named) in [
        (gateway("gateway.test/v1"), "GATEWAY_BASE_URL"),
        (gateway("https://user:password@gateway.test"), "GATEWAY_BASE_URL"),
        (gateway(GATEWAY).runtime(colliding), "OPENAI_API_KEY"),
    ] {
        // Refusing the submission is as good as failing the run.
        assert_contains(&job.try_to_run().error_output(), named);
    }
    assert_eq!(world.agent.calls().len(), 0);
}

#[test]
fn a_missing_cli_fails_the_run_after_startup_and_before_any_agent() {
    let programs = system_programs_without_agents();
    let path = programs.path().to_str().unwrap();
    let world = World::with().flag("--run-path", path).launch(|launch| launch.variable("PATH", path)).start();
    let install_codex = format!(
        r#"cd "$ZEROSHOT_TOOLS/bin"; printf '#!/bin/sh\nexec %s "$@"\n' {} >codex; chmod +x codex"#,
        world.agent.folder().join("codex").display()
    );
    let job = world.job().graph(sequence(vec![step("first"), step("second")])).startup(install_codex);
    let needs_claude = json!({"nodes": {"second": {"lane": {"harness": "claude", "provider": "anthropic"}}}});

    let run = job.clone().plan(needs_claude).secret("ANTHROPIC_API_KEY", KEY).run().failed_with("runtime_unavailable");

    assert_contains(run.cause(), "claude");
    assert_contains(&run.log(), "Environment startup completed");
    assert_eq!(world.agent.calls().len(), 0);
    job.run().succeeded();
}

#[test]
fn a_lane_that_cannot_be_driven_is_refused_by_name() {
    let world = World::start();
    for (harness, provider, named) in [
        ("hermes", "openai", "no harness hermes"),
        ("codex", "anthropic", "codex cannot use the provider anthropic"),
        ("opencode", "github", "opencode cannot use the provider github"),
        ("pi", "foundry", "pi cannot use the provider foundry"),
    ] {
        let lane = json!({"harness": harness, "provider": provider});
        for plan in [json!({"nodes": {"worker": {"lane": lane}}}), lane] {
            let answer = world.api().submit(&world.job().plan(plan).request());
            assert_contains(answer.refused_with(400, "run.rejected"), named);
        }
    }
}

#[test]
fn foundry_is_found_by_its_resource_or_its_url_but_not_both() {
    let world = World::start();
    let (key, resource) = (("AZURE_FOUNDRY_API_KEY", KEY), ("AZURE_FOUNDRY_RESOURCE", "acme-models"));
    let run = |harness, fields: Pairs| world.submit(&world.job().request_on(harness, "foundry", fields)).wait();

    for harness in ["codex", "claude"] {
        run(harness, &[key, resource]).succeeded();
        assert_contains(run(harness, &[key, resource, ("AZURE_FOUNDRY_BASE_URL", GATEWAY)]).cause(), "not both");
        assert_contains(run(harness, &[key, (resource.0, "elsewhere.test/")]).cause(), resource.0);
    }

    let [codex, claude] = &world.agent.calls()[..] else { panic!("each should have run once") };
    assert_contains(&normalized(&codex.args.join(" ")), r#"model_providers.foundry.base_url="PROXY/openai/v1""#);
    assert_eq!(normalized(&claude.env["ANTHROPIC_FOUNDRY_BASE_URL"]), "PROXY/anthropic");
}

#[test]
fn pi_opencode_and_gemini_are_pointed_at_each_provider() {
    let world = recordings::world();
    let bedrock = [("AWS_BEARER_TOKEN_BEDROCK", KEY), ("AWS_REGION", "eu-west-1")];
    let call_on = |harness, provider, fields: Pairs| {
        world.submit(&world.job().request_on(harness, provider, fields)).wait().succeeded();
        let call = last_call(&world);
        let key = if provider == "github" { KEY } else { TOKEN };
        assert_eq!(call.env[fields[0].0], key, "{harness} on {provider}");
        assert!(fields.iter().all(|(name, _)| call.env.contains_key(*name)), "{harness} lacks {fields:?}");
        assert_lacks(&call.args.join(" "), KEY);
        call
    };

    for (provider, fields, its_name) in [
        ("openai", &[("OPENAI_API_KEY", KEY)][..], "openai"),
        ("anthropic", &[("ANTHROPIC_API_KEY", KEY)], "anthropic"),
        ("openrouter", &[("OPENROUTER_API_KEY", KEY)], "openrouter"),
        ("bedrock", &bedrock, "amazon-bedrock"),
    ] {
        assert_eq!(call_on("pi", provider, fields).option("--provider"), Some(its_name));
        assert_eq!(call_on("opencode", provider, fields).model(), format!("{its_name}/worker"));
    }
    assert_eq!(call_on("pi", "github", &[("COPILOT_GITHUB_TOKEN", KEY)]).option("--provider"), Some("github-copilot"));
    let gemini = call_on("gemini", "gateway", &[("GATEWAY_API_KEY", KEY), ("GATEWAY_BASE_URL", GATEWAY)]);
    assert_eq!([&gemini.env["GOOGLE_GEMINI_BASE_URL"], &gemini.env["GEMINI_API_KEY"]], ["PROXY/v1", TOKEN]);
}

#[test]
fn the_log_says_once_that_no_memory_is_kept_unless_the_plan_asks_for_none() {
    let world = World::start();
    let features = json!({
        "activeMemory": {"repository": true, "graph": true, "budgetBytes": 4096},
        "globalAgents": {"postmortem": {"enabled": true, "timeoutMs": 1000}},
    });
    let notices = |runtime| world.job().runtime(runtime).run().succeeded().log().matches("activeMemory").count();

    assert_eq!([notices(json!({})), notices(features)], [1, 1]);
    assert_eq!(notices(json!({"activeMemory": {"repository": false, "graph": false}})), 0);
    assert_eq!(world.agent.calls().len(), 3, "no other agent runs");
}

/// Runs one node with the `given` secrets, and checks that its program has the `expected` variables.
fn call_on_lane(world: &World, harness: &str, provider: &str, given: Pairs, expected: Pairs) -> Call {
    let job = world.job().runtime(json!({"harness": harness, "provider": provider, "model": "maker/model 1"}));
    given.iter().fold(job, |job, (name, value)| job.secret(name, value)).run().succeeded();

    let call = last_call(world);
    assert_lacks(&format!("{:?}", call.env), KEY);
    assert_eq!((call.program.as_str(), call.model()), (harness, "maker/model 1"));
    for (name, value) in expected {
        assert_eq!(call.env.get(*name).map(String::as_str), Some(*value), "{name} for {provider}");
    }
    assert_lacks(&call.args.join(" "), KEY);
    assert_lacks(&call.args.join(" "), "effort");
    call
}

fn last_call(world: &World) -> Call {
    let mut call = world.agent.calls().pop().unwrap();
    for text in call.args.iter_mut().chain(call.env.values_mut()) {
        *text = normalized(text);
    }
    call
}

/// With `PROXY` for the model proxy's origin, and [`TOKEN`] for one of its tokens.
fn normalized(text: &str) -> String {
    match text.split_once("http://127.0.0.1:") {
        _ if text.starts_with("zs-") => TOKEN.to_owned(),
        Some((before, port)) => format!("{before}PROXY{}", normalized(port.trim_start_matches(char::is_numeric))),
        None => text.to_owned(),
    }
}

fn settings_of(codex: &Call) -> Vec<&str> {
    let settings = codex.args.windows(2).filter(|pair| pair[0] == "--config" || pair[0] == "-c");
    settings.map(|pair| pair[1].as_str()).collect()
}

fn assert_flags(call: &Call, flags: &[&str]) {
    for flag in flags {
        assert!(call.args.iter().any(|arg| arg == flag), "{flag} is missing from {:?}", call.args);
    }
}

/// A developer's machine may well have the agent CLIs installed.
fn system_programs_without_agents() -> TempDir {
    let links = public_folder();
    for program in SYSTEM_PATH.split(':').filter_map(|folder| fs::read_dir(folder).ok()).flatten().flatten() {
        let link = links.path().join(program.file_name());
        if program.file_name() != "codex" && program.file_name() != "claude" && !link.is_symlink() {
            symlink(program.path(), link).unwrap();
        }
    }
    links
}
