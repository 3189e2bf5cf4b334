-- The producer's side: the outbox, its commit order, and the publisher's bookkeeping.
DO $migration$ BEGIN
PERFORM pg_advisory_xact_lock(hashtext('tailbox'), hashtext('migrate'));
IF EXISTS (SELECT FROM tailbox.migrations WHERE name = '0001_outbox') THEN RETURN; END IF;
INSERT INTO tailbox.migrations (name) VALUES ('0001_outbox');

-- Time-ordered ids keep the consumers' claim index fast. Built in only from PostgreSQL 18.
CREATE FUNCTION tailbox.uuid7() RETURNS uuid LANGUAGE sql VOLATILE
RETURN encode(set_bit(set_bit(overlay(uuid_send(gen_random_uuid())
    PLACING substring(int8send(floor(date_part('epoch', clock_timestamp()) * 1000)::bigint) FROM 3)
    FROM 1 FOR 6), 52, 1), 53, 1), 'hex')::uuid;

-- Numbers both rows and commits, so a commit's rows are those between its first row and its stamp.
CREATE SEQUENCE tailbox.outbox_seq;
GRANT USAGE ON SEQUENCE tailbox.outbox_seq TO PUBLIC;

-- Debezium's five columns. `tailbox adopt` moves an existing table here first, so all that follows
-- must work on a full table without rewriting it: constant defaults, and no check of old rows.
CREATE TABLE IF NOT EXISTS tailbox.outbox (
    id            uuid PRIMARY KEY,
    aggregatetype text NOT NULL,
    aggregateid   text NOT NULL,
    type          text NOT NULL,
    payload       jsonb NOT NULL
);

-- Nullable columns have no default, because Debezium would send the default in place of a NULL.
ALTER TABLE tailbox.outbox
    ADD aggregate_version bigint,
    ADD schema_version    integer NOT NULL DEFAULT 1,
    ADD traceparent       varchar(512),
    ADD created_at        timestamptz(6) NOT NULL DEFAULT now(),
    ADD seq               bigint NOT NULL DEFAULT 0,
    ADD txid              xid8 NOT NULL DEFAULT '0';

ALTER TABLE tailbox.outbox
    ALTER id         SET DEFAULT tailbox.uuid7(),
    ALTER created_at SET DEFAULT clock_timestamp(),
    ALTER seq        SET DEFAULT nextval('tailbox.outbox_seq'),
    ALTER txid       SET DEFAULT pg_current_xact_id();

CREATE INDEX outbox_by_transaction ON tailbox.outbox (txid, seq);

-- One oversize row or illegal topic name would stop the connector for good, so it is refused here.
-- A topic has at most 249 characters: 48 for the prefix, a dot, and 200 for the aggregate type.
-- The payload is measured as the text that is sent: [1e100000] is tiny as jsonb.
-- A trigger is compiled once per session. A CHECK is compiled for each statement, at twice the cost.
CREATE FUNCTION tailbox.check_event() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF NEW.aggregatetype ~ '^[A-Za-z0-9_-]+$' AND length(NEW.aggregatetype) <= 200
        AND length(NEW.aggregateid) BETWEEN 1 AND 255 AND length(NEW.type) BETWEEN 1 AND 255
        AND octet_length(NEW.payload::text) <= 1000000
    THEN
        RETURN NEW;
    END IF;
    RAISE check_violation USING SCHEMA = 'tailbox', TABLE = 'outbox', CONSTRAINT = 'publishable', MESSAGE = CASE
        WHEN NEW.payload IS NULL THEN 'payload must not be NULL'
        WHEN octet_length(NEW.payload::text) > 1000000 THEN format(
            'payload is %s bytes as text; the limit is 1,000,000. Store it elsewhere and send a reference',
            octet_length(NEW.payload::text))
        WHEN coalesce(length(NEW.aggregateid), 0) NOT BETWEEN 1 AND 255 THEN 'aggregateid must have 1 to 255 characters'
        WHEN coalesce(length(NEW.type), 0) NOT BETWEEN 1 AND 255 THEN 'type must have 1 to 255 characters'
        ELSE 'aggregatetype names a topic, so it must be 1 to 200 letters, digits, _ or -'
    END;
