"""Making recorded calls: after the commit, several at a time, in order per aggregate.

Each round is one transaction, which stores the outcomes of finished calls and marks the next ones as `sent`. A lease
outlasts its effect's timeout, so no process repeats a call that may still be within that timeout.
"""

import asyncio
import logging
import threading
import time
from collections.abc import Iterable
from contextlib import closing
from typing import Self
from uuid import UUID, uuid4

from tailbox.clients import postgres
from tailbox.clients.postgres import Connection
from tailbox.clients.watchdog import Watchdog
from tailbox.consumer.config import ConsumerConfig
from tailbox.consumer.effect_calls import LEASE_MARGIN_SECONDS, CallQueue
from tailbox.consumer.effect_executor import EffectExecutor
from tailbox.consumer.registry import Registry
from tailbox.errors import format_one_line
from tailbox.settings import Database
from tailbox.storage import effects

log = logging.getLogger("tailbox")

_IDLE_INTERVAL_SECONDS = 0.5
_BUSY_INTERVAL_SECONDS = 0.1
_LINGER_SECONDS = 0.0003  # lets calls that end together share a round
_RECONNECT_INTERVAL_SECONDS = 1.0
_MAX_PREFETCH = 1000
_MIN_SCAN_ROWS = 32
_MAX_SCAN_ROWS = 2000


class EffectDispatcher:
    """A context manager that dispatches a consumer's calls from a thread. Set `wake` after recording some.

    Async effects run on `loop`, or else on an event loop of its own. With `event_ids`, it makes only the calls that
    those events recorded. With `runs_inline`, plain effects run one at a time on the dispatching thread.
    """

    def __init__(
        self,
        config: ConsumerConfig,
        registry: Registry,
        database: Database,
        *,
        loop: asyncio.AbstractEventLoop | None = None,
        event_ids: Iterable[UUID] | None = None,
        runs_inline: bool = False,
    ) -> None:
        self.wake = threading.Event()
        self._database = database
        self._scope = effects.Scope(
            config.name,
            {name: effect.timeout_seconds + LEASE_MARGIN_SECONDS for name, effect in registry.effects.items()},
            # A crash leaves a prefetched call in doubt, which must not need an operator.
            [name for name, e in registry.effects.items() if (e.idempotent or e.reconcile) and not runs_inline],
            None if event_ids is None else list(event_ids),
        )
        self._executor = EffectExecutor(loop, runs_inline=runs_inline)
        self._calls = CallQueue(config, registry.effects, self._executor, self.wake.set)
        self._scan_rows = _MIN_SCAN_ROWS
        self._unacknowledged_lease: UUID | None = None
        self._register_at = 0.0
        self._stop_deadline: float | None = None
        self._thread = threading.Thread(target=self._run, name="tailbox-effects", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        """Wait for running calls, up to their timeouts, since abandoning one would leave its outcome unknown."""
        self._stop_deadline = time.monotonic() + max(self._scope.lease_seconds.values(), default=0)
        self.wake.set()
        self._thread.join()
        self._executor.close()

    def is_busy(self, connection: Connection) -> bool:
        """Whether a call is due, or some process is running one within its timeout."""
        return effects.has_runnable_calls(connection, self._scope)

    def run_until_idle(self, connection: Connection) -> list[str]:
        """Dispatch on the calling thread, instead of as a context manager. Returns the errors of failed calls."""
        errors = []
        with closing(self._executor):
            while True:
                self.wake.clear()
                errors += [outcome.error for outcome in self._run_round(connection) if outcome.error]
                if self._calls.is_empty() and not self.is_busy(connection):
                    return errors
                self.wake.wait(_BUSY_INTERVAL_SECONDS)

    def _is_finished(self) -> bool:
        return self._stop_deadline is not None and (self._calls.is_empty() or time.monotonic() > self._stop_deadline)

    def _run(self) -> None:
        with Watchdog(LEASE_MARGIN_SECONDS) as watchdog:
            while not self._is_finished():
                try:
                    with postgres.connect(self._database) as connection:
                        while not self._is_finished():
                            self.wake.clear()
                            with watchdog.watching(connection):
                                self._run_round(connection)
                            if not self._is_finished():
                                self._wait_for_work()
                except Exception as error:
                    log.warning("Cannot dispatch effects; retrying: %s", format_one_line(error))
                    time.sleep(_RECONNECT_INTERVAL_SECONDS)

    def _wait_for_work(self) -> None:
        self.wake.wait(_IDLE_INTERVAL_SECONDS if self._calls.is_empty() else _BUSY_INTERVAL_SECONDS)
        if self._calls.get_active_seqs():
            time.sleep(_LINGER_SECONDS)

    def _run_round(self, connection: Connection) -> list[effects.Outcome]:
        """Store the outcomes so far, start further calls, and return those outcomes."""
        scope = self._scope
        if self._unacknowledged_lease is not None:
            effects.release_first_attempts(connection, scope.consumer, self._unacknowledged_lease)
        if scope.event_ids is None and time.monotonic() > self._register_at:
            effects.register_names(connection, scope.consumer, list(scope.lease_seconds))
            self._register_at = time.monotonic() + effects.REGISTRATION_INTERVAL_SECONDS

        free_worker_count, fast_call_count = self._calls.take_capacity()
        if self._stop_deadline is not None:
            self._calls.release_waiting_calls()
            free_worker_count = fast_call_count = 0
        # In this order, so that a call that ends in between is in both lists rather than in neither.
        active_seqs = self._calls.get_active_seqs()
        outcomes = self._calls.get_outcomes()
        claimed_at = time.monotonic()
        self._unacknowledged_lease = lease = uuid4()
        claimed_calls, deferred_count = effects.store_outcomes_and_claim(
            connection,
            scope,
            outcomes,
            lease=lease,
            claim_limit=max(free_worker_count, 0),
            prefetch_limit=max(free_worker_count + min(2 * fast_call_count, _MAX_PREFETCH), 0),
            scan_rows=self._scan_rows,
            active_seqs=active_seqs,
        )
        self._unacknowledged_lease = None
        self._calls.remove_outcomes(outcomes)
        self._calls.add_calls(claimed_calls, claimed_at)

        # Mostly deferred calls mean a long queue behind a few aggregates, with others' calls beyond it.
        self._scan_rows = _MAX_SCAN_ROWS if deferred_count > len(claimed_calls) else _MIN_SCAN_ROWS
        if deferred_count:
            self.wake.set()
        for outcome in outcomes:
            if outcome.error:
                _log_failure(outcome)
        return outcomes


def _log_failure(outcome: effects.Outcome) -> None:
    has_retry = outcome.delay_seconds is not None and not outcome.is_running
    next_step = f"retrying in {outcome.delay_seconds:.1f} s" if has_retry else "see `tailbox effects list`"
    log.warning("An effect is not confirmed (%s): %s", next_step, (outcome.error or "").partition("\n")[0])
