//! What is counted, and where it shows.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;

use testkit::download::Download;
use testkit::forge::Site;
use testkit::forge::project::Project;
use testkit::model::{self, KEY};
use testkit::place::Place;
use testkit::service::{LOOPBACK, Service};
use testkit::wait::wait_until;
use testkit::{Turn, World, assert_contains, json};

use super::{ASK, asking, cost_of, job, model_for};

fn text_at(world: &World, path: &str) -> String {
    Download::of(&format!("{}{path}", world.server.origin())).succeeded().text()
}

#[test]
fn each_request_shows_while_its_turn_is_still_going_on() {
    let (world, model) = (asking(0).start(), model_for(Place::Process));
    let gate = world.gate();
    world.agent.once("scripted", Turn::agree().after_running(format!("{ASK}; {ASK}; {gate}")));
    let run = job(&world, &model).start();

    let usage =
        json!({"inputTokens": 200, "cacheReadTokens": 40, "cacheWriteTokens": 6, "outputTokens": 14, "costUsd": 2.0});
    wait_until("both requests to show", || run.shown()["usage"] == usage);
    gate.open();

    let run = run.wait().succeeded();
    assert_eq!(run.shown()["usage"], usage);
    assert_eq!(
        run.token_usage()["inputTokens"],
        testkit::agent::INPUT_TOKENS,
        "the client is shown what the CLI counts"
    );
    for page in ["/ui/", &run.page(""), "/ui/usage"] {
        assert_contains(&text_at(&world, page), "$2.00");
    }
    wait_until("the metrics", || text_at(&world, "/metrics").contains("zeroshot_cost_dollars_total 2.0"));
    assert_contains(&text_at(&world, "/metrics"), "zeroshot_month_cost_dollars 2.0");
}

#[test]
fn a_model_without_a_price_has_tokens_and_no_cost() {
    let (world, model) =
        (asking(1).launch(|launch| launch.without_flag("--prices")).start(), model_for(Place::Process));

    let run = job(&world, &model).run().succeeded();

    assert_eq!((cost_of(&run), &run.shown()["usage"]["inputTokens"]), (None, &json!(100)));
    assert_contains(&text_at(&world, &run.page("")), "no price");
}

#[test]
fn a_request_that_could_not_be_counted_is_refused() {
    let (world, model) = (asking(0).start(), model_for(Place::Process));
    let bodies = [r#"{"model": "scripted", "background": true}"#, r#"{"model": "a", "model": "b"}"#, "{}"];
    let requests = bodies.map(|body| ASK.replace(r#"{"model": "scripted"}"#, body));
    world.agent.once("scripted", Turn::agree().after_running(requests.join("; ")));

    job(&world, &model).run().succeeded();

    assert_eq!((world.agent.only_call().output.matches("The model proxy: ").count(), model.requests().len()), (3, 0));
}

#[test]
fn a_stream_is_passed_on_as_it_comes_and_counted_though_it_is_stopped() {
    let endless = Service::blocking(LOOPBACK, |mut stream: TcpStream| {
        let mut reader = BufReader::new(stream.try_clone()?);
        reader.read_until(b'}', &mut Vec::new())?;
        let start = json!({"type": "message_start", "message": {"usage": {"input_tokens": 100, "output_tokens": 1}}});
        let delta = json!({"type": "content_block_delta", "delta": {"text": "word".repeat(10)}});
        write!(stream, "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\r\ndata: {start}\n\ndata: {delta}\n\n")?;
        std::io::copy(&mut reader, &mut std::io::sink()).map(drop)
    });
    let world = asking(0).start();
    let gate = world.gate();
    let reading = format!("{ASK} | while read -r line; do case $line in *delta*) {gate};; esac; done");
    world.agent.once("worker", Turn::agree().after_running(reading));
    let fields = [("GATEWAY_API_KEY", KEY), ("GATEWAY_BASE_URL", &format!("http://{}", endless.address))];
    let run = world.submit(&world.job().request_on("codex", "gateway", &fields));
    gate.wait_for_arrivals(1);

    let usage = run.force_stop().shown()["usage"].take();

    assert_eq!(
        [&usage["inputTokens"], &usage["outputTokens"], &usage["costUsd"]],
        [&json!(100), &json!(10), &json!(1.0)]
    );
}

#[test]
fn a_pull_request_has_its_cost_whoever_merges_it() {
    let project = Project::in_world(World::with().flag("--prices", model::prices_file()), Site::GitHub);
    let (world, model) = (&project.world, model_for(Place::Process));
    let pull_requests = || text_at(world, "/ui/usage/pull-requests");
    let change = |flags: &str, script: String| {
        project.work_once(script);
        project.change_with(flags, |job| job.through_gateway("codex", &model)).wait().succeeded()
    };

    let shipped = change("--ship", format!("{ASK}; echo hello >greeting.txt"));
    assert_contains(&pull_requests(), "<strong>$1.00</strong> for each merged pull request");
    shipped.discard();
    assert_eq!(world.api().post(&format!("/ui/runs/{}/delete", shipped.id), json!({})).send().status, 200);

    project.world.repository.git(&["pull", project.world.repository.bare.to_str().unwrap(), "main"]);
    let opened = change("--pr", format!("{ASK}; {ASK}; echo more >more.txt"));
    let number = opened.shown()["pullRequest"].as_str().unwrap().rsplit('/').next().unwrap().parse().unwrap();
    project.forge.model().merge(number);
    let github = json!({"key": "github", "name1": "GH_TOKEN", "value1": testkit::forge::TOKEN});
    assert_eq!(world.api().post("/ui/connections", github).send().status, 200);

    let page = pull_requests();
    assert_contains(&page, "<strong>$1.50</strong> for each merged pull request");
    assert_contains(&page, "$2.00");
}
