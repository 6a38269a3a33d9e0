//! The stored chunks that a save may use in place of its own.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::SystemTime;

use anyhow::Result;

use crate::layers::{Layers, layers_in};
use crate::pool::Pool;
use crate::recipe::MAX_SOURCES;
use crate::section::{Fields, Section, put_counted};
use crate::table::{CHUNK_ENTRY_BYTES, Hash, Place, Table};

/// A smaller save looks for no stored chunks, and offers its own to no other chain. So it writes and syncs one file.
pub const MIN_SHARED_BYTES: u64 = 1 << 20;

/// A catalog takes time and memory, so its size follows that of the save.
const MIN_CHUNKS: u64 = 1 << 16;
const CHUNKS_FOR_EACH_SAVED: u64 = 8;
const MAX_CHUNKS: u64 = 1 << 21;
/// A layer takes sources from two catalogs, each of which has layers of its chain and of its pool.
const MAX_LAYERS_OF_A_KIND: usize = MAX_SOURCES / 4;

#[derive(Default)]
pub struct Catalog {
    layers: Vec<String>,
    /// With an index into `layers`.
    places: HashMap<Hash, (u32, Place)>,
}

impl Catalog {
    /// Takes what [`Layers::catalog`] gives.
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let places = HashMap::with_capacity(bytes.len() / CHUNK_ENTRY_BYTES as usize);
        let mut catalog = Self { layers: Vec::new(), places };
        let mut fields = Fields(bytes);
        while !fields.is_empty() {
            let name = str::from_utf8(fields.counted()?)?;
            // A damaged layer only has nothing to share.
            let Ok(table) = Table::decode(fields.counted()?) else { continue };
            for chunk in table.chunks() {
                catalog.places.entry(chunk.hash).or_insert((catalog.layers.len() as u32, chunk.place));
            }
            catalog.layers.push(name.to_owned());
        }
        Ok(catalog)
    }

    pub fn find(&self, hash: &Hash) -> Option<(&str, Place)> {
        self.places.get(hash).map(|&(layer, place)| (self.layers[layer as usize].as_str(), place))
    }
}

impl Layers {
    /// The names and tables of the layers that a save of about so many chunks may use: first those of the chain, then
    /// those of the pool, each by their last use. It reserves nothing, so a layer is checked when it is published.
    pub fn catalog(&self, chunks: u64) -> Result<Vec<u8>> {
        let mut out = Vec::new();
        let Some(pool) = self.pool() else { return Ok(out) };
        let wanted = chunks.saturating_mul(CHUNKS_FOR_EACH_SAVED).saturating_add(MIN_CHUNKS);
        let max_bytes = (wanted.min(MAX_CHUNKS) * CHUNK_ENTRY_BYTES) as usize;
        let chain = self.chain()?;
        let mut of_others = pool.layers()?;
        of_others.retain(|(name, _)| Pool::origin_of(name).is_some_and(|(of_chain, _)| of_chain != chain));

        for mut layers in [layers_in(self.folder())?, of_others] {
            layers.sort_by_cached_key(|(_, path)| Reverse(last_use(path)));
            for (name, path) in layers.into_iter().take(MAX_LAYERS_OF_A_KIND) {
                // A layer that has gone, is damaged or does not fit is passed over.
                let Ok(file) = File::open(path) else { continue };
                let Ok(table) = Section::Table.read(&file, max_bytes.saturating_sub(out.len())) else { continue };
                put_counted(&mut out, name.as_bytes());
                put_counted(&mut out, &table);
            }
        }
        Ok(out)
    }
}

fn last_use(layer: &Path) -> Option<(i64, i64)> {
    fs::metadata(layer).ok().map(|file| (file.ctime(), file.ctime_nsec()))
}

/// Moves a layer to the front of later catalogs. Setting any of its times updates its change time.
pub fn note_use(layer: &File) {
    // The order only decides what is left out of a full catalog.
    let _ = layer.set_times(fs::FileTimes::new().set_accessed(SystemTime::now()));
}
