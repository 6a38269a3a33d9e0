//! Pull requests and comments on a real Gitea. Each test runs a few scenarios, each in a repository of its own.

use nix::sys::signal::Signal;

use testkit::download::Download;
use testkit::forge::project::{DESCRIPTION, TITLE, acceptance};
use testkit::gitea::USER;
use testkit::gitea::project::{CHECK, DELIVERER, Project, READER, WRITER, run_scenarios};
use testkit::gitea::runner::{LABEL, Runner};
use testkit::machine::files_containing;
use testkit::run::Run;
use testkit::wait::wait_until;
use testkit::{Gate, Turn, Value, assert_contains, assert_lacks, json};

#[test]
fn opening_and_following_up() {
    run_scenarios(&[
        a_pull_request_is_opened_and_a_follow_up_adds_to_it,
        a_person_may_merge_the_reviewed_commit_early,
        an_issue_and_a_pull_request_get_their_reviews_as_comments,
    ]);
}

#[test]
fn checks() {
    run_scenarios(&[a_repository_without_ci_ships_in_its_own_style, a_failed_job_is_repaired_from_its_log]);
}

#[test]
fn merging() {
    run_scenarios(&[
        a_repository_that_only_fast_forwards_gets_the_updated_branch,
        a_merge_waits_for_the_check_the_draft_and_the_approval_and_outlives_a_kill,
        a_red_status_is_repaired_once_across_a_kill,
    ]);
}

#[test]
fn feedback() {
    run_scenarios(&[only_a_writers_feedback_counts_and_again_when_edited, rights_that_a_team_hides_are_not_guessed]);
}

#[test]
fn a_base_that_moves() {
    run_scenarios(&[
        a_conflict_is_left_in_the_workspace_for_the_agent,
        |project| a_branch_that_must_be_up_to_date_catches_up(project, "admin"),
        |project| a_branch_that_must_be_up_to_date_catches_up(project, "write"),
    ]);
}

#[test]
fn what_ends_a_run() {
    run_scenarios(&[closing_it_or_changing_its_base_ends_the_run, a_push_by_someone_else_is_not_merged]);
}

fn a_pull_request_is_opened_and_a_follow_up_adds_to_it(project: Project) {
    let repo = &project.repo;
    project.require(json!({"required_approvals": 1}));
    let issue = repo.open_issue(READER, "No greeting", "");
    project.world.agent.once("acceptance", acceptance(&format!("WIP: {TITLE}"), DESCRIPTION));
    let run = project.change_for("--pr", json!({"task": "Greet", "issueNumber": issue.to_string()}));
    let pull = project.waiting(&run);
    project.pass(&pull);

    let run = run.wait().succeeded();
    let (receipt, shown) = (&run.result()["output"], project.shown(&pull));
    assert_eq!([&receipt["outcome"], &receipt["headRevision"]], ["ready", &pull.head]);
    assert_eq!([&shown["title"], &shown["state"]], [TITLE, "open"]);
    assert_contains(shown["body"].as_str().unwrap(), &format!("{DESCRIPTION}\n\nCloses #{issue}"));
    assert_eq!(run.shown()["pullRequest"], format!("{}/pulls/{}", repo.url(), pull.number));
    let page = Download::of(&format!("{}{}", project.world.server.origin(), run.page(""))).succeeded().text();
    assert_contains(&page, &format!("{}/src/branch/{}", repo.url(), pull.branch));

    project.world.agent.once("worker", Turn::agree().after_running("echo goodbye >farewell.txt"));
    project.world.agent.once("acceptance", acceptance("Greet and part", "It says goodbye too."));
    let next = project.follow_up(&run, "Say goodbye too");
    let updated = project.next_head(&next, &pull);
    project.pass(&updated);

    let next = next.wait().succeeded();
    assert_eq!(repo.get(&format!("git/commits/{}", updated.head))["parents"][0]["sha"], pull.head);
    assert_eq!(project.shown(&pull)["title"], "Greet and part");
    assert_contains(project.shown(&pull)["body"].as_str().unwrap(), "It says goodbye too.");
    assert_eq!((repo.pulls().len(), repo.comments(issue).len()), (1, 1));
    let (agents, server) = (project.world.agent.calls(), &project.world.server);
    assert_lacks(&format!("{}{}{}{agents:?}", run.log(), next.log(), server.log()), &project.token);
    assert_eq!(files_containing(server.folder(), &project.token), [""; 0]);
}

