//! A mock GitHub or GitLab in front of the Git host. Each API's file says what is checked against documentation.

mod check_runs;
mod github;
pub mod github_app;
mod gitlab;
mod graphql;
pub mod http;
mod labels;
pub mod model;
pub mod project;

use std::io;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use axum::body::{Body, Bytes};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::stream;

use self::github_app::App;
use self::graphql::Query;
use self::http::{Call, LOG_HOST, Reply};
use self::model::{ISSUE, Model, Pull};
use super::git_host::GitHost;
use super::repository::Repository;
use super::service::{Request, header};
use super::wait::{Recorder, wait_for, wait_until};

pub const REPOSITORY: &str = "acme/app";
pub const TOKEN: &str = "made-up-forge-token-0123456789";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Site {
    GitHub,
    Enterprise,
    GitLab,
    GitLabUnderPath,
}

impl Site {
    pub fn is_github(self) -> bool {
        matches!(self, Self::GitHub | Self::Enterprise)
    }

    pub fn base(self) -> &'static str {
        match self {
            Self::GitHub => "https://github.com",
            Self::Enterprise => "https://git.test",
            Self::GitLab => "https://gitlab.com",
            Self::GitLabUnderPath => "https://git.test/lab",
        }
    }

    /// The web address of the issue or of a pull request.
    pub fn url_of(self, number: u64) -> String {
        let kind = match (self.is_github(), number == ISSUE) {
            (true, true) => "issues",
            (true, false) => "pull",
            (false, true) => "-/issues",
            (false, false) => "-/merge_requests",
        };
        format!("{}/{REPOSITORY}/{kind}/{number}", self.base())
    }

    /// The path below the API's base; `None` if the request is not for the API.
    fn api_path(self, request: &Request) -> Option<&str> {
        let (host, prefix) = match self {
            Self::GitHub => ("api.github.com", "/"),
            Self::Enterprise if request.uri().path() == "/api/graphql" => ("git.test", "/api/"),
            Self::Enterprise if request.uri().path() == "/api/v3/graphql" => return None,
            Self::Enterprise => ("git.test", "/api/v3/"),
            Self::GitLab => ("gitlab.com", "/api/v4/"),
            Self::GitLabUnderPath => ("git.test", "/lab/api/v4/"),
        };
        request.uri().path().strip_prefix(prefix).filter(|_| header(request, "host") == host)
    }
}

/// What a request is for, on either forge.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    Push,
    Create,
    Poll,
    CheckPermission,
    Merge,
    Comment,
    Other,
}

impl Step {
    fn of(call: &Call) -> Self {
        match (call.method(), &call.path[..]) {
            ("POST", [.., "git-receive-pack"]) => Self::Push,
            ("POST", [.., "pulls" | "merge_requests"]) => Self::Create,
            ("POST", [.., "comments" | "notes"]) => Self::Comment,
            ("GET", [.., "permission"] | [.., "members", "all", _]) => Self::CheckPermission,
            ("GET", [.., "merge_requests", _]) => Self::Poll,
            ("PUT", [.., "merge"]) => Self::Merge,
            _ if Query(call).names("mergePullRequest") => Self::Merge,
            _ if Query(call).names("mergeable") => Self::Poll,
            _ => Self::Other,
        }
    }
}

pub enum Fault {
    /// Does nothing, and answers with this status and message.
    Refuse(u16, &'static str),
    /// Rate-limits every call for two seconds.
    RateLimit,
    /// Does what was asked, and breaks the connection.
    LoseReply,
    /// Does what was asked, and answers only when the sender is dropped.
    Withhold(Receiver<()>),
}

#[derive(Clone, Debug)]
pub struct Exchange {
    pub step: Step,
    pub host: String,
    pub path: String,
    pub has_token: bool,
    pub is_rate_limited: bool,
    pub status: u16,
}

#[derive(Clone)]
pub struct Forge(Arc<Shared>);

struct Shared {
    site: Site,
    model: Mutex<Model>,
    faults: Mutex<Vec<(Step, Fault)>>,
    limited_until: Mutex<Instant>,
    page_size: Mutex<usize>,
    exchanges: Recorder<Exchange>,
}

impl Forge {
    pub fn in_front_of(git: &GitHost, repository: &Repository, site: Site) -> Self {
        let (user, pull_refs) =
            if site.is_github() { ("x-access-token", "refs/pull") } else { ("oauth2", "refs/merge-requests") };
        let forge = Self(Arc::new(Shared {
            site,
            model: Mutex::new(Model::of(repository.bare.clone(), pull_refs)),
            faults: Mutex::default(),
            limited_until: Mutex::new(Instant::now()),
            page_size: Mutex::new(2),
            exchanges: Recorder::default(),
        }));
        let serving = forge.clone();
        git.require_login(user, TOKEN);
        git.put_behind(move |request, git| serving.answer(request, git));
        forge
    }

    /// The forge answers nothing while this is held.
    pub fn model(&self) -> MutexGuard<'_, Model> {
        let mut model = self.0.model.lock().unwrap();
        model.follow_branches();
        model
    }

    /// From now on, only the tokens of a new GitHub App are valid.
    pub fn install_app(&self, git: &GitHost) {
        git.require_no_login();
        self.model().app = Some(App::create());
    }

