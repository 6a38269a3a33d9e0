//! Delivery pushes the tree that the reviewers saw, and the patch agrees with it.

use nix::sys::signal::Signal;

use testkit::forge::model::{Ci, FIRST_PULL};
use testkit::forge::project::{Project, acceptance};
use testkit::forge::{Site, Step, on_both_forges};
use testkit::push::{Pushing, TITLE, branch_of};
use testkit::run::Run;
use testkit::{COMMIT, Gate, Turn, World, assert_contains, assert_lacks, json};

const FIX: &str = "echo fix >fix; git add fix; echo edited >README.md";
const AS_AGENT: &str = "git -c user.name=A -c user.email=a@example.test";
const ROT13: &str = "tr a-z n-za-m";

#[test]
fn nothing_that_a_reviewer_does_is_delivered_or_in_the_patch() {
    for (meddling, named) in [
        ("echo debug >scratch; echo other >>fix; rm README.md".to_owned(), "README.md, fix, scratch"),
        (format!("{AS_AGENT} stash -q --include-untracked; git stash drop -q; git gc -q --prune=now"), "fix"),
        (format!("echo debug >scratch; {COMMIT}"), "scratch"),
        ("git reset -q --hard; git checkout -q --orphan elsewhere".to_owned(), "HEAD"),
        ("git init -q trial; echo debug >trial/file; chmod +x fix".to_owned(), "trial/file"),
        ("echo debug >scratch; rm .git/zeroshot-review.json".to_owned(), "scratch"),
    ] {
        let pushing = Pushing::start();
        pushing.world.agent.once("code", Turn::agree().after_running(&meddling));

        let run = pushing.job(&[FIX]).run().succeeded();

        println!("after {meddling}");
        pushing.assert_change_is(&run, &["README.md", "fix"]);
        assert_eq!([pushing.file(&run, "README.md"), pushing.file(&run, "fix")], ["edited", "fix"]);
        assert_eq!(pushing.commits(&run), [TITLE]);
        assert_contains(&undone(&run), named);
    }
}

#[test]
fn without_a_delivery_the_patch_is_the_reviewed_change_and_the_archive_has_the_rest() {
    let world = World::start();
    world.agent.once("worker", Turn::agree().after_running(FIX));
    world.agent.once("code", Turn::agree().after_running("rm fix; echo debug >scratch"));

    let run = world.job().template("software-change --delivery none").plan(json!({})).run().succeeded();

    assert_eq!(run.paths_in_patch(), ["README.md", "fix"]);
    assert_contains(&run.log(), "after the reviews began is left out: fix, scratch");
    assert_eq!(run.files().read("scratch"), "debug\n");
}

#[test]
fn the_next_round_starts_without_what_a_reviewer_left_and_with_the_ignored_files() {
    let pushing = Pushing::start();
    let rejection = json!({"output": null, "signals": {"verdict": "rejected"}, "diagnostic": {"message": "No."}});
    let meddling = "git clone -q . trial; git worktree add -q --detach second; rm fix .gitignore; mkdir notes; echo debug >notes/scratch; echo built >build/more";
    pushing.world.agent.once("code", Turn::answer(rejection).after_running(meddling));
    let first = format!("{FIX}; echo build >.gitignore; mkdir build; echo built >build/output");

    let run = pushing.job(&[&first, "ls . build"]).run().succeeded();

    assert_eq!(pushing.rounds()[1].output, ".:\nREADME.md\nbuild\nfix\n\nbuild:\nmore\noutput\n");
    pushing.assert_change_is(&run, &[".gitignore", "README.md", "fix"]);
}

#[test]
fn a_reviewers_stash_does_not_cost_an_open_merge_its_second_parent() {
    let pushing = Pushing::start();
    let merge = format!(
        "echo one >one; {COMMIT}; git tag one; git checkout -q HEAD^; echo two >two; {COMMIT}
         {AS_AGENT} merge -q --no-commit one 2>/dev/null"
    );
    pushing.world.agent.once("code", Turn::agree().after_running(format!("{AS_AGENT} stash -q; git stash pop -q")));

    let run = pushing.job(&[&merge]).run().succeeded();

    assert_eq!(pushing.commits(&run), ["Work", "Work", TITLE]);
}

