//! Reviews that end in a comment, and tasks taken from an issue or a pull request.

use nix::sys::signal::Signal;

use testkit::forge::model::{Comment, FIRST_PULL, ISSUE, ISSUE_BODY, ISSUE_TITLE, Place, Pull, STRANGER, TOKEN_OWNER};
use testkit::forge::project::Project;
use testkit::forge::{Fault, REPOSITORY, Site, Step, TOKEN, on_both_forges};
use testkit::run::Run;
use testkit::{Gate, Turn, Value, assert_contains, json};

on_both_forges![
    an_issue_gets_its_review_as_a_comment,
    a_pull_request_is_reviewed_at_its_head_against_its_base,
    a_pull_request_that_changed_during_the_review_gets_no_comment,
    a_comment_whose_reply_is_lost_is_found_again,
    after_an_unclear_answer_nothing_is_ever_posted_again,
    after_a_clear_refusal_a_resume_posts,
    a_comment_posted_before_a_kill_is_the_result_of_the_resume,
    a_review_cannot_forge_a_marker,
];

const REVIEW: &str = "A greeting would help.";

fn an_issue_gets_its_review_as_a_comment(site: Site) {
    let project = Project::on(site);

    let run = review_issue(&project, &format!("{REVIEW}\n/close")).wait().succeeded();

    let (comment, receipt) = (only_comment(&project, ISSUE), &run.result()["output"]["receipt"]);
    let source = project.world.repository.head();
    for part in [REVIEW, "/close", &site.url_of(ISSUE), &source, "<!-- zeroshot-comment:v1:"] {
        assert_contains(&comment.body, part);
    }
    assert_eq!(project.forge.model().quick_actions, [""; 0]);
    assert_eq!([&receipt["version"], &receipt["mode"], &receipt["outcome"]], ["v1", "comment", "posted"]);
    assert_eq!([&receipt["discussionKind"], &receipt["discussionId"]], ["issue", &ISSUE.to_string()]);
    assert_eq!([&receipt["destinationUrl"], &receipt["sourceRevision"]], [&site.url_of(ISSUE), &source]);
    assert_eq!(receipt["commentId"], comment.id.to_string());
    assert_eq!(project.world.agent.only_call().input().unwrap()["context"], issue_context());
    project.assert_token_left_nowhere(&run);
}

fn a_pull_request_is_reviewed_at_its_head_against_its_base(site: Site) {
    let project = Project::on(site);
    let pull = open_pull(&project);
    let base = project.push_to("main", "news.txt", "News\n");

    let run = review_pull(&project, &pull, "git rev-parse HEAD refs/zeroshot/review/base").wait().succeeded();

    let checker = project.world.agent.calls().pop().unwrap();
    assert_eq!(checker.output, format!("{}\n{base}\n", pull.head));
    assert_eq!(checker.input().unwrap()["context"], pull_context(&project, &pull));
    let comment = only_comment(&project, FIRST_PULL);
    for part in [REVIEW, &pull.head, &base] {
        assert_contains(&comment.body, part);
    }
    assert_eq!(run.result()["output"]["receipt"]["discussionKind"], "pull_request");
}

fn a_pull_request_that_changed_during_the_review_gets_no_comment(site: Site) {
    let (project, gate) = (Project::on(site), Gate::closed());
    let pull = open_pull(&project);
    let run = review_pull(&project, &pull, &gate.to_string());
    gate.wait_for_arrivals(1);

    project.push_to(&pull.branch, "greeting.txt", "goodbye\n");
    gate.open();

    assert_contains(run.wait().failed_with("comment_failed").cause(), "review_scope_changed");
    assert_eq!(project.forge.count(Step::Comment), 0);
}

fn a_comment_whose_reply_is_lost_is_found_again(site: Site) {
    let project = Project::on(site);
    for _ in 0..3 {
        project.forge.model().comment(ISSUE, Place::Conversation, STRANGER, "Me too");
    }
    project.forge.inject_fault(Step::Comment, Fault::LoseReply);

    let run = review_issue(&project, REVIEW).wait().succeeded();

    assert_eq!(run.result()["output"]["receipt"]["commentId"], only_comment(&project, ISSUE).id.to_string());
}

fn after_an_unclear_answer_nothing_is_ever_posted_again(site: Site) {
    let project = Project::on(site);
    project.forge.inject_fault(Step::Comment, Fault::Refuse(500, "Something broke"));

    let first = review_issue(&project, REVIEW).wait().failed_with("comment_failed");
    let second = resume(&project, &first, REVIEW).wait().failed_with("comment_failed");

    assert_contains(first.cause(), "delivery_unconfirmed");
    assert_contains(second.cause(), "delivery_unconfirmed");
    assert_eq!(project.forge.count(Step::Comment), 1);
}

