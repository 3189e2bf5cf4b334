"""Running the functions of effects: plain ones on daemon threads, and awaitables on an event loop."""

import asyncio
import inspect
import queue
import threading
import time
from collections.abc import Awaitable, Callable
from typing import Any

type Callback = Callable[[Any, BaseException | None], None]
type _Job = tuple[Callable[[], Any], float, Callback]


class EffectTimeoutError(Exception):
    """An awaitable was cancelled at its deadline."""


class EffectExecutor:
    """ThreadPoolExecutor is not used, because a call that never returns would keep the process from exiting."""

    def __init__(self, loop: asyncio.AbstractEventLoop | None, *, runs_inline: bool = False) -> None:
        """With `runs_inline`, plain functions run on the thread that submits them."""
        self._runs_inline = runs_inline
        self._loop = loop
        self._owns_loop = loop is None
        self._tasks: set[asyncio.Task[None]] = set()
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._thread_count = 0
        self._idle_thread_count = 0

    def submit(self, function: Callable[[Any], Any], argument: Any, deadline: float, callback: Callback) -> None:
        """Call `function(argument)`, await its result if that is awaitable, then call `callback(result, error)`.

        An awaitable is cancelled at the monotonic time `deadline`. A thread cannot be.
        """
        if inspect.iscoroutinefunction(function):
            self._submit_to_loop(lambda: function(argument), deadline, callback)
            return
        if self._runs_inline:
            self._run_job(lambda: function(argument), deadline, callback)
            return
        with self._lock:
            if self._idle_thread_count:
                self._idle_thread_count -= 1
            else:
                self._thread_count += 1
                threading.Thread(target=self._run_jobs, name="tailbox-effect", daemon=True).start()
        self._jobs.put((lambda: function(argument), deadline, callback))

    def close(self) -> None:
        with self._lock:
            for _ in range(self._thread_count):
                self._jobs.put(None)
            if self._owns_loop and self._loop is not None:
                self._loop.call_soon_threadsafe(self._loop.stop)

    def _run_jobs(self) -> None:
        while job := self._jobs.get():
            self._run_job(*job)

    def _run_job(self, function: Callable[[], Any], deadline: float, callback: Callback) -> None:
        result, error = None, None
        try:
            result = function()
        except BaseException as raised:
            error = raised
        with self._lock:
            self._idle_thread_count += 1  # before the callback, which may submit the next job
        if inspect.isawaitable(result):
            self._submit_to_loop(lambda: result, deadline, callback)
        else:
            callback(result, error)

    def _submit_to_loop(self, function: Callable[[], Awaitable[Any]], deadline: float, callback: Callback) -> None:
        with self._lock:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                threading.Thread(
                    target=self._run_own_loop, args=(self._loop,), name="tailbox-effect-loop", daemon=True
                ).start()
        self._loop.call_soon_threadsafe(self._start_task, function, deadline, callback)

    @staticmethod
    def _run_own_loop(loop: asyncio.AbstractEventLoop) -> None:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.get_loop().run_forever()

    def _start_task(self, function: Callable[[], Awaitable[Any]], deadline: float, callback: Callback) -> None:
        task = asyncio.create_task(self._await_result(function, deadline, callback))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    @staticmethod
    async def _await_result(function: Callable[[], Awaitable[Any]], deadline: float, callback: Callback) -> None:
        timeout = asyncio.timeout(deadline - time.monotonic())
        try:
            async with timeout:
                result = await function()
                while inspect.isawaitable(result):
                    result = await result
        except BaseException as error:
            callback(None, EffectTimeoutError() if timeout.expired() else error)
        else:
            callback(result, None)
