-- Makes the table hold everything that the connector would read from the WAL, in the same order, so that the relay
-- and `tailbox recover` publish the same stream. docs/publisher-internals.md describes the mechanisms.
DO $migration$
DECLARE
    caller_lock_timeout text := current_setting('lock_timeout');
    schema_owner regrole;
    new_object text;
BEGIN
PERFORM pg_advisory_xact_lock(hashtext('tailbox'), hashtext('migrate'));
IF EXISTS (SELECT FROM tailbox.migrations WHERE name = '0003_outbox_publisher') THEN RETURN; END IF;
INSERT INTO tailbox.migrations (name) VALUES ('0003_outbox_publisher');

-- Producers queue behind a waiting lock request, so each attempt is short.
PERFORM set_config('lock_timeout', '500ms', true);
FOR attempt IN 1..30 LOOP
    BEGIN
        LOCK TABLE tailbox.outbox, tailbox.commits, tailbox.publisher IN ACCESS EXCLUSIVE MODE;
        EXIT;
    EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
        IF attempt = 30 THEN
            RAISE lock_not_available USING MESSAGE =
                'a transaction has been using tailbox.outbox for 30 s; let it end, then migrate again';
        END IF;
        PERFORM pg_sleep(0.5);
    END;
END LOOP;
PERFORM set_config('lock_timeout', caller_lock_timeout, true);

------------------------------------------------------------------------------------------------ tailbox.publisher

ALTER TABLE tailbox.publisher RENAME only_row TO is_singleton;
ALTER TABLE tailbox.publisher RENAME pending TO pending_step;
ALTER TABLE tailbox.publisher RENAME slot_start TO slot_start_lsn;
ALTER TABLE tailbox.publisher RENAME publication_rel TO publication_rel_oid;
ALTER TABLE tailbox.publisher RENAME beat_at TO heartbeat_at;
ALTER TABLE tailbox.publisher RENAME beat_stamp TO heartbeat_stamp;
ALTER TABLE tailbox.publisher RENAME beat_reader TO heartbeat_reader_pid;
ALTER TABLE tailbox.publisher RENAME confirmed_wal TO wal_lsn_at_confirm;

-- Release 0.1.0 has no check for a newer schema, and its relay would publish incomplete records. Each of its commands
-- first evaluates slot_start - '0/0', which now fails with the name of this type as the message.
CREATE TYPE tailbox."this schema is newer than the program; upgrade tailbox" AS ENUM ();

ALTER TABLE tailbox.publisher
    ADD slot_start       tailbox."this schema is newer than the program; upgrade tailbox",
    ADD config_overrides jsonb,                                 -- from `register --set`
    ADD watermark_at     timestamptz NOT NULL DEFAULT now(),    -- when published_stamp last changed
    ADD has_sequence_gap boolean NOT NULL DEFAULT false,
    ADD drops_metadata   boolean NOT NULL DEFAULT false;        -- the connector still has the config of release 0.1.0

UPDATE tailbox.publisher SET watermark_at = clock_timestamp(), lease_holder = NULL, lease_until = NULL,
    drops_metadata = mode IS NOT DISTINCT FROM 'connector',
    cursor = CASE WHEN cursor IS NOT NULL THEN jsonb_build_object(
        'cluster_id', cursor -> 'origin', 'published_snapshot', cursor -> 'done', 'batch_snapshot', cursor -> 'batch',
        'stamp', cursor -> 'stamp', 'seq', cursor -> 'seq', 'last_stamp', cursor -> 'last_stamp',
        'next_watermark', cursor -> 'next_floor', 'next_watermark_txid', cursor -> 'floor_after') END;

CREATE FUNCTION tailbox.set_watermark_time() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    NEW.watermark_at := pg_catalog.clock_timestamp();
    RETURN NEW;
END $$;

CREATE TRIGGER set_watermark_time BEFORE UPDATE ON tailbox.publisher FOR EACH ROW
    WHEN (NEW.published_stamp <> OLD.published_stamp) EXECUTE FUNCTION tailbox.set_watermark_time();

