//! The pages of team mode.

mod account;
mod admin;
mod sign_in;

use std::sync::Arc;

use axum::Router;
use axum::routing::{get, post};

use super::profiles;
use crate::web::AppState;

pub const SIGN_IN: &str = "/ui/sign-in";

pub fn public_team_pages() -> Router<Arc<AppState>> {
    Router::new().route(SIGN_IN, get(sign_in::sign_in_page).post(sign_in::sign_in))
}

pub fn team_pages() -> Router<Arc<AppState>> {
    Router::new()
        .route("/ui/sign-out", post(sign_in::sign_out))
        .route("/ui/activate", get(sign_in::activate_page).post(sign_in::activate))
        .route("/ui/account", get(account::page))
        .route("/ui/account/password", post(account::change_password))
        .route("/ui/keys", get(account::keys).post(account::make_key))
        .route("/ui/keys/{delegation}/disable", post(account::disable))
        .route("/ui/keys/{delegation}/{key}/revoke", post(account::revoke))
        .route("/ui/users", get(admin::users).post(admin::add))
        .route("/ui/users/{name}", post(admin::change))
        .route("/ui/users/{name}/budget", post(admin::set_budget))
        .route("/ui/environments", get(admin::environments).post(admin::set_environment))
        .route("/ui/audit", get(admin::audit))
        .route("/ui/profiles/{name}/start", post(profiles::start))
}
