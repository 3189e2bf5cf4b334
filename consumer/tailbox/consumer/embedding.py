"""Running a worker inside a host application, which must never be exited by it."""

import asyncio
import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress

import msgspec

from tailbox.errors import TailboxError

_STOP_CHECK_SECONDS = 0.05


class Host(msgspec.Struct, frozen=True):
    """What an embedded worker uses instead of the process's own facilities."""

    loop: asyncio.AbstractEventLoop
    on_started: Callable[[], None]
    on_hang: Callable[[], None]


def run_embedded(
    run_worker: Callable[[threading.Event, Host], None],
    loop: asyncio.AbstractEventLoop,
    stop_requested: threading.Event,
    on_started: Callable[[], None],
) -> None:
    """The worker gets a thread of its own, so that this one can raise when a handler has that thread stuck."""
    outcome: Future[None] = Future()
    worker_stop_requested = threading.Event()

    def set_exception(error: BaseException) -> None:
        worker_stop_requested.set()
        with suppress(Exception):  # the outcome is set already
            outcome.set_exception(error)

    def report_hang() -> None:
        set_exception(TailboxError("A handler is past its deadline and cannot be interrupted. Restart the process."))

    def run() -> None:
        try:
            run_worker(worker_stop_requested, Host(loop, on_started, report_hang))
            outcome.set_result(None)
        except BaseException as error:
            set_exception(error)

    threading.Thread(target=run, name="tailbox-worker", daemon=True, context=contextvars.copy_context()).start()
    while not wait([outcome], _STOP_CHECK_SECONDS).done:
        if stop_requested.is_set():
            worker_stop_requested.set()
    outcome.result()
