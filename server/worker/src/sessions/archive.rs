//! Packs a session's files out of a home, as a compressed tar archive, and unpacks them into another.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use nix::fcntl::OFlag;

/// The limit for one session before compression.
const MAX_UNPACKED_BYTES: u64 = 256 << 20;
/// What tar needs for each entry. To count it also bounds the number of entries.
const HEADER_BYTES: u64 = 512;

/// The files in which the CLIs keep logins.
const CREDENTIAL_FILES: [&str; 5] = [".credentials.json", ".env", "auth.json", "mcp-auth.json", "oauth_creds.json"];
/// Folders that the CLIs fill again by themselves. A shell snapshot also holds the values of variables.
const CACHE_FOLDERS: [&str; 7] = [".cache", "bin", "cache", "log", "node_modules", "shell-snapshots", "snapshot"];

/// Packs the regular files at or below `paths`, which are relative to `home`. No link is followed.
pub fn pack(home: &Path, paths: &[&str], max_bytes: usize) -> anyhow::Result<Vec<u8>> {
    ensure!(home.symlink_metadata()?.is_dir(), "its home is not a folder");
    let output = Bounded { bytes: Vec::new(), max_bytes };
    let mut archive = tar::Builder::new(zstd::Encoder::new(output, zstd::DEFAULT_COMPRESSION_LEVEL)?);
    for path in list(home, paths)? {
        append(&mut archive, home, &path).with_context(|| format!("cannot pack {}", path.display()))?;
    }
    Ok(archive.into_inner()?.finish()?.bytes)
}

pub fn unpack(archive: &[u8], home: &Path) -> anyhow::Result<()> {
    Ok(tar::Archive::new(zstd::Decoder::new(archive)?).unpack(home)?)
}

/// The files to pack, relative to `home`. The walk starts at `home`, so that it sees every link on the way to `paths`.
fn list(home: &Path, paths: &[&str]) -> anyhow::Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    let mut total_bytes: u64 = 0;
    let mut folders = vec![PathBuf::new()];
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(home.join(&folder))? {
            let entry = entry?;
            let name = entry.file_name();
            let path = folder.join(&name);
            let is_wanted = paths.iter().any(|wanted| path.starts_with(wanted));
            let leads_to_wanted = paths.iter().any(|wanted| Path::new(wanted).starts_with(&path));
            if !is_wanted && !leads_to_wanted {
                continue;
            }
            let metadata = entry.metadata()?;
            if metadata.is_dir() && !CACHE_FOLDERS.iter().any(|cache| name == *cache) {
                folders.push(path);
            } else if metadata.is_file() && is_wanted && !CREDENTIAL_FILES.iter().any(|login| name == *login) {
                total_bytes = total_bytes.saturating_add(metadata.len());
                files.push(path);
            }
            total_bytes = total_bytes.saturating_add(HEADER_BYTES);
            ensure!(total_bytes <= MAX_UNPACKED_BYTES, "its files have more than {} MiB", MAX_UNPACKED_BYTES >> 20);
        }
    }
    Ok(files)
}

fn append(archive: &mut tar::Builder<impl Write>, home: &Path, path: &Path) -> anyhow::Result<()> {
    let flags = OFlag::O_NONBLOCK | OFlag::O_NOFOLLOW;
    let file = File::options().read(true).custom_flags(flags.bits()).open(home.join(path))?;
    let metadata = file.metadata()?;
    let mut header = tar::Header::new_gnu();
    header.set_size(metadata.len());
    header.set_mode(0o600);
    header.set_mtime(metadata.mtime().try_into().unwrap_or(0));
    Ok(archive.append_data(&mut header, path, file.take(metadata.len()))?)
}

/// A buffer that refuses to grow beyond `max_bytes`.
struct Bounded {
    bytes: Vec<u8>,
    max_bytes: usize,
}

impl Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        if self.bytes.len() + bytes.len() > self.max_bytes {
            return Err(std::io::Error::other("the run's conversations are too large together"));
        }
        self.bytes.write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}
