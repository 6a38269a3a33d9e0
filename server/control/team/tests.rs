//! What a member's run is given where it has a container, in which its setup is root.

use serde_json::{Value, json};
use tempfile::TempDir;
use zeroshot_protocol::secrets::Secrets;
use zeroshot_protocol::submission::Submission;

use super::*;
use crate::error::ServiceError;
use crate::store::{Owner, Role};

async fn team_with_a_member() -> (Connections, Owner, TempDir) {
    let folder = TempDir::new().unwrap();
    let storage = Storage::created(Some(folder.path())).unwrap();
    let ledger = Ledger::open(&storage, None, Role::Command).await.unwrap();
    ledger.add_user("bob", false, None).await.unwrap();
    let member = ledger.user("bob").await.unwrap().unwrap().id;
    let options = TeamOptions { hosted: true, secret_key_file: None, forget_unreadable_connections: false };
    let team = Team::open(ledger.clone(), &storage, &options, TrustLevel::OwnContainer).await.unwrap();
    (
        Connections::new(
            ledger,
            LazyVault::new(&storage, Some(team.vault)),
            Some(team.trust_level),
            Default::default(),
        ),
        member,
        folder,
    )
}

async fn store(team: &Connections, key: &str, fields: Value) {
    team.set(&Caller::Operator, Scope::Org, key, serde_json::from_value(fields).unwrap()).await.unwrap();
}

/// Without a remote, its source is on github.com.
fn submission(environment: Value, remote: Value) -> Submission {
    let graph = json!({
        "profile": "openengine.graph.full/v1", "initialInput": {"kind": "null"},
        "policy": {"policy": "policy.native-v2@1", "default": "deny"},
        "root": {"kind": "succeed", "name": "done", "output": {"kind": "null"}, "bindings": []},
    });
    let submission = json!({
        "title": "A test", "submissionKey": "key", "graph": graph, "initialInput": null, "environment": environment,
        "runtime": {"harness": "codex", "provider": "openai", "size": "small", "nodes": {}},
        "source": {"repository": "acme/app", "branch": "main", "revision": "a".repeat(40), "remote": remote},
    });
    serde_json::from_str(&submission.to_string()).unwrap()
}

#[track_caller]
fn assert_refused_for_its_setup(outcome: Result<Provenance, ServiceError>) {
    let refusal = outcome.err().expect("a refusal").to_string();
    assert!(refusal.contains("setup hook could read it as root"), "{refusal}");
}

#[tokio::test]
async fn a_members_setup_is_refused_beside_a_forge_credential_unless_that_is_open_to_runs() {
    let (team, member, _folder) = team_with_a_member().await;
    let over_ssh = json!({"url": "git@git.test:acme/app.git", "connection": "ssh"});
    let ssh_key = json!({"GIT_SSH_PRIVATE_KEY": "made up", "GIT_SSH_KNOWN_HOSTS": "made up"});
    let add_stored = async |run: &Submission| team.add_stored(Some(&member), run, false, &mut Secrets::default()).await;

    for (key, mut fields, remote) in
        [("github", json!({"GH_TOKEN": "made up"}), Value::Null), ("ssh", ssh_key, over_ssh)]
    {
        let with_setup = submission(json!({"setup": "true"}), remote.clone());
        store(&team, key, fields.clone()).await;
        assert_refused_for_its_setup(add_stored(&with_setup).await);
        add_stored(&submission(json!({"startup": "true"}), remote)).await.unwrap();

        fields["ZEROSHOT_OPEN_TO_RUNS"] = "true".into();
        store(&team, key, fields).await;
        add_stored(&with_setup).await.unwrap();
    }
}

#[tokio::test]
async fn a_default_setup_is_refused_beside_a_forge_credential_only_if_the_member_chooses_what_it_gets() {
    let (team, member, _folder) = team_with_a_member().await;
    store(&team, "github", json!({"GH_TOKEN": "made up"})).await;
    store(&team, "mirror", json!({"MIRROR": "the organization's"})).await;
    let run = submission(json!({"setup": "true", "connections": {"mirror": ["MIRROR"]}}), Value::Null);

    let mut secrets = Secrets::default();
    team.add_stored(Some(&member), &run, true, &mut secrets).await.unwrap();
    assert_eq!(secrets.github_token.unwrap().expose(), "made up");

    let mut own = serde_json::from_value(json!({"connections": {"mirror": {"MIRROR": "the member's"}}})).unwrap();
    assert_refused_for_its_setup(team.add_stored(Some(&member), &run, true, &mut own).await);
}

#[tokio::test]
async fn a_connection_that_is_gone_or_has_moved_gives_no_token_for_its_former_host() {
    let (team, member, _folder) = team_with_a_member().await;
    let none = Secrets::default();
    store(&team, "github", json!({"GH_TOKEN": "of-the-organization"})).await;
    let mut listed = team.hosts(Some(&member), &none).await.unwrap().remove(0);
    assert_eq!(team.login_of(&listed, None, Some(&member), &none).await.unwrap().token.expose(), "of-the-organization");

    listed.address = "https://git.test".parse().ok();
    for scope in [Scope::User, Scope::Org] {
        listed.scope = Some(scope);
        assert!(team.login_of(&listed, None, Some(&member), &none).await.is_err());
    }
}

#[tokio::test]
async fn a_token_for_a_host_replaces_only_its_like() {
    let (team, _, _folder) = team_with_a_member().await;
    store(&team, "git.test", json!({"GITEA_TOKEN": "old", "ZEROSHOT_FORGE_URL": "https://git.test", "MORE": "kept"}))
        .await;

    for (address, kind, user) in [
        ("https://git.test", CredentialKind::Gitea, None),
        ("https://git.test", CredentialKind::GitLogin, Some("me".to_owned())),
        ("https://dev.azure.com/one", CredentialKind::AzureDevOps, None),
        ("https://dev.azure.com/two", CredentialKind::AzureDevOps, None),
    ] {
        let login = HostLogin { user, token: "new".to_owned().into() };
        team.set_for_host(&Caller::Operator, Scope::Org, address, kind, login).await.unwrap();
    }

    let mut keys =
        Vec::from_iter(team.hosts(None, &Secrets::default()).await.unwrap().into_iter().map(|host| host.key));
    keys.sort();
    assert_eq!(keys, ["dev.azure.com", "dev.azure.com-2", "git.test", "git.test-2"]);
    let gitea = team.read(&Owner::organization(), "git.test").await.unwrap().unwrap();
    assert_eq!([gitea["GITEA_TOKEN"].expose(), gitea["MORE"].expose()], ["new", "kept"]);
}
