//! The text in which a layer names its format and its parent, and lists its changes.

use std::ffi::{OsStr, OsString};
use std::io::{self, BufRead, Read, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;
use std::str::{FromStr, Split};

use anyhow::{Context, Result, bail, ensure};

use crate::digest::Digest;
use crate::holes::MAX_EXTENTS;
use crate::index::{Attributes, Body, Change, Index, Leaf, Node, Origin, Shape};
use crate::path::{Ancestry, MAX_PATH_BYTES, TreePath};
use crate::stamp::Stamp;

const MAGIC: &str = "zeroshot-snapshot";
/// Enough for a line with the most extents and the longest path.
const MAX_LINE: u64 = (48 * MAX_EXTENTS + 3 * MAX_PATH_BYTES) as u64;
/// The limit for one name, and for a symlink's target. No system call takes more.
const MAX_NAME_BYTES: usize = 4096;
/// A path with more names is written as its difference from the one before. Earlier releases read no path so deep.
const MAX_WHOLE_DEPTH: usize = 257;

/// How a layer stores its contents.
#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    /// As a tar archive. Only earlier releases wrote this.
    Archive = 1,
    Chunks = 2,
}

pub struct Writer<W> {
    pub out: W,
    last: Ancestry,
}

impl<W: Write> Writer<W> {
    pub fn new(out: W) -> Self {
        Self { out, last: Ancestry::default() }
    }

    pub fn head(&mut self, parent: Option<&str>) -> io::Result<()> {
        writeln!(self.out, "{MAGIC} {}", Format::Chunks as u32)?;
        match parent {
            Some(parent) => {
                write!(self.out, "parent ")?;
                write_escaped(&mut self.out, parent.as_ref())?;
            }
            None => write!(self.out, "full")?,
        }
        writeln!(self.out)
    }

    pub fn change(&mut self, path: &TreePath, change: &Change) -> io::Result<()> {
        match change {
            Change::Gone => self.start("gone", path)?,
            Change::Folder { attributes, .. } => self.start_with("folder", path, *attributes)?,
            Change::Leaf(leaf) => return self.leaf(path, leaf),
        }
        writeln!(self.out)
    }

    pub fn all_leaves(&mut self, index: &Index) -> io::Result<()> {
        index.walk().try_for_each(|(path, node)| match node {
            Node::Leaf(leaf) => self.leaf(&path, leaf),
            Node::Folder(_) => Ok(()),
        })
    }

    fn leaf(&mut self, path: &TreePath, leaf: &Leaf) -> io::Result<()> {
        let word = match leaf.body {
            Body::File(Shape { sparse: None, .. }) => "file",
            Body::File(_) => "sparse",
            Body::Symlink(_) => "symlink",
            Body::Fifo => "fifo",
        };
        self.start_with(word, path, leaf.attributes)?;
        match leaf.stamp {
            Some(Stamp { inode, size, mtime, ctime }) => write!(self.out, " {inode},{size},{mtime},{ctime}")?,
            None => write!(self.out, " -")?,
        }
        if let (Some(_), Some(Digest(digest))) = (leaf.stamp, leaf.digest) {
            write!(self.out, ",{digest}")?;
        }
        write!(self.out, " {} {}", leaf.origin.generation, leaf.origin.offset)?;
        match &leaf.body {
            Body::File(Shape { size, sparse }) => {
                write!(self.out, " {size}")?;
                for extent in sparse.iter().flatten() {
                    write!(self.out, " {},{}", extent.start, extent.end)?;
                }
            }
            Body::Symlink(target) => {
                write!(self.out, " ")?;
                write_escaped(&mut self.out, target.as_os_str())?;
            }
            Body::Fifo => {}
        }
        writeln!(self.out)
    }

    fn start(&mut self, word: &str, path: &TreePath) -> io::Result<()> {
        write!(self.out, "{word} ")?;
        let mut omitted = self.last.move_to(path);
        if path.is_root() {
            return write!(self.out, ".");
        }
        if path.depth() > MAX_WHOLE_DEPTH {
            omitted = omitted.min(path.depth() - 1);
            write!(self.out, "/{omitted}/")?;
        } else {
            omitted = 0;
        }
        for (number, name) in self.last.names_after(omitted).enumerate() {
            if number > 0 {
                self.out.write_all(b"/")?;
            }
            write_escaped(&mut self.out, name)?;
        }
        Ok(())
    }

    fn start_with(&mut self, word: &str, path: &TreePath, attributes: Attributes) -> io::Result<()> {
        self.start(word, path)?;
        write!(self.out, " {:o} {}", attributes.mode, attributes.mtime)
    }
}

fn write_escaped(out: &mut impl Write, text: &OsStr) -> io::Result<()> {
    text.as_bytes().iter().try_for_each(|&byte| match byte {
        b'!'..=b'~' if byte != b'%' => out.write_all(&[byte]),
        _ => write!(out, "%{byte:02X}"),
    })
}

