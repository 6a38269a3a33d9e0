//! Daemons that the end-to-end tests cannot have, as mocks with model-written answers.

use axum::Json;
use axum::http::{StatusCode, Uri};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::net::UnixListener;

use super::container::Image;
use super::daemon::Daemon;
use super::self_container::SelfContainer;

/// A mock daemon with this `info`, and one image, `zeroshot-target`, which is not the one that the server's container
/// came from.
async fn daemon_with(info: Value) -> (Daemon, TempDir) {
    let folder = TempDir::new().unwrap();
    let socket = folder.path().join("docker.sock");
    let answer = async move |address: Uri| match address.path() {
        path if path.ends_with("/version") => (StatusCode::OK, Json(json!({"ApiVersion": "1.44"}))),
        path if path.ends_with("/info") => (StatusCode::OK, Json(info)),
        path if path.ends_with("/images/zeroshot-target/json") => (StatusCode::OK, Json(json!({"Id": "sha256:new"}))),
        _ => (StatusCode::NOT_FOUND, Json(json!({"message": "no such thing"}))),
    };
    let routes = axum::Router::new().fallback(move |address| answer.clone()(address));
    tokio::spawn(axum::serve(UnixListener::bind(&socket).unwrap(), routes).into_future());
    (Daemon::connect(&socket, "server".to_owned()).await.unwrap(), folder)
}

#[tokio::test]
async fn the_servers_own_image_is_found_by_its_name_once_a_rebuild_has_dropped_its_id() {
    let (daemon, _folder) = daemon_with(json!({})).await;
    let own = json!({"Image": "sha256:old", "Config": {"Image": "zeroshot-target"}});
    let self_container = SelfContainer(Some(serde_json::from_value(own).unwrap()));

    assert_eq!(Image::find(&daemon, &self_container.image_names()).await.unwrap().id, "sha256:new");
}

#[tokio::test]
async fn processors_are_limited_only_where_the_daemon_can_do_that() {
    for (can_limit, expected) in [(true, Some(2_000_000_000)), (false, None)] {
        let (daemon, _folder) =
            daemon_with(json!({"NCPU": 2, "CpuCfsQuota": can_limit, "CpuCfsPeriod": can_limit})).await;

        assert_eq!(daemon.nano_cpus(4.0), expected);
    }
}
