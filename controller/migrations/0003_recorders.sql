-- The standing rules of flight recorders. What each is recording follows from its jobs.
CREATE TABLE recorders (
    name    TEXT PRIMARY KEY,
    rule    TEXT NOT NULL,   -- api::RecorderRule
    set_by  TEXT NOT NULL,
    set_at  BIGINT NOT NULL,
    trouble TEXT NOT NULL DEFAULT ''   -- why the last round could not start what was missing
);
