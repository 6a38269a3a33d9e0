//! The file that holds a suspended run's sessions. They can hold secrets, and a checkpoint can be downloaded and backed
//! up, so the file is encrypted.
//!
//! It has a random nonce, and then the output of ChaCha20-Poly1305. The plain text is a line of JSON that lists the
//! sessions with the length of each archive, followed by the archives.

use std::fs::{self, File};
use std::io::{BufRead, ErrorKind, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, anyhow, ensure};
use nix::fcntl::OFlag;
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::hkdf::{HKDF_SHA256, Salt};
use ring::rand::{SecureRandom, SystemRandom};

use super::{Packed, PackedSessions};

const NAME: &str = "zeroshot-conversations";
/// The key is derived with it, so a file of another version does not open.
const FORMAT: &[u8] = b"zeroshot conversations 1";

/// The limit for the compressed archives of all sessions.
pub const MAX_ARCHIVES_BYTES: usize = 64 << 20;
/// It leaves room for the list of sessions.
const MAX_FILE_BYTES: usize = MAX_ARCHIVES_BYTES + (4 << 20);

/// Its methods block, and must run with the rights of the run's user.
#[derive(Clone)]
pub struct SealedFile {
    git_folder: PathBuf,
    secret: Arc<str>,
}

impl SealedFile {
    pub fn new(workspace: &Path, secret: &str) -> Self {
        Self { git_folder: workspace.join(".git"), secret: secret.into() }
    }

    /// Without a file, there are no sessions. A file that is damaged, or was sealed with another key, is removed.
    pub fn read_or_remove(&self) -> anyhow::Result<PackedSessions> {
        self.read().inspect_err(|_| self.remove())
    }

    /// Replaces the file. For no sessions, there is no file.
    pub fn write(&self, sessions: &PackedSessions) -> anyhow::Result<()> {
        self.remove();
        if sessions.is_empty() {
            return Ok(());
        }
        let mut nonce = [0; NONCE_LEN];
        SystemRandom::new().fill(&mut nonce).map_err(|_| anyhow!("the system has no random numbers"))?;
        let mut bytes = encode(sessions)?;
        self.key()?
            .seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::empty(), &mut bytes)
            .map_err(|_| anyhow!("they cannot be encrypted"))?;
        ensure!(NONCE_LEN + bytes.len() <= MAX_FILE_BYTES, "they are too large");

        let path = self.path().context("the workspace's .git is not a folder")?;
        let mut file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
        file.write_all(&nonce)?;
        Ok(file.write_all(&bytes)?)
    }

    pub fn remove(&self) {
        if let Some(path) = self.path() {
            // Whatever cannot be removed makes the next write fail, which reports it.
            let _ = fs::remove_file(&path).or_else(|_| fs::remove_dir(&path));
        }
    }

    fn read(&self) -> anyhow::Result<PackedSessions> {
        let Some(path) = self.path() else { return Ok(PackedSessions::new()) };
        // An agent may have put anything there, such as a pipe that never opens.
        let flags = OFlag::O_NONBLOCK | OFlag::O_NOFOLLOW;
        let file = match File::options().read(true).custom_flags(flags.bits()).open(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(PackedSessions::new()),
            opened => opened?,
        };
        let mut bytes = Vec::new();
        file.take(MAX_FILE_BYTES as u64).read_to_end(&mut bytes)?;
        let (nonce, sealed) = bytes.split_first_chunk_mut().context("the file is too short")?;
        let plain = self
            .key()?
            .open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::empty(), sealed)
            .map_err(|_| anyhow!("the file is another run's, or is damaged"))?;
        decode(plain)
    }

    /// `None` if the run has removed `.git`, or has put a link in its place.
    fn path(&self) -> Option<PathBuf> {
        let is_folder = self.git_folder.symlink_metadata().is_ok_and(|metadata| metadata.is_dir());
        is_folder.then(|| self.git_folder.join(NAME))
    }

    fn key(&self) -> anyhow::Result<LessSafeKey> {
        let extracted = Salt::new(HKDF_SHA256, &[]).extract(self.secret.as_bytes());
        let key = extracted.expand(&[FORMAT], &CHACHA20_POLY1305).map_err(|_| anyhow!("no key can be derived"))?;
        Ok(LessSafeKey::new(UnboundKey::from(key)))
    }
}

fn encode(sessions: &PackedSessions) -> anyhow::Result<Vec<u8>> {
    let list = sessions.iter().map(|(instance, packed)| (instance, packed.as_ref(), packed.archive.len()));
    let mut bytes = serde_json::to_vec(&Vec::from_iter(list))?;
    bytes.push(b'\n');
    for packed in sessions.values() {
        bytes.extend_from_slice(&packed.archive);
    }
    Ok(bytes)
}

fn decode(mut bytes: &[u8]) -> anyhow::Result<PackedSessions> {
    let mut line = String::new();
    bytes.read_line(&mut line)?;
    let list: Vec<(u64, Packed, usize)> = serde_json::from_str(&line)?;
    let mut sessions = PackedSessions::new();
    for (instance, mut packed, length) in list {
        packed.archive = bytes.split_off(..length).context("an archive is cut short")?.to_vec();
        sessions.insert(instance, Arc::new(packed));
    }
    Ok(sessions)
}
