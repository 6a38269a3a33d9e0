//! Trees that are deeper than a path, a stack or a process's descriptors reach.

use std::fs::{self, File};
use std::ops::ControlFlow;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Once;

use crate::listing::{alias, assert_same, list};
use crate::support::*;

/// Gives the innermost folder.
fn nest(root: &Path, name: &str, depth: usize) -> File {
    (0..depth).fold(File::open(root).unwrap(), |parent, _| {
        let folder = alias(&parent).join(name);
        fs::create_dir(&folder).unwrap();
        File::open(folder).unwrap()
    })
}

#[test]
fn paths_may_be_longer_than_path_max() {
    for_each_caller(|fixture| {
        let name = "n".repeat(255);
        let innermost = nest(&fixture.tree.path, &name, 20);
        fs::hard_link(fixture.write("near", "one"), alias(&innermost).join("far")).unwrap();

        let layer = fixture.save();

        assert_same(&list(&fixture.restored(&layer)), &list(&fixture.tree.path));
        // tar lists such a path, but cannot unpack it.
        let archive = fixture.export(&layer);
        let names = run(program("tar").arg("-tf").arg(archive));
        assert!(names.contains(&format!("{}far\n", format!("{name}/").repeat(20))));
    });
}

/// Gives the folder that `nest` gave.
fn descend(root: &Path, name: &str, depth: usize) -> File {
    (0..depth).fold(File::open(root).unwrap(), |parent, _| File::open(alias(&parent).join(name)).unwrap())
}

#[test]
fn deep_folders_keep_their_files_links_and_modes_through_changes() {
    for_each_caller(|fixture| {
        let level = |depth: usize| "d/".repeat(depth);
        for depth in (0..=300).step_by(20) {
            fixture.write(format!("{}a/before", level(depth)), depth.to_string());
            fixture.write(format!("{}z/after", level(depth)), depth.to_string());
        }
        fs::hard_link(fixture.path("a/before"), fixture.path(level(299) + "link")).unwrap();
        chmod(fixture.path(level(270)), 0o500);
        chmod(fixture.path(level(100)), 0o500);
        let layer = fixture.assert_round_trip();
        assert_eq!(fixture.save(), layer);

        fixture.resume_from(&layer);
        fixture.write(level(280) + "z/after", "changed");
        fs::remove_dir_all(fixture.path(level(290))).unwrap();
        fixture.assert_round_trip();
    });
}

#[test]
fn a_tree_that_is_30_000_folders_deep_is_saved_and_restored() {
    const DEPTH: usize = 30_000;
    with_owner(None, |fixture| {
        let name = "n".repeat(100);
        let file = |folder: &File| alias(folder).join("file");
        let innermost = nest(&fixture.tree.path, &name, DEPTH);
        fs::write(file(&innermost), "one").unwrap();
        fixture.write("z", "after the deep folders");
        let first = fixture.save();
        fs::write(file(&innermost), "two").unwrap();
        fixture.crash_after(&first);

        let second = fixture.save();

        // Its whole paths come to 45 GB.
        assert!(fixture.layer_size(&first) < 1 << 20 && fixture.layer_size(&second) < 1 << 20);
        let restored = fixture.restored(&second);
        let copy = descend(&restored, &name, DEPTH);
        assert_eq!(fs::read(file(&copy)).unwrap(), b"two");
        assert_eq!(copy.metadata().unwrap().mtime_nsec(), innermost.metadata().unwrap().mtime_nsec());
        assert_eq!(fs::read(restored.join("z")).unwrap(), b"after the deep folders");
    });
}

#[test]
fn the_download_has_a_file_that_is_3_000_folders_deep() {
    with_owner(None, |fixture| {
        let innermost = nest(&fixture.tree.path, "d", 3000);
        fs::write(alias(&innermost).join("file"), "one").unwrap();

        let layer = fixture.save();

        let path = "d/".repeat(3000) + "file";
        assert_eq!(run(program("tar").arg("-xOf").arg(fixture.export(&layer)).arg(path)), "one");
    });
}

#[test]
fn the_way_up_from_a_folder_that_was_moved_away_does_not_lead_outside() {
    for_each_caller(|fixture| {
        fixture.write(format!("top/{}file", "d/".repeat(100)), "deep");
        fixture.write("top/later", "inside");
        let moved = fixture.path("top/d");
        let outside = fixture.empty_tree().path;
        fs::write(outside.join("later"), "outside").unwrap();
        let once = Once::new();

        let saved = fixture.save_with_progress(&|progress| {
            if progress.bytes > 0 {
                once.call_once(|| fs::rename(&moved, outside.join("d")).unwrap());
            }
            ControlFlow::Continue(())
        });

        assert!(once.is_completed());
        assert_eq!(fs::read(fixture.restored(&saved.layer).join("top/later")).unwrap(), b"inside");
    });
}
