-- Stored starts and gaps, late events, backfills and ignored event types. docs/history.md describes them.
DO $migration$ DECLARE
    schema_owner regrole;
    privilege record;
    new_table text;
BEGIN
PERFORM pg_advisory_xact_lock(hashtext('tailbox'), hashtext('migrate'));
IF EXISTS (SELECT FROM tailbox.migrations WHERE name = '0005_consumer_history') THEN RETURN; END IF;
INSERT INTO tailbox.migrations (name) VALUES ('0005_consumer_history');

ALTER TABLE tailbox.consumers
    ADD has_partial_history boolean NOT NULL DEFAULT false,  -- an aggregate's first versions may never arrive
    ADD event_types         text[] NOT NULL DEFAULT '{}';    -- handled by the process that started last

ALTER TABLE tailbox.subscriptions
    ADD is_start_pending boolean NOT NULL DEFAULT false,  -- the consumer's `start` option has not been applied yet
    ADD gap              text;                            -- why it stopped; `tailbox recover --consumer` clears it

-- A record that was read. If Kafka has another one at that offset, the log was truncated and written again.
ALTER TABLE tailbox.positions ADD last_offset bigint, ADD last_event_id uuid;

-- A late event is in no aggregate's queue, and has a claim with the outcome 'late'. flags: see codec/records.py.
ALTER TABLE tailbox.parked_events ADD is_late boolean NOT NULL DEFAULT false, ADD flags smallint NOT NULL DEFAULT 0;
CREATE INDEX parked_without_id ON tailbox.parked_events (consumer, topic, aggregate)
    WHERE event_id IS NULL AND NOT is_late;
CREATE INDEX parked_late ON tailbox.parked_events (consumer) WHERE is_late;

-- Where a subscription's history begins, for each partition that its topic had then. No rows: with the first event.
CREATE TABLE tailbox.starts (
    consumer       text NOT NULL,
    topic          text NOT NULL,
    partition      integer NOT NULL,
    start_time     timestamptz NOT NULL,  -- no event of the history was committed earlier
    first_event_id uuid,                  -- NULL if the partition had no record at the start
    PRIMARY KEY (consumer, topic, partition)
);

-- Release 0.1.0 stored no start. A consumer began no later than its first claim, and each partition no later than
-- the event that was read last. The lowest ids are the oldest if they are time-ordered, and a random sample if not.
INSERT INTO tailbox.starts (consumer, topic, partition, start_time)
SELECT consumer, s.topic, p.partition,
       least(coalesce(p.last_created_at, 'epoch'), c.pruned_before, coalesce(first_claims.processed_at, 'epoch'))
FROM tailbox.subscriptions s JOIN tailbox.positions p USING (consumer, topic_id) JOIN tailbox.consumers c USING (consumer),
    LATERAL (SELECT min(processed_at) AS processed_at FROM (
        SELECT processed_at FROM tailbox.processed_events e WHERE e.consumer = s.consumer COLLATE "C"
        ORDER BY event_id LIMIT 10000) sample) first_claims;

-- Events that are staged for a consumer, in order. While this row exists, none of its processes applies live records.
CREATE TABLE tailbox.backfills (
    consumer            text PRIMARY KEY,
    id                  uuid NOT NULL,
    kind                text NOT NULL CHECK (kind IN ('start', 'recover', 'replay')),
    description         text NOT NULL,
    started_at          timestamptz NOT NULL DEFAULT now(),
    moved_at            timestamptz NOT NULL DEFAULT now(),  -- when next_index last changed
    record_count        bigint NOT NULL,
    next_index          bigint NOT NULL DEFAULT 0,
    lease_holder        text,
    lease_until         timestamptz,
    crash_count         integer NOT NULL DEFAULT 0,
    isolate_until_index bigint NOT NULL DEFAULT 0
) WITH (fillfactor = 20);

CREATE TABLE tailbox.backfill_pages (
    consumer  text NOT NULL,
    end_index bigint NOT NULL,  -- the index after that of its last record
    records   bytea NOT NULL,   -- MessagePack, compressed with Zstandard
    PRIMARY KEY (consumer, end_index)
);
ALTER TABLE tailbox.backfill_pages ALTER records SET STORAGE EXTERNAL;

-- The event types that arrived without a handler, except those in the consumer's `ignore` option.
CREATE TABLE tailbox.ignored_types (
    consumer      text NOT NULL,
    event_type    text NOT NULL,
    event_count   bigint NOT NULL,
    first_seen_at timestamptz NOT NULL DEFAULT now(),
    first_offsets jsonb,  -- by topic/partition; NULL once a new handler has been given these events
    PRIMARY KEY (consumer, event_type)
) WITH (fillfactor = 20);

schema_owner := (SELECT relowner FROM pg_class WHERE oid = 'tailbox.positions'::regclass);
FOREACH new_table IN ARRAY ARRAY['starts', 'backfills', 'backfill_pages', 'ignored_types'] LOOP
    FOR privilege IN
        SELECT a.privilege_type, a.grantee FROM pg_class c, aclexplode(c.relacl) a
        WHERE c.oid = 'tailbox.positions'::regclass AND a.grantee <> c.relowner
    LOOP
        EXECUTE format('GRANT %s ON tailbox.%I TO %s', privilege.privilege_type, new_table,
                       CASE WHEN privilege.grantee = 0 THEN 'PUBLIC' ELSE privilege.grantee::regrole::text END);
    END LOOP;
    -- The schema's owner must own what is new even if an administrator applies this file.
    EXECUTE format('ALTER TABLE tailbox.%I OWNER TO %s', new_table, schema_owner);
END LOOP;
END $migration$;
