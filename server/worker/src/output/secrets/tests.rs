use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::json;

use super::*;

/// The redactors for logs and for credentials.
fn redactors(name: &str, value: &str) -> (Redactor, Redactor) {
    let fields = [(name.to_owned(), value.to_owned().into())].into();
    let secrets = Secrets { connections: [("any".to_owned(), fields)].into(), github_token: None };
    let confidential = Confidential::of(&secrets, &Variables::new());
    (confidential.log_redactor().unwrap(), confidential.credential_redactor().unwrap())
}

#[track_caller]
fn check(name: &str, value: &str, secret_parts: &[&str], ordinary_parts: &[&str]) {
    let (log, credentials) = redactors(name, value);
    assert_eq!(credentials.find(value.as_bytes()), Some(name), "{value}");
    for part in secret_parts {
        assert_eq!(log.mask(part), "[REDACTED]", "in {value}");
        assert_eq!(credentials.find(part.as_bytes()), Some(name), "{part} in {value}");
    }
    for part in ordinary_parts {
        assert_eq!(credentials.mask(part), *part, "in {value}");
    }
}

#[test]
fn the_credentials_in_an_address_are_secret_and_the_rest_is_not() {
    let ordinary =
        ["db.example.test", "orders_service", "orders_production", "postgres", "verify-full", "x-oauth-basic"];
    for (address, parts) in [
        (
            "postgres://orders_service:made%40up-word@db.example.test/orders_production",
            &["made%40up-word", "made@up-word"][..],
        ),
        ("postgres://orders_service:made/up@wo#rd@db.example.test/orders_production", &["made/up@wo#rd"]),
        ("postgres://postgres:postgres@db.example.test/orders_production?sslmode=verify-full", &[]),
        ("postgres://orders_service:orders_service@db.example.test", &[]),
        ("redis://:made-up-one@a.test:6379,redis://:made-up-two@b.test:6379", &["made-up-one", "made-up-two"]),
        ("mongodb://orders_service:made-up-word@a.test:1,b.test:2/?authSource=orders_production", &["made-up-word"]),
        ("https://ghp_5c1f9a77e2b04d3c:x-oauth-basic@db.example.test/a.git", &["ghp_5c1f9a77e2b04d3c"]),
        ("https://5c1f9a77e2b04d3c:X@db.example.test", &["5c1f9a77e2b04d3c"]),
        ("https://5c1f9a77e2b04d3c@db.example.test/42", &["5c1f9a77e2b04d3c"]),
        ("https://db.example.test/a?user=orders_service&sig=made%2Bup%3D&raw", &["made%2Bup%3D", "made+up="]),
        ("jdbc:sqlserver://db.example.test:1433;user=orders_service;password=made@up-word", &["made@up-word"]),
        ("orders_service:made-up-word@tcp(db.example.test:3306)/orders_production", &["made-up-word"]),
    ] {
        let name = if address.contains("://") { "SERVICE_URL" } else { "DSN" };
        check(name, address, parts, &ordinary);
    }
    let webhook = "https://hooks.example.test/services/T01/a1B2c3D4e5F6g7H8i9";
    check("CHAT_WEBHOOK_URL", webhook, &["a1B2c3D4e5F6g7H8i9"], &["https://hooks.example.test/services"]);
    check("NOTIFY_URL", webhook, &[], &["https://hooks.example.test/services"]);
}

