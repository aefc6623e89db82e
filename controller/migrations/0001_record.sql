-- The record, for SQLite and Postgres alike: only TEXT and BIGINT.
-- Times are Unix milliseconds, flags are 0 or 1, and a column that no query looks into is JSON.
-- The service writes what users decide. The engine writes what hosts report.

CREATE TABLE hosts (
    name          TEXT PRIMARY KEY,
    -- Written by the service.
    secret        TEXT NOT NULL,
    pinned_labels TEXT NOT NULL,
    first_labels  TEXT NOT NULL DEFAULT '{}',   -- its own labels, until it sends a profile
    forget_after  BIGINT,
    enrolled_at   BIGINT NOT NULL,
    draining      BIGINT NOT NULL DEFAULT 0,
    -- Written by the engine.
    online        BIGINT NOT NULL DEFAULT 0,
    conflict      BIGINT NOT NULL DEFAULT 0,
    last_seen     BIGINT,
    profile       TEXT,   -- wire::Profile
    apm           TEXT,   -- wire::ApmReport, whose ages count to last_seen; NULL without a switch
    memory        TEXT    -- what the engine must remember about the host's incarnations
);
CREATE INDEX hosts_by_enrolment ON hosts (enrolled_at);

-- Raised by each controller that takes over the engine. Only the newest may commit.
CREATE TABLE leader (term BIGINT NOT NULL);
INSERT INTO leader VALUES (0);

CREATE TABLE catalogs (
    digest  TEXT PRIMARY KEY,
    catalog TEXT NOT NULL
);

CREATE TABLE jobs (
    id              TEXT PRIMARY KEY,
    -- Written by the service.
    created_at      BIGINT NOT NULL,
    created_by      TEXT NOT NULL,
    reference       TEXT,
    request         TEXT NOT NULL,   -- api::JobRequest
    spec            TEXT NOT NULL,   -- record::JobSpec
    warnings        TEXT NOT NULL,
    kept            BIGINT NOT NULL DEFAULT 0,
    purged          BIGINT NOT NULL DEFAULT 0,   -- its files were deleted, and no more are taken
    stored          BIGINT NOT NULL DEFAULT 0,   -- it has artifacts, or had some that are not gone yet
    bytes           BIGINT NOT NULL DEFAULT 0,   -- of its artifacts
    revision        BIGINT NOT NULL DEFAULT 1,
    duration        BIGINT NOT NULL,
    paused          BIGINT NOT NULL DEFAULT 0,
    cues            TEXT NOT NULL DEFAULT '{"count":0,"newest":[]}',   -- wire::Cues
    snapshots       BIGINT NOT NULL DEFAULT 0,
    stopped         BIGINT NOT NULL DEFAULT 0,
    -- Written by the engine, after the service has inserted them.
    state           TEXT NOT NULL,
    counts          TEXT NOT NULL,   -- api::Counts
    ended_at        BIGINT,
    memory          TEXT,            -- what the engine must remember, such as that it halted
    -- Raised by either, in the transaction of any change. A changed capture takes the new value.
    version         BIGINT NOT NULL DEFAULT 1
);
CREATE INDEX jobs_by_age ON jobs (created_at, id);
CREATE INDEX jobs_by_reference ON jobs (reference, created_at, id) WHERE reference IS NOT NULL;
CREATE INDEX jobs_active ON jobs (created_at, id) WHERE ended_at IS NULL;
CREATE INDEX jobs_by_state ON jobs (state, created_at, id);
CREATE INDEX jobs_with_files ON jobs (created_at, id) WHERE bytes > 0;
CREATE INDEX jobs_by_creator ON jobs (created_by, created_at);
CREATE INDEX jobs_stored ON jobs (purged, kept, ended_at, bytes) WHERE stored = 1;

