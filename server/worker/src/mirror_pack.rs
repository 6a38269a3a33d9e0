//! Brings a repository from its mirror into a workspace, as one pack with its index and references.
//!
//! A separate worker, which runs none of a run's code, calls [`make`]. The run's worker calls [`install`].

use std::collections::{BTreeSet, HashSet};
use std::os::unix::fs::lchown;
use std::path::Path;

use anyhow::Context;
use futures_util::FutureExt;
use tokio::fs;
use tokio_util::sync::CancellationToken;
use zeroshot_protocol::link::{BaseUse, CachedCheckout, MirrorPack};

use crate::dialer::Dialer;
use crate::file_times::{ChangeTime, has_changed_since};
use crate::git::{self, Git};
use crate::process::{Input, User};
use crate::refs::{self, PacketTrace, Refs};
use crate::run::{Run, blocking};
use crate::transfer;

/// Updates the mirror, and writes its pack, which builds on `base` if it can. The fetch asks the remote every time, with
/// this run's credential, and that is the run's proof of access.
pub async fn make(
    run: &Run,
    mirror: &Path,
    base: Option<&CachedCheckout>,
    stop: &CancellationToken,
) -> anyhow::Result<MirrorPack> {
    let source = &run.spec.source;
    let folder = run.private_folder(run.folder.workspace(), run.user).await?;
    let git = Git::new(run, run.user, &run.private_folder(run.tmp.join("git"), run.user).await?, stop);
    let mut git = git.with_credential().await?;
    if !fs::try_exists(mirror).await? {
        git.local(&folder, &["init", "--quiet", "--bare", "--template=", git::object_format(source), "new"]).await?;
        // Another run may have created the mirror first. If there is still no mirror, the fetch fails.
        let _ = fs::rename(folder.join("new"), mirror).await;
    }

    // One level of names, since a remote may have a branch `a` today and `a/b` tomorrow.
    let reference = format!("refs/heads/{}", source.branch.replace('%', "%25").replace('/', "%2F"));
    let url = source.url();
    let refspec = format!("+refs/heads/{}:{reference}", source.branch);
    let options = ["fetch", "--progress", "--prune", "--no-tags", "--no-write-fetch-head", "--"];
    let fetch = [&options[..], &[&url, &refspec, refs::HEAD, refs::TAGS]].concat();
    let (trace, traced_git) = PacketTrace::start(&git);
    let fetching = async {
        match traced_git.remote(mirror, &fetch).await {
            // Runs fetch concurrently. A fetch that loses the race has the objects, and lacks only the references.
            Err(error) if is_a_lost_race(&error) => traced_git.remote(mirror, &fetch).await,
            fetched => fetched,
        }
    };
    // The pack is only copied, and is of no use after a crash.
    git.configure("core.fsync", "none");
    let packer = Packer { git: &git, mirror, reference: &reference, revision: &source.revision, base, folder: &folder };
    let began = ChangeTime::before_now()?;
    let (_, early) = tokio::try_join!(fetching, packer.pack_if_at_revision().map(Ok))?;

    let (listing, Packed { prefix, base }) = match early {
        Some(early) if !have_refs_changed(mirror, began).await? => early,
        _ => {
            let listing = packer.list_refs().await?;
            let packed = packer.pack(&listing).await?;
            (listing, packed)
        }
    };
    let refs = refs_in(&listing, &source.branch, &reference, trace.into_default_branch().await?);
    let tip = refs.targets.get(&refs::tracking(&source.branch)).context("the mirror lacks the branch")?;
    let pack = MirrorPack { tip: tip.clone(), folder, base };
    for extension in [MirrorPack::PACK, MirrorPack::INDEX] {
        fs::rename(format!("{prefix}.{extension}"), pack.file(extension)).await?;
    }
    fs::write(pack.file(MirrorPack::REFS), serde_json::to_vec(&refs)?).await?;
    Ok(pack)
}

