//! What only a cluster can do to a run.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use nix::sys::signal::Signal;

use testkit::cluster::{host_address, kubectl};
use testkit::download::Download;
use testkit::place::{Place, assert_nothing_is_left};
use testkit::relay::{Action, relay};
use testkit::trail::turn;
use testkit::wait::wait_until;
use testkit::world::Builder;
use testkit::{Gate, Value, World, assert_contains, assert_lacks, json, quoted};

/// `None` where the test is skipped.
fn with_pods(change: impl FnOnce(Builder) -> Builder) -> Option<World> {
    Place::Kubernetes.is_available().then(|| change(World::for_trail().placed(Place::Kubernetes)).start())
}

fn restart_with_template(world: &mut World, spec: Value) {
    world.pod_settings.as_ref().unwrap().template(spec);
    world.restart(Signal::SIGTERM);
}

#[test]
fn a_job_has_its_sizes_limits_the_operators_template_and_no_secret() {
    let Some(mut world) = with_pods(|it| it) else { return };
    let toleration = json!({"key": "agents", "operator": "Exists"});
    restart_with_template(&mut world, json!({"tolerations": [toleration], "automountServiceAccountToken": true}));
    let gate = world.hold_next("one");
    let look = "env; cat /var/run/secrets/kubernetes.io /proc/1/environ 2>&1 || true";
    let run = world.trail().hook_secret("TOKEN", "made-up-0123456789").startup(look).start();
    gate.wait_for_arrivals(1);

    let job = world.cluster_objects("jobs").remove(0);

    let pod = &job["spec"]["template"]["spec"];
    assert_eq!([&job["spec"]["backoffLimit"], &pod["restartPolicy"]], [&json!(0), &json!("Never")]);
    let size = json!({"cpu": "400m", "memory": "536870912"});
    assert_eq!(pod["containers"][0]["resources"], json!({"requests": size, "limits": size}));
    assert_eq!(pod["tolerations"], json!([toleration]));
    assert_lacks(&json!(world.cluster_objects("jobs,pods")).to_string(), "made-up");
    gate.open();
    let seen = run.wait().succeeded().output_of("startup").join("\n");
    assert_contains(&seen, "kubernetes.io: No such file");
    assert_contains(&seen, "environ: Permission denied");
    assert_lacks(&seen, "ZEROSHOT_TARGET_");
}

#[test]
fn a_pod_that_is_deleted_or_evicted_saves_its_work_first() {
    let Some(world) = with_pods(|it| it) else { return };
    for is_evicted in [false, true] {
        let (run, _gate) = world.held_run();
        let pod = world.pod_of(&run);

        if is_evicted {
            let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}});
            let (path, file) =
                (format!("/api/v1/namespaces/test-runs/pods/{pod}/eviction"), world.client.file(&eviction));
            kubectl(&["create", "--raw", &path, "--filename", file.to_str().unwrap()]);
        } else {
            kubectl(&["delete", "pod", &pod, "--wait=false"]);
        }

        let run = run.wait().failed_with("runtime_lost");
        assert_contains(run.cause(), if is_evicted { "it was evicted" } else { "it was deleted" });
        assert_lacks(&run.log(), "out of reach");
        assert_eq!(run.trail(), "one two");
        assert_eq!(run.resume_from(&run.last_checkpoint()).wait().succeeded().trail(), "one two two three");
        assert_nothing_is_left(&world);
    }
}

#[test]
fn a_pod_whose_status_lags_behind_is_not_taken_for_gone() {
    let Some(world) = with_pods(|it| it) else { return };
    let (run, _gate) = world.held_run();
    world.hold_back_status_of(&run);

    world.kill_worker_of(&run);

    assert_eq!(run.wait().failed_with("runtime_lost").trail(), "one two");
    assert_nothing_is_left(&world);
}

#[test]
fn a_pod_that_vanishes_resumes_from_its_last_checkpoint_and_the_log_says_so() {
    let Some(mut world) = with_pods(|it| it) else { return };
    let (run, _gate) = world.held_run();

    world.server.stop(Signal::SIGKILL);
    kubectl(&["delete", "pod", &world.pod_of(&run), "--grace-period=1"]);
    world.server.start_again();

    let run = run.wait().failed_with("runtime_lost");
    assert_contains(run.cause(), "it has vanished");
    assert_contains(&run.log(), "whatever changed after the last checkpoint");
    assert_eq!(run.resume_from(&run.last_checkpoint()).wait().succeeded().trail(), "one two three");
    assert_nothing_is_left(&world);
}