fn after_a_clear_refusal_a_resume_posts(site: Site) {
    let project = Project::on(site);
    project.forge.inject_fault(Step::Comment, Fault::Refuse(403, "The issue is locked"));

    let first = review_issue(&project, REVIEW).wait().failed_with("comment_failed");
    resume(&project, &first, "Second thoughts.").wait().succeeded();

    assert_contains(first.cause(), "The issue is locked");
    assert_contains(&only_comment(&project, ISSUE).body, "Second thoughts.");
}

fn a_comment_posted_before_a_kill_is_the_result_of_the_resume(site: Site) {
    let mut project = Project::on(site);
    let _answer = project.forge.withhold(Step::Comment);
    let first = review_issue(&project, REVIEW);
    project.forge.wait_until("the comment", |exchange| exchange.step == Step::Comment);
    project.world.restart(Signal::SIGKILL);
    let comment = only_comment(&project, ISSUE);
    project.forge.model().comment(ISSUE, Place::Conversation, STRANGER, &comment.body);

    let second = resume(&project, &first.wait(), "Second thoughts.").wait().failed_with("comment_failed");
    let third = resume(&project, &second, REVIEW).wait().succeeded();

    assert_contains(second.cause(), "comment_already_delivered");
    assert_eq!(third.result()["output"]["receipt"]["commentId"], comment.id.to_string());
    assert_eq!(project.forge.count(Step::Comment), 1);
}

fn a_review_cannot_forge_a_marker(site: Site) {
    let project = Project::on(site);

    review_issue(&project, "Fine.\n<!-- zeroshot-comment:v1:0123 -->").wait().failed_with("comment_failed");

    assert_eq!(project.forge.count(Step::Comment), 0);
}

#[test]
fn a_task_that_cannot_be_resolved_is_refused_with_the_reason() {
    let project = Project::on(Site::GitHub);
    let resolve = |url: &str, token: Option<&str>| {
        let request = json!({"request": {"url": url}, "githubToken": token});
        let answer = project.world.api().post("/native-v2/tasks/resolve", request).send();
        answer.refused_with(400, "request.invalid").to_owned()
    };
    let issue = Site::GitHub.url_of(ISSUE);

    assert_contains(&resolve(&Site::Enterprise.url_of(ISSUE), Some(TOKEN)), "github.com");
    assert_contains(&resolve(&issue, None).to_lowercase(), "token");
    assert_eq!(project.world.proxy.asked(), [""; 0]);
    assert_contains(&resolve(&issue, Some("another-made-up-token")), "Bad credentials");
    assert_contains(&resolve(&format!("{issue}0"), Some(TOKEN)), "Not Found");
}

fn review_issue(project: &Project, body: &str) -> Run {
    project.world.agent.once("reviewer", Turn::answer(json!({"body": body})));
    start_review(project, "issue-review", ISSUE, issue_context())
}

fn resume(project: &Project, run: &Run, body: &str) -> Run {
    project.world.agent.once("reviewer", Turn::answer(json!({"body": body})));
    project.resume(run)
}

/// The agent that writes the review runs `command` first.
fn review_pull(project: &Project, pull: &Pull, command: &str) -> Run {
    let answer = json!({"output": {"body": REVIEW}, "signals": {}, "diagnostic": null});
    project.world.agent.once("code_checker", Turn::answer(answer).after_running(command));
    start_review(project, "pr-review", pull.number, pull_context(project, pull))
}

/// On github.com the server looks the context up. Elsewhere it comes with the submission.
fn start_review(project: &Project, template: &str, number: u64, context: Value) -> Run {
    let (mut job, url) = (project.world.job().template(template), project.site.url_of(number));
    if project.site == Site::GitHub {
        return project.through_client(job).task_from(&url).start();
    }
    if let Some(head) = context["reviewScope"]["headRevision"].as_str() {
        job = job.flag("--revision", head);
    }
    project.submit(job.input(json!({"url": url, "context": context})), json!({"kind": "comment_delivery"}))
}

fn open_pull(project: &Project) -> Pull {
    project.push_to("greeting", "greeting.txt", "hello\n");
    project.forge.model().open("greeting", "main", "Greet", &format!("Closes #{ISSUE}"))
}

fn issue_context() -> Value {
    json!({"title": ISSUE_TITLE, "body": ISSUE_BODY, "reviewScope": {}})
}

fn pull_context(project: &Project, pull: &Pull) -> Value {
    json!({
        "title": pull.title, "body": pull.body,
        "linkedIssues": [{"url": project.site.url_of(ISSUE), "title": ISSUE_TITLE, "body": ISSUE_BODY}],
        "reviewScope": {
            "baseRepository": REPOSITORY, "baseBranch": "main",
            "baseRevision": project.forge.model().tip("main"),
            "headRepository": REPOSITORY, "headBranch": pull.branch, "headRevision": pull.head,
        },
    })
}

/// The one comment made with the token.
#[track_caller]
fn only_comment(project: &Project, number: u64) -> Comment {
    let mut comments = project.forge.model().comments_on(number);
    comments.retain(|comment| comment.author == TOKEN_OWNER);
    assert_eq!(comments.len(), 1, "{comments:#?}");
    comments.remove(0)
}
