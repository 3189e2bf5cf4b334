-- The schema and its list of applied migrations. Both sides need this file first.
-- Every file here is one statement, so it applies whole or not at all, and is safe to run again.
DO $migration$ BEGIN
PERFORM pg_advisory_xact_lock(hashtext('tailbox'), hashtext('migrate'));

-- Looked up first, because IF NOT EXISTS demands the right to create even when there is nothing to do.
IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = 'tailbox') THEN
    CREATE SCHEMA tailbox;
END IF;

IF NOT EXISTS (SELECT FROM pg_tables WHERE schemaname = 'tailbox' AND tablename = 'migrations') THEN
    CREATE TABLE tailbox.migrations (
        name       text PRIMARY KEY,
        applied_at timestamptz NOT NULL DEFAULT now()
    );
    GRANT SELECT ON tailbox.migrations TO PUBLIC;
END IF;
END $migration$;
