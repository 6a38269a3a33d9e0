-- An `owner` is a user's ID, or 'org'.

-- It has its one row from the first start with --hosted.
CREATE TABLE organization (
    id          TEXT PRIMARY KEY,
    revocations INTEGER NOT NULL DEFAULT 0  -- goes up whenever someone loses a right, whichever process took it
) STRICT;

CREATE TABLE users (
    id          TEXT PRIMARY KEY,
    name        TEXT NOT NULL UNIQUE,
    is_admin    INTEGER NOT NULL,
    password    TEXT,                       -- an Argon2 hash. Without one, the user has only keys
    created_at  INTEGER NOT NULL,
    disabled_at INTEGER
) STRICT;

-- A named holder of API keys.
CREATE TABLE delegations (
    id          TEXT PRIMARY KEY,
    name        TEXT NOT NULL,
    owner       TEXT NOT NULL,
    created_at  INTEGER NOT NULL,
    disabled_at INTEGER
) STRICT;

-- API keys, logins and cookies.
CREATE TABLE credentials (
    id           TEXT PRIMARY KEY,
    hash         TEXT NOT NULL UNIQUE,      -- SHA-256 of 256 random bits
    prefix       TEXT NOT NULL,             -- its kind, and a few characters by which to know it
    owner        TEXT NOT NULL,
    delegation   TEXT REFERENCES delegations,
    label        TEXT NOT NULL,             -- a key's name
    created_at   INTEGER NOT NULL,
    expires_at   INTEGER NOT NULL,
    last_used_at INTEGER,
    revoked_at   INTEGER
) STRICT;

CREATE INDEX keys ON credentials (delegation, expires_at);

CREATE TRIGGER user_changed AFTER UPDATE OF is_admin, disabled_at ON users
BEGIN UPDATE organization SET revocations = revocations + 1; END;
CREATE TRIGGER password_changed AFTER UPDATE OF password ON users
BEGIN UPDATE credentials SET revoked_at = unixepoch() * 1000 WHERE owner = NEW.id AND delegation IS NULL; END;
CREATE TRIGGER delegation_disabled AFTER UPDATE OF disabled_at ON delegations
BEGIN UPDATE organization SET revocations = revocations + 1; END;
CREATE TRIGGER credential_revoked AFTER UPDATE OF revoked_at ON credentials
BEGIN UPDATE organization SET revocations = revocations + 1; END;

CREATE TABLE connections (
    owner  TEXT NOT NULL,
    key    TEXT NOT NULL,
    fields TEXT NOT NULL,                   -- JSON: their names
    sealed BLOB NOT NULL,                   -- a nonce, and the JSON of their values under ChaCha20-Poly1305
    PRIMARY KEY (owner, key)
) STRICT;

CREATE TABLE default_environments (
    repository TEXT PRIMARY KEY,            -- its host and path, in lower case
    body       TEXT NOT NULL                -- JSON
) STRICT;

CREATE TABLE audit (
    number  INTEGER PRIMARY KEY,
    at      INTEGER NOT NULL,
    actor   TEXT NOT NULL,
    action  TEXT NOT NULL,
    subject TEXT NOT NULL
) STRICT;

-- Both are null for a run of a direct target. From here on, an owner's submission keys begin with it and a line feed.
ALTER TABLE runs ADD COLUMN owner TEXT;
ALTER TABLE runs ADD COLUMN submitted_by TEXT;
-- All of its secrets are stored connections, so it can wait in the queue through a restart.
ALTER TABLE runs ADD COLUMN has_stored_secrets INTEGER NOT NULL DEFAULT 0;
-- The repository's default, if the submission had none and took that.
ALTER TABLE submissions ADD COLUMN environment TEXT;

CREATE TABLE owned_profiles (
    owner      TEXT NOT NULL,
    name       TEXT NOT NULL,
    is_default INTEGER NOT NULL DEFAULT 0,
    revision   TEXT NOT NULL,
    saved_at   INTEGER NOT NULL,
    runtime    TEXT NOT NULL,
    graph      TEXT NOT NULL,
    PRIMARY KEY (owner, name)
) STRICT;

INSERT INTO owned_profiles SELECT 'org', name, 0, revision, saved_at, runtime, graph FROM profiles;
DROP TABLE profiles;
ALTER TABLE owned_profiles RENAME TO profiles;
