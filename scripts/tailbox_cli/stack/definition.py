"""Versions and server settings, read from the Compose file so that both stacks share one definition."""

import functools
import io
from typing import Any

import yaml
from dotenv import dotenv_values

from tailbox.storage.migrations import get_packaged_file

# Not `tailbox`: a role's unqualified tables go into the schema of its own name.
SUPERUSER = "postgres"
CONNECTOR_ROLE = "tailbox_connector"
OUTBOX_DATABASE = "tailbox"
CONSUMER_DATABASE = "tailbox_consumer"


@functools.cache
def _read_compose_file() -> dict[str, Any]:
    return dict(yaml.safe_load(get_packaged_file("docker-compose.yml").read_text(encoding="utf-8")))


def get_version(service: str) -> str:
    return str(_read_compose_file()["services"][service]["image"]).rpartition(":")[2]


def _convert_to_properties(variables: dict[str, Any], prefix: str) -> dict[str, str]:
    return {name.removeprefix(prefix).lower().replace("_", "."): str(value) for name, value in variables.items()}


def read_postgres_conf() -> str:
    return str(_read_compose_file()["configs"]["postgres"]["content"])


def read_broker_properties() -> dict[str, str]:
    return _convert_to_properties(_read_compose_file()["services"]["kafka"]["environment"], "KAFKA_")


def read_worker_properties() -> dict[str, str]:
    text = get_packaged_file("connect-config/worker.env").read_text(encoding="utf-8")
    local_variables = _read_compose_file()["services"]["connect"]["environment"]
    variables = dict(dotenv_values(stream=io.StringIO(text)))
    variables |= {name: value for name, value in local_variables.items() if name.startswith("CONNECT_")}
    return _convert_to_properties(variables, "CONNECT_")
