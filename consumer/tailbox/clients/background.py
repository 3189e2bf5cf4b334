"""Running a blocking worker inside an asyncio application, on a thread of its own."""

import asyncio
import contextvars
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress

# work(stop_requested, on_started). It returns soon after `stop_requested` is set, and calls `on_started` (any
# number of times) once its setup has been checked.
type Work[T] = Callable[[threading.Event, Callable[[], None]], T]


async def run_in_thread[T](
    work: Work[T], stop_requested: threading.Event, thread_name: str, on_started: Callable[[], None] = lambda: None
) -> T:
    """Return the result of `work`, or raise its exception. When cancelled, stop it and wait until it has ended."""
    result: Future[T] = Future()

    def run_work() -> None:
        try:
            result.set_result(work(stop_requested, on_started))
        except Exception as error:
            result.set_exception(error)
        except BaseException as error:
            # asyncio would let a SystemExit end the host's event loop.
            wrapper = RuntimeError(f"Thread {thread_name} ended with {error!r}")
            wrapper.__cause__ = error
            result.set_exception(wrapper)

    # A daemon, so that a host that exits without cancelling this task is not kept alive.
    threading.Thread(target=run_work, name=thread_name, daemon=True, context=contextvars.copy_context()).start()
    finished = asyncio.wrap_future(result)
    try:
        await asyncio.wait([finished])
    except asyncio.CancelledError:
        stop_requested.set()
        await asyncio.wait([finished])
        finished.result()
        raise
    finally:
        if finished.done():
            stop_requested.clear()
    return finished.result()


@asynccontextmanager
async def run_in_background(
    work: Work[object], stop_requested: threading.Event, thread_name: str
) -> AsyncIterator[None]:
    """Run `work` during the block. The block starts after `on_started`, so a setup error is raised on entry.

    A later exception in `work` cancels the block, and is raised from it.
    """
    loop, has_started = asyncio.get_running_loop(), asyncio.Event()

    def on_started() -> None:
        if not has_started.is_set():
            with suppress(RuntimeError):  # the loop is closed
                loop.call_soon_threadsafe(has_started.set)

    async def run_work() -> None:
        await run_in_thread(work, stop_requested, thread_name, on_started)
        has_started.set()

    try:
        async with asyncio.TaskGroup() as tasks:
            task = tasks.create_task(run_work())
            await has_started.wait()
            yield
            task.cancel()
    except BaseExceptionGroup as group:
        if len(group.exceptions) > 1:
            raise
        error = group.exceptions[0]
        raise error from error.__cause__