-- Why the publisher can no longer be trusted to deliver every event, or NULL.
CREATE OR REPLACE FUNCTION tailbox.gap() RETURNS text LANGUAGE sql
SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT CASE
        -- Logical replication copies rows but not sequences, so new stamps then restart below the watermark.
        WHEN p.has_sequence_gap
            OR greatest(p.published_stamp, (SELECT max(stamp) FROM tailbox.commits))
               > (SELECT last_value FROM tailbox.outbox_seq)
            OR p.watermark_at < ANY (SELECT stamped_at FROM tailbox.commits WHERE stamp <= p.published_stamp
                                     ORDER BY stamp DESC LIMIT 100)
            THEN 'the sequence tailbox.outbox_seq was set back, so new commits are numbered before old ones'
        WHEN p.mode IS DISTINCT FROM 'connector' OR p.pending_step IS NOT NULL THEN NULL
        WHEN s.slot_name IS NULL THEN 'the slot is missing'
        WHEN s.wal_status = 'lost' OR s.restart_lsn IS NULL OR to_jsonb(s) ->> 'invalidation_reason' IS NOT NULL
            THEN 'the slot is lost'
        WHEN NOT EXISTS (SELECT FROM pg_publication_rel r JOIN pg_publication b ON b.oid = r.prpubid
                         JOIN pg_class c ON c.oid = r.prrelid
                         WHERE r.oid = p.publication_rel_oid AND b.pubname = p.name AND b.pubinsert
                           AND (b.pubviaroot OR c.relkind <> 'p'))
            THEN 'the publication stopped carrying tailbox.outbox'
        -- A slot cannot be dropped while it is being read.
        WHEN s.active_pid = p.heartbeat_reader_pid THEN NULL
        -- A reading connector runs its heartbeat, so it cannot have confirmed a commit made 5 s after the last one.
        WHEN s.confirmed_flush_lsn > (SELECT lsn FROM tailbox.commits
                                      WHERE stamp > p.heartbeat_stamp
                                        AND stamped_at > p.heartbeat_at + interval '5 seconds'
                                      ORDER BY stamp LIMIT 1)
            THEN 'the slot was recreated, or advanced past events that the connector never read'
    END
    FROM tailbox.publisher p
    LEFT JOIN pg_replication_slots s ON s.slot_name = p.name AND s.database = current_database()
$$;

-- The connector calls this when it connects, and then every second. The message gives it an LSN to confirm while
-- the outbox is idle, and the row lets `health` measure progress with one query.
CREATE OR REPLACE FUNCTION tailbox.heartbeat() RETURNS void LANGUAGE plpgsql
SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    gap text := tailbox.gap();
BEGIN
    IF gap IS NOT NULL THEN
        -- Debezium only logs a failed heartbeat, except for this SQLSTATE, which stops it.
        RAISE undefined_table USING MESSAGE = format('tailbox: %s; run `tailbox recover`', gap);
    END IF;
    -- The connector's reading thread waits for this commit.
    SET LOCAL synchronous_commit = off;
    UPDATE tailbox.publisher p
    SET heartbeat_at = clock_timestamp(), heartbeat_stamp = (SELECT coalesce(max(stamp), 0) FROM tailbox.commits),
        heartbeat_reader_pid = (SELECT active_pid FROM pg_replication_slots WHERE slot_name = p.name),
        -- The query identifies the running config, which is not stored here if an operator owns the connector.
        drops_metadata = strpos(current_query(), 'with_metadata') = 0
    WHERE mode = 'connector';
    IF FOUND THEN
        PERFORM tailbox.release_scheduled_events();  -- from 0008_outbox_scheduled
    END IF;
    UPDATE tailbox.publisher p
    SET confirmed_lsn = s.confirmed_flush_lsn, confirmed_at = p.heartbeat_at, wal_lsn_at_confirm = pg_current_wal_lsn(),
        confirm_interval = p.heartbeat_at - p.confirmed_at
    FROM pg_replication_slots s WHERE s.slot_name = p.name AND s.confirmed_flush_lsn > p.confirmed_lsn;
    -- Outside the transaction, so that its offset lies between transactions and the slot can advance right up to it.
    PERFORM pg_logical_emit_message(false, 'tailbox.heartbeat', '');
END $$;

------------------------------------------------------------------------------------------------------------ INSERT

