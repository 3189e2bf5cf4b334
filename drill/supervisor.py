"""Restarts dead processes, as an init system would."""

import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from lab.pipeline import Pipeline


@dataclass
class Service:
    kind: str
    command: tuple[str, ...]
    environment: dict[str, str] = field(default_factory=dict)
    restart_interval_seconds: float = 0
    process: subprocess.Popen[bytes] | None = None
    started_at: float = float("-inf")


class Supervisor:
    def __init__(self, pipeline: Pipeline) -> None:
        self.services: list[Service] = []
        self.exits: list[tuple[str, subprocess.Popen[bytes]]] = []
        self._pipeline = pipeline
        self._suspended_kinds: set[str] = set()
        self._lock = threading.Lock()
        self._stop_requested = threading.Event()
        self._thread = threading.Thread(target=self._supervise)
        self._thread.start()

    def close(self) -> None:
        self._stop_requested.set()
        self._thread.join()

    def _supervise(self) -> None:
        while not self._stop_requested.wait(0.5):
            with self._lock:
                for service in self.services:
                    is_due = time.monotonic() >= service.started_at + service.restart_interval_seconds
                    if is_due and service.kind not in self._suspended_kinds:
                        self._start_if_dead(service)

    def _start_if_dead(self, service: Service) -> None:
        if service.process is None or service.process.poll() is not None:
            self.exits += [(service.kind, service.process)] if service.process else []
            service.process = self._pipeline.spawn(*service.command, IN_DRILL="1", **service.environment)
            service.started_at = time.monotonic()

    def get_services(self, kind: str) -> list[Service]:
        return [service for service in self.services if service.kind == kind]

    def get_live_processes(self, kind: str) -> list[subprocess.Popen[bytes]]:
        processes = [service.process for service in self.get_services(kind)]
        return [process for process in processes if process and process.poll() is None]

    def suspend_restarts(self, kind: str) -> list[subprocess.Popen[bytes]]:
        """Stop restarting this kind of process, and return those that are running."""
        with self._lock:
            self._suspended_kinds.add(kind)
            return self.get_live_processes(kind)

    @contextmanager
    def suspend_restarts_temporarily(self, kind: str) -> Iterator[list[subprocess.Popen[bytes]]]:
        try:
            yield self.suspend_restarts(kind)
        finally:
            self._suspended_kinds.discard(kind)

    def stop_processes(self, kind: str) -> None:
        for process in self.suspend_restarts(kind):
            process.terminate()
            process.wait(60)