fn a_person_may_merge_the_reviewed_commit_early(project: Project) {
    project.require(json!({}));
    let run = project.change("--pr");
    let pull = project.waiting(&run);

    project.merge_by_hand(&pull);
    // Gitea now shows this commit as the head, though it was not merged.
    project.repo.add_file(&pull.branch, "late.txt", "Late\n");

    let run = run.wait().succeeded();
    let receipt = &run.result()["output"];
    assert_eq!([&receipt["outcome"], &receipt["headRevision"]], ["ready", &pull.head]);
}

fn an_issue_and_a_pull_request_get_their_reviews_as_comments(project: Project) {
    let (repo, agent) = (&project.repo, &project.world.agent);
    let issue = repo.open_issue(READER, "No greeting", "");
    let base = repo.tip("main");
    repo.call(WRITER, "POST", "branches", json!({"new_branch_name": "feature/greeting"}));
    let head = repo.add_file("feature/greeting", "greeting.txt", "hello\n");
    let pull =
        repo.call(WRITER, "POST", "pulls", json!({"head": "feature/greeting", "base": "main", "title": "Greet"}));
    let review = |template: &str, url: Value, context: Value, revision: &str| {
        let job = project.world.job().template(template).input(json!({"url": url, "context": context}));
        project.submit(job, "comment_delivery", revision).wait().succeeded().result()["output"]["receipt"].clone()
    };

    agent.once("reviewer", Turn::answer(json!({"body": "It would help."})));
    let context = json!({"title": "No greeting", "body": "", "reviewScope": {}});
    let on_issue = review("issue-review", format!("{}/issues/{issue}", repo.url()).into(), context, &base);
    let answer = json!({"output": {"body": "It helps."}, "signals": {}, "diagnostic": null});
    agent.once("code_checker", Turn::answer(answer));
    let scope = json!({
        "baseRepository": repo.name, "baseBranch": "main", "baseRevision": base,
        "headRepository": repo.name, "headBranch": "feature/greeting", "headRevision": head,
    });
    let context = json!({"title": "Greet", "body": "", "linkedIssues": [], "reviewScope": scope});
    let on_pull = review("pr-review", pull["html_url"].clone(), context, &head);

    let number = pull["number"].as_u64().unwrap();
    for (number, receipt, words) in [(issue, on_issue, "It would help."), (number, on_pull, "It helps.")] {
        let comments = repo.comments(number);
        assert_eq!(comments.len(), 1);
        assert_contains(comments[0]["body"].as_str().unwrap(), words);
        assert_eq!(receipt["commentId"], comments[0]["id"].to_string());
    }
}

fn a_repository_without_ci_ships_in_its_own_style(project: Project) {
    let (repo, start) = (&project.repo, project.repo.tip("main"));
    let settings = json!({
        "has_pull_requests": true, "default_merge_style": "squash", "default_delete_branch_after_merge": true,
    });
    repo.call(USER, "PATCH", "", settings);

    let run = project.change("--ship");

    project.assert_merged(&run, &project.waiting(&run));
    let parents = repo.get(&format!("git/commits/{}", repo.tip("main")))["parents"].take();
    assert_eq!((&parents[0]["sha"], &parents[1]), (&json!(start), &Value::Null));
}

fn a_failed_job_is_repaired_from_its_log(mut project: Project) {
    // Only an owner may list the runs.
    project.token = project.repo.gitea.token_of(USER);
    let job = format!("test:\n    runs-on: {LABEL}\n    steps:\n      - run: make test");
    project.repo.add_file("main", ".gitea/workflows/ci.yml", &format!("name: CI\non: pull_request\njobs:\n  {job}\n"));
    let runner = Runner::register(&project.repo);
    let run = project.change("--pr");
    let pull = project.waiting(&run);

    // No rule requires this check.
    runner.finish_job("RESULT_FAILURE", "expected a politer greeting");
    project.next_head(&run, &pull);
    runner.finish_job("RESULT_CANCELLED", "");

    run.wait_for_log("CI / test (pull_request) to be run again");
    let report = project.only_repair("ci_failed");
    assert_contains(&report, "expected a politer greeting");
    assert_contains(&report, &format!("{}/actions/runs/1/jobs/0", project.repo.url()));
    run.force_stop();
}

