//! Who may reach the server, and by which ways.

use std::io::{self, ErrorKind};

use tungstenite::Message;

use testkit::api::{DISCOVERY, Request, SESSION, SUBMIT};
use testkit::client::Client;
use testkit::job::Job;
use testkit::proxy::Tunnel;
use testkit::service::LOOPBACK;
use testkit::tls::Authority;
use testkit::{Gate, World, assert_contains, json};

#[test]
fn a_foreign_host_is_refused_on_every_route_and_the_option_named() {
    let world = World::start();
    let port = world.server.address.port();

    for request in one_request_for_each_route(&world) {
        for host in
            ["page.test", &format!("page.test:{port}"), &format!("127.0.0.1.page.test:{port}"), "localhost.page.test"]
        {
            let answer = request.clone().header("Host", host).send();
            assert_contains(answer.refused_with(403, "origin_rejected"), "--public-origin");
        }
        let forwarded = request.header("X-Forwarded-Host", &world.server.address.to_string());
        forwarded.header("Host", "page.test").send().refused_with(403, "origin_rejected");
    }
    assert_eq!(world.client.list().len(), 0);
}

#[test]
fn a_foreign_origin_is_refused_on_every_route() {
    let world = World::start();
    let another_local_page = format!("http://127.0.0.1:{}", world.git.address().port());

    for request in one_request_for_each_route(&world) {
        for origin in ["https://page.test", "null", &another_local_page] {
            request.clone().header("Origin", origin).send().refused_with(403, "origin_rejected");
        }
    }
    assert_eq!(world.client.list().len(), 0);
}

#[test]
fn a_post_that_a_form_could_send_is_refused() {
    let world = World::start();
    let api = world.api();

    for request in [api.post(SUBMIT, world.job().request()), api.post(SESSION, "{}"), api.post(SESSION, "")] {
        for content_type in ["text/plain", "application/x-www-form-urlencoded", "text/plain; application/json"] {
            request.clone().header("Content-Type", content_type).send().refused_with(415, "json_required");
        }
        request.without_header("Content-Type").send().refused_with(415, "json_required");
    }
    assert_eq!(world.client.list().len(), 0);
    assert_eq!(api.post(SESSION, "{}").header("Content-Type", "application/json; charset=utf-8").send().status, 200);
}

#[test]
fn a_page_at_the_servers_own_origin_is_served() {
    let world = World::with().flag("--public-origin", "https://target.test").start();

    for request in one_request_for_each_route(&world) {
        for (host, origin) in [("target.test", "https://target.test"), ("localhost:9000", "http://localhost:9000")] {
            let answer = request.clone().header("Host", host).header("Origin", origin).send();
            assert!([101, 200].contains(&answer.status), "{} at {origin}: {answer:?}", request.line);
        }
        let insecure = request.header("Host", "target.test").header("Origin", "http://target.test");
        insecure.send().refused_with(403, "origin_rejected");
    }
}

#[test]
fn the_sockets_address_follows_the_host_that_was_asked() {
    let world = World::with().flag("--public-origin", "https://target.test").start();

    for (host, origin) in [
        ("127.0.0.1:2222", "ws://127.0.0.1:2222"),
        ("[::1]:2222", "ws://[::1]:2222"),
        ("target.test", "wss://target.test"),
        ("Target.Test:443", "wss://target.test"),
    ] {
        let session = world.api().post(SESSION, "{}").header("Host", host).send();
        assert_eq!(session.body, json!({"endpoint": format!("{origin}/native-v2/oecp")}), "for {host}");
    }
}

#[test]
fn a_tunnel_on_another_port_needs_no_flag() {
    let (world, tunnel) = (World::start(), Tunnel::plain());
    tunnel.forward_to(world.server.address);
    let client = Client::of(&tunnel.origin(), &world.authority);

    let run = Job::new(&client, &world.repository).run().succeeded();

    assert_contains(&run.log(), "Preparing execution environment");
}

#[test]
fn the_client_works_through_a_tls_proxy_at_the_public_origin() {
    let authority = Authority::create();
    let proxy = Tunnel::with_tls(&authority, LOOPBACK);
    let world = World::with().flag("--public-origin", proxy.origin()).start();
    proxy.forward_to(world.server.address);
    let client = Client::of(&proxy.origin(), &authority);

    Job::new(&client, &world.repository).run().succeeded();

    assert_eq!(world.client.list().len(), 1, "loopback still works beside it");
}

#[test]
fn an_idle_socket_is_pinged_and_a_dead_peer_dropped() {
    let (world, gate) = (World::with().flag("--ping-interval", "300ms").start(), Gate::closed());
    let run = world.job().startup(&gate).start();
    let mut dead = world.subscribe("run/watch", json!({"runId": run.id}));
    let mut alive = world.subscribe("run/watch", json!({"runId": run.id}));

    // Reading answers a ping. Twenty of them outlast the 15 intervals that a peer is given.
    let mut pings = 0;
    while pings < 20 {
        pings += usize::from(matches!(alive.socket.read().expect("a ping"), Message::Ping(_)));
    }
    gate.open();

    assert_eq!(alive.events().last().unwrap()["status"]["terminalResult"]["status"], "succeeded");
    // Read below the WebSocket, so that no ping is answered.
    let ending = io::copy(dead.socket.get_mut(), &mut io::sink()).map_err(|error| error.kind());
    assert!(matches!(ending, Ok(_) | Err(ErrorKind::ConnectionReset)), "{ending:?}");
}

fn one_request_for_each_route(world: &World) -> [Request; 5] {
    let api = world.api();
    [
        api.get("/healthz"),
        api.get(DISCOVERY),
        api.post(SUBMIT, world.job().request()),
        api.post(SESSION, "{}"),
        api.upgrade(),
    ]
}
