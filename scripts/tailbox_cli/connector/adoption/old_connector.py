"""The config of the stock Debezium connector that publishes the table now."""

import json
import re
from pathlib import Path

import msgspec
import yaml

from tailbox.errors import SetupError
from tailbox.settings import CONNECT, Settings
from tailbox_cli.connector.rest_client import CONNECTOR_CLASS, Connect

ROUTED_BY_VALUE = "${routedByValue}"
_DEFAULT_ROUTE_REGEX = "(?<routedByValue>.*)"


def matches_any_pattern(patterns: str, name: str) -> bool:
    """Whether one of Debezium's comma-separated, case-insensitive regular expressions matches all of `name`."""
    try:
        return any(re.fullmatch(pattern.strip(), name, re.IGNORECASE) for pattern in patterns.split(","))
    except re.PatternError:
        raise SetupError(f"Cannot evaluate the old connector's pattern list {patterns!r}. Simplify it.") from None


class OldConnector(msgspec.Struct):
    name: str | None  # None if the config came from a file, and so cannot be changed from here
    config: dict[str, str]

    @property
    def slot_name(self) -> str:
        return self.config.get("slot.name", "debezium")

    @property
    def publication_name(self) -> str | None:
        """None for decoderbufs, the default plugin, which reads no publication."""
        uses_publication = self.config.get("plugin.name") == "pgoutput"
        return self.config.get("publication.name", "dbz_publication") if uses_publication else None

    @property
    def transforms(self) -> list[str]:
        return [alias.strip() for alias in self.config.get("transforms", "").split(",") if alias.strip()]

    @property
    def router_alias(self) -> str | None:
        types = {alias: self.config.get(f"transforms.{alias}.type", "") for alias in self.transforms}
        return next((alias for alias, class_name in types.items() if class_name.endswith(".EventRouter")), None)

    def get_router_option(self, key: str, default: str = "") -> str:
        return self.config.get(f"transforms.{self.router_alias}.{key}", default).strip()

    @property
    def placements(self) -> list[tuple[str, str, str]]:
        """Each additional field as (column, header or envelope or partition, name)."""
        entries = self.get_router_option("table.fields.additional.placement").split(",")
        fields = [[part.strip() for part in entry.split(":")] for entry in entries if ":" in entry]
        return [(parts[0], parts[1], parts[2] if len(parts) > 2 else parts[0]) for parts in fields]

    @property
    def topic_pattern(self) -> str:
        return self.get_router_option("route.topic.replacement", f"outbox.event.{ROUTED_BY_VALUE}")

    @property
    def has_custom_route_regex(self) -> bool:
        return self.get_router_option("route.topic.regex", _DEFAULT_ROUTE_REGEX) != _DEFAULT_ROUTE_REGEX

    @property
    def heartbeat_topic(self) -> str:
        server_name = self.config.get("topic.prefix") or self.config.get("database.server.name")
        default = f"{self.config.get('topic.heartbeat.prefix', '__debezium-heartbeat')}.{server_name}"
        return self.config.get("topic.heartbeat.name", default)

    def captures_table(self, qualified_name: str) -> bool:
        for kind, name in (("schema", qualified_name.partition(".")[0]), ("table", qualified_name)):
            included = self.config.get(f"{kind}.include.list") or self.config.get(f"{kind}.whitelist")
            if included and not matches_any_pattern(included, name):
                return False
            if matches_any_pattern(self.config.get(f"{kind}.exclude.list", ""), name):
                return False
        return True

    def find_aggregate_types(self, topic_names: list[str]) -> list[str] | None:
        """The aggregate types that have a topic, or None if topic names do not reveal them."""
        prefix, separator, suffix = self.topic_pattern.partition(ROUTED_BY_VALUE)
        if self.has_custom_route_regex or not separator or not prefix + suffix or len(self.transforms) > 1:
            return None
        pattern = re.compile(f"{re.escape(prefix)}(.+){re.escape(suffix)}")
        return [match[1] for name in topic_names if (match := pattern.fullmatch(name))]


def read_config_file(path: Path) -> OldConnector:
    """Read a flat JSON config, the body of POST /connectors, or a Strimzi KafkaConnector."""
    try:
        text = path.read_bytes()
        document = json.loads(text) if path.suffix.lower() == ".json" else yaml.safe_load(text)
    except ValueError, yaml.YAMLError:
        document = None  # the parser's message would quote a line, which may hold the password
    for key in ("spec", "config", "connectorConfiguration"):
        if isinstance(document, dict):
            document = document.get(key, document)
    if not isinstance(document, dict):
        raise SetupError(f"{path} is not a connector's config in JSON or YAML.")
    config = {key: value if isinstance(value, str) else json.dumps(value) for key, value in document.items()}
    return OldConnector(None, config)


def find_old_connector(settings: Settings, database_name: str, table_name: str, slot: str | None) -> OldConnector:
    """The connector in Connect that reads `slot`, or if that is None the one that captures the table."""
    if CONNECT not in settings.values:
        raise SetupError(
            f"adopt compares the old connector's records with tailbox's, so it needs that connector's config. "
            f"Set {CONNECT}, or pass --connector-config FILE."
        )
    candidates = []
    for name, config in Connect(settings).read_all_configs().items():
        connector = OldConnector(name, config)
        if config.get("connector.class", "").rpartition(".")[2] != CONNECTOR_CLASS.rpartition(".")[2]:
            continue
        configured_database = config.get("database.dbname", "")
        if configured_database != database_name and "${" not in configured_database:
            continue
        if connector.slot_name == slot or (slot is None and connector.captures_table(table_name)):
            candidates.append(connector)
    if not candidates:
        source = f"slot {slot}" if slot else table_name
        raise SetupError(
            f"No connector at {CONNECT} reads {source} in database {database_name}. If it runs on other workers, "
            "pass its config as --connector-config FILE."
        )
    if len(candidates) > 1:
        names = ", ".join(f"{connector.name} (slot {connector.slot_name})" for connector in candidates)
        raise SetupError(
            f"Several connectors read {table_name}: {names}. Choose one with --slot or --connector-config."
        )
    return candidates[0]
