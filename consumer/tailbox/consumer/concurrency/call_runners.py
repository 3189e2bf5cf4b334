"""Starting detached calls: plain handlers on threads, and async ones as tasks."""

import contextvars
import queue
import threading
from collections.abc import Callable
from contextlib import suppress

from tailbox.clients.watchdog import HandlerTimeout
from tailbox.consumer.concurrency.detached_call import DetachedCall
from tailbox.consumer.event_loop import EventLoop, is_on_event_loop


class CallRunners:
    """ThreadPoolExecutor is not used, because a call that never returns would keep the process from exiting."""

    def __init__(self, event_loop: EventLoop, on_returned: Callable[[DetachedCall], None]) -> None:
        self._event_loop = event_loop
        self._on_returned = on_returned
        self._context = contextvars.copy_context()
        self._calls: queue.SimpleQueue[DetachedCall | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._thread_count = self._idle_thread_count = 0

    def start_calls(self, calls: list[DetachedCall]) -> None:
        if async_calls := [call for call in calls if call.handler.is_async]:
            loop = self._event_loop.get_loop()
            if is_on_event_loop(loop):
                self._create_tasks(async_calls)
            else:
                loop.call_soon_threadsafe(self._create_tasks, async_calls)
        for call in calls:
            if not call.handler.is_async:
                self._start_on_thread(call)

    def _create_tasks(self, calls: list[DetachedCall]) -> None:
        for call in calls:
            self._event_loop.create_task(self._run_task(call), self._context.copy())

    async def _run_task(self, call: DetachedCall) -> None:
        await call.run_on_loop()
        self._on_returned(call)

    def _start_on_thread(self, call: DetachedCall) -> None:
        with self._lock:
            if self._idle_thread_count:
                self._idle_thread_count -= 1
            else:
                self._thread_count += 1
                threading.Thread(target=self._run_thread, name="tailbox-handler", daemon=True).start()
        self._calls.put(call)

    def _run_thread(self) -> None:
        while call := self._calls.get():
            with suppress(HandlerTimeout):  # it may arrive just after the handler has returned
                call.run_on_thread(self._context.copy())
            with self._lock:
                self._idle_thread_count += 1
            self._on_returned(call)

    def close(self) -> None:
        for _ in range(self._thread_count):
            self._calls.put(None)
