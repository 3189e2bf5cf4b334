"""A consumer's options, validated once."""

import random
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any, Literal

import msgspec

from tailbox.codec.debezium import DebeziumFormat
from tailbox.codec.records import AGGREGATE_TYPE, format_topic_name
from tailbox.errors import SetupError

type _ContextManager = AbstractContextManager[Any] | AbstractAsyncContextManager[Any]
type Lifespan = _ContextManager | Callable[[], _ContextManager]

_MAX_CONCURRENCY = 10_000
_NAME = re.compile(r"[A-Za-z0-9._-]{1,100}")
_TOPIC = re.compile(r"[A-Za-z0-9._-]{1,249}")
_MAX_BATCH_SIZE = 100_000
MAX_TIMEOUT_SECONDS = 21_600


def to_names(values: Iterable[str]) -> tuple[str, ...]:
    """A single string stands for a list of one."""
    return (values,) if isinstance(values, str) else tuple(values)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


class ConsumerConfig(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    aggregates: tuple[str, ...] = ()
    topics: tuple[str, ...] = ()
    start: Literal["earliest", "outbox", "latest"] = "earliest"
    ignore: tuple[str, ...] = ()
    unhandled: Literal["ignore", "park"] = "ignore"
    versions: Literal["skip_stale", "in_order"] | None = None
    orm: Literal["django", "sqlalchemy"] | None = None
    django_alias: str = "default"
    max_attempts: int = 10
    retry_seconds: tuple[float, float] = (1.0, 300.0)
    handler_timeout: float = 60.0
    batch_size: int = 10_000
    concurrency: int = 1
    max_connections: int = 32
    lifespan: Lifespan | None = None
    effect_workers: int = 8
    kafka: Mapping[str, Any] = frozendict()
    record_format: DebeziumFormat | None = None

    def __post_init__(self) -> None:
        is_name_valid = isinstance(self.name, str) and _NAME.fullmatch(self.name)
        self._require("name", is_name_valid, "1 to 100 letters, digits, dots, _ or -")
        for parameter, pattern in (("aggregates", AGGREGATE_TYPE), ("topics", _TOPIC)):
            are_valid = all(isinstance(name, str) and pattern.fullmatch(name) for name in getattr(self, parameter))
            self._require(parameter, are_valid, "names that can be part of a Kafka topic's name")
        if not self.aggregates and not self.topics:
            raise SetupError(f"Consumer {self.name!r}: say what it reads, as in aggregates=['order'].")
        self._require("start", self.start in ("earliest", "outbox", "latest"), "'earliest', 'outbox' or 'latest'")
        are_types = all(isinstance(name, str) and name and "*" not in name for name in self.ignore)
        self._require("ignore", are_types, "the exact names of event types")
        self._require("unhandled", self.unhandled in ("ignore", "park"), "'ignore' or 'park'")
        self._require("versions", self.versions in (None, "skip_stale", "in_order"), "'skip_stale', 'in_order' or None")
        self._require("orm", self.orm in (None, "django", "sqlalchemy"), "'django', 'sqlalchemy' or None")
        for parameter in ("max_attempts", "max_connections", "effect_workers"):
            value = getattr(self, parameter)
            self._require(parameter, type(value) is int and value >= 1, "an integer >= 1")
        is_concurrency_valid = type(self.concurrency) is int and 1 <= self.concurrency <= _MAX_CONCURRENCY
        self._require("concurrency", is_concurrency_valid, f"an integer from 1 to {_MAX_CONCURRENCY:,}")
        is_manager = isinstance(self.lifespan, AbstractContextManager | AbstractAsyncContextManager)
        is_lifespan_valid = self.lifespan is None or is_manager or callable(self.lifespan)
        self._require("lifespan", is_lifespan_valid, "a context manager, or a function that returns one")
        is_size_valid = type(self.batch_size) is int and 1 <= self.batch_size <= _MAX_BATCH_SIZE
        self._require("batch_size", is_size_valid, f"an integer from 1 to {_MAX_BATCH_SIZE:,}")
        is_timeout_valid = _is_number(self.handler_timeout) and 0 < self.handler_timeout <= MAX_TIMEOUT_SECONDS
        self._require("handler_timeout", is_timeout_valid, f"above 0 and at most {MAX_TIMEOUT_SECONDS:,} seconds")
        self._require(
            "record_format", isinstance(self.record_format, DebeziumFormat | None), "a DebeziumFormat or None"
        )
        delays = self.retry_seconds
        is_pair = isinstance(delays, tuple | list) and len(delays) == 2 and all(map(_is_number, delays))
        self._require("retry_seconds", is_pair and 0 <= delays[0] <= delays[1] < 1e9, "(first, longest), in seconds")

    def _require(self, parameter: str, is_valid: object, expected: str) -> None:
        if not is_valid:
            value = getattr(self, parameter)
            raise SetupError(f"Consumer {self.name!r}: {parameter} must be {expected}, got {value!r}.")

    def get_topic_names(self, prefix: str) -> list[str]:
        return sorted({*(self.get_topic_name(prefix, name) for name in self.aggregates), *self.topics})

    def get_topic_name(self, prefix: str, aggregate_type: str) -> str:
        foreign_name = self.record_format and self.record_format.format_topic_name(aggregate_type)
        return foreign_name or format_topic_name(prefix, aggregate_type)

    def compute_backoff(self, attempts: int) -> float:
        """Return the seconds until the next try after `attempts` failed ones: exponential, capped and jittered."""
        first, longest = self.retry_seconds
        return float(min(longest, first * 2 ** min(max(attempts - 1, 0), 40)) * random.uniform(0.5, 1))
