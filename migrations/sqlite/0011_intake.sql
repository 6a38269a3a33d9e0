-- The agent for a new run that names none.
CREATE TABLE default_agents (
    owner TEXT PRIMARY KEY,
    body  TEXT NOT NULL                     -- JSON
) STRICT;

-- The issue or work item that a run was started from, as JSON.
ALTER TABLE runs ADD COLUMN task TEXT;

-- For a submission that the server has built, the SHA-256 of what it was asked for. It tells a repeat from a conflict.
ALTER TABLE submissions ADD COLUMN params_digest TEXT;

-- A label on one repository that starts runs. `began_at` and `read_until` are by the forge's clock.
CREATE TABLE triggers (
    id         TEXT PRIMARY KEY,
    repository TEXT NOT NULL,
    label      TEXT NOT NULL,
    settings   TEXT NOT NULL,
    began_at   INTEGER NOT NULL,
    read_until INTEGER NOT NULL,
    polled_at  INTEGER,
    error      TEXT,
    error_at   INTEGER
) STRICT;

-- The labels and comments that have been dealt with. They outlast their runs, so that none counts twice. One that has
-- started an attempt names its chain, and the issue that this works on.
CREATE TABLE trigger_events (
    key        TEXT PRIMARY KEY,
    trigger_id TEXT NOT NULL,
    day        INTEGER NOT NULL,
    chain      TEXT,
    issue      INTEGER
) STRICT;

CREATE INDEX trigger_events_by_trigger ON trigger_events (trigger_id, day);
CREATE INDEX trigger_events_by_chain ON trigger_events (chain);

-- The status comment on an issue or a pull request. `shown` is the text that the forge has, and a settled one changes
-- only if its run goes on.
CREATE TABLE trigger_statuses (
    repository TEXT NOT NULL,
    discussion TEXT NOT NULL,
    trigger_id TEXT NOT NULL,
    run        TEXT,
    notice     TEXT,
    comment    INTEGER,
    shown      TEXT NOT NULL,
    is_settled INTEGER NOT NULL,
    PRIMARY KEY (repository, discussion)
) STRICT;