/// Trusts nothing: the paths that it gives stay inside the tree, and extents inside their file.
pub struct Reader<R> {
    input: R,
    line: String,
    last: Ancestry,
    pub format: Format,
    pub parent: Option<String>,
}

impl<R: BufRead> Reader<R> {
    pub fn new(mut input: R) -> Result<Self> {
        let mut line = String::new();
        let mut fields = next_line(&mut input, &mut line)?.context("the manifest is empty")?;
        ensure!(fields.word()? == MAGIC, "it is not a snapshot layer");
        let format = match fields.number::<u32>()? {
            1 => Format::Archive,
            2 => Format::Chunks,
            other => bail!("it has format {other}, and this version reads only formats 1 and 2"),
        };
        let mut fields = next_line(&mut input, &mut line)?.context("the manifest names no parent")?;
        let parent = match fields.word()? {
            "full" => None,
            "parent" => Some(String::from_utf8(fields.unescaped()?)?),
            word => bail!("the manifest has {word:?} in place of a parent"),
        };
        Ok(Self { input, line, last: Ancestry::default(), format, parent })
    }

    pub fn next_change(&mut self) -> Result<Option<(TreePath, Change)>> {
        let Some(mut fields) = next_line(&mut self.input, &mut self.line)? else { return Ok(None) };
        let word = fields.word()?;
        let path = fields.path(&self.last)?;
        self.last.move_to(&path);
        let change = fields.change(word).with_context(|| format!("the entry for {path} is malformed"))?;
        Ok(Some((path, change)))
    }
}

fn next_line<'a>(input: &mut impl BufRead, line: &'a mut String) -> Result<Option<Fields<'a>>> {
    line.clear();
    if input.take(MAX_LINE).read_line(line)? == 0 {
        return Ok(None);
    }
    let line = line.strip_suffix('\n').context("a line of the manifest has no end")?;
    Ok(Some(Fields(line.split(' '))))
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

    /// `last` is the path of the line before.
    fn path(&mut self, last: &Ancestry) -> Result<TreePath> {
        let bytes = self.unescaped()?;
        if bytes == b"." {
            return Ok(TreePath::default());
        }
        let mut names = bytes.split(|&byte| byte == b'/').map(OsStr::from_bytes).peekable();
        let mut shared = 0;
        if names.next_if(|name| name.is_empty()).is_some() {
            let number = names.next().and_then(|number| number.to_str()?.parse().ok());
            shared = number.context("a path is absolute")?;
        }
        for known in last.names_after(shared) {
            if names.next_if_eq(&known).is_none() {
                break;
            }
            shared += 1;
        }

        let mut path = last.prefix(shared).context("a path shares more names than the one before has")?;
        for name in names {
            ensure!(name.len() <= MAX_NAME_BYTES, "a name is too long");
            path = path.join(name.into());
            ensure!(!matches!(name.as_bytes(), b"" | b"." | b".."), "{path} is not a plain path inside the tree");
            ensure!(path.length() <= MAX_PATH_BYTES, "{path} is too long");
        }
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
        let (stamp, digest) = self.stamp()?;
        let origin = Origin { generation: self.number()?, offset: self.number()? };
        let body = match word {
            "file" | "sparse" => Body::File(self.shape(word == "sparse")?),
            "symlink" => Body::Symlink(self.target()?.into()),
            "fifo" => Body::Fifo,
            _ => bail!("{word:?} is no kind of entry"),
        };
        Ok(Change::Leaf(Box::new(Leaf { attributes, stamp, digest, origin, body })))
    }

    fn stamp(&mut self) -> Result<(Option<Stamp>, Option<Digest>)> {
        let mut parts = match self.word()? {
            "-" => return Ok((None, None)),
            parts => Fields(parts.split(',')),
        };
        let stamp =
            Stamp { inode: parts.number()?, size: parts.number()?, mtime: parts.number()?, ctime: parts.number()? };
        let digest = parts.0.next().map(str::parse).transpose()?;
        Ok((Some(stamp), digest.map(Digest)))
    }

    fn shape(&mut self, is_sparse: bool) -> Result<Shape> {
        let size = u64::try_from(self.number::<i64>()?)?;
        let mut previous_end = 0;
        let extents = self.0.by_ref().map(|extent| {
            let mut bounds = Fields(extent.split(','));
            let start = bounds.number()?;
            let end = bounds.number()?;
            ensure!([previous_end, start, end, size].is_sorted(), "an extent is out of place");
            ensure!(start < end, "an extent is empty");
            previous_end = end;
            Ok(start..end)
        });
        Ok(Shape { size, sparse: is_sparse.then(|| extents.collect()).transpose()? })
    }
}
