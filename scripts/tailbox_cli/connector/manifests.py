"""The connector's config in the forms that other deployers take. Rendering connects to nothing."""

import json
import re
from collections.abc import Mapping

import yaml

from tailbox.settings import Settings
from tailbox_cli.connector.config import build_config, read_template

_OVERRIDE_PREFIX = "producer.override."
_AWS_REGION = re.compile(r"\.([a-z]{2}(?:-[a-z]+)+-\d)\.(?:rds\.)?amazonaws\.com")
# Strimzi configures this provider on every worker, and it needs no RBAC rule.
_STRIMZI_PASSWORD = "${strimzienv:TAILBOX_CONNECTOR_PASSWORD}"
_MSK_PASSWORD = "${secretsmanager:tailbox-connector:password}"
# MSK Connect rejects a worker configuration with this key. Connect's default is the 1 that tailbox needs.
_MSK_REJECTED_KEY = "producer.override.max.in.flight.requests.per.connection"

_STRIMZI_PREAMBLE = """\
# The KafkaConnect resource needs:
#   metadata:
#     annotations: {strimzi.io/use-connector-resources: "true"}
#   spec:
#     config: {offset.flush.interval.ms: 1000, scheduled.rebalance.max.delay.ms: 0}
#     template:
#       connectContainer:
#         env:
#           - name: TAILBOX_CONNECTOR_PASSWORD
#             valueFrom: {secretKeyRef: {name: tailbox-connector, key: password}}
"""


def _get_resource_name(settings: Settings) -> str:
    """Kubernetes and MSK Connect allow no underscore."""
    return settings.name.replace("_", "-").strip("-")


def render_json(settings: Settings, overrides: Mapping[str, str]) -> str:
    """The body of POST /connectors."""
    return json.dumps({"name": settings.name, "config": build_config(settings, overrides)}, indent=2)


def render_strimzi(settings: Settings, overrides: Mapping[str, str], cluster: str) -> str:
    config = build_config(settings, overrides, _STRIMZI_PASSWORD)
    resource = {
        "apiVersion": "kafka.strimzi.io/v1",
        "kind": "KafkaConnector",
        "metadata": {"name": _get_resource_name(settings), "labels": {"strimzi.io/cluster": cluster}},
        "spec": {"class": config.pop("connector.class"), "tasksMax": int(config.pop("tasks.max")), "config": config},
    }
    return _STRIMZI_PREAMBLE + yaml.safe_dump(resource, sort_keys=False, width=200).rstrip()


def render_msk_connector(settings: Settings, overrides: Mapping[str, str]) -> str:
    """The connector's part of a CreateConnector request. The template's producer settings are the worker's."""
    config = build_config(settings, overrides, _MSK_PASSWORD)
    request = {
        "connectorName": _get_resource_name(settings),
        "connectorConfiguration": {
            key: value for key, value in config.items() if key in overrides or not key.startswith(_OVERRIDE_PREFIX)
        },
        "capacity": {"provisionedCapacity": {"mcuCount": 1, "workerCount": 1}},
    }
    return json.dumps(request, indent=2)


def render_msk_worker(settings: Settings) -> str:
    """The properties for CreateWorkerConfiguration."""
    template = read_template()
    properties = {
        "key.converter": template["key.converter"],
        "value.converter": template["value.converter"],
        "offset.flush.interval.ms": "1000",
        # The default topic is new for each connector, so recreating the connector would lose its offset.
        "offset.storage.topic": f"__amazon_msk_connect_offsets_{settings.topic_prefix}.{_get_resource_name(settings)}",
        "config.providers": "secretsmanager",
        "config.providers.secretsmanager.class": "com.amazonaws.kafka.config.providers.SecretsManagerConfigProvider",
    }
    addresses = f"{settings.connector_database} {settings.kafka.get('bootstrap.servers', '')}"
    if region := _AWS_REGION.search(addresses):
        properties["config.providers.secretsmanager.param.region"] = region[1]
    for key, value in template.items():
        if key.startswith(_OVERRIDE_PREFIX) and key != _MSK_REJECTED_KEY:
            properties["producer." + key.removeprefix(_OVERRIDE_PREFIX)] = value
    return "\n".join(f"{key}={value}" for key, value in properties.items())