#[test]
fn a_success_whose_pod_vanishes_before_it_is_saved_is_no_success() {
    let Some(mut world) = with_pods(|it| it) else { return };
    // The service holds up the run's ending, and takes the place of a long save.
    let service = Gate::closed_at(host_address());
    let run =
        world.trail().startup(format!("(trap {} TERM; while :; do sleep 1; done) &", quoted(&service.to_string())));
    let run = run.start();
    service.wait_for_arrivals(1);

    world.server.signal(Signal::SIGSTOP);
    kubectl(&["delete", "pod", &world.pod_of(&run), "--grace-period=1"]);
    world.server.signal(Signal::SIGCONT);

    let run = run.wait().failed_with("runtime_lost");
    assert_contains(run.cause(), "The graph had succeeded");
    assert_eq!(run.resume_from(&run.last_checkpoint()).wait().succeeded().trail(), "one two three");
}

#[test]
fn a_run_whose_answer_the_history_has_lost_fails_with_its_work_kept() {
    let Some(mut world) = with_pods(|it| it) else { return };
    let [one, two] = ["one", "two"].map(|node| world.hold_next(node));
    let run = world.trail().start();
    one.wait_for_arrivals(1);
    world.server.execute("CREATE TABLE earlier AS SELECT head, state, last_report FROM runs");
    one.open();
    two.wait_for_arrivals(1);

    world.server.stop(Signal::SIGKILL);
    world.server.execute(
        "UPDATE runs SET (head, state, last_report) = (SELECT * FROM earlier);
         DELETE FROM events WHERE last_cursor > (SELECT head FROM earlier)",
    );
    world.server.start_again();

    let run = run.wait().failed_with("runtime_failed");
    assert_contains(run.cause(), "has lost an agent's answer");
    assert_eq!(run.trail(), "one two");
}

#[test]
fn a_run_that_is_killed_for_memory_says_so_and_can_be_resumed() {
    let Some(world) = with_pods(|it| it) else { return };
    let greedy = "python3 -c 'b\"x\" * 2**30'";
    let run = world.trail().startup(greedy).run().failed_with("runtime_lost");

    assert_contains(run.cause(), "out of memory");
    assert!(run.is_recoverable());
    assert_nothing_is_left(&world);
}

#[test]
fn a_pod_that_no_node_takes_says_why_and_its_run_can_be_stopped_or_resumed() {
    let Some(mut world) = with_pods(|it| it) else { return };
    restart_with_template(&mut world, json!({"nodeSelector": {"pool": "none"}}));
    let waiting = world.trail().start();
    waiting.wait_for_log("it cannot be scheduled");
    waiting.force_stop().failed_with("force_stopped");
    world.server.stop(Signal::SIGTERM);
    world.server.start_again_with("--pod-timeout", "8s");

    let run = world.trail().run().failed_with("runtime_lost");

    assert_contains(run.cause(), "didn't match Pod's node affinity/selector");
    assert_nothing_is_left(&world);
    world.pod_settings.as_ref().unwrap().template(json!({}));
    world.server.stop(Signal::SIGTERM);
    world.server.start_again_with("--pod-timeout", "10m");
    assert_eq!(run.resume().wait().succeeded().trail(), "one two three");
}

#[test]
fn an_image_that_cannot_be_pulled_is_named() {
    // Nothing listens there, in the node's own network.
    let image = "127.0.0.1:1/missing:1";
    let Some(world) = with_pods(|it| it.flag("--run-image", image).flag("--pod-timeout", "25s")) else { return };

    let run = world.trail().run().failed_with("runtime_lost");

    assert_contains(run.cause(), &format!("its image {image} cannot be pulled"));
    assert!(run.is_recoverable());
    assert_nothing_is_left(&world);
}

#[test]
fn a_run_carries_on_through_a_stop_and_a_kill_of_the_server() {
    let Some(mut world) = with_pods(|it| it) else { return };
    let gates = ["one", "two"].map(|node| world.hold_next(node));
    let run = world.trail().startup("for n in $(seq 100000); do echo $n; sleep 0.05; done &").start();

    for (gate, signal) in gates.iter().zip([Signal::SIGTERM, Signal::SIGKILL]) {
        gate.wait_for_arrivals(1);
        world.server.stop(signal);
        gate.open();
        world.server.start_again();
    }

    let run = run.wait().succeeded();
    assert_eq!([run.trail(), world.nodes_run()], ["one two three"; 2]);
    assert_counts_up(&run.output_of("startup"));
    assert_nothing_is_left(&world);
}

