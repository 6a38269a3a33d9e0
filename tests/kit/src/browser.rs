//! Headless Chromium, driven through WebDriver.

use std::path::Path;
use std::process::Command;
use std::{env, fs, thread};

use base64::prelude::{BASE64_STANDARD, Engine};
use nix::libc::{AF_NETLINK, EAFNOSUPPORT, SYS_socket};
use seccompiler::SeccompCmpOp;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::api::Api;
use super::machine::{SYSTEM_PATH, public_folder};
use super::process::Running;
use super::server::reserve_port;
use super::service::LOOPBACK;
use super::syscalls::start_without;
use super::wait::{wait_timeout, wait_until, within};
use super::{abridged, assert_contains};

/// The key under which WebDriver gives an element's ID.
const ELEMENT: &str = "element-6066-11e4-a52e-4f735466cecf";
pub const ENTER: &str = "\u{e007}";
pub const TAB: &str = "\u{e004}";
pub const HOME: &str = "\u{e011}";
pub const END: &str = "\u{e010}";

/// When dropped, it fails the test if its console has an error that the test has not taken.
pub struct Browser {
    origin: String,
    driver: Api,
    session: String,
    _process: Running,
    _home: TempDir,
}

impl Browser {
    /// It resolves `*.test` to loopback, and no other name.
    pub fn at(origin: &str) -> Self {
        let (home, port) = (public_folder(), reserve_port(LOOPBACK));
        let address = port.local_addr().unwrap();
        let mut command = Command::new("chromedriver");
        command.env_clear().env("PATH", SYSTEM_PATH).env("HOME", home.path()).env("TMPDIR", home.path());
        let mut process = start_without_netlink(command.arg(format!("--port={}", address.port())));
        wait_until("chromedriver to listen", || {
            assert!(process.exit_status().is_none(), "chromedriver has ended: {}", process.stdout());
            process.stdout().contains("successfully")
        });
        let args = [
            "--headless",
            "--no-sandbox",
            "--disable-gpu",
            "--disable-dev-shm-usage",
            "--lang=en-US",
            "--window-size=1280,900",
            "--host-resolver-rules=MAP *.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        ];
        let capabilities = json!({
            "acceptInsecureCerts": true, "goog:chromeOptions": {"args": args}, "goog:loggingPrefs": {"browser": "ALL"},
        });
        let started = Api(address).post("/session", json!({"capabilities": {"alwaysMatch": capabilities}})).send();
        let Some(session) = started.body["value"]["sessionId"].as_str() else { panic!("no browser: {started:?}") };
        let (origin, session) = (origin.to_owned(), format!("/session/{session}"));
        Self { origin, driver: Api(address), session, _process: process, _home: home }
    }

    /// Takes a path at the origin, or a whole URL.
    #[track_caller]
    pub fn open(&self, address: &str) -> &Self {
        let origin = if address.starts_with('/') { self.origin.as_str() } else { "" };
        self.command("/url", json!({"url": format!("{origin}{address}")})).unwrap();
        self
    }

    /// The value of a JavaScript expression, in which `$` and `$$` select one element and all.
    #[track_caller]
    pub fn eval(&self, expression: &str) -> Value {
        self.try_eval(expression).unwrap()
    }

    fn try_eval(&self, expression: &str) -> Result<Value, String> {
        let script = format!(
            "const $ = (s) => document.querySelector(s), $$ = (s) => [...document.querySelectorAll(s)];
             return {expression}"
        );
        self.command("/execute/sync", json!({"script": script, "args": []}))
    }

    #[track_caller]
    pub fn wait_until(&self, condition: &str) {
        let is_met = || (self.try_eval(&format!("Boolean({condition})")) == Ok(json!(true))).then_some(());
        assert!(
            within(wait_timeout(), is_met).is_some(),
            "gave up waiting for {condition}:\n{}",
            abridged(&self.eval("document.body.innerText").to_string())
        );
    }

    /// Waits until an element that `selector` matches has `text` in it.
    #[track_caller]
    pub fn wait_for(&self, selector: &str, text: &str) {
        self.wait_until(&format!("$$({}).some((it) => it.textContent.includes({}))", json!(selector), json!(text)));
    }

    /// The text of each match, with its white space tidied.
    #[track_caller]
    pub fn texts(&self, selector: &str) -> Vec<String> {
        let tidy = r"(it) => it.textContent.replace(/\s+/g, ' ').trim()";
        serde_json::from_value(self.eval(&format!("$$({}).map({tidy})", json!(selector)))).unwrap()
    }

    /// The text of the first match, exactly.
    #[track_caller]
    pub fn text(&self, selector: &str) -> String {
        self.eval(&format!("$({}).textContent", json!(selector))).as_str().unwrap().to_owned()
    }

    #[track_caller]
    pub fn has(&self, selector: &str) -> bool {
        !self.texts(selector).is_empty()
    }

    /// The path and the query.
    pub fn address(&self) -> String {
        self.eval("location.pathname + location.search").as_str().unwrap().to_owned()
    }

    #[track_caller]
    pub fn click(&self, selector: &str) {
        self.act_on(selector, "click", json!({}));
    }

    #[track_caller]
    pub fn type_into(&self, selector: &str, keys: &str) {
        self.act_on(selector, "value", json!({"text": keys}));
    }

    /// Types over what is there.
    #[track_caller]
    pub fn fill(&self, selector: &str, text: &str) {
        self.type_into(selector, &format!("\u{e009}a\u{e000}\u{e003}{text}"));
    }

    /// Puts `text` in place of what is there, at once.
    #[track_caller]
    pub fn paste(&self, selector: &str, text: &str) {
        self.type_into(selector, "\u{e009}a");
        self.devtools("Input.insertText", json!({"text": text}));
    }

    /// Presses keys wherever the focus is.
    #[track_caller]
    pub fn press(&self, keys: &str) {
        let strokes = keys.chars().flat_map(|key| ["keyDown", "keyUp"].map(|kind| json!({"type": kind, "value": key})));
        let keyboard = json!({"type": "key", "id": "keyboard", "actions": Vec::from_iter(strokes)});
        self.command("/actions", json!({"actions": [keyboard]})).unwrap();
    }

    #[track_caller]
    pub fn devtools(&self, method: &str, params: Value) -> Value {
        self.command("/goog/cdp/execute", json!({"cmd": method, "params": params})).unwrap()
    }

    /// Checks that the page fits the screen, in both themes and on a phone. On request, it keeps screenshots.
    #[track_caller]
    pub fn check_layout(&self, name: &str) {
        for (theme, width, height) in [("light", 375, 740), ("dark", 1280, 800), ("light", 1280, 800)] {
            self.prefer(theme);
            self.resize(width, height);
            self.wait_until("!$('[aria-busy=true]')");
            assert_eq!(self.eval("document.documentElement.scrollWidth <= innerWidth"), true, "{name} at {width}");
            if let Ok(folder) = env::var("ZEROSHOT_TEST_SCREENSHOTS") {
                self.screenshot(&Path::new(&folder).join(format!("{name}-{theme}-{width}.png")));
            }
        }
    }

    /// `light` or `dark`.
    fn prefer(&self, theme: &str) {
        self.devtools(
            "Emulation.setEmulatedMedia",
            json!({"features": [{"name": "prefers-color-scheme", "value": theme}]}),
        );
    }

    pub fn resize(&self, width: u32, height: u32) {
        let screen = json!({"width": width, "height": height, "deviceScaleFactor": 1, "mobile": false});
        self.devtools("Emulation.setDeviceMetricsOverride", screen);
    }

    /// Of the page from its top, as far as two screens.
    fn screenshot(&self, file: &Path) {
        let clip = self.eval(
            "{x: 0, y: 0, scale: 1, width: innerWidth, height: Math.min(document.documentElement.scrollHeight, 2 * innerHeight)}",
        );
        let image = self.devtools("Page.captureScreenshot", json!({"clip": clip, "captureBeyondViewport": true}));
        fs::write(file, BASE64_STANDARD.decode(image["data"].as_str().unwrap()).unwrap()).unwrap();
    }

    /// Takes the console's errors so far, of which there must be some, all about `subject`.
    #[track_caller]
    pub fn expect_errors(&self, subject: &str) {
        let errors = self.errors();
        assert!(!errors.is_empty(), "the console has no error about {subject}");
        errors.iter().for_each(|error| assert_contains(error, subject));
    }

    /// For errors that may or may not have happened, such as those of connecting while the server was away.
    #[track_caller]
    pub fn allow_errors(&self, subject: &str) {
        self.errors().iter().for_each(|error| assert_contains(error, subject));
    }

    fn errors(&self) -> Vec<String> {
        let entries = self.command("/se/log", json!({"type": "browser"})).unwrap();
        let errors = entries.as_array().unwrap().iter().filter(|entry| entry["level"] == "SEVERE");
        errors.map(|entry| format!("{}: {}", entry["source"], entry["message"])).collect()
    }

    /// Waits until there is such an element, and a user could do that to it.
    #[track_caller]
    fn act_on(&self, selector: &str, action: &str, details: Value) {
        let mut outcome = Err(String::new());
        within(wait_timeout(), || {
            outcome =
                self.command("/element", json!({"using": "css selector", "value": selector})).and_then(|element| {
                    self.command(&format!("/element/{}/{action}", element[ELEMENT].as_str().unwrap()), details.clone())
                });
            outcome.is_ok().then_some(())
        });
        assert!(outcome.is_ok(), "cannot {action} {selector}: {outcome:?}");
    }

    fn command(&self, path: &str, body: Value) -> Result<Value, String> {
        let mut answer = self.driver.post(&format!("{}{path}", self.session), body).send();
        if answer.status == 200 {
            Ok(answer.body["value"].take())
        } else {
            Err(answer.body["value"]["message"].to_string())
        }
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let errors = self.errors();
        let mut quit = self.driver.get("");
        quit.line = format!("DELETE {}", self.session);
        quit.send();
        if thread::panicking() {
            eprintln!("---- the console's errors ----\n{errors:#?}");
        } else {
            assert!(errors.is_empty(), "the console has errors: {errors:#?}");
        }
    }
}

/// Chromium aborts its requests, even to loopback, when the machine's addresses change, as they do
/// whenever anything on the machine starts a container. Without netlink it is not notified.
fn start_without_netlink(command: &mut Command) -> Running {
    start_without(SYS_socket, Some((SeccompCmpOp::Eq, AF_NETLINK as u64)), EAFNOSUPPORT, command)
}
