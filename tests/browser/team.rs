//! Team mode in a real browser.

use testkit::client::Client;
use testkit::job::OPENAI_KEY;
use testkit::team::{ADMIN, set_profile};
use testkit::{Turn, World, assert_contains, assert_lacks, json};

#[test]
fn the_client_is_logged_in_from_a_browser_that_first_signs_in() {
    let world = World::hosted();
    let (client, password) =
        (Client::hosted(&world.server.origin(), &world.authority, None), world.server.password_of(ADMIN));
    assert!(!client.call(&["list"]).status.success());
    let ((mut login, address), browser) = (client.begin_login(), world.browser());

    browser.open(&address).sign_in(ADMIN, "not the password");
    browser.wait_for("[role=alert]", "wrong");
    browser.expect_errors("403");
    browser.check_layout("sign-in");
    browser.sign_in(ADMIN, &password);
    browser.wait_for("h1", "Log the client in");
    browser.check_layout("activate");
    browser.click("[value=approve]");

    login.finish().succeeded();
    browser.wait_for("#news", "logged in");
    world.trail().by(&client).run().succeeded();
    assert_eq!(browser.eval("document.cookie"), "");
    let (mut refused, address) = client.begin_login();
    browser.open(&address).click("[value=refuse]");
    assert_contains(&refused.finish().error_output(), "denied");
    browser.open("/ui/sign-in?next=https://other.test/");
    assert_eq!(browser.eval("$('form').dataset.next"), "/ui/");
    browser.open("/ui/account").click("#sign-out button");
    browser.wait_for("h1", "Sign in");
    assert_contains(&browser.open("/ui/status").address(), "/ui/sign-in");
}

#[test]
fn an_admin_sets_a_team_up_and_the_audit_trail_tells_of_it() {
    let world = World::for_trail().noting_keys().hosted().start();
    let browser = world.browser_of(ADMIN);
    let secret_after = |news: &str| {
        browser.wait_for("#news", news);
        browser.text("#news pre")
    };

    browser.open("/ui/users").fill("#new [name=name]", "Bob");
    browser.click("#new button");
    assert_eq!(world.sign_in("bob", &secret_after("password")).send().status, 200);
    browser.click("#user-bob [data-opens^=disable]");
    browser.click("dialog[open] button:not([data-closes])");
    browser.wait_for("#user-bob .badge", "Disabled");
    browser.check_layout("users");

    browser.open("/ui/connections").fill("#new [name=key]", "openai");
    browser.fill("[name=name1]", "OPENAI_API_KEY");
    browser.paste("[name=value1]", &format!(" {OPENAI_KEY}\n"));
    browser.click("#new button");
    browser.wait_for("#connections", "OPENAI_API_KEY");
    assert_lacks(browser.eval("document.body.outerHTML + $('[name=value1]').value").as_str().unwrap(), OPENAI_KEY);
    browser.check_layout("connections");

    browser.open("/ui/environments").fill("#new [name=repository]", &world.repository.url);
    browser.paste("#new textarea", r#"{"startup": "echo '<b>hello</b>'"}"#);
    browser.click("#new button");
    browser.wait_for("#environments", "<b>hello</b>");
    browser.check_layout("environments");

    browser.open("/ui/keys").fill("#new [name=name]", "<i>nightly</i>");
    browser.click("#new button");
    let nightly = world.with_key(&secret_after("Copy the key"));
    let run = world.trail().by(&nightly).without_secrets().run().succeeded();
    assert_eq!(world.last_key(), OPENAI_KEY);
    browser.wait_for("#delegations h2", "<i>nightly</i>");
    browser.check_layout("keys");
    browser.click("#delegations [data-opens^=revoke]");
    browser.click("dialog[open] button:not([data-closes])");
    browser.wait_for("#delegations .badge", "Revoked");
    assert_contains(&nightly.refusal_of("list"), "revoked");

    browser.open(&run.page("")).wait_for(".facts", "ada (key <i>nightly</i>)");
    let trail = browser.open("/ui/audit").texts("#audit tbody tr").join("\n");
    let submitted = format!("ada (key <i>nightly</i>) submitted the run {}", run.id);
    for deed in [
        "ada added the member bob",
        "ada disabled bob",
        "ada set the connection user:openai",
        "ada revoked the key",
        &submitted,
    ] {
        assert_contains(&trail, deed);
    }
    browser.check_layout("audit");

    let old = world.server.password_of(ADMIN);
    browser.open("/ui/account").sign_in(ADMIN, &old);
    browser.fill("[name=old]", &old);
    browser.check_layout("account");
    browser.fill("[name=new]", "a long pass phrase");
    browser.click("#password button");
    browser.wait_for("h1", "Sign in");
    assert_eq!([&*old, "a long pass phrase"].map(|it| world.sign_in(ADMIN, it).send().status), [403, 200]);
}

#[test]
fn a_run_is_started_from_the_clients_profile_and_resumed_from_its_page() {
    let world = World::with().hosted().start();
    world.client.store_openai_key("org");
    set_profile(&world.client, "quick", "scripted", &[]).succeeded();
    world.agent.once("scripted", Turn::hang().after_running("echo at work"));
    let browser = world.browser_of(ADMIN);

    browser.open("/ui/profiles").click("main a[href$=quick]");
    for (field, text) in
        [("title", "From the page"), ("repository", &world.repository.url), ("revision", &world.repository.head())]
    {
        browser.fill(&format!("#start [name={field}]"), text);
    }
    browser.paste("#start [name=input]", &json!({"task": "Say hello"}).to_string());
    browser.check_layout("team-profile");
    browser.click("#start button");

    browser.wait_for("h1", "From the page");
    let run = world.client.run_with_id(browser.address().rsplit('/').next().unwrap());
    run.wait_for_log("at work");
    run.force_stop();
    browser.wait_for("#state", "Stopped");
    browser.check_layout("team-run");
    browser.click("#resume button");
    browser.wait_for("#state", "Succeeded");
    assert_eq!(world.client.list().len(), 2);

    browser.open("/ui/profiles/user:quick/edit").fill("[name=name]", "copy");
    browser.click("button.primary");
    browser.wait_for("h1", "copy");
    assert_eq!(world.client.ask("profile show copy")["name"], "copy");
}

#[test]
fn a_members_pages_offer_nothing_more_and_close_when_they_are_shut_out() {
    let world = World::hosted();
    let (run, _gate) = world.held_run();
    world.server.key_of("bob");
    let browser = world.browser_of("bob");

    assert_eq!(
        browser.open("/ui/account").texts(".tabs a"),
        ["Account", "Keys", "Connections", "Agent", "Projects", "Triggers", "Caches", "Environments"]
    );
    browser.open(&run.page("")).wait_for(".facts", ADMIN);
    assert!(!browser.has("[data-opens]"));

    world.server.maintain(&["user", "disable", "bob"]).succeeded();
    browser.wait_for("h1", "Sign in");
    browser.allow_errors("");
}
