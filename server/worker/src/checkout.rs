//! Checks out the exact revision, with its submodules and LFS content.
//!
//! This happens before the run's user has any other process, so nothing can read the credential from Git's process.

use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use tokio_util::sync::CancellationToken;
use zeroshot_protocol::event::Level;
use zeroshot_protocol::forge::{Destination, Discussion, ForgeKind};
use zeroshot_protocol::link::{BaseUse, CacheKind, MirrorPack, Report, StepError};
use zeroshot_protocol::secrets::FORWARDING;
use zeroshot_protocol::source::Source;

use crate::cache::Cache;
use crate::dialer::Dialer;
use crate::folder::{CREDENTIALS, hand_over};
use crate::git::{self, Git};
use crate::process::{User, within};
use crate::refs::{self, PacketTrace, Refs};
use crate::run::{Run, blocking};
use crate::tool::{Stalled, complete};
use crate::{empty_repository, mirror_pack, project_file};

const FETCH_TRIES: u32 = 3;
const MAX_SUBMODULE_DEPTH: u32 = 8;

/// The mirror pack that control offers for a checkout.
#[derive(Clone, Copy)]
pub struct PackOffer<'a> {
    pub pack: &'a MirrorPack,
    /// The way to download it, for a worker that shares no file with control.
    pub control: Option<&'a Dialer>,
}

pub async fn check_out(run: &Run, budget: Duration, stop: &CancellationToken) -> Result<(), StepError> {
    check_out_all(run, run.folder.workspace(), &[("", &run.spec.source)], None, budget, stop).await
}

/// Like [`check_out`], from the mirror's pack and, if that builds on it, the cache's checkout.
pub async fn check_out_from(
    run: &Run,
    offer: PackOffer<'_>,
    cache: &Cache<'_>,
    budget: Duration,
    stop: &CancellationToken,
) -> Result<(), StepError> {
    if is_from_cache(Some(offer)) {
        cache.move_checkout_into_place().await.context("Cannot put the cached checkout in place")?;
        run.note(Level::Debug, &format!("{}: hit", CacheKind::Checkout.label())).await;
    }
    check_out_all(run, run.folder.workspace(), &[("", &run.spec.source)], Some(offer), budget, stop).await
}

/// Whether the workspace is there already, with the files and objects of another commit.
fn is_from_cache(offer: Option<PackOffer>) -> bool {
    offer.is_some_and(|offer| offer.pack.base == BaseUse::Extended)
}

/// Checks out the context repositories. No checkpoint has them, so every attempt fetches them.
pub async fn check_out_context(run: &Run, budget: Duration, stop: &CancellationToken) -> Result<(), StepError> {
    let sources = Vec::from_iter(run.spec.context.iter().map(|context| (context.folder.as_str(), &context.source)));
    check_out_all(run, run.folder.context(), &sources, None, budget, stop).await?;
    let mut chmod = run.tool("chmod", &["-R", "a-w", &run.folder.context().display().to_string()], &run.tmp);
    chmod.is_trusted = true;
    let done = complete(run, &chmod, None, Duration::MAX, stop).await?;
    if !done.status.success() {
        return Err(anyhow!("Cannot make the context read-only{}", done.stderr_tail.labelled(": ")).into());
    }
    Ok(())
}

/// Makes `root`, and checks each source out into its folder below that.
async fn check_out_all(
    run: &Run,
    root: PathBuf,
    sources: &[(&str, &Source)],
    offer: Option<PackOffer<'_>>,
    budget: Duration,
    stop: &CancellationToken,
) -> Result<(), StepError> {
    let user = git::checkout_user(run).await?;
    if !is_from_cache(offer) {
        run.private_folder(root.clone(), user).await?;
    }
    let home = run.private_folder(run.tmp.with_file_name(CREDENTIALS).join("git"), user).await?;
    let (outcome, out_of_time) = within(budget, stop, async {
        let failure = |source: &Source| format!("Cannot check out {}", source.url());
        let git =
            Git::new(run, user, &home, stop).with_credential().await.with_context(|| failure(&run.spec.source))?;
        for (folder, source) in sources {
            Checkout { run, source, offer, user, git: &git, stop }
                .make(&root, folder)
                .await
                .with_context(|| failure(source))?;
        }
        anyhow::Ok(())
    })
    .await;

    let new_owner = run.user.filter(|_| run.user != user);
    blocking(move || {
        std::fs::remove_dir_all(home).context("cannot remove Git's credentials")?;
        if let Some(owner) = new_owner {
            hand_over(&root, owner)?;
        }
        Ok(())
    })
    .await?;
    if out_of_time {
        return Err(StepError::OutOfTime { last_lines: String::new() });
    }
    Ok(outcome?)
}

/// Searches the index for `.gitattributes`, which saves starting Git. An index that Git has just written holds every
/// path in full.
pub async fn may_have_attributes(repository: &Path) -> bool {
    let index = repository.join(".git/index");
    let name = b".gitattributes";
    let searching = blocking(move || {
        // Startup may have put a named pipe or a link to a device there.
        ensure!(index.symlink_metadata()?.is_file(), "the index is not a file");
        Ok(std::fs::read(index)?.windows(name.len()).any(|bytes| bytes == name))
    });
    searching.await.unwrap_or(true)
}

