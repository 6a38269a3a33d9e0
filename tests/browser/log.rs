//! The log viewer.

use testkit::browser::{Browser, END, HOME};
use testkit::download::Download;
use testkit::proxy::Tunnel;
use testkit::{Gate, Turn, World, assert_contains, assert_lacks, json};

const IS_AT_REST: &str = "$('.log').ariaBusy == 'false'";

fn lines(browser: &Browser) -> Vec<String> {
    browser.texts(".log samp")
}

fn wait_for_lines(browser: &Browser, wanted: &[&str]) {
    let shown = "$$('.log samp').map((line) => line.textContent)";
    browser.wait_until(&format!("{IS_AT_REST} && JSON.stringify({shown}) == JSON.stringify({})", json!(wanted)));
}

/// The first and the last of the numbers that the viewer holds, which must have no gap and no repeat.
#[track_caller]
fn unbroken_numbers(browser: &Browser) -> (u64, u64) {
    let numbers: Vec<u64> = lines(browser).iter().filter_map(|line| line.parse().ok()).collect();
    assert!(numbers.windows(2).all(|pair| pair[0] + 1 == pair[1]), "{numbers:?}");
    assert!(numbers.len() <= 1200, "the page holds {} lines", numbers.len());
    (numbers[0], numbers[numbers.len() - 1])
}

fn downloaded(browser: &Browser) -> String {
    Download::of(browser.eval("$('[data-download]').href").as_str().unwrap()).succeeded().text()
}

fn is_on_screen(browser: &Browser, selector: &str) -> bool {
    let [line, pane] = [selector, ".log"].map(|selector| format!("$({selector:?}).getBoundingClientRect()"));
    browser.eval(&format!("{line}.top >= {pane}.top && {line}.bottom <= {pane}.bottom + 1")) == true
}

#[test]
fn half_a_million_lines_are_followed_scrolled_searched_and_linked_to() {
    let (world, [start, end]) = (World::start(), [(); 2].map(|()| Gate::closed()));
    let run = world.job().startup(format!("echo ready; {start}; seq 500000; {end}")).start();
    let browser = world.browser();
    browser.open(&run.page("/log")).wait_for(".log", "ready");

    start.open();
    browser.wait_for(".line:last-child samp", "500000");
    assert_eq!(unbroken_numbers(&browser).1, 500_000);
    assert!(is_on_screen(&browser, ".line:last-child"));

    while unbroken_numbers(&browser).0 > 497_000 {
        let top = browser.eval("($('.log').scrollTop = 0, $('.line').dataset.number)");
        browser.wait_until(&format!("$('.line').dataset.number != {top} && {IS_AT_REST}"));
        assert!(is_on_screen(&browser, &format!("[data-number='{}']", top.as_str().unwrap())), "the view has jumped");
    }
    browser.type_into(".log", HOME);
    browser.wait_for(".log", "ready");
    while unbroken_numbers(&browser).1 < 2000 {
        let last = browser.eval("($('.log').scrollTop = 1e9, $('.line:last-child').dataset.number)");
        browser.wait_until(&format!("$('.line:last-child').dataset.number != {last}"));
    }

    browser.type_into("[name=q]", "12345");
    wait_for_lines(
        &browser,
        &[
            "12345", "112345", "123450", "123451", "123452", "123453", "123454", "123455", "123456", "123457",
            "123458", "123459", "212345", "312345", "412345",
        ],
    );
    assert_eq!(browser.texts(".line:last-child mark"), ["12345"]);
    browser.click(".line:nth-child(2) a");
    browser.wait_until(&format!("$('.chosen samp').textContent == 112345 && {IS_AT_REST}"));
    assert!(is_on_screen(&browser, ".chosen"));
    let (first, last) = unbroken_numbers(&browser);
    assert!(first < 112_300 && last > 112_400);

    browser.type_into(".log", END);
    end.open();
    browser.wait_for(".log-state", "ends here");
    let file = downloaded(&browser);
    let numbers = file.lines().filter_map(|line| line.split_once("[startup] ")?.1.parse::<u64>().ok());
    assert!(numbers.eq(1..=500_000));
}

#[test]
fn a_dropped_socket_leaves_no_gap() {
    let (world, tunnel, gates) = (World::start(), Tunnel::plain(), [(); 3].map(|()| Gate::closed()));
    let [first, second, third] = &gates;
    let run = world.job().startup(format!("seq 20; {first}; seq 21 100; {second}; seq 101 900; {third}")).start();
    tunnel.forward_to(world.server.address);
    let browser = Browser::at(&tunnel.origin());
    browser.open(&run.page("/log?source=@startup")).wait_for(".line:last-child samp", "20");

    for (gate, next, last) in [(first, second, 100), (second, third, 900)] {
        browser.wait_for(".log-state", "Following");
        tunnel.cut();
        browser.wait_for("#connection", "Reconnecting");
        gate.open();
        next.wait_for_arrivals(1);
        tunnel.forward_to(world.server.address);
        browser.wait_for(".line:last-child samp", &last.to_string());
        assert_eq!(unbroken_numbers(&browser).1, last);
        browser.wait_until("$('#connection').textContent == ''");
    }

    browser.wait_until("($('.log').scrollTop = 0, $('.line samp').textContent == 1)");
    assert_eq!(unbroken_numbers(&browser), (1, 900));
    browser.allow_errors(&tunnel.address().to_string());
}

