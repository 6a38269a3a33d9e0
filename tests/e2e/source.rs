//! Fetching the source: the revision, credentials, submodules and LFS.

use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};

use testkit::git_host::GitHost;
use testkit::job::Job;
use testkit::machine::files_containing;
use testkit::run::Ended;
use testkit::service::{LOOPBACK, Service};
use testkit::sshd::{KeyPair, Sshd};
use testkit::wait::wait_until;
use testkit::{Turn, World, assert_contains, assert_lacks};

const PASSWORD: &str = "made-up p@ss:w0rd/0123456789";
const UNAVAILABLE: &str = "source_checkout_unavailable";

#[test]
fn the_exact_revision_is_checked_out_though_the_branch_has_moved_on() {
    let world = World::start();
    let wanted = world.repository.commit(&[("README.md", "Wanted.\n")]);
    let job = world.job().startup("git rev-parse HEAD origin/main; git rev-list --count HEAD; cat README.md");
    world.repository.commit(&[("README.md", "Later.\n")]);
    let tip = world.repository.commit(&[("README.md", "Latest.\n")]);

    assert_eq!(job.run().succeeded().output_of("startup"), [&wanted, &tip, "2", "Wanted."]);
    world.git.speak_only_protocol_v0();
    assert_eq!(job.run().succeeded().output_of("startup"), [&wanted, &tip, "2", "Wanted."]);
}

