//! What a run's container has, and what it is denied.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use nix::sys::signal::Signal;

use super::with_containers;
use testkit::agent::Call;
use testkit::client::Client;
use testkit::docker::{bridge_address, docker};
use testkit::job::Job;
use testkit::place::assert_nothing_is_left;
use testkit::proxy::Tunnel;
use testkit::trail::{turn, walk};
use testkit::world::Builder;
use testkit::{Turn, assert_contains, json};

const EAT_MEMORY: &str = "tail /dev/zero";

#[test]
fn setups_run_side_by_side_as_root_and_change_nothing_else() {
    let Some(world) = with_containers(|world| world) else { return };
    let gate = world.gate();
    let job = |name: &str| {
        let setup = format!("echo {name} >/etc/zeroshot-owner; {gate}");
        let service = "python3 -m http.server 8000 -d /etc >/dev/null 2>&1 &";
        let ask = "curl -s --retry 50 --retry-delay 1 --retry-connrefused localhost:8000/zeroshot-owner";
        world.trail().setup(setup).startup(format!("{service} {ask}; echo $FROM_THE_IMAGE; whoami")).start()
    };

    let runs = ["first", "second"].map(|name| (name, job(name)));
    gate.wait_for_arrivals(2);
    gate.open();

    for (name, run) in runs {
        assert_eq!(run.wait().succeeded().output_of("startup"), [name, "yes", "zeroshot-run-0"]);
    }
    assert_eq!(world.trail().startup("ls /etc/zeroshot-owner").run().result()["reason"], "environment_startup_failed");
    assert!(!std::path::Path::new("/etc/zeroshot-owner").exists());
}

#[test]
fn not_even_a_setup_reaches_the_api_the_storage_or_another_run() {
    let Some(mut world) = with_containers(|world| world) else { return };
    // As open as it can be made: at an address that containers can connect to.
    world.server.stop(Signal::SIGTERM);
    world.server.start_again_with("--listen", format!("{}:0", bridge_address()));
    let (front, gate) = (Tunnel::plain(), world.gate());
    front.forward_to(world.server.address);
    let job = Job::new(&Client::of(&front.origin(), &world.authority), &world.repository);
    let serve =
        "python3 -m http.server 8000 >/dev/null 2>&1 & until curl -so /dev/null localhost:8000; do sleep 0.1; done";
    let other = job.clone().startup(format!("{serve}; {gate}")).start();
    gate.wait_for_arrivals(1);
    let address = docker(&[
        "inspect",
        "-f",
        "{{range .NetworkSettings.Networks}}{{.IPAddress}}{{end}}",
        &format!("{}-network", world.container_of(&other)),
    ]);
    std::net::TcpStream::connect(format!("{address}:8000")).expect("the host reaches the other run's service");

    let (api, storage) = (world.server.address, world.server.storage());
    let script = format!(
        "curl -s -H 'Host: localhost' {api}/healthz; echo
        curl -so /dev/null -m 2 {address}:8000 || echo no other run
        cd {}; find . -maxdepth 2 -not -path './run/*' | LC_ALL=C sort | xargs
        find / -xdev -type s 2>&- | grep . || echo no daemon
        touch /.zeroshot/worker/link/file 2>&- || chmod 777 /.zeroshot/worker/link/zeroshot-target 2>&- || echo no writing
        pgrep -c python3 || true; exit 1",
        storage.display()
    );
    let run = job.setup(script).run().failed_with("environment_setup_failed");

    let seen = run.output_of("setup");
    assert_contains(&seen[0], "run_user_rejected");
    assert_eq!(
        seen[1..],
        ["no other run", &format!(". ./run ./runs ./runs/{}", run.id), "no daemon", "no writing", "0"]
    );
}

#[test]
fn the_runs_user_cannot_enter_the_workers_folder() {
    let Some(world) = with_containers(|world| world) else { return };

    let run =
        world.trail().startup("stat -c %a /.zeroshot/worker; ls /.zeroshot/worker/link 2>&- || echo closed").run();

    assert_eq!(run.succeeded().output_of("startup"), ["700", "closed"]);
}