#[test]
fn breaks_in_the_network_cost_no_line_and_repeat_no_work() {
    let Some(mut world) = with_pods(|it| it) else { return };
    let (cuts, pieces) = (Arc::new(AtomicUsize::new(0)), [0, 0].map(AtomicUsize::new));
    let (counted, link) = (cuts.clone(), world.pod_settings.as_ref().unwrap().link_address());
    // Each way in turn, but not before the assignment has arrived.
    let shaky = relay(host_address(), link, move |is_outward, _| {
        let number = pieces[usize::from(is_outward)].fetch_add(1, SeqCst);
        if number % 31 != 30 {
            return Action::Forward;
        }
        if counted.fetch_add(1, SeqCst) % 3 == 0 { Action::CutAfter } else { Action::CutBefore }
    });
    world.server.stop(Signal::SIGTERM);
    world.server.start_again_with("--link-address", shaky.to_string());
    world.agent.once("one", turn("one", "accepted", "head -c 100K /dev/urandom >noise"));

    let run = world.trail().startup("for n in $(seq 300); do echo $n; sleep 0.02; done").run().succeeded();

    assert!(cuts.load(SeqCst) > 5, "{cuts:?}");
    assert_eq!([run.trail(), world.nodes_run()], ["one two three"; 2]);
    assert_eq!(run.output_of("startup").len(), 300);
    assert_counts_up(&run.output_of("startup"));
    assert_eq!(run.checkpoint_nodes(), "one two three three");
}

fn assert_counts_up(lines: &[String]) {
    assert_eq!(lines, Vec::from_iter((1..=lines.len().max(1)).map(|number| number.to_string())));
}

#[test]
fn orphans_are_removed_at_the_start_and_later() {
    let Some(mut world) = with_pods(|it| it) else { return };
    let finished = world.trail().run().succeeded();
    let client = world.client.clone();
    let job = |folder: &str, server: &str| {
        let labels = json!({"zeroshot-target.server": server, "zeroshot-target.folder": folder});
        let pod = json!({"spec": {"restartPolicy": "Never", "containers": [{"name": "run", "image": "none"}]}});
        let job = json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"generateName": "left-", "labels": labels},
                         "spec": {"suspend": true, "template": pod}});
        kubectl(&["create", "-o=name", "--filename", client.file(&job).to_str().unwrap()])
    };
    let [_, _, anothers] =
        [job(&finished.id, &world.server_id()), job("scratch", &world.server_id()), job(&finished.id, "another")];

    world.server.stop(Signal::SIGTERM);
    world.server.start_again_with("--keep-succeeded", "2s");

    wait_until("the orphans to go", || world.cluster_objects("jobs").is_empty());
    job(&finished.id, &world.server_id());
    wait_until("a later one to go", || world.cluster_objects("jobs").is_empty());
    kubectl(&["delete", &anothers]);
}

#[test]
fn the_status_page_finds_the_agents_in_a_pod() {
    let Some(world) = with_pods(|it| it) else { return };

    let agents = Download::of(&format!("{}/ui/status/agents", world.server.origin())).succeeded().text();

    assert_contains(&agents, "/opt/stand-in/codex");
    assert_nothing_is_left(&world);
}

#[test]
fn a_server_that_could_run_nothing_or_is_open_to_its_runs_does_not_start() {
    let Some(mut world) = with_pods(|it| it) else { return };
    world.server.stop(Signal::SIGTERM);
    let refusal = |flag, value: &str| world.server.refusal_of(|launch| launch.flag(flag, value));

    assert_contains(&refusal("--listen", &format!("{}:0", host_address())), "--hosted");
    assert_contains(&refusal("--pod-namespace", "test-missing"), r#""test-missing" not found"#);
    let template = world.server.folder().join("template.yaml");
    std::fs::write(&template, "\u{feff}spec:\r\n  runtimeClass: gvisor\r\n").unwrap();
    assert_contains(&refusal("--pod-template", template.to_str().unwrap()), "unknown field");
}
