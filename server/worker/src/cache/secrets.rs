//! Searches a tree for the run's secrets.

use std::fs::{self, File, Metadata};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use nix::libc::{O_NOFOLLOW, O_NONBLOCK};

use super::walk::walk;
use crate::output::Redactor;

const BUFFER_BYTES: usize = 256 << 10;

/// The first file that has a secret in its name, its target or its content, and that secret's name.
pub fn find_in(root: &Path, credentials: &Redactor) -> anyhow::Result<Option<(PathBuf, String)>> {
    let mut found = None;
    let mut search = Search::new(credentials);
    walk(root, |path, metadata| {
        if found.is_some() {
            return Ok(false);
        }
        found = search.secret_in(path, metadata)?.map(|name| (path.to_owned(), name.to_owned()));
        Ok(true)
    })?;
    Ok(found)
}

pub struct Search<'a> {
    credentials: &'a Redactor,
    buffer: Vec<u8>,
}

impl<'a> Search<'a> {
    pub fn new(credentials: &'a Redactor) -> Self {
        Self { credentials, buffer: vec![0; BUFFER_BYTES] }
    }

    /// The name of a secret that is in the file's name, its target or its content.
    pub fn secret_in(&mut self, path: &Path, metadata: &Metadata) -> anyhow::Result<Option<&'a str>> {
        let credentials = self.credentials;
        let mut name = credentials.find(path.file_name().unwrap_or_default().as_bytes());
        if name.is_none() && metadata.is_symlink() {
            name = credentials.find(fs::read_link(path)?.as_os_str().as_bytes());
        }
        if name.is_none() && metadata.is_file() {
            name = search(path, credentials, &mut self.buffer)
                .with_context(|| format!("cannot read {}", path.display()))?;
        }
        Ok(name)
    }
}

fn search<'a>(path: &Path, credentials: &'a Redactor, buffer: &mut [u8]) -> std::io::Result<Option<&'a str>> {
    // A service may have put a link or a named pipe in the file's place.
    let mut file = File::options().read(true).custom_flags(O_NOFOLLOW | O_NONBLOCK).open(path)?;
    let mut stream = credentials.stream();
    loop {
        let length = file.read(buffer)?;
        if length == 0 {
            return Ok(None);
        }
        if let Some(found) = stream.find(&buffer[..length]).first() {
            return Ok(Some(found.name));
        }
    }
}
