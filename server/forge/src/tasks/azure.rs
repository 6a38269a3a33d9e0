//! Work items on Azure DevOps Services and Server.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use super::address::{AZURE_SERVICES, azure_link};
use super::html::to_markdown;
use super::{Content, Moment, TaskComment, Tracker, TrackerLogin, check_comment_count};
use crate::http::{Api, MAX_PAGES, segment};
use crate::{Error, Result};

/// The fields that hold a work item's text, each with what goes before it. A bug has its steps, and often no description.
const TEXT_FIELDS: [(&str, &str); 4] = [
    ("System.Description", ""),
    ("Microsoft.VSTS.TCM.ReproSteps", "## Steps to reproduce\n\n"),
    ("Microsoft.VSTS.TCM.SystemInfo", "## System information\n\n"),
    ("Microsoft.VSTS.Common.AcceptanceCriteria", "## Acceptance criteria\n\n"),
];
/// How the descriptors of Entra, Microsoft and Windows accounts begin. Services and service principals have others.
const PEOPLE: [&str; 3] = ["aad.", "msa.", "win."];

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Found {
    fields: BTreeMap<String, Value>,
    #[serde(default)]
    multiline_fields_format: BTreeMap<String, String>,
}

impl Found {
    fn text(&self, field: &str) -> Option<&str> {
        self.fields.get(field)?.as_str()
    }

    fn body(&self) -> String {
        let sections = TEXT_FIELDS.iter().filter_map(|(field, heading)| {
            let text = as_markdown(self.text(field)?, self.multiline_fields_format.get(*field));
            (!text.trim().is_empty()).then(|| format!("{heading}{text}"))
        });
        Vec::from_iter(sections).join("\n\n")
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct CommentPage {
    total_count: usize,
    comments: Vec<Comment>,
    continuation_token: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Comment {
    #[serde(default)]
    text: String,
    format: Option<String>,
    created_by: Identity,
    created_on_behalf_of: Option<Identity>,
    created_date: Moment,
    modified_date: Option<Moment>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Identity {
    descriptor: Option<String>,
    #[serde(default)]
    display_name: String,
}

impl Comment {
    /// One that an integration has relayed for somebody else is not the account's own word.
    fn by_its_author(self) -> Option<TaskComment<String>> {
        if self.created_on_behalf_of.is_some_and(|other| other.descriptor != self.created_by.descriptor) {
            return None;
        }
        Some(TaskComment {
            user: self.created_by.descriptor?,
            author: self.created_by.display_name,
            body: as_markdown(&self.text, self.format.as_ref()),
            changed_at: self.modified_date.unwrap_or(self.created_date),
        })
    }
}

fn as_markdown(text: &str, format: Option<&String>) -> String {
    if format.is_some_and(|format| format.eq_ignore_ascii_case("markdown")) {
        text.to_owned()
    } else {
        to_markdown(text)
    }
}

pub struct WorkItem<'a> {
    api: Api,
    base: &'a str,
    id: u64,
}

impl<'a> WorkItem<'a> {
    pub fn open(
        base: &'a str,
        id: u64,
        login: Option<&TrackerLogin>,
        network: &BTreeMap<String, String>,
    ) -> Result<Self> {
        let login = login.ok_or_else(|| Error::Denied("there is no AZURE_DEVOPS_TOKEN for this host".into()))?;
        // Without the second header, a wrong token gets the sign-in page in place of a 401.
        let api = Api::open(base, Some(&login.token), network, |_| {
            vec![("authorization", format!("Basic {}", login.basic())), ("x-tfs-fedauthredirect", "Suppress".into())]
        })?;
        Ok(Self { api, base, id })
    }
}

impl Tracker for WorkItem<'_> {
    type User = String;

    async fn content(&self, as_of: Option<Moment>) -> Result<Option<Content>> {
        let mut path = format!("/_apis/wit/workitems/{}?api-version=6.0", self.id);
        if let Some(Moment(millisecond)) = as_of {
            let time =
                jiff::Timestamp::from_millisecond(millisecond).map_err(|error| Error::Refused(error.to_string()))?;
            path += &format!("&asOf={time}");
        }
        Ok(self.api.find::<Found>(&path).await?.map(|found| Content {
            link: azure_link(self.base, self.id),
            title: found.text("System.Title").unwrap_or_default().to_owned(),
            body: found.body(),
            branch: None,
            project: found.text("System.TeamProject").map(String::from),
        }))
    }

    async fn comments(&self, content: &Content) -> Result<Vec<TaskComment<String>>> {
        let project = content.project.as_ref().ok_or_else(|| Error::Refused("it names no project".into()))?;
        // Only the newer version tells Markdown from HTML, and servers from before Markdown lack it.
        let is_hosted =
            self.base.starts_with(&format!("{AZURE_SERVICES}/")) || self.base.ends_with(".visualstudio.com");
        let version = if is_hosted { "7.1-preview.4" } else { "6.0-preview.3" };
        let first = format!(
            "/{}/_apis/wit/workItems/{}/comments?api-version={version}&order=asc&$top=200",
            segment(project),
            self.id
        );
        let mut path = first.clone();
        let mut comments = Vec::new();
        for _ in 0..MAX_PAGES {
            let page: CommentPage = self.api.get(&path).await?;
            comments.extend(page.comments);
            check_comment_count(page.total_count.max(comments.len()))?;
            match page.continuation_token.filter(|token| !token.is_empty()) {
                Some(token) => path = format!("{first}&continuationToken={}", segment(&token)),
                None => return Ok(comments.into_iter().filter_map(Comment::by_its_author).collect()),
            }
        }
        Err(Error::Refused(format!("its comments are over {MAX_PAGES} pages")))
    }

    /// Only those whom the project has given the right can comment at all, so it is enough to be a person.
    async fn is_trusted(&self, descriptor: String, _: String) -> Result<bool> {
        Ok(PEOPLE.iter().any(|kind| descriptor.starts_with(kind)))
    }
}
