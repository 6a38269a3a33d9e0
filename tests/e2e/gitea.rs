//! Pushing to a real Gitea.

mod delivery;
mod task_runs;
mod tasks;
mod triggers;

use testkit::gitea::{Gitea, USER, skipped_without_gitea};
use testkit::job::Job;
use testkit::push::{Pushing, TITLE, branch_of};
use testkit::{Value, assert_contains, assert_lacks};

const PLAIN: &str = "echo hello >greeting";
const WITH_LFS: &str = "echo hello >greeting; git lfs track '*.bin'; echo large content >weights.bin";

#[test]
fn over_https_a_token_must_be_allowed_to_write() {
    // git-lfs puts words of its own in the place of a 401.
    check(["remote: Forbidden", "Authorization error"], |job, gitea, right| {
        let token = gitea.token(right);
        (job.flag("--repository", &gitea.https_url()).git_login(USER, &token), token)
    });
}

#[test]
fn over_ssh_a_deploy_key_must_be_allowed_to_write() {
    check(["not authorized to write"; 2], |job, gitea, right| {
        let key = gitea.deploy_key(right);
        let job = job.flag("--repository", &gitea.ssh_url()).flag("--source-connection", "git");
        let job = job.secret("GIT_SSH_PRIVATE_KEY", &key).secret("GIT_SSH_KNOWN_HOSTS", &gitea.known_hosts());
        (job, key.lines().nth(4).unwrap().to_owned())
    });
}

/// Delivers with the right to `read`, without and with LFS, then with the right to `write`.
/// `connect` also returns the secret that it used.
fn check(refusals: [&str; 2], connect: impl Fn(Job, &Gitea, &str) -> (Job, String)) {
    if skipped_without_gitea() {
        return;
    }
    let pushing = Pushing::start();
    let gitea = Gitea::start(&pushing.world.authority);
    let main = gitea.branches().remove(0);
    let deliver = |right, change| {
        let job = pushing.job_without_login(&[change]).flag("--revision", &main.1);
        let (job, secret) = connect(job, &gitea, right);
        let run = job.run();
        assert_lacks(&format!("{}{}{:?}", run.log(), run.result(), pushing.world.agent.calls()), &secret);
        run
    };

    for (change, words) in [PLAIN, WITH_LFS].into_iter().zip(refusals) {
        let refused = deliver("read", change).failed_with("delivery_failed");

        assert_contains(refused.cause(), words);
        assert_eq!(refused.files().read("greeting"), "hello\n");
    }
    assert_eq!((pushing.rounds().len(), gitea.branches().len()), (2, 1));

    let run = deliver("write", WITH_LFS).succeeded();

    let head = run.result()["output"]["headRevision"].as_str().unwrap();
    assert_eq!(gitea.branches(), [main.clone(), (branch_of(&run), head.to_owned())]);
    let commit: Value = serde_json::from_str(&gitea.get(&format!("git/commits/{head}"))).unwrap();
    assert_eq!(commit["commit"]["message"], format!("{TITLE}\n"));
    assert_eq!(commit["parents"][0]["sha"], main.1);
    assert_eq!(gitea.get(&format!("raw/greeting?ref={head}")), "hello");
    assert_contains(&gitea.get(&format!("raw/weights.bin?ref={head}")), "oid sha256:");
    assert_eq!(gitea.get(&format!("media/weights.bin?ref={head}")), "large content");
}
