//! `/api`, for people's own programs and for the pages. Its OpenAPI document is generated from the handlers.

mod actions;
mod connections;
mod downloads;
mod new_run;
mod projects;
mod runs;
mod triggers;
mod view;
mod workflows;

use std::sync::Arc;

use axum::routing::get;
use axum::{Json, Router};
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa::{OpenApi, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::intake::workflows::Delivery;
use crate::store::StatusFilter;
use crate::team::Scope;
use crate::web::AppState;

#[derive(OpenApi)]
#[openapi(
    info(
        title = "zeroshot-target",
        version = "1",
        description = "Runs, stored connections and stored project files. Every action on a run is safe to repeat. A POST needs `Content-Type: application/json`."
    ),
    components(schemas(StatusFilter, Scope, Delivery)),
    security((), ("key" = []))
)]
struct Document;

/// Why a request was refused.
#[derive(ToSchema)]
#[expect(dead_code, reason = "it only describes the body of an `ApiError`")]
struct Problem {
    /// Such as `request.invalid`, `request.not_found`, `request.conflict` or `forbidden`.
    code: String,
    message: String,
}

pub fn routes() -> Router<Arc<AppState>> {
    let (router, mut document) = OpenApiRouter::with_openapi(Document::openapi())
        .routes(routes!(runs::list, new_run::start))
        .routes(routes!(new_run::default_agent, new_run::set_default_agent, new_run::delete_default_agent))
        .routes(routes!(runs::show))
        .routes(routes!(actions::stop))
        .routes(routes!(actions::pause))
        .routes(routes!(actions::steer))
        .routes(routes!(actions::answer))
        .routes(routes!(actions::resume))
        .routes(routes!(actions::follow_up))
        .routes(routes!(downloads::patch))
        .routes(routes!(downloads::workspace))
        .routes(routes!(connections::list))
        .routes(routes!(connections::set, connections::delete))
        .routes(routes!(projects::list))
        .routes(routes!(projects::set, projects::delete))
        .routes(routes!(workflows::list))
        .routes(routes!(workflows::graph))
        .routes(routes!(triggers::list, triggers::set))
        .routes(routes!(triggers::delete))
        .split_for_parts();
    let key = Http::builder().scheme(HttpAuthScheme::Bearer).description(Some("An API key, in team mode only."));
    document.components.get_or_insert_default().add_security_scheme("key", SecurityScheme::Http(key.build()));
    let document = Arc::new(document);
    router.route("/api/openapi.json", get(async move || Json(document)))
}
