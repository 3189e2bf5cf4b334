import dataclasses
import enum
import json
import random
import subprocess
import sys
from datetime import UTC, datetime
from decimal import Decimal
from uuid import UUID

import msgspec
import psycopg
import pydantic
import pytest
from psycopg.rows import dict_row

import tailbox
from lab.servers import wait_until
from support import fetch_column, fetch_value
from tailbox import testing


@dataclasses.dataclass
class Line:
    price: Decimal


class Order(msgspec.Struct):
    id: UUID
    at: datetime
    lines: list[Line]


class Model(pydantic.BaseModel):
    total: Decimal
    rate: float = 0.0
    site: pydantic.HttpUrl | None = None


class Kind(str, enum.Enum):  # noqa: UP042 - the older spelling, whose str() is not its value
    PLACED = "Placed"


def test_the_event_commits_and_rolls_back_with_the_transaction(pipeline):
    with psycopg.connect(pipeline.url, row_factory=dict_row) as connection:
        tailbox.emit(connection, "order", 1, "Lost", {})
        connection.rollback()
        event_id = tailbox.emit(connection, "order", 1, Kind.PLACED, {}, version=3, schema_version=2)
        assert not testing.emitted(pipeline.outbox)
    event = testing.assert_emitted(pipeline.outbox, "Placed", aggregate_id=1, payload={})
    assert (event.id, event.version, event.schema_version, len(testing.emitted(pipeline.outbox))) == (event_id, 3, 2, 1)
    with pytest.raises(AssertionError, match="found 0"):
        testing.assert_emitted(pipeline.outbox, "Placed", payload={"other": 1})


def test_a_connection_that_would_autocommit_is_refused(pipeline):
    with pytest.raises(tailbox.SetupError, match="on its own"):
        tailbox.emit(pipeline.outbox, "order", 1, "T", {})
    with pytest.raises(tailbox.SetupError, match="Pass a psycopg connection"):
        tailbox.emit(pipeline.url, "order", 1, "T", {})
    assert not testing.emitted(pipeline.outbox)


def test_typed_payloads_round_trip(pipeline):
    order = Order(UUID(int=7), datetime(2027, 1, 1, 1, 2, 3, 4, UTC), [Line(Decimal("0.10"))])
    model = Model(total=Decimal("1.50"), site="https://example.org/")
    with pipeline.outbox.transaction():
        tailbox.emit(pipeline.outbox, "order", order.id, "Struct", order)
        tailbox.emit(pipeline.outbox, "order", order.id, "Model", model)
    consumer, seen = tailbox.Consumer("c", aggregates=["order"]), []

    @consumer.on("Struct")
    def on_struct(event: tailbox.Event[Order], tx):
        seen.append(event.payload)

    @consumer.on_batch("Model")
    def on_models(events: "list[tailbox.Event[Model]]", tx: "NotImportedAtRunTime"):  # noqa: F821, UP037
        seen.extend(event.payload for event in events)

    pipeline.deliver(consumer, *testing.emitted(pipeline.outbox))
    assert seen == [order, model] and str(seen[0].lines[0].price) == "0.10"


def test_a_refused_event_leaves_the_transaction_usable(pipeline):
    with pipeline.outbox.transaction():
        with pytest.raises(tailbox.InvalidEvent):
            tailbox.emit_many(pipeline.outbox, [tailbox.NewEvent("order", 1, "T", p) for p in ({}, {1, 2})])
        tailbox.emit(pipeline.outbox, "order", 1, "T", "x" * 999_998)
    assert fetch_value(pipeline.outbox, "SELECT count(*) FROM tailbox.outbox") == 1


def test_a_payload_that_only_jsonb_makes_too_large_is_refused(pipeline):
    with pytest.raises(tailbox.InvalidEvent, match="1,000,000"), pipeline.outbox.transaction():
        tailbox.emit(pipeline.outbox, "order", 1, "T", [1e300] * 4000)


def generate_json(rng, depth=0):
    text = "".join(rng.choices("a\"'\\%$é😀\n\t{}, \x7f\u2028", k=rng.randrange(6)))
    scalars = [None, True, text, rng.randrange(-(10**25), 10**25), rng.uniform(-1e6, 1e6)]
    if depth > 3 or rng.random() < 0.4:
        return rng.choice(scalars)
    members = [generate_json(rng, depth + 1) for _ in range(rng.randrange(4))]
    return members if rng.random() < 0.5 else {f"{text}{n}": member for n, member in enumerate(members)}


def test_any_json_value_is_stored_unchanged_and_in_order_one_by_one_or_in_bulk(pipeline):
    rng = random.Random(2)
    payloads = [None, *(generate_json(rng) for _ in range(300))]
    with pipeline.outbox.transaction():
        ids = [tailbox.emit(pipeline.outbox, "order", "x", "T", payload) for payload in payloads]
        ids += tailbox.emit_many(
            pipeline.outbox, (tailbox.NewEvent("order", "x", "T", payload) for payload in payloads)
        )
        assert tailbox.emit_many(pipeline.outbox, []) == []
        subtransactions = (
            "SELECT subxact_count FROM pg_stat_get_backend_idset() b, pg_stat_get_backend_subxact(b) WHERE "
            "pg_stat_get_backend_pid(b) = pg_backend_pid()"
        )
        assert fetch_value(pipeline.outbox, subtransactions) == 0
    assert fetch_column(pipeline.outbox, "SELECT id FROM tailbox.outbox ORDER BY seq") == ids
    stored = fetch_column(pipeline.outbox, "SELECT payload::text FROM tailbox.outbox ORDER BY seq")
    assert list(map(json.loads, stored)) == payloads * 2


def test_a_missing_schema_names_the_command_to_run(pipeline):
    with (
        psycopg.connect(pipeline.consumer_url) as connection,
        pytest.raises(tailbox.SetupError, match="tailbox migrate"),
    ):
        tailbox.emit(connection, "order", 1, "T", {})


def test_emitting_loads_neither_kafka_nor_the_cli(pipeline):
    program = (
        "import os, sys, psycopg, tailbox\n"
        "tailbox.emit(psycopg.connect(os.environ['TAILBOX_DATABASE_URL']), 'order', 1, 'T', {})\n"
        "print([m for m in sys.modules if m.startswith(('confluent', 'tailbox_cli', 'tailbox.consumer', 'django'))])"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", program], env=pipeline.build_environment(), text=True) == "[]\n"
    )


def test_a_connection_that_is_dropped_after_an_emit_still_closes(pipeline):
    connection = psycopg.connect(pipeline.url)
    tailbox.emit(connection, "order", 1, "Lost", {})
    backend = connection.info.backend_pid
    with pytest.warns(ResourceWarning):
        del connection
    wait_until(
        lambda: not fetch_value(pipeline.outbox, "SELECT count(*) FROM pg_stat_activity WHERE pid = %s", backend)
    )


def test_emit_leaves_the_settings_of_the_connection_unchanged(pipeline):
    with psycopg.connect(pipeline.url, options="-c DateStyle=SQL,DMY -c search_path=acme") as connection:
        settings_before = set(connection.execute("SHOW ALL"))
        tailbox.emit(connection, "order", 1, "T", {}, deliver_at=datetime(2100, 1, 2, tzinfo=UTC), metadata={"a": "b"})
        assert set(connection.execute("SHOW ALL")) >= settings_before
    query = "SELECT deliver_at FROM tailbox.scheduled_events"
    assert fetch_value(pipeline.outbox, query) == datetime(2100, 1, 2, tzinfo=UTC)
