//! A program of its own, since it measures the memory of its whole process.

use std::io::{self, Write};
use std::ops::ControlFlow;

use zeroshot_snapshot::{Layers, Tree, export_tar, restore};

fn peak_kib() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    status.split_whitespace().skip_while(|word| *word != "VmHWM:").nth(1).unwrap().parse().unwrap()
}

/// Its files' paths come to 16 MB, and so do its folders'.
fn layer_with_long_paths() -> io::Result<Vec<u8>> {
    let mut manifest = zstd::Encoder::new(Vec::new(), 1)?;
    let mut path = String::new();
    writeln!(manifest, "zeroshot-snapshot 1\nfull\nfolder . 755 0")?;
    for _ in 0..64 {
        path += &"d".repeat(250);
        writeln!(manifest, "folder {path} 755 0")?;
        path += "/";
    }
    for number in 0..1000 {
        writeln!(manifest, "file {path}file{number} 644 0 - 0 {number} 1\nfolder {path}folder{number} 755 0")?;
    }
    let manifest = manifest.finish()?;
    let length = (manifest.len() as u32 + 4).to_le_bytes();
    Ok([&zstd::encode_all(&[0; 1000][..], 1)?[..], b"\x50\x2A\x4D\x18", &length, &manifest, &length].concat())
}

#[test]
fn a_long_path_is_not_held_once_for_each_entry_under_it() {
    let stored = tempfile::tempdir().unwrap();
    let tree = tempfile::tempdir().unwrap();
    let layers = Layers::new(stored.path().into());
    let layer = layer_with_long_paths().unwrap();
    std::fs::write(layers.path("deep").unwrap(), layer).unwrap();
    let before = peak_kib();

    export_tar(&layers, "deep", io::sink()).unwrap();
    restore(&layers, "deep", &Tree { path: tree.path().into(), owner: None }, &|_| ControlFlow::Continue(())).unwrap();

    let growth = peak_kib() - before;
    assert!(growth < 8 << 10, "it took {growth} KiB");
}
