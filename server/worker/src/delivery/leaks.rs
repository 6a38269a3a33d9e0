//! Looks for the run's secrets in all that a push would send: files, their names, LFS content and commit messages.

use std::collections::BTreeSet;
use std::os::fd::OwnedFd;

use anyhow::Context;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::unix::pipe::Receiver;

use super::publish::Branch;
use crate::lfs::{MAX_POINTER_BYTES, Pointer};
use crate::output::{Found, Redactor};

const CHUNK_BYTES: usize = 64 << 10;

/// An object, and the secrets in it.
struct Finding<'a> {
    /// In words.
    place: String,
    secrets: BTreeSet<Found<'a>>,
}

/// Says where the commits from `published` to `head` hold a secret, and which. The courier must have them.
pub async fn find(branch: &Branch<'_>, head: &str, published: &[String]) -> anyhow::Result<Vec<String>> {
    let mut revisions = vec![head.to_owned()];
    revisions.extend(published.iter().map(|commit| format!("^{commit}")));
    let findings = search(branch, &revisions, true).await?;
    if findings.is_empty() {
        return Ok(Vec::new());
    }

    // A text that the source already has, such as the password of a test database, is no news to its remote.
    let source = format!("{}^{{tree}}", branch.errand.run.brief.source.revision);
    let known = BTreeSet::from_iter(search(branch, &[source], false).await?.into_iter().flat_map(|it| it.secrets));
    let mut leaks = BTreeSet::new();
    for Finding { place, secrets } in findings {
        leaks.extend(secrets.difference(&known).map(|secret| format!("{place} holds {}", secret.name)));
    }
    Ok(leaks.into_iter().collect())
}

async fn search<'a>(branch: &Branch<'a>, revisions: &[String], with_lfs: bool) -> anyhow::Result<Vec<Finding<'a>>> {
    let redactor = &branch.errand.run.answer_redactor;
    let (mut output, sink) = pipe()?;
    let reading = async move {
        let (mut findings, mut pointers) = (Vec::new(), Vec::new());
        while let Some((place, size)) = read_header(&mut output).await? {
            let (secrets, beginning) = read_content(redactor, &mut output, size).await?;
            output.read_u8().await?;
            pointers.extend(Pointer::parse(&beginning).filter(|_| with_lfs).map(|pointer| (place.clone(), pointer)));
            if !secrets.is_empty() {
                findings.push(Finding { place, secrets });
            }
        }
        anyhow::Ok((findings, pointers))
    };
    let (printed, read) = tokio::join!(branch.courier.print_objects(revisions, sink), reading);
    let (mut findings, pointers) = printed.and(read).context("cannot search the commits for secrets")?;

    for (place, pointer) in pointers {
        let (mut output, sink) = pipe()?;
        let reading = async move { read_content(redactor, &mut output, u64::MAX).await };
        let (printed, read) = tokio::join!(branch.tree.read_large_file(&pointer, sink), reading);
        let (secrets, _) = printed.and(read).with_context(|| format!("cannot search {place} for secrets"))?;
        if !secrets.is_empty() {
            findings.push(Finding { place, secrets });
        }
    }
    Ok(findings)
}

fn pipe() -> std::io::Result<(BufReader<Receiver>, OwnedFd)> {
    let (reader, writer) = std::io::pipe()?;
    Ok((BufReader::with_capacity(CHUNK_BYTES, Receiver::from_owned_fd(reader.into())?), writer.into()))
}

/// Returns the next object's place and size.
async fn read_header(output: &mut BufReader<Receiver>) -> anyhow::Result<Option<(String, u64)>> {
    let mut line = Vec::new();
    if output.read_until(b'\n', &mut line).await? == 0 {
        return Ok(None);
    }
    let line = String::from_utf8_lossy(&line);
    let [kind, size, path] = Vec::from_iter(line.trim_end_matches('\n').splitn(3, ' '))[..] else {
        anyhow::bail!("Git printed {line:?}");
    };
    let place = match (kind, path) {
        ("commit", _) => "a commit's message or author".to_owned(),
        ("tree", "") => "a file name in the top folder".to_owned(),
        ("tree", _) => format!("a file name in {path}"),
        _ => path.to_owned(),
    };
    Ok(Some((place, size.parse()?)))
}

/// Reads `size` bytes, or to the end. Also returns enough of them to tell an LFS pointer.
async fn read_content<'a>(
    redactor: &'a Redactor,
    output: &mut BufReader<Receiver>,
    size: u64,
) -> anyhow::Result<(BTreeSet<Found<'a>>, Vec<u8>)> {
    let (mut content, mut stream) = (output.take(size), redactor.stream());
    let (mut secrets, mut beginning) = (BTreeSet::new(), Vec::new());
    loop {
        let bytes = content.fill_buf().await?;
        if bytes.is_empty() {
            return Ok((secrets, beginning));
        }
        secrets.extend(stream.find(bytes));
        let (length, room) = (bytes.len(), (MAX_POINTER_BYTES as usize + 1).saturating_sub(beginning.len()));
        beginning.extend(&bytes[..length.min(room)]);
        content.consume(length);
    }
}
