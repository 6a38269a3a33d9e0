-- The same changes as in ../sqlite, where they are explained.
CREATE TABLE usage (
    run               TEXT NOT NULL,
    day               BIGINT NOT NULL,
    model             TEXT NOT NULL,
    chain             TEXT NOT NULL,
    owner             TEXT NOT NULL,
    repository        TEXT NOT NULL,
    requests          BIGINT NOT NULL,
    unpriced_requests BIGINT NOT NULL,
    input             BIGINT NOT NULL,
    cache_read        BIGINT NOT NULL,
    cache_write       BIGINT NOT NULL,
    output            BIGINT NOT NULL,
    cost              BIGINT NOT NULL,
    PRIMARY KEY (run, day, model)
);

CREATE INDEX usage_by_day ON usage (day);
CREATE INDEX usage_by_owner ON usage (owner, day);
CREATE INDEX usage_by_chain ON usage (chain);

CREATE TABLE pull_requests (
    url        TEXT NOT NULL,
    chain      TEXT NOT NULL,
    opened_on  BIGINT NOT NULL,
    state      TEXT NOT NULL,
    checked_at BIGINT NOT NULL,
    PRIMARY KEY (url, chain)
);

ALTER TABLE users ADD COLUMN budget BIGINT;