#[test]
fn a_crash_during_a_review_keeps_the_reviewers_files_out_of_the_patch_and_the_next_attempt() {
    let (mut pushing, gate) = (Pushing::start(), Gate::closed());
    pushing.world.agent.once("code", Turn::agree().after_running(format!("rm fix; echo debug >scratch; {gate}")));
    let run = pushing.job(&[FIX]).start();
    gate.wait_for_arrivals(1);

    pushing.world.restart(Signal::SIGKILL);
    let run = run.wait().failed_with("runtime_lost");
    assert_eq!(run.paths_in_patch(), ["README.md", "fix"]);
    pushing.resume(&run, &["--from-checkpoint", &run.last_checkpoint().id]).succeeded();

    pushing.assert_change_is(&run, &["README.md", "fix"]);
}

#[test]
fn what_startup_changes_on_a_resume_after_the_reviews_is_not_delivered() {
    let (pushing, gate) = (Pushing::start(), Gate::closed());
    pushing.hook_on_host("pre-receive", &format!("rm $0; {gate}; exit 1"));
    let run = pushing.job(&[FIX]).startup("echo started >>starts").start();
    gate.wait_for_arrivals(1);
    let run = run.force_stop();
    gate.open();

    let successor = pushing.resume(&run, &["--from-checkpoint", &run.last_checkpoint().id]).succeeded();

    assert_eq!(pushing.file(&run, "starts"), "started");
    assert_contains(&undone(&successor), "starts");
}

#[test]
fn no_trick_of_the_index_hides_an_edit() {
    let pushing = Pushing::start();
    let names = ["assumed", "excluded", "gone", "mode", "skipped", "swapped"];
    pushing.world.repository.commit(&names.map(|name| (name, "old\n")));
    let script = "git update-index --assume-unchanged assumed; git update-index --skip-worktree skipped gone
        echo new | tee assumed excluded skipped swapped >/dev/null; rm gone
        git rm -q --cached excluded; echo excluded >>.git/info/exclude
        git config core.fileMode false; chmod +x mode
        echo 'swapped filter=swap' >.git/info/attributes; git -c filter.swap.clean='echo other' add swapped
        touch -d tomorrow .git/index";

    let run = pushing.job(&[script]).run().succeeded();

    pushing.assert_change_is(&run, &names);
    assert_eq!(["assumed", "excluded", "skipped", "swapped"].map(|name| pushing.file(&run, name)), ["new"; 4]);
}

#[test]
fn what_a_sparse_checkout_leaves_out_is_not_deleted() {
    let pushing = Pushing::start();
    pushing.world.repository.commit(&[("in/file", "old\n"), ("out/file", "old\n")]);

    let run = pushing.job(&["git sparse-checkout set in; echo new >in/file; ls out"]).run().succeeded();

    assert_contains(&pushing.rounds()[0].output, "No such file");
    pushing.assert_change_is(&run, &["in/file"]);
}

#[test]
fn a_file_that_was_committed_before_its_rule_is_no_change() {
    let pushing = Pushing::start();
    let repository = &pushing.world.repository;
    repository.commit(&[
        ("crlf.bat", "a\r\nb\r\n"),
        ("mixed.bat", "a\r\nb\n"),
        ("raw.bin", "never in LFS\n"),
        ("stamped.c", "$Id: old $\n"),
    ]);
    repository.commit(&[(".gitattributes", "*.bat text eol=crlf\n*.bin filter=lfs -text\n*.c ident\n")]);
    let script = format!("touch *; echo edited >README.md; {COMMIT} 2>/dev/null");

    let run = pushing.job(&[&script]).run().succeeded();

    pushing.assert_change_is(&run, &["README.md"]);
}

#[test]
fn editing_the_rules_changes_no_other_file() {
    let pushing = Pushing::start();
    let repository = &pushing.world.repository;
    repository.commit_to_lfs("weights.bin", "large content\n");
    repository.commit(&[("lf.bat", "a\nb\n"), ("crlf.txt", "a\r\n"), ("picture.png", "Not in LFS\n")]);
    repository.commit(&[(".gitattributes", "*.bin filter=lfs -text\n*.bat text eol=crlf\n")]);
    let script = r"printf '*.txt text\n*.png filter=lfs -text\n' >.gitattributes; touch *";

    let run = pushing.job(&[script]).run().succeeded();

    pushing.assert_change_is(&run, &[".gitattributes"]);
}

