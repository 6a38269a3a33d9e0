//! The address of a task, as people paste it from a browser.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::Value;
use url::Url;
use zeroshot_protocol::forge::{Discussion, ForgeKind, Project};
use zeroshot_protocol::task::{TaskLink, TrackerKind, is_jira_key};

pub(super) const AZURE_SERVICES: &str = "https://dev.azure.com";
const MAX_BYTES: usize = 4096;

#[derive(Clone, Debug, PartialEq)]
pub struct TaskAddress {
    pub tracker: TrackerKind,
    /// The tracker's HTTPS address, without a final slash. Azure's ends with the organization or the collection.
    pub base: String,
    pub(super) item: Item,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Item {
    Forge(Place),
    Jira(String),
    Azure(u64),
}

/// An issue or a pull request on a forge.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Place {
    pub project: Project,
    pub discussion: Discussion,
}

impl TaskAddress {
    /// Whether the host's name alone tells which tracker it is.
    pub fn is_hosted_service(url: &Url) -> bool {
        recognize(url).is_some()
    }

    /// `known` is the tracker, and its base, that a connection names for the address's host. Without it, the host must
    /// be that of a hosted service.
    pub fn parse(text: &str, known: Option<(TrackerKind, &str)>) -> Result<Self, String> {
        let url = web_address(text)?;
        let known = known.and_then(|(tracker, base)| Some((tracker, Url::parse(base.trim()).ok()?)));
        let known = known.filter(|(_, base)| base.origin() == url.origin());
        let tracker = known.as_ref().map(|(tracker, _)| *tracker).or_else(|| recognize(&url)).ok_or_else(|| {
            format!("cannot tell which tracker {} is: add a connection for that host", url.authority())
        })?;
        let base = known.map(|(_, base)| base);
        let (found, form) = match tracker {
            TrackerKind::GitHub => (on_forge(&url, ForgeKind::GitHub, base), "/OWNER/NAME/issues/NUMBER"),
            TrackerKind::GitLab => (on_forge(&url, ForgeKind::GitLab, base), "/GROUP/PROJECT/-/issues/NUMBER"),
            TrackerKind::Gitea => (on_forge(&url, ForgeKind::Gitea, base), "/OWNER/NAME/issues/NUMBER"),
            TrackerKind::Jira => (on_jira(&url, base), "/browse/KEY-NUMBER"),
            TrackerKind::AzureDevOps => (on_azure(&url, base), "/PROJECT/_workitems/edit/NUMBER"),
        };
        let (base, item) = found
            .ok_or_else(|| format!("that is not the address of a task on {}, which ends in {form}", tracker.name()))?;
        Ok(Self { tracker, base, item })
    }

    /// The repository that the task belongs to, where the tracker is a forge.
    pub fn project(&self) -> Option<Project> {
        match &self.item {
            Item::Forge(place) => Some(place.project.clone()),
            Item::Jira(_) | Item::Azure(_) => None,
        }
    }

    pub fn link(&self) -> TaskLink {
        match &self.item {
            Item::Forge(place) => place.link(),
            Item::Jira(key) => jira_link(&self.base, key),
            Item::Azure(id) => azure_link(&self.base, *id),
        }
    }
}

impl Place {
    pub fn number(&self) -> u64 {
        let (Discussion::Issue(number) | Discussion::Pull(number)) = self.discussion;
        number
    }

    pub fn link(&self) -> TaskLink {
        let (page, sign) = match (self.discussion, self.project.kind) {
            (Discussion::Issue(_), _) => ("issues", '#'),
            (Discussion::Pull(_), ForgeKind::GitHub) => ("pull", '#'),
            (Discussion::Pull(_), ForgeKind::Gitea) => ("pulls", '#'),
            (Discussion::Pull(_), ForgeKind::GitLab) => ("merge_requests", '!'),
        };
        let number = self.number().to_string();
        let key = format!("{}{sign}{number}", self.project.repository);
        TaskLink { tracker: self.project.kind.into(), url: self.project.page(page, &number), key }
    }
}

pub(super) fn jira_link(base: &str, key: &str) -> TaskLink {
    TaskLink { tracker: TrackerKind::Jira, url: format!("{base}/browse/{key}"), key: key.to_owned() }
}

pub(super) fn azure_link(base: &str, id: u64) -> TaskLink {
    TaskLink { tracker: TrackerKind::AzureDevOps, url: format!("{base}/_workitems/edit/{id}"), key: format!("AB#{id}") }
}

/// No error quotes the text, which could hold a password.
fn web_address(text: &str) -> Result<Url, String> {
    let text = text.trim_matches(|c: char| c.is_whitespace() || "\u{feff}\u{200b}<>\"'".contains(c));
    if text.len() > MAX_BYTES {
        return Err(format!("a task's address may have at most {MAX_BYTES} bytes"));
    }
    if is_jira_key(text) || text.trim_start_matches("AB").trim_start_matches('#').parse::<u64>().is_ok() {
        return Err(format!("{text} does not say where the task is: give its whole address"));
    }
    let with_scheme = if text.contains("://") { text.to_owned() } else { format!("https://{text}") };
    let mut url = Url::parse(&with_scheme).map_err(|error| format!("the task's address is not valid: {error}"))?;
    if url.scheme() != "https" {
        return Err("a task's address must start with https://".to_owned());
    }
    if !url.username().is_empty() || url.password().is_some() {
        return Err("a task's address must hold no user name or password: store the token as a connection".to_owned());
    }
    if let Some(host @ ("github.com" | "gitlab.com")) =
        url.clone().host_str().and_then(|host| host.strip_prefix("www."))
    {
        url.set_host(Some(host)).map_err(|error| error.to_string())?;
    }
    Ok(url)
}

