//! The files of a chain's layers.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, ErrorKind, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use zstd::{Decoder, Encoder};

use crate::blocks::Blocks;
use crate::contents::Contents;
use crate::draft::{Draft, PARTIAL, create_folder};
use crate::index::Index;
use crate::manifest::{self, Format};
use crate::pool::Pool;
use crate::recipe::Recipe;
use crate::report::Meter;
use crate::section::Section;

/// How much of a file is read or written at a time.
pub const BUFFER_BYTES: usize = 128 << 10;
const MANIFEST_LEVEL: i32 = 1;

const SUFFIX: &str = ".layer";
const FORMAT_1_SUFFIX: &str = ".tar.zst";

/// A chain's folder of layers, private to the server. One save at a time may write to it.
#[derive(Clone, Debug)]
pub struct Layers {
    folder: PathBuf,
    pool: Option<Pool>,
}

impl Layers {
    /// The first save creates the folder. Each new layer stores all of its own contents, so a full layer is one file
    /// that needs no other.
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, pool: None }
    }

    /// Like [`Self::new`], but new layers use the chunks that the chain or the pool has already.
    pub fn sharing(folder: PathBuf, pool: Pool) -> Self {
        Self { folder, pool: Some(pool) }
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn pool(&self) -> Option<&Pool> {
        self.pool.as_ref()
    }

    /// The name by which the pool knows the chain.
    pub(crate) fn chain(&self) -> Result<&str> {
        self.folder.file_name().and_then(|name| name.to_str()).context("the folder of layers has no name")
    }

    pub fn path(&self, name: &str) -> Result<PathBuf> {
        ensure!(Pool::origin_of(name).is_none(), "{name:?} cannot name a layer");
        let path = layer_in(&self.folder, name)?;
        let of_format_1 = self.folder.join(format!("{name}{FORMAT_1_SUFFIX}"));
        Ok(if of_format_1.exists() { of_format_1 } else { path })
    }

    /// Like [`Self::path`], but also for a layer of the pool. Without a pool, a copy of that belongs in the folder.
    pub fn source_path(&self, name: &str) -> Result<PathBuf> {
        match Pool::origin_of(name) {
            Some(_) => layer_in(self.pool().map_or(&self.folder, |pool| pool.folder()), name),
            None => self.path(name),
        }
    }

    /// The layer's path while it is being written.
    pub fn partial_path(&self, name: &str) -> Result<PathBuf> {
        Ok(layer_in(&self.folder, name)?.with_added_extension(PARTIAL))
    }

    /// The layer that this one builds on.
    pub fn parent_of(&self, name: &str) -> Result<Option<String>> {
        let path = self.path(name)?;
        Ok(open_manifest(&path).with_context(|| cannot_read(&path))?.parent)
    }

    /// The other layers whose chunks this one uses. Their own parents and sources are not needed for that.
    pub fn sources_of(&self, name: &str) -> Result<Vec<String>> {
        let path = self.path(name)?;
        let read = || match open_manifest(&path)?.format {
            Format::Archive => anyhow::Ok(Vec::new()),
            Format::Chunks => Ok(Recipe::read(&File::open(&path)?)?.sources().to_vec()),
        };
        read().with_context(|| cannot_read(&path))
    }

    /// Checks a layer's contents, and its own and its ancestors' manifests, against their checksums.
    pub fn verify(&self, name: &str) -> Result<()> {
        let meter = Meter::silent();
        self.load(name, &meter)?;
        let path = self.path(name)?;
        if open_manifest(&path)?.format == Format::Archive {
            return Contents::open(self, &path, &meter)?.verify();
        }
        let own = open_blocks(&path)?;
        let recipe = Recipe::read(&own.file).with_context(|| cannot_read(&path))?;
        own.check_places(recipe.places_in(None), &meter).with_context(|| cannot_read(&path))?;
        recipe.sources().iter().try_for_each(|source| self.check_source(source, &recipe, &meter).map(drop))
    }

    /// Checks that a source has what the recipe takes from it.
    pub(crate) fn check_source(&self, name: &str, recipe: &Recipe, meter: &Meter) -> Result<File> {
        let path = self.source_path(name)?;
        let blocks = open_blocks(&path)?;
        blocks.check_places(recipe.places_in(Some(name)), meter).with_context(|| cannot_read(&path))?;
        Ok(blocks.file)
    }

    /// The names and paths of the layers of every format.
    pub(crate) fn all_layers(&self) -> io::Result<Vec<(String, PathBuf)>> {
        Ok([list(&self.folder, FORMAT_1_SUFFIX)?, layers_in(&self.folder)?].concat())
    }

    /// Creates the folder, or frees the space of what killed saves left in it.
    pub(crate) fn prepare(&self) -> io::Result<()> {
        create_folder(&self.folder)?;
        remove_drafts(&self.folder)
    }

    pub(crate) fn draft(&self, name: &str) -> Result<Draft> {
        let path = self.path(name)?;
        if path.try_exists()? {
            return Err(io::Error::new(ErrorKind::AlreadyExists, "the layer exists, and layers never change").into());
        }
        Ok(Draft::create(&path)?)
    }

    /// Replays the manifests of a layer and its ancestors. Their contents are not read.
    pub(crate) fn load(&self, layer: &str, meter: &Meter) -> Result<(Chain<'_>, Index)> {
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
        Ok((Chain { layers: self, paths }, index))
    }
}

