//! Chains that share chunks through a pool, and what frees those chunks.

use std::fs::{self, File};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Once;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread;

use anyhow::Result;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;
use tempfile::TempDir;
use zeroshot_snapshot::{
    ChunkUnavailable, HashedFiles, Layers, Pool, Progress, ProgressCallback, Saver, Tree, hash_files, restore,
};

use crate::listing::{Listing, assert_same, list};
use crate::support::{IGNORE_PROGRESS, await_clock_tick, noise, run};

const MIB: usize = 1 << 20;
/// More than a manifest and the chunks around a few changes take.
const LITTLE: u64 = 300 << 10;

struct Storage(TempDir);

impl Storage {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn pool(&self) -> Pool {
        Pool::new(self.0.path().join("pool"))
    }

    fn layers(&self, chain: &str) -> Layers {
        Layers::sharing(self.0.path().join(chain), self.pool())
    }

    /// A new chain whose tree has a file of noise for each seed and size.
    fn chain(&self, name: &str, files: &[(u64, usize)]) -> Chain {
        let chain = Chain { layers: self.layers(name), folder: TempDir::new().unwrap(), saver: Saver::default() };
        for &(seed, size) in files {
            fs::write(chain.path(&seed.to_string()), noise(seed, size)).unwrap();
        }
        chain
    }

    fn saved_chain(&self, name: &str, files: &[(u64, usize)]) -> Chain {
        let mut chain = self.chain(name, files);
        chain.save("first");
        chain
    }

    fn remove(&self, chain: &Chain) {
        fs::remove_dir_all(chain.layers.folder()).unwrap();
        self.collect();
    }

    fn collect(&self) {
        self.pool().collect(self.0.path()).unwrap();
    }

    #[track_caller]
    fn assert_takes(&self, bytes: usize) {
        let listed = run(Command::new("du").arg("-sb").arg(self.0.path()));
        let taken: u64 = listed.split_whitespace().next().unwrap().parse().unwrap();
        assert!((bytes as u64..bytes as u64 + LITTLE).contains(&taken), "it takes {taken} bytes, and not {bytes}");
    }
}

struct Chain {
    layers: Layers,
    folder: TempDir,
    saver: Saver,
}

