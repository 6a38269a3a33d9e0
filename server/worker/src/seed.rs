//! A repository's way from its mirror into a workspace.
//!
//! A worker of its own [`make`]s the seed, and runs none of a run's code. The run's worker only [`plant`]s a copy.

use std::os::unix::fs::lchown;
use std::path::Path;

use anyhow::Context;
use tokio::fs;
use tokio_util::sync::CancellationToken;
use zeroshot_protocol::link::Seed;

use crate::dialer::Dialer;
use crate::git::{self, Git};
use crate::process::{Input, User};
use crate::run::Run;
use crate::workspace::remote;

/// The fetch asks the remote every time, with this run's credential, and that is the run's proof of access.
pub async fn make(run: &Run, mirror: &Path, stop: &CancellationToken) -> anyhow::Result<String> {
    let (source, folder) = (&run.brief.source, run.private_folder(run.folder.workspace(), run.user).await?);
    let git = Git::new(run, run.user, &run.private_folder(run.tmp.join("git"), run.user).await?, stop);
    let git = git.with_credential().await?;
    if !fs::try_exists(mirror).await? {
        git.local(&folder, &["init", "--quiet", "--bare", "--template=", git::object_format(source), "new"]).await?;
        // Another run may have been first, and if there is no mirror even so, the fetch says that.
        let _ = fs::rename(folder.join("new"), mirror).await;
    }

    // One level of names, since a remote may have a branch `a` today and `a/b` tomorrow.
    let reference = format!("refs/heads/{}", source.branch.replace('%', "%25").replace('/', "%2F"));
    let (url, refspec) = (source.url(), format!("+refs/heads/{}:{reference}", source.branch));
    let fetch = ["fetch", "--progress", "--no-tags", "--no-write-fetch-head", "--", &url, &refspec];
    match git.remote(mirror, &fetch).await {
        // Runs fetch side by side. The loser of a race has all but the reference.
        Err(error) if error.to_string().contains("cannot lock ref") => git.remote(mirror, &fetch).await?,
        fetched => fetched?,
    };

    let seed = Seed { tip: git.local(mirror, &["rev-parse", "--verify", &reference]).await?, folder };
    let prefix = seed.folder.join("new").display().to_string();
    let pack = ["pack-objects", "--quiet", "--revs", "--delta-base-offset", "--window=0", &prefix];
    let name = git.piped(mirror, &pack, Input::Text(format!("{}\n", seed.tip)), None).await?;
    for extension in Seed::EXTENSIONS {
        fs::rename(format!("{prefix}-{name}.{extension}"), seed.file(extension)).await?;
    }
    Ok(seed.tip)
}

/// Copies it into a new repository, none of whose owner's processes may be running.
pub async fn plant(
    seed: &Seed,
    repository: &Path,
    owner: Option<User>,
    control: Option<&Dialer>,
) -> anyhow::Result<()> {
    let own = Seed { folder: repository.join(".git/objects/pack"), tip: seed.tip.clone() };
    for extension in Seed::EXTENSIONS {
        let (partial, file) = (own.file("partial"), own.file(extension));
        let copied = match control {
            Some(control) => remote::fetch_seed(control, extension, &partial).await,
            None => fs::copy(seed.file(extension), &partial).await.map(drop).context("cannot copy it"),
        };
        if copied.is_err() {
            let _ = fs::remove_file(&partial).await;
        }
        copied?;
        lchown(&partial, owner.map(|owner| owner.uid), owner.map(|owner| owner.gid))?;
        fs::rename(partial, file).await?;
    }
    Ok(())
}
