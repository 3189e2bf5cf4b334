"""Records, plans and results for tests that need no server."""

from datetime import UTC, datetime
from uuid import uuid7

import tailbox
from tailbox.codec.records import Record
from tailbox.consumer.batch.failures import classify_error
from tailbox.consumer.batch.plan import StoredState, plan_batch
from tailbox.consumer.batch.result import CallOutcomes, build_result

TOPIC = "outbox.event.order"


def make_record(aggregate, event_type="Step", version=None, schema_version=1, **record_fields):
    event = tailbox.Event(
        uuid7(), "order", str(aggregate), event_type, None, version, schema_version, datetime.now(UTC)
    )
    return Record(TOPIC, str(aggregate).encode(), b"{}", None, event=event, **record_fields)


def get_aggregate(aggregate):
    return TOPIC, str(aggregate).encode()


def make_consumer(**options):
    """Handles Step one event at a time, and BatchA and BatchB in batches."""
    consumer = tailbox.Consumer("c", aggregates=["order"], **options)
    consumer.on("Step")(lambda event, tx: None)
    consumer.on_batch("BatchA")(lambda events, tx: None)
    consumer.on_batch("BatchB")(lambda events, tx: None)
    return consumer


def make_plan(records, consumer=None, known_failures=frozendict(), **stored):
    consumer = consumer or make_consumer()
    return plan_batch(records, known_failures, StoredState(**stored), consumer.config, consumer.registry)


def make_result(records, errors=frozendict(), call_seconds=0.0, **stored):
    """The result of a batch in which the calls for `errors`, a mapping by index, failed and all others succeeded."""
    plan = make_plan(records, **stored)
    failures = {index: classify_error(error, call_seconds) for index, error in errors.items()}
    succeeded = [index for index in plan.runnable if index not in errors]
    return build_result(plan, CallOutcomes(succeeded, failures))
