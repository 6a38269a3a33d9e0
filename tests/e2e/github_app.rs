//! A GitHub App as a stored connection, against the mock GitHub.

use std::time::Duration;

use testkit::forge::Site;
use testkit::forge::github_app::App;
use testkit::forge::model::{FIRST_PULL, ISSUE, ISSUE_TITLE};
use testkit::forge::project::Project;
use testkit::machine::files_containing;
use testkit::rest::openai_connection;
use testkit::wait::wait_until;
use testkit::{Gate, Value, assert_contains, assert_lacks, json};

fn with_app(site: Site) -> Project {
    let project = Project::on(site);
    project.forge.install_app(&project.world.git);
    project
}

fn store(project: &Project, fields: Value) {
    assert_eq!(project.world.api().put("/api/connections/github", fields).send().status, 204);
}

/// A request to ship a change, which brings no token.
fn request(project: &Project) -> Value {
    let job = project.world.job().template("software-change --ship").input(json!({"task": "Greet"}));
    let mut request = project.request(job, json!({"kind": "git_delivery"}));
    request["connections"].as_object_mut().unwrap().remove("github");
    request
}

#[test]
fn a_run_outlasts_its_tokens_both_at_work_and_while_it_waits() {
    let project = with_app(Site::GitHub);
    let fields = project.forge.with_app(|app| {
        // Such a token is due for renewal at once.
        app.lifetime = Duration::from_mins(10);
        app.fields()
    });
    store(&project, fields.clone());
    project.forge.model().rules.approval = true;
    let gate = Gate::closed();
    project.work_once(format!("echo hello >greeting.txt; env; {gate}"));
    let run = project.world.submit(&request(&project));

    gate.wait_for_arrivals(1);
    project.forge.with_app(App::expire_tokens);
    gate.open();
    run.wait_for_log("approv");
    // The token of the delivery expires only once a poll has a later one, as it would an hour on.
    let minted = project.forge.with_app(|app| app.minted.len());
    wait_until("a poll with a new token", || project.forge.with_app(|app| app.minted.len()) > minted + 1);
    project.forge.with_app(|app| app.expired = minted);
    project.forge.model().pull_mut(FIRST_PULL).is_approved = true;

    let run = project.assert_merged(&run);
    let key_line = fields["GITHUB_APP_PRIVATE_KEY"].as_str().unwrap().lines().nth(2).unwrap();
    for secret in ["ghs_madeUp", key_line] {
        assert_lacks(&format!("{}{}{:?}", run.log(), project.world.server.log(), project.world.agent.calls()), secret);
        assert_eq!(files_containing(project.world.server.folder(), secret), [""; 0]);
    }
}

#[test]
fn an_app_serves_only_its_own_host_and_repositories_and_reuses_a_fresh_token() {
    let project = with_app(Site::Enterprise);
    let refusal = || project.world.api().submit(&request(&project)).body["message"].to_string();
    let mut fields = project.forge.with_app(|app| app.fields());
    let bad_key = json!({"GITHUB_APP_ID": "1", "GITHUB_APP_PRIVATE_KEY": "SHA256:a-fingerprint"});
    let answer = project.world.api().put("/api/connections/github", bad_key).send();
    assert_contains(answer.refused_with(400, "request.invalid"), "not an RSA key in PEM form");

    store(&project, fields.clone());
    assert_contains(&refusal(), "is not on its host");
    assert_eq!(project.forge.exchanges().len(), 0);

    let mut of_another_app = App::create().fields();
    of_another_app["ZEROSHOT_FORGE_URL"] = Site::Enterprise.base().into();
    store(&project, of_another_app);
    assert_contains(&refusal(), "answered 401");

    fields["ZEROSHOT_FORGE_URL"] = Site::Enterprise.base().into();
    store(&project, fields);
    project.forge.with_app(|app| app.is_installed = false);
    assert_contains(&refusal(), "it is not installed on acme/app");

    project.forge.with_app(|app| app.is_installed = true);
    let mut for_the_key = request(&project);
    for_the_key["submission"]["environment"] = json!({"connections": {"github": ["GITHUB_APP_PRIVATE_KEY"]}});
    assert_contains(&project.world.api().submit(&for_the_key).body.to_string(), "github is unavailable");
    project.assert_merged(&project.world.submit(&request(&project)));
    let agent = json!({"harness": "codex", "provider": "openai", "model": "scripted"});
    let order = json!({"taskFrom": Site::Enterprise.url_of(ISSUE), "agent": agent, "connections": openai_connection()});
    let started = project.world.api().post("/api/runs", &order).send().body;
    assert_eq!(started["title"], ISSUE_TITLE, "{started}");
    assert_eq!(project.forge.with_app(|app| app.minted.len()), 1);
}
