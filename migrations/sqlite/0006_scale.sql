-- A row stays until the webhook has taken the news of that run's end.
CREATE TABLE posts (
    run    INTEGER PRIMARY KEY REFERENCES runs ON DELETE CASCADE,
    tries  INTEGER NOT NULL DEFAULT 0,
    due_at INTEGER NOT NULL DEFAULT 0
) STRICT;

CREATE INDEX due_posts ON posts (due_at);

ALTER TABLE runs ADD COLUMN standing TEXT GENERATED ALWAYS AS (CASE
    WHEN finished_at IS NULL THEN 'active'
    WHEN state ->> '$.result.failed.reason' IS NULL THEN 'succeeded'
    WHEN state ->> '$.result.failed.reason' = 'force_stopped' THEN 'stopped'
    ELSE 'failed' END) VIRTUAL;

CREATE INDEX standings ON runs (standing, number);
CREATE INDEX kept_successes ON runs (finished_at) WHERE standing = 'succeeded' AND is_discarded = 0;

-- What a search looks through, by the run's number.
CREATE VIRTUAL TABLE run_words USING fts5 (words, tokenize = 'trigram');

CREATE VIEW words_of_runs AS
SELECT number, title || ' ' || COALESCE(submitted_by, '') || ' ' || (source ->> 'repository') || ' ' || (source ->> 'branch')
    || ' ' || (source ->> 'revision')
    || ' ' || (SELECT group_concat(id, ' ') FROM runs AS attempt WHERE attempt.chain = runs.chain) AS words
FROM runs;

INSERT INTO run_words (rowid, words) SELECT number, words FROM words_of_runs;

CREATE TRIGGER run_added AFTER INSERT ON runs
BEGIN INSERT INTO run_words (rowid, words) SELECT number, words FROM words_of_runs WHERE number = NEW.number; END;
CREATE TRIGGER run_deleted AFTER DELETE ON runs
BEGIN DELETE FROM run_words WHERE rowid = OLD.number; END;