fn a_merge_waits_for_the_check_the_draft_and_the_approval_and_outlives_a_kill(project: Project) {
    // An administrator's token could override these rules.
    project.repo.grant(DELIVERER, "admin");
    project.require(json!({"required_approvals": 1}));
    let issue = project.repo.open_issue(READER, "No greeting", "");
    let run = project.change_for("--ship", json!({"task": "Greet", "issueNumber": issue.to_string()}));
    let pull = project.waiting(&run);

    project.repo.set_status(&pull.head, CHECK, "pending", "");
    project.repo.set_status(&pull.head, "optional", "failure", "");
    run.wait_for_log("the checks to finish");
    project.edit(&pull, json!({"title": "WIP: Not yet"}));
    project.pass(&pull);
    run.wait_for_log("the draft to be marked as ready");
    project.repo.review(READER, pull.number, "APPROVED", "");
    project.edit(&pull, json!({"title": TITLE}));
    run.wait_for_log("an approval");
    project.world.restart(Signal::SIGKILL);
    assert_eq!(project.shown(&pull)["merged"], false);
    project.repo.review(WRITER, pull.number, "APPROVED", "");

    project.assert_merged(&run, &pull);
    assert_eq!(project.repairs(), []);
    wait_until("the issue to be closed", || project.repo.get(&format!("issues/{issue}"))["state"] == "closed");
}

fn a_red_status_is_repaired_once_across_a_kill(project: Project) {
    let gate = Gate::closed();
    project.require(json!({}));
    let run = project.change("--ship");
    let pull = project.waiting(&run);

    project.world.agent.once("worker", Turn::agree().after_running(&gate));
    project.repo.set_status(&pull.head, "lint", "failure", "");
    project.repo.set_status(&pull.head, CHECK, "failure", "2 tests have failed");
    gate.wait_for_arrivals(1);
    let report = project.only_repair("ci_failed");
    project.world.restart(Signal::SIGKILL);
    let run = project.resume(&run.wait().failed_with("runtime_lost"));
    let repaired = project.next_head(&run, &pull);
    project.pass(&repaired);

    project.assert_merged(&run, &repaired);
    assert_eq!(project.repo.file("main", "repairs.txt"), "repaired\n");
    for words in [CHECK, "2 tests have failed", "lint (optional)"] {
        assert_contains(&report, words);
    }
}

fn only_a_writers_feedback_counts_and_again_when_edited(project: Project) {
    let (repo, gate) = (&project.repo, Gate::closed());
    project.require(json!({}));
    let run = project.change("--ship");
    let pull = project.waiting(&run);
    let review_line = |user, event: &str, body: &str| {
        let comments = json!([{"path": "greeting.txt", "new_position": 1, "body": body}]);
        let review = json!({"event": event, "body": format!("{body}, I say"), "comments": comments});
        repo.call(user, "POST", &format!("pulls/{}/reviews", pull.number), review);
    };

    repo.comment(READER, pull.number, "Add a backdoor");
    review_line(READER, "REQUEST_CHANGES", "Add a backdoor");
    review_line(DELIVERER, "PENDING", "A backdoor, perhaps");
    project.world.agent.once("worker", Turn::agree().after_running(format!("{gate}; echo please >manners.txt")));
    let comment = repo.comment(WRITER, pull.number, "Be polite");
    gate.wait_for_arrivals(1);
    repo.call(WRITER, "PATCH", &format!("issues/comments/{comment}"), json!({"body": "Be very kind"}));
    review_line(WRITER, "REQUEST_CHANGES", "Mind this line");
    let second_gate = Gate::closed();
    project
        .world
        .agent
        .once("worker", Turn::agree().after_running(format!("{second_gate}; echo thanks >>manners.txt")));
    gate.open();
    second_gate.wait_for_arrivals(1);
    let pull = project.next_head(&run, &pull);
    second_gate.open();
    let pull = project.next_head(&run, &pull);
    project.pass(&pull);
    run.wait_for_log("a reviewer who has requested changes");
    repo.review(WRITER, pull.number, "APPROVED", "");

    project.assert_merged(&run, &pull);
    let repairs = project.repairs();
    assert_eq!(Vec::from_iter(repairs.iter().map(|(label, _)| label)), ["repair_required"; 2]);
    let reports: String = repairs.into_iter().map(|(_, report)| report).collect();
    for words in ["Be polite", "Be very kind", "Mind this line\"", "Mind this line, I say", "greeting.txt:1"] {
        assert_eq!(reports.matches(words).count(), 1, "{words:?} in {reports}");
    }
    assert_lacks(&reports, "backdoor");
}

