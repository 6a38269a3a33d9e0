//! A mock issue tracker with one task, behind TLS. `docs/tasks.md` says what is checked against documentation.

mod azure;
mod github;
mod gitlab;
mod jira;

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, UNIX_EPOCH};

use crate::forge::http::{Call, Reply};
use crate::proxy::Tunnel;
use crate::service::{LOOPBACK, Service, header};
use crate::tls::Authority;

pub const TOKEN: &str = "made-up-tracker-token-0123456789";
pub const EMAIL: &str = "robot@example.test";
/// Small, so that every list has several pages.
const PAGE_SIZE: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Product {
    GitHubEnterprise,
    GitLab,
    JiraCloud,
    JiraDataCenter,
    AzureDevOps,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Writer = 1,
    /// A reader of a repository, a service desk's customer, or somebody whose mail an integration relays.
    Outsider,
    /// It has write access.
    Bot,
}

impl Role {
    const ALL: [Self; 3] = [Self::Writer, Self::Outsider, Self::Bot];

    pub fn name(self) -> &'static str {
        match self {
            Self::Writer => "writer",
            // A search by prefix for this name finds the writer too.
            Self::Outsider => "write",
            Self::Bot => "coverage",
        }
    }
}

/// Times are Unix seconds.
pub struct Version {
    pub at: u64,
    pub title: String,
    pub body: String,
}

pub struct Comment {
    pub author: Role,
    pub body: String,
    pub created_at: u64,
    pub updated_at: u64,
    /// An internal note on GitLab, and one for a single role on Jira.
    pub is_restricted: bool,
}

/// The task numbered 7. The mocks of Jira and Azure DevOps serve its texts as paragraphs of HTML.
#[derive(Default)]
pub struct Ticket {
    /// Oldest first.
    pub versions: Vec<Version>,
    pub comments: Vec<Comment>,
    pub hides_rights: bool,
    /// GitHub's earlier versions are deleted, and Jira lists only the last change.
    pub has_lost_history: bool,
    /// On a forge, the repository that it was moved to.
    pub moved_to: Option<&'static str>,
    /// On GitHub, makes it a pull request from the branch `topic` of this repository.
    pub head_repository: Option<&'static str>,
}

impl Ticket {
    pub fn write(&mut self, at: u64, title: &str, body: &str) {
        self.versions.push(Version { at, title: title.to_owned(), body: body.to_owned() });
    }

    pub fn comment(&mut self, at: u64, author: Role, body: &str) -> &mut Comment {
        let comment = Comment { author, body: body.to_owned(), created_at: at, updated_at: at, is_restricted: false };
        self.comments.push(comment);
        self.comments.last_mut().unwrap()
    }

    fn current(&self) -> &Version {
        self.versions.last().unwrap()
    }

    /// The versions before and after each edit.
    fn edits(&self) -> impl DoubleEndedIterator<Item = (&Version, &Version)> {
        self.versions.windows(2).map(|pair| (&pair[0], &pair[1]))
    }
}

pub struct Tracker {
    product: Product,
    ticket: Arc<Mutex<Ticket>>,
    front: Tunnel,
    _http: Service,
}

impl Tracker {
    pub fn start(authority: &Authority, product: Product, title: &str, body: &str) -> Self {
        let ticket = Arc::new(Mutex::new(Ticket::default()));
        ticket.lock().unwrap().write(1000, title, body);
        let served = ticket.clone();
        let http = Service::http(LOOPBACK, move |request| {
            let call = Call::new(&request, request.uri().path().trim_start_matches('/'), PAGE_SIZE);
            let ticket = served.lock().unwrap();
            let reply = match product {
                Product::GitHubEnterprise => github::answer(&ticket, &call),
                Product::GitLab => gitlab::answer(&ticket, &call),
                Product::JiraCloud | Product::JiraDataCenter => jira::answer(product, &ticket, &call),
                Product::AzureDevOps => azure::answer(&ticket, &call),
            };
            reply.unwrap_or_else(|| Reply::error(404, "Not Found")).answering(&request)
        });
        let front = Tunnel::with_tls(authority, LOOPBACK);
        front.forward_to(http.address);
        Self { product, ticket, front, _http: http }
    }

    /// What a connection names as the tracker's address.
    pub fn base(&self) -> String {
        let path = match self.product {
            Product::JiraDataCenter => "/jira",
            Product::AzureDevOps => "/acme",
            _ => "",
        };
        format!("{}{path}", self.front.origin())
    }

    /// The web address of a task.
    pub fn url_of(&self, number: u64) -> String {
        let page = match self.product {
            Product::GitHubEnterprise => "acme/app/issues/",
            Product::GitLab => "acme/app/-/issues/",
            Product::JiraCloud | Product::JiraDataCenter => "browse/APP-",
            Product::AzureDevOps => "_workitems/edit/",
        };
        format!("{}/{page}{number}", self.base())
    }

    pub fn ticket(&self) -> MutexGuard<'_, Ticket> {
        self.ticket.lock().unwrap()
    }
}

fn time(seconds: u64) -> String {
    humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(seconds)).to_string()
}

fn html(text: &str) -> String {
    let escaped = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    format!("<p>{}</p>", escaped.replace("\n\n", "</p>\n<p>"))
}

fn authorization<'a>(call: &Call<'a>) -> &'a str {
    header(call.request, "authorization")
}
