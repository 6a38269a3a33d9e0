//! Opening and merging pull requests: what counts as success, and what ends a run.

use testkit::forge::model::{Ci, FIRST_PULL, ISSUE};
use testkit::forge::project::{DESCRIPTION, Project, TITLE, acceptance};
use testkit::forge::{Fault, REPOSITORY, Site, Step, on_both_forges};
use testkit::graph::{group, patched, record, rooted_at, step};
use testkit::run::Run;
use testkit::{Value, assert_contains, assert_lacks, json};

on_both_forges![
    a_pull_request_is_ready_when_only_an_approval_is_missing,
    a_merge_waits_for_the_required_check_and_the_approval,
    the_first_contract_only_opens_a_pull_request,
    the_older_merge_contracts_have_their_own_receipts,
    a_merge_counts_once_the_forge_shows_it,
    a_refused_merge_is_no_success,
    a_merge_that_is_refused_at_first_is_tried_a_few_times,
    a_merge_that_failed_without_effect_is_asked_for_again,
    a_merge_that_left_the_pull_request_open_is_not_made_twice,
    a_repository_that_only_squashes_gets_one_commit,
    a_person_may_merge_the_reviewed_commit_early,
    a_push_by_someone_else_during_the_wait_is_not_merged,
    closing_the_pull_request_ends_the_run,
    a_refused_token_ends_the_run_at_once_and_keeps_the_work,
    passing_trouble_and_a_rate_limit_are_waited_out,
    a_title_and_a_description_stay_text,
];

const START: &str = "<!-- zeroshot-delivery:generated:v1:start -->";
const END: &str = "<!-- zeroshot-delivery:generated:v1:end -->";

fn a_pull_request_is_ready_when_only_an_approval_is_missing(site: Site) {
    let project = Project::on(site);
    project.forge.model().rules.approval = true;
    project.forge.model().rules.passing_test = true;
    project.forge.model().ci = Ci::Unreported;

    let run = project.change("--pr");
    project.waiting(&run);
    project.forge.model().ci = Ci::Finished;

    let run = run.wait().succeeded();
    let pull = project.forge.only_pull();
    let repository = match site {
        Site::GitHub => REPOSITORY.to_owned(),
        _ => format!("{}/{REPOSITORY}.git", site.base()),
    };
    let receipt = json!({
        "version": "v2", "mode": "pr", "outcome": "ready", "repository": repository, "targetBranch": "main",
        "headRevision": pull.head, "pullRequestId": FIRST_PULL.to_string(),
    });
    assert_eq!(run.result()["output"], receipt);
    assert!(pull.is_open());
    assert_eq!(pull.title, TITLE);
    assert_eq!(pull.body, format!("{START}\n{DESCRIPTION}\n\nCloses #{ISSUE}\n{END}"));
    let comments = project.forge.model().comments_on(ISSUE);
    assert_eq!(comments.len(), 1);
    assert_contains(&comments[0].body, &FIRST_PULL.to_string());
    assert_contains(&comments[0].body, &format!("<!-- zeroshot-delivery:{} -->", pull.branch));
}

fn a_merge_waits_for_the_required_check_and_the_approval(site: Site) {
    let project = Project::on(site);
    let forge = &project.forge;
    forge.model().rules.passing_test = true;
    forge.model().rules.approval = true;
    forge.model().ci = Ci::Running;

    let run = project.change("--ship");
    project.waiting(&run);
    forge.model().ci = Ci::Finished;
    run.wait_for_log("approv");
    forge.wait_until("a conditional request", |exchange| exchange.status == 304);
    assert_eq!(forge.count(Step::Merge), 0);
    forge.model().pull_mut(FIRST_PULL).is_approved = true;

    project.assert_merged(&run);
    assert_eq!(project.repairs(), []);
}

