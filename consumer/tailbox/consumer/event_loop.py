"""Running coroutines for the engine, whose connections belong to threads."""

import asyncio
import contextvars
import functools
import inspect
import queue
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import Executor, Future
from contextlib import AbstractAsyncContextManager, contextmanager, suppress
from typing import Any, Protocol, override

from tailbox.clients.watchdog import Watch

# An exception from the watchdog reaches a thread only between two waits.
_WAIT_SECONDS = 0.1


class RunSync(Protocol):
    """Runs a blocking function on the thread that owns the connection."""

    def __call__[T](self, function: Callable[..., T], /, *args: Any) -> Awaitable[T]: ...


type CoroutineFactory[T] = Callable[[RunSync], Awaitable[T]]

# Set while an async handler runs, for code that is reached without its tx.
active_run_sync: contextvars.ContextVar[RunSync] = contextvars.ContextVar("tailbox.active_run_sync")


def is_on_event_loop(loop: asyncio.AbstractEventLoop | None = None) -> bool:
    """Whether this thread is running `loop`, or any loop."""
    try:
        running_loop = asyncio.get_running_loop()
    except RuntimeError:
        return False
    return loop in (None, running_loop)


async def run_inline[T](function: Callable[..., T], /, *args: Any) -> T:
    """The RunSync of a coroutine that is itself run by the connection's thread, with `run_without_loop`."""
    return function(*args)


def run_without_loop(coroutine: Coroutine[Any, Any, None]) -> None:
    """Run a coroutine that never suspends."""
    with suppress(StopIteration):
        coroutine.send(None)
        raise AssertionError("the coroutine suspended")


class ThreadBridge(Executor):
    """An executor whose functions are run by whichever thread calls `serve`."""

    def __init__(self) -> None:
        self._requests: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        self._is_closed = False

    @override
    def submit[T](self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        if self._is_closed:
            raise RuntimeError("this tx belongs to a handler call that has ended")
        future: Future[T] = Future()
        self._requests.put((future, functools.partial(function, *args, **kwargs)))
        return future

    async def run_sync[T](self, function: Callable[..., T], /, *args: Any) -> T:
        return await asyncio.wrap_future(self.submit(contextvars.copy_context().run, function, *args))

    def serve(self) -> None:
        """Run submitted functions until `close` is called."""
        while True:
            try:
                request = self._requests.get(timeout=_WAIT_SECONDS)
            except queue.Empty:
                continue
            if request is None:
                return
            future, function = request
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except BaseException as error:
                    future.set_exception(error)

    def close(self) -> None:
        self._is_closed = True
        self._requests.put(None)


async def run_watched[T](create_coroutine: CoroutineFactory[T], run_sync: RunSync, watch: Watch | None) -> T:
    """Let the watchdog cancel this task, except while it waits for the connection's thread, which is interrupted."""
    if watch is None:
        return await create_coroutine(run_sync)
    task, outer_interrupt = asyncio.current_task(), watch.interrupt
    assert task is not None
    cancel_task = functools.partial(task.get_loop().call_soon_threadsafe, task.cancel)

    async def run_sync_watched[R](function: Callable[..., R], /, *args: Any) -> R:
        watch.interrupt = outer_interrupt
        try:
            return await run_sync(function, *args)
        finally:
            watch.interrupt = cancel_task

    watch.interrupt = cancel_task
    try:
        return await create_coroutine(run_sync_watched)
    finally:
        watch.interrupt = outer_interrupt


class EventLoop:
    """The host application's loop, or else one on a thread of its own, which is started at its first use."""

    def __init__(self, host_loop: asyncio.AbstractEventLoop | None = None) -> None:
        self._loop = host_loop
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()
        self._tasks: set[asyncio.Task[None]] = set()

    def get_loop(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                self._thread = threading.Thread(target=self._run_own_loop, name="tailbox-event-loop", daemon=True)
                self._thread.start()
            return self._loop

    def _run_own_loop(self) -> None:
        with asyncio.Runner(loop_factory=self.get_loop) as runner:
            while True:
                # A task that calls sys.exit stops the loop, and also passes the exception to whatever awaits it.
                with suppress(SystemExit):
                    return runner.get_loop().run_forever()

    def close(self) -> None:
        if self._loop is not None and self._thread is not None:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join(timeout=1)  # a handler may be blocking it

    def create_task(
        self, coroutine: Coroutine[Any, Any, None], context: contextvars.Context | None = None
    ) -> asyncio.Task[None]:
        """Call this on the loop. The coroutine must not raise, since asyncio lets a SystemExit end the loop."""
        task = asyncio.get_running_loop().create_task(coroutine, context=context)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def run_with_bridge[T](self, create_awaitable: Callable[[ThreadBridge], Awaitable[T]]) -> T:
        """Run the awaitable on the loop, and serve its requests on this thread until it has finished."""
        bridge, tasks = ThreadBridge(), []
        outcome: Future[T] = Future()

        async def run_awaitable() -> None:
            try:
                outcome.set_result(await create_awaitable(bridge))
            except BaseException as error:
                outcome.set_exception(error)
            bridge.close()

        loop = self.get_loop()
        loop.call_soon_threadsafe(lambda: tasks.append(self.create_task(run_awaitable())))
        try:
            bridge.serve()
        except BaseException:
            bridge.close()
            loop.call_soon_threadsafe(lambda: tasks[0].cancel())
            raise
        return outcome.result()

    def run_coroutine[T](self, create_coroutine: CoroutineFactory[T], watch: Watch | None = None) -> T:
        return self.run_with_bridge(lambda bridge: run_watched(create_coroutine, bridge.run_sync, watch))

    def call_function(self, function: Callable[..., object], *args: Any, timeout_seconds: float | None = None) -> None:
        """Call a hook that may be plain or async, and wait for it. An async one is cancelled at the timeout."""
        if inspect.isawaitable(result := function(*args)):
            self.run_with_bridge(lambda _: asyncio.wait_for(result, timeout_seconds))

    @contextmanager
    def enter_async_context[T](self, manager: AbstractAsyncContextManager[T]) -> Iterator[T]:
        """One task enters and exits it, as cancel scopes and task groups require."""
        entered: Future[T] = Future()
        exited: Future[None] = Future()
        exit_requested: Future[None] = Future()

        async def hold_context() -> None:
            try:
                async with manager as value:
                    entered.set_result(value)
                    await asyncio.wrap_future(exit_requested)
                exited.set_result(None)
            except BaseException as error:
                (exited if entered.done() else entered).set_exception(error)

        self.get_loop().call_soon_threadsafe(lambda: self.create_task(hold_context()))
        value = entered.result()
        try:
            yield value
        finally:
            if exit_requested.set_running_or_notify_cancel():
                exit_requested.set_result(None)
            exited.result()
