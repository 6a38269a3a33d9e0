//! Every page, with a team's day of work on it, in both themes and on a phone.
//!
//! `ZEROSHOT_TEST_SCREENSHOTS` names a folder in which to keep pictures of them.

use testkit::forge::model::Ci;
use testkit::forge::project::{Project, acceptance};
use testkit::forge::{REPOSITORY, Site};
use testkit::job::Job;
use testkit::prompt::review;
use testkit::{Gate, Turn, json};

const SOURCE: &str = r#"import time

import requests

TIMEOUT = 5


def deliver(hook, event):
    """Sends one event to a subscriber."""
    response = requests.post(hook.url, json=event, timeout=TIMEOUT)
    response.raise_for_status()
    return response.status_code
"#;

const WORK: &str = r#"
sed -i 's/^TIMEOUT = 5/TIMEOUT = 10\nTRIES = 4/; /response/d' app/webhooks.py
cat >>app/webhooks.py <<'END'
    for attempt in range(TRIES):
        response = requests.post(hook.url, json=event, timeout=TIMEOUT)
        if response.status_code < 500:
            break
        time.sleep(2**attempt)
    response.raise_for_status()
    return response.status_code
END
printf 'def test_retries(server):\n    server.fail(times=2)\n    assert deliver(server.hook, {}) == 200\n' >test_webhooks.py
"#;

const STARTUP: &str = r#"
echo 'Resolved 41 packages in 212ms'
for n in 10 40 70 100; do printf '\r\e[36mDownloading\e[0m %3d%%' $n; done; echo
printf ' \e[32m+\e[0m %s\n' requests==2.32.3 pytest==8.3.4 urllib3==2.3.0
"#;

const BROKEN_STARTUP: &str = r#"
printf '\e[1mnpm\e[0m \e[33mwarn\e[0m deprecated inflight@1.0.6: this module is not supported\n'
printf '\e[1mnpm\e[0m \e[31merror\e[0m %s\n' 'code EUSAGE' 'package.json and package-lock.json are not in sync' \
  'Missing: zod@3.24.1 from lock file'
exit 1
"#;

const COMPLAINT: &str = "deliver() sleeps after its last try too, so a dead subscriber holds a worker for 8 seconds \
    longer than it needs to.\n\nConnection errors are not retried at all, and they are the common case.";

const TESTS: &str = r"sleep 1; printf '%s\n' 'test_webhooks.py ....' $'\e[32m4 passed\e[0m in 0.31s'";

#[test]
fn every_page_fits_the_screen_and_has_no_error() {
    let project = Project::on(Site::GitHub);
    let (world, gate) = (&project.world, Gate::closed());
    let browser = world.browser();
    let visit = |name: &str, address: &str| browser.open(address).check_layout(name);
    visit("welcome", "/ui/");

    world.repository.commit(&[("app/webhooks.py", SOURCE)]);
    let job = |title: &str, template: &str| -> Job {
        let job = world.job().template(template).flag("--title", title).flag("--repository", REPOSITORY);
        project.through_client(job.input(json!({"task": format!("{title}.\n\nAdd tests, and keep the API as it is.")})))
    };
    let failed = job("Upgrade the dashboard's form validation", "single-worker").startup(BROKEN_STARTUP).run();
    // The project's acceptance reviewer writes a pull request's text, which this graph has no place for.
    let first = job("Move sessions to the new store", "software-change --delivery none").run();
    world.agent.once("acceptance", Turn::agree());
    project.resume(&first).wait().succeeded();
    world.agent.once("worker", Turn::hang().after_running("echo 'Reading 214 files'"));
    let stopped = job("Rename the billing module", "single-worker").start();
    stopped.wait_for_log("Reading");
    stopped.force_stop();

    project.forge.model().ci = Ci::Finished;
    world.agent.once("worker", Turn::agree().after_running(format!("{WORK}{TESTS}")));
    world.agent.once("code", Turn::answer(review("rejected", COMPLAINT)).after_running(format!("sleep 1; {gate}")));
    let change = job("Retry webhook deliveries with backoff", "software-change").startup(STARTUP).start();
    gate.wait_for_arrivals(1);
    let second_round = Gate::closed();
    world.agent.once("worker", Turn::agree().after_running(TESTS));
    world.agent.once("code", Turn::answer(review("accepted", "Both are mended.")).after_running(&second_round));
    world.agent.once("acceptance", acceptance("Retry webhook deliveries", "With backoff.").after_running("sleep 1"));
    gate.open();
    second_round.wait_for_arrivals(1);
    let page = change.page("");
    visit("runs", "/ui/");
    visit("run-live", &page);
    visit("status", "/ui/status");
    second_round.open();
    change.wait().succeeded();

    visit("run", &page);
    assert_eq!(browser.eval("$('#delivered a').href"), Site::GitHub.url_of(project.forge.only_pull().number));
    for tab in ["log", "changes", "submission", "executions/3"] {
        visit(tab.split('/').next().unwrap(), &format!("{page}/{tab}"));
    }
    visit("run-failed", &failed.page(""));
    visit("run-resumed", &first.page(""));
    visit("checkpoints", &stopped.page("/checkpoints"));
    visit("profile-editor", &format!("/ui/profiles/-/new?run={}", change.id));
    browser.fill("[name=name]", "reviewed-change");
    browser.click("button.primary");
    browser.wait_for("h1", "reviewed-change");
    visit("profile", "/ui/profiles/reviewed-change");
    visit("profiles", "/ui/profiles");
    visit("missing", "/ui/runs/none");
    browser.expect_errors("404");
}