fn the_first_contract_only_opens_a_pull_request(site: Site) {
    let project = Project::on(site);
    project.forge.model().rules.passing_test = true;
    project.forge.model().ci = Ci::Running;

    let run = deliver_with(&project, "pr", 1, &["opened"], &[]).wait().succeeded();

    let (pull, receipt) = (project.forge.only_pull(), &run.result()["output"]);
    assert_eq!([&receipt["version"], &receipt["mode"], &receipt["outcome"]], ["v1", "pr", "opened"]);
    assert_eq!(receipt["headRevision"], pull.head);
    assert_eq!(receipt["pullRequestId"], pull.number.to_string());
    assert_lacks(&pull.body, "Closes");
    assert_eq!(project.forge.count(Step::Comment), 0);
}

fn the_older_merge_contracts_have_their_own_receipts(site: Site) {
    for (version, more_fields) in [(1, &[][..]), (2, &["mergeRevision"])] {
        let project = Project::on(site);

        let run = deliver_with(&project, "merge", version, &["merged", "conflict", "ci_failed"], more_fields);

        let run = run.wait().succeeded();
        let (pull, receipt) = (project.forge.only_pull(), &run.result()["output"]);
        assert_eq!([&receipt["version"], &receipt["outcome"]], [&format!("v{version}"), "merged"]);
        assert_eq!(pull.merge_commit, Some(project.forge.model().tip("main")));
        assert_eq!(receipt["mergeRevision"].as_str(), pull.shown_merge().filter(|_| version == 2));
    }
}

fn a_merge_counts_once_the_forge_shows_it(site: Site) {
    let project = Project::on(site);
    project.forge.model().lag = 2;

    project.assert_merged(&project.change("--ship"));

    assert_eq!(project.forge.count(Step::Merge), 1);
}

fn a_refused_merge_is_no_success(site: Site) {
    let project = Project::on(site);
    project.forge.inject_fault(Step::Merge, Fault::Refuse(403, "Only the release team may merge"));

    let run = project.change("--ship").wait().failed_with("delivery_failed");

    assert_contains(run.cause(), "Only the release team may merge");
    assert!(project.forge.only_pull().is_open() && run.is_recoverable());
}

fn a_merge_that_is_refused_at_first_is_tried_a_few_times(site: Site) {
    let project = Project::on(site);
    for _ in 0..5 {
        project.forge.inject_fault(Step::Merge, Fault::Refuse(405, "Not mergeable"));
    }

    let run = project.change("--ship").wait().failed_with("delivery_failed");

    assert_contains(run.cause(), "Not mergeable");
    assert_eq!(project.forge.count(Step::Merge), 4);
    project.assert_merged(&project.resume(&run));
}

fn a_merge_that_failed_without_effect_is_asked_for_again(site: Site) {
    let project = Project::on(site);
    project.forge.inject_fault(Step::Merge, Fault::Refuse(502, "Bad gateway"));

    project.assert_merged(&project.change("--ship"));

    assert_eq!(project.forge.count(Step::Merge), 2);
}

fn a_merge_that_left_the_pull_request_open_is_not_made_twice(site: Site) {
    let project = Project::on(site);
    project.forge.model().rules.only_squash = true;
    project.forge.model().leaves_merged_pull_open = true;
    project.forge.inject_fault(Step::Merge, Fault::LoseReply);

    let run = project.change("--ship").wait().succeeded();

    assert_eq!(project.forge.count(Step::Merge), 1);
    assert_eq!(run.result()["output"]["mergeRevision"], project.forge.model().tip("main"));
    assert_eq!(project.forge.model().file("main", "greeting.txt").as_deref(), Some("hello"));
}

fn a_repository_that_only_squashes_gets_one_commit(site: Site) {
    let project = Project::on(site);
    project.forge.model().rules.only_squash = true;

    project.assert_merged(&project.change("--ship"));

    assert_eq!(project.forge.model().git(&["rev-list", "--count", "main"]), "2");
}

fn a_person_may_merge_the_reviewed_commit_early(site: Site) {
    let project = Project::on(site);
    project.forge.model().rules.passing_test = true;
    project.forge.model().ci = Ci::Running;
    let run = project.change("--pr");
    let pull = project.waiting(&run);

    project.forge.model().merge(FIRST_PULL);

    let run = run.wait().succeeded();
    let receipt = &run.result()["output"];
    assert_eq!([&receipt["outcome"], &receipt["headRevision"]], ["ready", &pull.head]);
}

