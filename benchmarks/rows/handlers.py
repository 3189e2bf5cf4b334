"""Handlers as applications write them, each against the hand-batched consumer doing the same work."""

from benchmarks.backlog import Backlog
from benchmarks.harness import HAND_BATCHED, TAILBOX, Bench, Contender
from benchmarks.rows.consuming import PAIR

EVENT_COUNT = 60_000


def _compare_pair(bench: Bench, title: str, work: str, at_least: float, **backlog_options: object) -> None:
    Backlog(bench, **{"event_count": EVENT_COUNT} | backlog_options).compare_contenders(title, work, PAIR)
    bench.report.compare("tailbox", "hand-batched", at_least=at_least)


def measure_order_lines(bench: Bench) -> None:
    _compare_pair(bench, "an insert, three line rows and an upsert", "order_lines", 2.5, event_count=30_000)


def measure_template(bench: Bench) -> None:
    _compare_pair(bench, "tx.defer with a t-string", "template", 1.8)


def measure_follow_up(bench: Bench) -> None:
    _compare_pair(bench, "an insert and a follow-up event", "follow_up", 1.5, event_count=30_000)


def measure_pydantic(bench: Bench) -> None:
    _compare_pair(bench, "Pydantic payloads", "pydantic", 2)


def measure_in_order(bench: Bench) -> None:
    _compare_pair(bench, 'versions="in_order"', "in_order", 2, has_versions=True)


def measure_metadata(bench: Bench) -> None:
    metadata = '{"tenant": "acme", "correlation_id": "7f3c1c0e9a5b4d62"}'
    _compare_pair(bench, "metadata", "metadata", 2, headers={"metadata": metadata})


def measure_middleware(bench: Bench) -> None:
    _compare_pair(bench, "a middleware", "middleware", 2)


def measure_tracing(bench: Bench) -> None:
    traceparent = "00-5b8aa5a2d2c872e8321cf37308d69df2-051581bf3cb55c13-01"
    _compare_pair(bench, "tracing on", "tracing", 2, event_count=30_000, headers={"traceparent": traceparent})


def _compare_orm(bench: Bench, title: str, orm: str, work: str, event_count: int, at_least: float) -> None:
    contenders = {
        "tailbox": Contender("with_orm", (orm, "tailbox")),
        "hand-batched": Contender("with_orm", (orm, "per_batch")),
        "a transaction per event": Contender("with_orm", (orm, "per_event"), record_limit=1000),
    }
    Backlog(bench, event_count).compare_contenders(title, work, contenders)
    bench.report.compare("tailbox", "hand-batched", at_least=at_least)
    bench.report.compare("tailbox", "a transaction per event")


def measure_sqlalchemy(bench: Bench) -> None:
    _compare_orm(bench, "SQLAlchemy session.add", "sqlalchemy", "insert", 20_000, 1)


def measure_django_create(bench: Bench) -> None:
    _compare_orm(bench, "Django create", "django", "insert", 10_000, 0.95)


def measure_django_update(bench: Bench) -> None:
    _compare_orm(bench, "Django update_or_create", "django", "update_or_create", 4000, 0.95)


def measure_effects(bench: Bench) -> None:
    """The effects' rate is of confirmations. The peer inserts a row and makes no call."""
    backlog = Backlog(bench, 20_000)
    runs = {
        "tailbox": lambda: backlog.drain(TAILBOX, "effect"),
        "a hand-batched insert": lambda: backlog.drain(HAND_BATCHED, "insert"),
    }
    bench.report.alternate("tx.effect, with a provider that answers at once", "calls/s", runs)
    bench.report.compare("tailbox", "a hand-batched insert", at_least=0.25)
