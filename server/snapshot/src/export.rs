//! Joins a chain of layers into one `tar.gz`.

use std::io::{self, BufWriter, ErrorKind, Write};

use anyhow::Result;
use flate2::Compression;
use flate2::write::GzEncoder;

use crate::archive::Archive;
use crate::index::{Body, Index, Leaf, Node};
use crate::layers::{BUFFER_BYTES, Chain, Layers};
use crate::path::PathText;
use crate::report::Meter;

/// Writes the whole tree as of `layer`. After an error, neither the tar nor the gzip stream has its ending.
pub fn export(layers: &Layers, layer: &str, out: impl Write) -> Result<()> {
    let mut gzip = Gzip(GzEncoder::new(ClosableWriter(Some(out)), Compression::fast()));
    export_tar(layers, layer, &mut gzip.0)?;
    gzip.0.try_finish()?;
    Ok(gzip.0.get_mut().flush()?)
}

/// Like [`export`], but not compressed.
pub fn export_tar(layers: &Layers, layer: &str, out: impl Write) -> Result<()> {
    let meter = Meter::silent();
    let (chain, mut index) = layers.load(layer, &meter)?;
    let mut archive = Archive::new(BufWriter::with_capacity(BUFFER_BYTES, out));
    // tar gives a folder its mode and time on leaving it, so the files, which come in any order, go first.
    add_files(&mut archive, &chain, &mut index, &meter)?;
    add_folders_and_symlinks(&mut archive, &index)?;
    archive.finish()?.into_inner().map_err(|error| error.into_error())?;
    Ok(())
}

fn add_files(archive: &mut Archive<impl Write>, chain: &Chain, index: &mut Index, meter: &Meter) -> Result<()> {
    let mut first_text = PathText::default();
    let mut link_text = PathText::default();
    let mut files = index.leaves_by_origin();
    files.retain(|(_, leaf)| !is_symlink(leaf));
    for files in files.chunk_by(|(_, a), (_, b)| a.origin.generation == b.origin.generation) {
        let mut contents = chain.open(files[0].1.origin.generation, meter)?;
        for links in files.chunk_by(|(_, a), (_, b)| a.origin == b.origin) {
            let (first_path, leaf) = &links[0];
            let first = first_text.of(first_path);
            archive.leaf(first, leaf.attributes, &leaf.body)?;
            if let Body::File(shape) = &leaf.body {
                contents.read(leaf.origin.offset, shape, |piece, _| archive.write_all(piece))?;
            }
            for (path, _) in &links[1..] {
                archive.hard_link(link_text.of(path), leaf.attributes, first)?;
            }
        }
        contents.verify()?;
    }
    Ok(())
}

/// tar puts off making some symlinks, and gets a folder's mode and time right only if they follow its entry.
/// No symlink is written as a hard link, since an ordinary user's tar cannot link into a folder without permission.
fn add_folders_and_symlinks(archive: &mut Archive<impl Write>, index: &Index) -> io::Result<()> {
    let mut text = PathText::default();
    index.walk().try_for_each(|(path, node)| match node {
        Node::Folder(id) => archive.folder(text.of(&path), index.folder(*id).attributes),
        Node::Leaf(leaf) if is_symlink(leaf) => archive.leaf(text.of(&path), leaf.attributes, &leaf.body),
        Node::Leaf(_) => Ok(()),
    })
}

fn is_symlink(leaf: &Leaf) -> bool {
    matches!(leaf.body, Body::Symlink(_))
}

/// A dropped `GzEncoder` ends its stream, so a partial export would look complete. This closes the writer first.
struct Gzip<W: Write>(GzEncoder<ClosableWriter<W>>);

impl<W: Write> Drop for Gzip<W> {
    fn drop(&mut self) {
        self.0.get_mut().close();
    }
}

/// Fails every write once it has been closed.
struct ClosableWriter<W>(Option<W>);

impl<W> ClosableWriter<W> {
    fn close(&mut self) {
        self.0 = None;
    }
}

impl<W: Write> Write for ClosableWriter<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.as_mut().ok_or(ErrorKind::BrokenPipe)?.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.as_mut().ok_or(ErrorKind::BrokenPipe)?.flush()
    }
}