    pub fn with_app<T>(&self, use_it: impl FnOnce(&mut App) -> T) -> T {
        use_it(self.model().app.as_mut().expect("an app"))
    }

    fn lacks_token_of_app(&self, request: &Request) -> bool {
        let login = |token: &String| format!("Basic {}", BASE64_STANDARD.encode(format!("x-access-token:{token}")));
        let model = self.0.model.lock().unwrap();
        model
            .app
            .as_ref()
            .is_some_and(|app| !app.valid_tokens().iter().any(|token| login(token) == header(request, "authorization")))
    }

    pub fn set_page_size(&self, size: usize) {
        *self.0.page_size.lock().unwrap() = size;
    }

    /// Injects a fault into one request for `step`: the next that no earlier fault waits for.
    pub fn inject_fault(&self, step: Step, fault: Fault) {
        self.0.faults.lock().unwrap().push((step, fault));
    }

    /// Withholds the answer to the next request for `step`, until the result is dropped.
    pub fn withhold(&self, step: Step) -> Sender<()> {
        let (sender, receiver) = channel();
        self.inject_fault(step, Fault::Withhold(receiver));
        sender
    }

    pub fn exchanges(&self) -> Vec<Exchange> {
        self.0.exchanges.all()
    }

    pub fn count(&self, step: Step) -> usize {
        self.exchanges().iter().filter(|exchange| exchange.step == step).count()
    }

    #[track_caller]
    pub fn only_pull(&self) -> Pull {
        let mut pulls = self.model().pulls.clone();
        assert_eq!(pulls.len(), 1, "the number of pull requests");
        pulls.remove(0)
    }

    #[track_caller]
    pub fn wait_for_pull(&self, what: &str, condition: impl Fn(&Pull) -> bool) -> Pull {
        wait_for(what, || self.0.model.lock().unwrap().pulls.iter().find(|pull| condition(pull)).cloned())
    }

    #[track_caller]
    pub fn wait_until(&self, what: &str, condition: impl Fn(&Exchange) -> bool) {
        wait_until(what, || self.exchanges().iter().any(&condition));
    }

    fn answer(&self, request: &Request, git: &dyn Fn() -> Response) -> Response {
        let (site, host) = (self.0.site, header(request, "host"));
        let api_path = site.api_path(request);
        let call = Call::new(request, api_path.unwrap_or(request.uri().path()), *self.0.page_size.lock().unwrap());
        let step = Step::of(&call);
        let fault = self.take_fault(step);
        if let Some(Fault::RateLimit) = fault {
            *self.0.limited_until.lock().unwrap() = Instant::now() + Duration::from_secs(2);
        }
        let is_rate_limited = api_path.is_some() && Instant::now() < *self.0.limited_until.lock().unwrap();

        let mut response = match (&fault, api_path) {
            _ if is_rate_limited => {
                let status = if site.is_github() { 403 } else { 429 };
                let reply = Reply::error(status, "You have exceeded a secondary rate limit");
                reply.header("retry-after", 2).answering(request)
            }
            (Some(Fault::Refuse(status, message)), _) => Reply::error(*status, message).answering(request),
            (_, Some(_)) if site.is_github() => github::answer(site, &mut self.model(), &call).answering(request),
            (_, Some(_)) => gitlab::answer(site, &mut self.model(), &call).answering(request),
            _ if host == LOG_HOST => {
                let job = call.path[1].parse().map_err(|_| StatusCode::NOT_FOUND);
                job.map(|job| self.model().job_log(job)).into_response()
            }
            _ if self.lacks_token_of_app(request) => {
                (StatusCode::UNAUTHORIZED, [("www-authenticate", "Basic realm=\"GitHub\"")]).into_response()
            }
            _ => git(),
        };
        let date = httpdate::fmt_http_date(self.0.model.lock().unwrap().clock());
        response.headers_mut().insert("date", date.parse().unwrap());
        self.0.exchanges.push(Exchange {
            step,
            host: host.to_owned(),
            path: request.uri().to_string(),
            has_token: ["authorization", "private-token"].iter().any(|name| !header(request, name).is_empty()),
            is_rate_limited,
            status: response.status().as_u16(),
        });
        match fault {
            Some(Fault::LoseReply) => {
                let broken = stream::iter([Err::<Bytes, _>(io::Error::other("the reply is lost"))]);
                Response::new(Body::from_stream(broken))
            }
            Some(Fault::Withhold(release)) => {
                let _ = release.recv();
                response
            }
            _ => response,
        }
    }

    fn take_fault(&self, step: Step) -> Option<Fault> {
        let mut faults = self.0.faults.lock().unwrap();
        let position = faults.iter().position(|(faulty, _)| *faulty == step)?;
        Some(faults.remove(position).1)
    }
}

/// Makes a test for GitHub and one for GitLab of each function that takes a [`Site`].
#[macro_export]
macro_rules! on_both_forges {
    ($($test:ident),* $(,)?) => {
        mod github {
            $(#[test] fn $test() { super::$test(super::Site::GitHub) })*
        }
        mod gitlab {
            $(#[test] fn $test() { super::$test(super::Site::GitLab) })*
        }
    };
}
pub use on_both_forges;