impl Chain {
    fn tree(&self) -> Tree {
        Tree { path: self.folder.path().into(), owner: None }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Returns the layer's size.
    fn save(&mut self, name: &str) -> u64 {
        self.save_with(name, IGNORE_PROGRESS)
    }

    fn save_with(&mut self, name: &str, on_progress: ProgressCallback) -> u64 {
        await_clock_tick();
        let saved = self.saver.save(&self.tree(), &self.layers, name, on_progress).unwrap();
        self.layers.path(&saved.layer).unwrap().metadata().unwrap().len()
    }

    /// Saves, with `event` between the reading of the catalog and the layer's publication.
    fn save_across(&mut self, name: &str, event: impl Fn() + Sync) -> u64 {
        let once = Once::new();
        self.save_with(name, &|progress: Progress| {
            if progress.bytes > 0 {
                once.call_once(&event);
            }
            ControlFlow::Continue(())
        })
    }

    fn hash_ahead(&mut self) {
        let hashes = hash_files(&self.tree(), IGNORE_PROGRESS).unwrap();
        self.saver.use_hashes(vec![HashedFiles::unchanged_until_now(&hashes).unwrap()]);
    }

    /// Saves, and returns how many bytes of the tree that has read.
    fn bytes_read_by_save(&mut self, name: &str) -> usize {
        let read = AtomicU64::new(0);
        self.save_with(name, &|progress: Progress| {
            read.fetch_max(progress.bytes, Relaxed);
            ControlFlow::Continue(())
        });
        read.into_inner() as usize
    }

    /// The bytes of a full layer, as a worker makes it that has only this catalog.
    fn upload(&self, catalog_of: &Layers) -> Vec<u8> {
        let scratch = TempDir::new().unwrap();
        let layers = Layers::new(scratch.path().into());
        let catalog = |chunks| catalog_of.catalog(chunks);
        Saver::default().save_for_import(&self.tree(), &layers, "made", &catalog, IGNORE_PROGRESS).unwrap();
        fs::read(layers.path("made").unwrap()).unwrap()
    }

    fn import(&self, bytes: &[u8]) -> Result<()> {
        self.layers.import("first", bytes, bytes.len() as u64)
    }

    #[track_caller]
    fn assert_holds_its_tree(&self, layer: &str) {
        assert_holds(&self.layers, layer, &list(self.folder.path()));
    }
}

#[track_caller]
fn assert_holds(layers: &Layers, layer: &str, expected: &Listing) {
    let folder = TempDir::new().unwrap();
    restore(layers, layer, &Tree { path: folder.path().into(), owner: None }, IGNORE_PROGRESS).unwrap();
    assert_same(&list(folder.path()), expected);
    layers.verify(layer).unwrap();
}

#[test]
fn a_file_that_was_hashed_ahead_is_read_only_if_it_has_changed_or_is_not_stored() {
    let storage = Storage::new();
    let stored = [(1, 2 * MIB), (3, 100), (4, 0), (5, 3000), (7, 1), (8, MIB)];
    let _earlier = storage.saved_chain("earlier", &stored);
    let mut chain = storage.chain("later", &[&stored[..], &[(2, 500 << 10), (6, 20)]].concat());
    fs::hard_link(chain.path("3"), chain.path("9")).unwrap();
    chain.hash_ahead();
    let rewritten = File::options().write(true).open(chain.path("5")).unwrap();
    let time = rewritten.metadata().unwrap().modified().unwrap();
    fs::write(chain.path("5"), noise(55, 3000)).unwrap();
    rewritten.set_modified(time).unwrap();
    drop(rewritten);

    assert_eq!(chain.bytes_read_by_save("first"), (500 << 10) + 20 + 3000);

    chain.assert_holds_its_tree("first");
    fs::write(chain.path("7"), "x").unwrap();
    assert_eq!(chain.bytes_read_by_save("second"), 1);
    chain.assert_holds_its_tree("second");
}

#[test]
fn files_that_were_hashed_ahead_are_read_after_all_if_their_source_is_damaged() {
    let storage = Storage::new();
    let earlier = storage.saved_chain("earlier", &[(1, 2 * MIB)]);
    flip_a_bit(&earlier.layers.path("first").unwrap(), MIB);
    let mut chain = storage.chain("later", &[(1, 2 * MIB)]);
    chain.hash_ahead();

    assert_eq!(chain.bytes_read_by_save("first"), 2 * MIB);

    chain.assert_holds_its_tree("first");
}

fn flip_a_bit(file: &Path, place: usize) {
    let mut bytes = fs::read(file).unwrap();
    bytes[place] ^= 1;
    fs::write(file, bytes).unwrap();
}

#[test]
fn chains_with_the_same_files_take_the_room_of_one() {
    let storage = Storage::new();
    let files = Vec::from_iter((0..300).map(|seed| (seed, 3000)).chain([(300, MIB)]));

    let chains = ["a", "b", "c"].map(|name| storage.saved_chain(name, &files));

    storage.assert_takes(900_000 + MIB);
    chains.iter().for_each(|chain| chain.assert_holds_its_tree("first"));
}

#[test]
fn a_large_file_that_grows_or_gets_an_insertion_adds_only_that() {
    let storage = Storage::new();
    let mut chain = storage.saved_chain("a", &[(1, 3 * MIB)]);
    let mut bytes = noise(1, 3 * MIB);

    for (step, place) in [3 * MIB, 0, MIB].into_iter().enumerate() {
        bytes.splice(place..place, noise(10 + step as u64, 10_001));
        fs::write(chain.path("1"), &bytes).unwrap();

        assert!(chain.save(&step.to_string()) < LITTLE);
        chain.assert_holds_its_tree(&step.to_string());
    }
}

#[test]
fn a_small_save_writes_only_its_layer() {
    let storage = Storage::new();
    storage.saved_chain("a", &[(1, MIB / 2)]);
    assert!(!storage.pool().folder().exists());
}

#[test]
fn without_a_pool_a_full_layer_needs_no_other_file() {
    let storage = Storage::new();
    let mut chain = storage.chain("a", &[(1, 2 * MIB)]);
    chain.layers = Layers::new(chain.layers.folder().into());
    chain.save("first");
    chain.saver = Saver::default();
    chain.save("second");

    fs::remove_file(chain.layers.path("first").unwrap()).unwrap();

    chain.assert_holds_its_tree("second");
}

#[test]
fn a_removed_chain_leaves_only_what_others_use_and_the_last_leaves_nothing() {
    let storage = Storage::new();
    let mut first = storage.chain("a", &[(1, MIB), (2, MIB), (3, MIB)]);
    // This shares a block with a file that stays, and is stored as it is, since it does not compress.
    let secret = noise(4, 500);
    fs::write(first.path("1-secret"), &secret).unwrap();
    first.save("first");
    let second = storage.saved_chain("b", &[(1, MIB), (2, MIB)]);
    let third = storage.saved_chain("c", &[(1, MIB)]);
    let has_secret = || {
        let bytes = fs::read(storage.pool().folder().join("a@first.layer")).unwrap();
        bytes.windows(32).any(|window| window == &secret[200..232])
    };
    assert!(has_secret());

    storage.remove(&first);
    storage.assert_takes(2 * MIB);
    assert!(!has_secret());
    second.assert_holds_its_tree("first");

    storage.remove(&second);
    storage.assert_takes(MIB);
    third.assert_holds_its_tree("first");
    let later = storage.saved_chain("d", &[(1, MIB), (2, MIB)]);
    storage.assert_takes(2 * MIB);
    later.assert_holds_its_tree("first");

    storage.remove(&third);
    storage.remove(&later);
    storage.assert_takes(0);
}

#[test]
fn a_copy_that_has_lost_its_hard_links_loses_nothing_to_a_collection() {
    let storage = Storage::new();
    let [first, second] = ["a", "b"].map(|name| storage.saved_chain(name, &[(1, MIB)]));
    storage.remove(&first);
    let copy = Storage::new();
    run(Command::new("cp").arg("-rT").arg(storage.0.path()).arg(copy.0.path()));

    copy.collect();

    assert_holds(&copy.layers("b"), "first", &list(second.folder.path()));
}

#[test]
fn a_save_whose_chunks_are_collected_meanwhile_stores_them_itself() {
    for other_files in [&[(3, MIB)][..], &[(1, MIB)]] {
        let storage = Storage::new();
        let first = storage.saved_chain("a", &[(1, MIB), (2, MIB)]);
        // With the second list, the layer stays but loses chunks.
        storage.saved_chain("other", other_files);
        let mut second = storage.chain("b", &[(1, MIB), (2, MIB)]);

        let size = second.save_across("first", || storage.remove(&first));

        assert!(size > MIB as u64);
        second.assert_holds_its_tree("first");
    }
}

#[test]
fn saves_that_overlap_keep_one_copy() {
    let storage = Storage::new();
    let mut chain = storage.chain("a", &[(1, 2 * MIB), (2, MIB)]);

    chain.save_across("first", || drop(storage.saved_chain("b", &[(1, 2 * MIB)])));

    storage.assert_takes(3 * MIB);
    chain.assert_holds_its_tree("first");
    assert_eq!(chain.layers.folder().read_dir().unwrap().count(), 1);
}

#[test]
fn damage_does_not_pass_to_a_later_chain() {
    let storage = Storage::new();
    let [first, second] = ["a", "b"].map(|name| storage.saved_chain(name, &[(1, 2 * MIB)]));
    flip_a_bit(&first.layers.path("first").unwrap(), MIB);

    let third = storage.saved_chain("c", &[(1, 2 * MIB)]);

    third.assert_holds_its_tree("first");
    assert!(first.layers.verify("first").is_err());
    assert!(format!("{:#}", second.layers.verify("first").unwrap_err()).contains("a@first"));
}

#[test]
fn nothing_is_collected_while_a_recipe_cannot_be_read() {
    let storage = Storage::new();
    let [first, second] = ["a", "b"].map(|name| storage.saved_chain(name, &[(1, MIB)]));
    let layer = second.layers.path("first").unwrap();
    let bytes = fs::read(&layer).unwrap();
    fs::write(&layer, "").unwrap();
    fs::remove_dir_all(first.layers.folder()).unwrap();

    assert!(storage.pool().collect(storage.0.path()).is_err());

    fs::write(&layer, bytes).unwrap();
    second.assert_holds_its_tree("first");
}

#[test]
fn what_a_killed_save_or_collection_left_in_the_pool_is_removed() {
    let storage = Storage::new();
    let chain = storage.saved_chain("a", &[(1, MIB)]);
    for name in ["a@second.layer", "b@first.layer.partial"] {
        fs::write(storage.pool().folder().join(name), noise(2, MIB)).unwrap();
    }

    storage.collect();

    storage.assert_takes(MIB);
    chain.assert_holds_its_tree("first");
}

#[test]
fn a_wait_for_the_pool_can_be_abandoned() {
    let storage = Storage::new();
    storage.saved_chain("a", &[(1, MIB)]);
    let mut chain = storage.chain("b", &[(2, MIB)]);
    let lock = File::open(storage.pool().folder().join("lock")).unwrap();
    lock.lock().unwrap();
    let has_read_all = AtomicBool::new(false);
    let on_progress = |progress: Progress| match progress.files == 1 && has_read_all.swap(true, Relaxed) {
        true => ControlFlow::Break(()),
        false => ControlFlow::Continue(()),
    };

    assert!(chain.saver.save(&chain.tree(), &chain.layers, "first", &on_progress).is_err());

    storage.assert_takes(MIB);
}

#[test]
fn an_upload_has_only_new_chunks_and_is_refused_once_the_others_are_gone() {
    let storage = Storage::new();
    let first = storage.saved_chain("a", &[(1, 2 * MIB)]);
    let [second, third] = ["b", "c"].map(|name| storage.chain(name, &[(1, 2 * MIB), (2, 1000)]));
    let bytes = second.upload(&second.layers);
    assert!(bytes.len() < 10_000);

    second.import(&bytes).unwrap();
    second.assert_holds_its_tree("first");

    storage.remove(&first);
    storage.remove(&second);
    assert!(third.import(&bytes).unwrap_err().is::<ChunkUnavailable>());
    storage.assert_takes(0);
}

#[test]
fn an_upload_reaches_no_chunk_outside_its_chain_and_pool() {
    let storage = Storage::new();
    let private = storage.saved_chain("a", &[(1, MIB)]);
    let mut stranger = storage.chain("b", &[(1, MIB)]);
    stranger.layers = Layers::sharing(stranger.layers.folder().into(), Pool::new(storage.0.path().join("other")));
    assert!(stranger.layers.catalog(u64::MAX).unwrap().is_empty());

    // These catalogs name the layer as one of the chain, and as one of the pool.
    for catalog_of in [&private.layers, &storage.layers("c")] {
        assert!(stranger.import(&stranger.upload(catalog_of)).is_err());
    }
    for name in ["../a/first", "../pool/a@first"] {
        assert!(stranger.layers.source_path(name).is_err());
    }
}

#[test]
fn an_upload_whose_chunk_has_the_hash_of_other_content_is_refused() {
    let storage = Storage::new();
    let chain = storage.chain("a", &[(1, MIB), (2, 1000)]);
    let mut bytes = chain.upload(&chain.layers);
    let true_hash = blake3::hash(&noise(2, 1000));
    let place = bytes.windows(32).position(|window| window == true_hash.as_bytes()).unwrap();
    bytes[place..place + 32].copy_from_slice(blake3::hash(b"what a later run will write").as_bytes());
    // The table's own checksum is made to fit.
    let start_of_section = |end: usize| end - u32::from_le_bytes(bytes[end - 4..end].try_into().unwrap()) as usize;
    let table_end = start_of_section(start_of_section(bytes.len()) - 8) - 8;
    let entries = start_of_section(table_end)..table_end - 4 - 32;
    let checksum = blake3::hash(&bytes[entries.clone()]);
    bytes[entries.end..entries.end + 32].copy_from_slice(checksum.as_bytes());

    let error = chain.import(&bytes).unwrap_err();

    assert!(format!("{error:#}").contains("does not match its hash"), "{error:#}");
    storage.assert_takes(0);
}

#[test]
fn copied_chains_share_as_they_did_in_either_order() {
    let storage = Storage::new();
    let chains = ["a", "b", "c"].map(|name| storage.saved_chain(name, &[(1, 2 * MIB)]));
    for order in [&["a", "b"][..], &["b", "a", "c"], &["b", "c"]] {
        let copy = Storage::new();

        order.iter().for_each(|name| storage.layers(name).copy_to(&copy.layers(name)).unwrap());

        copy.collect();
        copy.assert_takes(2 * MIB);
        assert_holds(&copy.layers("b"), "first", &list(chains[1].folder.path()));
    }
}

#[test]
fn chains_come_and_go_while_others_are_saved_copied_and_collected() {
    let storage = Storage::new();
    let live = |name: &str| {
        for round in 0..6 {
            let name = format!("{name}{round}");
            let chain = storage.saved_chain(&name, &[(round % 3, 600_000), (round % 2 + 3, 600_000)]);
            let copy = Storage::new();
            chain.layers.copy_to(&copy.layers(&name)).unwrap();
            chain.assert_holds_its_tree("first");
            storage.remove(&chain);
            assert_holds(&copy.layers(&name), "first", &list(chain.folder.path()));
        }
    };

    thread::scope(|scope| {
        for name in ["a", "b", "c"] {
            scope.spawn(move || live(name));
        }
    });

    storage.assert_takes(0);
}

#[derive(Clone, Debug)]
enum Step {
    /// Saves a file of these parts in a chain, or in a new one.
    Save(Option<Index>, Vec<u64>),
    Remove(Index),
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        3 => (any::<Option<Index>>(), vec(0..8u64, 2..6)).prop_map(|(chain, parts)| Step::Save(chain, parts)),
        1 => any::<Index>().prop_map(Step::Remove),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 6, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn no_removal_takes_anything_from_another_chain(steps in vec(step(), 4..12)) {
        let storage = Storage::new();
        let parts = Vec::from_iter((0..8).map(|seed| noise(seed, 350_001)));
        let mut chains: Vec<(Chain, Vec<(String, Listing)>)> = Vec::new();
        for (number, step) in steps.iter().enumerate() {
            let name = number.to_string();
            match step {
                Step::Save(which, chosen) => {
                    if which.is_none() || chains.is_empty() {
                        chains.push((storage.chain(&name, &[]), Vec::new()));
                    }
                    let index = which.map_or(chains.len() - 1, |which| which.index(chains.len()));
                    let (chain, history) = &mut chains[index];
                    let bytes = Vec::from_iter(chosen.iter().map(|&part| &parts[part as usize][..])).concat();
                    fs::write(chain.path("file"), bytes).unwrap();
                    chain.save(&name);
                    history.push((name, list(chain.folder.path())));
                }
                Step::Remove(_) if chains.is_empty() => {}
                Step::Remove(which) => storage.remove(&chains.remove(which.index(chains.len())).0),
            }
        }
        for (chain, history) in &chains {
            history.iter().for_each(|(layer, expected)| assert_holds(&chain.layers, layer, expected));
            storage.remove(chain);
        }
        storage.assert_takes(0);
    }
}
