-- The agent for a new run that names none.
CREATE TABLE default_agents (
    owner TEXT COLLATE "C" PRIMARY KEY,
    body  TEXT NOT NULL
);

-- The issue or work item that a run was started from, as JSON.
ALTER TABLE runs ADD COLUMN task TEXT;

-- For a submission that the server has built, the SHA-256 of what it was asked for. It tells a repeat from a conflict.
ALTER TABLE submissions ADD COLUMN order_digest TEXT;