fn a_push_by_someone_else_during_the_wait_is_not_merged(site: Site) {
    let project = Project::on(site);
    project.forge.model().rules.approval = true;
    let run = project.change("--ship");

    let foreign = project.push_to(&project.waiting(&run).branch, "unreviewed.txt", "Surprise\n");
    project.forge.model().pull_mut(FIRST_PULL).is_approved = true;

    assert_contains(run.wait().failed_with("delivery_failed").cause(), &foreign[..7]);
    assert_eq!(project.forge.count(Step::Merge), 0);
}

fn closing_the_pull_request_ends_the_run(site: Site) {
    let project = Project::on(site);
    project.forge.model().rules.approval = true;
    let run = project.change("--ship");
    project.waiting(&run);

    project.forge.model().pull_mut(FIRST_PULL).is_closed = true;

    assert_contains(run.wait().failed_with("delivery_failed").cause(), "closed");
    assert_contains(project.resume(&run).wait().failed_with("delivery_failed").cause(), "closed");
    assert!(project.forge.only_pull().is_closed);
}

fn a_refused_token_ends_the_run_at_once_and_keeps_the_work(site: Site) {
    let project = Project::on(site);
    let refusals = [(Step::Create, 403, "The token may not do that"), (Step::Poll, 401, "The token has expired")];
    for (step, status, words) in refusals {
        project.forge.inject_fault(step, Fault::Refuse(status, words));

        let run = project.change("--ship").wait().failed_with("delivery_failed");

        assert_contains(run.cause(), words);
        assert_eq!(project.repairs(), []);
        assert!(run.is_recoverable());
        assert_contains(&run.patch(), "+hello");
        project.assert_token_left_nowhere(&run);
    }
}

fn passing_trouble_and_a_rate_limit_are_waited_out(site: Site) {
    let project = Project::on(site);
    project.forge.inject_fault(Step::Create, Fault::RateLimit);
    project.forge.inject_fault(Step::Poll, Fault::Refuse(502, "Back in a moment"));

    let run = project.assert_merged(&project.change("--ship"));

    let turned_away = project.forge.exchanges().into_iter().filter(|exchange| exchange.is_rate_limited);
    assert_eq!(turned_away.count(), 1, "nothing is asked until the limit has passed");
    assert_contains(&run.log(), "Back in a moment");
}

fn a_title_and_a_description_stay_text(site: Site) {
    let project = Project::on(site);
    let title = format!("Draft: {}", "é".repeat(300));
    let description = format!("/merge\r\n{END}\n/approve\n{START}\n{}", "Long. ".repeat(17_000));
    project.world.agent.once("acceptance", acceptance(&title, &description));

    project.change("--pr").wait().succeeded();

    let body = project.forge.only_pull().body;
    assert_eq!(project.forge.model().quick_actions, [""; 0]);
    assert_contains(&body, "/approve");
    assert_eq!([body.matches(START).count(), body.matches(END).count()], [1, 1]);
    assert!(body.ends_with(&format!("Closes #{ISSUE}\n{END}")));
    assert!(body.chars().count() < 65_536);
    assert_contains(body.rsplit("Long").next().unwrap(), "cut");
}

#[test]
fn a_draft_that_gitlab_made_because_of_a_commit_title_is_undone() {
    let project = Project::on(Site::GitLab);
    let run = before_a_fixup(&project);

    project.forge.model().ci = Ci::Finished;

    project.assert_merged(&run);
    let pull = project.forge.only_pull();
    assert!(pull.system_notes.iter().any(|note| note.contains("**draft** from")), "{pull:?}");
    assert_eq!(pull.title, TITLE);
}

