//! Confines a run where the server has no other user to give it.
//!
//! The run's programs start in user, mount, process and IPC namespaces of their own, which hold the system, the programs
//! on their `PATH` and the run's folders. Whatever else the server's user has does not exist there. They share
//! the network, through sockets that the `broker` makes for them.

mod broker;
mod mounts;
mod programs;
mod seccomp;
mod view;

use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use landlock::{
    ABI, AccessFs, CompatLevel, Compatible, Ruleset, RulesetAttr, RulesetCreatedAttr, Scope, path_beneath_rules,
};
use nix::errno::Errno;
use nix::libc;
use nix::sched::{CloneFlags, unshare};
use nix::sys::prctl;
use nix::sys::signal::Signal;
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{self, ForkResult};
use serde::{Deserialize, Serialize};
use zeroshot_protocol::link::Confinement;

use self::broker::Broker;
use self::seccomp::Listener;
use self::view::{Access, View};
use crate::fixed_path::enter_user_namespace;
use crate::folder::RunFolder;
use crate::search_path::toolchains;

/// Most of `/run` and `/var` is left out, since the sockets of daemons and of the user's session lie there.
const SYSTEM: [&str; 22] = [
    "/bin",
    "/etc",
    "/etc/resolv.conf",
    "/gnu/store",
    "/home/linuxbrew/.linuxbrew",
    "/lib",
    "/lib32",
    "/lib64",
    "/libx32",
    "/nix/store",
    "/opt",
    "/run/current-system",
    "/sbin",
    "/snap",
    "/sys",
    "/usr",
    "/var/cache",
    "/var/lib/apt",
    "/var/lib/ca-certificates",
    "/var/lib/dpkg",
    "/var/lib/rpm",
    "/var/lib/texmf",
];

#[derive(Clone, Serialize, Deserialize)]
pub struct Sandbox {
    confinement: Confinement,
    /// The programs' `PATH`.
    path: String,
    folder: PathBuf,
    /// The folder's path in the storage, if the run sees it at another.
    pub path_in_storage: Option<PathBuf>,
    tmp: PathBuf,
}

impl Sandbox {
    pub fn new(confinement: Confinement, path: &str, folder: &RunFolder, tmp: &Path) -> Self {
        Self {
            confinement,
            path: path.to_owned(),
            folder: folder.path().to_owned(),
            path_in_storage: None,
            tmp: tmp.to_owned(),
        }
    }

    /// The parents of these are closed to the run, so it cannot put a link in the place of one.
    fn own_folders(&self) -> [PathBuf; 4] {
        let folder = RunFolder::new(self.folder.clone());
        [folder.workspace(), folder.tools(), folder.scratch(), self.tmp.clone()]
    }

    fn view(&self) -> View {
        let Confinement { home, hidden, readable, writable } = &self.confinement;
        let mut view = View::default();
        for path in SYSTEM {
            view.add(Path::new(path), Access::Read);
        }
        // These may lie in a folder of the system's.
        for path in home.iter().chain(hidden) {
            view.add(path, Access::None);
        }
        programs::open(&mut view, &self.path, home.as_deref());
        if let Some(home) = home {
            for folder in toolchains(home, &self.path) {
                view.add(&home.join(folder), Access::Read);
            }
        }
        for path in readable.iter().chain([&self.folder]) {
            view.add(path, Access::Read);
        }
        for path in writable.iter().chain(&self.own_folders()) {
            view.add(path, Access::Write);
        }
        // A workspace that was made without the fixed path has files that embed the other.
        if let Some(path) = &self.path_in_storage {
            view.add_link(path, &self.folder);
        }
        view
    }

    /// Returns in a new process, the first of its namespace. The calling one, which must have one thread, waits for that.
    #[expect(unsafe_code)]
    pub(crate) fn enter(&self) -> anyhow::Result<()> {
        let view = self.view();
        enter_user_namespace()?;
        // From Linux 6.12 on, this closes the abstract datagram sockets too, which the broker leaves alone. The broker
        // must be in the same Landlock domain, or the run could not reach the sockets that it makes.
        Ruleset::default().scope(Scope::AbstractUnixSocket)?.create()?.restrict_self()?;
        // The broker's threads start first, since the namespaces and the filter hold only for this thread.
        let broker = Broker::start()?;
        unshare(CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWPID | CloneFlags::CLONE_NEWIPC)
            .context("cannot make the run's namespaces")?;
        let listener = match Listener::install(broker::MARK) {
            Err(Errno::EBUSY) => bail!(
                "a seccomp listener already watches the server, as in another sandbox or on WSL with mirrored \
                 networking, and Linux allows only one"
            ),
            installed => installed.context("cannot install a seccomp filter")?,
        };
        // SAFETY: The other threads only wait on channels, and the child does not touch those.
        if let ForkResult::Parent { child } = unsafe { unistd::fork() }? {
            broker.serve(listener)?;
            let is_success = matches!(waitpid(child, None), Ok(WaitStatus::Exited(_, 0)));
            std::process::exit(if is_success { 0 } else { 1 });
        }
        // To drop the broker would take a channel's lock, which one of its threads may have held during the fork.
        std::mem::forget(broker);
        drop(listener);
        // When the first process of a namespace dies, the kernel kills all the others.
        prctl::set_pdeathsig(Signal::SIGKILL)?;
        mounts::change_root(&view, &RunFolder::new(self.folder.clone()).own_tmp())?;
        leave_session_keyring()
    }

    /// Lets the calling thread write only what the run may, so that no link of the run's can lead it elsewhere.
    pub(crate) fn restrict_thread(&self) -> anyhow::Result<()> {
        let writing = AccessFs::from_write(ABI::V1);
        let ruleset = Ruleset::default().set_compatibility(CompatLevel::HardRequirement).handle_access(writing);
        let ruleset = ruleset.context("the kernel has no Landlock")?.create()?;
        ruleset.add_rules(path_beneath_rules(self.own_folders(), writing))?.restrict_self()?;
        Ok(())
    }
}

/// It may hold the user's Kerberos tickets.
#[expect(unsafe_code)]
fn leave_session_keyring() -> anyhow::Result<()> {
    const KEYCTL_JOIN_SESSION_KEYRING: libc::c_long = 1;
    // SAFETY: The call takes a name, and null asks for a new keyring without one.
    let outcome =
        unsafe { libc::syscall(libc::SYS_keyctl, KEYCTL_JOIN_SESSION_KEYRING, std::ptr::null::<libc::c_char>()) };
    match Errno::result(outcome) {
        // The run cannot use keyrings either.
        Ok(_) | Err(Errno::ENOSYS | Errno::EPERM) => Ok(()),
        Err(error) => Err(error).context("cannot leave the session's keyring"),
    }
}
