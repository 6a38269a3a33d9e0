-- The number of the last report from the run's worker that its events hold. A later server asks for those after it.
ALTER TABLE runs ADD COLUMN last_report INTEGER NOT NULL DEFAULT 0;
