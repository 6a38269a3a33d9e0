//! `--cache-setups`: the result of a setup as an image.

use std::process::Command;

use nix::sys::signal::Signal;

use super::with_containers;
use testkit::checks::PROJECT_FILE;
use testkit::docker::docker;
use testkit::download::Download;
use testkit::job::Job;
use testkit::place::assert_nothing_is_left;
use testkit::process::stdout_of;
use testkit::run::Run;
use testkit::server::Launch;
use testkit::trail::turn;
use testkit::wait::wait_until;
use testkit::world::Builder;
use testkit::{World, assert_contains, assert_lacks, json};

const TOKEN: &str = "made-up-0123456789";
/// Leaves a text that differs each time in the system, in the tools, and in a tool that lies in setup's home.
const SETUP: &str = r#"echo setting up
cat /proc/sys/kernel/random/uuid | tee /etc/made "$ZEROSHOT_TOOLS/made" ~/made >/dev/null
ln -s ~/made "$ZEROSHOT_TOOLS/link"
git config --global user.name 'Set Up'"#;
const SHOW: &str = r#"cat /etc/made "$ZEROSHOT_TOOLS"/{made,link}; git config user.name; touch "$ZEROSHOT_TOOLS/own""#;

fn caching(world: Builder) -> Builder {
    world.flag("--cache-setups", "1h")
}

fn job(world: &World) -> Job {
    world.trail().setup(SETUP).startup(SHOW)
}

fn cache_lines(run: &Run) -> String {
    Vec::from_iter(run.log().lines().filter_map(|line| Some(line.split_once("Setup cache: ")?.1))).join("\n")
}

#[track_caller]
fn assert_hit(run: &Run, maker: &Run) {
    assert_contains(&cache_lines(run), &format!("hit, from run {}", maker.id));
    assert_eq!(run.output_of("setup"), [""; 0]);
    assert_eq!(run.output_of("startup"), maker.output_of("startup"));
}

#[track_caller]
fn assert_miss(run: &Run, reason: &str) {
    assert_contains(&cache_lines(run), &format!("miss, since {reason}"));
    assert_eq!(run.output_of("setup"), ["setting up"]);
}

fn caches_page(world: &World, key: Option<&str>) -> String {
    Download::with_key(&(world.server.origin() + "/ui/caches"), key).succeeded().text()
}

#[test]
fn only_containers_can_cache_setups() {
    assert_contains(&Launch::default().flag("--cache-setups", "1h").refusal(), "--placement docker");
}

