-- Metadata: string pairs that travel with an event, in the `metadata` header.
DO $migration$ DECLARE
    schema_owner regrole;
BEGIN
PERFORM pg_advisory_xact_lock(hashtext('tailbox'), hashtext('migrate'));
IF EXISTS (SELECT FROM tailbox.migrations WHERE name = '0007_outbox_metadata') THEN RETURN; END IF;
INSERT INTO tailbox.migrations (name) VALUES ('0007_outbox_metadata');

-- 0003_outbox_publisher, of the same release, has taken the table's lock without making producers queue.
ALTER TABLE tailbox.outbox ADD metadata jsonb;

-- SECURITY DEFINER, because a producer may not read tailbox.publisher.
CREATE FUNCTION tailbox.check_metadata() RETURNS trigger LANGUAGE plpgsql
SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    byte_count integer := octet_length(convert_to(NEW.metadata::text, 'UTF8'));
BEGIN
    IF byte_count > 8192 THEN
        RAISE check_violation USING SCHEMA = 'tailbox', TABLE = TG_TABLE_NAME, CONSTRAINT = 'publishable',
            MESSAGE = format('metadata must be at most 8,192 bytes as text, got %s', byte_count);
    ELSIF jsonb_typeof(NEW.metadata) <> 'object' OR NEW.metadata @? 'strict $.* ? (@.type() != "string")' THEN
        RAISE check_violation USING SCHEMA = 'tailbox', TABLE = TG_TABLE_NAME, CONSTRAINT = 'publishable',
            MESSAGE = format('metadata must be a JSON object of strings, got %s', left(NEW.metadata::text, 60));
    -- A connector that was registered before this column existed would publish the event without it.
    ELSIF EXISTS (SELECT FROM tailbox.publisher WHERE mode = 'connector' AND drops_metadata) THEN
        RAISE object_not_in_prerequisite_state USING CONSTRAINT = 'connector_publishes_metadata',
            MESSAGE = 'The connector''s config is older than event metadata, and would drop it. Run `tailbox register`';
    END IF;
    RETURN NEW;
END $$;
REVOKE ALL ON FUNCTION tailbox.check_metadata() FROM PUBLIC;

CREATE TRIGGER valid_metadata BEFORE INSERT ON tailbox.outbox
    FOR EACH ROW WHEN (NEW.metadata IS NOT NULL) EXECUTE FUNCTION tailbox.check_metadata();
ALTER TABLE tailbox.outbox ENABLE ALWAYS TRIGGER valid_metadata;

-- The schema's owner must own what is new even if an administrator applies this file.
schema_owner := (SELECT relowner FROM pg_class WHERE oid = 'tailbox.commits'::regclass);
EXECUTE 'ALTER FUNCTION tailbox.check_metadata OWNER TO ' || schema_owner::text;
END $migration$;