-- One oversize row or illegal topic name would stop the publisher permanently, so it is refused here.
-- The payload is measured as the UTF-8 text that is sent, whatever the database's encoding.
CREATE OR REPLACE FUNCTION tailbox.check_event() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    payload_bytes integer := octet_length(convert_to(NEW.payload::text, 'UTF8'));
BEGIN
    IF (NEW.aggregatetype ~ '^[A-Za-z0-9_-]+$' AND length(NEW.aggregatetype) <= 200
        AND length(NEW.aggregateid) BETWEEN 1 AND 255 AND length(NEW.type) BETWEEN 1 AND 255
        AND payload_bytes <= 1000000) IS NOT TRUE
    THEN
        RAISE check_violation USING SCHEMA = 'tailbox', TABLE = 'outbox', CONSTRAINT = 'publishable', MESSAGE = CASE
            WHEN NEW.payload IS NULL THEN 'payload must not be NULL'
            WHEN payload_bytes > 1000000 THEN format(
                'payload is %s bytes as UTF-8 text; the limit is 1,000,000. Store it elsewhere and send a reference',
                payload_bytes)
            WHEN coalesce(length(NEW.aggregateid), 0) NOT BETWEEN 1 AND 255
                THEN 'aggregateid must have 1 to 255 characters'
            WHEN coalesce(length(NEW.type), 0) NOT BETWEEN 1 AND 255 THEN 'type must have 1 to 255 characters'
            ELSE 'aggregatetype names a topic, so it must be 1 to 200 letters, digits, _ or -'
        END;
    END IF;
    -- A trigger with an argument is on a table that has the five event columns only.
    IF TG_NARGS > 0 THEN
        RETURN NEW;
    END IF;
    IF NEW.txid <> pg_current_xact_id() THEN
        -- Logical replication copies the row from another server, together with its row in tailbox.commits.
        IF current_setting('session_replication_role') = 'replica' THEN
            RETURN NEW;
        END IF;
        RAISE check_violation USING SCHEMA = 'tailbox', TABLE = 'outbox', CONSTRAINT = 'publishable',
            MESSAGE = 'txid and seq record the commit order; omit them from the INSERT';
    END IF;
    -- Drawn again, because a trigger cannot tell the default from a value that the producer gave.
    NEW.seq := nextval('tailbox.outbox_seq');
    -- prune and recover rely on created_at being no later than the commit.
    IF NEW.created_at NOT BETWEEN 'epoch' AND clock_timestamp() THEN
        NEW.created_at := clock_timestamp();
    END IF;
    RETURN NEW;
END $$;

-- Its rows exist only inside a transaction, to queue a deferred trigger event. A NULL first_seq is a probe.
CREATE UNLOGGED TABLE tailbox.stamp_requests (first_seq bigint);

-- Stamp this transaction's rows from `from_seq` on. The setting tailbox.stamped_rows is the range of seq that its
-- stamp covers, with no upper bound while the stamp is deferred.
CREATE FUNCTION tailbox.stamp_rows(from_seq bigint) RETURNS void LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    stamped_rows int8range := nullif(current_setting('tailbox.stamped_rows', true), '');
    new_stamp bigint;
    wal_lsn pg_lsn := '0/0';
BEGIN
    -- The trigger events of a nested INSERT come before those of the statement that contains it.
    IF from_seq < lower(stamped_rows) THEN
        UPDATE tailbox.commits SET first_seq = from_seq WHERE stamp = upper(stamped_rows);
        PERFORM set_config('tailbox.stamped_rows', int8range(from_seq, upper(stamped_rows))::text, true);
        RETURN;
    END IF;
    -- SET CONSTRAINTS ALL IMMEDIATE runs deferred triggers before the transaction has all its row locks.
    -- The probe's trigger runs at once exactly in that case, and the stamp is then deferred again.
    IF (current_query() IN ('COMMIT', 'COMMIT;', 'commit', 'commit;', 'END', 'END;')) IS NOT TRUE THEN
        PERFORM set_config('tailbox.stamp_probe', 'queued', true);
        INSERT INTO tailbox.stamp_requests VALUES (NULL);
        IF current_setting('tailbox.stamp_probe') = 'fired' THEN
            SET CONSTRAINTS tailbox.stamp_commit DEFERRED;
            INSERT INTO tailbox.stamp_requests VALUES (from_seq);
            PERFORM set_config('tailbox.stamped_rows', int8range(from_seq, NULL)::text, true);
            RETURN;
        END IF;
    END IF;
    IF current_setting('wal_level') = 'logical' THEN
        wal_lsn := pg_current_wal_insert_lsn();
    END IF;
    new_stamp := nextval('tailbox.outbox_seq');
    INSERT INTO tailbox.commits VALUES (new_stamp, pg_current_xact_id(), from_seq, wal_lsn, clock_timestamp());
    PERFORM set_config('tailbox.stamped_rows', int8range(from_seq, new_stamp)::text, true);
