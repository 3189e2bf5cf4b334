"""A step is a piece of a handler, with the tables that it needs."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from postgres.differential.async_adapter import AsyncTxAdapter

TENANT_ROLE = "differential_tenant"


class HandlerError(Exception):
    """Raised on purpose by a step."""


@dataclass(frozen=True)
class Context:
    """What a step sees. `rng` is seeded by the event, so every run of an event makes the same choices."""

    event: Any
    tx: Any
    orm: str | None
    rng: random.Random
    is_retry: bool
    outbox_type: str
    hook_calls: list[tuple[str, int, str]]

    @property
    def aggregate(self):
        return self.event.aggregate_id

    @property
    def n(self):
        return self.event.payload["n"]

    def choose(self, probability):
        return self.rng.random() < probability

    def fetch_value(self, query, *parameters):
        return self.tx.execute(query, parameters or None).fetchone()[0]

    def defer_any_statement(self, statement):
        """An async handler may defer only a single DML statement, and must execute any other."""
        is_dml = statement.startswith(("SELECT", "INSERT", "UPDATE")) and ";" not in statement
        (self.tx.execute if isinstance(self.tx, AsyncTxAdapter) and not is_dml else self.tx.defer)(statement)

    def record(self, label, value=None):
        self.tx.insert("public.observations", aggregate=self.aggregate, n=self.n, label=label, value=repr(value))

    def build_hook(self, label):
        return lambda: self.hook_calls.append((self.aggregate, self.n, label))


@dataclass(frozen=True)
class Step:
    name: str
    run: Callable[[Context], object]
    setup: tuple[str, ...] = ()
    orm: str | None = None
    # False if the step must be alone in its handler, or the outcome of the plain way would not be defined.
    is_composable: bool = True
    # False if the step leaves state that the rest of an `on_batch` call would rightly see.
    is_stateless: bool = True
    # True if the result depends on the order of different aggregates, which only concurrency=1 keeps.
    is_order_dependent: bool = False


STEPS: dict[str, Step] = {}


def register_step(*setup, name=None, **options):
    def register(function):
        step = Step(name or function.__name__, function, setup, **options)
        STEPS[step.name] = step
        return function

    return register


def define_function(signature, body, returns="void", options=""):
    return f"CREATE FUNCTION public.{signature} RETURNS {returns} LANGUAGE plpgsql {options} AS $$ BEGIN {body}; END $$"
