//! Tells whether a file has changed by reading it, where its times would not show that.

use std::ffi::OsStr;
use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;

use anyhow::Result;
use nix::fcntl::OFlag;
use nix::sys::stat::fstat;
use ring::digest::{Context, SHA256};

use crate::access::Handle;
use crate::holes::shape_of;
use crate::index::{Leaf, Shape};
use crate::layers::BUFFER_BYTES;
use crate::report::Meter;

/// The first 64 bits of the SHA-256 of a file's extents: their bounds, and then their bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Digest(pub u64);

impl Digest {
    /// `None` if the file cannot be read to its end. Fails only if the meter does.
    pub fn of(file: &File, meter: &Meter) -> Result<Option<Self>> {
        let Ok(stat) = fstat(file) else { return Ok(None) };
        let shape = shape_of(file, &stat);
        let mut hasher = Hasher::new(&shape);
        let mut buffer = vec![0; shape.size.min(BUFFER_BYTES as u64) as usize];
        for extent in shape.extents() {
            for position in extent.clone().step_by(BUFFER_BYTES) {
                let chunk = &mut buffer[..(extent.end - position).min(BUFFER_BYTES as u64) as usize];
                if file.read_exact_at(chunk, position).is_err() {
                    return Ok(None);
                }
                hasher.add(chunk);
                meter.report_progress()?;
            }
        }
        Ok(Some(hasher.finish()))
    }
}

impl Leaf {
    /// For a file that has this leaf's stamp. The file is read only if the leaf has a digest.
    pub fn has_contents_of(&self, folder: &Handle, name: &OsStr, meter: &Meter) -> Result<bool> {
        let Some(digest) = self.digest else { return Ok(true) };
        match folder.open(name, OFlag::O_RDONLY) {
            Ok(file) => Ok(Digest::of(&file, meter)? == Some(digest)),
            // The owner cannot map this file without changing its mode, which would show in the stamp.
            Err(error) => Ok(error.kind() == ErrorKind::PermissionDenied),
        }
    }
}

pub struct Hasher(Context);

impl Hasher {
    pub fn new(shape: &Shape) -> Self {
        let mut context = Context::new(&SHA256);
        for extent in shape.extents() {
            context.update(&extent.start.to_le_bytes());
            context.update(&extent.end.to_le_bytes());
        }
        Self(context)
    }

    pub fn add(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    pub fn finish(self) -> Digest {
        let first_bytes = self.0.finish().as_ref().first_chunk().copied();
        Digest(u64::from_be_bytes(first_bytes.unwrap_or_default()))
    }
}
