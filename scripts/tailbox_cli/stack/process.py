"""A server process that outlives the command that started it."""

import os
import re
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from tailbox.clients.waiting import poll_until
from tailbox.errors import TailboxError

_STOP_TIMEOUT_SECONDS = 30


class Server:
    def __init__(self, name: str, directory: Path, stop_signal: int = signal.SIGTERM) -> None:
        self.name = name
        self.log = directory / f"{name}.log"
        self._pid_file = directory / f"{name}.pid"
        self._stop_signal = stop_signal

    @property
    def process(self) -> psutil.Process | None:
        """The process that was started here. One that merely inherited its id has another start time."""
        with suppress(OSError, ValueError, psutil.Error):
            pid, started_at = self._pid_file.read_text().split()
            process = psutil.Process(int(pid))
            if abs(process.create_time() - float(started_at)) < 2 and process.status() != psutil.STATUS_ZOMBIE:
                return process
        return None

    def run_once(self, command: Sequence[str | Path], **options: Any) -> None:
        with self.log.open("ab") as log:
            if subprocess.run(command, stdout=log, stderr=log, cwd="/", **options).returncode:
                raise self.build_error("could not be initialised")

    def start(self, command: Sequence[str | Path], environment: Mapping[str, str] = {}, **options: Any) -> None:
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("TAILBOX_", "PG"))}
        with self.log.open("ab") as log:
            self._child = child = psutil.Popen(
                [str(part) for part in command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd="/",
                env={**inherited, **environment},
                start_new_session=True,
                **options,
            )
        self._pid_file.write_text(f"{child.pid} {child.create_time()}")

    def stop(self, signal_number: int | None = None) -> bool:
        """Returns whether it was running."""
        if (process := self.process) is None:
            return False
        with suppress(psutil.NoSuchProcess):
            processes = [process, *process.children(recursive=True)]
            process.send_signal(signal_number or self._stop_signal)
            if not poll_until(lambda: not any(map(_is_alive, processes)), _STOP_TIMEOUT_SECONDS, 0.02):
                for member in filter(_is_alive, processes):
                    member.kill()
            # Reaps it if it is a child. PostgreSQL mistakes a zombie for a running server.
            with suppress(psutil.TimeoutExpired):
                process.wait(3)
        self._pid_file.unlink(missing_ok=True)
        return True

    def build_error(self, problem: str) -> TailboxError:
        lines = self.log.read_text(errors="replace").splitlines()
        return TailboxError(f"{self.name} {problem}. Its log is {self.log}, which says: {find_error_line(lines)}")


def find_error_line(lines: Sequence[str]) -> str:
    """The last line of a log that reports an error, or else its last line."""
    error_lines = [line for line in lines[-200:] if re.search("FATAL|ERROR|[Ee]rror|Caused by", line)]
    return (error_lines or lines or ["nothing"])[-1].strip()[:300]


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
