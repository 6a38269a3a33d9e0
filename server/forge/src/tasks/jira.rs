//! Tasks on Jira Cloud and Data Center. Both serve version 2 of the API, and render their markup as HTML.

use std::collections::BTreeMap;

use serde::Deserialize;
use zeroshot_protocol::task::is_jira_key;

use super::address::jira_link;
use super::html::to_markdown;
use super::{Content, Moment, TaskComment, Tracker, TrackerLogin, changed_later, check_comment_count};
use crate::http::{Api, MAX_PAGES, segment};
use crate::{Error, Result};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Found {
    key: String,
    fields: Fields,
    rendered_fields: Option<Rendered>,
    changelog: Option<Changelog>,
}

#[derive(Deserialize)]
struct Fields {
    summary: String,
    description: Option<String>,
}

#[derive(Deserialize)]
struct Rendered {
    description: Option<String>,
}

/// Jira Cloud includes only the latest hundred changes.
#[derive(Deserialize)]
struct Changelog {
    total: usize,
    histories: Vec<Change>,
}

#[derive(Deserialize)]
struct Change {
    created: Moment,
    items: Vec<ChangedField>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ChangedField {
    field: String,
    from_string: Option<String>,
}

impl Changelog {
    /// Undoes the later changes, newest first. An earlier description stays in Jira's own markup.
    fn rewind(mut self, content: &mut Content, moment: Moment) -> Result<()> {
        if self.total > self.histories.len() && self.histories.iter().all(|change| change.created > moment) {
            return Err(changed_later("Jira does not give all the changes since"));
        }
        self.histories.sort_by_key(|change| change.created);
        let later = self.histories.into_iter().rev().take_while(|change| change.created > moment);
        for item in later.flat_map(|change| change.items) {
            match item.field.as_str() {
                "summary" => content.title = item.from_string.unwrap_or_default(),
                "description" => content.body = item.from_string.unwrap_or_default(),
                _ => {}
            }
        }
        Ok(())
    }
}

#[derive(Deserialize)]
struct CommentPage {
    total: usize,
    comments: Vec<Comment>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Comment {
    /// Absent for an anonymous comment.
    author: Option<User>,
    #[serde(default)]
    body: String,
    rendered_body: Option<String>,
    updated: Moment,
    /// The role or the group that alone may read it.
    visibility: Option<serde::de::IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct User {
    account_id: Option<String>,
    /// `atlassian`, `app` or `customer`, on Jira Cloud only.
    account_type: Option<String>,
    name: Option<String>,
    #[serde(default)]
    display_name: String,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Account {
    Cloud(String),
    DataCenter(String),
}

impl User {
    fn account(&self) -> Option<Account> {
        self.account_id.clone().map(Account::Cloud).or_else(|| self.name.clone().map(Account::DataCenter))
    }
}

impl Comment {
    fn by_a_person(self) -> Option<TaskComment<Account>> {
        let author = self.author.filter(|user| user.account_type.as_deref().is_none_or(|kind| kind == "atlassian"))?;
        let user = author.account().filter(|_| self.visibility.is_none())?;
        let body = self.rendered_body.map_or(self.body, |html| to_markdown(&html));
        Some(TaskComment { user, author: author.display_name, body, changed_at: self.updated })
    }
}

pub struct Issue<'a> {
    api: Api,
    base: &'a str,
    key: &'a str,
}

impl<'a> Issue<'a> {
    pub fn open(
        base: &'a str,
        key: &'a str,
        login: Option<&TrackerLogin>,
        network: &BTreeMap<String, String>,
    ) -> Result<Self> {
        if base.ends_with(".atlassian.net") && login.is_some_and(|login| login.user().is_none()) {
            return Err(Error::Denied("Jira Cloud needs JIRA_EMAIL beside JIRA_TOKEN".into()));
        }
        let basic = login.filter(|login| login.user().is_some()).map(TrackerLogin::basic);
        let token = login.map(|login| login.token.as_str());
        let api = Api::open(&format!("{base}/rest/api/2"), token, network, |token| {
            let value = basic.map_or_else(|| format!("Bearer {token}"), |basic| format!("Basic {basic}"));
            vec![("authorization", value)]
        })?;
        Ok(Self { api, base, key })
    }
}

impl Tracker for Issue<'_> {
    type User = Account;

    async fn content(&self, as_of: Option<Moment>) -> Result<Option<Content>> {
        let expand = if as_of.is_some() { "renderedFields,changelog" } else { "renderedFields" };
        let path = format!("/issue/{}?fields=summary,description&expand={expand}", self.key);
        let Some(found) = self.api.find::<Found>(&path).await? else { return Ok(None) };
        // An issue that has moved to another project has a new key.
        let key = if is_jira_key(&found.key) { &found.key } else { self.key };
        let rendered = found.rendered_fields.and_then(|fields| fields.description).map(|html| to_markdown(&html));
        let body = rendered.or(found.fields.description).unwrap_or_default();
        let link = jira_link(self.base, key);
        let mut content = Content { link, title: found.fields.summary, body, branch: None, project: None };
        if let Some(moment) = as_of {
            let changelog = found.changelog.ok_or_else(|| Error::Refused("Jira gave no list of changes".into()))?;
            changelog.rewind(&mut content, moment)?;
        }
        Ok(Some(content))
    }

    async fn comments(&self, content: &Content) -> Result<Vec<TaskComment<Account>>> {
        let mut comments = Vec::new();
        for _ in 0..MAX_PAGES {
            let query = format!("orderBy=created&expand=renderedBody&maxResults=100&startAt={}", comments.len());
            let page: CommentPage = self.api.get(&format!("/issue/{}/comment?{query}", content.link.key)).await?;
            let is_empty = page.comments.is_empty();
            comments.extend(page.comments);
            check_comment_count(page.total.max(comments.len()))?;
            if is_empty || comments.len() >= page.total {
                return Ok(comments.into_iter().filter_map(Comment::by_a_person).collect());
            }
        }
        Err(Error::Refused(format!("its comments are over {MAX_PAGES} pages")))
    }

    /// A service desk's customers can comment, but the issue cannot be assigned to them.
    async fn is_trusted(&self, account: Account, _: String) -> Result<bool> {
        let filter = match &account {
            Account::Cloud(id) => format!("accountId={}", segment(id)),
            Account::DataCenter(name) => format!("username={}", segment(name)),
        };
        let path = format!("/user/assignable/search?issueKey={}&{filter}&maxResults=1000", self.key);
        // Data Center also finds the users whose names only begin alike.
        Ok(self.api.get::<Vec<User>>(&path).await?.iter().any(|user| user.account().as_ref() == Some(&account)))
    }
}