#[test]
fn a_reader_who_has_scrolled_up_is_left_in_peace() {
    let (world, gate) = (World::start(), Gate::closed());
    let run = world.job().startup(format!("seq 200; {gate}; seq 201 5000")).start();
    let browser = world.browser();
    browser.open(&run.page("/log?source=@startup")).wait_for(".line:last-child samp", "200");
    browser.eval("$('.log').scrollTop = 100");
    browser.wait_for(".log-state", "More follows");

    gate.open();
    browser.wait_for("#state", "Succeeded");

    assert_eq!((browser.eval("$('.log').scrollTop"), unbroken_numbers(&browser).0), (json!(100), 1));
    browser.click("[data-goes=end]");
    browser.wait_for(".line:last-child samp", "5000");
}

#[test]
fn colours_are_shown_and_a_progress_bar_is_one_line() {
    let (world, [bar, dots]) = (World::start(), [(); 2].map(|()| Gate::closed()));
    let script = format!(
        r"printf '\e[31mred\nstill\e[0m plain\n'; printf '\r\e[32m%d\e[0m%%' $(seq 10000); {bar}
        printf '\rdone\e[K\nwait.'; {dots}; echo '.. <b>ok</b>'"
    );
    let run = world.job().startup(script).start();
    let browser = world.browser();

    wait_for_lines(browser.open(&run.page("/log?source=@startup")), &["red", "still plain", "10000%"]);
    assert_eq!(browser.texts(".fg1"), ["red", "still"]);
    assert_eq!(browser.eval("getComputedStyle($('.fg1')).color == getComputedStyle($('samp')).color"), false);
    bar.open();
    wait_for_lines(&browser, &["red", "still plain", "done", "wait."]);
    dots.open();

    let in_the_end = ["red", "still plain", "done", "wait... <b>ok</b>"];
    wait_for_lines(&browser, &in_the_end);
    wait_for_lines(browser.open(&browser.address()), &in_the_end);
    browser.click("[data-goes=start]");
    wait_for_lines(&browser, &in_the_end);
}

#[test]
fn a_hooks_colour_lasts_wherever_the_page_starts_reading() {
    let (world, [first, second]) = (World::start(), [(); 2].map(|()| Gate::closed()));
    let script = format!(r"printf '\e[31mred\n'; {first}; echo later; {second}; seq 350; printf '\e[0m1%%\r2%%\n'");
    let run = world.job().setup(r"printf '\e[44mleft on\n'").startup(script).start();
    let browser = world.browser();
    browser.open(&run.page("/log")).wait_for(".log .fg1", "red");

    first.open();
    browser.wait_for(".log", "later");
    assert_eq!(browser.texts(".fg1"), ["red", "later"]);
    assert_eq!(browser.texts(".bg4"), ["left on"]);
    second.open();
    run.wait().succeeded();

    browser.open(&run.page("/log?source=@startup")).wait_for(".line:last-child samp", "2%");
    browser.wait_until(&format!("{IS_AT_REST} && $$('.line').length >= 300"));
    assert_eq!(browser.texts(".log samp:not(:has(.fg1))"), ["2%"]);
}

#[test]
fn lines_are_filtered_by_node_and_level_also_in_the_download() {
    let world = World::start();
    world.agent.once("code", Turn::text("Not JSON").after_running(r"printf 'hid''den\rfrom the code\nmore'"));
    let run = world.job().template("software-change --delivery none").plan(json!({})).startup("echo hook").run();
    let browser = world.browser();
    browser.open(&run.page("/log")).wait_for(".log", "hook");

    browser.type_into("[name=source]", "code");
    browser.wait_until("$$('.line b').every((source) => source.textContent == 'code')");
    assert_contains(&browser.text(".log"), "exit=0\nfrom the code");
    assert_contains(&downloaded(&browser), "\n    hidden\n    from the code\n    more\n");
    browser.type_into("[name=level]", "Warnings");
    browser.wait_until("$$('.line').length == 1");

    assert_eq!(browser.address(), run.page("/log?source=code&level=warn"));
    assert_contains(&lines(&browser)[0], "correction");
    let file = downloaded(&browser);
    assert_contains(&file, "warn  [code] Asking");
    assert_lacks(&file, "hook");
}

#[test]
fn text_can_be_selected_in_a_log_that_is_being_followed() {
    let world = World::start();
    let run = world.job().startup("seq 100; for n in $(seq 101 9999); do echo $n; sleep 0.05; done").start();
    let browser = world.browser();
    browser.open(&run.page("/log")).wait_for(".log-state", "Following");
    browser.wait_for(".line samp", "110");
    let mouse = |kind: &str, y: u32| {
        let event = json!({"type": kind, "x": 600, "y": y, "button": "left", "buttons": 1, "clickCount": 1});
        browser.devtools("Input.dispatchMouseEvent", event);
    };

    mouse("mousePressed", 400);
    let (top, count) = (browser.eval("$('.log').scrollTop"), lines(&browser).len());
    browser.wait_until(&format!("$$('.line').length > {count}"));
    mouse("mouseMoved", 460);
    mouse("mouseReleased", 460);

    browser.wait_for(".log-state", "More follows");
    assert_eq!(browser.eval("[$('.log').scrollTop, getSelection().isCollapsed]"), json!([top, false]));
}