#[test]
fn a_later_run_gets_what_the_setup_made_and_nothing_of_the_run_that_made_it() {
    let Some(mut world) = with_containers(caching) else { return };
    let leave_traces = r#"touch /tmp/by-agent "$ZEROSHOT_TOOLS/by-agent""#;
    world.agent.once("one", turn("one", "accepted", leave_traces));
    let gate = world.hold_next("two");
    let first = job(&world).hook_secret("TOKEN", TOKEN).start();
    gate.wait_for_arrivals(1);
    let holder = format!("{}-network", world.container_of(&first));
    let link_token = docker(&["inspect", "-f", r#"{{index .Config.Labels "zeroshot-target.link-token"}}"#, &holder]);
    // The container that became the image has no labels by which to take it over.
    world.restart(Signal::SIGKILL);
    gate.open();
    let first = first.wait().succeeded();
    assert_miss(&first, "no run");
    assert_eq!(first.output_of("startup")[3], "Set Up");

    let [image] = &world.docker_objects("image")[..] else { panic!("{}", cache_lines(&first)) };
    let description = docker(&["inspect", image]) + &docker(&["history", "--no-trunc", image]);
    for private in [&link_token, TOKEN, "zeroshot-target.run"] {
        assert_lacks(&description, private);
    }
    let search = r"find /.zeroshot /tmp -name token -o -name by-agent -o -name workspace";
    assert_eq!(docker(&["run", "--rm", "--network=none", "--entrypoint=sh", image, "-c", search]), "");

    world
        .agent
        .once("one", turn("one", "accepted", r#"ls "$ZEROSHOT_TOOLS" >tools; ls /.zeroshot/setup >>tools || true"#));
    let second = job(&world).hook_secret("TOKEN", TOKEN).run().succeeded();
    assert_hit(&second, &first);
    assert_eq!(second.files().read("tools"), "bin\nlink\nmade\nown\n");

    assert_miss(
        &job(&world).hook_secret("TOKEN", "made-up-9876543210").run().succeeded(),
        "the secret TOKEN has changed",
    );
    assert_nothing_is_left(&world);
}

#[test]
fn a_resume_starts_from_the_image_and_finds_the_install_that_was_made_without_it() {
    let Some(world) = with_containers(caching) else { return };
    world.repository.commit(&[(PROJECT_FILE, "[install]\nrun = 'touch ~/installed'")]);
    world.agent.once("two", turn("two", "rejected", ""));
    let first = job(&world).run().failed_with("two_failed");

    let second = first.resume().wait().succeeded();

    assert_hit(&second, &first);
    assert_contains(&second.log(), "Install cache: hit");
}

#[test]
fn runs_that_start_together_set_up_once_and_the_flags_removal_removes_the_image() {
    let Some(mut world) = with_containers(caching) else { return };
    let gate = world.gate();
    let job = job(&world).setup(format!("{SETUP}\n{gate}"));
    let first = job.start();
    gate.wait_for_arrivals(1);
    let [second, stopped] = [(); 2].map(|()| job.start());
    for run in [&second, &stopped] {
        run.wait_for_log("Waiting for another run's setup");
    }
    stopped.force_stop().failed_with("force_stopped");

    gate.open();

    assert_hit(&second.wait().succeeded(), &first.wait().succeeded());
    assert_eq!((gate.arrivals(), world.docker_objects("image").len()), (1, 1));
    world.server.stop(Signal::SIGTERM);
    world.server.start_again_as(|launch| launch.without_flag("--cache-setups"));
    wait_until("the image to go", || world.docker_objects("image").is_empty());
    assert_eq!(cache_lines(&job.run().succeeded()), "");
}

#[test]
fn a_result_that_holds_a_secret_or_that_no_image_would_hold_is_not_stored() {
    let Some(world) = with_containers(caching) else { return };
    for (setup, reason) in [
        ("echo -n $TOKEN | base64 >/etc/auth", "/etc/auth holds the secret TOKEN"),
        ("echo $TOKEN >$ZEROSHOT_TOOLS/auth", "$ZEROSHOT_TOOLS/auth holds the secret TOKEN"),
        ("echo 203.0.113.1 database >>/etc/hosts", "setup has changed /etc/hosts"),
    ] {
        let run = world.trail().hook_secret("TOKEN", TOKEN).setup(setup).run().succeeded();

        assert_contains(&cache_lines(&run), &format!("not stored, since {reason}"));
    }
    world.trail().setup("exit 1").run().failed_with("environment_setup_failed");
    assert_eq!(world.docker_objects("image"), [""; 0]);
}

#[test]
fn a_damaged_image_means_a_cold_start_and_is_removed() {
    let Some(world) = with_containers(caching) else { return };
    job(&world).run().succeeded();
    // An empty image takes its name and its labels.
    let image = world.docker_objects("image").remove(0);
    let name = docker(&["inspect", "-f", "{{index .RepoTags 0}}", &image]);
    let labels =
        docker(&["inspect", "-f", r#"LABEL{{range $k, $v := .Config.Labels}} {{$k}}={{json $v}}{{end}}"#, &image]);
    docker(&["rmi", "--no-prune", &name]);
    stdout_of(Command::new("bash").args(["-c", r#"tar -cT /dev/null | docker import -c "$1" - "$0""#, &name, &labels]));

    let run = job(&world).run().succeeded();

    assert_contains(&cache_lines(&run), "it cannot be used");
    assert_eq!(run.output_of("setup"), ["setting up"]);
    assert_eq!(world.docker_objects("image"), [""; 0]);
}

#[test]
fn an_image_goes_when_it_is_too_old() {
    let Some(world) = with_containers(|world| world.flag("--cache-setups", "1s")) else { return };

    assert_contains(&cache_lines(&job(&world).run().succeeded()), "making an image");

    wait_until("the image to go", || world.docker_objects("image").is_empty());
}

#[test]
fn a_members_own_setup_serves_nobody_else_and_only_they_or_an_admin_can_clear_it() {
    let Some(world) = with_containers(|world| caching(world).hosted()) else { return };
    let [alice, bob] = ["alice", "bob"].map(|name| world.keyed(name));
    let first = job(&world).by(&alice).run().succeeded();
    let image = docker(&["inspect", "-f", "{{.Id}}", &world.docker_objects("image")[0]]).replace("sha256:", "");

    assert_hit(&job(&world).by(&alice).run().succeeded(), &first);
    assert_miss(&job(&world).by(&bob).run().succeeded(), "no run");

    assert_contains(&caches_page(&world, Some(alice.key())), &image);
    assert_lacks(&caches_page(&world, Some(bob.key())), &image);
    let clear = |path: &str, key: &str| world.api().post(path, json!({})).bearer(key).send().status;
    let path = format!("/ui/caches/{image}/clear");
    assert_eq!([clear(&path, bob.key()), clear(&path, alice.key())], [403, 200]);
    assert_eq!(world.docker_objects("image").len(), 1);
    assert_eq!(clear("/ui/caches/clear", world.client.key()), 200);
    assert_eq!(world.docker_objects("image"), [""; 0]);
}
