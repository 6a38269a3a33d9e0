//! A layer holds what changed, and a save that fails changes nothing.

use std::fs;
use std::io::ErrorKind;
use std::ops::ControlFlow;
use std::sync::Mutex;

use zeroshot_snapshot::{Progress, restore};

use crate::listing::list;
use crate::support::*;

const LARGE: usize = 400_000;

fn files_of_layers(fixture: &Fixture) -> Vec<String> {
    let entries = fixture.as_caller(|| fs::read_dir(fixture.outside("layers"))).into_iter().flatten();
    let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

#[test]
fn an_unchanged_tree_adds_no_layer() {
    for_each_caller(|fixture| {
        let empty = fixture.assert_round_trip();
        assert_eq!(fixture.save(), empty);

        chmod(fixture.write("shut/secret", "one"), 0);
        chmod(fixture.path("shut"), 0);
        let layer = fixture.save();
        assert_ne!(layer, empty);
        assert_eq!(fixture.save(), layer);
        fixture.crash_after(&layer);
        assert_eq!(fixture.save(), layer);
        fixture.resume_from(&layer);
        assert_eq!(fixture.save(), layer);
        assert_eq!(files_of_layers(fixture).len(), 2);
    });
}

#[test]
fn an_unchanged_file_is_stored_once_through_crashes_and_resumes() {
    for_each_caller(|fixture| {
        fixture.write("large", noise(1, LARGE));
        let mut layer = fixture.save();
        assert!(fixture.layer_size(&layer) > LARGE as u64);

        let (crash, resume) = (Fixture::crash_after as fn(&mut Fixture, &str), Fixture::resume_from as _);
        for (number, interruption) in [crash, resume, crash].into_iter().enumerate() {
            interruption(fixture, &layer);
            fixture.write("notes", number.to_string());
            layer = fixture.assert_round_trip();
            assert!(fixture.layer_size(&layer) < 1000);
        }
    });
}

#[test]
fn a_layer_does_not_repeat_the_index() {
    for_each_caller(|fixture| {
        for number in 0..600 {
            fixture.write(format!("{}/{number}", number % 2), noise(number, 100));
        }
        fixture.save();
        fixture.write("1/1", "changed");

        let layer = fixture.assert_round_trip();

        assert!(fixture.layer_size(&layer) < 500);
    });
}

#[test]
fn hundreds_of_layers_saved_without_a_pause_restore() {
    with_owner(None, |fixture| {
        let mut layer = String::new();
        for number in 0..200 {
            fixture.write(number.to_string(), "one");
            fixture.write("latest", format!("{number:03}"));
            layer = fixture.save_with_progress(IGNORE_PROGRESS).layer;
        }
        fixture.assert_holds(&layer, &list(&fixture.tree.path));
    });
}

#[test]
fn a_save_abandoned_at_any_point_leaves_no_trace() {
    for_each_caller(|fixture| {
        fixture.write("kept", "one");
        let first = fixture.save();
        let before = list(&fixture.tree.path);
        chmod(fixture.write("shut/large", noise(1, LARGE)), 0);
        chmod(fixture.path("shut"), 0);
        fs::remove_file(fixture.path("kept")).unwrap();
        let after = list(&fixture.tree.path);

        let mut last_seen = Vec::new();
        for time_limit in 0.. {
            let seen = Mutex::new(Vec::new());
            let saved = fixture.try_save("next", &|progress| {
                let mut seen = seen.lock().unwrap();
                seen.push(progress);
                if seen.len() > time_limit { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
            });
            assert_eq!(list(&fixture.tree.path), after);
            if saved.is_ok() {
                break;
            }
            assert_eq!(files_of_layers(fixture), [format!("{first}.layer")]);
            last_seen.extend(seen.into_inner().unwrap().pop());
        }

        assert_eq!(last_seen.first(), Some(&Progress::default()));
        assert!(last_seen.iter().any(|progress| (1..LARGE as u64).contains(&progress.bytes)));
        assert_eq!(last_seen.last(), Some(&Progress { files: 1, bytes: LARGE as u64 }));
        fixture.assert_holds(&first, &before);
        fixture.assert_holds("next", &after);
    });
}

#[test]
fn a_restore_can_be_abandoned_within_a_file() {
    for_each_caller(|fixture| {
        fixture.write("large", noise(1, LARGE));
        let layer = fixture.save();
        let tree = fixture.empty_tree();
        let on_progress =
            |now: Progress| if now.bytes > 0 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) };

        assert!(fixture.as_caller(|| restore(&fixture.layers, &layer, &tree, &on_progress)).is_err());

        assert!(tree.path.join("large").metadata().unwrap().len() < LARGE as u64);
    });
}

#[test]
fn a_layer_is_never_replaced() {
    for_each_caller(|fixture| {
        let layer = fixture.save();
        let before = list(&fixture.tree.path);
        fixture.write("file", "one");

        let error = fixture.try_save(&layer, IGNORE_PROGRESS).unwrap_err();

        assert_eq!(io_kind(&error), Some(ErrorKind::AlreadyExists));
        assert!(format!("{error}").contains(fixture.layer_file(&layer).to_str().unwrap()));
        fixture.assert_holds(&layer, &before);
        fixture.assert_round_trip();
    });
}

#[test]
fn what_a_killed_save_left_is_removed() {
    for_each_caller(|fixture| {
        let layer = fixture.save();
        fixture.as_caller(|| fs::write(fixture.outside("layers/next.layer.partial"), "a part")).unwrap();
        fixture.crash_after(&layer);
        fixture.write("file", "one");

        fixture.try_save("next", IGNORE_PROGRESS).unwrap();

        assert_eq!(files_of_layers(fixture), [&format!("{layer}.layer"), "next.layer"]);
    });
}

#[test]
fn a_save_is_full_again_once_the_layers_are_removed() {
    for_each_caller(|fixture| {
        fixture.write("file", "one");
        fixture.save();
        fixture.as_caller(|| fs::remove_dir_all(fixture.outside("layers"))).unwrap();
        fixture.assert_round_trip();
    });
}

#[test]
fn a_restore_refuses_a_folder_that_is_not_empty() {
    for_each_caller(|fixture| {
        let layer = fixture.save();
        fixture.write("stray", "one");
        assert!(fixture.try_restore(&layer, &fixture.tree).is_err());
    });
}
