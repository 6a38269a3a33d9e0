//! Trees that are hard to save.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt, symlink};
use std::os::unix::net::UnixListener;
use std::path::Path;

use nix::sys::stat::{Mode, SFlag, makedev, mknod};

use crate::listing::list;
use crate::support::*;

#[test]
fn a_repository_and_one_inside_it_still_work() {
    for_each_caller(|fixture| {
        let git = |folder: &Path, script: &str| {
            let mut shell = program("sh");
            shell.env_clear().env("PATH", "/usr/local/bin:/usr/bin:/bin").current_dir(folder);
            run(shell.args(["-ec", script]))
        };
        let commit = "git init -q; git add file; git -c user.name=a -c user.email=a@example.com commit -qm one";
        for folder in ["", "nested"] {
            fixture.write(Path::new(folder).join("file"), folder);
            git(&fixture.path(folder), commit);
        }
        fs::remove_file(fixture.path("file")).unwrap();

        let layer = fixture.assert_round_trip();

        let state = git(&fixture.restored(&layer), "git fsck; git status --short; git -C nested log --format=%s");
        assert_eq!(state, " D file\n?? nested/\none\n");
    });
}

#[test]
fn what_its_owner_has_made_unreadable_is_saved_and_stays_unreadable() {
    for_each_caller(|fixture| {
        for (folder, mode) in [("cache", 0o555), ("no-entry", 0o644), ("no-list", 0o311), ("shut", 0)] {
            chmod(fixture.write(format!("{folder}/inner/secret"), "one"), 0);
            chmod(fixture.write(format!("{folder}/read-only"), "two"), 0o444);
            chmod(fixture.path(folder).join("inner"), mode);
            chmod(fixture.path(folder), mode);
        }
        let layer = fixture.assert_round_trip();
        fixture.resume_from(&layer);
        fixture.write("new", "three");
        fixture.assert_round_trip();
    });
}

#[test]
fn an_unreadable_root_is_saved() {
    for_each_caller(|fixture| {
        fixture.write("file", "one");
        chmod(&fixture.tree.path, 0);
        fixture.assert_round_trip();
    });
}

#[test]
fn times_before_1970_and_after_2262_are_kept() {
    for_each_caller(|fixture| {
        for (name, time) in [("old", (-86_400, 250_000_000)), ("zero", (0, 0)), ("late", (10_000_000_000, 1))] {
            touch(&fixture.write(name, name), time).unwrap();
        }
        fixture.assert_round_trip();
    });
}

#[test]
fn a_hard_link_in_a_moved_folder_joins_its_file_in_an_earlier_layer() {
    for_each_caller(|fixture| {
        fs::create_dir(fixture.path("from")).unwrap();
        fs::hard_link(fixture.write("stays", noise(1, 50_000)), fixture.path("from/link")).unwrap();
        fixture.save();

        fs::rename(fixture.path("from"), fixture.path("to")).unwrap();
        let layer = fixture.assert_round_trip();

        assert!(fixture.layer_size(&layer) < 1000);
    });
}

#[test]
fn a_path_takes_each_type_in_turn() {
    for_each_caller(|fixture| {
        let path = fixture.path("thing");
        let outside = fixture.empty_tree().path;
        fixture.write("thing/inner/file", "one");
        fixture.assert_round_trip();
        fs::remove_dir_all(&path).unwrap();
        symlink(&outside, &path).unwrap();
        fixture.assert_round_trip();
        fs::remove_file(&path).unwrap();
        fixture.write("thing/other", "two");
        fixture.assert_round_trip();
        fs::remove_dir_all(&path).unwrap();
        fixture.write("thing", "three");
        fixture.assert_round_trip();
        assert_eq!(list(&outside).len(), 1);
    });
}

#[test]
fn a_terabyte_of_holes_stays_holes() {
    for_each_caller(|fixture| {
        let size = 1 << 40;
        let places = [5, 1 << 33, 1 << 39];
        let file = File::create(fixture.path("disk.img")).unwrap();
        file.set_len(size).unwrap();
        places.iter().for_each(|&place| file.write_all_at(b"island", place).unwrap());

        let layer = fixture.save();

        assert!(fixture.layer_size(&layer) < 10_000 && fixture.export(&layer).metadata().unwrap().len() < 10_000);
        for tree in [fixture.restored(&layer), fixture.exported(&layer)] {
            let copy = File::open(tree.join("disk.img")).unwrap();
            let status = copy.metadata().unwrap();
            assert!(status.len() == size && status.blocks() < 10_000, "{status:?}");
            for place in places {
                let mut bytes = [1; 8];
                copy.read_exact_at(&mut bytes, place - 1).unwrap();
                assert_eq!(&bytes, b"\0island\0");
            }
        }
    });
}

#[test]
fn a_socket_is_left_out_silently() {
    for_each_caller(|fixture| {
        let path = fixture.write("service", "at first a file");
        fixture.save();
        fs::remove_file(&path).unwrap();
        let _listener = UnixListener::bind(path).unwrap();

        let layer = fixture.save();

        assert_eq!(list(&fixture.restored(&layer)).len(), 1);
    });
}

#[test]
fn what_the_user_may_not_read_is_reported_until_it_may() {
    if lacks_root() {
        return;
    }
    for_each_caller(|fixture| {
        as_admin(|| {
            chmod(fixture.write("file", "root's"), 0o640);
            fixture.write("folder/file", "root's");
            chmod(fixture.path("folder"), 0o750);
            mknod(&fixture.path("null"), SFlag::S_IFCHR, Mode::S_IRWXO, makedev(1, 3)).unwrap();
        });
        await_clock_tick();
        let (first, second) =
            (fixture.save_with_progress(IGNORE_PROGRESS), fixture.save_with_progress(IGNORE_PROGRESS));

        let paths: Vec<_> = first.skipped.iter().map(|line| line.split_once(": ").unwrap().0).collect();
        assert_eq!(paths, ["file", "folder", "null"]);
        assert_eq!((&second.layer, &second.skipped), (&first.layer, &first.skipped));
        assert!(list(&fixture.restored(&first.layer)).keys().eq(["", "folder"].map(Path::new)));

        as_admin(|| ["file", "folder"].map(|path| chmod(fixture.path(path), 0o755)));
        let layer = fixture.save_with_progress(IGNORE_PROGRESS).layer;
        assert!(list(&fixture.restored(&layer)).keys().eq(["", "file", "folder", "folder/file"].map(Path::new)));
    });
}

#[test]
fn the_report_of_skipped_files_is_bounded() {
    if lacks_root() {
        return;
    }
    with_owner(Some(USER), |fixture| {
        as_admin(|| (0..100).for_each(|number| chmod(fixture.write(format!("line\n{number}"), ""), 0o600)));

        let skipped = fixture.save_with_progress(IGNORE_PROGRESS).skipped;

        assert_eq!(skipped.len(), 21);
        assert!(skipped[20].contains("80") && !skipped.concat().contains('\n'), "{skipped:?}");
    });
}

#[test]
fn an_owner_has_no_right_to_the_layers_even_when_root_saves() {
    if lacks_root() {
        return;
    }
    with_owner(Some(USER), |fixture| {
        fixture.write("file", "one");
        let layer = fixture.save();
        assert!(fs::read(fixture.layer_file(&layer)).is_err());

        let roots = as_admin(|| fixture.empty_tree());
        let error = fixture.try_restore(&layer, &roots).err().unwrap();

        assert_eq!(io_kind(&error), Some(std::io::ErrorKind::PermissionDenied));
    });
}
