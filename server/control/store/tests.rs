//! The store by itself: on SQLite, or with `ZEROSHOT_TEST_POSTGRES` on a new database there.

use std::time::Duration;

use serde_json::json;
use sqlx::Executor;
use tempfile::TempDir;
use url::Url;
use uuid::Uuid;
use zeroshot_protocol::client::RunMeta;
use zeroshot_protocol::event::{Event, Level, Reason, RunResult, Stage};

use zeroshot_protocol::ids::Cursor;

use super::*;
use crate::storage::Storage;

async fn ledger() -> (Ledger, TempDir) {
    let folder = TempDir::new().unwrap();
    let mut url = std::env::var("ZEROSHOT_TEST_POSTGRES").ok().map(|url| Url::parse(&url).unwrap());
    if let Some(url) = &mut url {
        let (name, mut connection) =
            (Uuid::new_v4().simple(), Database::postgres(url).unwrap().connect().await.unwrap());
        connection.execute(AssertSqlSafe(format!("CREATE DATABASE test_{name}"))).await.unwrap();
        url.set_path(&format!("test_{name}"));
    }
    // Its name must survive being part of a URL.
    let storage = Storage::created(Some(&folder.path().join("100% a?b#c"))).unwrap();
    (Ledger::open(&storage, url.as_ref(), Role::Server).await.unwrap(), folder)
}

fn attempt(title: &str, earlier: Option<&Attempt>) -> Attempt {
    let run_id: RunId = Uuid::now_v7().to_string().parse().unwrap();
    let source = json!({"repository": "acme/app", "branch": "main", "revision": "a".repeat(40)});
    let (source, size) = (serde_json::from_value(source).unwrap(), zeroshot_graph::Size::known("small"));
    Attempt {
        meta: RunMeta { run_id, title: title.to_owned(), source, size },
        chain: earlier.map_or(run_id, |earlier| earlier.chain),
        origin: "http://127.0.0.1".to_owned(),
        connections: Default::default(),
        resumed_from: earlier.map(Attempt::id),
        from_checkpoint: None,
        base_layer: None,
        follows: None,
        branch: None,
        task: None,
        owner: None,
        submitted_by: None,
        has_sealed_secrets: false,
        edition: serde_json::from_value(json!("first")).unwrap(),
        authorship: Default::default(),
    }
}

/// Stores it as a run that was stopped. Returns whether it was admitted.
async fn store(ledger: &Ledger, attempt: &Attempt) -> bool {
    let first = RunSource::Submission {
        key: attempt.id().to_string(),
        body: "{}".to_owned(),
        default_environment: None,
        params_digest: None,
    };
    let basis = if attempt.resumed_from.is_none() { first } else { RunSource::Earlier { runtime: None } };
    if !ledger.insert(attempt, basis, Batch::default()).await.unwrap() {
        return false;
    }
    let stored = ledger.run(attempt.id()).await.unwrap().unwrap();
    let mut journal = ledger.journal(&stored, watch::Sender::default());
    journal.push(&Event::log(Level::Info, "a \0 and \\u0000"));
    journal.push(&Event::Finished(RunResult::Failed(Reason::ForceStopped.because("a \0 and \\u0000"))));
    journal.commit().await;
    true
}

async fn titles(ledger: &Ledger, words: &str, status: Option<StatusFilter>) -> Vec<String> {
    let found = ledger.search(&Search { words, status, repository: None }, Paging::Newest, 10).await.unwrap();
    found.into_iter().map(|run| run.attempt.meta.title).collect()
}

#[tokio::test]
async fn a_nul_is_kept_in_events_and_matches_nothing_in_a_question() {
    let ((ledger, _folder), run) = (ledger().await, attempt("Odd", None));
    store(&ledger, &run).await;

    let stored = ledger.run(run.id()).await.unwrap().unwrap();
    let events = ledger.events(stored.number, Selection::Logs, Cursor(0)).await.unwrap();
    assert_eq!(to_json(&events[0].event), to_json(&Event::log(Level::Info, "a \0 and \\u0000")));
    assert_eq!(titles(&ledger, "", Some(StatusFilter::Stopped)).await, ["Odd"]);
    assert!(ledger.user("a\0").await.unwrap().is_none());
    assert!(!ledger.delete_connection(&Owner::organization(), "a\0").await.unwrap());
    assert!(titles(&ledger, "Odd\0", None).await.is_empty());
}

#[tokio::test]
async fn a_search_takes_words_as_text_in_any_case_with_and_without_its_index() {
    let (ledger, _folder) = ledger().await;
    let odd = r#"Прибрать 100% [in] (the) "Café" a.c\d*"#;
    store(&ledger, &attempt(odd, None)).await;
    for others in [1, 1100] {
        let plain = Vec::from_iter((0..others).map(|_| attempt("Plain abc", None)));
        futures_util::future::join_all(plain.iter().map(|run| store(&ledger, run))).await;

        for words in ["пРИБРАТЬ", "100% CAFÉ", "[in]", "(the)", r#""café""#, "a.c", r"\d*", "% É"] {
            assert_eq!(titles(&ledger, words, None).await, [odd], "{words}");
        }
        assert!(titles(&ledger, "café plain", None).await.is_empty());
    }
    assert_eq!(ledger.repositories().await.unwrap(), ["acme/app"]);
}

