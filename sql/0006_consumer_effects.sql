-- The effect names that running consumers can dispatch, so that `health` can report calls that none will make.
DO $migration$ DECLARE
    schema_owner regrole;
    privilege record;
BEGIN
PERFORM pg_advisory_xact_lock(hashtext('tailbox'), hashtext('migrate'));
IF EXISTS (SELECT FROM tailbox.migrations WHERE name = '0006_consumer_effects') THEN RETURN; END IF;
INSERT INTO tailbox.migrations (name) VALUES ('0006_consumer_effects');

CREATE TABLE tailbox.effect_registrations (
    consumer     text NOT NULL,
    name         text NOT NULL,
    heartbeat_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (consumer, name)
);

FOR privilege IN
    SELECT a.privilege_type, a.grantee FROM pg_class c, aclexplode(c.relacl) a
    WHERE c.oid = 'tailbox.effects'::regclass AND a.grantee <> c.relowner
LOOP
    EXECUTE format('GRANT %s ON tailbox.effect_registrations TO %s', privilege.privilege_type,
                   CASE WHEN privilege.grantee = 0 THEN 'PUBLIC' ELSE privilege.grantee::regrole::text END);
END LOOP;

-- The schema's owner must own what is new even if an administrator applies this file.
schema_owner := (SELECT relowner FROM pg_class WHERE oid = 'tailbox.effects'::regclass);
EXECUTE 'ALTER TABLE tailbox.effect_registrations OWNER TO ' || schema_owner::text;
END $migration$;
