//! Masking: a secret in any shape is hidden, and nothing else is.

use base64::prelude::{BASE64_STANDARD, Engine};

use testkit::agent::{closing, message, opening, print};
use testkit::job::OPENAI_KEY;
use testkit::machine::files_containing;
use testkit::prompt::review;
use testkit::sshd::KeyPair;
use testkit::{Gate, Turn, World, assert_contains, assert_lacks, json};

const TOKEN: &str = "made/up+token=Zq81Lm0pXw&7Hh2";

#[test]
fn a_secret_in_two_writes_or_across_any_edge_is_stored_and_shown_nowhere() {
    let (world, gate) = (World::start(), Gate::closed());
    let script = format!(
        r#"{gate}
        printf %s "${{TOKEN:0:12}}"; sleep 0.3; echo "${{TOKEN:12}}"
        for edge in 4096 8192 16384 32768 65536; do printf "%$((edge - 12))s%s\n" . "$TOKEN"; done
        echo "$((6 * 7)) reasons to fail: $TOKEN"; exit 1"#
    );
    let run = world.job().hook_secret("TOKEN", TOKEN).startup(script).start();
    let mut live = world.subscribe("run/logs", json!({"runId": run.id}));
    gate.open();

    let live: String = live.events().map(|event| event.to_string()).collect();
    let run = run.wait().failed_with("environment_startup_failed");

    assert_eq!(run.output_of("startup").concat().matches("[REDACTED]").count(), 7);
    assert_contains(run.cause(), "42 reasons to fail: [REDACTED]");
    let storage = world.server.storage();
    assert!(!files_containing(&storage, "42 reasons to fail").is_empty(), "the search should see into the ledger");
    for half in [&TOKEN[..12], &TOKEN[12..]] {
        assert_lacks(&format!("{live}{}{}{}", run.log(), run.status, world.server.log()), half);
        assert_eq!(files_containing(&storage, half), [""; 0]);
    }
}

#[test]
fn a_key_of_several_lines_is_masked_however_it_is_printed() {
    let (world, key) = (World::start(), KeyPair::generate().private);
    let script = r#"
        echo "$KEY"
        echo $KEY
        echo "{\"key\": \"${KEY//$'\n'/\\n}\"}"
        echo "$KEY" | sed 's/^/    /; s/$/\r/'
        set -x; : "$KEY"
    "#;

    let log = world.job().hook_secret("KEY", &key).setup(script).run().succeeded().log();

    assert!(log.matches("[REDACTED]").count() >= 5, "{log}");
    for line in key.lines().filter(|line| !line.starts_with("-----")) {
        assert_lacks(&log, line);
    }
}

#[test]
fn an_encoded_token_is_masked() {
    let world = World::start();
    let script = r#"
        echo "https://host.test/?token=$(sed 's|/|%2F|g; s|+|%2B|g; s|=|%3D|g; s|&|%26|g' <<<"$TOKEN")"
        echo "$TOKEN" | base64
        for user in a ab abc; do printf %s "$user:$TOKEN" | base64; done
    "#;

    let lines = world.job().hook_secret("TOKEN", TOKEN).setup(script).run().succeeded().output_of("setup");

    assert_eq!(lines.len(), 5);
    assert_eq!(lines[0], "https://host.test/?token=[REDACTED]");
    for (line, before) in lines[1..].iter().zip(["", "a:", "ab:", "abc:"]) {
        assert_contains(line, "[REDACTED]");
        assert_lacks(line, &BASE64_STANDARD.encode(format!("{before}{TOKEN}"))[8..16]);
    }
}

#[test]
fn ordinary_text_is_left_alone() {
    let world = World::start();
    let lines = ["it is true", "made/up+token, or nearly", "ghp_0123456789abcdefghijklmnopqrstuvwxyz", "{", "made/up"];
    let job = world
        .job()
        .hook_secret("TOKEN", TOKEN)
        .hook_secret("SHORT", "true")
        .hook_secret("ACCOUNT", "{\n  \"id\": \"made-up-0123456789\"\n}");

    let run = job.setup(format!("printf %s '{}'", lines.join("\n"))).run().succeeded();

    assert_eq!(run.output_of("setup"), lines);
}

#[test]
fn an_agent_cannot_print_its_own_token_or_a_hooks_secret() {
    let world = World::with_agent(|_| Turn::agree().after_running("echo key $OPENAI_API_KEY; cat .npmrc"));
    let job = world.job().hook_secret("TOKEN", TOKEN).startup("echo token $TOKEN >.npmrc");

    let log = job.run().succeeded().log();

    let call = world.agent.only_call();
    assert_eq!(call.output, format!("key {}\ntoken {TOKEN}\n", call.env["OPENAI_API_KEY"]));
    assert_contains(&log, "key [REDACTED]");
    assert_contains(&log, "token [REDACTED]");
}

