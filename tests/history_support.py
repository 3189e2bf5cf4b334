"""What the tests of starts, repairs, ignored events and replay share."""

import threading
from contextlib import contextmanager
from unittest import mock

import tailbox
from lab.servers import wait_until
from support import fetch_column, fetch_value, insert_applied_row
from tailbox.consumer import worker
from tailbox.storage.backfill_plans import ReplaySelection
from tailbox_cli.maintenance.audit import audit_outbox
from tailbox_cli.maintenance.recover import recover_consumer
from tailbox_cli.maintenance.replay import open_replay


def make_consumer(*event_types, name="steps", **options):
    consumer = tailbox.Consumer(name, aggregates=["order"], **options)
    consumer.on(*event_types or ["Step"])(insert_applied_row)
    return consumer


def run_until_idle(pipeline, consumer=None, **options):
    # Everything is published before the run, so it need not wait for events in flight.
    with mock.patch.object(worker, "_IDLE_SECONDS", 0.05):
        (consumer or make_consumer(**options)).run(until_idle=True, settings=pipeline.settings)


@contextmanager
def run_in_thread(pipeline, consumer):
    thread = threading.Thread(target=consumer.run, kwargs={"settings": pipeline.settings})
    thread.start()
    try:
        query = "SELECT count(*) FROM tailbox.processes WHERE event_types = %s"
        wait_until(lambda: fetch_value(pipeline.sink, query, sorted(consumer.registry.event_types)), 60)
        yield
    finally:
        consumer.stop()
        thread.join()


def publish(pipeline, *events):
    """Each event is (aggregate, n) or (aggregate, n, type), and has a transaction of its own."""
    event_ids = []
    for aggregate, n, *event_type in events:
        with pipeline.outbox.transaction():
            event_ids.append(tailbox.emit(pipeline.outbox, "order", aggregate, *event_type or ["Step"], {"n": n}))
    pipeline.relay_once()
    return event_ids


def expire_all_records(pipeline):
    pipeline.expire_records({number: high for number, (_, high) in enumerate(pipeline.get_watermarks())})


def recover(pipeline):
    return recover_consumer(pipeline.settings, "steps", actor="test")


def stage_replay(pipeline, **selection):
    with open_replay(pipeline.settings, "steps", ReplaySelection(**selection)) as replay:
        return replay.stage(actor="test")


def count_outcomes(pipeline):
    return dict(+audit_outbox(pipeline.settings).consumers[0].counts)


def fetch_late(pipeline):
    query = (
        "SELECT (convert_from(value, 'UTF8')::json ->> 'n')::int FROM tailbox.parked_events WHERE is_late ORDER BY 1"
    )
    return fetch_column(pipeline.sink, query)


def forget_event(pipeline, event_id, n):
    """Leave the consumer as if Kafka had lost the event without a trace."""
    pipeline.sink.execute("DELETE FROM tailbox.processed_events WHERE event_id = %s", (event_id,))
    pipeline.sink.execute("DELETE FROM applied WHERE n = %s", (n,))
