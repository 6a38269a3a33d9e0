//! What the API and the pages share: the state, extractors, errors, and the guards in front of them.

pub mod access;
mod attachment;
pub mod body;
mod client_address;
mod clients;
mod cookies;
mod error;
mod extract;
pub mod guard;
pub mod peer;
mod run_query;
mod sock_diag;
mod socket;
mod state;

pub use self::attachment::attachment;
pub use self::client_address::ClientAddress;
pub use self::clients::Clients;
pub use self::cookies::Cookie;
pub use self::error::ApiError;
pub use self::extract::{JsonBody, Params, RequestContext, only_param, text_of};
pub use self::run_query::{RunPage, RunQuery};
pub use self::socket::{MISSED_PINGS, Upgrade, WebSocket};
pub use self::state::AppState;

/// The JSON-RPC socket, which is the only route that accepts a socket token.
pub const SOCKET_PATH: &str = "/native-v2/oecp";