#[test]
fn a_secret_of_short_lines_is_masked_between_an_agents_events() {
    let world = World::with_agent(|call| {
        let (start, end) = (print(&opening(call)), print(&closing(call, r#"{"response":null}"#, 1)));
        Turn::script(format!("{start}cat key\n{end}"))
    });
    let job = world.job().hook_secret("KEY", "login: Zq81\n\n4711\n  pin: Lm0pXw").startup(r#"echo "$KEY" >key"#);

    let log = job.run().succeeded().log();

    assert_contains(&log, "Codex printed: [REDACTED]");
    assert_lacks(&log, "Lm0pXw");
}

#[test]
fn a_key_that_claude_streams_in_pieces_is_masked() {
    let world = World::with_agent(|call| {
        let key = &call.env["TOKEN"];
        let streamed = |event| json!({"type": "stream_event", "session_id": call.session, "event": event});
        let delta = |text| {
            let delta = json!({"type": "text_delta", "text": text});
            streamed(json!({"type": "content_block_delta", "index": 0, "delta": delta}))
        };
        let empty = json!({"type": "text", "text": ""});
        let speech = vec![
            streamed(json!({"type": "content_block_start", "index": 0, "content_block": empty})),
            delta(format!("It is {}", &key[..15])),
            delta(format!("{}, you see", &key[15..])),
            message(call, &format!("It is {key}, you see")),
            streamed(json!({"type": "content_block_stop", "index": 0})),
        ];
        Turn::events(&[opening(call), speech, closing(call, r#"{"response":null}"#, 1)].concat())
    });

    let job = world.job().harness("claude").runtime(json!({"connections": {"tool": ["TOKEN"]}}));

    let log = job.secret("TOKEN", TOKEN).run().succeeded().log();

    assert_eq!(log.matches("It is").count(), 1, "{log}");
    assert_contains(&log, "It is [REDACTED], you see");
}

#[test]
fn a_key_in_an_agents_answer_is_not_stored() {
    let world = World::with_agent(|call| match call.model() {
        "code" => Turn::answer(review("accepted", &format!("The key {OPENAI_KEY} works"))),
        _ => Turn::agree(),
    });

    let run = world.job().template("software-change --delivery none").plan(json!({})).run().succeeded();

    assert_contains(&run.log(), "The key [REDACTED] works");
    assert_eq!(files_containing(&world.server.storage(), OPENAI_KEY), [""; 0]);
}

#[test]
fn a_password_that_is_a_plain_word_does_not_damage_what_agents_tell_each_other() {
    let advice = "Fix src/postgres/pool.py";
    let world = World::with_agent(move |call| match call.model() {
        "code" => {
            Turn::answer(json!({"output": null, "signals": {"verdict": "rejected"}, "diagnostic": {"message": advice}}))
        }
        "worker" if call.prompt.contains("pool.py") => Turn::script("exit 1"),
        _ => Turn::agree(),
    });
    let job = world.job().template("software-change --delivery none").plan(json!({}));

    let run = job.startup("true").hook_secret("PGPASSWORD", "postgres").run();

    assert_contains(&world.agent.calls()[3].prompt, advice);
    assert_lacks(&run.log(), "postgres");
}

#[test]
fn the_credentials_within_a_secret_are_masked_and_its_ordinary_parts_are_not() {
    let world = World::start();
    let account = json!({"type": "service_account", "login": {"private_key": "made-up-key"}}).to_string();
    let script = r#"python3 -c '
import base64, json, os, urllib.parse
url, account = urllib.parse.urlsplit(os.environ["DATABASE_URL"]), json.loads(base64.b64decode(os.environ["ACCOUNT"]))
print(url.username, url.password, urllib.parse.unquote(url.password), url.hostname)
print(account["type"], account["login"]["private_key"])'"#;
    let job = world
        .job()
        .hook_secret("DATABASE_URL", "postgres://orders_service:made%40up-word@db.example.test/orders")
        .hook_secret("ACCOUNT", &BASE64_STANDARD.encode(account));

    let lines = job.startup(script).run().succeeded().output_of("startup");

    assert_eq!(lines, ["orders_service [REDACTED] [REDACTED] db.example.test", "service_account [REDACTED]"]);
}
