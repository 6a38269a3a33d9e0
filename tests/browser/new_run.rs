//! From an empty server to a pull request, with two forms.

use testkit::forge::project::Project;
use testkit::forge::{Site, TOKEN};
use testkit::job::OPENAI_KEY;
use testkit::{assert_contains, json};

const TASK: &str = "Greet <b>everyone</b>\n\nKindly.";

#[test]
fn an_empty_server_asks_for_an_agent_and_then_for_a_task_and_a_token() {
    let project = Project::on(Site::GitHub);
    let browser = project.world.browser();
    let value_of = |name: &str| browser.eval(&format!("$('[name=\"{name}\"]').value"));

    browser.open("/").fill("[name=model]", "worker");
    browser.click("#agent button");
    browser.wait_for("#agent [role=alert]", "OPENAI_API_KEY");
    browser.paste("[name='fields/OPENAI_API_KEY']", &format!(" {OPENAI_KEY}\n"));
    browser.click("#agent button");
    browser.wait_for("h1", "New run");

    browser.wait_until("$('#description').textContent != ''");
    browser.paste("[name=task]", TASK);
    browser.paste("[name=repository]", " https://github.com/acme/app/ ");
    browser.click("[name=workflow] [value=quick]");
    browser.click("#new-run > button");
    browser.wait_for("[role=alert]", "needs a token for https://github.com");
    assert_eq!([value_of("task"), value_of("token/kind")], [TASK, "github"]);
    browser.check_layout("new-run");
    browser.paste("[name='token/value']", "mistyped-token");
    browser.click("#new-run > button");
    browser.wait_for("[role=alert]", "cannot be read with the connection github");
    browser.paste("[name='token/value']", TOKEN);
    browser.click("#new-run > button");

    browser.wait_for("h1", "Greet <b>everyone</b>");
    project.forge.wait_for_pull("a pull request", |_| true);
    browser.expect_errors("400");

    browser.open("/ui/").click("a[href='/ui/new']");
    browser.wait_until("$('[name=workflow]')?.value == 'quick'");
    assert_contains(value_of("repository").as_str().unwrap(), "acme/app");
    browser.paste("[name=task]", "https://github.com/acme/other/issues/1");
    assert_eq!(value_of("repository"), json!(""));
    browser.open("/ui/agent").check_layout("agent");
    assert_eq!(value_of("model"), "worker");
}
