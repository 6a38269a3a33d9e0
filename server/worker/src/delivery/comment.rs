//! Posts a run's one comment: at most once, even across crashes and resumes. A follow-up posts its own.

use serde_json::{Value, json};
use zeroshot_forge::{Comment, Forge};
use zeroshot_protocol::event::Publication;
use zeroshot_protocol::forge::{Destination, Discussion};

use super::context::DeliveryContext;
use super::error::DeliveryError;
use super::text::MARKER;
use crate::digest::digest;

const MAX_BODY_BYTES: usize = 60 << 10;

pub async fn post<F: Forge>(
    context: &DeliveryContext<'_>,
    forge: &F,
    destination: &Destination,
) -> Result<Value, DeliveryError> {
    let job = context.job;
    let follow_up = if job.follow_ups == 0 { String::new() } else { format!("\0{}", job.follow_ups) };
    let key = digest(&format!("zeroshot/comment/v1\0{}\0{}{follow_up}", job.chain, job.execution.node));
    let marker = format!("{MARKER}comment:v1:{key} -->");
    let text = compose::<F>(context, destination, &marker)?;
    let find = async || {
        let comments =
            context.retry(async || context.call_forge(forge.own_comments(destination.discussion)).await).await?;
        match comments.into_iter().find(|comment| comment.body.contains(&marker)) {
            Some(other) if other.body.replace("\r\n", "\n") != text => Err(DeliveryError::crash(format!(
                "comment_already_delivered: an earlier attempt posted another text, {}",
                other.url
            ))),
            found => Ok(found),
        }
    };
    let posting = context.retry(async || {
        if let Some(comment) = find().await? {
            return Ok(comment);
        }
        if context.state().comment.is_some() {
            return Err(unconfirmed(destination, "an earlier attempt may have posted it"));
        }
        if let (Discussion::Pull(number), Some(reviewed)) = (destination.discussion, &destination.scope) {
            let now = context.call_forge(forge.review_scope(number)).await?;
            if now != *reviewed {
                let then = json!(reviewed);
                let now = json!(now);
                return Err(DeliveryError::crash(format!(
                    "review_scope_changed: the review was of {then}, and the pull request is now {now}"
                )));
            }
        }
        context.update_state(|state| state.comment = Some(digest(&text))).await?;
        match context.call_forge(forge.post_comment(destination.discussion, &text)).await {
            Err(DeliveryError::Transient { cause, had_no_effect: false, .. }) => {
                find().await?.ok_or_else(|| unconfirmed(destination, &cause))
            }
            // A refusal, a rate limit or a failure to connect is proof that nothing was posted.
            Err(refusal) if !context.cancel.is_cancelled() => {
                context.update_state(|state| state.comment = None).await?;
                Err(refusal)
            }
            posted => posted,
        }
    });
    let comment = posting.await?;
    context.report_publication(Publication::Comment { url: comment.url.clone() }).await;
    context.log(&format!("Posted {}", comment.url)).await;
    Ok(answer(context, destination, &comment, &text))
}

fn compose<F: Forge>(
    context: &DeliveryContext,
    destination: &Destination,
    marker: &str,
) -> Result<String, DeliveryError> {
    let body = context.job.input["body"].as_str().unwrap_or_default().replace("\r\n", "\n").replace('\0', "");
    let body = context.run.answer_redactor.mask(&body);
    let body = body.trim();
    if body.is_empty() {
        return Err(DeliveryError::crash("the comment is blank"));
    }
    if body.len() > MAX_BODY_BYTES {
        return Err(DeliveryError::crash("the comment is longer than 60 KiB"));
    }
    if body.contains(MARKER) {
        return Err(DeliveryError::crash("the comment contains one of the server's own markers"));
    }
    let subject = match &destination.scope {
        Some(scope) => format!("head `{}` against base `{}`", scope.head_revision, scope.base_revision),
        None => format!("the source at `{}`", context.run.spec.source.revision),
    };
    Ok(format!("Review of {}, made on {subject}.\n\n{}\n\n{marker}", destination.url, F::sanitize_text(body)))
}

fn unconfirmed(destination: &Destination, why: &str) -> DeliveryError {
    DeliveryError::crash(format!(
        "delivery_unconfirmed: the comment is not at {}, and is not posted again: {why}",
        destination.url
    ))
}

fn answer(context: &DeliveryContext, destination: &Destination, comment: &Comment, text: &str) -> Value {
    let (kind, number) = match destination.discussion {
        Discussion::Issue(number) => ("issue", number),
        Discussion::Pull(number) => ("pull_request", number),
    };
    let receipt = json!({
        "version": "v1", "mode": "comment", "outcome": "posted",
        "destinationUrl": destination.url, "repository": destination.project.repository,
        "discussionKind": kind, "discussionId": number.to_string(), "commentId": comment.id, "url": comment.url,
        "bodyHash": digest(text), "sourceRevision": context.run.spec.source.revision,
    });
    let diagnostic = json!({"message": format!("Posted {}", comment.url)});
    json!({"output": {"receipt": receipt}, "signals": {"delivery": "posted"}, "diagnostic": diagnostic})
}