END $$;

CREATE TRIGGER publishable BEFORE INSERT ON tailbox.outbox FOR EACH ROW EXECUTE FUNCTION tailbox.check_event();
-- Also under session_replication_role = replica, whose rows the connector reads too.
ALTER TABLE tailbox.outbox ENABLE ALWAYS TRIGGER publishable;

CREATE FUNCTION tailbox.refuse_update() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    RAISE 'tailbox.outbox is insert-only: an event may already be published' USING
        ERRCODE = 'restrict_violation', HINT = 'Emit a correcting event instead.';
END $$;

CREATE TRIGGER insert_only BEFORE UPDATE ON tailbox.outbox
    FOR EACH ROW EXECUTE FUNCTION tailbox.refuse_update();

-- Commit order is (stamp, seq). The stamp is drawn while the transaction still holds its row locks,
-- so of two transactions that touch one row, the first to commit has the lower stamp.
-- A txid is not unique here: a dump brings another cluster's ids along.
CREATE TABLE tailbox.commits (
    stamp      bigint PRIMARY KEY,
    txid       xid8 NOT NULL,
    first_seq  bigint NOT NULL,
    lsn        pg_lsn NOT NULL,
    stamped_at timestamptz NOT NULL
);
CREATE INDEX commits_by_transaction ON tailbox.commits (txid);

-- Every business transaction pays for this function. It names the schema of all that it calls,
-- operators too, because the usual SET search_path would cost a sixth of its time.
CREATE FUNCTION tailbox.stamp_commit() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER AS $$
DECLARE
    stamp bigint;
BEGIN
    -- One stamp for a transaction, and another only for rows that follow a SET CONSTRAINTS ALL IMMEDIATE.
    IF NEW.seq OPERATOR(pg_catalog.=) pg_catalog.currval('tailbox.outbox_seq') THEN
        -- No stamp and no row has come since this one, so the costly note for later rows is not needed.
        stamp := pg_catalog.nextval('tailbox.outbox_seq');
    ELSIF NEW.seq OPERATOR(pg_catalog.>) pg_catalog.concat('0', pg_catalog.current_setting('tailbox.stamp', true))::bigint
    THEN
        stamp := pg_catalog.set_config('tailbox.stamp', pg_catalog.nextval('tailbox.outbox_seq')::pg_catalog.text, true);
    ELSE
        RETURN NULL;
    END IF;
    INSERT INTO tailbox.commits VALUES (
        stamp,
        -- NULL, and so refused, if the producer set txid itself: the relay would never see such a row.
        CASE WHEN NEW.txid OPERATOR(pg_catalog.=) pg_catalog.pg_current_xact_id() THEN NEW.txid END,
        NEW.seq, pg_catalog.pg_current_wal_insert_lsn(), pg_catalog.clock_timestamp());
    RETURN NULL;
END $$;
REVOKE ALL ON FUNCTION tailbox.stamp_commit() FROM PUBLIC;

CREATE CONSTRAINT TRIGGER stamp_commit AFTER INSERT ON tailbox.outbox
    DEFERRABLE INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION tailbox.stamp_commit();

-- Request keys. The reply is JSON text, kept exactly as it was first given.
CREATE TABLE tailbox.requests (
    key         text PRIMARY KEY CHECK (length(key) BETWEEN 1 AND 255),
    fingerprint bytea NOT NULL,
    reply       text,
    created_at  timestamptz NOT NULL DEFAULT now()
);