#[test]
fn a_filter_with_a_nonce_changes_only_the_edited_file_and_shows_no_plain_text() {
    let pushing = with_encrypted_files("1\n");
    let startup = format!(
        "git config filter.crypt.clean 'date +%N; {ROT13}'; git config filter.crypt.smudge 'sed 1d | {ROT13}'
         rm *.key; git checkout -q ."
    );

    let run = pushing.job(&["cat same.key; touch *; echo replaced >edited.key"]).startup(startup).run().succeeded();

    assert_eq!(pushing.rounds()[0].output, "secret\n");
    pushing.assert_change_is(&run, &["edited.key"]);
    assert!(pushing.file(&run, "edited.key").ends_with("\nercynprq"));
    assert_lacks(&run.patch(), "replaced");
    assert_lacks(&run.log(), "after the reviews began");
}

#[test]
fn files_of_a_filter_that_only_startup_had_never_appear_decrypted() {
    let pushing = with_encrypted_files("");
    let startup = format!("rm *.key; git -c filter.crypt.smudge='{ROT13}' checkout -q .; touch -d yesterday same.key");
    let edit = "touch *; git commit -qam Decrypted; echo edited >README.md; echo replaced | tee edited.key >new.key";

    let run = pushing.job(&[edit, "rm new.key; echo secret >edited.key"]).startup(startup).run().succeeded();

    assert_contains(&pushing.feedback_in_round(2), "edited.key needs a filter");
    assert_contains(&pushing.feedback_in_round(2), "new.key needs a filter");
    assert_eq!(pushing.commits(&run), [TITLE]);
    pushing.assert_change_is(&run, &["README.md"]);
}

#[test]
fn a_decrypted_file_that_is_moved_out_of_its_rule_stays_encrypted() {
    let pushing = with_encrypted_files("");
    let startup = format!(
        "git config filter.crypt.clean '{ROT13}'; git config filter.crypt.smudge '{ROT13}'; rm *.key; git checkout -q ."
    );

    let run = pushing.job(&["git mv same.key moved"]).startup(startup).run().succeeded();

    assert_eq!(pushing.file(&run, "moved"), "frperg");
    assert_lacks(&run.patch(), "secret");
}

#[test]
fn a_filter_whose_program_went_with_a_crash_leaves_nothing_decrypted_in_the_patch() {
    let (mut pushing, gate) = (with_encrypted_files(""), Gate::closed());
    let startup = format!(
        "printf '#!/bin/sh\\n{ROT13}\\n' >$ZEROSHOT_TOOLS/bin/crypt; chmod +x $ZEROSHOT_TOOLS/bin/crypt
         git config filter.crypt.clean crypt; git config filter.crypt.smudge crypt; rm *.key; git checkout -q ."
    );
    let edit = format!("touch *; echo edited >README.md; echo replaced >edited.key; {gate}");
    let run = pushing.job(&[&edit]).startup(startup).start();
    gate.wait_for_arrivals(1);
    assert_contains(&run.patch(), "+ercynprq");

    pushing.world.restart(Signal::SIGKILL);

    assert_eq!(run.wait().paths_in_patch(), ["README.md"]);
    assert_contains(&run.log(), "edited.key needs a filter");
}

#[test]
fn a_linked_worktree_is_left_out_and_named_even_if_it_was_committed() {
    let pushing = Pushing::start();
    let script = format!(
        "git worktree add -q --detach trees/added; echo edited | tee trees/added/README.md >README.md
         {COMMIT} 2>/dev/null; git worktree add -q --detach trees/new
         git worktree add -q --detach trees/stale; rm -r .git/worktrees/stale"
    );

    let run = pushing.job(&[&script]).run().succeeded();

    pushing.assert_change_is(&run, &["README.md"]);
    for name in ["added", "new", "stale"] {
        assert_contains(&run.log(), &format!("trees/{name} is a linked worktree"));
    }
}

