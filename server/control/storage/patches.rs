//! Stored patches, and the check that one is whole. `git apply` takes a patch that was cut between two files.

use std::fs::File;
use std::io::{self, ErrorKind, Seek};
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::Context;
use tokio::task::spawn_blocking;
use zeroshot_protocol::event::{PARTIAL_PATCH, PatchDigest};
use zeroshot_protocol::ids::RunId;
use zeroshot_worker::host::sha256_of;

use super::Storage;

pub enum StoredPatch {
    /// At its start.
    Whole(File),
    /// It is as it was made, but says that it leaves files out.
    Partial(File),
    Missing,
    Damaged,
}

impl Storage {
    /// `recorded` is what the ledger has of the patch.
    pub async fn open_patch(&self, run: RunId, recorded: Option<&PatchDigest>) -> anyhow::Result<StoredPatch> {
        let path = self.patch(run);
        let recorded = recorded.cloned();
        spawn_blocking(move || open(&path, recorded).with_context(|| cannot_read(&path))).await?
    }

    /// `None` if the run has no patch in the storage.
    pub async fn digest_patch(&self, run: RunId) -> anyhow::Result<Option<PatchDigest>> {
        let path = self.patch(run);
        spawn_blocking(move || match File::open(&path).and_then(|file| digest_of(&file)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            digest => digest.map(Some).with_context(|| cannot_read(&path)),
        })
        .await?
    }
}

fn cannot_read(path: &Path) -> String {
    format!("cannot read {}", path.display())
}

fn open(path: &Path, recorded: Option<PatchDigest>) -> io::Result<StoredPatch> {
    let mut file = match File::open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(StoredPatch::Missing),
        file => file?,
    };
    let is_whole = match recorded {
        Some(recorded) => digest_of(&file)? == recorded,
        // An earlier release stored it, and only a cut within a line can be told.
        None => file.metadata()?.len() == 0 || ends_with(&file, "\n")?,
    };
    file.rewind()?;
    if !is_whole {
        return Ok(StoredPatch::Damaged);
    }
    Ok(if ends_with(&file, PARTIAL_PATCH)? { StoredPatch::Partial(file) } else { StoredPatch::Whole(file) })
}

fn ends_with(file: &File, text: &str) -> io::Result<bool> {
    let Some(start) = file.metadata()?.len().checked_sub(text.len() as u64) else { return Ok(false) };
    let mut ending = vec![0; text.len()];
    file.read_exact_at(&mut ending, start)?;
    Ok(ending == text.as_bytes())
}

fn digest_of(file: &File) -> io::Result<PatchDigest> {
    Ok(PatchDigest { bytes: file.metadata()?.len(), sha256: sha256_of(file)? })
}
