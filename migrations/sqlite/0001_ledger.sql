-- Times are Unix milliseconds. Columns marked JSON hold types of the zeroshot-protocol crate.

CREATE TABLE runs (
    number         INTEGER PRIMARY KEY,  -- the order of submission
    id             TEXT NOT NULL UNIQUE,
    submission_key TEXT NOT NULL UNIQUE,
    submitted_at   INTEGER NOT NULL,
    title          TEXT NOT NULL,
    source         TEXT NOT NULL,        -- JSON
    size           TEXT NOT NULL,
    -- These three sum up the run's events, and change in the same transaction.
    head           INTEGER NOT NULL,
    state          TEXT NOT NULL,        -- JSON
    finished_at    INTEGER
) STRICT;

CREATE INDEX unfinished_runs ON runs (number) WHERE finished_at IS NULL;

-- Apart from `runs`, so that a list does not read past megabytes of graph.
CREATE TABLE submissions (
    run  INTEGER PRIMARY KEY REFERENCES runs ON DELETE CASCADE,
    body TEXT NOT NULL                   -- JSON, as it arrived
) STRICT;

-- A row of log lines takes one cursor for each line, and any other row takes one.
CREATE TABLE events (
    run         INTEGER NOT NULL REFERENCES runs ON DELETE CASCADE,
    last_cursor INTEGER NOT NULL,
    recorded_at INTEGER NOT NULL,
    is_log      INTEGER NOT NULL,
    execution   INTEGER,
    body        TEXT NOT NULL,           -- JSON
    PRIMARY KEY (run, last_cursor)
) STRICT;

CREATE INDEX milestones ON events (run, last_cursor) WHERE is_log = 0;
CREATE INDEX events_of_executions ON events (run, execution, last_cursor) WHERE execution IS NOT NULL;