#[test]
fn a_new_submodule_is_a_pin_in_both() {
    let pushing = Pushing::start();
    let library = pushing.world.git.publish("acme/library", &[("version", "1\n")]);
    let url = library.url.replace("https://", "https://user:$GIT_PASSWORD_ENCODED@");
    let startup = format!("git clone -q \"{url}\" library; git submodule add -q {} library", library.url);
    let job = pushing.job(&["true"]).variable("GIT_PASSWORD_ENCODED", "made-up%20p%40ss%3Aw0rd%2Ffor-pushing");

    let run = job.startup(startup).run().succeeded();

    pushing.assert_change_is(&run, &[".gitmodules", "library"]);
    assert_contains(&run.patch(), &format!("+Subproject commit {}", library.head()));
}

#[test]
fn a_submodules_pin_moves_only_to_a_commit_that_its_remote_has() {
    let pushing = Pushing::start();
    let library = pushing.world.git.publish("acme/library", &[("version", "1\n")]);
    let old = library.head();
    let new = library.commit(&[("version", "2\n")]);
    for path in ["checked-out", "pulled"] {
        pushing.world.repository.commit_submodule(path, &library.url, &old);
    }
    let local = format!(
        "git update-index --cacheinfo 160000,{new},pulled; cd checked-out; git checkout -q {new}; git revert HEAD"
    );

    let run = pushing.job(&[&local, &format!("git -C checked-out checkout -q {new}")]).run().succeeded();

    assert_contains(&pushing.feedback_in_round(2), "checked-out is at a commit made here");
    pushing.assert_change_is(&run, &["checked-out", "pulled"]);
    assert_eq!(run.patch().matches(&format!("+Subproject commit {new}")).count(), 2);
}

#[test]
fn a_commit_that_was_taken_off_the_base_is_not_pushed_again() {
    let (pushing, gate) = (Pushing::start(), Gate::closed());
    let mistake = pushing.world.repository.commit(&[("customers.csv", "Pushed by mistake\n")]);
    // As a fetch would, the agent moves its own record of the base.
    let run = pushing.job(&[&format!("{FIX}; git update-ref refs/remotes/origin/main HEAD~; {gate}")]).start();
    gate.wait_for_arrivals(1);

    // That another branch still has the commit makes no difference.
    pushing.on_host(&["branch", "stale", "main"]);
    pushing.on_host(&["update-ref", "refs/heads/main", "main~"]);
    gate.open();

    assert_contains(run.wait().failed_with("delivery_failed").cause(), &mistake);
    assert_eq!((pushing.rounds().len(), pushing.branches()), (1, vec!["main".to_owned(), "stale".to_owned()]));
    assert_eq!(run.paths_in_patch(), ["README.md", "fix"]);
}

#[test]
fn a_revision_off_the_base_is_pushed_only_while_another_branch_has_it() {
    let (pushing, gate) = (Pushing::start(), Gate::closed());
    let revision = pushing.world.repository.commit(&[("feature", "Under way\n")]);
    pushing.on_host(&["branch", "feature", "main"]);
    pushing.on_host(&["update-ref", "refs/heads/main", "main~"]);

    let first = pushing.job(&[FIX]).flag("--revision", &revision).run().succeeded();
    let second = pushing.job(&[&format!("{FIX}; {gate}")]).flag("--revision", &revision).start();
    gate.wait_for_arrivals(1);
    pushing.on_host(&["branch", "-D", "feature"]);
    gate.open();

    assert_contains(second.wait().failed_with("delivery_failed").cause(), &revision);
    assert_eq!(pushing.branches(), ["main", &branch_of(&first)]);
}

on_both_forges![
    a_force_push_during_the_wait_stops_the_merge,
    a_revision_of_another_branch_is_not_merged,
    a_pushed_commit_that_the_agent_amends_does_not_bring_its_files_back,
    a_commit_that_the_agent_pulled_is_not_merged_once_the_base_has_lost_it,
    a_file_that_git_takes_for_edited_does_not_hold_up_a_merge,
    no_agent_turns_a_pull_requests_ci_off
];

