-- Who stopped a job, and when. A flight recorder waits after a stop by anyone else.
ALTER TABLE jobs ADD COLUMN stopped_by TEXT;
ALTER TABLE jobs ADD COLUMN stopped_at BIGINT;
UPDATE jobs SET (stopped_by, stopped_at) = (
    SELECT actor, at FROM audit
    WHERE audit.job = jobs.id AND action = 'job.stop' AND refused = 0
    ORDER BY audit.id LIMIT 1
)
WHERE stopped = 1;