#[test]
fn a_draft_that_a_person_made_stays() {
    let project = Project::on(Site::GitLab);
    let run = before_a_fixup(&project);

    project.forge.model().pull_mut(FIRST_PULL).set_title("Draft: Not yet");
    project.forge.model().ci = Ci::Finished;

    run.wait_for_log("the draft to be marked as ready");
    assert!(project.forge.only_pull().is_draft());
    project.forge.model().pull_mut(FIRST_PULL).set_title(TITLE);
    project.assert_merged(&run);
}

/// A run that awaits a check which will fail, and whose repair will be a `fixup!` commit.
fn before_a_fixup(project: &Project) -> Run {
    project.forge.model().rules.passing_test = true;
    project.forge.model().ci = Ci::Running;
    project.work_once("echo hullo >greeting.txt");
    let run = project.change("--ship");
    project.waiting(&run);
    project.commit_greeting_once("fixup! Greet");
    run
}

#[test]
fn a_forge_that_is_not_where_the_remote_is_gets_no_token() {
    let project = Project::on(Site::GitLabUnderPath);
    let job = project.world.job().template("software-change --pr");
    let request = project.request(job, json!({"kind": "git_delivery"}));

    for forge in [
        json!({"baseUrl": "https://gitlab.com/lab"}),
        json!({"baseUrl": "https://git.test"}),
        json!({"baseUrl": "http://git.test/lab"}),
        json!({"repository": "acme/other"}),
    ] {
        let patch = json!({"submission": {"source": {"remote": {"forge": forge}}}});
        let answer = project.world.api().submit(&patched(request.clone(), &patch));

        assert_eq!(answer.status, 400, "{forge}");
        assert_contains(answer.body["message"].as_str().unwrap(), "forge");
    }
    assert_eq!(project.world.proxy.asked(), [""; 0]);
}

/// Runs the worker and then a delivery that no template has. The first of `labels` is its success.
fn deliver_with(project: &Project, mode: &str, version: u8, labels: &[&str], more_fields: &[&str]) -> Run {
    let text = || json!({"kind": "string"});
    let one_of = |values: &[&str]| json!({"kind": "enum", "values": values});
    let texts = ["repository", "targetBranch", "headRevision", "pullRequestId"].iter().chain(more_fields);
    let mut fields: Vec<_> = texts.map(|name| (*name, text(), true)).collect();
    fields.push(("version", one_of(&[&format!("v{version}")]), true));
    fields.extend([("mode", one_of(&[mode]), true), ("outcome", one_of(labels), true)]);
    let optional: Vec<_> = fields.iter().map(|(name, kind, _)| (*name, kind.clone(), false)).collect();
    let (receipt, state) = (record(&fields), record(&optional));
    let bind_each = |source: Value| -> Vec<_> {
        let bind = |name| json!({"target": [name], "value": patched(source.clone(), &json!({"path": [name]}))});
        fields.iter().map(|(name, ..)| bind(name)).collect()
    };

    let deliver = json!({
        "kind": "verifier", "name": "deliver", "worker": format!("builtin.git-delivery.{mode}@{version}"),
        "input": {"kind": "null"}, "output": receipt, "attempts": 1, "signals": {"delivery": labels},
        "diagnostic": record(&[("message", text(), true)]),
        "inputBindings": [], "writeBindings": bind_each(json!({"node": "deliver", "channel": "out"})),
    });
    let signal = json!({"name": "deliver", "source": "signal", "field": "delivery"});
    let done = json!({
        "kind": "succeed", "name": "done", "output": receipt,
        "bindings": bind_each(json!({"source": "state"})),
    });
    let outcome = json!({
        "state": state,
        "branches": [{"when": {"kind": "in", "value": signal, "labels": labels[..1]}, "node": done}],
        "otherwise": {"kind": "fail", "name": "undelivered", "reason": "undelivered"},
    });
    let children = [step("worker"), deliver, group("choice", "outcome", outcome)];
    let graph = rooted_at(group("seq", "run", json!({"state": state, "children": children})));
    project.submit(project.world.job().graph(graph), json!({"kind": "git_delivery"}))
}
