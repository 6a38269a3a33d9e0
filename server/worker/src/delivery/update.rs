//! Brings a pull request's title and body up to date.

use zeroshot_forge::{Forge, Pull, PullState};

use super::context::DeliveryContext;
use super::error::DeliveryError;
use super::text::ChangeText;

/// `head` is the commit that the receipt is for.
pub async fn update<F: Forge>(
    context: &DeliveryContext<'_>,
    forge: &F,
    pull: &Pull,
    change_text: &ChangeText,
    head: &str,
) -> Result<(), DeliveryError> {
    let title = change_text.pull_title::<F>();
    let body = change_text.pull_body::<F>(&pull.body, context.receipt_for(head).as_deref());
    if pull.state == PullState::Open && (pull.title != title || pull.body != body) {
        context.call_forge(forge.update_pull(pull.number, &title, &body)).await?;
    }
    Ok(())
}
