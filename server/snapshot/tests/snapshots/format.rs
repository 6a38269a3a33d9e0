//! Layers stay readable: by later versions, and by ordinary tools.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, symlink};

use nix::sys::stat::Mode;
use nix::unistd::mkfifo;

use crate::listing::list;
use crate::support::*;

/// Saved by format 1 from `first_state` and then `second_state`. Never write these again.
const FORMAT_1: [(&str, &[u8]); 2] =
    [("first", include_bytes!("../format-1/first.tar.zst")), ("second", include_bytes!("../format-1/second.tar.zst"))];

/// Saved by format 2 from the same states, with a large file. That is in a removed chain's layer, which a collection
/// has rewritten. Never write these again.
const FORMAT_2: [(&str, &[u8]); 3] = [
    ("layers/first.layer", include_bytes!("../format-2/first.layer")),
    ("layers/second.layer", include_bytes!("../format-2/second.layer")),
    ("pool/removed@first.layer", include_bytes!("../format-2/removed@first.layer")),
];

fn stamp(fixture: &Fixture, paths: &[(&str, u32)]) {
    for &(path, mode) in paths {
        if !fixture.path(path).is_symlink() {
            chmod(fixture.path(path), mode);
        }
        touch(&fixture.path(path), (1_700_000_000, 123_456_789)).unwrap();
    }
}

fn first_state(fixture: &Fixture) {
    fs::hard_link(fixture.write("old/run", "#!/bin/sh\n"), fixture.path("same")).unwrap();
    fixture.write("notes", "one");
    let odd = fixture.write(OsStr::from_bytes(b"old/100% caf\xE9"), "two");
    fs::hard_link(odd, fixture.path("odd")).unwrap();
    symlink("old/run", fixture.path("link")).unwrap();
    mkfifo(&fixture.path("pipe"), Mode::S_IRWXU).unwrap();
    let sparse = File::create(fixture.path("sparse")).unwrap();
    sparse.write_all_at(b"island", 70_000).and_then(|()| sparse.set_len(200_000)).unwrap();
    stamp(fixture, &[("same", 0o755), ("notes", 0o600), ("odd", 0o444), ("link", 0o777), ("pipe", 0o640)]);
    stamp(fixture, &[("sparse", 0o644), ("old", 0o750), ("", 0o700)]);
}

fn second_state(fixture: &Fixture) {
    fs::rename(fixture.path("old"), fixture.path("new")).unwrap();
    fixture.write("notes", "three");
    stamp(fixture, &[("notes", 0o644), ("new", 0o555), ("", 0o700)]);
}

#[test]
fn layers_of_format_1_still_restore() {
    for_each_caller(|fixture| {
        fixture.as_caller(|| {
            fs::create_dir(fixture.outside("layers")).unwrap();
            FORMAT_1.iter().for_each(|(name, bytes)| {
                fs::write(fixture.outside(&format!("layers/{name}.tar.zst")), bytes).unwrap()
            });
        });

        first_state(fixture);
        fixture.assert_holds("first", &list(&fixture.tree.path));
        second_state(fixture);
        fixture.assert_holds("second", &list(&fixture.tree.path));

        fixture.resume_from("second");
        fixture.write("notes", "four");
        fixture.assert_round_trip();
    });
}

/// Two MB that compress well, and of which no two chunks are equal.
fn add_large_file(fixture: &Fixture, name: &str, seed: u64) {
    let line = noise(seed, 200).repeat(10);
    fixture.write(name, Vec::from_iter((0..1000u32).flat_map(|number| [&number.to_le_bytes()[..], &line].concat())));
    stamp(fixture, &[(name, 0o644), ("", 0o700)]);
}

#[test]
fn layers_of_format_2_still_restore_and_their_chunks_are_still_found() {
    for_each_caller(|fixture| {
        fixture.as_caller(|| {
            for (path, bytes) in FORMAT_2 {
                fs::create_dir_all(fixture.outside(path).parent().unwrap()).unwrap();
                fs::write(fixture.outside(path), bytes).unwrap();
            }
        });

        first_state(fixture);
        add_large_file(fixture, "large", 1);
        fixture.assert_holds("first", &list(&fixture.tree.path));
        second_state(fixture);
        fixture.assert_holds("second", &list(&fixture.tree.path));

        fixture.resume_from("second");
        add_large_file(fixture, "again", 1);
        let layer = fixture.assert_round_trip();
        assert_eq!(fixture.as_caller(|| fixture.layers.sources_of(&layer)).unwrap(), ["removed@first"]);
        assert!(fixture.layer_size(&layer) < 1000);
    });
}

#[test]
fn a_layer_of_format_1_opens_with_tar() {
    with_owner(None, |fixture| {
        first_state(fixture);
        let layer = fixture.outside("first.tar.zst");
        fs::write(&layer, FORMAT_1[0].1).unwrap();
        let unpacked = fixture.empty_tree().path;

        run(program("tar").arg("-xpf").arg(layer).arg("-C").arg(&unpacked));

        assert!(list(&unpacked).iter().skip(1).eq(list(&fixture.tree.path).iter().skip(1)));
    });
}

#[test]
fn an_export_has_relative_names_and_belongs_to_user_0() {
    for_each_caller(|fixture| {
        chmod(fixture.write("folder/program", "one"), 0o6755);
        let layer = fixture.save();

        let table = run(program("tar").args(["--numeric-owner", "-tvzf"]).arg(fixture.export(&layer)));

        let rows: Vec<Vec<_>> = table.lines().map(|line| line.split_whitespace().collect()).collect();
        let rows: Vec<_> = rows.iter().map(|row| (&row[0][..4], row[1], row[5])).collect();
        assert_eq!(rows, [("-rwx", "0/0", "folder/program"), ("drwx", "0/0", "folder/")]);
    });
}
