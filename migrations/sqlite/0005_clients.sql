-- JSON: by whose rules the graph is read.
ALTER TABLE runs ADD COLUMN edition TEXT NOT NULL DEFAULT '"first"';
ALTER TABLE profiles ADD COLUMN edition TEXT NOT NULL DEFAULT '"first"';
-- JSON: whose name the run's commits bear.
ALTER TABLE runs ADD COLUMN authorship TEXT NOT NULL DEFAULT '{}';

-- The plan that a resume put in place of the earlier one. It holds for later attempts too.
CREATE TABLE runtimes (
    run  INTEGER PRIMARY KEY REFERENCES runs ON DELETE CASCADE,
    body TEXT NOT NULL                      -- JSON
) STRICT;
