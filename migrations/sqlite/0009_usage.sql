-- What each attempt has used of each model on each day, which counts from 1970 in UTC. Costs are in billionths of a
-- dollar. It is written with the run's events, and stays when they are deleted: the money is spent all the same.
CREATE TABLE usage (
    run               TEXT NOT NULL,
    day               INTEGER NOT NULL,
    model             TEXT NOT NULL,
    chain             TEXT NOT NULL,
    owner             TEXT NOT NULL,
    repository        TEXT NOT NULL,
    requests          INTEGER NOT NULL,
    unpriced_requests INTEGER NOT NULL,
    input             INTEGER NOT NULL,
    cache_read        INTEGER NOT NULL,
    cache_write       INTEGER NOT NULL,
    output            INTEGER NOT NULL,
    cost              INTEGER NOT NULL,
    PRIMARY KEY (run, day, model)
) STRICT;

CREATE INDEX usage_by_day ON usage (day);
CREATE INDEX usage_by_owner ON usage (owner, day);
CREATE INDEX usage_by_chain ON usage (chain);

-- `state` is 'open', 'merged' or 'closed'. `checked_at` is when the forge was last asked.
CREATE TABLE pull_requests (
    url        TEXT NOT NULL,
    chain      TEXT NOT NULL,
    opened_on  INTEGER NOT NULL,
    state      TEXT NOT NULL,
    checked_at INTEGER NOT NULL,
    PRIMARY KEY (url, chain)
) STRICT;

-- For a month. A user without one has that of --user-budget.
ALTER TABLE users ADD COLUMN budget INTEGER;
