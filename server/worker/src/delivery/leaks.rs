//! Looks for the run's secrets in all that a push would send: files, their names, LFS content and commit messages.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::OwnedFd;

use anyhow::Context;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::unix::pipe::Receiver;

use super::error::DeliveryError;
use super::publish::Branch;
use crate::lfs::{MAX_POINTER_BYTES, Pointer};
use crate::output::{Found, Redactor};

const CHUNK_BYTES: usize = 64 << 10;

#[derive(Clone)]
struct Object {
    id: String,
    /// Where the object is, for a message.
    place: String,
}

struct Finding<'a> {
    object: Object,
    secrets: BTreeSet<Found<'a>>,
}

/// Says where the commits from `published` to `head` hold a secret, and which. The commits must have been imported.
pub async fn find(branch: &Branch<'_>, head: &str, published: &[String]) -> Result<Vec<String>, DeliveryError> {
    let mut revisions = vec![head.to_owned()];
    revisions.extend(published.iter().map(|commit| format!("^{commit}")));
    // A resume may bring a new value for a secret, while a file still holds the old one.
    let mut refused = branch.context.state().objects_with_secrets;
    let findings = search(branch, &revisions, true, &refused).await?;
    if findings.is_empty() {
        return Ok(Vec::new());
    }

    // A text that the source already has, such as the password of a test database, is already known to the remote.
    let source = format!("{}^{{tree}}", branch.context.run.spec.source.revision);
    let in_source = search(branch, &[source], false, &BTreeMap::new()).await?;
    let known = BTreeSet::from_iter(in_source.into_iter().flat_map(|finding| finding.secrets));
    let files = branch.remote.files_in(head).await?;
    let mut leaks = BTreeSet::new();
    for Finding { object, secrets } in findings {
        let names = BTreeSet::from_iter(secrets.difference(&known).map(|secret| secret.name));
        if !names.is_empty() {
            refused.insert(object.id.clone(), Vec::from_iter(names).join(" and "));
        }
        if let Some(names) = refused.get(&object.id) {
            // Git lists an object once, however many files have its content.
            let copies = files.iter().filter(|(id, _)| *id == object.id).map(|(_, path)| path);
            leaks.extend(copies.chain([&object.place]).map(|place| format!("{place} holds {names}")));
        }
    }
    branch.context.update_state(|state| state.objects_with_secrets = refused).await?;
    Ok(leaks.into_iter().collect())
}

/// Finds the objects that hold a secret, and those that were `refused` before.
async fn search<'a>(
    branch: &Branch<'a>,
    revisions: &[String],
    with_lfs: bool,
    refused: &BTreeMap<String, String>,
) -> anyhow::Result<Vec<Finding<'a>>> {
    let redactor = &branch.context.run.answer_redactor;
    let (mut output, sink) = pipe()?;
    let reading = async move {
        let mut findings = Vec::new();
        let mut pointers = Vec::new();
        while let Some((object, size)) = read_header(&mut output).await? {
            let (secrets, beginning) = read_content(redactor, &mut output, size).await?;
            output.read_u8().await?;
            if with_lfs && let Some(pointer) = Pointer::parse(&beginning) {
                pointers.push((object.clone(), pointer));
            }
            if !secrets.is_empty() || refused.contains_key(&object.id) {
                findings.push(Finding { object, secrets });
            }
        }
        anyhow::Ok((findings, pointers))
    };
    let (printed, read) = tokio::join!(branch.remote.print_objects(revisions, sink), reading);
    let (mut findings, pointers) = printed.and(read).context("cannot search the commits for secrets")?;

    for (object, pointer) in pointers {
        let (mut output, sink) = pipe()?;
        let reading = async move { read_content(redactor, &mut output, u64::MAX).await };
        let (printed, read) = tokio::join!(branch.workspace.read_large_file(&pointer, sink), reading);
        let (secrets, _) = printed.and(read).with_context(|| format!("cannot search {} for secrets", object.place))?;
        if !secrets.is_empty() {
            findings.push(Finding { object, secrets });
        }
    }
    Ok(findings)
}

fn pipe() -> std::io::Result<(BufReader<Receiver>, OwnedFd)> {
    let (reader, writer) = std::io::pipe()?;
    Ok((BufReader::with_capacity(CHUNK_BYTES, Receiver::from_owned_fd(reader.into())?), writer.into()))
}

/// Returns the next object, with its size.
async fn read_header(output: &mut BufReader<Receiver>) -> anyhow::Result<Option<(Object, u64)>> {
    let mut line = Vec::new();
    if output.read_until(b'\n', &mut line).await? == 0 {
        return Ok(None);
    }
    let line = String::from_utf8_lossy(&line);
    let [id, kind, size, path] = Vec::from_iter(line.trim_end_matches('\n').splitn(4, ' '))[..] else {
        anyhow::bail!("Git printed {line:?}");
    };
    let place = match (kind, path) {
        ("commit", _) => "a commit's message or author".to_owned(),
        ("tree", "") => "a file name in the top folder".to_owned(),
        ("tree", _) => format!("a file name in {path}"),
        _ => path.to_owned(),
    };
    Ok(Some((Object { id: id.to_owned(), place }, size.parse()?)))
}

/// Reads `size` bytes, or to the end. Returns the secrets in them, and enough bytes to recognise an LFS pointer.
async fn read_content<'a>(
    redactor: &'a Redactor,
    output: &mut BufReader<Receiver>,
    size: u64,
) -> anyhow::Result<(BTreeSet<Found<'a>>, Vec<u8>)> {
    let mut content = output.take(size);
    let mut stream = redactor.stream();
    let mut secrets = BTreeSet::new();
    let mut beginning = Vec::new();
    loop {
        let bytes = content.fill_buf().await?;
        if bytes.is_empty() {
            return Ok((secrets, beginning));
        }
        secrets.extend(stream.find(bytes));
        let length = bytes.len();
        let room = (MAX_POINTER_BYTES as usize + 1).saturating_sub(beginning.len());
        beginning.extend(&bytes[..length.min(room)]);
        content.consume(length);
    }
}
