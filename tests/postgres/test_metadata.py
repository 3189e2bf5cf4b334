import asyncio
from uuid import UUID

import psycopg
import pytest

import tailbox
from support import fetch_value
from tailbox import testing
from tailbox.storage.scheduled_events import release_due_events

INSERT = (
    "INSERT INTO tailbox.outbox (aggregatetype, aggregateid, type, payload, metadata) VALUES ('a', '1', 'T', '1', %s)"
)


def read_metadata(connection):
    return [event.metadata for event in testing.emitted(connection)]


def test_bindings_nest_and_the_argument_overrides_them(pipeline):
    with pipeline.outbox.transaction():
        with tailbox.bind_metadata({"x-request": "1"}, tenant="a"):
            with tailbox.bind_metadata(tenant="b", user="u"):
                tailbox.emit(pipeline.outbox, "order", 1, "T", {}, metadata={"user": "v"})
            tailbox.emit(pipeline.outbox, "order", 1, "T", {})
        tailbox.emit(pipeline.outbox, "order", 1, "T", {}, metadata={})
    expected = [{"x-request": "1", "tenant": "b", "user": "v"}, {"x-request": "1", "tenant": "a"}, {}]
    assert read_metadata(pipeline.outbox) == expected
    assert fetch_value(pipeline.outbox, "SELECT count(metadata) FROM tailbox.outbox") == 2


def test_each_task_has_its_own_binding(pipeline):
    async def emit_for_tenant(tenant, barrier):
        with tailbox.bind_metadata(tenant=tenant):
            await barrier.wait()
            tailbox.emit(pipeline.outbox, "order", tenant, "T", {})

    async def main():
        barrier = asyncio.Barrier(2)
        await asyncio.gather(emit_for_tenant("a", barrier), emit_for_tenant("b", barrier))

    with pipeline.outbox.transaction():
        asyncio.run(main())
    assert {e.aggregate_id: e.metadata["tenant"] for e in testing.emitted(pipeline.outbox)} == {"a": "a", "b": "b"}


def test_metadata_at_the_limit_is_accepted_by_the_table(pipeline):
    metadata = {"a": "é" * 4000, "b": '"\n' + "x" * 170}
    with pipeline.outbox.transaction():
        tailbox.emit(pipeline.outbox, "order", 1, "T", {}, metadata=metadata)
    assert fetch_value(pipeline.outbox, "SELECT octet_length(metadata::text) FROM tailbox.outbox") == 8192


@pytest.mark.parametrize(
    "text",
    ['{"a": 1}', '{"a": ["b"]}', '{"a": null}', '["a"]', "null", f'{{"a": "{"x" * 8184}"}}'],
    ids=lambda t: t[:12],
)
def test_the_table_refuses_invalid_metadata(pipeline, text):
    with pytest.raises(psycopg.errors.CheckViolation, match="metadata must be"):
        pipeline.outbox.execute(INSERT, (text,))


def test_an_old_table_accepts_events_without_metadata_and_names_the_migration_for_others(pipeline):
    for statement in tailbox.schema_sql("outbox")[:2]:
        pipeline.sink.execute(statement.encode())
    with pipeline.sink.transaction():
        tailbox.emit(pipeline.sink, "order", 1, "T", {})
        tailbox.emit_many(pipeline.sink, [tailbox.NewEvent("order", 1, "T", {})] * 2)
    assert fetch_value(pipeline.sink, "SELECT count(*) FROM tailbox.outbox") == 3
    with pytest.raises(tailbox.SetupError, match="tailbox migrate"), pipeline.sink.transaction():
        tailbox.emit(pipeline.sink, "order", 1, "T", {}, metadata={"a": "b"})


def test_a_parked_event_keeps_its_metadata(pipeline):
    consumer, seen = tailbox.Consumer("c", aggregates=["order"]), []

    @consumer.on("T")
    def fail_once(event, tx):
        seen.append(event.metadata)
        if not pipeline.fetch_parked():
            raise ValueError

    with pipeline.outbox.transaction():
        tailbox.emit(pipeline.outbox, "order", 1, "T", {}, metadata={"tenant": "acme"})
    assert pipeline.deliver(consumer, *testing.emitted(pipeline.outbox)).parked == 1
    assert pipeline.deliver(consumer, retry=True).applied == 1
    assert seen[0] == seen[-1] == {"tenant": "acme"}


@pytest.mark.parametrize("get_connection", [lambda tx: tx, lambda tx: tx.session], ids=["tx", "session"])
def test_an_event_emitted_from_a_handler_inherits_metadata_and_names_its_cause(pipeline, get_connection):
    pipeline.sink.execute("".join(tailbox.schema_sql("outbox")).encode())
    consumer = tailbox.Consumer("c", aggregates=["order"], orm="sqlalchemy")

    @consumer.on("Single")
    def emit_follow_up(event, tx):
        tailbox.emit(get_connection(tx), "invoice", event.aggregate_id, "Sent", {}, metadata={"user": "system"})

    @consumer.on_batch("Batch")
    def schedule_follow_ups(events, tx):
        for event in events:
            tailbox.emit(get_connection(tx), "invoice", 1, "Due", {}, caused_by=event, deliver_at=event.created_at)

    with pipeline.outbox.transaction():
        cause_ids = [
            tailbox.emit(pipeline.outbox, "order", tenant, name, {}, metadata={"tenant": tenant, "user": "42"})
            for tenant, name in [("a", "Single"), ("b", "Single"), ("c", "Batch")]
        ]
    assert pipeline.deliver(consumer, *testing.emitted(pipeline.outbox)).applied == 3
    release_due_events(pipeline.sink)
    assert read_metadata(pipeline.sink) == [
        {"tenant": tenant, "user": user, "causation_id": str(cause_id)}
        for tenant, user, cause_id in zip("abc", ["system", "system", "42"], cause_ids, strict=True)
    ]


def test_a_handler_can_cancel_and_inspect_what_it_has_queued(pipeline):
    pipeline.sink.execute("".join(tailbox.schema_sql("outbox")).encode())
    consumer, seen = tailbox.Consumer("c", aggregates=["order"]), []

    @consumer.on("T")
    def handle(event, tx):
        seen.append(tailbox.cancel_event(tx, tailbox.emit(tx, "cart", 1, "Due", {}, deliver_at=event.created_at)))
        event_id = tailbox.once(tx, "key", {}, lambda: tailbox.emit(tx, "cart", 1, "Paid", {}), reply_type=UUID)
        seen.append(testing.assert_emitted(tx, "Paid").id == event_id)

    assert pipeline.deliver(consumer, testing.event("order", 1, "T", {})).errors == []
    assert seen == [True, True]
