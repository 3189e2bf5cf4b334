-- The log of operators' actions, the times that `prune` needs, and a check that `health` needs.
DO $migration$ DECLARE
    privilege record;
    schema_owner regrole;
BEGIN
PERFORM pg_advisory_xact_lock(hashtext('tailbox'), hashtext('migrate'));
IF EXISTS (SELECT FROM tailbox.migrations WHERE name = '0009_consumer_operations') THEN RETURN; END IF;
INSERT INTO tailbox.migrations (name) VALUES ('0009_consumer_operations');

-- Waits for the batches in flight, so that the table locks below cannot deadlock with one.
PERFORM pg_advisory_xact_lock(hashtext('tailbox'), hashtext('consumer ' || consumer))
FROM tailbox.consumers ORDER BY consumer;

-- When `retire` last ran. A consumer is retired only while it also has no active subscription.
ALTER TABLE tailbox.consumers ADD retired_at timestamptz;
UPDATE tailbox.consumers c SET retired_at = now()
WHERE (SELECT NOT bool_or(active) FROM tailbox.subscriptions s WHERE s.consumer = c.consumer);

ALTER TABLE tailbox.aggregate_versions ADD updated_at timestamptz NOT NULL DEFAULT now();

CREATE TABLE tailbox.operator_actions (
    seq          bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    performed_at timestamptz NOT NULL DEFAULT now(),
    actor        text NOT NULL,
    consumer     text NOT NULL,
    action       text NOT NULL,
    selection    text NOT NULL,
    row_count    bigint NOT NULL
);

-- The log is append-only for the roles of consumers.
FOR privilege IN
    SELECT a.privilege_type, a.grantee FROM pg_class c, aclexplode(c.relacl) a
    WHERE c.oid = 'tailbox.positions'::regclass AND a.grantee <> c.relowner AND a.privilege_type IN ('SELECT', 'INSERT')
LOOP
    EXECUTE format('GRANT %s ON tailbox.operator_actions TO %s', privilege.privilege_type,
                   CASE WHEN privilege.grantee = 0 THEN 'PUBLIC' ELSE privilege.grantee::regrole::text END);
END LOOP;

-- Whether this database also has an outbox with events that wait for a publisher.
-- SECURITY DEFINER, because a consumer's role may insert into that outbox but not read it.
CREATE FUNCTION tailbox.has_unpublished_outbox() RETURNS boolean LANGUAGE plpgsql STABLE
SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF to_regclass('tailbox.publisher') IS NULL THEN
        RETURN false;
    END IF;
    RETURN EXISTS (
        SELECT FROM tailbox.publisher p
        WHERE p.published_stamp < (SELECT max(stamp) FROM tailbox.commits) AND CASE p.mode
            WHEN 'relay' THEN coalesce(p.lease_until < now(), true)
            WHEN 'connector' THEN NOT EXISTS (SELECT FROM pg_replication_slots WHERE slot_name = p.name AND active)
            ELSE true
        END);
EXCEPTION WHEN insufficient_privilege THEN
    RETURN false;  -- the outbox has another owner, whose own `health` covers it
END $$;

-- The schema's owner must own what is new even if an administrator applies this file.
schema_owner := (SELECT relowner FROM pg_class WHERE oid = 'tailbox.positions'::regclass);
EXECUTE 'ALTER TABLE tailbox.operator_actions OWNER TO ' || schema_owner::text;
EXECUTE 'ALTER FUNCTION tailbox.has_unpublished_outbox OWNER TO ' || schema_owner::text;
END $migration$;