#[test]
fn a_container_has_few_capabilities_and_the_limits_of_its_size() {
    let limits = |world: Builder| world.flag("--sizes", "small=0.5/256MiB, large=999/1GiB");
    let Some(world) = with_containers(|world| limits(world).flag("--max-processes", "100")) else { return };
    let gate = world.gate();
    let setup = format!("grep -E '^(CapBnd|NoNewPrivs)' /proc/self/status | xargs; {gate}");
    let runs = ["small", "large"].map(|size| world.trail().plan(json!({"size": size})).setup(&setup).start());
    gate.wait_for_arrivals(2);

    let facts = "{{with .HostConfig}}{{.NanoCpus}} {{.Memory}} {{.MemorySwap}} {{.PidsLimit}} {{.Privileged}}{{end}}";
    let [small, large] =
        runs.each_ref().map(|run| docker(&["inspect", "--type=container", "-f", facts, &world.container_of(run)]));

    assert_eq!(small, "500000000 268435456 268435456 100 false");
    assert_eq!(large, format!("{}000000000 1073741824 1073741824 100 false", docker(&["info", "-f", "{{.NCPU}}"])));
    gate.open();
    // CHOWN, DAC_OVERRIDE, FOWNER, FSETID, KILL, SETGID and SETUID
    assert_eq!(runs[0].wait().succeeded().output_of("setup"), ["CapBnd: 00000000000000fb NoNewPrivs: 1"]);
}

#[test]
fn an_agent_that_is_killed_for_memory_says_so_and_its_run_resumes() {
    let is_hungry = Arc::new(AtomicBool::new(true));
    let hunger = is_hungry.clone();
    let agent = move |call: &Call| match hunger.load(SeqCst) {
        true if call.model() == "two" => Turn::script(format!("exec {EAT_MEMORY}")),
        _ => walk(call),
    };
    let Some(world) = with_containers(|world| world.agent(agent).flag("--sizes", "medium=1/200MiB")) else { return };

    let run = world.trail().run().failed_with("two_failed");

    assert_contains(run.cause(), "out of memory");
    assert_contains(run.cause(), "200.0 MiB");
    is_hungry.store(false, SeqCst);
    assert_eq!(run.resume_from(&run.last_checkpoint()).wait().succeeded().trail(), "one two three");
}

#[test]
fn a_hook_that_is_killed_for_memory_says_so_and_resumes_with_more() {
    let Some(mut world) = with_containers(|world| world.flag("--sizes", "medium=1/100MiB")) else { return };

    let run = world.trail().startup("python3 -c 'b\"x\" * (200 << 20)'").run().failed_with("runtime_lost");

    assert_contains(run.cause(), "out of memory");
    world.server.stop(Signal::SIGTERM);
    world.server.start_again_with("--sizes", "medium=1/1GiB");
    run.resume().wait().succeeded();
    assert_nothing_is_left(&world);
}

#[test]
fn a_kill_that_the_run_survives_is_in_its_log() {
    let Some(world) = with_containers(|world| world.flag("--sizes", "medium=1/100MiB")) else { return };
    let gate = world.gate();

    let run = world.trail().startup(format!("{EAT_MEMORY} || {gate}")).start();

    run.wait_for_log("out of memory");
    gate.open();
    run.wait().succeeded();
}

#[test]
fn a_kill_just_before_the_runs_end_is_in_its_log() {
    let agent = |call: &Call| match call.model() {
        "three" => turn("three", "accepted", &format!("{EAT_MEMORY} || true")),
        _ => walk(call),
    };
    let Some(world) = with_containers(|world| world.agent(agent).flag("--sizes", "medium=1/100MiB")) else { return };

    // A look at the counter once a second would catch some of them.
    for _ in 0..3 {
        assert_contains(&world.trail().run().succeeded().log(), "out of memory");
    }
}

#[test]
fn a_failure_at_the_limit_on_processes_names_it() {
    let Some(world) = with_containers(|world| world.flag("--max-processes", "64")) else { return };
    let threads = "import threading as t; [t.Thread(target=t.Event().wait, daemon=True).start() for _ in range(99)]";

    let run = world.trail().startup(format!("python3 -c '{threads}'")).run().failed_with("environment_startup_failed");

    assert_contains(run.cause(), "--max-processes");
}

#[test]
fn the_status_page_finds_the_agents_in_the_image() {
    let Some(world) = with_containers(|world| world) else { return };
    let browser = world.browser();

    browser.open("/ui/status").wait_for("#agents", "/opt/stand-in/codex");

    assert_contains(&browser.text("#agents"), "/usr/local/bin/claude");
    assert_contains(&browser.text("#server"), "A container for each run");
    assert_nothing_is_left(&world);
}

#[test]
fn by_default_only_as_many_runs_work_as_the_host_has_memory_for() {
    for (size, expected) in [("medium=1/10000GiB", "max_runs=1 "), ("medium=1/64MiB", "max_runs=8 ")] {
        let unset = |world: Builder| world.flag("--sizes", size).launch(|launch| launch.without_flag("--max-runs"));
        let Some(world) = with_containers(unset) else { return };

        assert_contains(&world.server.log(), expected);
    }
}
