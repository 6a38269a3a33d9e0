//! Saves a workspace as incremental layers, and reads it back.

use std::io::Write;
use std::ops::ControlFlow;
use std::path::PathBuf;

use anyhow::bail;

/// A chain's folder of layers, private to the server.
#[derive(Clone, Debug)]
pub struct Layers {
    folder: PathBuf,
}

impl Layers {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder }
    }

    fn unsupported<T>(&self) -> anyhow::Result<T> {
        bail!("this build cannot use the layers in {}", self.folder.display())
    }
}

#[derive(Clone, Debug)]
pub struct Tree {
    pub path: PathBuf,
    pub owner: Option<(u32, u32)>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    pub files: u64,
    pub bytes: u64,
}

pub type Watch<'a> = &'a (dyn Fn(Progress) -> ControlFlow<()> + Sync);

#[derive(Default)]
pub struct Saver {}

#[derive(Debug)]
pub struct Saved {
    pub layer: String,
    pub skipped: Vec<String>,
}

impl Saver {
    pub fn after(layers: &Layers, _layer: &str) -> anyhow::Result<Self> {
        layers.unsupported()
    }

    pub fn save(&mut self, _tree: &Tree, layers: &Layers, _name: &str, _watch: Watch) -> anyhow::Result<Saved> {
        layers.unsupported()
    }
}

pub fn restore(layers: &Layers, _layer: &str, _tree: &Tree, _watch: Watch) -> anyhow::Result<Saver> {
    layers.unsupported()
}

pub fn export(layers: &Layers, _layer: &str, _out: impl Write) -> anyhow::Result<()> {
    layers.unsupported()
}