END $$;
REVOKE ALL ON FUNCTION tailbox.stamp_rows(bigint) FROM PUBLIC;

-- A sequential scan would make SERIALIZABLE transactions conflict with each other.
CREATE FUNCTION tailbox.run_stamp_request() RETURNS trigger LANGUAGE plpgsql
SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
BEGIN
    DELETE FROM tailbox.stamp_requests WHERE ctid = NEW.ctid;
    IF NEW.first_seq IS NULL THEN
        PERFORM set_config('tailbox.stamp_probe', 'fired', true);
    ELSE
        PERFORM tailbox.stamp_rows(
            least(NEW.first_seq, lower(nullif(current_setting('tailbox.stamped_rows', true), '')::int8range)));
    END IF;
    RETURN NULL;
END $$;
REVOKE ALL ON FUNCTION tailbox.run_stamp_request() FROM PUBLIC;

-- It has the name of the outbox's trigger, so that every SET CONSTRAINTS applies to both or to neither.
CREATE CONSTRAINT TRIGGER stamp_commit AFTER INSERT ON tailbox.stamp_requests
    DEFERRABLE INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION tailbox.run_stamp_request();
ALTER TABLE tailbox.stamp_requests ENABLE ALWAYS TRIGGER stamp_commit;

-- Every business transaction pays for this function. It names the schema of all that it calls,
-- operators too, because the usual SET search_path would cost a sixth of its time.
CREATE OR REPLACE FUNCTION tailbox.stamp_commit() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER AS $$
DECLARE
    wal_lsn pg_catalog.pg_lsn := '0/0';
BEGIN
    IF NEW.txid OPERATOR(pg_catalog.<>) pg_catalog.pg_current_xact_id() THEN
        RETURN NULL;  -- a replicated row; see check_event
    ELSIF NEW.seq OPERATOR(pg_catalog.=) pg_catalog.currval('tailbox.outbox_seq')
        AND pg_catalog.current_query() OPERATOR(pg_catalog.=) ANY ('{COMMIT,COMMIT;,commit,commit;,END,END;}')
    THEN
        -- The fast path: the only event of a transaction that is committing.
        -- Aurora refuses the WAL functions at other levels, where no connector needs the LSN.
        IF pg_catalog.current_setting('wal_level') OPERATOR(pg_catalog.=) 'logical' THEN
            wal_lsn := pg_catalog.pg_current_wal_insert_lsn();
        END IF;
        INSERT INTO tailbox.commits
        VALUES (pg_catalog.nextval('tailbox.outbox_seq'), NEW.txid, NEW.seq, wal_lsn, pg_catalog.clock_timestamp());
    ELSIF (CASE WHEN pg_catalog.current_setting('tailbox.stamped_rows', true) OPERATOR(pg_catalog.<>) ''
           THEN NEW.seq OPERATOR(pg_catalog.<@) pg_catalog.current_setting('tailbox.stamped_rows')::pg_catalog.int8range
           END) IS NOT TRUE
    THEN
        PERFORM tailbox.stamp_rows(NEW.seq);
    END IF;
    RETURN NULL;
END $$;

-- Also under session_replication_role = replica, whose rows the connector reads too.
ALTER TABLE tailbox.outbox ENABLE ALWAYS TRIGGER stamp_commit;

------------------------------------------------------------------------------------------ UPDATE, DELETE, TRUNCATE

-- A replicated UPDATE is impossible, since the source refuses it too.
ALTER TABLE tailbox.outbox ENABLE ALWAYS TRIGGER insert_only;

CREATE FUNCTION tailbox.is_published(c tailbox.commits, p tailbox.publisher) RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT (c.stamp <= p.published_stamp AND c.stamped_at <= p.watermark_at
            OR p.mode = 'connector' AND p.pending_step IS NULL AND c.lsn < p.confirmed_lsn) IS TRUE