/// The path of a layer of format 2.
pub fn layer_in(folder: &Path, name: &str) -> Result<PathBuf> {
    ensure!(!name.is_empty() && !name.contains(['/', '\0']), "{name:?} cannot name a layer");
    Ok(folder.join(format!("{name}{SUFFIX}")))
}

/// The names and paths of the layers of format 2.
pub fn layers_in(folder: &Path) -> io::Result<Vec<(String, PathBuf)>> {
    list(folder, SUFFIX)
}

/// A folder that does not exist has no files.
fn list(folder: &Path, suffix: &str) -> io::Result<Vec<(String, PathBuf)>> {
    let entries = match fs::read_dir(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries?,
    };
    let mut files = Vec::new();
    for entry in entries {
        let entry = entry?;
        if let Some(name) = entry.file_name().to_str().and_then(|name| name.strip_suffix(suffix)) {
            files.push((name.to_owned(), entry.path()));
        }
    }
    Ok(files)
}

pub fn remove_drafts(folder: &Path) -> io::Result<()> {
    list(folder, &format!(".{PARTIAL}"))?.into_iter().try_for_each(|(_, path)| fs::remove_file(path))
}

pub fn cannot_read(layer: &Path) -> String {
    format!("cannot read the layer {}", layer.display())
}

/// Makes a zstd frame with a checksum.
pub fn encoder() -> io::Result<Encoder<'static, Vec<u8>>> {
    let mut encoder = Encoder::new(Vec::new(), MANIFEST_LEVEL)?;
    encoder.include_checksum(true)?;
    Ok(encoder)
}

pub fn compress(bytes: &[u8]) -> io::Result<Vec<u8>> {
    let mut encoder = encoder()?;
    // The encoder then takes no more memory than these bytes need.
    encoder.set_pledged_src_size(Some(bytes.len() as u64))?;
    encoder.write_all(bytes)?;
    encoder.finish()
}

pub fn open_manifest(layer: &Path) -> Result<manifest::Reader<impl BufRead + use<>>> {
    let mut file = File::open(layer)?;
    file.seek(SeekFrom::Start(Section::Manifest.find(&file)?.start))?;
    manifest::Reader::new(BufReader::new(Decoder::new(file)?.single_frame()))
}

pub fn open_blocks(layer: &Path) -> Result<Blocks> {
    File::open(layer).map_err(Into::into).and_then(Blocks::of).with_context(|| cannot_read(layer))
}

/// A layer's ancestors and then itself.
pub struct Chain<'a> {
    layers: &'a Layers,
    paths: Vec<PathBuf>,
}

impl Chain<'_> {
    pub fn length(&self) -> usize {
        self.paths.len()
    }

    pub fn open<'a>(&'a self, generation: usize, meter: &'a Meter) -> Result<Contents<'a>> {
        let path = self.paths.get(generation).context("a manifest refers to a layer outside its chain")?;
        Contents::open(self.layers, path, meter)
    }
}
