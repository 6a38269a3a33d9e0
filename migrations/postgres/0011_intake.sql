-- The agent for a new run that names none.
CREATE TABLE default_agents (
    owner TEXT COLLATE "C" PRIMARY KEY,
    body  TEXT NOT NULL
);

-- The issue or work item that a run was started from, as JSON.
ALTER TABLE runs ADD COLUMN task TEXT;

-- For a submission that the server has built, the SHA-256 of what it was asked for. It tells a repeat from a conflict.
ALTER TABLE submissions ADD COLUMN params_digest TEXT;

CREATE TABLE triggers (
    id         TEXT PRIMARY KEY,
    repository TEXT NOT NULL,
    label      TEXT NOT NULL,
    settings   TEXT NOT NULL,
    began_at   BIGINT NOT NULL,
    read_until BIGINT NOT NULL,
    polled_at  BIGINT,
    error      TEXT,
    error_at   BIGINT
);

CREATE TABLE trigger_events (
    key        TEXT PRIMARY KEY,
    trigger_id TEXT NOT NULL,
    day        BIGINT NOT NULL,
    chain      TEXT,
    issue      BIGINT
);

CREATE INDEX trigger_events_by_trigger ON trigger_events (trigger_id, day);
CREATE INDEX trigger_events_by_chain ON trigger_events (chain);

CREATE TABLE trigger_statuses (
    repository TEXT NOT NULL,
    discussion TEXT NOT NULL,
    trigger_id TEXT NOT NULL,
    run        TEXT,
    notice     TEXT,
    comment    BIGINT,
    shown      TEXT NOT NULL,
    is_settled BIGINT NOT NULL,
    PRIMARY KEY (repository, discussion)
);
