"""Running operations off the request, so that a page answers in time even if a query is slow or a server is down."""

import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import msgspec
import psycopg

from tailbox.errors import TailboxError, format_one_line
from tailbox.settings import Settings
from tailbox_cli.diagnostics.checks.health import check_health
from tailbox_cli.diagnostics.collectors.pipeline import SnapshotCollector
from tailbox_cli.diagnostics.findings import Report
from tailbox_cli.diagnostics.history import MetricHistory
from tailbox_cli.monitor.latency import LatencySampler

PAGE_TIMEOUT_SECONDS = 0.8
SAMPLE_INTERVAL_SECONDS = 2.0
_LATE_RESULT_TTL_SECONDS = 10.0
_WORKER_COUNT = 8
_HISTORY_LENGTH = 150
_LATENCY_WINDOW_SECONDS = 30
_IDLE_TIMEOUT_SECONDS = 300


class Section[T](msgspec.Struct):
    """Part of a page. With neither a value nor errors it is still loading, and the page asks again."""

    value: T | None = None
    errors: list[str] = []
    is_loading: bool = False


class _Load(msgspec.Struct):
    future: Future[Section[Any]]
    expires_at: float = float("inf")


def _run_operation[T](operation: Callable[[Callable[[str], None]], T]) -> Section[T]:
    section = Section[T]()
    try:
        section.value = operation(section.errors.append)
    except (TailboxError, psycopg.Error) as error:
        # Once a database is known to be down, any other error may only be its consequence.
        section.errors = section.errors or [format_one_line(error)]
    return section


class SectionLoader:
    """An operation that misses its page's deadline keeps running, and its result is kept for the next request."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(_WORKER_COUNT, thread_name_prefix="tailbox-console")
        self._late_loads: dict[Hashable, _Load] = {}
        self._lock = threading.Lock()

    def load[T](self, key: Hashable, operation: Callable[[Callable[[str], None]], T], deadline: float) -> Section[T]:
        """`operation` gets a callback for errors that leave it a partial result. `deadline` is a monotonic time."""
        with self._lock:
            now = time.monotonic()
            self._late_loads = {other: load for other, load in self._late_loads.items() if load.expires_at > now}
            load = self._late_loads.get(key) or _Load(self._pool.submit(_run_operation, operation))
        if wait([load.future], max(0, deadline - now)).done:
            return load.future.result()
        with self._lock:
            self._late_loads[key] = load
        load.future.add_done_callback(
            lambda _: setattr(load, "expires_at", time.monotonic() + _LATE_RESULT_TTL_SECONDS)
        )
        return Section(is_loading=True)

    def discard_results(self) -> None:
        """Call it after a change, so that no page shows the state before it."""
        with self._lock:
            self._late_loads = {}


class HealthSampler:
    """Checks health at intervals while pages are requested. It starts itself, as a mounted app gets no lifespan."""

    def __init__(self, settings: Settings) -> None:
        self.collector = SnapshotCollector(settings)
        self.history = MetricHistory(_HISTORY_LENGTH)
        self.report: Report | None = None
        self.checked_at = 0.0
        self._has_report = threading.Event()
        self._stop_requested = threading.Event()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._requested_at = 0.0

    def keep_running(self) -> None:
        with self._lock:
            self._requested_at = time.monotonic()
            if self._thread is None or not self._thread.is_alive():
                self._thread = threading.Thread(target=self._run, name="tailbox-health", daemon=True)
                self._thread.start()

    def wait_for_report(self, deadline: float) -> Report | None:
        self.keep_running()
        self._has_report.wait(max(0, deadline - time.monotonic()))
        return self.report

    def stop(self) -> None:
        self._stop_requested.set()
        if self._thread:
            self._thread.join()

    def _run(self) -> None:
        latency = LatencySampler(self.collector.settings, _LATENCY_WINDOW_SECONDS)
        with latency.run_in_background():
            try:
                while time.monotonic() - self._requested_at < _IDLE_TIMEOUT_SECONDS:
                    report = check_health(self.collector.collect_pipeline())
                    self.history.add_snapshot(report.snapshot, time.monotonic(), latency.get_quantiles().get("0.5"))
                    self.report, self.checked_at = report, time.time()
                    self._has_report.set()
                    if self._stop_requested.wait(SAMPLE_INTERVAL_SECONDS):
                        return
            finally:
                # An old report must not pass as current.
                self._has_report.clear()
                self.report, self.history = None, MetricHistory(_HISTORY_LENGTH)
