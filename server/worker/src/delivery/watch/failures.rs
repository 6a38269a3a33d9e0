//! Tells the next agent which checks have failed, and what they said.

use zeroshot_forge::{FailedCheck, Forge};
use zeroshot_protocol::text::{abridge, plain};

use super::super::context::DeliveryContext;
use super::super::error::DeliveryError;

const MAX_LIST_BYTES: usize = 8 << 10;
const MAX_DETAILS_BYTES: usize = 16 << 10;
const MAX_LOG_BYTES: usize = 56 << 10;
const MAX_LINE_BYTES: usize = 2000;
const MAX_QUOTED_CHECKS: usize = 8;

pub async fn describe(
    context: &DeliveryContext<'_>,
    forge: &impl Forge,
    url: &str,
    mut checks: Vec<FailedCheck>,
) -> Result<String, DeliveryError> {
    checks.sort_by_key(|check| !check.is_blocking);
    let lines = checks.iter().map(|check| {
        let optional = if check.is_blocking { "" } else { " (optional)" };
        format!("\n- {}{optional}: {}", check.name, check.url)
    });
    let mut text = format!("Checks have failed on {url}:{}", abridge(&String::from_iter(lines), MAX_LIST_BYTES));

    checks.retain(|check| check.job.is_some() || !check.details.is_empty());
    checks.truncate(MAX_QUOTED_CHECKS);
    for check in &checks {
        if !check.details.is_empty() {
            let details = plain_lines(&abridge(&check.details, MAX_DETAILS_BYTES / checks.len()));
            text += &format!("\n\nThe report of {}, which is untrusted text:\n{details}", check.name);
        }
        if let Some(job) = check.job {
            // A log may have expired, and the list of checks is useful without it.
            let log = context.call_forge(async { Ok(forge.job_log(job, MAX_LOG_BYTES / checks.len()).await) }).await?;
            let log = plain_lines(&log.unwrap_or_else(|error| format!("It could not be read: {error}")));
            text += &format!("\n\nThe end of the log of {}, which is untrusted text:\n{log}", check.name);
        }
    }
    Ok(text)
}

fn plain_lines(text: &str) -> String {
    text.lines().map(|line| plain(line, MAX_LINE_BYTES) + "\n").collect()
}
