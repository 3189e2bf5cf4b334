"""The calls that one dispatcher has claimed: starting them, enforcing their timeouts, and deciding their outcomes."""

import inspect
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import msgspec

from tailbox.consumer.config import ConsumerConfig
from tailbox.consumer.effect_executor import EffectExecutor, EffectTimeoutError
from tailbox.consumer.handlers import Call, Effect
from tailbox.consumer.tracebacks import describe_error
from tailbox.errors import Later, Reject
from tailbox.storage.effects import STILL_RUNNING_ERROR, TIMEOUT_ERROR, ClaimedCall, Outcome, State

# A lease lasts this much longer than the effect's timeout. A call must start within half of it, or it is released.
LEASE_MARGIN_SECONDS = 10.0
_MAX_START_DELAY_SECONDS = LEASE_MARGIN_SECONDS / 2
_LEASE_RENEWAL_SECONDS = LEASE_MARGIN_SECONDS / 5
_CANCELLATION_GRACE_SECONDS = 0.5
_MAX_OVERDUE_CALLS = 256  # each may hold a thread
_FAST_CALL_SECONDS = 0.25


class _Attempt(msgspec.Struct, eq=False):
    claimed: ClaimedCall
    effect: Effect
    start_by: float
    is_in_doubt: bool
    started_at: float = 0.0
    renew_at: float = 0.0

    @property
    def deadline(self) -> float:
        return self.started_at + self.effect.timeout_seconds

    def build_outcome(
        self, state: State, delay_seconds: float | None = None, error: str | None = None, **fields: Any
    ) -> Outcome:
        return Outcome(self.claimed.seq, self.claimed.lease, state, delay_seconds, error, **fields)

    def build_unsent_outcome(self, delay_seconds: float | None, error: str | None, refunded_attempts: int) -> Outcome:
        """The outcome of an attempt that is known not to have reached the provider."""
        state: State = "sent" if self.is_in_doubt else "pending"
        return self.build_outcome(state, delay_seconds, error, refunded_attempts=refunded_attempts)


