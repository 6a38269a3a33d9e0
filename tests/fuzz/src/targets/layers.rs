//! The input is a layer's file. Or else, since no change to a file gets past its checksums, it is the manifests of a
//! chain whose layers are named 0, 1 and so on, with a NUL between them.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::ops::ControlFlow;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use zeroshot_snapshot::{Layers, Progress, Tree, export_tar, restore};

const ZSTD_MAGIC: &[u8] = b"\x28\xB5\x2F\xFD";
const NOBODY: u32 = 65_534;
const MOST_BYTES: usize = 1 << 20;
static ARCHIVE: LazyLock<Vec<u8>> = LazyLock::new(|| compress(&[b'x'; 64 << 10]));

pub fn check(input: &[u8]) {
    let scratch = tempfile::tempdir().unwrap();
    let [stored, around, tree, bait] =
        ["layers", "around", "around/tree", "around/bait"].map(|it| scratch.path().join(it));
    // If a restore did get out of its tree, it should not be as root.
    let owner = nix::unistd::geteuid().is_root().then_some((NOBODY, NOBODY));
    fs::set_permissions(&scratch, Permissions::from_mode(0o711)).unwrap();
    for folder in [&stored, &around, &tree, &bait] {
        fs::create_dir(folder).unwrap();
        chown(folder, owner.map(|(user, _)| user), None).unwrap();
    }

    let files = match input.starts_with(ZSTD_MAGIC) {
        true => vec![input.to_vec()],
        false => input.split(|byte| *byte == 0).take(4).map(forge).collect(),
    };
    let (layers, last) = (Layers::new(stored), (files.len() - 1).to_string());
    for (name, file) in files.iter().enumerate() {
        fs::write(layers.path(&name.to_string()).unwrap(), file).unwrap();
    }

    let outside = || {
        [&around, &bait].map(|folder| {
            let (now, names) = (folder.symlink_metadata().unwrap(), folder.read_dir().unwrap().count());
            (now.mode(), now.modified().unwrap(), names)
        })
    };
    let before = outside();
    let watch = |done: Progress| match done.bytes > MOST_BYTES as u64 {
        true => ControlFlow::Break(()),
        false => ControlFlow::Continue(()),
    };
    let restored = restore(&layers, &last, &Tree { path: tree.clone(), owner }, &watch);
    assert_eq!(outside(), before);

    let mut found = BTreeSet::new();
    open_and_list(&tree, Path::new(""), &mut found);
    let mut tar = vec![0; MOST_BYTES];
    if export_tar(&layers, &last, &mut tar[..]).is_ok() && restored.is_ok() {
        assert_eq!(found, paths_in(&tar), "a restore and a download differ");
    }
}

fn compress(bytes: &[u8]) -> Vec<u8> {
    zstd::bulk::compress(bytes, 1).unwrap()
}

fn forge(manifest: &[u8]) -> Vec<u8> {
    let manifest = compress(manifest);
    let length = (manifest.len() as u32 + 4).to_le_bytes();
    [&ARCHIVE[..], b"\x50\x2A\x4D\x18", &length, &manifest, &length].concat()
}

/// A folder that stayed shut could not be removed.
fn open_and_list(folder: &Path, inside: &Path, found: &mut BTreeSet<PathBuf>) {
    fs::set_permissions(folder, Permissions::from_mode(0o700)).unwrap();
    for entry in folder.read_dir().unwrap().map(Result::unwrap) {
        let path = inside.join(entry.file_name());
        if entry.file_type().unwrap().is_dir() {
            open_and_list(&entry.path(), &path, found);
        }
        found.insert(path);
    }
}

fn paths_in(tar: &[u8]) -> BTreeSet<PathBuf> {
    let mut archive = tar::Archive::new(tar);
    let (mut paths, mut long_name) = (BTreeSet::new(), None);
    // The library cuts a pax record at any line end, and a name may hold one.
    for mut entry in archive.entries().unwrap().raw(true).map(Result::unwrap) {
        if !entry.header().entry_type().is_pax_local_extensions() {
            paths.insert(long_name.take().unwrap_or_else(|| entry.path().unwrap().into_owned()));
            continue;
        }
        let mut records = Vec::new();
        std::io::copy(&mut entry, &mut records).unwrap();
        let mut rest = &records[..];
        while let Some(digits) = rest.iter().position(|byte| *byte == b' ') {
            let record = rest.split_off(..str::from_utf8(&rest[..digits]).unwrap().parse().unwrap()).unwrap();
            let record = &record[digits + 1..record.len() - 1];
            if let Some(name) = record.strip_prefix(b"path=").or(record.strip_prefix(b"GNU.sparse.name=")) {
                long_name = Some(PathBuf::from(OsStr::from_bytes(name)));
            }
        }
    }
    paths
}
