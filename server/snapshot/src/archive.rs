//! Writes a pax archive. Unlike `tar::Builder`, it writes no end marker when dropped, keeps
//! nanoseconds and link targets exactly, and takes a file's bytes piece by piece.

use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use tar::{EntryType, Header};

use crate::index::{Attributes, Body, Shape};
use crate::stamp::{SECOND, Time};

pub const BLOCK: u64 = 512;

/// Entries belong to user 0, so these bits would hand root to whoever wrote the file.
const SET_ID: u32 = 0o6000;

pub struct Archive<W> {
    out: W,
    position: u64,
}

impl<W: Write> Archive<W> {
    pub fn new(out: W) -> Self {
        Self { out, position: 0 }
    }

    pub fn folder(&mut self, path: &Path, attributes: Attributes) -> io::Result<()> {
        self.put(Entry::new(EntryType::Directory, attributes).named(&path.join("")))
    }

    pub fn hard_link(&mut self, path: &Path, attributes: Attributes, first: &Path) -> io::Result<()> {
        self.put(Entry::new(EntryType::Link, attributes).named(path).leading_to(first))
    }

    /// For a file, the bytes of its extents must be written next.
    pub fn leaf(&mut self, path: &Path, attributes: Attributes, body: &Body) -> io::Result<()> {
        let entry = |kind| Entry::new(kind, attributes);
        match body {
            Body::Fifo => self.put(entry(EntryType::Fifo).named(path)),
            Body::Symlink(target) => self.put(entry(EntryType::Symlink).named(path).leading_to(target)),
            Body::File(Shape { size, sparse: None }) => self.put(entry(EntryType::Regular).named(path).sized(*size)),
            Body::File(shape) => self.sparse_file(entry(EntryType::Regular), path, shape),
        }
    }

    /// GNU's sparse format 1.0. A reader that lacks it unpacks the map and the extents under another name.
    fn sparse_file(&mut self, entry: Entry, path: &Path, shape: &Shape) -> io::Result<()> {
        let mut map = Vec::new();
        writeln!(map, "{}", shape.extents().count() + 1)?;
        for extent in shape.extents().chain(Some(shape.size..shape.size)) {
            writeln!(map, "{}\n{}", extent.start, extent.end - extent.start)?;
        }
        map.resize(map.len().next_multiple_of(BLOCK as usize), 0);

        let mut entry = entry.named(format!("GNUSparseFile.0/{}", self.position).as_ref());
        entry.record("GNU.sparse.major", b"1");
        entry.record("GNU.sparse.minor", b"0");
        entry.record("GNU.sparse.name", path.as_os_str().as_bytes());
        entry.record("GNU.sparse.realsize", shape.size.to_string().as_bytes());
        self.put(entry.sized(map.len() as u64 + shape.stored_bytes()))?;
        self.write_all(&map)
    }

    fn put(&mut self, Entry { header, records }: Entry) -> io::Result<()> {
        if !records.is_empty() {
            let extension = Entry::new(EntryType::XHeader, Attributes { mode: 0o600, mtime: 0 });
            self.put_header(extension.named("PaxHeader".as_ref()).sized(records.len() as u64).header)?;
            self.write_all(&records)?;
        }
        self.put_header(header)
    }

    fn put_header(&mut self, mut header: Header) -> io::Result<()> {
        header.set_cksum();
        self.pad(0)?;
        self.write_all(header.as_bytes())
    }

    /// Fills the current block, and then so many more.
    fn pad(&mut self, blocks: u64) -> io::Result<()> {
        let length = self.position.next_multiple_of(BLOCK) - self.position + blocks * BLOCK;
        self.write_all(&[0; 3 * BLOCK as usize][..length as usize])
    }

    pub fn finish(mut self) -> io::Result<W> {
        self.pad(2)?;
        Ok(self.out)
    }
}

impl<W: Write> Write for Archive<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.out.write(bytes)?;
        self.position += written as u64;
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}

/// A header, and pax records for what does not fit into it.
struct Entry {
    header: Header,
    records: Vec<u8>,
}

impl Entry {
    fn new(kind: EntryType, Attributes { mode, mtime }: Attributes) -> Self {
        let seconds = (mtime / SECOND).clamp(0, u32::MAX.into());
        let mut header = Header::new_ustar();
        header.set_entry_type(kind);
        header.set_mode(if kind.is_dir() { mode } else { mode & !SET_ID });
        header.set_uid(0);
        header.set_gid(0);
        header.set_size(0);
        header.set_mtime(seconds as u64);
        let mut entry = Self { header, records: Vec::new() };
        if mtime != seconds * SECOND {
            entry.record("mtime", decimal_seconds(mtime).as_bytes());
        }
        entry
    }

    fn sized(mut self, size: u64) -> Self {
        self.header.set_size(size);
        self
    }

    fn named(mut self, path: &Path) -> Self {
        if let Some(whole) = fill(&mut self.header.as_old_mut().name, path) {
            self.record("path", whole);
        }
        self
    }

    fn leading_to(mut self, target: &Path) -> Self {
        if let Some(whole) = fill(&mut self.header.as_old_mut().linkname, target) {
            self.record("linkpath", whole);
        }
        self
    }

    /// A record starts with its length, and that counts its own digits.
    fn record(&mut self, key: &str, value: &[u8]) {
        let digits = |number: usize| number.ilog10() as usize + 1;
        let rest = key.len() + value.len() + " =\n".len();
        let length = rest + digits(rest + digits(rest));
        for part in [format!("{length} {key}=").as_bytes(), value, b"\n"] {
            self.records.extend_from_slice(part);
        }
    }
}

/// Copies what fits, and returns the whole path if it did not fit.
fn fill<'p>(field: &mut [u8], path: &'p Path) -> Option<&'p [u8]> {
    let path = path.as_os_str().as_bytes();
    let fitting = path.len().min(field.len());
    field[..fitting].copy_from_slice(&path[..fitting]);
    (fitting < path.len()).then_some(path)
}

fn decimal_seconds(time: Time) -> String {
    let sign = if time < 0 { "-" } else { "" };
    format!("{sign}{}.{:09}", (time / SECOND).abs(), (time % SECOND).abs())
}
