//! The files of a chain's layers.
//!
//! A layer is two zstd frames. The first is a tar archive. The second, of the kind that zstd skips, holds the
//! compressed manifest and then its own length, so that it can be found from the file's end.

use std::collections::HashSet;
use std::fs::{self, DirBuilder, File};
use std::io::{self, BufRead, BufReader, BufWriter, ErrorKind, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use zstd::{Decoder, Encoder};

use crate::index::{Index, Shape};
use crate::manifest;
use crate::report::Meter;

/// How much of a file is in memory at a time.
pub const CHUNK: usize = 128 << 10;

const LEVEL: i32 = 1;
const SKIPPABLE_FRAME: u32 = 0x184D_2A50;
const PARTIAL: &str = "partial";

/// A chain's folder of layers, private to the server. One save at a time may write to it.
#[derive(Clone, Debug)]
pub struct Layers {
    folder: PathBuf,
}

impl Layers {
    /// The first save creates the folder.
    pub fn new(folder: PathBuf) -> Self {
        Self { folder }
    }

    pub fn path(&self, name: &str) -> Result<PathBuf> {
        ensure!(!name.is_empty() && !name.contains(['/', '\0']), "{name:?} cannot name a layer");
        Ok(self.folder.join(format!("{name}.tar.zst")))
    }

    /// The layer that this one builds on.
    pub fn parent_of(&self, name: &str) -> Result<Option<String>> {
        let path = self.path(name)?;
        Ok(open_manifest(&path).with_context(|| cannot_read(&path))?.parent)
    }

    /// Stores a layer of `length` bytes that was made elsewhere, durably and atomically.
    pub fn import(&self, name: &str, bytes: impl Read, length: u64) -> Result<()> {
        self.prepare()?;
        let mut draft = self.draft(&self.path(name)?)?;
        let copied = io::copy(&mut BufReader::with_capacity(CHUNK, bytes.take(length)), &mut draft.file)?;
        ensure!(copied == length, "the layer {name} was cut short");
        Ok(draft.commit()?)
    }

    /// The layer's path while it is being written.
    pub fn partial_path(&self, name: &str) -> Result<PathBuf> {
        Ok(self.path(name)?.with_added_extension(PARTIAL))
    }

    /// Creates the folder, or frees the space of what killed saves left in it.
    pub(crate) fn prepare(&self) -> io::Result<()> {
        let folder = std::path::absolute(&self.folder)?;
        let missing = folder.ancestors().take_while(|folder| !folder.exists()).count();
        DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
        folder.ancestors().skip(1).take(missing).try_for_each(sync_folder)?;
        for entry in fs::read_dir(&folder)? {
            let path = entry?.path();
            if path.extension().is_some_and(|extension| extension == PARTIAL) {
                fs::remove_file(path)?;
            }
        }
        Ok(())
    }

    pub(crate) fn draft(&self, path: &Path) -> io::Result<Draft> {
        if path.try_exists()? {
            return Err(io::Error::new(ErrorKind::AlreadyExists, "the layer exists, and layers never change"));
        }
        let partial = path.with_added_extension(PARTIAL);
        let file = File::options().write(true).create_new(true).mode(0o600).open(&partial)?;
        Ok(Draft { file, folder: self.folder.clone(), path: path.into(), remove_on_drop: Some(partial) })
    }

    /// Replays the manifests of a layer and its ancestors. Their archives are not read.
    pub(crate) fn load(&self, layer: &str, meter: &Meter) -> Result<(Chain, Index)> {
        let mut paths = Vec::new();
        let mut seen = HashSet::new();
        let mut next = Some(layer.to_owned());
        while let Some(name) = next {
            let path = self.path(&name)?;
            ensure!(seen.insert(name), "the layer {} is its own ancestor", path.display());
            next = open_manifest(&path).with_context(|| cannot_read(&path))?.parent;
            paths.push(path);
        }
        paths.reverse();

        let mut index = Index::default();
        for path in &paths {
            let mut manifest = open_manifest(path).with_context(|| cannot_read(path))?;
            while let Some((entry, change)) = manifest.next_change().with_context(|| cannot_read(path))? {
                index.apply(&entry, change).with_context(|| cannot_read(path))?;
                meter.report_progress()?;
            }
        }
        Ok((Chain(paths), index))
    }
}

fn sync_folder(folder: &Path) -> io::Result<()> {
    File::open(folder)?.sync_all()
}

fn cannot_read(layer: &Path) -> String {
    format!("cannot read the layer {}", layer.display())
}

fn encoder<W: Write>(out: W) -> io::Result<Encoder<'static, W>> {
    let mut encoder = Encoder::new(out, LEVEL)?;
    encoder.include_checksum(true)?;
    Ok(encoder)
}

/// A layer being written. Unless it is published, it leaves no file.
pub struct Draft {
    file: File,
    folder: PathBuf,
    path: PathBuf,
    /// The file to remove if the draft is dropped before it is durable.
    remove_on_drop: Option<PathBuf>,
}

