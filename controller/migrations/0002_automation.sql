-- Alerts, what triggers did about them, work items, and what is still to be sent or started.

CREATE TABLE alerts (
    id            TEXT PRIMARY KEY,
    identity      TEXT NOT NULL UNIQUE,   -- the same for every repeat of it
    source        TEXT NOT NULL,
    content       TEXT NOT NULL,          -- store::alerts::Content
    created_at    BIGINT NOT NULL,
    last_heard_at BIGINT NOT NULL,
    resolved_at   BIGINT,
    heard         BIGINT NOT NULL,
    memory        TEXT                    -- store::exceptions::Memory
);
CREATE INDEX alerts_by_age ON alerts (created_at, id);
CREATE INDEX alerts_firing ON alerts (source, last_heard_at) WHERE resolved_at IS NULL;

ALTER TABLE jobs ADD COLUMN alert TEXT;
CREATE INDEX jobs_by_alert ON jobs (alert) WHERE alert IS NOT NULL;

CREATE TABLE firings (
    alert       TEXT NOT NULL REFERENCES alerts (id) ON DELETE CASCADE,
    rule        TEXT NOT NULL,   -- the trigger's name
    state       TEXT NOT NULL,
    job         TEXT,
    why         TEXT,
    -- Set while it counts towards its trigger's cool-down and cap.
    admitted_at BIGINT,
    target      TEXT,
    PRIMARY KEY (alert, rule)
);
CREATE INDEX firings_admitted ON firings (rule, admitted_at) WHERE admitted_at IS NOT NULL;

CREATE TABLE work_items (
    subject TEXT PRIMARY KEY,   -- the id of a job or an alert
    tracker TEXT NOT NULL,
    content TEXT NOT NULL       -- store::work_items::WorkItemRow
);

CREATE TABLE outbox (
    lane       TEXT NOT NULL,   -- one trigger, webhook or tracker
    id         TEXT NOT NULL,
    body       TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    due_at     BIGINT NOT NULL DEFAULT 0,   -- by the database's clock; a claim moves it on
    holder     BIGINT NOT NULL DEFAULT 0,   -- a random number for each claim
    failures   BIGINT NOT NULL DEFAULT 0,
    revision   BIGINT NOT NULL DEFAULT 0,   -- raised when the task is posted again
    PRIMARY KEY (lane, id)
);
CREATE INDEX outbox_due ON outbox (lane, due_at, created_at);

-- The obligations that have been announced as overdue.
CREATE TABLE alarms (
    job  TEXT NOT NULL,
    host TEXT NOT NULL,
    PRIMARY KEY (job, host)
);
