//! The tree changes during a save. The progress callback runs between a save's steps, so it makes the change.

use std::fs::{self, File};
use std::io::Write;
use std::ops::ControlFlow;
use std::os::unix::fs::{FileExt, MetadataExt, symlink};
use std::path::Path;
use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use nix::sys::stat::Mode;
use nix::unistd::mkfifo;
use zeroshot_snapshot::{Progress, Saved, restore};

use crate::listing::{Kind, assert_same, list};
use crate::support::*;

const LARGE: usize = 400_000;

/// Interferes when the first bytes of the first file have been read.
fn save_and_meanwhile(fixture: &mut Fixture, interfere: impl Fn() + Sync) -> Saved {
    let once = Once::new();
    await_clock_tick();
    let saved = fixture.save_with_progress(&|progress| {
        if progress.bytes > 0 {
            once.call_once(&interfere);
        }
        ControlFlow::Continue(())
    });
    assert!(once.is_completed());
    saved
}

#[test]
fn a_file_that_never_stops_growing_is_saved_as_long_as_it_was() {
    for_each_caller(|fixture| {
        let log = File::options().append(true).open(fixture.write("log", noise(1, LARGE))).unwrap();
        await_clock_tick();

        let saved = fixture.save_with_progress(&|progress| {
            if progress.bytes > 0 {
                (&log).write_all(&[0; LARGE]).unwrap();
            }
            ControlFlow::Continue(())
        });

        assert!(fs::read(fixture.restored(&saved.layer).join("log")).unwrap() == noise(1, LARGE));
        fixture.assert_round_trip();
    });
}

#[test]
fn a_file_that_shrinks_is_saved_as_far_as_it_was_read() {
    for_each_caller(|fixture| {
        let file = File::options().write(true).open(fixture.write("a", noise(1, LARGE))).unwrap();
        fixture.write("b", "the next file");

        let saved = save_and_meanwhile(fixture, || file.set_len(LARGE as u64 / 2).unwrap());

        for tree in [fixture.restored(&saved.layer), fixture.exported(&saved.layer)] {
            assert!(fs::read(tree.join("a")).unwrap() == noise(1, LARGE / 2));
            assert_eq!(fs::read(tree.join("b")).unwrap(), b"the next file");
        }
        fixture.assert_round_trip();
    });
}

#[test]
fn a_file_that_changes_behind_the_reader_is_saved_again() {
    for_each_caller(|fixture| {
        let path = fixture.write("database", noise(1, LARGE));
        touch(&path, (1000, 1)).unwrap();

        save_and_meanwhile(fixture, || {
            File::options().write(true).open(&path).unwrap().write_all_at(b"changed", 0).unwrap();
            touch(&path, (1000, 1)).unwrap();
        });

        fixture.assert_round_trip();
    });
}

#[test]
fn nothing_is_read_or_opened_up_through_what_was_swapped_in() {
    for_each_caller(|fixture| {
        let root = fixture.tree.path.clone();
        let outside = fixture.empty_tree().path;
        fs::write(outside.join("file"), "outside").unwrap();
        for path in ["a", "fifo", "folder/file", "gone", "link"] {
            fixture.write(path, "inside");
        }
        let status = || ["", "file"].map(|path| outside.join(path).metadata().unwrap());
        let ctimes = || status().map(|status| status.ctime_nsec());
        chmod(outside.join("file"), 0);
        chmod(&outside, 0o100);
        let before = ctimes();

        let saved = save_and_meanwhile(fixture, || {
            ["fifo", "gone", "link"].iter().for_each(|name| fs::remove_file(root.join(name)).unwrap());
            fs::remove_dir_all(root.join("folder")).unwrap();
            mkfifo(&root.join("fifo"), Mode::S_IRWXU).unwrap();
            symlink(&outside, root.join("folder")).unwrap();
            symlink(outside.join("file"), root.join("link")).unwrap();
        });

        let skipped: Vec<_> = saved.skipped.iter().map(|line| line.split_once(": ").unwrap().0).collect();
        assert_eq!(skipped, ["folder/file", "gone"]);
        let restored = list(&fixture.restored(&saved.layer));
        assert!(restored.keys().eq(["", "a", "fifo", "folder", "link"].map(Path::new)));
        assert_eq!(restored[Path::new("link")].kind, Kind::Symlink(outside.join("file").into()));
        assert_eq!(ctimes(), before);
        fixture.assert_round_trip();
    });
}

#[test]
fn a_restore_writes_nothing_through_a_link_that_was_swapped_in() {
    for_each_caller(|fixture| {
        fixture.write("a", "one");
        fixture.write("folder/file", "two");
        let layer = fixture.save();
        let tree = fixture.empty_tree();
        let outside = fixture.empty_tree().path;
        let before = list(&outside);
        let once = Once::new();
        let swap = |progress: Progress| {
            if progress.bytes > 0 {
                once.call_once(|| {
                    fs::remove_dir(tree.path.join("folder")).unwrap();
                    symlink(&outside, tree.path.join("folder")).unwrap();
                });
            }
            ControlFlow::Continue(())
        };

        assert!(fixture.as_caller(|| restore(&fixture.layers, &layer, &tree, &swap)).is_err());

        assert!(once.is_completed());
        assert_same(&list(&outside), &before);
    });
}

#[test]
fn a_workspace_that_is_a_link_is_refused() {
    for_each_caller(|fixture| {
        symlink(&fixture.tree.path, fixture.outside("link")).unwrap();
        for path in ["link", "link/"] {
            fixture.tree.path = fixture.outside(path);
            assert!(fixture.try_save("layer", IGNORE_PROGRESS).is_err());
        }
    });
}

#[test]
fn saves_go_on_beside_a_busy_service() {
    for_each_caller(|fixture| {
        let root = fixture.tree.path.clone();
        let stop = AtomicBool::new(false);
        let churn = || {
            for turn in (0..).take_while(|_| !stop.load(Relaxed)) {
                let path = root.join((turn % 5).to_string());
                let _ = (fs::remove_dir_all(&path), fs::remove_file(&path));
                match turn % 4 {
                    0 => fs::write(path, noise(turn, 2000)).unwrap(),
                    1 => symlink("..", path).unwrap(),
                    2 => mkfifo(&path, Mode::S_IRWXU).unwrap(),
                    _ => fs::create_dir(&path).and_then(|()| fs::write(path.join("file"), "one")).unwrap(),
                }
            }
        };
        let saves: Vec<_> = thread::scope(|scope| {
            scope.spawn(churn);
            let saves = (0..30).map(|number| fixture.try_save(&format!("busy-{number}"), IGNORE_PROGRESS)).collect();
            stop.store(true, Relaxed);
            saves
        });

        for saved in saves {
            fixture.restored(&saved.unwrap().layer);
        }
        fixture.assert_round_trip();
    });
}
