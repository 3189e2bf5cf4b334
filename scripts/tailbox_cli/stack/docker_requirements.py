"""Whether this machine's Docker can run docker-compose.yml."""

import re
import shutil
import subprocess
from urllib.parse import urlsplit

_MIN_COMPOSE_VERSION = (2, 23, 1)  # for `content` in `configs`
_MIN_ENGINE_VERSION = (25,)  # for `start_interval` in a health check
_TIMEOUT_SECONDS = 10


def _query_docker(*arguments: str) -> str | None:
    """The command's output, or None if it failed or timed out."""
    try:
        command = ["docker", *arguments]
        return subprocess.run(command, capture_output=True, text=True, timeout=_TIMEOUT_SECONDS, check=True).stdout
    except OSError, subprocess.SubprocessError:
        return None


def _parse_version(text: str) -> tuple[int, ...]:
    match = re.search(r"\d+(\.\d+)+", text)
    return tuple(map(int, match[0].split("."))) if match else ()


def _format_version(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version)) or "of an unknown version"


def find_docker_problem() -> str | None:
    """Why the Compose stack cannot run here, or None if it can."""
    if not shutil.which("docker"):
        return "there is no `docker` on PATH"

    compose_output = _query_docker("compose", "version")
    if compose_output is None:
        return "`docker compose version` fails, so the Compose plugin is missing"
    if "podman" in compose_output.lower():
        return "`docker compose` is podman-compose, and Docker Compose is required"
    # Some distributions' builds report the version "dev".
    if (version := _parse_version(compose_output)) and version < _MIN_COMPOSE_VERSION:
        return (
            f"Compose is {_format_version(version)}, and {_format_version(_MIN_COMPOSE_VERSION)} or later is required"
        )

    # The current context reflects DOCKER_HOST too.
    endpoint = urlsplit((_query_docker("context", "inspect", "--format", "{{.Endpoints.docker.Host}}") or "").strip())
    if endpoint.scheme in ("tcp", "ssh") and endpoint.hostname not in ("localhost", "127.0.0.1", "::1"):
        return f"the Docker engine is on {endpoint.hostname}, where ports published on loopback cannot be reached"

    engine_output = _query_docker("version", "--format", "{{.Server.Os}} {{.Server.Version}}")
    if engine_output is None:
        return "the Docker engine does not answer"
    if not engine_output.startswith("linux "):
        return "the Docker engine does not run Linux containers"
    if (version := _parse_version(engine_output)) < _MIN_ENGINE_VERSION:
        minimum = _format_version(_MIN_ENGINE_VERSION)
        return f"the engine is {_format_version(version)}, and Docker Engine {minimum} or later is required"
    return None
