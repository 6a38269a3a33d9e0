//! The homes of hooks, checks and agents. Each is new, and has a Git identity, the run's cache and setup's toolchains.

mod identity;
mod setup;
mod user;

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::Context;
use tokio::sync::OnceCell;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;
use zeroshot_protocol::event::Level;

use self::identity::Identity;
pub use self::setup::{LOGIN_FOLDERS, may_hold_a_login};
use crate::downloads;
use crate::folder::remove_trees;
use crate::process::User;
use crate::run::{Run, blocking};

const CACHE: &str = ".cache";
/// rustup's proxies, Python and other launchers look for these in `$HOME`, wherever they themselves lie.
const TOOLCHAINS: [&str; 4] = [".local/lib", ".local/share/gem", ".rustup", ".volta"];

pub struct Homes<'a> {
    run: &'a Run,
    defaults: Mutex<Defaults>,
    startup_home: OnceCell<PathBuf>,
}

/// What the hooks leave for the homes that are made after them.
#[derive(Clone)]
struct Defaults {
    identity: Identity,
    /// Paths within a home that link to the same path in setup's home.
    links_to_setup: Vec<PathBuf>,
    /// Likewise for the home of install and startup.
    links_to_startup: Vec<PathBuf>,
}

impl<'a> Homes<'a> {
    pub fn new(run: &'a Run) -> Self {
        let author = run.spec.authorship.identity.as_ref().unwrap_or(&run.settings.commit_author);
        let defaults =
            Defaults { identity: Identity::of(author), links_to_setup: Vec::new(), links_to_startup: Vec::new() };
        Self { run, defaults: Mutex::new(defaults), startup_home: OnceCell::new() }
    }

    fn defaults(&self) -> std::sync::MutexGuard<'_, Defaults> {
        self.defaults.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }

    pub async fn for_setup(&self) -> anyhow::Result<PathBuf> {
        let home = self.run.private_folder(self.run.folder.setup_home(), None).await?;
        let identity = self.defaults().identity.clone();
        blocking(move || identity.write(&home).map(|()| home)).await
    }

    /// The install has this home too. The folder itself exists from the start, since it holds the run's cache.
    pub async fn for_startup(&self) -> anyhow::Result<PathBuf> {
        self.startup_home.get_or_try_init(|| self.prepare(self.run.folder.startup_home())).await.cloned()
    }

    pub async fn for_agent(&self, execution: u64) -> anyhow::Result<PathBuf> {
        self.create(format!("home-{execution}")).await
    }

    pub async fn for_check(&self) -> anyhow::Result<PathBuf> {
        self.create(format!("check-{}", Uuid::new_v4().simple())).await
    }

    async fn create(&self, name: String) -> anyhow::Result<PathBuf> {
        let home = self.run.private_folder(self.run.folder.scratch().join(name), self.run.user).await?;
        self.prepare(home).await
    }

    async fn prepare(&self, home: PathBuf) -> anyhow::Result<PathBuf> {
        let Defaults { identity, links_to_setup, links_to_startup } = self.defaults().clone();
        let setup_home = self.run.folder.setup_home();
        let startup_home = self.run.folder.startup_home();
        let users_home = self.run.settings.confinement.as_ref().and_then(|confinement| confinement.home.clone());
        let path = self.run.settings.path.clone();
        let preparing = self.run.as_user(move || {
            identity.write(&home)?;
            if home != startup_home {
                // The cache may exist, or an earlier agent may have put anything in its place. Neither is an error.
                let _ = fs::create_dir(startup_home.join(CACHE));
                symlink(startup_home.join(CACHE), home.join(CACHE))?;
            }
            for path in links_to_setup {
                link(&setup_home, &home, &path)?;
            }
            for path in links_to_startup {
                link(&startup_home, &home, &path)?;
            }
            if let Some(users_home) = users_home {
                user::share(&users_home, &path, &home)?;
            }
            Ok(home)
        });
        preparing.await.context("cannot prepare the home folder")
    }

    /// A name or address that a hook set with `git config --global` applies to later homes too. Nothing else in that
    /// file does, since it may hold credentials.
    pub async fn adopt_identity(&self, home: &Path, owner: Option<User>, stop: &CancellationToken) {
        let identity = self.defaults().identity.clone();
        match identity.updated_from(self.run, home, owner, stop).await {
            Ok(identity) => self.defaults().identity = identity,
            Err(error) => self.run.note(Level::Debug, &format!("Cannot read the hook's Git identity: {error:#}")).await,
        }
    }

    /// Lets later homes use what package managers have downloaded into the home of install and startup.
    pub async fn share_downloads(&self) -> anyhow::Result<()> {
        let home = self.run.folder.startup_home();
        let outside_cache = downloads::FOLDERS.into_iter().map(PathBuf::from).filter(|path| !path.starts_with(CACHE));
        let found: Vec<_> =
            blocking(move || Ok(outside_cache.filter(|path| home.join(path).is_dir()).collect())).await?;
        if found.iter().any(|path| path == downloads::CRATES) {
            self.run.cargo_home.get_or_init(|| self.run.folder.startup_home().join(".cargo"));
        }
        self.defaults().links_to_startup = found;
        Ok(())
    }

    /// Opens setup's home to the run's user, if a tool leads there. None of the run's processes may be running.
    pub async fn share_setups_tools(&self) -> anyhow::Result<()> {
        let folder = self.run.folder.clone();
        let user = self.run.user;
        let credentials = self.run.hook_credentials();
        let opening = blocking(move || {
            let home = folder.setup_home();
            let in_use = setup::paths_in_use(&folder.tools(), &home)?;
            match user {
                // Without a separate user, the agents could read the home, so it is removed with its logins.
                None if in_use.is_empty() => Ok(remove_trees([home]).map(|()| None)?),
                Some(_) if in_use.is_empty() => Ok(None),
                Some(user) => {
                    setup::hand_over_without_credentials(&home, &in_use, user, credentials.as_deref()).map(Some)
                }
                None => Ok(Some(Vec::new())),
            }
        });
        let Some(removed) = opening.await.context("cannot open setup's home to the run's user")? else { return Ok(()) };
        for path in removed {
            self.run.note(Level::Info, &format!("Setup's ~/{} holds a secret, and was removed", path.display())).await;
        }

        let home = self.run.folder.setup_home();
        let startup_home = self.run.folder.startup_home();
        let linking = self.run.as_user(move || {
            // Such a tool may also have downloaded what it needs, as Playwright does.
            for entry in fs::read_dir(home.join(CACHE)).into_iter().flatten() {
                link(&home, &startup_home, &Path::new(CACHE).join(entry?.file_name()))?;
            }
            Ok(TOOLCHAINS.iter().map(PathBuf::from).filter(|path| home.join(path).is_dir()).collect())
        });
        let toolchains = linking.await.context("cannot share setup's cache")?;
        self.defaults().links_to_setup = toolchains;
        Ok(())
    }
}

/// Makes `path` in `home` a link to the same path in `original`.
fn link(original: &Path, home: &Path, path: &Path) -> std::io::Result<()> {
    let link = home.join(path);
    fs::create_dir_all(link.parent().unwrap_or(home))?;
    symlink(original.join(path), link)
}
