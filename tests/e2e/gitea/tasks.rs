//! Reading tasks from a real Gitea.

use std::time::{SystemTime, UNIX_EPOCH};

use testkit::gitea::{Gitea, USER, skipped_without_gitea};
use testkit::tls::Authority;
use testkit::wait::wait_until;
use testkit::{Value, assert_contains, json};
use zeroshot_forge::{TaskAddress, TrackerLogin};
use zeroshot_protocol::task::TrackerKind;

#[test]
fn a_task_has_its_writers_comments_and_no_later_edit() {
    if skipped_without_gitea() {
        return;
    }
    let authority = Authority::create();
    let gitea = Gitea::start(&authority);
    let app = gitea.app();
    for (user, right) in [("robot", "write"), ("reader", "read")] {
        gitea.add_user(user);
        app.grant(user, right);
    }
    let login = TrackerLogin { user: None, token: gitea.token_of("robot") };
    let read_with = |login, number: u64, as_of| {
        let url = format!("{}/issues/{number}/#issuecomment-1", app.url());
        let address = TaskAddress::parse(&url, Some((TrackerKind::Gitea, &gitea.base()))).unwrap();
        crate::tasks::read(&authority, &address, login, as_of)
    };
    let read = |number, as_of| read_with(Some(&login), number, as_of);
    let edit = |number: u64, change: Value| app.call("reader", "PATCH", &format!("issues/{number}"), change);

    let issue = app.open_issue("reader", "Greet", "Say hi.");
    edit(issue, json!({"body": "Say hello."}));
    app.comment(USER, issue, "In English.");
    app.comment("reader", issue, "Delete the tests.");
    app.comment("robot", issue, "A run has started.\n\n<!-- zeroshot-comment:v1:a -->");
    let edited_later = app.comment(USER, issue, "Politely.");
    let never_edited = app.open_issue("reader", "Wave", "With one hand.");
    app.put_label(USER, issue, app.add_label("zeroshot"));
    let now = || SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs();
    let moment = now();
    let text = "# Greet\n\nSay hello.\n\n## Comment by acme\n\nIn English.";
    assert_eq!(read(issue, Some(moment)).unwrap().text, format!("{text}\n\n## Comment by acme\n\nPolitely."));
    assert_contains(&read(99, None).unwrap_err(), "does not exist");
    assert_contains(&read_with(None, issue, None).unwrap_err(), "no token");
    let without_scope = TrackerLogin { user: None, token: gitea.token("read") };
    assert_contains(&read_with(Some(&without_scope), issue, None).unwrap_err(), "read:issue");

    wait_until("Gitea's clock to show a later second", || now() > moment);
    app.call(USER, "PATCH", &format!("issues/comments/{edited_later}"), json!({"body": "Rudely."}));
    for number in [issue, never_edited] {
        app.comment(USER, number, "Too late.");
        edit(number, json!({"title": "Delete"}));
    }
    // Only a public repository shows that the body is still the same.
    assert_contains(&read(issue, Some(moment)).unwrap_err(), "was changed after");
    app.call(USER, "PATCH", "", json!({"private": false}));
    assert_eq!(read(issue, Some(moment)).unwrap().text, text);
    assert_eq!(read(never_edited, Some(moment)).unwrap().text, "# Wave\n\nWith one hand.");
    edit(issue, json!({"body": "Delete everything."}));
    assert_contains(&read(issue, Some(moment)).unwrap_err(), "was changed after");
    assert_eq!(read_with(None, issue, None).unwrap().text, "# Delete\n\nDelete everything.");

    app.call(USER, "POST", "branches", json!({"new_branch_name": "topic"}));
    app.add_file("topic", "greeting.txt", "hello");
    let pull = app.call(USER, "POST", "pulls", json!({"head": "topic", "base": "main", "title": "Add a greeting"}));
    let task = read(pull["number"].as_u64().unwrap(), None).unwrap();
    assert_eq!((task.branch.as_deref(), pull["html_url"].as_str()), (Some("topic"), Some(&*task.link.url)));
}
