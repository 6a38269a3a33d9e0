//! Tasks from issue trackers: their addresses, what is read of them, and how a pull request refers to them.

mod addresses;
mod reading;

use testkit::tls::Authority;
use zeroshot_forge::{Task, TaskAddress, TrackerLogin, read_task};

/// Reads as the server does, with `as_of` in Unix seconds. An error is given as its text.
pub fn read(
    authority: &Authority,
    address: &TaskAddress,
    login: Option<&TrackerLogin>,
    as_of: Option<u64>,
) -> Result<Task, String> {
    let network = [("SSL_CERT_FILE".to_owned(), authority.certificate().display().to_string())].into();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let as_of = as_of.map(|seconds| i64::try_from(seconds * 1000).unwrap());
    runtime.block_on(read_task(address, login, &network, as_of)).map_err(|error| error.to_string())
}
