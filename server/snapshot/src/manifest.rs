//! The text in which a layer names its format and its parent, and lists its changes.

use std::ffi::OsString;
use std::io::{self, BufRead, Read, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::str::{FromStr, Split};

use anyhow::{Context, Result, bail, ensure};

use crate::index::{Attributes, Body, Change, Index, Leaf, MAX_DEPTH, Node, Origin, Shape};
use crate::pack::MAX_EXTENTS;
use crate::stamp::Stamp;

const MAGIC: &str = "zeroshot-snapshot";
const FORMAT: u32 = 1;
/// Room for the most extents, and the longest path beside them.
const MAX_LINE: u64 = 64 * MAX_EXTENTS as u64;
/// Of one name, or of a symlink's target. No system call takes more.
const MAX_NAME_BYTES: usize = 4096;

pub struct Writer<W>(pub W);

impl<W: Write> Writer<W> {
    pub fn head(&mut self, parent: Option<&str>) -> io::Result<()> {
        writeln!(self.0, "{MAGIC} {FORMAT}")?;
        match parent {
            Some(parent) => self.start("parent", parent.as_ref())?,
            None => write!(self.0, "full")?,
        }
        writeln!(self.0)
    }

    pub fn change(&mut self, path: &Path, change: &Change) -> io::Result<()> {
        match change {
            Change::Gone => self.start("gone", path)?,
            Change::Folder { attributes, .. } => self.start_with("folder", path, *attributes)?,
            Change::Leaf(leaf) => return self.leaf(path, leaf),
        }
        writeln!(self.0)
    }

    pub fn all_leaves(&mut self, index: &Index) -> io::Result<()> {
        index.walk().try_for_each(|(path, node)| match node {
            Node::Leaf(leaf) => self.leaf(&path, leaf),
            Node::Folder(_) => Ok(()),
        })
    }

    fn leaf(&mut self, path: &Path, leaf: &Leaf) -> io::Result<()> {
        let word = match leaf.body {
            Body::File(Shape { sparse: None, .. }) => "file",
            Body::File(_) => "sparse",
            Body::Symlink(_) => "symlink",
            Body::Fifo => "fifo",
        };
        self.start_with(word, path, leaf.attributes)?;
        match leaf.stamp {
            Some(Stamp { inode, size, mtime, ctime }) => write!(self.0, " {inode},{size},{mtime},{ctime}")?,
            None => write!(self.0, " -")?,
        }
        write!(self.0, " {} {}", leaf.origin.generation, leaf.origin.offset)?;
        match &leaf.body {
            Body::File(Shape { size, sparse }) => {
                write!(self.0, " {size}")?;
                for extent in sparse.iter().flatten() {
                    write!(self.0, " {},{}", extent.start, extent.end)?;
                }
            }
            Body::Symlink(target) => self.escaped(target)?,
            Body::Fifo => {}
        }
        writeln!(self.0)
    }

    fn start(&mut self, word: &str, path: &Path) -> io::Result<()> {
        self.0.write_all(word.as_bytes())?;
        self.escaped(if path.as_os_str().is_empty() { Path::new(".") } else { path })
    }

    fn start_with(&mut self, word: &str, path: &Path, attributes: Attributes) -> io::Result<()> {
        self.start(word, path)?;
        write!(self.0, " {:o} {}", attributes.mode, attributes.mtime)
    }

    fn escaped(&mut self, path: &Path) -> io::Result<()> {
        self.0.write_all(b" ")?;
        path.as_os_str().as_bytes().iter().try_for_each(|&byte| match byte {
            b'!'..=b'~' if byte != b'%' => self.0.write_all(&[byte]),
            _ => write!(self.0, "%{byte:02X}"),
        })
    }
}

/// Trusts nothing: the paths that it gives stay inside the tree, and extents inside their file.
pub struct Reader<R> {
    input: R,
    line: String,
    pub parent: Option<String>,
}

impl<R: BufRead> Reader<R> {
    pub fn new(input: R) -> Result<Self> {
        let mut reader = Self { input, line: String::new(), parent: None };
        let mut fields = reader.next_line()?.context("the manifest is empty")?;
        ensure!(fields.word()? == MAGIC, "it is not a snapshot layer");
        let format: u32 = fields.number()?;
        ensure!(format == FORMAT, "it has format {format}, and this version reads only format {FORMAT}");
        let mut fields = reader.next_line()?.context("the manifest names no parent")?;
        reader.parent = match fields.word()? {
            "full" => None,
            "parent" => Some(String::from_utf8(fields.unescaped()?)?),
            word => bail!("the manifest has {word:?} in place of a parent"),
        };
        Ok(reader)
    }

    pub fn next_change(&mut self) -> Result<Option<(PathBuf, Change)>> {
        let Some(mut fields) = self.next_line()? else { return Ok(None) };
        let (word, path) = (fields.word()?, fields.path()?);
        let change = fields.change(word).with_context(|| format!("the entry for {path:?} is malformed"))?;
        Ok(Some((path, change)))
    }

    fn next_line(&mut self) -> Result<Option<Fields<'_>>> {
        self.line.clear();
        if self.input.by_ref().take(MAX_LINE).read_line(&mut self.line)? == 0 {
            return Ok(None);
        }
        let line = self.line.strip_suffix('\n').context("a line of the manifest has no end")?;
        Ok(Some(Fields(line.split(' '))))
    }
}