#[test]
fn the_credentials_in_a_settings_text_are_secret_and_the_rest_is_not() {
    let ordinary = [
        "db.example.test",
        "orders_service",
        "DATABASE_HOST=db.example.test",
        "OPTIONAL_SETTING_NAME=",
        "# The production account",
        "[profile production]",
        "machine db.example.test",
        "${NPM_TOKEN}",
    ];
    for (text, part) in [
        ("Server=db.example.test;User ID=orders_service;Password=made up,word;Encrypt=true", "made up,word"),
        ("Server=db.example.test;Uid=orders_service;Pwd={made;up=word};", "made;up=word"),
        ("AccountName=orders_service;AccountKey=bWFkZS11cP8+/w==;EndpointSuffix=db.example.test", "bWFkZS11cP8+/w=="),
        ("Endpoint=sb://db.example.test/;SharedAccessKeyName=orders_service;SharedAccessKey=made-up=", "made-up="),
        ("host=db.example.test user=orders_service password='made up word' port=1", "made up word"),
        ("DATABASE_HOST=db.example.test\nOPTIONAL_SETTING_NAME=\nexport API_KEY=\"made\\\"up\"", "made\"up"),
        ("# The production account\nDB_PASS=made-up-word # rotate it\nDB_USER=orders_service", "made-up-word"),
        ("DATABASE_HOST=db.example.test\nCACHE_URL=redis://:made-up-word@db.example.test", "made-up-word"),
        ("[profile production]\naws_secret_access_key = made/up+word", "made/up+word"),
        ("//a.test/:_authToken=${NPM_TOKEN}\n//b.test/:_authToken=made-up-word", "made-up-word"),
        ("users:\n- name: orders_service\n  user:\n    token: made-up-word", "made-up-word"),
        ("host: db.example.test\npassword: >-\n  made-up-word\n", "made-up-word"),
        ("{user: orders_service, password: made-up-word}", "made-up-word"),
        ("<server>\n<id>orders_service</id>\n<password>made-up-word</password>\n</server>", "made-up-word"),
        ("machine db.example.test\n  login orders_service\n  password made-up-word", "made-up-word"),
        ("machine db.example.test login orders_service password made-up-word", "made-up-word"),
        ("db.example.test:5432:*:orders_service:made-up-word", "made-up-word"),
        ("orders_service:made-up:word", "made-up:word"),
        ("Bearer made-up-word", "made-up-word"),
        ("Authorization: Bearer made-up-word", "made-up-word"),
        ("team=orders_service,authorization=Bearer%20made-up-word", "made-up-word"),
        (&format!("Authorization: Basic {}", STANDARD.encode("orders_service:made-up-word1")), "made-up-word1"),
    ] {
        check("ACCESS", text, &[part], &ordinary);
    }
}

#[test]
fn a_setting_beside_a_credential_is_none() {
    let text = "SESSION_STORE=redis-cluster\nOAUTH_CLIENT_ID=orders-web-app\nAUTH_STRATEGY=client_credentials\n\
                TOKEN_CHECK=Disabled\nDB=Host=db;Password=postgres;\nAPI_KEY_PROD=made-up-word\nCOMMIT=5c1f9a77e2b04d3c";
    let ordinary =
        ["redis-cluster", "orders-web-app", "client_credentials", "Disabled", "postgres;", "5c1f9a77e2b04d3c"];
    check("DOTENV", text, &["made-up-word"], &ordinary);
}

#[test]
fn only_the_key_in_a_key_file_is_a_credential() {
    let key_line = "MIIEvQIBADANBgkqhkiG9w0BAQEFAASCBKcwggSjAgEAAoIBAQC7made0up1key2";
    let key = format!("-----BEGIN PRIVATE KEY-----\n{key_line}\nAbCd\n-----END PRIVATE KEY-----\n");
    let account = json!({
        "type": "service_account",
        "project_id": "orders-prod-4f7a2c",
        "private_key_id": "5c1f9a77e2b04d3c5c1f9a77e2b04d3c5c1f9a77",
        "private_key": key,
        "client_email": "deploy-a1b2c@orders-prod-4f7a2c.iam.gserviceaccount.com",
        "client_id": "104729104729104729104",
        "auth_uri": "https://accounts.google.com/o/oauth2/auth",
        "token_uri": "https://oauth2.googleapis.com/token",
        "auth_provider_x509_cert_url": "https://www.googleapis.com/oauth2/v1/certs",
        "client_x509_cert_url": "https://www.googleapis.com/robot/v1/metadata/x509/deploy-a1b2c%40orders.test",
        "universe_domain": "googleapis.com",
    });
    let pretty = serde_json::to_string_pretty(&account).unwrap();
    let mut ordinary: Vec<_> = pretty.lines().filter(|line| !line.contains(key_line)).collect();
    ordinary.push("-----BEGIN PRIVATE KEY-----");

    for file in [&pretty, &account.to_string(), &STANDARD.encode(&pretty)] {
        check("GOOGLE_CREDENTIALS", file, &[key.trim(), key_line], &ordinary);
        let (log, _) = redactors("GOOGLE_CREDENTIALS", file);
        assert_eq!(log.mask("service_account of orders-prod-4f7a2c"), "service_account of orders-prod-4f7a2c");
    }
}

#[test]
fn json_is_read_at_any_depth() {
    let login = STANDARD.encode("orders_service:made-up-one");
    let file = json!({
        "auths": {"registry.example.test": {"auth": login}},
        "replicas": [{"url": "mysql://orders_service:made-up-two@db.example.test", "tier": "general-purpose"}],
        "tokens": {"chat": "made-up-three"},
        "inner": json!({"clientSecret": "made\"up-four"}).to_string(),
        "variables": [{"name": "DB_PASSWORD", "value": "made-up-five"}],
        "anything": "7f3a9c1e5b2d8f60",
    });
    let parts =
        [&login, "made-up-one", "made-up-two", "made-up-three", "made\"up-four", "made-up-five", "7f3a9c1e5b2d8f60"];
    let ordinary = ["registry.example.test", "orders_service", "general-purpose", "DB_PASSWORD"];
    check("CONFIG", &file.to_string(), &parts, &ordinary);
}