-- One row: who publishes this outbox, and how far it is known to have come.
CREATE TABLE tailbox.publisher (
    only_row         boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    mode             text CHECK (mode IN ('connector', 'relay')),
    name             text,
    topic_prefix     text,
    published_stamp  bigint NOT NULL DEFAULT 0,  -- every commit up to this one is in Kafka
    pruned_before    timestamptz,

    -- The connector. `pending` is the step that an unfinished register or recover does next.
    pending          text CHECK (pending IN ('slot', 'resend', 'start')),
    config           jsonb,
    operator_owned   boolean NOT NULL DEFAULT false,
    slot_start       pg_lsn,
    resend_stamp     bigint,                     -- the last commit that is older than the slot
    publication_rel  oid,                        -- changes if the table ever leaves the publication
    beat_at          timestamptz,
    beat_stamp       bigint,
    beat_reader      integer,                    -- the process that was reading the slot then
    confirmed_lsn    pg_lsn,
    confirmed_at     timestamptz,                -- when the slot last moved
    confirmed_wal    pg_lsn,                     -- where the WAL was then
    confirm_interval interval,

    -- The relay, and the resending done by register and recover.
    cursor           jsonb,
    lease_holder     text,
    lease_until      timestamptz,
    attempts         bigint NOT NULL DEFAULT 0,
    failures         bigint NOT NULL DEFAULT 0,
    last_error       text,

    -- The slot of the connector that read an adopted table, and the position that it must pass.
    adopted_slot     text,
    adopted_lsn      pg_lsn
);
INSERT INTO tailbox.publisher DEFAULT VALUES;

-- Why the connector can no longer be trusted to deliver every event, or NULL.
CREATE FUNCTION tailbox.gap() RETURNS text LANGUAGE sql
SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT CASE
        WHEN s.slot_name IS NULL THEN 'the slot is missing'
        WHEN s.wal_status = 'lost' OR s.restart_lsn IS NULL OR to_jsonb(s) ->> 'invalidation_reason' IS NOT NULL
            THEN 'the slot is lost'
        WHEN NOT EXISTS (SELECT FROM pg_publication_rel r JOIN pg_publication b ON b.oid = r.prpubid
                         JOIN pg_class c ON c.oid = r.prrelid
                         WHERE r.oid = p.publication_rel AND b.pubname = p.name AND b.pubinsert
                           AND (b.pubviaroot OR c.relkind <> 'p'))
            THEN 'the publication stopped carrying tailbox.outbox'
        -- A slot cannot be dropped while it is being read.
        WHEN s.active_pid = p.beat_reader THEN NULL
        -- A connector that reads also beats, so it cannot have confirmed a commit made well after its last beat.
        WHEN s.confirmed_flush_lsn > (SELECT lsn FROM tailbox.commits
                                      WHERE stamp > p.beat_stamp AND stamped_at > p.beat_at + interval '5 seconds'
                                      ORDER BY stamp LIMIT 1)
            THEN 'the slot was made anew or moved past events that the connector never read'
    END
    FROM tailbox.publisher p
    LEFT JOIN pg_replication_slots s ON s.slot_name = p.name AND s.database = current_database()
    WHERE p.mode = 'connector' AND p.pending IS NULL
$$;

-- The connector calls this when it connects, and then every second. The message gives it something to
-- confirm while the outbox is quiet, and the row lets `health` judge progress from one look.
CREATE FUNCTION tailbox.heartbeat() RETURNS void LANGUAGE plpgsql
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
    SET beat_at = clock_timestamp(), beat_stamp = (SELECT coalesce(max(stamp), 0) FROM tailbox.commits),
        beat_reader = (SELECT active_pid FROM pg_replication_slots WHERE slot_name = p.name)
    WHERE mode = 'connector';
    UPDATE tailbox.publisher p
    SET confirmed_lsn = s.confirmed_flush_lsn, confirmed_at = p.beat_at, confirmed_wal = pg_current_wal_lsn(),
        confirm_interval = p.beat_at - p.confirmed_at
    FROM pg_replication_slots s WHERE s.slot_name = p.name AND s.confirmed_flush_lsn > p.confirmed_lsn;
    -- Outside the transaction, so that its offset lies between transactions and the slot can move right up to it.
    PERFORM pg_logical_emit_message(false, 'tailbox.heartbeat', '');
END $$;
REVOKE ALL ON FUNCTION tailbox.heartbeat() FROM PUBLIC;
END $migration$;