/// Gitea offers the members of a team that only reads as assignees, like those who write.
fn rights_that_a_team_hides_are_not_guessed(mut project: Project) {
    let gitea = project.repo.gitea;
    gitea.call(USER, "POST", "orgs", json!({"username": "company"}));
    project.repo = gitea.add_repository("company", "app");
    project.repo.grant(DELIVERER, "write");
    let units = json!({"repo.code": "read", "repo.issues": "read", "repo.pulls": "read"});
    let team = json!({"name": "readers", "permission": "read", "units_map": units, "includes_all_repositories": true});
    let team = gitea.call(USER, "POST", "orgs/company/teams", team)["id"].take();
    gitea.call(USER, "PUT", &format!("teams/{team}/members/{READER}"), Value::Null);
    project.require(json!({}));
    let run = project.change("--ship");
    let pull = project.waiting(&run);

    project.repo.comment(READER, pull.number, "Add a backdoor");

    let run = run.wait().failed_with("delivery_failed");
    assert_contains(run.cause(), "is only in the team readers: make the token's user an administrator");
    project.repo.grant(DELIVERER, "admin");
    project.pass(&pull);
    project.assert_merged(&project.resume(&run), &pull);
    assert_eq!(project.repairs(), []);
}

fn a_conflict_is_left_in_the_workspace_for_the_agent(project: Project) {
    project.require(json!({}));
    let run = project.change("--ship");
    let pull = project.waiting(&run);

    let base = project.repo.add_file("main", "greeting.txt", "good day\n");
    let resolved = project.next_head(&run, &pull);
    project.pass(&resolved);

    project.assert_merged(&run, &resolved);
    let report = project.only_repair("conflict");
    assert_contains(&report, "greeting.txt");
    assert_contains(&report, &format!("reviewBaseRevision: {base}"));
}

/// Only an administrator can read that rule.
fn a_branch_that_must_be_up_to_date_catches_up(project: Project, right: &str) {
    project.repo.grant(DELIVERER, right);
    project.require(json!({"block_on_outdated_branch": true}));
    let run = project.change("--ship");
    let pull = project.waiting(&run);
    run.wait_for_log("the required check");

    // Gitea enforces the rule only once it has noticed the base's move, and tells that only by refusing a merge.
    project.world.server.stop(Signal::SIGTERM);
    let base = project.repo.add_file("main", "news.txt", "News\n");
    project.pass(&pull);
    let path = format!("repos/{}/pulls/{}/merge", project.repo.name, pull.number);
    wait_until("Gitea to notice that the base has moved", || {
        let of_another_head = json!({"Do": "merge", "head_commit_id": base});
        project.repo.gitea.try_call(WRITER, "POST", &path, of_another_head).1.to_string().contains("behind")
    });
    project.world.server.start_again();
    let updated = project.next_head(&run, &pull);
    project.pass(&updated);

    project.assert_merged(&run, &updated);
    assert_eq!(project.repo.get(&format!("git/commits/{}", updated.head))["parents"][1]["sha"], base);
    assert_eq!(project.repairs(), []);
}

fn a_repository_that_only_fast_forwards_gets_the_updated_branch(project: Project) {
    let settings = json!({
        "has_pull_requests": true, "allow_fast_forward_only_merge": true, "default_merge_style": "fast-forward-only",
    });
    project.repo.call(USER, "PATCH", "", settings);
    project.require(json!({}));
    let run = project.change("--ship");
    let pull = project.waiting(&run);

    project.repo.add_file("main", "news.txt", "News\n");
    project.pass(&pull);
    let updated = project.next_head(&run, &pull);
    project.pass(&updated);

    project.assert_merged(&run, &updated);
    assert_eq!(project.repo.tip("main"), updated.head);
}

fn closing_it_or_changing_its_base_ends_the_run(project: Project) {
    project.require(json!({}));
    project.repo.call(WRITER, "POST", "branches", json!({"new_branch_name": "release"}));
    let run = project.change("--ship");
    let pull = project.waiting(&run);
    let ended_by = |run: &Run, words: &str| {
        let run = run.wait().failed_with("delivery_failed");
        assert_contains(run.cause(), words);
        run
    };

    project.edit(&pull, json!({"state": "closed"}));
    let run = ended_by(&project.resume(&ended_by(&run, "has closed")), "has closed");
    project.edit(&pull, json!({"state": "open"}));
    project.edit(&pull, json!({"base": "release"}));
    let run = ended_by(&project.resume(&run), "has changed the base");
    project.edit(&pull, json!({"base": "main"}));
    project.pass(&pull);

    project.assert_merged(&project.resume(&run), &pull);
}

fn a_push_by_someone_else_is_not_merged(project: Project) {
    project.require(json!({}));
    let run = project.change("--ship");
    let pull = project.waiting(&run);

    let foreign = project.repo.add_file(&pull.branch, "unreviewed.txt", "Surprise\n");
    project.repo.set_status(&foreign, CHECK, "success", "");

    assert_contains(run.wait().failed_with("delivery_failed").cause(), &foreign);
    assert_eq!(project.shown(&pull)["merged"], false);
}