#[test]
fn what_all_keys_share_and_a_certificate_are_no_credentials() {
    let start = "b3BlbnNzaC1rZXktdjEAAAAABG5vbmUAAAAEbm9uZQAAAAAAAAABAAAAMwAAAAtzc2gtZW";
    let (own, certified) = ("QyNTUxOQAAACB7made0up1key2Zq81Lm0pXw", "MIIBszCCAVmgAwIBAgIU7made0up1cert2");
    let text = format!(
        "-----BEGIN CERTIFICATE-----\n{certified}\n-----END CERTIFICATE-----\n\
         -----BEGIN OPENSSH PRIVATE KEY-----\n{start}\n{own}\n-----END OPENSSH PRIVATE KEY-----"
    );
    check("BUNDLE", &text, &[own], &[start, certified, "-----END OPENSSH PRIVATE KEY-----"]);
}

#[test]
fn a_setting_is_masked_in_logs_alone() {
    for (name, value) in [
        ("OPENAI_BASE_URL", "https://gateway.example.test/openai/v1"),
        ("GATEWAY_BASE_URL", "http://127.0.0.1:9100/v1"),
        ("DATABASE_URL", "postgres://orders_service@db.example.test:5432/orders?sslmode=require"),
        ("TOKEN_ENDPOINT", "https://oauth2.googleapis.com/token"),
        ("UPSTREAM", "https://api.example.test"),
        ("BROKERS", "a.example.test:9092,b.example.test:9092"),
        ("PGHOST", "orders-db"),
        ("PGUSER", "orders_service"),
        ("PGPASSWORD", "postgres"),
        ("WHERE", "eu-central-1"),
        ("AZURE_FOUNDRY_RESOURCE", "orders-foundry"),
        ("GOOGLE_CLOUD_PROJECT", "orders-prod-123456"),
        ("AZURE_TENANT_ID", "0b9f3c1e-5a7d-4e2b-9c8f-1d2e3f4a5b6c"),
        ("ANTHROPIC_MODEL", "us.anthropic.claude-sonnet-4-5-20250929-v1:0"),
        ("REVIEWER", "gpt-5.1-codex"),
        ("MAX_TOKENS", "128000"),
        ("LIMIT", "10000000000"),
        ("TELEMETRY", "Disabled"),
        ("GOOGLE_APPLICATION_CREDENTIALS", "/etc/keys/account.json"),
    ] {
        let (log, credentials) = redactors(name, value);
        assert_eq!(log.mask(value), "[REDACTED]");
        assert_eq!(credentials.find(value.as_bytes()), None, "{value}");
    }
}

#[test]
fn a_value_in_doubt_is_a_credential() {
    for (name, value) in [
        ("ANYTHING", "correct-horse-battery"),
        ("API_KEY", "made.up.example"),
        ("DB_PASSWORD", "4829103756"),
        ("GIT_USERNAME", "5c1f9a77e2b04d3c5c1f9a77"),
        ("VAULT_SECRET_ID", "0b9f3c1e-5a7d-4e2b-9c8f-1d2e3f4a5b6c"),
        ("PROXY_USER", "me:made-up-word"),
        ("CHAT_WEBHOOK", "https://hooks.example.test/made-up"),
    ] {
        check(name, value, &[], &[]);
    }
}

#[test]
fn a_proxy_password_is_secret_as_written_and_as_sent() {
    for proxy in ["http://me:pass%40word@proxy.test:3128", "me:pass%40word@proxy.test:3128"] {
        let network = [("HTTPS_PROXY".to_owned(), proxy.to_owned())].into();
        let redactor = Confidential::of(&Secrets::default(), &network).log_redactor().unwrap();
        assert_eq!(redactor.mask("pass%40word pass@word proxy.test"), "[REDACTED] [REDACTED] proxy.test");
    }
}

#[test]
fn a_long_value_of_repeated_syntax_has_few_parts() {
    for unit in ["key=", "key={", "a://b:", "key: %25", "token=\"a ", "key=a%41 #"] {
        let value = unit.repeat((64 << 10) / unit.len());
        let bytes: usize = Parts::of(Role::Secret, &value).found.keys().map(String::len).sum();
        assert!(bytes <= 10 * value.len(), "{unit}: {bytes}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_value_is_masked_whole(value in r#"x([=:;@/?#&%"'{}<>\\ é\n]|://|key|user|a1b2c3){6,30}x"#) {
        prop_assert_eq!(redactors("TOKEN", &value).0.mask(&value), "[REDACTED]");
    }
}