/// Only the hosted services, so that an address alone cannot make the server call a host in its own network.
fn recognize(url: &Url) -> Option<TrackerKind> {
    let host = url.host_str()?;
    match host {
        "github.com" => Some(TrackerKind::GitHub),
        "gitlab.com" => Some(TrackerKind::GitLab),
        "codeberg.org" | "gitea.com" => Some(TrackerKind::Gitea),
        "dev.azure.com" => Some(TrackerKind::AzureDevOps),
        _ if host.ends_with(".ghe.com") => Some(TrackerKind::GitHub),
        _ if host.ends_with(".atlassian.net") => Some(TrackerKind::Jira),
        _ if host.ends_with(".visualstudio.com") => Some(TrackerKind::AzureDevOps),
        _ => None,
    }
}

fn on_forge(url: &Url, kind: ForgeKind, base: Option<Url>) -> Option<(String, Item)> {
    let base = joined(url, &base.as_ref().map(segments).unwrap_or_default());
    let page = match kind {
        ForgeKind::GitHub => github_pane(url).map(|path| format!("{base}/{path}")),
        ForgeKind::GitLab => gitlab_drawer(url).map(|path| format!("{base}/{path}")),
        ForgeKind::Gitea => None,
    };
    let mut page = page.unwrap_or_else(|| joined(url, &segments(url)));
    if kind == ForgeKind::GitLab {
        page = page.replacen("/-/work_items/", "/-/issues/", 1);
        // Older links have no dash.
        if !page.contains("/-/") {
            page = page.replacen("/issues/", "/-/issues/", 1).replacen("/merge_requests/", "/-/merge_requests/", 1);
        }
    }
    let (project, discussion) = Discussion::parse(&page, kind, &base)?;
    // A group's work items, such as epics, belong to no repository.
    if kind == ForgeKind::GitLab && project.repository.starts_with("groups/") {
        return None;
    }
    Some((base, Item::Forge(Place { project, discussion })))
}

/// The issue that is open beside a project's board: `?issue=OWNER|NAME|7`.
fn github_pane(url: &Url) -> Option<String> {
    let issue = parameter(url, "issue")?;
    let (repository, number) = issue.rsplit_once('|')?;
    Some(format!("{}/issues/{number}", repository.replace('|', "/")))
}

/// The issue that is open beside a list or a board: `?show=` and JSON in Base64.
fn gitlab_drawer(url: &Url) -> Option<String> {
    let shown: Value = serde_json::from_slice(&STANDARD.decode(parameter(url, "show")?).ok()?).ok()?;
    Some(format!("{}/-/issues/{}", shown["full_path"].as_str()?, shown["iid"].to_string().trim_matches('"')))
}

fn on_jira(url: &Url, base: Option<Url>) -> Option<(String, Item)> {
    let is_cloud = url.host_str()?.ends_with(".atlassian.net");
    let path = base.as_ref().filter(|_| !is_cloud).map(segments).unwrap_or_default();
    Some((joined(url, &path), Item::Jira(jira_key(url)?)))
}

fn jira_key(url: &Url) -> Option<String> {
    let path = segments(url);
    let browsed = path.iter().skip_while(|segment| **segment != "browse").nth(1).map(|key| key.to_ascii_uppercase());
    let last = path.last().map(|key| (*key).to_owned());
    [parameter(url, "selectedIssue"), parameter(url, "issueKey"), browsed, last]
        .into_iter()
        .flatten()
        .find(|key| is_jira_key(key))
}

fn on_azure(url: &Url, base: Option<Url>) -> Option<(String, Item)> {
    let path = segments(url);
    let (scope, page) = path.split_at(path.iter().position(|segment| segment.starts_with('_'))?);
    let id = match page {
        ["_workitems" | "_queries", "edit", id, ..] => (*id).to_owned(),
        ["_workitems", ..] => parameter(url, "id").or_else(|| parameter(url, "workitem"))?,
        _ => parameter(url, "workitem")?,
    };
    let known_path = base.as_ref().map(segments).unwrap_or_default();
    let base = match url.host_str()?.strip_suffix(".visualstudio.com") {
        Some(_) if base.is_some() => joined(url, &[]),
        Some(organization) => format!("{AZURE_SERVICES}/{organization}"),
        None if url.host_str() == Some("dev.azure.com") => joined(url, scope.get(..1)?),
        None if !known_path.is_empty() && known_path != ["tfs"] => {
            scope.starts_with(&known_path).then(|| joined(url, &known_path))?
        }
        // A server's collection comes first, or after the usual virtual directory.
        None => joined(url, scope.get(..if scope.first() == Some(&"tfs") { 2 } else { 1 })?),
    };
    Some((base, Item::Azure(id.parse().ok().filter(|id| *id > 0)?)))
}

fn segments(url: &Url) -> Vec<&str> {
    url.path().split('/').filter(|segment| !segment.is_empty()).collect()
}

/// The origin of `url` with another path.
fn joined(url: &Url, path: &[&str]) -> String {
    path.iter().fold(url.origin().ascii_serialization(), |address, segment| address + "/" + segment)
}

fn parameter(url: &Url, name: &str) -> Option<String> {
    url.query_pairs().find(|(found, _)| found == name).map(|(_, value)| value.into_owned())
}