$$;

-- The relay and `tailbox recover` publish from the tables, so an event must stay in them until it is published.
CREATE FUNCTION tailbox.protect_unpublished() RETURNS trigger LANGUAGE plpgsql
SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
DECLARE
    p tailbox.publisher := (SELECT publisher FROM tailbox.publisher);
    -- Debezium's recipe deletes a row in the transaction that inserts it. The connector still reads it from the WAL.
    is_streaming boolean := (p.mode = 'connector' AND p.pending_step IS NULL) IS TRUE;
    -- A test database never had a publisher, and may be emptied.
    has_had_publisher boolean := p.topic_prefix IS NOT NULL OR p.adopted_slot IS NOT NULL;
    own_txid xid8 := pg_current_xact_id();
    loses_event boolean;
BEGIN
    IF TG_OP = 'TRUNCATE' THEN
        loses_event := has_had_publisher AND (
            -- Such a snapshot does not show the rows that were committed since, which TRUNCATE removes too.
            current_setting('transaction_isolation') <> 'read committed'
            OR EXISTS (SELECT FROM tailbox.outbox WHERE txid = own_txid)
            OR EXISTS (SELECT FROM tailbox.commits c WHERE NOT tailbox.is_published(c, p)));
    ELSIF TG_TABLE_NAME = 'commits' THEN
        loses_event := has_had_publisher AND EXISTS (
            SELECT FROM deleted_rows c WHERE NOT tailbox.is_published(ROW(c.*)::tailbox.commits, p));
    ELSE
        loses_event := EXISTS (
            SELECT FROM deleted_rows o WHERE coalesce(
                (SELECT has_had_publisher AND NOT bool_or(tailbox.is_published(c, p)) FROM tailbox.commits c
                 WHERE c.txid = o.txid AND o.seq >= c.first_seq AND o.seq < c.stamp HAVING count(*) > 0),
                o.txid = own_txid AND NOT is_streaming));
    END IF;
    IF loses_event THEN
        RAISE restrict_violation USING
            MESSAGE = format('%s on tailbox.%s would remove events that are not known to be published', TG_OP, TG_TABLE_NAME),
            HINT = 'Leave the rows in the table. `tailbox prune` deletes them once they are published and read.';
    END IF;
    RETURN NULL;
END $$;
REVOKE ALL ON FUNCTION tailbox.protect_unpublished() FROM PUBLIC;

CREATE TRIGGER protect_from_delete AFTER DELETE ON tailbox.outbox REFERENCING OLD TABLE AS deleted_rows
    FOR EACH STATEMENT EXECUTE FUNCTION tailbox.protect_unpublished();
CREATE TRIGGER protect_from_delete AFTER DELETE ON tailbox.commits REFERENCING OLD TABLE AS deleted_rows
    FOR EACH STATEMENT EXECUTE FUNCTION tailbox.protect_unpublished();
CREATE TRIGGER protect_from_truncate BEFORE TRUNCATE ON tailbox.outbox
    FOR EACH STATEMENT EXECUTE FUNCTION tailbox.protect_unpublished();
CREATE TRIGGER protect_from_truncate BEFORE TRUNCATE ON tailbox.commits
    FOR EACH STATEMENT EXECUTE FUNCTION tailbox.protect_unpublished();
ALTER TABLE tailbox.outbox ENABLE ALWAYS TRIGGER protect_from_delete, ENABLE ALWAYS TRIGGER protect_from_truncate;
ALTER TABLE tailbox.commits ENABLE ALWAYS TRIGGER protect_from_delete, ENABLE ALWAYS TRIGGER protect_from_truncate;

-- stamp_commit runs as its owner, who must own these even if an administrator applies this file.
schema_owner := (SELECT relowner FROM pg_class WHERE oid = 'tailbox.commits'::regclass);
FOREACH new_object IN ARRAY ARRAY[
    'TABLE tailbox.stamp_requests', 'FUNCTION tailbox.stamp_rows', 'FUNCTION tailbox.run_stamp_request',
    'FUNCTION tailbox.is_published', 'FUNCTION tailbox.protect_unpublished', 'FUNCTION tailbox.set_watermark_time']
LOOP
    EXECUTE 'ALTER ' || new_object || ' OWNER TO ' || schema_owner::text;
END LOOP;
END $migration$;
