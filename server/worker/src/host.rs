//! What control shares with the worker: a run's folder and processes on this machine, and a few helpers.

pub use crate::cache::{SETUP_FILES, file_of_entry, unpack_spare};
pub use crate::dialer::{Stream, notice_breaks};
pub use crate::digest::sha256_of;
pub use crate::fixed_path::may_mount_at;
pub use crate::folder::{DELETION_DELAY, RunFolder, remove_trees};
pub use crate::process::forkserver::check_confinement;
pub use crate::process::orphans::{WORKER_ENV, kill_leftovers, users_with_processes};
pub use crate::process::sockets::activity_of;
pub use crate::process::within;
pub use crate::routes::LINK_LOCAL;
pub use crate::search_path::locate;
pub use crate::workspace::disk::free_bytes;