/// Gives a new repository the objects that every run gets: those of the default branch and the tags.
pub async fn copy_common_objects(git: &Git<'_>, mirror: &Path, repository: &Path) -> anyhow::Result<CachedCheckout> {
    let listing = list_refs(git, mirror, &[]).await?;
    let commit = listing.lines().find_map(|line| line.strip_suffix(refs::FETCHED_HEAD));
    let commit = commit.context("the remote has no default branch")?.trim_end().to_owned();
    let tips = ids_in(&listing);
    write_pack(git, mirror, revisions(&tips, &[]), &repository.join(".git/objects/pack/pack")).await?;
    Ok(CachedCheckout { commit, tips })
}

/// A line with the ID and the name of the default branch, each tag and each of `others`.
async fn list_refs(git: &Git<'_>, mirror: &Path, others: &[&str]) -> anyhow::Result<String> {
    let listing = ["for-each-ref", "--format=%(objectname) %(refname)", refs::FETCHED_HEAD, "refs/tags"];
    git.local(mirror, &[&listing, others].concat()).await
}

/// Sorted, and each once.
fn ids_in(listing: &str) -> Vec<String> {
    let ids = BTreeSet::from_iter(listing.lines().filter_map(|line| line.split(' ').next()));
    ids.into_iter().map(String::from).collect()
}

/// Git's input for the objects that `wanted` lead to, and `unwanted` do not.
fn revisions(wanted: &[String], unwanted: &[String]) -> Input {
    let wanted = wanted.iter().map(|id| format!("{id}\n"));
    Input::Text(wanted.chain(unwanted.iter().map(|id| format!("^{id}\n"))).collect())
}

/// Returns the path of the pack's files, without their extension.
async fn write_pack(git: &Git<'_>, mirror: &Path, revisions: Input, prefix: &Path) -> anyhow::Result<String> {
    let prefix = prefix.display().to_string();
    let arguments = ["pack-objects", "--quiet", "--revs", "--delta-base-offset", "--window=0", &prefix];
    let name = git.piped(mirror, &arguments, revisions, None).await?;
    Ok(format!("{prefix}-{name}"))
}

/// Whether by this run's fetch or by another's.
async fn have_refs_changed(mirror: &Path, since: ChangeTime) -> anyhow::Result<bool> {
    let places = ["refs", "packed-refs", "reftable"].map(|name| mirror.join(name));
    blocking(move || Ok(places.iter().any(|place| has_changed_since(place, since, &HashSet::new())))).await
}

fn is_a_lost_race(error: &anyhow::Error) -> bool {
    let message = error.to_string();
    ["cannot lock ref", "unable to update local ref", "packed-refs.lock"].iter().any(|mark| message.contains(mark))
}

struct Packer<'a> {
    git: &'a Git<'a>,
    mirror: &'a Path,
    /// The branch's name in the mirror.
    reference: &'a str,
    revision: &'a str,
    base: Option<&'a CachedCheckout>,
    /// Where packs go.
    folder: &'a Path,
}

struct Packed {
    /// The path of the pack's files, without their extension.
    prefix: String,
    base: BaseUse,
}

