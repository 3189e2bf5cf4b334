-- Circuit breakers, failure details of parked events, the process registry, and standard column names.
DO $migration$ DECLARE
    privilege record;
    parked record;
    type_position integer;
    length_size integer;
BEGIN
PERFORM pg_advisory_xact_lock(hashtext('tailbox'), hashtext('migrate'));
IF EXISTS (SELECT FROM tailbox.migrations WHERE name = '0004_consumer_engine') THEN RETURN; END IF;
INSERT INTO tailbox.migrations (name) VALUES ('0004_consumer_engine');

-- Waits for the batches in flight, so that the table locks below cannot deadlock with one.
PERFORM pg_advisory_xact_lock(hashtext('tailbox'), hashtext('consumer ' || consumer))
FROM tailbox.consumers ORDER BY consumer;

ALTER TABLE tailbox.turns RENAME TO batch_lock;

ALTER TABLE tailbox.consumers RENAME by_version TO orders_by_version;
ALTER TABLE tailbox.consumers RENAME take_turns_until TO serialize_until;
ALTER TABLE tailbox.consumers RENAME seen_at TO heartbeat_at;
ALTER TABLE tailbox.consumers RENAME forgotten_before TO pruned_before;

ALTER TABLE tailbox.positions RENAME attended_at TO heartbeat_at;
ALTER TABLE tailbox.positions RENAME runs TO crash_count;
ALTER TABLE tailbox.positions RENAME careful_until TO isolate_until_offset;
ALTER TABLE tailbox.positions ADD moved_at timestamptz NOT NULL DEFAULT now();  -- when next_offset last changed

-- A consumer of release 0.1.0 writes this column first when it starts, and so stops with the step to take.
ALTER TABLE tailbox.consumers ADD by_version boolean;
CREATE FUNCTION tailbox.refuse_old_consumer() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    RAISE 'this database has a newer tailbox schema than consumer % can use; upgrade its tailbox package', NEW.consumer;
END $$;
CREATE TRIGGER refuse_old_consumer BEFORE INSERT ON tailbox.consumers
    FOR EACH ROW WHEN (NEW.by_version IS NOT NULL) EXECUTE FUNCTION tailbox.refuse_old_consumer();

ALTER TABLE tailbox.blocked_aggregates RENAME early TO has_version_gap;
ALTER TABLE tailbox.blocked_aggregates RENAME runs TO crash_count;
ALTER TABLE tailbox.blocked_aggregates
    ADD circuit    text,                            -- the event type whose circuit delays the retry
    ADD is_untried boolean NOT NULL DEFAULT false;  -- an open circuit parked the first event without a handler call
CREATE INDEX blocked_by_circuit ON tailbox.blocked_aggregates (consumer, circuit) WHERE circuit IS NOT NULL;

-- An aggregate's parked events are applied in the order (queue_version, seq). An event without a version
-- takes the highest queue_version before it, so that it keeps its position in the queue.
ALTER TABLE tailbox.parked_events RENAME version TO queue_version;
ALTER TABLE tailbox.parked_events
    ADD version        bigint,  -- set only where events wait for missing versions
    ADD event_type     text,    -- NULL if the record has none
    ADD error_class    text,    -- NULL unless an exception was raised
    ADD error_location text;    -- the handler's file and line
UPDATE tailbox.parked_events p
SET version = p.queue_version, queue_version = coalesce(p.queue_version, ordered.highest_version, -1),
    error_class = substring(p.error FROM '^([\w.]+)(?::|\n|$)')
FROM (SELECT seq, max(queue_version) OVER (PARTITION BY consumer, topic, aggregate ORDER BY seq) AS highest_version
      FROM tailbox.parked_events) ordered
WHERE ordered.seq = p.seq;
ALTER TABLE tailbox.parked_events ALTER queue_version SET NOT NULL;

-- In the MessagePack headers, the string "type" is followed by bin 8 (0xc4) or bin 16 (0xc5), a length and the value.
FOR parked IN SELECT seq, headers FROM tailbox.parked_events WHERE event_id IS NOT NULL LOOP
    type_position := position('\x92a474797065'::bytea IN parked.headers) + 5;
    length_size := get_byte(parked.headers, type_position) - 195;
    CONTINUE WHEN type_position = 5 OR length_size NOT IN (1, 2);
    parked.headers := substring(parked.headers FROM type_position + length_size + 2 FOR
        get_byte(parked.headers, type_position + length_size)
        + (length_size - 1) * 256 * get_byte(parked.headers, type_position + 1));
    CONTINUE WHEN position('\x00'::bytea IN parked.headers) > 0;
    UPDATE tailbox.parked_events SET event_type = convert_from(parked.headers, 'UTF8') WHERE seq = parked.seq;
END LOOP;

-- One row for each event type whose handler fails for every aggregate.
-- failing: attempts are not counted, and only probes are retried. open: new events are parked without a call, too.
-- closed: a call succeeded, and the delayed aggregates are being released.
CREATE TABLE tailbox.circuits (
    consumer    text NOT NULL,
    event_type  text NOT NULL,
    state       text NOT NULL CHECK (state IN ('failing', 'open', 'closed')),
    opened_at   timestamptz NOT NULL DEFAULT now(),
    probe_at    timestamptz NOT NULL,
    probe_count integer NOT NULL,
    error       text NOT NULL,
    PRIMARY KEY (consumer, event_type)
);

-- The running processes of each consumer. A row whose heartbeat has stopped belongs to a process that died.
CREATE TABLE tailbox.processes (
    consumer     text NOT NULL,
    process_id   text NOT NULL,    -- host, pid and a random suffix
    started_at   timestamptz NOT NULL DEFAULT now(),
    heartbeat_at timestamptz NOT NULL DEFAULT now(),
    event_types  text[] NOT NULL,  -- those that it has a handler for; '*' stands for every type
    partitions   text[] NOT NULL,  -- each as topic/partition
    PRIMARY KEY (consumer, process_id)
) WITH (fillfactor = 20);

FOR privilege IN
    SELECT a.privilege_type, a.grantee FROM pg_class c, aclexplode(c.relacl) a
    WHERE c.oid = 'tailbox.positions'::regclass AND a.grantee <> c.relowner
LOOP
    EXECUTE format('GRANT %s ON tailbox.circuits, tailbox.processes TO %s', privilege.privilege_type,
                   CASE WHEN privilege.grantee = 0 THEN 'PUBLIC' ELSE privilege.grantee::regrole::text END);
END LOOP;
END $migration$;
