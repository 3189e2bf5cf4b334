-- Scheduled events. The connector's heartbeat and the relay's loop move them to the outbox when they are due.
DO $migration$ DECLARE
    schema_owner regrole;
    privilege record;
BEGIN
PERFORM pg_advisory_xact_lock(hashtext('tailbox'), hashtext('migrate'));
IF EXISTS (SELECT FROM tailbox.migrations WHERE name = '0008_outbox_scheduled') THEN RETURN; END IF;
INSERT INTO tailbox.migrations (name) VALUES ('0008_outbox_scheduled');

CREATE TABLE tailbox.scheduled_events (
    id                uuid PRIMARY KEY DEFAULT tailbox.uuid7(),
    aggregatetype     text NOT NULL,
    aggregateid       text NOT NULL,
    type              text NOT NULL,
    payload           jsonb NOT NULL,
    aggregate_version bigint,
    schema_version    integer NOT NULL DEFAULT 1,
    traceparent       varchar(512),
    metadata          jsonb,
    deliver_at        timestamptz NOT NULL CHECK (deliver_at BETWEEN '0001-01-02 UTC' AND '9999-12-31 UTC'),
    created_at        timestamptz NOT NULL DEFAULT clock_timestamp(),
    seq               bigint GENERATED ALWAYS AS IDENTITY
);
CREATE INDEX scheduled_in_release_order ON tailbox.scheduled_events (deliver_at, seq);

-- The outbox's own checks, so that the writer gets the error and a release cannot fail on a row.
CREATE TRIGGER publishable BEFORE INSERT OR UPDATE ON tailbox.scheduled_events
    FOR EACH ROW EXECUTE FUNCTION tailbox.check_event('event_columns_only');
CREATE TRIGGER valid_metadata BEFORE INSERT OR UPDATE ON tailbox.scheduled_events
    FOR EACH ROW WHEN (NEW.metadata IS NOT NULL) EXECUTE FUNCTION tailbox.check_metadata();
ALTER TABLE tailbox.scheduled_events ENABLE ALWAYS TRIGGER publishable, ENABLE ALWAYS TRIGGER valid_metadata;

-- Moves due events to the outbox, 100 at a time for at most about 0.3 s, and returns how many.
-- It never raises, because its callers must go on publishing; `health` reports what is overdue.
CREATE FUNCTION tailbox.release_scheduled_events() RETURNS integer LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET lock_timeout = '200ms' SET jit = off
SET enable_seqscan = off SET enable_bitmapscan = off AS $$
DECLARE
    started_at timestamptz := clock_timestamp();
    released_count integer := 0;
    step_count integer;
BEGIN
    -- One caller at a time, so that commit order is release order.
    IF NOT EXISTS (SELECT FROM tailbox.scheduled_events WHERE deliver_at <= started_at)
        OR NOT pg_try_advisory_xact_lock(hashtext('tailbox'), hashtext('release'))
    THEN
        RETURN 0;
    END IF;
    LOOP
        WITH locked AS MATERIALIZED (
            SELECT id, aggregatetype, aggregateid, deliver_at, seq FROM tailbox.scheduled_events
            WHERE deliver_at <= started_at ORDER BY deliver_at, seq LIMIT 100 FOR UPDATE SKIP LOCKED
        ), skipped AS MATERIALIZED (
            -- An open transaction is cancelling these. It may roll back, so their aggregates' later events wait.
            SELECT s.aggregatetype, s.aggregateid, s.deliver_at, s.seq
            FROM (SELECT deliver_at, seq FROM locked ORDER BY deliver_at DESC, seq DESC LIMIT 1) last
            JOIN tailbox.scheduled_events s ON (s.deliver_at, s.seq) < (last.deliver_at, last.seq)
            WHERE s.id NOT IN (SELECT id FROM locked)
        ), released AS (
            DELETE FROM tailbox.scheduled_events WHERE id = ANY (array(
                SELECT id FROM locked l WHERE NOT EXISTS (
                    SELECT FROM skipped s WHERE (s.aggregatetype, s.aggregateid) = (l.aggregatetype, l.aggregateid)
                                            AND (s.deliver_at, s.seq) < (l.deliver_at, l.seq))))
            RETURNING *
        ), inserted AS (
            INSERT INTO tailbox.outbox
                (id, aggregatetype, aggregateid, type, payload, aggregate_version, schema_version, traceparent, metadata)
            SELECT id, aggregatetype, aggregateid, type, payload, aggregate_version, schema_version, traceparent, metadata
            FROM released ORDER BY deliver_at, seq
            ON CONFLICT DO NOTHING  -- an id that is in the outbox already is the same event
        )
        SELECT count(*) INTO step_count FROM released;
        released_count := released_count + step_count;
        EXIT WHEN step_count = 0 OR clock_timestamp() > started_at + interval '0.3 seconds';
    END LOOP;
    RETURN released_count;
EXCEPTION WHEN OTHERS THEN
    RAISE WARNING 'tailbox cannot release scheduled events: % (SQLSTATE %)', SQLERRM, SQLSTATE;
    RETURN 0;
END $$;
REVOKE ALL ON FUNCTION tailbox.release_scheduled_events() FROM PUBLIC;

-- Producers may schedule and cancel, readers of the commit log may read, and the relay may release.
FOR privilege IN
    SELECT CASE WHEN a.grantee = 0 THEN 'PUBLIC' ELSE a.grantee::regrole::text END AS role_name, g.rights
    FROM (VALUES ('tailbox.outbox', 'INSERT', 'INSERT, DELETE, SELECT (id) ON tailbox.scheduled_events'),
                 ('tailbox.commits', 'SELECT', 'SELECT ON tailbox.scheduled_events'),
                 ('tailbox.publisher', 'UPDATE', 'EXECUTE ON FUNCTION tailbox.release_scheduled_events()'))
         g(table_name, privilege_type, rights)
    JOIN pg_class c ON c.oid = g.table_name::regclass, aclexplode(c.relacl) a
    WHERE a.privilege_type = g.privilege_type AND a.grantee <> c.relowner
LOOP
    EXECUTE format('GRANT %s TO %s', privilege.rights, privilege.role_name);
END LOOP;

-- The schema's owner must own what is new even if an administrator applies this file.
schema_owner := (SELECT relowner FROM pg_class WHERE oid = 'tailbox.commits'::regclass);
EXECUTE 'ALTER TABLE tailbox.scheduled_events OWNER TO ' || schema_owner::text;
EXECUTE 'ALTER FUNCTION tailbox.release_scheduled_events OWNER TO ' || schema_owner::text;
END $migration$;
