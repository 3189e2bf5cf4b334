"""tailbox.Relay: the polling publisher, as a process of its own or inside an application."""

import threading
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

from tailbox.clients import background
from tailbox.clients.service import stop_on_signals
from tailbox.errors import SetupError
from tailbox.relay.worker import RelayWorker
from tailbox.settings import BROKERS, DATABASE, Settings


class Relay:
    """Publishes the outbox by polling. Any number may run: one holds the lease, and the others stand by.

    `rate` limits it to that many events a second. The addresses default to the TAILBOX_* settings.
    """

    def __init__(
        self,
        *,
        rate: float | None = None,
        database_url: str | None = None,
        bootstrap_servers: str | None = None,
        settings: Settings | None = None,
    ) -> None:
        if rate is not None and not 1 <= rate < float("inf"):
            raise SetupError(f"rate must be a finite number >= 1, got {rate!r}.")
        self._rate = rate
        self._addresses = {DATABASE: database_url, BROKERS: bootstrap_servers}
        self._settings = settings
        self._stop_requested = threading.Event()

    def _create_worker(self, stop_requested: threading.Event, *, until_idle: bool) -> RelayWorker:
        settings = self._settings or Settings.load(self._addresses)
        return RelayWorker(settings, stop_requested, rate=self._rate, until_idle=until_idle)

    def _make_background_work(self, *, until_idle: bool) -> background.Work[int]:
        def publish(stop_requested: threading.Event, on_started: Callable[[], None]) -> int:
            worker = self._create_worker(stop_requested, until_idle=until_idle)
            worker.run(on_started)
            return worker.published_count

        return publish

    def run(self, *, until_idle: bool = False) -> int:
        """Publish until SIGTERM, SIGINT or `stop()`, or with `until_idle` until the backlog is empty.

        Returns the number of events published. Raises Unreachable if a server is down at the start.
        """
        try:
            worker = self._create_worker(self._stop_requested, until_idle=until_idle)
            worker.require_servers()
            with stop_on_signals(self._stop_requested):
                worker.run()
            return worker.published_count
        finally:
            self._stop_requested.clear()

    async def arun(self, *, until_idle: bool = False) -> int:
        """`run` on a thread, with no signal handlers. It waits for servers that are down, and stops when cancelled."""
        work = self._make_background_work(until_idle=until_idle)
        return await background.run_in_thread(work, self._stop_requested, "tailbox-relay")

    def run_in_background(self) -> AbstractAsyncContextManager[None]:
        """Publish while the `async with` block runs. A fatal error cancels the block, and is raised from it."""
        work = self._make_background_work(until_idle=False)
        return background.run_in_background(work, self._stop_requested, "tailbox-relay")

    def stop(self) -> None:
        """Finish the current page, release the lease and end the run. Callable from any thread."""
        self._stop_requested.set()
