//! A little disk space that the ledger holds back, so that it can still record what matters when the disk is full.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use tokio::task::spawn_blocking;
use zeroshot_worker::host::free_bytes;

/// The second part is apart because whatever filled the disk may also take the room that the first gives up.
#[derive(Clone, Copy)]
pub enum Part {
    ForEndings,
    ForRemovals,
}

const PART_BYTES: u64 = 2 << 20;

#[derive(Clone)]
pub struct Ballast {
    folder: PathBuf,
}

impl Ballast {
    pub fn beside(file: &Path) -> Self {
        Self { folder: file.parent().unwrap_or(file).to_owned() }
    }

    /// Takes what is not held, if the disk has room to spare. Returns whether all is held.
    pub async fn hold(&self) -> bool {
        let files = [Part::ForRemovals, Part::ForEndings].map(|part| self.file(part));
        let folder = self.folder.clone();
        let hold = move |file: &PathBuf| {
            fs::metadata(file).is_ok_and(|held| held.len() == PART_BYTES)
                || free_bytes(&folder) >= 2 * PART_BYTES && fill(file).is_ok()
        };
        spawn_blocking(move || files.iter().all(hold)).await.unwrap_or(false)
    }

    /// Gives a part up if the disk is full. Returns whether it was held until now.
    pub async fn spend(&self, part: Part) -> bool {
        let (folder, file) = (self.folder.clone(), self.file(part));
        spawn_blocking(move || free_bytes(&folder) < PART_BYTES && fs::remove_file(file).is_ok()).await.unwrap_or(false)
    }

    fn file(&self, part: Part) -> PathBuf {
        self.folder.join(match part {
            Part::ForEndings => "reserve-for-endings",
            Part::ForRemovals => "reserve-for-removals",
        })
    }
}

fn fill(file: &Path) -> io::Result<u64> {
    io::copy(&mut io::repeat(0xff).take(PART_BYTES), &mut File::create(file)?)
}
