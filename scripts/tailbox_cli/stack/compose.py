"""The servers in containers, through docker-compose.yml."""

import os
import subprocess
from pathlib import Path

from tailbox.errors import TailboxError
from tailbox.storage.migrations import get_packaged_file
from tailbox_cli.stack.process import find_error_line
from tailbox_cli.stack.progress import ProgressCallback, ignore_progress
from tailbox_cli.stack.state import State

_PORT_VARIABLES = frozendict(
    postgres="TAILBOX_POSTGRES_PORT", kafka="TAILBOX_BROKER_PORT", connect="TAILBOX_CONNECT_PORT"
)


class ComposeStack:
    def __init__(self, directory: Path, state: State, on_progress: ProgressCallback = ignore_progress) -> None:
        self.directory = directory
        self.state = state
        self.on_progress = on_progress
        self.project_name = f"tailbox-{state.id[:8]}"

    def build_variables(self) -> dict[str, str]:
        ports = {name: str(self.state.ports[s]) for s, name in _PORT_VARIABLES.items() if s in self.state.ports}
        return ports | {
            "TAILBOX_POSTGRES_PASSWORD": self.state.postgres_password,
            "TAILBOX_CONNECTOR_PASSWORD": self.state.connector_password,
        }

    def _run_compose(self, *arguments: str, on_output: ProgressCallback = ignore_progress) -> list[str]:
        """Run a Compose command, and return the lines of its output."""
        file = str(get_packaged_file("docker-compose.yml"))
        command = ["docker", "compose", "--project-name", self.project_name, "--file", file, *arguments]
        environment = os.environ | self.build_variables()
        lines = []
        try:
            with subprocess.Popen(
                command, env=environment, text=True, errors="replace", stdout=subprocess.PIPE, stderr=subprocess.STDOUT
            ) as process:
                for line in process.stdout or ():
                    lines.append(line.strip())
                    on_output(line.strip())
        except OSError as error:
            raise TailboxError(f"Cannot run `docker`: {error.strerror}.") from None
        if process.returncode:
            raise TailboxError(f"`docker compose {arguments[0]}` failed: {find_error_line(lines)}")
        return lines

    def start(self, service: str) -> None:
        if not self.is_running(service):
            self.state.claim_port(service)
            self.state.save(self.directory)
            self._run_compose("up", "--detach", "--no-deps", service, on_output=self.on_progress)

    def is_running(self, service: str) -> bool:
        return service in self._run_compose("ps", "--services", "--status", "running")

    def build_error(self, service: str, problem: str) -> TailboxError:
        # Saved to a file, because a failed first start removes the container.
        lines = self._run_compose("logs", "--no-color", "--no-log-prefix", service)
        log = self.directory / f"{service}.log"
        log.write_text("\n".join(lines), encoding="utf-8")
        return TailboxError(f"{service} {problem}. Its log is {log}, which says: {find_error_line(lines)}")

    def stop(self, *, delete_data: bool) -> None:
        self._run_compose("down", *(["--volumes"] if delete_data else []), on_output=self.on_progress)
