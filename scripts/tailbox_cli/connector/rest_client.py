"""Kafka Connect's REST API."""

import re
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

import msgspec
import requests
import tenacity

from tailbox.errors import SetupError, TailboxError, Unreachable, format_one_line
from tailbox.settings import CONNECT, Settings

CONNECTOR_CLASS = "io.debezium.connector.postgresql.PostgresConnector"
# The release that added `initial_state`. Stopping a connector and deleting its offsets are older.
MIN_CONNECT_VERSION = (3, 7)
_SECRET_KEY = re.compile(r"password|secret|jaas|token|credential|\.key$|user\.info", re.IGNORECASE)
_REFERENCE = re.compile(r"\$\{[^:{}]+:[^{}]+\}")


class _RebalancingError(Unreachable):
    """Connect asks for the request to be repeated."""


class Connector(msgspec.Struct):
    state: str
    task_state: str | None
    cause: str | None
    config: dict[str, str]  # with secrets masked
    offset_lsn: int | None

    @property
    def has_failed(self) -> bool:
        return "FAILED" in (self.state, self.task_state)


def is_secret_reference(value: str) -> bool:
    return bool(_REFERENCE.fullmatch(value))


def mask_secrets(config: dict[str, str]) -> dict[str, str]:
    return {k: "****" if _SECRET_KEY.search(k) and not is_secret_reference(v) else v for k, v in config.items()}


def extract_root_cause(trace: str) -> str:
    """The innermost exception of a Java stack trace, on one line."""
    causes = re.findall(r"^Caused by: (.*)", trace, re.MULTILINE) or trace.strip().splitlines() or ["unknown"]
    return format_one_line(re.sub(r"^(?:[\w$]+\.)+(\w+(?:Exception|Error))", r"\1", causes[-1]))[:500]


def parse_kafka_version(text: str) -> tuple[int, int] | None:
    """The Apache Kafka release of a worker's version string. Confluent Platform 7.x is Kafka 3.x, and 8.x is 4.x."""
    if not (match := re.match(r"(\d+)\.(\d+)", text)):
        return None
    return int(match[1]) - (4 if text.endswith(("-ccs", "-ce")) else 0), int(match[2])


