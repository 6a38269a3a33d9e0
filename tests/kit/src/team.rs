//! The people of a hosted target. The world's own client has the API key of the admin [`ADMIN`].

use serde_json::{Value, json};

use super::api::Request;
use super::browser::Browser;
use super::client::Client;
use super::job::OPENAI_KEY;
use super::process::{Output, Running};
use super::quoted;
use super::server::Server;
use super::wait::wait_for;
use super::world::World;

pub const ADMIN: &str = "ada";

impl Server {
    /// Makes a member of that name if there is none.
    #[track_caller]
    pub fn key_of(&self, user: &str) -> String {
        self.maintain(&["key", "create", "--user", user]).succeeded().stdout.trim().to_owned()
    }

    /// A new one, which ends the user's logins.
    #[track_caller]
    pub fn password_of(&self, user: &str) -> String {
        self.maintain(&["user", "password", user]).succeeded().stdout.trim().to_owned()
    }
}

/// A user who has logged the client in, and signed in to the pages.
pub struct Person {
    pub client: Client,
    pub password: String,
    pub cookie: String,
}

impl World {
    pub fn hosted() -> Self {
        Self::for_trail().hosted().start()
    }

    /// A client with a new API key of that user's.
    pub fn keyed(&self, user: &str) -> Client {
        self.with_key(&self.server.key_of(user))
    }

    pub fn with_key(&self, key: &str) -> Client {
        Client::hosted(&self.server.origin(), &self.authority, Some(key))
    }

    pub fn sign_in(&self, name: &str, password: &str) -> Request {
        self.api().post("/ui/sign-in", json!({"name": name, "password": password}))
    }

    /// Uses the pages' requests, without a browser.
    #[track_caller]
    pub fn person(&self, user: &str) -> Person {
        if user != ADMIN {
            self.server.key_of(user);
        }
        let password = self.server.password_of(user);
        let cookie = self.sign_in(user, &password).send().set_cookie.split(';').next().unwrap().to_owned();
        let client = Client::hosted(&self.server.origin(), &self.authority, None);
        let (mut login, address) = client.begin_login();
        let approval = json!({"code": address.rsplit('=').next(), "answer": "approve"});
        assert_eq!(self.api().post("/ui/activate", approval).header("Cookie", &cookie).send().status, 200);
        login.finish().succeeded();
        Person { client, password, cookie }
    }

    #[track_caller]
    pub fn browser_of(&self, user: &str) -> Browser {
        let browser = self.browser();
        browser.open("/ui/").sign_in(user, &self.server.password_of(user));
        browser.wait_for("h1", "Runs");
        browser
    }
}

impl Browser {
    #[track_caller]
    pub fn sign_in(&self, name: &str, password: &str) {
        self.fill("[name=name]", name);
        self.fill("[name=password]", password);
        self.click("button.primary");
    }
}

impl Client {
    /// `zeroshot target login`, and the address that it tells its user to open.
    #[track_caller]
    pub fn begin_login(&self) -> (Running, String) {
        let mut login = Running::start(&mut self.login());
        let address = wait_for("the login's address", || {
            let said = login.stdout() + &login.stderr();
            assert!(login.exit_status().is_none(), "the login has ended: {said}");
            let mut words = said.split_inclusive(char::is_whitespace);
            Some(words.find(|word| word.contains("?code=") && word.ends_with(char::is_whitespace))?.trim().to_owned())
        });
        (login, address)
    }

    #[track_caller]
    pub fn try_to_store(&self, scope: &str, key: &str, values: Value) -> Output {
        let values = quoted(&values.to_string());
        let set = format!("zeroshot connection set {key} --json-stdin --scope {scope} --target mine <<<{values}");
        self.shell(&set, "/".as_ref())
    }

    #[track_caller]
    pub fn store(&self, scope: &str, key: &str, values: Value) {
        self.try_to_store(scope, key, values).succeeded();
    }

    /// What the default job needs.
    #[track_caller]
    pub fn store_openai_key(&self, scope: &str) {
        self.store(scope, "openai", json!({"OPENAI_API_KEY": OPENAI_KEY}));
    }

    /// The one line that a command which must succeed prints.
    #[track_caller]
    pub fn ask(&self, command: &str) -> Value {
        self.lines(&Vec::from_iter(command.split(' '))).remove(0)
    }

    /// The standard error of a command that must fail.
    #[track_caller]
    pub fn refusal_of(&self, command: &str) -> String {
        self.call(&Vec::from_iter(command.split(' '))).error_output()
    }
}

pub fn set_profile(client: &Client, name: &str, model: &str, flags: &[&str]) -> Output {
    let runtime = client.file(&json!({"harness": "codex", "provider": "openai", "model": model}));
    let set = ["profile", "set", name, "--template", "single-worker", "--uniform-runtime-config"];
    client.call(&[&set, &[runtime.to_str().unwrap()][..], flags].concat())
}
