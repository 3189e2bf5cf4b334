"""The hand-batched transaction that the batching peers share: one claim, one executemany per table, one commit."""

import contextvars
import functools
import uuid

import msgspec

from benchmarks.contenders import common
from benchmarks.contenders.common import INSERT, READ, UPSERT, WORK, WRITE, decode_order

_FOLLOW_UP = "INSERT INTO tailbox.outbox (id, aggregatetype, aggregateid, type, payload) VALUES (%s, %s, %s, %s, %s)"
_STORE_VERSIONS = (
    "INSERT INTO versions SELECT * FROM unnest(%s::text[], %s::bigint[]) "
    "ON CONFLICT (aggregate) DO UPDATE SET version = excluded.version"
)
_decode_metadata = msgspec.json.Decoder(dict[str, str]).decode
_current_key = contextvars.ContextVar("key")
_get_pydantic_order = functools.cache(common.define_pydantic_order)
_get_tracer = functools.cache(common.start_tracing)


def apply_order(cursor, key, order):
    if WORK == "insert":
        cursor.execute(INSERT, (order.n, key, order.amount))
    elif WORK == "upsert":
        cursor.execute(UPSERT, (key, order.amount))
    else:
        row = cursor.execute(READ, (key,)).fetchone()
        cursor.execute(WRITE, (key, order.amount + (row[0] if row else 0)))


def _build_row(key, value):
    order = decode_order(value)
    return order.n, key, order.amount


def _build_row_in_context(key, value):
    token = _current_key.set(key)
    try:
        return _build_row(key, value)
    finally:
        _current_key.reset(token)


def _build_traced_rows(records):
    from opentelemetry.trace import SpanKind
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    tracer, propagator = _get_tracer(), TraceContextTextMapPropagator()
    for headers, key, value in records:
        parent = propagator.extract({"traceparent": headers[common.TRACEPARENT_INDEX][1].decode()})
        attributes = {"messaging.message.id": headers[common.ID_INDEX][1].decode()}
        with tracer.start_as_current_span("process Ordered", parent, SpanKind.CONSUMER, attributes):
            row = _build_row(key, value)
        yield row


def _check_versions(cursor, records):
    keys = list({key for _, key, _ in records})
    versions = dict(cursor.execute("SELECT * FROM versions WHERE aggregate = ANY (%s)", (keys,)).fetchall())
    for headers, key, _ in records:
        versions[key] = versions.get(key, 0) + 1
        if int(headers[common.VERSION_INDEX][1]) != versions[key]:
            raise RuntimeError(f"version {versions[key]} of {key} is missing")
    cursor.execute(_STORE_VERSIONS, (list(versions), list(versions.values())))


def _build_rows(records):
    """Each event as (n, aggregate, amount)."""
    if WORK == "pydantic":
        decode = _get_pydantic_order().model_validate_json
        return [(order.n, key, order.amount) for _, key, value in records for order in [decode(value)]]
    if WORK == "metadata":
        index = common.METADATA_INDEX
        return [
            _build_row(key, value) for headers, key, value in records if _decode_metadata(headers[index][1])["tenant"]
        ]
    if WORK == "middleware":
        return [_build_row_in_context(key, value) for _, key, value in records]
    if WORK == "tracing":
        return list(_build_traced_rows(records))
    return [(order.n, key, order.amount) for _, key, value in records for order in [decode_order(value)]]


def apply_batch(connection, records):
    with connection.transaction(), connection.cursor() as cursor:
        records = common.claim_records(cursor, records)
        if WORK == "read_write":
            for _, key, value in records:
                apply_order(cursor, key, decode_order(value))
            return
        if WORK == "in_order":
            _check_versions(cursor, records)
        rows = _build_rows(records)
        if WORK != "upsert":
            cursor.executemany(INSERT, rows)
        if WORK in ("upsert", "order_lines"):
            cursor.executemany(UPSERT, [(key, amount) for _, key, amount in rows])
        if WORK == "order_lines":
            lines = [(n, *line) for n, _, amount in rows for line in common.split_amount(amount)]
            cursor.executemany("INSERT INTO order_lines VALUES (%s, %s, %s)", lines)
        if WORK == "follow_up":
            events = [(key, msgspec.json.encode({"amount": amount}).decode()) for _, key, amount in rows]
            cursor.executemany(_FOLLOW_UP, [(uuid.uuid7(), "invoice", key, "Due", payload) for key, payload in events])