class Connect:
    """A client for one connector: `name`, or by default the one that TAILBOX_NAME names."""

    def __init__(self, settings: Settings, *, name: str | None = None, timeout_seconds: float = 30.0) -> None:
        text = settings.require(CONNECT)
        try:
            url = urlsplit(text if "://" in text else f"http://{text}")
            is_valid = url.scheme in ("http", "https") and url.hostname and url.port != 0 and "@" not in url.path
        except ValueError:
            is_valid = False
        if not is_valid:
            raise SetupError(f"{CONNECT} is not an address. Write http://HOST:PORT or https://USER:PASSWORD@HOST:PORT.")
        self.address = f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path.rstrip('/')}"
        self._name = name or settings.name
        self._path = f"/connectors/{quote(self._name, safe='')}"
        self._timeout_seconds = timeout_seconds
        self._session = requests.Session()
        self._session.trust_env = url.hostname not in ("127.0.0.1", "localhost")  # no proxy for the local stack
        if url.username:
            self._session.auth = (unquote(url.username), unquote(url.password or ""))
        self._verify: str | bool = settings.values.get("TAILBOX_CONNECT_CA_FILE", True)
        if isinstance(self._verify, str) and not Path(self._verify).exists():
            raise SetupError(f"TAILBOX_CONNECT_CA_FILE names {self._verify}, which does not exist.")

    def _request(self, method: str, path: str, body: object) -> Any:
        try:
            response = self._session.request(
                method, self.address + path, json=body, timeout=(3, self._timeout_seconds), verify=self._verify
            )
        except requests.exceptions.SSLError:
            raise Unreachable(
                f"Kafka Connect at {self.address} failed the TLS handshake. Check the scheme in {CONNECT}, "
                "and point TAILBOX_CONNECT_CA_FILE at the certificate of its issuer."
            ) from None
        except requests.RequestException:
            raise Unreachable(
                f"Kafka Connect does not answer at {self.address}. Check {CONNECT}, and that it is up."
            ) from None
        if response.status_code in (401, 403):
            raise SetupError(f"Kafka Connect at {self.address} refuses the login. Put USER:PASSWORD@ in {CONNECT}.")
        try:
            content = response.json() if response.content else None
        except ValueError:
            raise Unreachable(
                f"{self.address} answers {response.status_code}, but not as Kafka Connect does. Check {CONNECT}."
            ) from None
        if response.status_code == 404 or (response.status_code, method) == (405, "GET"):
            return None
        if not response.ok:
            message = format_one_line(content.get("message", content) if isinstance(content, dict) else content)
            error_class = (
                _RebalancingError if response.status_code == 409 or response.status_code >= 500 else TailboxError
            )
            raise error_class(f"Kafka Connect answers {response.status_code}: {message}")
        return content

    def _call(self, method: str, path: str, body: object = None) -> Any:
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_RebalancingError),
            stop=tenacity.stop_after_delay(self._timeout_seconds),
            wait=tenacity.wait_fixed(0.2),
            reraise=True,
        )
        return retrying(self._request, method, path, body)

    def require_healthy(self) -> None:
        if self._request("GET", "/health", None) is None:
            raise Unreachable(f"Kafka Connect at {self.address} is still starting.")

    def require_supported_version(self) -> None:
        text = (self._call("GET", "/") or {}).get("version", "")
        if (version := parse_kafka_version(text)) and version < MIN_CONNECT_VERSION:
            raise SetupError(
                f"Kafka Connect at {self.address} is version {text}. tailbox needs 3.7 or later (Confluent Platform "
                "7.7) to create a stopped connector and reset its offsets. Upgrade it, or use `tailbox relay`."
            )

    def get_debezium_version(self) -> str | None:
        plugins = self._call("GET", "/connector-plugins") or []
        return max((p.get("version", "") for p in plugins if p["class"] == CONNECTOR_CLASS), default=None)

    def read_all_configs(self) -> dict[str, dict[str, str]]:
        """Every connector's config by name, with secrets unmasked."""
        connectors = self._call("GET", "/connectors?expand=info") or {}
        return {name: connector["info"]["config"] for name, connector in connectors.items()}

    def read_connector(self) -> Connector | None:
        # An operator's resources cannot have _ in their names, so `--render` writes - for it.
        for path in dict.fromkeys((self._path, self._path.replace("_", "-"))):
            if (config := self._call("GET", f"{path}/config")) is not None:
                self._path = path
                break
        else:
            return None
        status = self._call("GET", f"{self._path}/status") or {"connector": {"state": "UNASSIGNED"}, "tasks": []}
        task = status["tasks"][0] if status["tasks"] else {}
        trace = task.get("trace") or status["connector"].get("trace")
        offsets = (self._call("GET", f"{self._path}/offsets") or {}).get("offsets", [])
        lsns = [
            lsn
            for entry in offsets
            if entry["partition"].get("server") == config.get("topic.prefix")
            for name, lsn in (entry["offset"] or {}).items()
            if name in ("lsn", "lsn_proc", "lsn_commit")
        ]
        config.pop("name", None)
        cause = extract_root_cause(trace) if trace else None
        state = status["connector"]["state"]
        return Connector(state, task.get("state"), cause, mask_secrets(config), max(lsns, default=None))

    def validate_config(self, config: dict[str, str]) -> dict[str, str]:
        """Return the error of each invalid key."""
        path = f"/connector-plugins/{CONNECTOR_CLASS}/config/validate"
        entries = self._call("PUT", path, {**config, "name": self._name})["configs"]
        values = [entry["value"] for entry in entries if entry["value"]]
        return {value["name"]: format_one_line("; ".join(value["errors"])) for value in values if value["errors"]}

    def create_stopped(self, config: dict[str, str]) -> None:
        self._call("POST", "/connectors", {"name": self._name, "config": config, "initial_state": "STOPPED"})

    def put_config(self, config: dict[str, str]) -> None:
        self._call("PUT", f"{self._path}/config", config)

    def stop(self) -> None:
        self._call("PUT", f"{self._path}/stop")

    def resume(self) -> None:
        self._call("PUT", f"{self._path}/resume")

    def restart(self, *, only_failed: bool = False) -> None:
        self._call("POST", f"{self._path}/restart?includeTasks=true&onlyFailed={str(only_failed).lower()}")

    def delete_offsets(self) -> None:
        self._call("DELETE", f"{self._path}/offsets")

    def delete(self) -> None:
        self._call("DELETE", self._path)