#[test]
fn a_startup_can_add_git_hooks_and_exclusions_as_in_any_clone() {
    let world = World::start();
    let startup = "cat .git/info/exclude; echo mine >>.git/info/exclude; touch mine; git status --short
                   printf '#!/bin/sh\\necho hooked' >.git/hooks/post-checkout; chmod +x .git/hooks/*; git checkout -q HEAD";

    assert_eq!(world.job().startup(startup).run().succeeded().output_of("startup"), ["hooked"]);
}

#[test]
fn the_revision_need_not_be_on_the_branch() {
    let world = World::start();
    let [aside, _] = ["one", "two"].map(|message| {
        world.repository.git(&["commit", "--allow-empty", "-m", message]);
        world.repository.head()
    });
    world.repository.git(&["push", "origin", "HEAD:refs/heads/aside"]);
    let job = world.job().flag("--revision", &aside).startup("git rev-parse HEAD");

    assert_eq!(job.run().succeeded().output_of("startup"), [aside.as_str()]);
    world.git.speak_only_protocol_v0();
    assert_eq!(job.run().succeeded().output_of("startup"), [aside.as_str()]);
}

#[test]
fn a_source_that_does_not_exist_is_named_and_nothing_runs_in_its_place() {
    let world = World::start();
    let unknown = "0123456789abcdef0123456789abcdef01234567";
    let elsewhere = world.repository.url.replace("app.git", "typo.git");

    let runs =
        [("--revision", unknown, unknown), ("--branch", "mian", "mian"), ("--repository", &elsewhere, "typo.git")]
            .map(|(flag, value, named)| (world.job().flag(flag, value).startup("true").start(), named));

    for (run, named) in runs {
        assert_contains(run.wait().failed_with(UNAVAILABLE).cause(), named);
        assert_lacks(&run.log(), "Environment startup started");
    }
}

#[test]
fn a_host_that_wants_a_password_fails_the_run_without_a_prompt() {
    let world = World::start();
    world.git.require_login("user", PASSWORD);

    let run = world.job().run().failed_with(UNAVAILABLE);

    let cause = run.cause().to_lowercase();
    assert!(["username", "authentication", "credential"].iter().any(|word| cause.contains(word)), "{cause}");
}

#[test]
fn a_host_that_never_answers_fails_the_run() {
    let (world, silence) = (World::with().flag("--git-stall-timeout", "1s").start(), Service::silent());
    world.git.forward_to(&silence);

    let runs = [
        world.job(),
        world.job().flag("--repository", &format!("https://{}/no/handshake.git", silence.address)),
        over_ssh(&world, &format!("ssh://git@{}/no/banner.git", silence.address), &KeyPair::generate().private, "none"),
    ]
    .map(|job| job.start());

    for run in runs {
        let run = run.wait().failed_with(UNAVAILABLE);
        assert_contains(run.cause(), "127.0.0.1");
        world.assert_no_process_of(&run);
    }
}

#[test]
fn a_password_is_used_and_left_nowhere() {
    let world = World::with_agent(|_| Turn::agree().after_running("git remote -v; git config --list; env"));
    world.git.require_login("user", PASSWORD);

    let run = world.job().git_login("user", PASSWORD).startup("env >startup.env").run().succeeded();

    assert_contains(&world.agent.only_call().output, &world.repository.url);
    assert_left_nowhere(&world, &run, "user", PASSWORD);
}

#[test]
fn a_wrong_password_gives_gits_error_and_is_left_nowhere() {
    let world = World::start();
    world.git.require_login("user", "another password");

    let run = world.job().git_login("user", PASSWORD).run().failed_with(UNAVAILABLE);

    let cause = run.cause().to_lowercase();
    assert!(["username", "authentication", "credential"].iter().any(|word| cause.contains(word)), "{cause}");
    assert_left_nowhere(&world, &run, "user", PASSWORD);
}

#[test]
fn a_password_is_in_no_argument_list_or_workspace_file_during_the_fetch() {
    let (world, silence) = (World::start(), Service::silent());
    world.git.forward_to(&silence);
    let run = world.job().git_login("user", PASSWORD).start();
    let commands = || world.server.descendants().into_iter().map(|process| process.command + "\n").collect::<String>();

    wait_until("the fetch", || commands().contains("remote-http"));

    for spelling in spellings("user", PASSWORD) {
        assert_lacks(&commands(), &spelling);
        assert_eq!(files_containing(&world.server.workspace(&run.id), &spelling), [""; 0]);
    }
}

#[test]
fn the_github_token_opens_a_repository_on_github() {
    let world = World::with().behind_proxy().start();
    let token = "ghp_madeUp0123456789";
    world.git.require_login("x-access-token", token);
    let job = world.job().flag("--repository", "acme/app").secret("GH_TOKEN", token);

    let run = job.startup("git remote get-url origin; env >startup.env").run().succeeded();

    assert_eq!(run.output_of("startup"), ["https://github.com/acme/app.git"]);
    assert_left_nowhere(&world, &run, "x-access-token", token);
}

#[test]
fn the_github_token_goes_to_no_other_host() {
    let world = World::start();
    world.git.require_login("user", PASSWORD);
    let mut request = world.job().request();
    request["githubToken"] = "ghp_madeUp0123456789".into();

    world.client.run_with_id(&world.api().submit(&request).accepted()).wait().failed_with(UNAVAILABLE);

    assert_no_credentials_reached(&world.git);
}

#[test]
fn a_key_opens_a_repository_over_ssh_however_it_was_saved() {
    let (world, sshd) = (World::start(), Sshd::start());
    let url = sshd.url_of(&world.repository);

    for key in [&sshd.user_key, sshd.user_key.trim_end(), &sshd.user_key.replace('\n', "\r\n")] {
        let job = over_ssh(&world, &url, key, &sshd.known_hosts());
        let run = job.startup("cat README.md; env >startup.env").run().succeeded();

        assert_eq!(run.output_of("startup"), ["The app."]);
        assert_left_nowhere(&world, &run, "git", key.lines().nth(4).unwrap());
    }
    assert_eq!(world.git.requests().len(), 0);
}

#[test]
fn ssh_refuses_a_wrong_key_on_either_side() {
    let (world, sshd, stranger) = (World::start(), Sshd::start(), KeyPair::generate());
    let url = sshd.url_of(&world.repository);

    let wrong_user = over_ssh(&world, &url, &stranger.private, &sshd.known_hosts()).start();
    let wrong_host = over_ssh(&world, &url, &sshd.user_key, &sshd.known_hosts_with(&stranger)).start();

    assert_contains(wrong_user.wait().failed_with(UNAVAILABLE).cause(), "Permission denied");
    assert_contains(wrong_host.wait().failed_with(UNAVAILABLE).cause(), "Host key verification failed");
}

#[test]
fn the_runs_user_owns_the_whole_checkout() {
    const PROBE: &str = "git status --short; find . ! -user $(id -u); find . -path ./.git -prune -o ! -writable -print";
    let world = World::with_agent(|_| Turn::agree().after_running(PROBE));
    world.repository.commit(&[("src/main.c", "int main;\n")]);
    world.git.require_login("user", PASSWORD);
    let commit = "git -c user.name=A -c user.email=a@example.test commit -q --allow-empty -m Mine";

    let run = world.job().git_login("user", PASSWORD).startup(format!("{PROBE}; {commit}")).run().succeeded();

    assert_eq!(run.output_of("startup"), [""; 0]);
    assert_eq!(world.agent.only_call().output, "");
}

#[test]
fn submodules_and_lfs_content_arrive_and_the_password_stays_with_its_host() {
    let world = World::start();
    let other_host = GitHost::start(&world.authority, LOOPBACK);
    let foreign = other_host.publish("others/library", &[("version", "foreign\n")]);
    let library = world.git.publish("acme/library", &[("version", "pinned\n")]);
    let pinned = library.commit_submodule("nested", &foreign.url, &foreign.head());
    library.commit(&[("version", "too new\n")]);
    world.repository.commit_submodule("library", "../library.git", &pinned);
    world.repository.commit_to_lfs("weights.bin", "large content\n");
    world.git.require_login("user", PASSWORD);

    let job = world.job().git_login("user", PASSWORD);
    let script = "cat library/version library/nested/version weights.bin; touch weights.bin; git status --short";
    let run = job.startup(script).run().succeeded();

    assert_eq!(run.output_of("startup"), ["pinned", "foreign", "large content"]);
    assert_no_credentials_reached(&other_host);
    assert_left_nowhere(&world, &run, "user", PASSWORD);
}

#[test]
fn a_submodule_or_lfs_file_that_cannot_be_fetched_costs_a_warning() {
    let world = World::start();
    let other_host = GitHost::start(&world.authority, LOOPBACK);
    let private = other_host.publish("others/private", &[("version", "private\n")]);
    other_host.require_login("user", PASSWORD);
    world.repository.commit_submodule("private", &private.url, &private.head());
    fs::remove_file(world.repository.commit_to_lfs("weights.bin", "large content\n")).unwrap();

    let run = world.job().git_login("user", PASSWORD).startup("cat README.md; head -1 weights.bin").run().succeeded();

    assert_eq!(run.output_of("startup"), ["The app.", "version https://git-lfs.github.com/spec/v1"]);
    let warnings = run
        .log_events()
        .into_iter()
        .filter(|event| event["record"]["message"].as_str().unwrap().starts_with("Warning: "));
    let warnings: String = warnings.map(|event| event["record"].to_string().to_lowercase()).collect();
    assert_contains(&warnings, "submodule");
    assert_contains(&warnings, "lfs");
    assert_no_credentials_reached(&other_host);
}

#[test]
fn a_repository_cannot_send_the_password_to_an_lfs_server_elsewhere() {
    let world = World::start();
    let other_host = GitHost::start(&world.authority, LOOPBACK);
    other_host.require_login("user", PASSWORD);
    world.repository.commit_to_lfs("weights.bin", "large content\n");
    world.repository.commit(&[(".lfsconfig", &format!("[lfs]\nurl = https://{}/lfs\n", other_host.address()))]);

    world.job().git_login("user", PASSWORD).run().succeeded();

    assert_no_credentials_reached(&other_host);
}

fn over_ssh(world: &World, url: &str, key: &str, known_hosts: &str) -> Job {
    let job = world.job().flag("--repository", url).flag("--source-connection", "git");
    job.secret("GIT_SSH_PRIVATE_KEY", key).secret("GIT_SSH_KNOWN_HOSTS", known_hosts)
}

/// As it is, and as in an `Authorization` header.
fn spellings(user: &str, password: &str) -> [String; 2] {
    [password.to_owned(), BASE64_STANDARD.encode(format!("{user}:{password}"))]
}

#[track_caller]
fn assert_left_nowhere(world: &World, run: &Ended, user: &str, password: &str) {
    let visible = format!("{}{:?}{}{:?}", run.log(), run.output, world.server.log(), world.agent.calls());
    // The storage holds the workspace compressed, where a search cannot see it.
    let files = (!run.checkpoints().is_empty()).then(|| run.files());
    for spelling in spellings(user, password) {
        assert_lacks(&visible, &spelling);
        assert_eq!(files_containing(&world.server.storage(), &spelling), [""; 0]);
        if let Some(files) = &files {
            assert_eq!(files_containing(files.root(), &spelling), [""; 0]);
        }
    }
}

#[track_caller]
fn assert_no_credentials_reached(host: &GitHost) {
    let requests = host.requests();
    assert!(!requests.is_empty(), "the host was never asked");
    for request in requests {
        assert_eq!(request.credentials, None, "for {}", request.path);
    }
}