fn a_force_push_during_the_wait_stops_the_merge(site: Site) {
    let project = Project::on(site);
    let mistake = project.world.repository.commit(&[("customers.csv", "Pushed by mistake\n")]);
    project.forge.model().rules.approval = true;
    let run = project.change("--ship");
    project.waiting(&run);

    project.forge.model().git(&["update-ref", "refs/heads/main", "main~"]);
    project.forge.model().pull_mut(FIRST_PULL).is_approved = true;

    assert_contains(run.wait().failed_with("delivery_failed").cause(), &mistake);
    assert_eq!(project.forge.count(Step::Merge), 0);
}

fn a_revision_of_another_branch_is_not_merged(site: Site) {
    let project = Project::on(site);
    let revision = project.push_to("feature", "unreviewed", "Under way\n");
    let job = project.world.job().template("software-change --ship").input(json!({"task": "Greet"}));
    let mut request = project.request(job, json!({"kind": "git_delivery"}));
    request["submission"]["source"]["revision"] = json!(revision);

    let run = project.world.submit(&request).wait().failed_with("delivery_failed");

    assert_contains(run.cause(), "is not on main");
    assert_eq!(project.forge.count(Step::Push), 0);
}

fn a_file_that_git_takes_for_edited_does_not_hold_up_a_merge(site: Site) {
    let (project, gate) = (Project::on(site), Gate::closed());
    project.world.repository.commit(&[("build.bat", "old\r\n")]);
    project.world.repository.commit(&[(".gitattributes", "*.bat text\n")]);
    project.work_once(format!("echo hello >greeting.txt; touch build.bat; {gate}"));
    let run = project.change("--ship");
    gate.wait_for_arrivals(1);

    project.world.repository.commit(&[("build.bat", "new\n")]);
    gate.open();

    project.assert_merged(&run);
    assert_contains(&project.only_repair("repair_required"), "without conflict");
}

fn a_pushed_commit_that_the_agent_amends_does_not_bring_its_files_back(site: Site) {
    let project = Project::on(site);
    project.forge.model().rules.passing_test = true;
    project.forge.model().ci = Ci::Running;
    project.work_once("echo hullo >greeting.txt; touch debug.txt");
    let run = project.change("--ship");
    project.waiting(&run);

    project.work_once("echo hello >greeting.txt; git rm -q debug.txt; git commit -qa --amend --no-edit");
    project.forge.model().ci = Ci::Finished;

    project.assert_merged(&run);
    project.only_repair("ci_failed");
    assert_eq!(project.forge.model().file("main", "debug.txt"), None);
}

fn a_commit_that_the_agent_pulled_is_not_merged_once_the_base_has_lost_it(site: Site) {
    let project = Project::on(site);
    // What a pull and, after the force-push, a fetch leave in the workspace.
    project.work_once(
        "echo leaked >customers.csv; git add -A; git commit -qm Mistake; git update-ref refs/remotes/origin/main HEAD
         git update-ref refs/remotes/origin/main HEAD~; echo hello >greeting.txt",
    );

    let run = project.change("--ship").wait().failed_with("delivery_failed");

    assert_contains(run.cause(), "no longer on main");
    assert_eq!(project.forge.count(Step::Push), 0);
}

fn no_agent_turns_a_pull_requests_ci_off(site: Site) {
    let project = Project::on(site);
    project.work_once(format!("echo hello >greeting.txt; git add -A; {AS_AGENT} commit -qm 'Work [skip ci]'"));
    project.world.agent.once("acceptance", acceptance("Greet [CI SKIP]", "It says hello."));

    project.assert_merged(&project.change("--ship"));

    let head = project.forge.only_pull().head;
    assert_eq!(project.forge.model().git(&["log", "-2", "--format=%s", &head]), "Greet\nWork [skip ci]");
}

/// `same.key` and `edited.key` have the filter `crypt`, and hold `secret` after `header`.
fn with_encrypted_files(header: &str) -> Pushing {
    let pushing = Pushing::start();
    let encrypted = format!("{header}frperg\n");
    let files =
        [("same.key", encrypted.as_str()), ("edited.key", &encrypted), (".gitattributes", "*.key filter=crypt\n")];
    pushing.world.repository.commit(&files);
    pushing
}

/// The log's lines about what was undone.
fn undone(run: &Run) -> String {
    run.log().lines().filter(|line| line.contains("has been undone")).collect()
}
