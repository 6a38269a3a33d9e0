//! The hooks `setup` and `startup`, and the variables that they and the agents get.

use std::collections::BTreeMap;
use std::fs;

use testkit::job::OPENAI_KEY;
use testkit::{Gate, Turn, World, assert_contains, assert_lacks};

#[test]
fn setup_comes_before_the_checkout_and_startup_runs_in_it() {
    let (world, gate) = (World::start(), Gate::closed());
    let run = world.job().setup(format!("echo one; {gate}")).startup("pwd; cat README.md >&2; cat").start();

    gate.wait_for_arrivals(1);
    assert!(!world.server.workspace(&run.id).exists());
    gate.open();

    let workspace = world.server.fixed_path().join("workspace");
    let expected = [
        "Preparing execution environment",
        "Environment setup started",
        "[setup] one",
        "Environment setup completed",
        "Environment startup started",
        &format!("[startup] {}", workspace.display()),
        "[startup] The app.",
        "Environment startup completed",
    ];
    let log = run.wait().succeeded().log();
    assert_eq!(log.lines().filter(|line| expected.contains(line)).collect::<Vec<_>>(), expected);
    assert_eq!(world.agent.only_call().directory, workspace);
}

#[test]
fn a_failing_hook_is_summed_up_with_its_status_and_last_lines() {
    let world = World::start();
    let script = "seq 1 500; echo 'E: no package libfoo' >&2; (exit 42) | cat; echo unreachable";

    for (job, reason) in [
        (world.job().setup(script).startup("echo unreachable"), "environment_setup_failed"),
        (world.job().startup(script), "environment_startup_failed"),
    ] {
        let run = job.run().failed_with(reason);

        for told in [run.cause(), &run.output.stderr] {
            assert_contains(told, "42");
            assert_contains(told, "E: no package libfoo");
        }
        assert_lacks(&run.log(), "unreachable");
        assert_eq!(run.log().lines().last(), Some(format!("Run failed: {reason}").as_str()));
    }
    assert_eq!(world.agent.calls().len(), 0);
}

#[test]
fn a_hook_that_signals_its_process_group_ends_only_itself() {
    let world = World::start();

    let run = world.job().setup("kill -KILL 0").run().failed_with("environment_setup_failed");

    assert_contains(run.cause(), "KILL");
    world.job().run().succeeded();
}

#[test]
fn a_hook_has_a_deadline() {
    let world = World::with().flag("--hook-timeout", "500ms").start();

    for (job, hook) in [(world.job().setup("sleep 999"), "setup"), (world.job().startup("sleep 999"), "startup")] {
        let run = job.run().failed_with("environment_preparation_timeout");

        assert_contains(run.cause(), hook);
        world.assert_no_process_of(&run);
    }
}

#[test]
fn the_whole_preparation_has_a_deadline() {
    let world = World::with().flag("--preparation-timeout", "1s").start();

    let run = world.job().startup("sleep 999").run().failed_with("environment_preparation_timeout");

    assert_contains(&run.cause().to_lowercase(), "preparation");
    world.assert_no_process_of(&run);
}

#[test]
fn scripts_saved_on_windows_run_as_if_clean() {
    let world = World::start();
    let script = "\u{feff}set -euo pipefail\r\nmkdir out\r\nif true; then\r\n  echo \\\r\n    made\r\nfi\r\n";

    let run = world.job().setup(script).startup(script).run().succeeded();

    assert_eq!([run.output_of("setup"), run.output_of("startup")], [["made"], ["made"]]);
    assert!(run.files().path("out").is_dir());
}

#[test]
fn variables_reach_everyone_and_secrets_only_those_who_declared_them() {
    let world = World::with().launch(|launch| launch.variable("OF_THE_SERVER", "private")).start();
    let job = world.job().variable("GREETING", "two words, $HOME").hook_secret("NPM_TOKEN", "made-up-npm-token");

    let run = job.setup("env; export EXPORTED=1").startup("env").run().succeeded();

    let [setup, startup] = ["setup", "startup"].map(|hook| variables(&run.output_of(hook)));
    let agent = world.agent.only_call().env;
    let tools = world.server.fixed_path().join("tools").display().to_string();
    for variables in [&setup, &startup, &agent] {
        assert_eq!(variables["GREETING"], "two words, $HOME");
        assert_eq!(variables["ZEROSHOT_TOOLS"], tools);
        assert!(variables["PATH"].starts_with(&format!("{tools}/bin:")));
        assert!(!variables.contains_key("OF_THE_SERVER") && !variables.contains_key("EXPORTED"));
    }
    for hook in [&setup, &startup] {
        assert_eq!(hook.values().filter(|value| value.contains("[REDACTED]")).count(), 1);
        assert_eq!(hook["NPM_TOKEN"], "[REDACTED]");
        assert_eq!(hook["LANG"], "C.UTF-8");
    }
    assert!(!agent.contains_key("NPM_TOKEN") && agent.contains_key("OPENAI_API_KEY"));
    assert!(agent.values().all(|value| value != OPENAI_KEY));
    for folder in ["/usr/local/sbin", "/usr/sbin", "/sbin"] {
        assert!(setup["PATH"].split(':').any(|entry| entry == folder), "{}", setup["PATH"]);
    }
}

#[test]
fn tools_from_either_hook_are_on_the_path_of_those_who_follow() {
    let world = World::with_agent(|_| Turn::agree().after_running("from-setup; from-startup; touch ~/a $TMPDIR/a"));
    let install =
        |name| format!("cd $ZEROSHOT_TOOLS/bin; printf '#!/bin/sh\\necho {name}\\n' >{name}; chmod +x {name}");

    world.job().setup(install("from-setup")).startup(install("from-startup") + "; from-setup").run().succeeded();

    assert_eq!(world.agent.only_call().output, "from-setup\nfrom-startup\n");
}

#[test]
fn the_operators_proxy_and_authority_serve_git_hooks_and_agents() {
    const FETCH: &str =
        "curl -sSf https://git.test/acme/app.git/HEAD; git ls-remote https://git.test/acme/app.git main";
    let world = World::with().behind_proxy().agent(|_| Turn::agree().after_running(FETCH)).start();
    let job = world.job().flag("--repository", "https://git.test/acme/app.git");

    let run = job.setup(FETCH).startup(FETCH).run().succeeded();

    let expected = format!("ref: refs/heads/main\n{}\trefs/heads/main\n", world.repository.head());
    let call = world.agent.only_call();
    assert_eq!(call.output, expected);
    assert_eq!(run.log().matches("] ref: refs/heads/main").count(), 2);
    // Claude Code, like Node.js, reads only this variable.
    let authority = fs::read_to_string(world.authority.certificate()).unwrap();
    assert_contains(&fs::read_to_string(&call.env["NODE_EXTRA_CA_CERTS"]).unwrap(), authority.trim());
}

#[test]
fn without_the_operators_authority_the_git_host_is_not_trusted() {
    let world = World::with().launch(|launch| launch.without_flag("--ca-file")).start();

    let run = world.job().run().failed_with("source_checkout_unavailable");

    assert_contains(run.cause(), "certificate");
}

fn variables(lines: &[String]) -> BTreeMap<String, String> {
    let pairs = lines.iter().filter_map(|line| line.split_once('='));
    pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).collect()
}
