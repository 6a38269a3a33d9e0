-- Times are Unix milliseconds. Columns marked JSON hold types of the zeroshot-protocol crate.

-- A run is one attempt. A submission starts a chain of attempts, and each resume adds one.
CREATE TABLE runs (
    number          INTEGER PRIMARY KEY AUTOINCREMENT,  -- the order of admission
    id              TEXT NOT NULL UNIQUE,
    chain           TEXT NOT NULL,                      -- the ID of the chain's first run
    submitted_at    INTEGER NOT NULL,
    origin          TEXT NOT NULL,                      -- by which the client reached the server
    title           TEXT NOT NULL,
    source          TEXT NOT NULL,                      -- JSON
    size            TEXT NOT NULL,
    connections     TEXT NOT NULL,                      -- JSON: their keys and fields, never their values
    resumed_from    TEXT UNIQUE,                        -- so a run has one successor
    from_checkpoint TEXT,
    base_layer      TEXT,                               -- the files that a successor starts on
    is_discarded    INTEGER NOT NULL DEFAULT 0,         -- the chain's snapshots are gone
    -- These three sum up the run's events, and change in the same transaction.
    head            INTEGER NOT NULL DEFAULT 0,
    state           TEXT NOT NULL,                      -- JSON
    finished_at     INTEGER
) STRICT;

CREATE INDEX chains ON runs (chain);
CREATE INDEX unfinished_runs ON runs (number) WHERE finished_at IS NULL;

-- Apart from `runs`, so that a list does not read past megabytes of graph.
CREATE TABLE submissions (
    chain TEXT PRIMARY KEY REFERENCES runs (id) ON DELETE CASCADE,
    key   TEXT NOT NULL UNIQUE,
    body  TEXT NOT NULL                  -- JSON, as it arrived
) STRICT;

-- A row of log lines takes one cursor for each line, and any other row takes one.
CREATE TABLE events (
    run         INTEGER NOT NULL REFERENCES runs ON DELETE CASCADE,
    last_cursor INTEGER NOT NULL,
    recorded_at INTEGER NOT NULL,
    kind        TEXT NOT NULL,           -- log, checkpoint or other
    execution   INTEGER,
    body        TEXT NOT NULL,           -- JSON
    PRIMARY KEY (run, last_cursor)
) STRICT;

CREATE INDEX milestones ON events (run, last_cursor) WHERE kind <> 'log';
CREATE INDEX events_of_executions ON events (run, execution, last_cursor) WHERE execution IS NOT NULL;
