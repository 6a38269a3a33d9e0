-- The same changes as in ../sqlite, where they are explained.
ALTER TABLE runs ADD COLUMN waiting_for TEXT NOT NULL DEFAULT '';
ALTER TABLE runs ADD COLUMN needs_person_since BIGINT NOT NULL DEFAULT 0;
UPDATE runs SET waiting_for = 'forge' WHERE phase = 'waiting';

CREATE INDEX waits ON runs (number) WHERE waiting_for <> '';
CREATE INDEX waits_for_people ON runs (needs_person_since) WHERE needs_person_since > 0;

ALTER TABLE runs ADD COLUMN follows TEXT;
ALTER TABLE runs ADD COLUMN branch TEXT;

ALTER TABLE inbox ADD COLUMN sequence BIGINT NOT NULL DEFAULT 0;
DROP INDEX inboxes;
CREATE UNIQUE INDEX inboxes ON inbox (run, sequence);

ALTER TABLE posts ADD COLUMN subject BIGINT NOT NULL DEFAULT -1;
DROP INDEX due_posts;

CREATE TABLE project_files (
    repository TEXT COLLATE "C" PRIMARY KEY,
    body       TEXT NOT NULL
);