impl Packer<'_> {
    /// The references that a run gets.
    async fn list_refs(&self) -> anyhow::Result<String> {
        list_refs(self.git, self.mirror, &[self.reference]).await
    }

    async fn pack(&self, listing: &str) -> anyhow::Result<Packed> {
        let wanted = ids_in(listing);
        let prefix = self.folder.join("new");
        let pack_without = |tips: &[String]| write_pack(self.git, self.mirror, revisions(&wanted, tips), &prefix);
        let Some(base) = self.base else {
            return Ok(Packed { prefix: pack_without(&[]).await?, base: BaseUse::Unused });
        };
        let (has_nothing_beyond, has_same_attributes, incremental) = tokio::join!(
            self.has_nothing_beyond(base, &wanted),
            self.has_same_attributes(base, self.revision),
            pack_without(&base.tips)
        );
        if let Ok(prefix) = incremental
            && has_nothing_beyond
            && has_same_attributes
        {
            return Ok(Packed { prefix, base: BaseUse::Extended });
        }
        let fits_others = has_nothing_beyond && self.has_same_attributes(base, refs::FETCHED_HEAD).await;
        let base = if fits_others { BaseUse::Unused } else { BaseUse::Outdated };
        Ok(Packed { prefix: pack_without(&[]).await?, base })
    }

    /// What a forced push or the deletion of a tag has taken from the remote must not reach the run.
    async fn has_nothing_beyond(&self, base: &CachedCheckout, wanted: &[String]) -> bool {
        let moved = Vec::from_iter(base.tips.iter().filter(|tip| wanted.binary_search(tip).is_err()).cloned());
        if moved.is_empty() {
            return true;
        }
        let arguments = ["rev-list", "--objects", "--max-count=1", "--stdin"];
        self.git
            .piped(self.mirror, &arguments, revisions(&moved, wanted), None)
            .await
            .is_ok_and(|found| found.is_empty())
    }

    /// Attributes decide how files are written, also those that are the same in both commits.
    async fn has_same_attributes(&self, base: &CachedCheckout, revision: &str) -> bool {
        let arguments = ["diff-tree", "-r", "--quiet", &base.commit, revision, "--", ":(glob)**/.gitattributes"];
        base.commit == revision || self.git.local(self.mirror, &arguments).await.is_ok()
    }

    /// If the branch is at the revision already, a fetch probably brings nothing, and the pack can be made meanwhile.
    /// Also returns the listing that it was made from.
    async fn pack_if_at_revision(&self) -> Option<(String, Packed)> {
        let listing = self.list_refs().await.ok()?;
        listing.lines().find(|line| *line == format!("{} {}", self.revision, self.reference))?;
        let packed = self.pack(&listing).await.ok()?;
        Some((listing, packed))
    }
}

/// The references of a listing, under the names that a workspace has for them.
fn refs_in(listing: &str, branch: &str, name_in_mirror: &str, default_branch: Option<String>) -> Refs {
    let mut refs = Refs::default();
    for (id, name) in listing.lines().filter_map(|line| line.split_once(' ')) {
        let name = if name == name_in_mirror { refs::tracking(branch) } else { name.to_owned() };
        refs.targets.insert(name, id.to_owned());
    }
    if let (Some(tip), Some(default_branch)) = (refs.targets.remove(refs::FETCHED_HEAD), default_branch) {
        refs.set_default_branch(default_branch, &tip);
    }
    refs
}

/// Copies the mirror pack into a repository without references, none of whose owner's processes may be running.
pub async fn install(
    pack: &MirrorPack,
    repository: &Path,
    owner: Option<User>,
    control: Option<&Dialer>,
) -> anyhow::Result<()> {
    let own = MirrorPack { folder: repository.join(".git/objects/pack"), ..pack.clone() };
    for extension in MirrorPack::EXTENSIONS {
        let partial = own.file("partial");
        let file = own.file(extension);
        let copied = match control {
            Some(control) => transfer::fetch_mirror_pack(control, extension, &partial).await,
            None => fs::copy(pack.file(extension), &partial).await.map(drop).context("cannot copy it"),
        };
        if copied.is_err() {
            let _ = fs::remove_file(&partial).await;
        }
        copied?;
        lchown(&partial, owner.map(|owner| owner.uid), owner.map(|owner| owner.gid))?;
        fs::rename(partial, file).await?;
    }
    let listing = fs::read(own.file(MirrorPack::REFS)).await?;
    fs::remove_file(own.file(MirrorPack::REFS)).await?;
    let refs: Refs = serde_json::from_slice(&listing).context("cannot read its references")?;
    refs.write(repository.join(".git"), owner).await
}
