//! Posts a run's one comment: at most once, whatever crashes or is resumed.

use serde_json::{Value, json};
use zeroshot_forge::{Comment, Forge};
use zeroshot_protocol::event::Publication;
use zeroshot_protocol::forge::{Destination, Discussion};

use super::errand::{Errand, Setback};
use super::text::{MARKER, digest};

const MAX_BODY_BYTES: usize = 60 << 10;

pub async fn post<F: Forge>(errand: &Errand<'_>, forge: &F, destination: &Destination) -> Result<Value, Setback> {
    let key = digest(&format!("zeroshot/comment/v1\0{}\0{}", errand.job.chain, errand.job.execution.node));
    let marker = format!("{MARKER}comment:v1:{key} -->");
    let text = compose::<F>(errand, destination, &marker)?;
    let find = async || {
        let comments = errand.persist(async || errand.ask(forge.own_comments(destination.discussion)).await).await?;
        match comments.into_iter().find(|comment| comment.body.contains(&marker)) {
            Some(other) if other.body.replace("\r\n", "\n") != text => Err(Setback::crash(format!(
                "comment_already_delivered: an earlier attempt posted another text, {}",
                other.url
            ))),
            found => Ok(found),
        }
    };
    let posting = errand.persist(async || {
        if let Some(comment) = find().await? {
            return Ok(comment);
        }
        if errand.memory().comment.is_some() {
            return Err(unconfirmed(destination, "an earlier attempt may have posted it"));
        }
        if let (Discussion::Pull(number), Some(reviewed)) = (destination.discussion, &destination.scope) {
            let now = errand.ask(forge.review_scope(number)).await?;
            if now != *reviewed {
                let (then, now) = (json!(reviewed), json!(now));
                return Err(Setback::crash(format!(
                    "review_scope_changed: the review was of {then}, and the pull request is now {now}"
                )));
            }
        }
        errand.remember(|memory| memory.comment = Some(digest(&text))).await?;
        match errand.ask(forge.post_comment(destination.discussion, &text)).await {
            Err(Setback::Passing { cause, had_no_effect: false, .. }) => {
                find().await?.ok_or_else(|| unconfirmed(destination, &cause))
            }
            // A refusal, a rate limit or a failure to connect is proof that nothing was posted.
            Err(refusal) if !errand.cancel.is_cancelled() => {
                errand.remember(|memory| memory.comment = None).await.and(Err(refusal))
            }
            posted => posted,
        }
    });
    let comment = posting.await?;
    errand.announce(Publication::Comment { url: comment.url.clone() }).await;
    errand.log(&format!("Posted {}", comment.url)).await;
    Ok(answer(errand, destination, &comment, &text))
}

fn compose<F: Forge>(errand: &Errand, destination: &Destination, marker: &str) -> Result<String, Setback> {
    let body = errand.job.input["body"].as_str().unwrap_or_default().replace("\r\n", "\n").replace('\0', "");
    let body = errand.run.answer_redactor.mask(&body);
    let problem = match body.trim() {
        "" => "is blank",
        body if body.len() > MAX_BODY_BYTES => "is longer than 60 KiB",
        body if body.contains(MARKER) => "contains one of the server's own markers",
        body => {
            let subject = match &destination.scope {
                Some(scope) => {
                    format!("head `{}` against base `{}`", scope.head_revision, scope.base_revision)
                }
                None => format!("the source at `{}`", errand.run.spec.source.revision),
            };
            return Ok(format!(
                "Review of {}, made on {subject}.\n\n{}\n\n{marker}",
                destination.url,
                F::inert_text(body)
            ));
        }
    };
    Err(Setback::crash(format!("the comment {problem}")))
}

fn unconfirmed(destination: &Destination, why: &str) -> Setback {
    Setback::crash(format!(
        "delivery_unconfirmed: the comment is not at {}, and is not posted again: {why}",
        destination.url
    ))
}

fn answer(errand: &Errand, destination: &Destination, comment: &Comment, text: &str) -> Value {
    let (kind, number) = match destination.discussion {
        Discussion::Issue(number) => ("issue", number),
        Discussion::Pull(number) => ("pull_request", number),
    };
    let receipt = json!({
        "version": "v1", "mode": "comment", "outcome": "posted",
        "destinationUrl": destination.url, "repository": destination.project.repository,
        "discussionKind": kind, "discussionId": number.to_string(), "commentId": comment.id, "url": comment.url,
        "bodyHash": digest(text), "sourceRevision": errand.run.spec.source.revision,
    });
    let diagnostic = json!({"message": format!("Posted {}", comment.url)});
    json!({"output": {"receipt": receipt}, "signals": {"delivery": "posted"}, "diagnostic": diagnostic})
}
