//! The storage folder: what lies where, and how things leave it.

mod deletions;
mod lock;
mod patches;
mod temp_path;

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use tokio::task::spawn_blocking;
use uuid::Uuid;
use zeroshot_protocol::ids::RunId;
use zeroshot_worker::host::{RunFolder, free_bytes, remove_trees};

use self::deletions::Deletions;
pub use self::lock::StorageLock;
pub use self::patches::StoredPatch;
pub use self::temp_path::TempPath;

#[derive(Clone)]
pub struct Storage(PathBuf, Deletions);

impl Storage {
    pub fn at(path: PathBuf) -> Self {
        Self(path, Deletions::default())
    }

    /// A storage that a server has made, and may be using.
    pub fn existing(path: Option<&Path>) -> anyhow::Result<Self> {
        let storage = Self::at(chosen_path(path)?);
        let has =
            |file: PathBuf| file.try_exists().with_context(|| format!("cannot look into {}", storage.0.display()));
        let has_ledger = has(storage.ledger())? || has(storage.database_marker())?;
        ensure!(has_ledger, "{} is not a server's storage (--storage)", storage.0.display());
        Ok(storage)
    }

    /// Like [`Self::existing`], but it makes one if there is none.
    pub fn created(path: Option<&Path>) -> anyhow::Result<Self> {
        let storage = Self::at(chosen_path(path)?);
        storage
            .create_folders()
            .with_context(|| format!("cannot use {} as the storage (--storage)", storage.0.display()))?;
        Ok(storage)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn ledger(&self) -> PathBuf {
        self.0.join("ledger/ledger.sqlite")
    }

    /// It is there if the ledger is in PostgreSQL.
    pub fn database_marker(&self) -> PathBuf {
        self.0.join("ledger/postgres")
    }

    /// Every attempt of a chain has this one path. Without [`Self::fixed_path`], restored virtual environments embed it.
    pub fn run_folder(&self, chain: impl std::fmt::Display) -> RunFolder {
        RunFolder::new(self.0.join(format!("runs/{chain}")))
    }

    /// An empty folder, at which each run sees its own.
    pub fn fixed_path(&self) -> PathBuf {
        self.0.join("run")
    }

    pub fn caches(&self) -> PathBuf {
        self.0.join("caches")
    }

    /// It holds each chain's folder of layers, and the pools.
    pub fn snapshots(&self) -> PathBuf {
        self.0.join("snapshots")
    }

    pub fn pools(&self) -> PathBuf {
        self.0.join("snapshots/pools")
    }

    pub fn layers(&self, chain: RunId) -> PathBuf {
        self.0.join(format!("snapshots/{chain}"))
    }

    pub fn mirrors(&self) -> PathBuf {
        self.0.join("mirrors")
    }

    pub fn patch(&self, run: RunId) -> PathBuf {
        self.0.join(format!("patches/{run}.patch"))
    }

    pub fn trusted_certificates(&self) -> PathBuf {
        self.0.join("trusted.pem")
    }

    /// It holds the socket that workers dial, their program and no secret, since their containers can see it.
    pub fn link(&self) -> PathBuf {
        self.0.join("link")
    }

    /// From which come the link's certificate and the tokens of pods.
    pub fn link_key(&self) -> PathBuf {
        self.0.join("link.key")
    }

    pub fn secret_key(&self) -> PathBuf {
        self.0.join("secret.key")
    }

    /// It holds the sealed secrets of unfinished runs. A backup leaves it out.
    pub fn run_secrets(&self) -> PathBuf {
        self.0.join("run-secrets")
    }

    /// A direct target seals them with this key. A team uses its own.
    pub fn run_secrets_key(&self) -> PathBuf {
        self.0.join("run-secrets.key")
    }

    pub fn placement_marker(&self) -> PathBuf {
        self.0.join("placement")
    }

    /// A new name for something that the next start may remove. It cannot be taken for a run's ID.
    pub fn temporary(&self) -> PathBuf {
        self.0.join(format!("tmp/{}", Uuid::now_v7().simple()))
    }

    pub fn is_temporary(&self, path: &Path) -> bool {
        path.starts_with(self.0.join("tmp"))
    }

    pub fn temporaries(&self) -> anyhow::Result<Vec<PathBuf>> {
        entries(&self.0.join("tmp"))
    }

    /// The chains that have a folder of layers or a run folder.
    pub fn chains_with_files(&self) -> anyhow::Result<Vec<RunId>> {
        let folders = [entries(&self.snapshots())?, entries(&self.0.join("runs"))?].concat();
        Ok(folders.iter().filter_map(|folder| chain_of(folder)).collect())
    }

    /// What takes the room, in bytes.
    pub fn uses(&self) -> [(&'static str, u64); 6] {
        [
            ("History", "ledger"),
            ("Checkpoints", "snapshots"),
            ("Patches", "patches"),
            ("Workspaces", "runs"),
            ("Mirrors", "mirrors"),
            ("Caches", "caches"),
        ]
        .map(|(what, folder)| (what, bytes_in(vec![self.0.join(folder)])))
    }

    pub async fn free_bytes(&self) -> u64 {
        let path = self.0.clone();
        spawn_blocking(move || free_bytes(&path)).await.unwrap_or(u64::MAX)
    }

    /// A workspace that could not be saved stays until its owner acts, and must not keep all other runs waiting
    /// meanwhile. So its room counts as free, as long as a quarter of the minimum really is.
    pub async fn has_room_for_a_run(&self, min_free_bytes: u64) -> bool {
        let free = self.free_bytes().await;
        if free >= min_free_bytes {
            return true;
        }
        if free < min_free_bytes / 4 {
            return false;
        }
        let storage = self.clone();
        let unsaved = spawn_blocking(move || bytes_in(storage.unsaved_workspaces())).await.unwrap_or(0);
        free.saturating_add(unsaved) >= min_free_bytes
    }

    /// The folder of a run that has ended holds nothing but its workspace.
    fn unsaved_workspaces(&self) -> Vec<PathBuf> {
        let mut workspaces = Vec::new();
        for folder in entries(&self.0.join("runs")).unwrap_or_default() {
            let workspace = RunFolder::new(folder.clone()).workspace();
            if entries(&folder).is_ok_and(|found| found.iter().eq([&workspace])) {
                workspaces.push(workspace);
            }
        }
        workspaces
    }

    /// Frees `path` for reuse at once, and returns the work of deleting what was there.
    pub async fn trash(&self, path: PathBuf) -> anyhow::Result<impl Future<Output = anyhow::Result<()>> + use<>> {
        let remove = async |path| anyhow::Ok(spawn_blocking(|| remove_trees([path])).await??);
        let trash = self.temporary();
        // Even a rename can need space.
        if tokio::fs::rename(&path, &trash).await.is_err() {
            remove(path).await?;
        }
        Ok(async move { remove(trash).await })
    }
}

/// Whose run folder or folder of layers this is. `None` for a scratch folder.
pub fn chain_of(folder: &Path) -> Option<RunId> {
    folder.file_name()?.to_str()?.parse().ok()
}

/// For a file that only the server's user may read. After a crash it is there whole, or not at all.
pub fn write_private(file: &Path, bytes: &[u8]) -> std::io::Result<()> {
    fill_private(file, |output| output.write_all(bytes))
}

/// Like [`write_private`], for contents that are not at hand beforehand.
pub fn fill_private(file: &Path, fill: impl FnOnce(&mut File) -> std::io::Result<()>) -> std::io::Result<()> {
    let partial = file.with_extension("partial");
    // A crash may have left one.
    let _ = fs::remove_file(&partial);
    let write = || {
        let mut output = File::options().write(true).create_new(true).mode(0o600).open(&partial)?;
        fill(&mut output)?;
        output.sync_all()?;
        fs::rename(&partial, file)?;
        File::open(file.parent().unwrap_or(file))?.sync_all()
    };
    write().inspect_err(|_| drop(fs::remove_file(&partial)))
}

/// A folder that does not exist has none.
pub fn entries(folder: &Path) -> anyhow::Result<Vec<PathBuf>> {
    match fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect()) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(Vec::new()),
        listed => listed.with_context(|| format!("cannot list {}", folder.display())),
    }
}

/// What vanishes meanwhile, as things do in a live workspace, counts as nothing. Hard links count once.
pub fn bytes_in(mut paths: Vec<PathBuf>) -> u64 {
    let mut total = 0;
    let mut linked = HashSet::new();
    while let Some(path) = paths.pop() {
        match path.symlink_metadata() {
            Ok(metadata) if metadata.is_dir() => paths.extend(entries(&path).unwrap_or_default()),
            Ok(file) if file.nlink() > 1 && !linked.insert((file.dev(), file.ino())) => {}
            metadata => total += metadata.map_or(0, |metadata| metadata.len()),
        }
    }
    total
}

fn chosen_path(given: Option<&Path>) -> anyhow::Result<PathBuf> {
    Ok(match given {
        Some(path) => path.to_owned(),
        None if nix::unistd::geteuid().is_root() => PathBuf::from("/var/lib/zeroshot"),
        None => std::env::home_dir().context("there is no home; give --storage")?.join(".local/state/zeroshot-target"),
    })
}
