-- What an unfinished run waits for, as the API spells it, and since when that has been a person. Both are written with
-- the run's events, and are empty or 0 otherwise.
ALTER TABLE runs ADD COLUMN waiting_for TEXT NOT NULL DEFAULT '';
ALTER TABLE runs ADD COLUMN needs_person_since INTEGER NOT NULL DEFAULT 0;
UPDATE runs SET waiting_for = 'forge' WHERE phase = 'waiting';

CREATE INDEX waits ON runs (number) WHERE waiting_for <> '';
CREATE INDEX waits_for_people ON runs (needs_person_since) WHERE needs_person_since > 0;

-- For a follow-up that starts a chain of its own: the run that it follows up, and that run's branch if it adds to it.
ALTER TABLE runs ADD COLUMN follows TEXT;
ALTER TABLE runs ADD COLUMN branch TEXT;

-- An intervention's number, or 0 for a stop. Of two callers who choose the same, one wins.
ALTER TABLE inbox ADD COLUMN sequence INTEGER NOT NULL DEFAULT 0;
DROP INDEX inboxes;
CREATE UNIQUE INDEX inboxes ON inbox (run, sequence);

-- What `tries` and `due_at` are about: -1 for the run's end, or else the `needs_person_since` of a wait.
ALTER TABLE posts ADD COLUMN subject INTEGER NOT NULL DEFAULT -1;
DROP INDEX due_posts;

-- What an admin has stored for a repository, as the text of a project file.
CREATE TABLE project_files (
    repository TEXT PRIMARY KEY,
    body       TEXT NOT NULL
) STRICT;
