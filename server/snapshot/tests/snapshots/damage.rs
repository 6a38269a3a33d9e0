//! Layers that are damaged or forged, and outputs that fail.

use std::fs;
use std::io::{self, ErrorKind, Read, Write};

use flate2::read::GzDecoder;
use zeroshot_snapshot::export;

use crate::listing::{assert_same, list};
use crate::support::*;

fn assert_incomplete(gzip: &[u8]) {
    let mut tar = Vec::new();
    assert!(GzDecoder::new(gzip).read_to_end(&mut tar).is_err());
    assert!(!tar.ends_with(&[0; 1024]));
}

#[test]
fn no_flipped_or_missing_byte_passes_unnoticed() {
    with_owner(None, |fixture| {
        fixture.write("folder/old", "one");
        let parent = fixture.save();
        fixture.write("new", "two");
        let layer = fixture.save();
        let read = || {
            let mut out = Vec::new();
            (export(&fixture.layers, &layer, &mut out), out)
        };
        let file = fixture.layer_file(&parent);
        let (_, whole) = read();
        let original = fs::read(&file).unwrap();

        for place in 0..original.len() {
            fs::write(&file, &original[..place]).unwrap();
            assert!(read().0.is_err(), "cut at {place}");

            let mut flipped = original.clone();
            flipped[place] ^= 1 << (place % 8);
            fs::write(&file, flipped).unwrap();
            match read() {
                // A few bits of a zstd frame do not bear on its contents.
                (Ok(()), out) => assert!(out == whole, "flipped at {place}"),
                (Err(_), out) => assert_incomplete(&out),
            }
        }
    });
}

#[test]
fn damage_within_a_file_fails_a_restore_and_leaves_an_export_unended() {
    for_each_caller(|fixture| {
        fixture.write("large", noise(1, 600_000));
        // The checksum then comes long after the last byte that is needed.
        let removed = fixture.write("removed", noise(2, 600_000));
        let parent = fixture.save();
        fs::remove_file(removed).unwrap();
        let layer = fixture.save();
        let file = fixture.layer_file(&parent);
        fixture.as_caller(|| {
            let mut bytes = fs::read(&file).unwrap();
            // Two threads write the blocks, in any order. Noise is stored as it is.
            let of_large = &noise(1, 600_000)[300_000..][..16];
            let place = bytes.windows(of_large.len()).position(|stored| stored == of_large).unwrap();
            bytes[place] ^= 1;
            fs::write(&file, bytes).unwrap();
        });

        let error = fixture.try_restore(&layer, &fixture.empty_tree()).err().unwrap();
        assert!(format!("{error:#}").contains(file.to_str().unwrap()), "{error:#}");

        let mut out = Vec::new();
        assert!(fixture.as_caller(|| export(&fixture.layers, &layer, &mut out)).is_err());
        assert!(!out.is_empty());
        assert_incomplete(&out);
    });
}

#[test]
fn a_missing_parent_is_named() {
    with_owner(None, |fixture| {
        let parent = fixture.save();
        fixture.write("file", "one");
        let layer = fixture.save();
        fs::remove_file(fixture.layer_file(&parent)).unwrap();

        let error = fixture.try_restore(&layer, &fixture.empty_tree()).err().unwrap();

        assert_eq!(io_kind(&error), Some(ErrorKind::NotFound));
        assert!(format!("{error:#}").contains(fixture.layer_file(&parent).to_str().unwrap()));
    });
}

/// Fails once, and would then take an ending.
struct FullOnce {
    bytes: Vec<u8>,
    has_failed: bool,
}

impl Write for FullOnce {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.bytes.len() > 100_000 && !std::mem::replace(&mut self.has_failed, true) {
            return Err(ErrorKind::StorageFull.into());
        }
        self.bytes.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[test]
fn an_export_whose_output_fails_keeps_the_cause_and_stays_unended() {
    with_owner(None, |fixture| {
        fixture.write("large", noise(1, 600_000));
        let layer = fixture.save();
        let mut out = FullOnce { bytes: Vec::new(), has_failed: false };

        let error = export(&fixture.layers, &layer, &mut out).unwrap_err();

        assert_eq!(io_kind(&error), Some(ErrorKind::StorageFull));
        assert_incomplete(&out.bytes);
    });
}

/// A layer with valid checksums, whose archive is the four bytes `data`.
fn forge(fixture: &Fixture, manifest: &str) {
    let compress = |bytes: &[u8]| zstd::encode_all(bytes, 1).unwrap();
    let manifest = compress(manifest.as_bytes());
    let length = (manifest.len() as u32 + 4).to_le_bytes();
    let layer = [&compress(b"data")[..], b"\x50\x2A\x4D\x18", &length, &manifest, &length].concat();
    fs::create_dir_all(fixture.outside("layers")).unwrap();
    fs::write(fixture.layer_file("forged"), layer).unwrap();
}

#[test]
fn a_forged_layer_is_refused_and_reaches_nothing_outside_the_tree() {
    with_owner(None, |fixture| {
        let outside = fixture.empty_tree().path;
        let before = list(&outside);
        let absolute = outside.display();
        let full = |lines: &str| format!("zeroshot-snapshot 1\nfull\nfolder . 755 0\n{lines}\n");
        let file = |path: &str| format!("file {path} 644 0 - 0 0 4");
        forge(fixture, &full(&file("honest")));
        assert_eq!(fs::read(fixture.restored("forged").join("honest")).unwrap(), b"data");

        let name = outside.file_name().unwrap().display();
        for manifest in [
            full(&file(&format!("{absolute}/file"))),
            full(&format!("folder .. 755 0\nfolder ../{name} 755 0\n{}", file(&format!("../{name}/file")))),
            full(&file(&format!("%2E%2E%2F{name}%2Ffile"))),
            full(&format!("symlink link 777 0 - 0 1 {absolute}\n{}", file("link/file"))),
            full(&format!("symlink . 777 0 - 0 1 {absolute}")),
            full(&file("file/.")),
            full(&file("nul%00")),
            full(&file("cut%4")),
            full(&file("/1/after-the-root")),
            full(&format!("folder a 755 0\n{}", file("/1/../../file"))),
            full("file other-layer 644 0 - 7 0 4"),
            full("file too-long 644 0 - 0 0 9223372036854775807"),
            full("file a 644 0 - 0 0 4\nfile overlapping 644 0 - 0 1 2"),
            full("sparse backwards 644 0 - 0 0 4 3,1"),
            full("sparse empty 644 0 - 0 0 4 0,0 0,0"),
            full(&file(&"n".repeat(5000))),
            full(&format!("symlink link 777 0 - 0 1 {}", "n".repeat(5000))),
            full("device null 644 0 - 0 0"),
            "zeroshot-snapshot 1\nparent forged\n".into(),
            "zeroshot-snapshot 1\nparent ../layers/other\n".into(),
        ] {
            forge(fixture, &manifest);
            assert!(fixture.try_restore("forged", &fixture.empty_tree()).is_err(), "{manifest}");
            assert!(export(&fixture.layers, "forged", io::sink()).is_err(), "{manifest}");
        }
        assert_same(&list(&outside), &before);
    });
}

#[test]
fn a_newer_format_is_refused_by_its_number() {
    with_owner(None, |fixture| {
        forge(fixture, "zeroshot-snapshot 3\nsomething new\n");

        let error = fixture.try_restore("forged", &fixture.empty_tree()).err().unwrap();

        assert!(format!("{error:#}").contains("format 3"), "{error:#}");
    });
}