class CallQueue:
    """Thread-safe. `on_drained` is called when a call ends and no other is waiting for its worker."""

    def __init__(
        self,
        config: ConsumerConfig,
        effects: Mapping[str, Effect],
        executor: EffectExecutor,
        on_drained: Callable[[], None],
    ) -> None:
        self._config = config
        self._effects = effects
        self._executor = executor
        self._on_drained = on_drained
        self._lock = threading.Lock()
        self._waiting: deque[_Attempt] = deque()
        self._running: set[_Attempt] = set()
        self._overdue: set[_Attempt] = set()  # past their deadline and still running; they occupy no worker
        self._outcomes: dict[tuple[int, str], Outcome] = {}
        self._fast_call_count = 0

    def add_calls(self, calls: Iterable[ClaimedCall], claimed_at: float) -> None:
        """`claimed_at` is a monotonic time from before the leases began."""
        start_by, effects = claimed_at + _MAX_START_DELAY_SECONDS, self._effects
        with self._lock:
            self._waiting += [_Attempt(call, effects[call.name], start_by, call.is_in_doubt) for call in calls]
        self._start_waiting_calls()

    def get_active_seqs(self) -> list[int]:
        with self._lock:
            return [attempt.claimed.seq for attempt in (*self._waiting, *self._running)]

    def take_capacity(self) -> tuple[int, int]:
        """Return how many calls could start now, and how many ended quickly since the last time."""
        with self._lock:
            fast_call_count, self._fast_call_count = self._fast_call_count, 0
            if len(self._overdue) >= _MAX_OVERDUE_CALLS:
                return 0, 0
            return self._config.effect_workers - len(self._running) - len(self._waiting), fast_call_count

    def is_empty(self) -> bool:
        with self._lock:
            return not (self._waiting or self._running or self._outcomes)

    def get_outcomes(self) -> list[Outcome]:
        """Return what is to be stored. Each outcome stays until `remove_outcomes`, in case the database is away."""
        now = time.monotonic()
        with self._lock:
            while self._waiting and self._waiting[0].start_by < now:
                self._release(self._waiting.popleft())
            expired = {attempt for attempt in self._running if attempt.deadline + _CANCELLATION_GRACE_SECONDS < now}
            self._running -= expired
            self._overdue |= expired
            for attempt in self._overdue:
                if attempt.renew_at < now:
                    self._record(self._build_overdue_outcome(attempt, now))
            outcomes = list(self._outcomes.values())
        self._start_waiting_calls()
        return outcomes

    def remove_outcomes(self, stored_outcomes: Iterable[Outcome]) -> None:
        with self._lock:
            for outcome in stored_outcomes:
                if self._outcomes.get((outcome.seq, outcome.lease)) is outcome:
                    del self._outcomes[outcome.seq, outcome.lease]

    def release_waiting_calls(self) -> None:
        with self._lock:
            while self._waiting:
                self._release(self._waiting.popleft())

    def _record(self, outcome: Outcome) -> None:
        self._outcomes[outcome.seq, outcome.lease] = outcome

    def _release(self, attempt: _Attempt) -> None:
        self._record(attempt.build_unsent_outcome(0.0, None, refunded_attempts=1))

    def _get_retry_delay(self, attempt: _Attempt) -> float | None:
        number = attempt.claimed.attempt
        return self._config.compute_backoff(number) if number < self._config.max_attempts else None

    def _build_overdue_outcome(self, attempt: _Attempt, now: float) -> Outcome:
        """Only an idempotent call may be repeated while it runs: `reconcile` cannot know that it will not succeed."""
        attempt.renew_at = math.inf
        if attempt.effect.idempotent:
            return attempt.build_outcome("sent", self._get_retry_delay(attempt), TIMEOUT_ERROR)
        if attempt.effect.reconcile is None:
            return attempt.build_outcome("sent", None, STILL_RUNNING_ERROR, is_running=True)
        attempt.renew_at = now + _LEASE_RENEWAL_SECONDS
        return attempt.build_outcome("sent", LEASE_MARGIN_SECONDS, STILL_RUNNING_ERROR, is_running=True)

    def _start_waiting_calls(self) -> None:
        while attempt := self._take_next_attempt():
            if outcome := self._start_attempt(attempt):
                self._end_attempt(attempt, outcome)

    def _take_next_attempt(self) -> _Attempt | None:
        with self._lock:
            while self._waiting and len(self._running) < self._config.effect_workers:
                attempt = self._waiting.popleft()
                attempt.started_at = time.monotonic()
                if attempt.started_at <= attempt.start_by:
                    self._running.add(attempt)
                    return attempt
                self._release(attempt)
        return None

    def _start_attempt(self, attempt: _Attempt) -> Outcome | None:
        """Submit the attempt's first step, or return its outcome if it has none."""
        claimed, effect = attempt.claimed, attempt.effect
        try:
            payload = effect.decode(claimed.payload.encode())
        except Exception as error:
            return attempt.build_unsent_outcome(
                self._get_retry_delay(attempt), describe_error(error).text, refunded_attempts=0
            )
        call = Call(
            claimed.key, payload, claimed.event_id, claimed.aggregate_type, claimed.aggregate_id, claimed.attempt
        )
        if not attempt.is_in_doubt or (effect.idempotent and claimed.attempt <= self._config.max_attempts):
            self._executor.submit(effect.function, call, attempt.deadline, partial(self._on_called, attempt))
        elif effect.reconcile is not None:
            self._executor.submit(effect.reconcile, call, attempt.deadline, partial(self._on_reconciled, attempt, call))
        else:
            return self._build_unknown_outcome(attempt)
        return None

    @staticmethod
    def _build_unknown_outcome(attempt: _Attempt) -> Outcome:
        return attempt.build_outcome("sent", None, "the outcome of the last attempt is unknown", refunded_attempts=1)

    def _on_reconciled(self, attempt: _Attempt, call: Call, has_happened: Any, error: BaseException | None) -> None:
        if error is not None:
            outcome = self._classify_error(attempt, error)
        elif has_happened is None or inspect.isgenerator(has_happened) or inspect.isasyncgen(has_happened):
            outcome = self._build_unknown_outcome(attempt)
        elif has_happened:
            outcome = attempt.build_outcome("confirmed", refunded_attempts=1)
        else:
            attempt.is_in_doubt = False
            if time.monotonic() < attempt.started_at + _FAST_CALL_SECONDS:
                self._executor.submit(
                    attempt.effect.function, call, attempt.deadline, partial(self._on_called, attempt)
                )
                return
            # A new lease gives the call its whole timeout.
            outcome = attempt.build_unsent_outcome(0.0, None, refunded_attempts=1)
        self._end_attempt(attempt, outcome)
        self._start_waiting_calls()

    def _on_called(self, attempt: _Attempt, result: Any, error: BaseException | None) -> None:
        if inspect.isgenerator(result) or inspect.isasyncgen(result):
            error = Reject("the effect returned a generator, so its body did not run")
        outcome = attempt.build_outcome("confirmed") if error is None else self._classify_error(attempt, error)
        self._end_attempt(attempt, outcome)
        self._start_waiting_calls()

    def _classify_error(self, attempt: _Attempt, error: BaseException) -> Outcome:
        if isinstance(error, Later):
            return attempt.build_unsent_outcome(error.seconds, describe_error(error).text, refunded_attempts=1)
        if isinstance(error, Reject):
            return attempt.build_unsent_outcome(None, describe_error(error).text, refunded_attempts=0)
        # The provider may have acted before the error, so the call stays `sent`.
        can_retry = attempt.effect.idempotent or attempt.effect.reconcile is not None
        error_text = TIMEOUT_ERROR if isinstance(error, EffectTimeoutError) else describe_error(error).text
        return attempt.build_outcome("sent", self._get_retry_delay(attempt) if can_retry else None, error_text)

    def _end_attempt(self, attempt: _Attempt, outcome: Outcome) -> None:
        with self._lock:
            self._running.discard(attempt)
            self._overdue.discard(attempt)
            self._record(outcome)
            self._fast_call_count += time.monotonic() < attempt.started_at + _FAST_CALL_SECONDS
            is_drained = not self._waiting
        if is_drained:
            self._on_drained()
