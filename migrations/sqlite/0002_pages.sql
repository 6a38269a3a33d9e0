-- When a run left the queue. Runs that were stored without it count from their submission.
ALTER TABLE runs ADD COLUMN started_at INTEGER;
UPDATE runs SET started_at = submitted_at;

CREATE INDEX repositories ON runs (source ->> 'repository', number);

-- A graph with a runtime plan.
CREATE TABLE profiles (
    name     TEXT PRIMARY KEY,
    revision TEXT NOT NULL,     -- new with each save, so that an editor can tell that it has been overtaken
    saved_at INTEGER NOT NULL,
    runtime  TEXT NOT NULL,     -- JSON, as it was written
    graph    TEXT NOT NULL      -- likewise
) STRICT;
