//! Hostile text, other sites, and the ways by which a browser reaches the server.

use axum::response::{Html, IntoResponse};

use testkit::browser::Browser;
use testkit::prompt::review;
use testkit::proxy::Tunnel;
use testkit::service::{LOOPBACK, Service};
use testkit::tls::Authority;
use testkit::{Gate, Turn, World, assert_contains, json, quoted};

const MARKUP: &str = r#"</title></textarea>"'><img src=x class=planted><script>alert(1)</script>"#;

#[test]
fn hostile_text_stays_text_on_every_page() {
    let world = World::with_agent(|call| match call.input().is_some_and(|input| input.get("phase").is_some()) {
        true => Turn::agree().after_running(format!("echo {} | tee '<img class=planted>'", quoted(MARKUP))),
        false => Turn::answer(review("rejected", MARKUP)),
    });
    let job = world.job().template("software-change --delivery none").flag("--title", MARKUP);
    let job = job.input(json!({"task": MARKUP})).runtime(json!({"model": MARKUP})).variable("NOTE", MARKUP);
    let run = job.startup(r#"echo "$NOTE""#).run();
    let browser = world.browser();

    let tabs = ["", "/log", "/changes", "/checkpoints", "/submission", "/executions/2"].map(|tab| run.page(tab));
    let search: String = url::form_urlencoded::byte_serialize(MARKUP.as_bytes()).collect();
    let others = [
        format!("/ui/?q={search}"),
        run.page(&format!("/log?q={search}")),
        format!("/ui/profiles/-/new?run={}", run.id),
    ];
    for page in tabs.iter().chain(&others) {
        browser.open(page).wait_until("!$('[aria-busy=true]')");
        assert_contains(&browser.text("main"), MARKUP);
        assert!(!browser.has(".planted, script:not([src])"), "on {page}");
    }
}

#[test]
fn the_content_policy_stops_markup_that_got_in_all_the_same() {
    let world = World::start();
    let browser = world.browser();
    browser.open("/ui/");

    let attempt = |script: &str| browser.eval(&format!("(async () => {script})().then(() => 'done', () => 'refused')"));

    assert_eq!(attempt("document.body.innerHTML = '<b>'"), "refused");
    browser.expect_errors("TrustedHTML");
    assert_eq!(attempt(&format!("fetch('https://{}', {{mode: 'no-cors'}})", world.git.address())), "refused");
    assert_eq!(browser.eval("($('main').setAttribute('style', 'display: none'), $('main').checkVisibility())"), true);
    browser.expect_errors("Content Security Policy");
}

#[test]
fn another_site_may_link_to_a_run_but_not_read_frame_or_act_on_it() {
    let world = World::for_trail().start();
    let (run, _gate) = world.held_run();
    let page = world.server.origin() + &run.page("");
    let stop = format!("{}/api/runs/{}/stop", world.server.origin(), run.id);
    let html = format!(
        r#"<link rel=icon href=data:,><a href="{page}">Run</a>
        <form method=post enctype=text/plain action="{page}/delete"><button>Delete</button></form>"#
    );
    let other = Service::http(LOOPBACK, move |_| Html(html.clone()).into_response());
    let browser = Browser::at(&format!("http://other.test:{}", other.address.port()));

    let posting = format!("fetch('{stop}', {{method: 'POST', mode: 'no-cors', body: '{{}}'}}).catch(() => {{}})");
    browser.open("/").eval(&posting);
    let socket = format!("new WebSocket('ws://{}{}')", world.server.address, run.page("/log/socket"));
    let opening = format!(
        "new Promise((tell) => Object.assign({socket}, {{onopen: () => tell(true), onerror: () => tell(false)}}))"
    );
    assert_eq!(browser.eval(&opening), false);
    browser.click("button");
    browser.wait_for("h1", "Not at this address");
    browser.open("/").click("a");
    browser.wait_for("#state", "Running");

    assert_eq!(run.phase(), "running");
    let embedded = world.api().get(&run.page("")).header("Sec-Fetch-Site", "cross-site");
    embedded.header("Sec-Fetch-Dest", "iframe").send().refused_with(403, "origin_rejected");
    for action in [
        format!("/api/runs/{}/stop", run.id),
        run.page("/discard"),
        run.page("/delete"),
        "/ui/profiles/-/save".to_owned(),
    ] {
        let request = world.api().post(&action, "{}");
        request.clone().header("Origin", "https://other.test").send().refused_with(403, "origin_rejected");
        request.header("Content-Type", "text/plain").send().refused_with(415, "json_required");
    }
    browser.expect_errors(&world.server.address.to_string());
}

#[test]
fn it_works_behind_a_tls_proxy() {
    let proxy = Tunnel::with_tls(&Authority::create(), LOOPBACK);
    let origin = format!("https://target.test:{}", proxy.address().port());
    let (world, gate) = (World::with().flag("--public-origin", &origin).start(), Gate::closed());
    proxy.forward_to(world.server.address);
    let browser = Browser::at(&origin);
    assert_contains(&browser.open("/ui/").text("#welcome"), &format!("--url {origin} "));

    world.job().startup(format!("{gate}; echo through; sleep 999")).start();
    browser.click(".runs .title a");
    browser.click(".tabs [href$=log]");
    browser.wait_for(".log-state", "Following");
    gate.open();
    browser.wait_for(".log", "through");
    browser.click("#ask-stop");
    browser.click("#stop .danger");

    browser.wait_for("#state", "Stopped");
}

#[test]
fn a_wrong_host_gets_a_page_that_names_the_right_address_and_the_setting() {
    let (plain, public) = (World::start(), World::with().flag("--public-origin", "https://target.test").start());
    let browser = plain.browser();

    for (world, right) in [(&plain, plain.server.origin()), (&public, "https://target.test".to_owned())] {
        browser.open(&format!("http://wrong.test:{}/ui/", world.server.address.port()));
        assert_contains(&browser.text("main"), &right);
        assert_contains(&browser.text("main"), "--public-origin");
        browser.expect_errors("403");
    }
}
