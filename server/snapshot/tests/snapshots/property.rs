//! Random trees and edits: every layer gives back the tree as it was.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, PermissionsExt, symlink};
use std::path::Path;

use nix::sys::stat::Mode;
use nix::unistd::mkfifo;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use crate::listing::{Entry, Kind, assert_same, list};
use crate::support::{Fixture, IGNORE_PROGRESS, USER, await_clock_tick, is_root, noise, touch, with_owner};

/// There are few names, so that several edits hit the same path.
const NAMES: &[&[u8]] = &[b"a", b"b", b"a.b", b".git", b"50% off\n", b"caf\xE9", "żółw".as_bytes(), &[b'n'; 120]];
const TARGETS: &[&[u8]] = &[b"a", b"..", b"/nonexistent", b".//a/./", b"\xFF \n", &[b't'; 300]];
const MODES: &[u32] = &[0, 0o200, 0o300, 0o444, 0o555, 0o600, 0o644, 0o700, 0o755, 0o1777, 0o2755, 0o4755];

/// An `Index` picks among the paths that exist by then.
#[derive(Clone, Debug)]
enum Edit {
    /// Takes the place of whatever has that name in that folder.
    Create(Index, &'static [u8], New),
    /// Keeps the size and the mtime.
    Overwrite(Index, u64),
    Truncate(Index, u64),
    Remove(Index),
    Chmod(Index, u32),
    Touch(Index, (i64, i64)),
}

#[derive(Clone, Debug)]
enum New {
    File(u64, usize),
    Sparse(Vec<u64>),
    Folder,
    Symlink(&'static [u8]),
    Fifo,
    LinkTo(Index),
    MovedFrom(Index),
}

#[derive(Clone, Debug)]
enum Then {
    GoOn,
    Crash,
    ResumeFrom(Index),
}

/// Edits, whether the clock moves before the save, and what follows it.
type Step = (Vec<Edit>, bool, Then);

fn step() -> impl Strategy<Value = Step> {
    let pick = any::<Index>;
    let size = prop_oneof![8 => 0..1100usize, 1 => Just(0), 1 => Just(512), 1 => 130_000..140_000usize];
    let new = prop_oneof![
        5 => (any::<u64>(), size).prop_map(|(seed, size)| New::File(seed, size)),
        1 => vec(0..200_000u64, 0..4).prop_map(New::Sparse),
        5 => Just(New::Folder),
        2 => select(TARGETS).prop_map(New::Symlink),
        1 => Just(New::Fifo),
        4 => pick().prop_map(New::LinkTo),
        4 => pick().prop_map(New::MovedFrom),
    ];
    let edit = prop_oneof![
        14 => (pick(), select(NAMES), new).prop_map(|(folder, name, new)| Edit::Create(folder, name, new)),
        2 => (pick(), any::<u64>()).prop_map(|(file, seed)| Edit::Overwrite(file, seed)),
        1 => (pick(), 0..100_000u64).prop_map(|(file, size)| Edit::Truncate(file, size)),
        1 => pick().prop_map(Edit::Remove),
        2 => (pick(), select(MODES)).prop_map(|(path, mode)| Edit::Chmod(path, mode)),
        2 => (pick(), (0..1i64 << 31, 0..1_000_000_000i64)).prop_map(|(path, time)| Edit::Touch(path, time)),
    ];
    let then = prop_oneof![3 => Just(Then::GoOn), 1 => Just(Then::Crash), 1 => pick().prop_map(Then::ResumeFrom)];
    (vec(edit, 0..20), prop::bool::weighted(0.7), then)
}

fn remove(path: &Path) -> io::Result<()> {
    if path.symlink_metadata()?.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }
}

/// Fails where the tree's modes or shape forbid the edit, or there is nothing to pick.
fn apply(root: &Path, edit: &Edit) -> io::Result<()> {
    let listing = list(root);
    let pick = |index: &Index, fits: fn(&Path, &Kind) -> bool| -> io::Result<(_, &Entry)> {
        let fitting: Vec<_> = listing.iter().filter(|(path, entry)| fits(path, &entry.kind)).collect();
        let (path, entry) = (!fitting.is_empty()).then(|| index.get(&fitting)).ok_or(io::ErrorKind::NotFound)?;
        Ok((root.join(path), *entry))
    };
    let any = |index| pick(index, |path, _| path != Path::new("")).map(|(path, _)| path);
    let file = |index| pick(index, |_, kind| matches!(kind, Kind::File { .. }));
    match edit {
        Edit::Create(folder, name, new) => {
            let path = pick(folder, |_, kind| *kind == Kind::Folder)?.0.join(OsStr::from_bytes(name));
            let _ = remove(&path);
            match new {
                New::File(seed, size) => File::create_new(path)?.write_all_at(&noise(*seed, *size), 0),
                New::Sparse(places) => {
                    let file = File::create_new(path)?;
                    file.set_len(150_001)?;
                    places.iter().try_for_each(|&place| file.write_all_at(b"island", place))
                }
                New::Folder => fs::create_dir(path),
                New::Symlink(target) => symlink(OsStr::from_bytes(target), path),
                New::Fifo => Ok(mkfifo(&path, Mode::S_IRWXU)?),
                New::LinkTo(leaf) => fs::hard_link(pick(leaf, |_, kind| *kind != Kind::Folder)?.0, path),
                New::MovedFrom(source) => fs::rename(any(source)?, path),
            }
        }
        Edit::Overwrite(index, seed) => {
            let (path, entry) = file(index)?;
            fs::write(&path, noise(*seed, path.metadata()?.len() as usize))?;
            Ok(touch(&path, entry.mtime)?)
        }
        Edit::Truncate(index, size) => File::options().write(true).open(file(index)?.0)?.set_len(*size),
        Edit::Remove(index) => remove(&any(index)?),
        Edit::Chmod(index, mode) => {
            let (path, _) = pick(index, |path, kind| path != Path::new("") && !matches!(kind, Kind::Symlink(_)))?;
            fs::set_permissions(path, Permissions::from_mode(*mode))
        }
        Edit::Touch(index, time) => Ok(touch(&pick(index, |_, _| true)?.0, *time)?),
    }
}

fn check(fixture: &mut Fixture, steps: &[Step]) {
    let mut history = Vec::new();
    for (edits, clock_moves, then) in steps {
        for edit in edits {
            let _ = apply(&fixture.tree.path, edit);
        }
        let before = list(&fixture.tree.path);
        if *clock_moves {
            await_clock_tick();
        }
        let saved = fixture.save_with_progress(IGNORE_PROGRESS);
        assert_eq!(saved.skipped, [""; 0]);
        assert_same(&list(&fixture.tree.path), &before);
        history.push((saved.layer.clone(), before));
        match then {
            Then::GoOn => {}
            Then::Crash => fixture.crash_after(&saved.layer),
            Then::ResumeFrom(index) => fixture.resume_from(&index.get(&history).0),
        }
    }
    for (layer, expected) in &history {
        fixture.assert_holds(layer, expected);
    }
}

/// `PROPTEST_RNG_SEED` and `PROPTEST_CASES` search further.
fn config() -> ProptestConfig {
    ProptestConfig { cases: 24, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() }
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn every_layer_gives_back_its_tree(steps in vec(step(), 1..8), has_owner: bool) {
        with_owner((has_owner && is_root()).then_some(USER), |fixture| check(fixture, &steps));
    }
}