pub type ManifestWriter = manifest::Writer<BufWriter<Encoder<'static, Vec<u8>>>>;

impl Draft {
    pub fn archive_frame(&self, on_threads: bool) -> io::Result<Encoder<'static, &File>> {
        let mut encoder = encoder(&self.file)?;
        encoder.multithread(if on_threads { 2 } else { 0 })?;
        Ok(encoder)
    }

    /// Adds the manifest after the finished archive, and makes the layer durable under its name.
    pub fn publish(mut self, write_manifest: impl FnOnce(&mut ManifestWriter) -> io::Result<()>) -> io::Result<()> {
        let mut manifest = manifest::Writer::new(BufWriter::new(encoder(Vec::new())?));
        write_manifest(&mut manifest)?;
        let manifest = manifest.out.into_inner()?.finish()?;
        let length = u32::try_from(manifest.len() + size_of::<u32>()).map_err(io::Error::other)?.to_le_bytes();
        self.file.write_all(&[&SKIPPABLE_FRAME.to_le_bytes()[..], &length, &manifest, &length].concat())?;
        self.commit()
    }

    fn commit(mut self) -> io::Result<()> {
        self.file.sync_all()?;
        fs::rename(self.path.with_added_extension(PARTIAL), &self.path)?;
        self.remove_on_drop = Some(self.path.clone());
        sync_folder(&self.folder)?;
        self.remove_on_drop = None;
        Ok(())
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if let Some(path) = &self.remove_on_drop {
            let _ = fs::remove_file(path);
        }
    }
}

fn open_manifest(layer: &Path) -> Result<manifest::Reader<impl BufRead + use<>>> {
    let mut file = File::open(layer)?;
    find_manifest(&mut file).context("it is cut short or damaged")?;
    manifest::Reader::new(BufReader::new(Decoder::new(file)?.single_frame()))
}

fn find_manifest(file: &mut File) -> Result<()> {
    let read_number = |file: &mut File| {
        let mut bytes = [0; 4];
        file.read_exact(&mut bytes).map(|()| u32::from_le_bytes(bytes))
    };
    file.seek(SeekFrom::End(-4))?;
    let length = read_number(file)?;
    let start = file.stream_position()?.checked_sub(u64::from(length) + 8).context("it has no manifest")?;
    file.seek(SeekFrom::Start(start))?;
    ensure!((read_number(file)?, read_number(file)?) == (SKIPPABLE_FRAME, length), "it has no manifest");
    Ok(())
}

/// A layer's ancestors and then itself.
pub struct Chain(Vec<PathBuf>);

impl Chain {
    pub fn length(&self) -> usize {
        self.0.len()
    }

    pub fn open<'a>(&'a self, generation: usize, meter: &'a Meter) -> Result<Contents<'a>> {
        let path = self.0.get(generation).context("a manifest refers to a layer outside its chain")?;
        let decoder = File::open(path).and_then(Decoder::new).with_context(|| cannot_read(path))?;
        Ok(Contents { path, archive: BufReader::with_capacity(CHUNK, decoder.single_frame()), position: 0, meter })
    }
}

/// One pass over a layer's archive. What was read is known to be intact only once `verify` has passed.
pub struct Contents<'a> {
    path: &'a Path,
    archive: BufReader<Decoder<'static, BufReader<File>>>,
    position: u64,
    meter: &'a Meter<'a>,
}

impl Contents<'_> {
    /// Calls `take` with each piece of the file stored at `offset`, and the piece's position in that file.
    pub fn read(
        &mut self,
        offset: u64,
        shape: &Shape,
        mut take: impl FnMut(&[u8], u64) -> io::Result<()>,
    ) -> Result<()> {
        let gap = offset.checked_sub(self.position).context("its files overlap");
        self.advance(gap.with_context(|| cannot_read(self.path))?, |_| Ok(0))?;
        for extent in shape.extents() {
            let mut place = extent.start;
            self.advance(extent.end - extent.start, |piece| {
                take(piece, place)?;
                place += piece.len() as u64;
                Ok(piece.len())
            })?;
        }
        Ok(())
    }

    /// Reads on to the checksum at the frame's end.
    pub fn verify(mut self) -> Result<()> {
        while let length @ 1.. = self.archive.fill_buf().with_context(|| cannot_read(self.path))?.len() {
            self.archive.consume(length);
            self.meter.report_progress()?;
        }
        Ok(())
    }

    /// `take` says how many of the bytes count as progress.
    fn advance(&mut self, mut length: u64, mut take: impl FnMut(&[u8]) -> io::Result<usize>) -> Result<()> {
        while length > 0 {
            let ready = self.archive.fill_buf().with_context(|| cannot_read(self.path))?;
            ensure!(!ready.is_empty(), "{}: it ends within a file", cannot_read(self.path));
            let piece = length.min(ready.len() as u64);
            self.meter.count_bytes(take(&ready[..piece as usize])?)?;
            self.archive.consume(piece as usize);
            self.position += piece;
            length -= piece;
        }
        Ok(())
    }
}
