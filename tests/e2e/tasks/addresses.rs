//! Addresses as people paste them. Nothing here makes a request.

use testkit::assert_contains;
use zeroshot_forge::TaskAddress;
use zeroshot_protocol::task::TrackerKind::{AzureDevOps, GitHub, GitLab, Gitea, Jira};

#[test]
fn the_public_trackers_need_no_connection() {
    let forms: [(&str, &[&str]); 7] = [
        (
            "https://github.com/acme/app/issues/7",
            &[
                " https://github.com/acme/app/issues/7/?a=b#issuecomment-1\r\n",
                "<https://www.GitHub.com/acme/app/issues/7>",
                "github.com/acme/app/issues/7",
                "https://github.com/orgs/acme/projects/1/views/1?pane=issue&itemId=3&issue=acme%7Capp%7C7",
            ],
        ),
        ("https://acme.ghe.com/acme/app/pull/7", &["https://acme.ghe.com/acme/app/pull/7/files"]),
        (
            "https://gitlab.com/a/b/c/-/issues/7",
            &[
                "https://gitlab.com/a/b/c/-/work_items/7#note_1",
                "https://gitlab.com/a/b/c/issues/7",
                "https://gitlab.com/groups/a/-/boards/1?show=eyJpaWQiOiI3IiwiZnVsbF9wYXRoIjoiYS9iL2MifQ%3D%3D",
            ],
        ),
        ("https://gitlab.com/a/b/-/merge_requests/7", &["https://gitlab.com/a/b/-/merge_requests/7/diffs"]),
        ("https://codeberg.org/acme/app/pulls/7", &["https://codeberg.org/acme/app/pulls/7/"]),
        (
            "https://acme.atlassian.net/browse/APP-7",
            &[
                "https://acme.atlassian.net/browse/app-7/?focusedCommentId=1",
                "https://acme.atlassian.net/jira/software/c/projects/APP/boards/1/backlog?selectedIssue=APP-7",
                "https://acme.atlassian.net/jira/servicedesk/projects/APP/queues/custom/1/APP-7",
            ],
        ),
        (
            "https://dev.azure.com/acme/_workitems/edit/7",
            &[
                "https://dev.azure.com/acme/Web App/_workitems/edit/7/",
                "https://dev.azure.com/acme/Web%20App/_boards/board/t/Team/Stories/?workitem=7",
                "https://acme.visualstudio.com/DefaultCollection/App/_workitems?id=7&_a=edit",
            ],
        ),
    ];
    for (url, pasted) in forms {
        for text in pasted.iter().chain([&url]) {
            assert_eq!(TaskAddress::parse(text, None).map(|address| address.link().url).as_deref(), Ok(url), "{text}");
        }
    }
}

#[test]
fn a_connection_tells_the_tracker_and_its_path() {
    for (tracker, known, page, base, key) in [
        (GitHub, "", "/acme/app/issues/7", "", "acme/app#7"),
        (Gitea, "/tea/", "/tea/acme/app/issues/7", "/tea", "acme/app#7"),
        (GitLab, "/lab", "/lab/a/b/-/merge_requests/7", "/lab", "a/b!7"),
        (Jira, "/jira", "/jira/projects/APP/issues/APP-7?filter=all", "/jira", "APP-7"),
        (Jira, "/jira", "/jira/secure/RapidBoard.jspa?rapidView=1&selectedIssue=APP-7", "/jira", "APP-7"),
        (AzureDevOps, "", "/tfs/Main/App/_workitems/edit/7", "/tfs/Main", "AB#7"),
        (AzureDevOps, "/devops/Main", "/devops/Main/App/_workitems/edit/7", "/devops/Main", "AB#7"),
    ] {
        let [known, page, base] = [known, page, base].map(|path| format!("https://work.test{path}"));
        let address = TaskAddress::parse(&page, Some((tracker, &known))).unwrap();
        assert_eq!((address.tracker, &*address.base, &*address.link().key), (tracker, &*base, key));
        assert_eq!(address.project().is_some(), tracker.forge().is_some());
    }
}

#[test]
fn a_wrong_address_is_refused_with_the_cause() {
    for (text, cause) in [
        ("APP-7", "whole address"),
        ("#7", "whole address"),
        ("", "not valid"),
        ("http://github.com/acme/app/issues/7", "https://"),
        ("https://me:made-up@github.com/acme/app/issues/7", "password"),
        ("https://github.com/acme/app/issues", "/issues/NUMBER"),
        ("https://github.com/acme/app/issues/0", "/issues/NUMBER"),
        ("https://gitlab.com/groups/acme/-/work_items/7", "/-/issues/NUMBER"),
        ("https://acme.atlassian.net/jira/software/projects/APP/boards/1", "/browse/"),
        ("https://dev.azure.com/acme/App/_git/app", "_workitems"),
        ("https://other.test/acme/app/-/issues/7", "add a connection"),
    ] {
        assert_contains(&TaskAddress::parse(text, Some((Gitea, "https://work.test"))).unwrap_err(), cause);
    }
}
