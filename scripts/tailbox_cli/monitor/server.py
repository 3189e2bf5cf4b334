"""`tailbox monitor`: health as Prometheus metrics, and restarts of failed tasks."""

import logging
import threading
import time
from collections.abc import Iterator

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from tailbox.clients import service
from tailbox.errors import TailboxError
from tailbox_cli.connector.rest_client import Connect, Connector
from tailbox_cli.diagnostics.checks.health import check_health
from tailbox_cli.diagnostics.collectors.pipeline import SnapshotCollector
from tailbox_cli.diagnostics.findings import Report
from tailbox_cli.monitor.latency import LatencySampler
from tailbox_cli.monitor.metrics import build_metrics
from tailbox_cli.monitor.restarts import RestartPolicy

log = logging.getLogger("tailbox")

_LATENCY_WINDOW_SECONDS = 300
_CHECK_TIMEOUT_SECONDS = 120


class Monitor(Collector):
    def __init__(self, collector: SnapshotCollector, *, may_restart: bool) -> None:
        self._collector = collector
        self._restart_policy = RestartPolicy() if may_restart else None
        self._sampler = LatencySampler(collector.settings, _LATENCY_WINDOW_SECONDS)
        self._report: Report | None = None
        self._checked_at = time.time()
        self._restart_count = 0

    def run(self, listen: str, interval_seconds: float) -> None:
        # Invalid settings are fatal. Servers that are down are reported.
        _ = self._collector.settings.database, self._collector.brokers

        def is_live() -> bool:
            return time.time() - self._checked_at < 3 * interval_seconds + _CHECK_TIMEOUT_SECONDS

        stop_requested = threading.Event()
        with (
            service.stop_on_signals(stop_requested),
            service.serve_probes(listen, self, is_live=is_live, is_ready=lambda: self._report is not None),
            self._sampler.run_in_background(),
        ):
            while not stop_requested.is_set():
                self._run_check()
                stop_requested.wait(interval_seconds)

    def _run_check(self) -> None:
        previous, report = self._report, check_health(self._collector.collect_pipeline())
        self._report, self._checked_at = report, time.time()
        if previous is None or previous.status != report.status:
            problems = "; ".join(f"{f.consumer or f.stage} {f.check}: {f.found}" for f in report.problems)
            log.log(logging.WARNING if problems else logging.INFO, "Health is %s. %s", report.status, problems)
        connector, policy = report.snapshot.connector, self._restart_policy
        if connector and policy and policy.should_restart(report.snapshot, time.monotonic()):
            self._restart_task(connector)

    def _restart_task(self, connector: Connector) -> None:
        log.warning("Restarting the task: %s", connector.cause or "it is RUNNING, but reads nothing")
        try:
            Connect(self._collector.settings).restart(only_failed=connector.has_failed)
        except TailboxError as error:
            log.warning("%s", error)
        else:
            self._restart_count += 1

    def collect(self) -> Iterator[Metric]:
        if self._report is not None:
            yield from build_metrics(
                self._report,
                checked_at=self._checked_at,
                restart_count=self._restart_count,
                latency_quantiles=self._sampler.get_quantiles(),
            )