#[tokio::test]
async fn a_run_is_resumed_once_or_discarded_but_not_both() {
    let ((ledger, _folder), first) = (ledger().await, attempt("First", None));
    let second = attempt("Second", Some(&first));
    assert!(store(&ledger, &first).await && store(&ledger, &second).await);

    assert!(!store(&ledger, &attempt("Twin", Some(&first))).await);
    assert!(!ledger.discard(first.id()).await.unwrap());
    assert!(ledger.discard(second.id()).await.unwrap());
    assert!(!store(&ledger, &attempt("Late", Some(&second))).await);

    ledger.delete_history(first.chain).await.unwrap();
    ledger.compact().await.unwrap();
    assert!(ledger.runs().await.unwrap().is_empty());
}

async fn count_events(ledger: &Ledger) -> i64 {
    sqlx::query_scalar("SELECT COUNT(*) FROM events").fetch_one(&ledger.readers).await.unwrap()
}

/// Stores and discards a run that has `rows` more events than usual.
async fn store_large(ledger: &Ledger, attempt: &Attempt, rows: i64) {
    store(ledger, attempt).await;
    let fill = sqlx::query(
        "INSERT INTO events (run, last_cursor, recorded_at, kind, body)
         WITH RECURSIVE lines (line) AS (SELECT 1 UNION ALL SELECT line + 1 FROM lines WHERE line < $1)
         SELECT number, 10 + line, 0, 'log', $2 FROM runs, lines",
    );
    ledger.edit(fill.bind(rows).bind("x".repeat(200))).await.unwrap();
    assert!(ledger.discard(attempt.id()).await.unwrap());
}

#[tokio::test]
async fn other_writes_commit_while_a_large_run_is_being_deleted() {
    let ((ledger, _folder), large) = (ledger().await, attempt("Large", None));
    store_large(&ledger, &large, 30_000).await;
    let (all, bytes) = (count_events(&ledger).await, ledger.bytes().await.unwrap());

    let neighbour = async {
        let mut commits_midway = 0;
        loop {
            ledger.add_audit_entry("someone", "did", "something").await.unwrap();
            match count_events(&ledger).await {
                0 => return commits_midway,
                left if left < all => commits_midway += 1,
                _ => {}
            }
        }
    };
    let (deleted, commits_midway) = tokio::join!(ledger.delete_history(large.chain), neighbour);

    deleted.unwrap();
    assert!(commits_midway > 0);
    if ledger.database.engine == Engine::Sqlite {
        assert!(ledger.bytes().await.unwrap() < bytes / 4);
    }
}

#[tokio::test]
async fn a_run_whose_deletion_was_cut_short_is_gone_and_its_rows_go_later() {
    let ((ledger, _folder), large) = (ledger().await, attempt("Large", None));
    store_large(&ledger, &large, 10).await;

    ledger.writer.write(Write::MarkDeleted { chain: large.chain }).await.unwrap();

    assert!(ledger.runs().await.unwrap().is_empty());
    assert!(titles(&ledger, "", None).await.is_empty());
    assert!(store(&ledger, &large).await, "its ID and its key are free");
    ledger.purge_deleted().await.unwrap();
    assert_eq!(count_events(&ledger).await, 2);
    assert_eq!(titles(&ledger, "", None).await, ["Large"]);
}

#[tokio::test]
async fn a_follower_gets_all_of_its_kind_while_the_run_is_live_wherever_a_page_ends() {
    for count in [1, events::PAGE_ROWS - 1, events::PAGE_ROWS, events::PAGE_ROWS + 1, 2 * events::PAGE_ROWS] {
        let ((ledger, _folder), run) = (ledger().await, attempt("Live", None));
        let basis = RunSource::Submission {
            key: "key".to_owned(),
            body: "{}".to_owned(),
            default_environment: None,
            params_digest: None,
        };
        assert!(ledger.insert(&run, basis, Batch::default()).await.unwrap());
        let stored = ledger.run(run.id()).await.unwrap().unwrap();
        let number = stored.number;
        let (committed, commits) = watch::channel(CommitPosition::default());
        let mut journal = ledger.journal(&stored, committed);
        let mut followers = [Selection::Logs, Selection::Lifecycle]
            .map(|selection| ledger.follower(number, selection, Cursor(0), Some(commits.clone())));

        for _ in 0..2 {
            for _ in 0..count {
                journal.push(&Event::StageStarted(Stage::Setup));
                journal.push(&Event::log(Level::Info, "a line"));
            }
            journal.commit().await;
            for follower in &mut followers {
                let mut read = 0;
                while read < count {
                    let page = tokio::time::timeout(Duration::from_secs(150), follower.next_page()).await;
                    read += page.unwrap().unwrap().unwrap().len();
                }
                assert_eq!(read, count);
            }
        }

        drop(journal);
        for follower in &mut followers {
            assert!(follower.next_page().await.unwrap().is_none());
        }
    }
}

#[tokio::test]
async fn a_copy_leaves_out_no_table() {
    let (ledger, _folder) = ledger().await;
    let all = sqlx::query_scalar(ledger.database.engine.pick(
        "SELECT name FROM sqlite_schema WHERE type = 'table'",
        "SELECT CAST(tablename AS TEXT) FROM pg_tables WHERE schemaname = current_schema()",
    ));
    let mut tables: Vec<String> = all.fetch_all(&ledger.readers).await.unwrap();

    tables.retain(|name| !["sqlite_", "_sqlx_", "run_words", "lease"].iter().any(|own| name.starts_with(own)));

    tables.sort();
    let mut copied = copy::TABLES;
    copied.sort();
    assert_eq!(tables, copied);
}
