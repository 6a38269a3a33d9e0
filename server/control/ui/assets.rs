//! The static files. Their folder's name changes with their contents, so a browser can cache them indefinitely.

use std::hash::{DefaultHasher, Hasher};
use std::sync::LazyLock;

use axum::Router;
use axum::extract::Path;
use axum::http::StatusCode;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::response::IntoResponse;
use axum::routing::get;
use rust_embed::Embed;

#[derive(Embed)]
#[folder = "ui/static"]
struct Files;

pub fn assets<S: Clone + Send + Sync + 'static>() -> Router<S> {
    Router::new().route("/ui/static/{version}/{name}", get(file))
}

pub fn folder() -> &'static str {
    static FOLDER: LazyLock<String> = LazyLock::new(|| {
        let mut version = DefaultHasher::new();
        for file in Files::iter().filter_map(|name| Files::get(&name)) {
            version.write(&file.data);
        }
        format!("/ui/static/{:x}", version.finish())
    });
    &FOLDER
}

async fn file(Path((version, name)): Path<(String, String)>) -> Result<impl IntoResponse, StatusCode> {
    let file = Files::get(&name).ok_or(StatusCode::NOT_FOUND)?;
    let media_type = match name.rsplit('.').next() {
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/javascript; charset=utf-8",
    };
    let cache_control = if folder().ends_with(&version) { "max-age=31536000, immutable" } else { "no-store" };
    Ok(([(CONTENT_TYPE, media_type), (CACHE_CONTROL, cache_control)], file.data))
}