-- What searches and limited tokens pick jobs by. It is apart, so that passing over many is quick.
CREATE TABLE scopes (
    job      TEXT PRIMARY KEY REFERENCES jobs (id),
    began_at BIGINT NOT NULL,   -- the job's created_at
    words    TEXT NOT NULL,     -- store::search::words
    scope    TEXT NOT NULL      -- store::jobs::Scope
);
CREATE INDEX scopes_by_age ON scopes (began_at, job);

CREATE TABLE marks (
    job    TEXT NOT NULL REFERENCES jobs (id),
    number BIGINT NOT NULL,
    mark   TEXT NOT NULL,   -- api::Mark
    PRIMARY KEY (job, number)
);

CREATE TABLE captures (
    job        TEXT NOT NULL REFERENCES jobs (id),
    number     BIGINT NOT NULL,
    -- Written by the service.
    host       TEXT NOT NULL,
    app        TEXT,              -- model::App
    -- Written by the engine, after the service has inserted them.
    status     TEXT NOT NULL,     -- record::CaptureStatus
    log        TEXT NOT NULL DEFAULT '',
    memory     TEXT,              -- what the engine must remember, such as the start that it sent
    -- Set when the job commits, if the capture may suspend APM. Cleared by the engine on the
    -- host's evidence, or by the service for an operator, who also sets `excused`.
    obligation BIGINT NOT NULL,
    excused    BIGINT NOT NULL DEFAULT 0,
    apm_due    BIGINT,            -- an obligation is overdue after this
    version    BIGINT NOT NULL DEFAULT 1,
    PRIMARY KEY (job, number)
);
CREATE INDEX captures_by_version ON captures (job, version);
CREATE INDEX captures_owing ON captures (host) WHERE obligation = 1;
CREATE INDEX captures_excused ON captures (job, number) WHERE excused = 1;

CREATE TABLE artifacts (
    job       TEXT NOT NULL,
    number    BIGINT NOT NULL,
    host      TEXT NOT NULL,
    name      TEXT NOT NULL,
    size      BIGINT NOT NULL,
    sha256    TEXT NOT NULL,
    truncated BIGINT NOT NULL,
    listed    BIGINT NOT NULL DEFAULT 0,   -- until then, the row only claims the name for this content
    PRIMARY KEY (job, number, name),
    FOREIGN KEY (job, number) REFERENCES captures (job, number)
);
CREATE UNIQUE INDEX artifacts_by_path ON artifacts (job, host, name);

-- API tokens and join tokens. A revoked one stays, so that a file that holds it cannot revive it.
CREATE TABLE tokens (
    digest     TEXT PRIMARY KEY,
    kind       TEXT NOT NULL,
    name       TEXT NOT NULL,
    terms      TEXT NOT NULL,   -- store::tokens::Access or Joining
    created_at BIGINT NOT NULL,
    expires_at BIGINT,
    uses_left  BIGINT,
    revoked    BIGINT NOT NULL DEFAULT 0
);
CREATE UNIQUE INDEX tokens_by_name ON tokens (kind, name) WHERE revoked = 0;

CREATE TABLE audit (
    id      BIGINT PRIMARY KEY,
    at      BIGINT NOT NULL,
    actor   TEXT NOT NULL,
    action  TEXT NOT NULL,
    job     TEXT,
    detail  TEXT NOT NULL,
    refused BIGINT NOT NULL
);
CREATE INDEX audit_by_job ON audit (job, id) WHERE job IS NOT NULL;
CREATE INDEX audit_by_actor ON audit (actor, id);

-- What requests with an idempotency key came to.
CREATE TABLE outcomes (
    caller_key TEXT PRIMARY KEY,   -- digest of the caller and the key
    request    TEXT NOT NULL,      -- digest
    outcome    TEXT NOT NULL,
    at         BIGINT NOT NULL
);
CREATE INDEX outcomes_by_age ON outcomes (at);

-- What all controllers of a record must agree on, such as the certificate authority.
CREATE TABLE shared (
    name  TEXT PRIMARY KEY,
    value TEXT NOT NULL
);
