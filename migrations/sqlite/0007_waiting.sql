-- What the scheduler needs to know of a run. Both are written with the run's events.
--   queued    it needs a slot, for its start or after a wait
--   active    it holds a slot
--   waiting   it holds nothing, and is looked at again at wake_at
--   finished
ALTER TABLE runs ADD COLUMN phase TEXT NOT NULL DEFAULT 'finished';
ALTER TABLE runs ADD COLUMN wake_at INTEGER NOT NULL DEFAULT 0;
UPDATE runs SET phase = CASE WHEN started_at IS NULL AND state ->> '$.ending' IS NULL THEN 'queued' ELSE 'active' END
WHERE finished_at IS NULL;

CREATE INDEX queue ON runs ((started_at IS NULL), number) WHERE phase = 'queued';
CREATE INDEX timers ON runs (wake_at) WHERE phase = 'waiting';

-- Whether secrets came with the run's request. They are sealed in a file, outside the ledger. Earlier formats kept them
-- in memory, as they did the outcomes that a successor took over until it had its first event. Such a run is lost.
ALTER TABLE runs ADD COLUMN has_sealed_secrets INTEGER NOT NULL DEFAULT 0;
UPDATE runs SET has_sealed_secrets = 1
WHERE finished_at IS NULL AND (has_stored_secrets = 0 OR (resumed_from IS NOT NULL AND head = 0));
ALTER TABLE runs DROP COLUMN has_stored_secrets;

-- What others have asked of an unfinished run, and its driver has not acted on yet.
CREATE TABLE inbox (
    number INTEGER PRIMARY KEY,
    run    INTEGER NOT NULL REFERENCES runs ON DELETE CASCADE,
    body   TEXT NOT NULL
);

CREATE INDEX inboxes ON inbox (run);
