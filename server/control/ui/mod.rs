//! The web interface. A page is a struct with a template in `ui/templates`; `ui/static` has the style and the scripts.

mod agent;
mod assets;
mod caches;
mod changes;
mod components;
mod connections;
mod drawing;
mod list;
mod live;
mod log;
mod new_run;
mod profiles;
mod projects;
mod run;
mod status;
mod team;
mod triggers;
mod usage;

use std::sync::Arc;

use anyhow::Context;
use askama::Template;
use axum::Router;
use axum::extract::Request;
use axum::http::StatusCode;
use axum::http::header::ACCEPT;
use axum::middleware::Next;
use axum::response::{Html, IntoResponse, Redirect, Response};
use axum::routing::{get, post};

pub use self::assets::assets;
pub use self::team::{public_team_pages, team_pages};
use crate::web::{ApiError, AppState, RequestContext};

/// No inline script or style, nothing from other origins, and markup only through the one policy in `page.js`.
pub const CONTENT_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types server";

pub fn pages() -> Router<Arc<AppState>> {
    Router::new()
        .route("/ui", get(Redirect::temporary("/ui/")))
        .route("/ui/", get(list::page))
        .route("/ui/new", get(new_run::page).post(new_run::start))
        .route("/ui/agent", get(agent::page).post(agent::set))
        .route("/ui/live", get(live::socket))
        .route("/ui/runs/{run}", get(run::overview))
        .route("/ui/runs/{run}/executions/{number}", get(run::execution))
        .route("/ui/runs/{run}/log", get(run::log_page))
        .route("/ui/runs/{run}/log/lines", get(log::lines))
        .route("/ui/runs/{run}/log/socket", get(log::socket))
        .route("/ui/runs/{run}/log.txt", get(log::download))
        .route("/ui/runs/{run}/changes", get(changes::page))
        .route("/ui/runs/{run}/changes/files", get(changes::files))
        .route("/ui/runs/{run}/checkpoints", get(run::checkpoints))
        .route("/ui/runs/{run}/submission", get(run::submission))
        .route("/ui/runs/{run}/submission.json", get(run::submission_file))
        .route("/ui/runs/{run}/discard", post(run::discard))
        .route("/ui/runs/{run}/delete", post(run::delete))
        .route("/ui/connections", get(connections::page).post(connections::set))
        .route("/ui/projects", get(projects::page).post(projects::set))
        .route("/ui/triggers", get(triggers::page))
        .route("/ui/caches", get(caches::page))
        .route("/ui/caches/clear", post(caches::clear_all))
        .route("/ui/caches/{entry}/clear", post(caches::clear))
        .route("/ui/profiles", get(profiles::list))
        // No profile's name starts with a hyphen.
        .route("/ui/profiles/-/new", get(profiles::new))
        .route("/ui/profiles/-/check", post(profiles::check))
        .route("/ui/profiles/-/save", post(profiles::save))
        .route("/ui/profiles/{name}", get(profiles::view))
        .route("/ui/profiles/{name}/edit", get(profiles::edit))
        .route("/ui/profiles/{name}/delete", post(profiles::delete))
        .route("/ui/profiles/{name}/graph.json", get(profiles::graph_file))
        .route("/ui/profiles/{name}/runtime.json", get(profiles::runtime_file))
        .route("/ui/usage", get(usage::page))
        .route("/ui/usage/pull-requests", get(usage::pull_requests))
        .route("/ui/status", get(status::page))
        .route("/ui/status/agents", get(status::agents))
        .route("/ui/status/disk", get(status::disk))
}

type Page = Result<Html<String>, ApiError>;

fn render(template: impl Template) -> Page {
    Ok(Html(template.render().context("cannot render the page")?))
}

/// For work whose time grows with the size of a graph or a patch.
async fn off_runtime<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    tokio::task::spawn_blocking(work).await.context("the server hit a fault of its own")?
}

impl RequestContext {
    /// The caller's name, which is empty on a direct target.
    fn name(&self) -> &str {
        self.caller.principal().map_or("", |principal| principal.user_name.as_deref().unwrap_or("The organization"))
    }

    fn is_hosted(&self) -> bool {
        self.caller.principal().is_some()
    }
}

#[derive(Template)]
#[template(path = "error.html")]
struct ErrorPage<'a> {
    error: &'a ApiError,
}

/// Gives a browser an error page in place of an error's JSON, or redirects it to the sign-in page.
pub async fn error_pages(request: Request, next: Next) -> Response {
    let wants_page = request.headers().get(ACCEPT).is_some_and(|types| types.as_bytes().starts_with(b"text/html"));
    let uri = request.uri().clone();
    let response = next.run(request).await;
    match response.extensions().get::<ApiError>() {
        Some(error) if wants_page && error.status == StatusCode::UNAUTHORIZED => {
            let next: String = url::form_urlencoded::byte_serialize(uri.to_string().as_bytes()).collect();
            Redirect::to(&format!("{}?next={next}", team::SIGN_IN)).into_response()
        }
        Some(error) if wants_page => (error.status, render(ErrorPage { error })).into_response(),
        _ => response,
    }
}