struct Checkout<'a> {
    run: &'a Run,
    source: &'a Source,
    offer: Option<PackOffer<'a>>,
    user: Option<User>,
    git: &'a Git<'a>,
    stop: &'a CancellationToken,
}

impl Checkout<'_> {
    async fn make(&self, root: &Path, folder: &str) -> anyhow::Result<()> {
        let Source { repository, revision, .. } = self.source;
        self.run.note(Level::Debug, &format!("Checking out {repository} at {revision}")).await;
        if !is_from_cache(self.offer) {
            let creating = empty_repository::create(root, folder, self.source, self.user);
            creating.await.context("cannot create the repository")?;
        }
        self.check_out_revision(&root.join(folder)).await?;
        if root == self.run.folder.workspace() {
            self.report_project_file(root).await;
            self.switch_to_earlier_branch(root).await?;
        }
        self.fetch_extras(&root.join(folder), 0).await;
        Ok(())
    }

    async fn check_out_revision(&self, workspace: &Path) -> anyhow::Result<()> {
        let Self { source, git, .. } = *self;
        let revision = source.revision.as_str();
        let tip = match self.install_mirror_pack(workspace).await {
            Some(tip) => tip.to_owned(),
            None => self.fetch_as_a_clone(workspace).await?,
        };

        if !tip.is_empty() {
            refs::write_base(&workspace.join(".git"), &tip, self.user).await?;
        }
        self.fetch_review_refs(workspace).await?;

        let is_here =
            async || git.local(workspace, &["cat-file", "-t", revision]).await.is_ok_and(|kind| kind == "commit");
        // A revision that is not on the branch is fetched by its ID. A remote may refuse that, and yet have the commit.
        if tip != revision && !is_here().await {
            if self.fetch_once(workspace, &[revision]).await.is_err() {
                self.fetch(workspace, &["+refs/heads/*:refs/remotes/origin/*"]).await?;
            }
            if !is_here().await {
                bail!("the remote has no commit {revision}; has it been pushed?");
            }
        }
        // Without `--force`, Git would take the cache's files for uncommitted work.
        git.local(workspace, &["checkout", "--quiet", "--force", "--detach", revision, "--"]).await.map(drop)
    }

    async fn report_project_file(&self, workspace: &Path) {
        let Some(read) = project_file::read(self.git, workspace, &self.source.revision).await.transpose() else {
            return;
        };
        if !self.stop.is_cancelled() {
            self.run.report(Report::ProjectFile(read.map_err(|error| format!("{error:#}")))).await;
        }
    }

    /// For a follow-up of a run whose files are only on its branch.
    async fn switch_to_earlier_branch(&self, workspace: &Path) -> anyhow::Result<()> {
        let Some(branch) = &self.run.spec.branch else { return Ok(()) };
        let tracking = refs::tracking(branch);
        let fetched = self.fetch(workspace, &[&format!("+refs/heads/{branch}:{tracking}")]).await;
        fetched
            .with_context(|| format!("the earlier work is only on {branch}; if that is deleted, submit a new run"))?;
        self.git.local(workspace, &["checkout", "--quiet", "--detach", &tracking, "--"]).await.map(drop)
    }

    /// Fetches the branch, the tags and the default branch at once. Returns the branch's tip.
    async fn fetch_as_a_clone(&self, workspace: &Path) -> anyhow::Result<String> {
        let git_folder = workspace.join(".git");
        let tracking = refs::tracking(&self.source.branch);
        let (trace, git) = PacketTrace::start(self.git);
        let branch = format!("+refs/heads/{}:{tracking}", self.source.branch);
        Checkout { git: &git, ..*self }.fetch(workspace, &[&branch, refs::HEAD, refs::TAGS]).await?;

        let tip = tokio::fs::read_to_string(git_folder.join(&tracking)).await.unwrap_or_default();
        let default_branch = trace.into_default_branch().await?;
        let fetched_head = git_folder.join(refs::FETCHED_HEAD);
        if let Ok(default_tip) = tokio::fs::read_to_string(&fetched_head).await {
            tokio::fs::remove_file(fetched_head).await?;
            if let Some(default_branch) = default_branch {
                let mut refs = Refs::default();
                refs.set_default_branch(default_branch, default_tip.trim());
                refs.write(git_folder.clone(), self.user).await?;
            }
        }
        if refs::has_many_loose_tags(&git_folder).await? {
            self.git.local(workspace, &["pack-refs", "--all"]).await?;
        }
        Ok(tip.trim().to_owned())
    }

    /// Copies the mirror pack into the workspace and returns its tip. `None` if there is no usable mirror pack.
    async fn install_mirror_pack(&self, workspace: &Path) -> Option<&str> {
        let PackOffer { pack, control } = self.offer?;
        match self.stop.run_until_cancelled(mirror_pack::install(pack, workspace, self.user, control)).await? {
            Ok(()) => return Some(&pack.tip),
            Err(error) => self.run.note(Level::Debug, &format!("The mirror was of no use: {error:#}")).await,
        }
        None
    }

    /// A pull request's head may be on no branch of this repository, and its reviewers compare it with its base.
    async fn fetch_review_refs(&self, workspace: &Path) -> anyhow::Result<()> {
        let Some(Destination { project, discussion: Discussion::Pull(number), scope: Some(scope), .. }) =
            &self.run.spec.comment_destination
        else {
            return Ok(());
        };
        if !self.source.project().is_some_and(|own| own.repository.eq_ignore_ascii_case(&project.repository)) {
            return Ok(());
        }
        let pulls = if project.kind == ForgeKind::GitLab { "merge-requests" } else { "pull" };
        self.fetch(workspace, &[&format!("refs/{pulls}/{number}/head")]).await?;
        let keep_base = ["update-ref", "refs/zeroshot/review/base", &scope.base_revision];
        if self.git.local(workspace, &keep_base).await.is_err() {
            self.fetch(workspace, &[&scope.base_revision]).await?;
            self.git.local(workspace, &keep_base).await?;
        }
        Ok(())
    }

    async fn fetch(&self, workspace: &Path, refspecs: &[&str]) -> anyhow::Result<()> {
        let mut tries = 1;
        while let Err(error) = self.fetch_once(workspace, refspecs).await {
            let message = format!("{error:#}");
            if message.contains("could not read Username") {
                return Err(error.context(format!(
                    "it needs a login: use --source-connection, or GH_TOKEN for github.com{FORWARDING}"
                )));
            }
            if error.is::<Stalled>() || !git::may_pass(&error) || tries == FETCH_TRIES || self.stop.is_cancelled() {
                return Err(error);
            }
            self.run.note(Level::Warn, &format!("{message}; trying again")).await;
            self.stop.run_until_cancelled(tokio::time::sleep(Duration::from_secs(1))).await;
            tries += 1;
        }
        Ok(())
    }

    async fn fetch_once(&self, workspace: &Path, refspecs: &[&str]) -> anyhow::Result<()> {
        let fetch = ["fetch", "--progress", "--no-tags", "--no-write-fetch-head", "--", "origin"];
        self.git.remote(workspace, &[&fetch, refspecs].concat()).await.map(drop)
    }

    /// Fetches LFS content and submodules. The run can do without them, so a failure is a warning.
    async fn fetch_extras(&self, repository: &Path, depth: u32) {
        if let Err(error) = self.fetch_lfs_content(repository).await {
            self.warn("The LFS content of", repository, &error).await;
        }
        let submodules = match self.submodules(repository).await {
            Ok(submodules) => submodules,
            Err(error) => return self.warn("The submodules of", repository, &error).await,
        };
        // They are updated separately, or a submodule that fails would keep the others from being checked out.
        for path in submodules {
            let update =
                ["--literal-pathspecs", "submodule", "update", "--init", "--checkout", "--progress", "--", &path];
            let outcome = if depth < MAX_SUBMODULE_DEPTH {
                self.git.remote(repository, &update).await
            } else {
                Err(anyhow!("it lies more than {MAX_SUBMODULE_DEPTH} submodules deep"))
            };
            match outcome {
                Ok(_) => Box::pin(self.fetch_extras(&repository.join(&path), depth + 1)).await,
                Err(error) => self.warn("The submodule", &repository.join(&path), &error).await,
            }
        }
    }

    async fn fetch_lfs_content(&self, repository: &Path) -> anyhow::Result<()> {
        let uses_lfs = ["grep", "--cached", "--quiet", "-F", "filter=lfs", "--", ":(glob)**/.gitattributes"];
        if may_have_attributes(repository).await && self.git.local(repository, &uses_lfs).await.is_ok() {
            self.git.local(repository, &["lfs", "install", "--local", "--skip-repo"]).await?;
            self.git.remote(repository, &["lfs", "pull"]).await?;
        }
        Ok(())
    }

    async fn submodules(&self, repository: &Path) -> anyhow::Result<Vec<String>> {
        if !tokio::fs::try_exists(repository.join(".gitmodules")).await? {
            return Ok(Vec::new());
        }
        let index = self.git.local(repository, &["ls-files", "--stage", "-z"]).await?;
        let links = index.split('\0').filter(|entry| entry.starts_with("160000 "));
        Ok(links.filter_map(|entry| Some(entry.split_once('\t')?.1.to_owned())).collect())
    }

    async fn warn(&self, what: &str, path: &Path, error: &anyhow::Error) {
        self.run.lacks_source_files.store(true, Relaxed);
        let name = path.strip_prefix(self.run.folder.workspace()).or(path.strip_prefix(self.run.folder.path()));
        let name = name.ok().filter(|name| *name != Path::new(""));
        let name = name.map_or("the repository".into(), Path::to_string_lossy);
        if !self.stop.is_cancelled() {
            self.run.note(Level::Warn, &format!("{what} {name} could not be fetched: {error:#}")).await;
        }
    }
}
