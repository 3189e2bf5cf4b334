"""Deadlines for work on one connection: a slow query, a hung link, or Python code that never returns."""

import ctypes
import logging
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Self

import psycopg
from psycopg.pq import TransactionStatus

from tailbox.clients.postgres import Connection

log = logging.getLogger("tailbox")

# A step of 0 or more is a handler call. These are the other two.
INTERNAL_STEP = -1
SHARED_STEP = -2  # the server runs the statements of several handler calls

EXIT_HUNG = 70

_TICK_SECONDS = 0.1
_TARGET_SECONDS = 0.5
_SHARED_STEP_TIMEOUT_SECONDS = 2.0


class HandlerTimeout(BaseException):
    """Not an Exception, so that a handler's `except Exception` does not catch it."""


class Watch:
    """One unit of work. The watchdog reads `step` and writes the other fields."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.step = INTERNAL_STEP
        self.should_finish = False  # the work has run for its target duration
        self.overdue_step: int | None = None
        self.is_link_cut = False
        self.interrupt: Callable[[], object] | None = None  # set while the handler runs as a task, to cancel it


def exit_process() -> None:
    log.critical("A handler is past its deadline and cannot be interrupted; exiting")
    os._exit(EXIT_HUNG)


class Watchdog:
    """Samples from a thread, so that the watched code pays nothing for each step.

    It counts ticks, not time, so that a process that was frozen does not time out the step in which it resumes.
    `on_hang` is called when a handler has ignored two interruptions, `grace_seconds` apart.
    """

    def __init__(
        self, timeout_seconds: float, *, grace_seconds: float = 5.0, on_hang: Callable[[], None] = exit_process
    ) -> None:
        self._timeout_seconds = timeout_seconds
        self._grace_seconds = grace_seconds
        self._on_hang = on_hang
        self._watch: Watch | None = None
        self._lock = threading.Lock()
        self._closed = threading.Event()

    def __enter__(self) -> Self:
        self._owner = threading.current_thread()
        if self._owner is threading.main_thread():
            self._previous_handler = signal.signal(signal.SIGUSR2, self._handle_signal)
        threading.Thread(target=self._monitor_deadlines, name="tailbox-watchdog", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        if self._owner is threading.main_thread():
            signal.signal(signal.SIGUSR2, self._previous_handler)

    @contextmanager
    def watching(self, connection: Connection) -> Iterator[Watch]:
        self._watch = watch = Watch(connection)
        try:
            yield watch
        finally:
            with self._lock:
                self._watch = None

    def _handle_signal(self, *_: object) -> None:
        if (watch := self._watch) and watch.overdue_step == watch.step:
            raise HandlerTimeout

    def _monitor_deadlines(self) -> None:
        last_watch, last_step = None, INTERNAL_STEP
        watch_seconds = step_seconds = 0.0
        escalation_count = 0
        while not self._closed.wait(_TICK_SECONDS):
            if (watch := self._watch) is None:
                continue
            step = watch.step
            watch_seconds = watch_seconds + _TICK_SECONDS if watch is last_watch else 0.0
            if watch is last_watch and step == last_step:
                step_seconds += _TICK_SECONDS
            else:
                last_watch, last_step, step_seconds, escalation_count = watch, step, 0.0, 0
            if watch_seconds >= _TARGET_SECONDS:
                watch.should_finish = True
            timeout_seconds = self._timeout_seconds
            if step == SHARED_STEP:
                timeout_seconds = min(timeout_seconds, _SHARED_STEP_TIMEOUT_SECONDS)
            if step_seconds < timeout_seconds + escalation_count * self._grace_seconds:
                continue
            is_in_query = watch.connection.pgconn.transaction_status == TransactionStatus.ACTIVE
            with self._lock, suppress(psycopg.Error, OSError):
                if self._watch is watch and (is_in_query or step != SHARED_STEP):
                    escalation_count += 1
                    self._escalate(watch, step, escalation_count, is_in_query)

    def _escalate(self, watch: Watch, step: int, escalation_count: int, is_in_query: bool) -> None:
        watch.overdue_step = step
        if escalation_count > 2 and step >= 0:
            self._cut_link(watch)  # so that its locks are released, even if the process stays
            self._on_hang()
        elif is_in_query and escalation_count == 1:
            watch.connection.cancel_safe(timeout=2)
        elif is_in_query or step < 0:
            # The server ignored the cancel request, so the link is at fault.
            watch.is_link_cut = True
            self._cut_link(watch)
        elif (interrupt := watch.interrupt) is not None:
            interrupt()
        elif self._owner is threading.main_thread():
            signal.pthread_kill(self._owner.ident or 0, signal.SIGUSR2)  # unlike the call below, this ends a sleep
        else:
            raise_in_thread(self._owner, HandlerTimeout)

    @staticmethod
    def _cut_link(watch: Watch) -> None:
        with suppress(psycopg.Error, OSError), socket.socket(fileno=os.dup(watch.connection.fileno())) as link:
            link.shutdown(socket.SHUT_RDWR)


def raise_in_thread(thread: threading.Thread, exception_class: type[BaseException]) -> None:
    """The exception is raised when the thread next runs Python code, so a blocking call finishes first."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(exception_class))