struct Fields<'a>(Split<'a, char>);

impl<'a> Fields<'a> {
    fn word(&mut self) -> Result<&'a str> {
        self.0.next().context("a field is missing")
    }

    fn number<N: FromStr<Err = std::num::ParseIntError>>(&mut self) -> Result<N> {
        Ok(self.word()?.parse()?)
    }

    fn unescaped(&mut self) -> Result<Vec<u8>> {
        let mut pieces = self.word()?.split('%');
        let mut bytes = Vec::from(pieces.next().unwrap_or_default());
        for piece in pieces {
            let (code, rest) = piece.split_at_checked(2).context("an escape is cut short")?;
            bytes.push(u8::from_str_radix(code, 16)?);
            bytes.extend(rest.as_bytes());
        }
        ensure!(!bytes.is_empty() && !bytes.contains(&0), "a name is empty or holds a NUL");
        Ok(bytes)
    }

    fn path(&mut self) -> Result<PathBuf> {
        let bytes = self.unescaped()?;
        if bytes == b"." {
            return Ok(PathBuf::new());
        }
        let names = || bytes.split(|&byte| byte == b'/');
        ensure!(names().all(|name| name.len() <= MAX_NAME_BYTES), "a name is too long");
        let is_plain = names().all(|name| !matches!(name, b"" | b"." | b".."));
        let depth = names().count() - 1;
        let path = PathBuf::from(OsString::from_vec(bytes));
        ensure!(is_plain, "{path:?} is not a plain path inside the tree");
        ensure!(depth <= MAX_DEPTH, "{path:?} is more than {MAX_DEPTH} folders deep");
        Ok(path)
    }

    fn target(&mut self) -> Result<PathBuf> {
        let bytes = self.unescaped()?;
        ensure!(bytes.len() <= MAX_NAME_BYTES, "its target is too long");
        Ok(OsString::from_vec(bytes).into())
    }

    fn change(&mut self, word: &str) -> Result<Change> {
        if word == "gone" {
            return Ok(Change::Gone);
        }
        let attributes = Attributes { mode: u32::from_str_radix(self.word()?, 8)? & 0o7777, mtime: self.number()? };
        if word == "folder" {
            return Ok(Change::Folder { attributes, listed: None });
        }
        let stamp = self.stamp()?;
        let origin = Origin { generation: self.number()?, offset: self.number()? };
        let body = match word {
            "file" | "sparse" => Body::File(self.shape(word == "sparse")?),
            "symlink" => Body::Symlink(self.target()?.into()),
            "fifo" => Body::Fifo,
            _ => bail!("{word:?} is no kind of entry"),
        };
        Ok(Change::Leaf(Box::new(Leaf { attributes, stamp, origin, body })))
    }

    fn stamp(&mut self) -> Result<Option<Stamp>> {
        let mut parts = match self.word()? {
            "-" => return Ok(None),
            parts => Fields(parts.split(',')),
        };
        let (inode, size) = (parts.number()?, parts.number()?);
        Ok(Some(Stamp { inode, size, mtime: parts.number()?, ctime: parts.number()? }))
    }

    fn shape(&mut self, is_sparse: bool) -> Result<Shape> {
        let size = u64::try_from(self.number::<i64>()?)?;
        let mut previous_end = 0;
        let extents = self.0.by_ref().map(|extent| {
            let mut bounds = Fields(extent.split(','));
            let (start, end) = (bounds.number()?, bounds.number()?);
            ensure!([previous_end, start, end, size].is_sorted(), "an extent is out of place");
            ensure!(start < end, "an extent is empty");
            previous_end = end;
            Ok(start..end)
        });
        Ok(Shape { size, sparse: is_sparse.then(|| extents.collect()).transpose()? })
    }
}
